// The steps for a few queries: features lie across the lanes, and the cache is read once, in place.
#pragma once

#include "cpu/isa/copy.h"
#include "cpu/isa/pacer.h"
#include "cpu/isa/softmax.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

template <class Isa>
class Decoding {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static void reorder(Rows<Real> rows, int count, int columns, DType cache, Order to) {
    if (!kSplits<Bfloat16> || cache != DType::kBfloat16) return;
    for (int64_t r = 0; r < count; ++r) {
      for (int c = 0; c < columns; c += 2 * kWidth) {
        Real* const pair = rows.data + r * rows.pitch + c;
        Vec a = Isa::load(pair);
        Vec b = Isa::load(pair + kWidth);
        to == Order::kDecode ? Isa::unzip(a, b) : Isa::zip(a, b);
        Isa::store(pair, a);
        Isa::store(pair + kWidth, b);
      }
    }
  }

  static void logits(Rows<Real> queries, int rows, const CacheRows& keys, Real scale, Real* logits,
                     Ahead& ahead) {
    with_word(keys.dtype, [&]<class T>(T) {
      in_groups(keys, rows, [&]<int kRows>(int64_t offset, int64_t row, Count<kRows>) {
        logit_rows<T, kRows>({queries.data + row * queries.pitch, queries.pitch}, keys, offset, scale,
                             logits + row * kDecodeTile, ahead, groups_in(rows));
      });
    });
  }

  static void softmax(Real* logits, int rows, Real* maximum, Real* sum, Rows<Real> out) {
    constexpr int kBatch = 4;
    for (int64_t r = 0; r < rows; ++r, logits += kDecodeTile) {
      const Vec old = Isa::splat(maximum[r]);
      Vec best = old;
      HEEDFUL_UNROLLED for (int j = 0; j < kDecodeTile; j += kWidth) {
        best = Isa::max(best, Isa::load(logits + j));
      }
      best = Isa::reduce(best, [](Vec a, Vec b) { return Isa::max(a, b); });
      const Vec offset = Softmax<Isa>::finite_maximum(best);
      if (best[0] != old[0]) {
        const Vec rescale = Exponential<Isa>::exp(old - offset);
        maximum[r] = best[0];
        sum[r] *= rescale[0];
        for (Real* at = out.data + r * out.pitch; at < out.data + (r + 1) * out.pitch; at += kWidth) {
          Isa::store(at, Isa::load(at) * rescale);
        }
      }
      Vec total{};
      for (Real* at = logits; at < logits + kDecodeTile; at += kBatch * kWidth) {
        Vec x[kBatch];
        HEEDFUL_UNROLLED for (int i = 0; i < kBatch; ++i) x[i] = Isa::load(at + i * kWidth) - offset;
        Exponential<Isa>::exp(x);
        HEEDFUL_UNROLLED for (int i = 0; i < kBatch; ++i) Isa::store(at + i * kWidth, x[i]);
        HEEDFUL_UNROLLED for (const Vec weight : x) total += weight;
      }
      sum[r] += Isa::reduce(total, [](Vec a, Vec b) { return a + b; })[0];
    }
  }

  static void values(Real* weights, int rows, const CacheRows& values, Rows<Real> out, Ahead& ahead) {
    if constexpr (Isa::kPerWord == 2) {
      for (Real* row = weights; row < weights + int64_t{values.heads} * rows * kDecodeTile;
           row += kDecodeTile) {
        for (int j = 0; j < values.count; j += 2 * kWidth) {
          Isa::store(row + j / 2, Isa::side_by_side(Isa::load(row + j), Isa::load(row + j + kWidth)));
        }
      }
    }
    with_word(values.dtype, [&]<class T>(T) {
      in_groups(values, rows, [&]<int kRows>(int64_t offset, int64_t row, Count<kRows>) {
        value_rows<T, kRows>(weights + row * kDecodeTile, values, offset,
                             {out.data + row * out.pitch, out.pitch}, ahead, groups_in(rows));
      });
    });
  }

 private:
  static constexpr int kWidth = Isa::kWidth;
  static constexpr int kGroup = 4;  // queries that share a load
  static constexpr int kSums = Isa::kDecodeSums;
  static constexpr int kSpan = lesser(2, kStrip / kWidth);  // vectors that are read together

  // Whether two vectors get the even and the odd columns: for bf16, that is one operation each.
  template <class T>
  static constexpr bool kSplits = std::is_same_v<T, Bfloat16> && kSpan == 2 && sizeof(Real) == 4;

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

  // Calls visit(the head's offset, first row, constant size).
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void in_groups(const CacheRows& cache, int rows, Visit visit) {
    int64_t row = 0;
    for (int64_t head = 0; head < cache.heads; ++head) {
      const int64_t offset = cache.offset + head * cache.head_stride;
      const int64_t end = (head + 1) * rows;
      for (; row + kGroup <= end; row += kGroup) visit(offset, row, Count<kGroup>{});
      for (; row + 2 <= end; row += 2) visit(offset, row, Count<2>{});
      for (; row < end; ++row) visit(offset, row, Count<1>{});
    }
  }

  // kSpan vectors.
  template <class T>
  static HEEDFUL_FORCE_INLINE void read_span(const char* from, Vec* to) {
    if constexpr (kSplits<T>) {
      const auto pairs = __builtin_bit_cast(typename Isa::Words, Isa::in_register(Isa::load(from)));
      to[0] = __builtin_bit_cast(Vec, pairs << 16);
      to[1] = __builtin_bit_cast(Vec, pairs & 0xffff0000);
    } else {
      HEEDFUL_UNROLLED for (int v = 0; v < kSpan; ++v) {
        to[v] = Isa::read(reinterpret_cast<const T*>(from) + v * kWidth);
      }
    }
  }

  template <class T, int kRows>
  static __attribute__((noinline)) void logit_rows(Rows<Real> queries, const CacheRows& cache, int64_t offset,
                                                   Real scale, Real* logits, Ahead& ahead, int passes) {
    constexpr int kKeys = kSums / kRows;
    constexpr int kSpanBytes = kSpan * kWidth * sizeof(T);
    const CacheRows keys = cache;  // which the stores cannot alias
    const Real* const end = queries.data + keys.columns / Isa::kPerWord;
    Pacer<Isa, kKeys * kSpanBytes> pacer(ahead, passes);
    for (int first = 0; first < keys.count; first += kKeys) {
      const char* rows[kKeys];
      HEEDFUL_UNROLLED for (int j = 0; j < kKeys; ++j) rows[j] = keys.rows[first + j];
      Vec sums[kSums] = {};
      int64_t byte = offset;
      const Real* column = queries.data;
      do {
        pacer.advance();
        add_logits<T, kRows>(sums, {column, queries.pitch}, rows, byte);
        byte += kSpanBytes;
        column += kSpan * kWidth;
      } while (column != end);
      Real totals[kSums];
      HEEDFUL_UNROLLED for (int i = 0; i < kSums; i += kWidth) {
        Isa::store(totals + i, Isa::lane_sums(sums + i) * scale);
      }
      HEEDFUL_UNROLLED for (int64_t r = 0; r < kRows; ++r) {
        std::memcpy(logits + r * kDecodeTile + first, totals + r * kKeys, kKeys * sizeof(Real));
      }
    }
  }

  // For one span of columns. Whichever are fewer, the keys or the queries, stay in registers.
  template <class T, int kRows, int kKeys>
  static HEEDFUL_FORCE_INLINE void add_logits(Vec* sums, Rows<const Real> queries,
                                              const char* const (&rows)[kKeys], int64_t byte) {
    const auto query = [&](int r, int v) __attribute__((always_inline)) {
      return Isa::in_register(Isa::load(queries.data + r * queries.pitch + v * kWidth));
    };
    Vec key[kKeys][kSpan];
    if constexpr (kKeys <= kRows) {
      HEEDFUL_UNROLLED for (int j = 0; j < kKeys; ++j) read_span<T>(rows[j] + byte, key[j]);
      HEEDFUL_UNROLLED for (int v = 0; v < kSpan; ++v) {
        HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
          const Vec x = query(r, v);
          HEEDFUL_UNROLLED for (int j = 0; j < kKeys; ++j) {
            sums[r * kKeys + j] = Isa::dot(sums[r * kKeys + j], x, key[j][v]);
          }
        }
      }
    } else {
      Vec x[kRows * kSpan];
      HEEDFUL_UNROLLED for (int i = 0; i < kRows * kSpan; ++i) x[i] = query(i % kRows, i / kRows);
      HEEDFUL_UNROLLED for (int j = 0; j < kKeys; ++j) {
        read_span<T>(rows[j] + byte, key[j]);
        HEEDFUL_UNROLLED for (int i = 0; i < kRows * kSpan; ++i) {
          Vec& sum = sums[i % kRows * kKeys + j];
          sum = Isa::dot(sum, x[i], key[j][i / kRows]);
        }
      }
    }
  }

  // For one word of weights in each row.
  template <class T, int kRows, int kVectors>
  static HEEDFUL_FORCE_INLINE void add_values(Vec (&sums)[kRows][kVectors], const Real* weights,
                                              const char* const* rows, int64_t byte) {
    Vec value[kVectors];
    if constexpr (Isa::kPerWord == 2) {
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; v += 2) {
        value[v] = Isa::load(rows[0] + byte + v / 2 * sizeof(Vec));
        value[v + 1] = Isa::load(rows[1] + byte + v / 2 * sizeof(Vec));
        Isa::stack_unordered(value[v], value[v + 1]);
      }
    } else {
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; v += kSpan) {
        read_span<T>(rows[0] + byte + v * kWidth * sizeof(T), value + v);
      }
    }
    HEEDFUL_UNROLLED for (int64_t r = 0; r < kRows; ++r) {
      const Vec weight = Isa::splat(Isa::template load<Real>(weights + r * kDecodeTile));
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::dot(sums[r][v], weight, value[v]);
    }
  }

  template <class T, int kRows>
  static __attribute__((noinline)) void value_rows(const Real* weights, const CacheRows& cache,
                                                   int64_t offset, Rows<Real> out, Ahead& ahead, int passes) {
    constexpr int kWide = lesser(kSums / kRows, 4);
    constexpr int kNarrow = kSpan * Isa::kPerWord;
    CacheRows values = cache;
    values.offset = offset;
    const int rest = value_columns<T, kRows, kWide>(weights, values, 0, out, ahead, passes);
    if constexpr (kWide > kNarrow)
      value_columns<T, kRows, kNarrow>(weights, values, rest, out, ahead, passes);
  }

  // Takes kVectors at a time from `column` on, and returns the first column that is left.
  template <class T, int kRows, int kVectors>
  static HEEDFUL_FORCE_INLINE int value_columns(const Real* weights, const CacheRows& values, int column,
                                                Rows<Real> out, Ahead& ahead, int passes) {
    constexpr int kRun = 4;
    constexpr int kColumns = kVectors * kWidth;
    constexpr int kColumnBytes = sizeof(T) / Isa::kPerWord;
    Pacer<Isa, kRun * kColumns * kColumnBytes> pacer(ahead, passes);
    for (; column + kColumns <= values.columns; column += kColumns) {
      const int64_t byte = values.offset + int64_t{column} * kColumnBytes;
      Vec sums[kRows][kVectors] = {};
      int64_t first = 0;
      do {  // keys past the count have no weight
        pacer.advance();
        HEEDFUL_UNROLLED for (int j = 0; j < kRun; j += Isa::kPerWord) {
          add_values<T>(sums, weights + first / Isa::kPerWord + j / Isa::kPerWord, values.rows + first + j,
                        byte);
        }
        first += kRun;
      } while (first < values.count);
      HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
        if constexpr (Isa::kPerWord == 2) {
          HEEDFUL_UNROLLED for (int v = 0; v < kVectors; v += 2) {
            Isa::restore_order(sums[r][v], sums[r][v + 1]);
          }
        }
        HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
          Real* const to = out.data + r * out.pitch + column + v * kWidth;
          Isa::store(to, Isa::load(to) + sums[r][v]);
        }
      }
    }
    return column;
  }
};

}  // namespace heedful::cpu
