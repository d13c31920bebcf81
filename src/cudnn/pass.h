// One pass laid out for cuDNN: its graph, and the workspace for whatever it cannot use in place.
#pragma once

#include <array>

#include "core/backend.h"
#include "cuda/kernels/cudnn/params.h"
#include "cuda/support/support.h"
#include "cudnn/graph.h"

namespace heedful::cuda::cudnn {

struct Repacking {
  View from, to;  // nothing to do unless both are given
  Extents extents{};
};

struct Pass {
  Graph graph;
  Pointers pointers{};
  IndicesParams indices;
  HardRowsParams tensors;  // as cuDNN reads and writes them
  std::array<Repacking, kQLengths> before, after;
  // The copies of inputs whose padding must be zeros, and their rows.
  std::array<View, kPackable> cleared;
  int32_t stored_queries = 0, stored_keys = 0;
  size_t stats_bytes = 0;
  size_t d_bias_bytes = 0;

  bool has(Slot slot) const { return graph.tensors[slot].given(); }
};

// For a request with no known limit; a backward pass if it has d_out. It only takes workspace.
Pass lay_out(const Request& request, int version, Call& call);

}  // namespace heedful::cuda::cudnn
