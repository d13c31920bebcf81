#include "cpu/operands.h"

namespace heedful::cpu {

template <class Real>
QueryOperand<Real>::QueryOperand(const Kernels<Real>& kernels, Call& call, int panels, int columns,
                                 Stacked stacked)
    : kernels_(kernels),
      columns_(columns),
      words_(ceil_div(columns, kernels.per_word)),
      transposed_(call, panels, words_),
      staging_(take_rows<Real>(call, kStrip, pitch_for(words_))),
      stacked_(take_rows<Real>(call, stacked == Stacked::kYes ? panels * kPanel / kernels.per_word : 0,
                               pitch_for(columns))) {}

template <class Real>
Rows<Real> QueryOperand<Real>::load(const View& view, const Sequence& sequence, int index, const Strip& strip,
                                    const Real* lse) const {
  const bool stacks = stacked_.data != nullptr;
  const int count = strip.queries.size();
  const Matrix source =
      matrix_at(view, sequence.batch, strip.head, sequence.q_first_row + strip.queries.begin);
  Rows<Real> rows = stacks && kernels_.per_word == 1 ? stacked(index) : staging_;
  if (const auto own = in_place<Real>(source, kernels_.per_word, columns_, kStrip);
      own && !stacks && count == kStrip) {
    rows = *own;
  } else {
    kernels_.load_words(source, count, columns_, rows);
    clear(from_row(rows, count), kStrip - count);
    for (int i = 0; lse != nullptr && i < count; ++i) {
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
      copy_(take_rows<Real>(call, kKeyTile, pitch_for(ceil_div(columns, kernels.per_word)))),
      words_(copy_),
      stacked_(stacked == Stacked::kYes && kernels.per_word == 2
                   ? take_rows<Real>(call, kKeyTile / 2, pitch_for(columns))
                   : copy_) {}

template <class Real>
void KeyOperand<Real>::load(const Problem& problem, const View& view, const Sequence& sequence,
                            int64_t kv_head, Range keys) {
  first_ = keys.begin;
  words_ = copy_;
  clear(copy_, sequence.kv_start - first_);
  for_each_stretch(problem, view, sequence, kv_head, intersection(keys, used_keys(sequence)),
                   [&](int32_t key, int count, const Matrix& rows) {
                     const auto own = in_place<Real>(rows, kernels_.per_word, columns_, 1);
                     if (own && count == keys.size() && !always_copies_) {
                       words_ = *own;
                     } else {
                       kernels_.load_words(rows, count, columns_, from_row(copy_, key - first_));
                     }
                   });
  if (stacked_.data != copy_.data)
    kernels_.load_stacked(as_bfloat16(words_), keys.size(), columns_, stacked_);
}

template <class Real>
void KeyOperand<Real>::times(Range keys, Rows<Real> b, int lanes, Real scale, Rows<Real> c) const {
  kernels_.multiply({.a = from_row(words_, keys.begin - first_).data,
                     .a_row = words_.pitch,
                     .a_depth = 1,
                     .b = b,
                     .c = c,
                     .rows = keys.size(),
                     .lanes = lanes,
                     .depth = ceil_div(columns_, kernels_.per_word),
                     .update = Update::kAssign,
                     .scale = scale,
                     .rescale = nullptr,
                     .wanted = wanted_});
}

template <class Real>
void KeyOperand<Real>::transposed_times(Range keys, Rows<Real> b, int lanes, const Real* rescale,
                                        Rows<Real> c) const {
  kernels_.multiply({.a = from_row(stacked_, (keys.begin - first_) / kernels_.per_word).data,
                     .a_row = 1,
                     .a_depth = stacked_.pitch,
                     .b = b,
                     .c = c,
                     .rows = columns_,
                     .lanes = lanes,
                     .depth = ceil_div(keys.size(), kernels_.per_word),
                     .update = rescale != nullptr ? Update::kRescale : Update::kAdd,
                     .scale = 1,
                     .rescale = rescale,
                     .wanted = wanted_});
}

template class QueryOperand<float>;
template class QueryOperand<double>;
template class KeyOperand<float>;
template class KeyOperand<double>;

}  // namespace heedful::cpu
