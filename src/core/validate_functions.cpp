// The contract's rules on score_mod, mask_mod and the tensors that they capture.
#include <algorithm>
#include <cstdlib>

#include "core/validate.h"

namespace heedful {
namespace {

static_assert(Captured::kTensors == HEEDFUL_MAX_CAPTURED && Captured::kAxes == HEEDFUL_MAX_CAPTURED_AXES);

constexpr DTypes kCapturedTypes = {DType::kBool,     DType::kInt32,   DType::kInt64,  DType::kFloat16,
                                   DType::kBfloat16, DType::kFloat32, DType::kFloat64};

Shape any_shape(int rank) {
  Shape shape;
  for (int axis = 0; axis < rank; ++axis) shape = shape + Axis{"axis", &View::column};
  return shape;
}

double element_count(const heedful_tensor& tensor) {
  double count = 1;
  for (int axis = 0; axis < tensor.rank; ++axis) count *= static_cast<double>(tensor.sizes[axis]);
  return count;
}

void use_band_as_window(Problem& problem, std::span<const heedful_tensor> captured) {
  const Function& mask = *problem.mask_mod;
  const auto [lowest, highest, offset] = mask.band;
  problem.bottom_right &= mask.band.is_open();
  problem.diagonal = clamped<int64_t>(0, lowest, highest);
  if (lowest != INT64_MIN) problem.window_left = problem.diagonal - lowest;
  if (highest != INT64_MAX) problem.window_right = highest - problem.diagonal;
  if (offset) {
    const heedful_tensor& tensor = captured[offset->tensor];
    problem.diagonals = {tensor.data, dtype_of(tensor), 0, offset->by_batch ? tensor.strides[0] : 0};
  }
  // Only a back end that serves functions clears the gradients of captured tensors.
  const bool may_go =
      problem.modifiers.score_mod != nullptr ||
      std::ranges::none_of(captured, [](const heedful_tensor& x) { return kFloats.has(x.dtype); });
  const Node& rest = mask.nodes[mask.result];
  if (may_go && rest.op == Op::kConstant && rest.constant != 0) problem.mask_mod = nullptr;
  if (!problem.has_functions()) problem.captured = nullptr;
}

int32_t aligned_elements(const heedful_tensor& tensor) {
  constexpr int64_t kBytes = 16;
  const int64_t piece = kBytes / size_of(dtype_of(tensor));
  const int last = tensor.rank - 1;
  if (tensor.device_type == HEEDFUL_DEVICE_CPU || last < 0 || tensor.strides[last] != 1 ||
      reinterpret_cast<uintptr_t>(tensor.data) % kBytes != 0) {
    return 0;
  }
  for (int axis = 0; axis < last; ++axis) {
    if (tensor.sizes[axis] > 1 && tensor.strides[axis] % piece != 0) return 0;
  }
  return static_cast<int32_t>(std::min<int64_t>(tensor.sizes[last], Signature::kMostAligned) / piece * piece);
}

}  // namespace

Signature CheckedProblem::read_captured() {
  const int64_t count = source_.captured_count;
  if (count < 0 || count > Captured::kTensors) {
    refuse("the functions capture ", count, " tensors, but may capture at most ", Captured::kTensors);
  }
  if (count > 0 && source_.captured == nullptr) refuse("captured is NULL, but captured_count is ", count);
  const bool has_scores = has_elements(source_.q) && problem_.keys.rows > 0;
  Captured& captured = captured_.emplace();
  if (count > 0) problem_.captured = &captured;
  Signature signature;
  int axes = 0;
  for (const heedful_tensor& tensor : std::span(source_.captured, count)) {
    constexpr const char* kName = "a captured tensor";
    check_outline(kName, tensor, kCapturedTypes, 0, HEEDFUL_MAX_RANK, "a tensor of at most 5 axes");
    tensors_.required(kName, tensor, any_shape(tensor.rank), kCapturedTypes);
    if (has_scores && !has_elements(tensor)) refuse(kName, " is empty, so every index is out of its range");
    if (axes + tensor.rank > Captured::kAxes) {
      refuse("the captured tensors may have at most ", Captured::kAxes, " axes together");
    }
    captured.data[signature.tensors.size()] = tensor.data;
    int64_t reach = 0;
    for (int axis = 0; axis < tensor.rank; ++axis, ++axes) {
      const int64_t size = tensor.sizes[axis];
      if (size > kMostRows) refuse(kName, " has an axis of ", size, ", but sizes must be below 2^31");
      captured.sizes[axes] = static_cast<int32_t>(size);
      captured.strides[axes] = size > 1 ? tensor.strides[axis] : 0;
      reach += std::abs(captured.strides[axes]) * (size - 1);
    }
    signature.tensors.push_back({dtype_of(tensor), tensor.rank,
                                 reach <= INT32_MAX && element_count(tensor) <= INT32_MAX,
                                 aligned_elements(tensor)});
  }
  return signature;
}

void CheckedProblem::read_functions() {
  if (source_.score_mod.count == 0 && source_.mask_mod.count == 0) {
    if (source_.captured_count != 0) refuse("captured is given, but needs a score_mod or a mask_mod");
    return;
  }
  if (std::max(problem_.inner_batch, problem_.heads) > kMostRows) {
    refuse("with a score_mod or a mask_mod, B and H must be below 2^31");
  }
  Signature signature = read_captured();
  signature.is_short = std::max<int64_t>({problem_.inner_batch, problem_.heads, problem_.queries.rows,
                                          problem_.keys.rows}) < Signature::kShort;
  signature.has_narrow_inputs = size_of(problem_.dtype()) <= 2;
  score_mod_ = checked_function(source_.score_mod, signature);
  signature.is_mask = true;
  signature.takes_band = problem_.window_left == kUnbounded && problem_.window_right == kUnbounded &&
                         !problem_.diagonals.given() && !problem_.lookback.given() &&
                         !problem_.modifiers.use_distance();
  mask_mod_ = checked_function(source_.mask_mod, signature);
  const std::span captured(source_.captured, source_.captured_count);
  // The function itself must meet an index that is out of range.
  if (const std::optional<Offset> offset = mask_mod_ != nullptr ? mask_mod_->band.offset : std::nullopt;
      offset && offset->by_batch && captured[offset->tensor].sizes[0] < problem_.inner_batch) {
    signature.takes_band = false;
    mask_mod_ = checked_function(source_.mask_mod, signature);
  }
  problem_.mask_mod = mask_mod_.get();
  // The option takes a tenth less time. Only a call with a function clears the gradients of captured tensors.
  const bool is_softcap = score_mod_ != nullptr && score_mod_->softcap > 1e-30 && score_mod_->softcap < 1e30;
  if (is_softcap && problem_.modifiers.softcap == 0 &&
      (problem_.captured == nullptr || mask_mod_ != nullptr)) {
    problem_.modifiers.softcap = score_mod_->softcap;
    score_mod_ = nullptr;
  }
  problem_.modifiers.score_mod = score_mod_.get();
  problem_.modifiers.score_mod_needs_derivative = score_mod_ != nullptr && score_mod_->derivative != kNoNode;
  if (mask_mod_ != nullptr && signature.takes_band) use_band_as_window(problem_, captured);
}

// Most of dS cancels along a row. What is left in 16 bits, as in the gradient of a gain for each head, can
// be little more than the rounding of out.
Problem CheckedProblem::problem_for(const Gradients& gradients) const {
  Problem problem = problem_;
  if (gradients.d_captured == nullptr || score_mod_ == nullptr || size_of(problem.dtype()) != 2)
    return problem;
  problem.precise_gradients |= std::ranges::any_of(score_mod_->partials, [&](const Partial& partial) {
    return gradients.d_captured[partial.tensor].elements > 0 &&
           (score_mod_->nodes[partial.element].depends & kOnKey) == 0;
  });
  return problem;
}

const CapturedGradient* CheckedProblem::captured_gradients(const heedful_tensor* d_captured) const {
  if (d_captured == nullptr) return nullptr;
  d_captured_.assign(Captured::kTensors, {});
  bool is_wanted = false;
  for (int64_t n = 0; n < source_.captured_count; ++n) {
    constexpr const char* kName = "one of d_captured";
    const heedful_tensor& gradient = d_captured[n];
    const heedful_tensor& tensor = source_.captured[n];
    if (!given(gradient)) continue;
    if (!kFloats.has(tensor.dtype))
      refuse("d_captured[", n, "] is given, but its tensor is not floating-point");
    const Shape shape = any_shape(tensor.rank).sized_like(tensor);
    const DType dtype = lse_dtype(problem_.dtype());
    tensors_.required(kName, gradient, shape, {dtype}, Role::kResult);
    if (!has_elements(gradient)) continue;
    const auto size = [&](int place) { return size_from_end(tensor, place); };
    check_count("the sizes of one of d_captured", {size(5), size(4), size(3), size(2), size(1)});
    const heedful_tensor compact = compact_tensor(shape, dtype, device());
    for (int axis = 0; axis < tensor.rank; ++axis) {
      if (tensor.sizes[axis] > 1 && gradient.strides[axis] != compact.strides[axis])
        refuse("d_captured[", n, "] has gaps or another order, but must be compact");
    }
    d_captured_[n] = {gradient.data, tensor.rank == 0 ? 1 : compact.strides[0] * compact.sizes[0]};
    is_wanted = true;
  }
  return is_wanted ? d_captured_.data() : nullptr;
}

}  // namespace heedful
