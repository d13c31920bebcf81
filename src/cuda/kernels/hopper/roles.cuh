// A block is one warpgroup of helper warps, which gives up its registers to the warpgroups that compute.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/schedule/pipe.cuh"

namespace heedful::cuda::hopper {

template <class... Maps>
HEEDFUL_DEVICE void prefetch_tensor_maps(const Maps&... maps) {
  (prefetch_tensor_map(maps), ...);
}

HEEDFUL_DEVICE void start_block() {
  fence_shared_for_async();
  sync_block();
  wait_for_previous_kernel();
}

// Call these once the barriers are initialised. Each role gets its warp's number among those of that role.
template <int kConsumers, int kHelperRegisters, int kResidentBlocks = 1, class Help, class Compute>
HEEDFUL_DEVICE void split_roles(Help help, Compute compute) {
  constexpr int kAtLaunch = launch_registers(kResidentBlocks * (kConsumers + 1));
  constexpr int kConsumerRegisters = (kAtLaunch * (kConsumers + 1) - kHelperRegisters) / kConsumers / 8 * 8;
  start_block();

  // Each role finds its warp anew: one value that lived in both would be spilled.
  if (uniform(thread_index() / kWarpgroup) == 0) {
    shrink_registers<kHelperRegisters>();
    help(uniform(thread_index() / 32));
  } else {
    grow_registers<kConsumerRegisters>();
    compute(uniform(thread_index() / 32 - 4));
  }
}

// Of three consumer warpgroups, the first has a role of its own.
template <int kHelperRegisters, int kFirstRegisters, int kOtherRegisters, class Help, class First,
          class Other>
HEEDFUL_DEVICE void split_three_roles(Help help, First first, Other other) {
  start_block();
  const int warpgroup = uniform(thread_index() / kWarpgroup);
  if (warpgroup == 0) {
    shrink_registers<kHelperRegisters>();
    help(uniform(thread_index() / 32));
  } else if (warpgroup == 1) {
    grow_registers<kFirstRegisters>();
    first(uniform(thread_index() / 32 - 4));
  } else {
    grow_registers<kOtherRegisters>();
    other(uniform(thread_index() / 32 - 8));
  }
}

}  // namespace heedful::cuda::hopper
