#include "cpu/operands.h"

#include <algorithm>

namespace heedful::cpu {

template <class Real>
QueryOperand<Real>::QueryOperand(const Kernels<Real>& kernels, Call& call, int panels, int columns,
                                 Stacked stacked)
    : kernels_(kernels),
      columns_(columns),
      words_(kernels.words_in(columns)),
      transposed_(call, panels, words_),
      staging_(take_rows<Real>(call, kStrip, pitch_for(words_))),
      stacked_(take_rows<Real>(call, stacked == Stacked::kYes ? panels * kPanel / kernels.per_word : 0,
                               pitch_for(columns))) {}

template <class Real>
Rows<Real> QueryOperand<Real>::load(const View& view, const Sequence& sequence, int index, const Strip& strip,
                                    const Real* lse) const {
  const bool stacks = stacked_.data != nullptr;
  const int count = strip.lanes();
  const bool stacks_a_copy = stacks && kernels_.per_word == 1;
  const bool has_empty_row = lse != nullptr && std::count(lse, lse + kStrip, kInfinity<Real>) > 0;
  Rows<Real> rows = stacks_a_copy ? stacked(index) : staging_;
  const Matrix first =
      matrix_at(view, sequence.batch, strip.head, sequence.q_first_row + strip.queries.begin);
  if (const auto own = in_place<Real>(first, kernels_.per_word, columns_, kStrip);
      own && !has_empty_row && strip.queries.size() == kStrip) {
    if (stacks_a_copy) {
      kernels_.copy_and_transpose(*own, columns_, rows, transposed(index));
      return rows;
    }
    rows = *own;
  } else {
    for_each_matrix(view, sequence, strip, [&](const Matrix& from, int lane) {
      kernels_.load_words(from, strip.queries.size(), columns_, from_row(rows, lane));
    });
    clear(from_row(rows, count), kStrip - count);
    for (int i = 0; has_empty_row && i < count; ++i) {
      if (lse[i] == kInfinity<Real>) clear(from_row(rows, i), 1);
    }
  }
  kernels_.transpose(rows, kStrip, words_, transposed(index));
  if (stacks && kernels_.per_word == 2) {
    kernels_.load_stacked(as_bfloat16(rows), kStrip, columns_, stacked(index));
  }
  return rows;
}

template <class Real>
KeyOperand<Real>::KeyOperand(const Kernels<Real>& kernels, Call& call, int columns, Stacked stacked,
                             Wanted* wanted)
    : kernels_(kernels),
      columns_(columns),
      wanted_(wanted),
      // A reduction along rows that lie far apart would thrash the cache.
      always_copies_(stacked == Stacked::kYes && kernels.per_word == 1),
      copy_(take_rows<Real>(call, kKeyTile, pitch_for(kernels.words_in(columns)))),
      words_(copy_),
      stacked_(stacked == Stacked::kYes && kernels.per_word == 2
                   ? take_rows<Real>(call, kKeyTile / 2, pitch_for(columns))
                   : copy_),
      transposed_(take_rows<Real>(
          call, stacked == Stacked::kYes && kernels.needs_rows_of_a ? round_up(columns, kStrip) : 0,
          pitch_for(kKeyTile / 2))) {}

template <class Real>
void KeyOperand<Real>::load(const Problem& problem, const View& view, const Walk& walk) {
  const Range slots = walk.present();
  const Range read = intersection(slots, walk.slots());
  first_ = slots.begin;
  words_ = copy_;
  clear(copy_, read.begin - first_);
  walk.list().for_each_run(read, [&](Range keys, int before) {
    const Rows<Real> to = from_row(copy_, read.begin - first_ + before);
    for_each_stretch(problem, view, walk.sequence(), walk.block().kv_head, keys,
                     [&](int32_t key, int count, const Matrix& rows) {
                       const auto own = in_place<Real>(rows, kernels_.per_word, columns_, 1);
                       if (own && count == slots.size() && !always_copies_) {
                         words_ = *own;
                       } else {
                         kernels_.load_words(rows, count, columns_, from_row(to, key - keys.begin));
                       }
                     });
  });
  if (stacked_.data != copy_.data)
    kernels_.load_stacked(as_bfloat16(words_), slots.size(), columns_, stacked_);
  if (transposed_.data != nullptr)
    kernels_.transpose(stacked_, ceil_div(slots.size(), 2), columns_, transposed_);
}

template <class Real>
void KeyOperand<Real>::times(Range slots, Rows<Real> b, int lanes, Real scale, Rows<Real> c) const {
  kernels_.multiply({.a = from_row(words_, slots.begin - first_).data,
                     .a_row = words_.pitch,
                     .a_depth = 1,
                     .b = b,
                     .c = c,
                     .rows = slots.size(),
                     .lanes = lanes,
                     .depth = kernels_.words_in(columns_),
                     .update = scale == 1 ? Update::kAssign : Update::kScale,
                     .scale = scale,
                     .rescale = nullptr,
                     .wanted = wanted_});
}

template <class Real>
void KeyOperand<Real>::transposed_times(Range slots, Rows<Real> b, int lanes, Update update,
                                        const Real* rescale, Rows<Real> c) const {
  const int word = kernels_.words_in(slots.begin - first_);
  const bool by_rows = kernels_.needs_rows_of_a;
  kernels_.multiply({.a = by_rows ? transposed_.data + word : from_row(stacked_, word).data,
                     .a_row = by_rows ? transposed_.pitch : 1,
                     .a_depth = by_rows ? 1 : stacked_.pitch,
                     .b = b,
                     .c = c,
                     .rows = columns_,
                     .lanes = lanes,
                     .depth = kernels_.words_in(slots.size()),
                     .update = update,
                     .scale = 1,
                     .rescale = rescale,
                     .wanted = wanted_});
}

template <class Real>
void QuerySums<Real>::add(const KeyOperand<Real>& keys, const Tile& tile, Rows<Real> b, const Real* rescale) {
  const bool all_empty = (tile.strips() & ~empty_) == 0;
  if (!all_empty) for_each_strip(tile.strips() & empty_, [&](int s) { of(s); });
  empty_ &= ~tile.strips();
  const Update update = all_empty ? Update::kAssign : (rescale != nullptr ? Update::kRescale : Update::kAdd);
  keys.transposed_times(tile.slots, b, tile.lanes(), update, rescale, sums_.from(tile.first_strip));
}

template <class Real>
Rows<Real> QuerySums<Real>::of(int strip) {
  const Rows<Real> lines = sums_.from(strip);
  if (take_from(empty_, strips_in(strip, strip + 1)) == 0) return lines;
  for (int line = 0; line < columns_; ++line) std::fill_n(from_row(lines, line).data, kStrip, 0);
  return lines;
}

template <class Real>
Rows<Real> QuerySums<Real>::rows_of(int strip) {
  kernels_.transpose(of(strip), columns_, kStrip, staging_);
  return staging_;
}

template <class Real>
void QuerySums<Real>::store(const Walk& walk, int strip, const Real* scales, const View& view) {
  const Strip& place = walk.strips()[strip];
  const bool direct = place.heads == 1 && view.column == 1 && columns_ >= kStrip;
  const Rows<Real> from = direct ? of(strip) : rows_of(strip);
  for_each_matrix(view, walk.sequence(), place, [&](const Matrix& to, int lane) {
    if (direct) {
      kernels_.store_transposed(from, place.queries.size(), columns_, scales, to);
    } else {
      kernels_.store(from_row(from, lane), place.queries.size(), columns_, scales + lane, 1, to);
    }
  });
}

template <class Real>
void QuerySums<Real>::store(const Walk& walk, int strip, double scale, const View& view) {
  std::array<Real, kStrip> scales;
  scales.fill(static_cast<Real>(scale));
  store(walk, strip, scales.data(), view);
}

template class QuerySums<float>;
template class QuerySums<double>;
template class QueryOperand<float>;
template class QueryOperand<double>;
template class KeyOperand<float>;
template class KeyOperand<double>;

}  // namespace heedful::cpu
