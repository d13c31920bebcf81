// The constants that several Hopper kernels share.
#pragma once

#include "cuda/hopper/operands.h"
#include "cuda/hopper/tuning.h"
#include "cuda/kernels/hopper/params.h"
#include "cuda/support/score_options.h"

namespace heedful::cuda::hopper {

template <class Tiles>
KernelSpec variant(const char* header, const char* name, const Problem& problem, const Tiles& tiles) {
  KernelSpec spec(header, name);
  set_score_options(spec, problem, bias_is_tiled(problem));
  spec.set("kHeadDim", problem.head_dim)
      .set("kValueDim", problem.value_dim)
      .set("kQueryTile", tiles.query_tile)
      .set("kKeyTile", tiles.key_tile)
      .set("kStages", tiles.stages)
      .set("kHelperRegisters", tiles.helper_registers);
  return spec;
}

// Each block fills its multiprocessor.
inline Grid persistent_grid(int64_t blocks, int computing_warpgroups) {
  return {.blocks = blocks,
          .threads = 128 * (computing_warpgroups + 1),
          .shared_bytes = kSharedBytes,
          .starts_early = true};
}

}  // namespace heedful::cuda::hopper
