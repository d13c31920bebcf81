#include "cuda/hopper/planner.h"

#include <cmath>

#include "cuda/hopper/tuning.h"

namespace heedful::cuda::hopper {
namespace {

void plan_on_device(Launcher& launcher, const Problem& problem, const Policy& policy, Planned& planned) {
  Call& call = launcher.call();
  const PlanParams params{
      .problem = problem,
      .policy = policy,
      .next_ticket = planned.schedule.next_ticket,
      .planned = call.take<PlannedBins>(1),
      .unsorted = call.take<PlacedSequence>(problem.sequences()),
      .sorted = call.take<PlacedSequence>(problem.sequences()),
      .slot_owners = policy.tiling.by_keys ? call.take<int32_t>(planned.query_slots) : nullptr,
      .query_slots = planned.query_slots,
      .key_slots = planned.key_slots,
  };
  launcher.launch(KernelSpec("cuda/kernels/hopper/plan.cuh", "hopper::Plan"),
                  {.blocks = 1, .threads = kPlanThreads, .shared_bytes = kPlanSharedBytes}, params);
  planned.schedule.planned = params.planned;
  planned.schedule.sorted = params.sorted;
  planned.schedule.slot_owners = params.slot_owners;
}

// Items that are all as long fill whole waves of blocks uncut. Only the rest is cut, into the parts that end
// soonest.
Bin make_even_bin(const Policy& policy, const BinLoad& load) {
  Band bulk = cut_items(policy, load, 1);
  bulk.query_parts = 1;
  const uint32_t heads = load.sequences * policy.heads;
  const int64_t left = int64_t{heads} / bulk.heads_per_unit * load.tiles % policy.blocks;
  const auto in_tail = static_cast<uint32_t>(
      round_up<int64_t>(ceil_div<int64_t>(left, load.tiles) * bulk.heads_per_unit, policy.group));
  const auto waves = [&](const Band& band, uint32_t of_heads) {
    const int64_t items = int64_t{of_heads} / band.heads_per_unit * band.query_parts * load.tiles;
    return static_cast<float>(items) / static_cast<float>(policy.blocks);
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

void plan_on_host(const Problem& problem, const Policy& policy, Schedule& schedule) {
  const Tiling& tiling = policy.tiling;
  schedule.sequence = typical_sequence(problem);
  schedule.inner_batch = static_cast<uint32_t>(problem.inner_batch);
  schedule.query_tiles = problem.sequences() > 0 ? tiling.query_tiles(schedule.sequence) : 0;
  schedule.key_tiles = tiling.key_tiles(schedule.sequence);
  BinLoad load{.sequences = static_cast<uint32_t>(problem.sequences()),
               .tiles = tiling.items(schedule.sequence),
               .query_tiles = schedule.query_tiles,
               .cost = tiling.cost(schedule.sequence)};
  load.all_steps = load.cost.average * static_cast<float>(problem.sequences() * problem.heads * load.tiles);
  const bool even =
      policy.cut_steps > 0 && policy.fixed_heads_per_unit == 0 && load.all_steps > 0 && load.cost.is_even();
  schedule.bin = even ? make_even_bin(policy, load) : make_bin(policy, load, 0);
}

}  // namespace

int32_t most_tiles(const Problem& problem, const Side& side, int32_t tile) {
  int64_t tiles = problem.sequences() * ceil_div(side.longest, tile);
  if (side.offsets.given())
    tiles = lesser(tiles, problem.outer_batch * (side.rows / tile) + problem.sequences());
  return static_cast<int32_t>(lesser<int64_t>(tiles, INT32_MAX));
}

Sequence typical_sequence(const Problem& problem) {
  Problem alike = problem;
  alike.queries.lengths = alike.keys.lengths = alike.kv_starts = alike.diagonals = {};
  const auto slot = [](const Side& side) {
    return Range{0, side.offsets.given() ? side.typical : side.rows};
  };
  return sequence_in(alike, {}, slot(problem.queries), slot(problem.keys));
}

Planned plan(Launcher& launcher, const Problem& problem, const Policy& policy) {
  Planned planned;
  planned.query_slots = most_tiles(problem, problem.queries, policy.tiling.query_tile);
  planned.key_slots = most_tiles(problem, problem.keys, policy.tiling.key_tile);
  Schedule& schedule = planned.schedule;
  schedule.next_ticket = launcher.call().take<uint32_t>(1);
  schedule.heads = policy.heads;
  schedule.group = policy.group;
  schedule.lookahead = policy.lookahead;

  int64_t items = problem.heads * (policy.tiling.by_keys ? planned.key_slots : planned.query_slots);
  if (problem.ragged()) {
    plan_on_device(launcher, problem, policy, planned);
  } else {
    plan_on_host(problem, policy, schedule);
    items = schedule.bin.tickets();
  }
  planned.blocks = lesser<int64_t>(items, policy.blocks);
  return planned;
}

Planned plan_query_items(Launcher& launcher, const Problem& problem, int query_tile, int key_tile) {
  Planned planned =
      plan(launcher, problem, choose_policy(problem, launcher.device(), {query_tile, key_tile, false}));
  if (problem.ragged()) return planned;
  if (planned.schedule.bin.tickets() == planned.blocks) {
    planned.schedule.next_ticket = nullptr;
  } else if (const std::optional<int> place = launcher.stream_place()) {
    planned.schedule.stream_place = *place;  // which spares the host a second launch
  } else {
    launcher.zero(planned.schedule.next_ticket, sizeof(uint32_t));
  }
  return planned;
}

}  // namespace heedful::cuda::hopper
