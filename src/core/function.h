// A user's function, validated, typed and differentiated, for any back end to run.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/bounds.h"
#include "core/view.h"
#include "heedful/function.h"

namespace heedful {

// What a value depends on, besides the captured tensors.
constexpr uint8_t kOnScore = 1;
constexpr uint8_t kOnBatch = 2;
constexpr uint8_t kOnHead = 4;
constexpr uint8_t kOnQuery = 8;
constexpr uint8_t kOnKey = 16;

constexpr int32_t kNoNode = -1;

struct Node {
  Op op;
  ValueType type;
  uint8_t depends = 0;
  std::array<int32_t, 3> operands = {kNoNode, kNoNode, kNoNode};  // earlier nodes
  int64_t constant = 0;  // the value, which for a real is a double's bits, or the axis or the tensor
  Bounds bounds;         // for any call that this Function serves
  // How much it grows when the query and the key both grow by 1, where that is a constant.
  std::optional<int32_t> drift = std::nullopt;

  bool is_narrow() const { return bounds.narrow(); }
  // Whether it can differ along both sides of a tile.
  bool is_mixed() const {
    return (depends & kOnScore) != 0 || (depends & (kOnQuery | kOnKey)) == (kOnQuery | kOnKey);
  }
};

// What a function needs to know of a call. All else is read at run time, so it compiles nothing.
struct Signature {
  struct Tensor {
    DType dtype;
    int32_t rank;
    bool is_small;  // its offsets and its count of elements fit 32 bits
    // How many elements, up to kMostAligned, a GPU can read from the start of each row in pieces of 16 bytes.
    int32_t aligned = 0;
    auto operator<=>(const Tensor&) const = default;
  };
  static constexpr int32_t kShort = 1 << 22;
  static constexpr int32_t kMostAligned = 256;

  bool is_mask = false;
  bool takes_band = false;         // the call has no window of its own, and no other use for its diagonal
  bool is_short = true;            // all four indices are below kShort
  bool has_narrow_inputs = false;  // of 16 bits or fewer
  std::vector<Tensor> tensors;
  auto operator<=>(const Signature&) const = default;
};

// A score's share in the gradient of a captured tensor: `factor` times the gradient of the function's result
// goes to `element`, counted in compact order. Both are nodes.
struct Partial {
  int32_t tensor, element, factor;
};

// A captured tensor's first element, or its entry for each sequence.
struct Offset {
  int32_t tensor;
  bool by_batch;
  bool operator==(const Offset&) const = default;
};

// lowest <= kv_idx - q_idx - offset <= highest. With an offset, 0 lies between the two.
struct Band {
  int64_t lowest = INT64_MIN;
  int64_t highest = INT64_MAX;
  std::optional<Offset> offset;

  bool is_open() const { return lowest == INT64_MIN && highest == INT64_MAX; }
};

struct Function {
  Signature signature;
  std::vector<Node> nodes;  // no two are equal
  int32_t result = kNoNode;
  Band band;           // which has been taken out of a mask's result
  double softcap = 0;  // c, if all that a score_mod does is c * tanh(score / c)
  // The derivative by the score. None if the function only adds to the score, or gives -inf in its place.
  int32_t derivative = kNoNode;
  int32_t curvature = kNoNode;  // the second derivative, if there is a first
  std::vector<Partial> partials;
  mutable const void* for_device = nullptr;  // what the GPU back ends made of it, in the thread that owns it

  // Those nodes and all that they are made from, in order. kNoNode among them is passed over. `operands_of`
  // may say otherwise what a node is made from.
  using OperandsOf = std::function<decltype(Node::operands)(int32_t)>;
  std::vector<int32_t> needed_for(std::span<const int32_t> outputs, const OperandsOf& operands_of = {}) const;
  // The kPosition of its element on each axis.
  std::vector<int32_t> positions_of(const Partial& partial) const;
};

// Null if there is no step. Recent functions are remembered, so a repeated call costs one search.
std::shared_ptr<const Function> checked_function(const heedful_function& source, const Signature& signature);

}  // namespace heedful
