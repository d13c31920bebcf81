#pragma once

#include "cuda/kernels/sparse/balance.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

inline KernelSpec with_tiling(KernelSpec spec, const Tiling& tiling) {
  return spec.set("kQueryTile", tiling.query_tile)
      .set("kKeyTile", tiling.key_tile)
      .set("kByKeys", tiling.by_keys)
      .set("kPackedHeads", tiling.packed_heads)
      .set("kHeadsPerWarp", tiling.heads_per_warp);
}

// How many successive heads have the same lists.
int32_t heads_sharing_lists(const Problem& problem, bool scans_bias);

// In the workspace. There are none without a mask, a scanned bias, kv_indices or segments. Only kv_indices
// must have them: where the others' would outgrow the inputs, a kernel asks the TileMap as it walks.
// `takes_bits`: the kernel loads TileBits.
ListsOfSides list_tiles(Launcher& launcher, const Problem& problem, const TileMap& map, const Tiling& tiling,
                        bool takes_bits = false);

// For sequences that are alike, whose work tiles each serve `unit_heads` query heads. The tables are empty if
// no list can be long enough to matter.
PieceTables choose_piece_tables(const Problem& problem, const ListsOfSides& lists, const Tiling& tiling,
                                int32_t unit_heads, int blocks);
// Takes workspace for the tables, and fills them.
void balance_lists(Launcher& launcher, const Problem& problem, const ListsOfSides& lists,
                   const Tiling& tiling, int32_t unit_heads, PieceTables& tables, uint32_t* merge_count);

}  // namespace heedful::cuda
