// How a row's softmax begins, ends and is rebuilt.
#pragma once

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

// Before any key: the sink, if there is one.
template <class Real>
RowTotal<Real> starting_total(const Shared<Real>& shared, BatchIndex batch, int64_t head) {
  if (!shared.problem.sinks.given()) return {};
  const Real sink = number_at(shared.kernels, shared.problem.sinks, batch, head);
  return {sink, static_cast<Real>(sink == -kInfinity<Real> ? 0 : 1)};
}

// Writes the row's lse, and returns the factor that normalises its weights.
template <class Real>
Real finish_row(const Results& results, BatchIndex batch, int64_t head, int64_t row, RowTotal<Real> total) {
  if (results.lse.given() || results.lse_residual.given()) {
    const SplitLse<Real> split = split_lse(total.maximum, total.sum == 0 ? 0 : std::log(total.sum));
    if (results.lse.given()) *results.lse.at<Real>(batch, head, row) = split.lse;
    if (results.lse_residual.given()) *results.lse_residual.at<Real>(batch, head, row) = split.residual;
  }
  return total.sum == 0 ? 0 : 1 / total.sum;
}

// What rebuilds the weights of a block, and their gradients.
template <class Real>
struct SavedRows {
  using Lanes = std::array<Real, size_t{kMostStrips} * kStrip>;
  Lanes lse, residual, delta;

  // Leaves the deltas at 0.
  void load(const Results& results, const Sequence& sequence, std::span<const Strip> strips) {
    size_t lane = 0;
    for (const Strip& strip : strips) {
      for (int i = 0; i < kStrip; ++i, ++lane) {
        const auto read = [&](const View& view) {
          return *view.at<const Real>(sequence.batch, strip.head,
                                      sequence.q_first_row + strip.queries.begin + i);
        };
        const bool empty = i >= strip.queries.size() || read(results.lse) == -kInfinity<Real>;
        lse[lane] = empty ? kInfinity<Real> : read(results.lse);
        residual[lane] = empty || !results.lse_residual.given() ? 0 : read(results.lse_residual);
        delta[lane] = 0;
      }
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
  const Real sink = number_at(shared.kernels, shared.problem.sinks, batch, strip.head);
  for (int i = 0; i < strip.queries.size(); ++i)
    rows[i] = std::exp(lesser<Real>((sink - saved.lse[i]) - saved.residual[i], 0));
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
