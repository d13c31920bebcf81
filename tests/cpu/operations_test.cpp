// The operations of users' functions, each alone and in each instruction set.
#include <cmath>
#include <numbers>

#include "each_isa.h"
#include "harness/evaluate.h"
#include "harness/functions.h"
#include "harness/number.h"
#include "harness/run.h"

namespace harness {
namespace {

// In units of epsilon. An exponential's error grows with its argument, and a power's with its logarithm.
double error_allowed(int64_t operation, double result) {
  const double of_exponent = 2 + std::abs(std::log(std::abs(result) + 1e-300));
  switch (operation) {
    case HEEDFUL_OP_EXP:
      return std::min(of_exponent, 40.0);
    case HEEDFUL_OP_EXPM1:
      return result > 1 ? of_exponent : 4;
    case HEEDFUL_OP_POWER:
      return 2 * of_exponent;
    case HEEDFUL_OP_TANH:
    case HEEDFUL_OP_ERF:
      return 4;
    case HEEDFUL_OP_EXP2:
    case HEEDFUL_OP_LOG:
    case HEEDFUL_OP_LOG2:
    case HEEDFUL_OP_LOG10:
    case HEEDFUL_OP_LOG1P:
    case HEEDFUL_OP_SIN:
    case HEEDFUL_OP_COS:
    case HEEDFUL_OP_ATAN:
      return 2;
    default:
      return 0;
  }
}

// With one key, a row's largest logit is the function's value. Queries take the first operand, and heads the
// second.
class Operands {
 public:
  Operands(const char* dtype, heedful_dtype stored, const std::vector<double>& first,
           const std::vector<double>& second = {0})
      : inputs_(make_inputs(parse_case(text("S=1 D=1 backward=0 max_logits=1 dtype=", dtype,
                                            " H=", second.size(), " T=", first.size())))) {
    for (const std::vector<double>* numbers : {&first, &second}) {
      Array& array = inputs_.arrays[captured_name(capture(inputs_, stored, {std::ssize(*numbers)}))];
      std::ranges::transform(*numbers, array.values.begin(), [&](double x) { return rounded(x, stored); });
    }
  }

  void expect_close(std::initializer_list<int64_t> operations) {
    for (const int64_t operation : operations) expect(operation, error_allowed);
  }

  // The second operand may be a constant in the program.
  void expect_exact(int64_t operation, std::optional<int64_t> constant = {}) {
    expect(operation, [](int64_t, double) { return 0.0; }, constant);
  }

 private:
  void expect(int64_t operation, double (*allowed)(int64_t, double), std::optional<int64_t> constant = {}) {
    inputs_.score_mod.clear();
    const Indices at(inputs_.score_mod);
    const Term first = Term(inputs_.score_mod, {HEEDFUL_OP_TENSOR, 0, 0, 0})[at.q];
    if (is_unary(operation)) {
      apply(operation, first);
    } else if (constant) {
      apply(operation, first, *constant);
    } else {
      apply(operation, first, Term(inputs_.score_mod, {HEEDFUL_OP_TENSOR, 1, 0, 0})[at.h]);
    }
    const Array got = results_of(inputs_).at("max_logits");
    // An approximation may flush a subnormal result to zero.
    const double least = got.dtype == HEEDFUL_FLOAT32 ? 0x1p-126 : 0x1p-1022;
    Evaluation evaluate(inputs_, inputs_.score_mod, got.dtype);
    for (size_t i = 0; i < got.values.size(); ++i) {
      const Index place = got.index_of(i);
      const double expected = rounded(evaluate(place).real, got.dtype);
      const double error = allowed(operation, expected) * epsilon_of(got.dtype);
      const bool may_flush = error > 0 && expected != 0 && std::abs(expected) < least;
      const double bound = may_flush ? least : error * std::abs(expected);
      ASSERT_TRUE(got.values[i] == expected || std::abs(got.values[i] - expected) < bound ||
                  (std::isnan(got.values[i]) && std::isnan(expected)))
          << "operation " << operation << " of " << inputs_.arrays[captured_name(0)].values[place[kRow]]
          << " and " << inputs_.arrays[captured_name(1)].values[place[kHead]] << " gives " << got.values[i]
          << ", not " << expected << ", in type " << got.dtype;
    }
  }

  Inputs inputs_;
};

constexpr std::initializer_list<int64_t> kElementary = {
    HEEDFUL_OP_EXP,   HEEDFUL_OP_EXP2, HEEDFUL_OP_EXPM1, HEEDFUL_OP_LOG, HEEDFUL_OP_LOG2,
    HEEDFUL_OP_LOG1P, HEEDFUL_OP_SQRT, HEEDFUL_OP_TANH,  HEEDFUL_OP_SIN, HEEDFUL_OP_COS,
    HEEDFUL_OP_ATAN,  HEEDFUL_OP_ERF,  HEEDFUL_OP_LOG10};

TEST_P(EachIsa, InterpretsUnusualNumbers) {
  const std::vector<double> numbers = {0,        1e-6, -0.25, 0.5,       1,          -1,
                                       1.5,      -2.5, 3,     60,        -60,        8388607.5,
                                       -8388609, 1e12, -1000, kInfinity, -kInfinity, kNan};
  for (const char* dtype : {"fp32", "fp64"}) {
    for (const heedful_dtype stored : {HEEDFUL_FLOAT16, HEEDFUL_FLOAT32}) {
      Operands(dtype, stored, numbers).expect_close(kElementary);
      Operands(dtype, stored, numbers, numbers)
          .expect_close({HEEDFUL_OP_TO_BOOL, HEEDFUL_OP_TO_INTEGER, HEEDFUL_OP_NEGATE, HEEDFUL_OP_ABS,
                         HEEDFUL_OP_FLOOR, HEEDFUL_OP_ROUND, HEEDFUL_OP_DIVIDE, HEEDFUL_OP_POWER,
                         HEEDFUL_OP_MINIMUM, HEEDFUL_OP_MAXIMUM, HEEDFUL_OP_EQUAL, HEEDFUL_OP_NOT_EQUAL,
                         HEEDFUL_OP_LESS, HEEDFUL_OP_LESS_EQUAL});
    }
  }
}

TEST_P(EachIsa, HasElementaryFunctionsForEveryMagnitude) {
  // Just below an overflow, at it, and where a sine nearly vanishes.
  std::vector<double> numbers = {127.75, 128, std::numbers::pi, 161 * std::numbers::pi / 2};
  for (int step = -149 * 8; step < 128 * 8; step += std::abs(step) < 80 ? 1 : 7) {
    numbers.push_back(std::exp2(step / 8.0));
    numbers.push_back(-std::exp2((step + 0.3) / 8));
  }
  Operands("fp32", HEEDFUL_FLOAT32, numbers).expect_close(kElementary);
  Operands("fp32", HEEDFUL_FLOAT32, numbers, {0.7, -1.5, 2.5, -3, 40.1})
      .expect_close({HEEDFUL_OP_POWER, HEEDFUL_OP_TO_INTEGER});
}

// A floor or a comparison that makes buckets would show the least error.
TEST_P(EachIsa, IsExactAtWholePowers) {
  std::vector<double> exponents, powers;
  for (int n = -126; n < 128; ++n) {
    exponents.push_back(n);
    powers.push_back(std::ldexp(1, n));
  }
  Operands("fp32", HEEDFUL_FLOAT32, exponents).expect_exact(HEEDFUL_OP_EXP2);
  Operands("fp32", HEEDFUL_FLOAT32, powers).expect_exact(HEEDFUL_OP_LOG2);
  Operands("fp32", HEEDFUL_FLOAT32, powers).expect_exact(HEEDFUL_OP_LOG);
  Operands("fp32", HEEDFUL_FLOAT32, {3, 10, -5}, {0, 1, 2, 3, 7, 10}).expect_exact(HEEDFUL_OP_POWER);
  // Whole exponents alone, and beside others. The last is too large to be done by squaring.
  const std::vector<double> bases = {0.5, -2, 10, 0.9999, 1.0000001, 0, -0.0, kInfinity, kNan};
  Operands("fp32", HEEDFUL_FLOAT32, bases, {-126, -3, -2, 0, 5, 24, 126, 1000, 1 << 20, 3 << 20})
      .expect_exact(HEEDFUL_OP_POWER);
  Operands("fp32", HEEDFUL_FLOAT32, {4, 0.25, 100}, {-2, 0.5, 3, 1.5, -1}).expect_exact(HEEDFUL_OP_POWER);
  std::vector<double> tens;
  for (int n = -37; n <= 38; ++n) tens.push_back(std::pow(10, n));
  Operands("fp32", HEEDFUL_FLOAT32, tens).expect_exact(HEEDFUL_OP_LOG10);
  std::vector<double> fourth_powers;
  for (int n = 1; n <= 25; ++n) fourth_powers.push_back(n * n * n * n);
  Operands("fp32", HEEDFUL_FLOAT32, fourth_powers, {0.25, 0.75, 1.25}).expect_exact(HEEDFUL_OP_POWER);
  Operands("fp32", HEEDFUL_FLOAT32, {0}).expect_exact(HEEDFUL_OP_COS);
}

TEST_P(EachIsa, InterpretsUnusualIntegers) {
  const std::vector<double> narrow = {0,         1,        -1, 7, -7, 31, 32, 64, 65536, (1 << 24) + 1,
                                      INT32_MAX, INT32_MIN};
  const std::vector<double> wide = {0, 3, -1, -7, 0x1p45 - 5, -0x1p44 - 1, 0x1p52 + 1, -0x1p53 + 1, 0x1p60};
  for (const char* dtype : {"fp32", "fp64"}) {
    for (const heedful_dtype stored : {HEEDFUL_INT32, HEEDFUL_INT64}) {
      Operands operands(dtype, stored, narrow, narrow);
      operands.expect_close({HEEDFUL_OP_NEGATE, HEEDFUL_OP_ABS, HEEDFUL_OP_NOT, HEEDFUL_OP_ADD,
                             HEEDFUL_OP_SUBTRACT, HEEDFUL_OP_MULTIPLY, HEEDFUL_OP_FLOOR_DIVIDE,
                             HEEDFUL_OP_REMAINDER, HEEDFUL_OP_SHIFT_LEFT, HEEDFUL_OP_SHIFT_RIGHT,
                             HEEDFUL_OP_MINIMUM, HEEDFUL_OP_XOR, HEEDFUL_OP_LESS});
      for (const int64_t divisor :
           std::initializer_list<int64_t>{1, 8, 7, -8, int64_t{1} << 31, int64_t{1} << 40}) {
        operands.expect_exact(HEEDFUL_OP_FLOOR_DIVIDE, divisor);
        operands.expect_exact(HEEDFUL_OP_REMAINDER, divisor);
      }
    }
    Operands(dtype, HEEDFUL_INT64, wide, wide).expect_close({HEEDFUL_OP_FLOOR_DIVIDE, HEEDFUL_OP_REMAINDER});
  }
}

}  // namespace
}  // namespace harness
