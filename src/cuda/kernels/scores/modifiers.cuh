// From products to scores: scale, softcap, ALiBi and bias, in the contract's order.
#pragma once

#include "core/modifiers.h"
#include "cuda/kernels/scores/place.cuh"

namespace heedful::cuda {

// Remembers the softcap's derivative for the backward pass, in half the registers.
template <class Config, int kCount>
struct Slopes {
  uint32_t pairs[Config::kSoftcap ? kCount / 2 : 1];

  HEEDFUL_DEVICE float times(int i, float x) const {
    if constexpr (Config::kSoftcap) return x * unpack<DType::kFloat16>(pairs[i / 2], i % 2);
    return x;
  }
};

template <bool kKeyRows, int kCount>
HEEDFUL_DEVICE void add_alibi(float (&scores)[kCount], const Place<kKeyRows>& place) {
  const float slope = *place.problem.alibi.template at<float>(place.sequence.batch, place.head);
  const int64_t corner = place.first_query + place.sequence.diagonal - place.first_key;
  constexpr int kSign = kKeyRows ? -1 : 1;
  const auto first = static_cast<float>(corner + kSign * (lane_row(0) - lane_column()));
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const float distance = first + static_cast<float>(kSign * (8 * half_of(i) - column_of(i)));
    scores[i] = multiply_add(-slope, magnitude(distance), scores[i]);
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

// A tiled bias is the kernel's to add, after this.
template <class Config, bool kKeyRows, int kCount>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], Slopes<Config, kCount>& slopes,
                           const Place<kKeyRows>& place, const ScoreConstants& constants) {
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    if constexpr (Config::kSoftcap) {
      scores[i] = fast_tanh(scores[i] * constants.before);
      scores[i + 1] = fast_tanh(scores[i + 1] * constants.before);
      slopes.pairs[i / 2] = pack<DType::kFloat16>(softcap_slope(scores[i]), softcap_slope(scores[i + 1]));
    }
    if constexpr (Config::kScaleFirst) {
      // Both passes must round alike, since a huge logit's last bit is a factor of its weight.
      const float factor = Config::kSoftcap ? constants.after : constants.before;
      scores[i] = rounded_product(scores[i], factor);
      scores[i + 1] = rounded_product(scores[i + 1], factor);
    }
  }
  if constexpr (Config::kAlibi) add_alibi(scores, place);
  if constexpr (Config::kBias == kBiasByKey || Config::kBias == kBiasStrided) add_bias<Config>(scores, place);
}

template <class Config, bool kKeyRows, int kCount>
HEEDFUL_DEVICE void modify(float (&scores)[kCount], const Place<kKeyRows>& place,
                           const ScoreConstants& constants) {
  Slopes<Config, kCount> unused;
  modify(scores, unused, place, constants);
}

}  // namespace heedful::cuda
