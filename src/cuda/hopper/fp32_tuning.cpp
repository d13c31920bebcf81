#include <cmath>
#include <span>
#include <utility>

#include "cuda/decode/decode.h"
#include "cuda/hopper/fp32.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"
#include "cuda/kernels/hopper/fp32/params.h"

namespace heedful::cuda::hopper::fp32 {

template <class Visit>
void for_each_choice(Choices& c, Visit visit) {
  visit("query_tile", c.query_tile);
  visit("key_tile", c.key_tile);
  visit("ping_pong", c.ping_pong);
}

namespace {

// ---- The model, in microseconds on an H200

// Of the sequences, whose lengths only the device may know.
Sequence average_sequence(const Problem& problem) {
  const auto length = [&](const Side& side) {
    if (side.offsets.given()) return static_cast<int32_t>(ceil_div<int64_t>(side.rows, problem.inner_batch));
    return side.lengths.given() ? side.typical - side.typical / 5 * 2 : side.typical;
  };
  return sequence_of_lengths(problem, length(problem.queries), length(problem.keys));
}

// A step takes `per_score` for each score and `per_step` more, and a work tile takes `per_work` more.
double time_of_tiles(const Problem& problem, const Tiling& tiling, int blocks, double per_score,
                     double per_step, double per_work) {
  const Sequence sequence = average_sequence(problem);
  const WorkCost cost = tiling.cost(sequence);
  const double count = static_cast<double>(problem.sequences() * problem.heads) * tiling.work_tiles(sequence);
  const double waves =
      cost.is_even() && !problem.ragged()
          ? std::ceil(count / blocks)
          : greater<double>(count / blocks + 0.2, cost.longest / greater(cost.average, 1.0F));
  const double scores = tiling.query_tile * tiling.key_tile * (problem.allow_tf32 ? 0.64 : 1);
  return waves * (cost.average * (scores * per_score + per_step) + per_work);
}

double columns_of_both(const Problem& problem) {
  return round_up(problem.head_dim, 16) + round_up(problem.value_dim, 16);
}

double time_of(Kernel kernel, const Problem& problem, const Choices& c, int blocks) {
  const double products = kernel == Kernel::kForward ? 2 : (kernel == Kernel::kQueryGradient ? 3 : 4);
  // A third warpgroup hides more of the arithmetic, where that is the bound.
  const double of_three = columns_of_both(problem) <= 64 || problem.allow_tf32 ? 0.89 : 0.98;
  const double per_score =
      products * (33 + 0.38 * columns_of_both(problem)) * (c.query_tile == 192 ? of_three : 1) * 1e-6;
  // For the next work tile's q and d_out.
  const double waits = kernel == Kernel::kQueryGradient && c.query_stages == 1 ? 2 : 0;
  return time_of_tiles(problem, {c.query_tile, c.key_tile, kernel == Kernel::kKeyGradients}, blocks,
                       per_score, 0.25, 1 + waits + 0.024 * columns_of_both(problem));
}

// ---- What fits

bool fits_shared_memory(Kernel kernel, const Problem& problem, const Choices& c) {
  const auto of_head = [&](int rows) { return tile_bytes(rows, split_width(problem.head_dim)); };
  const auto both = [&](int rows) {
    return of_head(rows) + tile_bytes(rows, split_width(problem.value_dim));
  };
  const int bias = c.bias_stages * bias_tile_bytes(problem, c.query_tile, c.key_tile);
  if (kernel == Kernel::kKeyGradients) {
    // The weights are handed over, and each query has a scale and statistics, which are aligned as a tile.
    const int of_queries = 4 * c.query_tile * c.key_tile + c.stages * 20 * c.query_tile + 1024;
    return both(c.key_tile) + c.stages * both(c.query_tile) + of_queries + bias <= kTileBytes;
  }
  const int own = kernel == Kernel::kForward ? of_head(c.query_tile) : both(c.query_tile);
  return c.query_stages * own + c.stages * (both(c.key_tile) + 4 * c.key_tile) + bias <= kTileBytes;
}

// What shared memory is left goes to these, in the order of their worth.
void choose_stages(Kernel kernel, const Problem& problem, Choices& c) {
  const auto grow = [&](int& choice, int to) {
    const int before = std::exchange(choice, to);
    if (!fits_shared_memory(kernel, problem, c)) choice = before;
  };
  c.stages = 2;
  c.query_stages = 1;
  c.bias_stages = kernel == Kernel::kKeyGradients ? 1 : 2;
  if (kernel != Kernel::kKeyGradients) grow(c.query_stages, 2);
  for (const int stages : {3, 4}) grow(c.stages, stages);
}

// The first is the usual one. Options, and sums of more than 64 columns, leave few registers for scores.
std::span<const std::pair<int, int>> tiles_to_rank(Kernel kernel, const Problem& problem) {
  using Sizes = std::pair<int, int>;
  static constexpr Sizes kForward[] = {{128, 128}, {192, 96}, {128, 96}, {192, 64}, {128, 64}};
  static constexpr Sizes kQueryGradient[] = {{128, 128}, {128, 96}, {128, 64}, {128, 48}, {128, 32}};
  static constexpr Sizes kKeyGradients[] = {{128, 64}, {64, 64}};
  const bool narrow = widest(problem) <= 64;
  const bool plain = !has_heavy_options(problem) && !problem.bias.given() && !problem.modifiers.any();
  if (kernel == Kernel::kForward) return std::span(kForward).subspan(narrow && plain ? 0 : 4);
  if (kernel == Kernel::kKeyGradients) return std::span(kKeyGradients).subspan(narrow && plain ? 0 : 1);
  if (!narrow) return std::span(kQueryGradient).subspan(plain ? 3 : 4, 1);
  // With 128 keys, ptxas spills at the smallest heads.
  return std::span(kQueryGradient).first(3).subspan(plain ? (widest(problem) > 32 ? 0 : 1) : 2);
}

Choices rank_tiles(Kernel kernel, const Problem& problem, int blocks) {
  // Each other tiling is one more kernel to compile, so it must promise a clear gain.
  constexpr double kWorthCompiling = 0.96;
  Choices best;
  double least = 0;
  for (const auto& [query_tile, key_tile] : tiles_to_rank(kernel, problem)) {
    Choices c;
    c.query_tile = query_tile;
    c.key_tile = key_tile;
    choose_stages(kernel, problem, c);
    const double time = time_of(kernel, problem, c, blocks);
    if (least > 0 && time >= kWorthCompiling * least) continue;
    least = time;
    best = c;
  }
  return best;
}

}  // namespace

// The backward pass gains wherever the forward pass does not lose.
bool is_faster(const Problem& problem, const DeviceInfo& device) {
  if (problem.sequences() == 0 || suits_decode(problem) || mixes_decodes_and_prefills(problem)) return false;
  const int blocks = device.multiprocessors;
  const double columns = columns_of_both(problem);
  const double portable =
      time_of_tiles(problem, {128, 32}, blocks, (18 + 3.65 * columns) * 1e-6, 0, columns > 160 ? 6 : 2);

  const auto lines = static_cast<double>(problem.sequences() * problem.kv_heads);
  const double splitting = lines * (0.005 + 2.1e-6 * columns * average_sequence(problem).kv_length);
  constexpr double kMoreLaunches = 10;  // on the host too
  if (kMoreLaunches + splitting >= portable) return false;
  const Choices choices = rank_tiles(Kernel::kForward, problem, blocks);
  return kMoreLaunches + splitting + time_of(Kernel::kForward, problem, choices, blocks) < portable;
}

Choices choose(Kernel kernel, const Problem& problem, const DeviceInfo& device) {
  Choices c = rank_tiles(kernel, problem, device.multiprocessors);
  c.ping_pong = widest(problem) <= 64 && c.query_tile == 128;
  constexpr const char* kNames[] = {"fp32.forward", "fp32.queries", "fp32.keys"};
  c = swept(kNames[static_cast<int>(kernel)], c);
  if (c.query_tile == 192) c.helper_registers = 32;
  choose_stages(kernel, problem, c);
  return c;
}

int choose_query_parts(const Problem& problem, const Policy& policy) {
  constexpr double kStepsOfWork =
      3;  // what a work tile costs beside its steps, its share of the sum included
  constexpr double kWorthSumming = 0.9;
  const int64_t work_tiles =
      problem.heads / policy.fixed_heads_per_unit * most_key_tiles(problem, policy.tiling);
  const double steps = policy.tiling.cost(typical_sequence(problem)).longest * policy.fixed_heads_per_unit;
  const auto time = [&](int parts) {
    return static_cast<double>(ceil_div<int64_t>(work_tiles * parts, policy.blocks)) *
           (steps / parts + kStepsOfWork);
  };
  int best = 1;
  for (int parts = 2; parts <= 64 && work_tiles * parts <= 4 * policy.blocks; ++parts) {
    if (time(parts) < kWorthSumming * time(best)) best = parts;
  }
  return best;
}

}  // namespace heedful::cuda::hopper::fp32
