// The elementary functions of users' functions, as accurate as a framework's own.
#pragma once

#include "core/base.h"

namespace heedful::cuda::math {

HEEDFUL_DEVICE float floor(float x) { return floorf(x); }
HEEDFUL_DEVICE float round(float x) { return rintf(x); }
HEEDFUL_DEVICE float exp(float x) { return expf(x); }
HEEDFUL_DEVICE float exp2(float x) { return exp2f(x); }
HEEDFUL_DEVICE float expm1(float x) { return expm1f(x); }
HEEDFUL_DEVICE float log(float x) { return logf(x); }
HEEDFUL_DEVICE float log2(float x) { return log2f(x); }
// log10f may be 2 ulps off, and buckets need it exact at the powers of ten.
HEEDFUL_DEVICE float log10(float x) { return static_cast<float>(::log10(static_cast<double>(x))); }
HEEDFUL_DEVICE float log1p(float x) { return log1pf(x); }
HEEDFUL_DEVICE float sqrt(float x) { return sqrtf(x); }
HEEDFUL_DEVICE float tanh(float x) { return tanhf(x); }
HEEDFUL_DEVICE float sin(float x) { return sinf(x); }
HEEDFUL_DEVICE float cos(float x) { return cosf(x); }
HEEDFUL_DEVICE float atan(float x) { return atanf(x); }
HEEDFUL_DEVICE float erf(float x) { return erff(x); }
HEEDFUL_DEVICE float power(float x, float y) { return powf(x, y); }

// The hardware's approximations, which unlike those of common.cuh keep subnormal numbers. Near 1 the
// logarithm's error is 2^-22, however small the result.
HEEDFUL_DEVICE float rough_log2(float x) { return __log2f(x); }
HEEDFUL_DEVICE float rough_sqrt(float x) {
  asm("sqrt.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
HEEDFUL_DEVICE float rough_quotient(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
// From -pi to pi their error is 2^-21.
HEEDFUL_DEVICE float sin_of_reduced(float x) { return __sinf(x); }
HEEDFUL_DEVICE float cos_of_reduced(float x) { return __cosf(x); }

// The compiler cannot tell this of a pointer that was read from memory.
template <class T>
HEEDFUL_DEVICE const T* in_global_memory(const T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

}  // namespace heedful::cuda::math
