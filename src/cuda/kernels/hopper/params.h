// What the host passes to each Hopper kernel.
#pragma once

#include "cuda/kernels/schedule/bins.h"
#include "cuda/kernels/schedule/split_kv.h"
#include "cuda/kernels/scores/diagonal_sums.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/sparse/tile_lists.h"
#include "cuda/kernels/support/params.h"
#include "cuda/kernels/support/widen_params.h"
#include "cuda/kernels/tensor_map.h"

namespace heedful::cuda::hopper {

constexpr int kSharedBytes = 227 * 1024;
// The driver keeps 1 KB for each.
HEEDFUL_INLINE constexpr int shared_bytes_of_block(int resident_blocks) {
  return (kSharedBytes + 1024) / resident_blocks - 1024;
}
// Of each thread, before a multiprocessor's warpgroups share them out.
HEEDFUL_INLINE constexpr int launch_registers(int warpgroups) { return 512 / warpgroups / 8 * 8; }

constexpr int kPanelColumns = 64;  // one 128-byte swizzle atom
constexpr int kOffsetLowBits = 30;

// v in fp8, as TransposeValues leaves it. An entry has a tile for each key head, and the first is all zeros.
struct TransposedValues {
  const uint8_t* tiles = nullptr;
  int64_t entries = 0;
  const int64_t* origins = nullptr;  // of the CopyPlan
};

// Wide ones are multiplied in pieces of 64. A row of ones begins a further 16.
HEEDFUL_INLINE constexpr int transposed_value_rows(int value_dim, bool with_ones) {
  return round_up(value_dim, value_dim > 128 ? 64 : 16) + (with_ones ? 16 : 0);
}

struct TransposeParams {
  CopyPlan plan;
  uint8_t* tiles;
};

// Of the two tensors that an fp32 kernel streams, as fp32/split.cuh leaves them.
struct PieceScales {
  View rows;  // a word for each, in lines of whole tiles
  float* columns = nullptr;

  HEEDFUL_INLINE const uint32_t* of_tile(const Side& side, const Sequence& sequence, int32_t first_row,
                                         int32_t head, int32_t tile, int tile_rows) const {
    return rows.at<uint32_t>(sequence.batch, head) +
           (first_tile(side, sequence.batch, first_row, tile_rows) + tile) * tile_rows;
  }
};

// Those of a streamed tile's rows travel with it.
template <class Config>
constexpr bool kHasRowScales = Config::kType == DType::kFloat32;

template <class Config, int kRows, bool = kHasRowScales<Config>>
struct RowScaleStages {};
template <class Config, int kRows>
struct RowScaleStages<Config, kRows, true> {
  alignas(16) uint32_t row_scales[Config::kStages][kRows];
};

struct ForwardParams {
  TensorMap q, k, v, bias, out;
  Problem problem;
  View tiled_bias;  // in units of 16 bits
  Results results;
  ScoreConstants constants;
  TileMap tiles;
  ListsOfSides lists;
  Schedule schedule;
  SplitSchedule splits;  // instead, with kSplitSchedule
  Partials partials;
  TransposedValues transposed_values;
  PieceScales piece_scales = {};
};

constexpr int kMostRounds = 7;  // of the Reduction, that a sum takes

// A tile that several work tiles add to.
struct alignas(16) SumState {
  uint32_t contributors;   // of a query tile: the key tiles that it shares a step with
  uint32_t flags;          // of a query tile: for each of its steps
  int32_t first_key_tile;  // of a query tile whose list is only counted
  uint32_t arrived;
  uint32_t done[kMostRounds];
};

// For each query of a tile: -lse, in the unit that BackwardParams::lse_factor gives, and -delta.
template <int kRows>
struct alignas(16) RowStatistics {
  float offsets[kRows];
  float minus_deltas[kRows];
};

// The same as an operand for the tensor cores, in swizzled panels of 8 rows by 64 queries. Rows 0 to 3 are
// bf16 pieces that sum to the offset, and rows 4 to 7 to -delta.
template <int kRows>
struct alignas(16) StatisticsTile {
  uint16_t pieces[kRows / kPanelColumns][8][kPanelColumns];
};

// With dropout, one load gives a thread -delta and the word of the mask for two queries.
template <int kRows>
struct alignas(16) DropoutStatistics {
  struct alignas(16) Pair {
    float minus_deltas[2];
    uint32_t words[2];
  };
  float offsets[kRows];
  Pair pairs[kRows / 2];
};

// A row of a bias that is not aligned takes one more piece of 16 bytes.
constexpr int skewed_row_bytes(int keys, DType dtype) { return keys * size_of(dtype) + 16; }

constexpr int statistics_bytes(int rows, bool as_tile, bool with_dropout) {
  return (as_tile ? 16 : (with_dropout ? 12 : 8)) * rows;
}
static_assert(statistics_bytes(64, false, false) == sizeof(RowStatistics<64>) &&
              statistics_bytes(64, true, false) == sizeof(StatisticsTile<64>) &&
              statistics_bytes(64, false, true) == sizeof(DropoutStatistics<64>));

template <class Config>
using Statistics = typename Either<Config::kStatisticsTile, StatisticsTile<Config::kQueryTile>,
                                   typename Either<Config::kDropout, DropoutStatistics<Config::kQueryTile>,
                                                   RowStatistics<Config::kQueryTile>>::Type>::Type;

constexpr int kSumThreads = 256;

// A consumer thread's share of a tile of dQ. Tiles of 64 rows are split by columns.
HEEDFUL_INLINE constexpr int query_sum_floats(int query_tile, int head_dim) {
  return query_tile == 128 ? round_up(head_dim, 16) / 2 : round_up(head_dim, 32) / 4;
}

// Values of kBiasGradient: what the backward kernel does with dS for the bias.
constexpr int kBiasGradientApart = 0;   // nothing; a kernel of its own computes it again
constexpr int kBiasGradientAdded = 1;   // it is added to fp32 sums, in the order of the fragments
constexpr int kBiasGradientStored = 2;  // it is stored in 16 bits, since nothing shares the bias
constexpr int kBiasGradientByKey = 3;   // it is summed over the queries, and that is added to fp32 sums

// dS leaves the kernel in cells.
constexpr int kBiasCellQueries = 64;
constexpr int kBiasCellKeys = 128;
constexpr int kBiasCellFloats = kBiasCellQueries * kBiasCellKeys;
constexpr int kBiasCellPitch = kBiasCellKeys + 4;  // in shared memory, against bank conflicts

// Arrays with an entry for each head and tile, in the order of entry().
struct BackwardScratch {
  void* statistics = nullptr;
  SumState* query_states = nullptr;
  float* query_sums = nullptr;  // a ring, in which an entry follows the one ring_entries before it
  SumState* key_states = nullptr;
  float* key_sums = nullptr;
  // If given, zeros that become 1 when dS has been stored: for a tile, at stored_tile(); or for a cell of the
  // sums, which are then not cleared.
  uint32_t* stored_scores = nullptr;
  int32_t ring_entries = 1;
  int32_t first_key_entry = 0;  // the key tiles before it are not shared between work tiles
  int32_t key_entries = 0;
  int32_t sequences_together = 1;  // all of them, if the entries go key head by key head

  // Entries follow the order of the work. The sequence has `tiles` from `slot`, in each of `heads`.
  HEEDFUL_INLINE int32_t entry(int32_t slot, int32_t tiles, int32_t heads, int32_t group, int32_t key_head,
                               int32_t head, int32_t tile) const {
    const int32_t first =
        sequences_together == 1 ? slot * heads : (slot + key_head * (sequences_together - 1) * tiles) * group;
    return first + head * tiles + tile;
  }
};

// Of the tile from `query`. `line` counts the heads of all sequences, whose scores have `rows` and `columns`.
HEEDFUL_INLINE int64_t stored_tile(int64_t line, int32_t rows, int32_t columns, int32_t query,
                                   int32_t key_tile) {
  return (line * ceil_div(rows, kBiasCellQueries) + query / kBiasCellQueries) *
             ceil_div(columns, kBiasCellKeys) +
         key_tile;
}

struct ScatteredBiasGradient {
  ScatteredSums sums;
  bool finds_largest = false;
};

struct BackwardParams {
  HEEDFUL_INLINE BackwardParams() {
  }  // NOLINT(modernize-use-equals-default): g++ deletes that, for the unions

  TensorMap q, k, v, d_out, bias, d_q;
  // No room is left, so the fp32 kernels take that of maps which they do not use.
  union {
    TensorMap d_k = {};
    ScatteredBiasGradient scattered_bias;
  };
  union {
    TensorMap d_v = {};
    PieceScales piece_scales;
  };
  Problem problem;
  View tiled_bias;  // in units of 16 bits
  Results results;
  Gradients gradients;
  View deltas;  // shaped like lse; the prologue writes it if it is given
  ScoreConstants constants;
  TileMap tiles;
  ListsOfSides lists;
  Schedule schedule;
  BackwardScratch scratch;
  DiagonalSums diagonals;
  bool has_key_slots = false;  // the scratch's key entries are the slots of PieceTables instead
  bool heads_outer = false;    // a work tile finishes one head before it starts the next
  bool unrounds_lone_values = false;
  float lse_factor = 0;  // log2(e), or 1 / scale where the offsets initialise the accumulators
};

// For the kernel that finds all gradients. Its d_bias is where dS goes: a tensor shaped like the scores, or
// the sums, whose rows and columns are cells.
struct FusedParams : BackwardParams {
  TensorMap d_scores;
};

// A tile of scores; or, on each axis, how many there are.
struct BiasPlace {
  int32_t outer, inner, head, query_tile, key_tile;

  HEEDFUL_INLINE BatchIndex batch() const { return {outer, inner}; }
  HEEDFUL_INLINE BiasPlace operator+(const BiasPlace& other) const {
    return {outer + other.outer, inner + other.inner, head + other.head, query_tile + other.query_tile,
            key_tile + other.key_tile};
  }

  // The nth of these counts, the key tile fastest.
  HEEDFUL_INLINE BiasPlace locate(uint32_t n) const {
    const auto next = [&](uint32_t count) {
      if (count == 1) return 0;
      const uint32_t index = n % count;
      n /= count;
      return static_cast<int32_t>(index);
    };
    BiasPlace place{};
    place.key_tile = next(key_tile);
    place.query_tile = next(query_tile);
    place.head = next(head);
    place.inner = next(inner);
    place.outer = static_cast<int32_t>(n);
    return place;
  }
};

// Each axis is the bias's own or shared. The tiles that share one of the bias's may be cut into parts.
struct BiasGradientPlan {
  BiasPlace own{}, shared{};
  uint32_t tiles_of_bias = 0;
  uint32_t work_tiles = 0;
  uint32_t sharers = 0;
  uint32_t sharers_per_part = 0;
  View destination;
  int64_t part_stride = 0;
  bool keeps_rows = false;  // the destination has a place for each row of a tile, to be summed later
  bool keeps_columns = false;
};

struct BiasGradientParams : BackwardParams {
  alignas(64) BiasGradientPlan plan;  // not in the base's tail padding, which compilers treat differently
};

// For the kernels before and after a backward kernel that gives dS out. A block has a cell of the bias.
struct BiasCellParams {
  View from;
  uint32_t* stored = nullptr;
  cuda::Rows d_bias;
  BiasPlace cells{};
  Sequence widest;  // no sequence has a score that this one hides
  int32_t query_tile = 0;
};

}  // namespace heedful::cuda::hopper
