// The gradients of the tensors that a score_mod captures. A block owns a tile of one head's queries, streams
// the keys, and finds the logits' gradient again.
//
// Many scores share an element: a row's, a column's, or with relative positions a diagonal's. So a warp lays
// its scores out in shared memory, and each lane follows a line of each kind. There it finds all the partial
// derivatives of that kind together, and it only hands on a sum when its element changes.
#pragma once

#include "cuda/kernels/portable/captured_sums.cuh"

namespace heedful::cuda::portable {

template <class Config>
struct CapturedGradients {
  using Params = CapturedParams;
  using Shape = Block<Config, Pass::kCapturedGradients>;
  using ScoreMod = typename Config::ScoreMod;
  using Element = typename ScoreMod::Element;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kBlocks;
  static constexpr int kCount = Shape::kCount;

  static_assert(Shape::kFragments == 1 && Shape::kStep <= 32, "a lane must keep to one row, and one column");

  struct Shares {
    float scores[16][Shape::kStep + 1];
    float gradients[16][Shape::kStep + 1];  // of the function's values
  };
  static_assert(Shape::kMap.shares + Config::kRowWarps * sizeof(Shares) <= Shape::kMap.bytes);

  using Summer = CapturedSummer<Config>;
  using Run = typename Summer::Run;

  // A lane's runs for the partial derivatives of one kind.
  template <class Partials>
  class Line {
   public:
    // Adds the terms of one step.
    HEEDFUL_DEVICE void follow(const Params& p, const Shares& tile, const Place<false>& place) {
      // Without the branch to shared memory, the additions of all scores overlap.
      if constexpr (kChanges && !kAddsByCall) {
        if (p.on_chip_slots == 0) return add_terms<false>(p, tile, place);
      }
      add_terms<true>(p, tile, place);
    }

    // `place` is that of a step whose terms the runs hold.
    HEEDFUL_DEVICE void finish(const Params& p, const Place<false>& place) {
      if constexpr (Partials::kCount > 0) {
        ScoreShare<Element> shares[kPartials];
        if constexpr (!kChanges)
          Partials::find(captured_by_score_mod<Config>(p.problem), 0, indices(place, 0), shares);
        HEEDFUL_UNROLL_BY(kUnrolled)
        for (int m = 0; m < kPartials; ++m) {
          end(p, m, {kChanges ? runs_[m].element : shares[m].element, runs_[m].sum});
        }
      }
    }

   private:
    static constexpr int kPartials = greater(Partials::kCount, 1);
    static constexpr int kUnrolled = Partials::kInRegisters ? kPartials : 1;
    static constexpr bool kAddsByCall = kUnrolledPartials<Partials> < kPartials;
    static constexpr bool kAlongKeys = Partials::kSharing <= Sharing::kAlongSomeKeys;
    static constexpr bool kAlongDiagonals = Partials::kSharing == Sharing::kAlongDiagonals;
    static constexpr bool kChanges = kAlongDiagonals || Partials::kSharing == Sharing::kAlongSomeKeys;

    struct Point {
      int row, column;
    };

    static HEEDFUL_DEVICE Point point(int n) {
      const int first = lane() * kCount;
      if constexpr (kAlongKeys) return {first / Shape::kStep, first % Shape::kStep + n};
      const int row = first % 16 + n;
      return {row, (first / 16 + (kAlongDiagonals ? row : 0)) & (Shape::kStep - 1)};
    }

    static HEEDFUL_DEVICE float at(const float (&tile)[16][Shape::kStep + 1], int n) {
      return tile[point(n).row][point(n).column];
    }

    static HEEDFUL_DEVICE Indices<int32_t> indices(const Place<false>& place, int n) {
      return indices_at(place.sequence.batch.inner, place.head, place.first_query + point(n).row,
                        place.first_key + point(n).column);
    }

    template <bool kMayBeOnChip>
    HEEDFUL_DEVICE void add_terms(const Params& p, const Shares& tile, const Place<false>& place) {
      if constexpr (Partials::kCount > 0) {
        Run ended[kPartials];
        constexpr int kAtOnce = lesser(Partials::kAtOnce, kCount);
        HEEDFUL_NO_UNROLL
        for (int first = 0; first < kCount; first += kAtOnce) {
          // All before the first addition to memory, which later loads could not pass.
          ScoreShare<Element> shares[kAtOnce][kPartials];
          HEEDFUL_UNROLL
          for (int n = 0; n < kAtOnce; ++n) {
            Partials::find(captured_by_score_mod<Config>(p.problem), at(tile.scores, first + n),
                           indices(place, first + n), shares[n]);
          }
          HEEDFUL_UNROLL
          for (int n = 0; n < kAtOnce; ++n)
            take<kMayBeOnChip>(p, at(tile.gradients, first + n), shares[n], ended);
        }
        HEEDFUL_UNROLL_BY(kUnrolled)
        for (int m = 0; m < kPartials && kChanges; ++m) end<kMayBeOnChip>(p, m, ended[m]);
      }
    }

    template <bool kMayBeOnChip>
    HEEDFUL_DEVICE void take(const Params& p, float gradient, const ScoreShare<Element>* shares, Run* ended) {
      HEEDFUL_UNROLL_BY(kUnrolled)
      for (int m = 0; m < kPartials; ++m) {
        if (!Summer::is_wanted(Partials::tensor_of(m))) continue;
        Run& run = runs_[m];
        if constexpr (kChanges) {
          // Lanes come to the end of a run at different times, and wait with it, so that they add together.
          const bool changes = shares[m].element != run.element;
          if (changes) end<kMayBeOnChip>(p, m, ended[m]);
          ended[m] = changes ? run : ended[m];
          run = {shares[m].element, changes ? 0 : run.sum};
        }
        // The factor of a hidden score may be anything.
        run.sum = gradient == 0 ? run.sum : multiply_add(gradient, shares[m].factor, run.sum);
      }
    }

    template <bool kMayBeOnChip = true>
    static HEEDFUL_DEVICE void end(const Params& p, int partial, Run run) {
      const int tensor = Partials::tensor_of(partial);
      if (!Summer::is_wanted(tensor)) return;
      if constexpr (kAddsByCall) {
        Summer::add_by_call(p, tensor, run);
      } else {
        Summer::template add<kMayBeOnChip>(p, tensor, run);
      }
    }

    Run runs_[kPartials];
  };

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Shape block;
    const OwnedTile tile = owned_tile<false>(p.problem, p.order, Shape::kRows);
    if (tile.rows.empty()) return;
    Summer::clear(p);
    const auto& own = keep_in_shared(QueryTile<Config, Pass::kCapturedGradients>(p, tile));
    const Sequence& s = own.sequence;

    typename Shape::OwnHead q(block);
    typename Shape::OwnValue d_out(block);
    q.load(Shape::query_rows(p.problem.q, s, own.head), own.rows.begin, own.rows);
    d_out.load(Shape::query_rows(p.d_out, s, own.head), own.rows.begin, own.rows);
    const RowStatistics<Shape::kFragments> rows(p, s, own.head, own.rows.begin + block.warp_row);
    Shares& shares = shared_at<Shares>(Shape::kMap.shares)[block.warp / Config::kSlices];
    Line<typename ScoreMod::AlongKeys> of_row;
    Line<typename ScoreMod::AlongSomeKeys> of_part_of_row;
    Line<typename ScoreMod::AlongDiagonals> of_diagonal;

    own.stream_keys(block, p, [&](WarpScores<Config, false>& warp, Step step, int stage, auto prefetch) {
      typename Shape::Scores weights;
      typename Shape::Scores gradients;
      multiply_both(block, q, d_out, stage, weights, gradients, prefetch);
      if (Config::kSlices > 1 && any_lane(block.slice != 0)) return;
      const Place<false> place = warp.place(0);
      sync_warp();
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i)
        own_element(shares.scores, i) = rounded_product(weights[0][i], p.constants.scale);
      warp.modify_and_mask(weights, step);
      warp.to_weights(weights, rows);
      warp.to_logit_gradients(gradients, weights, rows, own.draws);
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i) own_element(shares.gradients, i) = gradients[0][i];
      if constexpr (Config::kSoftcap) through_cap(p, place, shares);
      sync_warp();
      of_row.follow(p, shares, place);
      of_part_of_row.follow(p, shares, place);
      of_diagonal.follow(p, shares, place);
      Line<typename ScoreMod::AlongQueries> of_column;
      of_column.follow(p, shares, place);
      of_column.finish(p, place);
    });
    const Place<false> place{p.problem, s, own.head, own.rows.begin + block.warp_row, 0};
    of_row.finish(p, place);
    of_part_of_row.finish(p, place);
    of_diagonal.finish(p, place);
    Summer::flush(p, indices_of(place, 0));
  }

  static HEEDFUL_DEVICE float& own_element(float (&tile)[16][Shape::kStep + 1], int i) {
    return tile[lane_row(half_of(i))][lane_column() + column_of(i)];
  }

  static HEEDFUL_DEVICE void through_cap(const Params& p, const Place<false>& place, Shares& shares) {
    HEEDFUL_UNROLL_BY(ScoreMod::kPatch > 0 ? 1 : kCount)
    for (int i = 0; i < kCount; ++i) {
      const float value = ScoreMod::modify(captured_by_score_mod<Config>(p.problem),
                                           own_element(shares.scores, i), indices_of(place, i))
                              .value;
      own_element(shares.gradients, i) *=
          maximum(softcap_derivative(tanh_for<Config::kType>(value * p.constants.before)), 0);
    }
  }
};

template <class Config>
struct FinishCapturedGradient {
  using Params = FinishCapturedParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void run(const Params& p) {
    const int64_t threads = int64_t{block_count()} * kThreads;
    for (int64_t n = int64_t{block_index()} * kThreads + thread_index(); n < p.elements; n += threads)
      p.result[n] = support::FixedPoint(p.largest[n]).value_of(static_cast<const int64_t*>(p.sums)[n]);
  }
};

}  // namespace heedful::cuda::portable
