// A block's split of all the steps, from lengths that only the device may know, and its walk through it.
#pragma once

#include "cuda/kernels/decode/rows.cuh"
#include "cuda/kernels/portable/schedule.cuh"
#include "cuda/kernels/scores/list_bits.cuh"

namespace heedful::cuda::decoding {

// The part of one work tile that lies in a split.
struct TilePart {
  Sequence sequence;
  RowTile rows;
  int64_t list;  // its first element in kv_indices
  Range positions;
  Range keys;  // that its queries see by their positions
  int32_t head_set;
  int32_t kv_head;
  int32_t slot;  // for its partial result; negative if it is the whole tile
};

// It lives in shared memory.
template <class Config, int kThreads>
class Split {
 public:
  // All threads call this; it ends without a barrier.
  HEEDFUL_DEVICE void find(const Params& p) {
    int32_t index = block_index();
    const int32_t head_set = p.head_sets.peel(index);
    const bool by_sequence = Config::kRagged && p.schedule == Schedule::kBySequence;
    if (Config::kRagged && !by_sequence) find_by_lengths(p, index);
    if (thread_index() != 0) return;
    if (by_sequence) {
      split_steps_ = kUnbounded;
      sequence_ = index;
      start_ = 0;
    } else if constexpr (!Config::kRagged) {
      split_steps_ = p.split_steps;
      sequence_ = index * p.split_steps;
      start_ = -p.sequence_cost.peel(sequence_);
    }
    end_sequence_ = by_sequence ? index + 1 : p.problem.sequences();
    index_ = index;
    part_.head_set = part_.kv_head = head_set;
    if constexpr (Config::kLists) p.sets_per_kv_head.peel(part_.kv_head);
    tile_ = 0;
    if (records(p)) p.tiles[index] = {};
  }

  // All threads call this, and then have the next part, or null.
  HEEDFUL_DEVICE const TilePart* next(const Params& p) {
    sync_block();
    if (thread_index() == 0) has_part_ = advance(p);
    sync_block();
    return has_part_ ? &part_ : nullptr;
  }

 private:
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kRows = 16 * Config::kRowWarps;
  static constexpr int kOverhead = Config::kRagged ? kTileOverhead : 0;

  static HEEDFUL_DEVICE WorkTiles work_tiles_at(const Params& p, int64_t sequence) {
    if constexpr (Config::kRagged) {
      return p.work_tiles(sequence_of(p.problem, p.batch_of(sequence)), Config::kLists, kRows, Config::kStep,
                          kOverhead);
    } else {
      WorkTiles tiles = p.each;
      tiles.sequence.batch = p.batch_of(sequence);
      return tiles;
    }
  }

  // Few blocks divide here, and all would wait for its instructions to come from memory.
  static HEEDFUL_CALLED int64_t quotient(int64_t a, int64_t b) { return a / b; }

  HEEDFUL_DEVICE bool records(const Params& p) const { return p.tiles != nullptr && part_.head_set == 0; }

  // Every block sums all the costs by itself, which is quicker than a launch. Each thread takes a run of
  // sequences, and the one in whose run the split begins says so.
  HEEDFUL_DEVICE void find_by_lengths(const Params& p, int32_t index) {
    const int64_t sequences = p.problem.sequences();
    const int64_t run = ceil_div<int64_t>(sequences, kThreads);
    const int64_t first = thread_index() * run;
    int64_t mine = 0;
    HEEDFUL_NO_UNROLL
    for (int64_t i = first; i < lesser(first + run, sequences); ++i) mine += work_tiles_at(p, i).total_cost();
    int64_t end = mine;
    HEEDFUL_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = shuffle(end, greater(lane() - distance, 0));
      if (lane() >= distance) end += earlier;
    }
    if (lane() == 31) of_warp_[thread_index() / 32] = end;
    if (thread_index() == 0) {
      sequence_ = sequences;
      split_steps_ = start_ = 0;
    }
    sync_block();

    int64_t total = 0;
    HEEDFUL_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == thread_index() / 32) end += total;
      total += of_warp_[warp];
    }
    const int64_t split_steps = ceil_div<int64_t>(total, p.splits);
    const int64_t begin = index * split_steps;
    if (begin < end - mine || begin >= end) return;
    split_steps_ = split_steps;
    sequence_ = first;
    start_ = end - mine - begin;
  }

  HEEDFUL_DEVICE void place_rows(const Params& p, const Sequence& s, int32_t tile) {
    Range queries{0, s.q_length};
    if constexpr (Config::kLists) {
      int32_t list = tile;
      tile = p.tiles_per_list.peel(list);
      queries = rows_below(list * p.problem.index_rows, p.problem.index_rows, s.q_length);
      part_.list = first_entry(p.problem, s, part_.head_set * p.heads_per_set.value(), queries.begin);
    }
    part_.sequence = s;
    part_.rows = {s.batch, s.q_first_row, tile * kRows, queries};
    part_.keys = s.keys_seen_by(queries);
  }

  HEEDFUL_DEVICE bool advance(const Params& p) {
    const bool whole = Config::kRagged && p.schedule != Schedule::kSplitKv;
    HEEDFUL_NO_UNROLL
    while (sequence_ < end_sequence_ && start_ < split_steps_) {
      const WorkTiles tiles = work_tiles_at(p, sequence_);
      // Those of earlier splits.
      const int64_t behind = (whole ? tiles.cost - 1 : 0) - start_;
      if (behind >= tiles.cost) {
        const int64_t passed =
            tiles.count > 1 ? lesser<int64_t>(quotient(behind, tiles.cost), tiles.count) : tiles.count;
        tile_ = static_cast<int32_t>(passed);
        start_ += passed * tiles.cost;
      }
      if (tile_ == tiles.count || start_ >= split_steps_) {
        tile_ = 0;
        ++sequence_;
        continue;
      }

      const int64_t start = start_;
      const int64_t end = start + tiles.cost;
      const auto position_at = [&](int64_t step) {
        const int64_t offset = (step - start - kOverhead) * Config::kStep;
        return tiles.positions.begin +
               static_cast<int32_t>(clamped<int64_t>(offset, 0, tiles.positions.size()));
      };
      place_rows(p, tiles.sequence, tile_);
      part_.positions = whole ? tiles.positions : Range{position_at(0), position_at(split_steps_)};
      part_.slot = !whole && end > split_steps_ ? 2 * index_ + 1 : -1;
      if (start < 0) {
        part_.slot = 2 * index_;
      } else if (records(p)) {
        const auto splits_until = [&](int64_t step) {
          return static_cast<int32_t>(quotient(step + split_steps_ - 1, split_steps_));
        };
        SplitTile record{part_.rows, index_, splits_until(end)};
        p.tiles[index_] = record;
        if (p.first_tiles != nullptr && tile_ == 0) {
          if (tiles.count > 1) record.last_split = index_ + splits_until(start + tiles.total_cost()) - 1;
          p.first_tiles[sequence_] = record;
        }
      }
      start_ = end;
      if (++tile_ == tiles.count) {
        tile_ = 0;
        ++sequence_;
      }
      return true;
    }
    return false;
  }

  TilePart part_;
  int64_t of_warp_[kWarps];
  int64_t split_steps_;
  int64_t end_sequence_;
  // The next tile, and its first step, counted from the split's first.
  int64_t sequence_;
  int64_t start_;
  int32_t tile_;
  int32_t index_;
  bool has_part_;
};

}  // namespace heedful::cuda::decoding
