// Writes a score_mod or a mask_mod with C++'s operators. function.h has the operations and their types.
//
//   using E = heedful::Expression;
//   options.score_mod = E::score() + E::captured(0)[E::head()] * abs(E::query() - E::key());
#pragma once

#include <array>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <map>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "heedful/function.h"

namespace heedful {
inline namespace v2 {

// As in Python, `/` gives a real and `%` has the divisor's sign. By default it is no function.
class Expression {
 public:
  Expression() = default;
  explicit Expression(std::vector<heedful_step> steps) : steps_(std::move(steps)) {}

  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Expression(Number value) {  // NOLINT(*-explicit-*): so that a number can be an operand
    if constexpr (std::is_floating_point_v<Number>) {
      const auto real = static_cast<double>(value);
      int64_t bits = 0;
      std::memcpy(&bits, &real, sizeof bits);
      *this = leaf(HEEDFUL_OP_REAL, bits);
    } else {
      *this = leaf(std::is_same_v<Number, bool> ? HEEDFUL_OP_BOOL : HEEDFUL_OP_INTEGER,
                   static_cast<int64_t>(value));
    }
  }

  static Expression score() { return leaf(HEEDFUL_OP_SCORE); }
  static Expression batch() { return leaf(HEEDFUL_OP_BATCH); }
  static Expression head() { return leaf(HEEDFUL_OP_HEAD); }
  static Expression query() { return leaf(HEEDFUL_OP_QUERY); }
  static Expression key() { return leaf(HEEDFUL_OP_KEY); }
  static Expression captured(int64_t number) { return leaf(HEEDFUL_OP_TENSOR, number); }

  const std::vector<heedful_step>& steps() const { return steps_; }

  Expression operator[](const Expression& index) const { return of(HEEDFUL_OP_INDEX, {this, &index}); }

  // clang-format off
#define HEEDFUL_UNARY(function, name) \
  friend Expression function(const Expression& a) { return of(HEEDFUL_OP_##name, {&a}); }
#define HEEDFUL_BINARY(function, name) \
  friend Expression function(const Expression& a, const Expression& b) { return of(HEEDFUL_OP_##name, {&a, &b}); }
  HEEDFUL_UNARY(to_bool, TO_BOOL) HEEDFUL_UNARY(to_integer, TO_INTEGER) HEEDFUL_UNARY(to_real, TO_REAL)
  HEEDFUL_UNARY(stop_gradient, STOP_GRADIENT) HEEDFUL_UNARY(operator-, NEGATE) HEEDFUL_UNARY(abs, ABS)
  HEEDFUL_UNARY(operator~, NOT) HEEDFUL_UNARY(floor, FLOOR) HEEDFUL_UNARY(rint, ROUND)
  HEEDFUL_UNARY(exp, EXP) HEEDFUL_UNARY(exp2, EXP2) HEEDFUL_UNARY(expm1, EXPM1)
  HEEDFUL_UNARY(log, LOG) HEEDFUL_UNARY(log2, LOG2) HEEDFUL_UNARY(log1p, LOG1P) HEEDFUL_UNARY(sqrt, SQRT)
  HEEDFUL_UNARY(tanh, TANH) HEEDFUL_UNARY(sin, SIN) HEEDFUL_UNARY(cos, COS) HEEDFUL_UNARY(atan, ATAN)
  HEEDFUL_UNARY(erf, ERF) HEEDFUL_UNARY(log10, LOG10)
  HEEDFUL_BINARY(operator+, ADD) HEEDFUL_BINARY(operator-, SUBTRACT) HEEDFUL_BINARY(operator*, MULTIPLY)
  HEEDFUL_BINARY(operator/, DIVIDE) HEEDFUL_BINARY(floor_divide, FLOOR_DIVIDE)
  HEEDFUL_BINARY(operator%, REMAINDER) HEEDFUL_BINARY(pow, POWER)
  HEEDFUL_BINARY(minimum, MINIMUM) HEEDFUL_BINARY(maximum, MAXIMUM)
  HEEDFUL_BINARY(operator&, AND) HEEDFUL_BINARY(operator|, OR) HEEDFUL_BINARY(operator^, XOR)
  HEEDFUL_BINARY(operator<<, SHIFT_LEFT) HEEDFUL_BINARY(operator>>, SHIFT_RIGHT)
  HEEDFUL_BINARY(operator==, EQUAL) HEEDFUL_BINARY(operator!=, NOT_EQUAL)
  HEEDFUL_BINARY(operator<, LESS) HEEDFUL_BINARY(operator<=, LESS_EQUAL)
#undef HEEDFUL_UNARY
#undef HEEDFUL_BINARY
  friend Expression operator>(const Expression& a, const Expression& b) { return b < a; }
  // clang-format on
  friend Expression operator>=(const Expression& a, const Expression& b) { return b <= a; }
  friend Expression where(const Expression& condition, const Expression& a, const Expression& b) {
    return of(HEEDFUL_OP_WHERE, {&condition, &a, &b});
  }

 private:
  static Expression leaf(int64_t operation, int64_t constant = 0) {
    return Expression(std::vector<heedful_step>{{operation, constant, 0, 0}});
  }

  static size_t operand_count(int64_t operation) {
#define HEEDFUL_COUNT(name, operands) size_t{operands},
    constexpr std::array kCounts = {HEEDFUL_OPERATIONS(HEEDFUL_COUNT)};
#undef HEEDFUL_COUNT
    return kCounts.at(static_cast<size_t>(operation));
  }

  // Joins the operands' steps, with none twice.
  static Expression of(int64_t operation, std::initializer_list<const Expression*> operands) {
    Expression joined;
    std::map<std::array<int64_t, 4>, int64_t> known;
    std::vector<int64_t> results;
    for (const Expression* operand : operands) {
      if (operand->steps_.empty()) throw std::invalid_argument("an operand is an Expression with no steps");
      std::vector<int64_t> places;
      for (const heedful_step& step : operand->steps_) {
        std::array<int64_t, 4> moved = {step.operation, step.a, step.b, step.c};
        for (size_t n = 1; n <= operand_count(step.operation); ++n) {
          moved[n] = places.at(static_cast<size_t>(moved[n]));
        }
        const auto [entry, is_new] = known.try_emplace(moved, static_cast<int64_t>(known.size()));
        if (is_new) joined.steps_.push_back({moved[0], moved[1], moved[2], moved[3]});
        places.push_back(entry->second);
      }
      results.push_back(places.back());
    }
    results.resize(3);
    joined.steps_.push_back({operation, results[0], results[1], results[2]});
    return joined;
  }

  std::vector<heedful_step> steps_;
};

}  // namespace v2
}  // namespace heedful
