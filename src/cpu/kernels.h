// The primitives that each instruction set supplies. The algorithms are compiled once, and call these for
// whole tiles.
//
// Scores are held transposed: a line is one key, and its lanes are queries. An operand of a product is made
// of words, each the size of a Real: one number, or two bf16 that are neighbours along the reduction.
#pragma once

#include <cstdint>

#include "core/dropout.h"
#include "core/modifiers.h"
#include "core/view.h"
#include "cpu/functions/operations.h"

namespace heedful::cpu {

constexpr int kCacheLine = 64;
constexpr int kStrip = 16;  // lanes that skip keys together
constexpr uint16_t kAllLanes = 0xffff;
constexpr int kPanelStrips = 4;
constexpr int kPanel = kPanelStrips * kStrip;  // lanes of one product
constexpr int kKeyTile = 96;
constexpr int kScorePitch = kPanel + kStrip;  // an odd number of strips, to use all sets of the cache
constexpr int kDecodeTile = 64;
constexpr int kDecodePart = 16;  // the fewest keys of a tile that its products take at once

// Rows of a floating tensor; strides are in elements.
struct Matrix {
  void* data;
  DType dtype;
  int64_t row;
  int64_t column;
};

// Rows in scratch memory. Each has room for a whole number of strips.
template <class Real>
struct Rows {
  Real* data;
  int64_t pitch;
};

// Cache lines in rows and columns.
struct Stretch {
  int64_t due;  // by the clock of whoever asked
  const char* first;
  int64_t row_stride;
  int64_t column_stride;
  int rows;
  int columns;
  int column = 0;  // the next to fetch, of the first rows
};

// What a worker will soon touch. The products leave memory idle, so they fetch it as they go, in order.
struct Wanted {
  static constexpr int kMost = 384;
  static constexpr int64_t kPerLine = 1 << 20;  // credit, so that the pace has fine steps

  int first, end;
  int64_t credit;
  int64_t pace;  // credit for each multiply-add of words
  Stretch stretches[kMost];
};

enum class Update : uint8_t {
  kAssign,   // c = 0 + a b, so never -0
  kScale,    // c = scale * a b
  kAdd,      // c += a b
  kRescale,  // c = rescale[lane] * c + a b
};

template <class Real>
struct Product {
  const Real* a;  // rows x depth, read a word at a time
  int64_t a_row;
  int64_t a_depth;
  Rows<Real> b;  // depth x lanes
  Rows<Real> c;  // rows x lanes
  int rows;
  int lanes;  // a multiple of kStrip
  int depth;  // at least 1
  Update update;
  Real scale;
  const Real* rescale;
  Wanted* wanted;
};

// `count` lines of kStrip lanes.
template <class Real>
struct Lines {
  Real* data;
  int64_t pitch;
  int count;
};

// For ALiBi. The distance of a logit is its lane's plus its line's.
template <class Real>
struct Distances {
  Real slopes[kStrip];
  Real lanes[kStrip];
  Real lines[kKeyTile];
};

// Where a strip's lines lie in the dropout mask.
struct DropoutTile {
  uint32_t limit;                // 0 keeps everything
  const DropoutStream* streams;  // for each head
  int heads;
  int queries;  // of each head
  uint32_t first_query;
  const int32_t* keys;  // for each line, up to a whole strip of them
};

// The online softmax; one entry for each query.
template <class Real>
struct Running {
  Real* maximum;
  Real* sum;
  Real* rescale;  // what the last step did to earlier weights
};

// What the backward pass knows of each query.
template <class Real>
struct Saved {
  const Real* lse;  // +inf where no key is seen
  const Real* residual;
  const Real* delta;
};

// Scores as the backward pass's last three products read them.
template <class Real>
struct ScoreWords {
  static constexpr int kPitch = kPanel / 2;
  static constexpr int kStackedPitch = kPanel;

  Real* weights;   // as by load_words
  Real* gradient;  // likewise
  Real* stacked_gradient;
};

// Keys or values of a cache, read in place. Columns are adjacent.
struct CacheRows {
  const char* const* rows;  // the last real one is repeated, up to a multiple of kDecodePart
  int64_t offset;           // from those to the first head's, in bytes
  int64_t head_stride;
  int heads;
  DType dtype;
  int count;
  int columns;  // a multiple of kStrip words
};

// A walk through the memory that the next decode step will read, in the order of its addresses. Each row has
// `runs` runs of `run_bytes`, which begin `run_stride` apart.
struct Ahead {
  const char* const* row;
  const char* const* last_row;
  int runs;
  int64_t run_stride;
  int64_t run_bytes;
  int run = 0;
  int64_t byte = 0;
};

// Decode's products may hold a row's columns in an order of their own.
enum class Order : bool { kNatural, kDecode };

template <class Real>
struct Kernels {
  int per_word;  // numbers in a word of an operand: 1 or 2

  // Rounded up, and without a division.
  int words_in(int numbers) const { return (numbers + per_word - 1) >> (per_word - 1); }

  void (*multiply)(const Product<Real>& product);
  bool needs_rows_of_a = false;  // so a_depth must be 1

  // These three fill the last strip of each row with zeros.
  void (*load)(const Matrix& from, int rows, int columns, Rows<Real> to);
  void (*load_words)(const Matrix& from, int rows, int columns, Rows<Real> to);
  // For a reduction along the rows: a word holds one column of per_word rows.
  void (*load_stacked)(const Matrix& from, int rows, int columns, Rows<Real> to);
  // Row r is multiplied by scales[r * scale_step].
  void (*store)(Rows<Real> from, int rows, int columns, const Real* scales, int scale_step, const Matrix& to);
  // These two round both sizes up to whole strips.
  void (*transpose)(Rows<Real> from, int rows, int columns, Rows<Real> to);
  void (*add_transposed)(Rows<Real> from, int rows, int columns, Rows<Real> to);
  // For kStrip rows of whole strips, which also go to `copy` as they are.
  void (*copy_and_transpose)(Rows<Real> from, int columns, Rows<Real> copy, Rows<Real> to);
  // Row r of `to` gets lane r of a strip's `columns` lines, times scales[r]. It must have a strip or more of
  // adjacent columns.
  void (*store_transposed)(Rows<Real> from, int rows, int columns, const Real* scales, const Matrix& to);
  // Touches only `columns` of `to`, whose pitch may be 0.
  void (*add)(Rows<Real> from, int rows, int columns, Rows<Real> to);
  // For kStrip rows, of numbers or of words.
  void (*row_dots)(Rows<Real> a, Rows<Real> b, int columns, Real* dots);
  void (*word_dots)(Rows<Real> a, Rows<Real> b, int words, Real* dots);

  // derivatives, if not null, is laid out like the logits and gets the derivative.
  void (*modify)(Lines<Real> logits, const Modifiers& modifiers, const Distances<Real>& distances,
                 Real* derivatives);
  // Bit i of seen[line] keeps lane i.
  void (*hide)(const Lines<Real>& logits, const uint16_t* seen);
  // A zero stays zero whatever its factor, which may be NaN where a score is hidden.
  void (*scale_by)(Lines<Real> lines, Rows<Real> factors, Rows<Real> to);
  // From here to gradient_words, the pitch is kScorePitch.
  // Turns logits into unnormalised weights, stacked as by load_stacked.
  void (*softmax_step)(const Lines<Real>& logits, const Running<Real>& running, const DropoutTile& dropout);
  // Turns a strip's maxima and sums into lse and its residual, and sets `scales` to scale / the sums. Where a
  // sum is 0, its logarithm and its scale count as 0.
  void (*softmax_end)(Real* maximum, Real* sum, Real scale, Real* scales);
  // Turns logits into weights, with those dropped zeroed, and the weights' gradient into the logits'.
  void (*gradient_step)(const Lines<Real>& logits, Real* gradient, const Saved<Real>& saved,
                        const DropoutTile& dropout);
  // The same for several strips without dropout, and straight into words of two numbers; null where a word is
  // one.
  void (*gradient_words)(const Lines<Real>& logits, int strips, const Real* gradient,
                         const Saved<Real>& saved, const ScoreWords<Real>& to);
  // sums[lane] += the weights of each line's lane, before dropout.
  void (*sum_weights)(Lines<Real> logits, Saved<Real> saved, Real* sums);
  // Where a weight is 1, no change of its logit moves it, so the logit's gradient is set to that of lse.
  void (*settle_whole_weights)(Lines<Real> weights, Real* gradient, const Real* d_lse);

  // Puts queries into the order for keys of this type, or takes outputs out of that for values.
  void (*decode_reorder)(Rows<Real> rows, int count, int columns, DType cache, Order to);
  // In these three, a row of logits or weights is one query and has kDecodeTile keys. The products take a
  // part of them, with `rows` for each head, and fetch as many bytes as they read. The last overwrites the
  // weights.
  void (*decode_logits)(Rows<Real> queries, int rows, const CacheRows& keys, Real scale, Real* logits,
                        Ahead& ahead);
  // If a row's maximum grows, this rescales its sum and `out`.
  void (*decode_softmax)(Real* logits, int rows, Real* maximum, Real* sum, Rows<Real> out);
  void (*decode_values)(Real* weights, int rows, const CacheRows& values, Rows<Real> out, Ahead& ahead);
};

struct KernelSet {
  Kernels<float> float32;  // 16-bit types are widened
  Kernels<double> float64;
  VectorOperations operations;  // in fp32
};

// Each is defined in isa/, in the builds for its architecture.
extern const KernelSet kGenericKernels;
extern const KernelSet kNeonKernels;
extern const KernelSet kAvx2Kernels;
extern const KernelSet kAvx512Kernels;
extern const Kernels<float> kAvx512Bf16Kernels;
void multiply_on_tiles(const Product<float>& product);
extern const VectorOperations kDoubleOperations;  // generic only, to spare the compiler

}  // namespace heedful::cpu
