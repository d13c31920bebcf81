#include "cuda/support/function_source.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/error.h"
#include "cuda/lazy.h"

namespace heedful::cuda {
namespace {

constexpr uint8_t kOnSides = kOnQuery | kOnKey;

// Of the reals from kFloor to kErf.
const char* elementary(Op op) {
  constexpr std::array kNames = {"floor", "round", "exp",  "exp2", "expm1", "log",  "log2",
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

// Writes a statement for each node. The compiler works out once what several scores have in common.
class Values {
 public:
  explicit Values(const Function& function) : function_(function) {}

  static std::string name(int32_t node) { return concat("v", node); }

  // Later statements take this node from elsewhere.
  void give(int32_t node, std::string expression) { given_[node] = std::move(expression); }

  std::string statements(std::span<const int32_t> outputs) const {
    std::string text;
    for (const int32_t node : function_.needed_for(outputs))
      text += concat("      const auto ", name(node), " = static_cast<", type_of(at(node)), ">(",
                     given_.contains(node) ? given_.at(node) : expression(at(node)), ");\n");
    return text;
  }

  std::string load(const Node& node, const std::string& offset) const {
    return concat("math::load<DType{", static_cast<int>(function_.signature.tensors[node.constant].dtype),
                  "}>(captured, ", node.constant, ", ", offset, ")");
  }

  static const char* type_of(const Node& node) {
    if (node.type == ValueType::kInteger) return node.is_narrow() ? "int32_t" : "int64_t";
    return node.type == ValueType::kBool ? "bool" : "float";
  }

 private:
  const Node& at(int32_t node) const { return function_.nodes[node]; }

  std::string expression(const Node& node) const {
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
                      std::bit_cast<uint32_t>(static_cast<float>(std::bit_cast<double>(node.constant))),
                      "U)");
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
  bool is_test_of_distance(const Node& node) const {
    if (node.op != Op::kLess && node.op != Op::kLessEqual) return false;
    const Node& left = at(node.operands[0]);
    const Node& right = at(node.operands[1]);
    return left.op == Op::kAbs && left.type == ValueType::kInteger && left.bounds.known() &&
           right.op == Op::kConstant && right.constant > 0 && right.is_narrow();
  }

  std::string test_of_distance(const Node& node) const {
    const Node& magnitude = at(node.operands[0]);
    const int64_t most = at(node.operands[1]).constant - (node.op == Op::kLess ? 1 : 0);
    return concat(magnitude.is_narrow() ? "static_cast<uint32_t>(" : "static_cast<uint64_t>(",
                  name(magnitude.operands[0]), ") + ", most, "U <= ", 2 * most, "U");
  }

  // Sums of positions that fp32 holds exactly are worked out in it, since converting each is slow.
  std::string as_real(int32_t index, int depth = 3) const {
    const auto is_exact = [&](int32_t n) {
      return n == kNoNode || greater(-at(n).bounds.low, at(n).bounds.high) <= 1 << 24;
    };
    const Node& node = at(index);
    const auto [a, b, c] = node.operands;
    if (depth > 0 && is_exact(index) && is_exact(a) && is_exact(b)) {
      if (node.op == Op::kQuery || node.op == Op::kKey)
        return node.op == Op::kKey ? "at.real_key" : "at.real_query";
      if (node.op == Op::kAbs) return concat("magnitude(", as_real(a, depth - 1), ")");
      if (node.op == Op::kNegate) return concat("(0 - ", as_real(a, depth - 1), ")");
      if (node.op == Op::kAdd || node.op == Op::kSubtract)
        return concat("(", as_real(a, depth - 1), infix(node.op), as_real(b, depth - 1), ")");
    }
    return concat("static_cast<float>(", name(index), ")");
  }

  // Products are fused here and never by the compiler, so that all kernels round alike. Only what depends on
  // the score may be approximated: anything else may well be cut to an index.
  std::string of_reals(const Node& node) const {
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
        return concat("math::power(", a, ", ", b, ")");
      case Op::kMinimum:
      case Op::kMaximum:
        return concat(node.op == Op::kMinimum ? "math::least(" : "math::most(", a, ", ", b, ")");
      default:
        if (on_score && node.op == Op::kTanh) return concat("tanh_for<kType>(", a, ")");
        return concat("math::", elementary(node.op), "(", a, ")");
    }
  }

  std::string of_integers(const Node& node) const {
    const Node& left = at(node.operands[0]);
    const Node& right = node.operands[1] == kNoNode ? left : at(node.operands[1]);
    const bool narrow = node.is_narrow() && left.is_narrow() && right.is_narrow();
    const char* signed_type = narrow ? "int32_t" : "int64_t";
    const auto as_unsigned = [&](int n) {
      return concat(narrow ? "static_cast<uint32_t>(" : "static_cast<uint64_t>(", name(node.operands[n]),
                    ")");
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
        return call(
            concat(node.op == Op::kRemainder ? "floor_remainder<" : "floor_divide<", signed_type, ">"));
      default:
        break;
    }
    return concat(as_unsigned(0), infix(node.op), as_unsigned(1));
  }

  const Function& function_;
  std::map<int32_t, std::string> given_;
};

std::string member(const std::string& head, const std::string& body) {
  return concat("    ", head, " {\n", body, "    }\n");
}

// `expression(n)` for a constant n below `count`.
template <class Expression>
std::string one_of(size_t count, const char* n, Expression expression) {
  std::string text;
  for (size_t i = 0; i + 1 < count; ++i) text += concat(n, " == ", i, " ? ", expression(i), " : ");
  return text + expression(count - 1);
}

// Of the nodes for which belongs(node) holds, the first `most` that others take and that have a load, a
// division or an elementary function behind them.
template <class Belongs>
std::vector<int32_t> costly_values(const Function& function, size_t most, Belongs belongs) {
  std::vector<bool> costly(function.nodes.size());
  std::vector<int32_t> found;
  const auto take = [&](int32_t node) {
    if (node != kNoNode && costly[node] && found.size() < most && std::ranges::count(found, node) == 0)
      found.push_back(node);
  };
  const std::array outputs{function.result, function.slope};
  for (const int32_t index : function.needed_for(outputs)) {
    const Node& node = function.nodes[index];
    if (belongs(index)) {
      costly[index] =
          (node.op >= Op::kFloor && node.op <= Op::kPower) || node.op == Op::kLoad ||
          node.op == Op::kFloorDivide || node.op == Op::kRemainder ||
          std::ranges::any_of(node.operands, [&](int32_t n) { return n != kNoNode && costly[n]; });
    } else {
      std::ranges::for_each(node.operands, take);
    }
  }
  std::ranges::for_each(outputs, take);
  return found;
}

// A struct of such values, which `user` then takes from its argument of that `name`.
std::string struct_of(const Function& function, const std::vector<int32_t>& nodes, const char* type,
                      const char* name, Values& user) {
  std::string fields;
  std::string own;
  std::string shuffled;
  for (const int32_t node : nodes) {
    const std::string field = Values::name(node);
    const bool is_bool = function.nodes[node].type == ValueType::kBool;
    fields += concat("    ", is_bool ? "int32_t" : Values::type_of(function.nodes[node]), " ", field, ";\n");
    own += concat(field, ", ");
    shuffled += concat("shuffle(", field, ", lane), ");
    user.give(node, concat(name, ".", field));
  }
  return concat(
      "  struct ", type, " {\n", fields,
      member(concat("static HEEDFUL_DEVICE ", type, " find(const Captured* captured, Indices<int32_t> at)"),
             concat(Values(function).statements(nodes), "      return {", own, "};\n")),
      member(concat("HEEDFUL_DEVICE ", type, " of_lane(int lane) const"),
             concat("      return {", shuffled, "};\n")),
      "  };\n");
}

// Whether it reads memory, or does much, apart from the nodes that are `given`.
bool is_heavy(const Function& function, const std::vector<int32_t>& given) {
  constexpr int kMostLightSteps = 8;
  std::vector<bool> needed(function.nodes.size());
  needed[function.result] = true;
  int steps = 0;
  for (int32_t index = function.result; index >= 0; --index) {
    if (!needed[index] || std::ranges::count(given, index) > 0) continue;
    const Node& node = function.nodes[index];
    if (node.op == Op::kLoad && (node.depends & (kOnSides | kOnScore)) != 0) return true;
    if (node.is_mixed()) ++steps;
    for (const int32_t operand : node.operands) {
      if (operand != kNoNode) needed[operand] = true;
    }
  }
  return steps > kMostLightSteps;
}

FunctionSource score_source(const Function& function) {
  constexpr const char* kArguments = "(const Captured* captured, float score, Indices<int32_t> at)";
  constexpr const char* kFinds =
      "      const OfHead of_head = OfHead::find(captured, at);\n"
      "      const OfDiagonal of_diagonal = OfDiagonal::find(captured, at);\n";
  // Long positions can wrap in an overhanging tile, and their differences with them.
  const auto by_distance = [&](int32_t node) {
    return function.signature.is_short && function.nodes[node].drift == 0;
  };
  const auto is_of_head = [&](int32_t node) {
    return (function.nodes[node].depends & (kOnSides | kOnScore)) == 0;
  };
  const std::vector<int32_t> of_diagonal =
      costly_values(function, 2, [&](int32_t node) { return by_distance(node) && !is_of_head(node); });

  Values values(function);
  const std::vector<Partial>& partials = function.partials;
  FunctionSource source;
  source.is_heavy = is_heavy(function, {});
  source.is_heavy_beside_diagonals = is_heavy(function, of_diagonal);
  const bool only_adds = function.slope == kNoNode;
  const std::string value_and_slope = concat("      return {", Values::name(function.result), ", ",
                                             only_adds ? "1" : Values::name(function.slope));
  source.text = struct_of(function, costly_values(function, 4, is_of_head), "OfHead", "of_head", values);
  source.text += struct_of(function, of_diagonal, "OfDiagonal", "of_diagonal", values);
  source.text += concat(
      "    static constexpr bool kHasDiagonalValues = ", of_diagonal.empty() ? "false;\n" : "true;\n",
      member("static HEEDFUL_DEVICE ModifiedScore modify(const Captured* captured, float score, "
             "Indices<int32_t> "
             "at, OfHead of_head, OfDiagonal of_diagonal)",
             concat(values.statements(std::array{function.result, function.slope}), value_and_slope, "};\n")),
      member(concat("static HEEDFUL_DEVICE ModifiedScore modify", kArguments),
             concat(kFinds, "      return modify(captured, score, at, of_head, of_diagonal);\n")));
  source.text += member(
      concat("static HEEDFUL_DEVICE CurvedScore curve", kArguments),
      concat(kFinds, values.statements(std::array{function.result, function.slope, function.curvature}),
             value_and_slope, ", ", only_adds ? "0" : Values::name(function.curvature), "};\n"));
  if (!partials.empty()) {
    std::string shares;
    bool has_wide_elements = false;
    for (size_t n = 0; n < partials.size(); ++n) {
      const auto [tensor, element, factor] = partials[n];
      if (!only_adds || !by_distance(element) || !by_distance(factor)) source.off_diagonals |= 1U << tensor;
      has_wide_elements |= !function.nodes[element].is_narrow();
      shares += concat(n + 1 < partials.size() ? concat("      case ", n) : "      default", ": {\n", kFinds,
                       values.statements(std::array{element, factor}), "      return {",
                       Values::name(element), ", ", Values::name(factor), "};\n      }\n");
    }
    const auto sharing = [&](size_t n) -> std::string {
      const Node& element = function.nodes[partials[n].element];
      if (element.is_mixed()) return "Sharing::kAlongDiagonals";
      return (element.depends & kOnKey) != 0 ? "Sharing::kAlongQueries" : "Sharing::kAlongKeys";
    };
    const auto tensor = [&](size_t n) { return std::to_string(partials[n].tensor); };
    source.text += concat("    static constexpr int kPartials = ", partials.size(),
                          ";\n    using Element = ", has_wide_elements ? "int64_t;\n" : "int32_t;\n",
                          member("static HEEDFUL_DEVICE constexpr int tensor_of(int n)",
                                 concat("      return ", one_of(partials.size(), "n", tensor), ";\n")),
                          member("static HEEDFUL_DEVICE constexpr Sharing sharing_of(int n)",
                                 concat("      return ", one_of(partials.size(), "n", sharing), ";\n")),
                          member("static HEEDFUL_DEVICE ScoreShare<Element> share(int partial, const "
                                 "Captured* captured, float score, "
                                 "Indices<int32_t> at)",
                                 concat("      switch (partial) {\n", shares, "      }\n")));
  }
  source.text = concat("  struct ScoreMod {\n", source.text, "  };\n");
  return source;
}

// The three ways to a node's bounds over a tile: it is the same throughout, it is looked up in the Spans, or
// it follows from its operands' bounds.
class MaskBounds {
 public:
  explicit MaskBounds(const Function& function) : function_(function), values_(function) {
    for (const Node& node : function.nodes) {
      const auto is_opaque = [&](int32_t operand) { return operand != kNoNode && opaque_[operand]; };
      opaque_.push_back((node.depends & kOnSides) != 0 &&
                        (hides_bounds(node) || std::ranges::any_of(node.operands, is_opaque)));
    }
    bound(function.result);
  }

  const std::vector<int32_t>& tabulated(int side) const { return tabulated_.at(side); }

  std::string statements() const {
    return concat(values_.statements(uniform_), statements_, "      return b", function_.result, ";\n");
  }

 private:
  static bool hides_bounds(const Node& node) {
    const bool of_bits = node.op >= Op::kShiftLeft && node.op <= Op::kXor &&
                         node.type == ValueType::kInteger && node.op != Op::kMinimum &&
                         node.op != Op::kMaximum;
    return of_bits || node.op == Op::kLoad || (node.op >= Op::kFloor && node.op <= Op::kPower);
  }

  std::string bound(int32_t index) {
    std::string name = concat("b", index);
    if (std::ranges::count(done_, index) == 0) {
      const std::string expression = expression_of(index);
      statements_ += concat("      const Bounds ", name, " = ", expression, ";\n");
      done_.push_back(index);
    }
    return name;
  }

  std::string expression_of(int32_t index) {
    const Node& node = function_.nodes[index];
    if ((node.depends & kOnSides) == 0) {
      uniform_.push_back(index);
      return concat("math::exactly(", Values::name(index), ")");
    }
    if (!node.is_mixed() && opaque_[index]) {
      std::vector<int32_t>& nodes = tabulated_.at((node.depends & kOnKey) != 0 ? 1 : 0);
      nodes.push_back(index);
      return concat((node.depends & kOnKey) != 0 ? "of_keys[" : "of_queries[", nodes.size() - 1, "]");
    }
    if (node.op == Op::kQuery) return "at.query";
    if (node.op == Op::kKey) return "at.key";
    const std::string a = bound(node.operands[0]);
    if (node.op == Op::kPosition)
      return concat("bounds_of_position(", a, ", captured->sizes[", node.constant, "])");
    if (node.op == Op::kLoad) {
      return concat(a, ".single() ? math::exactly(",
                    values_.load(node, concat("static_cast<int64_t>(", a, ".low)")),
                    ") : ", node.type == ValueType::kBool ? "Bounds{0, 1}" : "Bounds{}");
    }
    const std::string b = node.operands[1] == kNoNode ? a : bound(node.operands[1]);
    const std::string c = node.operands[2] == kNoNode ? a : bound(node.operands[2]);
    return concat("bounds_of(Op{", static_cast<int>(node.op), "}, ValueType{", static_cast<int>(node.type),
                  "}, ", a, ", ", b, ", ", c, ")");
  }

  const Function& function_;
  Values values_;
  std::vector<bool> opaque_;  // interval arithmetic would lose sight of it
  std::vector<int32_t> done_, uniform_;
  std::array<std::vector<int32_t>, 2> tabulated_;
  std::string statements_;
};

FunctionSource mask_source(const Function& function) {
  const Values values(function);
  const MaskBounds bounds(function);
  FunctionSource source;
  std::string tabulation;
  for (int side = 0; side < 2; ++side) {
    const std::vector<int32_t>& nodes = bounds.tabulated(side);
    tabulation += concat("      if constexpr (kSide == ", side, ") {\n", values.statements(nodes));
    for (const int32_t node : nodes) {
      tabulation +=
          concat("      spans[", source.spans.at(side)++, "] = math::exactly(", Values::name(node), ");\n");
      source.spans_depend.at(side) |= function.nodes[node].depends;
    }
    tabulation += "      }\n";
  }
  Values sees(function);
  const auto of_side = [&](uint8_t side) {
    return costly_values(function, 8,
                         [&](int32_t node) { return (function.nodes[node].depends & kOnSides) == side; });
  };
  std::string sides = struct_of(function, of_side(kOnQuery), "OfQuery", "of_query", sees);
  sides += struct_of(function, of_side(kOnKey), "OfKey", "of_key", sees);
  source.text =
      concat("  struct MaskMod {\n    static constexpr int kQuerySpans = ", source.spans[0],
             ", kKeySpans = ", source.spans[1], ";\n", sides,
             member("static HEEDFUL_DEVICE bool sees(const Captured* captured, Indices<int32_t> at, OfQuery "
                    "of_query, OfKey of_key)",
                    concat(sees.statements(std::array{function.result}), "      return ",
                           Values::name(function.result), ";\n")),
             member("template <int kSide> static HEEDFUL_DEVICE void tabulate(const Captured* captured, "
                    "Indices<int32_t> at, Bounds* spans)",
                    tabulation),
             member("static HEEDFUL_DEVICE Bounds bounds(const Captured* captured, Indices<Bounds> at, const "
                    "Bounds* of_queries, "
                    "const Bounds* of_keys)",
                    bounds.statements()),
             "  };\n");
  return source;
}

}  // namespace

const FunctionSource& source_of(const Function& function) {
  if (function.for_device == nullptr) {
    const FunctionSource source = function.signature.is_mask ? mask_source(function) : score_source(function);
    static constinit ProcessLock adding;
    const std::lock_guard hold(adding);
    static auto& known = *new std::map<std::string, FunctionSource>;
    function.for_device = &known.try_emplace(source.text, source).first->second;
  }
  return *static_cast<const FunctionSource*>(function.for_device);
}

}  // namespace heedful::cuda
