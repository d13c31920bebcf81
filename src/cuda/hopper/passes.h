#pragma once

#include "cuda/hopper/backward_tuning.h"
#include "cuda/hopper/planner.h"
#include "cuda/kernels/hopper/params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

// The key tile of forward_in_fp8(), or 0 if that cannot serve the problem.
int fp8_key_tile(const Problem& problem);

void forward(Launcher& launcher, const Problem& problem, const Results& results);
void forward_in_fp8(Launcher& launcher, const Problem& problem, const CopyPlan& plan, const Results& results);
void backward(Launcher& launcher, const Problem& problem, const Results& results, const Gradients& gradients,
              bool unrounds_lone_values);

// What the backward pass for head sizes above 256 does not serve, of that which the forward pass does.
std::optional<std::string> decline_wide_backward(const Problem& problem, const DeviceInfo& device);
std::optional<std::string> decline_token_backward(const Problem& problem);

// Parts of backward() for those sizes, without and with lists. They write the deltas, and gradients of
// `type`.
void wide_backward(Launcher& launcher, const BackwardParams& params, DType type);
void token_backward(Launcher& launcher, const BackwardParams& common, DType type);

// Whether backward() finds the gradients of captured tensors too.
bool sums_diagonals(const Problem& problem, const Gradients& gradients);

// Parts of backward(), before a kernel whose work tiles are key tiles.
BackwardScratch take_statistics(Call& call, const Problem& problem, const BackwardTiles& tiles,
                                const Planned& planned);
void launch_prologue(Launcher& launcher, const BackwardParams& params, const BackwardTiles& tiles,
                     const Planned& planned);

// Part of backward(), after the prologue. `given` is the problem as the caller gave it.
void bias_gradient(Launcher& launcher, const BackwardParams& common, const Problem& given);

}  // namespace heedful::cuda::hopper
