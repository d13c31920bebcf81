// dQ for head sizes above 128 from a stored dS: five products instead of seven, a chunk of heads at a time.
#pragma once

#include <optional>

#include "cuda/kernels/hopper/stored_params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

struct ScoreChunks {
  StoredScores layout;
  int32_t heads = 0;  // of a chunk
  double gain = 0;    // in microseconds, over computing dS again
};

// None if dQ's kernel should compute dS again. `of_keys` is the policy of the kernel for dK and dV.
std::optional<ScoreChunks> choose_score_chunks(const Problem& problem, const Gradients& gradients,
                                               const Policy& of_keys, const DeviceInfo& device);

// Runs the kernel `of_keys` and dQ's on each chunk. `counters` has two zeros for each.
void run_score_chunks(Launcher& launcher, const KernelSpec& of_keys, const BackwardParams& common,
                      const Policy& policy, const ScoreChunks& chunks, uint32_t* counters);

}  // namespace heedful::cuda::hopper
