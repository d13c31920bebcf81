// The derivative of the backward pass along one direction. It has that pass's schedule (see chains.h).
#include "cpu/instruction_set.h"
#include "cpu/key_sums.h"
#include "cpu/option_gradients.h"
#include "cpu/padding.h"
#include "cpu/passes.h"
#include "cpu/tangents.h"

namespace heedful::cpu {
namespace {

template <class Real>
struct HvpJob {
  const Results& results;
  const Tangents& tangents;
  const Gradients& gradients;
  KeySums<Real> d_k, d_v;
  BiasGradient<Real> d_bias;
  SinkGradient<Real> d_sinks;
};

// A name with "moved" in it is a derivative along the direction.
template <class Real>
class alignas(kCacheLine) HvpWorker {
 public:
  HvpWorker(const Shared<Real>& shared, const HvpJob<Real>& job, int panels, Call& call)
      : problem_(shared.problem),
        kernels_(shared.kernels),
        job_(job),
        weights_(shared, call, panels, Stacked::kYes),
        direction_(weights_, job.tangents, call, panels, Stacked::kYes),
        d_out_(kernels_, call, panels, problem_.value_dim, Stacked::kYes),
        values_(kernels_, call, problem_.value_dim, Stacked::kNo, weights_.wanted()),
        d_q_(kernels_, call, panels, problem_.head_dim),
        adder_(weights_, shared, call, weights_.wanted()),
        d_scores_(take_scores<Real>(call)),
        moved_(take_scores<Real>(call)),
        staging_(take_rows<Real>(call, int64_t{2} * kStrip,
                                 pitch_for(greater(problem_.head_dim, problem_.value_dim)))) {}

  void run(const Link& link, const Turn& turn) {
    begin(link.block);
    weights_.for_each_step([&](std::span<const Tile> tiles) {
      load_keys();
      advance_to(link, turn, weights_.list().hull_of(weights_.present()).end, tiles);
    });
    advance_to(link, turn, link.block.sequence.kv_length, {});
    for (int s = 0; job_.gradients.d_q.given() && s < link.block.strips; ++s)
      d_q_.store(weights_, s, problem_.scale, job_.gradients.d_q);
    if (!problem_.sinks.given()) return;
    turn.wait_for(Turn::kEnd);
    for (int s = link.block.strips - 1; s >= 0; --s) add_row_sums(link, s);
  }

 private:
  using Lanes = typename Weights<Real>::Lanes;

  void begin(const Block& block) {
    weights_.begin(block, job_.results);
    direction_.begin(true);
    d_q_.clear();
    reached_ = block.sequence.kv_start;
    for (int s = 0; s < block.strips; ++s) load_d_out(s);
    if (problem_.precise_gradients) sum_deltas();
    Lanes d_lse;
    weights_.load_lanes(job_.gradients.d_lse, d_lse);
    for (int lane = 0; lane < block.strips * kStrip; ++lane) deltas_[lane] -= d_lse[lane];
  }

  // The deltas take dO as the products will see it.
  void load_d_out(int index) {
    const Sequence& sequence = weights_.sequence();
    const Strip& strip = weights_.strips()[index];
    const int columns = problem_.value_dim;
    Rows<Real> d_out = d_out_.load(job_.gradients.d_out, sequence, index, strip, weights_.lse_of(index));
    if (kernels_.per_word == 2)
      d_out = read_strip(kernels_, as_bfloat16(d_out), strip.lanes(), columns, staging_);
    const auto dot_with = [&](const View& view, Lanes& to) {
      kernels_.row_dots(d_out,
                        read_strip(kernels_, view, sequence, strip, columns, from_row(staging_, kStrip)),
                        columns, &to[index * kStrip]);
    };
    dot_with(job_.results.out, deltas_);
    dot_with(job_.tangents.out, moved_deltas_);
  }

  // For precise_gradients. With deltas of 0, each row of dS sums to its delta.
  void sum_deltas() {
    Lanes sums{};
    Lanes moved_sums{};
    deltas_ = moved_deltas_ = sums;
    weights_.for_each_step([&](std::span<const Tile> tiles) {
      load_keys();
      for (const Tile& tile : tiles) {
        find_logit_gradients(tile);
        weights_.add_rows(tile, d_scores_, sums);
        weights_.add_rows(tile, moved_, moved_sums);
      }
    });
    deltas_ = sums;
    moved_deltas_ = moved_sums;
  }

  void load_keys() {
    values_.load(problem_, problem_.v, weights_);
    direction_.load_keys();
  }

  void advance_to(const Link& link, const Turn& turn, int32_t end, std::span<const Tile> tiles) {
    const Range keys = {std::exchange(reached_, end), end};
    turn.wait_for(end);
    job_.d_k.open(link, keys);
    job_.d_v.open(link, keys);
    for (const Tile& tile : tiles) differentiate(link, tile);
    job_.d_k.close(kernels_, link, keys, problem_.scale);
    job_.d_v.close(kernels_, link, keys, problem_.dropout.keep_scale);
    turn.pass(end);
  }

  // Fills d_scores_ and moved_, and leaves the moved weights in the direction's logits.
  void find_logit_gradients(const Tile& tile) {
    weights_.compute(tile);
    direction_.compute(tile);
    const auto d_weights = [&](const KeyOperand<Real>& values, Rows<Real> to) {
      values.times(tile.slots, d_out_.transposed(tile.first_strip), tile.lanes(),
                   static_cast<Real>(problem_.dropout.keep_scale), to);
      weights_.drop(tile, to);
    };
    d_weights(values_, d_scores_);
    d_weights(direction_.v(), moved_);
    for_each_score(tile, [weights = weights_.scores().data, logits = direction_.logits().data,
                          d_scores = d_scores_.data, moved = moved_.data, deltas = deltas_.data(),
                          moved_deltas = moved_deltas_.data()](int64_t at, int lane) {
      const Real d_score = weights[at] * (d_scores[at] - deltas[lane]);
      moved[at] = logits[at] * d_score + weights[at] * (moved[at] - moved_deltas[lane]);
      logits[at] *= weights[at];
      d_scores[at] = d_score;
    });
  }

  void differentiate(const Link& link, const Tile& tile) {
    find_logit_gradients(tile);
    if (job_.d_bias.given() && job_.d_bias.has_keys()) {
      for (int s = tile.end_strip - 1; s >= tile.first_strip; --s)
        job_.d_bias.add(link.copy, weights_, tile, s, weights_.lines(moved_, tile, s));
    }
    if (weights_.has_derivatives()) {
      for_each_score(tile, [&, d_scores = d_scores_.data, moved = moved_.data](int64_t at, int) {
        moved[at] = weights_.derivatives()[at] * moved[at] +
                    weights_.curvatures()[at] * direction_.products()[at] * d_scores[at];
        d_scores[at] *= weights_.derivatives()[at];
      });
    }
    if (job_.gradients.d_v.given()) {
      weights_.drop(tile, direction_.logits());
      adder_.add(link, tile, direction_.logits(), d_out_, job_.d_v);
    }
    if (job_.gradients.d_k.given()) {
      adder_.add(link, tile, moved_, weights_.queries(), job_.d_k);
      adder_.add(link, tile, d_scores_, direction_.q(), job_.d_k);
    }
    if (job_.gradients.d_q.given()) {
      weights_.add_over_keys(tile, moved_, weights_.key_rows(), d_q_);
      weights_.add_over_keys(tile, d_scores_, direction_.k(), d_q_);
    }
  }

  // A row's gradients of its logits and its sink add up to d_lse, which does not move.
  void add_row_sums(const Link& link, int index) {
    const BatchIndex batch = weights_.sequence().batch;
    const Strip& strip = weights_.strips()[index];
    const std::array<Real, kStrip> sinks = weights_.sink_weights(index);
    const std::array<Real, kStrip> logits = direction_.sink_logits(index);
    std::array<Real, kStrip> d_sinks{};
    std::array<Real, kStrip> d_bias{};
    for (int i = 0, lane = index * kStrip; i < strip.lanes(); ++i, ++lane) {
      d_bias[i] = sinks[i] * (logits[i] * deltas_[lane] + moved_deltas_[lane]);
      d_sinks[i] = -d_bias[i];
    }
    if (job_.d_sinks.given()) job_.d_sinks.add(batch, strip, d_sinks);
    if (!job_.d_bias.given() || job_.d_bias.has_keys()) return;
    strip.for_each_head([&](int64_t head, int lane) {
      job_.d_bias.add_rows(link.copy, batch, head, strip.queries, {0, 1}, {&d_bias[lane], 1});
    });
  }

  Lanes deltas_, moved_deltas_;
  const Problem& problem_;
  const Kernels<Real>& kernels_;
  const HvpJob<Real>& job_;
  Weights<Real> weights_;
  Direction<Real> direction_;
  QueryOperand<Real> d_out_;
  KeyOperand<Real> values_;
  QuerySums<Real> d_q_;
  KeyAdder<Real> adder_;
  Rows<Real> d_scores_, moved_, staging_;
  int32_t reached_ = 0;  // the block is done with the keys before it
};

}  // namespace

void hvp(const Problem& problem, const Results& results, const Tangents& tangents, const Gradients& gradients,
         Call& call) {
  with_kernels(problem, [&]<class Real>(const Kernels<Real>& kernels) {
    SharedByDerivatives<Real> shared(problem, kernels, call);
    // q, its tangent and dO both ways round, and dQ.
    const int64_t panel_columns = 5 * problem.head_dim + 2 * problem.value_dim;
    const Blocking blocking(problem, shared.team, panel_columns * kPanel * int64_t{sizeof(Real)});
    const Chains chains(problem, bias_sharing(problem, gradients.d_bias), shared.team);
    const HvpJob<Real> job{results,
                           tangents,
                           gradients,
                           {problem, gradients.d_k, problem.head_dim, chains.slots(), call},
                           {problem, gradients.d_v, problem.value_dim, chains.slots(), call},
                           {shared, gradients.d_bias, chains.copies(), call},
                           {shared, gradients.d_sinks, call}};
    auto workers = make_workers<HvpWorker<Real>>(shared.team, shared, job, blocking.panels(), call);
    if (!call.runs()) return;
    fill_query_padding(shared.team, problem, {{gradients.d_q, problem.head_dim}});
    fill_key_padding(shared.team, problem,
                     {{gradients.d_k, problem.head_dim}, {gradients.d_v, problem.value_dim}});
    shared.summarise();
    job.d_bias.clear();
    job.d_sinks.clear();
    chains.run(blocking,
               [&](int worker, const Link& link, const Turn& turn) { workers[worker].run(link, turn); });
    job.d_bias.finish();
    job.d_sinks.finish();
    shared.functions.refuse_stray_index();
  });
}

}  // namespace heedful::cpu
