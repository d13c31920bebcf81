// What the host passes to the kernels that build a TileMap.
#pragma once

#include "cuda/kernels/scores/tile_map.h"

namespace heedful::cuda {

constexpr int kScanThreads = 256;

// The sizes of the first three axes of a summary, and of its rows and columns.
struct CellCounts {
  int64_t outer, inner, heads, rows, columns;

  HEEDFUL_INLINE int64_t total() const { return outer * inner * heads * rows * columns; }
};

struct MaskScanParams {
  Problem problem;
  View cells;
  CellCounts counts;
  Range seen;              // the values of key - query that the positions leave visible
  bool has_words = false;  // a byte for each score, in rows that are aligned to 16
  int32_t run_cells = 1;   // of a mask_mod: how many neighbours a warp takes

  // Of the cell that begins there.
  HEEDFUL_INLINE bool may_see(int32_t query, int32_t key) const {
    const int64_t corner = key - query;
    return corner + kCellSize > seen.begin && corner - kCellSize + 1 < seen.end;
  }
};

struct BiasScanParams {
  Problem problem;
  View cells;
  View plain_rows;  // for each cell, a bit for each row that has a bias far above the lowest number in it
  CellCounts counts;
  View anchored;
  CellCounts anchored_counts;
  // For an fp16 bias: the bits of the largest squared norm of a row of q, and of k. They start at 0.
  uint32_t* squared_norms;
};

struct NormScanParams {
  View rows;
  CellCounts counts;  // of runs of 32 rows
  int32_t row_count, columns;
  uint32_t* squared_norm;
};

// An entry of an open hash table, all zeros while it is free.
struct alignas(16) SegmentRows {
  uint64_t id_plus_one;
  uint32_t not_first;  // the complement of the first stored row with the id, so that both only grow
  uint32_t end;
};

struct SegmentScanParams {
  struct OfSide {
    View ids, spans, table;
    CellCounts counts;
    int32_t rows;
    uint64_t table_size;  // a power of two
  };
  OfSide sides[2];
};

}  // namespace heedful::cuda
