// The emulator's counterpart of the product's header of this name.
#pragma once

namespace heedful::cuda::math {

inline float floor(float x) { return __builtin_floorf(x); }
inline float round(float x) { return __builtin_rintf(x); }
inline float exp(float x) { return __builtin_expf(x); }
inline float exp2(float x) { return __builtin_exp2f(x); }
inline float expm1(float x) { return __builtin_expm1f(x); }
inline float log(float x) { return __builtin_logf(x); }
inline float log2(float x) { return __builtin_log2f(x); }
inline float log10(float x) { return __builtin_log10f(x); }
inline float log1p(float x) { return __builtin_log1pf(x); }
inline float sqrt(float x) { return __builtin_sqrtf(x); }
inline float tanh(float x) { return __builtin_tanhf(x); }
inline float sin(float x) { return __builtin_sinf(x); }
inline float cos(float x) { return __builtin_cosf(x); }
inline float atan(float x) { return __builtin_atanf(x); }
inline float erf(float x) { return __builtin_erff(x); }
inline float power(float x, float y) { return __builtin_powf(x, y); }

inline float rough_log2(float x) { return log2(x); }
inline float rough_sqrt(float x) { return sqrt(x); }
inline float rough_quotient(float x, float y) { return x / y; }
inline float sin_of_reduced(float x) { return sin(x); }
inline float cos_of_reduced(float x) { return cos(x); }

template <class T>
const T* in_global_memory(const T* pointer) {
  return pointer;
}

}  // namespace heedful::cuda::math
