// Builds the TileMap: a warp summarises one cell.
#pragma once

#include "cuda/kernels/scores/mask_bits.cuh"
#include "cuda/kernels/scores/tile_map.h"

namespace heedful::cuda {

struct CellScan {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 4;

  // Calls visit(batch, head, row, column) in one warp for each cell.
  template <class Function>
  static HEEDFUL_DEVICE void for_each_cell(const CellCounts& n, Function visit) {
    constexpr int64_t kWarps = kThreads / 32;
    const int64_t total = n.outer * n.inner * n.heads * n.rows * n.columns;
    for (int64_t cell = block_index() * kWarps + thread_index() / 32; cell < total;
         cell += block_count() * kWarps) {
      const int64_t plane = cell / (n.rows * n.columns);
      const int64_t within = cell - plane * n.rows * n.columns;
      const int64_t sequence = plane / n.heads;
      visit(BatchIndex{sequence / n.inner, sequence % n.inner}, plane % n.heads,
            static_cast<int32_t>(within / n.columns), static_cast<int32_t>(within % n.columns));
    }
  }
};

template <class Config>
struct ScanMask : CellScan {
  using Params = MaskScanParams;

  static HEEDFUL_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    for_each_cell(params.counts, [&](BatchIndex batch, int64_t head, int32_t row, int32_t column) {
      const int32_t key = column * kCellSize + 8 * lane_column();
      const uint32_t all = (1U << clamped(problem.keys.longest - key, 0, 16)) - 1;
      uint32_t visible = 0;
      uint32_t hidden = 0;
      HEEDFUL_UNROLL
      for (int n = 0; n < kCellSize; n += 8) {
        const int32_t query = lesser(row * kCellSize + n + lane_row(0), problem.queries.longest - 1);
        const uint32_t bits = mask_bits(problem, batch, head, query, key, problem.keys.longest);
        visible |= bits;
        hidden |= bits ^ all;
      }
      const uint32_t flags =
          (any_lane(visible != 0) ? kSomeVisible : 0) | (any_lane(hidden != 0) ? kSomeHidden : 0);
      if (lane() == 0) *params.cells.at<uint8_t>(batch, head, row, column) = static_cast<uint8_t>(flags);
    });
  }
};

template <class Config>
struct ScanSegments : CellScan {
  using Params = SegmentScanParams;

  static HEEDFUL_DEVICE void run(const Params& params) {
    for_each_cell(params.counts, [&](BatchIndex batch, int64_t, int32_t cell, int32_t) {
      int64_t lowest = static_cast<int64_t>(~uint64_t{0} >> 1);
      int64_t highest = -1;
      bool negative = false;
      for (int n = lane(); n < kCellSize; n += 32) {
        const int32_t row = lesser(cell * kCellSize + n, params.rows - 1);
        const int64_t id = params.ids.integer(params.ids.offset(batch, 0, row));
        negative = negative || id < 0;
        if (id >= 0) lowest = lesser(lowest, id);
        highest = greater(highest, id);
      }
      for (int mask = 1; mask < 32; mask *= 2) {
        lowest = lesser(lowest, shuffle_xor(lowest, mask));
        highest = greater(highest, shuffle_xor(highest, mask));
      }
      const bool uniform = !any_lane(negative) && lowest == highest;
      if (lane() == 0) params.spans.at<SegmentSpan>(batch)[cell] = {lowest, highest, uniform ? 1 : 0};
    });
  }
};

}  // namespace heedful::cuda
