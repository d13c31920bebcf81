// What the passes for derivatives share: a tile's weights, and the tangent of its logits.
// docs/derivatives.md has the formulas.
#pragma once

#include "core/derivative_call.h"
#include "cpu/softmax_ends.h"

namespace heedful::cpu {

void jvp(const Problem& problem, const Results& results, std::span<const Tangents> directions,
         const Results& derivative, Call& call);
void hvp(const Problem& problem, const Results& results, const Tangents& tangents, const Gradients& gradients,
         Call& call);

// Calls visit(place in a buffer like the scores, the query's lane in the block) for a tile's scores.
template <class Visit>
void for_each_score(const Tile& tile, Visit visit) {
  const int lanes = tile.lanes();
  const int first = tile.first_strip * kStrip;
  for (int line = 0; line < tile.slots.size(); ++line) {
#pragma omp simd
    for (int lane = 0; lane < lanes; ++lane) visit(line * pitch_for(kPanel) + lane, first + lane);
  }
}

// The outputs of score_mod in these passes, after the one that replaces the scores.
enum DerivativeOutput : uint8_t { kResult = 1, kDerivative, kCurvature };

template <class Real>
struct SharedByDerivatives : Shared<Real> {
  SharedByDerivatives(const Problem& problem, const Kernels<Real>& kernels, Call& call)
      : Shared<Real>(problem, kernels, call) {
    const Function* function = problem.modifiers.score_mod;
    if (function == nullptr || !problem.modifiers.need_derivative()) return;
    this->functions.score_mod.emplace(
        *function, problem, std::vector{function->result, function->derivative, function->curvature});
  }
};

// A block's weights, rebuilt tile by tile from lse, and the factors that their derivatives meet.
template <class Real>
class Weights : public Logits<Real> {
 public:
  using Lanes = typename SavedRows<Real>::Lanes;

  Weights(const Shared<Real>& shared, Call& call, int panels, Stacked stacked);

  void begin(const Block& block, const Results& results);
  // Fills scores() with the weights before dropout, and if has_derivatives(), derivatives() and curvatures().
  void compute(const Tile& tile);
  // Zeroes what dropout drops.
  void drop(const Tile& tile, Rows<Real> scores) const;

  bool has_derivatives() const { return shared_.problem.modifiers.need_derivative(); }
  // Multiplies one strip's lines by their derivatives.
  void apply_derivatives(const Tile& tile, int strip, Lines<Real> lines) const {
    this->scale_by(lines, derivatives_, tile, strip);
  }
  // The first and second derivative of a logit by its scaled product.
  const Real* derivatives() const { return derivatives_.data; }
  const Real* curvatures() const { return curvatures_.data; }

  const Shared<Real>& shared() const { return shared_; }
  const SavedRows<Real>& saved() const { return saved_; }
  Wanted* wanted() { return &nothing_; }
  // Of the rows that see a key; a stacked operand is cleared in the others.
  const Real* lse_of(int strip) const { return stacked_ == Stacked::kYes ? saved_.of(strip).lse : nullptr; }

  // A tensor like lse, with 0 for rows that see nothing. It may be absent.
  void load_lanes(const View& view, Lanes& to) const;
  // The sink's weight, and a tensor like the sinks, for each lane of a strip.
  std::array<Real, kStrip> sink_weights(int strip) const;
  std::array<Real, kStrip> of_heads(const View& view, int strip) const;

  // sums[lane] += the tile's scores.
  void add_rows(const Tile& tile, Rows<Real> scores, Lanes& sums) const;
  // to = scale * (a_keys a_queries + b_keys b_queries)
  void multiply_both(const Tile& tile, const KeyOperand<Real>& a_keys, const QueryOperand<Real>& a_queries,
                     const KeyOperand<Real>& b_keys, const QueryOperand<Real>& b_queries,
                     Rows<Real> to) const;
  // sums += the keys' rows, weighed by the scores.
  void add_over_keys(const Tile& tile, Rows<Real> scores, const KeyOperand<Real>& rows,
                     QuerySums<Real>& sums) const;

 private:
  void find_logits_and_derivatives(const Tile& tile, int strip);
  void clear_derivatives_of_hidden_keys(const Tile& tile) const;

  SavedRows<Real> saved_;
  Wanted nothing_{};
  const Shared<Real>& shared_;
  Stacked stacked_;
  Rows<Real> derivatives_, curvatures_, kept_, zeros_, spare_;
};

// A worker's operands of one direction.
template <class Real>
class Direction {
 public:
  // `stacked` is for q and k. Values are summed over the keys where those are not.
  Direction(Weights<Real>& weights, const Tangents& tangents, Call& call, int panels, Stacked stacked);

  // `centred`: logits() will be less the tangent of lse, and so that of the weights' logarithm.
  void begin(bool centred);
  void load_keys();
  // After the weights. Fills products(), which are scaled, and logits(). Both are 0 where the weight is.
  void compute(const Tile& tile) const;

  const Real* products() const { return products_.data; }
  Rows<Real> logits() const { return logits_; }
  // The same as logits(), for the sink.
  std::array<Real, kStrip> sink_logits(int strip) const;

  const QueryOperand<Real>& q() const { return q_; }
  const KeyOperand<Real>& k() const { return k_; }
  const KeyOperand<Real>& v() const { return v_; }

 private:
  typename Weights<Real>::Lanes lse_;
  const Weights<Real>& weights_;
  Tangents tangents_;
  QueryOperand<Real> q_;
  KeyOperand<Real> k_, v_;
  Rows<Real> products_, logits_;
};

}  // namespace heedful::cpu
