// For each tile of one side, the compact, ascending list of the other side's tiles that it shares a visible
// score with. A kernel that walks these takes time that follows the tiles kept.
#pragma once

#include "cuda/kernels/schedule/bins.h"
#include "cuda/kernels/scores/tile_map.h"

namespace heedful::cuda {

// A tile of the other side, and the coverage of each half of their scores. An empty half has no bits.
class Meeting {
 public:
  Meeting() = default;
  HEEDFUL_INLINE Meeting(int32_t tile, uint32_t first_half, uint32_t second_half)
      : bits_(static_cast<uint32_t>(tile) << 6 | second_half << 3 | first_half) {}

  HEEDFUL_INLINE int32_t tile() const { return static_cast<int32_t>(bits_ >> 6); }
  HEEDFUL_INLINE uint32_t half(int which) const { return bits_ >> 3 * which & 7; }
  HEEDFUL_INLINE bool visible() const { return (bits_ & 63) != 0; }
  HEEDFUL_INLINE bool is_partial() const { return ((half(0) | half(1)) & kSomeHidden) != 0; }

  // In lists with TileBits, the tile's top bits name one of the list's slots instead; -1 is none.
  static constexpr int kSlotShift = 22;
  static constexpr int32_t kMostSlots = (1 << (32 - kSlotShift)) - 1;
  static constexpr int32_t kMostTilesWithSlots = 1 << (kSlotShift - 6);
  HEEDFUL_INLINE void set_slot(int32_t slot) { bits_ |= static_cast<uint32_t>(slot + 1) << kSlotShift; }
  HEEDFUL_INLINE int32_t slot() const { return static_cast<int32_t>(bits_ >> kSlotShift) - 1; }
  HEEDFUL_INLINE Meeting without_slot() const { return {0, bits_ & ((1U << kSlotShift) - 1), 0}; }

  // Both sides find the same, which the sums of the backward pass rely on. listed(half) is the coverage by
  // the caller's lists.
  template <class Config, class Listed>
  HEEDFUL_INLINE static Meeting of(const TileMap& map, const Tiling& tiling, const Sequence& s, int64_t head,
                                   Range queries, Range keys, int32_t tile, Listed listed) {
    uint32_t halves = 0;
    HEEDFUL_NO_UNROLL
    for (int which = 0; which < (tiling.has_halves() ? 2 : 1); ++which) {
      const TileHalf half = tiling.half_of(queries, keys, which);
      const Range seen = common_part(s.keys_seen_by(half.queries), half.keys);
      if (seen.empty()) continue;
      const uint32_t by_lists = listed(which, half);
      if ((by_lists & kSomeVisible) == 0) continue;
      const uint32_t found = map.coverage_without_lists<Config>(s, head, half.queries, seen);
      if ((found & kSomeVisible) != 0) halves |= (found | by_lists) << 3 * which;
    }
    return {tile, halves, 0};
  }

 private:
  uint32_t bits_;
};

struct alignas(16) TileList {
  // Among the meetings. Of a list that is only counted: its first tile if it skips none after that, else -1.
  int64_t first;
  int32_t count;
  int32_t first_slot = 0;  // among those of the TileBits
};

// Which scores of partial meetings are visible, found once for all heads and sequences that share a list,
// and laid out as the consumer warps want them. Each list of a work tile has the same number of slots, which
// keeps the memory linear. For the partial meetings that find none, the consumers read the tables themselves.
struct TileBits {
  void* data = nullptr;
  int32_t slots_per_list = 0;
  bool possible = false;  // the kernels are compiled for them, whether or not this call has slots

  // Of 16 rows, in a slot. Packed heads share theirs.
  HEEDFUL_INLINE static constexpr int fragments(const Tiling& tiling) {
    if (tiling.by_keys) return tiling.key_tile / kWarpRows;
    const int warps = tiling.warps();
    const int alike = tiling.warps_per_query();
    return warps % alike == 0 ? warps / alike : ceil_div(warps - 1, alike) + 1;
  }
  HEEDFUL_INLINE static constexpr int columns(const Tiling& tiling) {
    return tiling.by_keys ? tiling.query_tile : tiling.key_tile;
  }
  HEEDFUL_INLINE static constexpr int thread_bytes(const Tiling& tiling) {
    return columns(tiling) <= 64 ? 4 : 8 * ceil_div(columns(tiling), 128);
  }

  template <class Bits, int kFragments>
  HEEDFUL_INLINE Bits* at(uint32_t slot, int fragment, int lane) const {
    return static_cast<Bits*>(data) + uint64_t{slot} * (32 * kFragments) + (32 * fragment + lane);
  }
};

// Where each tile's list lies. Sequences and heads that must have the same lists share them.
struct TileLists {
  TileList* lists = nullptr;
  Meeting* meetings = nullptr;
  // Not 0 if offsets run backwards: sequences then overlap, and no list can be trusted. Null without offsets.
  uint32_t* overlapping = nullptr;
  int64_t outer = 0;  // strides, in lists
  int64_t inner = 0;
  int64_t slice = 0;
  int32_t heads_per_slice = 1;
  int32_t packed_rows =
      0;  // with offsets: a sequence's lists begin one later for each so many rows before it

  HEEDFUL_INLINE int64_t index(BatchIndex batch, int32_t first_row, int64_t head, int32_t tile) const {
    const int32_t before = packed_rows > 0 ? first_row / packed_rows : 0;
    return batch.outer * outer + batch.inner * inner + before +
           static_cast<int32_t>(head) / heads_per_slice * slice + tile;
  }

  HEEDFUL_INLINE TileList at(BatchIndex batch, int32_t first_row, int64_t head, int32_t tile) const {
    const TileList list = lists[index(batch, first_row, head, tile)];
    return overlapping != nullptr && *overlapping != 0 ? TileList{0, 0} : list;
  }
};

struct ListsOfSides {
  bool exist = false;
  bool are_written = false;  // a kernel has followed ListTiles, so the next can read them without waiting
  TileLists of_queries;
  TileLists of_keys;  // only if the work tiles are key tiles
  TileBits bits;
  ListFindings* findings = nullptr;
};

// Each key tile has this many chains, so that a warp's lanes can follow them side by side.
constexpr int kChains = 32;
// The tiles of the other side that a warp looks at together, under kv_indices.
constexpr int kListWindow = 1024;

struct ListParams {
  struct OfSide {
    TileLists lists;
    int64_t capacity = 0;  // of each list; of all together if they come from chains; 0 only counts
    int32_t warps = 0;     // for each sequence and slice
  };

  Problem problem;
  TileMap map;
  OfSide sides[2];        // the lists of query tiles, and of key tiles
  int64_t sequences = 1;  // that have lists of their own
  int64_t slices = 1;
  ListFindings* findings = nullptr;  // is cleared
  TileBits bits;
  int32_t bit_parts = 1;  // into which each list's slots are dealt, to be filled side by side

  // To turn kv_indices around: each entry joins a chain of each key tile that its block overlaps.
  uint32_t* chain_heads = nullptr;  // 1 + the latest link, or 0
  uint32_t* links = nullptr;        // likewise the one before it, for each sequence and slice
  uint64_t* meetings_taken = nullptr;
  int32_t query_blocks = 0;
  int32_t links_per_entry = 1;

  HEEDFUL_INLINE int64_t links_per_plane() const {
    return int64_t{query_blocks} * problem.index_count * links_per_entry;
  }
};

}  // namespace heedful::cuda
