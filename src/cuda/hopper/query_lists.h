// kv_indices with a list of whole key tiles for each query, as in NSA, MiniMax and MoBA. The kernels are in
// kernels/hopper/query_lists.
#pragma once

#include <optional>
#include <string>

#include "cuda/launcher.h"

namespace heedful::cuda::hopper::query_lists {

bool has_them(const Problem& problem);
// For such a problem, if the back end serves its types.
std::optional<std::string> decline(const Request& request);

void forward(Launcher& launcher, const Problem& problem, const Results& results);
void backward(Launcher& launcher, const Problem& problem, const Results& results, const Gradients& gradients);

}  // namespace heedful::cuda::hopper::query_lists
