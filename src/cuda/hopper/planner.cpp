#include "cuda/hopper/planner.h"

#include "cuda/hopper/tuning.h"

namespace heedful::cuda::hopper {
namespace {

int32_t most_tiles(const Problem& problem, const Side& side, int32_t tile) {
  int64_t tiles = problem.sequences() * ceil_div(side.longest, tile);
  if (side.offsets.given())
    tiles = lesser(tiles, problem.outer_batch * (side.rows / tile) + problem.sequences());
  return static_cast<int32_t>(lesser<int64_t>(tiles, INT32_MAX));
}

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
  planned.schedule.unsorted = params.unsorted;
  planned.schedule.slot_owners = params.slot_owners;
}

void plan_on_host(const Problem& problem, const Policy& policy, Schedule& schedule) {
  const Tiling& tiling = policy.tiling;
  schedule.sequence = typical_sequence(problem);
  schedule.inner_batch = static_cast<uint32_t>(problem.inner_batch);
  schedule.query_tiles = problem.sequences() > 0 ? tiling.query_tiles(schedule.sequence) : 0;
  schedule.key_tiles = tiling.key_tiles(schedule.sequence);
  BinLoad load{.sequences = static_cast<uint32_t>(problem.sequences()),
               .tiles = tiling.items(schedule.sequence),
               .cost = tiling.cost(schedule.sequence)};
  load.all_steps = load.cost.average * static_cast<float>(problem.sequences() * problem.heads * load.tiles);
  schedule.bin = make_bin(policy, load, 0);
}

}  // namespace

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
  } else {
    launcher.zero(planned.schedule.next_ticket, sizeof(uint32_t));
  }
  return planned;
}

}  // namespace heedful::cuda::hopper
