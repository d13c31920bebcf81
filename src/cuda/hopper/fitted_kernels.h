// When a kernel that is fitted to a call's lengths may replace the one that serves any length.
#pragma once

#include "core/problem.h"

namespace heedful::cuda::hopper {

// Each function compiles kernels of its own, for seconds, so a new length must save much to ask for more.
inline double microseconds_to_beat(const Problem& problem, double of_any_length) {
  constexpr double kLeastShare = 0.05;
  constexpr double kLeastMicroseconds = 20;
  return problem.has_functions() ? (1 - kLeastShare) * of_any_length - kLeastMicroseconds : of_any_length;
}

}  // namespace heedful::cuda::hopper
