// The schedule of a forward pass whose queries are few beside its keys, as in a server's step.
//
// Split-KV cuts the steps of long work tiles into parts, whose fp32 results a second kernel merges. Sequences
// with one query tile read each key once, so memory bounds them; the others are bound by arithmetic. Each
// kind has a queue, longest first, and a share of the blocks, so that the two run side by side.
#pragma once

#include "cuda/kernels/schedule/tiling.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda {

// A cut of k makes parts of about 1 / k of a block's work, so that there are at most k for each block.
constexpr int kFinestCut = 4;

struct SplitPolicy {
  int32_t units = 1;  // of a sequence: the heads, over those that share a tile
  int32_t blocks = 1;
  int32_t finest_cut = kFinestCut;  // 0 splits nothing
  int32_t section_keys = 1;         // of all units that run together, so that L2 holds them
  int32_t gathered_steps = 0;       // of each work tile, if lists of tokens fix them
  float compute_bias = 1;           // of the blocks' shares, towards the work that arithmetic bounds
};

// Of a sequence's work tiles.
struct SplitSizes {
  int32_t tiles = 0;
  int32_t average_steps = 0;
  int32_t longest_steps = 0;

  HEEDFUL_INLINE uint64_t steps(const SplitPolicy& policy) const {
    return static_cast<uint64_t>(tiles) * policy.units * average_steps;
  }

  // Rounded down, so that equal work tiles fill whole waves.
  HEEDFUL_INLINE int32_t splits_at(int cut, const SplitPolicy& policy, uint64_t all_steps) const {
    constexpr int32_t kFewestSteps = 2;
    const uint64_t wanted = static_cast<uint64_t>(average_steps) * cut * policy.blocks;
    if (wanted < 2 * all_steps || tiles == 0) return 1;
    // A division of 64 bits would take much of the planner's time.
    auto splits = static_cast<int32_t>(static_cast<float>(wanted) / static_cast<float>(all_steps)) + 1;
    while (splits * all_steps > wanted) --splits;
    return greater(lesser(splits, average_steps / kFewestSteps), 1);
  }
};

struct SplitSequence : SplitSizes {
  int32_t splits = 1;
  Sequence sequence;
  // Of the sequences before it, for each unit: the work tiles, and the partial results.
  int32_t first_slot = 0;
  int32_t first_partial = 0;

  HEEDFUL_INLINE static SplitSequence of(const Sequence& s, const Tiling& tiling, const SplitPolicy& policy) {
    if (policy.gathered_steps > 0)
      return {{tiling.query_tiles(s), policy.gathered_steps, policy.gathered_steps}, 1, s};
    const WorkCost cost = tiling.cost(s);
    return {{tiling.query_tiles(s), static_cast<int32_t>(cost.average), static_cast<int32_t>(cost.longest)},
            1,
            s};
  }
};

// The work tiles that a cut gives, in steps. Its sums are integers, so that the choice repeats.
struct CutTally {
  uint64_t steps = 0;
  uint64_t squares = 0;
  uint32_t longest = 0;

  HEEDFUL_INLINE static CutTally of(const SplitSizes& s, int32_t splits, const SplitPolicy& policy) {
    // A work tile costs about a step beyond its keys, and a partial result two more to write and to merge.
    const int32_t overhead = splits > 1 ? 3 : 1;
    const uint64_t size = ceil_div(s.average_steps, splits) + overhead;
    const uint64_t count = static_cast<uint64_t>(s.tiles) * policy.units * splits;
    return {count * size, count * size * size,
            static_cast<uint32_t>(ceil_div(s.longest_steps, splits) + overhead)};
  }

  HEEDFUL_INLINE void add(const CutTally& other) {
    *this = {steps + other.steps, squares + other.squares, greater(longest, other.longest)};
  }

  // Until the last block is done. Equal work tiles run in waves; unequal ones, longest first, nearly even
  // out.
  HEEDFUL_INLINE float time(int32_t blocks) const {
    const float share = static_cast<float>(steps) / static_cast<float>(blocks);
    const float typical = static_cast<float>(squares) / greater(static_cast<float>(steps), 1.0F);
    const auto most = static_cast<float>(longest);
    if (typical < 0.8F * most) return greater(most, share + typical / 4);
    return static_cast<float>(static_cast<int64_t>(share / greater(typical, 1.0F) + 0.99F)) * most;
  }
};

// time_of(cut) gives the time of that cut's CutTally.
template <class TimeOf>
HEEDFUL_INLINE int best_cut(const SplitPolicy& policy, TimeOf time_of) {
  int best = 0;
  float least = 0;
  HEEDFUL_NO_UNROLL
  for (int cut = 0; cut <= policy.finest_cut; ++cut) {
    const float time = time_of(cut);
    if (cut > 0 && time > 0.98F * least) continue;
    best = cut;
    least = time;
  }
  return best;
}

struct SplitQueues {
  uint32_t next[2];  // tile indices: those bound by arithmetic, then those bound by memory
  uint32_t ends[2];
  int32_t compute_blocks;  // these begin with the first queue
};

// A tile whose parts are to be merged.
struct SplitTile {
  BatchIndex batch;
  int32_t q_first_row, q_length;
  int32_t head, tile;
  int32_t first_partial, splits;
};

// A row's weights add up to sum * exp(running_max).
struct alignas(8) PartialTotals {
  float running_max, sum;
};

// What the parts of split tiles leave for the merge.
struct Partials {
  uint32_t* merge_count = nullptr;  // of `tiles`; starts at 0
  SplitTile* tiles = nullptr;
  int32_t most_tiles = 0;
  float* outs = nullptr;  // a tile of rows for each part, not yet normalised
  PartialTotals* totals = nullptr;
};

struct SplitSchedule {
  SplitPolicy policy;
  int32_t group = 1;  // units to a key head

  // With lengths on the device:
  SplitQueues* queues = nullptr;
  SplitSequence* sequences = nullptr;
  int32_t* slot_owners = nullptr;

  // Otherwise:
  SplitSequence each;
  uint32_t inner_batch = 1;
  uint32_t work_tiles = 0;
};

constexpr int kSplitPlanThreads = 256;
constexpr int kSplitPlanSharedBytes = 4096;

struct SplitPlanParams {
  Problem problem;
  Padding padding;  // which further blocks fill meanwhile
  SplitSchedule schedule;
  uint32_t* merge_count;  // is cleared; may be null
  int32_t query_slots;    // the tiles of all sequences, at most
};

constexpr int kSplitMergeThreads = 256;

struct SplitMergeParams {
  Partials partials;
  Results results;
  View sinks;
  float keep_scale;
};

}  // namespace heedful::cuda
