// Adds nodes to a Function: with their operands promoted, their bounds found, and no node twice.
#pragma once

#include <map>
#include <tuple>

#include "core/function.h"

namespace heedful {

class FunctionBuilder {
 public:
  explicit FunctionBuilder(Function& function) : function_(function) {}

  const Node& operator[](int32_t node) const { return function_.nodes[node]; }

  int32_t leaf(Op op, ValueType type, uint8_t depends, Bounds bounds, int64_t constant = 0);
  int32_t integer(int64_t value, ValueType type = ValueType::kInteger);
  int32_t real(double value);
  bool is_real(int32_t node, double value) const;

  int32_t cast(int32_t node, ValueType type);
  // The operands are promoted to a common type, which is `least` or more.
  int32_t apply(Op op, ValueType least, int32_t a, int32_t b = kNoNode);
  int32_t where(int32_t condition, int32_t a, int32_t b);

  // The two ways to an element of a captured tensor. Before its first axis both are kNoNode.
  struct Address {
    int32_t tensor = 0;
    int32_t axes_taken = 0;
    int32_t offset = kNoNode;
    int32_t element = kNoNode;  // in compact order
  };
  Address indexed(Address address, int32_t index);
  int32_t load(Address address);
  // Of a load.
  int32_t element_of(int32_t node) const { return elements_.at(node); }

 private:
  using Operands = std::array<int32_t, 3>;

  int32_t add(Node node);
  int32_t derived(Op op, ValueType type, Operands operands);

  Function& function_;
  std::map<std::tuple<Op, ValueType, Operands, int64_t>, int32_t> known_;
  std::map<int32_t, int32_t> elements_;
};

// Sets the function's derivative, curvature and partials.
void differentiate(Function& function, FunctionBuilder& builder);

// Sets a mask's band, and leaves the rest as its result.
void take_out_band(Function& function, FunctionBuilder& builder);

}  // namespace heedful
