// The constants that several Hopper kernels share.
#pragma once

#include "cuda/hopper/budgets.h"
#include "cuda/hopper/operands.h"
#include "cuda/kernels/hopper/params.h"
#include "cuda/support/score_options.h"

namespace heedful::cuda::hopper {

template <class Params, class Tiles>
KernelSpec variant(const char* header, const char* name, const Params& params, const Tiles& tiles) {
  const Problem& problem = params.problem;
  KernelSpec spec(header, name);
  set_score_options(spec, problem, bias_is_tiled(problem), params.tiles.bias_cells.given());
  spec.set("kTileLists", params.lists.exist)
      .set("kSkewedBias", bias_is_skewed(problem))
      .set("kTileBits", params.lists.bits.possible)
      .set("kHeadDim", problem.head_dim)
      .set("kValueDim", problem.value_dim)
      .set("kQueryTile", tiles.query_tile)
      .set("kKeyTile", tiles.key_tile)
      .set("kStages", tiles.stages)
      .set("kHelperRegisters", tiles.helper_registers);
  return spec;
}

template <class Params>
KernelSpec key_stream_variant(const char* header, const char* name, const Params& params,
                              const KeyStreamTiles& tiles) {
  KernelSpec spec = variant(header, name, params, tiles);
  const DType operand_type = tiles.in_fp8 ? DType::kFloat8E4m3 : params.problem.dtype();
  spec.set("kKeyType", operand_type)
      .set("kSumsByProduct", tiles.sums_by_product)
      .set("kValueType", operand_type)
      .set("kQueryStages", tiles.query_stages)
      .set("kBiasStages", tiles.bias_stages)
      .set("kHeadsPerWarp", tiles.heads_per_warp)
      .set("kValuesInKeys", tiles.values_in_keys)
      .set("kResidentBlocks", tiles.resident_blocks)
      .set("kPackedHeads", tiles.packed_heads)
      .set("kWorkBatch", tiles.work_batch);
  return spec;
}

inline void set_maps(const Launcher& launcher, BackwardParams& params, int query_tile, int key_tile) {
  const Problem& problem = params.problem;
  params.q = row_map(launcher, problem.q, problem.head_dim, query_tile);
  params.k = row_map(launcher, problem.k, problem.head_dim, key_tile);
  params.v = row_map(launcher, problem.v, problem.value_dim, key_tile);
  params.d_out = row_map(launcher, params.gradients.d_out, problem.value_dim, query_tile);
  params.tiled_bias = tiled_bias(problem);
  params.bias = bias_map(launcher, problem, query_tile);
}

// The resident blocks fill their multiprocessor.
inline Grid persistent_grid(int64_t blocks, int consumer_warpgroups, int resident_blocks = 1) {
  return {.blocks = blocks,
          .threads = 128 * (consumer_warpgroups + 1),
          .shared_bytes = shared_bytes_of_block(resident_blocks),
          .dependent_launch = true};
}

}  // namespace heedful::cuda::hopper
