// What the kernels for derivatives share: the tangents' tiles, and the way from those to the logits' tangent.
// docs/derivatives.md has the formulas. A name with "moved" in it is a derivative along a direction.
#pragma once

#include "cuda/kernels/portable/block.cuh"
#include "cuda/kernels/portable/derivative_params.h"

namespace heedful::cuda::portable {

// Copy 0 of a tile is the input's, and copy n its tangent along the nth direction.
template <class Config, Pass kPass, int kDirections = 1>
struct TangentBlock : Block<Config, kPass> {
  using Base = Block<Config, kPass>;
  static constexpr int kCopy = copy_bytes(Base::kMap);

  template <int kNumber>
  using HeadCopy = typename Base::template Own<Config::kHeadDim, Base::kMap.own_head + kNumber * kCopy>;
  template <int kNumber>
  using ValueCopy = typename Base::template Own<Config::kValueDim, Base::kMap.own_value + kNumber * kCopy>;

  static HEEDFUL_DEVICE typename Base::HeadTile heads(int copy, int stage) {
    return typename Base::HeadTile(Base::kMap.streamed_head + stage * Base::kMap.stage_bytes + copy * kCopy);
  }
  static HEEDFUL_DEVICE typename Base::ValueTile values(int copy, int stage) {
    return
        typename Base::ValueTile(Base::kMap.streamed_value + stage * Base::kMap.stage_bytes + copy * kCopy);
  }

  HEEDFUL_DEVICE SliceExchange<Config::kSlices> exchange_in(int copy) const {
    return {Base::kMap.exchange + copy * kCopy, this->warp / Config::kSlices, this->slice};
  }

  static HEEDFUL_DEVICE void load_keys(const DerivativeParams& p, const Sequence& s, int64_t kv_head,
                                       int32_t first_key, int stage, Range used) {
    Base::load_keys(p, s, kv_head, first_key, stage, used);
    const auto rows = [&](const View& view) {
      return key_rows<Config>(view, p.problem, p.page_size, s, kv_head);
    };
    HEEDFUL_UNROLL
    for (int n = 0; n < kDirections; ++n) {
      heads(n + 1, stage).template fill<Base::kThreads>(rows(p.directions[n].k), first_key, used);
      values(n + 1, stage).template fill<Base::kThreads>(rows(p.directions[n].v), first_key, used);
    }
  }
};

// The product rule, with each operand read once: moved = a' b + a b', and scores = a b unless they are null.
template <class Config, int kFragments, int kCount, class Own, class MovedOwn, class Streamed>
HEEDFUL_DEVICE void multiply_moving_rows(float (*scores)[kCount], float (&moved)[kFragments][kCount],
                                         const Own& own, const MovedOwn& moved_own, const Streamed& tile,
                                         const Streamed& moved_tile, int slice) {
  clear_all(moved);
  HEEDFUL_UNROLL
  for (int strip = 0; strip < Streamed::kStrips; ++strip) {
    Operand<Config, true> left[kFragments][2];
    HEEDFUL_UNROLL
    for (int m = 0; m < kFragments; ++m) {
      if (scores != nullptr && strip == 0) clear(scores[m]);
      own.get(left[m][0].main, m, strip);
      moved_own.get(left[m][1].main, m, strip);
      left[m][0].prepare();
      left[m][1].prepare();
    }
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; i += 8) {
      Operand<Config, false> right[2];
      tile.load_right(right[0].main, 0, 2 * i, slice, strip);
      moved_tile.load_right(right[1].main, 0, 2 * i, slice, strip);
      right[0].prepare();
      right[1].prepare();
      HEEDFUL_UNROLL
      for (int n = 0; n < 2 * kFragments; ++n)
        multiply(&moved[n / 2][i + n % 2 * 4], left[n / 2][1], right[0], n % 2);
      HEEDFUL_UNROLL
      for (int n = 0; n < 2 * kFragments; ++n) {
        if (scores != nullptr) multiply(&scores[n / 2][i + n % 2 * 4], left[n / 2][0], right[0], n % 2);
        multiply(&moved[n / 2][i + n % 2 * 4], left[n / 2][0], right[1], n % 2);
      }
    }
  }
}

// Calls visit(fragment, i) for each of a thread's scores.
template <class Config, class Visit>
HEEDFUL_DEVICE void for_each_score(Visit visit) {
  HEEDFUL_UNROLL
  for (int m = 0; m < Config::kFragments; ++m) {
    HEEDFUL_UNROLL
    for (int i = 0; i < Config::kStep / 2; ++i) visit(m, i);
  }
}

// A tensor like lse, where a fragment's rows are queries. One that is absent is 0.
template <int kFragments>
class RowValues {
 public:
  HEEDFUL_DEVICE RowValues(const View& view, const Sequence& s, int64_t head, int32_t first_query) {
    HEEDFUL_UNROLL
    for (int n = 0; n < 2 * kFragments; ++n) {
      const int32_t row = s.q_first_row + lesser(first_query + 8 * n + lane_row(0), s.q_length - 1);
      values_[n] = view.given() ? *view.at<float>(s.batch, head, row) : 0;
    }
  }

  HEEDFUL_DEVICE float of_row(int n) const { return values_[n]; }
  HEEDFUL_DEVICE float operator()(int fragment, int i) const { return values_[2 * fragment + half_of(i)]; }

 private:
  float values_[2 * kFragments];
};

HEEDFUL_DEVICE float of_head(const View& view, BatchIndex batch, int64_t head) {
  return view.given() ? load_float(view.data, view.dtype, view.offset(batch, head)) : 0;
}

// A step's weights, and the derivatives of its logits by its products.
template <class Config, bool kKeyRows>
class Weights {
 public:
  using Scores = typename WarpScores<Config, kKeyRows>::Scores;

  Scores values;  // the products, until rebuild()

  HEEDFUL_DEVICE Weights(const DerivativeParams& p, WarpScores<Config, kKeyRows>& warp)
      : p_(p), warp_(warp) {}

  template <class Statistics>
  HEEDFUL_DEVICE void rebuild(Step step, const Statistics& rows) {
    if constexpr (kHasFunction) {
      for_each_score<Config>([&](int m, int i) { differentiate_function(m, i); });
    } else if constexpr (Config::kSoftcap) {
      for_each_score<Config>(
          [&](int m, int i) { tanh_[m][i] = tanh_for<Config::kType>(values[m][i] * p_.constants.before); });
    }
    warp_.modify_and_mask(values, step);
    warp_.to_weights(values, rows);
    if constexpr (kHasFunction) {
      // At a hidden score they may be anything.
      for_each_score<Config>([&](int m, int i) {
        if (values[m][i] == 0) derivatives_[m][i] = curvatures_[m][i] = 0;
      });
    }
  }

  // Both leave out one factor of the scale.
  HEEDFUL_DEVICE float derivative(int m, int i) const {
    if constexpr (kHasFunction) return derivatives_[m][i];
    return Config::kSoftcap ? softcap_derivative(tanh_[m][i]) : 1;
  }
  HEEDFUL_DEVICE float curvature(int m, int i) const {
    if constexpr (kHasFunction) return curvatures_[m][i];
    return -2 * p_.constants.before * tanh_[m][i] * derivative(m, i);
  }

  // From the tangent of the products to that of the logits. They may be the same array.
  HEEDFUL_DEVICE void move_logits(Scores& logits, const Scores& products, const Tangents& direction) const {
    for_each_score<Config>(
        [&](int m, int i) { logits[m][i] = p_.constants.scale * derivative(m, i) * products[m][i]; });
    const View& bias = direction.bias;
    if (Config::kBias == kNoBias || !bias.given()) return;
    for_each_score<Config>([&](int m, int i) {
      const Place<kKeyRows> place = warp_.place(m);
      const int32_t row = place.row_at(half_of(i));
      const int32_t column = place.column_at(i);
      const int64_t element = bias.offset(place.sequence.batch, bias.slice(place.head),
                                          kKeyRows ? column : row, kKeyRows ? row : column);
      // Where a key is hidden, it may hold anything.
      if (values[m][i] != 0) logits[m][i] += load_float(bias.data, bias.dtype, element);
    });
  }

  // Zeroes in each array what dropout drops.
  template <class... Arrays>
  HEEDFUL_DEVICE void drop_from(const DropoutStream& draws, Arrays&... arrays) const {
    if constexpr (Config::kDropout) {
      HEEDFUL_UNROLL
      for (int m = 0; m < Config::kFragments; ++m) {
        for_each_draw<Config::kStep / 2>(warp_.place(m), draws, p_.constants, [&](int i, bool kept) {
          ((arrays[m][i] = kept ? arrays[m][i] : 0), ...);
        });
      }
    }
  }

 private:
  static constexpr bool kHasFunction = Config::kScoreMod && Config::kDerivatives;

  // The score_mod, and then the cap.
  HEEDFUL_DEVICE void differentiate_function(int m, int i) {
    const ScoreConstants& constants = p_.constants;
    CurvedScore f = Config::ScoreMod::curve(captured_by_score_mod<Config>(p_.problem),
                                            rounded_product(values[m][i], constants.scale),
                                            indices_of(warp_.place(m), i));
    if constexpr (Config::kSoftcap) {
      const float tanh = tanh_for<Config::kType>(f.value * constants.before);
      f.curvature = softcap_derivative(tanh) *
                    (f.curvature - 2 * constants.before * tanh * f.derivative * f.derivative);
      f.derivative *= softcap_derivative(tanh);
    }
    derivatives_[m][i] = f.derivative;
    curvatures_[m][i] = constants.scale * f.curvature;
  }

  const DerivativeParams& p_;
  WarpScores<Config, kKeyRows>& warp_;
  Scores tanh_;                      // of a cap alone, which spares registers
  Scores derivatives_, curvatures_;  // with a score_mod
};

}  // namespace heedful::cuda::portable
