#include "cuda/hopper/fp32.h"

#include <numbers>

#include "cuda/hopper/passes.h"
#include "cuda/hopper/variants.h"
#include "cuda/kernels/hopper/fp32/params.h"
#include "cuda/support/destination.h"
#include "cuda/support/tile_lists.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper::fp32 {
namespace {

// A tensor as a kernel's producers take it.
struct Operand {
  View view;
  TensorMap map;
};

Operand as_it_is(const Launcher& launcher, const View& view, int size, int box_rows) {
  return {in_16_bits(view), row_map(launcher, in_16_bits(view), 2 * size, box_rows)};
}

struct Streamed {
  Operand operands[2];
  PieceScales scales;
};

Extents extents_of_pieces(const Problem& problem, bool of_keys, int which) {
  const int size = which == kOfHeadDim ? problem.head_dim : problem.value_dim;
  const int columns = pieces(problem) == 2 ? split_width(size) : round_up(size, 16);
  return of_keys ? key_extents(problem, columns) : query_extents(problem, columns);
}

// For the pieces of a pair. The backward pass is done with one pair before it splits the other.
using Room = std::array<void*, 2>;

Room take_room(Call& call, const Problem& problem, bool for_queries_too) {
  const auto take = [&](int which) {
    const Extents of_keys = extents_of_pieces(problem, true, which);
    const Extents of_queries = extents_of_pieces(problem, false, which);
    const bool more = for_queries_too && element_count(of_queries) > element_count(of_keys);
    return compact_view(call, DType::kFloat16, more ? of_queries : of_keys).data;
  };
  return {take(kOfHeadDim), take(kOfValueDim)};
}

// Of k and v, or of q and d_out, for a kernel that streams them in tiles of `tile_rows`.
Streamed split(Launcher& launcher, const Problem& problem, bool of_keys, const View& second, int tile_rows,
               const Room& room) {
  Call& call = launcher.call();
  const Extents e = of_keys ? key_extents(problem, 1) : query_extents(problem, 1);
  const int64_t tiles = tiles_of_line(problem, of_keys ? problem.keys : problem.queries, tile_rows);
  const int64_t column_lines = 2 * problem.sequences() * problem.kv_heads;
  SplitParams params{
      .problem = problem,
      .from = {of_keys ? problem.k : problem.q, second},
      .to = {},
      .scales = {compact_view(call, DType::kInt32, {e.outer, e.inner, e.heads, 1, tiles * tile_rows}),
                 call.take<float>(column_lines * kWidestHead)}};
  Streamed streamed{{}, params.scales};
  for (const int which : {kOfHeadDim, kOfValueDim}) {
    const Extents extents = extents_of_pieces(problem, of_keys, which);
    Call only_strides = Call::measuring(call.device());
    params.to[which] = with_row_stride(compact_view(only_strides, DType::kFloat16, extents), extents);
    params.to[which].data = room[which];
    streamed.operands[which] = {params.to[which],
                                row_map(launcher, params.to[which], extents.columns, tile_rows)};
  }

  const auto kernel = [&](const char* name) {
    return KernelSpec("cuda/kernels/hopper/fp32/split.cuh", name)
        .set("kOfKeys", of_keys)
        .set("kHeadDim", problem.head_dim)
        .set("kValueDim", problem.value_dim);
  };
  launcher.launch(kernel("hopper::fp32::ScaleColumns"),
                  {column_lines, kScanThreads, kScanThreads / 32 * kWidestHead * 4, true}, params);
  launcher.launch(kernel("hopper::fp32::SplitRows").set("kRows", tile_rows).set("kPieces", pieces(problem)),
                  {2 * e.outer * e.inner * e.heads * tiles, kSplitThreads, 0, true}, params);
  return streamed;
}

// Gives a kernel's parameters q, k and v.
template <class Params>
void set_operands(Params& params, const Operand& q, const Operand& k, const Operand& v) {
  params.q = q.map;
  params.k = k.map;
  params.v = v.map;
  params.problem.q = q.view;
  params.problem.k = k.view;
  params.problem.v = v.view;
  params.problem.q.dtype = DType::kFloat32;  // which the score pipeline goes by
}

template <class Params>
void set_bias(const Launcher& launcher, Params& params, int query_tile) {
  params.tiled_bias = tiled_bias(params.problem);
  params.bias = bias_map(launcher, params.problem, query_tile);
}

// For the two kernels that stream keys. `params` gets its operands and its work.
template <class Params>
std::pair<KernelSpec, Grid> plan_key_stream(Launcher& launcher, const char* header, const char* name,
                                            Params& params, const Choices& choices, const Room& room) {
  const Problem problem = params.problem;
  const Tiling tiling = choices.tiling();
  params.lists = list_tiles(launcher, problem, params.tiles, tiling, true);
  const Planned planned =
      plan_query_work(launcher, problem, query_work_policy(problem, launcher.device(), tiling));
  params.schedule = planned.schedule;
  set_bias(launcher, params, choices.query_tile);
  KernelSpec spec = key_stream_variant(header, name, params, choices);
  spec.set("kPieces", pieces(problem))
      .set("kStreamsKeys", true)
      .set("kPageRows", 0)
      .set("kSplitsKeys", false)
      .set("kGathers", false);

  const Streamed streamed = split(launcher, problem, true, problem.v, choices.key_tile, room);
  params.piece_scales = streamed.scales;
  set_operands(params, as_it_is(launcher, problem.q, problem.head_dim, choices.query_tile),
               streamed.operands[kOfHeadDim], streamed.operands[kOfValueDim]);
  return {spec, persistent_grid(planned.blocks, choices.query_tile / 64)};
}

// Its prologue writes the deltas.
void key_gradients(Launcher& launcher, const BackwardParams& common, const Room& room) {
  Call& call = launcher.call();
  BackwardParams params = common;
  const Problem& problem = common.problem;
  const Choices choices = choose(Kernel::kKeyGradients, problem, launcher.device());
  const BackwardTiles tiles{
      .query_tile = choices.query_tile, .key_tile = choices.key_tile, .stages = choices.stages};
  Policy policy = choose_policy(problem, launcher.device(), tiles);
  policy.fixed_parts = choose_query_parts(problem, policy);
  params.lists = list_tiles(launcher, problem, params.tiles, tiles.tiling(), true);
  const Planned planned = plan(launcher, problem, policy);
  params.schedule = planned.schedule;
  params.scratch = take_statistics(call, problem, tiles, planned);
  params.lse_factor = std::numbers::log2e_v<float>;
  launch_prologue(launcher, params, tiles, planned);
  Gradients& gradients = params.gradients;
  if (!gradients.d_k.given() && !gradients.d_v.given()) return;

  set_bias(launcher, params, tiles.query_tile);
  KernelSpec spec =
      variant("cuda/kernels/hopper/fp32/backward_keys.cuh", "hopper::fp32::BackwardKeys", params, tiles);
  spec.set("kPieces", pieces(problem))
      .set("kStreamsKeys", false)
      .set("kGradientType", DType::kFloat32)
      .set("kInitializesScores", false)
      .set("kStatisticsTile", false)
      .set("kKeyStages", 1)
      .set("kDeterministic", false);

  const Streamed streamed = split(launcher, problem, false, gradients.d_out, tiles.query_tile, room);
  params.piece_scales = streamed.scales;
  set_operands(params, streamed.operands[kOfHeadDim],
               as_it_is(launcher, problem.k, problem.head_dim, tiles.key_tile),
               as_it_is(launcher, problem.v, problem.value_dim, tiles.key_tile));
  gradients.d_out = streamed.operands[kOfValueDim].view;
  params.d_out = streamed.operands[kOfValueDim].map;

  const int parts = policy.group / policy.fixed_heads_per_unit * policy.fixed_parts;
  const auto d_k = Destination::of_heads(call, gradients.d_k, key_extents(problem, problem.head_dim), parts);
  const auto d_v = Destination::of_heads(call, gradients.d_v, key_extents(problem, problem.value_dim), parts);
  gradients.d_k = d_k.view();
  gradients.d_v = d_v.view();
  launcher.launch(spec, persistent_grid(planned.blocks, 2), params);
  d_k.finish(launcher);
  d_v.finish(launcher);
}

// Sums of more terms than this would pass fp32's bound on the error, so they are kept in fixed point.
bool sums_bias_in_fixed_point(const Problem& problem, const Extents& of_bias) {
  constexpr double kMostTerms = 16384;
  const double terms = static_cast<double>(problem.sequences() * problem.heads) /
                       static_cast<double>(of_bias.outer * of_bias.inner * of_bias.heads) *
                       (of_bias.rows == 1 ? ceil_div(problem.queries.longest, kWarpRows) : 1);
  return terms > (problem.deterministic ? 1 : kMostTerms);
}

void query_gradient(Launcher& launcher, const BackwardParams& common, const Room& room) {
  const Problem& problem = common.problem;
  const View& d_bias = common.gradients.d_bias;
  const Extents of_bias = score_extents(problem, d_bias);
  const bool fixed_point = d_bias.given() && sums_bias_in_fixed_point(problem, of_bias);
  BackwardParams params = common;
  params.scattered_bias = {clear_sums(launcher, d_bias, of_bias, fixed_point), fixed_point};
  const Choices choices = choose(Kernel::kQueryGradient, problem, launcher.device());
  auto [spec, grid] = plan_key_stream(launcher, "cuda/kernels/hopper/fp32/backward_queries.cuh",
                                      "hopper::fp32::BackwardQueries", params, choices, room);
  spec.set("kAddsToBias", d_bias.given())
      .set("kSumsBiasRows", d_bias.given() && of_bias.rows == 1)
      .set("kFixedPoint", fixed_point);
  const Operand d_out = as_it_is(launcher, common.gradients.d_out, problem.value_dim, choices.query_tile);
  params.gradients.d_out = d_out.view;
  params.d_out = d_out.map;
  if (fixed_point) {
    launcher.launch(spec, grid, params);
    params.scattered_bias.finds_largest = false;
    params.schedule =
        plan_query_work(launcher, problem, query_work_policy(problem, launcher.device(), choices.tiling()))
            .schedule;
  }
  launcher.launch(spec, grid, params);
  finish_sums(launcher, params.scattered_bias.sums, d_bias, of_bias);
}

}  // namespace

const char* lacking(const Request& request) {
  const Problem& problem = request.problem;
  if (widest(problem) > kWidestHead) return "head sizes above 128";
  if (problem.sequences() == 0 || problem.queries.longest == 0 || problem.keys.longest == 0 ||
      problem.queries.rows == 0 || problem.keys.rows == 0)
    return "an empty call";
  if (problem.page_table.given() || problem.kv_indices.given()) return "pages or kv_indices";
  if (problem.batch_invariant) return "batch_invariant";
  // Their kernels are the portable ones, whose scores have other last bits.
  if (problem.precise_gradients || problem.modifiers.score_mod != nullptr)
    return "precise_gradients or a score_mod";
  if (problem.bias.given() && (problem.bias.column == 0 || problem.kv_starts.given()))
    return "a bias with no key axis, or with kv_starts";
  return nullptr;
}

void forward(Launcher& launcher, const Problem& given, const Results& results) {
  const Problem problem = readable(launcher, given);
  const Extents extents = query_extents(problem, problem.value_dim);
  const auto out = Destination::of_rows(launcher.call(), results.out, DType::kFloat32, extents);
  ForwardParams params{};
  params.problem = problem;
  params.results = {out.view(), results.lse, results.lse_residual, results.max_logits};
  params.constants = score_constants(problem);
  params.tiles = scan_tiles(launcher, problem, bias_is_worth_scanning(problem, launcher.device()));
  const Choices choices = choose(Kernel::kForward, problem, launcher.device());
  auto [spec, grid] =
      plan_key_stream(launcher, "cuda/kernels/hopper/fp32/forward.cuh", "hopper::fp32::Forward", params,
                      choices, take_room(launcher.call(), problem, false));
  spec.set("kOutType", DType::kFloat32)
      .set("kMaxLogits", results.max_logits.given())
      .set("kPingPong", choices.ping_pong)
      .set("kSplitSchedule", false)
      .set("kSkipsIdleRows", true)
      .set("kWritesTiles", false);
  launcher.launch(spec, grid, params);
  fill_query_padding(launcher, given, out.view(), problem.value_dim, results.lse, results.lse_residual,
                     grid.blocks > 0);
  out.finish(launcher);
}

void backward(Launcher& launcher, const BackwardParams& common) {
  const Room room = take_room(launcher.call(), common.problem, true);
  key_gradients(launcher, common, room);
  if (common.gradients.d_q.given() || common.gradients.d_bias.given()) query_gradient(launcher, common, room);
}

}  // namespace heedful::cuda::hopper::fp32
