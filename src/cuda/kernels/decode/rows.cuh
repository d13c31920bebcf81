// A work tile's rows, and how partial results of one become its result.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/decode/params.h"
#include "cuda/kernels/scores/softmax.cuh"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::decoding {

struct Row {
  int64_t head;
  int32_t query;
  bool exists;  // else it repeats the last query, so that reading at it is safe
};

HEEDFUL_DEVICE Row row_of(const Params& p, const RowTile& tile, int64_t head_set, int32_t row) {
  int32_t index = tile.first_row + row;
  const int64_t head = head_set * p.heads_per_set.value() + p.heads_per_set.peel(index);
  // Not size(): the compiler would copy the loads of Q for each side of its test.
  const int32_t count = tile.queries.end - tile.queries.begin;
  return {head, tile.queries.begin + greater(lesser(index, count - 1), 0), index < count};
}

// One piece of a row's partial result.
struct Partial {
  float out[kPiece] = {};
  float running_max = -infinity();
  float sum = 0;

  static HEEDFUL_DEVICE Partial read(const float* row, int column, int partial_floats) {
    const Floats4 low = *reinterpret_cast<const Floats4*>(row + column);
    const Floats4 high = *reinterpret_cast<const Floats4*>(row + column + 4);
    const Floats2 totals = *reinterpret_cast<const Floats2*>(row + partial_floats - kPiece);
    Partial piece{{}, totals.value[0], totals.value[1]};
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) piece.out[i] = i < 4 ? low.value[i % 4] : high.value[i % 4];
    return piece;
  }

  HEEDFUL_DEVICE void write(float* row, int column, int partial_floats) const {
    *reinterpret_cast<Words4*>(row + column) = words_of(out);
    *reinterpret_cast<Words4*>(row + column + 4) = words_of(out + 4);
    if (column == 0) *reinterpret_cast<Floats2*>(row + partial_floats - kPiece) = {{running_max, sum}};
  }

  template <int kCount>
  HEEDFUL_DEVICE void add(const Partial (&others)[kCount]) {
    float top = running_max;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount; ++n) top = maximum(top, others[n].running_max);
    const float offset = top == -infinity() ? 0 : top;
    const float mine = fast_exp(running_max - offset);
    running_max = top;
    sum *= mine;
    HEEDFUL_UNROLL
    for (float& element : out) element *= mine;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const float theirs = fast_exp(others[n].running_max - offset);
      sum = multiply_add(others[n].sum, theirs, sum);
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i) out[i] = multiply_add(others[n].out[i], theirs, out[i]);
    }
  }

  // Once it holds all the keys. It touches no memory unless it is `real`.
  template <class Config>
  HEEDFUL_DEVICE void finish(const Params& p, const RowTile& tile, Row row, int column, bool real) {
    const View& sinks = p.problem.sinks;
    const float sink =
        real && sinks.given() ? load_element(sinks, sinks.offset(tile.batch, row.head)) : -infinity();
    const Softmax::Row total = Softmax::finish(running_max, sum, sink);
    HEEDFUL_UNROLL
    for (float& x : out) x *= total.factor * p.constants.keep_scale;

    const Results& to = p.results;
    const int32_t stored_row = tile.q_first_row + row.query;
    Rows rows{to.out, Config::kOutAligned};
    rows.view.dtype = Config::kOutType;
    const int left = Config::kValueDim % kPiece == 0 ? kPiece : Config::kValueDim - column;
    if (real) store_piece(rows, to.out.offset(tile.batch, row.head, stored_row, column), left, out);
    if (!real || column != 0) return;
    if (to.lse.given()) *to.lse.at<float>(tile.batch, row.head, stored_row) = total.lse.lse;
    if (to.lse_residual.given())
      *to.lse_residual.at<float>(tile.batch, row.head, stored_row) = total.lse.residual;
  }
};

}  // namespace heedful::cuda::decoding
