// The score modifiers on the CPU, for every pass and for decoding.
#pragma once

#include "cpu/isa/softmax.h"

namespace heedful::cpu {

template <class Isa>
class Modifying {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  // In the contract's order. Each has a loop of its own, so that one that is off costs nothing.
  static void modify(Lines<Real> logits, const Modifiers& modifiers, const Distances<Real>& distances,
                     Real* derivatives) {
    if (modifiers.softcap > 0) softcap(logits, modifiers.softcap, derivatives);
    if (modifiers.alibi.given()) alibi(logits, distances);
  }

 private:
  static void softcap(Lines<Real> logits, double given_cap, Real* derivatives) {
    // Kept where both it and its inverse are far from underflow.
    constexpr double kMost = sizeof(Real) == 8 ? 1e200 : 1e25;
    const auto cap = static_cast<Real>(clamped(given_cap, 1 / kMost, kMost));
    const Real inverse = 1 / cap;
    Softmax<Isa>::for_each_vector(logits, [&](Real* at, int, int) {
      const Vec tanh = Exponential<Isa>::tanh(Isa::load(at) * inverse);
      Isa::store(at, tanh * cap);
      if (derivatives != nullptr) Isa::store(derivatives + (at - logits.data), softcap_derivative(tanh));
    });
  }

  static void alibi(Lines<Real> logits, const Distances<Real>& distances) {
    Softmax<Isa>::for_each_vector(logits, [&](Real* at, int line, int lane) {
      const Vec distance = Isa::load(distances.lanes + lane) + distances.lines[line];
      Isa::store(at,
                 Isa::load(at) - Isa::load(distances.slopes + lane) * (distance < 0 ? -distance : distance));
    });
  }
};

}  // namespace heedful::cpu
