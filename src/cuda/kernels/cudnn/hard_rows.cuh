// The rows that cuDNN cannot be trusted with, and the plain arithmetic that redoes them.
//
// A row is hard if it sees no key, if its sequence was kept from cuDNN, or if its lse is extreme. Ordinary
// inputs have none of the last two kinds, so this code is short rather than fast.
#pragma once

#include "core/dropout.h"
#include "core/lse.h"
#include "core/sequence.h"
#include "cuda/kernels/cudnn/params.h"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::cudnn {

// cuDNN's backward pass takes exp(0 - lse) for keys past the end, which overflows below -88.7.
constexpr float kLowestEasyLse = -80.0F;

// By one thread.
HEEDFUL_DEVICE float dot(const View& a, int64_t a_row, const View& b, int64_t b_row, int columns) {
  float sum = 0;
  HEEDFUL_NO_UNROLL
  for (int column = 0; column < columns; column += kPiece) {
    float x[kPiece];
    float y[kPiece];
    load_piece(x, {a, true}, a_row + column, kPiece);
    load_piece(y, {b, true}, b_row + column, kPiece);
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) sum = multiply_add(x[i], y[i], sum);
  }
  return sum;
}

// A row of fp32 sums, of which each lane of a warp holds one piece.
class WarpRow {
 public:
  HEEDFUL_DEVICE explicit WarpRow(int columns) : has_piece_(lane() * kPiece < columns) {}

  // Adds each lane's row of `view`, times that lane's weight. A row of weight 0 is not read.
  HEEDFUL_DEVICE void add(const View& view, int64_t row, float weight) {
    for (uint32_t lanes = ballot(weight != 0); lanes != 0; lanes &= lanes - 1) {
      const float factor = shuffle(weight, lowest_bit(lanes));
      const int64_t source = shuffle(row, lowest_bit(lanes));
      if (!has_piece_) continue;
      float x[kPiece];
      load_piece(x, {view, true}, source + int64_t{lane()} * kPiece, kPiece);
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i) sums_[i] = multiply_add(factor, x[i], sums_[i]);
    }
  }

  HEEDFUL_DEVICE void store(const View& view, int64_t row, float factor = 1) {
    HEEDFUL_UNROLL
    for (float& sum : sums_) sum *= factor;
    if (has_piece_) store_piece({view, true}, row + int64_t{lane()} * kPiece, kPiece, sums_);
  }

 private:
  float sums_[kPiece] = {};
  bool has_piece_;
};

// One query head of one sequence. Query i and key j count within the sequence.
struct Head {
  const Problem& problem;
  Sequence sequence;
  int64_t head;
  int64_t kv_head;
  bool kept_from_cudnn;

  HEEDFUL_DEVICE Head(const HardRowsParams& p, int64_t batch, int64_t query_head)
      : problem(p.problem),
        sequence(sequence_of(problem, {0, batch})),
        head(query_head),
        kv_head(head / problem.group()),
        kept_from_cudnn(p.q_lengths != nullptr && p.q_lengths[batch] == 0) {}

  HEEDFUL_DEVICE int64_t query_row(const View& view, int32_t i) const {
    return view.offset(sequence.batch, head, sequence.q_first_row + i);
  }

  HEEDFUL_DEVICE int64_t key_row(const View& view, int32_t j) const {
    if (!problem.page_table.given()) return view.offset(sequence.batch, kv_head, sequence.kv_first_row + j);
    const int64_t page = pool_page(problem, sequence.batch, j / problem.page_size);
    return view.offset({0, page}, kv_head, j % problem.page_size);
  }

  // For a tensor shaped like lse.
  HEEDFUL_DEVICE float& of_row(const View& view, int32_t i) const {
    return static_cast<float*>(view.data)[query_row(view, i)];
  }

  HEEDFUL_DEVICE Range keys_of(int32_t i) const { return sequence.keys_seen_by({i, i + 1}); }

  // For a used row.
  HEEDFUL_DEVICE bool is_hard(float lse, int32_t i) const {
    return kept_from_cudnn || keys_of(i).empty() || !(lse > kLowestEasyLse && lse < kHugeLogit);
  }
  HEEDFUL_DEVICE bool is_hard(const View& lse, int32_t i) const { return is_hard(of_row(lse, i), i); }

  HEEDFUL_DEVICE float logit(int32_t i, int32_t j) const {
    const View& bias = problem.bias;
    const float product =
        dot(problem.q, query_row(problem.q, i), problem.k, key_row(problem.k, j), problem.head_dim);
    return multiply_add(product, static_cast<float>(problem.scale),
                        bias.given() ? load_element(bias, bias.offset(sequence.batch, head, i, j)) : 0);
  }

  // cuDNN's mask cannot be had, so hard rows draw ours, in both passes.
  HEEDFUL_DEVICE float dropout_factor(int32_t i, int32_t j) const {
    if (problem.dropout.threshold == 0) return 1;
    const DropoutStream stream = dropout_stream(problem.dropout, sequence.batch, head);
    const uint32_t draw = stream.queries.word<uint32_t>(i) * stream.keys.word<uint32_t>(j);
    return draw > dropout_limit(problem.dropout) ? static_cast<float>(problem.dropout.keep_scale) : 0;
  }
};

HEEDFUL_DEVICE uint32_t warp_in_grid() {
  return static_cast<uint32_t>(block_index()) * (kBlockThreads / 32) + thread_index() / 32;
}

// The grid has p.slices warps for each head, and a few to spare.
HEEDFUL_DEVICE bool warp_has_head(const HardRowsParams& p) {
  return warp_in_grid() / p.slices < p.problem.inner_batch * p.problem.heads;
}

HEEDFUL_DEVICE Head head_of_warp(const HardRowsParams& p) {
  const uint32_t line = warp_in_grid() / p.slices;
  const auto heads = static_cast<uint32_t>(p.problem.heads);
  return {p, line / heads, line % heads};
}

// Calls visit(first) for each group of kRows neighbours, among `rows`, that is this warp's.
template <int kRows = 32, class Visit>
HEEDFUL_DEVICE void for_each_warp_of_rows(const HardRowsParams& p, int32_t rows, Visit visit) {
  const auto start = static_cast<int32_t>(warp_in_grid() % p.slices) * kWarpRows;
  for (int32_t run = start; run < rows; run += p.slices * kWarpRows) {
    HEEDFUL_NO_UNROLL
    for (int32_t first = run; first < lesser(run + kWarpRows, rows); first += kRows) visit(first);
  }
}

// Calls visit(i, its lse, whether it is used and not hard) for this warp's share of `rows`, and returns
// whether any of them is hard. Every call runs this, so its loads are in flight together.
template <class Visit>
HEEDFUL_DEVICE bool scan_rows(const HardRowsParams& p, const Head& head, const View& lse, int32_t rows,
                              Visit visit) {
  constexpr int kLoads = kWarpRows / 32;
  const int32_t used = head.sequence.q_length;
  bool any_hard = false;
  for_each_warp_of_rows<kWarpRows>(p, rows, [&](int32_t first) {
    float values[kLoads];
    HEEDFUL_UNROLL
    for (int n = 0; n < kLoads; ++n) {
      const int32_t i = first + 32 * n + lane();
      values[n] = i < used ? head.of_row(lse, i) : 0;
    }
    HEEDFUL_UNROLL
    for (int n = 0; n < kLoads; ++n) {
      const int32_t i = first + 32 * n + lane();
      const bool hard = i < used && head.is_hard(values[n], i);
      if (i < rows) visit(i, values[n], i < used && !hard);
      any_hard = any_hard || hard;
    }
  });
  return any_lane(any_hard);
}

// Calls visit(i), in the whole warp, for each of its hard rows.
template <class Visit>
HEEDFUL_DEVICE void for_each_hard_row(const HardRowsParams& p, const Head& head, const View& lse,
                                      Visit visit) {
  for_each_warp_of_rows(p, head.sequence.q_length, [&](int32_t first) {
    const int32_t i = first + lane();
    for (uint32_t rows = ballot(i < head.sequence.q_length && head.is_hard(lse, i)); rows != 0;
         rows &= rows - 1) {
      visit(first + lowest_bit(rows));
    }
  });
}

}  // namespace heedful::cuda::cudnn
