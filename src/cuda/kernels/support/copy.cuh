// Copies a tensor, or sums its parts, between any strides and floating dtypes. fp8 can only be copied from.
#pragma once

#include "cuda/kernels/support/fp8_elements.cuh"

namespace heedful::cuda::support {

template <class Config>
struct Copy {
  using Params = CopyParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kResident;

  static HEEDFUL_DEVICE void run(const Params& p) {
    const int64_t threads = int64_t{block_count()} * kThreads;
    for (int64_t piece = int64_t{block_index()} * kThreads + thread_index(); piece < p.pieces;
         piece += threads) {
      int64_t index = piece;
      int64_t from = 0;
      int64_t to = 0;
      int64_t left = p.columns;
      HEEDFUL_NO_UNROLL
      for (const Params::Axis* axis = p.axes; index > 0; ++axis) {
        const int64_t place = axis->size.peel(index);
        from += place * axis->from;
        to += place * axis->to;
        left -= place * axis->columns;
      }

      float sum[kPiece];
      if constexpr (Config::kFromFp8) {
        load_fp8_piece(sum, p.from, from, left);
      } else {
        load_piece(sum, p.from, from, left);
      }
      HEEDFUL_NO_UNROLL
      for (int part = 1; part < p.parts; ++part) {
        float x[kPiece];
        load_piece(x, p.from, from + part * p.part_stride, left);
        HEEDFUL_UNROLL
        for (int i = 0; i < kPiece; ++i) sum[i] += x[i];
      }
      store_piece(p.to, to, left, sum);
    }
  }
};

}  // namespace heedful::cuda::support
