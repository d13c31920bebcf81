// The tensors that a case stands for.
#pragma once

#include <vector>

#include "harness/array.h"
#include "harness/case.h"
#include "harness/steps.h"

namespace harness {

constexpr int kMostRealLoads = 8;  // of one function

// A test may change the values before it runs them.
struct Inputs {
  Case test;
  Arrays arrays;
  Steps score_mod = {}, mask_mod = {};

  const Array& operator[](const std::string& name) const { return find(arrays, name); }
};

Inputs make_inputs(const Case& test);

// The results that the case asks for, as zeros.
Arrays blank_results(const Inputs& inputs);

inline int64_t dropout_seed(const Case& test) { return test.seed * 7919 - 12345; }

// The used part of one sequence.
class Sequence {
 public:
  Sequence(const Inputs& inputs, int64_t outer_index, int64_t inner_index);

  // Where a query lies in q and the like, and a key in k and v.
  Index query(int64_t head, int64_t i) const { return {outer, inner, head, q_first_ + i, 0}; }
  Index key(int64_t head, int64_t j) const;
  // Where a key lies in kv_segments.
  Index key_entry(int64_t j) const { return {outer, inner, 0, kv_first_ + j, 0}; }
  // Whether `causal` and the window let query i see key j.
  bool in_window(int64_t i, int64_t j) const {
    const int64_t distance = i + diagonal - j;
    if (test_->causal != 0 && distance < 0) return false;
    if (lookback_ >= 0 && distance > lookback_) return false;
    return (!test_->left || distance <= *test_->left) && (!test_->right || -distance <= *test_->right);
  }

  int64_t outer, inner;
  int64_t q_length, kv_start, kv_length;
  int64_t diagonal;

 private:
  const Case* test_;
  const Array* page_table_;
  int64_t q_first_, kv_first_, lookback_;
};

std::vector<Sequence> sequences_of(const Inputs& inputs);

}  // namespace harness
