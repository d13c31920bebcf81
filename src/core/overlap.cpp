#include "core/overlap.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <span>

#include "core/arguments.h"
#include "core/fields.h"

namespace heedful {
namespace {

struct Step {
  int64_t stride = 0;
  int64_t size = 0;
};

// Whether some steps along one axis come to the same place as some along the other.
bool meet(Step a, Step b) {
  const int64_t unit = std::gcd(a.stride, b.stride);
  return b.stride / unit < a.size && a.stride / unit < b.size;
}

// The bytes [begin, end) that a tensor spans. The first and the last are its own, and all are if it is dense.
struct Footprint {
  const char* name = nullptr;
  uintptr_t begin = 0;
  uintptr_t end = 0;
  bool is_dense = true;
  bool overlaps_itself = false;

  bool holds(uintptr_t byte) const {
    return is_dense ? byte >= begin && byte < end : byte == begin || byte + 1 == end;
  }
  bool holds_an_end_of(const Footprint& other) const { return holds(other.begin) || holds(other.end - 1); }
};

Footprint footprint_of(const char* name, const heedful_tensor& tensor) {
  std::array<Step, HEEDFUL_MAX_RANK> steps;
  size_t count = 0;
  int64_t below = 0;
  for (int i = 0; i < tensor.rank; ++i) {
    if (tensor.sizes[i] == 1 || tensor.strides[i] == 0) continue;
    const Step step = {std::abs(tensor.strides[i]), tensor.sizes[i]};
    size_t place = count++;
    for (; place > 0 && steps[place - 1].stride > step.stride; --place) steps[place] = steps[place - 1];
    steps[place] = step;
    if (tensor.strides[i] < 0) below += step.stride * (step.size - 1);
  }

  Footprint footprint = {name};
  int64_t span = 1;
  double elements = 1;
  for (size_t i = 0; i < count; ++i) {
    const Step step = steps[i];
    footprint.is_dense &= step.stride == span;
    if (step.stride < span) {
      footprint.overlaps_itself |=
          std::ranges::any_of(std::span(steps).first(i), [&](Step faster) { return meet(faster, step); });
    }
    span += step.stride * (step.size - 1);
    elements *= static_cast<double>(step.size);
    footprint.overlaps_itself |= elements > static_cast<double>(span);
  }
  const int bytes = size_of(dtype_of(tensor));
  footprint.begin = reinterpret_cast<uintptr_t>(tensor.data) - below * bytes;
  footprint.end = footprint.begin + span * bytes;
  return footprint;
}

// Add the results first, and then check the inputs against them.
class Written {
 public:
  void add(const char* name, const heedful_tensor& tensor) {
    if (!given(tensor) || !has_elements(tensor)) return;
    const Footprint result = footprint_of(name, tensor);
    if (result.overlaps_itself)
      refuse(name, " has strides that make it overlap itself, but a result must not");
    check(result);
    results_.at(count_++) = result;
  }

  void check(const char* name, const heedful_tensor& tensor) const {
    if (given(tensor)) check_given(name, tensor);
  }

  void check(const heedful_problem& problem) const {
#pragma GCC unroll 64  // which leaves one test for each tensor, and reads no table
    for (const heedful_field& field : kFields) {
      if (field.kind != HEEDFUL_KIND_TENSOR) continue;
      const char* address = reinterpret_cast<const char*>(&problem) + field.offset;
      check(field.name, *reinterpret_cast<const heedful_tensor*>(address));
    }
    for (const heedful_tensor& tensor : std::span(problem.captured, problem.captured_count))
      check("a captured tensor", tensor);
  }

  void check(const heedful_results& saved) const {
    check("out", saved.out);
    check("lse", saved.lse);
    check("lse_residual", saved.lse_residual);
  }

  void check(const heedful_tangents& t) const {
    for (const heedful_tensor* tensor : {&t.q, &t.k, &t.v, &t.bias, &t.sinks, &t.out, &t.lse})
      check("one of the tangents", *tensor);
  }

  void check(const heedful_parts& parts) const {
    for (int64_t i = 0; i < parts.count; ++i) {
      check("one of outs", parts.outs[i]);
      check("one of lses", parts.lses[i]);
    }
  }

 private:
  [[gnu::noinline]] void check_given(const char* name, const heedful_tensor& tensor) const {
    if (has_elements(tensor)) check(footprint_of(name, tensor));
  }

  void check(const Footprint& other) const {
    for (const Footprint& result : std::span(results_).first(count_)) {
      if (result.holds_an_end_of(other) || other.holds_an_end_of(result)) {
        refuse(result.name, " overlaps ", other.name, ", but a result must have memory of its own");
      }
    }
  }

  std::array<Footprint, 5 + HEEDFUL_MAX_CAPTURED> results_;
  size_t count_ = 0;
};

}  // namespace

void check_overlap(const heedful_problem& problem, const heedful_results& results) {
  Written written;
  written.add("out", results.out);
  written.add("lse", results.lse);
  written.add("lse_residual", results.lse_residual);
  written.add("max_logits", results.max_logits);
  written.check(problem);
}

void check_overlap(const heedful_problem& problem, const heedful_tensor& weights) {
  Written written;
  written.add("weights", weights);
  written.check(problem);
}

void check_overlap(const heedful_problem& problem, const heedful_results& saved,
                   const heedful_gradients& gradients, const heedful_tangents* tangents) {
  Written written;
  written.add("d_q", gradients.d_q);
  written.add("d_k", gradients.d_k);
  written.add("d_v", gradients.d_v);
  written.add("d_bias", gradients.d_bias);
  written.add("d_sinks", gradients.d_sinks);
  for (int64_t n = 0; gradients.d_captured != nullptr && n < problem.captured_count; ++n)
    written.add("one of d_captured", gradients.d_captured[n]);
  written.check("d_out", gradients.d_out);
  written.check("d_lse", gradients.d_lse);
  if (tangents != nullptr) written.check(*tangents);
  written.check(saved);
  written.check(problem);
}

void check_overlap(const heedful_problem& problem, const heedful_results& saved,
                   std::span<const heedful_tangents> directions, const heedful_results& derivative) {
  Written written;
  written.add("the derivative of out", derivative.out);
  written.add("the derivative of lse", derivative.lse);
  for (const heedful_tangents& tangents : directions) written.check(tangents);
  written.check(saved);
  written.check(problem);
}

void check_overlap(const heedful_parts& parts, const heedful_results& merged) {
  Written written;
  written.add("out", merged.out);
  written.add("lse", merged.lse);
  written.check(parts);
}

void check_overlap(const heedful_parts& parts, const heedful_gradients& gradients) {
  // Against its own part and the first alone, so that the time stays linear.
  for (int64_t i = 0; i < parts.count; ++i) {
    Written written;
    written.add("one of d_outs", parts.d_outs[i]);
    written.add("one of d_lses", parts.d_lses[i]);
    written.check("d_out", gradients.d_out);
    written.check("d_lse", gradients.d_lse);
    written.check("one of outs", parts.outs[i]);
    written.check("one of lses", parts.lses[i]);
    if (i == 0) continue;
    written.check("d_outs[0]", parts.d_outs[0]);
    written.check("d_lses[0]", parts.d_lses[0]);
  }
}

}  // namespace heedful
