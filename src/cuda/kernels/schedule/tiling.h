// How a sequence's scores are cut into tiles, and which queries and heads a tile's rows are.
//
// A work tile is a tile of one side, which a block keeps; a step pairs it with one tile of the other side.
#pragma once

#include "core/sequence.h"

namespace heedful::cuda {

constexpr int kWarpRows = 16;

// A line is one head of one sequence, or of one whole packed tensor. This is where a sequence's tiles begin
// in it. One spare tile for each packed sequence spares a prefix sum.
HEEDFUL_INLINE int64_t first_tile(const Side& side, BatchIndex batch, int32_t first_row, int tile_rows) {
  return side.offsets.given() ? first_row / tile_rows + batch.inner : 0;
}

HEEDFUL_INLINE int64_t tiles_of_line(const Problem& problem, const Side& side, int tile_rows) {
  if (!side.offsets.given()) return ceil_div(side.rows, tile_rows);
  return problem.inner_batch == 0 ? 0 : side.rows / tile_rows + problem.inner_batch;
}

// Steps for each head, in the longest and in the average work tile of a sequence.
struct WorkCost {
  float longest = 0;
  float average = 0;

  HEEDFUL_INLINE bool is_even() const { return longest < 1.25F * average; }
};

// A warp's rows are successive queries of one head, so the score pipeline need not know of packing. Where no
// option tells heads apart, they may instead be successive heads of one query.
struct WarpRows {
  int32_t head;  // from the work tile's first
  int32_t first_query;
};

// The scores that one of two consumer warpgroups has.
struct TileHalf {
  Range queries, keys;
};

struct Tiling {
  int32_t query_tile = 0;
  int32_t key_tile = 0;
  bool by_keys = false;  // work tiles are key tiles
  // GQA packing: successive warps take the same queries of this many heads, and so share their keys.
  int32_t packed_heads = 1;
  int32_t heads_per_warp = 1;  // or kWarpRows

  template <class Config>
  HEEDFUL_INLINE static constexpr Tiling of(bool by_keys) {
    return {Config::kQueryTile, Config::kKeyTile, by_keys, Config::kPackedHeads, Config::kHeadsPerWarp};
  }

  HEEDFUL_INLINE constexpr int32_t warps() const { return query_tile / kWarpRows; }
  HEEDFUL_INLINE constexpr int32_t queries_per_warp() const { return kWarpRows / heads_per_warp; }
  HEEDFUL_INLINE constexpr int32_t warps_per_query() const { return packed_heads / heads_per_warp; }

  HEEDFUL_INLINE int32_t query_tiles(int32_t queries) const {
    if (packed_heads == 1) return ceil_div(queries, query_tile);
    return ceil_div(ceil_div(queries, queries_per_warp()) * warps_per_query(), warps());
  }
  HEEDFUL_INLINE int32_t query_tiles(const Sequence& s) const { return query_tiles(s.q_length); }
  HEEDFUL_INLINE int32_t key_tiles(const Sequence& s) const {
    return ceil_div(s.kv_length - s.kv_start, key_tile);
  }
  HEEDFUL_INLINE int32_t work_tiles(const Sequence& s) const {
    return by_keys ? key_tiles(s) : query_tiles(s);
  }

  HEEDFUL_INLINE WarpRows warp_rows(int32_t tile, int32_t warp) const {
    const auto index = static_cast<uint32_t>(tile * warps() + warp);
    return {static_cast<int32_t>(index % warps_per_query() * heads_per_warp),
            static_cast<int32_t>(index / warps_per_query() * queries_per_warp())};
  }

  // How many of them the sequence has; not above 0 if none, and perhaps more than a warp's.
  HEEDFUL_INLINE int32_t rows_left(int32_t q_length, WarpRows rows) const {
    return heads_per_warp == 1 ? q_length - rows.first_query : (rows.first_query < q_length ? kWarpRows : 0);
  }
  // From one of a warp's rows of `view` to the next.
  HEEDFUL_INLINE int64_t row_stride(const View& view) const {
    return heads_per_warp == 1 ? view.row : view.head;
  }

  HEEDFUL_INLINE Range queries(const Sequence& s, int32_t tile) const {
    const int32_t begin = warp_rows(tile, 0).first_query;
    const int32_t size = packed_heads == 1
                             ? query_tile
                             : warp_rows(tile, warps() - 1).first_query + queries_per_warp() - begin;
    return {begin, begin + lesser(size, s.q_length - begin)};
  }
  // Key tiles begin at kv_start, so that none holds left padding.
  HEEDFUL_INLINE Range keys(const Sequence& s, int32_t tile) const {
    const int32_t begin = s.kv_start + tile * key_tile;
    return {begin, begin + lesser(key_tile, s.kv_length - begin)};
  }

  // The tiles that hold any of these used keys or queries.
  HEEDFUL_INLINE Range key_tiles_with(const Sequence& s, Range keys) const {
    if (keys.empty()) return {};
    return {(keys.begin - s.kv_start) / key_tile, ceil_div(keys.end - s.kv_start, key_tile)};
  }
  HEEDFUL_INLINE Range query_tiles_with(Range queries) const {
    if (queries.empty()) return {};
    return {queries.begin / query_tile, ceil_div(queries.end, query_tile)};
  }

  // The tiles of the other side that share a score with this one, by position.
  HEEDFUL_INLINE Range key_tiles_of(const Sequence& s, int32_t query_tile_index) const {
    return key_tiles_with(s, s.keys_seen_by(queries(s, query_tile_index)));
  }
  HEEDFUL_INLINE Range query_tiles_of(const Sequence& s, int32_t key_tile_index) const {
    return query_tiles_with(s.queries_seeing(keys(s, key_tile_index)));
  }

  // Whether each of two warpgroups has its own run of 64 keys or queries. If not, half 0 is the whole tile.
  HEEDFUL_INLINE constexpr bool has_halves() const {
    return by_keys ? key_tile == 128 : query_tile == 128 && packed_heads == 1;
  }
  HEEDFUL_INLINE TileHalf half_of(Range queries, Range keys, int half) const {
    if (!has_halves()) return half == 0 ? TileHalf{queries, keys} : TileHalf{};
    const auto cut = [&](Range all) {
      return Range{all.begin + 64 * half, lesser(all.begin + 64 * half + 64, all.end)};
    };
    return by_keys ? TileHalf{queries, cut(keys)} : TileHalf{cut(queries), keys};
  }

  // An estimate, from the first, middle and last work tile.
  HEEDFUL_INLINE WorkCost cost(const Sequence& s) const {
    const int32_t last = work_tiles(s) - 1;
    if (last < 0) return {};
    const auto steps = [&](int32_t tile) {
      return static_cast<float>(
          greater((by_keys ? query_tiles_of(s, tile) : key_tiles_of(s, tile)).size(), 1));
    };
    const float ends[2] = {steps(0), steps(last)};
    const float middle = steps(last / 2);
    return {greater(greater(ends[0], ends[1]), middle), (ends[0] + ends[1] + 2 * middle) / 4};
  }
};

// A sequence, and how many tiles of each side lie before it in the workspace's arrays. Query slots follow the
// order of the work.
struct PlacedSequence {
  Sequence sequence;
  int32_t query_slot = 0;
  int32_t key_slot = 0;
};

struct WorkTile : PlacedSequence {
  int32_t tile = 0;
  int32_t head = 0;
  int32_t heads = 0;  // that take their steps one after another; 0 ends the block
  int32_t kv_head = 0;
  // Several work tiles may divide the tiles of the other side among them.
  int16_t part = 0;
  int16_t parts = 1;
  int32_t partial = 0;  // the slot of this part's partial result, or of the sums that the parts share
};

}  // namespace heedful::cuda
