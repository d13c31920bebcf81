// A bound that misses a value would hide keys that a mask keeps, or wrap an integer that was thought narrow.
#include "core/bounds.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <random>

namespace heedful {
namespace {

using enum ValueType;

// These two follow the operations' definitions, and share no code with the library.
long double exactly(Op op, int64_t a, int64_t b) {
  const auto x = static_cast<long double>(a);
  const auto y = static_cast<long double>(b);
  const auto rest = [&] { return b == 0 ? 0 : (a % b + b) % b; };
  const int count = b < 0 || b > 63 ? 64 : static_cast<int>(b);
  // clang-format off
  switch (op) {
    case Op::kNegate: return -x;
    case Op::kAbs: return std::abs(x);
    case Op::kAdd: return x + y;
    case Op::kSubtract: return x - y;
    case Op::kMultiply: return x * y;
    case Op::kFloorDivide: return b == 0 ? 0 : (x - rest()) / y;
    case Op::kRemainder: return rest();
    case Op::kShiftLeft: return count == 64 ? 0 : std::ldexp(x, count);
    case Op::kShiftRight: return std::floor(std::ldexp(x, -count));
    case Op::kMinimum: return std::min(x, y);
    case Op::kMaximum: return std::max(x, y);
    case Op::kNot: return ~a;
    case Op::kAnd: return a & b;
    case Op::kOr: return a | b;
    default: return a ^ b;
  }
  // clang-format on
}

template <class Real>
Real rounded(Op op, Real x, Real y) {
  // clang-format off
  switch (op) {
    case Op::kNegate: return -x;
    case Op::kAbs: return std::abs(x);
    case Op::kFloor: return std::floor(x);
    case Op::kRound: return std::rint(x);
    case Op::kExp: return std::exp(x);
    case Op::kExp2: return std::exp2(x);
    case Op::kLog: return std::log(x);
    case Op::kLog2: return std::log2(x);
    case Op::kLog10: return std::log10(x);
    case Op::kLog1p: return std::log1p(x);
    case Op::kSqrt: return std::sqrt(x);
    case Op::kPower: return std::pow(x, y);
    case Op::kAdd: return x + y;
    case Op::kSubtract: return x - y;
    case Op::kMultiply: return x * y;
    case Op::kDivide: return x / y;
    case Op::kMinimum: return std::min(x, y);
    default: return std::max(x, y);
  }
  // clang-format on
}

// NOLINTBEGIN(cert-msc*, bugprone-random-generator-seed): a failure must repeat
class Intervals : public testing::Test {
 protected:
  static constexpr int kTrials = 20000;

  struct Sample {
    double value;
    Bounds bounds;
  };

  double integer() {
    constexpr std::array kBits = {1, 2, 3, 6, 16, 26, 31, 51};
    const int64_t most = int64_t{1} << kBits[random_() % kBits.size()];
    return static_cast<double>(std::uniform_int_distribution(random_() % 2 == 0 ? -most : 0, most)(random_));
  }

  // The value is often at an end, and the bounds are sometimes single or unknown.
  Sample sample(ValueType type) {
    const auto draw = [&]() -> double {
      if (type == kBool) return static_cast<double>(random_() % 2);
      const int exponent = random_() % 8 == 0 ? -140 : -static_cast<int>(random_() % 24);
      return type == kInteger ? integer() : static_cast<float>(std::ldexp(integer(), exponent));
    };
    const double value = draw();
    Bounds bounds = Bounds::of(value);
    for (auto more = random_() % 3; more > 0; --more) bounds = bounds.with(Bounds::of(draw()));
    return {value, type != kBool && random_() % 16 == 0 ? Bounds{} : bounds};
  }

  // true_value(x, y) lies within the bounds, and these are known often enough for that to mean something.
  template <class Function>
  void check(Op op, ValueType operands, ValueType type, Function true_value) {
    const bool is_unary = op < Op::kDivide || op == Op::kNot;
    int known = 0;
    for (int trial = 0; trial < kTrials; ++trial) {
      const Sample a = sample(operands);
      const Sample b = is_unary ? a : sample(operands);
      const Bounds bounds = bounds_of(op, type, a.bounds, b.bounds, a.bounds);
      if (!bounds.known()) continue;
      ++known;
      const auto value = static_cast<long double>(true_value(a.value, b.value));
      ASSERT_TRUE(bounds.low <= value && value <= bounds.high)
          << "operation " << static_cast<int>(op) << " of " << a.value << " and " << b.value << " is "
          << value << ", outside " << bounds.low << " to " << bounds.high;
    }
    EXPECT_GT(known, kTrials / 20) << "operation " << static_cast<int>(op);
  }

 private:
  std::mt19937_64 random_{20};
};
// NOLINTEND(cert-msc*, bugprone-random-generator-seed)

TEST_F(Intervals, HoldIntegers) {
  using enum Op;
  for (const Op op : {kNegate, kAbs, kAdd, kSubtract, kMultiply, kFloorDivide, kRemainder, kShiftLeft,
                      kShiftRight, kMinimum, kMaximum, kNot, kAnd, kOr, kXor}) {
    check(op, kInteger, kInteger,
          [&](double x, double y) { return exactly(op, static_cast<int64_t>(x), static_cast<int64_t>(y)); });
  }
}

TEST(Clamps, BoundAnyIntegerFromEitherSideFirst) {
  const auto apply = [](Op op, Bounds x, double limit) {
    return bounds_of(op, kInteger, x, Bounds::of(limit), x);
  };
  const Bounds from_below = apply(Op::kMaximum, {}, -3);
  const Bounds from_above = apply(Op::kMinimum, {}, 8);
  EXPECT_FALSE(from_below.known() || from_above.known());
  EXPECT_FALSE(apply(Op::kAdd, from_above, 1).known());
  for (const Bounds both : {apply(Op::kMinimum, from_below, 8), apply(Op::kMaximum, from_above, -3)})
    EXPECT_EQ(std::pair(both.low, both.high), std::pair(-3.0, 8.0));
}

TEST_F(Intervals, HoldRealsOfBothPrecisions) {
  using enum Op;
  for (const Op op : {kNegate, kAbs, kFloor, kRound, kExp, kExp2, kLog, kLog2, kLog10, kLog1p, kSqrt, kPower,
                      kAdd, kSubtract, kMultiply, kDivide, kMinimum, kMaximum}) {
    check(op, kReal, kReal, [&](double x, double y) { return rounded(op, x, y); });
    check(op, kReal, kReal,
          [&](double x, double y) { return rounded(op, static_cast<float>(x), static_cast<float>(y)); });
  }
}

TEST_F(Intervals, HoldCastsComparisonsAndLogic) {
  check(Op::kCast, kInteger, kReal, [](double x, double) { return static_cast<float>(x); });
  check(Op::kCast, kReal, kInteger, [](double x, double) { return std::trunc(x); });
  for (const ValueType type : {kInteger, kReal}) {
    check(Op::kCast, kBool, type, [](double x, double) { return x; });
    check(Op::kCast, type, kBool, [](double x, double) { return x != 0; });
    check(Op::kEqual, type, kBool, std::equal_to());
    check(Op::kNotEqual, type, kBool, std::not_equal_to());
    check(Op::kLess, type, kBool, std::less());
    check(Op::kLessEqual, type, kBool, std::less_equal());
  }
  check(Op::kNot, kBool, kBool, [](double x, double) { return x == 0; });
  check(Op::kAnd, kBool, kBool, [](double x, double y) { return x + y == 2; });
  check(Op::kOr, kBool, kBool, [](double x, double y) { return x + y > 0; });
  check(Op::kXor, kBool, kBool, std::not_equal_to());
}

TEST_F(Intervals, HoldChoicesAndPositions) {
  for (int trial = 0; trial < kTrials; ++trial) {
    const std::array x = {sample(kBool), sample(kInteger), sample(kInteger)};
    const Bounds chosen = bounds_of(Op::kWhere, kInteger, x[0].bounds, x[1].bounds, x[2].bounds);
    const double value = x[x[0].value != 0 ? 1 : 2].value;
    ASSERT_TRUE(chosen.low <= value && value <= chosen.high);

    const int32_t size = 1 + trial % 70;
    const Bounds reach = bounds_of_position(x[1].bounds, size);
    const double position = std::clamp(x[1].value + (x[1].value < 0 ? size : 0), 0.0, size - 1.0);
    ASSERT_TRUE(reach.low <= position && position <= reach.high);
  }
}

TEST(Bounds, DecideTheTilesOfABlockDiagonalMask) {
  const auto same_block = [](Op op, double by, Bounds queries, Bounds keys) {
    const Bounds a = bounds_of(op, kInteger, queries, Bounds::of(by), queries);
    const Bounds equal =
        bounds_of(Op::kEqual, kBool, a, bounds_of(op, kInteger, keys, Bounds::of(by), keys), a);
    return std::pair(equal.low, equal.high);
  };
  for (const auto& [op, by] : {std::pair(Op::kFloorDivide, 256.0), std::pair(Op::kShiftRight, 8.0)}) {
    EXPECT_EQ(same_block(op, by, {0, 127}, {128, 255}), std::pair(1.0, 1.0));
    EXPECT_EQ(same_block(op, by, {0, 127}, {256, 383}), std::pair(0.0, 0.0));
    EXPECT_EQ(same_block(op, by, {0, 127}, {192, 319}), std::pair(0.0, 1.0));
  }
}

TEST(Bounds, DecideTheTilesOfADisc) {
  const auto within_ten = [](Bounds across, Bounds down) {
    const auto of = [](Op op, Bounds a, Bounds b) { return bounds_of(op, kReal, a, b, a); };
    const Bounds sum = of(Op::kAdd, of(Op::kMultiply, across, across), of(Op::kMultiply, down, down));
    const Bounds inside = bounds_of(Op::kLess, kBool, of(Op::kSqrt, sum, sum), Bounds::of(10), sum);
    return std::pair(inside.low, inside.high);
  };
  EXPECT_EQ(within_ten({0, 7}, {0, 7}), std::pair(1.0, 1.0));
  EXPECT_EQ(within_ten({0, 7}, {0, 8}), std::pair(0.0, 1.0));
  EXPECT_EQ(within_ten({0, 1e6}, {11, 12}), std::pair(0.0, 0.0));
}

}  // namespace
}  // namespace heedful
