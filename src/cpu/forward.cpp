// The forward pass. A task keeps a block of queries and their outputs in the cache while the keys pass by.
#include <algorithm>

#include "cpu/passes.h"
#include "cpu/softmax_ends.h"

namespace heedful::cpu {
namespace {

template <class Real>
class alignas(kCacheLine) ForwardWorker {
 public:
  ForwardWorker(const Shared<Real>& shared, const Results& results, int panels, Call& call)
      : shared_(shared),
        results_(results),
        value_dim_(shared.problem.value_dim),
        lookahead_(shared.problem,
                   {{{{shared.problem.q, shared.problem.head_dim}}}, {results.out, value_dim_}, {}}),
        logits_(shared, call, panels, Stacked::kNo, lookahead_.wanted()),
        values_(shared.kernels, call, value_dim_, Stacked::kYes, lookahead_.wanted()),
        out_(call, panels, value_dim_),
        staging_(take_rows<Real>(call, kStrip, pitch_for(value_dim_))) {}

  void run(const Block& block, const Block* upcoming) {
    lookahead_.begin(block, upcoming);
    logits_.begin(block);
    logits_.load_queries(nullptr);
    out_.clear(block.strips);
    for (int s = 0; s < block.strips; ++s) {
      const RowTotal<Real> start = starting_total(shared_, block.sequence.batch, logits_.strips()[s].head);
      std::fill_n(running(s).maximum, kStrip, start.maximum);
      std::fill_n(running(s).sum, kStrip, start.sum);
    }
    for_each_key_tile(logits_.keys(), kKeyTile, [&](Range keys) {
      const std::span<const Tile> tiles = logits_.plan(keys);
      if (tiles.empty()) return;
      lookahead_.step(keys, logits_.keys().end);
      if (value_dim_ > 0) logits_.load_like_keys(shared_.problem.v, values_);
      for (size_t i = 0; i < tiles.size(); ++i) {
        lookahead_.add_bias(tiles.subspan(i + 1));
        attend(tiles[i]);
      }
    });
    for (int s = 0; s < block.strips; ++s) finish(s);
  }

 private:
  Running<Real> running(size_t strip) {
    return {&maximum_[strip * kStrip], &sum_[strip * kStrip], &rescale_[strip * kStrip]};
  }

  void attend(const Tile& tile) {
    logits_.compute(tile);
    for (int s = tile.first_strip; s < tile.end_strip; ++s) {
      shared_.kernels.softmax_step(logits_.lines(logits_.scores(), tile, s), running(s),
                                   logits_.dropout(tile, s));
    }
    if (value_dim_ == 0) return;
    values_.transposed_times(tile.keys, logits_.scores(), tile.lanes(), running(tile.first_strip).rescale,
                             out_.from(tile.first_strip));
  }

  void finish(int index) {
    const Sequence& sequence = logits_.sequence();
    const Strip& strip = logits_.strips()[index];
    const int64_t row = sequence.q_first_row + strip.queries.begin;
    const auto keep_scale = static_cast<Real>(shared_.problem.dropout.keep_scale);
    const Running<Real> totals = running(index);
    Real scales[kStrip];
    for (int i = 0; i < strip.queries.size(); ++i) {
      scales[i] = keep_scale * finish_row<Real>(results_, sequence.batch, strip.head, row + i,
                                                {totals.maximum[i], totals.sum[i]});
    }
    if (value_dim_ == 0) return;
    shared_.kernels.transpose(out_.from(index), value_dim_, kStrip, staging_);
    shared_.kernels.store(staging_, strip.queries.size(), value_dim_, scales, 1,
                          matrix_at(results_.out, sequence.batch, strip.head, row));
  }

  typename SavedRows<Real>::Lanes maximum_, sum_, rescale_;
  const Shared<Real>& shared_;
  const Results& results_;
  int value_dim_;
  Lookahead lookahead_;
  Logits<Real> logits_;
  KeyOperand<Real> values_;
  Transposed<Real> out_;
  Rows<Real> staging_;
};

template <class Real>
class ForwardPass final : public Pass {
 public:
  ForwardPass(const Shared<Real>& shared, const Results& results, int fewest, Call& call)
      : shared_(shared),
        fewest_(fewest),
        blocking_(shared.problem, shared.team, panel_bytes(shared)),
        numbering_(shared.problem, call),
        workers_(make_workers<ForwardWorker<Real>>(shared.team, shared, results, blocking_.panels(), call)) {}

  void run() override {
    for_each_block(shared_.problem, shared_.team, blocking_, numbering_, fewest_,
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
