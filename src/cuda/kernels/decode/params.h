// What the host and the two decode kernels tell each other.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/portable/geometry.h"
#include "cuda/kernels/retention.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda::decoding {

// What a block knows of its work lies at the start of shared memory, where it takes no registers.
constexpr int kStateBytes = 256;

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
    return kStateBytes +
           greater(stages * stage_bytes() + exchange_bytes(), key_warps * rows() * partial_floats() * 4);
  }
};

// A line is one tile of one sequence's rows, against all the keys that it sees. The steps of all lines, one
// after the other, are dealt in equal shares, each of which has a block for every key head. A line that lies
// in several shares leaves partial results: in slot 2 s + 1 of its first share s, and 2 s of the others.
struct SplitLine {
  BatchIndex batch;
  int32_t q_first_row = 0;
  int32_t q_length = 0;
  int32_t row_tile = 0;
  int32_t first_share = 0;
  int32_t shares = 0;  // nothing is left to merge if this is below 2
};

// The lines of one sequence, which all have the same steps. There is always one, and it always costs
// something, so that some block writes its result.
struct Lines {
  Sequence sequence;
  Range keys;
  int32_t count = 0;
  int32_t cost = 0;  // of each, in steps

  HEEDFUL_INLINE int64_t total_cost() const { return int64_t{count} * cost; }
};

// `overhead` is the steps that a line costs beyond its keys.
HEEDFUL_INLINE Lines lines_of(const Sequence& s, int64_t group, int rows, int step, int overhead) {
  const Range keys = s.keys_seen_by({0, s.q_length});
  return {s, keys, static_cast<int32_t>(greater<int64_t>(ceil_div<int64_t>(s.q_length * group, rows), 1)),
          greater(ceil_div(keys.size(), step) + overhead, 1)};
}

// The overhead where the device balances the shares.
constexpr int kLineOverhead = 1;
constexpr int kMergeThreads = 128;

struct Params {
  Problem problem;
  ScoreConstants constants;
  Results results;
  Divisor page_size, group, kv_heads, inner_batch, mask_block_keys;

  Retention retention = Retention::kNormal;  // of the keys and values

  int32_t shares = 1;
  // If all sequences are alike, the host knows these.
  int64_t quota = 0;  // steps in a share
  Lines each;
  Divisor sequence_cost;

  // One for each sequence if `lines_by_sequence`, else for each share; null if no line is split.
  SplitLine* lines = nullptr;
  bool lines_by_sequence = false;
  float* partials = nullptr;

  // For the merge.
  int32_t idle_rounds = 0;
  int32_t line_count = 0;
  int32_t tile_rows = 0;
  int32_t used_rows = 0;  // no line has more
  int32_t partial_floats = 0;
  int32_t share_lanes = 1;  // that divide the shares of the same columns among them

  HEEDFUL_INLINE BatchIndex batch_of(int64_t sequence) const {
    const int64_t inner = inner_batch.peel(sequence);
    return {sequence, inner};
  }

  HEEDFUL_INLINE float* partial(int slot, int64_t kv_head, int row) const {
    return partials + ((slot * problem.kv_heads + kv_head) * used_rows + row) * partial_floats;
  }
};

}  // namespace heedful::cuda::decoding
