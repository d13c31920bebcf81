#include "harness/evaluate.h"

#include <algorithm>
#include <new>
#include <numbers>
#include <stdexcept>

#include "harness/functions.h"
#include "harness/number.h"

namespace harness {
namespace {

using Type = Evaluation::Type;
using Value = Evaluation::Value;

Value integer(int64_t x, Type type = Type::kInteger) { return {type, x, static_cast<double>(x)}; }
Value boolean(bool x) { return integer(x ? 1 : 0, Type::kBool); }
Value real(double x) { return {Type::kReal, 0, x}; }

// The chain rule. An operand that stands still adds nothing, whatever its partial derivative.
Value real(double x, const Value& a, double by_a, const Value& b = {}, double by_b = 0) {
  Value y = real(x);
  for (size_t n = 0; n < y.tangent.size(); ++n) {
    y.tangent[n] =
        (a.tangent[n] != 0 ? by_a * a.tangent[n] : 0) + (b.tangent[n] != 0 ? by_b * b.tangent[n] : 0);
  }
  return y;
}

Value of_real(int64_t operation, const Value& a) {
  using std::numbers::ln2;
  const double x = a.real;
  switch (operation) {
    case HEEDFUL_OP_TO_REAL:
      return real(x, a, 1);
    case HEEDFUL_OP_NEGATE:
      return real(-x, a, -1);
    case HEEDFUL_OP_ABS:
      return real(std::abs(x), a, x == 0 ? 0 : std::copysign(1, x));
    case HEEDFUL_OP_FLOOR:
      return real(std::floor(x));
    case HEEDFUL_OP_ROUND:
      return real(std::nearbyint(x));
    case HEEDFUL_OP_EXP:
      return real(std::exp(x), a, std::exp(x));
    case HEEDFUL_OP_EXP2:
      return real(std::exp2(x), a, std::exp2(x) * ln2);
    case HEEDFUL_OP_EXPM1:
      return real(std::expm1(x), a, std::exp(x));
    case HEEDFUL_OP_LOG:
      return real(std::log(x), a, 1 / x);
    case HEEDFUL_OP_LOG10:
      return real(std::log10(x), a, 1 / (x * std::numbers::ln10));
    case HEEDFUL_OP_LOG2:
      return real(std::log2(x), a, 1 / (x * ln2));
    case HEEDFUL_OP_LOG1P:
      return real(std::log1p(x), a, 1 / (1 + x));
    case HEEDFUL_OP_SQRT:
      return real(std::sqrt(x), a, 0.5 / std::sqrt(x));
    case HEEDFUL_OP_TANH: {
      const double y = std::tanh(x);
      return real(y, a, 1 - y * y);
    }
    case HEEDFUL_OP_SIN:
      return real(std::sin(x), a, std::cos(x));
    case HEEDFUL_OP_COS:
      return real(std::cos(x), a, -std::sin(x));
    case HEEDFUL_OP_ATAN:
      return real(std::atan(x), a, 1 / (1 + x * x));
    default:
      return real(std::erf(x), a, 2 * std::numbers::inv_sqrtpi * std::exp(-x * x));
  }
}

Value of_one(int64_t operation, const Value& a) {
  const bool is_real = a.type == Type::kReal;
  if (operation == HEEDFUL_OP_TO_BOOL) return boolean(a.real != 0);
  if (operation == HEEDFUL_OP_TO_INTEGER) {
    if (!is_real) return integer(a.integer);
    return integer(std::isnan(a.real) ? 0 : static_cast<int64_t>(std::clamp(a.real, -0x1p62, 0x1p62)));
  }
  if (operation == HEEDFUL_OP_STOP_GRADIENT) return is_real ? real(a.real) : a;
  if (operation == HEEDFUL_OP_NOT)
    return a.type == Type::kBool ? boolean(a.integer == 0) : integer(~a.integer);
  if (!is_real && operation == HEEDFUL_OP_NEGATE) return integer(-a.integer);
  if (!is_real && operation == HEEDFUL_OP_ABS) return integer(std::abs(a.integer));
  if (!is_real && (operation == HEEDFUL_OP_FLOOR || operation == HEEDFUL_OP_ROUND)) return a;
  return of_real(operation, a);
}

template <class Number>
Value compared(int64_t operation, Number x, Number y) {
  if (operation == HEEDFUL_OP_EQUAL) return boolean(x == y);
  if (operation == HEEDFUL_OP_NOT_EQUAL) return boolean(x != y);
  return boolean(operation == HEEDFUL_OP_LESS ? x < y : x <= y);
}

Value of_reals(int64_t operation, const Value& a, const Value& b) {
  const double x = a.real;
  const double y = b.real;
  const double share_of_greater = x == y ? 0.5 : static_cast<double>(x > y);
  switch (operation) {
    case HEEDFUL_OP_ADD:
      return real(x + y, a, 1, b, 1);
    case HEEDFUL_OP_SUBTRACT:
      return real(x - y, a, 1, b, -1);
    case HEEDFUL_OP_MULTIPLY:
      return real(x * y, a, y, b, x);
    case HEEDFUL_OP_DIVIDE:
      return real(x / y, a, 1 / y, b, -x / (y * y));
    case HEEDFUL_OP_FLOOR_DIVIDE:
      return real(std::floor(x / y));
    case HEEDFUL_OP_REMAINDER:
      return real(x - std::floor(x / y) * y, a, 1, b, -std::floor(x / y));
    case HEEDFUL_OP_POWER:
      return real(std::pow(x, y), a, y * std::pow(x, y - 1), b, std::pow(x, y) * std::log(x));
    case HEEDFUL_OP_MINIMUM:
      return real(std::isnan(y) ? y : std::min(x, y), a, 1 - share_of_greater, b, share_of_greater);
    case HEEDFUL_OP_MAXIMUM:
      return real(std::isnan(y) ? y : std::max(x, y), a, share_of_greater, b, 1 - share_of_greater);
    default:
      return compared(operation, x, y);
  }
}

Value of_integers(int64_t operation, int64_t x, int64_t y, Type type) {
  const auto remainder = [&] { return y == 0 ? 0 : (x % y + y) % y; };
  switch (operation) {
    case HEEDFUL_OP_ADD:
      return integer(x + y);
    case HEEDFUL_OP_SUBTRACT:
      return integer(x - y);
    case HEEDFUL_OP_MULTIPLY:
      return integer(x * y);
    case HEEDFUL_OP_FLOOR_DIVIDE:
      return integer(y == 0 ? 0 : (x - remainder()) / y);
    case HEEDFUL_OP_REMAINDER:
      return integer(remainder());
    case HEEDFUL_OP_MINIMUM:
      return integer(std::min(x, y));
    case HEEDFUL_OP_MAXIMUM:
      return integer(std::max(x, y));
    case HEEDFUL_OP_AND:
      return integer(x & y, type);
    case HEEDFUL_OP_OR:
      return integer(x | y, type);
    case HEEDFUL_OP_XOR:
      return integer(x ^ y, type);
    case HEEDFUL_OP_SHIFT_LEFT:
      return integer(y < 0 || y > 63 ? 0 : x << y);
    case HEEDFUL_OP_SHIFT_RIGHT:
      return integer(y < 0 || y > 63 ? -static_cast<int64_t>(x < 0) : x >> y);
    default:
      return compared(operation, x, y);
  }
}

}  // namespace

Evaluation::Evaluation(const Inputs& inputs, const Steps& steps, heedful_dtype precision)
    : steps_(steps), precision_(precision), values_(steps.size()) {
  for (int64_t n = 0; n < captured_count(inputs); ++n) tensors_.push_back(&inputs[captured_name(n)]);
}

const Value& Evaluation::operator()(const Index& at, double score) {
  loads_.clear();
  for (size_t n = 0; n < steps_.size(); ++n) {
    Value& value =
        *new (&values_[n]) Value(evaluate(steps_[n], at, score));  // a copy took as long as the step
    if (value.type == Type::kReal) value.real = rounded(value.real, precision_);
  }
  return values_.back();
}

// The tensor itself, while it has axes left.
Value Evaluation::element_of(const Value& tensor) {
  const Array& array = *tensors_[tensor.tensor];
  if (tensor.axes_taken < array.axes.size()) return tensor;
  const double x = array.values[tensor.integer];
  if (array.dtype == HEEDFUL_BOOL) return boolean(x != 0);
  if (array.dtype == HEEDFUL_INT32 || array.dtype == HEEDFUL_INT64) return integer(static_cast<int64_t>(x));
  if (loads_.size() == kMostRealLoads) throw std::invalid_argument("a function loads too many reals");
  loads_.push_back({tensor.tensor, static_cast<size_t>(tensor.integer)});
  Value value = real(x);
  value.tangent[loads_.size()] = 1;
  return value;
}

Value Evaluation::evaluate(const heedful_step& step, const Index& at, double score) {
  switch (step.operation) {
    case HEEDFUL_OP_SCORE:
      return {Type::kReal, 0, score, {1}};
    case HEEDFUL_OP_BATCH:
      return integer(at[kInner]);
    case HEEDFUL_OP_HEAD:
      return integer(at[kHead]);
    case HEEDFUL_OP_QUERY:
      return integer(at[kRow]);
    case HEEDFUL_OP_KEY:
      return integer(at[kColumn]);
    case HEEDFUL_OP_BOOL:
      return boolean(step.a != 0);
    case HEEDFUL_OP_INTEGER:
      return integer(step.a);
    case HEEDFUL_OP_REAL:
      return real(std::bit_cast<double>(step.a));
    case HEEDFUL_OP_TENSOR:
      return element_of({.type = Type::kTensor, .tensor = step.a});
    case HEEDFUL_OP_INDEX: {
      Value tensor = values_[step.a];
      const int64_t size = tensors_[tensor.tensor]->sizes[tensor.axes_taken++];
      const int64_t index = values_[step.b].integer;
      tensor.integer =
          tensor.integer * size + std::clamp<int64_t>(index < 0 ? index + size : index, 0, size - 1);
      return element_of(tensor);
    }
    case HEEDFUL_OP_WHERE: {
      Value chosen = values_[values_[step.a].real != 0 ? step.b : step.c];
      chosen.type = std::max(values_[step.b].type, values_[step.c].type);
      return chosen;
    }
    default:
      break;
  }
  const Value& a = values_[step.a];
  if (is_unary(step.operation)) return of_one(step.operation, a);
  const Value& b = values_[step.b];
  const Type type = std::max(a.type, b.type);
  const bool in_reals =
      type == Type::kReal || step.operation == HEEDFUL_OP_DIVIDE || step.operation == HEEDFUL_OP_POWER;
  return in_reals ? of_reals(step.operation, a, b) : of_integers(step.operation, a.integer, b.integer, type);
}

}  // namespace harness
