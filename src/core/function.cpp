// From the steps of the C ABI to a Function.
#include "core/function.h"

#include <algorithm>
#include <bit>

#include "core/arguments.h"
#include "core/function_builder.h"

namespace heedful {
namespace {

struct Form {
  const char* name;
  int operands;
};
#define HEEDFUL_ROW(name, operands) Form{#name, operands},
constexpr std::array kOperations = {HEEDFUL_OPERATIONS(HEEDFUL_ROW)};
#undef HEEDFUL_ROW

// The operations that become one node, once their operands are promoted to a type from `least` to `most`.
struct Plain {
  int64_t operation;
  Op op;
  ValueType least;
  ValueType most = ValueType::kReal;
};
using enum ValueType;
constexpr std::array kPlain = std::to_array<Plain>({
    {HEEDFUL_OP_STOP_GRADIENT, Op::kStopGradient, kBool},
    {HEEDFUL_OP_NEGATE, Op::kNegate, kInteger},
    {HEEDFUL_OP_ABS, Op::kAbs, kInteger},
    {HEEDFUL_OP_NOT, Op::kNot, kBool, kInteger},
    {HEEDFUL_OP_FLOOR, Op::kFloor, kReal},
    {HEEDFUL_OP_ROUND, Op::kRound, kReal},
    {HEEDFUL_OP_EXP, Op::kExp, kReal},
    {HEEDFUL_OP_EXP2, Op::kExp2, kReal},
    {HEEDFUL_OP_EXPM1, Op::kExpm1, kReal},
    {HEEDFUL_OP_LOG, Op::kLog, kReal},
    {HEEDFUL_OP_LOG2, Op::kLog2, kReal},
    {HEEDFUL_OP_LOG10, Op::kLog10, kReal},
    {HEEDFUL_OP_LOG1P, Op::kLog1p, kReal},
    {HEEDFUL_OP_SQRT, Op::kSqrt, kReal},
    {HEEDFUL_OP_TANH, Op::kTanh, kReal},
    {HEEDFUL_OP_SIN, Op::kSin, kReal},
    {HEEDFUL_OP_COS, Op::kCos, kReal},
    {HEEDFUL_OP_ATAN, Op::kAtan, kReal},
    {HEEDFUL_OP_ERF, Op::kErf, kReal},
    {HEEDFUL_OP_ADD, Op::kAdd, kInteger},
    {HEEDFUL_OP_SUBTRACT, Op::kSubtract, kInteger},
    {HEEDFUL_OP_MULTIPLY, Op::kMultiply, kInteger},
    {HEEDFUL_OP_DIVIDE, Op::kDivide, kReal},
    {HEEDFUL_OP_FLOOR_DIVIDE, Op::kFloorDivide, kInteger},
    {HEEDFUL_OP_REMAINDER, Op::kRemainder, kInteger},
    {HEEDFUL_OP_POWER, Op::kPower, kReal},
    {HEEDFUL_OP_MINIMUM, Op::kMinimum, kInteger},
    {HEEDFUL_OP_MAXIMUM, Op::kMaximum, kInteger},
    {HEEDFUL_OP_AND, Op::kAnd, kBool, kInteger},
    {HEEDFUL_OP_OR, Op::kOr, kBool, kInteger},
    {HEEDFUL_OP_XOR, Op::kXor, kBool, kInteger},
    {HEEDFUL_OP_SHIFT_LEFT, Op::kShiftLeft, kInteger, kInteger},
    {HEEDFUL_OP_SHIFT_RIGHT, Op::kShiftRight, kInteger, kInteger},
    {HEEDFUL_OP_EQUAL, Op::kEqual, kInteger},
    {HEEDFUL_OP_NOT_EQUAL, Op::kNotEqual, kInteger},
    {HEEDFUL_OP_LESS, Op::kLess, kInteger},
    {HEEDFUL_OP_LESS_EQUAL, Op::kLessEqual, kInteger},
});

const char* name_of(const Signature& signature) { return signature.is_mask ? "mask_mod" : "score_mod"; }

double softcap_of(const Function& function) {
  const auto operand = [&](const Node& node, int n) { return function.nodes[node.operands[n]]; };
  const Node& product = function.nodes[function.result];
  if (product.op != Op::kMultiply) return 0;
  const int cap = operand(product, 0).op == Op::kConstant ? 0 : 1;
  const Node tanh = operand(product, 1 - cap);
  if (operand(product, cap).op != Op::kConstant || tanh.op != Op::kTanh) return 0;
  const Node quotient = operand(tanh, 0);
  const bool is_cap = quotient.op == Op::kDivide && operand(quotient, 0).op == Op::kScore &&
                      quotient.operands[1] == product.operands[cap];
  return is_cap ? std::bit_cast<double>(operand(product, cap).constant) : 0;
}

class Reader {
 public:
  Reader(std::span<const heedful_step> steps, Function& function) : function_(function), builder_(function) {
    for (const heedful_step& step : steps) values_.push_back(read(step));
    const Value& last = values_.back();
    if (last.node == kNoNode) refuse(name(), " gives a tensor with axes left, but must give a value");
    if (function.signature.is_mask) {
      if (builder_[last.node].type != kBool) refuse("mask_mod gives a number, but must give a bool");
      function.result = last.node;
      if (function.signature.takes_band) take_out_band(function, builder_);
    } else {
      function.result = builder_.cast(last.node, kReal);
      function.softcap = softcap_of(function);
      differentiate(function, builder_);
    }
  }

 private:
  // Without a node, it is a tensor that has axes left.
  struct Value {
    int32_t node = kNoNode;
    FunctionBuilder::Address address = {};
  };

  const char* name() const { return name_of(function_.signature); }

  template <class... Pieces>
  [[noreturn]] void refuse_step(const Pieces&... pieces) const {
    refuse("step ", values_.size(), " of ", name(), ", ", operation_, ", ", pieces...);
  }

  void check_fields(const heedful_step& step) {
    if (step.operation < 0 || step.operation >= HEEDFUL_OP_COUNT) {
      refuse("step ", values_.size(), " of ", name(), " has the unknown operation ", step.operation);
    }
    const auto [operation, operands] = kOperations[step.operation];
    operation_ = operation;
    const bool has_constant = step.operation >= HEEDFUL_OP_BOOL && step.operation <= HEEDFUL_OP_TENSOR;
    for (int n = 0; const int64_t field : {step.a, step.b, step.c}) {
      if (n < operands && (field < 0 || field >= std::ssize(values_))) {
        refuse_step("has the operand ", field, ", which is no earlier step");
      }
      if (n++ >= (has_constant ? 1 : operands) && field != 0) refuse_step("must have 0 in unused fields");
    }
  }

  int32_t operand(int64_t step) const {
    if (values_[step].node == kNoNode) refuse_step("needs a value, but step ", step, " has axes left");
    return values_[step].node;
  }

  Value index(Op op, uint8_t depends) {
    // A tile may overhang its sequence.
    const double most = function_.signature.is_short ? 2 * Signature::kShort - 1 : INT32_MAX;
    return {builder_.leaf(op, kInteger, depends, {0, most})};
  }

  Value at(const FunctionBuilder::Address& address) {
    const bool is_element = address.axes_taken == function_.signature.tensors[address.tensor].rank;
    return {is_element ? builder_.load(address) : kNoNode, address};
  }

  int32_t plain(const heedful_step& step) {
    const Plain& row = *std::ranges::find(kPlain, step.operation, &Plain::operation);
    const int32_t a = operand(step.a);
    const int32_t b = kOperations[step.operation].operands == 2 ? operand(step.b) : kNoNode;
    const ValueType type = std::max(builder_[a].type, builder_[b == kNoNode ? a : b].type);
    if (type > row.most) refuse_step("takes bools and integers, not reals");
    if ((row.op == Op::kFloor || row.op == Op::kRound) && type != kReal) return a;
    if ((row.op == Op::kFloorDivide || row.op == Op::kRemainder) && type == kReal) {
      const int32_t quotient = builder_.apply(Op::kFloor, kReal, builder_.apply(Op::kDivide, kReal, a, b));
      if (row.op == Op::kFloorDivide) return quotient;
      return builder_.apply(Op::kSubtract, kReal, a, builder_.apply(Op::kMultiply, kReal, quotient, b));
    }
    return builder_.apply(row.op, row.least, a, b);
  }

  Value read(const heedful_step& step) {
    check_fields(step);
    switch (step.operation) {
      case HEEDFUL_OP_SCORE:
        if (function_.signature.is_mask) refuse_step("is for score_mod alone");
        return {builder_.leaf(Op::kScore, kReal, kOnScore, {})};
      case HEEDFUL_OP_BATCH:
        return index(Op::kBatch, kOnBatch);
      case HEEDFUL_OP_HEAD:
        return index(Op::kHead, kOnHead);
      case HEEDFUL_OP_QUERY:
        return index(Op::kQuery, kOnQuery);
      case HEEDFUL_OP_KEY:
        return index(Op::kKey, kOnKey);
      case HEEDFUL_OP_BOOL:
        if (step.a != 0 && step.a != 1) refuse_step("is ", step.a, ", but must be 0 or 1");
        return {builder_.integer(step.a, kBool)};
      case HEEDFUL_OP_INTEGER:
        return {builder_.integer(step.a)};
      case HEEDFUL_OP_REAL:
        return {builder_.real(std::bit_cast<double>(step.a))};
      case HEEDFUL_OP_TENSOR:
        if (step.a < 0 || step.a >= std::ssize(function_.signature.tensors)) {
          refuse_step("names tensor ", step.a, ", but ", function_.signature.tensors.size(), " are captured");
        }
        return at({.tensor = static_cast<int32_t>(step.a)});
      case HEEDFUL_OP_INDEX:
        if (values_[step.a].node != kNoNode)
          refuse_step("needs a tensor, but step ", step.a, " has no axis left");
        if (builder_[operand(step.b)].type != kInteger) refuse_step("needs an integer as its index");
        return at(builder_.indexed(values_[step.a].address, operand(step.b)));
      case HEEDFUL_OP_TO_BOOL:
      case HEEDFUL_OP_TO_INTEGER:
      case HEEDFUL_OP_TO_REAL:
        return {builder_.cast(operand(step.a), static_cast<ValueType>(step.operation - HEEDFUL_OP_TO_BOOL))};
      case HEEDFUL_OP_WHERE:
        return {builder_.where(operand(step.a), operand(step.b), operand(step.c))};
      default:
        return {plain(step)};
    }
  }

  Function& function_;
  FunctionBuilder builder_;
  std::vector<Value> values_;
  const char* operation_ = "";
};

}  // namespace

std::vector<int32_t> Function::needed_for(std::span<const int32_t> outputs,
                                          const OperandsOf& operands_of) const {
  std::vector<bool> needed(nodes.size());
  const auto need = [&](std::span<const int32_t> some) {
    for (const int32_t node : some) {
      if (node != kNoNode) needed[node] = true;
    }
  };
  need(outputs);
  std::vector<int32_t> order;
  for (auto node = static_cast<int32_t>(nodes.size()) - 1; node >= 0; --node) {
    if (!needed[node]) continue;
    need(operands_of ? operands_of(node) : nodes[node].operands);
    order.push_back(node);
  }
  std::ranges::reverse(order);
  return order;
}

std::shared_ptr<const Function> checked_function(const heedful_function& source, const Signature& signature) {
  if (source.count == 0) return nullptr;
  if (source.count < 0 || source.count > HEEDFUL_MAX_STEPS) {
    refuse(name_of(signature), " has ", source.count, " steps, but may have at most ", HEEDFUL_MAX_STEPS);
  }
  if (source.steps == nullptr) refuse(name_of(signature), " has steps, so they must not be NULL");
  const std::span steps(source.steps, source.count);

  // Each thread remembers for itself, which needs no lock.
  constexpr size_t kMostRemembered = 256;
  thread_local std::multimap<std::string, std::shared_ptr<const Function>, std::less<>> remembered;
  const std::string_view bytes(reinterpret_cast<const char*>(steps.data()), steps.size_bytes());
  for (auto [entry, end] = remembered.equal_range(bytes); entry != end; ++entry) {
    if (entry->second->signature == signature) return entry->second;
  }
  auto function = std::make_shared<Function>();
  function->signature = signature;
  const Reader reader(steps, *function);
  if (remembered.size() == kMostRemembered) remembered.clear();
  remembered.emplace(bytes, function);
  return function;
}

}  // namespace heedful
