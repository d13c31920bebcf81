// The one matrix product behind all seven of attention: words of A are broadcast against vectors of B.
#pragma once

#include "cpu/isa/vectors.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

template <class Isa>
class Products {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static void multiply(const Product<Real>& product) { columns<Isa::kBlockVectors>(product, 0); }

 private:
  static constexpr int kWidth = Isa::kWidth;

  // The lanes from `lane` on. A column of B stays in the cache while the rows of A pass.
  template <int kVectors>
  static HEEDFUL_FORCE_INLINE void columns(const Product<Real>& product, int lane) {
    for (; lane + kVectors * kWidth <= product.lanes; lane += kVectors * kWidth) {
      rows<Isa::kBlockRows, kVectors>(product, 0, lane);
    }
    constexpr int kFewer = kVectors - greater(1, kStrip / kWidth);
    if constexpr (kFewer > 0) columns<kFewer>(product, lane);
  }

  template <int kRows, int kVectors>
  static HEEDFUL_FORCE_INLINE void rows(const Product<Real>& product, int row, int lane) {
    if (row + kRows <= product.rows) row = blocks<kRows, kVectors>(product, row, lane);
    if constexpr (kRows > 1) rows<(kRows > 2 ? kRows - 2 : 1), kVectors>(product, row, lane);
  }

  // As many whole blocks as there are from `row` on; returns the row after them.
  template <int kRows, int kVectors>
  static __attribute__((noinline)) int blocks(const Product<Real>& product, int row, int lane) {
    for (; row + kRows <= product.rows; row += kRows) {
      fetch(*product.wanted, kRows * kVectors * sizeof(Vec) * 2 / 3);
      block<kRows, kVectors>(product, row, lane);
    }
    return row;
  }

  // At most 16 lines a block, so that none waits for room in the queue of misses.
  static HEEDFUL_FORCE_INLINE void fetch(Wanted& wanted, int bytes) {
    if (wanted.count == 0) return;
    for (wanted.credit += bytes; wanted.credit > 0 && wanted.count > 0;) {
      Stretch& top = wanted.stretches[wanted.count - 1];
      for (int byte = 0; byte < top.bytes; byte += kCacheLine) __builtin_prefetch(top.row + byte, 0, 2);
      wanted.credit -= top.bytes;
      top.row += top.stride;
      if (--top.rows == 0) --wanted.count;
    }
    wanted.credit = lesser(wanted.credit, 0);
  }

  // The sums start from zero and meet C at the end, so rounding errors grow with the number of tiles, not of
  // keys.
  template <int kRows, int kVectors>
  static HEEDFUL_FORCE_INLINE void block(const Product<Real>& product, int row, int lane) {
    Vec sums[kRows][kVectors] = {};
    const Real* a = product.a + row * product.a_row;
    const Real* b = product.b.data + lane;
    int steps = product.depth;
    do {
      Vec line[kVectors];
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) line[v] = Isa::load(b + v * kWidth);
      HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r) {
        const Vec word = Isa::splat(Isa::template load<Real>(a + r * product.a_row));
        HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) sums[r][v] = Isa::dot(sums[r][v], word, line[v]);
      }
      a += product.a_depth;
      b += product.b.pitch;
    } while (--steps > 0);

    const int64_t pitch = product.c.pitch;
    const auto finish = [&](auto update) __attribute__((always_inline)) {
      Real* c = product.c.data + row * pitch + lane;
      HEEDFUL_UNROLLED for (int r = 0; r < kRows; ++r, c += pitch) {
        asm volatile("" : "+r"(c));  // or GCC works out every address beforehand, and spills them
        HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
          Isa::store(c + v * kWidth, update(sums[r][v], c + v * kWidth, v));
        }
      }
    };
    if (product.update == Update::kAssign) {
      const Real scale = product.scale;
      finish([&](Vec sum, const Real*, int) { return sum * scale; });
    } else if (product.update == Update::kAdd) {
      finish([&](Vec sum, const Real* old, int) { return Isa::load(old) + sum; });
    } else {
      Vec rescale[kVectors];
      HEEDFUL_UNROLLED for (int v = 0; v < kVectors; ++v) {
        rescale[v] = Isa::load(product.rescale + lane + v * kWidth);
      }
      finish([&](Vec sum, const Real* old, int v) { return Isa::load(old) * rescale[v] + sum; });
    }
  }
};

}  // namespace heedful::cpu
