#include "cuda/hopper/operands.h"
#include "cuda/hopper/passes.h"
#include "cuda/hopper/short_tuning.h"
#include "cuda/support/destination.h"
#include "cuda/support/score_options.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper {
namespace {

void launch_short(Launcher& launcher, ShortParams& params, const ShortTiles& tiles, DType type,
                  DType key_type) {
  const Problem& problem = params.problem;
  params.q = row_map(launcher, problem.q, problem.head_dim, kRunRows);
  params.k = row_map(launcher, problem.k, problem.head_dim, tiles.key_tile);
  params.v = row_map(launcher, problem.v, problem.value_dim, tiles.key_tile);
  params.d_out = row_map(launcher, params.gradients.d_out, problem.value_dim, kRunRows);
  params.constants = score_constants(problem);
  params.units = static_cast<uint32_t>(problem.sequences() * problem.kv_heads * tiles.parts);
  params.group = static_cast<int32_t>(problem.group());
  params.parts = tiles.parts;
  const bool writes_deltas = params.gradients.d_sinks.given() || params.gradients.d_bias.given();
  const bool many_key_tiles = problem.keys.longest > tiles.key_tile;
  if (writes_deltas || many_key_tiles) params.deltas = compact_row_values(launcher.call(), problem);
  if (many_key_tiles && params.results.out.dtype != DType::kFloat32)
    params.out = row_map(launcher, params.results.out, problem.value_dim, kRunRows);
  if (many_key_tiles && params.gradients.d_q.given()) {
    params.query_sums =
        compact_view(launcher.call(), DType::kFloat32, query_extents(problem, problem.head_dim));
  }
  // bf16 has the range to take the scale in dS, where it costs nothing.
  const bool scales_scores =
      problem.dtype() == DType::kBfloat16 && problem.scale > 0x1p-10 && problem.scale <= 1;

  KernelSpec spec("cuda/kernels/hopper/backward_short.cuh", "hopper::BackwardShort");
  set_score_options(spec, problem, bias_is_tiled(problem));
  spec.set("kHeadDim", problem.head_dim)
      .set("kValueDim", problem.value_dim)
      .set("kOutType", params.results.out.dtype)
      .set("kGradientType", type)
      .set("kKeyGradientType", key_type)
      .set("kKeyTile", tiles.key_tile)
      .set("kManyKeyTiles", many_key_tiles)
      .set("kScoreGroups", tiles.score_groups)
      .set("kSumGroups", tiles.sum_groups)
      .set("kStages", tiles.stages)
      .set("kScalesScores", scales_scores)
      .set("kSinks", problem.sinks.given())
      .set("kLseGradient", params.gradients.d_lse.given())
      .set("kWritesDeltas", writes_deltas)
      .set("kKeyStages", tiles.key_stages)
      .set("kScoreRegisters", tiles.score_registers)
      .set("kSumRegisters", tiles.sum_registers);
  launcher.launch(spec,
                  {.blocks = lesser<int64_t>(params.units, launcher.device().multiprocessors),
                   .threads = 128 * tiles.warpgroups(),
                   .shared_bytes = kSharedBytes,
                   .dependent_launch = true},
                  params);
}

void bias_gradient_after(Launcher& launcher, const ShortParams& done, const Problem& given) {
  BackwardParams params;
  params.problem = done.problem;
  params.results = done.results;
  params.gradients = done.gradients;
  params.deltas = done.deltas;
  params.constants = done.constants;
  params.tiles = scan_tiles(launcher, done.problem, bias_is_worth_scanning(done.problem, launcher.device()));
  bias_gradient(launcher, params, given);
}

}  // namespace

void backward_of_short(Launcher& launcher, const Problem& given, const Results& results,
                       const Gradients& gradients, const ShortTiles& tiles) {
  Call& call = launcher.call();
  ShortParams params;
  const Problem& problem = params.problem;
  params.problem = readable(launcher, given);
  const Extents out_extents = query_extents(problem, problem.value_dim);
  params.results = results;
  params.results.out = readable(launcher, results.out, results.out.dtype, out_extents);

  const DType type = gradients.d_q.given() ? gradients.d_q.dtype : problem.dtype();
  const bool wide_keys =
      tiles.parts > 1 || gradients.d_k.dtype == DType::kFloat32 || gradients.d_v.dtype == DType::kFloat32;
  const DType key_type = wide_keys ? DType::kFloat32 : problem.dtype();
  const auto of_keys = [&](const View& result, int columns) {
    return Destination::of_rows(call, result, key_type, key_extents(problem, columns), tiles.parts);
  };
  const auto d_q = Destination::of_rows(call, gradients.d_q, type, query_extents(problem, problem.head_dim));
  const auto d_k = of_keys(gradients.d_k, problem.head_dim);
  const auto d_v = of_keys(gradients.d_v, problem.value_dim);
  params.gradients = gradients;
  params.gradients.d_out = readable(launcher, gradients.d_out, problem.dtype(), out_extents);
  params.gradients.d_q = d_q.view();
  params.gradients.d_k = d_k.view();
  params.gradients.d_v = d_v.view();
  params.d_k_part = d_k.part_stride();
  params.d_v_part = d_v.part_stride();

  launch_short(launcher, params, tiles, type, key_type);
  if (gradients.d_bias.given()) bias_gradient_after(launcher, params, given);
  sinks_gradient_from_deltas(launcher, given, results, params.deltas, gradients.d_sinks);
  for (const Destination* destination : {&d_q, &d_k, &d_v}) destination->finish(launcher);
  fill_query_padding(launcher, given, gradients.d_q, problem.head_dim, {}, {});
  fill_key_padding(launcher, given, gradients.d_k, gradients.d_v);
}

}  // namespace heedful::cuda::hopper
