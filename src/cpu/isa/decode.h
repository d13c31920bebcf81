// The steps for a few queries: features lie across the lanes, and the cache is read once, in place.
#pragma once

#include "cpu/isa/copy.h"
#include "cpu/isa/softmax.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

template <class Isa>
class Decoding {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static void logits(Rows<Real> queries, int rows, const CacheRows& keys, Real scale, Real* logits,
                     Ahead ahead) {
    Pacer pacer{ahead, groups_in(rows)};
    with_word(keys.dtype, [&]<class T>(T) {
      in_groups(rows, [&]<int kRows>(int64_t row, Count<kRows>) {
        logit_rows<T, kRows>({queries.data + row * queries.pitch, queries.pitch}, keys, scale,
                             logits + row * kDecodeTile, pacer);
      });
    });
  }

  static void softmax(Real* logits, int rows, Running<Real> running) {
    for (int r = 0; r < rows; ++r, logits += kDecodeTile) {
      const Vec old = Isa::splat(running.maximum[r]);
      Vec maximum = old;
      for (int j = 0; j < kDecodeTile; j += kWidth) maximum = Isa::max(maximum, Isa::load(logits + j));
      maximum = Isa::reduce(maximum, [](Vec a, Vec b) { return Isa::max(a, b); });
      const Vec offset = Softmax<Isa>::reference(maximum);
      Vec sum{};
      for (int j = 0; j < kDecodeTile; j += kWidth) {
        const Vec weight = Exponential<Isa>::exp(Isa::load(logits + j) - offset);
        Isa::store(logits + j, weight);
        sum += weight;
      }
      running.maximum[r] = maximum[0];
      running.rescale[r] = Exponential<Isa>::exp(old - offset)[0];
      running.sum[r] =
          running.sum[r] * running.rescale[r] + Isa::reduce(sum, [](Vec a, Vec b) { return a + b; })[0];
    }
  }

  static void values(Real* weights, int rows, const CacheRows& values, const Real* rescale, Rows<Real> out,
                     Ahead ahead) {
    constexpr int kWide = kSums / kGroup * kWidth;
    constexpr int kNarrow = Isa::kPerWord * kWidth;
    if constexpr (Isa::kPerWord == 2) {
      for (Real* row = weights; row < weights + int64_t{rows} * kDecodeTile; row += kDecodeTile) {
        for (int j = 0; j < values.count; j += 2 * kWidth) {
          Isa::store(row + j / 2, Isa::side_by_side(Isa::load(row + j), Isa::load(row + j + kWidth)));
        }
      }
    }
    Pacer pacer{ahead, groups_in(rows) * (values.columns / kWide + values.columns % kWide / kNarrow)};
    with_word(values.dtype, [&]<class T>(T) {
      in_groups(rows, [&]<int kRows>(int64_t row, Count<kRows>) {
        const Real* const from = weights + row * kDecodeTile;
        const Rows<Real> to{out.data + row * out.pitch, out.pitch};
        const Real* const factors = rescale == nullptr ? nullptr : rescale + row;
        int c = 0;
        for (; c + kWide <= values.columns; c += kWide) {
          value_block<T, kRows, kWide / kWidth>(from, values, c, factors, to, pacer);
        }
        for (; c < values.columns; c += kNarrow)
          value_block<T, kRows, kNarrow / kWidth>(from, values, c, factors, to, pacer);
      });
    });
  }

 private:
  static constexpr int kWidth = Isa::kWidth;
  static constexpr int kGroup = 4;  // queries that share a load
  static constexpr int kSums = Isa::kDecodeSums;

  // Spreads the fetches evenly over all passes through a tile, so that memory is never idle.
  struct Pacer {
    Ahead ahead;
    int passes;
    int owed = 0;

    // Each pass calls it as it goes through the keys.
    HEEDFUL_FORCE_INLINE void advance(int keys) {
      for (owed += keys; owed >= passes; owed -= passes) {
        const char* const row = *ahead.rows++;
        _Pragma("GCC unroll 4") for (int byte = 0; byte < ahead.bytes; byte += kCacheLine) {
          __builtin_prefetch(row + byte, 0, 2);
        }
      }
    }
  };

  // Calls visit with what a lane reads from the cache: an element, or a pair as it is.
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void with_word(DType dtype, Visit visit) {
    if constexpr (Isa::kPerWord == 2) {
      visit(Real{});
    } else {
      with_element<Real>(dtype, visit);
    }
  }

  static int groups_in(int rows) { return rows / kGroup + rows % kGroup / 2 + rows % 2; }

  // Calls visit(first row, constant size).
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void in_groups(int rows, Visit visit) {
    int row = 0;
    for (; row + kGroup <= rows; row += kGroup) visit(row, Count<kGroup>{});
    for (; row + 2 <= rows; row += 2) visit(row, Count<2>{});
    if (row < rows) visit(row, Count<1>{});
  }

  template <class T, int kRows>
  static __attribute__((noinline)) void logit_rows(Rows<Real> queries, CacheRows keys, Real scale,
                                                   Real* logits, Pacer& shared_pacer) {
    Pacer pacer = shared_pacer;
    constexpr int kKeys = kSums / kRows;
    const int words = keys.columns / Isa::kPerWord;
    for (int first = 0; first < keys.count; first += kKeys) {
      pacer.advance(kKeys);
      Vec sums[kSums] = {};
      _Pragma("GCC unroll 2") for (int c = 0; c < words; c += kWidth) {
        Vec query[kRows];
        HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
          query[r] = Isa::in_register(Isa::load(queries.data + r * queries.pitch + c));
        }
        HEEDFUL_UNROLLED for (int j = 0; j < kKeys; ++j) {
          const Vec key = Isa::read(reinterpret_cast<const T*>(keys.rows[first + j]) + c);
          HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
            sums[r * kKeys + j] = Isa::dot(sums[r * kKeys + j], query[r], key);
          }
        }
      }
      Real totals[kSums];
      HEEDFUL_UNROLLED for (int i = 0; i < kSums; i += kWidth) {
        Isa::store(totals + i, Isa::lane_sums(sums + i) * scale);
      }
      HEEDFUL_UNROLLED for (int64_t r = 0; r < kRows; ++r) {
        std::memcpy(logits + r * kDecodeTile + first, totals + r * kKeys, kKeys * sizeof(Real));
      }
    }
    shared_pacer = pacer;
  }

  // For one word of weights in each row.
  template <class T, int kRows, int kVectors>
  static HEEDFUL_FORCE_INLINE void add_values(Vec (&sums)[kRows][kVectors], const Real* weights,
                                              const char* const* rows, int column) {
    Vec value[kVectors];
    HEEDFUL_UNROLLED for (int key = 0; key < Isa::kPerWord; ++key) {
      const T* const row = reinterpret_cast<const T*>(rows[key]) + column / Isa::kPerWord;
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; v += Isa::kPerWord) {
        value[v + key] = Isa::read(row + v / Isa::kPerWord * kWidth);
      }
    }
    if constexpr (Isa::kPerWord == 2) {
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; v += 2) Isa::stack_unordered(value[v], value[v + 1]);
    }
    HEEDFUL_UNROLLED for (int64_t r = 0; r < kRows; ++r) {
      const Vec weight = Isa::splat(Isa::template load<Real>(weights + r * kDecodeTile));
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::dot(sums[r][v], weight, value[v]);
    }
  }

  template <class T, int kRows, int kVectors>
  static __attribute__((noinline)) void value_block(const Real* weights, CacheRows values, int column,
                                                    const Real* rescale, Rows<Real> out,
                                                    Pacer& shared_pacer) {
    Pacer pacer = shared_pacer;
    constexpr int kRun = 4;
    Vec sums[kRows][kVectors] = {};
    // Keys past the count have no weight.
    for (int64_t first = 0; first < values.count; first += kRun) {
      pacer.advance(kRun);
      HEEDFUL_UNROLLED for (int j = 0; j < kRun; j += Isa::kPerWord) {
        add_values<T>(sums, weights + (first + j) / Isa::kPerWord, values.rows + first + j, column);
      }
    }
    HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
      if constexpr (Isa::kPerWord == 2) {
        HEEDFUL_UNROLLED for (int v = 0; v < kVectors; v += 2) Isa::restore_order(sums[r][v], sums[r][v + 1]);
      }
      const Vec factor = Isa::splat(rescale == nullptr ? 1 : rescale[r]);
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
        Real* const to = out.data + r * out.pitch + column + v * kWidth;
        Isa::store(to, Isa::load(to) * factor + sums[r][v]);
      }
    }
    shared_pacer = pacer;
  }
};

}  // namespace heedful::cpu
