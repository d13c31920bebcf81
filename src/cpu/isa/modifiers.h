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
  static void modify(Lines<Real> logits, const Modifiers& modifiers, const LogitPlace& place, Real* slopes) {
    if (modifiers.softcap > 0) softcap(logits, modifiers.softcap, slopes);
    if (modifiers.alibi.given()) alibi(logits, *modifiers.alibi.at<float>(place.batch, place.head), place);
  }

 private:
  static void softcap(Lines<Real> logits, double given_cap, Real* slopes) {
    // Kept where both it and its inverse are far from underflow.
    constexpr double kMost = sizeof(Real) == 8 ? 1e200 : 1e25;
    const auto cap = static_cast<Real>(clamped(given_cap, 1 / kMost, kMost));
    const Real inverse = 1 / cap;
    Softmax<Isa>::for_each_vector(logits, [&](Real* at, int, int) {
      const Vec tanh = Exponential<Isa>::tanh(Isa::load(at) * inverse);
      Isa::store(at, tanh * cap);
      if (slopes != nullptr) Isa::store(slopes + (at - logits.data), softcap_slope(tanh));
    });
  }

  static void alibi(Lines<Real> logits, Real slope, const LogitPlace& place) {
    for_each_distance(logits, place, [&](Real* at, Vec distance) {
      Isa::store(at, Isa::load(at) - slope * (distance < 0 ? -distance : distance));
    });
  }

  // Calls visit(address, distances) for each vector.
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void for_each_distance(Lines<Real> logits, const LogitPlace& place,
                                                     Visit visit) {
    const auto first = static_cast<Real>(place.distance);
    const auto lane_step = static_cast<Real>(place.lane_step);
    const auto line_step = static_cast<Real>(place.line_step);
    Softmax<Isa>::for_each_vector(logits, [&](Real* at, int line, int lane) {
      const Vec lanes = Isa::template lane_numbers<Vec>() + static_cast<Real>(lane);
      visit(at, lanes * lane_step + (first + line_step * static_cast<Real>(line)));
    });
  }
};

}  // namespace heedful::cpu
