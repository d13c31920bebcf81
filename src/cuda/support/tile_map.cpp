#include "cuda/support/tile_map.h"

namespace heedful::cuda {
namespace {

constexpr const char* kHeader = "cuda/kernels/support/scan_tiles.cuh";

// An axis on which the source is broadcast has one cell.
CellCounts count_cells(const Problem& problem, const View& source, int64_t rows, int64_t columns) {
  const auto unless_broadcast = [](int64_t stride, int64_t size) {
    return stride == 0 ? lesser<int64_t>(size, 1) : size;
  };
  return {unless_broadcast(source.outer, problem.outer_batch),
          unless_broadcast(source.inner, problem.inner_batch), unless_broadcast(source.head, problem.heads),
          rows, columns};
}

int64_t total(const CellCounts& n) { return n.outer * n.inner * n.heads * n.rows * n.columns; }

template <class Cell>
View take_cells(Call& call, const CellCounts& n) {
  View view;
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

Grid grid_for(const Launcher& launcher, const CellCounts& counts) {
  const int64_t most = int64_t{64} * launcher.device().multiprocessors;
  return {.blocks = lesser(ceil_div<int64_t>(total(counts), 8), most), .threads = 256};
}

View scan_segments(Launcher& launcher, const Problem& problem, const Side& side) {
  const CellCounts counts = count_cells(problem, side.segments, ceil_div(side.rows, kCellSize), 1);
  const SegmentScanParams params{side.segments, take_cells<SegmentSpan>(launcher.call(), counts), counts,
                                 side.rows};
  launcher.launch(KernelSpec(kHeader, "ScanSegments"), grid_for(launcher, counts), params);
  return params.spans;
}

}  // namespace

TileMap scan_tiles(Launcher& launcher, const Problem& problem) {
  TileMap map;
  if (problem.mask.given()) {
    const auto cells = [](int64_t stride, int32_t length) {
      return ceil_div(stride == 0 ? lesser(length, 1) : length, kCellSize);
    };
    const CellCounts counts =
        count_cells(problem, problem.mask, cells(problem.mask.row, problem.queries.longest),
                    cells(problem.mask.column, problem.keys.longest));
    map.cells = take_cells<uint8_t>(launcher.call(), counts);
    launcher.launch(KernelSpec(kHeader, "ScanMask"), grid_for(launcher, counts),
                    MaskScanParams{problem, map.cells, counts});
  }
  if (problem.queries.segments.given()) {
    map.query_spans = scan_segments(launcher, problem, problem.queries);
    map.key_spans = scan_segments(launcher, problem, problem.keys);
  }
  return map;
}

}  // namespace heedful::cuda
