#include "core/function_builder.h"

#include <algorithm>
#include <bit>
#include <cstdlib>

namespace heedful {
namespace {

constexpr Bounds kAnyPosition = {0, INT32_MAX};
constexpr Bounds kAnyInt32 = {INT32_MIN, INT32_MAX};

bool compares(Op op) { return op >= Op::kEqual && op <= Op::kLessEqual; }

std::optional<int32_t> drift_of(const Node& node, const std::vector<Node>& nodes) {
  constexpr int32_t kMost = 1 << 20;
  if (node.op == Op::kScore) return std::nullopt;
  if (node.op == Op::kQuery || node.op == Op::kKey) return 1;
  std::array<int32_t, 3> of{};
  for (size_t n = 0; n < 3 && node.operands[n] != kNoNode; ++n) {
    const std::optional<int32_t> drift = nodes[node.operands[n]].drift;
    if (!drift || std::abs(*drift) > kMost) return std::nullopt;
    of[n] = *drift;
  }
  if (of == std::array<int32_t, 3>{}) return 0;
  if (node.op == Op::kNegate) return -of[0];
  if (node.op == Op::kAdd) return of[0] + of[1];
  if (node.op == Op::kSubtract) return of[0] - of[1];
  const auto cannot_wrap = [&](int n) { return nodes[node.operands[n]].bounds.known(); };
  if (compares(node.op) && of[0] == of[1] && cannot_wrap(0) && cannot_wrap(1)) return 0;
  return std::nullopt;
}

}  // namespace

int32_t FunctionBuilder::add(Node node) {
  const auto next = static_cast<int32_t>(function_.nodes.size());
  const auto [entry, is_new] = known_.try_emplace({node.op, node.type, node.operands, node.constant}, next);
  if (!is_new) return entry->second;
  for (const int32_t operand : node.operands) {
    if (operand != kNoNode) node.depends |= (*this)[operand].depends;
  }
  node.drift = drift_of(node, function_.nodes);
  function_.nodes.push_back(node);
  return next;
}

int32_t FunctionBuilder::derived(Op op, ValueType type, Operands operands) {
  const auto of = [&](int n) { return (*this)[operands[operands[n] == kNoNode ? 0 : n]].bounds; };
  return add(
      {.op = op, .type = type, .operands = operands, .bounds = bounds_of(op, type, of(0), of(1), of(2))});
}

int32_t FunctionBuilder::leaf(Op op, ValueType type, uint8_t depends, Bounds bounds, int64_t constant) {
  return add({.op = op, .type = type, .depends = depends, .constant = constant, .bounds = bounds});
}

int32_t FunctionBuilder::integer(int64_t value, ValueType type) {
  return leaf(Op::kConstant, type, 0, Bounds::of(static_cast<double>(value)), value);
}

int32_t FunctionBuilder::real(double value) {
  return leaf(Op::kConstant, ValueType::kReal, 0, bounds::rounded(ValueType::kReal, Bounds::of(value)),
              std::bit_cast<int64_t>(value));
}

bool FunctionBuilder::is_real(int32_t node, double value) const {
  const Node& n = (*this)[node];
  return n.op == Op::kConstant && n.type == ValueType::kReal && std::bit_cast<double>(n.constant) == value;
}

int32_t FunctionBuilder::cast(int32_t node, ValueType type) {
  const Node from = (*this)[node];
  if (from.type == type) return node;
  if (from.op == Op::kConstant && from.type != ValueType::kReal) {
    if (type == ValueType::kReal) return real(static_cast<double>(from.constant));
    return integer(type == ValueType::kBool ? int64_t{from.constant != 0} : from.constant, type);
  }
  return derived(Op::kCast, type, {node, kNoNode, kNoNode});
}

int32_t FunctionBuilder::apply(Op op, ValueType least, int32_t a, int32_t b) {
  const ValueType type = std::max({least, (*this)[a].type, (*this)[b == kNoNode ? a : b].type});
  a = cast(a, type);
  if (b != kNoNode) b = cast(b, type);
  if (op == Op::kMultiply) {
    if (is_real(a, 1)) return b;
    if (is_real(b, 1)) return a;
    // So that the bounds of a square are not negative.
    if (a == b && function_.signature.is_mask) a = b = derived(Op::kAbs, type, {a, kNoNode, kNoNode});
  }
  return derived(op, compares(op) ? ValueType::kBool : type, {a, b, kNoNode});
}

int32_t FunctionBuilder::where(int32_t condition, int32_t a, int32_t b) {
  const ValueType type = std::max((*this)[a].type, (*this)[b].type);
  return derived(Op::kWhere, type, {cast(condition, ValueType::kBool), cast(a, type), cast(b, type)});
}

FunctionBuilder::Address FunctionBuilder::indexed(Address address, int32_t index) {
  constexpr ValueType kInteger = ValueType::kInteger;
  const std::vector<Signature::Tensor>& tensors = function_.signature.tensors;
  int64_t axis = address.axes_taken++;
  for (int32_t n = 0; n < address.tensor; ++n) axis += tensors[n].rank;
  const Bounds reach = tensors[address.tensor].is_small ? kAnyInt32 : Bounds{};
  const auto combine = [&](Op op, int32_t a, int32_t b) {
    return add({.op = op, .type = kInteger, .operands = {a, b, kNoNode}, .bounds = reach});
  };
  const int32_t position = add({.op = Op::kPosition,
                                .type = kInteger,
                                .operands = {index, kNoNode, kNoNode},
                                .constant = axis,
                                .bounds = kAnyPosition});
  const int32_t step = combine(Op::kMultiply, position, leaf(Op::kStride, kInteger, 0, reach, axis));
  if (address.offset == kNoNode) return {address.tensor, address.axes_taken, step, position};
  const int32_t size = leaf(Op::kSize, kInteger, 0, kAnyPosition, axis);
  address.offset = combine(Op::kAdd, address.offset, step);
  address.element = combine(Op::kAdd, combine(Op::kMultiply, address.element, size), position);
  return address;
}

// It undoes indexed().
std::vector<int32_t> Function::positions_of(const Partial& partial) const {
  std::vector<int32_t> positions(signature.tensors[partial.tensor].rank, partial.element);
  for (auto axis = std::ssize(positions) - 1; axis > 0; --axis) {
    const Node& sum = nodes[positions[axis]];
    positions[axis - 1] = nodes[sum.operands[0]].operands[0];
    positions[axis] = sum.operands[1];
  }
  return positions;
}

int32_t FunctionBuilder::load(Address address) {
  if (address.offset == kNoNode) address.offset = address.element = integer(0);
  Node node{.op = Op::kLoad,
            .type = ValueType::kReal,
            .operands = {address.offset, kNoNode, kNoNode},
            .constant = address.tensor,
            .bounds = {}};
  const DType dtype = function_.signature.tensors[address.tensor].dtype;
  if (dtype == DType::kBool) std::tie(node.type, node.bounds) = std::pair(ValueType::kBool, Bounds{0, 1});
  if (dtype == DType::kInt32) node.bounds = kAnyInt32;
  if (dtype == DType::kInt32 || dtype == DType::kInt64) node.type = ValueType::kInteger;
  const int32_t loaded = add(node);
  elements_[loaded] = address.element;
  return loaded;
}

}  // namespace heedful
