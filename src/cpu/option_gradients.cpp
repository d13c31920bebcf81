#include "cpu/option_gradients.h"

#include <algorithm>

#include "cpu/fresh_pages.h"
#include "cpu/padding.h"

namespace heedful::cpu {
namespace {

Extent bias_extent(const Problem& problem, const View& d_bias) {
  return own_extent(problem, d_bias, d_bias.row != 0 ? problem.queries.longest : 1);
}

int bias_columns(const Problem& problem, const View& d_bias) {
  return d_bias.column != 0 ? problem.keys.longest : 1;
}

}  // namespace

Sharing bias_sharing(const Problem& problem, const View& d_bias) {
  constexpr int64_t kElements = 1 << 20;
  if (!d_bias.given()) return {.most_copies = kElements};
  const int64_t size = bias_extent(problem, d_bias).total_rows() * bias_columns(problem, d_bias);
  return {d_bias.outer == 0, d_bias.inner == 0, d_bias.head == 0, kElements / greater<int64_t>(1, size)};
}

template <class Real>
BiasGradient<Real>::BiasGradient(const Shared<Real>& shared, const View& d_bias, int64_t copies, Call& call)
    : shared_(shared),
      d_bias_(d_bias),
      extent_(bias_extent(shared.problem, d_bias)),
      columns_(bias_columns(shared.problem, d_bias)),
      copies_(copies),
      in_place_(!given() ||
                (copies == 1 && d_bias.dtype == kDType<Real> && (!has_keys() || d_bias.column == 1))),
      sums_(in_place_ ? d_bias : take_view<Real>(call, kDType<Real>, extent_, columns_, copies)) {}

template <class Real>
void BiasGradient<Real>::clear() const {
  if (!given()) return;
  map_fresh_pages(shared_.team, d_bias_, extent_, columns_);
  for (int64_t copy = 0; copy < copies_; ++copy) {
    View view = sums_;
    view.data = static_cast<Real*>(sums_.data) + copy * extent_.total_rows() * columns_;
    fill_with_zeros(shared_.team, view, extent_, columns_);
  }
}

template <class Real>
Rows<Real> BiasGradient<Real>::sums_at(int64_t copy, BatchIndex batch, int64_t head, Range queries,
                                       Range keys) const {
  Real* const first = sums_.at<Real>(batch, d_bias_.slice(head), queries.begin, keys.begin);
  return {first + copy * extent_.total_rows() * columns_, sums_.row};
}

template <class Real>
void BiasGradient<Real>::add(int64_t copy, const Logits<Real>& logits, const Tile& tile, int strip,
                             Lines<Real> d_scores) const {
  const BatchIndex batch = logits.sequence().batch;
  const Strip& place = logits.strips()[strip];
  const Range reach = logits.list().hull_of(tile.slots);
  // Only whole squares can be transposed straight into the sums.
  if (sums_.row != 0 && place.queries.size() == kStrip && reach.size() == d_scores.count &&
      d_scores.count % kStrip == 0) {
    shared_.kernels.add_transposed({d_scores.data, d_scores.pitch}, d_scores.count, kStrip,
                                   sums_at(copy, batch, place.head, place.queries, reach));
    return;
  }
  logits.for_each_piece(tile, strip, logits.rows_of(d_scores),
                        [&](int64_t head, Range keys, Rows<Real> rows) {
                          add_rows(copy, batch, head, place.queries, keys, rows);
                        });
}

template <class Real>
void BiasGradient<Real>::add_rows(int64_t copy, BatchIndex batch, int64_t head, Range queries, Range keys,
                                  Rows<Real> rows) const {
  int count = queries.size();
  if (sums_.row == 0) {  // fewer additions to the long sum lose less
    shared_.kernels.add(from_row(rows, 1), count - 1, keys.size(), {rows.data, 0});
    count = 1;
  }
  shared_.kernels.add(rows, count, keys.size(), sums_at(copy, batch, head, queries, keys));
}

template <class Real>
void BiasGradient<Real>::finish() const {
  constexpr int kPiece = 1024;
  if (in_place_) return;
  const int64_t size = extent_.total_rows() * columns_;
  shared_.team.for_each_run(extent_, kPanel, [&](int, BatchIndex batch, int64_t head, Range rows) {
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      for_each_key_tile({0, columns_}, kPiece, [&](Range keys) {
        Real total[kPiece];
        std::fill_n(total, round_up(keys.size(), kStrip), 0);
        shared_.kernels.add({sums_.at<Real>(batch, head, row, keys.begin), size}, static_cast<int>(copies_),
                            keys.size(), {total, 0});
        store_scaled<Real>(shared_.kernels, {total, 0}, 1, keys.size(),
                           matrix_at(d_bias_, batch, head, row, keys.begin));
      });
    }
  });
}

template <class Real>
SinkGradient<Real>::SinkGradient(const Shared<Real>& shared, const View& d_sinks, Call& call)
    : shared_(shared),
      d_sinks_(d_sinks),
      sums_(call.take<double>(given() ? shared.problem.sequences() * shared.problem.heads : 0)) {}

template <class Real>
double& SinkGradient<Real>::sum(BatchIndex batch, int64_t head) const {
  return sums_[(batch.outer * shared_.problem.inner_batch + batch.inner) * shared_.problem.heads + head];
}

template <class Real>
void SinkGradient<Real>::clear() const {
  if (given()) std::fill_n(sums_, shared_.problem.sequences() * shared_.problem.heads, 0);
}

template <class Real>
void SinkGradient<Real>::add(BatchIndex batch, const Strip& strip,
                             const std::array<Real, kStrip>& rows) const {
  strip.for_each_lane([&](int lane, int64_t head, int32_t) { sum(batch, head) += rows[lane]; });
}

template <class Real>
void SinkGradient<Real>::finish() const {
  if (!given()) return;
  const Problem& problem = shared_.problem;
  const Extent own = own_extent(problem, d_sinks_, 1);
  // The indices that one of d_sinks's own stands for: itself, or all.
  const auto end = [](int64_t stride, int64_t index, int64_t size) { return stride != 0 ? index + 1 : size; };
  shared_.team.for_each_run(own, 1, [&](int, BatchIndex batch, int64_t head, Range) {
    double total = 0;
    for (int64_t o = batch.outer; o < end(d_sinks_.outer, batch.outer, problem.outer_batch); ++o) {
      for (int64_t i = batch.inner; i < end(d_sinks_.inner, batch.inner, problem.inner_batch); ++i) {
        for (int64_t h = head; h < end(d_sinks_.head, head, problem.heads); ++h) total += sum({o, i}, h);
      }
    }
    Real strip[kStrip] = {static_cast<Real>(total)};
    store_scaled<Real>(shared_.kernels, {strip, 0}, 1, 1, matrix_at(d_sinks_, batch, head, 0));
  });
}

template class BiasGradient<float>;
template class BiasGradient<double>;
template class SinkGradient<float>;
template class SinkGradient<double>;

}  // namespace heedful::cpu
