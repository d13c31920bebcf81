// Merges attention over disjoint key sets by their log-sum-exps, and the gradients of that.
#pragma once

#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::support {

// Moves a launch's worth of parts into the table.
template <class Config>
struct TabulateParts {
  using Params = MergeParts;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerMultiprocessor = 1;

  static HEEDFUL_DEVICE void run(const Params& p) {
    if (thread_index() < p.count) p.table[thread_index()] = p.parts[thread_index()];
  }
};

// The softmax over the parts' log-sum-exps in one row.
class PartWeights {
 public:
  HEEDFUL_DEVICE PartWeights(const MergeParts& parts, const GridRow& at)
      : parts_(parts.table != nullptr ? parts.table : parts.parts), at_(at) {
    for (int64_t i = 0; i < parts.count; ++i) largest_ = maximum(largest_, lse(i));
    for (int64_t i = 0; i < parts.count; ++i) sum_ += empty(i) ? 0 : fast_exp(lse(i) - largest_);
  }

  HEEDFUL_DEVICE const MergePart& part(int64_t i) const { return parts_[i]; }
  // Such a part takes no part, whatever its output holds.
  HEEDFUL_DEVICE bool empty(int64_t i) const { return lse(i) == -infinity(); }
  HEEDFUL_DEVICE float weight(int64_t i) const { return fast_exp(lse(i) - largest_) / sum_; }
  HEEDFUL_DEVICE float merged_lse() const { return largest_ + fast_log(sum_); }

 private:
  HEEDFUL_DEVICE float lse(int64_t i) const {
    return at_.exists ? load_element(parts_[i].lse, at_.in(parts_[i].lse)) : -infinity();
  }

  const MergePart* parts_;
  const GridRow& at_;
  float largest_ = -infinity();
  float sum_ = 0;
};

template <class Config>
struct Merge {
  using Params = MergeParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 3;

  static HEEDFUL_DEVICE void run(const Params& p) {
    for_each_row(p.grid, [&](const GridRow& at) {
      if (!at.exists) return;
      const PartWeights weights(p.parts, at);
      for (int column = at.first_column; column < p.grid.columns; column += p.grid.lanes * kPiece) {
        float sum[kPiece] = {};
        for (int64_t i = 0; i < p.parts.count; ++i) {
          if (weights.empty(i)) continue;
          const Rows& out = weights.part(i).out;
          const float weight = weights.weight(i);
          float x[kPiece];
          load_piece(x, out, at.in(out.view, column), p.grid.columns - column);
          HEEDFUL_UNROLL
          for (int j = 0; j < kPiece; ++j) sum[j] = multiply_add(weight, x[j], sum[j]);
        }
        store_piece(p.out, at.in(p.out.view, column), p.grid.columns - column, sum);
      }
      if (at.first_column == 0 && p.lse.given()) store_element(p.lse, at.in(p.lse), weights.merged_lse());
    });
  }
};

template <class Config>
struct MergeBackward {
  using Params = MergeParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;

  static HEEDFUL_DEVICE void write_d_out(const Params& p, const GridRow& at, const PartWeights& weights,
                                         int64_t i) {
    const Rows& d_out = weights.part(i).d_out;
    for (int column = at.first_column; column < p.grid.columns; column += p.grid.lanes * kPiece) {
      float x[kPiece] = {};
      if (!weights.empty(i)) {
        const float weight = weights.weight(i);
        load_piece(x, p.out, at.in(p.out.view, column), p.grid.columns - column);
        HEEDFUL_UNROLL
        for (float& element : x) element *= weight;
      }
      store_piece(d_out, at.in(d_out.view, column), p.grid.columns - column, x);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    for_each_row(p.grid, [&](const GridRow& at) {
      const PartWeights weights(p.parts, at);
      const auto dot = [&](int64_t i) {
        return row_dot(p.grid, at, weights.part(i).out, p.out, !weights.empty(i));
      };
      float mean_dot = 0;
      for (int64_t i = 0; i < p.parts.count; ++i) {
        const float term = dot(i);
        if (!weights.empty(i)) mean_dot = multiply_add(weights.weight(i), term, mean_dot);
      }
      const float d_lse = at.exists && p.lse.given() ? load_element(p.lse, at.in(p.lse)) : 0;
      for (int64_t i = 0; i < p.parts.count; ++i) {
        const float excess = dot(i) - mean_dot + d_lse;
        if (!at.exists) continue;
        const MergePart& part = weights.part(i);
        if (part.d_out.view.given()) write_d_out(p, at, weights, i);
        if (at.first_column == 0 && part.d_lse.given()) {
          store_element(part.d_lse, at.in(part.d_lse), weights.empty(i) ? 0 : weights.weight(i) * excess);
        }
      }
    });
  }
};

}  // namespace heedful::cuda::support
