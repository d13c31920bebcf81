// What the host passes to the portable kernels.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/schedule/tiling.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/sparse/tile_lists.h"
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

HEEDFUL_INLINE bool tables_hide_keys(const Problem& problem) {
  return problem.mask.given() || problem.queries.segments.given() || problem.kv_indices.given() ||
         problem.bias.column != 0 || problem.has_functions();
}

// Whether one of `queries` may see exactly one key.
HEEDFUL_INLINE bool may_see_lone_key(const Problem& problem, const Sequence& s, Range queries) {
  if (tables_hide_keys(problem)) return true;
  // A query's count of keys is concave in its position, so it is least at one end.
  const Range seeing = s.queries_seeing({0, s.kv_length});
  const int32_t begin = greater(queries.begin, seeing.begin);
  const int32_t end = lesser(queries.end, seeing.end);
  return begin < end &&
         lesser(s.keys_seen_by({begin, begin + 1}).size(), s.keys_seen_by({end - 1, end}).size()) == 1;
}

// What ScoreSums adds up.
constexpr int kSumLogitGradients = 0;  // d_bias
constexpr int kSumWeights = 1;         // scores
constexpr int kSumDeltas = 2;          // of scores' backward pass

// One axis of ScoreSums: blocks divide it into `kept` runs, and each sums over one.
struct SumAxis {
  Divisor kept, summed;
};

// q, k, v, d_out and the results shaped like them have aligned rows.
struct KernelParams {
  Problem problem;
  ScoreConstants constants;
  TileMap map;
  TileLists lists;  // of the owned tiles
  TileOrder order;
  Divisor page_size, group;
  Results results;

  View d_out, deltas;
  DeltaCorrection correction;
  View d_q, d_k, d_v;
  QuerySums query_sums;
  int16_t fewest_queries = 0;  // shorter sequences are the decode kernel's
  bool sums_queries = false;
  bool sums_keys = false;
  // Blocks that share one tile's sum write to as many tensors, these strides apart.
  int32_t parts = 1;
  int64_t d_k_part = 0;
  int64_t d_v_part = 0;

  View sums;
  int64_t sums_part = 0;
  SumAxis axes[5];  // key tiles, query tiles, heads, inner, outer
  int64_t terms = 0;
};

// The elements of a captured tensor that one block can reach, `stride` apart, as a table in its shared
// memory.
struct OnChip {
  Divisor stride, span;
  int32_t first_slot = 0;
  int32_t copies = 0;  // of each element, so that lanes seldom meet: a power of 2, or 0 without a table
};

// Where the gradient of a captured tensor is summed: in fp32, or in fixed point if the bits must repeat.
struct CapturedSums {
  void* sums = nullptr;
  uint32_t* largest = nullptr;
  OnChip on_chip = {};
};

struct CapturedParams : KernelParams {
  CapturedSums captured_sums[Captured::kTensors];
  int32_t on_chip_slots = 0;
  bool finds_largest = false;
};

struct FinishCapturedParams : CapturedSums {
  float* result;
  int64_t elements;
};

}  // namespace heedful::cuda::portable
