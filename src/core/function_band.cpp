// Finds the causality or the window in a mask_mod. Kernels walk those with no table and no test of a tile.
#include <optional>

#include "core/function_builder.h"

namespace heedful {
namespace {

// query * q_idx + key * kv_idx + constant + offsets * offset
struct Affine {
  int64_t query = 0;
  int64_t key = 0;
  int64_t constant = 0;
  int64_t offsets = 0;
  std::optional<Offset> offset = std::nullopt;

  Affine times(int64_t sign) const {
    return {sign * query, sign * key, sign * constant, sign * offsets, offset};
  }

  // None if that takes two offsets.
  std::optional<Affine> plus(const Affine& other) const {
    if (offset && other.offset) return std::nullopt;
    return Affine{query + other.query, key + other.key, constant + other.constant, offsets + other.offsets,
                  offset ? offset : other.offset};
  }
};

class BandFinder {
 public:
  explicit BandFinder(const Function& function) : signature_(function.signature), nodes_(function.nodes) {
    for (const Node& node : nodes_) forms_.push_back(form_of(node));
  }

  // Narrows the band to where a bool is true, if that is a band.
  bool narrow(Band& band, int32_t index) const {
    const bool negated = nodes_[index].op == Op::kNot;
    const Node& node = nodes_[negated ? nodes_[index].operands[0] : index];
    if (node.op != Op::kLess && node.op != Op::kLessEqual)
      return nodes_[index].op == Op::kConstant && node.constant != 0;
    // It says a - b <= limit.
    const int32_t a = node.operands[negated ? 1 : 0];
    const std::optional<Affine>& b = forms_[node.operands[negated ? 0 : 1]];
    const int64_t limit = (node.op == Op::kLess) != negated ? -1 : 0;
    const bool is_magnitude = nodes_[a].op == Op::kAbs;
    const std::optional<Affine>& x = forms_[is_magnitude ? nodes_[a].operands[0] : a];
    if (!x || !b) return false;
    Band narrower = band;
    for (const int64_t sign : {1, is_magnitude ? -1 : 1}) {
      const std::optional<Affine> difference = x->times(sign).plus(b->times(-1));
      if (!difference) return false;
      const auto [query, key, constant, offsets, offset] = *difference;
      if (query != -key || (key != 1 && key != -1) || (offset && offsets != query)) return false;
      if (!narrower.is_open() && offset != narrower.offset) return false;
      narrower.offset = offset;
      if (key == 1) narrower.highest = lesser(narrower.highest, limit - constant);
      if (key == -1) narrower.lowest = greater(narrower.lowest, constant - limit);
    }
    if (narrower.lowest > narrower.highest) return false;
    if (narrower.offset && (narrower.lowest > 0 || narrower.highest < 0)) return false;
    band = narrower;
    return true;
  }

 private:
  // Known bounds say that nothing has wrapped. An offset has none, but is added to them only once.
  std::optional<Affine> form_of(const Node& node) const {
    if (node.type != ValueType::kInteger) return std::nullopt;
    const std::optional<Affine> form = node.op == Op::kLoad ? offset_in(node) : sum_in(node);
    return node.bounds.known() || (form && form->offset) ? form : std::nullopt;
  }

  std::optional<Affine> offset_in(const Node& load) const {
    Offset offset{static_cast<int32_t>(load.constant), (load.depends & kOnBatch) != 0};
    const int32_t rank = signature_.tensors[offset.tensor].rank;
    if (rank > 1) return std::nullopt;
    if (rank == 1) {
      const Node& position = nodes_[nodes_[load.operands[0]].operands[0]];
      const Node& index = nodes_[position.operands[0]];
      if (index.op != Op::kBatch && (index.op != Op::kConstant || index.constant != 0)) return std::nullopt;
    }
    return Affine{.offsets = 1, .offset = offset};
  }

  std::optional<Affine> sum_in(const Node& node) const {
    if (node.op == Op::kQuery) return Affine{.query = 1};
    if (node.op == Op::kKey) return Affine{.key = 1};
    if (node.op == Op::kConstant) return Affine{.constant = node.constant};
    if (node.op != Op::kAdd && node.op != Op::kSubtract && node.op != Op::kNegate) return std::nullopt;
    const bool negates = node.op == Op::kNegate;
    const std::optional<Affine> a = negates ? Affine{} : forms_[node.operands[0]];
    const std::optional<Affine>& b = forms_[node.operands[negates ? 0 : 1]];
    if (!a || !b) return std::nullopt;
    return a->plus(b->times(node.op == Op::kAdd ? 1 : -1));
  }

  const Signature& signature_;
  const std::vector<Node>& nodes_;
  std::vector<std::optional<Affine>> forms_;
};

// The bools that `result` joins with &, in order.
std::vector<int32_t> conjuncts_of(const std::vector<Node>& nodes, int32_t result) {
  std::vector<bool> reached(nodes.size());
  reached[result] = true;
  std::vector<int32_t> conjuncts;
  for (int32_t node = result; node >= 0; --node) {
    if (reached[node] && nodes[node].op == Op::kAnd) {
      reached[nodes[node].operands[0]] = reached[nodes[node].operands[1]] = true;
    } else if (reached[node]) {
      conjuncts.insert(conjuncts.begin(), node);
    }
  }
  return conjuncts;
}

}  // namespace

void take_out_band(Function& function, FunctionBuilder& builder) {
  const BandFinder finder(function);
  std::vector<int32_t> rest;
  const std::vector<int32_t> conjuncts = conjuncts_of(function.nodes, function.result);
  for (const int32_t conjunct : conjuncts) {
    if (!finder.narrow(function.band, conjunct)) rest.push_back(conjunct);
  }
  if (rest.size() == conjuncts.size()) return;
  function.result = rest.empty() ? builder.integer(1, ValueType::kBool) : rest[0];
  for (size_t n = 1; n < rest.size(); ++n)
    function.result = builder.apply(Op::kAnd, ValueType::kBool, function.result, rest[n]);
}

}  // namespace heedful
