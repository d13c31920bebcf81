// Where a score_mod finds its tensors' addresses, sizes and strides: before its kernel's parameters. No
// launch has to put them there, and they take neither registers nor loads.
#pragma once

#include "core/problem.h"

namespace heedful::cuda {

template <class Kernel>
struct WithCaptured : Kernel {
  struct Params {
    Captured captured;
    typename Kernel::Params own;
  };
  static_assert(sizeof(Params) == sizeof(typename Kernel::Params) + sizeof(Captured), "the host adds no gap");

  static HEEDFUL_DEVICE void run(const Params& params) { Kernel::run(params.own); }
};

// `problem` must be the one in the kernel's parameters, and no copy of it.
template <class Config>
HEEDFUL_DEVICE const Captured* captured_by_score_mod(const Problem& problem) {
  if constexpr (Config::ScoreMod::kReadsTensors) {
    using Params = typename Config::Kernel::Params;
    // NVRTC has no offsetof.
    const auto* const nowhere = reinterpret_cast<const Params*>(alignof(Params));  // NOLINT(*-int-to-ptr)
    const auto offset =
        reinterpret_cast<const char*>(&nowhere->problem) - reinterpret_cast<const char*>(nowhere);
    return reinterpret_cast<const Captured*>(reinterpret_cast<const char*>(&problem) - offset) - 1;
  } else {
    return nullptr;
  }
}

}  // namespace heedful::cuda
