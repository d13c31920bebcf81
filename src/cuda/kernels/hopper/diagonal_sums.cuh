// Adds a warp's part of a step to the DiagonalSums, from the tile of dS that dQ's product reads.
//
// The tensor cores do the shifting. A key's row of 64 queries is an 8 x 8 matrix, with a column for each run
// of 8 queries. A matrix of zeros and ones moves it up by the key's place among 8, and the products add up.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/scores/diagonal_sums.h"

namespace heedful::cuda::hopper {

// The warp has written its 16 keys as the tile's rows from `first_row`. If the compiler cannot see through
// `zero`, it keeps no registers for the matrices of ones.
template <DType kType, class T>
HEEDFUL_DEVICE void add_diagonal_sums(const DiagonalSums& to, const T& tile, int first_row,
                                      const Place<true>& place, int zero) {
  if (to.length == 0) return;
  // The pair of an A operand that moves query c of `key` to row c - key + 8 of the product.
  const auto shifter = [&](int key, int half) {
    constexpr uint32_t kOne = kType == DType::kBfloat16 ? 0x3f80 : 0x3c00;
    const auto shift = static_cast<uint32_t>(16 * (lane_row(half) + zero - lane_column() + key - 8));
    return shift < 32 ? kOne << shift : 0;
  };
  float* const own = to.at(place.sequence.batch, place.head,
                           place.first_query - place.first_key + lane_row(0) + 8 * lane_column() - 16);
  HEEDFUL_UNROLL
  for (int column = 0; column < T::kColumns; column += kPanelColumns) {
    float sums[2][4] = {};  // of each 8 keys
    HEEDFUL_UNROLL
    for (int key = 0; key < kWarpRows; key += 4) {
      uint32_t rows[4];
      load_matrices(rows, tile.address(first_row + key + lane() / 8, column + lane() % 8 * 8));
      HEEDFUL_UNROLL
      for (int n = 0; n < 4; n += 2) {
        const int first = (key + n) % 8;
        mma<kType>(sums[key / 8],
                   {shifter(first, 0), shifter(first, 1), shifter(first + 1, 0), shifter(first + 1, 1)},
                   rows[n], rows[n + 1]);
      }
    }
    // A thread's eight sums lie on four diagonals, 8 apart.
    const float merged[4] = {sums[1][0], sums[0][0] + sums[1][1] + sums[1][2],
                             sums[0][1] + sums[0][2] + sums[1][3], sums[0][3]};
    HEEDFUL_UNROLL
    for (int n = 0; n < 4; ++n) atomic_add(own + column + 8 * n, merged[n]);
  }
}

}  // namespace heedful::cuda::hopper
