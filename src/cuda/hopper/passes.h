#pragma once

#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

void forward(Launcher& launcher, const Problem& problem, const Results& results);
void backward(Launcher& launcher, const Problem& problem, const Results& results, const Gradients& gradients);

}  // namespace heedful::cuda::hopper
