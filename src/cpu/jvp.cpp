// The derivative of out and lse along one direction, or two. A task keeps a block of queries in the cache
// while the keys pass by, as in the forward pass.
#include <bit>

#include "cpu/instruction_set.h"
#include "cpu/padding.h"
#include "cpu/passes.h"
#include "cpu/tangents.h"

namespace heedful::cpu {
namespace {

struct JvpJob {
  const Results& results;
  std::span<const Tangents> directions;
  const Results& derivative;
};

template <class Real>
class alignas(kCacheLine) JvpWorker {
 public:
  JvpWorker(const Shared<Real>& shared, const JvpJob& job, int panels, Call& call)
      : problem_(shared.problem),
        kernels_(shared.kernels),
        job_(job),
        weights_(shared, call, panels, Stacked::kNo),
        values_(kernels_, call, problem_.value_dim, Stacked::kYes, weights_.wanted()),
        sums_(kernels_, call, panels, problem_.value_dim),
        terms_(take_scores<Real>(call)),
        staging_(take_rows<Real>(call, kStrip, pitch_for(problem_.value_dim))) {
    for (const Tangents& tangents : job.directions)
      directions_.emplace_back(weights_, tangents, call, panels, Stacked::kNo);
  }

  void run(const Block& block) {
    weights_.begin(block, job_.results);
    for (Direction<Real>& direction : directions_) direction.begin(is_second());
    sums_.clear();
    std::fill_n(totals_.begin(), block.strips * kStrip, 0);
    std::fill_n(rounded_totals_.begin(), block.strips * kStrip, 0);
    weights_.for_each_step([&](std::span<const Tile> tiles) {
      values_.load(problem_, problem_.v, weights_);
      for (Direction<Real>& direction : directions_) direction.load_keys();
      for (const Tile& tile : tiles) {
        weights_.compute(tile);
        for (const Direction<Real>& direction : directions_) direction.compute(tile);
        if (is_second()) {
          add_second_order(tile, directions_[0], directions_[1]);
        } else {
          add_terms(tile, weighed(tile, directions_[0].logits()));
          add_values(tile, weights_.scores(), directions_[0].v());
        }
      }
    });
    for (int s = 0; s < block.strips; ++s) finish(s);
  }

 private:
  bool is_second() const { return directions_.size() == 2; }
  // To bf16. Where one key has a row's weight they must still cancel, so out is subtracted by their rounded
  // sum.
  bool rounds_terms() const { return kernels_.per_word == 2; }

  Rows<Real> weighed(const Tile& tile, Rows<Real> scores) const {
    for (int s = tile.first_strip; s < tile.end_strip; ++s) {
      weights_.scale_by(weights_.lines(scores, tile, s), weights_.scores(), tile, s);
    }
    return scores;
  }

  void add_values(const Tile& tile, Rows<Real> scores, const KeyOperand<Real>& values) {
    weights_.drop(tile, scores);
    weights_.add_over_keys(tile, scores, values, sums_);
  }

  // Terms of lse's derivative. Each also weighs its key's value.
  void add_terms(const Tile& tile, Rows<Real> terms) {
    weights_.add_rows(tile, terms, totals_);
    if constexpr (std::is_same_v<Real, float>) {
      if (rounds_terms()) {
        for_each_score(tile, [data = terms.data](int64_t at, int) {
          data[at] = std::bit_cast<float>((std::bit_cast<uint32_t>(data[at]) + 0x8000) & 0xffff0000);
        });
        weights_.add_rows(tile, terms, rounded_totals_);
      }
    }
    add_values(tile, terms, values_);
  }

  void add_second_order(const Tile& tile, const Direction<Real>& a, const Direction<Real>& b) {
    weights_.multiply_both(tile, a.k(), b.q(), b.k(), a.q(), terms_);
    Real* const terms = terms_.data;
    if (weights_.has_derivatives()) {
      for_each_score(tile, [&](int64_t at, int) {
        terms[at] = weights_.derivatives()[at] * terms[at] +
                    weights_.curvatures()[at] * a.products()[at] * b.products()[at];
      });
    }
    for_each_score(tile, [=, weights = weights_.scores().data, first = a.logits().data,
                          second = b.logits().data](int64_t at, int) {
      const Real term = weights[at] * (terms[at] + first[at] * second[at]);
      terms[at] = weights[at] == 0 ? 0 : term;
    });
    add_terms(tile, terms_);
    add_values(tile, weighed(tile, a.logits()), b.v());
    add_values(tile, weighed(tile, b.logits()), a.v());
  }

  void finish(int index) {
    const Sequence& sequence = weights_.sequence();
    const Strip& strip = weights_.strips()[index];
    const int columns = problem_.value_dim;
    std::array<Real, kStrip> sinks = weights_.sink_weights(index);
    for (const Direction<Real>& direction : directions_)
      std::ranges::transform(sinks, direction.sink_logits(index), sinks.begin(), std::multiplies());

    const Rows<Real> out = read_strip(kernels_, job_.results.out, sequence, strip, columns, staging_);
    const Rows<Real> rows = sums_.rows_of(index);
    const auto keep_scale = static_cast<Real>(problem_.dropout.keep_scale);
    strip.for_each_lane([&](int lane, int64_t head, int32_t query) {
      const Real total = totals_[index * kStrip + lane] + sinks[lane];
      *job_.derivative.lse.template at<Real>(sequence.batch, head, sequence.q_first_row + query) = total;
      const Real of_out = rounds_terms() ? rounded_totals_[index * kStrip + lane] + sinks[lane] : total;
      Real* const row = from_row(rows, lane).data;
      for (int c = 0; c < columns; ++c) row[c] = keep_scale * row[c] - of_out * from_row(out, lane).data[c];
    });
    for_each_matrix(job_.derivative.out, sequence, strip, [&](const Matrix& to, int lane) {
      store_scaled(kernels_, from_row(rows, lane), strip.queries.size(), columns, to);
    });
  }

  typename Weights<Real>::Lanes totals_, rounded_totals_;
  const Problem& problem_;
  const Kernels<Real>& kernels_;
  const JvpJob& job_;
  Weights<Real> weights_;
  std::deque<Direction<Real>> directions_;
  KeyOperand<Real> values_;
  QuerySums<Real> sums_;
  Rows<Real> terms_, staging_;
};

}  // namespace

void jvp(const Problem& problem, const Results& results, std::span<const Tangents> directions,
         const Results& derivative, Call& call) {
  with_kernels(problem, [&]<class Real>(const Kernels<Real>& kernels) {
    SharedByDerivatives<Real> shared(problem, kernels, call);
    const JvpJob job{results, directions, derivative};
    const int64_t panel_columns = (1 + std::ssize(directions)) * problem.head_dim + problem.value_dim;
    const Blocking blocking(problem, shared.team, panel_columns * kPanel * int64_t{sizeof(Real)});
    Numbering numbering(problem, call);
    auto workers = make_workers<JvpWorker<Real>>(shared.team, shared, job, blocking.panels(), call);
    if (!call.runs()) return;
    fill_query_padding(shared.team, problem, {{derivative.out, problem.value_dim}, {derivative.lse}});
    shared.summarise();
    for_each_block(
        problem, shared.team, blocking, numbering, [](const Sequence&) { return 1; },
        [&](int worker, const Block& block, const Block*) { workers[worker].run(block); });
    shared.functions.refuse_stray_index();
  });
}

}  // namespace heedful::cpu
