#include "cuda/support/tile_map.h"

#include <bit>

#include "cuda/support/function_source.h"
#include "cuda/support/functions.h"
#include "cuda/support/support.h"

namespace heedful::cuda {
namespace {

// An axis on which the source is broadcast has one cell.
CellCounts count_cells(const Problem& problem, const View& source, int64_t rows, int64_t columns) {
  const auto unless_broadcast = [](int64_t stride, int64_t size) {
    return stride == 0 ? lesser<int64_t>(size, 1) : size;
  };
  return {unless_broadcast(source.outer, problem.outer_batch),
          unless_broadcast(source.inner, problem.inner_batch),
          unless_broadcast(source.head, problem.heads / source.heads_per_slice), rows, columns};
}

CellCounts count_score_cells(const Problem& problem, const View& source) {
  const auto cells = [](int64_t stride, int32_t length) {
    return ceil_div(stride == 0 ? lesser(length, 1) : length, kCellSize);
  };
  return count_cells(problem, source, cells(source.row, problem.queries.longest),
                     cells(source.column, problem.keys.longest));
}

template <class Cell>
View take_cells(Call& call, const CellCounts& n, int32_t heads_per_slice = 1) {
  View view{.dtype = DType::kBool, .heads_per_slice = heads_per_slice};
  int64_t stride = 1;
  const auto next = [&](int64_t size) {
    const int64_t step = size > 1 ? stride : 0;
    stride *= size;
    return step;
  };
  view.column = next(n.columns);
  view.row = next(n.rows);
  view.head = next(n.heads);
  view.inner = next(n.inner);
  view.outer = next(n.outer);
  view.data = call.take<Cell>(stride);
  return view;
}

Range seen_diagonals(const Problem& problem) {
  if (problem.ragged()) return {INT32_MIN, INT32_MAX};
  const Sequence sequence = sequence_of(problem, {});
  return {sequence.lowest, lesser(sequence.highest, INT32_MAX - 1) + 1};
}

void scan_mask(Launcher& launcher, const Problem& problem, TileMap& map) {
  if (lesser(problem.mask_block_rows, problem.mask_block_keys) >= kCellSize) {
    map.mask_cells = problem.mask;
    map.cells_are_blocks = true;
    map.mask_cell_rows = problem.mask_block_rows;
    map.mask_cell_keys = problem.mask_block_keys;
    return;
  }
  const CellCounts counts = count_score_cells(problem, problem.mask);
  map.mask_cells = take_cells<uint8_t>(launcher.call(), counts, problem.mask.heads_per_slice);
  const Range seen = problem.mask.row != 0 && problem.mask.column != 0 ? seen_diagonals(problem)
                                                                       : Range{INT32_MIN, INT32_MAX};
  const View& mask = problem.mask;
  const bool has_words =
      problem.mask_block_rows == 1 && problem.mask_block_keys == 1 && mask.column == 1 &&
      (reinterpret_cast<int64_t>(mask.data) | mask.outer | mask.inner | mask.head | mask.row) % 16 == 0;
  const int lanes = int64_t{problem.mask_block_rows} * problem.mask_block_keys >= kCellSize ? 1 : 32;
  launcher.launch(KernelSpec("cuda/kernels/sparse/scan_mask.cuh", "ScanMask").set("kLanes", lanes),
                  scan_grid(launcher, counts.total(), lanes),
                  MaskScanParams{problem, map.mask_cells, counts, seen, has_words});
}

// It is left out where another option makes the work smaller than T x S.
void scan_mask_mod(Launcher& launcher, const Problem& problem, TileMap& map) {
  if (!source_of(*problem.mask_mod).hides_bounds || problem.mask.given() || problem.kv_indices.given() ||
      problem.queries.segments.given() || problem.queries.offsets.given() || problem.keys.offsets.given() ||
      problem.page_table.given()) {
    return;
  }
  CellCounts counts{1, mask_mod_depends_on(problem, kOnBatch) ? problem.inner_batch : 1,
                    mask_mod_depends_on(problem, kOnHead) ? problem.heads : 1,
                    ceil_div(problem.queries.longest, kCellSize), ceil_div(problem.keys.longest, kCellSize)};
  const double cells = static_cast<double>(counts.rows) * static_cast<double>(counts.columns);
  const int multiprocessors = launcher.device().multiprocessors;
  // The call must be long enough for one more launch, and the summary smaller than q.
  constexpr int kFewestCells = 32;  // for each multiprocessor
  if (counts.columns <= 2 ||
      cells * static_cast<double>(problem.sequences() * problem.heads) < kFewestCells * multiprocessors ||
      cells * static_cast<double>(counts.inner * counts.heads) >
          element_count(query_extents(problem, problem.head_dim))) {
    return;
  }
  map.mask_cells = take_cells<uint8_t>(launcher.call(), counts);
  constexpr int64_t kWarpsPerMultiprocessor = 64;
  const int64_t run = clamped<int64_t>(counts.total() / (kWarpsPerMultiprocessor * multiprocessors), 1, 32);
  counts.columns = ceil_div(counts.columns, run);
  KernelSpec spec("cuda/kernels/sparse/scan_mask_mod.cuh", "ScanMaskMod");
  set_mask_mod(spec, problem);
  launcher.launch(spec, scan_grid(launcher, counts.total(), 32),
                  MaskScanParams{problem, map.mask_cells, counts, seen_diagonals(problem), false,
                                 static_cast<int32_t>(run)});
}

constexpr const char* kBiasHeader = "cuda/kernels/sparse/scan_bias.cuh";

uint32_t* find_largest_norms(Launcher& launcher, const Problem& problem) {
  auto* norms = launcher.call().take<uint32_t>(2);
  launcher.zero(norms, 2 * sizeof(uint32_t));
  for (const int which : {0, 1}) {
    const View& rows = which == 0 ? problem.q : problem.k;
    const Extents extents = (which == 0 ? query_extents : key_extents)(problem, problem.head_dim);
    const CellCounts counts{extents.outer, extents.inner, extents.heads, ceil_div<int64_t>(extents.rows, 32),
                            1};
    Grid grid = scan_grid(launcher, counts.total(), 32);
    grid.blocks = lesser<int64_t>(grid.blocks, int64_t{4} * launcher.device().multiprocessors);
    launcher.launch(
        KernelSpec(kBiasHeader, "FindLargestNorm").set("kAligned", rows_are_aligned(rows, extents)), grid,
        NormScanParams{rows, counts, static_cast<int32_t>(extents.rows), problem.head_dim,
                       norms != nullptr ? norms + which : nullptr});
  }
  return norms;
}

void scan_bias(Launcher& launcher, const Problem& problem, TileMap& map) {
  Call& call = launcher.call();
  const View& bias = problem.bias;
  BiasScanParams params{};
  params.problem = problem;
  params.counts = count_score_cells(problem, bias);
  params.cells = map.bias_cells = take_cells<uint8_t>(call, params.counts, bias.heads_per_slice);
  params.plain_rows = take_cells<uint64_t>(call, params.counts);
  KernelSpec spec(kBiasHeader, "ScanBias");
  spec.set("kBiasType", bias.dtype)
      .set("kAligned", bias.column == 1 && rows_are_aligned(bias, score_extents(problem, bias)));
  launcher.launch(spec, scan_grid(launcher, params.counts.total(), 32), params);

  // Another table may hide a row's plain keys.
  if (problem.mask.given() || problem.queries.segments.given() || problem.kv_indices.given()) return;
  if (problem.has_functions()) return;
  if (bias.dtype == DType::kFloat16) {
    // Scores can make up for this lowest number. A bound on them must be cheap, and must cover every term.
    if (problem.page_table.given() || problem.modifiers.need_logits()) return;
    params.squared_norms = find_largest_norms(launcher, problem);
  }
  CellCounts& counts = params.anchored_counts = params.counts;
  if (problem.ragged()) counts = {problem.outer_batch, problem.inner_batch, counts.heads, 0, 0};
  counts.rows = ceil_div(problem.queries.longest, kCellSize);
  counts.columns = 1;
  params.anchored = map.anchored = take_cells<uint8_t>(call, counts);
  launcher.launch(KernelSpec(kBiasHeader, "FindAnchoredRows"), scan_grid(launcher, counts.total(), 32),
                  params);
}

void scan_segments(Launcher& launcher, const Problem& problem, TileMap& map) {
  constexpr const char* kHeader = "cuda/kernels/sparse/scan_segments.cuh";
  const Side* sides[2] = {&problem.queries, &problem.keys};
  SegmentScanParams params{};
  int64_t table_starts[3] = {};
  for (int which = 0; which < 2; ++which) {
    const Side& side = *sides[which];
    auto& own = params.sides[which];
    own.ids = side.segments;
    own.rows = side.rows;
    own.counts = count_cells(problem, side.segments, ceil_div(side.rows, kCellSize), 1);
    own.spans = take_cells<SegmentSpan>(launcher.call(), own.counts);
    // A span that many sequences share needs bounds that hold for them all, so they share a table.
    const CellCounts other = count_cells(problem, sides[1 - which]->segments, 1, 1);
    const int64_t outer = greater<int64_t>(lesser(own.counts.outer, other.outer), 1);
    const int64_t inner = greater<int64_t>(lesser(own.counts.inner, other.inner), 1);
    const int64_t ids = own.counts.outer * own.counts.inner / (outer * inner) * side.rows;
    own.table_size = std::bit_ceil(static_cast<uint64_t>(ids + ids / 4 + 1));
    const auto size = static_cast<int64_t>(own.table_size);
    own.table.inner = inner > 1 ? size : 0;
    own.table.outer = outer > 1 ? size * inner : 0;
    table_starts[which + 1] = table_starts[which] + size * inner * outer;
  }
  auto* tables = launcher.call().take<SegmentRows>(table_starts[2]);
  if (tables != nullptr) {
    for (int which = 0; which < 2; ++which) params.sides[which].table.data = tables + table_starts[which];
  }
  launcher.zero(tables, table_starts[2] * sizeof(SegmentRows));
  const Grid grid =
      scan_grid(launcher, greater(params.sides[0].counts.total(), params.sides[1].counts.total()), 32);
  launcher.launch(KernelSpec(kHeader, "RecordSegments"), grid, params);
  launcher.launch(KernelSpec(kHeader, "ScanSegments"), grid, params);
  map.query_spans = params.sides[0].spans;
  map.key_spans = params.sides[1].spans;
}

}  // namespace

Grid scan_grid(const Launcher& launcher, int64_t cells, int lanes) {
  const int64_t most = int64_t{64} * launcher.device().multiprocessors;
  return {.blocks = lesser(ceil_div<int64_t>(cells, kScanThreads / lanes), most),
          .threads = kScanThreads,
          .dependent_launch = true};
}

bool bias_is_worth_scanning(const Problem& problem, const DeviceInfo& device) {
  const View& bias = problem.bias;
  if (!bias.given() || bias.column == 0 || problem.keys.longest <= 2 * kCellSize) return false;
  const double scores = static_cast<double>(problem.sequences() * problem.heads) *
                        static_cast<double>(problem.queries.longest) * problem.keys.longest;
  const CellCounts cells = count_score_cells(problem, bias);
  // Its summary, of 9 bytes for each cell, must not outgrow q in fp32.
  if (9.0 * static_cast<double>(cells.total()) > 4 * element_count(query_extents(problem, problem.head_dim)))
    return false;
  // In clocks of one multiprocessor. Reading the bias, and three launches, is what a useless scan costs.
  const double attention = scores * (problem.head_dim + problem.value_dim + 128) / 2800;
  const double scan =
      static_cast<double>(cells.total()) * 128 * size_of(bias.dtype) + 12000.0 * device.multiprocessors;
  // Models make one mask for all heads, and a trained bias for each.
  return attention > (cells.heads == 1 ? 2 : 50) * scan;
}

TileMap scan_tiles(Launcher& launcher, const Problem& problem, bool scans_bias) {
  TileMap map;
  map.captured = problem.captured;
  if (problem.mask.given()) scan_mask(launcher, problem, map);
  if (problem.mask_mod != nullptr) scan_mask_mod(launcher, problem, map);
  if (scans_bias) scan_bias(launcher, problem, map);
  if (problem.queries.segments.given()) scan_segments(launcher, problem, map);
  return map;
}

}  // namespace heedful::cuda
