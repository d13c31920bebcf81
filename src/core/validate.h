// The contract's rules on arguments: from the structs of the C ABI to what back ends take.
#pragma once

#include <optional>
#include <vector>

#include "core/arguments.h"
#include "core/fp8.h"
#include "core/function.h"
#include "core/settings.h"

namespace heedful {

constexpr int64_t kLargestHead = 576;

enum class Operation : uint8_t { kAttention, kScores };

// A valid problem. It checks the results and gradients that go with it.
class CheckedProblem {
 public:
  // `weights` says T and S where packing or paging leaves them open.
  CheckedProblem(const heedful_problem& source, Operation operation, bool runs,
                 const heedful_tensor* weights = nullptr);
  CheckedProblem(const CheckedProblem&) = delete;
  CheckedProblem& operator=(const CheckedProblem&) = delete;

  const Problem& problem() const { return problem_; }
  // For a backward pass, with precise_gradients where these need it.
  Problem problem_for(const Gradients& gradients) const;
  Device device() const { return tensors_.device(); }
  const CallSettings& settings() const { return settings_; }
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
  void read_fp8_scales();
  void read_modifiers();
  void read_bias_and_sinks();
  void read_mask();
  void read_lists();
  void read_window();
  void read_dropout();
  void read_functions();
  Signature read_captured();
  const CapturedGradient* captured_gradients(const heedful_tensor* d_captured) const;

  Shape batch() const;
  Shape batch_or_none(const heedful_tensor& tensor, int other_axes) const;
  Shape batch_of(bool packed) const;
  Axis heads() const { return {"H", &View::head, problem_.heads}; }
  Axis heads_of(const heedful_tensor& option) const;
  View sliced(View view, const heedful_tensor& option) const;
  bool has_packed_lists() const { return given(source_.q_offsets) && problem_.index_rows == 1; }
  Axis query_rows() const;
  Axis key_rows() const;
  Shape query_shape(const char* features, int64_t size) const;
  Shape key_shape(const char* features, int64_t size) const;
  Shape out_shape() const;
  Shape lse_shape() const;
  Shape score_shape(const Axis& head_axis) const;
  Shape sinks_shape() const;
  DTypes key_dtypes() const;
  DTypes own_or_fp32() const { return {widened(problem_.dtype()), DType::kFloat32}; }
  DTypes out_dtypes() const;
  void check_differentiable() const;

  const heedful_problem& source_;
  CallSettings settings_ = CallSettings::now();
  Operation operation_;
  TensorChecker tensors_;
  Problem problem_;
  int batch_rank_ = 0;
  std::optional<Captured> captured_;
  std::shared_ptr<const Function> score_mod_, mask_mod_;
  mutable std::vector<CapturedGradient> d_captured_;  // what gradients() points to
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
