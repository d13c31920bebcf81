#include "cuda/hopper/passes.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/variants.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper {
namespace {

// The kernels write all three in one type.
DType gradient_type(const Problem& problem, const Gradients& gradients) {
  for (const View* view : {&gradients.d_q, &gradients.d_k, &gradients.d_v}) {
    if (view->dtype == DType::kFloat32) return DType::kFloat32;
  }
  return problem.dtype();
}

// The key tiles, of all key heads, whose query heads are shared out among several items.
Range shared_key_entries(const Problem& problem, const Planned& planned) {
  const auto all = static_cast<int32_t>(planned.key_slots * problem.kv_heads);
  if (problem.group() == 1) return {};
  if (problem.ragged()) return {0, all};
  const Bin& bin = planned.schedule.bin;
  if (bin.bulk.units > 0 && bin.bulk.heads_per_unit != problem.group()) return {0, all};
  if (bin.tail.units == 0 || bin.tail.heads_per_unit == problem.group()) return {};
  return {static_cast<int32_t>(bin.tail.first_head / problem.group() * bin.tiles), all};
}

BackwardScratch take_scratch(Call& call, const Problem& problem, const Gradients& gradients,
                             const BackwardTiles& tiles, const Planned& planned) {
  const int64_t entries = planned.query_slots * problem.heads;
  const bool sums_queries = gradients.d_q.given() && problem.keys.longest > tiles.key_tile;
  const int query_floats = query_sum_floats(tiles.query_tile, problem.head_dim) * kSumThreads;
  const int key_floats = (round_up(problem.head_dim, 16) + round_up(problem.value_dim, 16)) * tiles.key_tile;
  const Range shared = shared_key_entries(problem, planned);
  return {
      .statistics = call.take<char>(entries * statistics_bytes(tiles.query_tile)),
      .query_states = call.take<SumState>(entries),
      .query_sums = call.take<float>(sums_queries ? entries * query_floats : 0),
      .key_states = call.take<SumState>(int64_t{shared.size()} * kKeySumsPerTile),
      .key_sums = call.take<float>(int64_t{shared.size()} * key_floats),
      .first_key_entry = shared.begin,
      .key_entries = shared.size(),
  };
}

void launch_prologue(Launcher& launcher, const BackwardParams& main, const BackwardTiles& tiles,
                     const Planned& planned, const View& deltas) {
  const Problem& problem = main.problem;
  KernelSpec spec("cuda/kernels/hopper/backward_prologue.cuh", "hopper::BackwardPrologue");
  spec.set("kType", problem.dtype())
      .set("kOutType", main.results.out.dtype)
      .set("kValueDim", problem.value_dim)
      .set("kQueryTile", tiles.query_tile)
      .set("kKeyTile", tiles.key_tile)
      .set("kMask", problem.mask.given())
      .set("kSegments", problem.queries.segments.given());
  const Grid grid{.blocks = greater<int64_t>(planned.query_slots * problem.heads, 1),
                  .threads = 256,
                  .starts_early = true};
  launcher.launch(
      spec, grid,
      PrologueParams{problem, main.results, main.gradients, main.tiles, main.schedule, main.scratch, deltas});
}

}  // namespace

void backward(Launcher& launcher, const Problem& given, const Results& given_results,
              const Gradients& given_gradients) {
  Call& call = launcher.call();
  const Problem problem = readable(launcher, given);
  const Extents out_extents = query_extents(problem, problem.value_dim);
  Results results = given_results;
  results.out = readable(launcher, results.out, results.out.dtype, out_extents);

  Gradients gradients = given_gradients;
  const DType type = gradient_type(problem, gradients);
  const Destination d_q(call, gradients.d_q, type, query_extents(problem, problem.head_dim));
  const Destination d_k(call, gradients.d_k, type, key_extents(problem, problem.head_dim));
  const Destination d_v(call, gradients.d_v, type, key_extents(problem, problem.value_dim));
  gradients.d_out = readable(launcher, gradients.d_out, problem.dtype(), out_extents);
  gradients.d_q = d_q.view();
  gradients.d_k = d_k.view();
  gradients.d_v = d_v.view();
  fill_query_padding(launcher, given, gradients.d_q, problem.head_dim, {}, {});
  fill_key_padding(launcher, given, gradients.d_k, gradients.d_v);

  const BackwardTiles tiles = choose_backward_tiles(problem);
  const TileMap map = scan_tiles(launcher, problem);
  const Planned planned = plan(
      launcher, problem, choose_policy(problem, launcher.device(), {tiles.query_tile, tiles.key_tile, true}));
  const BackwardParams params{
      .q = row_map(launcher, problem.q, problem.head_dim, tiles.query_tile),
      .k = row_map(launcher, problem.k, problem.head_dim, tiles.key_tile),
      .v = row_map(launcher, problem.v, problem.value_dim, tiles.key_tile),
      .d_out = row_map(launcher, gradients.d_out, problem.value_dim, tiles.query_tile),
      .bias = bias_map(launcher, problem, tiles.query_tile),
      .problem = problem,
      .results = results,
      .gradients = gradients,
      .constants = score_constants(problem),
      .tiles = map,
      .schedule = planned.schedule,
      .scratch = take_scratch(call, problem, gradients, tiles, planned),
      .heads_outer = tiles.heads_outer,
      .prefetch = tiles.prefetch,
  };
  const View deltas = gradients.d_sinks.given() ? compact_row_values(call, problem) : View{};
  launch_prologue(launcher, params, tiles, planned, deltas);

  if (gradients.d_q.given() || gradients.d_k.given() || gradients.d_v.given()) {
    KernelSpec spec = variant("cuda/kernels/hopper/backward.cuh", "hopper::Backward", problem, tiles);
    spec.set("kGradientType", type)
        .set("kKeyStages", tiles.key_stages)
        .set("kSumStages", tiles.sum_stages)
        .set("kEarlyValues", tiles.early_values)
        .set("kDeterministic", problem.deterministic);
    launcher.launch(spec, persistent_grid(planned.blocks, 2), params);
  }
  sinks_gradient_from_deltas(launcher, given, results, deltas, gradients.d_sinks);
  for (const Destination* destination : {&d_q, &d_k, &d_v}) destination->finish(launcher);
}

}  // namespace heedful::cuda::hopper
