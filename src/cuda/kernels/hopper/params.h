// What the host passes to each Hopper kernel.
#pragma once

#include "cuda/kernels/hopper/schedule.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/scores/tile_map.h"
#include "cuda/kernels/tensor_map.h"

namespace heedful::cuda::hopper {

constexpr int kSharedBytes = 227 * 1024;
constexpr int kPanelColumns = 64;  // one 128-byte swizzle atom
constexpr int kOffsetLowBits = 30;

constexpr int kPlanThreads = 32 * kBinCount;
constexpr int kPlanSharedBytes = 2048;

struct PlanParams {
  Problem problem;
  Policy policy;
  uint32_t* next_ticket;
  PlannedBins* planned;
  Sequence* unsorted;
  PlacedSequence* sequences;
  int32_t* slot_owners;  // may be null
  int32_t query_slots;   // how many the workspace has
  int32_t key_slots;
};

struct ForwardParams {
  TensorMap q, k, v, bias;
  Problem problem;
  Results results;
  ScoreConstants constants;
  TileMap tiles;
  Schedule schedule;
};

// A tile that several items add to.
struct SumState {
  uint32_t arrived;
  uint32_t done;
};

// Follows the exponent offsets and the deltas of a query tile's rows.
struct alignas(16) TileFacts {
  uint32_t contributors;  // key tiles that it shares a step with
  uint32_t huge;          // some row's lse is
};

template <int kRows>
struct RowStatistics {
  float offsets[kRows];
  float deltas[kRows];
  TileFacts facts;
};

constexpr int statistics_bytes(int rows) {
  return rows == 64 ? sizeof(RowStatistics<64>) : sizeof(RowStatistics<128>);
}

constexpr int kSumThreads = 256;

// A computing thread's share of a tile of dQ. Tiles of 64 rows are split by columns, at most at a panel's
// end.
HEEDFUL_INLINE constexpr int query_sum_floats(int query_tile, int head_dim) {
  if (query_tile == 128) return round_up(head_dim, 16) / 2;
  return head_dim > kPanelColumns ? kPanelColumns / 2 : round_up(head_dim, 32) / 4;
}

constexpr int kKeySumsPerTile = 4;  // dK and dV, 64 columns at a time

// Arrays with an entry for each head and tile, in the order of tile_entry().
struct BackwardScratch {
  void* statistics = nullptr;
  SumState* query_states = nullptr;
  float* query_sums = nullptr;
  SumState* key_states = nullptr;
  float* key_sums = nullptr;
  int32_t first_key_entry = 0;  // the key tiles before it are not shared between items
  int32_t key_entries = 0;
};

HEEDFUL_INLINE int32_t tile_entry(int32_t slot, int32_t tiles, int32_t heads, int32_t head, int32_t tile) {
  return slot * heads + head * tiles + tile;
}

struct PrologueParams {
  Problem problem;
  Results results;
  Gradients gradients;
  TileMap tiles;
  Schedule schedule;
  BackwardScratch scratch;
  View deltas;  // optional, shaped like lse
};

struct BackwardParams {
  TensorMap q, k, v, d_out, bias;
  Problem problem;
  Results results;
  Gradients gradients;
  ScoreConstants constants;
  TileMap tiles;
  Schedule schedule;
  BackwardScratch scratch;
  bool heads_outer;  // an item finishes one head before it starts the next
  bool prefetch;
};

}  // namespace heedful::cuda::hopper
