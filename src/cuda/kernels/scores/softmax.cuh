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

  // Turns scores into weights that are not yet normalised. The running maxima only move once a logit has
  // outgrown its own by `slack`, which spares most rescalings; weights then reach e^slack. With kInvariant
  // each row decides alone, so that its bits do not depend on the warp's other rows.
  template <bool kInvariant = false, int kCount>
  HEEDFUL_DEVICE Rescale absorb(float (&scores)[kCount], float unit, float slack) {
    Exponent exponent;
    const Rescale rescale = update_max<kInvariant>(scores, unit, slack, exponent);
    exponentiate<kInvariant>(scores, exponent);
    return rescale;
  }

  // absorb in two halves. The second has no branch, so the compiler can weave it into a following product.
  struct Exponent {
    float factors[2];
    float offsets[2];
  };

  template <bool kInvariant, int kCount>
  HEEDFUL_DEVICE Rescale update_max(float (&scores)[kCount], float unit, float slack, Exponent& exponent) {
    float top[2] = {largest(scores, 0), largest(scores, 1)};
    bool unusual = false;
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      top[half] = rounded_product(top[half], unit);
      unusual =
          unusual || top[half] - running_max_[half] > slack || !(magnitude(running_max_[half]) <= kHugeLogit);
    }

    Rescale rescale{any_lane(unusual), {1, 1}};
    float factors[2] = {unit * kLog2E, unit * kLog2E};
    float offsets[2] = {running_max_[0], running_max_[1]};
    if (rescale.needed) {
      HEEDFUL_UNROLL
      for (int half = 0; half < 2; ++half) {
        float running_max = maximum(running_max_[half], row_maximum(top[half]));
        if (kInvariant && !(running_max - running_max_[half] > slack)) running_max = running_max_[half];
        offsets[half] = finite_or_zero(running_max);
        rescale.factors[half] = move_max(half, running_max);
      }
      subtract_if_huge<kInvariant>(scores, unit, factors, offsets);
    }

    exponent = {{factors[0], factors[kInvariant ? 1 : 0]}, {offsets[0] * -kLog2E, offsets[1] * -kLog2E}};
    return rescale;
  }

  // With kInvariant the weights are summed in a speculation's order.
  template <bool kInvariant, int kCount>
  HEEDFUL_DEVICE void exponentiate(float (&scores)[kCount], const Exponent& exponent) {
    float sums[2] = {sum_[0], sum_[1]};
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int half = half_of(i);
      scores[i] = fast_exp2(multiply_add(scores[i], exponent.factors[half], exponent.offsets[half]));
      sums[half] = kInvariant && begins_row(i) ? scores[i] : sums[half] + scores[i];
    }
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) sum_[half] = kInvariant ? sum_[half] + sums[half] : sums[half];
  }

  // For weights of a narrow range, each step has a scale of its own, in which a row's largest is 2^power.
  struct StepScale {
    Exponent exponent;
    float factors[2];  // from that scale to the running maximum's
  };

  // These two then take the place of update_max and exponentiate.
  template <int kCount, int kOutCount>
  HEEDFUL_DEVICE StepScale find_step_scale(float (&scores)[kCount], float unit, float power,
                                           float (&out)[kOutCount]) {
    constexpr float kSlack = 16;
    float top[2] = {largest_by_bits(scores, 0), largest_by_bits(scores, 1)};
    if (any_lane(!(top[0] > 0 && top[1] > 0))) {
      HEEDFUL_UNROLL
      for (int half = 0; half < 2; ++half)
        top[half] = row_maximum(maximum(largest(scores, half), -infinity()));
    }
    HEEDFUL_UNROLL
    for (float& logit : top) logit = rounded_product(logit, unit);
    if (any_lane(top[0] - running_max_[0] > kSlack || top[1] - running_max_[1] > kSlack)) {
      const auto move = [&](int half) { return move_max(half, maximum(running_max_[half], top[half])); };
      Rescale{true, {move(0), move(1)}}.apply(out);
    }

    float factors[2] = {unit * kLog2E, unit * kLog2E};
    float offsets[2] = {finite_or_zero(top[0]), finite_or_zero(top[1])};
    subtract_if_huge<false>(scores, unit, factors, offsets);
    StepScale scale{};
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      scale.exponent.factors[half] = factors[0];
      scale.exponent.offsets[half] = multiply_add(offsets[half], -kLog2E, power);
      scale.factors[half] =
          fast_exp2(multiply_add(top[half] - finite_or_zero(running_max_[half]), kLog2E, -power));
    }
    return scale;
  }

  // Returns the sum of the thread's weights.
  template <int kCount>
  HEEDFUL_DEVICE float exponentiate(float (&scores)[kCount], const StepScale& scale) {
    Softmax step;
    step.exponentiate<false>(scores, scale.exponent);
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half)
      sum_[half] = multiply_add(step.sum_[half], scale.factors[half], sum_[half]);
    return step.sum_[0] + step.sum_[1];
  }

  // Of this thread's share, where something else has added the weights up.
  HEEDFUL_DEVICE void set_sums(float first, float second) {
    sum_[0] = first;
    sum_[1] = second;
  }

  // Most steps leave the running maxima where they are, so a step can skip the search for its largest score,
  // and learn from the sum of its weights whether it should have.
  template <int kCount>
  struct Speculation {
    float weights[kCount];
    float sums[2] = {0, 0};
  };

  // Whether the running maxima of the whole warp are ordinary numbers, as a speculative softmax needs.
  HEEDFUL_DEVICE bool can_speculate() const {
    return !any_lane(!(maximum(magnitude(running_max_[0]), magnitude(running_max_[1])) <= kHugeLogit));
  }

  // Takes the elements [begin, end).
  template <int kCount>
  HEEDFUL_DEVICE void speculate(Speculation<kCount>& speculation, const float (&scores)[kCount], float unit,
                                int begin, int end) const {
    HEEDFUL_UNROLL
    for (int i = begin; i < end; ++i) {
      speculation.weights[i] =
          fast_exp2(multiply_add(scores[i], unit * kLog2E, running_max_[half_of(i)] * -kLog2E));
      speculation.sums[half_of(i)] =
          begins_row(i) ? speculation.weights[i] : speculation.sums[half_of(i)] + speculation.weights[i];
    }
  }

  // How far a logit may outgrow its running maximum in a speculation. bf16 has fp32's range, so its weights
  // need only leave room for the values: 2^24, against 2^12 in fp16.
  template <DType kType>
  static constexpr float kLargestSum = kType == DType::kBfloat16 ? 16777216 : 4096;
  // With this slack, no row moves its running maximum in a step that a speculation would accept.
  template <DType kType>
  static constexpr float kSpeculationSlack = kType == DType::kBfloat16 ? 16.7F : 8.4F;

  // False if a weight of the warp may be too large; nothing has changed then.
  template <DType kType, int kCount>
  HEEDFUL_DEVICE bool accept(const Speculation<kCount>& speculation) {
    if (any_lane(!(speculation.sums[0] + speculation.sums[1] <= kLargestSum<kType>))) return false;
    sum_[0] += speculation.sums[0];
    sum_[1] += speculation.sums[1];
    return true;
  }

  struct Row {
    float factor;  // normalises the output
    SplitLse<float> lse;
  };

  // A row's state. All lanes ask for the sum together.
  HEEDFUL_DEVICE float running_max(int half) const { return running_max_[half]; }
  HEEDFUL_DEVICE float sum(int half) const { return row_sum(sum_[half]); }

  // `sink` is -inf if there is none.
  HEEDFUL_DEVICE static Row finish(float running_max, float sum_of_keys, float sink) {
    Total total{running_max, sum_of_keys};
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
    finish(factors, ending, {ending.sink, ending.sink}, first_row, &View::row, results, constants);
  }

  // The same with a sink for each of the thread's rows, which lie along `axis` of lse.
  HEEDFUL_DEVICE void finish(float (&factors)[2], const Ending& ending, const float (&sinks)[2],
                             int first_row, int64_t View::* axis, const Results& results,
                             const ScoreConstants& constants) const {
    Total totals[2] = {{running_max(0), sum(0)}, {running_max(1), sum(1)}};
    if (sinks[0] != -infinity()) totals[0].add_sink(sinks[0]);
    if (sinks[1] != -infinity()) totals[1].add_sink(sinks[1]);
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
                            row * (residual ? results.lse_residual.*axis : results.lse.*axis);
    if (to != nullptr && row < ending.rows) to[element] = residual ? mine.residual : mine.lse;
  }

  HEEDFUL_DEVICE void finish(float (&factors)[2], const Place<false>& place, const Results& results,
                             const ScoreConstants& constants) const {
    finish(factors, Ending::at(place, results), 0, results, constants);
  }

 private:
  HEEDFUL_DEVICE static constexpr bool begins_row(int i) { return i < 4 && i % 2 == 0; }
  HEEDFUL_DEVICE static float finite_or_zero(float x) { return x == -infinity() ? 0 : x; }

  // Returns the factor of what has been summed so far.
  HEEDFUL_DEVICE float move_max(int half, float running_max) {
    const float factor = fast_exp2((running_max_[half] - finite_or_zero(running_max)) * kLog2E);
    sum_[half] = rounded_product(sum_[half], factor);
    running_max_[half] = running_max;
    return factor;
  }

  // A fused multiply-add would not give a huge logit's distance from its maximum exactly.
  template <bool kInvariant, int kCount>
  HEEDFUL_DEVICE static void subtract_if_huge(float (&scores)[kCount], float unit, float (&factors)[2],
                                              float (&offsets)[2]) {
    if (!any_lane(maximum(magnitude(offsets[0]), magnitude(offsets[1])) > kHugeLogit)) return;
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (kInvariant && !(magnitude(offsets[half]) > kHugeLogit)) continue;
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) == half) scores[i] = rounded_product(scores[i], unit) - offsets[half];
      }
      factors[half] = kLog2E;
      offsets[half] = 0;
    }
  }

  // A row's weights add up to sum * exp(top).
  struct Total {
    float top, sum;
    float shrink = 1;  // of the keys' weights, if a sink has raised the top

    HEEDFUL_DEVICE void add_sink(float sink) {
      const float running_max = top;
      top = maximum(running_max, sink);
      shrink = fast_exp2((running_max - finite_or_zero(top)) * kLog2E);
      sum = multiply_add(sum, shrink, fast_exp2((sink - finite_or_zero(top)) * kLog2E));
    }
    HEEDFUL_DEVICE float factor() const { return sum == 0 ? 0 : shrink * fast_reciprocal(sum); }
    HEEDFUL_DEVICE SplitLse<float> lse() const {
      return split_lse(top, rounded_product(fast_log2(sum), kLn2));
    }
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

  // The row's largest, if that is positive. Integers have an instruction for the largest of three.
  template <int kCount>
  HEEDFUL_DEVICE static float largest_by_bits(const float (&scores)[kCount], int half) {
    const auto bits = [&](int i) { return static_cast<int32_t>(bits_of(scores[i + 2 * half])); };
    int32_t tops[2] = {greater(bits(0), bits(1)), greater(bits(4), bits(5))};
    HEEDFUL_UNROLL
    for (int i = 8; i < kCount; i += 4)
      tops[i / 4 % 2] = greater(greater(tops[i / 4 % 2], bits(i)), bits(i + 1));
    int32_t top = greater(tops[0], tops[1]);
    top = greater(top, shuffle_xor(top, 1));
    return float_from_bits(greater(top, shuffle_xor(top, 2)));
  }

  float running_max_[2] = {-infinity(), -infinity()};
  float sum_[2] = {0, 0};  // this thread's share
};

}  // namespace heedful::cuda
