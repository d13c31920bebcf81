// What the host and the two decode kernels tell each other.
#pragma once

#include "cuda/kernels/portable/geometry.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda::decoding {

// A block's rows are pairs of a query and a head of one group, heads varying fastest. Its warps divide the
// rows, the keys of each step, and the columns.
struct Tiling {
  DType dtype = DType::kAbsent;
  int head_dim = 0;
  int value_dim = 0;
  int slices = 1;
  int row_warps = 1;  // of 16 rows each
  int key_warps = 1;
  int step = 64;  // keys
  int stages = 3;

  HEEDFUL_INLINE constexpr int rows() const { return 16 * row_warps; }
  HEEDFUL_INLINE constexpr int threads() const { return 32 * slices * row_warps * key_warps; }
  HEEDFUL_INLINE constexpr int key_bytes() const {
    return portable::tile_bytes(dtype, step, head_dim, slices);
  }
  HEEDFUL_INLINE constexpr int stage_bytes() const {
    return key_bytes() + portable::tile_bytes(dtype, step, value_dim, slices);
  }
  HEEDFUL_INLINE constexpr int exchange_bytes() const { return slices > 1 ? slices * rows() * step * 4 : 0; }

  // A partial result's row: its unnormalised output, padded to 8, then its reference logit and its sum.
  HEEDFUL_INLINE constexpr int partial_floats() const { return round_up(value_dim, kPiece) + kPiece; }

  // The key warps' partial results lie over the stages, once those are drained.
  HEEDFUL_INLINE constexpr int shared_bytes() const {
    return greater(stages * stage_bytes() + exchange_bytes(), key_warps * rows() * partial_floats() * 4);
  }
};

// A line is one tile of one sequence's rows, against all the keys that it sees. The steps of all lines, one
// after the other, are dealt in equal shares, each of which has a block for every key head. A line that lies
// in several shares leaves partial results: in slot 2 s + 1 of its first share s, and 2 s of the others.
struct SplitLine {
  int64_t sequence = 0;
  int32_t row_tile = 0;
  int32_t first_share = 0;
  int32_t shares = 0;  // nothing is left to merge if this is below 2
};

struct Params {
  Problem problem;
  ScoreConstants constants;
  Results results;
  Divisor page_size, group, kv_heads;
  bool out_aligned = false;

  int32_t shares = 1;
  int64_t quota = 0;  // steps in a share if the host knows the lengths, else 0
  int64_t line_cost = 0;

  // One for each sequence if `lines_by_sequence`, else for each share; null if no line is split.
  SplitLine* lines = nullptr;
  bool lines_by_sequence = false;
  float* partials = nullptr;

  // For the merge.
  int32_t line_count = 0;
  int32_t tile_rows = 0;
  int32_t used_rows = 0;  // no line has more
  int32_t partial_floats = 0;
  int32_t share_lanes = 1;  // that divide the shares of the same columns among them

  HEEDFUL_INLINE float* partial(int slot, int64_t kv_head, int row) const {
    return partials + ((slot * problem.kv_heads + kv_head) * used_rows + row) * partial_floats;
  }
};

// The steps that a line costs beyond its keys, where the device balances the shares.
constexpr int kLineCost = 1;
constexpr int kMergeThreads = 128;

}  // namespace heedful::cuda::decoding
