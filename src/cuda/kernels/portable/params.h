// What the host passes to the portable kernels.
#pragma once

#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/scores/tile_map.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda::portable {

// Deals tiles of rows to blocks. A line is one head of one sequence, or of one whole packed tensor. Blocks go
// through sections of lines whose streamed tensors fit the L2 cache, and within one from tile to tile.
struct TileOrder {
  int64_t first_block = 0;  // of this launch
  int64_t heads = 0;
  int64_t section_lines = 1;
  int64_t first_lines = 0;  // of a short section before those
  int64_t tiles = 0;        // of a line
  bool last_first = false;
};

// Where a sequence's tiles begin in its line. One spare tile for each packed sequence spares a prefix sum.
HEEDFUL_INLINE int64_t first_tile(const Side& side, BatchIndex batch, int32_t first_row, int tile_rows) {
  return side.offsets.given() ? first_row / tile_rows + batch.inner : 0;
}

HEEDFUL_INLINE int64_t tiles_of_line(const Problem& problem, const Side& side, int tile_rows) {
  if (!side.offsets.given()) return ceil_div(side.rows, tile_rows);
  return problem.inner_batch == 0 ? 0 : side.rows / tile_rows + problem.inner_batch;
}

// d_q in fp32, while blocks add to it: for each line and tile, fragments of 16 rows in register order.
struct QuerySums {
  float* data = nullptr;
  int64_t line_floats = 0;
  int32_t tile_rows = 0;
  int32_t columns = 0;  // head_dim, rounded up to 16

  HEEDFUL_INLINE float* of(const Problem& problem, const Sequence& s, int64_t head) const {
    const bool packed = problem.queries.offsets.given();
    const int64_t line = packed ? s.batch.outer : s.batch.outer * problem.inner_batch + s.batch.inner;
    return data + (line * problem.heads + head) * line_floats +
           first_tile(problem.queries, s.batch, s.q_first_row, tile_rows) * tile_rows * columns;
  }
};

// What ScoreSums adds up.
constexpr int kSumLogitGradients = 0;  // d_bias
constexpr int kSumWeights = 1;         // scores
constexpr int kSumDeltas = 2;          // of scores' backward pass

// One axis of ScoreSums: either blocks divide it, or each of them sums over it.
struct SumAxis {
  Divisor kept, summed;
};

// q, k, v, d_out and the results shaped like them have aligned rows.
struct KernelParams {
  Problem problem;
  ScoreConstants constants;
  TileMap map;
  TileOrder order;
  Divisor page_size, group;
  Results results;

  View d_out, deltas;
  View d_q, d_k, d_v;
  QuerySums query_sums;
  // Blocks that share one tile's sum write to as many tensors, these strides apart.
  int32_t parts = 1;
  int64_t d_k_part = 0;
  int64_t d_v_part = 0;

  View sums;
  int64_t sums_part = 0;
  SumAxis axes[5];  // key tiles, query tiles, heads, inner, outer
  int64_t terms = 0;
  bool sums_queries = false;
  bool sums_keys = false;
};

}  // namespace heedful::cuda::portable
