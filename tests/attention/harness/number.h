// The dtypes of the C ABI, held in doubles.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <string>

#include "heedful/heedful.h"

#if defined(__x86_64__) && !defined(__clang__)
#define HARNESS_VECTORISED [[gnu::target_clones("avx512f", "avx2", "default")]]
#else
#define HARNESS_VECTORISED
#endif

namespace harness {

constexpr double kInfinity = std::numeric_limits<double>::infinity();
constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

heedful_dtype dtype_named(const std::string& name);
int bytes_of(heedful_dtype dtype);

// The distance from 1 to the next number.
double epsilon_of(heedful_dtype dtype);
double lowest_of(heedful_dtype dtype);

// To the nearest number with `digits` bits after the point and exponents within +-`range`, ties to even.
inline double rounded_to_bits(double x, int64_t digits, int64_t range) {
  const auto exponent = static_cast<int64_t>(std::bit_cast<uint64_t>(x) >> 52 & 0x7ff) - 1023;
  const auto place =
      static_cast<uint64_t>(std::min(std::max(exponent, 1 - range), range) + 52 - digits + 1023);
  const double carrier = 1.5 * std::bit_cast<double>(place << 52);  // its last bit is worth the result's
  const double y = (x + carrier) - carrier;
  return std::abs(y) < std::bit_cast<double>(static_cast<uint64_t>(range + 1024) << 52) ? y : x * kInfinity;
}

inline bool is_fp8(heedful_dtype dtype) {
  return dtype == HEEDFUL_FLOAT8_E4M3FN || dtype == HEEDFUL_FLOAT8_E5M2;
}

// Finite numbers stay finite in fp8, as in an append.
inline double rounded(double x, heedful_dtype dtype) {
  if (dtype == HEEDFUL_FLOAT8_E4M3FN) return 2 * rounded_to_bits(std::clamp(x, -448.0, 448.0) / 2, 3, 8);
  if (dtype == HEEDFUL_FLOAT8_E5M2)
    return std::isinf(x) ? x : rounded_to_bits(std::clamp(x, -57344.0, 57344.0), 2, 15);
  if (dtype == HEEDFUL_BFLOAT16) return rounded_to_bits(x, 7, 127);
  if (dtype == HEEDFUL_FLOAT16) return rounded_to_bits(x, 10, 15);
  return dtype == HEEDFUL_FLOAT32 ? static_cast<float>(x) : x;
}
void round_all(std::span<double> values, heedful_dtype dtype);

void encode(double x, heedful_dtype dtype, unsigned char* place);
// For the floating dtypes.
double decode(const unsigned char* place, heedful_dtype dtype);

// The same for elements that lie `step` bytes apart.
void encode_all(std::span<const double> values, heedful_dtype dtype, unsigned char* first, int64_t step);
void decode_all(std::span<double> values, heedful_dtype dtype, const unsigned char* first, int64_t step);

}  // namespace harness
