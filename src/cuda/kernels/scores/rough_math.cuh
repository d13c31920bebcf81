// The elementary functions of a score_mod with 16-bit inputs: a few instructions each and no branch, and good
// to five digits or more, which is 30 times finer than those inputs.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/scores/fragment.cuh"

namespace heedful::cuda::math {

// Below this a result that vanishes with its argument comes from a series, to keep its digits.
constexpr float kSmall = 1.0F / 16;

HEEDFUL_DEVICE float rough_exp2(float x) { return fast_exp2(x); }
HEEDFUL_DEVICE float rough_exp(float x) { return rough_exp2(rounded_product(x, kLog2E)); }
HEEDFUL_DEVICE float rough_log(float x) { return rounded_product(rough_log2(x), kLn2); }
HEEDFUL_DEVICE float rough_log10(float x) { return rounded_product(rough_log2(x), 0.301029996F); }

HEEDFUL_DEVICE float rough_expm1(float x) {
  const float series = multiply_add(x, multiply_add(x, multiply_add(x, 1.0F / 24, 1.0F / 6), 0.5F), 1);
  return magnitude(x) < kSmall ? rounded_product(x, series) : rough_exp(x) - 1;
}

HEEDFUL_DEVICE float rough_log1p(float x) {
  const float series = multiply_add(x, multiply_add(x, multiply_add(x, -0.25F, 1.0F / 3), -0.5F), 1);
  const bool is_small = magnitude(x) < kSmall;
  return rounded_product(is_small ? x : fast_log2(x + 1), is_small ? series : kLn2);
}

// Less the nearest whole number of turns.
HEEDFUL_DEVICE float reduced_angle(float x) {
  const float turns = round(rounded_product(x, 0.159154943F));
  return multiply_add(turns, 1.74845560e-7F, multiply_add(turns, -6.28318548F, x));
}

HEEDFUL_DEVICE float rough_cos(float x) { return cos_of_reduced(reduced_angle(x)); }
HEEDFUL_DEVICE float rough_sin(float x) {
  const float angle = reduced_angle(x);
  const float series = rounded_product(angle, multiply_add(rounded_product(angle, angle), -1.0F / 6, 1));
  return magnitude(angle) < kSmall ? series : sin_of_reduced(angle);
}

// For a small y that is not whole. The error grows with y.
HEEDFUL_DEVICE float rough_power(float x, float y) {
  return rough_exp2(rounded_product(y, rough_log2(x == -infinity() ? -x : x)));
}

}  // namespace heedful::cuda::math
