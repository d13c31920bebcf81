// Balances a sparse schedule by the lists' real lengths. A global row or column of a mask has a list that may
// outlast all other work, so long lists are cut into pieces, each a work tile of its own.
#pragma once

#include "cuda/kernels/schedule/bins.h"
#include "cuda/kernels/sparse/tile_lists.h"

namespace heedful::cuda {

constexpr int kBalanceThreads = 512;
constexpr int kBalanceSharedBytes = 512;

struct BalanceParams {
  TileLists lists;
  PieceTables tables;
  int64_t inner_batch;
  int32_t tiles;
  int32_t fewest_steps;  // of a piece
  bool by_keys;
  bool lists_are_written;
  int32_t query_tiles;
  uint32_t* merge_count;  // is cleared; may be null
};

}  // namespace heedful::cuda
