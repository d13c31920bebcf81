// The one matrix product behind all seven of attention: words of A are broadcast against vectors of B.
#pragma once

#include "cpu/isa/vectors.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

template <class Visit>
HEEDFUL_FORCE_INLINE void with_update(Update update, Visit visit) {
  if (update == Update::kAssign) {
    visit(std::integral_constant<Update, Update::kAssign>{});
  } else if (update == Update::kScale) {
    visit(std::integral_constant<Update, Update::kScale>{});
  } else if (update == Update::kAdd) {
    visit(std::integral_constant<Update, Update::kAdd>{});
  } else {
    visit(std::integral_constant<Update, Update::kRescale>{});
  }
}

template <class Isa, Update kUpdate, class Real>
HEEDFUL_FORCE_INLINE void update(Real* c, typename Isa::Vec sum, Real scale, const Real* rescale, int lane) {
  if constexpr (kUpdate == Update::kAssign) sum += 0;
  if constexpr (kUpdate == Update::kScale) sum *= scale;
  if constexpr (kUpdate == Update::kAdd) sum += Isa::load(c + lane);
  if constexpr (kUpdate == Update::kRescale) sum += Isa::load(c + lane) * Isa::load(rescale + lane);
  Isa::store(c + lane, sum);
}

// The wanted lines that fall due during some multiply-adds.
template <class Isa>
struct DueLines {
  static constexpr int kMost = 512;

  // At most `room` of them, which is at most kMost. Rows that lie far apart each need a page walk. Going down
  // a batch of them, rather than along each, lets the walks overlap.
  __attribute__((noinline)) int take(Wanted& wanted, int64_t terms, int room) {
    using Addresses = typename VectorOf<uintptr_t, kAtOnce>::Type;
    Addresses numbers{};
    HEEDFUL_UNROLLED for (int i = 0; i < kAtOnce; ++i) numbers[i] = i;
    int64_t credit = wanted.credit + terms * wanted.pace;
    int taken = 0;
    while (credit > 0 && wanted.first < wanted.end) {
      Stretch& top = wanted.stretches[wanted.first];
      const int rows = lesser(top.rows, Isa::kFetchRows);
      const int columns = top.columns;
      const int64_t row_stride = top.row_stride;
      const int64_t column_stride = top.column_stride;
      const Addresses offsets = numbers * static_cast<uintptr_t>(row_stride);
      int column = top.column;
      Addresses addresses = offsets + reinterpret_cast<uintptr_t>(top.first + column * column_stride);
      for (; column < columns && credit > 0 && taken + rows <= room; ++column) {
        HEEDFUL_UNROLLED for (int r = 0; r < Isa::kFetchRows; r += kAtOnce) {
          Isa::store(lines + taken + r, addresses + static_cast<uintptr_t>(r * row_stride));
        }
        addresses += static_cast<uintptr_t>(column_stride);
        taken += rows;
        credit -= rows * Wanted::kPerLine;
      }
      top.column = column < columns ? column : 0;
      if (column < columns) break;
      top.first += rows * row_stride;
      top.rows -= rows;
      if (top.rows == 0) ++wanted.first;
    }
    // What was not used lapses, so that no burst builds up.
    wanted.credit = lesser<int64_t>(credit, 0);
    return taken;
  }

  static constexpr int kAtOnce = sizeof(typename Isa::Vec) / sizeof(uintptr_t);
  const char* lines[kMost + Isa::kFetchRows];
};

template <class Isa>
class Products {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static void multiply(const Product<Real>& product) {
    if (product.depth > 1) {
      columns<Isa::kBlockVectors>(product, 0);
    } else {
      with_update(product.update, [&](auto kind) { outer_product<kind()>(product); });
    }
  }

 private:
  static constexpr int kWidth = Isa::kWidth;

  enum class Step : uint8_t { kFirst, kHandOver, kLater, kEnd };

  // For a depth of 1. If the blocks' loop could be skipped, GCC would spill their sums. The term is rounded
  // before it meets C, as a longer sum is, so that more terms of zero would change no bit.
  template <Update kUpdate>
  static void outer_product(const Product<Real> product) {
    for (int64_t row = 0; row < product.rows; ++row) {
      const Vec word = Isa::splat(Isa::template load<Real>(product.a + row * product.a_row));
      for (int lane = 0; lane < product.lanes; lane += kWidth) {
        update<Isa, kUpdate>(product.c.data + row * product.c.pitch,
                             Isa::in_register(Isa::first_dot(word, Isa::load(product.b.data + lane))),
                             product.scale, product.rescale, lane);
      }
    }
  }

  // The lanes from `lane` on. A column of B stays in the cache while the rows of A pass.
  template <int kVectors>
  static HEEDFUL_FORCE_INLINE void columns(const Product<Real>& product, int lane) {
    // A narrower block has more rows, since each load must serve as many multiply-adds as it can.
    constexpr int kMostRows = lesser(Isa::kBlockRows * Isa::kBlockVectors / kVectors, 12);
    for (; lane + kVectors * kWidth <= product.lanes; lane += kVectors * kWidth) {
      // One vector alone is bound by its loads, so 4 + 1 becomes 3 + 2.
      if (kVectors == 4 && product.lanes - lane == 5 * kWidth) break;
      rows<kMostRows, kVectors>(product, 0, lane);
    }
    constexpr int kFewer = kVectors - greater(1, kStrip / kWidth);
    if constexpr (kFewer > 0) columns<kFewer>(product, lane);
  }

  template <int kRows, int kVectors>
  static HEEDFUL_FORCE_INLINE void rows(const Product<Real>& product, int row, int lane) {
    int count = (product.rows - row) / kRows;
    // Two rows alone have few sums, so 6 + 2 becomes 4 + 4.
    if (kRows == 6 && (product.rows - row) % kRows == 2) --count;
    if (count > 0) {
      with_update(product.update,
                  [&](auto kind) { blocks<kRows, kVectors, kind()>(product, row, count, lane); });
      row += count * kRows;
    }
    if constexpr (kRows > 1)
      rows<(kRows > 4 ? (kRows - 1) / 4 * 4 : kRows / 2), kVectors>(product, row, lane);
  }

  // The sums start afresh and meet C at the end, so rounding errors grow with the number of tiles, not of
  // keys. A block's rows are stored during the next block's first step: all at once, the stores would leave
  // the multipliers idle.
  template <int kRows, int kVectors, Update kUpdate>
  static __attribute__((noinline)) void blocks(const Product<Real>& product, int row, int count, int lane) {
    // Each block fetches a line in each of its first steps, which costs nothing. In bursts, Zen 5 stalls, and
    // drops the fetches that are only meant for L2.
    DueLines<Isa> due;
    int fetches = 0;
    if (product.wanted->first < product.wanted->end) {
      const int each = lesser(product.depth - 2, due.kMost / count);
      int taken =
          due.take(*product.wanted, int64_t{count} * kRows * kVectors * kWidth * product.depth, each * count);
      fetches = ceil_div(taken, count);
      for (; taken < fetches * count; ++taken) due.lines[taken] = due.lines[0];
    }
    // What is needed only between blocks stays in memory. GCC would park it in vector registers, from where
    // it must queue behind the multiply-adds.
    volatile struct {
      const Real *a, *b, *rescale;
      Real* c;
      const char** lines;
      int64_t a_block, c_pitch;
      int blocks, fetches, other_steps;
      Real scale;
    } kept;
    kept.a = product.a + row * product.a_row;
    kept.b = product.b.data + lane;
    if constexpr (kUpdate == Update::kRescale) kept.rescale = product.rescale + lane;
    kept.c = product.c.data + row * product.c.pitch + lane;
    kept.lines = due.lines;
    kept.a_block = kRows * product.a_row;
    kept.c_pitch = product.c.pitch;
    kept.blocks = count;
    kept.fetches = fetches;
    kept.other_steps = product.depth - 1 - fetches;
    kept.scale = product.scale;
    const int64_t a_depth = product.a_depth;
    const int64_t b_pitch = product.b.pitch;
    Vec sums[kRows][kVectors];

    // There are too few registers for the distance of each of many rows, so those have two pointers.
    constexpr int kUpperRows = kRows > 6 ? kRows / 2 : kRows;
    int64_t row_bytes[kUpperRows] = {};
    HEEDFUL_UNROLLED for (int r = 1; r < kUpperRows; ++r) {
      row_bytes[r] = r * product.a_row * int64_t{sizeof(Real)};
      asm("" : "+r"(row_bytes[r]));  // or GCC works some out again in each step
    }
    const Real* a = kept.a;
    const Real* lower_a = nullptr;
    const Real* b = kept.b;
    const auto step = [&](Step kind) __attribute__((always_inline)) {
      const bool stores = kind == Step::kHandOver || kind == Step::kEnd;
      Real* c = stores ? kept.c : nullptr;
      const int64_t c_pitch = stores ? kept.c_pitch : 0;
      const Real scale = stores && kUpdate == Update::kScale ? kept.scale : 1;
      const Real* const factors = stores && kUpdate == Update::kRescale ? kept.rescale : nullptr;
      if (kind == Step::kLater) {
        a += a_depth;
        b += b_pitch;
      }
      if constexpr (kUpperRows < kRows) {
        lower_a = kind == Step::kLater ? lower_a + a_depth : a + (kept.a_block >> 1);
        asm("" : "+r"(lower_a));
      }
      Vec line[kVectors];
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) line[v] = Isa::load(b + v * kWidth);
      HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
        if (stores) {
          asm volatile("" : "+r"(c));  // or GCC works out every address beforehand, and spills them
          HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
            update<Isa, kUpdate>(c, Isa::pinned(sums[r][v]), scale, factors, v * kWidth);
          }
          c += c_pitch;
        }
        if (kind == Step::kEnd) continue;
        const auto* const first = reinterpret_cast<const char*>(r < kUpperRows ? a : lower_a);
        const Vec word = Isa::splat(Isa::template load<Real>(first + row_bytes[r % kUpperRows]));
        HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[r][v] =
              kind == Step::kLater ? Isa::dot(sums[r][v], word, line[v]) : Isa::first_dot(word, line[v]);
        }
      }
      if (stores) kept.c = c;
    };

    step(Step::kFirst);
    while (true) {
      if (const int64_t steps = kept.fetches; steps > 0) {
        const char** line = kept.lines;
        const char** const end = line + steps;
        kept.lines = end;
        do {
          __builtin_prefetch(*line);
          step(Step::kLater);
          asm("" : "+r"(a), "+r"(b));  // or GCC keeps what it needs to work out their last values
        } while (++line != end);
      }
      int steps = kept.other_steps;
      do {
        step(Step::kLater);
      } while (--steps != 0);
      kept.blocks = kept.blocks - 1;
      if (kept.blocks == 0) break;
      a = kept.a + kept.a_block;
      b = kept.b;
      kept.a = a;
      step(Step::kHandOver);
    }
    step(Step::kEnd);
  }
};

}  // namespace heedful::cpu
