// What the host passes to the kernels of the backward pass for head sizes above 256.
//
// There dK and dV of 64 keys would fill the register file, but a score is cheap beside its products. So one
// kernel stores P and dS in the workspace, a chunk at a time, and another multiplies them out.
#pragma once

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {

constexpr int kWideTile = 128;  // queries, and keys
HEEDFUL_INLINE constexpr Tiling wide_tiling() { return {kWideTile, kWideTile}; }

// A stored tile is the weights and then their gradients, each in two panels of 64 keys.
constexpr int kStoredPanel = kWideTile * kPanelColumns;
constexpr int kStoredTile = 4 * kStoredPanel;

// Results are cut into slices of at most 256 columns: whole panels, and all as wide.
HEEDFUL_INLINE constexpr int slice_count(int columns) { return ceil_div(columns, 256); }
HEEDFUL_INLINE constexpr int slice_columns(int columns) {
  return round_up(ceil_div(columns, slice_count(columns)), kPanelColumns);
}

// A tile of queries or of keys. Each side's slots follow the order of the sequences, and some are spare.
struct alignas(16) TileSlot {
  Sequence sequence;
  Range rows;               // empty if it is spare
  Range others;             // the other side's tiles that it may meet, counted from the sequence's first
  int32_t first_other = 0;  // that first one's slot
  int32_t tile = 0;
  int64_t tiles_before = 0;  // that the earlier query slots meet, for one head
};

// The key slots that a chunk has work for lie within these. Both only rise, from 0.
struct KeyReach {
  uint32_t from_begin;  // slots from the first of them to the end of all
  uint32_t end;
};

// Chunk c has the query slots whose tiles_before are from c * chunk_tiles up to the next chunk's.
struct WidePlan {
  TileSlot* queries = nullptr;
  TileSlot* keys = nullptr;
  int32_t* chunk_starts = nullptr;  // a query slot for each chunk, and one for the end
  KeyReach* reaches = nullptr;
  int32_t query_slots = 0;
  int32_t key_slots = 0;
  int32_t chunks = 0;
  int32_t chunk_tiles = 0;
  int32_t most_tiles = 0;  // of a chunk, since its last slot overhangs
};

constexpr int kWidePlanThreads = 256;

struct WidePlanParams {
  Problem problem;
  TileMap map;
  WidePlan plan;
};

// What one launch of each kernel works on. Its heads are whole groups, or lie within one.
struct WideChunk : WidePlan {
  int32_t index = 0;
  int32_t first_head = 0;
  int32_t heads = 0;
  int32_t group = 1;
  uint16_t* stored = nullptr;
  TileMap map;
  uint32_t* next_work = nullptr;  // WideScores clears it for WideProducts

  HEEDFUL_INLINE Range slots() const { return {chunk_starts[index], chunk_starts[index + 1]}; }
  HEEDFUL_INLINE Range keys_reached() const {
    return {key_slots - static_cast<int32_t>(reaches[index].from_begin),
            static_cast<int32_t>(reaches[index].end)};
  }

  // Of two tiles that meet by position. Only if some scores are visible are they stored.
  template <class Config>
  HEEDFUL_INLINE uint32_t coverage(const Sequence& s, int32_t head, int32_t query_tile,
                                   int32_t key_tile) const {
    return map.coverage<Config>(s, head, wide_tiling().queries(s, query_tile),
                                wide_tiling().keys(s, key_tile));
  }

  // The element at which a stored tile begins. Offsets that run backwards may lead anywhere, so it clamps.
  HEEDFUL_INLINE int64_t stored_at(const TileSlot& query_slot, int32_t key_tile, int32_t head) const {
    const int64_t tile =
        query_slot.tiles_before - int64_t{index} * chunk_tiles + key_tile - query_slot.others.begin;
    return (clamped<int64_t>(tile, 0, most_tiles - 1) * heads + head - first_head) * kStoredTile;
  }
};

struct WideScoresParams {
  TensorMap q, k, v, d_out;
  Problem problem;
  Results results;
  Gradients gradients;
  View deltas;
  ScoreConstants constants;
  WideChunk chunk;
};

// One of dK = transpose(dS) Q, dV = transpose(P) dO and dQ = dS K.
struct WideProduct {
  TensorMap map;  // of `right`
  View right;
  View result;  // of keys: a head's parts are neighbouring heads
  View sums;    // of keys, in fp32 from one chunk to the next: the same, for the chunk's heads alone
  float factor = 1;
  int32_t slices = 0;  // none if it is not wanted
};

struct WideProductsParams {
  TensorMap stored;
  WideProduct d_k, d_v, d_q;
  WideChunk chunk;
  int32_t parts = 1;  // among which a key tile's steps are divided
};

}  // namespace heedful::cuda::hopper
