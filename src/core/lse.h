// What keeps a row's log-sum-exp exact when its logits are huge.
#pragma once

#include "core/base.h"

namespace heedful {

// A row whose largest logit passes this is not safe in exp2(logit * log2(e) - offset): the offset's own
// rounding would show. Such rows subtract first.
constexpr float kHugeLogit = 2048.0F;

// maximum + log_sum, and what that sum lost in rounding. A row with no key has maximum -inf and log_sum 0.
template <class Real>
struct SplitLse {
  Real lse;
  Real residual;
};

template <class Real>
HEEDFUL_INLINE SplitLse<Real> split_lse(Real maximum, Real log_sum) {
  const Real lse = maximum + log_sum;
  const bool finite = lse - lse == 0;  // NOLINT(misc-redundant-expression): false for infinities and NaN
  return {lse, finite ? (maximum - lse) + log_sum : Real{0}};
}

}  // namespace heedful
