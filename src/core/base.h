// The few basics of headers that host and device code share. NVRTC has no standard library.
#pragma once

#ifdef __CUDACC_RTC__
using int8_t = signed char;
using uint8_t = unsigned char;
using int16_t = short;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
#else
#include <stdint.h>  // NOLINT(modernize-deprecated-headers): for the unqualified names
#endif

#ifdef __CUDACC__
#define HEEDFUL_INLINE __host__ __device__ __forceinline__
#define HEEDFUL_DEVICE __device__ __forceinline__
#define HEEDFUL_CALLED __device__ __noinline__
#define HEEDFUL_UNROLL _Pragma("unroll")
#define HEEDFUL_NO_UNROLL _Pragma("unroll 1")
#define HEEDFUL_PRAGMA(text) _Pragma(#text)
#define HEEDFUL_UNROLL_BY(count) HEEDFUL_PRAGMA(unroll(count))
#else
#define HEEDFUL_INLINE inline
#define HEEDFUL_DEVICE inline
#define HEEDFUL_CALLED inline
#define HEEDFUL_UNROLL
#define HEEDFUL_NO_UNROLL
#define HEEDFUL_UNROLL_BY(count)
#endif

namespace heedful {

// Kernels have no std::conditional.
template <bool kFirst, class First, class Second>
struct Either {
  using Type = First;
};
template <class First, class Second>
struct Either<false, First, Second> {
  using Type = Second;
};

template <class T>
HEEDFUL_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
HEEDFUL_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
HEEDFUL_INLINE constexpr T clamped(T x, T low, T high) {
  return lesser(greater(x, low), high);
}

// For x >= 0; does not overflow.
template <class T>
HEEDFUL_INLINE constexpr T ceil_div(T x, T step) {
  return x > 0 ? (x - 1) / step + 1 : 0;
}

template <class T>
HEEDFUL_INLINE constexpr T round_up(T x, T step) {
  return ceil_div(x, step) * step;
}

}  // namespace heedful
