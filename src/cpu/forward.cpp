// The forward pass. A task keeps a block of queries and their outputs in the cache while the keys pass by.
#include <algorithm>

#include "cpu/key_splits.h"
#include "cpu/passes.h"
#include "cpu/softmax_ends.h"

namespace heedful::cpu {
namespace {

template <class Real>
class alignas(kCacheLine) ForwardWorker {
 public:
  ForwardWorker(const Shared<Real>& shared, const Results& results, KeySplits<Real>& splits, int panels,
                Call& call)
      : shared_(shared),
        results_(results),
        splits_(splits),
        value_dim_(shared.problem.value_dim),
        lookahead_(shared.problem,
                   {{},
                    {{{shared.problem.q, shared.problem.head_dim}}},
                    {{{results.out, value_dim_}, {results.lse, 1}, {results.lse_residual, 1}}},
                    {}},
                   ceil_div(shared.problem.head_dim + value_dim_, shared.kernels.per_word)),
        logits_(shared, call, panels, Stacked::kNo, lookahead_.wanted()),
        values_(shared.kernels, call, value_dim_, Stacked::kYes, lookahead_.wanted()),
        out_(shared.kernels, call, panels, value_dim_) {}

  void run(const Block& block, const Block* upcoming) {
    logits_.begin(block);
    lookahead_.begin(logits_, upcoming);
    logits_.set_queries(nullptr);
    out_.clear();
    out_scale_ = static_cast<Real>(out_scale(shared_.problem, block.sequence.batch, block.kv_head));
    for (int s = 0; s < block.strips; ++s) start(s);
    unwritten_ = logits_.all_strips();
    walk(!shared_.faint_floor && block.pieces == 1);
    if (shared_.faint_floor) redo_faint_strips();
    if (block.pieces > 1 && !merge_pieces(block)) return;
    for_each_strip(unwritten_, [&](int s) { finish(s); });
  }

 private:
  Running<Real> running(size_t strip) {
    return {&maximum_[strip * kStrip], &sum_[strip * kStrip], &rescale_[strip * kStrip]};
  }

  void start(int index) {
    std::fill_n(running(index).maximum, kStrip, -kInfinity<Real>);
    std::fill_n(running(index).sum, kStrip, 0);
  }

  void walk(bool is_final) {
    logits_.for_each_step([&](std::span<const Tile> tiles) {
      if (value_dim_ > 0) values_.load(shared_.problem, shared_.problem.v, logits_);
      lookahead_.for_each_tile(
          tiles, [](int64_t) {},
          [&](const Tile& tile) {
            attend(tile);
            if (is_final)
              for_each_strip(take_from(unwritten_, tile.strips() & logits_.ended()),
                             [&](int s) { finish(s); });
          });
    });
  }

  // A row that has met no key but faint ones must weigh them all.
  void redo_faint_strips() {
    for (int s = 0; s < logits_.block().strips; ++s) {
      if (logits_.needs_faint(s, running(s).maximum)) {
        logits_.keep_faint(s);
        out_.clear(s);
        start(s);
      } else {
        logits_.leave_out(s);
      }
    }
    walk(false);
  }

  // False unless this was the last piece to end.
  bool merge_pieces(const Block& block) {
    const auto totals = [&](int s) {
      return StripTotals<Real>{running(s).maximum, running(s).sum, out_.of(s)};
    };
    for (int s = 0; s < block.strips; ++s) splits_.keep(block, s, totals(s));
    if (!splits_.is_last(block)) return false;
    for (int s = 0; s < block.strips; ++s) splits_.merge(block, s, totals(s));
    return true;
  }

  void attend(const Tile& tile) {
    logits_.compute(tile);
    for (int s = tile.first_strip; s < tile.end_strip; ++s) {
      shared_.kernels.softmax_step(logits_.lines(logits_.scores(), tile, s), running(s),
                                   logits_.dropout(tile, s));
    }
    if (value_dim_ == 0) return;
    out_.add(values_, tile, logits_.scores(), running(tile.first_strip).rescale);
  }

  void finish(int index) {
    const Sequence& sequence = logits_.sequence();
    const Strip& strip = logits_.strips()[index];
    const int64_t row = sequence.q_first_row + strip.queries.begin;
    const int rows = strip.queries.size();
    const Running<Real> totals = running(index);
    const bool by_rows = shared_.problem.sinks.given() || results_.max_logits.given();
    Real factors[kStrip], scales[kStrip];
    if (by_rows) {
      strip.for_each_head([&](int64_t head, int lane) {
        const RowEnds<Real> ends(results_, sequence.batch, head, sink_of(shared_, sequence.batch, head));
        ends.add_sinks(row, rows, {totals.maximum + lane, totals.sum + lane, nullptr}, factors + lane);
      });
    }
    shared_.kernels.softmax_end(totals.maximum, totals.sum, out_scale_, scales);
    for (int lane = 0; by_rows && lane < strip.lanes(); ++lane) scales[lane] *= factors[lane];
    strip.for_each_head([&](int64_t head, int lane) {
      if (results_.lse.given())
        RowNumbers<Real>(results_.lse, sequence.batch, head).write(row, rows, totals.maximum + lane);
      if (results_.lse_residual.given())
        RowNumbers<Real>(results_.lse_residual, sequence.batch, head).write(row, rows, totals.sum + lane);
    });
    if (value_dim_ > 0) out_.store(logits_, index, scales, results_.out);
  }

  typename SavedRows<Real>::Lanes maximum_, sum_, rescale_;
  const Shared<Real>& shared_;
  const Results& results_;
  KeySplits<Real>& splits_;
  int value_dim_;
  Real out_scale_ = 1;
  StripSet unwritten_ = 0;
  Lookahead lookahead_;
  Logits<Real> logits_;
  KeyOperand<Real> values_;
  QuerySums<Real> out_;
};

template <class Real>
class ForwardPass final : public Pass {
 public:
  ForwardPass(const Shared<Real>& shared, const Results& results, int fewest, Call& call)
      : shared_(shared),
        fewest_(fewest),
        blocking_(shared.problem, shared.team, panel_bytes(shared)),
        numbering_(shared.problem, call),
        // Training has queries enough.
        splits_(shared.problem, !shared.problem.batch_invariant && !results.lse_residual.given(), call),
        workers_(make_workers<ForwardWorker<Real>>(shared.team, shared, results, splits_, blocking_.panels(),
                                                   call)) {}

  void run() override {
    splits_.plan(fewest_);
    const auto pieces_of = [&](const Sequence& sequence) {
      return sequence.q_length > fewest_ ? splits_.pieces_of(sequence) : 0;
    };
    for_each_block(shared_.problem, shared_.team, blocking_, numbering_, pieces_of,
                   [&](int worker, const Block& block, const Block* upcoming) {
                     workers_[worker].run(block, upcoming);
                   });
  }

 private:
  // Q and the output.
  static int64_t panel_bytes(const Shared<Real>& shared) {
    return (ceil_div(shared.problem.head_dim, shared.kernels.per_word) + shared.problem.value_dim) * kPanel *
           int64_t{sizeof(Real)};
  }

  const Shared<Real>& shared_;
  int fewest_;
  Blocking blocking_;
  Numbering numbering_;
  KeySplits<Real> splits_;
  std::deque<ForwardWorker<Real>> workers_;
};

}  // namespace

template <class Real>
std::unique_ptr<Pass> forward_pass(const Shared<Real>& shared, const Results& results, int fewest,
                                   Call& call) {
  return std::make_unique<ForwardPass<Real>>(shared, results, fewest, call);
}

template std::unique_ptr<Pass> forward_pass(const Shared<float>&, const Results&, int, Call&);
template std::unique_ptr<Pass> forward_pass(const Shared<double>&, const Results&, int, Call&);

}  // namespace heedful::cpu
