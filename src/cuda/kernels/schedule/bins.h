// The order in which persistent blocks take their work. The host builds it when all sequences are alike or
// the call is small, and else the PlanBins kernel, from their lengths. docs/kernels.md gives the reasons.
//
// A work tile serves a unit: one or more heads, or a part of their queries. Sequences of about equal length
// form a bin. A bin's units are cut into groups, and a group's tile indices go tile by tile, longest first.
#pragma once

#include "cuda/kernels/schedule/tiling.h"

namespace heedful::cuda {

struct Band {
  uint32_t work_tiles = 0;
  uint32_t first_head = 0;  // counted over the bin's sequences
  uint32_t units = 0;
  uint32_t group = 1;
  int32_t heads_per_unit = 1;
  uint32_t query_parts = 1;
};

struct Bin {
  uint32_t first_sequence = 0;
  int32_t tiles = 0;  // of its longest sequence
  Band bulk, tail;    // the tail's work tiles are ordered, or cut, so that all blocks finish together

  HEEDFUL_INLINE uint32_t work_tiles() const { return bulk.work_tiles + tail.work_tiles; }
  HEEDFUL_INLINE void set_tiles(int32_t count) {
    tiles = count;
    bulk.work_tiles = bulk.units * count;
    tail.work_tiles = tail.units * count;
  }
};

constexpr int kBinCount = 32;

struct PlannedBins {
  uint32_t ends[kBinCount];  // one past each bin's last tile index
  Bin bins[kBinCount];
  int32_t query_slots;
};

// The host's choices, which hold for all bins.
struct Policy {
  Tiling tiling;
  int32_t heads = 1;  // those that share a tile count once, here and below
  int32_t group = 1;  // query heads to a key head
  int32_t blocks = 1;
  int32_t lookahead = 0;
  int32_t fixed_heads_per_unit = 1;  // 0 lets each bin choose
  int32_t fixed_parts = 1;           // with that, into how many the steps of each work tile are cut
  bool may_cut_tail = true;          // not if the result must not depend on the other sequences
  float tail_waves = 0;              // the tail has this many of the bulk's work tiles for each block
  float lag_steps = 0;               // between the tiles of a unit, so that one's sums are done for the next
  float most_average_steps = 0;      // longer work tiles spread over more data than L2 holds
  float bulk_share = 0;              // of a block's work, that one work tile may be
  float tail_share = 0;
  float fewest_steps = 0;  // to which a work tile is cut; each has a fixed cost
  float cut_steps = 0;     // that cost; 0 if a mask leaves the work tiles' own steps unknown
  // Query tiles whose sums the workspace holds, if that is fixed beforehand. A group must not have more.
  int32_t ring_entries = 0;
};

struct BinLoad {
  uint32_t sequences = 0;
  int32_t tiles = 0;
  int32_t query_tiles = 0;  // the most of any sequence
  WorkCost cost;
  float all_steps = 0;    // of every bin
  float later_steps = 0;  // of the bins after this one
};

// The most heads that divide a group and stay within `limit`.
HEEDFUL_INLINE int32_t heads_within(int32_t group, float limit) {
  auto heads = static_cast<int32_t>(clamped(limit, 1.0F, static_cast<float>(lesser(group, 1024))));
  while (group % heads != 0) --heads;
  return heads;
}

// Cuts work tiles to `share` of a block's work: by heads, and then by queries if the work tiles are about
// equal.
HEEDFUL_INLINE Band cut_work(const Policy& policy, const BinLoad& load, float share) {
  Band band;
  band.heads_per_unit = policy.fixed_heads_per_unit;
  band.query_parts = policy.fixed_parts;
  if (band.heads_per_unit != 0) return band;
  const WorkCost& cost = load.cost;
  const auto heads_for = [&](float of_block) {
    return greater(of_block * load.all_steps / static_cast<float>(policy.blocks) / cost.longest,
                   policy.fewest_steps / cost.average);
  };
  band.heads_per_unit =
      heads_within(policy.group, lesser(heads_for(share), policy.most_average_steps / cost.average));
  // A mask may leave most parts of the queries empty, and waiting. So its tail has no more than the bulk.
  const float heads = heads_for(policy.cut_steps > 0 ? share : policy.bulk_share);
  if (cost.is_even()) band.query_parts = static_cast<uint32_t>(clamped(1 / heads + 0.5F, 1.0F, 32.0F));
  return band;
}

HEEDFUL_INLINE float average_steps(const BinLoad& load, const Band& band) {
  return load.cost.average * static_cast<float>(band.heads_per_unit) / static_cast<float>(band.query_parts);
}

HEEDFUL_INLINE Band fill_band(const Policy& policy, const BinLoad& load, Band band, uint32_t first_head,
                              uint32_t heads, bool is_tail) {
  const auto blocks = static_cast<float>(policy.blocks);
  float group = policy.tiling.by_keys ? policy.lag_steps * blocks / average_steps(load, band)
                                      : static_cast<float>(policy.group);
  if (is_tail) group = greater(group, policy.tail_waves * blocks / static_cast<float>(load.tiles));
  // Evening out the groups can almost double them.
  if (policy.ring_entries > 0) {
    const int32_t units = policy.ring_entries / band.heads_per_unit / greater(load.query_tiles, 1);
    group = lesser(group, static_cast<float>(lesser(units / 2, 1 << 20)));
  }
  band.first_head = first_head;
  band.units = heads / band.heads_per_unit * band.query_parts;
  band.work_tiles = band.units * load.tiles;
  const uint32_t groups = greater(band.units / static_cast<uint32_t>(greater(group, 1.0F)), 1U);
  band.group = greater(ceil_div(band.units, groups), 1U);
  return band;
}

HEEDFUL_INLINE Bin make_bin(const Policy& policy, const BinLoad& load, uint32_t first_sequence) {
  if (load.sequences == 0 || load.tiles == 0) return {};
  const Band bulk = cut_work(policy, load, policy.bulk_share);
  const Band tail =
      policy.may_cut_tail ? cut_work(policy, load, lesser(policy.tail_share, policy.bulk_share)) : bulk;

  // Later bins are a tail already.
  const float tail_steps =
      policy.tail_waves * static_cast<float>(policy.blocks) * average_steps(load, bulk) - load.later_steps;
  const float key_head_steps =
      load.cost.average * static_cast<float>(load.tiles) * static_cast<float>(policy.group);
  const uint32_t heads = load.sequences * policy.heads;
  const auto key_heads = static_cast<uint32_t>(clamped(tail_steps / key_head_steps + 0.75F, 0.0F, 1e6F));
  const auto in_tail = static_cast<uint32_t>(lesser<uint64_t>(uint64_t{key_heads} * policy.group, heads));
  return {first_sequence, load.tiles, fill_band(policy, load, bulk, 0, heads - in_tail, false),
          fill_band(policy, load, tail, heads - in_tail, in_tail, true)};
}

// A work tile of a sparse schedule: see balance.h.
struct Piece {
  int32_t tile;  // negative in the unused end of a table
  int16_t part, parts;
  int32_t slot;
  int32_t steps;  // for each head
};

// What the device learns from a call's tile lists.
struct ListFindings {
  // It stays 0 if the lists are like a triangle's: no query tile's has a gap, and BalanceLists finds them
  // neither short nor in need of cutting. The backward pass then orders its sums as a dense one does, which
  // spares it waiting.
  uint32_t irregular = 0;
  uint32_t most_pieces = 0;  // that a table uses. To draw each of the rest would take a microsecond
};

// Each unit takes its work tiles from a table, in order. Units with the same lists share one.
struct PieceTables {
  Piece* data = nullptr;
  int32_t pieces = 0;  // in each; 0 without tables
  int32_t slots = 0;   // for the partial results of each unit
  int32_t heads_per_table = 1;
  int32_t per_sequence = 1;
  int32_t sequence_step = 0;  // per_sequence, or 0 if they all share
  int32_t tail_cut = 0;       // into at least how many the tail's work tiles are cut again, if they are long
  int32_t first_tail_slot = 0;  // from which each of those has its own
  bool is_optional = false;  // unless the lists are irregular, the units take their tiles as without tables
  ListFindings* findings = nullptr;

  HEEDFUL_INLINE bool used() const { return data != nullptr && (!is_optional || findings->irregular != 0); }
};

struct Schedule {
  uint32_t* next_tile_index = nullptr;  // starts at 0; null if each block has one work tile, its own
  int32_t stream_place = -1;  // if not negative, the kernel's own counter for this stream serves instead
  int32_t heads = 1;
  int32_t group = 1;
  int32_t lookahead = 0;  // the next work tile is drawn when this many steps are left to load

  // From PlanBins:
  const PlannedBins* planned = nullptr;
  const PlacedSequence* sorted = nullptr;
  const int32_t* slot_owners = nullptr;  // the place in `sorted` of each query slot

  // Otherwise:
  Bin bin;
  PieceTables tables;
  Sequence sequence;
  uint32_t inner_batch = 1;
  int32_t query_tiles = 0;
  int32_t key_tiles = 0;
  bool reads_lengths = false;  // in place of `sequence`; the two above are then the most that one can have

  bool by_key_heads = false;  // a key head of all of a bin's sequences comes before the next key head

  HEEDFUL_INLINE void place(PlacedSequence& placed, const Problem& problem, uint32_t index) const {
    if (planned != nullptr) {
      placed = sorted[index];
      return;
    }
    const BatchIndex batch{index / inner_batch, index % inner_batch};
    if (reads_lengths) {
      placed.sequence = sequence_of(problem, batch);
    } else {
      placed.sequence = sequence;
      placed.sequence.batch = batch;
    }
    placed.query_slot = static_cast<int32_t>(index) * query_tiles;
    placed.key_slot = static_cast<int32_t>(index) * key_tiles;
  }
};

constexpr int kPlanThreads = 512;
constexpr int kPlanSharedBytes = 2048;

struct PlanParams {
  Problem problem;
  Policy policy;
  uint32_t* next_tile_index;
  PlannedBins* planned;
  PlacedSequence* unsorted;
  PlacedSequence* sorted;
  int32_t* slot_owners;  // may be null
  int32_t query_slots;   // how many the workspace has
  int32_t key_slots;
};

}  // namespace heedful::cuda
