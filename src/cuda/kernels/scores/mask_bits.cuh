#pragma once

#include "core/problem.h"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda {

// Bit n says whether the mask lets `query` see key first_key + n. Keys from `keys` on are not read, and give
// 0.
HEEDFUL_DEVICE uint32_t mask_bits(const Problem& problem, BatchIndex batch, int64_t head, int32_t query,
                                  int32_t first_key, int32_t keys) {
  const View& mask = problem.mask;
  const int count = lesser(keys - first_key, 16);
  const int32_t block_keys = problem.mask_block_keys;
  if (problem.mask_block_rows != 1) query /= problem.mask_block_rows;
  const uint8_t* row = mask.at<uint8_t>(batch, mask.slice(head), query);

  uint32_t bits = 0;
  if (block_keys == 1 && mask.column == 1 && count == 16 &&
      reinterpret_cast<uint64_t>(row + first_key) % 16 == 0) {
    const Words4 bytes = *reinterpret_cast<const Words4*>(row + first_key);
    HEEDFUL_UNROLL
    for (int n = 0; n < 4; ++n) {
      const uint32_t nonzero = (((bytes.word[n] & 0x7f7f7f7fU) + 0x7f7f7f7fU) | bytes.word[n]) & 0x80808080U;
      bits |= (nonzero * 0x00204081U) >> 28 << 4 * n;  // gathers the four top bits
    }
    return bits;
  }
  if (block_keys == 1) {
    // Each round waits for its loads, and more at once would take too many registers.
    constexpr int kAtOnce = 4;
    HEEDFUL_NO_UNROLL
    for (int first = 0; first < count; first += kAtOnce) {
      HEEDFUL_UNROLL
      for (int n = first; n < first + kAtOnce; ++n) {
        const int key = lesser(n, count - 1);
        bits |= (row[(first_key + key) * mask.column] != 0 ? 1U : 0) << key;
      }
    }
    return bits;
  }
  int32_t block = first_key / block_keys;
  int32_t run = block_keys - first_key % block_keys;
  HEEDFUL_NO_UNROLL
  for (int n = 0; n < count; n += run, run = block_keys) {
    run = lesser(run, count - n);
    if (row[block++ * mask.column] != 0) bits |= ((1U << run) - 1) << n;
  }
  return bits;
}

}  // namespace heedful::cuda
