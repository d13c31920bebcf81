// What the source of users' functions stands on. cuda/support/function_source.cpp writes that source: a
// struct ScoreMod or MaskMod in the kernel's Config.
#pragma once

#include "cuda/kernels/ptx/math.cuh"
#include "cuda/kernels/scores/fragment.cuh"
#include "cuda/kernels/scores/function_tables.h"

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

struct ModifiedScore {
  float value, slope;
};

struct CurvedScore {
  float value, slope, curvature;
};

// A score's share in the gradient of a captured tensor is this factor times the gradient of its value.
template <class Element>
struct ScoreShare {
  Element element;
  float factor;
};

// Along which lines of a tile neighbouring scores are most likely to share an element.
enum class Sharing : uint8_t { kAlongKeys, kAlongQueries, kAlongDiagonals };

// Of a thread's element i.
template <class Where>
HEEDFUL_DEVICE Indices<int32_t> indices_of(const Where& place, int i) {
  const auto batch = static_cast<int32_t>(place.sequence.batch.inner);
  const auto head = static_cast<int32_t>(place.head_of(half_of(i)));
  const int32_t row = place.raw_row(half_of(i));
  const int32_t column = place.raw_column(i);
  if constexpr (Where::kKeyRows)
    return {batch, head, column, row, place.real_column(i), static_cast<float>(row)};
  return {batch, head, row, column, static_cast<float>(row), place.real_column(i)};
}

// Calls use(i, its Values, those of i + 1) for each even element i, where Values::find() depends on the
// positions only through their difference. With kShares each lane finds them for one diagonal in 32.
template <class Values, int kCount, bool kShares, class Where, class Use>
HEEDFUL_DEVICE void for_each_pair(const Where& place, Use use) {
  const Captured* const captured = place.problem.captured;
  if constexpr (kShares && !Where::kPacksHeads) {
    // 8 rows by 8 columns lie on 15 diagonals, which the next 8 rows meet 8 columns later. So 32 diagonals
    // serve three such runs of columns.
    constexpr int kRuns = kCount / 4 + 1;
    Values held[ceil_div(kRuns, 3)];
    HEEDFUL_UNROLL
    for (int n = 0; n < ceil_div(kRuns, 3); ++n) {
      Indices<int32_t> at = indices_of(place, 0);
      (Where::kKeyRows ? at.key : at.query) = place.first_row() + 15;
      (Where::kKeyRows ? at.query : at.key) = place.first_column() + 24 * n + lane();
      at.real_query = static_cast<float>(at.query);
      at.real_key = static_cast<float>(at.key);
      held[n] = Values::find(captured, at);
    }
    HEEDFUL_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      const int from = lane_column() - lane_row(0) + 7 + run % 3 * 8;
      const Values first = held[run / 3].of_lane(from);
      const Values second = held[run / 3].of_lane(from + 1);
      if (run > 0) use(4 * (run - 1), first, second);
      if (run < kRuns - 1) use(4 * run + 2, first, second);
    }
  } else {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; i += 2)
      use(i, Values::find(captured, indices_of(place, i)), Values::find(captured, indices_of(place, i + 1)));
  }
}

// A dot product of captured rows has a partial derivative for each element. Unrolled, it compiles for
// minutes.
template <class ScoreMod>
constexpr int kUnrolledPartials = ScoreMod::kPartials <= 6 ? ScoreMod::kPartials : 1;

namespace math {

template <DType kType>
HEEDFUL_DEVICE auto load(const Captured* captured, int tensor, int64_t offset) {
  const auto read = [&]<class T>(T) {
    return in_global_memory(static_cast<const T*>(captured->data[tensor]))[offset];
  };
  if constexpr (kType == DType::kBool) {
    return read(uint8_t{}) != 0;
  } else if constexpr (kType == DType::kInt32) {
    return read(int32_t{});
  } else if constexpr (kType == DType::kInt64) {
    return read(int64_t{});
  } else if constexpr (kType == DType::kFloat32) {
    return read(float{});
  } else if constexpr (kType == DType::kFloat64) {
    return static_cast<float>(read(double{}));
  } else {
    return unpack<kType>(read(uint16_t{}), 0);
  }
}

// NaN if either is.
HEEDFUL_DEVICE float least(float a, float b) {
  return a < b || a != a ? a : b;
}  // NOLINT(misc-redundant-expression)
HEEDFUL_DEVICE float most(float a, float b) {
  return a > b || a != a ? a : b;
}  // NOLINT(misc-redundant-expression)

template <class T>
HEEDFUL_DEVICE Bounds exactly(T value) {
  return Bounds::of(static_cast<double>(value));
}

}  // namespace math
}  // namespace heedful::cuda
