#include "cuda/hopper/planner.h"

#include <cmath>

#include "cuda/hopper/sweep.h"
#include "cuda/support/tile_lists.h"

namespace heedful::cuda::hopper {

struct PlannerChoices {
  double unsorted_waves = 8;  // of tile indices, up to which sorting the sequences does not pay
};

template <class Visit>
void for_each_choice(PlannerChoices& choices, Visit visit) {
  visit("unsorted_waves", choices.unsorted_waves);
}

namespace {

void plan_on_device(Launcher& launcher, const Problem& problem, const Policy& policy, Planned& planned) {
  Call& call = launcher.call();
  planned.schedule.next_tile_index = call.take<uint32_t>(1);
  const PlanParams params{
      .problem = problem,
      .policy = policy,
      .next_tile_index = planned.schedule.next_tile_index,
      .planned = call.take<PlannedBins>(1),
      .unsorted = call.take<PlacedSequence>(problem.sequences()),
      .sorted = call.take<PlacedSequence>(problem.sequences()),
      .slot_owners = policy.tiling.by_keys ? call.take<int32_t>(planned.query_slots) : nullptr,
      .query_slots = planned.query_slots,
      .key_slots = planned.key_slots,
  };
  launcher.launch(
      with_tiling({"cuda/kernels/schedule/plan_bins.cuh", "PlanBins"}, policy.tiling),
      {.blocks = 1, .threads = kPlanThreads, .shared_bytes = kPlanSharedBytes, .dependent_launch = true},
      params);
  planned.schedule.planned = params.planned;
  planned.schedule.sorted = params.sorted;
  planned.schedule.slot_owners = params.slot_owners;
  const int64_t slots = policy.tiling.by_keys ? planned.key_slots : planned.query_slots;
  planned.blocks = lesser<int64_t>(slots * policy.heads * policy.fixed_parts, policy.blocks);
  planned.on_device = true;
}

// Work tiles that are all as long fill whole waves of blocks uncut. Only the rest is cut, into the parts that
// end soonest.
Bin make_even_bin(const Policy& policy, const BinLoad& load) {
  Band bulk = cut_work(policy, load, 1);
  bulk.query_parts = 1;
  const uint32_t heads = load.sequences * policy.heads;
  const int64_t left = int64_t{heads} / bulk.heads_per_unit * load.tiles % policy.blocks;
  const auto in_tail = static_cast<uint32_t>(
      round_up<int64_t>(ceil_div<int64_t>(left, load.tiles) * bulk.heads_per_unit, policy.group));
  const auto waves = [&](const Band& band, uint32_t of_heads) {
    const int64_t work_tiles = int64_t{of_heads} / band.heads_per_unit * band.query_parts * load.tiles;
    return static_cast<float>(work_tiles) / static_cast<float>(policy.blocks);
  };
  // The blocks that the bulk's last wave leaves idle begin the tail early.
  const float spare_steps =
      (std::ceil(waves(bulk, heads - in_tail)) - waves(bulk, heads - in_tail)) * average_steps(load, bulk);
  const auto time = [&](const Band& band) {
    const bool cut = band.heads_per_unit != policy.group || band.query_parts > 1;
    const float steps = average_steps(load, band) + (cut ? policy.cut_steps : 0);
    return std::ceil(waves(band, in_tail) - spare_steps / steps - 0.01F) * steps;
  };

  Band tail = bulk;
  const auto consider = [&](const Band& band) { tail = time(band) < time(tail) ? band : tail; };
  for (int32_t unit = bulk.heads_per_unit; unit > 0; --unit) {
    if (policy.group % unit == 0) consider({.heads_per_unit = unit});
  }
  // Under a window, most parts of the queries would be empty.
  const bool whole_rows = load.cost.average > 0.75F * static_cast<float>(load.query_tiles);
  for (int32_t parts = 2; whole_rows && parts <= lesser(load.query_tiles, 32); ++parts) {
    consider({.query_parts = static_cast<uint32_t>(parts)});
  }
  return {0, load.tiles, fill_band(policy, load, bulk, 0, heads - in_tail, false),
          fill_band(policy, load, tail, heads - in_tail, in_tail, true)};
}

// Gives each unit a tile index for each piece of its table, and cuts the tail's units.
void take_pieces(const Policy& policy, const BinLoad& load, Schedule& schedule) {
  Bin& bin = schedule.bin;
  PieceTables& tables = schedule.tables;
  if (tables.tail_cut > 0) {
    const Band cut{.query_parts = static_cast<uint32_t>(ceil_div(tables.tail_cut, bin.tail.heads_per_unit))};
    bin.tail =
        fill_band(policy, load, cut, bin.tail.first_head, bin.tail.units * bin.tail.heads_per_unit, true);
    tables.first_tail_slot =
        static_cast<int32_t>(load.sequences) * (policy.heads / policy.group) * tables.slots;
  }
  bin.set_tiles(tables.pieces);
}

void plan_on_host(const Problem& problem, const Policy& policy, Schedule& schedule) {
  const Tiling& tiling = policy.tiling;
  schedule.sequence = typical_sequence(problem);
  schedule.inner_batch = static_cast<uint32_t>(problem.inner_batch);
  schedule.query_tiles = problem.sequences() > 0 ? tiling.query_tiles(schedule.sequence) : 0;
  schedule.key_tiles = tiling.key_tiles(schedule.sequence);
  BinLoad load{.sequences = static_cast<uint32_t>(problem.sequences()),
               .tiles = tiling.work_tiles(schedule.sequence),
               .query_tiles = schedule.query_tiles,
               .cost = tiling.cost(schedule.sequence)};
  load.all_steps = load.cost.average * static_cast<float>(problem.sequences() * policy.heads * load.tiles);
  const bool even =
      policy.cut_steps > 0 && policy.fixed_heads_per_unit == 0 && load.all_steps > 0 && load.cost.is_even();
  schedule.bin = even ? make_even_bin(policy, load) : make_bin(policy, load, 0);
  if (schedule.tables.pieces > 0) take_pieces(policy, load, schedule);
}

// Planning on the device takes about 7 us. A small call instead gives every sequence the tile indices of the
// longest that there can be, and its schedulers skip those that a sequence lacks. False if there are too
// many.
bool plan_unsorted(const Problem& problem, const Policy& policy, Planned& planned) {
  // With `deterministic`, a sequence's cuts must not depend on how many others there are.
  if (policy.ring_entries > 0 || (policy.tiling.by_keys && problem.deterministic)) return false;
  const Tiling& tiling = policy.tiling;
  const Sequence longest = sequence_of_lengths(problem, problem.queries.rows, problem.keys.rows);
  const double units = static_cast<double>(problem.sequences()) * policy.heads;
  const double most = swept("planner", PlannerChoices{}).unsorted_waves * policy.blocks;
  if (units * tiling.work_tiles(longest) > most || units * tiling.query_tiles(longest) > most) return false;

  Schedule& schedule = planned.schedule;
  schedule.reads_lengths = true;
  schedule.inner_batch = static_cast<uint32_t>(problem.inner_batch);
  schedule.query_tiles = units > 0 ? tiling.query_tiles(longest) : 0;
  schedule.key_tiles = tiling.key_tiles(longest);
  planned.query_slots = static_cast<int32_t>(problem.sequences()) * schedule.query_tiles;
  planned.key_slots = tiling.by_keys ? static_cast<int32_t>(problem.sequences()) * schedule.key_tiles : 0;
  const Sequence typical = typical_sequence(problem);
  BinLoad load{.sequences = static_cast<uint32_t>(problem.sequences()),
               .tiles = tiling.work_tiles(longest),
               .query_tiles = schedule.query_tiles,
               .cost = tiling.cost(typical)};
  if (units == 0 || load.tiles == 0) return true;
  load.cost = {greater(load.cost.longest, 1.0F), greater(load.cost.average, 1.0F)};
  load.all_steps = load.cost.average * static_cast<float>(units * tiling.work_tiles(typical));
  const Band cut = cut_work(policy, load, policy.tail_share);
  schedule.bin = {0, load.tiles, {}, fill_band(policy, load, cut, 0, static_cast<uint32_t>(units), true)};
  schedule.bin.tail.group = schedule.bin.tail.units;
  return true;
}

// Of pieces of `size` rows.
int64_t most_pieces(const Problem& problem, const Side& side, int32_t size) {
  const int64_t pieces = problem.sequences() * ceil_div(side.longest, size);
  if (!side.offsets.given()) return pieces;
  return lesser(pieces, problem.outer_batch * (side.rows / size) + problem.sequences());
}

}  // namespace

int32_t most_query_tiles(const Problem& problem, const Tiling& tiling) {
  int64_t tiles = most_pieces(problem, problem.queries, tiling.query_tile);
  if (tiling.packed_heads > 1) {
    const int64_t warps =
        most_pieces(problem, problem.queries, tiling.queries_per_warp()) * tiling.warps_per_query();
    tiles = lesser(problem.sequences() * tiling.query_tiles(problem.queries.longest),
                   warps / tiling.warps() + problem.sequences());
  }
  return static_cast<int32_t>(lesser<int64_t>(tiles, INT32_MAX));
}

int32_t most_key_tiles(const Problem& problem, const Tiling& tiling) {
  return static_cast<int32_t>(
      lesser<int64_t>(most_pieces(problem, problem.keys, tiling.key_tile), INT32_MAX));
}

Sequence typical_sequence(const Problem& problem) {
  const auto length = [](const Side& side) { return side.offsets.given() ? side.typical : side.rows; };
  return sequence_of_lengths(problem, length(problem.queries), length(problem.keys));
}

namespace {

// Without the counter, unless the plan is made on the device.
Planned plan_tiles(Launcher& launcher, const Problem& problem, const Policy& policy,
                   const PieceTables& tables) {
  Planned planned;
  planned.schedule.tables = tables;
  planned.query_slots = most_query_tiles(problem, policy.tiling);
  planned.key_slots = most_key_tiles(problem, policy.tiling);
  Schedule& schedule = planned.schedule;
  schedule.heads = policy.heads;
  schedule.group = policy.group;
  schedule.lookahead = policy.lookahead;

  if (!problem.ragged()) {
    plan_on_host(problem, policy, schedule);
  } else if (!plan_unsorted(problem, policy, planned)) {
    plan_on_device(launcher, problem, policy, planned);
    return planned;
  }
  planned.blocks = lesser<int64_t>(schedule.bin.work_tiles(), policy.blocks);
  return planned;
}

}  // namespace

Planned plan(Launcher& launcher, const Problem& problem, const Policy& policy, const PieceTables& tables) {
  Planned planned = plan_tiles(launcher, problem, policy, tables);
  if (!planned.on_device) planned.schedule.next_tile_index = launcher.call().take<uint32_t>(1);
  return planned;
}

Policy query_work_policy(const Problem& problem, const DeviceInfo& device, const Tiling& tiling) {
  return {.tiling = tiling,
          .heads = static_cast<int32_t>(problem.heads / tiling.packed_heads),
          .group = static_cast<int32_t>(problem.group() / tiling.packed_heads),
          .blocks = device.multiprocessors,
          .lookahead = 4,
          .tail_waves = 2.5F};
}

Planned plan_query_work(Launcher& launcher, const Problem& problem, const Policy& policy,
                        const PieceTables& tables, bool draws) {
  Planned planned = plan_tiles(launcher, problem, policy, tables);
  if (planned.on_device) return planned;
  // A run takes the counter only if it will count there, and so may need no workspace at all.
  Schedule& schedule = planned.schedule;
  if (launcher.call().runs() && (!draws || schedule.bin.work_tiles() == planned.blocks)) return planned;
  if (const std::optional<int> place = launcher.stream_place()) {
    schedule.stream_place = *place;  // which spares the host a second launch
  } else {
    schedule.next_tile_index = launcher.call().take<uint32_t>(1);
    launcher.zero(schedule.next_tile_index, sizeof(uint32_t));
  }
  return planned;
}

}  // namespace heedful::cuda::hopper
