#include "cpu/functions/operations.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/functions/offsets.h"
#include "cpu/isa/vectors.h"

namespace heedful::cpu {
namespace {

template <class F>
Operation each_value(F /*f*/) {
  return [](const Arguments& x) {
    for (int line = 0; line < x.lines; ++line) {
      auto* const result = x.result.line<double>(line);
      const auto* const a = x.a.line<double>(line);
      const auto* const b = x.b.line<double>(line);
      for (int lane = 0; lane < kStrip; ++lane) result[lane] = F()(a[lane], b[lane]);
    }
    return false;
  };
}

template <class T>
T value_of(T x) {
  return x;
}
int32_t value_of(uint8_t x) { return x != 0 ? -1 : 0; }
float value_of(Bfloat16 x) { return std::bit_cast<float>(uint32_t{static_cast<uint16_t>(x)} << 16); }
float value_of(Float16 x) {
  const uint32_t bits = static_cast<uint16_t>(x);
  const uint32_t size = (bits & 0x7fff) << 13;
  const float value =
      size >= 0x7c00 << 13 ? std::bit_cast<float>(size | 0x7f800000) : std::bit_cast<float>(size) * 0x1p112F;
  return std::bit_cast<float>(std::bit_cast<uint32_t>(value) | (bits & 0x8000) << 16);
}

// Calls visit with a value of the tensor's type.
template <class Visit>
auto with_stored(DType dtype, Visit visit) {
  switch (dtype) {
    case DType::kBool:
      return visit(uint8_t{});
    case DType::kInt32:
      return visit(int32_t{});
    case DType::kInt64:
      return visit(int64_t{});
    case DType::kFloat16:
      return visit(Float16{});
    case DType::kBfloat16:
      return visit(Bfloat16{});
    case DType::kFloat32:
      return visit(float{});
    default:
      return visit(double{});
  }
}

// A line's lanes may share an element, as in t[h, kv_idx]. Where each lane reads along a row of its own, they
// go lane by lane.
template <class T, class Offset, class Result>
bool load(const Arguments& given) {
  const Arguments x = given;
  const T* const tensor = static_cast<const T*>(x.tensor);
  const auto read = [&](Offset offset) { return static_cast<Result>(value_of(tensor[offset])); };
  int first = 0;
  for (; first < x.lines && are_all_one(x.a.line<Offset>(first)); ++first)
    std::fill_n(x.result.line<Result>(first), kStrip, read(*x.a.line<Offset>(first)));
  if (!runs_along_row<Offset>(x.a, x.lines, 0)) {
    for (; first < x.lines; ++first) {
      const Offset* const offsets = x.a.line<Offset>(first);
      Result* const result = x.result.line<Result>(first);
#pragma GCC unroll 16
      for (int lane = 0; lane < kStrip; ++lane) result[lane] = read(offsets[lane]);
    }
  }
  for (int lane = 0; first < x.lines && lane < kStrip; ++lane) {
    if (runs_along_row<Offset>(x.a, x.lines, lane))
      fetch_next_tile(tensor + x.a.line<Offset>(x.lines - 1)[lane]);
#pragma GCC unroll 4
    for (int line = first; line < x.lines; ++line)
      x.result.line<Result>(line)[lane] = read(x.a.line<Offset>(line)[lane]);
  }
  return false;
}

}  // namespace

Operation fp64_elementary(Op op) {
  switch (op) {
    case Op::kExp2:
      return each_value([](double a, double) { return std::exp2(a); });
    case Op::kExpm1:
      return each_value([](double a, double) { return std::expm1(a); });
    case Op::kLog:
      return each_value([](double a, double) { return std::log(a); });
    case Op::kLog2:
      return each_value([](double a, double) { return std::log2(a); });
    case Op::kLog10:
      return each_value([](double a, double) { return std::log10(a); });
    case Op::kLog1p:
      return each_value([](double a, double) { return std::log1p(a); });
    case Op::kSin:
      return each_value([](double a, double) { return std::sin(a); });
    case Op::kCos:
      return each_value([](double a, double) { return std::cos(a); });
    case Op::kAtan:
      return each_value([](double a, double) { return std::atan(a); });
    case Op::kErf:
      return each_value([](double a, double) { return std::erf(a); });
    default:
      return each_value([](double a, double b) { return std::pow(a, b); });
  }
}

Operation load_operation(DType tensor, DType offset, DType real) {
  return with_stored(tensor, [&]<class T>(T stored) -> Operation {
    const auto into = [&]<class Result>(Result) {
      return offset == DType::kInt32 ? load<T, int32_t, Result> : load<T, int64_t, Result>;
    };
    if constexpr (std::is_integral_v<T>) {
      return into(value_of(stored));
    } else {
      return real == DType::kFloat32 ? into(float{}) : into(double{});
    }
  });
}

double element_at(const void* data, DType dtype, int64_t offset) {
  const double value = with_stored(
      dtype, [&]<class T>(T) { return static_cast<double>(value_of(static_cast<const T*>(data)[offset])); });
  return dtype == DType::kBool ? std::abs(value) : value;
}

}  // namespace heedful::cpu
