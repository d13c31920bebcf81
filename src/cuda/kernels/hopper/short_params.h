// What the host passes to the backward kernel for short sequences.
#pragma once

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {

constexpr int kRunRows = 16;  // queries of one head, for one warp
constexpr int kStepRuns = 4;
constexpr int kStepRows = kStepRuns * kRunRows;
constexpr int kShortProducerRegisters = 32;

// A unit of work is one key head of one sequence, or a part of the queries that see it.
struct ShortParams {
  TensorMap q, k, v, d_out, out;
  Problem problem;
  Results results;
  Gradients gradients;
  ScoreConstants constants;
  View deltas;      // shaped like lse, with kWritesDeltas
  View query_sums;  // shaped like q, in fp32, with kManyKeyTiles
  uint32_t units = 0;
  int32_t group = 1;
  int32_t parts = 1;  // which write to as many tensors, these strides apart
  int64_t d_k_part = 0;
  int64_t d_v_part = 0;
};

// Of shared memory, beside the tiles.
constexpr int short_extra_bytes(int stages, int consumers) { return 4352 + 704 * stages + 4096 * consumers; }

}  // namespace heedful::cuda::hopper
