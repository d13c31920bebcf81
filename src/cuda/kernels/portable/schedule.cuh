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
  const int64_t end = lesser<int64_t>((tile + 1) * tile_rows, kKeyRows ? s.kv_length : s.q_length);
  if (tile >= 0 && tile * tile_rows < end) {
    own.rows = {static_cast<int32_t>(tile * tile_rows), static_cast<int32_t>(end)};
  }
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

// The tiles of kRows that cover a range, from the last to the first.
template <int kRows>
struct TileSpan {
  int32_t count;
  int32_t last;

  HEEDFUL_DEVICE explicit TileSpan(Range rows)
      : count(rows.empty() ? 0 : (rows.end - 1) / kRows - rows.begin / kRows + 1),
        last((rows.end - 1) / kRows) {}

  HEEDFUL_DEVICE int32_t first_row(int32_t index) const { return (last - index) * kRows; }
};

// `count` rows from `first`, as far as they are below `length`.
HEEDFUL_DEVICE Range rows_below(int32_t first, int count, int32_t length) {
  return {first, first + lesser(count, length - first)};
}

struct Step {
  int32_t index;
  bool partial;  // the mask or the segments hide some of it
};

// Counts to `count`, passing over the steps that the tile map finds empty. The lanes look at 32 at once.
template <class Config, class Coverage>
class Walk {
 public:
  HEEDFUL_DEVICE Walk(const int32_t& count, Coverage coverage) : count_(count), coverage_(coverage) {}

  HEEDFUL_DEVICE bool has(Step step) const { return step.index < count_; }

  HEEDFUL_DEVICE Step next() {
    return Config::kMask || Config::kSegments ? next_visible() : Step{looked_at_++, false};
  }

 private:
  HEEDFUL_DEVICE Step next_visible() {
    while (visible_ == 0) {
      if (looked_at_ >= count_) return {count_, false};
      const uint32_t found = lane() < count_ - looked_at_ ? coverage_(looked_at_ + lane()) : 0;
      visible_ = ballot((found & kSomeVisible) != 0);
      partial_ = ballot((found & kSomeHidden) != 0);
      looked_at_ += 32;
    }
    const int bit = lowest_bit(visible_);
    visible_ &= visible_ - 1;
    return {looked_at_ - 32 + bit, (partial_ >> bit & 1) != 0};
  }

  const int32_t& count_;  // in shared memory
  Coverage coverage_;
  int32_t looked_at_ = 0;
  uint32_t visible_ = 0;
  uint32_t partial_ = 0;
};

// For each step, load(index, stage, true) starts its copies; with false it must read nothing. Then
// compute(step, stage, prefetch) uses them, along with all copies started before. It calls prefetch() once,
// beside a product, so that the addresses are computed while the tensor cores are busy.
//
// With two stages, one barrier a step both shows the new stage to all warps and frees the old one.
template <class Config, class Coverage, class Load, class Compute>
HEEDFUL_DEVICE void stream(const int32_t& steps, Coverage coverage, Load load, Compute compute) {
  Walk<Config, Coverage> walk(steps, coverage);
  Step step = walk.next();
  if (Config::kStages == 2 && walk.has(step)) load(step.index, 0, true);
  commit_copies();
  HEEDFUL_NO_UNROLL
  for (int stage = 0; walk.has(step); stage ^= Config::kStages - 1) {
    if constexpr (!Config::kMask && !Config::kSegments)
      stage = step.index % Config::kStages;  // saves a register
    const Step next = walk.next();
    if constexpr (Config::kStages == 1) {
      sync_block();
      load(step.index, 0, true);
      commit_copies();
    }
    wait_for_copies<0>();
    sync_block();
    compute(step, stage, [&] {
      if constexpr (Config::kStages == 2) {
        load(next.index, stage ^ 1, walk.has(next));
        commit_copies();
      }
    });
    step = next;
  }
  wait_for_copies<0>();
}

}  // namespace heedful::cuda::portable
