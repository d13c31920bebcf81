// The backward pass: five products a tile. A task keeps a block's Q, dO and dQ in the cache while the keys
// pass by, and adds to dK and dV in its turn (see chains.h).
#include <algorithm>

#include "cpu/chains.h"
#include "cpu/option_gradients.h"
#include "cpu/passes.h"
#include "cpu/row_bias.h"
#include "cpu/softmax_ends.h"

namespace heedful::cpu {
namespace {

// Full-precision sums of dK or dV, for each chain that is running.
template <class Real>
class KeySums {
 public:
  KeySums(const Problem& problem, const View& gradient, int columns, int slots, Call& call)
      : problem_(problem),
        // Any packed sequence might be the whole length; then a place for every row can be the smaller.
        by_row_(problem.keys.offsets.given() && int64_t{slots} * problem.keys.longest > all_rows()),
        sums_(take_rows<Real>(call, by_row_ ? all_rows() : int64_t{slots} * problem.keys.longest,
                              gradient.given() ? round_up(columns, kStrip) : 0)) {}

  Rows<Real> from(const Link& link, int32_t key) const {
    const Sequence& sequence = link.block.sequence;
    if (!by_row_) return from_row(sums_, int64_t{link.slot} * problem_.keys.longest + key);
    const int64_t head = sequence.batch.outer * problem_.kv_heads + link.block.kv_head;
    return from_row(sums_, head * problem_.keys.rows + sequence.kv_first_row + key);
  }

 private:
  int64_t all_rows() const { return problem_.outer_batch * problem_.kv_heads * problem_.keys.rows; }

  const Problem& problem_;
  bool by_row_;
  Rows<Real> sums_;
};

// What the blocks add to.
template <class Real>
struct Sums {
  KeySums<Real> d_k, d_v;
  BiasGradient<Real> d_bias;
  SinkGradient<Real> d_sinks;
};

template <class Real>
class alignas(kCacheLine) BackwardWorker {
 public:
  BackwardWorker(const Shared<Real>& shared, const Results& results, const Gradients& gradients,
                 const Sums<Real>& sums, int panels, Call& call)
      : row_bias_(shared, gradients),
        shared_(shared),
        problem_(shared.problem),
        kernels_(shared.kernels),
        results_(results),
        gradients_(gradients),
        sums_(sums),
        lookahead_(problem_, {{{{results.out, problem_.value_dim},
                                {gradients.d_out, problem_.value_dim},
                                {problem_.q, problem_.head_dim}}},
                              {gradients.d_q, problem_.head_dim},
                              sums.d_bias.sums()}),
        logits_(shared, call, panels, Stacked::kYes, lookahead_.wanted()),
        d_out_(kernels_, call, panels, problem_.value_dim, Stacked::kYes),
        values_(kernels_, call, problem_.value_dim, Stacked::kNo, lookahead_.wanted()),
        d_q_(call, panels, problem_.head_dim),
        d_scores_(take_scores<Real>(call)),
        slopes_(take_scores<Real>(call, problem_.modifiers.change_slope())),
        narrowed_(take_rows<Real>(call, kernels_.per_word == 2 ? kKeyTile / 2 : 0, kPanel)),
        staging_(take_rows<Real>(call, int64_t{2} * kStrip,
                                 pitch_for(greater(problem_.head_dim, problem_.value_dim)))) {}

  void run(const Link& link, const Turn& turn) {
    lookahead_.begin(link.block, link.upcoming ? &*link.upcoming : nullptr);
    begin(link.block);
    const Range walked = link.first || link.last ? used_keys(link.block.sequence) : logits_.keys();
    for_each_key_tile(walked, kKeyTile, [&](Range keys) {
      const std::span<const Tile> tiles = logits_.plan(keys);
      if (!tiles.empty()) {
        look_ahead(link, keys);
        if (problem_.value_dim > 0) logits_.load_like_keys(problem_.v, values_);
      }
      // Also the key before the first in use, which may fill a word.
      const Range reached =
          run_in({0, link.block.sequence.kv_length}, keys.begin - keys.begin % kKeyTile, kKeyTile);
      turn.wait_for(reached.end);
      if (link.first) {
        clear(sums_.d_k.from(link, reached.begin), reached.size());
        clear(sums_.d_v.from(link, reached.begin), reached.size());
      }
      for (size_t i = 0; i < tiles.size(); ++i) {
        lookahead_.add_bias(tiles.subspan(i + 1));
        differentiate(link, tiles[i]);
      }
      if (link.last) {
        store_keys(link, keys, sums_.d_k, gradients_.d_k, problem_.head_dim, problem_.scale);
        store_keys(link, keys, sums_.d_v, gradients_.d_v, problem_.value_dim, problem_.dropout.keep_scale);
      }
      turn.pass(reached.end);
    });
    for (int s = 0; gradients_.d_q.given() && s < link.block.strips; ++s) store_d_q(s);
    if (!sums_.d_sinks.given() && (!sums_.d_bias.given() || sums_.d_bias.has_keys())) return;
    turn.wait_for(Turn::kEnd);
    for (int s = link.block.strips - 1; s >= 0; --s) add_row_sums(link, s);
  }

 private:
  Matrix rows_of(const View& view, int strip) const {
    const Strip& place = logits_.strips()[strip];
    return matrix_at(view, logits_.sequence().batch, place.head,
                     logits_.sequence().q_first_row + place.queries.begin);
  }

  static Matrix key_rows_of(const View& view, const Link& link, Range keys) {
    const Sequence& sequence = link.block.sequence;
    return matrix_at(view, sequence.batch, link.block.kv_head, sequence.kv_first_row + keys.begin);
  }

  void begin(const Block& block) {
    logits_.begin(block);
    saved_.load(results_, block.sequence, logits_.strips());
    logits_.load_queries(saved_.lse.data());
    d_q_.clear(block.strips);
    row_bias_.clear();
    for (int s = 0; s < block.strips; ++s) load_d_out(s);
  }

  void look_ahead(const Link& link, Range keys) {
    lookahead_.step(keys, logits_.keys().end);
    const auto want = [&](const KeySums<Real>& sums, const View& gradient, int columns) {
      if (!gradient.given()) return;
      if (link.last) lookahead_.add(key_rows_of(gradient, link, keys), keys.size(), columns);
      if (!link.first) lookahead_.add(as_matrix(sums.from(link, keys.begin)), keys.size(), columns);
    };
    want(sums_.d_k, gradients_.d_k, problem_.head_dim);
    want(sums_.d_v, gradients_.d_v, problem_.value_dim);
  }

  // Also finds delta = dO . O - d_lse, from dO as the products will see it, or it would not cancel with dP.
  void load_d_out(int strip) {
    const int count = logits_.strips()[strip].queries.size();
    Real dots[kStrip] = {};
    Real* const d_lse = d_lse_.data() + strip * kStrip;
    std::fill_n(d_lse, kStrip, 0);
    if (problem_.value_dim > 0) {
      const int columns = problem_.value_dim;
      Rows<Real> d_out = d_out_.load(gradients_.d_out, logits_.sequence(), strip, logits_.strips()[strip],
                                     saved_.of(strip).lse);
      if (kernels_.per_word == 2) d_out = read_strip(kernels_, as_bfloat16(d_out), count, columns, staging_);
      kernels_.row_dots(
          d_out,
          read_strip(kernels_, rows_of(results_.out, strip), count, columns, from_row(staging_, kStrip)),
          columns, dots);
    }
    if (gradients_.d_lse.given()) {
      const Matrix column = rows_of(gradients_.d_lse, strip);
      kernels_.load({column.data, column.dtype, 0, column.row}, 1, count, {d_lse, 0});
    }
    for (int i = 0, lane = strip * kStrip; i < count; ++i, ++lane) {
      if (saved_.lse[lane] != kInfinity<Real>) saved_.delta[lane] = dots[i] - d_lse[i];
    }
  }

  // A row with one key puts out its value, so delta cancels dP, unless dropout has scaled it off the grid.
  bool rounds_lone_values() const {
    return problem_.dropout.threshold > 0 && problem_.value_dim > 0 && size_of(results_.out.dtype) == 2;
  }

  void differentiate(const Link& link, const Tile& tile) {
    logits_.compute(tile, slopes_.data);
    if (problem_.value_dim > 0) {
      values_.times(tile.keys, d_out_.transposed(tile.first_strip), tile.lanes(),
                    static_cast<Real>(problem_.dropout.keep_scale), d_scores_);
    }
    for (int s = tile.end_strip - 1; s >= tile.first_strip; --s) {
      const Lines<Real> d_scores = logits_.lines(d_scores_, tile, s);
      if (problem_.value_dim == 0)
        load_weight_gradient(shared_, logits_, gradients_.d_out, tile, s, d_scores);
      const Lines<Real> weights = logits_.lines(logits_.scores(), tile, s);
      row_bias_.add_logits(s, weights, saved_.of(s));
      kernels_.gradient_step(weights, d_scores.data, saved_.of(s), logits_.dropout(tile, s));
      if (rounds_lone_values()) kernels_.settle_whole_weights(weights, d_scores.data, &d_lse_[s * kStrip]);
      if (sums_.d_bias.given() && sums_.d_bias.has_keys())
        sums_.d_bias.add(link.copy, logits_, s, tile.keys, d_scores);
      row_bias_.add_gradient(s, d_scores);
      if (problem_.modifiers.change_slope())
        kernels_.scale_by(d_scores, logits_.lines(slopes_, tile, s).data);
    }
    if (gradients_.d_v.given()) {
      add_over_queries(tile, logits_.scores(), d_out_, problem_.value_dim,
                       sums_.d_v.from(link, tile.keys.begin));
    }
    if (gradients_.d_k.given()) {
      add_over_queries(tile, d_scores_, logits_.queries(), problem_.head_dim,
                       sums_.d_k.from(link, tile.keys.begin));
    }
    if (gradients_.d_q.given()) {
      Rows<Real> stacked = d_scores_;
      if (kernels_.per_word == 2) {
        stacked = narrowed_;
        kernels_.load_stacked(as_matrix(d_scores_), tile.keys.size(), tile.lanes(), stacked);
      }
      logits_.key_rows().transposed_times(tile.keys, stacked, tile.lanes(), nullptr,
                                          d_q_.from(tile.first_strip));
    }
  }

  // sums += scores * rows
  void add_over_queries(const Tile& tile, Rows<Real> scores, const QueryOperand<Real>& rows, int columns,
                        Rows<Real> sums) {
    const int queries = tile.lanes() - kStrip + logits_.strips()[tile.end_strip - 1].queries.size();
    Rows<Real> words = scores;
    if (kernels_.per_word == 2) {
      words = {narrowed_.data, kPanel / 2};
      kernels_.load_words(as_matrix(scores), tile.keys.size(), round_up(tile.lanes(), 2 * kStrip), words);
    }
    kernels_.multiply({.a = words.data,
                       .a_row = words.pitch,
                       .a_depth = 1,
                       .b = rows.stacked(tile.first_strip),
                       .c = sums,
                       .rows = tile.keys.size(),
                       .lanes = round_up(columns, kStrip),
                       .depth = ceil_div(queries, kernels_.per_word),
                       .update = Update::kAdd,
                       .scale = 1,
                       .rescale = nullptr,
                       .wanted = lookahead_.wanted()});
  }

  void store_keys(const Link& link, Range keys, const KeySums<Real>& sums, const View& to, int columns,
                  double scale) const {
    if (to.given())
      store_scaled(kernels_, sums.from(link, keys.begin), keys.size(), columns, key_rows_of(to, link, keys),
                   scale);
  }

  void store_d_q(int strip) const {
    kernels_.transpose(d_q_.from(strip), problem_.head_dim, kStrip, staging_);
    store_scaled(kernels_, staging_, logits_.strips()[strip].queries.size(), problem_.head_dim,
                 rows_of(gradients_.d_q, strip), problem_.scale);
  }

  void add_row_sums(const Link& link, int strip) {
    const BatchIndex batch = logits_.sequence().batch;
    const Strip& place = logits_.strips()[strip];
    const Saved<Real> saved = saved_.of(strip);
    const std::array<Real, kStrip> sinks = sink_weights(shared_, batch, place, saved);
    std::array<Real, kStrip> d_sinks{};
    Real d_bias[kStrip] = {};
    for (int i = 0, lane = strip * kStrip; i < place.queries.size(); ++i, ++lane) {
      if (problem_.sinks.given()) d_sinks[i] = -sinks[i] * saved.delta[i];
      d_bias[i] = row_bias_.total(lane, sinks[i], d_sinks[i], d_lse_[lane]);
    }
    if (sums_.d_sinks.given()) sums_.d_sinks.add(batch, place, d_sinks);
    if (sums_.d_bias.given() && !sums_.d_bias.has_keys())
      sums_.d_bias.add_rows(link.copy, batch, place, {0, 1}, {d_bias, 1});
  }

  SavedRows<Real> saved_;
  typename SavedRows<Real>::Lanes d_lse_;
  RowBiasSums<Real> row_bias_;
  const Shared<Real>& shared_;
  const Problem& problem_;
  const Kernels<Real>& kernels_;
  const Results& results_;
  const Gradients& gradients_;
  const Sums<Real>& sums_;
  Lookahead lookahead_;
  Logits<Real> logits_;
  QueryOperand<Real> d_out_;
  KeyOperand<Real> values_;
  Transposed<Real> d_q_;
  Rows<Real> d_scores_;
  Rows<Real> slopes_;
  Rows<Real> narrowed_;  // a tile of scores as bf16
  Rows<Real> staging_;
};

template <class Real>
class BackwardPass final : public Pass {
 public:
  BackwardPass(const Shared<Real>& shared, const Results& results, const Gradients& gradients, Call& call)
      : blocking_(shared.problem, shared.team, panel_bytes(shared)),
        chains_(shared.problem, gradients.d_bias, most_bias_copies(shared.problem, gradients.d_bias),
                shared.team),
        sums_{{shared.problem, gradients.d_k, shared.problem.head_dim, chains_.slots(), call},
              {shared.problem, gradients.d_v, shared.problem.value_dim, chains_.slots(), call},
              {shared, gradients.d_bias, chains_.copies(), call},
              {shared, gradients.d_sinks, call}},
        workers_(make_workers<BackwardWorker<Real>>(shared.team, shared, results, gradients, sums_,
                                                    blocking_.panels(), call)) {}

  void run() override {
    sums_.d_bias.clear();
    sums_.d_sinks.clear();
    chains_.run(blocking_,
                [&](int worker, const Link& link, const Turn& turn) { workers_[worker].run(link, turn); });
    sums_.d_bias.finish();
    sums_.d_sinks.finish();
  }

 private:
  // Q and dO both ways round, and dQ.
  static int64_t panel_bytes(const Shared<Real>& shared) {
    const Problem& problem = shared.problem;
    return (2 * (problem.head_dim + problem.value_dim) / shared.kernels.per_word + problem.head_dim) *
           kPanel * int64_t{sizeof(Real)};
  }

  Blocking blocking_;
  Chains chains_;
  Sums<Real> sums_;
  std::deque<BackwardWorker<Real>> workers_;
};

}  // namespace

template <class Real>
std::unique_ptr<Pass> backward_pass(const Shared<Real>& shared, const Results& results,
                                    const Gradients& gradients, Call& call) {
  return std::make_unique<BackwardPass<Real>>(shared, results, gradients, call);
}

template std::unique_ptr<Pass> backward_pass(const Shared<float>&, const Results&, const Gradients&, Call&);
template std::unique_ptr<Pass> backward_pass(const Shared<double>&, const Results&, const Gradients&, Call&);

}  // namespace heedful::cpu
