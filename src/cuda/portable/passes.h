// The portable kernels' passes, each from a problem with any strides.
#pragma once

#include "cuda/launcher.h"

namespace heedful::cuda::portable {

// A problem without values has no out: forward then writes only lse, and backward takes d_out as the gradient
// of the weights.
void forward(Launcher& launcher, const Problem& problem, const Results& results);
void backward(Launcher& launcher, const Problem& problem, const Results& results, const Gradients& gradients);

// The attention weights, from the lse in `results`.
void weights(Launcher& launcher, const Problem& problem, const Results& results, const View& weights);

}  // namespace heedful::cuda::portable
