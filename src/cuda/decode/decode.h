// The forward pass for few queries against many keys, on sm_80 and later.
#pragma once

#include "cuda/launcher.h"

namespace heedful::cuda {

// Whether decode is the quicker way. It then takes any strides, and writes the padding too.
bool suits_decode(const Problem& problem);
void decode(Launcher& launcher, const Problem& problem, const Results& results);

}  // namespace heedful::cuda
