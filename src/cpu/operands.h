// Tensors as the products read them. Whatever is not already in that form is copied, so that every type,
// stride and page gets the same inner loop. Nothing outside the lengths is read.
#pragma once

#include "cpu/rows.h"
#include "cpu/walk.h"

namespace heedful::cpu {

// Whether an operand also takes part in a reduction along its rows.
enum class Stacked : bool { kNo, kYes };

// A block's queries across the lanes: for each panel, `columns` lines of kPanel.
template <class Real>
class Transposed {
 public:
  Transposed(Call& call, int panels, int columns)
      : lines_(round_up(columns, kStrip)), data_(call.take<Real>(int64_t{panels} * lines_ * kPanel)) {}

  // From this strip to the end of its panel.
  Rows<Real> from(int strip) const {
    return {data_ + int64_t{strip / kPanelStrips} * lines_ * kPanel + strip % kPanelStrips * kStrip, kPanel};
  }

 private:
  int lines_;
  Real* data_;
};

// A block's rows of q or d_out.
template <class Real>
class QueryOperand {
 public:
  QueryOperand(const Kernels<Real>& kernels, Call& call, int panels, int columns, Stacked stacked);

  // Returns the strip's rows of words. Those past its end become zeros, and so do those whose `lse` is +inf;
  // only a stacked operand may have one.
  Rows<Real> load(const View& view, const Sequence& sequence, int index, const Strip& strip,
                  const Real* lse) const;

  Rows<Real> transposed(int strip) const { return transposed_.from(strip); }
  Rows<Real> stacked(int strip) const { return from_row(stacked_, kernels_.words_in(strip * kStrip)); }

 private:
  const Kernels<Real>& kernels_;
  int columns_;
  int words_;
  Transposed<Real> transposed_;
  Rows<Real> staging_;
  Rows<Real> stacked_;
};

// A tile's rows of k or v.
template <class Real>
class KeyOperand {
 public:
  KeyOperand(const Kernels<Real>& kernels, Call& call, int columns, Stacked stacked, Wanted* wanted);

  // Those of the walk's present step.
  void load(const Problem& problem, const View& view, const Walk& walk);

  // c = scale * keys * b, where b has a line for each word.
  void times(Range slots, Rows<Real> b, int lanes, Real scale, Rows<Real> c) const;

  // Updates c with transposed keys * b, where b is stacked.
  void transposed_times(Range slots, Rows<Real> b, int lanes, Update update, const Real* rescale,
                        Rows<Real> c) const;

 private:
  const Kernels<Real>& kernels_;
  int columns_;
  Wanted* wanted_;
  bool always_copies_;
  int32_t first_ = 0;
  Rows<Real> copy_;
  Rows<Real> words_;  // the copy, or the tensor itself
  Rows<Real> stacked_;
  Rows<Real> transposed_;  // of the stacked rows, if the product needs that
};

// Sums over the keys, with queries across the lanes. A strip's first product overwrites it, which spares a
// clearing.
template <class Real>
class QuerySums {
 public:
  QuerySums(const Kernels<Real>& kernels, Call& call, int panels, int columns)
      : kernels_(kernels),
        columns_(columns),
        sums_(call, panels, columns),
        staging_(take_rows<Real>(call, kStrip, pitch_for(columns))) {}

  void clear() { empty_ = ~StripSet{0}; }
  void clear(int strip) { empty_ |= strips_in(strip, strip + 1); }

  // sums = rescale * sums + transposed keys * b, where b is stacked. `rescale` may be null.
  void add(const KeyOperand<Real>& keys, const Tile& tile, Rows<Real> b, const Real* rescale = nullptr);

  Rows<Real> of(int strip);
  // A row for each lane, until the next call.
  Rows<Real> rows_of(int strip);
  // To a tensor like q, times each lane's scale.
  void store(const Walk& walk, int strip, const Real* scales, const View& view);
  void store(const Walk& walk, int strip, double scale, const View& view);

 private:
  const Kernels<Real>& kernels_;
  int columns_;
  Transposed<Real> sums_;
  Rows<Real> staging_;
  StripSet empty_ = 0;  // their memory may hold anything
};

}  // namespace heedful::cpu
