// The host's side of kernels/schedule/split_kv.h.
#include "cuda/hopper/budgets.h"
#include "cuda/hopper/planner.h"
#include "cuda/kernels/support/params.h"
#include "cuda/support/tile_lists.h"

namespace heedful::cuda::hopper {
namespace {

int32_t gathered_steps(const Problem& problem, const Tiling& tiling) {
  return gathers_keys(problem) ? greater(ceil_div(problem.index_count, tiling.key_tile), 1) : 0;
}

// For each unit of all sequences, at most. The parts of all split tiles are no more than the cut allows.
int64_t most_partials(const SplitPolicy& policy) {
  return int64_t{policy.finest_cut} * policy.blocks / policy.units;
}

}  // namespace

int32_t splits_on_host(const Problem& problem, const Tiling& tiling, int blocks, int finest_cut) {
  const SplitPolicy policy{
      .units = static_cast<int32_t>(problem.sequences() * problem.heads / tiling.packed_heads),
      .blocks = blocks,
      .finest_cut = finest_cut,
      .gathered_steps = gathered_steps(problem, tiling)};
  const auto each = SplitSequence::of(typical_sequence(problem), tiling, policy);
  if (each.steps(policy) == 0) return 1;
  const auto splits_at = [&](int cut) { return each.splits_at(cut, policy, each.steps(policy)); };
  return splits_at(
      best_cut(policy, [&](int cut) { return CutTally::of(each, splits_at(cut), policy).time(blocks); }));
}

Partials take_partials(Call& call, const Problem& problem, const Tiling& tiling, int64_t count) {
  if (count < 2) return {};
  return {.merge_count = call.take<uint32_t>(1),
          .tiles = call.take<SplitTile>(count / 2),
          .most_tiles = static_cast<int32_t>(count / 2),
          .outs = call.take<float>(count * tiling.query_tile * problem.value_dim),
          .totals = call.take<PartialTotals>(count * tiling.query_tile)};
}

int64_t plan_splits(Launcher& launcher, const Problem& problem, const Tiling& tiling, int finest_cut,
                    float compute_bias, const Padding& padding, SplitSchedule& schedule, Partials& partials) {
  Call& call = launcher.call();
  const DeviceInfo& device = launcher.device();
  const int64_t key_bytes = 2 * int64_t{problem.head_dim + problem.value_dim};
  SplitPolicy& policy =
      schedule.policy = {.units = static_cast<int32_t>(problem.heads / tiling.packed_heads),
                         .blocks = device.multiprocessors,
                         .finest_cut = finest_cut,
                         .section_keys = static_cast<int32_t>(device.l2_bytes / 3 / key_bytes),
                         .gathered_steps = gathered_steps(problem, tiling),
                         .compute_bias = compute_bias};
  schedule.group = static_cast<int32_t>(problem.group() / tiling.packed_heads);
  const int32_t query_slots = most_query_tiles(problem, tiling);

  int64_t work_tiles = 0;
  if (problem.ragged()) {
    const int64_t most_splits =
        greater(ceil_div(problem.keys.longest, tiling.key_tile), policy.gathered_steps);
    const int64_t parts = lesser(most_partials(policy), query_slots * most_splits) * policy.units;
    work_tiles = int64_t{query_slots} * policy.units + parts;
    partials = take_partials(call, problem, tiling, parts);
    schedule.queues = call.take<SplitQueues>(1);
    schedule.sequences = call.take<SplitSequence>(problem.sequences());
    schedule.slot_owners = call.take<int32_t>(work_tiles / policy.units);
    // One block plans, and the others fill the padding meanwhile.
    const int64_t padded = ceil_div<int64_t>(padding.warps(problem.queries.rows), kSplitPlanThreads / 32);
    const Grid grid{.blocks = 1 + lesser(padded, int64_t{16} * policy.blocks),
                    .threads = kSplitPlanThreads,
                    .shared_bytes = kSplitPlanSharedBytes,
                    .dependent_launch = true};
    launcher.launch(with_tiling({"cuda/kernels/schedule/plan_splits.cuh", "PlanSplits"}, tiling), grid,
                    SplitPlanParams{problem, padding, schedule, partials.merge_count, query_slots});
  } else {
    schedule.each = SplitSequence::of(typical_sequence(problem), tiling, policy);
    schedule.each.splits = splits_on_host(problem, tiling, policy.blocks, finest_cut);
    schedule.inner_batch = static_cast<uint32_t>(problem.inner_batch);
    work_tiles = int64_t{query_slots} * policy.units * schedule.each.splits;
    schedule.work_tiles = static_cast<uint32_t>(work_tiles);
    partials = take_partials(call, problem, tiling, schedule.each.splits > 1 ? work_tiles : 0);
    if (partials.most_tiles > 0) launcher.zero(partials.merge_count, sizeof(uint32_t));
  }
  return lesser<int64_t>(work_tiles, policy.blocks);
}

void merge_splits(Launcher& launcher, const Problem& problem, const Tiling& tiling,
                  const SplitMergeParams& params) {
  const int64_t threads =
      int64_t{params.partials.most_tiles} * tiling.query_tile * problem.value_dim / kPiece;
  const int64_t resident = int64_t{4} * launcher.device().multiprocessors;
  launcher.launch(with_tiling({"cuda/kernels/schedule/merge_splits.cuh", "MergeSplits"}, tiling)
                      .set("kValueDim", problem.value_dim),
                  {.blocks = lesser(ceil_div<int64_t>(threads, kSplitMergeThreads), resident),
                   .threads = kSplitMergeThreads,
                   .dependent_launch = true},
                  params);
}

}  // namespace heedful::cuda::hopper
