// The score modifiers, which act on a logit after the scale and before the bias: which there are, what the
// rest of the library must know of each, and the arithmetic that back ends share.
#pragma once

#include "core/view.h"

namespace heedful {

struct Function;  // which only the host can read

struct Modifier {
  const char* name;      // in the log
  const char* constant;  // of a GPU kernel's Config, which says whether it is on
  bool on;
  bool needs_logits = false;      // so a kernel cannot leave the scale to its exponential
  bool needs_derivative = false;  // it does more than add a term, so the backward pass needs its derivative
  bool uses_distance = false;     // which is query + diagonal - key
};

struct Modifiers {
  double softcap = 0;  // 0 is off
  View alibi;
  const Function* score_mod = nullptr;
  bool score_mod_needs_derivative = false;

  template <class Visit>
  HEEDFUL_INLINE void for_each(Visit visit) const {
    visit({.name = "score_mod",
           .constant = "kScoreMod",
           .on = score_mod != nullptr,
           .needs_logits = true,
           .needs_derivative = score_mod_needs_derivative});
    visit({.name = "softcap", .constant = "kSoftcap", .on = softcap > 0, .needs_derivative = true});
    visit({.name = "alibi",
           .constant = "kAlibi",
           .on = alibi.given(),
           .needs_logits = true,
           .uses_distance = true});
  }

  // Of those that are on, and have the trait.
  HEEDFUL_INLINE int count(bool Modifier::* trait = &Modifier::on) const {
    int found = 0;
    for_each([&](const Modifier& modifier) { found += modifier.on && modifier.*trait ? 1 : 0; });
    return found;
  }
  HEEDFUL_INLINE bool any() const { return count() > 0; }
  HEEDFUL_INLINE bool need_logits() const { return count(&Modifier::needs_logits) > 0; }
  HEEDFUL_INLINE bool need_derivative() const { return count(&Modifier::needs_derivative) > 0; }
  HEEDFUL_INLINE bool use_distance() const { return count(&Modifier::uses_distance) > 0; }
};

// The derivative of cap * tanh(x / cap), from that tanh. Real is a scalar or a vector.
template <class Real>
HEEDFUL_INLINE Real softcap_derivative(Real tanh) {
  return 1 - tanh * tanh;
}

}  // namespace heedful
