// The backward pass's choices that are made for speed alone.
#pragma once

#include "cuda/hopper/budgets.h"

namespace heedful::cuda::hopper {

// For the kernels that stream queries past a key tile.
struct BackwardTiles {
  int query_tile = 64;
  int key_tile = 128;
  int stages = 2;
  int key_stages = 1;
  int helper_registers = 40;
  int value_pieces = 4;
  int sum_columns = 64;  // of a key tile's sums, that a stage of the Reduction holds

  bool initializes_scores = false;
  bool statistics_tile = false;

  bool heads_outer = false;

  bool staggers = false;  // one warpgroup runs ahead of the other

  int bias_gradient = kBiasGradientApart;
  bool by_key_heads = false;  // so that the sequences that add to the same sums run together

  Tiling tiling() const { return {query_tile, key_tile, true}; }
  int stage_bytes() const { return 4 * key_tile * sum_columns; }
  bool stage_holds_cell() const { return stage_bytes() == 4 * kBiasCellFloats; }
};

// Whether the backward pass takes a kernel for dQ and another for dK and dV.
bool takes_two_kernels(const Problem& problem);

KeyStreamTiles choose_query_gradient_tiles(const Problem& problem);
// Into how many its keys are split, where the queries are too few to fill the GPU.
int choose_query_gradient_parts(const Problem& problem, const Policy& policy);
KeyStreamTiles choose_bias_gradient_tiles(const Problem& problem);
BackwardTiles choose_backward_tiles(const Problem& problem, const DeviceInfo& device, const View& d_bias);
Policy choose_policy(const Problem& problem, const DeviceInfo& device, const BackwardTiles& tiles);

// How many query tiles have room for a sum of dQ at once.
int32_t choose_ring_entries(const Problem& problem, const DeviceInfo& device, const Policy& policy,
                            const Schedule& schedule);

}  // namespace heedful::cuda::hopper
