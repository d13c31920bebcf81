#include "cuda/hopper/forward_tuning.h"

#include <cmath>
#include <tuple>
#include <utility>

#include "cuda/decode/decode.h"
#include "cuda/hopper/fitted_kernels.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"
#include "cuda/support/tile_lists.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper {

template <class Visit>
void for_each_choice(ForwardChoices& c, Visit visit) {
  visit("decodes", c.decodes);
  visit("query_tile", c.query_tile);
  visit("resident_blocks", c.resident_blocks);
  visit("key_tile", c.key_tile);
  visit("packed_heads", c.packed_heads);
  visit("heads_per_warp", c.heads_per_warp);
  visit("work_batch", c.work_batch);
  visit("split_schedule", c.split_schedule);
  visit("split_clocks", c.split_clocks);
  visit("finest_cut", c.finest_cut);
  visit("compute_bias", c.compute_bias);
  visit("skips_idle_rows", c.skips_idle_rows);
  visit("stages", c.stages);
  visit("query_stages", c.query_stages);
  visit("bias_stages", c.bias_stages);
  visit("writes_tiles", c.writes_tiles);
  visit("helper_registers", c.helper_registers);
  visit("speculates", c.speculates);
  visit("early_weights", c.early_weights);
  visit("long_ping_pong", c.long_ping_pong);
  visit("held_columns", c.held_columns);
  visit("sums_by_product", c.sums_by_product);
  visit("lookahead", c.lookahead);
  visit("tail_waves", c.tail_waves);
}

namespace {

constexpr int kWorkBatch = 4;
constexpr int kFewestEarlyWeights = 8;

// ---- The model, in clocks of one multiprocessor

// Per clock it does 4,096 FLOP and 16 exponentials. The factors say how much of each the other cannot hide.
double step_clocks(const Problem& problem, const Tiling& tiling) {
  const double scores = static_cast<double>(tiling.query_tile) * tiling.key_tile;
  // Below 64 keys, reading Q from shared memory takes longer than its product.
  const double read_keys = greater(tiling.key_tile, tiling.key_tile / 2 + 32);
  const double products = (read_keys * tiling.query_tile * round_up(problem.head_dim, 16) +
                           scores * round_up(problem.value_dim, 16)) /
                          2048;
  const double exponentials = scores / 16;
  const double overlapped =
      tiling.query_tile == 192 ? 0.5 * products + 0.85 * exponentials : 0.55 * products + 0.9 * exponentials;
  return 250 + greater(overlapped, products);
}

// A work tile's first step cannot speculate, and its results must be written.
double work_clocks(const Problem& problem, const Tiling& tiling) {
  return 600 + tiling.query_tile * (2.0 * tiling.key_tile + problem.value_dim) / 64;
}

double mean_length(const Problem& problem, const Side& side) {
  if (!side.offsets.given()) return side.typical;
  return static_cast<double>(side.rows) / static_cast<double>(greater<int64_t>(problem.inner_batch, 1));
}

// Calls visit(sequence, weight) for stand-ins of the sequences, whose lengths only the device may know.
template <class Visit>
void for_each_sample(const Problem& problem, Visit visit) {
  const auto sequences = static_cast<double>(problem.sequences());
  if (!problem.ragged()) return visit(typical_sequence(problem), sequences);
  for (const double spread : {-0.8, -0.4, 0.0, 0.4, 0.8}) {
    const auto length = [&](const Side& side) {
      const bool padded = side.lengths.given() && !side.offsets.given();
      const double mean = mean_length(problem, side) * (padded ? 0.6 : 1);
      return static_cast<int32_t>(std::ceil(mean + spread * lesser(mean, side.typical - mean)));
    };
    visit(sequence_of_lengths(problem, length(problem.queries), length(problem.keys)), sequences / 5);
  }
}

// ---- What fits

// The output, the scores and the packed weights of the step before share these. In fp8, two pieces of P V and
// the weights take the scores' place.
int spare_registers(const Problem& problem, const KeyStreamTiles& tiles) {
  // A block that shares its multiprocessor has a producer warpgroup for one consumer.
  const int of_two = (has_heavy_options(problem) ? 176 : 192) - (tiles.resident_blocks > 1 ? 16 : 0);
  const int of_step = tiles.in_fp8 ? tiles.key_tile / 2 : tiles.key_tile * 3 / 4;
  return (tiles.query_tile == 192 ? 144 : of_two) - problem.value_dim / 2 - of_step;
}

bool is_possible(const Problem& problem, const KeyStreamTiles& tiles) {
  if (bias_is_tiled(problem) && tiles.key_tile % kPanelColumns != 0) return false;
  if (tiles.query_tile == 192 && (has_heavy_options(problem) || problem.value_dim > 96)) return false;
  if (tiles.resident_blocks > 1) {
    // Short work tiles gain nothing by that unless Q comes early and the output leaves as a tile.
    KeyStreamTiles full = tiles;
    full.query_stages = 2;
    full.writes_tiles = true;
    full.work_batch = kWorkBatch;
    if (tiles.in_fp8 || widest(problem) > 128 || !full.fit(problem, problem.head_dim)) return false;
  }
  return tiles.fit(problem, problem.head_dim) &&
         spare_registers(problem, tiles) >=
             (tiles.query_tile == 192 ? (problem.value_dim <= 64 ? 16 : 20) : 0);
}

// The widest key tile that fits, and that coarse tables fill.
int widest_key_tile(const Problem& problem, KeyStreamTiles tiles = {}) {
  // Under batch invariance it may depend on nothing that two ways to serve a row can differ in.
  Problem plain = problem;
  if (problem.batch_invariant) {
    plain.mask = plain.queries.segments = plain.kv_indices = plain.bias = {};
    if (problem.bias.given()) return 64;
  }
  while (tiles.key_tile > 64 && !is_possible(plain, tiles))
    tiles.key_tile -= tiles.in_fp8 ? tiles.key_tile / 2 : 16;
  const auto halves_tile = [](int32_t block) { return block >= 16 && block < 1024 && block % 128 != 0; };
  const bool blocks = plain.kv_indices.given() || (plain.mask.given() && problem.mask_block_keys >= 16);
  const bool narrow = (plain.mask.given() && halves_tile(problem.mask_block_keys)) ||
                      (plain.kv_indices.given() && problem.index_keys % 128 != 0);
  return narrow || (blocks && tiles.key_tile < 128) ? 64 : tiles.key_tile;
}

bool may_pack_heads(const Problem& problem, bool scans_bias) {
  // Packed tiles begin at any multiple of 16 queries, and so would straddle the blocks of lists.
  if (problem.kv_indices.given() && problem.queries.longest > problem.index_rows) return false;
  return heads_sharing_lists(problem, scans_bias) >= problem.group() &&
         (problem.queries.longest / kWarpRows + 1) * problem.group() < int64_t{1} << 30;
}

// One tensor map must step from head to head, and the score pipeline must not need to.
bool may_take_heads_as_rows(const Problem& problem, const View& out) {
  const auto steps_well = [](const View& view) { return view.head > 0 && view.head < int64_t{1} << 38; };
  return problem.group() % kWarpRows == 0 && steps_well(problem.q) && (!out.given() || steps_well(out)) &&
         !problem.bias.given() && !problem.modifiers.need_logits() && !has_heavy_options(problem) &&
         problem.queries.longest * problem.group() < int64_t{1} << 33;
}

// ---- The choices

// Few queries against many keys: a server's step, or a long context's last tokens.
bool has_few_queries(const Problem& problem) {
  return mean_length(problem, problem.keys) >= 2 * mean_length(problem, problem.queries);
}

// Whether the longest walk would outlast the split schedule's planner and merge.
bool is_worth_cutting(const Problem& problem, const ForwardChoices& c) {
  // Without a hint, a packed sequence could have all the keys, but seldom has.
  constexpr double kLongestOverMean = 4;
  const double keys =
      lesser<double>(problem.keys.typical, kLongestOverMean * mean_length(problem, problem.keys));
  const Sequence sequence =
      sequence_of_lengths(problem, static_cast<int32_t>(std::ceil(mean_length(problem, problem.queries))),
                          static_cast<int32_t>(keys));
  const Tiling tiling = c.tiling();
  return tiling.cost(sequence).longest * step_clocks(problem, tiling) > swept("forward", c).split_clocks;
}

// Only that schedule takes heads as a warp's rows, which can save more than its planner costs.
bool gains_by_head_rows(const Problem& problem, const View& out, ForwardChoices c, int blocks) {
  if (!may_take_heads_as_rows(problem, out)) return false;
  c.packed_heads = static_cast<int>(problem.group());
  const double by_queries = forward_clocks(problem, c, blocks);
  c.heads_per_warp = kWarpRows;
  return by_queries - forward_clocks(problem, c, blocks) > swept("forward", c).split_clocks / 2;
}

// The decode kernel starts soonest, and wastes no rows on a large group. It reads the keys once for each 16
// rows.
bool prefers_decode(const Problem& problem) {
  if (problem.batch_invariant || problem.queries.segments.given() || problem.kv_indices.given() ||
      problem.bias.heads_per_slice > 1)
    return false;
  if (!suits_decode(problem)) return false;
  const Side& queries = problem.queries;
  const bool unhinted = queries.offsets.given() && queries.typical >= queries.rows;
  const int64_t longest = unhinted ? queries.rows - problem.inner_batch + 1 : queries.typical;
  const int64_t rows = greater<int64_t>(longest, 1) * problem.group();
  if (widest(problem) > 256) {
    // The other kernel reads a latent faster, which repays its planner once the read takes 100 us or so.
    const double bytes =
        2.0 * problem.head_dim * problem.keys.typical * static_cast<double>(problem.sequences());
    return rows < kWarpRows || (rows <= 32 && bytes * static_cast<double>(rows) / kWarpRows < 4e8);
  }
  return rows <= kWarpRows || (problem.group() > 8 && rows <= 64);
}

// Each other tiling is one more kernel to compile, so it must promise a clear gain.
KeyStreamTiles fastest_tiling(const Problem& problem, int blocks, bool packs, const KeyStreamTiles& usual) {
  constexpr double kWorthCompiling = 0.97;
  KeyStreamTiles best = usual;
  const bool keeps_keys = problem.batch_invariant || usual.in_fp8;
  double least = forward_clocks(problem, best, blocks);
  for (const int query_tile : {128, 192, 64}) {
    for (const int packed_heads : {1, static_cast<int>(problem.group())}) {
      if (packed_heads > 1 && !packs) continue;
      bool is_widest = true;
      for (int key_tile = usual.key_tile; key_tile >= (keeps_keys ? usual.key_tile : 32); key_tile -= 16) {
        const KeyStreamTiles tiles{.query_tile = query_tile,
                                   .key_tile = key_tile,
                                   .resident_blocks = query_tile == 64 ? 2 : 1,
                                   .packed_heads = packed_heads,
                                   .in_fp8 = usual.in_fp8,
                                   .sums_by_product = usual.sums_by_product,
                                   .bias_stages = usual.bias_stages};
        // A tile that straddles the cells of the tile map is more often partial.
        const bool straddles = has_tables(problem) && key_tile != usual.key_tile && key_tile != kCellSize;
        if (straddles || !is_possible(problem, tiles)) continue;
        // Unknown lengths waste half a tile of any size, and do not tell close sizes apart.
        const bool is_distinct = std::exchange(is_widest, false) || key_tile == 64 || key_tile == 32;
        if (problem.ragged() && !is_distinct) continue;
        const double clocks = forward_clocks(problem, tiles, blocks);
        if (clocks >= kWorthCompiling * least) continue;
        least = clocks;
        best = tiles;
      }
    }
  }
  return best;
}

KeyStreamTiles rank_tilings(const Problem& problem, int blocks, bool packs, const KeyStreamTiles& usual) {
  constexpr double kSchedulerClocks = 6000;  // to draw and decode a tile index
  constexpr double kBytesInClock = 18;       // a multiprocessor's share of the memory's rate
  constexpr double kClocksInMicrosecond = 1750;
  KeyStreamTiles fitted = fastest_tiling(problem, blocks, packs, usual);
  const Tiling tiling = fitted.tiling();
  const double longest = tiling.cost(typical_sequence(problem)).longest;
  const double moving = 2.0 * tiling.query_tile * (problem.head_dim + problem.value_dim) / kBytesInClock;
  // Blocks that share a multiprocessor each take that much longer.
  if (fitted.resident_blocks * greater(longest * step_clocks(problem, tiling), moving) < kSchedulerClocks)
    fitted.work_batch = kWorkBatch;
  if (!problem.has_functions()) return fitted;

  const double draws =
      static_cast<double>(problem.heads * most_query_tiles(problem, usual.tiling())) / blocks;
  const double clocks =
      greater(forward_clocks(problem, usual, blocks), fitted.work_batch > 1 ? draws * kSchedulerClocks : 0);
  const double to_beat = microseconds_to_beat(problem, clocks / kClocksInMicrosecond);
  return forward_clocks(problem, fitted, blocks) / kClocksInMicrosecond < to_beat ? fitted : usual;
}

// A call is planned twice, and the next is mostly like it.
void rank_tilings_or_recall(const Problem& problem, int blocks, bool packs, KeyStreamTiles& tiles) {
  const auto of_side = [](const Side& side) {
    return std::tuple(side.rows, side.longest, side.typical, side.offsets.given(), side.lengths.given());
  };
  const auto question =
      std::tuple(of_side(problem.queries), of_side(problem.keys), problem.outer_batch, problem.inner_batch,
                 problem.heads, problem.kv_heads, problem.head_dim, problem.value_dim, problem.window_left,
                 problem.window_right, problem.bottom_right, problem.diagonal, problem.ragged(),
                 problem.batch_invariant, has_tables(problem), problem.has_functions(),
                 has_heavy_options(problem), bias_tile_bytes(problem, 1, 64), blocks, packs, tiles.key_tile,
                 tiles.in_fp8, tiles.sums_by_product, tiles.bias_stages);
  thread_local std::remove_const_t<decltype(question)> last_question;
  thread_local KeyStreamTiles last_answer;
  if (question != last_question) {
    last_answer = rank_tilings(problem, blocks, packs, tiles);
    last_question = question;
  }
  tiles = last_answer;
}

void choose_schedule(const Problem& problem, const View& out, const DeviceInfo& device, ForwardChoices& c) {
  const bool packs = problem.group() > 1 && may_pack_heads(problem, bias_is_worth_scanning(problem, device));
  const int cut = problem.batch_invariant ? 0 : kFinestCut;
  if (!c.in_fp8) c.key_tile = widest_key_tile(problem);
  if (!c.fit(problem, problem.head_dim)) c.bias_stages = 1;
  if (bias_is_worth_scanning(problem, device) && problem.head_dim > 64)
    c.bias_stages = 1;  // few tiles load it
  const bool few_tiles =
      !problem.ragged() &&
      2 * problem.heads * most_query_tiles(problem, c.tiling()) <= device.multiprocessors &&
      (!problem.has_functions() || is_worth_cutting(problem, c));
  const bool few_queries = has_few_queries(problem);
  const bool by_heads = few_queries && packs && gains_by_head_rows(problem, out, c, device.multiprocessors);
  if (few_tiles || by_heads || problem.page_table.given() || (few_queries && is_worth_cutting(problem, c))) {
    // One kernel serves all such calls, since a server's lengths never repeat.
    if (packs) c.packed_heads = static_cast<int>(problem.group());
    if (by_heads || problem.ragged() ||
        splits_on_host(problem, c.tiling(), device.multiprocessors, cut) > 1) {
      c.split_schedule = c.skips_idle_rows = true;
      c.finest_cut = cut;
      return;
    }
    c.packed_heads = 1;
  }
  rank_tilings_or_recall(problem, device.multiprocessors, packs, c);
  // The widest heads gain little, but ptxas fits that form of the loop into the registers, and not the other.
  c.skips_idle_rows = c.work_batch > 1 || problem.value_dim > 192;
}

void choose_wide(const Problem& problem, const DeviceInfo& device, ForwardChoices& c) {
  c.query_tile = 64;
  c.key_tile = 32;
  c.values_in_keys = values_are_in_keys(problem);
  // Two stages are in use at once if they hold the values too.
  c.stages = c.values_in_keys ? 4 : 2;
  c.held_columns =
      lesser(problem.head_dim, has_heavy_options(problem) || problem.modifiers.any() ? 256 : 384);
  const bool packs =
      gathers_keys(problem) || may_pack_heads(problem, bias_is_worth_scanning(problem, device));
  const bool gains =
      has_few_queries(problem) && ((packs && problem.group() > 1) || is_worth_cutting(problem, c));
  if (!gains && !problem.page_table.given() && !gathers_keys(problem)) return;
  if (packs) c.packed_heads = static_cast<int>(problem.group());
  c.split_schedule = true;
  c.finest_cut = kFinestCut;
}

// What shared memory is left goes to these, in the order of their worth.
void choose_stages(const Problem& problem, const DeviceInfo& device, ForwardChoices& c) {
  // No block then has a next Q to load. On an H200 a stage for it costs up to 3%, but nothing with narrow
  // heads.
  const bool is_single_wave =
      !problem.ragged() && !problem.has_functions() && !c.split_schedule && c.work_batch == 1 &&
      problem.heads / c.packed_heads * most_query_tiles(problem, c.tiling()) <= device.multiprocessors;
  const auto grow = [&](auto& choice, auto to) {
    const auto before = std::exchange(choice, to);
    if (!c.fit(problem, problem.head_dim)) choice = before;
  };
  if (!c.fit(problem, problem.head_dim)) c.work_batch = 1;
  // Few queries wait for memory, and seldom change their tile.
  if (c.split_schedule && !c.in_fp8) grow(c.stages, greater(c.stages, 3));
  if (!is_single_wave || problem.head_dim < 128) grow(c.query_stages, 2);
  grow(c.writes_tiles, widest(problem) <= 256);
  // Work tiles of one step move far more rows of out than of K and V.
  if (!c.writes_tiles && !c.split_schedule && !c.in_fp8 && !problem.has_functions() &&
      widest(problem) <= 256 && problem.keys.longest <= c.key_tile) {
    ForwardChoices lean = c;
    lean.stages = 1;
    lean.writes_tiles = true;
    if (lean.fit(problem, problem.head_dim)) c = lean;
  }
  for (const int stages : {3, 4}) {
    if (c.work_batch > 1) grow(c.query_stages, stages);
    grow(c.stages, greater(c.stages, stages));
  }
}

void choose_speculation(const Problem& problem, ForwardChoices& c) {
  // The early weights need registers of their own. More than these would outlast the output's product.
  const int spare = spare_registers(problem, c);
  int most = problem.value_dim <= 64 && problem.mask_mod == nullptr ? 48 : 24;
  if (c.query_tile == 192) most = problem.bias.given() ? 4 : (c.key_tile <= 96 ? 16 : 8);
  c.speculates = problem.dropout.threshold == 0 && spare >= kFewestEarlyWeights;
  c.early_weights = clamped(spare / 8 * 8, 0, lesser(most, c.key_tile / 2));
  c.long_ping_pong = problem.modifiers.any() || problem.bias.given();
}

}  // namespace

bool values_are_in_keys(const Problem& problem) {
  const auto layout = [](const View& x) {
    return std::tuple(x.data, x.outer, x.inner, x.head, x.row, x.column);
  };
  return layout(problem.k) == layout(problem.v) &&
         problem.value_dim < problem.head_dim + (problem.k.data != nullptr ? 1 : 0);
}

bool serves_wide_heads(const Problem& problem) {
  return problem.head_dim % 32 == 0 && problem.value_dim % 128 == 0 && problem.value_dim <= 512 &&
         !bias_is_tiled(problem) && !problem.batch_invariant &&
         (!problem.kv_indices.given() || gathers_keys(problem));
}

bool serves_token_lists(const Problem& problem, const View& out) {
  return gathers_keys(problem) && problem.head_dim > 256 && problem.head_dim % kPanelColumns == 0 &&
         problem.group() % 64 == 0 && heads_sharing_lists(problem, false) >= problem.group() &&
         problem.keys.rows > 0 && problem.queries.longest > 0 && problem.keys.longest > 0 &&
         may_take_heads_as_rows(problem, out);
}

double forward_clocks(const Problem& problem, const KeyStreamTiles& tiles, int multiprocessors) {
  // Two blocks run like one with the rows of both, but each loads its own keys.
  constexpr double kOwnKeys = 1.08;
  // They also cover each other's start and end.
  constexpr double kCoveredClocks = 4000;
  const Tiling tiling = tiles.tiling();
  const Tiling together{tiling.query_tile * tiles.resident_blocks, tiling.key_tile};
  const int blocks = multiprocessors * tiles.resident_blocks;
  const double units = static_cast<double>(problem.heads) / tiling.packed_heads;
  // Steps take longer where the key tile leaves no registers to speculate with.
  const bool is_cramped =
      !tiles.in_fp8 && !has_heavy_options(problem) && spare_registers(problem, tiles) < kFewestEarlyWeights;
  const double step = (is_cramped ? 1.15 : 1) * step_clocks(problem, together);
  double work_tiles = 0;
  double clocks = 0;
  bool even = !problem.ragged();
  for_each_sample(problem, [&](const Sequence& sequence, double sequences) {
    const WorkCost cost = tiling.cost(sequence);
    const double count = sequences * units * tiling.query_tiles(sequence);
    work_tiles += count;
    clocks += count * (cost.average * step + work_clocks(problem, together));
    even = even && cost.is_even();
  });
  if (work_tiles == 0) return 0;
  // Equal work tiles run in waves. Unequal ones go longest first, and leave a short tail.
  const double waves = even ? std::ceil(work_tiles / blocks) : greater(work_tiles / blocks + 0.2, 1.5);
  const double total = waves * clocks / work_tiles;
  return tiles.resident_blocks == 1 ? kCoveredClocks + total : kOwnKeys * total;
}

int choose_fp8_key_tile(const Problem& problem) {
  // Twice the usual keys halve the additions to O, and waste more of a tile at each edge.
  constexpr float kFewestWideSteps = 6;
  ForwardChoices c;
  c.in_fp8 = true;
  c.key_tile = 256;
  if (c.tiling().cost(typical_sequence(problem)).average < kFewestWideSteps || has_heavy_options(problem) ||
      problem.bias.given() || problem.modifiers.any())
    c.key_tile = 128;
  c.key_tile = widest_key_tile(problem, c);
  return swept("forward", c).key_tile;
}

ForwardChoices choose_forward(const Problem& problem, const Results& results, const DeviceInfo& device,
                              int fp8_key_tile) {
  ForwardChoices c;
  c.in_fp8 = fp8_key_tile > 0;
  if (c.in_fp8) c.key_tile = fp8_key_tile;
  // The sum of the rounded weights normalises the output well, but would give a rough lse.
  c.sums_by_product = c.in_fp8 && problem.value_dim <= 128 && !results.lse.given() &&
                      !has_heavy_options(problem) && !problem.bias.given();
  if (!c.fit(problem, problem.head_dim)) c.sums_by_product = false;
  c.decodes = !c.in_fp8 && prefers_decode(problem);
  if (swept("forward", c).decodes) return swept("forward", c);
  if (widest(problem) > 256) {
    choose_wide(problem, device, c);
  } else {
    choose_schedule(problem, results.out, device, c);
  }
  if (c.split_schedule && may_take_heads_as_rows(problem, results.out) && c.packed_heads > 1)
    c.heads_per_warp = kWarpRows;
  // What follows depends on the tiling, so a sweep's is put in first.
  c = swept("forward", c);
  if (c.query_tile == 192 || (c.in_fp8 && problem.value_dim > 128)) c.helper_registers = 32;
  choose_stages(problem, device, c);
  if (widest(problem) <= 256 && !c.in_fp8) choose_speculation(problem, c);
  return swept("forward", c);
}

}  // namespace heedful::cuda::hopper
