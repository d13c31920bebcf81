// What cuDNN cannot do, or does wrong, as far as that is known without asking it.
#pragma once

#include <optional>

#include "core/backend.h"
#include "cudnn/graph.h"

namespace heedful::cuda::cudnn {

// The reason, or null. The version is 91002 for 9.10.2.
const char* known_limit(const Request& request, int version);
// Those of every version, which need no library to be loaded.
const char* known_limit(const Request& request);

// The window as cuDNN takes it, if it can.
std::optional<Band> band_of(const Problem& problem, bool tries_bottom_right_first = false);

}  // namespace heedful::cuda::cudnn
