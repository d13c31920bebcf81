// A decode line's rows, and how partial results of one become its result.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/decode/params.h"
#include "cuda/kernels/scores/softmax.cuh"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::decoding {

struct Row {
  int64_t head;
  int32_t query;  // q_length if the sequence has no such row
};

HEEDFUL_DEVICE Row row_of(const Params& p, const Sequence& s, int64_t kv_head, int32_t index) {
  const int64_t head = kv_head * p.group.value() + p.group.peel(index);
  return {head, lesser(index, s.q_length)};
}

// One piece of a row's partial result.
struct Partial {
  float out[kPiece] = {};
  float reference = -infinity();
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
    if (column == 0) *reinterpret_cast<Floats2*>(row + partial_floats - kPiece) = {{reference, sum}};
  }

  template <int kCount>
  HEEDFUL_DEVICE void add(const Partial (&others)[kCount]) {
    float top = reference;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount; ++n) top = maximum(top, others[n].reference);
    const float offset = top == -infinity() ? 0 : top;
    const float mine = fast_exp(reference - offset);
    reference = top;
    sum *= mine;
    HEEDFUL_UNROLL
    for (float& element : out) element *= mine;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const float theirs = fast_exp(others[n].reference - offset);
      sum = multiply_add(others[n].sum, theirs, sum);
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i) out[i] = multiply_add(others[n].out[i], theirs, out[i]);
    }
  }

  // Once it holds all the keys. It touches no memory unless it is `real`.
  template <class Config>
  HEEDFUL_DEVICE void finish(const Params& p, const Sequence& s, Row row, int column, bool real) {
    const View& sinks = p.problem.sinks;
    const float sink =
        real && sinks.given() ? load_element(sinks, sinks.offset(s.batch, row.head)) : -infinity();
    const Softmax::Row total = Softmax::finish(reference, sum, sink);
    HEEDFUL_UNROLL
    for (float& x : out) x *= total.factor * p.constants.keep_scale;

    const Results& to = p.results;
    const int32_t stored_row = s.q_first_row + row.query;
    Rows rows{to.out, Config::kOutAligned};
    rows.view.dtype = Config::kOutType;
    const int left = Config::kValueDim % kPiece == 0 ? kPiece : Config::kValueDim - column;
    if (real) store_piece(rows, to.out.offset(s.batch, row.head, stored_row, column), left, out);
    if (!real || column != 0) return;
    if (to.lse.given()) *to.lse.at<float>(s.batch, row.head, stored_row) = total.lse.lse;
    if (to.lse_residual.given())
      *to.lse_residual.at<float>(s.batch, row.head, stored_row) = total.lse.residual;
  }
};

}  // namespace heedful::cuda::decoding
