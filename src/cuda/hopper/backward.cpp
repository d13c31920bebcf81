#include <numbers>

#include "cuda/hopper/backward_tuning.h"
#include "cuda/hopper/fitted_kernels.h"
#include "cuda/hopper/fp32.h"
#include "cuda/hopper/fused_bias_gradient.h"
#include "cuda/hopper/passes.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/short_tuning.h"
#include "cuda/hopper/stored_scores.h"
#include "cuda/hopper/variants.h"
#include "cuda/hopper/whole_backward.h"
#include "cuda/support/destination.h"
#include "cuda/support/tile_lists.h"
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

// The key tiles, of all key heads, that several work tiles contribute to.
Range shared_key_entries(const Problem& problem, const Planned& planned, const Policy& policy) {
  const auto all = static_cast<int32_t>(planned.key_slots * problem.kv_heads);
  if (problem.ragged()) return policy.fixed_heads_per_unit == policy.group ? Range{} : Range{0, all};
  const auto cuts = [&](const Band& band) {
    return band.units > 0 && (band.heads_per_unit != problem.group() || band.query_parts > 1);
  };
  const Bin& bin = planned.schedule.bin;
  const int32_t slots = planned.schedule.tables.slots;
  const auto of_tail =
      all - static_cast<int32_t>(bin.tail.first_head / problem.group() * planned.schedule.key_tiles);
  if (slots > 0 && policy.fixed_heads_per_unit == policy.group) {
    return {0, static_cast<int32_t>(problem.sequences() * problem.kv_heads * slots) +
                   (planned.schedule.tables.tail_cut > 0 ? of_tail : 0)};
  }
  if (slots > 0) return {0, all};
  if (cuts(bin.bulk)) return {0, all};
  return cuts(bin.tail) ? Range{static_cast<int32_t>(bin.tail.first_head / problem.group() * bin.tiles), all}
                        : Range{};
}

void take_sums(Launcher& launcher, BackwardParams& params, const BackwardTiles& tiles, const Planned& planned,
               const Policy& policy) {
  Call& call = launcher.call();
  const Problem& problem = params.problem;
  BackwardScratch& scratch = params.scratch;
  if (params.gradients.d_q.given() && problem.keys.longest > tiles.key_tile) {
    const int floats = query_sum_floats(tiles.query_tile, problem.head_dim) * kSumThreads;
    const int64_t entries =
        lesser<int64_t>(choose_ring_entries(problem, launcher.device(), policy, planned.schedule),
                        planned.query_slots * problem.heads);
    scratch.query_sums = call.take<float>(entries * floats);
    scratch.ring_entries = static_cast<int32_t>(greater<int64_t>(entries, 1));
  }
  const Range shared = shared_key_entries(problem, planned, policy);
  const int floats = (round_up(problem.head_dim, 16) + round_up(problem.value_dim, 16)) * tiles.key_tile;
  scratch.key_states = call.take<SumState>(shared.size());
  scratch.key_sums = call.take<float>(int64_t{shared.size()} * floats);
  scratch.first_key_entry = shared.begin;
  scratch.key_entries = shared.size();
  params.has_key_slots = planned.schedule.tables.slots > 0 && policy.fixed_heads_per_unit == policy.group;
}

// Where the lists' real lengths cut the work, they replace the host's cuts.
PieceTables balance_key_tiles(Launcher& launcher, const BackwardParams& params, Policy& policy) {
  const Problem& problem = params.problem;
  const int32_t unit_heads = lesser(policy.group, params.lists.of_keys.heads_per_slice);
  // The pieces of several heads have no order in which each waits only for earlier ones.
  if (takes_two_kernels(problem) || (problem.deterministic && unit_heads < policy.group)) return {};
  PieceTables tables = choose_piece_tables(problem, params.lists, policy.tiling, unit_heads, policy.blocks);
  if (tables.pieces > 0) policy.fixed_heads_per_unit = unit_heads;
  if (tables.tail_cut > 0) {
    // A tail that is cut needs about one wave: if all lists may be as long, what whole waves leave.
    const Sequence sequence = typical_sequence(problem);
    const int64_t work_tiles =
        problem.sequences() * problem.heads / unit_heads * policy.tiling.key_tiles(sequence);
    const int64_t left = (work_tiles + policy.blocks / 2) % policy.blocks + policy.blocks / 2;
    policy.tail_waves = policy.tiling.cost(sequence).is_even()
                            ? static_cast<float>(left) / static_cast<float>(policy.blocks)
                            : 1;
  }
  balance_lists(launcher, problem, params.lists, policy.tiling, unit_heads, tables, nullptr);
  return tables;
}

// Plans the work tiles of key tiles, and gives `params` what their kernels need.
Planned plan_key_work(Launcher& launcher, BackwardParams& params, const BackwardTiles& tiles,
                      Policy& policy) {
  params.lists = list_tiles(launcher, params.problem, params.tiles, tiles.tiling(), true);
  const PieceTables tables = balance_key_tiles(launcher, params, policy);
  const Planned planned = plan(launcher, params.problem, policy, tables);
  params.lists.are_written |= tables.pieces > 0;
  set_maps(launcher, params, tiles.query_tile, tiles.key_tile);
  params.schedule = planned.schedule;
  params.schedule.by_key_heads = tiles.by_key_heads;
  params.scratch = take_statistics(launcher.call(), params.problem, tiles, planned);
  params.heads_outer = tiles.heads_outer;
  params.lse_factor =
      static_cast<float>(tiles.initializes_scores ? 1 / params.problem.scale : std::numbers::log2e);
  return planned;
}

// Returns whether it has found the bias's gradient too.
bool run_fused(Launcher& launcher, const BackwardParams& common, DType type) {
  FusedParams params{common, {}};
  const Problem& problem = params.problem;
  const bool wanted =
      params.gradients.d_q.given() || params.gradients.d_k.given() || params.gradients.d_v.given();
  const BackwardTiles tiles =
      choose_backward_tiles(problem, launcher.device(), wanted ? params.gradients.d_bias : View{});
  Policy policy = choose_policy(problem, launcher.device(), tiles);
  const FusedBiasGradient bias_gradient(launcher, params, tiles);
  const Planned planned = plan_key_work(launcher, params, tiles, policy);
  params.scratch.stored_scores = bias_gradient.stored_tiles();
  if (wanted) take_sums(launcher, params, tiles, planned, policy);
  launch_prologue(launcher, params, tiles, planned);
  if (!wanted) return false;

  const Gradients& to = params.gradients;
  const bool writes_tiles = tile_bytes(tiles.key_tile, widest(problem)) <= tiles.stage_bytes() &&
                            takes_tiles(to.d_q) && takes_tiles(to.d_k) && takes_tiles(to.d_v);
  if (writes_tiles) {
    params.d_q = row_map(launcher, to.d_q, problem.head_dim, tiles.query_tile);
    params.d_k = row_map(launcher, to.d_k, problem.head_dim, tiles.key_tile);
    params.d_v = row_map(launcher, to.d_v, problem.value_dim, tiles.key_tile);
  }
  KernelSpec spec = variant("cuda/kernels/hopper/backward.cuh", "hopper::Backward", params, tiles);
  spec.set("kGradientType", type)
      .set("kKeyStages", tiles.key_stages)
      .set("kWritesTiles", writes_tiles)
      .set("kSumColumns", tiles.sum_columns)
      .set("kValuePieces", tiles.value_pieces)
      .set("kInitializesScores", tiles.initializes_scores)
      .set("kStatisticsTile", tiles.statistics_tile)
      .set("kBiasGradient", tiles.bias_gradient)
      .set("kStaggers", tiles.staggers)
      .set("kSumsDiagonals", may_sum_diagonals(problem))
      .set("kDeterministic", problem.deterministic);
  launcher.launch(spec, persistent_grid(planned.blocks, 2), params);
  bias_gradient.finish(launcher);
  return tiles.bias_gradient != kBiasGradientApart;
}

// Returns whether it has found dQ too.
bool run_key_gradients(Launcher& launcher, const BackwardParams& common, DType type) {
  BackwardParams params = common;
  const Problem& problem = params.problem;
  const BackwardTiles tiles = choose_backward_tiles(problem, launcher.device(), {});
  Policy policy = choose_policy(problem, launcher.device(), tiles);
  Gradients& gradients = params.gradients;
  const bool wanted = gradients.d_k.given() || gradients.d_v.given();
  const auto chunks =
      wanted ? choose_score_chunks(problem, gradients, policy, launcher.device()) : std::nullopt;
  uint32_t* counters = nullptr;
  if (chunks) {
    const int64_t count = 2 * ceil_div<int64_t>(problem.sequences() * problem.heads, chunks->heads);
    counters = launcher.call().take<uint32_t>(count);
    launcher.zero(counters, count * sizeof(uint32_t));
  }
  const Planned planned = plan_key_work(launcher, params, tiles, policy);
  launch_prologue(launcher, params, tiles, planned);
  if (!wanted) return false;

  const int parts = policy.group / policy.fixed_heads_per_unit;
  Call& call = launcher.call();
  const auto d_k = Destination::of_heads(call, gradients.d_k, key_extents(problem, problem.head_dim), parts);
  const auto d_v = Destination::of_heads(call, gradients.d_v, key_extents(problem, problem.value_dim), parts);
  gradients.d_k = d_k.view();
  gradients.d_v = d_v.view();
  KernelSpec spec = variant("cuda/kernels/hopper/backward_keys.cuh", "hopper::BackwardKeys", params, tiles);
  spec.set("kGradientType", parts > 1 ? DType::kFloat32 : type)
      .set("kInitializesScores", tiles.initializes_scores)
      .set("kStatisticsTile", tiles.statistics_tile)
      .set("kKeyStages", tiles.key_stages)
      .set("kStoresScores", chunks.has_value())
      .set("kSumsDiagonals", may_sum_diagonals(problem))
      .set("kDeterministic", false);
  if (chunks) {
    run_score_chunks(launcher, spec, params, policy, *chunks, counters);
  } else {
    launcher.launch(spec, persistent_grid(planned.blocks, 2), KeyGradientParams{params, {}});
  }
  d_k.finish(launcher);
  d_v.finish(launcher);
  return chunks.has_value();
}

void run_query_gradient(Launcher& launcher, const BackwardParams& common, DType type) {
  BackwardParams params = common;
  const Problem& problem = params.problem;
  const KeyStreamTiles tiles = choose_query_gradient_tiles(problem);
  params.lists = list_tiles(launcher, problem, params.tiles, tiles.tiling());
  Policy policy = query_work_policy(problem, launcher.device(), tiles.tiling());
  const int parts = policy.fixed_parts = choose_query_gradient_parts(problem, policy);
  const Planned planned = plan_query_work(launcher, problem, policy);
  const auto d_q = Destination::of_heads(launcher.call(), params.gradients.d_q,
                                         query_extents(problem, problem.head_dim), parts);
  params.gradients.d_q = d_q.view();
  set_maps(launcher, params, tiles.query_tile, tiles.key_tile);
  params.schedule = planned.schedule;
  KernelSpec spec = key_stream_variant("cuda/kernels/hopper/backward_queries.cuh", "hopper::BackwardQueries",
                                       params, tiles);
  spec.set("kGradientType", parts > 1 ? DType::kFloat32 : type)
      .set("kPageRows", 0)
      .set("kSplitsKeys", parts > 1)
      .set("kGathers", false);
  launcher.launch(spec, persistent_grid(planned.blocks, 2), params);
  d_q.finish(launcher);
}

std::optional<WholeTiles> whole_tiles_if_faster(const Problem& problem, const Results& results,
                                                const Gradients& gradients, const DeviceInfo& device) {
  const auto tiles = choose_whole_tiles(problem, results, gradients, device);
  if (!tiles) return std::nullopt;
  const double to_beat = microseconds_to_beat(problem, time_in_tiled_kernels(problem, gradients, device));
  return tiles->time < to_beat ? tiles : std::nullopt;
}

}  // namespace

BackwardScratch take_statistics(Call& call, const Problem& problem, const BackwardTiles& tiles,
                                const Planned& planned) {
  const int64_t entries = planned.query_slots * problem.heads;
  // With lengths on the device the entries cannot follow that order, and the sums of dQ have no ring.
  const bool in_order = tiles.by_key_heads && !problem.ragged();
  const int bytes = statistics_bytes(tiles.query_tile, tiles.statistics_tile, problem.dropout.threshold > 0);
  return {.statistics = call.take<char>(entries * bytes),
          .query_states = call.take<SumState>(entries),
          .sequences_together = in_order ? static_cast<int32_t>(problem.sequences()) : 1};
}

void launch_prologue(Launcher& launcher, const BackwardParams& params, const BackwardTiles& tiles,
                     const Planned& planned) {
  const Problem& problem = params.problem;
  KernelSpec spec("cuda/kernels/hopper/backward_prologue.cuh", "hopper::BackwardPrologue");
  spec.set("kType", problem.dtype())
      .set("kOutType", params.results.out.dtype)
      .set("kUnroundsLoneValues", params.unrounds_lone_values)
      .set("kValueDim", problem.value_dim)
      .set("kQueryTile", tiles.query_tile)
      .set("kKeyTile", tiles.key_tile)
      .set("kMask", problem.mask.given())
      .set("kTileLists", params.lists.exist)
      .set("kScansBias", params.tiles.bias_cells.given())
      .set("kLists", problem.kv_indices.given())
      .set("kSegments", problem.queries.segments.given())
      .set("kStatisticsTile", tiles.statistics_tile)
      .set("kDropout", problem.dropout.threshold > 0)
      .set("kSumsQueries", !takes_two_kernels(problem));
  set_mask_mod(spec, problem);
  const int64_t blocks = greater<int64_t>(planned.query_slots * problem.heads, 1);
  launcher.launch(spec, {.blocks = blocks, .threads = tiles.query_tile, .dependent_launch = true}, params);
}

bool sums_diagonals(const Problem& problem, const Gradients& gradients) {
  const bool of_keys = gradients.d_k.given() || gradients.d_v.given();
  return widest(problem) <= 256 && (of_keys || (gradients.d_q.given() && !takes_two_kernels(problem))) &&
         gradients_follow_diagonals(problem, gradients);
}

void backward(Launcher& launcher, const Problem& given, const Results& given_results,
              const Gradients& given_gradients, bool unrounds_lone_values) {
  Call& call = launcher.call();
  const auto whole = whole_tiles_if_faster(given, given_results, given_gradients, launcher.device());
  // That kernel reads the bias as it is.
  Problem problem = given;
  if (whole) problem.bias = {};
  problem = readable(launcher, problem);
  if (whole) problem.bias = given.bias;
  const Extents out_extents = query_extents(problem, problem.value_dim);
  Results results = given_results;
  results.out = readable(launcher, results.out, results.out.dtype, out_extents);

  Gradients gradients = without_vanishing_bias(launcher, given, given_gradients);
  const DType type = gradient_type(problem, gradients);
  const auto d_q = Destination::of_rows(call, gradients.d_q, type, query_extents(problem, problem.head_dim));
  const auto d_k = Destination::of_rows(call, gradients.d_k, type, key_extents(problem, problem.head_dim));
  const auto d_v = Destination::of_rows(call, gradients.d_v, type, key_extents(problem, problem.value_dim));
  gradients.d_out = readable(launcher, gradients.d_out, problem.dtype(), out_extents);
  gradients.d_q = with_row_stride(d_q.view(), out_extents);
  gradients.d_k = with_row_stride(d_k.view(), key_extents(problem, problem.head_dim));
  gradients.d_v = with_row_stride(d_v.view(), key_extents(problem, problem.value_dim));

  const bool needs_deltas =
      gradients.d_sinks.given() || (gradients.d_bias.given() && !whole) || takes_two_kernels(problem);
  BackwardParams params;
  params.problem = problem;
  params.results = results;
  params.unrounds_lone_values = unrounds_lone_values;
  params.gradients = gradients;
  params.deltas = needs_deltas ? compact_row_values(call, problem) : View{};
  params.constants = score_constants(problem);
  if (sums_diagonals(given, given_gradients))
    params.diagonals = take_diagonal_sums(launcher, given, gradients);
  const bool wide = widest(problem) > 256;
  if (!whole)
    params.tiles = scan_tiles(launcher, problem, !wide && bias_is_worth_scanning(problem, launcher.device()));
  bool has_bias_gradient = whole.has_value();
  if (whole) {
    whole_backward(launcher, params, type, *whole);
  } else if (wide && gathers_keys(problem)) {
    token_backward(launcher, params, type);
  } else if (wide) {
    wide_backward(launcher, params, type);
  } else if (problem.dtype() == DType::kFloat32) {
    fp32::backward(launcher, params);
    has_bias_gradient = true;
  } else if (takes_two_kernels(problem)) {
    if (!run_key_gradients(launcher, params, type) && gradients.d_q.given())
      run_query_gradient(launcher, params, type);
  } else {
    has_bias_gradient = run_fused(launcher, params, type);
  }
  const bool overlaps = !whole && !wide && (gradients.d_q.given() || !takes_two_kernels(problem));
  fill_query_padding(launcher, given, gradients.d_q, problem.head_dim, {}, {}, overlaps);
  fill_key_padding(launcher, given, gradients.d_k, gradients.d_v, overlaps);
  if (params.diagonals.length > 0) scatter_diagonal_sums(launcher, given, params.diagonals, gradients);
  if (gradients.d_bias.given() && !has_bias_gradient) bias_gradient(launcher, params, given);
  sinks_gradient_from_deltas(launcher, given, results, params.deltas, gradients.d_sinks);
  for (const Destination* destination : {&d_q, &d_k, &d_v}) destination->finish(launcher);
}

}  // namespace heedful::cuda::hopper
