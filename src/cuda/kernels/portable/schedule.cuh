// Which tile a block owns, and its walk over the tiles that it streams.
#pragma once

#include "cuda/kernels/portable/geometry.h"
#include "cuda/kernels/portable/params.h"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/scores/fragment.cuh"

namespace heedful::cuda::portable {

struct OwnedTile {
  Sequence sequence;
  int64_t head = 0;  // of TileOrder's heads
  Range rows;        // may be empty
};

// The last packed sequence whose tiles begin at or before `tile`. The lanes try 32 places at once.
HEEDFUL_DEVICE int64_t sequence_with_tile(const Problem& problem, const Side& side, int64_t outer,
                                          int64_t tile, int tile_rows) {
  int64_t begin = 0;
  for (int64_t count = problem.inner_batch; count > 1;) {
    const int64_t stride = ceil_div<int64_t>(count, 32);
    const BatchIndex batch{outer, begin + lane() * stride};
    const bool begun =
        lane() * stride < count && first_tile(side, batch, slot_of(side, batch).begin, tile_rows) <= tile;
    const int64_t passed = highest_bit(ballot(begun) | 1U) * stride;
    begin += passed;
    count = lesser(stride, count - passed);
  }
  return begin;
}

template <bool kKeyRows>
HEEDFUL_DEVICE OwnedTile owned_tile(const Problem& problem, const TileOrder& order, int tile_rows) {
  const int64_t block = order.first_block + block_index();
  const int64_t later = block - order.first_lines * order.tiles;
  const int64_t first_line =
      later < 0 ? 0 : order.first_lines + later / (order.section_lines * order.tiles) * order.section_lines;
  const int64_t lines = later < 0 ? order.first_lines : order.section_lines;
  const int64_t within = block - first_line * order.tiles;
  const int64_t line = first_line + within % lines;
  int64_t tile = order.last_first ? order.tiles - 1 - within / lines : within / lines;

  const Side& side = kKeyRows ? problem.keys : problem.queries;
  const int64_t outer = line / order.heads;
  const BatchIndex batch = side.offsets.given()
                               ? BatchIndex{outer, sequence_with_tile(problem, side, outer, tile, tile_rows)}
                               : problem.batch_index(outer);
  OwnedTile own{sequence_of(problem, batch), line % order.heads, {}};
  const Sequence& s = own.sequence;
  tile -= first_tile(side, batch, kKeyRows ? s.kv_first_row : s.q_first_row, tile_rows);
  const int64_t begin = (kKeyRows ? s.kv_start : 0) + tile * tile_rows;
  const int64_t end = lesser<int64_t>(begin + tile_rows, kKeyRows ? s.kv_length : s.q_length);
  if (tile >= 0 && begin < end) own.rows = {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
  return own;
}

// Moves what all threads have computed alike to the start of shared memory.
template <class State>
HEEDFUL_DEVICE const State& keep_in_shared(const State& state) {
  static_assert(sizeof(State) <= kStateBytes);
  if (thread_index() == 0) shared_memory<State>() = state;
  sync_block();
  return shared_memory<State>();
}

// The tiles of the other side that an owned tile streams: its list, or else those of a range. Key tiles count
// from kv_start. They go from the last to the first, but with kAscending as in the decode kernel.
template <class Config, bool kKeyRows, bool kAscending = false>
class StreamedTiles {
 public:
  int32_t count;

  HEEDFUL_DEVICE StreamedTiles(const KernelParams& p, const Sequence& s, int64_t head, Range own) {
    start_ = kKeyRows ? 0 : s.kv_start;
    if constexpr (Config::kTileLists) {
      const int32_t tile = (own.begin - (kKeyRows ? s.kv_start : 0)) / kOwnRows;
      const TileList list = p.lists.at(s.batch, kKeyRows ? s.kv_first_row : s.q_first_row, head, tile);
      meetings_ = p.lists.meetings + list.first;
      count = list.count;
    } else {
      const Range rows = kKeyRows ? p.map.template queries_seeing<Config>(s, own)
                                  : p.map.template keys_seen_by<Config>(s, own);
      const int32_t first = (rows.begin - start_) / kStep;
      const int32_t last = rows.empty() ? first - 1 : (rows.end - 1 - start_) / kStep;
      count = last - first + 1;
      start_ += (kAscending ? first : last) * kStep;
    }
  }

  HEEDFUL_DEVICE int32_t first_row(int32_t index) const {
    if constexpr (Config::kTileLists) return start_ + meeting(index).tile() * kStep;
    return start_ + index * (kAscending ? kStep : -kStep);
  }

  HEEDFUL_DEVICE uint32_t coverage(const KernelParams& p, const Sequence& s, int64_t head, Range own,
                                   int32_t index) const {
    if constexpr (Config::kTileLists) {
      const Meeting met = meeting(index);
      const bool half_is_empty = kOwnRows == 128 && (met.half(0) == 0 || met.half(1) == 0);
      return met.half(0) | met.half(1) | (half_is_empty ? kSomeHidden | kSomeBias : 0);
    } else {
      const Range other = rows_below(first_row(index), kStep, kKeyRows ? s.q_length : s.kv_length);
      return p.map.template coverage<Config>(s, head, kKeyRows ? other : own, kKeyRows ? own : other);
    }
  }

 private:
  static constexpr int kStep = Config::kStep;
  static constexpr int kOwnRows = 16 * Config::kFragments * Config::kRowWarps;

  // The step after the last is asked about too, to copy nothing.
  HEEDFUL_DEVICE Meeting meeting(int32_t index) const {
    index = lesser(index, count - 1);
    return meetings_[kAscending ? index : count - 1 - index];
  }

  int32_t start_;
  const Meeting* meetings_ = nullptr;
};

struct Step {
  int32_t index;
  bool partial = false;  // the mask, the segments or the lists hide some of it
  bool biased = true;    // unless the bias was scanned, and is all 0 here
};

// Counts to `count`, passing over the steps that the tile map finds empty. The lanes look at 32 at once.
template <bool kSparse, bool kScansBias, class Coverage>
class VisibleSteps {
 public:
  HEEDFUL_DEVICE explicit VisibleSteps(Coverage coverage) : coverage_(coverage) {}

  // After the last step come indices of `count` or more.
  HEEDFUL_DEVICE Step next(const int32_t& count) {
    return kSparse ? next_visible(count) : Step{looked_at_++};
  }

 private:
  HEEDFUL_DEVICE Step next_visible(const int32_t& count) {
    while (visible_ == 0) {
      if (looked_at_ >= count) return {count};
      const uint32_t found = lane() < count - looked_at_ ? coverage_(looked_at_ + lane()) : 0;
      visible_ = ballot((found & kSomeVisible) != 0);
      partial_ = ballot((found & kSomeHidden) != 0);
      if constexpr (kScansBias) biased_ = ballot((found & kSomeBias) != 0);
      looked_at_ += 32;
    }
    const int bit = lowest_bit(visible_);
    visible_ &= visible_ - 1;
    return {looked_at_ - 32 + bit, (partial_ >> bit & 1) != 0, !kScansBias || (biased_ >> bit & 1) != 0};
  }

  Coverage coverage_;
  int32_t looked_at_ = 0;
  uint32_t visible_ = 0;
  uint32_t partial_ = 0;
  uint32_t biased_ = 0;
};

struct Never {
  HEEDFUL_DEVICE bool operator()() const { return false; }
};

// For each step, load(index, stage, true) starts its copies; with false it must read nothing. Then
// compute(step, stage, prefetch) uses them, along with all copies started before. It calls prefetch() once,
// beside a product, so that the addresses are computed while the tensor cores are busy.
//
// With two stages, one barrier a step both shows the new stage to all warps and frees the old one. It ends
// early once stop() is true, which must be the same in all threads.
template <class Config, class Coverage, class Load, class Compute, class Stop = Never>
HEEDFUL_DEVICE void stream(const int32_t& steps, Coverage coverage, Load load, Compute compute,
                           Stop stop = {}) {
  constexpr bool kSparse =
      Config::kMask || Config::kSegments || Config::kLists || Config::kMaskMod || Config::kScansBias;
  VisibleSteps<kSparse, Config::kScansBias, Coverage> walk(coverage);
  Step step = walk.next(steps);
  if (Config::kStages == 2 && step.index < steps) load(step.index, 0, true);
  commit_copies();
  HEEDFUL_NO_UNROLL
  for (int stage = 0; step.index < steps; stage ^= Config::kStages - 1) {
    if constexpr (!kSparse) stage = step.index % Config::kStages;  // saves a register
    const Step next = walk.next(steps);
    if constexpr (Config::kStages == 1) {
      sync_block();
      load(step.index, 0, true);
      commit_copies();
    }
    wait_for_copies<0>();
    sync_block();
    compute(step, stage, [&] {
      if constexpr (Config::kStages == 2) {
        load(next.index, stage ^ 1, next.index < steps);
        commit_copies();
      }
    });
    if (stop()) break;
    step = next;
  }
  wait_for_copies<0>();
}

}  // namespace heedful::cuda::portable
