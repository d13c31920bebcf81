// Reverse-mode differentiation of a score function, once for all back ends.
#include <bit>
#include <limits>
#include <numbers>

#include "core/function_builder.h"

namespace heedful {
namespace {

class Differentiator {
 public:
  Differentiator(FunctionBuilder& builder, int32_t result) : b_(builder), adjoints_(result + 1, kNoNode) {
    adjoints_[result] = b_.real(1);
    for (int32_t node = result; node >= 0; --node) {
      if (adjoints_[node] != kNoNode && b_[node].type == ValueType::kReal) pass_back(node);
    }
  }

  // The result's derivative by that node; kNoNode if it does not depend on it.
  int32_t adjoint(int32_t node) const { return adjoints_[node]; }

  int32_t by_score() const {
    for (int32_t node = 0; node < std::ssize(adjoints_); ++node) {
      if (b_[node].op == Op::kScore && adjoints_[node] != kNoNode) return adjoints_[node];
    }
    return b_.real(0);
  }

 private:
  int32_t apply(Op op, int32_t x, int32_t y = kNoNode) { return b_.apply(op, ValueType::kReal, x, y); }
  int32_t times(int32_t x, int32_t y) { return apply(Op::kMultiply, x, y); }
  int32_t times(int32_t x, double y) { return times(x, b_.real(y)); }
  // A constant exponent stays one, since back ends have quicker powers for those.
  int32_t less_one(int32_t x) {
    if (b_[x].op == Op::kConstant) return b_.real(std::bit_cast<double>(b_[x].constant) - 1);
    return apply(Op::kSubtract, x, b_.real(1));
  }
  int32_t over(int32_t x, int32_t y) { return apply(Op::kDivide, x, y); }
  int32_t plus_one(int32_t x) { return apply(Op::kAdd, x, b_.real(1)); }
  int32_t only_if(int32_t condition, int32_t x) { return b_.where(condition, x, b_.real(0)); }
  int32_t unless_zero(int32_t x, int32_t y) { return only_if(apply(Op::kNotEqual, x, b_.real(0)), y); }

  // The share of x in max(x, y), which is that of y in min(x, y). A tie is split, as PyTorch and JAX do.
  int32_t share_of_greater(int32_t x, int32_t y, int32_t g) {
    return b_.where(apply(Op::kLess, y, x), g, only_if(apply(Op::kEqual, x, y), times(g, 0.5)));
  }

  void give(int32_t node, int32_t share) {
    adjoints_[node] = adjoints_[node] == kNoNode ? share : apply(Op::kAdd, adjoints_[node], share);
  }

  // The adjoint of x, where y = op(x) has the adjoint g.
  int32_t through_unary(Op op, int32_t x, int32_t y, int32_t g) {
    switch (op) {
      case Op::kNegate:
        return apply(Op::kNegate, g);
      case Op::kAbs:
        return b_.where(apply(Op::kLess, x, b_.real(0)), apply(Op::kNegate, g), unless_zero(x, g));
      case Op::kExp:
        return times(g, y);
      case Op::kExp2:
        return times(g, times(y, std::numbers::ln2));
      case Op::kExpm1:
        return times(g, plus_one(y));
      case Op::kLog:
        return over(g, x);
      case Op::kLog2:
        return over(g, times(x, std::numbers::ln2));
      case Op::kLog10:
        return over(g, times(x, std::numbers::ln10));
      case Op::kLog1p:
        return over(g, plus_one(x));
      case Op::kSqrt:
        return over(g, times(y, 2.0));
      case Op::kTanh:
        return times(g, apply(Op::kSubtract, b_.real(1), times(y, y)));
      case Op::kSin:
        return times(g, apply(Op::kCos, x));
      case Op::kCos:
        return times(g, apply(Op::kNegate, apply(Op::kSin, x)));
      case Op::kAtan:
        return over(g, plus_one(times(x, x)));
      case Op::kErf:
        return times(g,
                     times(apply(Op::kExp, apply(Op::kNegate, times(x, x))), 2 * std::numbers::inv_sqrtpi));
      default:
        return kNoNode;
    }
  }

  void pass_back(int32_t node) {
    const Op op = b_[node].op;
    const auto [x, y, z] = b_[node].operands;
    const int32_t g = adjoints_[node];
    switch (op) {
      case Op::kAdd:
      case Op::kSubtract:
        give(x, g);
        return give(y, op == Op::kAdd ? g : apply(Op::kNegate, g));
      case Op::kMultiply:
        give(x, times(g, y));
        return give(y, times(g, x));
      case Op::kDivide:
        give(x, over(g, y));
        return give(y, apply(Op::kNegate, times(over(g, y), node)));
      case Op::kPower:
        give(x, unless_zero(y, times(g, times(y, apply(op, x, less_one(y))))));
        return give(y, unless_zero(x, times(g, times(node, apply(Op::kLog, x)))));
      case Op::kMinimum:
      case Op::kMaximum:
        give(op == Op::kMaximum ? x : y, share_of_greater(x, y, g));
        return give(op == Op::kMaximum ? y : x, share_of_greater(y, x, g));
      case Op::kWhere:
        give(y, only_if(x, g));
        return give(z, b_.where(x, b_.real(0), g));
      default:
        if (const int32_t share = through_unary(op, x, node, g); share != kNoNode) give(x, share);
    }
  }

  FunctionBuilder& b_;
  std::vector<int32_t> adjoints_;
};

// Whether f(score + c) = f(score) + c. A derivative of 1 does not prove that, as in score + floor(score).
bool only_adds(const FunctionBuilder& builder, int32_t result) {
  std::vector<bool> adds;
  const auto is_free = [&](int32_t node) { return (builder[node].depends & kOnScore) == 0; };
  const auto adds_or_hides = [&](int32_t node) {
    return adds[node] || builder.is_real(node, -std::numeric_limits<double>::infinity());
  };
  for (int32_t node = 0; node <= result; ++node) {
    const Op op = builder[node].op;
    const auto [x, y, z] = builder[node].operands;
    adds.push_back(op == Op::kScore || ((op == Op::kAdd || op == Op::kSubtract) && adds[x] && is_free(y)) ||
                   (op == Op::kAdd && is_free(x) && adds[y]) ||
                   (op == Op::kWhere && is_free(x) && adds_or_hides(y) && adds_or_hides(z)));
  }
  return adds[result];
}

}  // namespace

void differentiate(Function& function, FunctionBuilder& builder) {
  const Differentiator derivatives(builder, function.result);
  for (int32_t node = 0; node <= function.result; ++node) {
    const int32_t adjoint = derivatives.adjoint(node);
    if (adjoint != kNoNode && builder[node].op == Op::kLoad)
      function.partials.push_back(
          {static_cast<int32_t>(builder[node].constant), builder.element_of(node), adjoint});
  }
  if (only_adds(builder, function.result)) return;
  function.derivative = derivatives.by_score();
  function.curvature = Differentiator(builder, function.derivative).by_score();
}

}  // namespace heedful
