// The online softmax of a thread's two rows.
#pragma once

#include "core/modifiers.h"
#include "cuda/kernels/scores/place.cuh"

namespace heedful::cuda {

class Softmax {
 public:
  // What the output so far must be multiplied by; if not `needed`, the factors are not set.
  struct Rescale {
    bool needed;
    float factors[2];

    template <int kCount>
    HEEDFUL_DEVICE void apply(float (&out)[kCount]) const {
      if (!needed) return;
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i) out[i] *= factors[half_of(i)];
    }
  };

  // Turns scores into weights that are not yet normalised. The reference logit only moves once a row of the
  // warp has outgrown it by `slack`, which spares most rescalings; weights then reach e^slack.
  template <int kCount>
  HEEDFUL_DEVICE Rescale absorb(float (&scores)[kCount], float unit, float slack) {
    Exponent exponent;
    const Rescale rescale = move_reference(scores, unit, slack, exponent);
    exponentiate(scores, exponent);
    return rescale;
  }

  // absorb in two halves. The second has no branch, so the compiler can weave it into a following product.
  struct Exponent {
    float factor;
    float offsets[2];
  };

  template <int kCount>
  HEEDFUL_DEVICE Rescale move_reference(float (&scores)[kCount], float unit, float slack,
                                        Exponent& exponent) {
    float top[2] = {largest(scores, 0), largest(scores, 1)};
    bool unusual = false;
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      top[half] = rounded_product(top[half], unit);
      unusual =
          unusual || top[half] - reference_[half] > slack || !(magnitude(reference_[half]) <= kHugeLogit);
    }

    Rescale rescale{any_lane(unusual), {1, 1}};
    float factor = unit * kLog2E;
    float offsets[2] = {reference_[0], reference_[1]};
    if (rescale.needed) {
      HEEDFUL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const float reference = maximum(reference_[half], row_maximum(top[half]));
        offsets[half] = finite_or_zero(reference);
        rescale.factors[half] = fast_exp2((reference_[half] - offsets[half]) * kLog2E);
        sum_[half] *= rescale.factors[half];
        reference_[half] = reference;
      }
      if (any_lane(maximum(magnitude(offsets[0]), magnitude(offsets[1])) > kHugeLogit)) {
        HEEDFUL_UNROLL
        for (int i = 0; i < kCount; ++i) scores[i] = rounded_product(scores[i], unit) - offsets[half_of(i)];
        factor = kLog2E;
        offsets[0] = offsets[1] = 0;
      }
    }

    exponent = {factor, {offsets[0] * -kLog2E, offsets[1] * -kLog2E}};
    return rescale;
  }

  template <int kCount>
  HEEDFUL_DEVICE void exponentiate(float (&scores)[kCount], const Exponent& exponent) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] = fast_exp2(multiply_add(scores[i], exponent.factor, exponent.offsets[half_of(i)]));
      sum_[half_of(i)] += scores[i];
    }
  }

  using Sums = float[2];
  HEEDFUL_DEVICE Sums& sums() { return sum_; }

  struct Row {
    float factor;  // normalises the output
    SplitLse<float> lse;
  };

  // A row's state. All lanes ask for the sum together.
  HEEDFUL_DEVICE float reference(int half) const { return reference_[half]; }
  HEEDFUL_DEVICE float sum(int half) const { return row_sum(sum_[half]); }

  // `sink` is -inf if there is none.
  HEEDFUL_DEVICE Row finish(int half, float sink) const { return finish(reference(half), sum(half), sink); }

  HEEDFUL_DEVICE static Row finish(float reference, float sum_of_keys, float sink) {
    const float top = maximum(reference, sink);
    const float shrink = fast_exp2((reference - finite_or_zero(top)) * kLog2E);
    const float sum = sum_of_keys * shrink + fast_exp2((sink - finite_or_zero(top)) * kLog2E);
    if (sum == 0) return {0, {-infinity(), 0}};
    return {shrink * fast_reciprocal(sum), split_lse(top, fast_log2(sum) * kLn2)};
  }

  // Writes lse and its residual for the warp's rows, and gives the factors of its output.
  HEEDFUL_DEVICE void finish(float (&factors)[2], const Place<false>& place, const Results& results,
                             const ScoreConstants& constants) const {
    const Sequence& sequence = place.sequence;
    const View& sinks = place.problem.sinks;
    const float sink = sinks.given()
                           ? load_float(sinks.data, sinks.dtype, sinks.offset(sequence.batch, place.head))
                           : -infinity();
    const Row rows[2] = {finish(0, sink), finish(1, sink)};
    factors[0] = rows[0].factor * constants.keep_scale;
    factors[1] = rows[1].factor * constants.keep_scale;

    const int half = lane() % 2;
    const SplitLse<float> mine = half == 0 ? rows[0].lse : rows[1].lse;
    if (lane() % 4 >= 2 || lane_row(half) >= sequence.q_length - place.first_query) return;
    const int32_t row = sequence.q_first_row + place.first_query + lane_row(half);
    if (results.lse.given()) *results.lse.at<float>(sequence.batch, place.head, row) = mine.lse;
    if (results.lse_residual.given())
      *results.lse_residual.at<float>(sequence.batch, place.head, row) = mine.residual;
  }

 private:
  HEEDFUL_DEVICE static float finite_or_zero(float x) { return x == -infinity() ? 0 : x; }

  // Two chains a row, to hide the instruction's latency.
  template <int kCount>
  HEEDFUL_DEVICE static float largest(const float (&scores)[kCount], int half) {
    float even = scores[2 * half];
    float odd = scores[2 * half + 1];
    HEEDFUL_UNROLL
    for (int i = 4 + 2 * half; i < kCount; i += 4) {
      even = maximum(even, scores[i]);
      odd = maximum(odd, scores[i + 1]);
    }
    return maximum(even, odd);
  }

  float reference_[2] = {-infinity(), -infinity()};
  float sum_[2] = {0, 0};  // this thread's share
};

}  // namespace heedful::cuda
