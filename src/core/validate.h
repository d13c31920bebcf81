// The contract's rules on arguments: from the structs of the C ABI to what back ends take.
#pragma once

#include <vector>

#include "core/arguments.h"

namespace heedful {

constexpr int64_t kLargestHead = 576;

enum class Operation : uint8_t { kAttention, kScores };

// A valid problem. It checks the results and gradients that go with it.
class CheckedProblem {
 public:
  // `weights` says T and S where packing or paging leaves them open.
  CheckedProblem(const heedful_problem& source, Operation operation, bool runs,
                 const heedful_tensor* weights = nullptr);

  const Problem& problem() const { return problem_; }
  Device device() const { return tensors_.device(); }
  bool has_queries() const { return has_elements(source_.q); }

  // They are results of the forward pass, and inputs of the backward pass.
  Results results(const heedful_results& results, Role role) const;
  View weights(const heedful_tensor& weights) const;
  Gradients gradients(const heedful_gradients& gradients) const;

  // For scores, out is the weights.
  heedful_tensor compact_out() const;
  heedful_tensor compact_lse() const;

 private:
  void read_batch();
  void read_queries();
  void read_keys();
  void read_pages();
  void read_score_sizes(const heedful_tensor* weights);
  void read_lengths();
  void read_scale();
  void read_modifiers();
  void read_bias_and_sinks();
  void read_mask();
  void read_window();
  void read_dropout();

  Shape batch() const;
  Shape batch_or_none(const heedful_tensor& tensor, int other_axes) const;
  Shape batch_of(bool packed) const;
  Axis heads() const { return {"H", &View::head, problem_.heads}; }
  Axis query_rows() const;
  Axis key_rows() const;
  Shape query_shape(const char* features, int64_t size) const;
  Shape key_shape(const char* features, int64_t size) const;
  Shape out_shape() const;
  Shape lse_shape() const;
  Shape score_shape() const;
  Shape sinks_shape() const;
  DTypes own_or_fp32() const { return {problem_.dtype(), DType::kFloat32}; }

  const heedful_problem& source_;
  Operation operation_;
  TensorChecker tensors_;
  Problem problem_;
  int batch_rank_ = 0;
};

// The same for a merge.
class CheckedMerge {
 public:
  CheckedMerge(const heedful_parts& source, bool backward, bool runs);
  CheckedMerge(const CheckedMerge&) = delete;
  CheckedMerge& operator=(const CheckedMerge&) = delete;

  const MergeProblem& problem() const { return problem_; }
  Device device() const { return tensors_.device(); }
  Results results(const heedful_results& merged) const;
  Gradients gradients(const heedful_gradients& gradients) const;

 private:
  DTypes precision_class() const;

  TensorChecker tensors_;
  DType dtype_;
  Shape out_shape_, lse_shape_;
  std::vector<Part> parts_;
  MergeProblem problem_;
};

// Checks the values of lengths, offsets and page numbers, which must be in host memory.
void check_indices(const Problem& problem);

// For a tensor that this call has no use for.
inline void check_absent(const char* name, const heedful_tensor& tensor, const char* when) {
  if (given(tensor)) refuse(name, " is given, but must be absent ", when);
}

}  // namespace heedful
