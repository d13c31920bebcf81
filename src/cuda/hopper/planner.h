// Builds a kernel's schedule: here if all sequences are alike or the call is small, and else by launching a
// kernel that does.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

struct Planned {
  Schedule schedule;
  int32_t query_slots = 0;  // at most
  int32_t key_slots = 0;
  int64_t blocks = 0;
  bool on_device = false;
};

// The sequence that every one equals if the problem is not ragged; otherwise a guess at the longest.
Sequence typical_sequence(const Problem& problem);

// The tiles of one side of all sequences; with lengths on the device, the most there can be.
int32_t most_query_tiles(const Problem& problem, const Tiling& tiling);
int32_t most_key_tiles(const Problem& problem, const Tiling& tiling);

// The tile index counter is cleared only by a plan on the device.
Planned plan(Launcher& launcher, const Problem& problem, const Policy& policy,
             const PieceTables& tables = {});

// For kernels whose work tiles are independent query tiles. The schedule is ready to use. Without `draws` the
// kernel reads no counter.
Policy query_work_policy(const Problem& problem, const DeviceInfo& device, const Tiling& tiling);
Planned plan_query_work(Launcher& launcher, const Problem& problem, const Policy& policy,
                        const PieceTables& tables = {}, bool draws = true);

// ---- Split-KV

// Into how many parts each work tile is best cut, if all sequences are alike.
int32_t splits_on_host(const Problem& problem, const Tiling& tiling, int blocks, int finest_cut);

// For `count` parts. Their counter is not cleared.
Partials take_partials(Call& call, const Problem& problem, const Tiling& tiling, int64_t count);

// Fills in `schedule` and `partials`, and returns the number of blocks. The planner fills the padding too.
int64_t plan_splits(Launcher& launcher, const Problem& problem, const Tiling& tiling, int finest_cut,
                    float compute_bias, const Padding& padding, SplitSchedule& schedule, Partials& partials);
void merge_splits(Launcher& launcher, const Problem& problem, const Tiling& tiling,
                  const SplitMergeParams& params);

}  // namespace heedful::cuda::hopper
