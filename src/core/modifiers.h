// The score modifiers' arithmetic. Real is a scalar or a vector; the caller supplies tanh.
#pragma once

#include "core/base.h"

namespace heedful {

// A row whose largest logit passes this is not safe in exp2(logit * log2(e) - offset): the offset's own
// rounding would show. Such rows subtract first.
constexpr float kHugeLogit = 2048.0F;

// The derivative of cap * tanh(x / cap), from that tanh.
template <class Real>
HEEDFUL_INLINE Real softcap_slope(Real tanh) {
  return 1 - tanh * tanh;
}

// distance is query + diagonal - key.
template <class Real, class Slope>
HEEDFUL_INLINE Real with_alibi(Real logit, Slope slope, Real distance) {
  return logit - slope * (distance < 0 ? -distance : distance);
}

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
