// The derivative of out and lse along one direction, or two. A block owns a tile of one head's queries, and
// streams keys and values with their tangents.
#pragma once

#include "cuda/kernels/portable/tangents.cuh"

namespace heedful::cuda::portable {

template <class Config>
struct Jvp {
  using Params = DerivativeParams;
  using Shape = TangentBlock<Config, Pass::kForward, Config::kDirections>;
  using Scores = typename Shape::Scores;
  using Sums = Accumulator<Config, Shape::kFragments, Config::kValueDim>;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kBlocks;
  static constexpr int kFragments = Shape::kFragments;
  static constexpr bool kSecond = Config::kDirections == 2;

  // The sink's term of lse's derivative.
  static HEEDFUL_DEVICE float sink_term(const Params& p, BatchIndex batch, int64_t head, int32_t row) {
    const auto of_row = [&](const View& view) {
      return view.given() ? *view.at<float>(batch, head, row) : 0;
    };
    const float lse = of_row(p.results.lse);
    if (!p.problem.sinks.given() || lse == -infinity()) return 0;
    float term =
        fast_exp2(((of_head(p.problem.sinks, batch, head) - lse) - of_row(p.results.lse_residual)) * kLog2E);
    HEEDFUL_UNROLL
    for (int n = 0; n < Config::kDirections; ++n)
      term *= of_head(p.directions[n].sinks, batch, head) - (kSecond ? of_row(p.directions[n].lse) : 0);
    return term;
  }

  // Calls visit(n, its row in the tensors, whether it exists) for each of the thread's rows.
  template <class Visit>
  static HEEDFUL_DEVICE void for_each_row(const Shape& block, const OwnedTile& own, Visit visit) {
    HEEDFUL_UNROLL
    for (int n = 0; n < 2 * kFragments; ++n) {
      const int32_t query = own.rows.begin + block.warp_row + 8 * n + lane_row(0);
      visit(n, own.sequence.q_first_row + lesser(query, own.rows.end - 1), query < own.rows.end);
    }
  }

  // Makes the totals lse's derivative, and writes it.
  static HEEDFUL_DEVICE void finish_totals(const Shape& block, const Params& p, const OwnedTile& own,
                                           float (&totals)[2 * kFragments]) {
    for_each_row(block, own, [&](int n, int32_t row, bool exists) {
      totals[n] = row_sum(totals[n]) + sink_term(p, own.sequence.batch, own.head, row);
      if (exists && block.slice == 0 && lane() % 4 == 0)
        *p.moved_lse.at<float>(own.sequence.batch, own.head, row) = totals[n];
    });
  }

  static HEEDFUL_DEVICE void subtract_out(const Shape& block, const Params& p, const OwnedTile& own,
                                          Sums& sums, const float (&totals)[2 * kFragments]) {
    const View& out = p.results.out;
    for_each_row(block, own, [&](int n, int32_t row, bool) {
      const int64_t first = out.offset(own.sequence.batch, own.head, row);
      HEEDFUL_UNROLL
      for (int i = 0; i < Sums::kCount; ++i) {
        if (half_of(i) != n % 2) continue;
        const int column = lesser(Sums::column(i, block.slice) + lane_column(), Config::kValueDim - 1);
        float& sum = sums.sums[n / 2][i];
        sum = sum * p.constants.keep_scale -
              totals[n] * load_float(out.data, out.dtype, first + column * out.column);
      }
    });
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Shape block;
    const OwnedTile tile = owned_tile<false>(p.problem, p.order, Shape::kRows);
    if (tile.rows.empty()) return;
    const auto& own = keep_in_shared(QueryTile<Config, Pass::kForward>(p, tile));
    const Sequence& s = own.sequence;
    const int32_t first_query = own.rows.begin + block.warp_row;

    typename Shape::template HeadCopy<0> q(block);
    typename Shape::template HeadCopy<1> q_t(block);
    typename Shape::template HeadCopy<2> q_u(block);
    const auto load = [&](auto& rows, const View& view) {
      rows.load(Shape::query_rows(view, s, own.head), own.rows.begin, own.rows);
    };
    load(q, p.problem.q);
    load(q_t, p.directions[0].q);
    if constexpr (kSecond) load(q_u, p.directions[1].q);
    const RowStatistics<kFragments> rows(p, s, own.head, first_query);
    const RowValues<kFragments> lse_t(kSecond ? p.directions[0].lse : View{}, s, own.head, first_query);
    const RowValues<kFragments> lse_u(kSecond ? p.directions[1].lse : View{}, s, own.head, first_query);

    Sums sums;
    float totals[2 * kFragments] = {};
    bool has_totals = false;

    const auto add_step = [&](WarpScores<Config, false>& warp, Step step, int stage, auto prefetch) {
      const auto keys = [&](int copy) { return Shape::heads(copy, stage); };
      const auto add = [&](const Scores& scores, int copy) {
        sums.add(scores, Shape::values(copy, stage), 0, block.slice);
      };
      // Terms of lse's derivative. Each also weighs its key's value.
      const auto add_to_totals = [&](const Scores& terms) {
        float of_step[2 * kFragments] = {};
        for_each_score<Config>([&](int m, int i) { of_step[2 * m + half_of(i)] += terms[m][i]; });
        HEEDFUL_UNROLL
        for (int n = 0; n < 2 * kFragments; ++n) totals[n] += of_step[n];
      };

      prefetch();
      Weights<Config, false> weights(p, warp);
      Scores t;
      multiply_moving_rows<Config>(weights.values, t, q, q_t, keys(0), keys(1), block.slice);
      block.exchange_in(0).sum(weights.values);
      block.exchange_in(1).sum(t);
      weights.rebuild(step, rows);

      if constexpr (!kSecond) {
        weights.move_logits(t, t, p.directions[0]);
        for_each_score<Config>([&](int m, int i) { t[m][i] *= weights.values[m][i]; });
        add_to_totals(t);
        weights.drop_from(own.draws, t, weights.values);
        add(t, 0);
        add(weights.values, 1);
      } else {
        float (*const none)[Shape::kCount] = nullptr;
        Scores u;
        Scores terms;
        multiply_moving_rows<Config>(none, u, q, q_u, keys(0), keys(2), block.slice);
        multiply_moving_rows<Config>(none, terms, q_t, q_u, keys(1), keys(2), block.slice);
        block.exchange_in(2).sum(u);
        if constexpr (Config::kSlices > 1) sync_block();
        block.exchange_in(0).sum(terms);
        for_each_score<Config>([&](int m, int i) {
          terms[m][i] *= weights.derivative(m, i);
          if constexpr (Config::kDerivatives) terms[m][i] += weights.curvature(m, i) * t[m][i] * u[m][i];
        });
        weights.move_logits(t, t, p.directions[0]);
        weights.move_logits(u, u, p.directions[1]);
        for_each_score<Config>([&](int m, int i) {
          const float weight = weights.values[m][i];
          const float centred = u[m][i] - lse_u(m, i);
          t[m][i] = weight * (t[m][i] - lse_t(m, i));
          u[m][i] = weight * centred;
          terms[m][i] = weight * p.constants.scale * terms[m][i] + t[m][i] * centred;
        });
        if (!has_totals) return add_to_totals(terms);
        for_each_score<Config>(
            [&](int m, int i) { terms[m][i] -= weights.values[m][i] * totals[2 * m + half_of(i)]; });
        weights.drop_from(own.draws, terms, t, u);
        add(terms, 0);
        add(t, 2);
        add(u, 1);
      }
    };
    // The second order's terms are large, and cancel where one key has a row's weight. So it finds the totals
    // in a walk of their own, and subtracts them before anything is rounded.
    HEEDFUL_NO_UNROLL
    for (int walk = 0; walk < Config::kDirections; ++walk) {
      has_totals = walk > 0;
      if (has_totals) sync_block();
      own.stream_keys(block, p, add_step);
      if (!has_totals) finish_totals(block, p, own, totals);
    }
    if constexpr (!kSecond) subtract_out(block, p, own, sums, totals);
    const View& to = p.moved_out;
    block.store(sums, to, to.offset(s.batch, own.head, s.q_first_row + own.rows.begin), own.rows.size(),
                kSecond ? p.constants.keep_scale : 1);
  }
};

}  // namespace heedful::cuda::portable
