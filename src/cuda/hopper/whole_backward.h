// The backward kernel that takes a head's scores whole: its tiles, its time and its launch.
#pragma once

#include <optional>

#include "cuda/kernels/hopper/whole_params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

struct WholeTiles {
  int query_tile = 0;
  int key_tile = 0;
  int piece_keys = 0;
  int blocks = 1;  // of a multiprocessor
  int shared_bytes = 0;
  WholePlan plan;
  double time = 0;  // in microseconds on an H200

  int warpgroups() const { return ceil_div(greater(query_tile, key_tile), 64); }
};

// None if the kernel cannot serve.
std::optional<WholeTiles> choose_whole_tiles(const Problem& problem, const Results& results,
                                             const Gradients& gradients, const DeviceInfo& device);

// Part of backward(), whose operands and destinations `common` holds. It finds the bias's gradient too.
void whole_backward(Launcher& launcher, const BackwardParams& common, DType type, const WholeTiles& tiles);

}  // namespace heedful::cuda::hopper
