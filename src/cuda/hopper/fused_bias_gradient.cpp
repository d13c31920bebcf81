#include "cuda/hopper/fused_bias_gradient.h"

#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"

namespace heedful::cuda::hopper {

// What a sweep may fix.
struct FusedBiasChoices {
  double cost_factor = 1;  // 0 takes the fused ways wherever they serve
};

template <class Visit>
void for_each_choice(FusedBiasChoices& choices, Visit visit) {
  visit("cost_factor", choices.cost_factor);
}

namespace {

constexpr const char* kCellKernels = "cuda/kernels/hopper/bias_cells.cuh";
// More would lose as much by waiting for the first to store as it takes to clear the sums.
constexpr int kMostSharersUncleared = 8;

int64_t sharers_of(const Problem& problem, const Extents& own) {
  return problem.sequences() * problem.heads / (own.outer * own.inner * own.heads);
}

Sequence widest_sequence(const Problem& problem) {
  if (!problem.ragged()) return typical_sequence(problem);
  return {.batch = {},
          .q_length = problem.queries.longest,
          .kv_length = problem.keys.longest,
          .lowest = -problem.queries.longest,
          .highest = problem.keys.longest};
}

// Whether positions alone decide which tiles have steps, and alike for all sequences.
bool walks_alike(const BackwardParams& params) {
  return !params.problem.ragged() && !has_tables(params.problem) && !params.tiles.bias_cells.given();
}

}  // namespace

BiasGradientChoice choose_bias_gradient(const Problem& problem, const DeviceInfo& device,
                                        const View& d_bias) {
  const Extents own = score_extents(problem, d_bias);
  if (!d_bias.given() || !problem.bias.given() || element_count(own) == 0 || problem.sequences() == 0)
    return {};
  // Each multiprocessor's tiles of 128 x 128: of the bias, and the visible ones of all that share it.
  constexpr Tiling kTiling{128, 128, true};
  const Sequence s = typical_sequence(problem);
  const auto sharers = static_cast<double>(sharers_of(problem, own));
  const double lines =
      static_cast<double>(own.outer * own.inner * own.heads) * kTiling.key_tiles(s) / device.multiprocessors;
  const double of_bias = lines * kTiling.query_tiles(s);
  const double visible = lines * kTiling.cost(s).average;
  const double steps = visible * sharers;
  const double apart = steps * (1.6 + 0.004 * (problem.head_dim + problem.value_dim)) + 3.3 * of_bias;
  const auto cheaper = [&](int way, double time) {
    return time * swept("backward.bias", FusedBiasChoices{}).cost_factor < apart
               ? BiasGradientChoice{way, time, apart}
               : BiasGradientChoice{kBiasGradientApart, apart, apart};
  };
  const BiasGradientChoice only_apart = cheaper(kBiasGradientApart, apart);

  if (d_bias.column == 0 || widest(problem) > 128) return only_apart;
  if (d_bias.row == 0) return problem.deterministic ? only_apart : cheaper(kBiasGradientByKey, 0.5 * steps);
  // Key tiles that begin at kv_start are not the bias's.
  if (problem.kv_starts.given()) return only_apart;
  if (sharers == 1 && d_bias.dtype == problem.dtype())
    return cheaper(kBiasGradientStored, 0.5 * steps + 2 * (of_bias - visible));
  if (problem.deterministic) return only_apart;

  // L2 bounds the additions. Large sums leave it between outer sequences, and between bins of lengths.
  const int64_t bins =
      problem.ragged() ? lesser<int64_t>(kTiling.key_tiles(s), problem.inner_batch / own.inner) : 1;
  const bool stays = 8 * element_count(own) < static_cast<double>(device.l2_bytes);
  const int64_t returns = stays ? 0 : problem.outer_batch / own.outer * bins - 1;
  return cheaper(kBiasGradientAdded,
                 1.45 * steps + 1.1 * of_bias + (4 + 1.7 * static_cast<double>(returns)) * visible);
}

FusedBiasGradient::FusedBiasGradient(Launcher& launcher, FusedParams& params, const BackwardTiles& tiles)
    : way_(tiles.bias_gradient) {
  if (way_ == kBiasGradientApart) return;
  const Problem& problem = params.problem;
  const View& d_bias = params.gradients.d_bias;
  const Extents& own = extents_ = score_extents(problem, d_bias);
  cells_.d_bias = {d_bias, rows_are_aligned(d_bias, own)};
  if (way_ == kBiasGradientByKey) {
    by_key_ = clear_sums(launcher, d_bias, own, false);
    by_key_.sums.heads_per_slice = d_bias.heads_per_slice;
    params.gradients.d_bias = by_key_.sums;
    return;
  }
  const auto count = [](int64_t size, int64_t each = 1) {
    return static_cast<int32_t>(ceil_div(size, each));
  };
  cells_.cells = {count(own.outer), count(own.inner), count(own.heads), count(own.rows, kBiasCellQueries),
                  count(own.columns, kBiasCellKeys)};
  cells_.widest = widest_sequence(problem);
  cells_.query_tile = tiles.query_tile;
  if (way_ == kBiasGradientAdded) {
    take_sums(launcher, sharers_of(problem, own) > kMostSharersUncleared || !walks_alike(params) ||
                            !tiles.stage_holds_cell());
  } else {
    take_tiles(launcher, params);
  }
  params.gradients.d_bias = cells_.from;
}

void FusedBiasGradient::take_sums(Launcher& launcher, bool clears) {
  const Extents& own = extents_;
  // A step's cells follow each other, so the key tiles are the rows here.
  const int64_t floats = round_up<int64_t>(own.rows, cells_.query_tile) * kBiasCellKeys;
  View& sums = cells_.from = compact_view(launcher.call(), DType::kFloat32,
                                          {own.outer, own.inner, own.heads, cells_.cells.key_tile, floats});
  sums.column = sums.row;
  sums.row = kBiasCellFloats;
  sums.heads_per_slice = cells_.d_bias.view.heads_per_slice;
  if (clears) {
    launcher.launch(KernelSpec(kCellKernels, "hopper::ClearBiasSums"), grid(), cells_);
  } else {
    take_flags(launcher,
               own.outer * own.inner * own.heads * cells_.cells.key_tile * floats / kBiasCellFloats);
  }
}

void FusedBiasGradient::take_flags(Launcher& launcher, int64_t count) {
  cells_.stored = launcher.call().take<uint32_t>(count);
  launcher.zero(cells_.stored, count * sizeof(uint32_t));
}

void FusedBiasGradient::take_tiles(Launcher& launcher, FusedParams& params) {
  const Problem& problem = params.problem;
  const View& d_bias = cells_.d_bias.view;
  const Sequence& s = cells_.widest;
  const Extents& all = extents_;
  in_place_ = cells_.d_bias.aligned && all.columns % kPiece == 0 && takes_tiles(d_bias);
  cells_.from =
      with_row_stride(in_place_ ? d_bias : compact_view(launcher.call(), problem.dtype(), all), all);
  params.d_scores = row_map(launcher, cells_.from, round_up<int64_t>(all.columns, kPiece), cells_.query_tile);

  visits_all_ = walks_alike(params) && s.sees_all({0, s.q_length}, {0, s.kv_length});
  if (visits_all_) return;
  take_flags(launcher, stored_tile(problem.sequences() * problem.heads, s.q_length, s.kv_length, 0, 0));
}

Grid FusedBiasGradient::grid() const {
  const BiasPlace& n = cells_.cells;
  return {.blocks = int64_t{n.outer} * n.inner * n.head * n.query_tile * n.key_tile,
          .threads = kSumThreads,
          .dependent_launch = true};
}

void FusedBiasGradient::finish(Launcher& launcher) const {
  if (way_ == kBiasGradientByKey) return finish_sums(launcher, by_key_, cells_.d_bias.view, extents_);
  if (way_ == kBiasGradientApart || (in_place_ && visits_all_)) return;
  Grid blocks = grid();
  blocks.shared_bytes = kBiasCellQueries * kBiasCellPitch * sizeof(float);
  launcher.launch(KernelSpec(kCellKernels, "hopper::FinishBiasGradient")
                      .set("kBiasGradient", way_)
                      .set("kInPlace", in_place_),
                  blocks, cells_);
}

}  // namespace heedful::cuda::hopper
