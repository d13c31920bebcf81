// From products to scores: scale, modifiers and bias, in the contract's order, for every GPU kernel.
#pragma once

#include "core/modifiers.h"
#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/scores/place.cuh"

namespace heedful::cuda {

// Remembers the modifiers' derivative for the backward pass; for 16-bit inputs, in half the registers.
template <class Config, int kCount>
class Derivatives {
 public:
  // For elements i, which is even, and i + 1.
  HEEDFUL_DEVICE void set(int i, float first, float second) {
    if constexpr (kPacked) {
      words_[i / 2] = pack<kStored>(first, second);
    } else {
      words_[i] = bits_of(first);
      words_[i + 1] = bits_of(second);
    }
  }

  HEEDFUL_DEVICE float times(int i, float x) const {
    if constexpr (!Config::kDerivatives) return x;
    if (Config::kScoreMod && x == 0) return 0;  // the derivative at a hidden score may be anything
    return x * (kPacked ? unpack<kStored>(words_[i / 2], i % 2) : float_from_bits(words_[i]));
  }

 private:
  static constexpr bool kPacked = Config::kType != DType::kFloat32;
  // A function's derivative may need the range of bf16.
  static constexpr DType kStored = Config::kScoreMod && kPacked ? Config::kType : DType::kFloat16;
  uint32_t words_[Config::kDerivatives ? (kPacked ? kCount / 2 : kCount) : 1];
};

// ALiBi for a thread's elements of one step.
template <bool kKeyRows>
struct Alibi {
  float slope = 0;
  float first_distance = 0;

  template <int kCount>
  HEEDFUL_DEVICE void add(float (&scores)[kCount], int begin = 0, int end = kCount) const {
    HEEDFUL_UNROLL
    for (int i = begin; i < end; ++i) {
      const float distance = first_distance + Place<kKeyRows>::distance_from_first(i);
      scores[i] = multiply_add(-slope, magnitude(distance), scores[i]);
    }
  }
};

// Whether ALiBi is all that modify() does. A kernel may then add it after the masks, between the
// exponentials, where it costs little.
template <class Config>
constexpr bool kHasOnlyAlibi = Config::kAlibi && !Config::kScaleFirst;

template <class Config, bool = Config::kScoreMod>
struct ScoreModOfHead {};
template <class Config>
struct ScoreModOfHead<Config, true> : Config::ScoreMod::OfHead {};

// What the modifiers read for a sequence and the heads of a thread's rows. A load behind a product waits
// long, so a kernel may get these beforehand.
template <class Config, int kHeads = 1>
class HeadValues {
 public:
  HeadValues() = default;
  template <class Where>
  HEEDFUL_DEVICE explicit HeadValues(const Where& place) {
    const Problem& problem = place.problem;
    if constexpr (Config::kAlibi) diagonal_ = place.sequence.diagonal;
    if constexpr (Config::kScoreMod) q_length_ = place.sequence.q_length;
    HEEDFUL_UNROLL
    for (int half = 0; half < kHeads; ++half) {
      if constexpr (Config::kAlibi)
        slopes_[half] = *problem.modifiers.alibi.at<float>(place.sequence.batch, place.head_of(half));
      if constexpr (Config::kScoreMod)
        of_function_[half] = {Config::ScoreMod::OfHead::find(captured_by_score_mod<Config>(problem),
                                                             indices_of(place, 2 * half))};
    }
  }

  HEEDFUL_DEVICE int32_t q_length() const { return q_length_; }
  HEEDFUL_DEVICE const auto& of_function(int i) const { return of_function_[half_of(i) % kHeads]; }

  template <bool kKeyRows>
  HEEDFUL_DEVICE Alibi<kKeyRows> alibi(const Place<kKeyRows>& place, const ScoreConstants& constants) const {
    return {slope(0, constants), place.first_distance(diagonal_)};
  }

  template <class Where, int kCount>
  HEEDFUL_DEVICE void add_alibi(float (&scores)[kCount], const Where& place,
                                const ScoreConstants& constants) const {
    if constexpr (Where::kPacksHeads) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i)
        scores[i] = multiply_add(-slope(half_of(i), constants), magnitude(place.distance(i)), scores[i]);
    } else {
      alibi(place, constants).add(scores);
    }
  }

 private:
  // In the scores' unit.
  HEEDFUL_DEVICE float slope(int half, const ScoreConstants& constants) const {
    return Config::kScaleFirst ? slopes_[half] : slopes_[half] * fast_reciprocal(constants.unit);
  }

  int64_t diagonal_ = 0;
  int32_t q_length_ = 0;
  float slopes_[kHeads] = {};
  ScoreModOfHead<Config> of_function_[kHeads] = {};
};

template <class Config, class Where, int kCount>
HEEDFUL_DEVICE void add_bias(float (&scores)[kCount], const Where& place) {
  const View& bias = place.problem.bias;
  const auto first = [&](int half) {
    return bias.offset(place.sequence.batch, bias.slice(place.head_of(half)));
  };
  const auto load = [&](int64_t element) { return load_float(bias.data, Config::kBiasType, element); };
  if constexpr (Config::kBias == kBiasByKey && !Where::kKeyRows && !Where::kPacksHeads) {
    ColumnValues<float, kCount>([&, of_head = first(0)](int key) {
      return load(of_head + place.key(key) * bias.column);
    }).for_each([&](int i, float value) { scores[i] += value; });
  } else {
    const int64_t query_stride = Config::kBias == kBiasByKey ? 0 : bias.row;
    const int64_t row_stride = Where::kKeyRows ? bias.column : query_stride;
    const int64_t column_stride = Where::kKeyRows ? query_stride : bias.column;
    const int64_t rows[2] = {first(0) + place.row_at(0) * row_stride,
                             first(1) + place.row_at(1) * row_stride};
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] += load(rows[half_of(i)] + place.column_at(i) * column_stride);
  }
}

// Whether the scale is left to the instruction that adds a tiled bias.
template <class Config>
constexpr bool kScalesWithBias =
    Config::kBias == kBiasTiled && !Config::kModifiesLogits && !Config::kInvariant;

template <class Config>
HEEDFUL_DEVICE float first_factor(const ScoreConstants& constants) {
  return Config::kSoftcap ? constants.after : constants.before;
}

template <class Config, int kCount>
HEEDFUL_DEVICE void scale_and_cap(float (&scores)[kCount], Derivatives<Config, kCount>& derivatives,
                                  const ScoreConstants& constants) {
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    if constexpr (Config::kSoftcap) {
      scores[i] = tanh_for<Config::kType>(scores[i] * constants.before);
      scores[i + 1] = tanh_for<Config::kType>(scores[i + 1] * constants.before);
      derivatives.set(i, softcap_derivative(scores[i]), softcap_derivative(scores[i + 1]));
    }
    if constexpr (Config::kScaleFirst && !kScalesWithBias<Config>) {
      // Both passes must round alike, since a huge logit's last bit is a factor of its weight.
      const float factor = first_factor<Config>(constants);
      scores[i] = rounded_product(scores[i], factor);
      scores[i + 1] = rounded_product(scores[i + 1], factor);
    }
  }
}

// The same with a score_mod between the scale and the cap.
template <class Config, class Where, int kCount, int kHeads>
HEEDFUL_DEVICE void apply_score_mod(float (&scores)[kCount], Derivatives<Config, kCount>& derivatives,
                                    const Where& place, const HeadValues<Config, kHeads>& of_heads,
                                    const ScoreConstants& constants) {
  using ScoreMod = typename Config::ScoreMod;
  const Captured* const captured = captured_by_score_mod<Config>(place.problem);
  const auto derivative_after_taking = [&](int i, ModifiedScore modified) {
    if constexpr (Config::kSoftcap) {
      const float tanh = tanh_for<Config::kType>(modified.value * constants.before);
      scores[i] = rounded_product(tanh, constants.after);
      return modified.derivative * softcap_derivative(tanh);
    } else {
      scores[i] = modified.value;
      return modified.derivative;
    }
  };
  if constexpr (ScoreMod::kPatch > 0) {
    constexpr int kAtOnce = kPatchSize<ScoreMod::kPatch, kCount>;
    float found[kCount];
    HEEDFUL_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      Floats<kAtOnce> scaled;
      HEEDFUL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) scaled.at[i] = rounded_product(scores[first + i], constants.scale);
      const auto results =
          modify_patch<ScoreMod, Config::kDerivatives>(captured, Patch<Where, kAtOnce>(place, first), scaled);
      HEEDFUL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const int i = first + n;
        found[i] =
            derivative_after_taking(i, {results.at[n], Config::kDerivatives ? results.at[kAtOnce + n] : 1});
        if (Config::kDerivatives && i % 2 == 1) derivatives.set(i - 1, found[i - 1], found[i]);
      }
    }
  } else {
    using OfDiagonal = typename ScoreMod::OfDiagonal;
    const SideValues<typename ScoreMod::OfQuery, false, Where, kCount> queries(captured, place);
    const SideValues<typename ScoreMod::OfKey, true, Where, kCount> keys(captured, place);
    const auto derivative_after_applying = [&](int i, OfDiagonal of_diagonal) {
      return derivative_after_taking(
          i, ScoreMod::modify(captured, scores[i], constants.scale, indices_of(place, i),
                              of_heads.of_function(i), of_diagonal, queries.of(i), keys.of(i)));
    };
    for_each_pair<OfDiagonal, kCount, ScoreMod::kHasDiagonalValues>(
        captured, place, [&](int i, OfDiagonal of_first, OfDiagonal of_second) {
          const float first = derivative_after_applying(i, of_first);
          const float second = derivative_after_applying(i + 1, of_second);
          if constexpr (Config::kDerivatives) derivatives.set(i, first, second);
        });
  }
  if constexpr (!Where::kPacksHeads) place.hide_overhanging_queries(scores, of_heads.q_length());
}

// A tiled bias is the kernel's to add, after this.
template <class Config, class Where, int kCount, int kHeads>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], Derivatives<Config, kCount>& derivatives,
                           const Where& place, const HeadValues<Config, kHeads>& of_heads,
                           const ScoreConstants& constants, bool biased = true) {
  if constexpr (Config::kScoreMod) {
    apply_score_mod(scores, derivatives, place, of_heads, constants);
  } else {
    scale_and_cap(scores, derivatives, constants);
  }
  if constexpr (Config::kAlibi) of_heads.add_alibi(scores, place, constants);
  if constexpr (Config::kBias == kBiasByKey || Config::kBias == kBiasStrided) {
    if (biased) add_bias<Config>(scores, place);
  }
}

template <class Config, class Where, int kCount>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], Derivatives<Config, kCount>& derivatives,
                           const Where& place, const ScoreConstants& constants, bool biased = true) {
  modify(scores, derivatives, place, HeadValues<Config, (Where::kPacksHeads ? 2 : 1)>(place), constants,
         biased);
}

template <class Config, class Where, int kCount>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], const Where& place, const ScoreConstants& constants) {
  Derivatives<Config, kCount> unused;
  modify(scores, unused, place, constants);
}

}  // namespace heedful::cuda
