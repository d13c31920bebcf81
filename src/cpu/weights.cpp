// The passes that rebuild the attention weights from lse, for `scores` and its gradient.
#include "cpu/passes.h"
#include "cpu/softmax_ends.h"

namespace heedful::cpu {
namespace {

struct WeightsJob {
  const Results& results;
  View weights;
  Gradients gradients;
};

template <class Real>
class alignas(kCacheLine) WeightsWorker {
 public:
  WeightsWorker(const Shared<Real>& shared, const WeightsJob& job, int panels, Call& call)
      : shared_(shared),
        job_(job),
        logits_(shared, call, panels, Stacked::kNo, &nothing_),
        d_scores_(take_scores<Real>(call)) {}

  void run(const Block& block) {
    logits_.begin(block);
    saved_.load(job_.results, logits_);
    logits_.set_queries(nullptr);
    clear<Real>({deltas_.data(), kStrip}, block.strips);
    clear(d_scores_, kKeyTile);
    logits_.for_each_step([&](std::span<const Tile> tiles) {
      for (const Tile& tile : tiles) {
        logits_.compute(tile);
        for (int s = tile.first_strip; s < tile.end_strip; ++s) weigh(tile, s);
      }
    });
    for (int s = 0; !job_.weights.given() && s < block.strips; ++s) {
      logits_.strips()[s].for_each_lane([&](int lane, int64_t head, int32_t query) {
        *job_.gradients.d_lse.at<Real>(block.sequence.batch, head, block.sequence.q_first_row + query) =
            -deltas_[s * kStrip + lane];
      });
    }
  }

 private:
  void weigh(const Tile& tile, int index) {
    const Strip& strip = logits_.strips()[index];
    const Lines<Real> weights = logits_.lines(logits_.scores(), tile, index);
    const Lines<Real> d_scores = logits_.lines(d_scores_, tile, index);
    if (!job_.weights.given())
      load_weight_gradient(shared_, logits_, job_.gradients.d_out, tile, index, d_scores);
    shared_.kernels.gradient_step(weights, d_scores.data, saved_.of(index), logits_.dropout(tile, index));
    if (job_.weights.given()) {
      logits_.for_each_piece(
          tile, index, logits_.rows_of(weights), [&](int64_t head, Range keys, Rows<Real> rows) {
            store_scaled(shared_.kernels, rows, strip.queries.size(), keys.size(),
                         scores_at(job_.weights, logits_.sequence().batch, head, strip.queries, keys.begin),
                         shared_.problem.dropout.keep_scale);
          });
    } else {
      // With a delta of 0, each line is now a weight times its gradient.
      add_lines(shared_.kernels, d_scores, deltas_.data() + index * kStrip);
    }
  }

  SavedRows<Real> saved_;
  typename SavedRows<Real>::Lanes deltas_;
  const Shared<Real>& shared_;
  const WeightsJob& job_;
  Wanted nothing_{};
  Logits<Real> logits_;
  Rows<Real> d_scores_;
};

template <class Real>
class WeightsPass final : public Pass {
 public:
  WeightsPass(const Shared<Real>& shared, const WeightsJob& job, Call& call)
      : shared_(shared),
        job_(job),
        blocking_(shared.problem, shared.team, int64_t{sizeof(Real)} * shared.problem.head_dim * kPanel),
        numbering_(shared.problem, call),
        workers_(make_workers<WeightsWorker<Real>>(shared.team, shared, job_, blocking_.panels(), call)) {}

  void run() override {
    for_each_block(
        shared_.problem, shared_.team, blocking_, numbering_, [](const Sequence&) { return 1; },
        [&](int worker, const Block& block, const Block*) { workers_[worker].run(block); });
  }

 private:
  const Shared<Real>& shared_;
  WeightsJob job_;
  Blocking blocking_;
  Numbering numbering_;
  std::deque<WeightsWorker<Real>> workers_;
};

}  // namespace

template <class Real>
std::unique_ptr<Pass> weights_pass(const Shared<Real>& shared, const Results& results, const View& weights,
                                   const Gradients& gradients, Call& call) {
  return std::make_unique<WeightsPass<Real>>(shared, WeightsJob{results, weights, gradients}, call);
}

template std::unique_ptr<Pass> weights_pass(const Shared<float>&, const Results&, const View&,
                                            const Gradients&, Call&);
template std::unique_ptr<Pass> weights_pass(const Shared<double>&, const Results&, const View&,
                                            const Gradients&, Call&);

}  // namespace heedful::cpu
