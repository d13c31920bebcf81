// From products to scores: scale, modifiers and bias, in the contract's order, for every GPU kernel.
#pragma once

#include "core/modifiers.h"
#include "cuda/kernels/scores/place.cuh"

namespace heedful::cuda {

// As good as the inputs' type needs.
template <DType kType>
HEEDFUL_DEVICE float tanh_for(float x) {
  if constexpr (kType != DType::kFloat32) return fast_tanh(x);
  // Near 0 the quotient cancels, and the series needs few terms.
  const float square = x * x;
  float series = multiply_add(square, -1382.0F / 155925, 62.0F / 2835);
  series = multiply_add(square, series, -17.0F / 315);
  series = multiply_add(square, series, 2.0F / 15);
  series = multiply_add(square, series, -1.0F / 3);
  const float quotient = multiply_add(-2, fast_reciprocal(fast_exp2(x * (2 * kLog2E)) + 1), 1);
  return magnitude(x) < 0.4F ? multiply_add(x * square, series, x) : quotient;
}

// Remembers the modifiers' derivative for the backward pass; for 16-bit inputs, in half the registers.
template <class Config, int kCount>
class Slopes {
 public:
  // For elements i, which is even, and i + 1.
  HEEDFUL_DEVICE void set(int i, float first, float second) {
    if constexpr (kPacked) {
      words_[i / 2] = pack<DType::kFloat16>(first, second);
    } else {
      words_[i] = bits_of(first);
      words_[i + 1] = bits_of(second);
    }
  }

  HEEDFUL_DEVICE float times(int i, float x) const {
    if constexpr (!Config::kSlopes) return x;
    return x * (kPacked ? unpack<DType::kFloat16>(words_[i / 2], i % 2) : float_from_bits(words_[i]));
  }

 private:
  static constexpr bool kPacked = Config::kType != DType::kFloat32;
  uint32_t words_[Config::kSlopes ? (kPacked ? kCount / 2 : kCount) : 1];
};

// The modifiers that need logits, for one head. The cap is not among them, as it folds into the scale.
template <class Config>
class LogitModifiers {
 public:
  HEEDFUL_DEVICE void load(const Modifiers& modifiers, BatchIndex batch, int64_t head) {
    if constexpr (Config::kAlibi) alibi_ = *modifiers.alibi.at<float>(batch, head);
  }

  HEEDFUL_DEVICE float apply(float logit, float distance) const {
    if constexpr (Config::kAlibi) logit = multiply_add(-alibi_, magnitude(distance), logit);
    return logit;
  }

 private:
  float alibi_ = 0;
};

template <class Config, bool kKeyRows, int kCount>
HEEDFUL_DEVICE void modify_logits(float (&scores)[kCount], const Place<kKeyRows>& place) {
  LogitModifiers<Config> modifiers;
  modifiers.load(place.problem.modifiers, place.sequence.batch, place.head);
  const int64_t corner = place.first_query + place.sequence.diagonal - place.first_key;
  constexpr int kSign = kKeyRows ? -1 : 1;
  const auto first = static_cast<float>(corner + kSign * (lane_row(0) - lane_column()));
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float distance = first + static_cast<float>(kSign * (8 * half_of(i) - column_of(i)));
    scores[i] = modifiers.apply(scores[i], distance);
  }
}

template <class Config, bool kKeyRows, int kCount>
HEEDFUL_DEVICE void add_bias(float (&scores)[kCount], const Place<kKeyRows>& place) {
  const View& bias = place.problem.bias;
  const int64_t first = bias.offset(place.sequence.batch, place.head);
  const auto load = [&](int64_t element) { return load_float(bias.data, Config::kBiasType, element); };
  if constexpr (Config::kBias == kBiasByKey && !kKeyRows) {
    ColumnValues<float, kCount>([&](int key) {
      return load(first + place.key(key) * bias.column);
    }).for_each([&](int i, float value) { scores[i] += value; });
  } else {
    const int64_t row_stride = kKeyRows ? bias.column : bias.row;
    const int64_t column_stride = Config::kBias == kBiasByKey ? 0 : (kKeyRows ? bias.row : bias.column);
    const int64_t rows[2] = {first + place.row(lane_row(0)) * row_stride,
                             first + place.row(lane_row(1)) * row_stride};
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      scores[i] += load(rows[half_of(i)] + place.column(lane_column() + column_of(i)) * column_stride);
    }
  }
}

// Whether the scale is left to the instruction that adds a tiled bias.
template <class Config>
constexpr bool kScalesWithBias = Config::kBias == kBiasTiled && !Config::kModifiesLogits;

template <class Config>
HEEDFUL_DEVICE float first_factor(const ScoreConstants& constants) {
  return Config::kSoftcap ? constants.after : constants.before;
}

template <class Config, int kCount>
HEEDFUL_DEVICE void scale_and_cap(float (&scores)[kCount], Slopes<Config, kCount>& slopes,
                                  const ScoreConstants& constants) {
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    if constexpr (Config::kSoftcap) {
      scores[i] = tanh_for<Config::kType>(scores[i] * constants.before);
      scores[i + 1] = tanh_for<Config::kType>(scores[i + 1] * constants.before);
      slopes.set(i, softcap_slope(scores[i]), softcap_slope(scores[i + 1]));
    }
    if constexpr (Config::kScaleFirst && !kScalesWithBias<Config>) {
      // Both passes must round alike, since a huge logit's last bit is a factor of its weight.
      const float factor = first_factor<Config>(constants);
      scores[i] = rounded_product(scores[i], factor);
      scores[i + 1] = rounded_product(scores[i + 1], factor);
    }
  }
}

// A tiled bias is the kernel's to add, after this.
template <class Config, bool kKeyRows, int kCount>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], Slopes<Config, kCount>& slopes,
                           const Place<kKeyRows>& place, const ScoreConstants& constants) {
  scale_and_cap(scores, slopes, constants);
  if constexpr (Config::kModifiesLogits) modify_logits<Config>(scores, place);
  if constexpr (Config::kBias == kBiasByKey || Config::kBias == kBiasStrided) add_bias<Config>(scores, place);
}

template <class Config, bool kKeyRows, int kCount>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], const Place<kKeyRows>& place,
                           const ScoreConstants& constants) {
  Slopes<Config, kCount> unused;
  modify(scores, unused, place, constants);
}

}  // namespace heedful::cuda
