// The gradients of the tensors that a score_mod captures. A block owns a tile of one head's queries, streams
// the keys, and finds the logits' gradient again.
//
// Many scores share an element: a row's, a column's, or with relative positions a diagonal's. So a warp lays
// its shares out in shared memory, each lane follows such a line, and it only adds to global memory when the
// element changes.
#pragma once

#include "cuda/kernels/portable/block.cuh"
#include "cuda/kernels/support/scattered_sums.cuh"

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

  struct Shares {
    Element elements[16][Shape::kStep + 1];
    float terms[16][Shape::kStep + 1];
  };
  static_assert(Shape::kMap.shares + Config::kRowWarps * sizeof(Shares) <= Shape::kMap.bytes);

  // The sum of a lane's latest terms, which all go to one element.
  struct Run {
    Element element = 0;
    float sum = 0;

    HEEDFUL_DEVICE void end(const Params& p, int tensor) {
      if (sum == 0) return;
      const CapturedSums& to = p.captured_sums[tensor];
      if constexpr (!Config::kDeterministic) {
        atomic_add(static_cast<float*>(to.sums) + element, sum);
      } else if (p.finds_largest) {
        atomic_raise(to.largest + element, bits_of(sum) & 0x7fffffffU);
      } else {
        atomic_add(static_cast<uint64_t*>(to.sums) + element,
                   static_cast<uint64_t>(support::FixedPoint(to.largest[element]).from(sum)));
      }
      sum = 0;
    }
  };

  static HEEDFUL_DEVICE void follow_lines(const Params& p, const Shares& shares, Sharing sharing, int tensor,
                                          Run& run) {
    // Lanes come to the end of a run at different times, and wait with it, so that they add together.
    Run ended;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount; ++n) {
      const uint32_t place = lane() * kCount + n;
      const uint32_t row = sharing == Sharing::kAlongKeys ? place / Shape::kStep : place % 16;
      uint32_t column = sharing == Sharing::kAlongKeys ? place : place / 16;
      column = (column + (sharing == Sharing::kAlongDiagonals ? row : 0)) % Shape::kStep;
      const Element element = shares.elements[row][column];
      const bool changes = element != run.element;
      if (changes && ended.sum != 0) ended.end(p, tensor);
      ended = changes ? run : ended;
      run = {element, (changes ? 0 : run.sum) + shares.terms[row][column]};
    }
    ended.end(p, tensor);
  }

  // `gradients` are those of the function's values.
  static HEEDFUL_DEVICE void add_shares(const Params& p, Shares& shares, const Place<false>& place,
                                        const float (&scores)[kCount], const float (&gradients)[kCount],
                                        Run* runs) {
    HEEDFUL_UNROLL_BY(kUnrolledPartials<ScoreMod>)
    for (int partial = 0; partial < ScoreMod::kPartials; ++partial) {
      const int tensor = ScoreMod::tensor_of(partial);
      if ((Config::kWantedTensors >> tensor & 1) == 0) continue;
      sync_warp();
      HEEDFUL_UNROLL_BY(kUnrolledPartials<ScoreMod> == ScoreMod::kPartials ? kCount : 1)
      for (int i = 0; i < kCount; ++i) {
        const ScoreShare<Element> share =
            ScoreMod::share(partial, p.problem.captured, scores[i], indices_of(place, i));
        const int row = lane_row(half_of(i));
        const int column = lane_column() + column_of(i);
        shares.elements[row][column] = share.element;
        shares.terms[row][column] = gradients[i] == 0 ? 0 : gradients[i] * share.factor;
      }
      sync_warp();
      follow_lines(p, shares, ScoreMod::sharing_of(partial), tensor, runs[partial]);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Shape block;
    const OwnedTile tile = owned_tile<false>(p.problem, p.order, Shape::kRows);
    if (tile.rows.empty()) return;
    const auto& own = keep_in_shared(QueryTile<Config, Pass::kCapturedGradients>(p, tile));
    const Sequence& s = own.sequence;

    typename Shape::OwnHead q(block);
    typename Shape::OwnValue d_out(block);
    q.load(Shape::query_rows(p.problem.q, s, own.head), own.rows.begin, own.rows);
    d_out.load(Shape::query_rows(p.d_out, s, own.head), own.rows.begin, own.rows);
    const RowStatistics<Shape::kFragments> rows(p, s, own.head, own.rows.begin + block.warp_row);
    Shares& shares = shared_at<Shares>(Shape::kMap.shares)[block.warp / Config::kSlices];
    Run runs[ScoreMod::kPartials];

    own.stream_keys(block, p, [&](WarpScores<Config, false>& warp, Step step, int stage, auto prefetch) {
      typename Shape::Scores weights;
      typename Shape::Scores gradients;
      typename Shape::Scores scores;
      multiply_both(block, q, d_out, stage, weights, gradients, prefetch);
      if (Config::kSlices > 1 && any_lane(block.slice != 0)) return;
      HEEDFUL_UNROLL
      for (int n = 0; n < Shape::kFragments * kCount; ++n)
        scores[n / kCount][n % kCount] = rounded_product(weights[n / kCount][n % kCount], p.constants.scale);
      warp.modify_and_mask(weights, step);
      warp.to_weights(weights, rows);
      warp.to_logit_gradients(gradients, weights, rows, own.draws);
      HEEDFUL_UNROLL
      for (int m = 0; m < Shape::kFragments; ++m) {
        if constexpr (Config::kSoftcap) through_cap(p, warp.place(m), scores[m], gradients[m]);
        add_shares(p, shares, warp.place(m), scores[m], gradients[m], runs);
      }
    });
    HEEDFUL_UNROLL_BY(kUnrolledPartials<ScoreMod>)
    for (int n = 0; n < ScoreMod::kPartials; ++n) runs[n].end(p, ScoreMod::tensor_of(n));
  }

  static HEEDFUL_DEVICE void through_cap(const Params& p, const Place<false>& place,
                                         const float (&scores)[kCount], float (&gradients)[kCount]) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const float value = ScoreMod::modify(p.problem.captured, scores[i], indices_of(place, i)).value;
      gradients[i] *= maximum(softcap_slope(tanh_for<Config::kType>(value * p.constants.before)), 0);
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
