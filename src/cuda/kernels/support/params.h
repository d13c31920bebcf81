// What the host passes to the support kernels.
#pragma once

#include "core/problem.h"

namespace heedful::cuda {

// Takes indices apart by a multiplication, where a division would cost more than the memory traffic.
class Divisor {
 public:
  Divisor() = default;
  HEEDFUL_INLINE explicit Divisor(int64_t value) : value_(greater<int64_t>(value, 1)) {
    if (value_ >= kFast) return;  // then every fast quotient is 0
    shift_ = 31;
    while ((int64_t{1} << (shift_ - 31)) < value_) ++shift_;
    factor_ = static_cast<uint32_t>(ceil_div(int64_t{1} << shift_, value_));
  }

  HEEDFUL_INLINE int64_t value() const { return value_; }

  // Both divide index >= 0, and return the remainder.
  HEEDFUL_INLINE int32_t peel(int32_t& index) const {
    const auto whole = static_cast<uint32_t>(index);
    const auto quotient = static_cast<uint32_t>((uint64_t{whole} * factor_) >> shift_);
    index = static_cast<int32_t>(quotient);
    return static_cast<int32_t>(whole - quotient * static_cast<uint32_t>(value_));
  }
  HEEDFUL_INLINE int64_t peel(int64_t& index) const {
    const int64_t whole = index;
    if (whole >= kFast) {
      index /= value_;
      return whole - index * value_;
    }
    auto narrow = static_cast<int32_t>(whole);
    const int32_t remainder = peel(narrow);
    index = narrow;
    return remainder;
  }

 private:
  static constexpr int64_t kFast = int64_t{1} << 31;

  int64_t value_ = kFast;
  uint32_t factor_ = 0;
  int32_t shift_ = 0;
};

// A thread's piece of a row: this many neighbouring columns.
constexpr int kPiece = 8;
constexpr int kSupportThreads = 256;

// A floating tensor, and whether its pieces can be moved 16 bytes at a time.
struct Rows {
  View view;
  bool aligned = false;
};

// The rows of a (batch, head, row) grid, each shared by `lanes` neighbouring threads.
struct RowGrid {
  int64_t count = 0;
  Divisor heads, rows, inner;
  int32_t columns = 0;
  int32_t lanes = 1;  // a power of two, at most 32
};

struct CopyParams {
  struct Axis {
    Divisor size;
    int64_t from = 0;  // strides
    int64_t to = 0;
    int32_t columns = 0;  // kPiece on the axis of pieces; else 0
  };
  Rows from, to;
  Axis axes[5];  // the first varies fastest from thread to thread
  int64_t pieces = 0;
  int64_t columns = 0;
  int64_t part_stride = 0;
  int32_t parts = 1;
};

struct Padding {
  Rows zeroed[2];  // these and the two below may be absent
  int32_t columns[2] = {};
  View lse, lse_residual;
  int64_t lines = 0;  // sequences; packed: the outer batch
  int64_t heads = 0;
  bool of_keys = false;
  int32_t warp_rows = 4;  // that a warp takes at a time; a power of two, up to 32

  HEEDFUL_INLINE int64_t warps(int32_t rows) const { return lines * ceil_div(rows, warp_rows); }
};

struct PaddingParams {
  Problem problem;
  Padding padding;
};

// Compact rows that begin as zeros: in fp32, or in fixed point with the bits of each row's largest term.
struct ScatteredSums {
  View sums, largest;
};

struct FixedPointParams {
  RowGrid grid;
  ScatteredSums from;
  Rows to;
};

struct DeltasParams {
  RowGrid grid;
  Rows out, d_out;
  View lse, d_lse, deltas;
  bool in_tf32 = false;
};

// Every backward pass takes delta as d_out . out - d_lse, so another d_lse can cancel the rounding of out.
struct DeltaCorrection {
  Rows out, d_out;
  View d_lse;  // the caller's, or absent
  View corrected;
  bool only_lone_keys = false;  // only rows in which one key has all the weight need it
};

struct SinksParams {
  static constexpr int kThreads = 512;

  Problem problem;
  View lse, lse_residual, deltas, d_sinks;
  int64_t inner = 1;  // d_sinks's own sizes
  int64_t heads = 1;
};

struct MergePart {
  Rows out, d_out;
  View lse, d_lse;
};

// As many parts as fit the parameters of one launch.
struct MergeParts {
  static constexpr int kMost = 12;

  MergePart parts[kMost];
  MergePart* table = nullptr;  // in the workspace, if there are more
  int64_t count = 0;
};

struct MergeParams {
  RowGrid grid;
  MergeParts parts;
  Rows out;  // in the backward pass, their gradients
  View lse;
};

}  // namespace heedful::cuda
