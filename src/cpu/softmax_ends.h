// How a row's softmax ends and is rebuilt.
#pragma once

#include <algorithm>
#include <array>
#include <cmath>

#include "core/lse.h"
#include "cpu/logits.h"

namespace heedful::cpu {

template <class Real>
struct RowTotal {
  Real maximum = -kInfinity<Real>;
  Real sum = 0;
};

template <class Real>
Real sink_of(const Shared<Real>& shared, BatchIndex batch, int64_t head) {
  return shared.problem.sinks.given() ? number_at(shared.kernels, shared.problem.sinks, batch, head)
                                      : -kInfinity<Real>;
}

// One head's numbers in a tensor like lse, which may be absent.
template <class Real>
struct RowNumbers {
  RowNumbers(const View& view, BatchIndex batch, int64_t head)
      : first(view.given() ? view.at<Real>(batch, head) : nullptr), stride(view.row) {}

  bool given() const { return first != nullptr; }
  Real& operator[](int64_t row) const { return first[row * stride]; }

  // A constant size makes a whole strip a few moves.
  void read(int64_t row, int count, std::remove_const_t<Real>* to) const {
    if (stride == 1 && count == kStrip) return void(std::memcpy(to, first + row, kStrip * sizeof(Real)));
    for (int i = 0; i < count; ++i) to[i] = (*this)[row + i];
  }
  void write(int64_t row, int count, const Real* from) const {
    if (stride == 1 && count == kStrip) return void(std::memcpy(first + row, from, kStrip * sizeof(Real)));
    for (int i = 0; i < count; ++i) (*this)[row + i] = from[i];
  }

  Real* first;
  int64_t stride;
};

// The end of the softmax, for one head's rows.
template <class Real>
class RowEnds {
 public:
  RowEnds(const Results& results, BatchIndex batch, int64_t head, Real sink = -kInfinity<Real>)
      : lse_(results.lse, batch, head),
        residual_(results.lse_residual, batch, head),
        max_logits_(results.max_logits, batch, head),
        sink_(sink) {}

  // Takes the total over the keys. Writes the row's lse and largest logit, and returns the factor that
  // normalises its weights.
  Real finish(int64_t row, RowTotal<Real> total) const {
    const Real rescale = add_sink(row, total);
    if (lse_.given() || residual_.given()) {
      const SplitLse<Real> split = split_lse(total.maximum, total.sum == 0 ? 0 : std::log(total.sum));
      if (lse_.given()) lse_[row] = split.lse;
      if (residual_.given()) residual_[row] = split.residual;
    }
    return total.sum == 0 ? 0 : rescale / total.sum;
  }

  // The first part of that for some rows, where softmax_end does the rest. `factors` gets what the sink did
  // to the weights.
  void add_sinks(int64_t first, int rows, Running<Real> totals, Real* factors) const {
    for (int i = 0; i < rows; ++i) {
      RowTotal<Real> total{totals.maximum[i], totals.sum[i]};
      factors[i] = add_sink(first + i, total);
      totals.maximum[i] = total.maximum;
      totals.sum[i] = total.sum;
    }
  }

 private:
  // Writes the largest logit first. Returns what the sink did to the weights.
  Real add_sink(int64_t row, RowTotal<Real>& total) const {
    if (max_logits_.given()) {
      // The maximum may have passed over a NaN.
      const bool has_nan = std::isnan(total.sum) && total.maximum != kInfinity<Real>;
      max_logits_[row] = has_nan ? total.sum : total.maximum;
    }
    if (sink_ == -kInfinity<Real>) return 1;
    const Real maximum = greater(total.maximum, sink_);
    const Real rescale = std::exp(total.maximum - maximum);
    total = {maximum, total.sum * rescale + std::exp(sink_ - maximum)};
    return rescale;
  }

  RowNumbers<Real> lse_, residual_, max_logits_;
  Real sink_;
};

// What rebuilds the weights of a block, and their gradients.
template <class Real>
struct SavedRows {
  using Lanes = std::array<Real, size_t{kMostStrips + 1} * kStrip>;  // a strip may be read from any lane on
  Lanes lse, residual, delta;

  // Leaves the deltas at 0, and has the walk keep the faint keys that have weight.
  void load(const Results& results, Logits<Real>& logits) {
    const Sequence& sequence = logits.sequence();
    const size_t lanes = logits.strips().size() * kStrip;
    std::fill_n(lse.begin(), lanes, kInfinity<Real>);
    std::fill_n(residual.begin(), lanes, 0);
    std::fill_n(delta.begin(), lanes, 0);
    for (int s = 0; s < logits.block().strips; ++s) {
      const Strip& strip = logits.strips()[s];
      const int64_t row = sequence.q_first_row + strip.queries.begin;
      strip.for_each_head([&](int64_t head, int first) {
        RowNumbers<const Real>(results.lse, sequence.batch, head)
            .read(row, strip.queries.size(), &lse[s * kStrip + first]);
        if (!results.lse_residual.given()) return;
        RowNumbers<const Real>(results.lse_residual, sequence.batch, head)
            .read(row, strip.queries.size(), &residual[s * kStrip + first]);
      });
    }
    for (size_t lane = 0; lane < lanes; ++lane) {
      if (lse[lane] != -kInfinity<Real>) continue;
      lse[lane] = kInfinity<Real>;
      residual[lane] = 0;
    }
    for (int s = 0; s < logits.block().strips; ++s) {
      if (logits.needs_faint(s, of(s).lse)) logits.keep_faint(s);
    }
  }

  Saved<Real> of(size_t strip) const {
    return {&lse[strip * kStrip], &residual[strip * kStrip], &delta[strip * kStrip]};
  }
};

// sums[lane] += each line's lane.
template <class Real>
void add_lines(const Kernels<Real>& kernels, Lines<Real> lines, Real* sums) {
  Real tile[kStrip] = {};
  kernels.add({lines.data, lines.pitch}, lines.count, kStrip, {tile, 0});
  kernels.add({tile, 0}, 1, kStrip, {sums, 0});
}

// The sink's weight in each of a strip's rows; 0 without one.
template <class Real>
std::array<Real, kStrip> sink_weights(const Shared<Real>& shared, BatchIndex batch, const Strip& strip,
                                      Saved<Real> saved) {
  std::array<Real, kStrip> rows{};
  if (!shared.problem.sinks.given()) return rows;
  strip.for_each_head([&](int64_t head, int first) {
    const Real sink = number_at(shared.kernels, shared.problem.sinks, batch, head);
    for (int i = first; i < first + strip.queries.size(); ++i)
      rows[i] = std::exp(lesser<Real>((sink - saved.lse[i]) - saved.residual[i], 0));
  });
  return rows;
}

// Reads the gradient of a strip's weights after dropout, as that of the weights that dropout keeps.
template <class Real>
void load_weight_gradient(const Shared<Real>& shared, const Logits<Real>& logits, const View& d_weights,
                          const Tile& tile, int strip, Lines<Real> to) {
  const Rows<Real> rows = logits.read_rows(d_weights, tile, strip);
  shared.kernels.transpose(rows, kStrip, to.count, {to.data, to.pitch});
  if (shared.problem.dropout.threshold > 0) {
    const Rows<Real> lines{to.data, to.pitch};
    store_scaled(shared.kernels, lines, to.count, kStrip, as_matrix(lines),
                 shared.problem.dropout.keep_scale);
  }
}

}  // namespace heedful::cpu
