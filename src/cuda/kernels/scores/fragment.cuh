// The accumulator layout that mma.sync and wgmma share: a warp holds 16 rows, a thread two of them.
//
// Element i of a thread's array lies in row lane / 4 + 8 * half_of(i), and column 2 * (lane % 4) +
// column_of(i).
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/ptx/common.cuh"

namespace heedful::cuda {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

HEEDFUL_DEVICE float infinity() { return float_from_bits(0x7f800000U); }

HEEDFUL_DEVICE int lane() { return thread_index() & 31; }
HEEDFUL_DEVICE int lane_row(int half) { return lane() / 4 + 8 * half; }
HEEDFUL_DEVICE int lane_column() { return 2 * (lane() % 4); }
HEEDFUL_DEVICE constexpr int half_of(int i) { return i / 2 % 2; }
HEEDFUL_DEVICE constexpr int column_of(int i) { return 8 * (i / 4) + i % 2; }
// Of element i, among those of its row.
HEEDFUL_DEVICE constexpr int bit_of(int i) { return 2 * (i / 4) + i % 2; }

// The shuffle tells the compiler that the warp agrees, so that what follows can use uniform registers.
template <class T>
HEEDFUL_DEVICE T uniform(T value) {
  return shuffle(value, 0);
}

HEEDFUL_DEVICE Range uniform(Range range) { return {uniform(range.begin), uniform(range.end)}; }

// Of this lane and those before it.
template <class T>
HEEDFUL_DEVICE T running_sum(T x) {
  HEEDFUL_NO_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = shuffle(x, (lane() - distance) & 31);
    if (lane() >= distance) x += earlier;
  }
  return x;
}

// Over the four lanes that share a row.
HEEDFUL_DEVICE float row_maximum(float x) {
  x = maximum(x, shuffle_xor(x, 1));
  return maximum(x, shuffle_xor(x, 2));
}

HEEDFUL_DEVICE float row_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}

// A value for each column of a fragment of kCount elements. Each lane computes a 32nd of them.
template <class T, int kCount>
class ColumnValues {
 public:
  // `of_column` is also asked about columns up to the next multiple of 32.
  template <class Function>
  HEEDFUL_DEVICE explicit ColumnValues(Function of_column) {
    HEEDFUL_UNROLL
    for (int n = 0; n < kHeld; ++n) held_[n] = of_column(32 * n + lane());
  }

  // Calls use(i, value) for each element.
  template <class Function>
  HEEDFUL_DEVICE void for_each(Function use) const {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (half_of(i) != 0) continue;
      const T value = shuffle(held_[column_of(i) / 32], column_of(i) % 32 + lane_column());
      use(i, value);
      use(i + 2, value);
    }
  }

 private:
  static constexpr int kHeld = ceil_div(kCount, 16);
  T held_[kHeld];
};

// Rounds a fragment to the A operands of a following product, one for each 16 columns.
template <DType kType, int kCount>
HEEDFUL_DEVICE void pack_operands(uint32_t (&operands)[kCount / 8][4], const float (&x)[kCount],
                                  int begin = 0, int end = kCount) {
  HEEDFUL_UNROLL
  for (int i = begin; i < end; i += 2) operands[i / 8][i / 2 % 4] = pack<kType>(x[i], x[i + 1]);
}

template <int kCount>
HEEDFUL_DEVICE void clear(float (&x)[kCount]) {
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) x[i] = 0;
}

// One element of any floating type that the GPU serves.
HEEDFUL_DEVICE float load_float(const void* data, DType dtype, int64_t element) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[element];
  const uint32_t bits = static_cast<const uint16_t*>(data)[element];
  return dtype == DType::kBfloat16 ? unpack<DType::kBfloat16>(bits, 0) : unpack<DType::kFloat16>(bits, 0);
}

}  // namespace heedful::cuda
