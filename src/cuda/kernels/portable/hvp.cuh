// The derivative of the backward pass along one direction. Its kernels own and stream what that pass's do,
// with the tangents beside them, and add nothing atomically.
#pragma once

#include "cuda/kernels/portable/key_gradients.cuh"
#include "cuda/kernels/portable/score_sums.cuh"
#include "cuda/kernels/portable/tangents.cuh"

namespace heedful::cuda::portable {

// A block's own rows: q, its tangent and d_out; or k, v and their tangents.
template <class Shape>
struct OwnTangents {
  typename Shape::template HeadCopy<0> head;
  typename Shape::template HeadCopy<1> moved_head;
  typename Shape::template ValueCopy<0> value;
  typename Shape::template ValueCopy<1> moved_value;

  HEEDFUL_DEVICE OwnTangents(const Shape& block, const DerivativeParams& p, const Sequence& s,
                             int64_t of_head, Range rows)
      : head(block), moved_head(block), value(block), moved_value(block) {
    constexpr bool kKeys = Shape::kKeyRows;
    const auto load = [&](auto& own, const View& view) {
      own.load({view, s.batch, of_head, kKeys ? s.kv_first_row : s.q_first_row}, rows.begin, rows);
    };
    load(head, kKeys ? p.problem.k : p.problem.q);
    load(moved_head, kKeys ? p.directions[0].k : p.directions[0].q);
    load(value, kKeys ? p.problem.v : p.d_out);
    if constexpr (kKeys) load(moved_value, p.directions[0].v);
  }
};

// The tangents of lse and delta, where a fragment's rows are queries.
template <int kFragments>
struct MovedRows {
  RowValues<kFragments> lse, delta;

  HEEDFUL_DEVICE MovedRows(const DerivativeParams& p, const Sequence& s, int64_t head, int32_t first_query)
      : lse(p.directions[0].lse, s, head, first_query), delta(p.moved_deltas, s, head, first_query) {}
};

// The gradient of one step's logits, and its tangent.
template <class Config, class Shape>
class MovingGradients {
 public:
  using Scores = typename Shape::Scores;

  Scores gradients, moved;
  Scores moved_weights;  // after dropout

  template <class Statistics, class MovedStatistics>
  HEEDFUL_DEVICE MovingGradients(const Shape& block, const DerivativeParams& p, const OwnTangents<Shape>& own,
                                 WarpScores<Config, Shape::kKeyRows>& warp, Step step, int stage,
                                 const Statistics& rows, const MovedStatistics& moved_rows,
                                 const DropoutStream& draws)
      : weights_(p, warp) {
    multiply_moving_rows<Config>(weights_.values, products_, own.head, own.moved_head, Shape::heads(0, stage),
                                 Shape::heads(1, stage), block.slice);
    block.exchange_in(0).sum(weights_.values, products_, [] {});
    multiply_rows<Config>(gradients, own.value, Shape::values(0, stage), 0, block.slice);
    block.exchange_in(1).sum(gradients, moved, [&] {
      if constexpr (Shape::kKeyRows) {
        multiply_rows<Config>(moved, own.moved_value, Shape::values(0, stage), 0, block.slice);
      } else {
        multiply_rows<Config>(moved, own.value, Shape::values(1, stage), 0, block.slice);
      }
    });
    weights_.rebuild(step, rows);
    weights_.drop_from(draws, gradients, moved);
    weights_.move_logits(moved_weights, products_, p.directions[0]);
    const float keep_scale = Config::kDropout ? p.constants.keep_scale : 1;
    for_each_score<Config>([&](int m, int i) {
      const float weight = weights_.values[m][i];
      const float centred = moved_weights[m][i] - moved_rows.lse(m, i);
      gradients[m][i] = weight * (gradients[m][i] * keep_scale - rows.delta(m, i));
      moved[m][i] = centred * gradients[m][i] + weight * (moved[m][i] * keep_scale - moved_rows.delta(m, i));
      moved_weights[m][i] = weight * centred;
    });
    if constexpr (Shape::kKeyRows) weights_.drop_from(draws, moved_weights);
  }

  // Adds the step's part of the tangent of d_q or d_k, but for the scale.
  template <class Sums>
  HEEDFUL_DEVICE void add_to(Sums& sums, const Shape& block, int stage) {
    if constexpr (Config::kDerivatives) {
      for_each_score<Config>([&](int m, int i) {
        moved[m][i] = weights_.derivative(m, i) * moved[m][i] +
                      weights_.curvature(m, i) * products_[m][i] * gradients[m][i];
        gradients[m][i] *= weights_.derivative(m, i);
      });
    }
    sums.add(moved, Shape::heads(0, stage), 0, block.slice);
    sums.add(gradients, Shape::heads(1, stage), 0, block.slice);
  }

 private:
  Weights<Config, Shape::kKeyRows> weights_;
  Scores products_;
};

// d_q, and the sinks' deltas. With kSumsDeltas it has no deltas yet, and finds them as the rows' sums.
template <class Config>
struct QueryHvp {
  using Params = DerivativeParams;
  using Shape = TangentBlock<Config, Pass::kQueryGradients>;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kBlocks;
  static constexpr int kFragments = Shape::kFragments;

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Shape block;
    const OwnedTile tile = owned_tile<false>(p.problem, p.order, Shape::kRows);
    if (tile.rows.empty()) return;
    if (Config::kSumsDeltas && p.only_lone_keys && !may_see_lone_key(p.problem, tile.sequence, tile.rows))
      return;
    const auto& own = keep_in_shared(QueryTile<Config, Pass::kQueryGradients>(p, tile));
    const Sequence& s = own.sequence;
    const int32_t first_query = own.rows.begin + block.warp_row;

    const OwnTangents<Shape> operands(block, p, s, own.head, own.rows);
    const RowStatistics<kFragments> rows(p, s, own.head, first_query);
    const MovedRows<kFragments> moved_rows(p, s, own.head, first_query);
    Accumulator<Config, kFragments, Config::kHeadDim> d_q;
    float deltas[2 * kFragments] = {};
    float moved_deltas[2 * kFragments] = {};

    own.stream_keys(block, p, [&](WarpScores<Config, false>& warp, Step step, int stage, auto prefetch) {
      prefetch();
      MovingGradients<Config, Shape> scores(block, p, operands, warp, step, stage, rows, moved_rows,
                                            own.draws);
      if constexpr (Config::kSumsDeltas) {
        for_each_score<Config>([&](int m, int i) {
          deltas[2 * m + half_of(i)] += scores.gradients[m][i];
          moved_deltas[2 * m + half_of(i)] += scores.moved[m][i];
        });
      } else {
        scores.add_to(d_q, block, stage);
      }
    });

    HEEDFUL_UNROLL
    for (int n = 0; n < 2 * kFragments; ++n) {
      const float delta = Config::kSumsDeltas ? row_sum(deltas[n]) : rows.delta(n / 2, 2 * (n % 2));
      const float moved = Config::kSumsDeltas ? row_sum(moved_deltas[n]) : moved_rows.delta.of_row(n);
      const int32_t query = first_query + 8 * n + lane_row(0);
      if (query >= own.rows.end || block.slice != 0 || lane() % 4 != 0) continue;
      const auto at = [&](const View& view) -> float& {
        return *view.at<float>(s.batch, own.head, s.q_first_row + query);
      };
      if constexpr (Config::kSumsDeltas) {
        at(p.exact_deltas) = delta - (p.d_lse.given() && rows.sees_keys(n) ? at(p.d_lse) : 0);
        at(p.exact_moved_deltas) = moved;
      } else if (p.sink_deltas.given()) {
        at(p.sink_deltas) =
            (of_head(p.directions[0].sinks, s.batch, own.head) - moved_rows.lse.of_row(n)) * delta + moved;
      }
    }
    if (Config::kSumsDeltas || !p.d_q.given()) return;
    block.store(d_q, p.d_q, p.d_q.offset(s.batch, own.head, s.q_first_row + own.rows.begin), own.rows.size(),
                p.constants.scale);
  }
};

// d_k and d_v.
template <class Config>
struct KeyHvp {
  using Params = DerivativeParams;
  using Shape = TangentBlock<Config, Pass::kKeyGradients>;
  using KeyTile = typename KeyGradients<Config>::KeyTile;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kBlocks;

  static HEEDFUL_DEVICE ColumnStatistics<Shape::kStep> statistics(int copy, int stage) {
    return ColumnStatistics<Shape::kStep>(
        Shape::kMap.statistics + stage * Shape::kMap.stage_bytes + copy * Shape::kCopy, Shape::kMap.zeros);
  }

  static HEEDFUL_DEVICE void load(const Params& p, const Sequence& s, int64_t head, int32_t first, int stage,
                                  Range used) {
    const auto rows = [&](const View& view) { return Shape::query_rows(view, s, head); };
    Shape::heads(0, stage).template fill<kThreads>(rows(p.problem.q), first, used);
    Shape::heads(1, stage).template fill<kThreads>(rows(p.directions[0].q), first, used);
    Shape::values(0, stage).template fill<kThreads>(rows(p.d_out), first, used);
    statistics(0, stage).template fill<kThreads>(p.results.lse, p.deltas, s, head, first, used);
    statistics(1, stage).template fill<kThreads>(p.directions[0].lse, p.moved_deltas, s, head, first, used);
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Shape block;
    const OwnedTile tile = owned_tile<true>(p.problem, p.order, Shape::kRows);
    if (tile.rows.empty()) return;
    statistics(0, 0).write_zeros();
    const KeyTile& own = keep_in_shared(KeyTile(p, tile));
    const Sequence& s = own.sequence;

    const OwnTangents<Shape> operands(block, p, s, own.kv_head, own.rows);
    Accumulator<Config, Shape::kFragments, Config::kHeadDim> d_k;
    Accumulator<Config, Shape::kFragments, Config::kValueDim> d_v;

    stream<Config>(
        own.steps, [&](int32_t index) { return own.coverage(p, index); },
        [&](int32_t index, int stage, bool wanted) {
          const auto queries = own.queries_of(p, index);
          load(p, s, queries.head, queries.first, stage, {0, wanted ? s.q_length : 0});
        },
        [&](Step step, int stage, auto prefetch) {
          prefetch();
          const auto queries = own.queries_of(p, step.index);
          WarpScores<Config, true> warp(p, s, queries.head, queries.first, own.rows.begin + block.warp_row);
          if (warp.hidden()) return;
          MovingGradients<Config, Shape> scores(block, p, operands, warp, step, stage, statistics(0, stage),
                                                statistics(1, stage),
                                                draws_of<Config>(p.problem, s.batch, queries.head));
          d_v.add(scores.moved_weights, Shape::values(0, stage), 0, block.slice);
          scores.add_to(d_k, block, stage);
        });
    own.store(block, p, d_k, d_v);
  }
};

// d_bias.
template <class Config>
struct BiasHvp {
  using Params = DerivativeParams;
  using Shape = TangentBlock<Config, Pass::kScoreSums>;
  using Sums = ScoreSums<Config>;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kBlocks;

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Shape block;
    Sums::sum_terms(block, p, [&](const typename Sums::Term& term, typename Shape::Scores& sums) {
      const Sequence& s = term.sequence;
      const int32_t first_query = term.queries.begin + block.warp_row;
      const OwnTangents<Shape> operands(block, p, s, term.head, term.queries);
      commit_copies();
      const RowStatistics<Shape::kFragments> rows(p, s, term.head, first_query);
      const MovedRows<Shape::kFragments> moved_rows(p, s, term.head, first_query);
      wait_for_copies<0>();
      sync_block();

      WarpScores<Config, false> warp(p, s, term.head, first_query, term.first_key);
      if (warp.hidden()) return;
      const MovingGradients<Config, Shape> scores(block, p, operands, warp, term.step, 0, rows, moved_rows,
                                                  draws_of<Config>(p.problem, s.batch, term.head));
      for_each_score<Config>([&](int m, int i) { sums[m][i] += scores.moved[m][i]; });
    });
  }
};

}  // namespace heedful::cuda::portable
