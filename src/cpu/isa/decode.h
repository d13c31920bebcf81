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
    const auto run = [&]<class T>(T) {
      in_groups(rows, ahead, [&](auto group, int64_t row, Ahead fetch) {
        logit_rows<T, group>({queries.data + row * queries.pitch, queries.pitch}, keys, scale,
                             logits + row * kDecodeTile, fetch);
      });
    };
    if constexpr (Isa::kPerWord == 2) {
      run(Real{});
    } else {
      with_element<Real>(keys.dtype, run);
    }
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

  static void values(const Real* weights, int rows, const CacheRows& values, const Real* rescale,
                     Rows<Real> out, Ahead ahead) {
    with_element<Real>(values.dtype, [&]<class T>(T) {
      in_groups(rows, ahead, [&](auto group, int64_t row, Ahead fetch) {
        constexpr int kWide = kSums / kGroup;
        const Real* const from = weights + row * kDecodeTile;
        const Rows<Real> to{out.data + row * out.pitch, out.pitch};
        int c = 0;
        for (; c + kWide * kWidth <= values.columns; c += kWide * kWidth, fetch.bytes = 0) {
          value_block<T, group, kWide>(from, values, c, rescale + row, to, fetch);
        }
        for (; c < values.columns; c += kWidth, fetch.bytes = 0) {
          value_block<T, group, 1>(from, values, c, rescale + row, to, fetch);
        }
      });
    });
  }

 private:
  static constexpr int kWidth = Isa::kWidth;
  static constexpr int kGroup = 4;  // queries that share a load
  static constexpr int kSums = Isa::kDecodeSums;

  // Calls visit(size of the group, its first row, what to fetch).
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void in_groups(int rows, Ahead ahead, Visit visit) {
    int row = 0;
    const auto groups_of = [&](auto size) __attribute__((always_inline)) {
      for (; row + size <= rows; row += size, ahead.bytes = 0) visit(size, row, ahead);
    };
    groups_of(std::integral_constant<int, kGroup>{});
    groups_of(std::integral_constant<int, 2>{});
    groups_of(std::integral_constant<int, 1>{});
  }

  static HEEDFUL_FORCE_INLINE void prefetch(Ahead ahead, int row) {
    constexpr int kCacheLine = 64;
    for (int byte = 0; byte < ahead.bytes; byte += kCacheLine)
      __builtin_prefetch(ahead.rows[row] + byte, 0, 2);
  }

  template <class T, int kRows>
  static __attribute__((noinline)) void logit_rows(Rows<Real> queries, CacheRows keys, Real scale,
                                                   Real* logits, Ahead ahead) {
    constexpr int kKeys = kSums / kRows;
    const int words = keys.columns / Isa::kPerWord;
    for (int first = 0; first < keys.count; first += kKeys) {
      for (int j = 0; j < kKeys; ++j) prefetch(ahead, first + j);
      Vec sums[kSums] = {};
      for (int c = 0; c < words; c += kWidth) {
        Vec query[kRows];
        HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
          query[r] = Isa::load(queries.data + r * queries.pitch + c);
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
  }

  template <class T, int kRows, int kVectors>
  static __attribute__((noinline)) void value_block(const Real* weights, CacheRows values, int column,
                                                    const Real* rescale, Rows<Real> out, Ahead ahead) {
    Vec sums[kRows][kVectors] = {};
    for (int j = 0; j < values.count; ++j) {
      prefetch(ahead, j);
      const T* const row = reinterpret_cast<const T*>(values.rows[j]) + column;
      Vec value[kVectors];
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) value[v] = Isa::read(row + v * kWidth);
      HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Real weight = weights[r * kDecodeTile + j];
        HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] += value[v] * weight;
      }
    }
    HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
        Real* const to = out.data + r * out.pitch + column + v * kWidth;
        Isa::store(to, Isa::load(to) * rescale[r] + sums[r][v]);
      }
    }
  }
};

}  // namespace heedful::cpu
