#include "cuda/hopper/backward_tuning.h"

#include <bit>
#include <utility>

#include "cuda/hopper/fused_bias_gradient.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"
#include "cuda/support/tile_lists.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda {

template <class Visit>
void for_each_choice(Policy& policy, Visit visit) {
  visit("cut_steps", policy.cut_steps);
  visit("fewest_steps", policy.fewest_steps);
  visit("lookahead", policy.lookahead);
  visit("tail_waves", policy.tail_waves);
  visit("lag_steps", policy.lag_steps);
  visit("most_average_steps", policy.most_average_steps);
  visit("bulk_share", policy.bulk_share);
  visit("tail_share", policy.tail_share);
}

namespace hopper {

template <class Visit>
void for_each_choice(KeyStreamTiles& tiles, Visit visit) {
  visit("key_tile", tiles.key_tile);
}

template <class Visit>
void for_each_choice(BackwardTiles& tiles, Visit visit) {
  visit("query_tile", tiles.query_tile);
  visit("stages", tiles.stages);
  visit("key_stages", tiles.key_stages);
  visit("statistics_tile", tiles.statistics_tile);
  visit("value_pieces", tiles.value_pieces);
  visit("heads_outer", tiles.heads_outer);
  visit("helper_registers", tiles.helper_registers);
  visit("staggers", tiles.staggers);
  visit("sum_columns", tiles.sum_columns);
}

namespace {

// Whether tiles may be left out, so that the host cannot count the steps.
bool is_sparse(const Problem& problem, const DeviceInfo& device) {
  return has_tables(problem) || bias_is_worth_scanning(problem, device);
}

bool can_initialize_scores(const Problem& problem) {
  return !problem.modifiers.need_derivative() && problem.scale > 1e-20 && problem.scale < 1e20;
}

// The options must leave the registers for that, and blocks of 64 would fill only half of such a tile.
bool takes_128_queries(const Problem& problem) {
  const bool has_blocks =
      problem.kv_indices.given() ||
      (problem.mask.given() && problem.mask_block_rows > 1 && problem.mask_block_rows % 128 != 0);
  return !has_blocks && !problem.modifiers.need_derivative() && !has_heavy_score_mod(problem, true) &&
         (!problem.bias.given() || bias_is_tiled(problem));
}

int shared_bytes(const Problem& problem, const BackwardTiles& tiles) {
  const auto both = [&](int rows) {
    return tile_bytes(rows, problem.head_dim) + tile_bytes(rows, problem.value_dim);
  };
  const int scores = tile_bytes(tiles.query_tile, tiles.key_tile);
  const int streamed =
      both(tiles.key_tile) + (tiles.key_stages - 1) * tile_bytes(tiles.key_tile, problem.head_dim) +
      tiles.stages * (both(tiles.query_tile) + statistics_bytes(tiles.query_tile, tiles.statistics_tile,
                                                                problem.dropout.threshold > 0)) +
      bias_tile_bytes(problem, tiles.query_tile, tiles.key_tile);
  if (takes_two_kernels(problem)) return streamed + 2 * scores;
  return streamed + scores + 2 * tiles.stage_bytes();
}

}  // namespace

bool takes_two_kernels(const Problem& problem) {
  if (problem.dtype() == DType::kFloat32) return true;
  if (widest(problem) <= 128) return false;
  // One kernel still fits head size 192, unless an option wants registers or shared memory.
  const bool fits = problem.head_dim <= 192 && problem.value_dim <= 128 && !has_heavy_options(problem) &&
                    !problem.bias.given() && !problem.modifiers.any() && can_initialize_scores(problem);
  return !fits;
}

KeyStreamTiles choose_query_gradient_tiles(const Problem& problem) {
  KeyStreamTiles tiles;
  const int columns = round_up(problem.head_dim, kPanelColumns) + problem.value_dim;
  const int fragment_registers =
      has_heavy_options(problem) || problem.modifiers.need_derivative() ? 176 : 192;
  while (tiles.key_tile > 32 &&
         (!tiles.fit(problem, columns) || problem.head_dim / 2 + tiles.key_tile > fragment_registers)) {
    tiles.key_tile -= 16;
  }
  if (!tiles.fit(problem, columns)) tiles.bias_stages = 1;
  // A tile that straddles the blocks of a list or a mask is partial, which costs several times as much.
  const bool has_blocks = problem.kv_indices.given() || (problem.mask.given() && problem.mask_block_keys > 1);
  if (has_blocks) tiles.key_tile = static_cast<int>(std::bit_floor(static_cast<unsigned>(tiles.key_tile)));
  tiles = swept("backward.queries", tiles);
  while (tiles.stages <= 4 && tiles.fit(problem, columns)) ++tiles.stages;
  --tiles.stages;
  return tiles;
}

int choose_query_gradient_parts(const Problem& problem, const Policy& policy) {
  constexpr float kFewestSteps = 6;  // that repay the sum of the parts
  const int64_t work_tiles = problem.heads * most_query_tiles(problem, policy.tiling);
  if (problem.ragged() || work_tiles == 0) return 1;
  const auto most =
      static_cast<int64_t>(policy.tiling.cost(typical_sequence(problem)).longest / kFewestSteps);
  return static_cast<int>(clamped<int64_t>(policy.blocks / work_tiles, 1, clamped<int64_t>(most, 1, 32)));
}

KeyStreamTiles choose_bias_gradient_tiles(const Problem& problem) {
  KeyStreamTiles tiles;
  if (has_heavy_options(problem) || problem.modifiers.need_logits() || widest(problem) > 256)
    tiles.key_tile = 64;
  const auto stages = [&] {
    const int bias = 2 * bias_tile_bytes(problem, tiles.query_tile, tiles.key_tile);
    return (kTileBytes - bias) / tile_bytes(tiles.query_tile + tiles.key_tile, kPanelColumns);
  };
  if (stages() <= ceil_div(widest(problem), kPanelColumns)) tiles.key_tile = 64;
  tiles = swept("backward.bias", tiles);
  tiles.stages = stages();
  return tiles;
}

BackwardTiles choose_backward_tiles(const Problem& problem, const DeviceInfo& device, const View& d_bias) {
  BackwardTiles tiles;
  tiles.bias_gradient = choose_bias_gradient(problem, device, d_bias).way;
  tiles.by_key_heads = tiles.bias_gradient == kBiasGradientAdded && d_bias.head != 0 && d_bias.inner == 0;
  if (takes_two_kernels(problem)) tiles.key_tile = 64;
  if (widest(problem) <= 64 && takes_128_queries(problem)) tiles.query_tile = 128;
  if (tiles.bias_gradient != kBiasGradientAdded && tiles.bias_gradient != kBiasGradientStored)
    tiles.sum_columns = clamped(round_up(widest(problem), 16), 32, 64);
  // Smaller stages cost less than fewer queries, but a tile of dS that is stored must fit one.
  BackwardTiles lean = tiles;
  lean.sum_columns = 48;
  const bool keeps_queries =
      tiles.bias_gradient != kBiasGradientStored && shared_bytes(problem, lean) <= kTileBytes;
  if (shared_bytes(problem, tiles) > kTileBytes && !keeps_queries) tiles.query_tile = 64;
  if (shared_bytes(problem, tiles) > kTileBytes || widest(problem) > 128) tiles.sum_columns = 48;
  // dK and dV then leave the consumers few registers.
  if (problem.head_dim > 128 && !takes_two_kernels(problem)) tiles.helper_registers = 24;
  tiles = swept("backward", tiles);
  tiles.initializes_scores = can_initialize_scores(problem);

  // What shared memory is left goes to these, in the order of their worth.
  const auto grow = [&](auto& choice, auto to) {
    const auto before = std::exchange(choice, to);
    if (shared_bytes(problem, tiles) > kTileBytes) choice = before;
  };
  // A second stage of keys hides about a step of each work tile, and the statistics tile 2% of each step.
  const float steps =
      tiles.tiling().cost(typical_sequence(problem)).average * static_cast<float>(problem.group());
  if (steps * 0.02F < 1.4F) grow(tiles.key_stages, 2);
  grow(tiles.statistics_tile, tiles.initializes_scores && problem.dropout.threshold == 0);
  grow(tiles.key_stages, 2);
  if (tiles.query_tile == 64) grow(tiles.stages, 3);

  // Under a window all work tiles are as long, so neighbours stay on the same head.
  tiles.heads_outer =
      problem.window_left < problem.keys.typical / 2 && problem.window_right < problem.keys.typical / 2;
  // On an H200 that gains up to 4%, but loses up to 8% where the second panel is partly filled, and about 2%
  // in a single wave of full panels. With options it gains nothing.
  const bool has_waves =
      problem.ragged() || problem.heads * most_key_tiles(problem, tiles.tiling()) > device.multiprocessors;
  tiles.staggers =
      (widest(problem) <= kPanelColumns || (widest(problem) == 2 * kPanelColumns && has_waves)) &&
      tiles.initializes_scores && !has_heavy_options(problem) && !problem.bias.given() &&
      !problem.modifiers.any();
  return swept("backward", tiles);
}

Policy choose_policy(const Problem& problem, const DeviceInfo& device, const BackwardTiles& tiles) {
  const Tiling tiling = tiles.tiling();
  Policy policy{.tiling = tiling,
                .heads = static_cast<int32_t>(problem.heads),
                .group = static_cast<int32_t>(problem.group()),
                .blocks = device.multiprocessors};
  const bool sparse = is_sparse(problem, device);
  // With lengths on the device, any cut costs fp32 sums for all keys: without groups it is not worth that.
  policy.fixed_heads_per_unit = problem.ragged() && problem.group() == 1 ? 1 : 0;
  // The heads of a work tile take the same walk.
  const bool own_lists =
      heads_sharing_lists(problem, bias_is_worth_scanning(problem, device)) < problem.group();
  if (own_lists) policy.fixed_heads_per_unit = 1;
  policy.fewest_steps = 12;
  policy.cut_steps = sparse ? 0 : 2.5F;
  policy.may_cut_tail = !(problem.deterministic && problem.ragged());
  policy.lookahead = 1;
  // Without a group the tail is not cut, and under a diagonal its longest work tiles take two waves.
  const WorkCost cost = tiling.cost(typical_sequence(problem));
  const bool long_whole_work = problem.group() == 1 && !problem.ragged() && !cost.is_even() &&
                               cost.average > 1.5F * policy.fewest_steps;
  policy.tail_waves = sparse || long_whole_work ? 2 : 1;
  // Steps that add dS to its sums are longer, and those sums want the room in L2.
  policy.lag_steps = tiles.bias_gradient == kBiasGradientAdded ? 1 : 2;
  // A mask usually leaves out half the steps or more.
  policy.most_average_steps = sparse ? 600 : 300;
  policy.bulk_share = 0.3F;
  policy.tail_share = 0.02F;
  policy = swept("backward", policy);
  if (takes_two_kernels(problem)) {
    if (own_lists) return policy;
    const Sequence sequence = typical_sequence(problem);
    const float work_tiles = static_cast<float>(problem.sequences() * problem.heads) *
                             static_cast<float>(tiling.work_tiles(sequence));
    const float share =
        work_tiles * cost.average / static_cast<float>(policy.blocks) / greater(cost.longest, 1.0F);
    policy.fixed_heads_per_unit = heads_within(
        policy.group, lesser(policy.most_average_steps / greater(cost.average, 1.0F), share / 2));
  } else if (problem.ragged() && !tiles.by_key_heads) {
    // The host does not know the groups, so the device keeps them within a ring that the host has chosen.
    const int64_t all = most_query_tiles(problem, tiling) * problem.heads;
    const int64_t unit = ceil_div(problem.queries.longest, tiling.query_tile) * problem.group();
    const int64_t ring = greater(all / 2, greater<int64_t>(4 * unit, 12 * policy.blocks));
    if (ring < all) policy.ring_entries = static_cast<int32_t>(ring);
  }
  return policy;
}

int32_t choose_ring_entries(const Problem& problem, const DeviceInfo& device, const Policy& policy,
                            const Schedule& schedule) {
  if (problem.ragged()) return policy.ring_entries > 0 ? policy.ring_entries : INT32_MAX;
  // A ring of less than one group could hang. With a second group, or the heads that all blocks work on at
  // once, a sum is long done when its place is wanted.
  const Bin& bin = schedule.bin;
  const WorkCost cost = policy.tiling.cost(schedule.sequence);
  const float waves = (is_sparse(problem, device) ? 2.0F : 1.0F) * cost.longest / greater(cost.average, 1.0F);
  int64_t heads = 0;
  for (const Band& band : {bin.bulk, bin.tail}) {
    if (band.units == 0) continue;
    const auto running =
        static_cast<int64_t>(waves * static_cast<float>(policy.blocks)) / greater(schedule.key_tiles, 1) + 1;
    const int64_t units = band.group + greater<int64_t>(band.group, running);
    heads = greater(heads, ceil_div<int64_t>(units, band.query_parts) * band.heads_per_unit);
  }
  // A work tile of a cut tail may reach beyond its unit, to all of the heads and queries of an uncut one.
  if (schedule.tables.tail_cut > 0) heads += bin.bulk.heads_per_unit;
  const int64_t entries = round_up<int64_t>(heads, bin.bulk.heads_per_unit) * schedule.query_tiles;
  return static_cast<int32_t>(clamped<int64_t>(entries, 1, INT32_MAX));
}

}  // namespace hopper
}  // namespace heedful::cuda
