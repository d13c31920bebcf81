#pragma once

#include "core/base.h"

namespace heedful::cuda {

// The driver's opaque description of a tensor, for TMA.
struct alignas(64) TensorMap {
  uint64_t opaque[16] = {};
};

}  // namespace heedful::cuda
