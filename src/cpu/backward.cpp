// The backward pass: five products a tile. A task keeps a block's Q, dO and dQ in the cache while the keys
// pass by, and adds to dK and dV in its turn (see chains.h).
#include <algorithm>

#include "cpu/functions/captured_gradients.h"
#include "cpu/key_sums.h"
#include "cpu/option_gradients.h"
#include "cpu/passes.h"
#include "cpu/row_bias.h"
#include "cpu/softmax_ends.h"

namespace heedful::cpu {
namespace {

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
                 const Sums<Real>& sums, const CapturedGradients<Real>& captured, int panels, Call& call)
      : row_bias_(shared, gradients),
        shared_(shared),
        problem_(shared.problem),
        kernels_(shared.kernels),
        results_(results),
        gradients_(gradients),
        sums_(sums),
        lookahead_(problem_,
                   {{{{results.lse, 1}, {results.lse_residual, 1}}},
                    {{{problem_.q, problem_.head_dim},
                      {gradients.d_out, problem_.value_dim},
                      {results.out, problem_.value_dim}}},
                    {{{gradients.d_q, problem_.head_dim}}},
                    sums.d_bias.sums()},
                   ceil_div(3 * problem_.head_dim + 2 * problem_.value_dim, kernels_.per_word)),
        logits_(shared, call, panels, Stacked::kYes, lookahead_.wanted(), captured.score_mod()),
        captured_(captured, kernels_, call),
        d_out_(kernels_, call, panels, problem_.value_dim, Stacked::kYes),
        values_(kernels_, call, problem_.value_dim, Stacked::kNo, lookahead_.wanted()),
        d_q_(kernels_, call, panels, problem_.head_dim),
        d_scores_(take_scores<Real>(call)),
        derivatives_(take_scores<Real>(call, problem_.modifiers.softcap > 0)),
        needs_only_words_(kernels_.gradient_words != nullptr && problem_.value_dim > 0 &&
                          problem_.dropout.threshold == 0 && !gradients.d_bias.given() &&
                          problem_.modifiers.softcap == 0 && problem_.modifiers.score_mod == nullptr),
        words_{call.take<Real>(needs_only_words_ ? kKeyTile * Words::kPitch : 0),
               call.take<Real>(needs_only_words_ ? kKeyTile * Words::kPitch : 0),
               call.take<Real>(kernels_.per_word == 2 ? kKeyTile / 2 * Words::kStackedPitch : 0)},
        adder_(logits_, shared, call, lookahead_.wanted()),
        staging_(take_rows<Real>(call, int64_t{2} * kStrip,
                                 pitch_for(greater(problem_.head_dim, problem_.value_dim)))) {}

  void run(const Link& link, const Turn& turn) {
    begin(link.block);
    if (problem_.precise_gradients && problem_.value_dim > 0) sum_deltas();
    lookahead_.begin(logits_, link.upcoming ? &*link.upcoming : nullptr);
    reached_ = link.block.sequence.kv_start;
    captured_.begin(turn);
    logits_.for_each_step([&](std::span<const Tile> tiles) {
      const Range keys = logits_.list().hull_of(logits_.present());
      skip_to(link, turn, keys.begin);
      if (problem_.value_dim > 0) values_.load(problem_, problem_.v, logits_);
      advance_to(link, turn, keys.end, tiles);
    });
    skip_to(link, turn, link.block.sequence.kv_length);
    store_d_q(logits_.all_strips());
    captured_.end(link, turn);
    if (!sums_.d_sinks.given() && (!sums_.d_bias.given() || sums_.d_bias.has_keys())) return;
    load_d_out(logits_.all_strips());
    turn.wait_for(Turn::kEnd);
    for (int s = link.block.strips - 1; s >= 0; --s) add_row_sums(link, s);
  }

 private:
  using Words = ScoreWords<Real>;

  void begin(const Block& block) {
    logits_.begin(block);
    saved_.load(results_, logits_);
    logits_.set_queries(saved_.lse.data());
    d_q_.clear();
    row_bias_.clear();
    unread_ = unwritten_ = logits_.all_strips();
  }

  void store_d_q(StripSet strips) {
    if (!gradients_.d_q.given()) return;
    for_each_strip(take_from(unwritten_, strips),
                   [&](int s) { d_q_.store(logits_, s, problem_.scale, gradients_.d_q); });
  }

  // Adds the tiles to the sums, in its turn. The first block of a key head clears the sums as it goes, and
  // the last to see a key stores them.
  void advance_to(const Link& link, const Turn& turn, int32_t end, std::span<const Tile> tiles) {
    const Range keys = {std::exchange(reached_, end), end};
    turn.wait_for(end);
    // They need no clearing if the first tile can overwrite them all.
    bool empty = link.first && !tiles.empty() && tiles.front().slots.size() == keys.size();
    if (!empty) {
      sums_.d_k.open(link, keys);
      sums_.d_v.open(link, keys);
    }
    if (!tiles.empty()) want_keys(link, false, tiles.front().scores());
    lookahead_.for_each_tile(
        tiles, [&](int64_t left) { want_keys(link, true, left); },
        [&](const Tile& tile) {
          logits_.multiply(tile);
          load_d_out(tile.strips());
          if (problem_.value_dim > 0) compute_d_weights(tile);
          if (needs_only_words_) {
            differentiate_in_words(link, tile, std::exchange(empty, false));
          } else {
            differentiate(link, tile, std::exchange(empty, false));
          }
          store_d_q(tile.strips() & logits_.ended());
        });
    sums_.d_k.close(kernels_, link, keys, problem_.scale);
    sums_.d_v.close(kernels_, link, keys, problem_.dropout.keep_scale);
    turn.pass(end);
  }

  void skip_to(const Link& link, const Turn& turn, int32_t end) {
    const Range skipped = {reached_, end};
    for_each_key_tile(link.first ? skipped : intersection(skipped, link.final_keys), kKeyTile,
                      [&](Range keys) { advance_to(link, turn, keys.end, {}); });
    turn.pass(end);
  }

  // The sums that this step adds to, or else the results that it stores.
  void want_keys(const Link& link, bool results, int64_t due) {
    if (results ? link.final_keys.empty() : link.first) return;
    logits_.list().for_each_run(logits_.present(), [&](Range run, int) {
      const Range keys = results ? intersection(run, link.final_keys) : run;
      for (const KeySums<Real>* sums : {&sums_.d_v, &sums_.d_k}) {
        if (!sums->given() || keys.empty()) continue;
        lookahead_.add(results ? sums->result(link, keys.begin) : as_matrix(sums->from(link, keys.begin)),
                       keys.size(), sums->columns(), due);
      }
    });
  }

  void load_d_out(StripSet strips) {
    for_each_strip(take_from(unread_, strips), [&](int s) { load_d_out_of(s); });
  }

  // Also finds delta = dO . O, from dO as the products will see it, or it would not cancel with dP.
  void load_d_out_of(int index) {
    const Sequence& sequence = logits_.sequence();
    const Strip& strip = logits_.strips()[index];
    const Real* const lse = saved_.of(index).lse;
    const int columns = problem_.value_dim;
    Real* const delta = &saved_.delta[index * kStrip];
    if (columns > 0) {
      const Rows<Real> d_out = d_out_.load(gradients_.d_out, sequence, index, strip, lse);
      if (!problem_.precise_gradients) dot_with_out(strip, d_out, delta);
    }
    if (gradients_.d_lse.given()) {
      Real d_lse[2 * kStrip] = {};
      for_each_matrix(gradients_.d_lse, sequence, strip, [&](const Matrix& column, int lane) {
        kernels_.load({column.data, column.dtype, 0, column.row}, 1, strip.queries.size(), {d_lse + lane, 0});
      });
      for (int i = 0; i < kStrip; ++i) {
        d_lse_[index * kStrip + i] = lse[i] != kInfinity<Real> ? d_lse[i] : 0;
        delta[i] -= d_lse[i];
      }
    }
    for (int i = 0; i < kStrip; ++i) {
      if (lse[i] == kInfinity<Real>) delta[i] = 0;
    }
  }

  // `d_out` is a strip's rows of words. An output that has more digits than those keeps them.
  void dot_with_out(const Strip& strip, Rows<Real> d_out, Real* dots) const {
    const int columns = problem_.value_dim;
    const Rows<Real> spare = from_row(staging_, kStrip);
    if (kernels_.per_word == 2 && results_.out.dtype == DType::kBfloat16) {
      for_each_matrix(results_.out, logits_.sequence(), strip, [&](const Matrix& from, int lane) {
        kernels_.load_words(from, strip.queries.size(), columns, from_row(spare, lane));
      });
      clear(from_row(spare, strip.lanes()), kStrip - strip.lanes());
      kernels_.word_dots(d_out, spare, ceil_div(columns, 2), dots);
      return;
    }
    if (kernels_.per_word == 2)
      d_out = read_strip(kernels_, as_bfloat16(d_out), strip.lanes(), columns, staging_);
    kernels_.row_dots(d_out, read_strip(kernels_, results_.out, logits_.sequence(), strip, columns, spare),
                      columns, dots);
  }

  // For precise_gradients: delta = the sum of P dP, in a walk of its own. Then each row of dS sums to zero,
  // and an offset that all keys share drops out of dQ, however the output was rounded.
  void sum_deltas() {
    typename SavedRows<Real>::Lanes sums;
    const int lanes = logits_.block().strips * kStrip;
    std::fill_n(sums.begin(), lanes, 0);
    load_d_out(logits_.all_strips());
    std::fill_n(saved_.delta.begin(), lanes, 0);
    lookahead_.begin(logits_, nullptr);
    logits_.for_each_step([&](std::span<const Tile> tiles) {
      values_.load(problem_, problem_.v, logits_);
      lookahead_.for_each_tile(
          tiles, [](int64_t) {},
          [&](const Tile& tile) {
            logits_.compute(tile);
            compute_d_weights(tile);
            for (int s = tile.first_strip; s < tile.end_strip; ++s) {
              // With a delta of 0, each line becomes a weight times its gradient.
              const Lines<Real> terms = logits_.lines(d_scores_, tile, s);
              kernels_.gradient_step(logits_.lines(logits_.scores(), tile, s), terms.data, saved_.of(s),
                                     logits_.dropout(tile, s));
              add_lines(kernels_, terms, &sums[s * kStrip]);
            }
          });
    });
    for (int lane = 0; lane < lanes; ++lane) saved_.delta[lane] = sums[lane] - d_lse_[lane];
  }

  void compute_d_weights(const Tile& tile) {
    values_.times(tile.slots, d_out_.transposed(tile.first_strip), tile.lanes(),
                  static_cast<Real>(problem_.dropout.keep_scale), d_scores_);
  }

  // A row with one key puts out its value, so delta cancels dP, unless dropout has scaled it off the grid.
  bool rounds_lone_values() const {
    return problem_.dropout.threshold > 0 && problem_.value_dim > 0 && size_of(results_.out.dtype) == 2 &&
           !problem_.precise_gradients;
  }

  // As differentiate, where nothing but the products reads the weights or their gradient.
  void differentiate_in_words(const Link& link, const Tile& tile, bool empty) {
    const bool plain = logits_.is_plain(tile);
    for (int s = tile.first_strip; !plain && s < tile.end_strip; ++s) logits_.finish(tile, s, nullptr);
    kernels_.gradient_words(logits_.lines(logits_.scores(), tile, tile.first_strip),
                            tile.end_strip - tile.first_strip, d_scores_.data, saved_.of(tile.first_strip),
                            words_);
    if (gradients_.d_v.given())
      adder_.add_words(link, tile, {words_.weights, Words::kPitch}, d_out_, sums_.d_v, empty);
    if (gradients_.d_k.given())
      adder_.add_words(link, tile, {words_.gradient, Words::kPitch}, logits_.queries(), sums_.d_k, empty);
    if (gradients_.d_q.given())
      d_q_.add(logits_.key_rows(), tile, {words_.stacked_gradient, Words::kStackedPitch});
  }

  // Goes on from the two products of scores. The sums of dK and dV may be `empty`.
  void differentiate(const Link& link, const Tile& tile, bool empty) {
    const bool plain = logits_.is_plain(tile);
    for (int s = tile.end_strip - 1; s >= tile.first_strip; --s) {
      if (!plain) logits_.finish(tile, s, derivatives_.data);
      const Lines<Real> d_scores = logits_.lines(d_scores_, tile, s);
      if (problem_.value_dim == 0)
        load_weight_gradient(shared_, logits_, gradients_.d_out, tile, s, d_scores);
      const Lines<Real> weights = logits_.lines(logits_.scores(), tile, s);
      row_bias_.add_logits(s, weights, saved_.of(s));
      kernels_.gradient_step(weights, d_scores.data, saved_.of(s), logits_.dropout(tile, s));
      if (rounds_lone_values()) kernels_.settle_whole_weights(weights, d_scores.data, &d_lse_[s * kStrip]);
      if (sums_.d_bias.given() && sums_.d_bias.has_keys())
        sums_.d_bias.add(link.copy, logits_, tile, s, d_scores);
      row_bias_.add_gradient(s, d_scores);
      if (problem_.modifiers.softcap > 0) logits_.scale_by(d_scores, derivatives_, tile, s);
      if (problem_.modifiers.score_mod != nullptr) captured_.pass_back(link, logits_.score_mod(), d_scores);
    }
    if (gradients_.d_v.given()) adder_.add(link, tile, logits_.scores(), d_out_, sums_.d_v, empty);
    if (gradients_.d_k.given()) adder_.add(link, tile, d_scores_, logits_.queries(), sums_.d_k, empty);
    if (gradients_.d_q.given()) {
      Rows<Real> stacked = d_scores_;
      if (kernels_.per_word == 2) {
        stacked = {words_.stacked_gradient, Words::kStackedPitch};
        kernels_.load_stacked(as_matrix(d_scores_), tile.slots.size(), tile.lanes(), stacked);
      }
      d_q_.add(logits_.key_rows(), tile, stacked);
    }
  }

  void add_row_sums(const Link& link, int strip) {
    const BatchIndex batch = logits_.sequence().batch;
    const Strip& place = logits_.strips()[strip];
    const Saved<Real> saved = saved_.of(strip);
    const std::array<Real, kStrip> sinks = sink_weights(shared_, batch, place, saved);
    std::array<Real, kStrip> d_sinks{};
    Real d_bias[kStrip] = {};
    for (int i = 0, lane = strip * kStrip; i < place.lanes(); ++i, ++lane) {
      if (problem_.sinks.given()) d_sinks[i] = -sinks[i] * saved.delta[i];
      d_bias[i] = row_bias_.total(lane, sinks[i], d_sinks[i], d_lse_[lane]);
    }
    if (sums_.d_sinks.given()) sums_.d_sinks.add(batch, place, d_sinks);
    if (!sums_.d_bias.given() || sums_.d_bias.has_keys()) return;
    place.for_each_head([&](int64_t head, int lane) {
      sums_.d_bias.add_rows(link.copy, batch, head, place.queries, {0, 1}, {d_bias + lane, 1});
    });
  }

  SavedRows<Real> saved_;
  typename SavedRows<Real>::Lanes d_lse_{};
  RowBiasSums<Real> row_bias_;
  const Shared<Real>& shared_;
  const Problem& problem_;
  const Kernels<Real>& kernels_;
  const Results& results_;
  const Gradients& gradients_;
  const Sums<Real>& sums_;
  Lookahead lookahead_;
  Logits<Real> logits_;
  typename CapturedGradients<Real>::Worker captured_;
  QueryOperand<Real> d_out_;
  KeyOperand<Real> values_;
  QuerySums<Real> d_q_;
  Rows<Real> d_scores_;
  Rows<Real> derivatives_;
  bool needs_only_words_;
  Words words_;
  KeyAdder<Real> adder_;
  Rows<Real> staging_;
  int32_t reached_ = 0;  // the block is done with the keys before it
  StripSet unread_ = 0;  // of d_out
  StripSet unwritten_ = 0;
};

template <class Real>
class BackwardPass final : public Pass {
 public:
  BackwardPass(const Shared<Real>& shared, const Results& results, const Gradients& gradients, Call& call)
      : captured_(shared.problem, gradients),
        sharing_(captured_.constrain(bias_sharing(shared.problem, gradients.d_bias))),
        blocking_(shared.problem, shared.team, panel_bytes(shared), sharing_.fixed_blocks),
        chains_(shared.problem, sharing_, shared.team),
        sums_{{shared.problem, gradients.d_k, shared.problem.head_dim, chains_.slots(), call},
              {shared.problem, gradients.d_v, shared.problem.value_dim, chains_.slots(), call},
              {shared, gradients.d_bias, chains_.copies(), call},
              {shared, gradients.d_sinks, call}},
        workers_(make_workers<BackwardWorker<Real>>(shared.team, shared, results, gradients, sums_, captured_,
                                                    blocking_.panels(), call)) {
    captured_.take_sums(chains_.copies(), call);
  }

  void run() override {
    sums_.d_bias.clear();
    sums_.d_sinks.clear();
    captured_.clear();
    chains_.run(blocking_,
                [&](int worker, const Link& link, const Turn& turn) { workers_[worker].run(link, turn); });
    sums_.d_bias.finish();
    sums_.d_sinks.finish();
    captured_.finish();
  }

 private:
  // Q and dO both ways round, and dQ.
  static int64_t panel_bytes(const Shared<Real>& shared) {
    const Problem& problem = shared.problem;
    return (2 * (problem.head_dim + problem.value_dim) / shared.kernels.per_word + problem.head_dim) *
           kPanel * int64_t{sizeof(Real)};
  }

  CapturedGradients<Real> captured_;
  Sharing sharing_;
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
