// What the host passes to the kernels that run before and after cuDNN's.
#pragma once

#include "core/problem.h"

namespace heedful::cuda::cudnn {

constexpr int kBlockThreads = 256;
constexpr int kWarpRows = 256;  // a warp takes rows in runs of this many

// Each pointer is into the workspace, and null if cuDNN does not take that tensor.
struct IndicesParams {
  static constexpr int kPackedTensors = 9;

  // Where each sequence of one packed tensor begins, in elements.
  struct Offsets {
    int64_t* entries = nullptr;
    int64_t row_stride = 0;
    bool of_keys = false;
  };

  Problem problem;
  int64_t sequences = 0;     // those beyond the problem's are empty
  int32_t most_queries = 0;  // a sequence with more is kept from cuDNN: both its lengths are 0
  int32_t most_keys = 0;
  int32_t* q_lengths = nullptr;
  int32_t* kv_lengths = nullptr;
  int32_t* pages = nullptr;
  int64_t* seed = nullptr;
  int64_t* seed_offset = nullptr;
  Offsets offsets[kPackedTensors];
};

// q, k, v, out and their gradients have aligned rows of at most 256 elements, and there is one batch axis.
struct HardRowsParams {
  Problem problem;
  Results results;
  Gradients gradients;
  View stats;                          // cuDNN's own lse
  const int32_t* q_lengths = nullptr;  // as cuDNN has them, if it has any
  uint32_t* found = nullptr;           // [0]: there are hard rows; [1]: some of them have weights
  int32_t slices = 1;                  // how many warps share the rows of one head
};

}  // namespace heedful::cuda::cudnn
