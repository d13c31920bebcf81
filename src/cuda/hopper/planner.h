// Builds a kernel's Schedule: here if all sequences are alike, and else by launching the Plan kernel.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

struct Planned {
  Schedule schedule;
  int32_t query_slots = 0;  // by most_tiles()
  int32_t key_slots = 0;
  int64_t blocks = 0;
};

// The sequence that every one equals if the problem is not ragged; otherwise a guess at the longest.
Sequence typical_sequence(const Problem& problem);

// The tiles of one side of all sequences; with lengths on the device, the most there can be.
int32_t most_tiles(const Problem& problem, const Side& side, int32_t tile);

// The ticket counter is cleared only if the problem is ragged.
Planned plan(Launcher& launcher, const Problem& problem, const Policy& policy);

// For kernels whose items are independent query tiles. The schedule is ready to use.
Planned plan_query_items(Launcher& launcher, const Problem& problem, int query_tile, int key_tile);

}  // namespace heedful::cuda::hopper
