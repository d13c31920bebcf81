// What the host passes to the kernels of the backward pass over lists of single tokens.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda::hopper {

constexpr int kTokenHeads = 64;  // of a work tile
constexpr int kTokenStep = 32;   // keys
constexpr int kTokenBuckets = 256;
constexpr int kStagedTokens = 4096;  // of a list; SortTokens scatters any others to global memory
constexpr int kFinishedKeys = 4;     // by a block of FinishTokenSums

struct SortedTokens {
  uint32_t counts[kTokenBuckets];  // and then the next place in each
  int32_t total;
  int32_t staged[kStagedTokens];
};

// The list of one stored row of q, for the heads of one group.
struct alignas(16) TokenList {
  BatchIndex batch;
  int32_t kv_head, row;
  int32_t steps;
};

struct TokenParams {
  Problem problem;
  Results results;
  Gradients gradients;
  View deltas;
  ScoreConstants constants;
  // For each stored key, the panels of dK and then those of dV in fp32, in the order of token_sum_place().
  View sums;
  int32_t list_count = 0;
  int32_t list_pitch = 0;
  TokenList* lists = nullptr;
  int32_t* keys = nullptr;  // each list's stored rows of k, roughly ascending; then -1 up to a whole step
  uint32_t* steps_done = nullptr;  // by all blocks
  int32_t longest_lead = 0;        // that a block may have on the average, in steps times blocks; 0 for any
  bool prefetches_sums = false;
};

// Where a key's sums have `column`. Each pair of panels lies so that a warp adds whole lines of 128 bytes.
HEEDFUL_INLINE constexpr int token_sum_place(int column, int panels) {
  const int warp = column % 64 / 16;
  const int within = column % 8 * 2 + column / 8 % 2;
  if (column / 64 == panels - 1 && panels % 2 == 1) return column / 64 * 64 + 16 * warp + within;
  return column / 128 * 128 + 32 * warp + within / 2 * 4 + column / 64 % 2 * 2 + within % 2;
}

}  // namespace heedful::cuda::hopper
