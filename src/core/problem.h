// A validated call, as plain data that kernels can take by value.
#pragma once

#include "core/modifiers.h"
#include "core/view.h"

namespace heedful {

// A window side without a limit. Finite sides and diagonals are clamped well below it, so sums never wrap.
constexpr int64_t kUnbounded = int64_t{1} << 62;
constexpr int64_t kFarthest = int64_t{1} << 60;

// Where the queries, or the keys, of each sequence lie.
struct Side {
  int32_t rows = 0;     // the size of the row axis: T or S; packed: the total; paged: pages * page size
  int32_t longest = 0;  // no sequence is longer: rows; packed or paged: T or S of a bias, mask or weights
  int32_t typical = 0;  // the caller's hint for the longest, else longest; for speed alone
  View lengths;
  View offsets;
  View segments;
};

struct Dropout {
  uint32_t threshold = 0;  // the rate in units of 2^-16; 0 is off and 65536 drops all
  double keep_scale = 1;   // 1 / (1 - threshold / 65536), or 0 if all is dropped
  int64_t seed = 0;
  SequenceIntegers seeds;  // instead of seed
  int64_t origin[4] = {};  // sequence, head, query, key
  View origins;            // added to origin
  int64_t steps[3] = {};   // outer, inner, head
};

// The tensors that users' functions index. Their axes are numbered through, one tensor after another.
struct Captured {
  static constexpr int kTensors = 16;
  static constexpr int kAxes = 32;

  const void* data[kTensors] = {};
  int32_t sizes[kAxes] = {};
  int64_t strides[kAxes] = {};
};

// Smaller than a View, as kernels' parameters are nearly full.
struct Fp8Scale {
  const float* data = nullptr;
  bool given = false;
  int32_t outer = 0;
  int32_t inner = 0;
  int32_t kv_head = 0;
};

struct Problem {
  int64_t outer_batch = 1;
  int64_t inner_batch = 1;
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int32_t head_dim = 0;
  int32_t value_dim = 0;  // 0 for scores
  View q, k, v;

  Side queries, keys;
  View kv_starts;
  View page_table;
  int32_t page_size = 0;
  int64_t pool_pages = 0;

  int64_t window_left = kUnbounded;
  int64_t window_right = kUnbounded;  // causal is 0
  SequenceIntegers lookback;          // narrows window_left, where it is not negative
  bool bottom_right = true;           // neither diagonal nor diagonals was given
  int64_t diagonal = 0;
  SequenceIntegers diagonals;
  View mask;
  int32_t mask_block_rows = 1;
  int32_t mask_block_keys = 1;

  double scale = 1;
  Modifiers modifiers;
  View bias, sinks;
  Dropout dropout;

  bool deterministic = false;
  bool allow_tf32 = false;
  bool precise_gradients = false;  // delta is the sum of P dP over the keys, not that of out * d_out
  bool batch_invariant = false;

  // Each block of index_rows queries has a list of index_count entries, each a block of index_keys keys.
  View kv_indices;
  int32_t index_rows = 1;
  int32_t index_keys = 1;
  int32_t index_count = 0;

  const Function* mask_mod = nullptr;  // score_mod is among the modifiers
  // Null if there is none. On a GPU only a mask_mod reads it here, from a copy in the workspace.
  const Captured* captured = nullptr;

  Fp8Scale q_scale, k_scale, v_scale;

  HEEDFUL_INLINE DType dtype() const { return q.dtype; }
  HEEDFUL_INLINE int64_t sequences() const { return outer_batch * inner_batch; }
  HEEDFUL_INLINE int64_t group() const { return heads / kv_heads; }
  HEEDFUL_INLINE BatchIndex batch_index(int64_t sequence) const {
    return {sequence / inner_batch, sequence % inner_batch};
  }
  // Whether sequences can differ in their lengths, diagonals or windows.
  HEEDFUL_INLINE bool ragged() const {
    return queries.lengths.given() || queries.offsets.given() || keys.lengths.given() ||
           keys.offsets.given() || kv_starts.given() || diagonals.given() || lookback.given();
  }
  HEEDFUL_INLINE bool has_functions() const { return modifiers.score_mod != nullptr || mask_mod != nullptr; }
};

// lse and lse_residual may be absent, except that the backward pass always has lse. The exact log-sum-exp is
// their sum.
struct Results {
  View out, lse, lse_residual;
  View max_logits = {};
};

// Compact, with the dtype of lse.
struct CapturedGradient {
  void* data = nullptr;
  int64_t elements = 0;  // 0 if it is not wanted
};

// Only d_out is always given. d_bias and d_sinks are summed over the axes on which their own stride is 0.
struct Gradients {
  View d_out, d_lse;
  View d_q, d_k, d_v, d_bias, d_sinks;
  const CapturedGradient* d_captured =
      nullptr;  // one for each tensor, in host memory; null if none is wanted
};

}  // namespace heedful
