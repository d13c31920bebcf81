// What the host passes to the backward kernel that takes a head's scores whole.
#pragma once

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {

// d_out lies in q's tile, and v in k's, from this column.
HEEDFUL_INLINE constexpr int second_column(int widest_head) { return widest_head <= 32 ? 32 : kPanelColumns; }

// The products read whole runs of 64 queries, and so on into the keys.
HEEDFUL_INLINE constexpr int stored_key_rows(int query_tile, int key_tile) {
  return greater(key_tile, round_up(query_tile, 64) - query_tile);
}

// A work tile is a slice of the bias, and a part of the sequences and heads that share it.
struct WholePlan {
  BiasPlace own{}, shared{};
  uint32_t slices = 0;
  uint32_t work_tiles = 0;
  uint32_t sharers = 0;
  uint32_t sharers_per_part = 0;
  float* sums = nullptr;  // of dS for each work tile, in the order of the fragments
};

struct WholeParams {
  Problem problem;
  Results results;
  Gradients gradients;
  View deltas;  // shaped like lse; written if it is given
  ScoreConstants constants;
  Sequence sequence;  // that all equal, unless the problem is ragged
  WholePlan plan;
};

constexpr int kPartSumWarps = 8;

struct PartSumParams {
  WholePlan plan;
  View d_bias;
  int32_t queries, keys;
  int32_t runs, key_groups;  // of 16 queries and of 8 keys, in a work tile's sums
};

}  // namespace heedful::cuda::hopper
