// What the host passes to the kernels for head sizes above 128 when they hand dS on through the workspace.
#pragma once

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {

constexpr int kStoredSide = 64;
HEEDFUL_INLINE constexpr Tiling stored_tiling() { return {kStoredSide, kStoredSide, true}; }
HEEDFUL_INLINE constexpr Tiling stored_query_tiling() { return {2 * kStoredSide, kStoredSide}; }

// The tiles of dS that positions leave visible, for a chunk of heads. Their rows are keys. A query tile's lie
// in one line of `width` tiles, together with those of its mirror image, so that a triangle wastes nothing.
struct StoredScores {
  uint16_t* data = nullptr;
  int32_t first_head = 0;  // counted over the sequences
  int32_t lines = 0;       // of a head
  int32_t width = 0;

  // The element at which a tile begins. It is the query tile's nth.
  HEEDFUL_INLINE int64_t at(const Schedule& schedule, BatchIndex batch, int32_t head, int32_t query_tile,
                            int32_t n) const {
    const auto sequence = static_cast<int32_t>(batch.outer * schedule.inner_batch + batch.inner);
    const bool mirrored = query_tile >= lines;
    const int32_t line = (sequence * schedule.heads + head - first_head) * lines +
                         (mirrored ? 2 * lines - 1 - query_tile : query_tile);
    return int64_t{line * width + (mirrored ? width - 1 - n : n)} * (kStoredSide * kStoredSide);
  }
};

struct KeyGradientParams : BackwardParams {
  alignas(64) StoredScores stored;  // not in the base's tail padding, which compilers treat differently
};

struct StoredQueriesParams {
  TensorMap k, scores;
  Problem problem;
  View d_q;
  Schedule schedule;
  StoredScores stored;
  float scale = 1;
};

}  // namespace heedful::cuda::hopper
