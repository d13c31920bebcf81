// Copies a tensor, or sums its parts, between any strides and floating dtypes. fp8 can only be copied from.
#pragma once

#include "cuda/kernels/support/fp8_elements.cuh"

namespace heedful::cuda::support {

template <class Config>
struct Copy {
  using Params = CopyParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kResident;

  // Few threads have work here, so each has several loads in flight.
  static HEEDFUL_DEVICE void add_other_parts(float (&sum)[kPiece], const Params& p, int64_t from) {
    constexpr int kAtOnce = 4;
    HEEDFUL_NO_UNROLL
    for (int first = 1; first < p.parts; first += kAtOnce) {
      HEEDFUL_UNROLL
      for (int part = first; part < first + kAtOnce; ++part) {
        const auto* x = reinterpret_cast<const Floats4*>(static_cast<const float*>(p.from.view.data) + from +
                                                         part * p.part_stride);
        Floats4 halves[2] = {};
        if (part < p.parts) {
          halves[0] = x[0];
          halves[1] = x[1];
        }
        HEEDFUL_UNROLL
        for (int i = 0; i < kPiece; ++i) sum[i] += halves[i / 4].value[i % 4];
      }
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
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
      if constexpr (Config::kSumsParts) add_other_parts(sum, p, from);
      store_piece(p.to, to, left, sum);
    }
  }
};

}  // namespace heedful::cuda::support
