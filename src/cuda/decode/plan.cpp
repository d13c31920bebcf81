#include "cuda/decode/plan.h"

#include <algorithm>
#include <bit>

#include "cuda/portable/tiling.h"

namespace heedful::cuda::decoding {
namespace {

constexpr int kStageBytes = 36 * 1024;

int64_t heads_per_set(const Problem& problem) {
  const View& lists = problem.kv_indices;
  return lists.head != 0 ? lists.heads_per_slice : problem.group();
}

// Of a sequence, or of a list. Where the longer sequences are another kernel's, most of the rest have one
// query.
int64_t usual_rows(const Problem& problem, bool mixed = false) {
  int64_t queries = mixed ? 1 : usual_length(problem, problem.queries);
  if (problem.kv_indices.given()) queries = std::min<int64_t>(queries, problem.index_rows);
  return queries * heads_per_set(problem);
}

// The most keys that a window shows to the usual sequence.
int64_t keys_in_window(const Problem& problem) {
  if (problem.window_left == kUnbounded || problem.window_right == kUnbounded) return kUnbounded;
  return problem.window_left + problem.window_right + usual_length(problem, problem.queries);
}

int64_t most_positions(const Problem& problem) {
  if (problem.kv_indices.given()) return int64_t{problem.index_count} * problem.index_keys;
  return std::min<int64_t>(problem.keys.longest, keys_in_window(problem));
}

Tiling tiling_for(const Problem& problem, int64_t rows) {
  Tiling t{.dtype = problem.k.dtype,
           .head_dim = problem.head_dim,
           .value_dim = problem.value_dim,
           .slices = portable::slices_for(problem)};
  const auto fragments = static_cast<uint64_t>(std::min<int64_t>(ceil_div<int64_t>(rows, 16), 4));
  t.row_warps = std::min(static_cast<int>(std::bit_ceil(fragments)), 8 / t.slices);
  return t;
}

void fit_stages(Tiling& t, int wanted, int shared_bytes) {
  t.stages = wanted;
  while (t.stages > 1 && t.shared_bytes() > shared_bytes) --t.stages;
}

Tiling forward_tiling(const Problem& problem, int64_t rows, int shared_bytes) {
  Tiling t = tiling_for(problem, rows);
  if (problem.batch_invariant) {
    t.step = portable::invariant_step(problem);
  } else {
    t.key_warps = std::max(4 / (t.slices * t.row_warps), 1);
    // A warp takes 16 keys a step, or 32 if registers and shared memory allow.
    t.step = (portable::option_load(problem) > 1 ? 16 : 32) * t.key_warps;
    while (t.step > 16 * t.key_warps && t.stage_bytes() > kStageBytes) t.step /= 2;
  }
  int stages = std::clamp(3 * kStageBytes / t.stage_bytes(), 3, kMostStages);
  // Stages that a window cannot fill would only keep other blocks off the multiprocessor.
  if (keys_in_window(problem) <= t.step) stages = 1;
  // Such a block mostly waits for its setup. Narrow heads in half the step leave registers for a fourth.
  if (stages == 1 && t.step == 128 && t.head_dim + t.value_dim <= 128 &&
      portable::option_load(problem) == 0) {
    t.step /= 2;
    t.least_resident = 4;
    stages = 2;
  }
  fit_stages(t, stages, shared_bytes);
  return t;
}

// A block's use of shared memory costs 1 KB more, and the registers hold 256 threads in any case.
int resident_blocks(const Tiling& t, const DeviceInfo& device) {
  return std::min((device.shared_bytes + 1024) / (t.shared_bytes() + 1024), 256 / t.threads());
}

// Spends the room that the values leave. The splits stay, so the workspace is the one that was measured.
void load_latent_once(Tiling& t, const Problem& problem, const DeviceInfo& device) {
  const int shared_bytes = (device.shared_bytes + 1024) / resident_blocks(t, device) - 1024;
  t.latent = true;
  Tiling longer = t;
  longer.step *= 2;
  longer.stages = 3;
  const bool may_change_step = splits_on_device(problem) && !problem.batch_invariant;
  if (may_change_step && t.step == 16 && t.row_warps > 1 && portable::option_load(problem) <= 1 &&
      longer.shared_bytes() <= shared_bytes) {
    t = longer;
  }
  if (t.stages > 1 || keys_in_window(problem) > t.step) fit_stages(t, kMostStages, shared_bytes);
}

// Keys that are read only once need not push other data out of L2, which may first have to be written back.
// Marking them to leave first saves some microseconds, but slows a long read by more than that.
Retention choose_retention(const Problem& problem, int64_t tiles, const Tiling& t, const DeviceInfo& device) {
  if (tiles > problem.sequences() || heads_per_set(problem) < problem.group()) return Retention::kNormal;
  const double keys =
      static_cast<double>(problem.sequences() * problem.kv_heads) *
      static_cast<double>(std::min(usual_length(problem, problem.keys), most_positions(problem)));
  const double caches = keys * t.stage_bytes() / t.step / static_cast<double>(device.l2_bytes);
  return caches > 0.2 && caches < 4 ? Retention::kLeavesFirst : Retention::kUnchanged;
}

void set_divisors(Params& params, const Tiling& t) {
  const Problem& problem = params.problem;
  const int64_t heads = heads_per_set(problem);
  params.page_size = Divisor(problem.page_size);
  params.inner_batch = Divisor(problem.inner_batch);
  params.mask_block_keys = Divisor(problem.mask_block_keys);
  params.heads_per_set = Divisor(heads);
  params.head_sets = Divisor(problem.heads / heads);
  if (!problem.kv_indices.given()) return;
  params.sets_per_kv_head = Divisor(problem.group() / heads);
  params.index_rows = Divisor(problem.index_rows);
  params.index_keys = Divisor(problem.index_keys);
  params.tiles_per_list =
      Divisor(params.tiles_for(std::min(problem.index_rows, problem.queries.longest), t.rows()));
}

// The work tiles of a head set in all sequences, if they have `queries` each.
int64_t count_tiles(const Params& params, const Tiling& t, int64_t queries) {
  const Sequence s{.batch = {},
                   .q_length = static_cast<int32_t>(std::min<int64_t>(queries, params.most_queries))};
  return params.problem.sequences() *
         params.work_tiles(s, params.problem.kv_indices.given(), t.rows(), t.step, 0).count;
}

int64_t splits_with(int64_t blocks_each, const Params& params, const DeviceInfo& device) {
  return std::max<int64_t>(blocks_each * device.multiprocessors / params.head_sets.value(), 1);
}

// Splits are equal by position, so where steps are skipped the device needs spare blocks to balance them.
int oversubscription(const Params& params) { return params.mapped_heads > 0 ? 4 : 1; }

// Two blocks of two stages cover each other's start and end. On an H200 that gains up to 3%, unless the heads
// are narrow, the splits short, or a tile's splits so many that combining them takes longer.
bool pairs_blocks(const Params& params, Tiling t, int64_t tiles, const DeviceInfo& device) {
  constexpr int64_t kFewestSteps = 16;
  constexpr int64_t kMostSplits = 40;
  if (t.stages != 3 || t.slices > 2 || t.head_dim + t.value_dim <= 128) return false;
  t.stages = 2;
  return resident_blocks(t, device) == 2 && params.split_steps >= kFewestSteps &&
         splits_with(2, params, device) <= kMostSplits * tiles;
}

// The next two set the splits, and say whether a tile may lie in several.
bool split_on_device(Params& params, int64_t tiles, const Tiling& t, const DeviceInfo& device) {
  const Problem& problem = params.problem;
  const int64_t steps = ceil_div<int64_t>(most_positions(problem), t.step);
  // Splitting so few steps would save less than the combine kernel costs.
  constexpr int64_t kFewSteps = 4;
  if (problem.batch_invariant || t.backward || steps <= kFewSteps) {
    const bool by_sequence = tiles == problem.sequences();
    params.schedule = by_sequence ? Schedule::kBySequence : Schedule::kWholeTiles;
    constexpr int64_t kBlocksEach = 32;  // which the device then balances
    params.splits =
        static_cast<int32_t>(by_sequence ? tiles : std::min(tiles, splits_with(kBlocksEach, params, device)));
    return false;
  }
  params.splits = static_cast<int32_t>(
      std::min(splits_with(resident_blocks(t, device) * oversubscription(params), params, device),
               tiles * (steps + kTileOverhead)));
  return params.splits > 1;
}

bool split_on_host(Params& params, Tiling& t, const DeviceInfo& device) {
  const Problem& problem = params.problem;
  params.each = params.work_tiles(sequence_of(problem, {}), false, t.rows(), t.step, 0);
  params.sequence_cost = Divisor(params.each.total_cost());
  const int64_t tiles = problem.sequences() * params.each.count;
  const int64_t steps = params.each.cost;
  const int resident = resident_blocks(t, device) * oversubscription(params);
  // With little arithmetic, one block on most multiprocessors fills the memory's bandwidth. Whole tiles then
  // spare the combine kernel, and failing that, fewer splits shorten it.
  const bool light = t.row_warps == 1 && size_of(t.dtype) == 2 && portable::option_load(problem) == 0;
  for (const int blocks_each : {resident, light ? 1 : resident}) {
    const int64_t splits = splits_with(blocks_each, params, device);
    const int64_t whole = ceil_div(tiles, splits) * steps;
    params.split_steps = std::max<int64_t>(ceil_div(tiles * steps, splits), 1);
    if (whole > params.split_steps + std::max<int64_t>(params.split_steps / 8, 2)) continue;
    params.split_steps = whole;
    break;
  }
  if (light && params.split_steps % steps != 0 && pairs_blocks(params, t, tiles, device)) {
    t.stages = 2;
    params.split_steps = ceil_div(tiles * steps, splits_with(2, params, device));
  }
  params.splits = static_cast<int32_t>(ceil_div(tiles * steps, params.split_steps));
  return params.split_steps % steps != 0;
}

// Takes the partial results' workspace, and counts the combine kernel's threads.
int64_t plan_combine(Call& call, Params& params, int64_t tiles, const Tiling& t) {
  const Problem& problem = params.problem;
  int64_t most_queries = std::min(problem.queries.longest, params.most_queries);
  if (problem.kv_indices.given()) most_queries = std::min<int64_t>(most_queries, problem.index_rows);
  params.used_rows = static_cast<int32_t>(std::min<int64_t>(most_queries * heads_per_set(problem), t.rows()));
  params.partial_floats = t.partial_floats();
  const bool by_sequence =
      tiles == problem.sequences() && tiles < params.splits && problem.queries.longest <= params.most_queries;
  params.tile_count = by_sequence ? static_cast<int32_t>(tiles) : params.splits;
  // A lane reads four splits at once.
  const auto lanes = static_cast<uint64_t>(ceil_div<int64_t>(params.splits / tiles, 4));
  params.split_lanes = static_cast<int32_t>(std::min<uint64_t>(std::bit_ceil(lanes), 16));

  const int64_t rows = params.head_sets.value() * params.used_rows;
  params.tiles = call.take<SplitTile>(params.splits);
  params.first_tiles = call.take<SplitTile>(by_sequence ? tiles : 0);
  params.partials = call.take<float>(int64_t{2} * params.splits * rows * params.partial_floats);
  return params.tile_count * rows * ceil_div(problem.value_dim, kPiece) * params.split_lanes;
}

}  // namespace

int64_t usual_length(const Problem& problem, const Side& side) {
  if (!side.offsets.given() || side.typical < side.rows) return side.typical;
  return ceil_div<int64_t>(side.rows, std::max<int64_t>(problem.inner_batch, 1));
}

bool is_latent(const Problem& problem) {
  const View& k = problem.k;
  const View& v = problem.v;
  return k.data != nullptr && k.data == v.data && problem.value_dim <= problem.head_dim &&
         k.outer == v.outer && k.inner == v.inner && k.head == v.head && k.row == v.row &&
         (k.column == v.column || problem.value_dim == 1);
}

Tiling backward_tiling(const Problem& problem, const DeviceInfo& device) {
  Tiling t = tiling_for(problem, usual_rows(problem));
  t.backward = true;
  t.step = 16;
  t.stages = 2;
  while (t.row_warps > 1 && t.shared_bytes() > device.shared_bytes) t.row_warps /= 2;
  fit_stages(t, t.slices == 1 ? 3 : 2, device.shared_bytes);
  return t;
}

Plan plan_forward(Call& call, const DeviceInfo& device, int32_t most_queries, Params& params) {
  const Problem& problem = params.problem;
  const bool mixed = most_queries < problem.queries.longest;
  Tiling t = forward_tiling(problem, usual_rows(problem, mixed), device.shared_bytes);
  params.most_queries = most_queries;
  set_divisors(params, t);
  const int64_t tiles = count_tiles(params, t, mixed ? 1 : usual_length(problem, problem.queries));
  const bool combines = splits_on_device(problem) ? split_on_device(params, tiles, t, device)
                                                  : split_on_host(params, t, device);
  if (is_latent(problem)) load_latent_once(t, problem, device);
  params.retention = choose_retention(problem, tiles, t, device);
  params.idle_rounds = device.arch >= 90 ? 1 : 0;
  return {t, combines ? plan_combine(call, params, tiles, t) : 0};
}

Plan plan_backward(const DeviceInfo& device, Params& params) {
  const Problem& problem = params.problem;
  Tiling t = backward_tiling(problem, device);
  params.most_queries = problem.queries.longest;
  set_divisors(params, t);
  split_on_device(params, count_tiles(params, t, usual_length(problem, problem.queries)), t, device);
  t.latent = is_latent(problem);
  return {t};
}

}  // namespace heedful::cuda::decoding
