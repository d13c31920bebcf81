// The scores' gradient, summed along each diagonal. Where a score_mod adds a term that depends on the
// positions only through q_idx - kv_idx, the gradients of its tensors follow from these sums.
#pragma once

#include "core/problem.h"

namespace heedful::cuda {

struct DiagonalSums {
  static constexpr int kOverhang = 256;  // of tiles, at each end

  float* data = nullptr;
  int32_t length = 0;     // for each head; 0 if there are no sums
  int32_t origin = 0;     // the place of the main diagonal
  int32_t per_batch = 0;  // the number of heads, or 0 if the sequences share their sums

  // Of query - key.
  HEEDFUL_INLINE float* at(BatchIndex batch, int64_t head, int32_t diagonal) const {
    return data + (batch.inner * per_batch + head) * length + (origin + diagonal);
  }
};

}  // namespace heedful::cuda
