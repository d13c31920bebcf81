#include "cuda/support/function_source.h"

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>

#include "core/error.h"
#include "cuda/lazy.h"
#include "cuda/support/function_values.h"

namespace heedful::cuda {
namespace {

constexpr uint8_t kOnSides = kOnQuery | kOnKey;

// Sizes, as Values::size() counts. A kernel holds up to 200 copies of a function, one for each score of each
// kind of step, and the compiler's time grows faster than their number. So a larger one is compiled once, for
// a Patch of scores, and called.
constexpr int kMostInlined = 100;
constexpr int kMostInlinedInMask = 200;  // which has fewer copies, in a loop
constexpr int kMostInPatch = 4000;

// A power of 2.
int copies_within(int most, int size) {
  return static_cast<int>(std::bit_floor<unsigned>(std::clamp(most / greater(size, 1), 1, 16)));
}

const char* linkage(bool is_inlined) {
  return is_inlined ? "static HEEDFUL_DEVICE " : "static HEEDFUL_CALLED ";
}

bool reads_tensors(const Function& function) {
  return std::ranges::count(function.nodes, Op::kLoad, &Node::op) > 0;
}

std::string member(const std::string& head, const std::string& body) {
  return concat("    ", head, " {\n", body, "    }\n");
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
  const std::array outputs{function.result, function.derivative};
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

// A struct of such values.
std::string struct_of(const Function& function, const std::vector<int32_t>& nodes, const char* type) {
  std::string fields;
  std::string own;
  std::string shuffled;
  for (const int32_t node : nodes) {
    const std::string field = Values::name(node);
    const bool is_bool = function.nodes[node].type == ValueType::kBool;
    fields += concat("    ", is_bool ? "int32_t" : Values::type_of(function.nodes[node]), " ", field, ";\n");
    own += concat(field, ", ");
    shuffled += concat("shuffle(", field, ", lane), ");
  }
  const Values values(function);
  return concat("  struct ", type, " {\n", fields,
                member(concat(linkage(values.size(nodes) <= kMostInlined), type,
                              " find(const Captured* captured, Indices<int32_t> at)"),
                       concat(values.statements(nodes), "      return {", own, "};\n")),
                member(concat("HEEDFUL_DEVICE ", type, " of_lane(int lane) const"),
                       concat("      return {", shuffled, "};\n")),
                "  };\n");
}

// Values that many scores share, and that a kernel finds once for them all.
struct SharedValues {
  const char* type;
  const char* name;
  std::vector<int32_t> nodes;
};

// What is left for each score.
struct Remainder {
  Values values;
  std::string structs;
  int patch = 0;  // how many scores a call takes; 0 if each has its own copy
};

// If more than `most` is left, nothing is taken out: within a patch the compiler finds what is shared.
Remainder take_out(const Function& function, const std::vector<SharedValues>& shared, int most) {
  const std::array outputs{function.result, function.derivative};
  Values rest(function);
  for (const auto& [type, name, nodes] : shared) {
    for (const int32_t node : nodes) rest.give(node, concat(name, ".", Values::name(node)));
  }
  const bool is_small = rest.size(outputs) <= most;
  std::string structs;
  for (const SharedValues& some : shared)
    structs += struct_of(function, is_small ? some.nodes : std::vector<int32_t>(), some.type);
  if (is_small) return {rest, structs};
  const Values whole(function);
  // What a patch's rows and columns share waits in registers.
  constexpr size_t kMostHeld = 48;
  const auto is_of_side = [&](int32_t node) {
    return !function.nodes[node].is_mixed() && (function.nodes[node].depends & kOnSides) != 0;
  };
  const int most_scores = costly_values(function, kMostHeld + 1, is_of_side).size() > kMostHeld ? 2 : 16;
  return {whole, structs, lesser(copies_within(kMostInPatch, whole.size(outputs)), most_scores)};
}

// Whether it reads memory, or does much, apart from the nodes that are `given`.
bool is_heavy(const Function& function, const std::vector<int32_t>& given) {
  constexpr int kMostLightSteps = 8;
  Values values(function);
  for (const int32_t node : given) values.give(node, "");
  int steps = 0;
  for (const int32_t index : values.needed_for(std::array{function.result})) {
    if (std::ranges::count(given, index) > 0) continue;
    const Node& node = function.nodes[index];
    if (node.op == Op::kLoad && (node.depends & (kOnSides | kOnScore)) != 0) return true;
    if (node.is_mixed()) ++steps;
  }
  return steps > kMostLightSteps;
}

// Along which lines scores share the element.
std::string_view line_of(const Function& function, const Partial& partial) {
  const Node& element = function.nodes[partial.element];
  if (!element.is_mixed()) return (element.depends & kOnKey) != 0 ? "Queries" : "Keys";
  // As in t[q_idx, kv_idx // 32] and t[q_idx, clamp(kv_idx - q_idx)].
  const auto is_coarse = [&](int32_t index) {
    const Node& node = function.nodes[index];
    return (node.depends & kOnKey) != 0 && (node.op == Op::kFloorDivide || node.op == Op::kShiftRight ||
                                            node.op == Op::kMinimum || node.op == Op::kMaximum);
  };
  const auto is_of_query = [&](int32_t position) {
    return (function.nodes[position].depends & (kOnSides | kOnScore)) == kOnQuery;
  };
  const bool stays = std::ranges::any_of(function.positions_of(partial), is_of_query) &&
                     std::ranges::any_of(function.needed_for({&partial.element, 1}), is_coarse);
  return stays ? "SomeKeys" : "Diagonals";
}

// The partial derivatives whose elements scores share along one kind of line. They are found together, since
// they have most of their work in common.
std::string partials_along(const Function& function, std::string_view line) {
  constexpr int kMostInRegisters = 80;
  constexpr int kMostUnrolled = 800;
  std::vector<Partial> partials = function.partials;
  std::erase_if(partials, [&](const Partial& partial) { return line != line_of(function, partial); });
  std::ranges::stable_sort(partials, {}, &Partial::tensor);
  std::vector<int32_t> outputs;
  std::string shares;
  std::string tensors;
  for (size_t n = 0; n < partials.size(); ++n) {
    const auto [tensor, element, factor] = partials[n];
    outputs.insert(outputs.end(), {element, factor});
    shares += concat("      shares[", n, "] = {", Values::name(element), ", ", Values::name(factor), "};\n");
    if (n + 1 == partials.size() || partials[n + 1].tensor != tensor)
      tensors += concat("n <= ", n, " ? ", tensor, " : ");
  }
  const Values values(function);
  const bool in_registers = std::ssize(partials) <= kMostInRegisters;
  const int size = values.size(outputs) + 8 * static_cast<int>(partials.size());
  return concat("  struct Along", line, " {\n    static constexpr Sharing kSharing = Sharing::kAlong", line,
                ";\n    static constexpr int kCount = ", partials.size(),
                ", kAtOnce = ", copies_within(kMostUnrolled, size),
                ";\n    static constexpr bool kInRegisters = ", in_registers ? "true;\n" : "false;\n",
                member("static HEEDFUL_DEVICE constexpr int tensor_of(int n)",
                       concat("      return ", tensors, "0;\n")),
                member(concat(linkage(in_registers),
                              "void find(const Captured* captured, float score, Indices<int32_t> at, "
                              "ScoreShare<Element>* __restrict__ shares)"),
                       values.statements(outputs) + shares),
                "  };\n");
}

// For each tensor, the element of one of its partial derivatives.
std::string any_element(const Function& function) {
  std::map<int32_t, int32_t> by_tensor;
  for (const Partial& partial : function.partials) by_tensor.try_emplace(partial.tensor, partial.element);
  std::vector<int32_t> elements;
  std::string choice;
  for (const auto& [tensor, element] : by_tensor) {
    elements.push_back(element);
    choice += concat("tensor == ", tensor, " ? ", Values::name(element), " : ");
  }
  return member(
      "static HEEDFUL_DEVICE Element any_element(const Captured* captured, float score, Indices<int32_t> at, "
      "int tensor)",
      concat(Values(function).statements(elements), "      return ", choice, "0;\n"));
}

FunctionSource score_source(const Function& function) {
  constexpr const char* kArguments = "(const Captured* captured, float score, Indices<int32_t> at)";
  constexpr const char* kFinds =
      "      const OfHead of_head = OfHead::find(captured, at);\n"
      "      const OfDiagonal of_diagonal = OfDiagonal::find(captured, at);\n"
      "      const OfQuery of_query = OfQuery::find(captured, at);\n"
      "      const OfKey of_key = OfKey::find(captured, at);\n";
  // Long positions can wrap in an overhanging tile, and their differences with them.
  const auto by_distance = [&](int32_t node) {
    return function.signature.is_short && function.nodes[node].drift == 0;
  };
  const auto is_of_head = [&](int32_t node) {
    return (function.nodes[node].depends & (kOnSides | kOnScore)) == 0;
  };
  const std::vector<int32_t> of_diagonal =
      costly_values(function, 2, [&](int32_t node) { return by_distance(node) && !is_of_head(node); });

  // Short work on one side is left to the compiler, which needs no shuffle for it.
  const auto of_side = [&](uint8_t side) {
    constexpr size_t kMost = 4;
    std::vector<int32_t> nodes = costly_values(function, kMost + 1, [&](int32_t node) {
      return (function.nodes[node].depends & (kOnSides | kOnScore)) == side;
    });
    const auto is_slow = [&](int32_t node) {
      const Op op = function.nodes[node].op;
      return (function.nodes[node].depends & side) != 0 &&
             (op == Op::kLoad || (op >= Op::kExp && op <= Op::kPower));
    };
    const int least = kMostInlined / (std::ranges::any_of(function.needed_for(nodes), is_slow) ? 6 : 3);
    if (nodes.size() > kMost || Values(function).size(nodes) <= least) nodes.clear();
    return nodes;
  };
  auto [values, structs, patch] = take_out(function,
                                           {{"OfHead", "of_head", costly_values(function, 4, is_of_head)},
                                            {"OfDiagonal", "of_diagonal", of_diagonal},
                                            {"OfQuery", "of_query", of_side(kOnQuery)},
                                            {"OfKey", "of_key", of_side(kOnKey)}},
                                           kMostInlined);

  FunctionSource source;
  source.is_heavy = is_heavy(function, {});
  source.is_heavy_beside_diagonals = is_heavy(function, of_diagonal);
  const bool only_adds = function.derivative == kNoNode;
  const std::string value_and_derivative = concat("      return {", Values::name(function.result), ", ",
                                                  only_adds ? "1" : Values::name(function.derivative));
  const std::array curved{function.result, function.derivative, function.curvature};
  const std::string curve =
      member(concat(linkage(values.size(curved) <= kMostInlined), "CurvedScore curve", kArguments),
             concat(kFinds, values.statements(curved), value_and_derivative, ", ",
                    only_adds ? "0" : Values::name(function.curvature), "};\n"));
  if (only_adds) values.give_product();
  source.text = concat(
      structs, "    static constexpr int kPatch = ", patch,
      ";\n    static constexpr bool kReadsTensors = ", reads_tensors(function) ? "true" : "false",
      ", kHasDiagonalValues = ", of_diagonal.empty() ? "false;\n" : "true;\n",
      member(
          "static HEEDFUL_DEVICE ModifiedScore modify(const Captured* captured, float product, float scale, "
          "Indices<int32_t> at, OfHead of_head, OfDiagonal of_diagonal, OfQuery of_query, OfKey of_key)",
          concat("      const float score = rounded_product(product, scale);\n",
                 values.statements(std::array{function.result, function.derivative}), value_and_derivative,
                 "};\n")),
      member(
          concat("static HEEDFUL_DEVICE ModifiedScore modify", kArguments),
          concat(kFinds,
                 "      return modify(captured, score, 1, at, of_head, of_diagonal, of_query, of_key);\n")),
      curve);
  if (!function.partials.empty()) {
    bool has_wide_elements = false;
    for (const auto [tensor, element, factor] : function.partials) {
      if (!only_adds || !by_distance(element) || !by_distance(factor)) source.off_diagonals |= 1U << tensor;
      has_wide_elements |= !function.nodes[element].is_narrow();
    }
    source.text += concat("    using Element = ", has_wide_elements ? "int64_t;\n" : "int32_t;\n");
    for (const char* line : {"Keys", "SomeKeys", "Queries", "Diagonals"})
      source.text += partials_along(function, line);
    source.text += any_element(function);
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

  bool is_large() const { return values_.size(std::array{function_.result}) > kMostInlinedInMask; }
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
    const std::string what =
        concat("Op{", static_cast<int>(node.op), "}, ValueType{", static_cast<int>(node.type), "}");
    return concat(
        is_large() ? concat("math::called_bounds_of<", what, ">(") : concat("bounds_of(", what, ", "), a,
        ", ", b, ", ", c, ")");
  }

  const Function& function_;
  Values values_;
  std::vector<bool> opaque_;  // interval arithmetic would lose sight of it
  std::vector<int32_t> done_, uniform_;
  std::array<std::vector<int32_t>, 2> tabulated_;
  std::string statements_;
};

// See bounds_of().
bool has_unbounded_scores(const Function& function) {
  return std::ranges::any_of(function.needed_for({&function.result, 1}), [&](int32_t index) {
    const Node& node = function.nodes[index];
    const bool of_bits = node.op >= Op::kAnd && node.op <= Op::kXor && node.type == ValueType::kInteger;
    return node.is_mixed() && (of_bits || node.op == Op::kLoad || node.op == Op::kExpm1 ||
                               (node.op >= Op::kTanh && node.op <= Op::kErf));
  });
}

FunctionSource mask_source(const Function& function) {
  const Values values(function);
  const MaskBounds bounds(function);
  FunctionSource source;
  source.hides_bounds = has_unbounded_scores(function);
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
  const auto of_side = [&](uint8_t side) {
    return costly_values(function, 8,
                         [&](int32_t node) { return (function.nodes[node].depends & kOnSides) == side; });
  };
  const auto [sees, sides, patch] =
      take_out(function, {{"OfQuery", "of_query", of_side(kOnQuery)}, {"OfKey", "of_key", of_side(kOnKey)}},
               kMostInlinedInMask);
  source.text = concat(
      "  struct MaskMod {\n    static constexpr int kQuerySpans = ", source.spans[0],
      ", kKeySpans = ", source.spans[1], ", kPatch = ", patch,
      ";\n    static constexpr bool kHidesBounds = ", source.hides_bounds ? "true;\n" : "false;\n", sides,
      member("static HEEDFUL_DEVICE bool sees(const Captured* captured, Indices<int32_t> at, OfQuery "
             "of_query, OfKey of_key)",
             concat(sees.statements(std::array{function.result}), "      return ",
                    Values::name(function.result), ";\n")),
      member("template <int kSide> static HEEDFUL_DEVICE void tabulate(const Captured* captured, "
             "Indices<int32_t> at, Bounds* spans)",
             tabulation),
      member(concat(linkage(!bounds.is_large()),
                    "Bounds bounds(const Captured* captured, Indices<Bounds> at, const "
                    "Bounds* of_queries, const Bounds* of_keys)"),
             bounds.statements()),
      "  };\n");
  return source;
}

}  // namespace

const FunctionSource& source_of(const Function& function) {
  if (function.for_device == nullptr) {
    FunctionSource source = function.signature.is_mask ? mask_source(function) : score_source(function);
    source.reads_tensors = reads_tensors(function);
    static constinit ProcessLock adding;
    const std::lock_guard hold(adding);
    static auto& known = *new std::map<std::string, FunctionSource>;
    function.for_device = &known.try_emplace(source.text, source).first->second;
  }
  return *static_cast<const FunctionSource*>(function.for_device);
}

}  // namespace heedful::cuda
