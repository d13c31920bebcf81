// The online softmax of a thread's two rows.
#pragma once

#include "core/lse.h"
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

  // Most steps leave the references where they are, so a step can skip the search for its largest score, and
  // learn from the sum of its weights whether it should have.
  template <int kCount>
  struct Guess {
    float weights[kCount];
    float sums[2] = {0, 0};
  };

  // Whether the references of the whole warp are ordinary numbers, as a guess needs.
  HEEDFUL_DEVICE bool can_guess() const {
    return !any_lane(!(maximum(magnitude(reference_[0]), magnitude(reference_[1])) <= kHugeLogit));
  }

  // Takes the elements [begin, end).
  template <int kCount>
  HEEDFUL_DEVICE void guess(Guess<kCount>& guess, const float (&scores)[kCount], float unit, int begin,
                            int end) const {
    HEEDFUL_UNROLL
    for (int i = begin; i < end; ++i) {
      guess.weights[i] = fast_exp2(multiply_add(scores[i], unit * kLog2E, reference_[half_of(i)] * -kLog2E));
      guess.sums[half_of(i)] =
          i < 4 && i % 2 == 0 ? guess.weights[i] : guess.sums[half_of(i)] + guess.weights[i];
    }
  }

  // False if a weight of the warp may be too large; nothing has changed then.
  template <int kCount>
  HEEDFUL_DEVICE bool accept(const Guess<kCount>& guess) {
    constexpr float kLargestSum = 4096;  // well within fp16
    if (any_lane(!(guess.sums[0] + guess.sums[1] <= kLargestSum))) return false;
    sum_[0] += guess.sums[0];
    sum_[1] += guess.sums[1];
    return true;
  }

  struct Row {
    float factor;  // normalises the output
    SplitLse<float> lse;
  };

  // A row's state. All lanes ask for the sum together.
  HEEDFUL_DEVICE float reference(int half) const { return reference_[half]; }
  HEEDFUL_DEVICE float sum(int half) const { return row_sum(sum_[half]); }

  // `sink` is -inf if there is none.
  HEEDFUL_DEVICE static Row finish(float reference, float sum_of_keys, float sink) {
    Total total{reference, sum_of_keys};
    total.add_sink(sink);
    return {total.factor(), total.lse()};
  }

  // Where a tile's rows of lse begin, and the sink of their head.
  struct Ending {
    int64_t lse, lse_residual;
    float sink;
    int32_t rows;  // that are left in the sequence

    HEEDFUL_DEVICE static Ending at(const Place<false>& place, const Results& results) {
      const Sequence& sequence = place.sequence;
      const View& sinks = place.problem.sinks;
      const int32_t row = sequence.q_first_row + place.first_query;
      return {results.lse.offset(sequence.batch, place.head, row),
              results.lse_residual.offset(sequence.batch, place.head, row),
              sinks.given() ? load_float(sinks.data, sinks.dtype, sinks.offset(sequence.batch, place.head))
                            : -infinity(),
              sequence.q_length - place.first_query};
    }
  };

  // Writes lse and its residual for the warp's rows, from `first_row` of the tile, and gives the factors of
  // its output.
  HEEDFUL_DEVICE void finish(float (&factors)[2], const Ending& ending, int first_row, const Results& results,
                             const ScoreConstants& constants) const {
    Total totals[2] = {{reference(0), sum(0)}, {reference(1), sum(1)}};
    if (ending.sink != -infinity()) {
      totals[0].add_sink(ending.sink);
      totals[1].add_sink(ending.sink);
    }
    factors[0] = totals[0].factor() * constants.keep_scale;
    factors[1] = totals[1].factor() * constants.keep_scale;

    // A row's four lanes write the two values of their two rows.
    const int half = lane() % 2;
    const bool residual = (lane() & 2) != 0;
    const SplitLse<float> mine =
        Total{half == 0 ? totals[0].top : totals[1].top, half == 0 ? totals[0].sum : totals[1].sum}.lse();
    const int row = first_row + lane_row(half);
    auto* to = static_cast<float*>(residual ? results.lse_residual.data : results.lse.data);
    const int64_t element = (residual ? ending.lse_residual : ending.lse) +
                            row * (residual ? results.lse_residual.row : results.lse.row);
    if (to != nullptr && row < ending.rows) to[element] = residual ? mine.residual : mine.lse;
  }

  HEEDFUL_DEVICE void finish(float (&factors)[2], const Place<false>& place, const Results& results,
                             const ScoreConstants& constants) const {
    finish(factors, Ending::at(place, results), 0, results, constants);
  }

 private:
  HEEDFUL_DEVICE static float finite_or_zero(float x) { return x == -infinity() ? 0 : x; }

  // A row's weights add up to sum * exp(top).
  struct Total {
    float top, sum;
    float shrink = 1;  // of the keys' weights, if a sink has raised the top

    HEEDFUL_DEVICE void add_sink(float sink) {
      const float reference = top;
      top = maximum(reference, sink);
      shrink = fast_exp2((reference - finite_or_zero(top)) * kLog2E);
      sum = sum * shrink + fast_exp2((sink - finite_or_zero(top)) * kLog2E);
    }
    HEEDFUL_DEVICE float factor() const { return sum == 0 ? 0 : shrink * fast_reciprocal(sum); }
    HEEDFUL_DEVICE SplitLse<float> lse() const { return split_lse(top, fast_log2(sum) * kLn2); }
  };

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
