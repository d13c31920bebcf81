// Every choice that is made for speed alone: by head size, options and class of length, never by shape.
#pragma once

#include "cuda/kernels/hopper/schedule.h"
#include "cuda/launcher.h"

namespace heedful::cuda::hopper {

// For the kernels that stream keys past a query tile.
struct KeyStreamTiles {
  int query_tile = 128;
  int key_tile = 128;
  int stages = 2;
  int query_stages = 1;
  int helper_registers = 40;

  // For the forward pass.
  bool writes_tiles = false;
  bool guesses = false;
  int early_weights = 0;    // of a guess, taken while the output's product runs
  bool long_turns = false;  // a warpgroup keeps its turn for all of a guess, not only the early weights
};

// For the kernels that stream queries past a key tile.
struct BackwardTiles {
  int query_tile = 64;
  int key_tile = 128;
  int stages = 2;
  int key_stages = 1;
  int helper_registers = 40;
  int value_pieces = 4;

  bool seeds_scores = false;
  bool statistics_tile = false;

  bool heads_outer = false;
};

inline bool is_sparse(const Problem& problem) {
  return problem.mask.given() || problem.queries.segments.given();
}

// Whether the backward pass takes a kernel for dQ and another for dK and dV.
bool is_wide(const Problem& problem);
// Whether it takes one kernel, which has no register or shared memory to spare.
inline bool is_crowded(const Problem& problem) { return problem.head_dim > 128 && !is_wide(problem); }

KeyStreamTiles choose_query_gradient_tiles(const Problem& problem);
KeyStreamTiles choose_bias_gradient_tiles(const Problem& problem);
KeyStreamTiles choose_forward_tiles(const Problem& problem, bool can_write_tiles);
BackwardTiles choose_backward_tiles(const Problem& problem);
Policy choose_policy(const Problem& problem, const DeviceInfo& device, const Tiling& tiling);

// How many query tiles have room for a sum of dQ at once.
int32_t choose_ring_entries(const Problem& problem, const Policy& policy, const Schedule& schedule);

}  // namespace heedful::cuda::hopper
