#pragma once

#include "cuda/kernels/scores/tile_map.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

// Summarises the problem's mask and segments in the workspace; launches nothing if it has neither.
TileMap scan_tiles(Launcher& launcher, const Problem& problem);

}  // namespace heedful::cuda
