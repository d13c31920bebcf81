// What the host and the decode kernels tell each other.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/portable/geometry.h"
#include "cuda/kernels/retention.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/scores/tile_map.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda::decoding {

// What a block knows of its work lies at the start of shared memory, where it takes no registers.
constexpr int kStateBytes = 384;
constexpr int kMostStages = 6;

// A block's rows are pairs of a query and a head of one head set, heads varying fastest. A head set reads the
// same keys: it is a group, or one head where each has its own lists. Warps divide the rows, the keys of each
// step, and the columns.
struct Tiling {
  DType dtype = DType::kAbsent;  // of k and v
  int head_dim = 0;
  int value_dim = 0;
  int slices = 1;
  int row_warps = 1;  // of 16 rows each
  int key_warps = 1;
  int step = 64;  // keys
  int stages = 3;
  bool latent = false;  // v is the first columns of k, and is read from its tile
  bool backward = false;
  int least_resident = 1;  // blocks of a multiprocessor, which limits their registers

  HEEDFUL_INLINE constexpr int rows() const { return 16 * row_warps; }
  HEEDFUL_INLINE constexpr int row_owners() const { return slices * row_warps * key_warps; }
  // Further warps only help to copy, and to scatter gradients.
  HEEDFUL_INLINE constexpr int threads() const { return 32 * greater(row_owners(), 4); }

  HEEDFUL_INLINE constexpr int head_bytes(int count) const {
    return portable::tile_bytes(dtype, count, head_dim, slices);
  }
  HEEDFUL_INLINE constexpr int value_bytes(int count) const {
    return portable::tile_bytes(dtype, count, value_dim, slices);
  }
  HEEDFUL_INLINE constexpr int stage_bytes() const {
    return head_bytes(step) + (latent ? 0 : value_bytes(step));
  }

  // Offsets in shared memory. The last three are the backward pass's: q, d_out, and P and dS transposed.
  HEEDFUL_INLINE constexpr int exchange() const { return kStateBytes + stages * stage_bytes(); }
  HEEDFUL_INLINE constexpr int own_head() const {
    return exchange() + (slices > 1 ? (backward ? 2 : 1) * slices * rows() * step * 4 : 0);
  }
  HEEDFUL_INLINE constexpr int own_value() const { return own_head() + head_bytes(rows()); }
  HEEDFUL_INLINE constexpr int transposed() const { return own_value() + value_bytes(rows()); }
  HEEDFUL_INLINE constexpr int transposed_pitch() const { return rows() + 8; }  // against bank conflicts

  // A partial result's row: its unnormalised output, padded to 8, then its running maximum and its sum.
  HEEDFUL_INLINE constexpr int partial_floats() const { return round_up(value_dim, kPiece) + kPiece; }

  HEEDFUL_INLINE constexpr int shared_bytes() const {
    if (backward) return transposed() + 2 * step * transposed_pitch() * 4;
    // The key warps' partial results lie over the stages, once those are drained.
    return greater(own_head(), kStateBytes + key_warps * rows() * partial_floats() * 4);
  }
};

// Some rows of a sequence: those from first_row of the pairs of `queries` and heads.
struct RowTile {
  BatchIndex batch;
  int32_t q_first_row = 0;
  int32_t first_row = 0;
  Range queries;
};

// Split-KV. A work tile is a RowTile against all the keys that it sees. The steps of all work tiles, one
// after the other, are cut into equal splits, each of which has a block for every head set. A tile that lies
// in several splits leaves partial results: in slot 2 s + 1 of its first split s, and 2 s of the others.
struct SplitTile {
  RowTile rows;
  int32_t first_split = 0;
  int32_t splits = 0;       // nothing is left to combine if this is below 2
  int32_t last_split = -1;  // of its sequence, if that has further tiles
};

// The work tiles of one sequence, which all have the same steps. If the kernel serves the sequence there is
// always one, and it always costs something, so that some block writes its result.
struct WorkTiles {
  Sequence sequence;
  Range positions;  // of keys; with lists, of the keys of a list's entries, one after the other
  int32_t count = 0;
  int32_t cost = 1;  // of each, in steps

  HEEDFUL_INLINE int64_t total_cost() const { return int64_t{count} * cost; }
};

enum class Schedule : uint8_t {
  kSplitKv,
  kWholeTiles,  // a split takes the tiles that begin in it
  kBySequence,  // a split is one sequence, which spares summing the lengths
};

// The steps that a tile costs beyond its keys, where the device balances the splits.
constexpr int kTileOverhead = 1;
constexpr int kCombineThreads = 128;

struct Params {
  Problem problem;
  ScoreConstants constants;
  Results results;
  TileMap map;
  Padding padding;
  Divisor page_size, inner_batch, mask_block_keys;
  Divisor head_sets, heads_per_set, sets_per_kv_head;
  Divisor index_rows, index_keys, tiles_per_list;
  int32_t most_queries = 0;  // longer sequences are another kernel's
  int32_t mapped_heads = 0;  // of a head set, that may differ in the map; 0 without one

  Retention retention = Retention::kNormal;  // of the keys and values

  Schedule schedule = Schedule::kSplitKv;
  int32_t splits = 1;
  // If all sequences are alike, the host knows these.
  int64_t split_steps = 0;
  WorkTiles each;
  Divisor sequence_cost;

  // The last tile that begins in each split; null if no tile is split. Where there are fewer sequences, and
  // they likely have one tile each, the combine kernel starts from the first tile of each instead.
  SplitTile* tiles = nullptr;
  SplitTile* first_tiles = nullptr;
  float* partials = nullptr;

  // For the combine kernel.
  int32_t idle_rounds = 0;
  int32_t tile_count = 0;
  int32_t used_rows = 0;  // no tile has more
  int32_t partial_floats = 0;
  int32_t split_lanes = 1;  // that divide the splits of the same columns among them

  HEEDFUL_INLINE BatchIndex batch_of(int64_t sequence) const {
    const int64_t inner = inner_batch.peel(sequence);
    return {sequence, inner};
  }

  HEEDFUL_INLINE float* partial(int slot, int64_t head_set, int row) const {
    return partials + ((slot * head_sets.value() + head_set) * used_rows + row) * partial_floats;
  }

  HEEDFUL_INLINE int32_t tiles_for(int32_t queries, int rows) const {
    return ceil_div(queries * static_cast<int32_t>(heads_per_set.value()), rows);
  }

  HEEDFUL_INLINE WorkTiles work_tiles(const Sequence& s, bool lists, int rows, int step, int overhead) const {
    if (s.q_length > most_queries) return {};
    Range positions = s.keys_seen_by({0, s.q_length});
    int32_t count = tiles_for(s.q_length, rows);
    if (lists) {
      int32_t whole_lists = s.q_length;
      count = tiles_for(index_rows.peel(whole_lists), rows);
      count += whole_lists * static_cast<int32_t>(tiles_per_list.value());
      positions = {0, positions.empty() ? 0 : problem.index_count * problem.index_keys};
    } else if (problem.batch_invariant && !positions.empty()) {
      positions.begin -= (positions.begin - s.kv_start) % step;
    }
    return {s, positions, greater(count, 1), greater(ceil_div(positions.size(), step) + overhead, 1)};
  }
};

struct BackwardParams : Params {
  View d_out, deltas, d_q;
  ScatteredSums d_k, d_v;
  bool finds_largest = false;  // the first of two launches that add in fixed point
  DeltaCorrection correction;
};

}  // namespace heedful::cuda::decoding
