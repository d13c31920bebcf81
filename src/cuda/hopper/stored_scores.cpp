#include "cuda/hopper/stored_scores.h"

#include <cmath>

#include "cuda/hopper/backward_tuning.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"
#include "cuda/hopper/variants.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper {

template <class Visit>
void for_each_choice(ScoreChunks& chunks, Visit visit) {
  visit("heads", chunks.heads);
  visit("gain", chunks.gain);
}

namespace {

constexpr int kStoredElements = kStoredSide * kStoredSide;

StoredScores stored_layout(const Sequence& s) {
  constexpr Tiling kTiling = stored_tiling();
  StoredScores layout{.lines = ceil_div(kTiling.query_tiles(s), 2)};
  for (int32_t line = 0; line < layout.lines; ++line) {
    layout.width = greater(layout.width, kTiling.key_tiles_of(s, line).size() +
                                             kTiling.key_tiles_of(s, 2 * layout.lines - 1 - line).size());
  }
  return layout;
}

// In steps, for the work tiles of `heads` heads. Each costs about two steps more than it has.
double steps_of_launch(const Tiling& tiling, const Sequence& s, int64_t heads, int32_t heads_per_unit,
                       int blocks) {
  const WorkCost cost = tiling.cost(s);
  const int64_t work_tiles = heads / heads_per_unit * tiling.work_tiles(s);
  const double waves = static_cast<double>(work_tiles) / blocks;
  const double average = cost.average * static_cast<double>(heads_per_unit) + 2;
  return cost.is_even()
             ? std::ceil(waves) * average
             : greater((waves + 0.1) * average, cost.longest * static_cast<double>(heads_per_unit) + 2);
}

Bin bin_of_heads(Policy policy, const Sequence& s, int32_t first_head, int32_t heads) {
  policy.heads = heads;
  BinLoad load{.sequences = 1,
               .tiles = policy.tiling.work_tiles(s),
               .query_tiles = policy.tiling.query_tiles(s),
               .cost = policy.tiling.cost(s)};
  load.all_steps = load.cost.average * static_cast<float>(heads) * static_cast<float>(load.tiles);
  Bin bin = make_bin(policy, load, 0);
  bin.bulk.first_head += first_head;
  bin.tail.first_head += first_head;
  return bin;
}

}  // namespace

std::optional<ScoreChunks> choose_score_chunks(const Problem& problem, const Gradients& gradients,
                                               const Policy& of_keys, const DeviceInfo& device) {
  // Both kernels must know from the positions which tiles there are.
  if (!gradients.d_q.given() || problem.ragged() || has_tables(problem) ||
      bias_is_worth_scanning(problem, device))
    return std::nullopt;
  const Sequence s = typical_sequence(problem);
  ScoreChunks chunks{.layout = stored_layout(s)};
  const int64_t heads = problem.sequences() * problem.heads;
  if (heads == 0 || chunks.layout.width == 0) return std::nullopt;

  // The scratch takes up to 8 bytes for each element of q or k, as that of wider heads does.
  const double elements = greater(element_count(query_extents(problem, problem.head_dim)),
                                  element_count(key_extents(problem, problem.head_dim)));
  const double room = clamped(4 * elements, 64.0 * device.multiprocessors * kStoredElements, 1e12);
  const int32_t unit = of_keys.fixed_heads_per_unit;
  const double of_head = static_cast<double>(chunks.layout.lines) * chunks.layout.width * kStoredElements;
  const int64_t most = static_cast<int64_t>(lesser(room / of_head, static_cast<double>(heads))) / unit * unit;

  // In microseconds on an H200.
  const int blocks = device.multiprocessors;
  const int columns = problem.head_dim + problem.value_dim;
  const double key_step = 0.75 + 0.0015 * columns;
  const auto key_steps = [&](int64_t count) {
    return steps_of_launch(stored_tiling(), s, count, unit, blocks);
  };
  const auto query_steps = [&](int64_t count) {
    return steps_of_launch(stored_query_tiling(), s, count, 1, blocks);
  };
  const auto chunk_time = [&](int64_t count) {
    return count == 0 ? 0
                      : 4 + (key_step + 0.25) * key_steps(count) +
                            (0.2 + 0.0026 * problem.head_dim) * query_steps(count);
  };
  const int parts =
      choose_query_gradient_parts(problem, query_work_policy(problem, device, stored_query_tiling()));
  const double again = key_step * key_steps(heads) + 0.0043 * columns * query_steps(heads) / parts;

  // The memory must buy 8% of the time. A few sizes are tried, since a chunk should fill whole waves.
  chunks.gain = -again;
  for (int64_t count = most; count > most / 2;
       count -= round_up<int64_t>(ceil_div<int64_t>(most, 32), unit)) {
    const int64_t whole = heads / count;
    const double gain =
        0.92 * again - static_cast<double>(whole) * chunk_time(count) - chunk_time(heads % count);
    if (gain > chunks.gain) chunks = {chunks.layout, static_cast<int32_t>(count), gain};
  }
  chunks = swept("backward.stored", chunks);
  return chunks.heads > 0 && chunks.gain > 0 ? std::optional(chunks) : std::nullopt;
}

void run_score_chunks(Launcher& launcher, const KernelSpec& of_keys, const BackwardParams& common,
                      const Policy& policy, const ScoreChunks& chunks, uint32_t* counters) {
  const Problem& problem = common.problem;
  StoredScores stored = chunks.layout;
  stored.data =
      launcher.call().take<uint16_t>(int64_t{chunks.heads} * stored.lines * stored.width * kStoredElements);
  KeyGradientParams keys{common, stored};
  Policy key_policy = policy;
  key_policy.tail_waves = 3;
  const Policy query_policy = query_work_policy(problem, launcher.device(), stored_query_tiling());
  StoredQueriesParams queries{
      common.k,
      row_map(launcher, {.data = stored.data, .row = kStoredSide}, kStoredSide, kStoredSide),
      problem,
      common.gradients.d_q,
      common.schedule,
      stored,
      common.constants.scale};
  queries.schedule.lookahead = query_policy.lookahead;

  KernelSpec of_queries("cuda/kernels/hopper/backward_stored.cuh", "hopper::BackwardStored");
  const int stage = tile_bytes(kStoredSide, problem.head_dim) + 2 * tile_bytes(kStoredSide, kStoredSide);
  of_queries.set("kType", problem.dtype())
      .set("kGradientType", queries.d_q.dtype)
      .set("kHeadDim", problem.head_dim)
      .set("kStages", kTileBytes / stage);

  const auto all = static_cast<int32_t>(problem.sequences() * problem.heads);
  for (int32_t first = 0; first < all; first += chunks.heads) {
    const auto launch = [&](const KernelSpec& spec, auto& params, const Policy& own) {
      Schedule& schedule = params.schedule;
      schedule.bin = bin_of_heads(own, schedule.sequence, first, lesser(chunks.heads, all - first));
      schedule.next_tile_index = counters != nullptr ? counters++ : nullptr;
      params.stored.first_head = first;
      launcher.launch(spec, persistent_grid(lesser<int64_t>(schedule.bin.work_tiles(), own.blocks), 2),
                      params);
    };
    launch(of_keys, keys, key_policy);
    launch(of_queries, queries, query_policy);
  }
}

}  // namespace heedful::cuda::hopper
