// The emulator's counterpart of the product's header of this name, which documents each function.
#pragma once

#include "cuda/kernels/ptx/common.cuh"

namespace heedful::cuda {

inline uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  const uint64_t bytes = uint64_t{b} << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

namespace emulated {
[[gnu::noinline]] inline float e4m3_value(uint32_t byte) {
  const uint32_t exponent = byte >> 3 & 15;
  const uint32_t steps = exponent == 0 ? byte & 7 : (8 + (byte & 7)) << (exponent - 1);
  if ((byte & 0x7f) == 0x7f) return __builtin_nanf("");
  return static_cast<float>(steps) * ((byte & 0x80) != 0 ? -0x1p-9F : 0x1p-9F);
}

[[gnu::noinline]] inline uint32_t nearest_e4m3(float x) {
  if (__builtin_isnan(x)) return 0x7f;
  const float size = __builtin_fminf(__builtin_fabsf(x), 448);
  const int power = size < 0x1p-6F ? -6 : __builtin_ilogbf(size);
  const auto steps = static_cast<uint32_t>(__builtin_rintf(__builtin_ldexpf(size, 3 - power)));
  return (bits_of(x) >> 24 & 0x80) | (8 * (power + 6) + steps);
}
}  // namespace emulated

inline uint32_t pack_e4m3(float a, float b, float c, float d) {
  using emulated::nearest_e4m3;
  return nearest_e4m3(a) | nearest_e4m3(b) << 8 | nearest_e4m3(c) << 16 | nearest_e4m3(d) << 24;
}

inline void widen_e4m3(uint32_t (&pairs)[2], uint32_t four) {
  using emulated::e4m3_value;
  pairs[0] = pack<DType::kFloat16>(e4m3_value(four), e4m3_value(four >> 8));
  pairs[1] = pack<DType::kFloat16>(e4m3_value(four >> 16), e4m3_value(four >> 24));
}

}  // namespace heedful::cuda
