// Brings tensors into the form that the kernels read in place: rows of whole, aligned 16 bytes.
#pragma once

#include "cuda/launcher.h"
#include "cuda/support/support.h"

namespace heedful::cuda::hopper {

bool tma_can_read(const View& view, const Extents& extents);

// `view` itself, or a copy in the workspace.
View readable(Launcher& launcher, const View& view, DType dtype, const Extents& extents);

// The problem with readable q, k, v and tiled bias, and without the tables that an empty side leaves with no
// entry.
Problem readable(Launcher& launcher, const Problem& problem);

// The view with a row stride that TMA takes, if it has one row at most.
View with_row_stride(View view, const Extents& extents);

// Whether TMA can store tiles of this result, which is absent or has aligned rows.
bool takes_tiles(const View& result);

// Whether the bias comes through shared memory, once it is readable.
bool bias_is_tiled(const Problem& problem);
// Whether its rows then come as they lie in pieces of 16 bytes, since TMA cannot bring them.
bool bias_is_skewed(const Problem& problem);
// Of one such tile; 0 if there are none.
int bias_tile_bytes(const Problem& problem, int queries, int keys);
// With strides that count 16 bits, as tiles do.
View in_16_bits(View view);
View tiled_bias(const Problem& problem);

// The map that Rows, in kernels/hopper/tile.cuh, describes.
TensorMap row_map(const Launcher& launcher, const View& view, int64_t columns, int box_rows);
TensorMap bias_map(const Launcher& launcher, const Problem& problem, int box_rows);

}  // namespace heedful::cuda::hopper
