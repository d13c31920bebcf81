// Interval arithmetic on the operations of users' functions. It finds a mask's empty and full tiles without
// looking at their scores, and the integers that fit 32 bits.
#pragma once

#ifndef __CUDACC_RTC__
#include <math.h>  // NOLINT(modernize-deprecated-headers): for the unqualified names
#endif

#include "core/operations.h"

namespace heedful {

// A bool is 0 or 1. Known bounds also say that the value is not NaN. An integer's may have one open end.
struct Bounds {
  static constexpr double kLimit = 4503599627370496;  // 2^52: up to here, doubles hold integers exactly
  double low = -2 * kLimit;
  double high = 2 * kLimit;

  HEEDFUL_INLINE static constexpr Bounds of(double low, double high) {
    return low >= -kLimit && high <= kLimit ? Bounds{low, high} : Bounds{};
  }
  HEEDFUL_INLINE static constexpr Bounds of(double value) { return of(value, value); }
  HEEDFUL_INLINE static constexpr Bounds of_bool(bool always, bool sometimes) {
    return {always ? 1.0 : 0.0, sometimes ? 1.0 : 0.0};
  }

  HEEDFUL_INLINE constexpr bool known() const { return low >= -kLimit && high <= kLimit; }
  HEEDFUL_INLINE constexpr bool single() const { return low == high; }
  // Whether an integer always fits 32 bits.
  HEEDFUL_INLINE constexpr bool narrow() const { return low >= -0x1p31 && high <= 0x1p31 - 1; }
  HEEDFUL_INLINE constexpr Bounds with(Bounds other) const {
    return {lesser(low, other.low), greater(high, other.high)};
  }
};

namespace bounds {

// Of an operation that is monotonic in each operand.
template <class Operation>
HEEDFUL_INLINE constexpr Bounds at_corners(Bounds a, Bounds b, Operation f) {
  return Bounds::of(f(a.low, b.low))
      .with(Bounds::of(f(a.low, b.high)))
      .with(Bounds::of(f(a.high, b.low)))
      .with(Bounds::of(f(a.high, b.high)));
}

// Each end moves out by a share of its size and by `least`, but keeps its sign: a root may follow.
HEEDFUL_INLINE constexpr Bounds widened(Bounds x, double share, double least) {
  if (!x.known()) return x;
  const auto raised = [&](double end) {
    return end > 0 ? end * (1 + share) + least : lesser(end * (1 - share) + least, 0.0);
  };
  return Bounds::of(-raised(-x.low), raised(x.high));
}

// Leaves room for a kernel's rounding, which may fuse operations or approximate them.
HEEDFUL_INLINE constexpr Bounds rounded(ValueType type, Bounds x) {
  return type == ValueType::kReal ? widened(x, 1e-6, 1e-37) : x;
}

// Only those that masks commonly use are followed. Outside its domain an end is NaN or infinite, so unknown.
HEEDFUL_INLINE Bounds of_elementary(Op op, Bounds a, Bounds b) {
  const auto approximated = [](Bounds x) { return widened(x, 1e-4, 1e-30); };
  switch (op) {
    case Op::kExp:
      return approximated(Bounds::of(::exp(a.low), ::exp(a.high)));
    case Op::kExp2:
      return approximated(Bounds::of(::exp2(a.low), ::exp2(a.high)));
    case Op::kLog:
      return approximated(Bounds::of(::log(a.low), ::log(a.high)));
    case Op::kLog2:
      return approximated(Bounds::of(::log2(a.low), ::log2(a.high)));
    case Op::kLog10:
      return approximated(Bounds::of(::log10(a.low), ::log10(a.high)));
    case Op::kLog1p:
      return approximated(Bounds::of(::log1p(a.low), ::log1p(a.high)));
    case Op::kSqrt:
      return approximated(Bounds::of(::sqrt(a.low), ::sqrt(a.high)));
    case Op::kPower:
      return a.low < 0 ? Bounds{}
                       : approximated(at_corners(a, b, [](double x, double y) { return ::pow(x, y); }));
    default:
      return {};
  }
}

// Up to kLimit, rounding never takes a quotient of integers to a whole number that it is not.
HEEDFUL_INLINE double quotient(double a, double b) { return ::floor(a / b); }

HEEDFUL_INLINE Bounds remainder(Bounds a, Bounds b) {
  if (b.low <= 0) return Bounds::of(lesser(b.low + 1, 0.0), greater(b.high - 1, 0.0));
  if (!a.known() || !b.single()) return {0, b.high - 1};
  const double period = quotient(a.low, b.low);
  if (period != quotient(a.high, b.low)) return {0, b.high - 1};
  return {a.low - period * b.low, a.high - period * b.low};
}

HEEDFUL_INLINE constexpr Bounds of_bits(Op op, Bounds a, Bounds b) {
  if (op == Op::kAnd && (a.low < 0) != (b.low < 0)) return {0, a.low < 0 ? b.high : a.high};
  if (a.low < 0 || b.low < 0) return {};
  if (a.single() && b.single()) {
    const auto x = static_cast<int64_t>(a.low);
    const auto y = static_cast<int64_t>(b.low);
    return Bounds::of(static_cast<double>(op == Op::kAnd ? x & y : (op == Op::kOr ? x | y : x ^ y)));
  }
  return Bounds::of(0, op == Op::kAnd ? lesser(a.high, b.high) : a.high + b.high);
}

HEEDFUL_INLINE Bounds of_shift(Op op, Bounds a, Bounds count) {
  if (count.low < 0 || count.high > 62) return {};
  return at_corners(a, count, [op](double x, double n) {
    const auto power = static_cast<double>(int64_t{1} << static_cast<int>(n));
    return op == Op::kShiftLeft ? x * power : quotient(x, power);
  });
}

HEEDFUL_INLINE constexpr Bounds of_logic(Op op, Bounds a, Bounds b) {
  const bool overlap = a.low <= b.high && b.low <= a.high;
  const bool same = a.single() && b.single() && overlap;
  switch (op) {
    case Op::kCast:
      return Bounds::of_bool(a.low > 0 || a.high < 0, a.low != 0 || a.high != 0);
    case Op::kNot:
      return {1 - a.high, 1 - a.low};
    case Op::kAnd:
      return {lesser(a.low, b.low), lesser(a.high, b.high)};
    case Op::kOr:
      return {greater(a.low, b.low), greater(a.high, b.high)};
    case Op::kEqual:
      return Bounds::of_bool(same, overlap);
    case Op::kXor:
    case Op::kNotEqual:
      return Bounds::of_bool(!overlap, !same);
    case Op::kLess:
      return Bounds::of_bool(a.high < b.low, a.low < b.high);
    case Op::kLessEqual:
      return Bounds::of_bool(a.high <= b.low, a.low <= b.high);
    default:
      return {0, 1};
  }
}

// Both operands are known, but for the minimum and maximum of integers.
HEEDFUL_INLINE constexpr Bounds of_arithmetic(Op op, ValueType type, Bounds a, Bounds b) {
  const bool may_divide = b.low > 0 || b.high < 0;
  switch (op) {
    case Op::kCast:
      if (type == ValueType::kReal) return rounded(type, a);
      return {static_cast<double>(to_integer(a.low)), static_cast<double>(to_integer(a.high))};
    case Op::kNegate:
      return {-a.high, -a.low};
    case Op::kAbs:
      return {greater(greater(a.low, -a.high), 0.0), greater(-a.low, a.high)};
    case Op::kNot:
      return Bounds::of(-1 - a.high, -1 - a.low);
    case Op::kFloor:
      return {::floor(a.low), ::floor(a.high)};
    case Op::kRound:
      return {::rint(a.low), ::rint(a.high)};
    case Op::kAdd:
      return rounded(type, Bounds::of(a.low + b.low, a.high + b.high));
    case Op::kSubtract:
      return rounded(type, Bounds::of(a.low - b.high, a.high - b.low));
    case Op::kMultiply:
      return rounded(type, at_corners(a, b, [](double x, double y) { return x * y; }));
    case Op::kDivide:
      return may_divide ? rounded(type, at_corners(a, b, [](double x, double y) { return x / y; }))
                        : Bounds{};
    case Op::kFloorDivide:
      if (may_divide) return at_corners(a, b, [](double x, double y) { return quotient(x, y); });
      return a.with({-a.high, -a.low});
    case Op::kShiftLeft:
    case Op::kShiftRight:
      return of_shift(op, a, b);
    case Op::kMinimum:
      return {lesser(a.low, b.low), lesser(a.high, b.high)};
    case Op::kMaximum:
      return {greater(a.low, b.low), greater(a.high, b.high)};
    case Op::kAnd:
    case Op::kOr:
    case Op::kXor:
      return of_bits(op, a, b);
    default:
      return of_elementary(op, a, b);
  }
}

}  // namespace bounds

// Of an operation from kCast on. For an operand that it lacks, pass the first again.
HEEDFUL_INLINE constexpr Bounds bounds_of(Op op, ValueType type, Bounds a, Bounds b, Bounds c) {
  if (op == Op::kStopGradient) return a;
  if (op == Op::kWhere) return a.low != 0 ? b : (a.high == 0 ? c : b.with(c));
  if (op == Op::kRemainder && b.known()) return bounds::remainder(a, b);
  const bool clamps = type == ValueType::kInteger && (op == Op::kMinimum || op == Op::kMaximum);
  if (!clamps && (!a.known() || !b.known())) return type == ValueType::kBool ? Bounds{0, 1} : Bounds{};
  return type == ValueType::kBool ? bounds::of_logic(op, a, b) : bounds::of_arithmetic(op, type, a, b);
}

// Of position_on().
HEEDFUL_INLINE constexpr Bounds bounds_of_position(Bounds index, int32_t size) {
  if (!index.known() || (index.low < 0 && index.high >= 0)) return {0, size - 1.0};
  return {static_cast<double>(position_on(static_cast<int64_t>(index.low), size)),
          static_cast<double>(position_on(static_cast<int64_t>(index.high), size))};
}

}  // namespace heedful
