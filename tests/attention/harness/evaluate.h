// What a list of steps means, for one score at a time, with derivatives in forward mode. It shares no code
// with the library.
#pragma once

#include <array>
#include <vector>

#include "harness/inputs.h"

namespace harness {

// Of the operations that take values.
constexpr bool is_unary(int64_t operation) {
  return operation < HEEDFUL_OP_ADD || operation == HEEDFUL_OP_LOG10;
}

class Evaluation {
 public:
  // The derivative by the score, and then by each load of a real, in their order.
  using Tangent = std::array<double, 1 + kMostRealLoads>;

  enum class Type : uint8_t { kBool, kInteger, kReal, kTensor };
  struct Value {
    Type type = Type::kInteger;
    int64_t integer = 0;  // a bool too; of a tensor, the place of its first element
    double real = 0;      // of any number
    Tangent tangent{};
    int64_t tensor = 0;
    size_t axes_taken = 0;
  };
  struct Load {
    int64_t tensor;
    size_t place;
  };

  // Each real is rounded to `precision`. An index out of range is clamped.
  Evaluation(const Inputs& inputs, const Steps& steps, heedful_dtype precision);

  // `at` is a place among the scores. The result, and loads(), last until the next call.
  const Value& operator()(const Index& at, double score = 0);
  const std::vector<Load>& loads() const { return loads_; }

 private:
  Value evaluate(const heedful_step& step, const Index& at, double score);
  Value element_of(const Value& tensor);

  const Steps& steps_;
  heedful_dtype precision_;
  std::vector<const Array*> tensors_;
  std::vector<Value> values_;
  std::vector<Load> loads_;
};

}  // namespace harness
