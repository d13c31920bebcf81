// The arguments of the test kernels.
#pragma once

#include "cuda/kernels/tensor_map.h"

namespace heedful::cuda::primitives {

struct InOut {
  const uint32_t* in;
  uint32_t* out;
};

constexpr int kProductSteps = 8;

struct ProductParams {
  const uint32_t* image;  // of shared memory
  int image_words;
  const uint32_t* a_registers;  // by thread and step; null if A is in shared memory
  float* d;                     // by thread; read if `accumulate`
  uint64_t a[kProductSteps];    // descriptors, relative to the image
  uint64_t b[kProductSteps];
  bool transpose_a;
  bool transpose_b;
  bool accumulate;
};

constexpr int kTileBytes = 16384;

struct Box {
  uint32_t destination;
  int32_t at[4];
};

struct BoxParams {
  TensorMap map;
  Box boxes[32];
  int box_count;
  uint32_t bytes;
  uint32_t* out;  // the tile
};

constexpr int kChunkWords = 256;

struct ChainParams {
  const float* chunks;  // one for each block
  float* sums;
  uint32_t* counters;  // the next ticket, and the blocks that have added
};

constexpr int kRingRounds = 11;

enum class Fault : int {
  kNone,
  kNeverArrives,
  kTooManyRegisters,
  kGlobalOverrun,
  kSharedOverrun,
  kMisaligned,
  kNoBarrier,
  kNoWaitForLoad,
  kNoSharedFence,
  kNoProductFence,
  kOperandOverwritten,
  kAccumulatorRead,
  kAccumulatorWritten,
  kSourceOverwritten,
  kNoWaitForStore,
  kNoWaitForCopy,
  kNoWaitForKernel,
  kNoWaitForPhase,
  kDivergence,
};

struct FaultParams {
  Fault fault;
  float* data;  // kChunkWords
};

}  // namespace heedful::cuda::primitives
