// The gradient of a bias with no key axis: each row's sum of dS.
#pragma once

#include <cmath>

#include "cpu/softmax_ends.h"

namespace heedful::cpu {

// Raising all of a row's logits and its sink moves only lse, so the sum is d_lse less the sink's gradient,
// whereas adding up dS leaves the rounding of a 16-bit output. But a ring gives each call a part of the keys,
// with the lse of all. So that value is taken only for a row whose weights add up to 1.
template <class Real>
class RowBiasSums {
 public:
  RowBiasSums(const Shared<Real>& shared, const Gradients& gradients)
      : kernels_(shared.kernels),
        summed_(gradients.d_bias.given() && gradients.d_bias.column == 0 &&
                !bias_gradient_vanishes(shared.problem, gradients)),
        weighed_(summed_ && shared.problem.value_dim > 0 && size_of(shared.problem.q.dtype) == 2) {}

  void clear() {
    if (!summed_) return;
    d_scores_.fill(0);
    weights_.fill(0);
  }

  void add_logits(int strip, Lines<Real> logits, Saved<Real> saved) {
    if (!weighed_) return;
    Real tile[kStrip] = {};
    kernels_.sum_weights(logits, saved, tile);
    kernels_.add({tile, 0}, 1, kStrip, {&weights_[strip * kStrip], 0});
  }

  void add_gradient(int strip, Lines<Real> d_scores) {
    if (summed_) add_lines(kernels_, d_scores, &d_scores_[strip * kStrip]);
  }

  Real total(int lane, Real sink_weight, Real d_sink, Real d_lse) const {
    if (!summed_) return 0;
    const bool whole = weighed_ && std::abs(weights_[lane] + sink_weight - 1) < kNegligibleWeight;
    return whole ? d_lse - d_sink : d_scores_[lane];
  }

 private:
  static constexpr Real kNegligibleWeight = 0x1p-14;  // a sixteenth of fp16's epsilon

  const Kernels<Real>& kernels_;
  bool summed_, weighed_;
  typename SavedRows<Real>::Lanes d_scores_, weights_;
};

}  // namespace heedful::cpu
