#pragma once

#include "core/base.h"

namespace heedful::cuda {

// How a read ranks its data among what the L2 cache holds.
enum class Retention : uint8_t { kNormal, kLeavesFirst, kUnchanged };

}  // namespace heedful::cuda
