#include "cuda/support/tile_lists.h"

#include "cuda/support/functions.h"
#include "cuda/support/support.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda {
namespace {

bool sequences_share_lists(const Problem& problem, const TileMap& map) {
  for (const View* view :
       {&map.mask_cells, &map.bias_cells, &map.query_spans, &map.key_spans, &problem.kv_indices}) {
    if (view->outer != 0 || view->inner != 0) return false;
  }
  return !problem.ragged() && !mask_mod_depends_on(problem, kOnBatch);
}

// The most pieces of `size` that a range of `length` can touch.
int64_t most_touched(int64_t length, int64_t size, bool aligned) {
  if (aligned && (length % size == 0 || size % length == 0)) return ceil_div(length, size);
  return ceil_div(length - 1, size) + 1;
}

// Lays out one side's lists, and counts them. A sequence has `tiles`; a packed one has them beyond one for
// each `rows` rows.
int64_t lay_out(ListParams& params, int which, int32_t tiles, int32_t typical_tiles, int32_t rows) {
  const Problem& problem = params.problem;
  const Side& side = which == 0 ? problem.queries : problem.keys;
  TileLists& lists = params.sides[which].lists;
  params.sides[which].warps = greater(typical_tiles, 1);
  int64_t of_outer = 0;
  if (side.offsets.given()) {
    lists.packed_rows = rows;
    lists.inner = tiles;
    of_outer = side.rows / rows + problem.inner_batch * lists.inner;
  } else {
    lists.inner = params.sequences > 1 ? tiles : 0;
    of_outer = params.sequences > 1 ? problem.inner_batch * tiles : tiles;
  }
  lists.outer = params.sequences > 1 ? of_outer : 0;
  lists.slice = params.sequences > 1 ? problem.outer_batch * of_outer : of_outer;
  return lists.slice * params.slices;
}

// Room for every pair of tiles must stay in proportion to q, or to a mask that has an entry for each pair.
bool lists_are_affordable(const Problem& problem, const DeviceInfo& device, int64_t meetings) {
  double bytes = greater(static_cast<double>(device.l2_bytes) / 2,
                         2 * element_count(query_extents(problem, problem.head_dim)));
  if (problem.mask.given() && greater(problem.mask_block_rows, problem.mask_block_keys) <= 256) {
    bytes += 16 * element_count(score_extents(problem, problem.mask)) / (128 * 128);
  }
  return static_cast<double>(meetings) * sizeof(Meeting) <= bytes;
}

KernelSpec list_kernel(const char* name, const Problem& problem, const TileMap& map, const Tiling& tiling,
                       const char* header = "cuda/kernels/sparse/list_tiles.cuh") {
  KernelSpec spec = with_tiling({header, name}, tiling);
  spec.set("kMask", problem.mask.given())
      .set("kScansBias", map.bias_cells.given())
      .set("kSegments", problem.queries.segments.given())
      .set("kLists", problem.kv_indices.given());
  set_mask_mod(spec, problem);
  return spec;
}

// Whether an option may cut a tile into more than a few rectangles.
bool has_fine_tables(const Problem& problem) {
  const auto is_fine = [](const View& table, int32_t rows, int32_t keys) {
    return table.given() && (rows % kCellSize != 0 || keys % kCellSize != 0);
  };
  return problem.mask_mod != nullptr || problem.queries.segments.given() ||
         is_fine(problem.mask, problem.mask_block_rows, problem.mask_block_keys) ||
         is_fine(problem.kv_indices, problem.index_rows, problem.index_keys);
}

// `lists` are those of the work tiles.
TileBits take_bits(Launcher& launcher, const ListParams& params, const Tiling& tiling, int64_t lists) {
  const Problem& problem = params.problem;
  const int32_t query_tiles = tiling.query_tiles(problem.queries.longest);
  const int32_t key_tiles = ceil_div(problem.keys.longest, tiling.key_tile);
  const int32_t others = tiling.by_keys ? query_tiles : key_tiles;
  TileBits bits{.possible = has_fine_tables(problem) &&
                            greater(query_tiles, key_tiles) <= Meeting::kMostTilesWithSlots};
  // They must be shared, and the call must be long enough for one more launch.
  const int64_t sharers = problem.sequences() * problem.heads / (params.sequences * params.slices);
  const double steps = static_cast<double>(lists) * static_cast<double>(sharers) * others;
  if (!bits.possible || sharers < 2 || steps < 4 * launcher.device().multiprocessors) return bits;
  // All tiles of a neighbourhood are partial, and few of other patterns.
  const double of_q = 2 * element_count(query_extents(problem, problem.head_dim));
  const int64_t slot_bytes = int64_t{32} * TileBits::fragments(tiling) * TileBits::thread_bytes(tiling);
  constexpr int64_t kFewestSlots = 16;  // of a list, however small q is
  const auto fewest = lesser<int64_t>(kFewestSlots * lists * slot_bytes, launcher.device().l2_bytes / 2);
  const double room = greater(static_cast<double>(fewest), problem.mask_mod != nullptr ? of_q : of_q / 4);
  const auto slots = static_cast<int64_t>(lesser<double>(room / static_cast<double>(slot_bytes), INT32_MAX));
  bits.slots_per_list =
      static_cast<int32_t>(lesser<int64_t>(slots / lists, lesser(others, Meeting::kMostSlots)));
  bits.data = launcher.call().take<char>(lists * bits.slots_per_list * slot_bytes);
  return bits;
}

void find_bits(Launcher& launcher, ListParams& params, const Tiling& tiling) {
  if (params.bits.slots_per_list == 0) return;
  // Four times what is resident, since a few lists have most of the partial tiles.
  constexpr int64_t kWarpsPerMultiprocessor = 64;
  const int64_t warps = params.sequences * params.slices * params.sides[tiling.by_keys ? 1 : 0].warps *
                        TileBits::fragments(tiling);
  params.bit_parts = static_cast<int32_t>(clamped<int64_t>(
      kWarpsPerMultiprocessor * launcher.device().multiprocessors / warps, 1, params.bits.slots_per_list));
  launcher.launch(
      list_kernel("FindTileBits", params.problem, params.map, tiling, "cuda/kernels/sparse/find_bits.cuh"),
      scan_grid(launcher, warps * params.bit_parts, 32), params);
}

// A piece costs a step or two beyond its own.
constexpr int32_t kFewestPieceSteps = 24;

int32_t work_tiles_of(const Problem& problem, const Tiling& tiling) {
  return tiling.work_tiles(sequence_of(problem, {}));
}

bool may_need_pieces(const Problem& problem, const Tiling& tiling, int32_t unit_heads, int64_t units,
                     int blocks) {
  if (units >= int64_t{4} * blocks) return false;
  const float steps = tiling.cost(sequence_of(problem, {})).longest;
  if (!tiling.by_keys) return steps >= 2 * kFewestPieceSteps;
  // Without tables the host cuts a few key tiles of this many steps into equal parts of the queries, most of
  // which a mask may leave empty. Shorter ones it cuts by heads alone, which serves as well as pieces.
  constexpr float kFewestCutSteps = 18;
  const bool are_few = units * work_tiles_of(problem, tiling) < 5 * blocks / 2;
  return steps >= kFewestCutSteps &&
         (are_few || steps * static_cast<float>(unit_heads) >= 2 * kFewestPieceSteps);
}

}  // namespace

int32_t heads_sharing_lists(const Problem& problem, bool scans_bias) {
  if (mask_mod_depends_on(problem, kOnHead)) return 1;
  auto heads = static_cast<int32_t>(problem.heads);
  for (const View* view : {&problem.mask, &problem.kv_indices, &problem.bias}) {
    if (view->head != 0 && (view != &problem.bias || scans_bias))
      heads = lesser(heads, view->heads_per_slice);
  }
  return heads;
}

ListsOfSides list_tiles(Launcher& launcher, const Problem& problem, const TileMap& map, const Tiling& tiling,
                        bool takes_bits) {
  const bool scans_bias = map.bias_cells.given();
  if (!problem.mask.given() && !problem.kv_indices.given() && !scans_bias &&
      !problem.queries.segments.given() && problem.mask_mod == nullptr)
    return {};
  if (problem.sequences() == 0) return {true, false, {}, {}, {}};
  Call& call = launcher.call();
  ListParams params;
  params.problem = problem;
  params.map = map;
  params.sequences = sequences_share_lists(problem, map) ? 1 : problem.sequences();
  const int32_t heads_per_slice = heads_sharing_lists(problem, scans_bias);
  params.slices = problem.heads / heads_per_slice;
  auto& [of_queries, of_keys] = params.sides;

  const Side& queries = problem.queries;
  const Side& keys = problem.keys;
  const int32_t query_tiles = tiling.query_tiles(queries.longest);
  const int32_t key_tiles = ceil_div(keys.longest, tiling.key_tile);
  // With packed heads a tile has as few queries as this, and a sequence's last 16 may fill several.
  const int32_t tile_queries = greater(tiling.query_tile / tiling.packed_heads, 1);
  const int32_t spare_tiles = tiling.query_tiles(kWarpRows) + 1;
  const int64_t counts[2] = {lay_out(params, 0, queries.offsets.given() ? spare_tiles : query_tiles,
                                     tiling.query_tiles(queries.typical), tile_queries),
                             tiling.by_keys
                                 ? lay_out(params, 1, keys.offsets.given() ? 1 : key_tiles,
                                           ceil_div(keys.typical, tiling.key_tile), tiling.key_tile)
                                 : 0};

  of_queries.capacity = key_tiles;
  of_keys.capacity = query_tiles;
  int64_t meetings[2] = {0, counts[1] * query_tiles};
  const bool chains = problem.kv_indices.given() && tiling.by_keys;
  if (problem.kv_indices.given()) {
    params.query_blocks = ceil_div(queries.longest, problem.index_rows);
    params.links_per_entry = static_cast<int32_t>(
        lesser<int64_t>(most_touched(problem.index_keys, tiling.key_tile, !problem.kv_starts.given()),
                        greater(key_tiles, 1)));
    const int64_t blocks = most_touched(tiling.query_tile, problem.index_rows, tiling.packed_heads == 1);
    of_queries.capacity = lesser<int64_t>(key_tiles, blocks * problem.index_count * params.links_per_entry);
  }
  // Only a deterministic backward pass searches the queries' lists, for the ranks in dQ's sums.
  if (tiling.by_keys && !problem.deterministic) of_queries.capacity = 0;
  meetings[0] = counts[0] * of_queries.capacity;
  if (!problem.kv_indices.given() &&
      !lists_are_affordable(problem, launcher.device(), meetings[0] + meetings[1]))
    return {};
  if (chains) {
    const int64_t links = params.sequences * params.slices * params.links_per_plane();
    params.links = call.take<uint32_t>(links);
    meetings[1] = of_keys.capacity =
        links * lesser<int64_t>(most_touched(problem.index_rows, tiling.query_tile, true), query_tiles);
  }

  // What must start as zeros lies together.
  const bool packed = queries.offsets.given() || keys.offsets.given();
  const int64_t words = chains || packed ? 4 + (chains ? counts[1] * kChains : 0) : 0;
  auto* zeros = call.take<uint32_t>(words);
  if (words > 0) launcher.zero(zeros, words * sizeof(uint32_t));
  if (zeros != nullptr) {
    params.meetings_taken = reinterpret_cast<uint64_t*>(zeros);
    params.chain_heads = zeros + 4;
  }
  for (int which = 0; which < 2; ++which) {
    TileLists& lists = params.sides[which].lists;
    lists.lists = call.take<TileList>(counts[which]);
    lists.meetings = call.take<Meeting>(meetings[which]);
    lists.overlapping = packed && zeros != nullptr ? zeros + 2 : nullptr;
    lists.heads_per_slice = heads_per_slice;
  }

  params.findings = call.take<ListFindings>(1);
  if (takes_bits) params.bits = take_bits(launcher, params, tiling, counts[tiling.by_keys ? 1 : 0]);

  const int64_t planes = params.sequences * params.slices;
  if (chains) {
    launcher.launch(list_kernel("ChainEntries", problem, map, tiling),
                    scan_grid(launcher, planes * params.query_blocks * problem.index_count, 1), params);
  }
  Grid grid = scan_grid(launcher, planes * (of_queries.warps + of_keys.warps), 32);
  if (problem.kv_indices.given()) grid.shared_bytes = kScanThreads / 32 * kListWindow * sizeof(uint32_t);
  launcher.launch(list_kernel("ListTiles", problem, map, tiling), grid, params);
  find_bits(launcher, params, tiling);
  const bool has_bits = params.bits.slots_per_list > 0;
  return {true, has_bits, of_queries.lists, of_keys.lists, params.bits, params.findings};
}

PieceTables choose_piece_tables(const Problem& problem, const ListsOfSides& lists, const Tiling& tiling,
                                int32_t unit_heads, int blocks) {
  if (!lists.exist || problem.ragged() || problem.sequences() == 0) return {};
  const int64_t units = problem.sequences() * problem.heads / unit_heads;
  if (!may_need_pieces(problem, tiling, unit_heads, units, blocks)) return {};
  // Among the same tokens, a segment that gives one tile a long list gives as many others one too.
  const bool only_segments = problem.queries.segments.given() && !problem.mask.given() &&
                             !problem.bias.given() && !problem.kv_indices.given() &&
                             problem.mask_mod == nullptr;
  if (!tiling.by_keys && only_segments && problem.queries.rows == problem.keys.rows) return {};
  const auto for_each_unit = [&](int64_t for_each_block) {
    return static_cast<int32_t>(ceil_div(for_each_block * blocks, units));
  };
  const TileLists& own = tiling.by_keys ? lists.of_keys : lists.of_queries;
  const int32_t tiles = work_tiles_of(problem, tiling);
  const auto group = static_cast<int32_t>(problem.group());
  PieceTables tables;
  tables.findings = lists.findings;
  // So a piece is an eighth of a block's work at most, or a quarter where each needs a slot of its own.
  tables.pieces = tiles + for_each_unit(tiling.by_keys ? 8 : 4);
  tables.slots = tiling.by_keys ? lesser(tiles, for_each_unit(2)) : for_each_unit(5);
  // The heads of a group add to the same sums, so they must be cut alike.
  tables.heads_per_table = greater(own.heads_per_slice, tiling.by_keys ? group : 1);
  tables.per_sequence = static_cast<int32_t>(problem.heads / tables.heads_per_table);
  tables.sequence_step = own.outer != 0 || own.inner != 0 ? tables.per_sequence : 0;
  tables.is_optional = tiling.by_keys && !problem.deterministic;
  // Its sums take a slot for each tile, and are added in any order.
  if (tiling.by_keys && !problem.deterministic && tiles <= blocks) tables.tail_cut = 3;
  return tables;
}

void balance_lists(Launcher& launcher, const Problem& problem, const ListsOfSides& lists,
                   const Tiling& tiling, int32_t unit_heads, PieceTables& tables, uint32_t* merge_count) {
  if (tables.pieces == 0) return;
  const int64_t count = (tables.sequence_step != 0 ? problem.sequences() : 1) * tables.per_sequence;
  tables.data = launcher.call().take<Piece>(count * tables.pieces);
  launcher.launch(KernelSpec("cuda/kernels/sparse/balance.cuh", "BalanceLists"),
                  {.blocks = count,
                   .threads = kBalanceThreads,
                   .shared_bytes = kBalanceSharedBytes,
                   .dependent_launch = true},
                  BalanceParams{.lists = tiling.by_keys ? lists.of_keys : lists.of_queries,
                                .tables = tables,
                                .inner_batch = problem.inner_batch,
                                .tiles = work_tiles_of(problem, tiling),
                                .fewest_steps = ceil_div(kFewestPieceSteps, tiling.by_keys ? unit_heads : 1),
                                .by_keys = tiling.by_keys,
                                .lists_are_written = lists.are_written,
                                .query_tiles = tiling.query_tiles(problem.queries.longest),
                                .merge_count = merge_count});
}

}  // namespace heedful::cuda
