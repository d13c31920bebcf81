// Writes a fragment to global memory in whole sectors, with no shared memory.
#pragma once

#include "cuda/kernels/scores/fragment.cuh"

namespace heedful::cuda {

struct alignas(16) Words4 {
  uint32_t word[4];
};

struct alignas(8) Floats2 {
  float value[2];
};

struct alignas(16) Floats4 {
  float value[4];
};

// Of a and b, keeps the one that this lane's `bit` names, and trades the other with the lane across that bit.
HEEDFUL_DEVICE void trade(uint32_t& a, uint32_t& b, int bit) {
  const bool upper = (lane() & bit) != 0;
  const uint32_t received = shuffle_xor(upper ? a : b, bit);
  a = upper ? received : a;
  b = upper ? b : received;
}

// Stores x * factors[half] to the warp's first `rows` rows and first `columns` columns, a multiple of 8. Rows
// are 16-byte aligned, and begin at element `first` of `view`.
template <DType kType, int kCount>
HEEDFUL_DEVICE void store_rows(const View& view, int64_t first, int rows, int columns,
                               const float (&x)[kCount], const float (&factors)[2]) {
  HEEDFUL_UNROLL
  for (int half = 0; half < 2; ++half) {
    const bool inside = lane_row(half) < rows;
    const int64_t row = first + lane_row(half) * view.row;
    const float factor = factors[half];
    if constexpr (kType == DType::kFloat32) {
      float* to = static_cast<float*>(view.data) + row + lane_column();
      HEEDFUL_UNROLL
      for (int i = 2 * half; i < kCount; i += 4) {
        if (inside && column_of(i) < columns) {
          *reinterpret_cast<Floats2*>(to + column_of(i)) = {{x[i] * factor, x[i + 1] * factor}};
        }
      }
    } else {
      // A 4 x 4 transpose among the row's lanes gives each of them 8 adjacent columns.
      uint16_t* to = static_cast<uint16_t*>(view.data) + row + 4 * lane_column();
      HEEDFUL_UNROLL
      for (int column = 0; column < 2 * kCount; column += 32) {
        Words4 w{};
        HEEDFUL_UNROLL
        for (int n = 0; n < 4; ++n) {
          const int i = column / 2 + 4 * n + 2 * half;
          if (i < kCount) w.word[n] = pack<kType>(x[i] * factor, x[i + 1] * factor);
        }
        trade(w.word[0], w.word[1], 1);
        trade(w.word[2], w.word[3], 1);
        trade(w.word[0], w.word[2], 2);
        trade(w.word[1], w.word[3], 2);
        if (inside && column + 4 * lane_column() < lesser(columns, 2 * kCount)) {
          *reinterpret_cast<Words4*>(to + column) = w;
        }
      }
    }
  }
}

}  // namespace heedful::cuda
