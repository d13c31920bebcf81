// The operations of users' functions, and their arithmetic on integers, which back ends share.
#pragma once

#include "core/base.h"

namespace heedful {

// In the order of promotion.
enum class ValueType : uint8_t { kBool, kInteger, kReal };

// What a validated function is made of: the operations of include/heedful/function.h, with explicit casts,
// and with indexing taken apart. Operands have the result's type, but where a comment says otherwise.
enum class Op : uint8_t {
  kScore,
  kBatch,
  kHead,
  kQuery,
  kKey,
  kConstant,
  kSize,      // of the captured axis that the constant names
  kStride,    // likewise
  kPosition,  // position_on() that axis
  kLoad,      // at an integer offset in the captured tensor that the constant names
  kCast,      // from any other type; to an integer by to_integer()
  kStopGradient,
  kNegate,  // from here to kMaximum, never of bools
  kAbs,
  kFloor,  // from here to kPower, of reals only
  kRound,  // half to even
  kExp,
  kExp2,
  kExpm1,
  kLog,
  kLog2,
  kLog10,
  kLog1p,
  kSqrt,
  kTanh,
  kSin,
  kCos,
  kAtan,
  kErf,
  kDivide,
  kPower,
  kAdd,  // integers wrap
  kSubtract,
  kMultiply,
  kFloorDivide,  // these four of integers only
  kRemainder,
  kShiftLeft,
  kShiftRight,
  kMinimum,  // NaN if either is
  kMaximum,
  kNot,  // these four of bools, or of the bits of integers
  kAnd,
  kOr,
  kXor,
  kEqual,  // these four give bools, from two integers or two reals
  kNotEqual,
  kLess,
  kLessEqual,
  kWhere,  // the first operand is a bool
};

// Python's signs. Dividing by 0 gives 0, as in NumPy.
template <class Integer>
HEEDFUL_INLINE constexpr Integer floor_divide(Integer a, Integer b) {
  if (b == 0 || b == -1) return static_cast<Integer>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

template <class Integer>
HEEDFUL_INLINE constexpr Integer floor_remainder(Integer a, Integer b) {
  if (b == 0 || b == -1) return 0;
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

// A count outside 0 to 63 shifts every bit out.
HEEDFUL_INLINE constexpr int64_t shift_left(int64_t a, int64_t count) {
  return count < 0 || count > 63 ? 0 : static_cast<int64_t>(static_cast<uint64_t>(a) << count);
}
HEEDFUL_INLINE constexpr int64_t shift_right(int64_t a, int64_t count) {
  return a >> (count < 0 || count > 63 ? 63 : count);
}

// Towards zero. NaN gives 0, and the result is within +-2^62.
template <class Real>
HEEDFUL_INLINE constexpr int64_t to_integer(Real x) {
  constexpr auto kMost = static_cast<Real>(int64_t{1} << 62);
  return x >= -kMost || x < 0 ? static_cast<int64_t>(clamped(x, -kMost, kMost)) : 0;
}

// A negative index counts from the end. One outside [-size, size) is clamped; the size is at least 1.
template <class Integer>
HEEDFUL_INLINE constexpr int32_t position_on(Integer index, int32_t size) {
  return static_cast<int32_t>(clamped<Integer>(index < 0 ? index + size : index, 0, size - 1));
}

}  // namespace heedful
