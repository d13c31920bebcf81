// What tiles take of a multiprocessor's shared memory and registers.
#pragma once

#include "cuda/hopper/operands.h"
#include "cuda/kernels/hopper/params.h"
#include "cuda/support/functions.h"

namespace heedful::cuda::hopper {

constexpr int kTileBytes = kSharedBytes - 1024;  // the rest holds barriers and descriptions of work

inline int tile_bytes(int rows, int columns) { return rows * ceil_div(columns, kPanelColumns) * 128; }

inline int widest(const Problem& problem) { return greater(problem.head_dim, problem.value_dim); }

// Whether the lists name single tokens for single queries, which are then gathered.
inline bool gathers_keys(const Problem& problem) {
  return problem.kv_indices.given() && problem.index_rows == 1 && problem.index_keys == 1;
}

inline bool has_tables(const Problem& problem) {
  return problem.mask.given() || problem.queries.segments.given() || problem.mask_mod != nullptr ||
         (problem.kv_indices.given() && !gathers_keys(problem));
}

// Options that need registers beside the fragments.
inline bool has_heavy_options(const Problem& problem) {
  return problem.dropout.threshold > 0 || has_tables(problem) || has_heavy_score_mod(problem) ||
         (problem.bias.given() && !bias_is_tiled(problem));
}

// For the kernels that stream keys past a query tile.
struct KeyStreamTiles {
  int query_tile = 128;
  int key_tile = 128;
  int resident_blocks = 1;  // of a multiprocessor, each with its own sequence or head
  int packed_heads = 1;
  int heads_per_warp = 1;
  bool in_fp8 = false;           // a row of q or k then counts as half as wide
  bool sums_by_product = false;  // in fp8, a column of ones in V adds up the weights
  bool values_in_keys = false;   // and are not loaded apart
  int stages = 2;
  int query_stages = 1;
  int bias_stages = 2;
  int work_batch = 1;  // work tiles that the scheduler warp decodes at once
  int helper_registers = 40;
  bool writes_tiles = false;  // the output leaves through shared memory

  Tiling tiling() const { return {query_tile, key_tile, false, packed_heads, heads_per_warp}; }

  int value_bytes(const Problem& problem) const {
    return in_fp8 ? tile_bytes(transposed_value_rows(problem.value_dim, sums_by_product), key_tile / 2)
                  : tile_bytes(key_tile, problem.value_dim);
  }

  // `query_columns` are those of all tiles that stay in place.
  bool fit(const Problem& problem, int query_columns) const {
    const int keys = tile_bytes(key_tile, problem.head_dim) + (values_in_keys ? 0 : value_bytes(problem));
    const int bias = bias_stages * bias_tile_bytes(problem, query_tile, key_tile);
    const int out = writes_tiles ? tile_bytes(query_tile, problem.value_dim) : 0;
    const int weights = widest(problem) > 256 ? tile_bytes(query_tile, 2 * key_tile) + 2048 : 0;
    const int longer_queue = work_batch > 1 ? 2048 : 0;
    return query_stages * tile_bytes(query_tile, query_columns) + stages * keys + bias + out + weights +
               longer_queue <=
           kTileBytes - kSharedBytes + shared_bytes_of_block(resident_blocks);
  }
};

}  // namespace heedful::cuda::hopper
