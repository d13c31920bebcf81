// Which gradients of captured tensors a block sums in shared memory first.
#pragma once

#include "cuda/kernels/portable/geometry.h"
#include "cuda/kernels/portable/params.h"

namespace heedful::cuda::portable {

// For the tensors whose bit is `wanted`, within `room` bytes. Returns how many bytes the tables take.
int place_on_chip(CapturedParams& params, const Captured& captured, int wanted, const Tiling& tiling,
                  int room);

}  // namespace heedful::cuda::portable
