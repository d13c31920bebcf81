#include "cpu/tangents.h"

namespace heedful {
namespace cpu {
namespace {

View or_zeros(const View& tangent, DType dtype) {
  static double zero = 0;  // in any dtype
  return tangent.given() ? tangent : View{&zero, dtype};
}

}  // namespace

template <class Real>
Weights<Real>::Weights(const Shared<Real>& shared, Call& call, int panels, Stacked stacked)
    : Logits<Real>(shared, call, panels, stacked, &nothing_),
      shared_(shared),
      stacked_(stacked),
      derivatives_(take_scores<Real>(call, has_derivatives())),
      curvatures_(take_scores<Real>(call, has_derivatives())),
      kept_(take_scores<Real>(call, shared.problem.dropout.threshold > 0)),
      zeros_(take_scores<Real>(call)),
      spare_(take_scores<Real>(call)) {}

template <class Real>
void Weights<Real>::begin(const Block& block, const Results& results) {
  Logits<Real>::begin(block);
  saved_.load(results, *this);
  this->set_queries(lse_of(0));
  clear(zeros_, kKeyTile);
}

template <class Real>
void Weights<Real>::compute(const Tile& tile) {
  this->multiply(tile);
  static constexpr Real kZeros[kStrip] = {};
  if (kept_.data != nullptr) clear(kept_, tile.slots.size());
  for (int s = tile.first_strip; s < tile.end_strip; ++s) {
    if (has_derivatives()) {
      find_logits_and_derivatives(tile, s);
    } else {
      this->finish(tile, s, nullptr);
    }
    shared_.kernels.gradient_step(this->lines(this->scores(), tile, s), zeros_.data, saved_.of(s), {});
    // Weights of 1 show the mask.
    if (kept_.data != nullptr) {
      shared_.kernels.gradient_step(this->lines(kept_, tile, s), zeros_.data, {kZeros, kZeros, kZeros},
                                    this->dropout(tile, s));
    }
  }
  if (has_derivatives() && shared_.functions.score_mod) clear_derivatives_of_hidden_keys(tile);
}

template <class Real>
void Weights<Real>::find_logits_and_derivatives(const Tile& tile, int strip) {
  const Modifiers& modifiers = shared_.problem.modifiers;
  const Lines<Real> derivatives = this->lines(derivatives_, tile, strip);
  const Lines<Real> curvatures = this->lines(curvatures_, tile, strip);
  const auto for_each = [&](auto visit) {
    for (int line = 0; line < derivatives.count; ++line) {
#pragma omp simd
      for (int lane = 0; lane < kStrip; ++lane) visit(line * derivatives.pitch + lane, line, lane);
    }
  };
  const auto copy_to_curvatures = [&](Operand from) {
    for_each([=](int64_t at, int line, int lane) { curvatures.data[at] = from.line<Real>(line)[lane]; });
  };

  if (modifiers.score_mod == nullptr)
    copy_to_curvatures(as_operand(this->lines(this->scores(), tile, strip)));
  this->finish(tile, strip, derivatives_.data);
  if (modifiers.softcap > 0) {
    // The derivative, 1 - tanh^2, has lost the sign of tanh, so this caps the scores once more.
    if (modifiers.score_mod != nullptr) copy_to_curvatures(this->score_mod().output(kResult));
    Modifiers cap;
    cap.softcap = modifiers.softcap;
    shared_.kernels.modify(curvatures, cap, {}, nullptr);
    for_each([=, inverse = static_cast<Real>(1 / modifiers.softcap)](int64_t at, int, int) {
      curvatures.data[at] = -2 * (curvatures.data[at] * inverse * derivatives.data[at]) * inverse;
    });
  }
  if (!modifiers.score_mod_needs_derivative) return;
  for_each([=, is_capped = modifiers.softcap > 0, first = this->score_mod().output(kDerivative),
            second = this->score_mod().output(kCurvature)](int64_t at, int line, int lane) {
    const Real derivative = first.template line<Real>(line)[lane];
    const Real curvature = second.template line<Real>(line)[lane];
    curvatures.data[at] =
        is_capped ? curvatures.data[at] * derivative * derivative + derivatives.data[at] * curvature
                  : curvature;
    derivatives.data[at] = is_capped ? derivatives.data[at] * derivative : derivative;
  });
}

// A score_mod may make anything of them.
template <class Real>
void Weights<Real>::clear_derivatives_of_hidden_keys(const Tile& tile) const {
  for_each_score(tile, [weights = this->scores().data, derivatives = derivatives_.data,
                        curvatures = curvatures_.data](int64_t at, int) {
    derivatives[at] = weights[at] == 0 ? 0 : derivatives[at];
    curvatures[at] = weights[at] == 0 ? 0 : curvatures[at];
  });
}

template <class Real>
void Weights<Real>::drop(const Tile& tile, Rows<Real> scores) const {
  if (kept_.data == nullptr) return;
  for (int s = tile.first_strip; s < tile.end_strip; ++s)
    this->scale_by(this->lines(scores, tile, s), kept_, tile, s);
}

template <class Real>
void Weights<Real>::load_lanes(const View& view, Lanes& to) const {
  const Sequence& sequence = this->sequence();
  std::fill_n(to.begin(), this->block().strips * kStrip, 0);
  for (int s = 0; view.given() && s < this->block().strips; ++s) {
    this->strips()[s].for_each_lane([&](int lane, int64_t head, int32_t query) {
      if (saved_.of(s).lse[lane] == kInfinity<Real>) return;
      to[s * kStrip + lane] = *view.at<const Real>(sequence.batch, head, sequence.q_first_row + query);
    });
  }
}

template <class Real>
std::array<Real, kStrip> Weights<Real>::sink_weights(int strip) const {
  return cpu::sink_weights(shared_, this->sequence().batch, this->strips()[strip], saved_.of(strip));
}

template <class Real>
std::array<Real, kStrip> Weights<Real>::of_heads(const View& view, int strip) const {
  std::array<Real, kStrip> lanes{};
  if (!view.given()) return lanes;
  this->strips()[strip].for_each_head([&](int64_t head, int lane) {
    std::fill(lanes.begin() + lane, lanes.end(),
              number_at(shared_.kernels, view, this->sequence().batch, head));
  });
  return lanes;
}

template <class Real>
void Weights<Real>::add_rows(const Tile& tile, Rows<Real> scores, Lanes& sums) const {
  for (int s = tile.first_strip; s < tile.end_strip; ++s)
    add_lines(shared_.kernels, this->lines(scores, tile, s), &sums[s * kStrip]);
}

template <class Real>
void Weights<Real>::multiply_both(const Tile& tile, const KeyOperand<Real>& a_keys,
                                  const QueryOperand<Real>& a_queries, const KeyOperand<Real>& b_keys,
                                  const QueryOperand<Real>& b_queries, Rows<Real> to) const {
  const auto scale = static_cast<Real>(shared_.problem.scale);
  a_keys.times(tile.slots, a_queries.transposed(tile.first_strip), tile.lanes(), scale, to);
  b_keys.times(tile.slots, b_queries.transposed(tile.first_strip), tile.lanes(), scale, spare_);
  shared_.kernels.add(spare_, tile.slots.size(), tile.lanes(), to);
}

template <class Real>
void Weights<Real>::add_over_keys(const Tile& tile, Rows<Real> scores, const KeyOperand<Real>& rows,
                                  QuerySums<Real>& sums) const {
  const bool narrows = shared_.kernels.per_word == 2;
  if (narrows) shared_.kernels.load_stacked(as_matrix(scores), tile.slots.size(), tile.lanes(), spare_);
  sums.add(rows, tile, narrows ? spare_ : scores);
}

template <class Real>
Direction<Real>::Direction(Weights<Real>& weights, const Tangents& tangents, Call& call, int panels,
                           Stacked stacked)
    : weights_(weights),
      tangents_(tangents),
      q_(weights.shared().kernels, call, panels, weights.shared().problem.head_dim, stacked),
      k_(weights.shared().kernels, call, weights.shared().problem.head_dim, stacked, weights.wanted()),
      v_(weights.shared().kernels, call, weights.shared().problem.value_dim,
         stacked == Stacked::kYes ? Stacked::kNo : Stacked::kYes, weights.wanted()),
      products_(take_scores<Real>(call)),
      logits_(take_scores<Real>(call)) {
  for (View* view : {&tangents_.q, &tangents_.k, &tangents_.v})
    *view = or_zeros(*view, weights.shared().problem.dtype());
}

template <class Real>
void Direction<Real>::begin(bool centred) {
  weights_.load_lanes(centred ? tangents_.lse : View{}, lse_);
  for (int s = 0; s < weights_.block().strips; ++s)
    q_.load(tangents_.q, weights_.sequence(), s, weights_.strips()[s], weights_.lse_of(s));
}

template <class Real>
void Direction<Real>::load_keys() {
  k_.load(weights_.shared().problem, tangents_.k, weights_);
  v_.load(weights_.shared().problem, tangents_.v, weights_);
}

template <class Real>
void Direction<Real>::compute(const Tile& tile) const {
  weights_.multiply_both(tile, weights_.key_rows(), q_, k_, weights_.queries(), products_);
  const Real* const weights = weights_.scores().data;
  Real* const products = products_.data;
  Real* const logits = logits_.data;
  const Real* terms = products;
  const Kernels<Real>& kernels = weights_.shared().kernels;
  if (weights_.has_derivatives() || tangents_.bias.given()) {
    terms = logits;
    std::copy_n(products, tile.slots.size() * products_.pitch, logits);
    for (int s = tile.first_strip; s < tile.end_strip; ++s) {
      const Lines<Real> lines = weights_.lines(logits_, tile, s);
      if (weights_.has_derivatives()) weights_.apply_derivatives(tile, s, lines);
      if (!tangents_.bias.given()) continue;
      kernels.add_transposed(weights_.read_rows(tangents_.bias, tile, s), kStrip, lines.count,
                             {lines.data, lines.pitch});
    }
  }
  for_each_score(tile, [=, lse = lse_.data()](int64_t at, int lane) {
    const Real logit = terms[at] - lse[lane];
    const Real product = products[at];
    logits[at] = weights[at] == 0 ? 0 : logit;
    products[at] = weights[at] == 0 ? 0 : product;
  });
}

template <class Real>
std::array<Real, kStrip> Direction<Real>::sink_logits(int strip) const {
  std::array<Real, kStrip> logits = weights_.of_heads(tangents_.sinks, strip);
  for (int lane = 0; lane < kStrip; ++lane) logits[lane] -= lse_[strip * kStrip + lane];
  return logits;
}

template class Weights<float>;
template class Weights<double>;
template class Direction<float>;
template class Direction<double>;

}  // namespace cpu

const Derivatives& cpu_derivatives() {
  static constexpr Derivatives kDerivatives{cpu::jvp, cpu::hvp};
  return kDerivatives;
}

}  // namespace heedful
