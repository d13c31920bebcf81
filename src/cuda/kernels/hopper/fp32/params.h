// fp32 on the 16-bit tensor cores: the form of its operands, and what the host passes to make that.
//
// An element is two fp16 pieces, high + low, times a power of two for its row and one for its column. A row's
// largest element then lies just below fp16's largest, and all within 2^17 of it keep 22 bits. A column's
// scale is 1, unless the column is faint in every row of its sequence and key head.
#pragma once

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper::fp32 {

constexpr int kWidestHead = 128;

// A row of pieces has the high ones and then the low ones. Each kind begins a panel, or both share one.
HEEDFUL_INLINE constexpr int low_column(int size) { return round_up(size, size <= 32 ? 16 : kPanelColumns); }
HEEDFUL_INLINE constexpr int split_width(int size) { return low_column(size) + round_up(size, 16); }

// A kernel streams a pair of tensors: k and v, or q and d_out.
constexpr int kOfHeadDim = 0;
constexpr int kOfValueDim = 1;

HEEDFUL_INLINE int64_t column_scales_at(const Problem& problem, BatchIndex batch, int64_t kv_head,
                                        int which) {
  return (((batch.outer * problem.inner_batch + batch.inner) * problem.kv_heads + kv_head) * 2 + which) *
         kWidestHead;
}

constexpr int kScanThreads = kWidestHead;
constexpr int kSplitThreads = 128;

struct SplitParams {
  Problem problem;
  View from[2], to[2];
  PieceScales scales;
};

}  // namespace heedful::cuda::hopper::fp32
