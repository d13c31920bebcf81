#include "cuda/hopper/tuning.h"

#include <cstdlib>
#include <string_view>
#include <utility>

#include "cuda/hopper/operands.h"
#include "cuda/hopper/planner.h"
#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {
namespace {

// tools/sweep_hopper.py tries other choices through HEEDFUL_HOPPER_TUNE="name=value name=value".
template <class T>
void let_sweep_change(std::string_view name, T& value) {
  static const bool sweeping = std::getenv("HEEDFUL_HOPPER_TUNE") != nullptr;
  if (!sweeping) return;
  const char* setting = std::getenv("HEEDFUL_HOPPER_TUNE");
  const std::string choices = concat(" ", setting != nullptr ? setting : "");
  const size_t found = choices.find(concat(" ", name, "="));
  if (found != std::string::npos)
    value = static_cast<T>(std::strtod(&choices[found + name.size() + 2], nullptr));
}

constexpr int kTileBytes = kSharedBytes - 1024;  // the rest holds barriers and descriptions of work

int tile_bytes(int rows, int columns) { return rows * ceil_div(columns, kPanelColumns) * 128; }

int widest(const Problem& problem) { return greater(problem.head_dim, problem.value_dim); }

// Options that need registers beside the fragments.
bool has_heavy_options(const Problem& problem) {
  return problem.dropout.threshold > 0 || is_sparse(problem) ||
         (problem.bias.given() && !bias_is_tiled(problem));
}

bool can_seed_scores(const Problem& problem) {
  return !problem.modifiers.change_slope() && problem.scale > 1e-20 && problem.scale < 1e20;
}

int shared_bytes(const Problem& problem, const KeyStreamTiles& tiles, int bytes_of_queries) {
  const int keys =
      tile_bytes(tiles.key_tile, problem.head_dim) + tile_bytes(tiles.key_tile, problem.value_dim);
  const int bias = bias_is_tiled(problem) ? tile_bytes(tiles.query_tile, tiles.key_tile) : 0;
  const int out = tiles.writes_tiles ? tile_bytes(tiles.query_tile, problem.value_dim) : 0;
  return tiles.query_stages * bytes_of_queries + tiles.stages * keys + 2 * bias + out;
}

int shared_bytes(const Problem& problem, const BackwardTiles& tiles) {
  const auto both = [&](int rows) {
    return tile_bytes(rows, problem.head_dim) + tile_bytes(rows, problem.value_dim);
  };
  const int scores = tile_bytes(tiles.query_tile, tiles.key_tile);
  const int streamed =
      both(tiles.key_tile) + (tiles.key_stages - 1) * tile_bytes(tiles.key_tile, problem.head_dim) +
      tiles.stages * (both(tiles.query_tile) + statistics_bytes(tiles.query_tile, tiles.statistics_tile)) +
      (bias_is_tiled(problem) ? scores : 0);
  if (is_wide(problem)) return streamed + 2 * scores;
  return streamed + scores + 2 * outlet_stage_bytes(widest(problem));
}

void choose_guesses(const Problem& problem, KeyStreamTiles& tiles, int fragment_registers) {
  // The early weights need registers of their own. More than these would outlast the output's product.
  const bool three = tiles.query_tile == 192;
  const int spare = (three ? 144 : fragment_registers) - problem.value_dim / 2 - tiles.key_tile * 3 / 4;
  int most = problem.value_dim <= 64 ? 48 : 24;
  if (three) most = problem.bias.given() ? 4 : 8;
  tiles.guesses = problem.dropout.threshold == 0 && spare >= 8;
  tiles.early_weights = clamped(spare / 8 * 8, 0, lesser(most, tiles.key_tile / 2));
  tiles.long_turns = problem.modifiers.any() || problem.bias.given();
  let_sweep_change("forward.guesses", tiles.guesses);
  let_sweep_change("forward.early_weights", tiles.early_weights);
  let_sweep_change("forward.long_turns", tiles.long_turns);
}

}  // namespace

bool is_wide(const Problem& problem) {
  if (widest(problem) <= 128) return false;
  // One kernel still fits head size 192, unless an option wants registers or shared memory.
  bool fits = problem.head_dim <= 192 && problem.value_dim <= 128 && !has_heavy_options(problem) &&
              !problem.bias.given() && !problem.modifiers.any() && can_seed_scores(problem);
  let_sweep_change("backward.fused", fits);
  return !fits;
}

KeyStreamTiles choose_forward_tiles(const Problem& problem, bool can_write_tiles) {
  KeyStreamTiles tiles;
  const auto fits = [&] {
    return shared_bytes(problem, tiles, tile_bytes(tiles.query_tile, problem.head_dim)) <= kTileBytes;
  };
  // The output, the scores and the packed weights of the step before share the registers.
  const int fragment_registers = has_heavy_options(problem) ? 176 : 192;
  const int key_step = bias_is_tiled(problem) ? 64 : 16;
  while (tiles.key_tile > 64 &&
         (!fits() || problem.value_dim / 2 + tiles.key_tile * 3 / 4 > fragment_registers)) {
    tiles.key_tile -= key_step;
  }
  if (widest(problem) <= 64 && !has_heavy_options(problem)) {
    // The softmax is the limit. A third warpgroup hides more of it, unless its rows would often be wasted,
    // and a few keys are not padded far.
    const Sequence typical = typical_sequence(problem);
    const bool rectangular =
        !problem.ragged() && typical.sees_all({0, typical.q_length}, {0, typical.kv_length});
    const bool fills = typical.q_length > 768 || (typical.q_length > 256 && typical.q_length <= 384);
    if (rectangular ? fills : typical.q_length > 4096) tiles.query_tile = 192;
    if (!bias_is_tiled(problem) && typical.kv_length <= 80) tiles.key_tile = 80;
    if (!bias_is_tiled(problem) && typical.kv_length > 128 && typical.kv_length <= 224) tiles.key_tile = 112;
  }
  let_sweep_change("forward.query_tile", tiles.query_tile);
  let_sweep_change("forward.key_tile", tiles.key_tile);
  if (tiles.query_tile == 192) tiles.helper_registers = 32;

  tiles.query_stages = 2;
  if (!fits()) tiles.query_stages = 1;
  tiles.writes_tiles = can_write_tiles;
  if (!fits()) tiles.writes_tiles = false;
  let_sweep_change("forward.writes_tiles", tiles.writes_tiles);
  while (tiles.stages <= 4 && fits()) ++tiles.stages;
  tiles.stages = greater(tiles.stages - 1, 2);

  choose_guesses(problem, tiles, fragment_registers);

  let_sweep_change("forward.stages", tiles.stages);
  let_sweep_change("forward.query_stages", tiles.query_stages);
  let_sweep_change("forward.helper_registers", tiles.helper_registers);
  return tiles;
}

KeyStreamTiles choose_query_gradient_tiles(const Problem& problem) {
  KeyStreamTiles tiles;
  const int queries =
      tile_bytes(tiles.query_tile, problem.head_dim) + tile_bytes(tiles.query_tile, problem.value_dim);
  const int fragment_registers = has_heavy_options(problem) || problem.modifiers.change_slope() ? 176 : 192;
  while (tiles.key_tile > 32 && (shared_bytes(problem, tiles, queries) > kTileBytes ||
                                 problem.head_dim / 2 + tiles.key_tile > fragment_registers)) {
    tiles.key_tile -= 16;
  }
  let_sweep_change("backward.queries_key_tile", tiles.key_tile);
  while (tiles.stages <= 4 && shared_bytes(problem, tiles, queries) <= kTileBytes) ++tiles.stages;
  --tiles.stages;
  return tiles;
}

KeyStreamTiles choose_bias_gradient_tiles(const Problem& problem) {
  KeyStreamTiles tiles;
  if (has_heavy_options(problem) || problem.modifiers.need_logits()) tiles.key_tile = 64;
  let_sweep_change("backward.bias_key_tile", tiles.key_tile);
  const int bias = bias_is_tiled(problem) ? 2 * tile_bytes(tiles.query_tile, tiles.key_tile) : 0;
  tiles.stages = (kTileBytes - bias) / tile_bytes(tiles.query_tile + tiles.key_tile, kPanelColumns);
  return tiles;
}

BackwardTiles choose_backward_tiles(const Problem& problem) {
  BackwardTiles tiles;
  if (is_wide(problem)) tiles.key_tile = 64;
  if (widest(problem) <= 64 && !problem.modifiers.change_slope() && !has_heavy_options(problem))
    tiles.query_tile = 128;
  let_sweep_change("backward.query_tile", tiles.query_tile);
  tiles.seeds_scores = can_seed_scores(problem);

  // What shared memory is left goes to these, in the order of their worth.
  const auto grow = [&](auto& choice, auto to) {
    const auto before = std::exchange(choice, to);
    if (shared_bytes(problem, tiles) > kTileBytes) choice = before;
  };
  bool short_items = problem.queries.typical <= 2048;  // these need their next keys early
  let_sweep_change("backward.short_items", short_items);
  if (short_items) grow(tiles.key_stages, 2);
  grow(tiles.statistics_tile, tiles.seeds_scores && problem.dropout.threshold == 0 && !is_crowded(problem));
  let_sweep_change("backward.statistics_tile", tiles.statistics_tile);
  grow(tiles.key_stages, 2);
  if (tiles.query_tile == 64) grow(tiles.stages, 3);

  // Under a window all items are as long, so neighbours stay on the same head.
  tiles.heads_outer =
      problem.window_left < problem.keys.typical / 2 && problem.window_right < problem.keys.typical / 2;
  let_sweep_change("backward.stages", tiles.stages);
  let_sweep_change("backward.key_stages", tiles.key_stages);
  let_sweep_change("backward.value_pieces", tiles.value_pieces);
  let_sweep_change("backward.heads_outer", tiles.heads_outer);
  let_sweep_change("backward.helper_registers", tiles.helper_registers);
  return tiles;
}

Policy choose_policy(const Problem& problem, const DeviceInfo& device, const Tiling& tiling) {
  Policy policy{.tiling = tiling,
                .heads = static_cast<int32_t>(problem.heads),
                .group = static_cast<int32_t>(problem.group()),
                .blocks = device.multiprocessors};
  if (!tiling.by_keys) {
    policy.lookahead = 4;
    policy.tail_waves = 2.5F;
    let_sweep_change("forward.lookahead", policy.lookahead);
    let_sweep_change("forward.tail_waves", policy.tail_waves);
    return policy;
  }

  // With lengths on the device, any cut costs fp32 sums for all keys: without groups it is not worth that.
  policy.fixed_heads_per_unit = problem.ragged() && problem.group() == 1 ? 1 : 0;
  policy.fewest_steps = 12;
  policy.cut_steps = is_sparse(problem) ? 0 : 2.5F;
  let_sweep_change("backward.cut_steps", policy.cut_steps);
  let_sweep_change("backward.fewest_steps", policy.fewest_steps);
  policy.may_cut_tail = !(problem.deterministic && problem.ragged());
  policy.lookahead = 1;
  // Without a group the tail is not cut, and under a diagonal its longest items take two waves.
  const bool long_whole_items = problem.group() == 1 && !problem.ragged() && problem.queries.typical > 2048 &&
                                !tiling.cost(typical_sequence(problem)).is_even();
  policy.tail_waves = is_sparse(problem) || long_whole_items ? 2 : 1;
  policy.lag_steps = 2;
  // A mask usually leaves out half the steps or more.
  policy.most_average_steps = is_sparse(problem) ? 600 : 300;
  policy.bulk_share = 0.3F;
  policy.tail_share = 0.02F;
  let_sweep_change("backward.lookahead", policy.lookahead);
  let_sweep_change("backward.tail_waves", policy.tail_waves);
  let_sweep_change("backward.lag_steps", policy.lag_steps);
  let_sweep_change("backward.most_average_steps", policy.most_average_steps);
  let_sweep_change("backward.bulk_share", policy.bulk_share);
  let_sweep_change("backward.tail_share", policy.tail_share);
  if (is_wide(problem)) {
    const Sequence sequence = typical_sequence(problem);
    const ItemCost cost = tiling.cost(sequence);
    const float items =
        static_cast<float>(problem.sequences() * problem.heads) * static_cast<float>(tiling.items(sequence));
    const float share =
        items * cost.average / static_cast<float>(policy.blocks) / greater(cost.longest, 1.0F);
    policy.fixed_heads_per_unit = heads_within(
        policy.group, lesser(policy.most_average_steps / greater(cost.average, 1.0F), share / 2));
  } else if (problem.ragged()) {
    // The host does not know the groups, so the device keeps them within a ring that the host has chosen.
    const int64_t all = most_tiles(problem, problem.queries, tiling.query_tile) * problem.heads;
    const int64_t unit = ceil_div(problem.queries.longest, tiling.query_tile) * problem.group();
    const int64_t ring = greater(all / 2, greater<int64_t>(4 * unit, 12 * policy.blocks));
    if (ring < all) policy.ring_entries = static_cast<int32_t>(ring);
  }
  return policy;
}

int32_t choose_ring_entries(const Problem& problem, const Policy& policy, const Schedule& schedule) {
  if (problem.ragged()) return policy.ring_entries > 0 ? policy.ring_entries : INT32_MAX;
  // A ring of less than one group could hang. With a second group, or the heads that all blocks work on at
  // once, a sum is long done when its place is wanted.
  const Bin& bin = schedule.bin;
  const ItemCost cost = policy.tiling.cost(schedule.sequence);
  const float waves = (is_sparse(problem) ? 2.0F : 1.0F) * cost.longest / greater(cost.average, 1.0F);
  int64_t heads = 0;
  for (const Band& band : {bin.bulk, bin.tail}) {
    if (band.units == 0) continue;
    const auto running = static_cast<int64_t>(waves * static_cast<float>(policy.blocks)) / bin.tiles + 1;
    const int64_t units = band.group + greater<int64_t>(band.group, running);
    heads = greater(heads, ceil_div<int64_t>(units, band.query_parts) * band.heads_per_unit);
  }
  const int64_t entries = round_up<int64_t>(heads, bin.bulk.heads_per_unit) * schedule.query_tiles;
  return static_cast<int32_t>(clamped<int64_t>(entries, 1, INT32_MAX));
}

}  // namespace heedful::cuda::hopper
