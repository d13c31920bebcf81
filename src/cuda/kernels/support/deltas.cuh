// Each row's delta: d_out . out - d_lse, which the softmax's gradient subtracts from every weight's.
#pragma once

#include "core/lse.h"
#include "core/sequence.h"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::support {

// Of one row over the keys so far: P, and P dP.
struct DeltaSums {
  float weights = 0;
  float products = 0;

  // Adds a fragment to the sums of its two rows. Summing it by itself first keeps long rows accurate.
  template <int kCount>
  static HEEDFUL_DEVICE void add(DeltaSums* rows, const float (&p)[kCount], const float (&d_p)[kCount]) {
    DeltaSums of_step[2];
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      DeltaSums& sums = of_step[half_of(i)];
      sums = {sums.weights + p[i], multiply_add(p[i], d_p[i], sums.products)};
    }
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      rows[half] = {rows[half].weights + of_step[half].weights, rows[half].products + of_step[half].products};
    }
  }

  // Over the lanes that share the row.
  HEEDFUL_DEVICE DeltaSums of_row(float keep_scale) const {
    return {row_sum(weights), row_sum(products) * keep_scale};
  }
};

// One thread writes a row's corrected d_lse. Sums that miss some of the row's weight, as they do where a ring
// gives the call a part of the keys, correct nothing.
HEEDFUL_DEVICE void correct_delta(const DeltaCorrection& to, const Problem& problem, const Results& results,
                                  const GridRow& at, DeltaSums sums) {
  float d_lse = to.d_lse.given() ? load_element(to.d_lse, at.in(to.d_lse)) : 0;
  if (sums.weights > 0) {
    const float lse = load_element(results.lse, at.in(results.lse));
    float total = sums.weights;
    if (problem.sinks.given()) {
      const View& residual = results.lse_residual;
      total += fast_exp(load_element(problem.sinks, problem.sinks.offset(at.batch, at.head)) - lse -
                        (residual.given() ? load_element(residual, at.in(residual)) : 0));
    }
    const float rounding = 0x1p-14F + 0x1p-22F * lesser(magnitude(lse), +kHugeLogit);
    if (magnitude(total - 1) < (problem.precise_gradients ? 0.5F : rounding)) {
      RowGrid alone;
      alone.columns = problem.value_dim;
      d_lse += row_dot(alone, at, to.out, to.d_out, true) - sums.products / total;
    }
  }
  *to.corrected.at<float>(at.batch, at.head, at.row) = d_lse;
}

// A cheaper way for a query whose position shows it one key: what its delta lacks if `out` is that key's
// value times dropout's factor, rounded. Any other output, as a sink or a ring gives, lacks nothing that is
// known. Its rows are aligned, and whole pieces.
template <DType kType>
HEEDFUL_DEVICE float rounding_of_lone_value(const Problem& problem, const Sequence& s, int64_t head,
                                            int32_t query, const View& out, const View& d_out,
                                            float keep_scale) {
  const Range keys = s.keys_seen_by({query, query + 1});
  if (keys.size() != 1) return 0;
  const int64_t kv_head = head / problem.group();
  const Words4* values =
      reinterpret_cast<const Words4*>(problem.v.at<uint16_t>(s.batch, kv_head, s.kv_first_row + keys.begin));
  const Words4* outs =
      reinterpret_cast<const Words4*>(out.at<uint16_t>(s.batch, head, s.q_first_row + query));
  const Words4* d_outs =
      reinterpret_cast<const Words4*>(d_out.at<uint16_t>(s.batch, head, s.q_first_row + query));
  constexpr float kHalfStep = (kType == DType::kBfloat16 ? 0x1p-8F : 0x1p-11F) + 0x1p-14F;
  constexpr float kSubnormalStep = 0x1p-24F;
  float sum = 0;
  bool is_rounding = true;
  for (int piece = 0; piece < problem.value_dim / kPiece; ++piece) {
    const Words4 words[3] = {values[piece], outs[piece], d_outs[piece]};
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      const auto element = [&](int which) { return unpack<kType>(words[which].word[i / 2], i % 2); };
      const float error = multiply_add(element(0), keep_scale, -element(1));
      is_rounding &= magnitude(error) <= multiply_add(magnitude(element(1)), kHalfStep, kSubnormalStep);
      sum = multiply_add(element(2), error, sum);
    }
  }
  return is_rounding ? sum : 0;
}

template <class Config>
struct Deltas {
  using Params = DeltasParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void run(const Params& p) {
    for_each_row(p.grid, [&](const GridRow& at) {
      // Padding and rows without a key have lse -inf, and their gradients may hold anything.
      const bool live = at.exists && load_element(p.lse, at.in(p.lse)) != -infinity();
      float delta = row_dot<true>(p.grid, at, p.out, p.d_out, live, p.in_tf32);
      if (!at.exists || at.first_column != 0) return;
      if (live && p.d_lse.given()) delta -= load_element(p.d_lse, at.in(p.d_lse));
      store_element(p.deltas, at.in(p.deltas), delta);
    });
  }
};

}  // namespace heedful::cuda::support
