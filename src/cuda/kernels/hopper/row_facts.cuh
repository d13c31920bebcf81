// A warp's arithmetic in the backward kernels that keep queries as rows.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/schedule/pipe.cuh"
#include "cuda/kernels/scores/gradient.cuh"

namespace heedful::cuda::hopper {

// What the forward pass and the prologue know of a thread's two rows.
class RowFacts {
 public:
  // Where a tile's rows begin.
  struct Source {
    const float* lse;
    const float* deltas;
    int32_t rows;

    template <class Params>
    HEEDFUL_DEVICE static Source at(const Params& params, const Place<false>& place) {
      const Sequence& sequence = place.sequence;
      const int32_t row = sequence.q_first_row + place.first_query;
      return {params.results.lse.template at<float>(sequence.batch, place.head, row),
              params.deltas.template at<float>(sequence.batch, place.head, row),
              sequence.q_length - place.first_query};
    }
  };

  template <class Params>
  HEEDFUL_DEVICE RowFacts(const Params& params, const Source& source, int first_row) {
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + lane_row(half);
      if (row >= source.rows) continue;
      lse_[half] = source.lse[row * params.results.lse.row];
      deltas_[half] = source.deltas[row * params.deltas.row];
    }
  }

  // From scores to weights.
  template <int kCount, class Params>
  HEEDFUL_DEVICE void rebuild(float (&scores)[kCount], const Params& params,
                              const Place<false>& place) const {
    const bool huge = any_lane(is_huge(lse_[0]) || is_huge(lse_[1]));
    if (huge) subtract_huge_lse(scores, params.constants.unit, place, params.results);
    const float offsets[2] = {exponent_offset(lse_[0], huge), exponent_offset(lse_[1], huge)};
    rebuild_weights(scores, huge ? 1 : params.constants.unit, [&](int i) { return offsets[half_of(i)]; });
  }

  HEEDFUL_DEVICE float delta(int i) const { return deltas_[half_of(i)]; }

 private:
  float lse_[2] = {-infinity(), -infinity()};
  float deltas_[2] = {0, 0};
};

}  // namespace heedful::cuda::hopper
