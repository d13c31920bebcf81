// The instructions that make 8-bit floats and take them apart.
#pragma once

#include "core/base.h"

namespace heedful::cuda {

// Byte i of the result is the one that the selector's hex digit i names: 0 to 3 of `a`, and 4 to 7 of `b`.
HEEDFUL_DEVICE uint32_t permute_bytes(uint32_t a, uint32_t b, uint32_t selector) {
  return __byte_perm(a, b, selector);
}

// Four e4m3 numbers as fp16, in the same order. From sm_90 on.
HEEDFUL_DEVICE void widen_e4m3(uint32_t (&pairs)[2], uint32_t four) {
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(pairs[0]), "=r"(pairs[1])
      : "r"(four));
}

// The nearest finite e4m3 numbers, or NaN, with `a` at the lowest address. From sm_90 on.
HEEDFUL_DEVICE uint32_t pack_e4m3(float a, float b, float c, float d) {
  uint32_t four = 0;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
}

}  // namespace heedful::cuda
