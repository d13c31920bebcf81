// Moves between tensors of any type and strides, and scratch rows.
#pragma once

#include "cpu/isa/vectors.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

// Calls visit with a value of the C++ type that dtype names.
template <class Real, class Visit>
HEEDFUL_FORCE_INLINE void with_element(DType dtype, Visit visit) {
  if (dtype == DType::kFloat32) {
    visit(float{});
  } else if constexpr (sizeof(Real) == 8) {
    visit(double{});
  } else if (dtype == DType::kBfloat16) {
    visit(Bfloat16{});
  } else {
    visit(Float16{});
  }
}

template <class Isa>
class Copies {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static void load(const Matrix& from, int rows, int columns, Rows<Real> to) {
    with_element<Real>(from.dtype, [&]<class T>(T) {
      convert<T, kWidth>(from, rows, columns, to, [](const T* x) { return Isa::read(x); });
    });
  }

  static void load_words(const Matrix& from, int rows, int columns, Rows<Real> to) {
    if constexpr (Isa::kPerWord == 1) {
      load(from, rows, columns, to);
    } else if (from.dtype == DType::kBfloat16) {
      convert<Bfloat16, 2 * kWidth>(from, rows, columns, to, [](const Bfloat16* x) { return Isa::load(x); });
    } else {
      convert<float, 2 * kWidth>(from, rows, columns, to, [](const float* x) {
        return Isa::side_by_side(Isa::load(x), Isa::load(x + kWidth));
      });
    }
  }

  static void load_stacked(const Matrix& from, int rows, int columns, Rows<Real> to) {
    if constexpr (Isa::kPerWord == 1) {
      load(from, rows, columns, to);
    } else if (from.dtype == DType::kBfloat16) {
      stack<Bfloat16>(from, rows, columns, to);
    } else {
      stack<float>(from, rows, columns, to);
    }
  }

  static void store(Rows<Real> from, int rows, int columns, const Real* scales, int scale_step,
                    const Matrix& to) {
    with_element<Real>(to.dtype, [&]<class T>(T) {
      const Matrix target = to;
      const int direct = target.column == 1 ? columns - columns % kWidth : 0;
      for (int64_t r = 0; r < rows; ++r) {
        const Real* const source = from.data + r * from.pitch;
        T* const row = static_cast<T*>(target.data) + r * target.row;
        const Real scale = scales[r * scale_step];
        int c = 0;
        for (; c < direct; c += kWidth) Isa::write(row + c, Isa::load(source + c) * scale);
        for (; c < columns; c += kWidth) {
          T piece[kWidth];
          Isa::write(piece, Isa::load(source + c) * scale);
          for (int i = 0; i < kWidth && c + i < columns; ++i) row[(c + i) * target.column] = piece[i];
        }
      }
    });
  }

  template <bool kAdd>
  static void transpose(Rows<Real> from, int rows, int columns, Rows<Real> to) {
    for (int r = 0; r < round_up(rows, kStrip); r += kWidth) {
      for (int c = 0; c < round_up(columns, kStrip); c += kWidth) {
        Vec block[kWidth];
        const Real* source = from.data + r * from.pitch + c;
        HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i, source += from.pitch) block[i] = Isa::load(source);
        Isa::transpose(block);
        Real* target = to.data + c * to.pitch + r;
        HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i, target += to.pitch) {
          Isa::store(target, kAdd ? Isa::load(target) + block[i] : block[i]);
        }
      }
    }
  }

  static void add(Rows<Real> from, int rows, int columns, Rows<Real> to) {
    for (int64_t r = 0; r < rows; ++r) {
      const Real* const source = from.data + r * from.pitch;
      Real* const target = to.data + r * to.pitch;
      int c = 0;
      for (; c + kWidth <= columns; c += kWidth) {
        Isa::store(target + c, Isa::load(target + c) + Isa::load(source + c));
      }
      for (; c < columns; ++c) target[c] += source[c];
    }
  }

  static void row_dots(Rows<Real> a, Rows<Real> b, int columns, Real* dots) {
    for (int r = 0; r < kStrip; r += kWidth) {
      Vec sums[kWidth] = {};
      for (int c = 0; c < columns; c += kWidth) {
        HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i) {
          sums[i] += Isa::load(a.data + (r + i) * a.pitch + c) * Isa::load(b.data + (r + i) * b.pitch + c);
        }
      }
      Isa::store(dots + r, Isa::lane_sums(sums));
    }
  }

 private:
  static constexpr int kWidth = Isa::kWidth;

  // The slow way to kCount elements: up to `available` of them at any stride, then zeros.
  template <class T, int kCount>
  struct Gathered {
    T elements[kCount] = {};

    Gathered(const T* from, int64_t stride, int available) {
      for (int i = 0; i < kCount && i < available; ++i) elements[i] = from[i * stride];
    }
  };

  // `read` makes a vector of kCount elements.
  template <class T, int kCount, class Read>
  static HEEDFUL_FORCE_INLINE void convert(Matrix from, int rows, int columns, Rows<Real> to, Read read) {
    const int direct = from.column == 1 ? columns - columns % kCount : 0;
    const int padded = round_up(columns, kStrip / kWidth * kCount);
    for (int64_t r = 0; r < rows; ++r) {
      const T* const row = static_cast<const T*>(from.data) + r * from.row;
      Real* target = to.data + r * to.pitch;
      int c = 0;
      for (; c < direct; c += kCount, target += kWidth) Isa::store(target, read(row + c));
      for (; c < padded; c += kCount, target += kWidth) {
        Isa::store(target,
                   read(Gathered<T, kCount>(row + c * from.column, from.column, columns - c).elements));
      }
    }
  }

  template <class T>
  static void stack(Matrix from, int rows, int columns, Rows<Real> to) {
    for (int64_t r = 0; r < rows; r += 2) {
      const T* const upper = static_cast<const T*>(from.data) + r * from.row;
      const T* const lower = upper + from.row;
      const bool paired = r + 1 < rows;
      const int direct = paired && from.column == 1 ? columns - columns % kWidth : 0;
      Real* const target = to.data + r / 2 * to.pitch;
      int c = 0;
      for (; c < direct; c += kWidth) Isa::store(target + c, Isa::read_stacked(upper + c, lower + c));
      for (; c < columns; c += kWidth) {
        const Gathered<T, kWidth> first(upper + c * from.column, from.column, columns - c);
        const Gathered<T, kWidth> second(lower + c * from.column, from.column, paired ? columns - c : 0);
        Isa::store(target + c, Isa::read_stacked(first.elements, second.elements));
      }
    }
  }
};

}  // namespace heedful::cpu
