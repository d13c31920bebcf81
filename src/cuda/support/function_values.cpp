#include "cuda/support/function_values.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace heedful::cuda {
namespace {

constexpr int kPieceBytes = 16;
constexpr int kRoughSize = 8;

// Of the reals from kFloor to kErf.
const char* elementary(Op op) {
  constexpr std::array kNames = {"floor", "round", "exp",  "exp2", "expm1", "log",  "log2", "log10",
                                 "log1p", "sqrt",  "tanh", "sin",  "cos",   "atan", "erf"};
  return kNames.at(static_cast<size_t>(op) - static_cast<size_t>(Op::kFloor));
}

const char* infix(Op op) {
  static const std::map<Op, const char*> kSigns = {
      {Op::kAdd, " + "},      {Op::kSubtract, " - "},  {Op::kMultiply, " * "}, {Op::kDivide, " / "},
      {Op::kAnd, " & "},      {Op::kOr, " | "},        {Op::kXor, " ^ "},      {Op::kFloorDivide, " / "},
      {Op::kEqual, " == "},   {Op::kNotEqual, " != "}, {Op::kLess, " < "},     {Op::kLessEqual, " <= "},
      {Op::kRemainder, " % "}};
  return kSigns.at(op);
}

// A load counts for more than its instructions, since the optimiser compares it with all others.
int size_of_code(const Node& node) {
  switch (node.op) {
    case Op::kSin:
    case Op::kCos:
    case Op::kPower:
    case Op::kLog10:
      return 120;
    case Op::kTanh:
      return (node.depends & kOnScore) != 0 ? 4 : 20;
    case Op::kExpm1:
    case Op::kLog:
    case Op::kLog2:
    case Op::kLog1p:
    case Op::kAtan:
    case Op::kErf:
      return 25;
    case Op::kExp:
    case Op::kFloorDivide:
    case Op::kRemainder:
      return 10;
    case Op::kDivide:
      return (node.depends & kOnScore) != 0 ? 2 : 10;
    case Op::kLoad:
      return 6;
    case Op::kMinimum:
    case Op::kMaximum:
      return 3;
    default:
      return node.operands[0] == kNoNode ? 0 : 1;
  }
}

bool has_rough_form(const Function& function, const Node& node) {
  if (node.op == Op::kPower) {
    constexpr double kLargestExponent = 8;
    const Node& exponent = function.nodes[node.operands[1]];
    const auto y = static_cast<float>(std::bit_cast<double>(exponent.constant));
    return exponent.op == Op::kConstant && std::abs(y) < kLargestExponent && y != std::round(y);
  }
  if (node.op == Op::kDivide) return (node.depends & kOnScore) == 0;  // the others have a quicker one still
  return (node.op >= Op::kExp && node.op <= Op::kSqrt) || node.op == Op::kSin || node.op == Op::kCos;
}

}  // namespace

Values::Values(const Function& function) : function_(function) {
  constexpr int kMostWithOwnCopies = 2000;
  find_pieces();
  if (function.signature.has_narrow_inputs && !function.signature.is_mask) find_rough();
  calls_elementary_ = size(std::array{function.result, function.derivative}) > kMostWithOwnCopies;
}

// Lanes read different rows, so each load costs a cycle of the cache for every row, whatever its width.
void Values::find_pieces() {
  std::map<std::array<int64_t, 3>, std::map<int32_t, int32_t>>
      loads;  // by tensor, row and piece; then by place
  for (int32_t index = 0; index <= function_.result; ++index) {
    if (at(index).op != Op::kLoad) continue;
    const Signature::Tensor& tensor = function_.signature.tensors[at(index).constant];
    if (tensor.aligned == 0 || (size_of(tensor.dtype) != 2 && size_of(tensor.dtype) != 4)) continue;
    // See FunctionBuilder::indexed().
    const Node& offset = at(at(index).operands[0]);
    const Node& step = tensor.rank > 1 ? at(offset.operands[1]) : offset;
    const Node& column = at(at(step.operands[0]).operands[0]);
    if (column.op != Op::kConstant || column.constant < 0 || column.constant >= tensor.aligned) continue;
    const int64_t place = column.constant % (kPieceBytes / size_of(tensor.dtype));
    const int32_t row = tensor.rank > 1 ? offset.operands[0] : kNoNode;
    loads[{at(index).constant, row, column.constant - place}][static_cast<int32_t>(place)] = index;
  }
  for (const auto& [key, by_place] : loads) {
    const auto [tensor, row, first] = key;
    if (std::ssize(by_place) * size_of(function_.signature.tensors[tensor].dtype) < kPieceBytes) continue;
    for (const auto& [place, load] : by_place)
      pieces_[load] = {static_cast<int32_t>(row), static_cast<int32_t>(first), place, by_place.at(0)};
  }
}

// What each score works out for itself may be approximated, unless a step function would show the least
// error.
void Values::find_rough() {
  std::vector<bool> is_cut(function_.nodes.size());
  for (auto index = static_cast<int32_t>(is_cut.size()) - 1; index >= 0; --index) {
    const Node& node = at(index);
    if (is_cut[index] || node.type != ValueType::kReal || node.op == Op::kFloor || node.op == Op::kRound) {
      for (const int32_t operand : node.operands) {
        if (operand != kNoNode) is_cut[operand] = true;
      }
    } else if (node.is_mixed() && node.drift != 0 && has_rough_form(function_, node)) {
      rough_.insert(index);
    }
  }
}

std::vector<int32_t> Values::needed_for(std::span<const int32_t> outputs) const {
  return function_.needed_for(outputs, [&](int32_t node) {
    if (given_.contains(node)) return std::array{kNoNode, kNoNode, kNoNode};
    return pieces_.contains(node) ? std::array{pieces_.at(node).row, kNoNode, kNoNode} : at(node).operands;
  });
}

int Values::size(std::span<const int32_t> outputs) const {
  int sum = 0;
  for (const int32_t node : needed_for(outputs)) {
    if (given_.contains(node)) continue;
    const int of_code = rough_.contains(node) ? kRoughSize : size_of_code(at(node));
    sum += pieces_.contains(node) && pieces_.at(node).place > 0 ? 2 : of_code;
  }
  return sum;
}

std::string Values::statements(std::span<const int32_t> outputs) const {
  std::string text;
  std::set<int32_t> read;
  for (const int32_t node : needed_for(outputs)) {
    std::string value;
    if (given_.contains(node)) {
      value = given_.at(node);
    } else if (pieces_.contains(node)) {
      const auto [row, first, place, leader] = pieces_.at(node);
      if (read.insert(leader).second) {
        text += concat("      const math::Piece<DType{",
                       static_cast<int>(function_.signature.tensors[at(node).constant].dtype), "}> p", leader,
                       "(captured, ", at(node).constant, ", ", row == kNoNode ? "0" : name(row), ", ", first,
                       ");\n");
      }
      value = concat("p", leader, "[", place, "]");
    } else {
      value = rough_.contains(node) ? roughly(at(node)) : expression(at(node));
    }
    text +=
        concat("      const auto ", name(node), " = static_cast<", type_of(at(node)), ">(", value, ");\n");
  }
  return text;
}

std::string Values::load(const Node& node, const std::string& offset) const {
  return concat("math::load<DType{", static_cast<int>(function_.signature.tensors[node.constant].dtype),
                "}>(captured, ", node.constant, ", ", offset, ")");
}

const char* Values::type_of(const Node& node) {
  if (node.type == ValueType::kInteger) return node.is_narrow() ? "int32_t" : "int64_t";
  return node.type == ValueType::kBool ? "bool" : "float";
}

std::string Values::expression(const Node& node) const {
  const auto [a, b, c] = node.operands;
  switch (node.op) {
    case Op::kScore:
      return "score";
    case Op::kBatch:
      return "at.batch";
    case Op::kHead:
      return "at.head";
    case Op::kQuery:
    case Op::kKey:
      // An overhanging tile's positions can wrap at the limit of a length.
      return concat(node.op == Op::kQuery ? "at.query" : "at.key",
                    function_.signature.is_short ? "" : " & 0x7fffffff");
    case Op::kConstant:
      if (node.type != ValueType::kReal) return concat(static_cast<uint64_t>(node.constant), "UL");
      return concat("float_from_bits(",
                    std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(node.constant))), "U)");
    case Op::kSize:
      return concat("captured->sizes[", node.constant, "]");
    case Op::kStride:
      return concat("captured->strides[", node.constant, "]");
    case Op::kPosition:
      return concat(at(a).bounds.low >= 0 ? "lesser<" : "position_on<", type_of(at(a)), ">(", name(a),
                    ", captured->sizes[", node.constant, at(a).bounds.low >= 0 ? "] - 1)" : "])");
    case Op::kLoad:
      return load(node, name(a));
    case Op::kCast:
      if (node.type == ValueType::kInteger && at(a).type == ValueType::kReal)
        return concat("to_integer(", name(a), ")");
      return node.type == ValueType::kReal && !function_.signature.is_mask ? as_real(a) : name(a);
    case Op::kStopGradient:
      return name(a);
    case Op::kWhere:
      return concat(name(a), " ? ", name(b), " : ", name(c));
    case Op::kNot:
      return concat(node.type == ValueType::kBool ? "!" : "~", name(a));
    default:
      if (is_test_of_distance(node)) return test_of_distance(node);
      if (node.op >= Op::kAnd) return concat(name(a), infix(node.op), name(b));
      return node.type == ValueType::kReal ? of_reals(node) : of_integers(node);
  }
}

// |x| <= c is one unsigned comparison, of x + c with 2 c.
bool Values::is_test_of_distance(const Node& node) const {
  if (node.op != Op::kLess && node.op != Op::kLessEqual) return false;
  const Node& left = at(node.operands[0]);
  const Node& right = at(node.operands[1]);
  return left.op == Op::kAbs && !given_.contains(node.operands[0]) && left.type == ValueType::kInteger &&
         left.bounds.known() && right.op == Op::kConstant && right.constant > 0 && right.is_narrow();
}

std::string Values::test_of_distance(const Node& node) const {
  const Node& magnitude = at(node.operands[0]);
  const int64_t most = at(node.operands[1]).constant - (node.op == Op::kLess ? 1 : 0);
  return concat(magnitude.is_narrow() ? "static_cast<uint32_t>(" : "static_cast<uint64_t>(",
                name(magnitude.operands[0]), ") + ", most, "U <= ", 2 * most, "U");
}

// Sums of positions that fp32 holds exactly are worked out in it, since converting each is slow.
std::string Values::as_real(int32_t index, int depth) const {
  const auto is_exact = [&](int32_t n) {
    return n == kNoNode || greater(-at(n).bounds.low, at(n).bounds.high) <= 1 << 24;
  };
  const Node& node = at(index);
  const auto [a, b, c] = node.operands;
  if (depth > 0 && !given_.contains(index) && is_exact(index) && is_exact(a) && is_exact(b)) {
    if (node.op == Op::kQuery || node.op == Op::kKey)
      return node.op == Op::kKey ? "at.real_key" : "at.real_query";
    if (node.op == Op::kSubtract && at(a).op == Op::kQuery && at(b).op == Op::kKey) return "at.real_distance";
    if (node.op == Op::kSubtract && at(a).op == Op::kKey && at(b).op == Op::kQuery)
      return "(0 - at.real_distance)";
    if (node.op == Op::kAbs) return concat("magnitude(", as_real(a, depth - 1), ")");
    if (node.op == Op::kNegate) return concat("(0 - ", as_real(a, depth - 1), ")");
    if (node.op == Op::kAdd || node.op == Op::kSubtract)
      return concat("(", as_real(a, depth - 1), infix(node.op), as_real(b, depth - 1), ")");
  }
  return concat("static_cast<float>(", name(index), ")");
}

// Products are fused here and never by the compiler, so that all kernels round alike. Only what depends on
// the score may be approximated: anything else may well be cut to an index.
std::string Values::of_reals(const Node& node) const {
  const std::string a = name(node.operands[0]);
  const std::string b = name(node.operands[1]);
  const bool on_score = (node.depends & kOnScore) != 0;
  switch (node.op) {
    case Op::kNegate:
      return concat("-", a);
    case Op::kAbs:
      return concat("magnitude(", a, ")");
    case Op::kAdd:
    case Op::kSubtract: {
      const Node& right = at(node.operands[1]);
      if (has_product_ && at(node.operands[0]).op == Op::kScore)
        return concat("multiply_add(product, scale, ", node.op == Op::kAdd ? "" : "-", b, ")");
      if (!on_score || right.op != Op::kMultiply || given_.contains(node.operands[1]))
        return concat(a, infix(node.op), b);
      return concat("multiply_add(", node.op == Op::kAdd ? "" : "-", name(right.operands[0]), ", ",
                    name(right.operands[1]), ", ", a, ")");
    }
    case Op::kMultiply:
      return concat("rounded_product(", a, ", ", b, ")");
    case Op::kDivide:
      if (!on_score) return concat(a, " / ", b);
      if (at(node.operands[1]).op == Op::kConstant) return concat("rounded_product(", a, ", 1 / ", b, ")");
      return concat("rounded_product(", a, ", fast_reciprocal(", b, "))");
    case Op::kPower:
      return concat(library("power", true), "(", a, ", ", b, ")");
    case Op::kMinimum:
    case Op::kMaximum:
      return concat(node.op == Op::kMinimum ? "math::least(" : "math::most(", a, ", ", b, ")");
    default:
      if (on_score && node.op == Op::kTanh) return concat("tanh_for<kType>(", a, ")");
      return concat(library(elementary(node.op), size_of_code(node) > 10), "(", a, ")");
  }
}

std::string Values::roughly(const Node& node) {
  const auto [a, b, c] = node.operands;
  if (b == kNoNode) return concat("math::rough_", elementary(node.op), "(", name(a), ")");
  return concat(node.op == Op::kPower ? "math::rough_power(" : "math::rough_quotient(", name(a), ", ",
                name(b), ")");
}

std::string Values::library(const char* name, bool is_long) const {
  return calls_elementary_ && is_long ? concat("math::called<math::", name, ">") : concat("math::", name);
}

std::string Values::of_integers(const Node& node) const {
  const Node& left = at(node.operands[0]);
  const Node& right = node.operands[1] == kNoNode ? left : at(node.operands[1]);
  const bool narrow = node.is_narrow() && left.is_narrow() && right.is_narrow();
  const char* signed_type = narrow ? "int32_t" : "int64_t";
  const auto as_unsigned = [&](int n) {
    return concat(narrow ? "static_cast<uint32_t>(" : "static_cast<uint64_t>(", name(node.operands[n]), ")");
  };
  const auto call = [&](const std::string& function) {
    return concat(function, "(", name(node.operands[0]), ", ", name(node.operands[1]), ")");
  };
  switch (node.op) {
    case Op::kNegate:
      return concat("-", as_unsigned(0));
    case Op::kAbs:
      return concat(name(node.operands[0]), " < 0 ? -", as_unsigned(0), " : ", as_unsigned(0));
    case Op::kMinimum:
    case Op::kMaximum:
      return call(concat(node.op == Op::kMinimum ? "lesser<" : "greater<", signed_type, ">"));
    case Op::kShiftLeft:
    case Op::kShiftRight:
      return call(node.op == Op::kShiftLeft ? "shift_left" : "shift_right");
    case Op::kFloorDivide:
    case Op::kRemainder:
      if (left.bounds.low >= 0 && right.bounds.low > 0) break;
      return call(concat(node.op == Op::kRemainder ? "floor_remainder<" : "floor_divide<", signed_type, ">"));
    default:
      break;
  }
  return concat(as_unsigned(0), infix(node.op), as_unsigned(1));
}

}  // namespace heedful::cuda
