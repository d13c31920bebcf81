// From fp32 numbers to pieces. Every kernel must get the same pieces of a row: the last bit of a huge logit
// is a factor of its weight.
#pragma once

#include "cuda/kernels/hopper/fp32/params.h"
#include "cuda/kernels/scores/fragment.cuh"

namespace heedful::cuda::hopper::fp32 {

class RowScale {
 public:
  HEEDFUL_DEVICE explicit RowScale(float largest)
      : bits_(greater(bits_of(largest) & 0x7f800000U, 15U << 23)) {}

  // The largest element's power of two, which bf16 holds exactly.
  HEEDFUL_DEVICE float power() const { return float_from_bits(bits_); }
  // Brings that to 2^14.
  HEEDFUL_DEVICE float to_pieces() const { return float_from_bits((268U << 23) - bits_); }
  // Undoes that in a product, with the power() of the other operand's row.
  HEEDFUL_DEVICE float from_product() const { return power() * 0x1p-28F; }

 private:
  uint32_t bits_;
};

struct PairOfPieces {
  uint32_t high, low;
};

HEEDFUL_DEVICE PairOfPieces pieces_of(float first, float second) {
  const uint32_t high = pack<DType::kFloat16>(first, second);
  return {high, pack<DType::kFloat16>(first - unpack<DType::kFloat16>(high, 0),
                                      second - unpack<DType::kFloat16>(high, 1))};
}

// The scales of a tile's rows lie so that one load brings a thread those of four of its columns.
HEEDFUL_DEVICE constexpr int place_of_scale(int row) { return (row & ~14) | (row & 6) << 1 | (row & 8) >> 2; }

}  // namespace heedful::cuda::hopper::fp32
