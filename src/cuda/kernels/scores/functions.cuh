// What the source of users' functions stands on. cuda/support/function_source.cpp writes that source: a
// struct ScoreMod or MaskMod in the kernel's Config.
#pragma once

#include "cuda/kernels/scores/captured.cuh"
#include "cuda/kernels/scores/function_tables.h"
#include "cuda/kernels/scores/rough_math.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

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
  float value, derivative;
};

struct CurvedScore {
  float value, derivative, curvature;
};

// A score's share in the gradient of a captured tensor is this factor times the gradient of its value.
template <class Element>
struct ScoreShare {
  Element element;
  float factor;
};

// Along which lines of a tile scores share an element. Along some keys, and on diagonals, that is only
// likely.
enum class Sharing : uint8_t { kAlongKeys, kAlongSomeKeys, kAlongQueries, kAlongDiagonals };

// Of a thread's element i.
template <class Where>
HEEDFUL_DEVICE Indices<int32_t> indices_of(const Where& place, int i) {
  constexpr bool kKeyRows = Where::kKeyRows;
  const int32_t row = place.raw_row(half_of(i));
  const int32_t column = place.raw_column(i);
  Indices<int32_t> at = indices_at(place.sequence.batch.inner, place.head_of(half_of(i)),
                                   kKeyRows ? column : row, kKeyRows ? row : column);
  (kKeyRows ? at.real_query : at.real_key) = place.real_column(i);
  if constexpr (!Where::kPacksHeads) {
    const int32_t first = place.raw_row(0) - place.raw_column(0);
    at.real_distance = static_cast<float>(kKeyRows ? -first : first) + Where::distance_from_first(i);
  }
  return at;
}

// Calls use(i, its Values, those of i + 1) for each even element i, where Values::find() depends on the
// positions only through their difference. With kShares each lane finds them for one diagonal in 32.
template <class Values, int kCount, bool kShares, class Where, class Use>
HEEDFUL_DEVICE void for_each_pair(const Captured* captured, const Where& place, Use use) {
  if constexpr (kShares && !Where::kPacksHeads) {
    // 8 rows by 8 columns lie on 15 diagonals, which the next 8 rows meet 8 columns later. So 32 diagonals
    // serve three such runs of columns.
    constexpr int kRuns = kCount / 4 + 1;
    Values held[ceil_div(kRuns, 3)];
    HEEDFUL_UNROLL
    for (int n = 0; n < ceil_div(kRuns, 3); ++n) {
      const int32_t row = place.first_row() + 15;
      const int32_t column = place.first_column() + 24 * n + lane();
      held[n] =
          Values::find(captured, indices_at(place.sequence.batch.inner, place.head,
                                            Where::kKeyRows ? column : row, Where::kKeyRows ? row : column));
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

// A function's OfQuery, or its OfKey, for a fragment. Each lane finds those of its rows, or of one column
// in 32.
template <class Values, bool kOfKey, class Where, int kCount>
class SideValues {
 public:
  HEEDFUL_DEVICE SideValues(const Captured* captured, const Where& place)
      : captured_(captured), place_(place) {
    if constexpr (!Where::kPacksHeads) {
      HEEDFUL_UNROLL
      for (int n = 0; n < kHeld; ++n) {
        const int32_t position = kOfRows ? place.raw_row(n) : place.first_column() + 32 * n + lane();
        held_[n] =
            Values::find(captured, indices_at(place.sequence.batch.inner, place.head, position, position));
      }
    }
  }

  HEEDFUL_DEVICE Values of(int i) const {
    if constexpr (Where::kPacksHeads) {
      return Values::find(captured_, indices_of(place_, i));
    } else if constexpr (kOfRows) {
      return held_[half_of(i)];
    } else {
      return held_[column_of(i) / 32].of_lane(column_of(i) % 32 + lane_column());
    }
  }

 private:
  static constexpr bool kOfRows = kOfKey == Where::kKeyRows;
  static constexpr int kHeld = kOfRows ? 2 : ceil_div(kCount, 16);
  const Captured* captured_;
  const Where& place_;
  Values held_[kHeld];
};

// The positions of kCount of a thread's elements, from one that is a multiple of kCount. A large function is
// compiled once, for such a patch, and the kernel calls it. Rows and columns are held once, so that the
// compiler sees what the elements share.
template <class Where, int kCount>
class Patch {
 public:
  HEEDFUL_DEVICE Patch(const Where& place, int first)
      : batch_(static_cast<int32_t>(place.sequence.batch.inner)) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      heads_[half_of(i) % kHeads] = static_cast<int32_t>(place.head_of(half_of(first + i)));
      rows_[half_of(i)] = place.raw_row(half_of(first + i));
      columns_[bit_of(i)] = place.raw_column(first + i);
    }
  }

  HEEDFUL_DEVICE Indices<int32_t> operator[](int i) const {
    const int32_t query = Where::kKeyRows ? columns_[bit_of(i)] : rows_[half_of(i)];
    const int32_t key = Where::kKeyRows ? rows_[half_of(i)] : columns_[bit_of(i)];
    return indices_at(batch_, heads_[half_of(i) % kHeads], query, key);
  }

 private:
  static constexpr int kRows = kCount < 4 ? 1 : 2;
  static constexpr int kHeads = Where::kPacksHeads ? kRows : 1;
  int32_t batch_, heads_[kHeads], rows_[kRows], columns_[kCount / kRows];
};

// The most elements, up to kMost, of the patches that make up a fragment.
template <int kMost, int kCount>
constexpr int kPatchSize = lesser(kMost, kCount & -kCount);

template <int kCount>
struct Floats {
  float at[kCount];
};

// Gives the values, and with kDerivatives the derivatives after them.
template <class ScoreMod, bool kDerivatives, class Where, int kCount>
HEEDFUL_CALLED auto modify_patch(const Captured* captured, Patch<Where, kCount> patch,
                                 Floats<kCount> scores) {
  Floats<kDerivatives ? 2 * kCount : kCount> results;
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) {
    const ModifiedScore modified = ScoreMod::modify(captured, scores.at[i], patch[i]);
    results.at[i] = modified.value;
    if constexpr (kDerivatives) results.at[kCount + i] = modified.derivative;
  }
  return results;
}

template <class MaskMod>
HEEDFUL_DEVICE bool sees(const Captured* captured, Indices<int32_t> at) {
  return MaskMod::sees(captured, at, MaskMod::OfQuery::find(captured, at),
                       MaskMod::OfKey::find(captured, at));
}

// Bit i is set if element i is visible.
template <class MaskMod, class Where, int kCount>
HEEDFUL_CALLED uint32_t sees_patch(const Captured* captured, Patch<Where, kCount> patch) {
  uint32_t visible = 0;
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) visible |= sees<MaskMod>(captured, patch[i]) ? 1U << i : 0;
  return visible;
}

// For a loop over a function's partial derivatives, of which a dot product has one for each element.
template <class Partials>
constexpr int kUnrolledPartials = Partials::kCount <= 6 ? Partials::kCount : 1;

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

// 16 aligned bytes of a captured tensor's row.
template <DType kType>
class Piece {
 public:
  HEEDFUL_DEVICE Piece(const Captured* captured, int tensor, int64_t row, int first) {
    const char* const bytes =
        static_cast<const char*>(captured->data[tensor]) + (row + first) * size_of(kType);
    words_ = *in_global_memory(reinterpret_cast<const Words4*>(bytes));
  }

  HEEDFUL_DEVICE auto operator[](int n) const {
    if constexpr (kType == DType::kInt32) {
      return static_cast<int32_t>(words_.word[n]);
    } else if constexpr (kType == DType::kFloat32) {
      return float_from_bits(words_.word[n]);
    } else {
      return unpack<kType>(words_.word[n / 2], n % 2);
    }
  }

 private:
  Words4 words_;
};

// For a function with so many elementary ones that each should be compiled once.
template <auto kFunction, class... Reals>
HEEDFUL_CALLED float called(Reals... x) {
  return kFunction(x...);
}

// bounds_of(), compiled once for each operation.
template <Op kOp, ValueType kType>
HEEDFUL_CALLED Bounds called_bounds_of(Bounds a, Bounds b, Bounds c) {
  return bounds_of(kOp, kType, a, b, c);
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
