#include "cuda/hopper/short_tuning.h"

#include <cmath>
#include <utility>

#include "cuda/hopper/backward_tuning.h"
#include "cuda/hopper/fitted_kernels.h"
#include "cuda/hopper/fused_bias_gradient.h"
#include "cuda/hopper/sweep.h"
#include "cuda/hopper/whole_backward.h"

namespace heedful::cuda::hopper {

// What a sweep may fix; 0 leaves a choice to the model.
struct ShortChoices {
  double cost_factor = 1;  // 0 takes this kernel wherever it can run
  int key_tile = 0;
  int score_groups = 0;
  int parts = 0;
};

template <class Visit>
void for_each_choice(ShortChoices& choices, Visit visit) {
  visit("cost_factor", choices.cost_factor);
  visit("key_tile", choices.key_tile);
  visit("score_groups", choices.score_groups);
  visit("parts", choices.parts);
}

namespace {

constexpr int kMostRegisters = 240;
constexpr int kScoreRegistersBesideFragments = 40;
constexpr int kSumRegistersBesideFragments = 32;
constexpr int kWidestKeyTile = (kMostRegisters - kScoreRegistersBesideFragments) / 16 * 16;

bool short_kernel_serves(const Problem& problem, const Gradients& gradients) {
  const bool needs_exact_deltas =
      problem.precise_gradients || (gradients.d_bias.given() && gradients.d_bias.column == 0);
  const bool is_empty =
      problem.keys.typical == 0 || problem.queries.typical == 0 || problem.sequences() * problem.heads == 0;
  // Diagonals are added, and runs counted, in 32 bits.
  const bool is_countable =
      problem.keys.longest < 1 << 29 && problem.queries.longest * problem.group() < 1 << 29;
  return !needs_exact_deltas && !is_empty && is_countable && widest(problem) <= 256 &&
         !problem.kv_indices.given() && gradients.d_captured == nullptr;
}

bool fits_shared_memory(const Problem& problem, const ShortTiles& tiles) {
  const int rows = tiles.key_stages * tiles.key_tile + tiles.stages * kStepRows;
  return tile_bytes(rows, problem.head_dim) + tile_bytes(rows, problem.value_dim) +
             2 * tiles.score_groups * tile_bytes(kStepRows, tiles.key_tile) +
             round_up(short_extra_bytes(tiles.stages, tiles.warpgroups() - 1), 1024) <=
         kSharedBytes;
}

// Returns whether there are enough.
bool share_registers(const Problem& problem, ShortTiles& tiles) {
  const int columns = tiles.sum_groups == 1 ? round_up(problem.head_dim, 16) + round_up(problem.value_dim, 16)
                                            : round_up(widest(problem), 16);
  const int sums = ceil_div(tiles.key_tile, 64) * columns / 2 + kSumRegistersBesideFragments;
  const int left = launch_registers(tiles.warpgroups()) * tiles.warpgroups() - kShortProducerRegisters;
  const auto share = [](int registers, int groups) {
    return lesser(registers / groups / 8 * 8, kMostRegisters);
  };
  tiles.score_registers = share(left - tiles.sum_groups * sums, tiles.score_groups);
  tiles.sum_registers = share(left - tiles.score_groups * tiles.score_registers, tiles.sum_groups);

  const int for_scores = tiles.key_tile + (problem.modifiers.need_derivative() ? tiles.key_tile / 4 : 0);
  const bool adds_wide_sums = problem.keys.longest > tiles.key_tile && problem.head_dim > 2 * kPanelColumns;
  const int for_queries =
      tiles.key_tile / 4 + lesser(problem.head_dim, 2 * kPanelColumns) / 2 + (adds_wide_sums ? 16 : 0);
  return sums <= kMostRegisters &&
         tiles.score_registers >= greater(for_scores, for_queries) + kScoreRegistersBesideFragments;
}

// A score warp's chain of instructions bounds a step, so as many warpgroups as fit take turns at it.
std::optional<ShortTiles> arrange(const Problem& problem, int key_tile, const ShortChoices& choices) {
  for (const auto& [score_groups, sum_groups] : {std::pair{3, 1}, {2, 1}, {2, 2}, {1, 2}, {1, 1}}) {
    if (choices.score_groups > 0 && score_groups != choices.score_groups) continue;
    ShortTiles tiles{.key_tile = key_tile, .score_groups = score_groups, .sum_groups = sum_groups};
    if (score_groups > 2) tiles.stages = score_groups + 1;  // or the last would only wait
    if (!share_registers(problem, tiles) || !fits_shared_memory(problem, tiles)) continue;
    const auto grow = [&](int& stages) {
      ++stages;
      if (!fits_shared_memory(problem, tiles)) --stages;
    };
    const bool has_one_step = problem.group() * ceil_div(problem.queries.typical, kRunRows) <= kStepRuns;
    for (int stages = 2; stages <= 5; ++stages) {
      if (has_one_step || stages <= 3) grow(tiles.key_stages);
      if (tiles.stages <= stages) grow(tiles.stages);
    }
    return tiles;
  }
  return std::nullopt;
}

// Over the sequences that a call's time is modelled on. Lengths on the device are taken to be spread.
template <class Function>
double mean_time(const Problem& problem, Function time_of) {
  const auto length = [](const Side& side, int divisor) {
    return side.offsets.given() || side.lengths.given() ? ceil_div(side.typical, divisor) : side.rows;
  };
  const int samples = problem.ragged() ? 3 : 1;
  double sum = 0;
  for (int n = 0; n < samples; ++n)
    sum +=
        time_of(sequence_of_lengths(problem, length(problem.queries, 1 << n), length(problem.keys, 1 << n)));
  return sum / samples;
}

// Both models give microseconds on an H200, for one key head of a sequence. They are good to about a fifth.

double time_in_short_kernel(const Problem& problem, const ShortTiles& tiles, const Sequence& s) {
  const double columns = (problem.head_dim + problem.value_dim) / 2.0;
  double step = (0.32 + 0.0042 * tiles.key_tile + 0.0043 * columns) * (1 + 1.0 / tiles.score_groups);
  // Several passes also read out and keep sums of dQ, so that rows count, and not whole steps.
  const bool has_passes = s.kv_length > tiles.key_tile;
  if (has_passes) step = greater(4.9, 0.047 * columns - 2.4);
  if (problem.bias.row != 0) step *= 1 + tiles.key_tile / 96.0;  // for loads that nothing hides
  double time = 0;
  for (int32_t key = 0; key < s.kv_length; key += tiles.key_tile) {
    const int32_t queries = key == 0 ? s.q_length : s.queries_seeing({key, key + tiles.key_tile}).size();
    const double steps =
        static_cast<double>(problem.group() * ceil_div(queries, kRunRows)) / (kStepRuns * tiles.parts);
    time += has_passes ? steps * step : std::ceil(steps) * step + 0.00016 * columns * tiles.key_tile;
  }
  return time;
}

double time_in_other_kernels(const Problem& problem, const Tiling& tiling, const Sequence& s) {
  const double columns = (problem.head_dim + problem.value_dim) / 2.0;
  const auto group = static_cast<double>(problem.group());
  const double steps = group * tiling.key_tiles(s) * tiling.cost(s).average;
  const double of_key_tiles = 0.02 * columns * tiling.key_tiles(s);
  const double query_elements = group * s.q_length * columns;
  if (takes_two_kernels(problem)) return 1.4 * steps + 0.0004 * query_elements + of_key_tiles;
  return (problem.bias.row != 0 ? 2.7 : 2.1) * steps + 0.00018 * query_elements + of_key_tiles;
}

}  // namespace

double time_in_tiled_kernels(const Problem& problem, const Gradients& gradients, const DeviceInfo& device) {
  const Tiling tiling = choose_backward_tiles(problem, device, gradients.d_bias).tiling();
  const double of_unit =
      mean_time(problem, [&](const Sequence& s) { return time_in_other_kernels(problem, tiling, s); });
  return 15 + choose_bias_gradient(problem, device, gradients.d_bias).time +
         of_unit * static_cast<double>(problem.sequences() * problem.kv_heads) / device.multiprocessors;
}

std::optional<ShortTiles> choose_short_tiles(const Problem& problem, const Results& results,
                                             const Gradients& gradients, const DeviceInfo& device) {
  const ShortChoices choices = swept("backward.short", ShortChoices{});
  const int32_t keys = problem.keys.typical;
  if (keys > kWidestKeyTile || !short_kernel_serves(problem, gradients)) return std::nullopt;
  const int64_t units = problem.sequences() * problem.kv_heads;
  double least = microseconds_to_beat(problem, time_in_tiled_kernels(problem, gradients, device));
  if (const auto whole = choose_whole_tiles(problem, results, gradients, device))
    least = lesser(least, whole->time);
  const double of_bias = choose_bias_gradient(problem, device, gradients.d_bias).time_apart;

  std::optional<ShortTiles> best;
  for (int key_tile = round_up(keys, 16); key_tile > 0 && 3 * key_tile >= keys; key_tile -= 16) {
    if (choices.key_tile > 0 && key_tile != choices.key_tile) continue;
    std::optional<ShortTiles> tiles = arrange(problem, key_tile, choices);
    if (!tiles) continue;
    // The passes over several key tiles must meet in one block.
    const int64_t most_parts =
        problem.keys.longest > key_tile ? 1 : ceil_div<int64_t>(4 * device.multiprocessors, units);
    for (int& parts = tiles->parts; parts <= lesser<int64_t>(most_parts, 32); ++parts) {
      if (choices.parts > 0 && parts != choices.parts) continue;
      const double fixed = parts > 1 ? 23 : 7;  // parts must be added
      if (choices.cost_factor * (of_bias + fixed) >= least) break;
      const auto waves = static_cast<double>(ceil_div<int64_t>(units * parts, device.multiprocessors));
      const double of_unit =
          mean_time(problem, [&](const Sequence& s) { return time_in_short_kernel(problem, *tiles, s); });
      const double time = choices.cost_factor * (of_bias + waves * of_unit + fixed);
      if (time < least) best = tiles;
      least = lesser(least, time);
    }
  }
  return best;
}

}  // namespace heedful::cuda::hopper
