// What the host passes to the small kernels around users' functions and max_logits.
#pragma once

#include "cuda/kernels/scores/diagonal_sums.h"
#include "cuda/kernels/sparse/scan_params.h"

namespace heedful::cuda {

struct FunctionTablesParams {
  Problem problem;
  FunctionTables tables;
  FunctionTables* copy;
  CellCounts counts[2];  // the rows are warps, which take a side's cells in turn
};

struct ScatterDiagonalsParams {
  Captured captured;
  DiagonalSums sums;
  Range diagonals;
  CellCounts counts;                     // the rows are runs of 32 diagonals
  float* gradients[Captured::kTensors];  // null if not wanted
};

struct MaxLogitsParams {
  View from, to;
  CellCounts counts;
};

}  // namespace heedful::cuda
