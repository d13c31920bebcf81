// The passes for fp32 inputs, whose kernels are in kernels/hopper/fp32/.
#pragma once

#include "cuda/hopper/backward_tuning.h"

namespace heedful::cuda::hopper::fp32 {

// What they do not serve of the request, or null. Both passes must come from one back end, so this depends on
// nothing that only the backward pass knows.
const char* lacking(const Request& request);

void forward(Launcher& launcher, const Problem& given, const Results& results);

// Part of hopper::backward(). It writes the deltas and the bias's gradient too.
void backward(Launcher& launcher, const BackwardParams& common);

// ---- The choices that are made for speed alone

// Than the portable kernels, which split their operands themselves.
bool is_faster(const Problem& problem, const DeviceInfo& device);

enum class Kernel : uint8_t { kForward, kQueryGradient, kKeyGradients };

// The key gradients' kernel takes only the tiles' sizes and `stages`.
struct Choices : KeyStreamTiles {
  bool ping_pong = false;  // in the forward pass
};

inline int pieces(const Problem& problem) { return problem.allow_tf32 ? 1 : 2; }

Choices choose(Kernel kernel, const Problem& problem, const DeviceInfo& device);

// Into how many parts the key gradients' work tiles cut their queries.
int choose_query_parts(const Problem& problem, const Policy& policy);

}  // namespace heedful::cuda::hopper::fp32
