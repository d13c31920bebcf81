// What cuDNN cannot do, or does wrong, as far as that is known without asking it.
#pragma once

#include <optional>

#include "core/backend.h"
#include "cuda/support/support.h"
#include "cudnn/graph.h"

namespace heedful::cuda::cudnn {

// The reason, or null. The version is 91002 for 9.10.2.
const char* known_limit(const Request& request, int version);

// The window as cuDNN takes it, if it can.
std::optional<Band> band_of(const Problem& problem);

// cuDNN's forward kernel for one query lets its warps add up in any order, so the last bits do not repeat.
// Such a pass is shown a second query, as padding, which leads cuDNN to its ordinary kernel.
bool pads_query(const Request& request);
Extents shown_query_extents(const Request& request, int64_t columns);

// The most rows that cuDNN is told a sequence of this side has.
int32_t planned_rows(const Side& side);

// The next of a few sizes, so that packed batches of similar size share a plan.
int64_t size_class(int64_t size);

}  // namespace heedful::cuda::cudnn
