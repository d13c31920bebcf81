// The backward kernel for short sequences: its tiles, and whether it is the faster one.
#pragma once

#include <optional>

#include "cuda/kernels/hopper/short_params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

struct ShortTiles {
  int key_tile = 64;
  int score_groups = 1;
  int sum_groups = 1;
  int stages = 2;
  int key_stages = 1;
  int score_registers = 0;
  int sum_registers = 0;
  int parts = 1;

  int warpgroups() const { return 1 + score_groups + sum_groups; }
};

// Of the kernels that serve any length, in microseconds on an H200.
double time_in_tiled_kernels(const Problem& problem, const Gradients& gradients, const DeviceInfo& device);

// None if the other kernels should run.
std::optional<ShortTiles> choose_short_tiles(const Problem& problem, const Results& results,
                                             const Gradients& gradients, const DeviceInfo& device);

void backward_of_short(Launcher& launcher, const Problem& problem, const Results& results,
                       const Gradients& gradients, const ShortTiles& tiles);

}  // namespace heedful::cuda::hopper
