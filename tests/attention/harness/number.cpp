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

// A half times this has the half's exponent and fraction in the top bits of a double, subnormals included.
constexpr double kHalfToDouble = 0x1p-1008;

uint16_t half_bits(double x) {
  if (std::isnan(x)) return 0x7e00;
  const uint64_t size = std::isinf(x) ? 0x7c00 : std::bit_cast<uint64_t>(std::abs(x) * kHalfToDouble) >> 42;
  return static_cast<uint16_t>(size | (std::signbit(x) ? 0x8000 : 0));
}

double half_value(uint16_t bits) {
  const uint64_t size = bits & 0x7fff;
  if (size > 0x7c00) return kNan;
  const double x = size == 0x7c00 ? kInfinity : std::bit_cast<double>(size << 42) / kHalfToDouble;
  return bits == size ? x : -x;
}

}  // namespace

heedful_dtype dtype_named(const std::string& name) {
  if (name == "bf16") return HEEDFUL_BFLOAT16;
  if (name == "fp16") return HEEDFUL_FLOAT16;
  if (name == "fp32") return HEEDFUL_FLOAT32;
  if (name == "fp64") return HEEDFUL_FLOAT64;
  throw std::invalid_argument("unknown dtype: " + name);
}

int bytes_of(heedful_dtype dtype) {
  if (dtype == HEEDFUL_BOOL) return 1;
  if (dtype == HEEDFUL_FLOAT16 || dtype == HEEDFUL_BFLOAT16) return 2;
  return dtype == HEEDFUL_INT64 || dtype == HEEDFUL_FLOAT64 ? 8 : 4;
}

double epsilon_of(heedful_dtype dtype) {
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
    case HEEDFUL_FLOAT32:
      return put(static_cast<float>(x), place);
    default:
      return put(x, place);
  }
}

double decode(const unsigned char* place, heedful_dtype dtype) {
  if (dtype == HEEDFUL_FLOAT16) return half_value(get<uint16_t>(place));
  if (dtype == HEEDFUL_BFLOAT16) return std::bit_cast<float>(uint32_t{get<uint16_t>(place)} << 16);
  return dtype == HEEDFUL_FLOAT32 ? get<float>(place) : get<double>(place);
}

}  // namespace harness
