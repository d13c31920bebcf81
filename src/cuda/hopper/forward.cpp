#include <numeric>

#include "core/fp8.h"
#include "cuda/decode/decode.h"
#include "cuda/hopper/forward_tuning.h"
#include "cuda/hopper/passes.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/variants.h"
#include "cuda/support/destination.h"
#include "cuda/support/tile_lists.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper {
namespace {

// How many keys one copy brings from a paged cache without crossing a page; 0 without pages.
int page_rows(const Problem& problem, int key_tile) {
  if (!problem.page_table.given()) return 0;
  return problem.kv_starts.given() ? 1 : std::gcd(problem.page_size, key_tile);
}

// Returns the number of blocks.
int64_t plan_work(Launcher& launcher, const ForwardChoices& choices, const Padding& padding,
                  ForwardParams& params) {
  const Problem& problem = params.problem;
  if (choices.split_schedule) {
    params.schedule.lookahead = choices.lookahead;
    return plan_splits(launcher, problem, choices.tiling(), choices.finest_cut, choices.compute_bias, padding,
                       params.splits, params.partials);
  }
  Policy policy = query_work_policy(problem, launcher.device(), choices.tiling());
  policy.blocks *= choices.resident_blocks;
  policy.lookahead = choices.lookahead;
  policy.tail_waves = choices.tail_waves;
  const Tiling tiling = choices.tiling();
  PieceTables tables;
  if (choices.work_batch == 1 && !problem.batch_invariant)
    tables = choose_piece_tables(problem, params.lists, tiling, tiling.packed_heads, policy.blocks);
  params.partials =
      take_partials(launcher.call(), problem, tiling, problem.sequences() * policy.heads * tables.slots);
  balance_lists(launcher, problem, params.lists, tiling, tiling.packed_heads, tables,
                params.partials.merge_count);
  const Planned planned = plan_query_work(launcher, problem, policy, tables, choices.work_batch == 1);
  params.schedule = planned.schedule;
  return planned.blocks;
}

// To all but the product's instruction, a row of q or k is one of half as many 16-bit elements. v is read
// from its copy.
Problem with_fp8_in_pairs(Problem problem) {
  for (View* view : {&problem.q, &problem.k}) {
    view->dtype = DType::kBfloat16;
    for (int64_t* stride : {&view->outer, &view->inner, &view->head, &view->row}) *stride /= 2;
  }
  problem.head_dim /= 2;
  problem.v = {};
  return problem;
}

TransposedValues transpose_values(Launcher& launcher, const CopyPlan& plan, const ForwardChoices& choices) {
  const Problem& problem = plan.problem;
  const int64_t entries = 1 + plan.room / plan.key_tile;
  const int64_t count = entries * problem.kv_heads;
  auto* tiles = launcher.call().take<uint8_t>(count * choices.value_bytes(problem));
  launcher.launch(KernelSpec("cuda/kernels/hopper/transpose_values.cuh", "hopper::TransposeValues")
                      .set("kValueDim", problem.value_dim)
                      .set("kSumsByProduct", choices.sums_by_product)
                      .set("kKeyTile", plan.key_tile)
                      .set("kPaged", problem.page_table.given()),
                  {.blocks = lesser<int64_t>(count, 3 * launcher.device().multiprocessors),
                   .threads = kSupportThreads,
                   .dependent_launch = true},
                  TransposeParams{plan, tiles});
  return {tiles, entries, plan.origins};
}

KernelSpec kernel_for(const ForwardParams& params, const ForwardChoices& choices) {
  if (choices.in_fp8) {
    return key_stream_variant("cuda/kernels/hopper/forward_fp8.cuh", "hopper::Fp8Forward", params, choices);
  }
  if (widest(params.problem) > 256) {
    return key_stream_variant("cuda/kernels/hopper/forward_wide.cuh", "hopper::WideForward", params, choices)
        .set("kHeldColumns", choices.held_columns);
  }
  return key_stream_variant("cuda/kernels/hopper/forward.cuh", "hopper::Forward", params, choices)
      .set("kLongPingPong", choices.long_ping_pong)
      .set("kSpeculates", choices.speculates)
      .set("kEarlyWeights", choices.early_weights);
}

void run_forward(Launcher& launcher, const Problem& given, const Results& results, ForwardChoices choices,
                 const TransposedValues& transposed_values = {}) {
  const Problem problem = readable(launcher, given);
  const Extents extents = query_extents(problem, problem.value_dim);
  const auto out = Destination::of_rows(launcher.call(), results.out, results.out.dtype, extents);
  const View out_rows = with_row_stride(out.view(), extents);
  const Padding padding =
      query_padding(given, out.view(), problem.value_dim, results.lse, results.lse_residual);
  choices.writes_tiles = choices.writes_tiles && takes_tiles(out_rows);

  const int paged = page_rows(problem, choices.key_tile);
  const int key_box = paged > 0 ? paged : choices.key_tile;
  const int query_box = choices.packed_heads > 1 ? kWarpRows : choices.query_tile;
  const auto by_rows = [&](View view) {
    view.row = choices.tiling().row_stride(view);
    return view;
  };
  ForwardParams params{
      .q = row_map(launcher, by_rows(problem.q), problem.head_dim, query_box),
      .k = row_map(launcher, problem.k, problem.head_dim, key_box),
      .v = row_map(launcher, problem.v, problem.value_dim, key_box),
      .bias = bias_map(launcher, problem, query_box),
      .out = choices.writes_tiles ? row_map(launcher, by_rows(out_rows), problem.value_dim, kWarpRows)
                                  : TensorMap{},
      .problem = problem,
      .tiled_bias = tiled_bias(problem),
      .results = {out_rows, results.lse, results.lse_residual, results.max_logits},
      .constants = score_constants(problem),
      .tiles = scan_tiles(launcher, problem, bias_is_worth_scanning(problem, launcher.device())),
      .lists = {},
      .schedule = {},
      .splits = {},
      .partials = {},
      .transposed_values = transposed_values,
  };
  if (!gathers_keys(problem))
    params.lists = list_tiles(launcher, problem, params.tiles, choices.tiling(), true);
  const int64_t blocks = plan_work(launcher, choices, padding, params);

  KernelSpec spec = kernel_for(params, choices);
  spec.set("kOutType", results.out.dtype)
      .set("kMaxLogits", results.max_logits.given())
      .set("kGathers", gathers_keys(problem))
      .set("kPageRows", paged)
      .set("kSplitSchedule", choices.split_schedule)
      .set("kSplitsKeys", choices.finest_cut > 0 || params.partials.most_tiles > 0)
      .set("kSkipsIdleRows", choices.skips_idle_rows)
      .set("kWritesTiles", choices.writes_tiles);
  launcher.launch(
      spec,
      persistent_grid(blocks, widest(problem) > 256 ? 3 : choices.query_tile / 64, choices.resident_blocks),
      params);
  if (!choices.split_schedule) {
    fill_query_padding(launcher, given, out.view(), problem.value_dim, results.lse, results.lse_residual,
                       blocks > 0);
  }
  if (params.partials.most_tiles > 0) {
    merge_splits(launcher, problem, choices.tiling(),
                 {params.partials, params.results, problem.sinks, params.constants.keep_scale});
  }
  out.finish(launcher);
}

}  // namespace

int fp8_key_tile(const Problem& problem) {
  const bool serves = problem.dtype() == DType::kFloat8E4m3 && widest(problem) <= 256 &&
                      problem.head_dim % 16 == 0 && problem.keys.longest > 0 &&
                      tma_can_read(problem.q, query_extents(problem, problem.head_dim)) &&
                      tma_can_read(problem.k, key_extents(problem, problem.head_dim)) &&
                      rows_are_aligned(problem.v, key_extents(problem, problem.value_dim));
  return serves ? choose_fp8_key_tile(with_fp8_in_pairs(problem)) : 0;
}

void forward(Launcher& launcher, const Problem& problem, const Results& results) {
  // Only the bias's layout matters to the choices, and readable() keeps that.
  const ForwardChoices choices = choose_forward(problem, results, launcher.device());
  if (choices.decodes) {
    decode(launcher, problem, results);
  } else {
    run_forward(launcher, problem, results, choices);
  }
}

void forward_in_fp8(Launcher& launcher, const Problem& given, const CopyPlan& plan, const Results& results) {
  const Problem problem = with_fp8_in_pairs(given);
  const ForwardChoices choices = choose_forward(problem, results, launcher.device(), plan.key_tile);
  run_forward(launcher, problem, results, choices, transpose_values(launcher, plan, choices));
}

}  // namespace heedful::cuda::hopper
