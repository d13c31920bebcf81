#include "harness/number.h"

#include <cstring>
#include <stdexcept>

namespace harness {
namespace {

template <class T>
void put(T value, unsigned char* place) {
  std::memcpy(place, &value, sizeof value);
}

template <class T>
T get(const unsigned char* place) {
  T value;
  std::memcpy(&value, place, sizeof value);
  return value;
}

// The exponents' biases differ by this. Subnormal doubles are avoided, as processors are slow with them.
constexpr uint64_t kHalfToDouble = uint64_t{1008} << 10;
constexpr double kLeastHalf = 0x1p-24;

uint16_t half_bits(double x) {
  if (std::isnan(x)) return 0x7e00;
  const double size = std::abs(x);
  const auto sign = static_cast<uint16_t>(std::bit_cast<uint64_t>(x) >> 48 & 0x8000);
  if (size < 0x400 * kLeastHalf) return sign | static_cast<uint16_t>(size / kLeastHalf);
  return sign | (std::isinf(x) ? 0x7c00 : (std::bit_cast<uint64_t>(size) >> 42) - kHalfToDouble);
}

double half_value(uint16_t bits) {
  const uint64_t size = bits & 0x7fff;
  if (size > 0x7c00) return kNan;
  const double normal = size == 0x7c00 ? kInfinity : std::bit_cast<double>((size + kHalfToDouble) << 42);
  return std::copysign(size < 0x400 ? static_cast<double>(size) * kLeastHalf : normal,
                       static_cast<int16_t>(bits));
}

// e5m2 is the upper byte of a half. An e4m3 number's bits lie one place lower in a half 2^-8 times its size.
uint8_t fp8_bits(double x, heedful_dtype dtype) {
  if (std::isnan(x)) return 0x7f;
  if (dtype == HEEDFUL_FLOAT8_E5M2) return half_bits(x) >> 8;
  return half_bits(std::abs(x) / 256) >> 7 | (std::signbit(x) ? 0x80 : 0);
}

double fp8_value(uint8_t bits, heedful_dtype dtype) {
  if (dtype == HEEDFUL_FLOAT8_E5M2) return half_value(bits << 8);
  return (bits & 0x7f) == 0x7f ? kNan : 256 * half_value((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

// Calls `loop` with the dtype, which for the common ones the compiler then knows.
template <class Loop>
[[gnu::always_inline]] inline void specialised(heedful_dtype dtype, Loop loop) {
  if (dtype == HEEDFUL_BFLOAT16) return loop(HEEDFUL_BFLOAT16);
  if (dtype == HEEDFUL_FLOAT16) return loop(HEEDFUL_FLOAT16);
  if (dtype == HEEDFUL_FLOAT32) return loop(HEEDFUL_FLOAT32);
  loop(dtype);
}

HARNESS_VECTORISED [[gnu::flatten]] void round_in_vectors(std::span<double> values, heedful_dtype dtype) {
  specialised(dtype, [&](heedful_dtype known) {
    for (double& value : values) value = rounded(value, known);
  });
}

}  // namespace

void round_all(std::span<double> values, heedful_dtype dtype) {
  if (dtype != HEEDFUL_FLOAT64) round_in_vectors(values, dtype);
}

heedful_dtype dtype_named(const std::string& name) {
  if (name == "bf16") return HEEDFUL_BFLOAT16;
  if (name == "fp16") return HEEDFUL_FLOAT16;
  if (name == "fp32") return HEEDFUL_FLOAT32;
  if (name == "fp64") return HEEDFUL_FLOAT64;
  if (name == "e4m3") return HEEDFUL_FLOAT8_E4M3FN;
  if (name == "e5m2") return HEEDFUL_FLOAT8_E5M2;
  throw std::invalid_argument("unknown dtype: " + name);
}

int bytes_of(heedful_dtype dtype) {
  if (dtype == HEEDFUL_BOOL || is_fp8(dtype)) return 1;
  if (dtype == HEEDFUL_FLOAT16 || dtype == HEEDFUL_BFLOAT16) return 2;
  return dtype == HEEDFUL_INT64 || dtype == HEEDFUL_FLOAT64 ? 8 : 4;
}

double epsilon_of(heedful_dtype dtype) {
  if (is_fp8(dtype)) return dtype == HEEDFUL_FLOAT8_E5M2 ? 0x1p-2 : 0x1p-3;
  if (dtype == HEEDFUL_BFLOAT16) return 0x1p-7;
  if (dtype == HEEDFUL_FLOAT16) return 0x1p-10;
  return dtype == HEEDFUL_FLOAT32 ? 0x1p-23 : 0x1p-52;
}

double lowest_of(heedful_dtype dtype) {
  if (dtype == HEEDFUL_FLOAT64) return std::numeric_limits<double>::lowest();
  return (epsilon_of(dtype) - 2) * (dtype == HEEDFUL_FLOAT16 ? 0x1p15 : 0x1p127);
}

void encode(double x, heedful_dtype dtype, unsigned char* place) {
  switch (dtype) {
    case HEEDFUL_BOOL:
      return put(static_cast<uint8_t>(x), place);
    case HEEDFUL_INT32:
      return put(static_cast<int32_t>(x), place);
    case HEEDFUL_INT64:
      return put(static_cast<int64_t>(x), place);
    case HEEDFUL_FLOAT16:
      return put(half_bits(rounded(x, dtype)), place);
    case HEEDFUL_BFLOAT16:
      return put(static_cast<uint16_t>(std::bit_cast<uint32_t>(static_cast<float>(rounded(x, dtype))) >> 16),
                 place);
    case HEEDFUL_FLOAT8_E4M3FN:
    case HEEDFUL_FLOAT8_E5M2:
      return put(fp8_bits(rounded(x, dtype), dtype), place);
    case HEEDFUL_FLOAT32:
      return put(static_cast<float>(x), place);
    default:
      return put(x, place);
  }
}

double decode(const unsigned char* place, heedful_dtype dtype) {
  if (is_fp8(dtype)) return fp8_value(*place, dtype);
  if (dtype == HEEDFUL_FLOAT16) return half_value(get<uint16_t>(place));
  if (dtype == HEEDFUL_BFLOAT16) return std::bit_cast<float>(uint32_t{get<uint16_t>(place)} << 16);
  return dtype == HEEDFUL_FLOAT32 ? get<float>(place) : get<double>(place);
}

[[gnu::flatten]] void encode_all(std::span<const double> values, heedful_dtype dtype, unsigned char* first,
                                 int64_t step) {
  specialised(dtype, [=](heedful_dtype known) {
    for (int64_t i = 0; i < std::ssize(values); ++i) encode(values[i], known, first + i * step);
  });
}

[[gnu::flatten]] void decode_all(std::span<double> values, heedful_dtype dtype, const unsigned char* first,
                                 int64_t step) {
  specialised(dtype, [=](heedful_dtype known) {
    for (int64_t i = 0; i < std::ssize(values); ++i) values[i] = decode(first + i * step, known);
  });
}

}  // namespace harness
