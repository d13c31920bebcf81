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

// Also for the types that are only read, and only by a copy.
template <class Real, class Visit>
HEEDFUL_FORCE_INLINE void with_source(DType dtype, Visit visit) {
  if constexpr (sizeof(Real) == 4) {
    if (dtype == DType::kFloat8E4m3) return visit(Float8E4m3{});
    if (dtype == DType::kFloat8E5m2) return visit(Float8E5m2{});
  }
  with_element<Real>(dtype, visit);
}

template <class Isa>
class Copies {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static void load(const Matrix& from, int rows, int columns, Rows<Real> to) {
    with_source<Real>(from.dtype, [&]<class T>(T) {
      convert<T, kWidth>(from, rows, columns, to, [](const T* x) { return Isa::read(x); });
    });
  }

  static void load_words(const Matrix& from, int rows, int columns, Rows<Real> to) {
    if constexpr (Isa::kPerWord == 1) {
      load(from, rows, columns, to);
    } else {
      with_source<Real>(from.dtype, [&]<class T>(T) {
        convert<T, 2 * kWidth>(from, rows, columns, to, [](const T* x) {
          if constexpr (std::is_same_v<T, Bfloat16>) return Isa::load(x);
          return Isa::side_by_side(Isa::read(x), Isa::read(x + kWidth));
        });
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
      const bool direct = target.column == 1 && columns >= kWidth;
      for (int64_t r = 0; r < rows; ++r) {
        const Real* const source = from.data + r * from.pitch;
        T* const row = static_cast<T*>(target.data) + r * target.row;
        const Real scale = scales[r * scale_step];
        if (direct) {
          in_overlapping_steps<kWidth>(columns,
                                       [&](int c) { Isa::write(row + c, Isa::load(source + c) * scale); });
          continue;
        }
        for (int c = 0; c < columns; c += kWidth) {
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
        load_block(from.data + r * from.pitch + c, from.pitch, block);
        Isa::transpose(block);
        Real* target = to.data + c * to.pitch + r;
        HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i, target += to.pitch) {
          stepped(target);
          Isa::store(target, kAdd ? Isa::load(target) + block[i] : block[i]);
        }
      }
    }
  }

  static void copy_and_transpose(Rows<Real> from, int columns, Rows<Real> copy, Rows<Real> to) {
    for (int r = 0; r < kStrip; r += kWidth) {
      for (int c = 0; c < columns; c += kWidth) {
        Vec block[kWidth];
        load_block(from.data + r * from.pitch + c, from.pitch, block);
        store_block(block, copy.data + r * copy.pitch + c, copy.pitch);
        Isa::transpose(block);
        store_block(block, to.data + c * to.pitch + r, to.pitch);
      }
    }
  }

  static void store_transposed(Rows<Real> from, int rows, int columns, const Real* scales, const Matrix& to) {
    with_element<Real>(to.dtype, [&]<class T>(T) {
      const Matrix target = to;
      for (int r = 0; r < rows; r += kWidth) {
        const Vec scale = Isa::load(scales + r);
        for (int next = 0; next < columns; next += kWidth) {
          const int c = lesser(next, columns - kWidth);  // the last block may overlap the one before
          Vec block[kWidth];
          load_block(from.data + c * from.pitch + r, from.pitch, block);
          HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i) block[i] *= scale;
          Isa::transpose(block);
          T* row = static_cast<T*>(target.data) + r * target.row + c;
          HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i, row += target.row) {
            if (r + i < rows) Isa::write(stepped(row), block[i]);
          }
        }
      }
    });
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

  template <bool kOfPairs>
  static void row_dots(Rows<Real> a, Rows<Real> b, int columns, Real* dots) {
    for (int r = 0; r < kStrip; r += kWidth) {
      Vec sums[kWidth] = {};
      for (int c = 0; c < columns; c += kWidth) {
        HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i) {
          const Vec x = Isa::load(a.data + (r + i) * a.pitch + c);
          const Vec y = Isa::load(b.data + (r + i) * b.pitch + c);
          sums[i] = kOfPairs ? Isa::dot(sums[i], x, y) : sums[i] + x * y;
        }
      }
      Isa::store(dots + r, Isa::lane_sums(sums));
    }
  }

 private:
  static constexpr int kWidth = Isa::kWidth;

  // Or GCC works out the address of every row beforehand, and spills them.
  template <class T>
  static HEEDFUL_FORCE_INLINE T* stepped(T*& row) {
    asm volatile("" : "+r"(row));
    return row;
  }

  static HEEDFUL_FORCE_INLINE void load_block(const Real* from, int64_t pitch, Vec* block) {
    HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i, from += pitch) block[i] = Isa::load(stepped(from));
  }

  static HEEDFUL_FORCE_INLINE void store_block(const Vec* block, Real* to, int64_t pitch) {
    HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i, to += pitch) Isa::store(stepped(to), block[i]);
  }

  // Calls visit(first) for runs of kCount that cover at least as many. The last may overlap the one before
  // it, which spares odd sizes a loop over single elements.
  template <int kCount, class Visit>
  static HEEDFUL_FORCE_INLINE void in_overlapping_steps(int count, Visit visit) {
    for (int first = 0; first + kCount < count; first += kCount) visit(first);
    visit(count - kCount);
  }

  static HEEDFUL_FORCE_INLINE void clear_last_strip(Real* row, int words) {
    for (int c = words - words % kWidth; c < round_up(words, kStrip); c += kWidth) Isa::store(row + c, Vec{});
  }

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
    constexpr int kPerWord = kCount / kWidth;
    const bool direct = from.column == 1 && columns >= kCount && columns % kPerWord == 0;
    const int padded = round_up(columns, kStrip / kWidth * kCount);
    for (int64_t r = 0; r < rows; ++r) {
      const T* const row = static_cast<const T*>(from.data) + r * from.row;
      Real* target = to.data + r * to.pitch;
      if (direct) {
        if (padded != columns) clear_last_strip(target, columns / kPerWord);
        in_overlapping_steps<kCount>(
            columns, [&](int c) { Isa::store(target + static_cast<unsigned>(c) / kPerWord, read(row + c)); });
        continue;
      }
      for (int c = 0; c < padded; c += kCount, target += kWidth) {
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
      Real* const target = to.data + r / 2 * to.pitch;
      if (paired && from.column == 1 && columns >= kWidth) {
        clear_last_strip(target, columns);
        in_overlapping_steps<kWidth>(
            columns, [&](int c) { Isa::store(target + c, Isa::read_stacked(upper + c, lower + c)); });
        continue;
      }
      for (int c = 0; c < columns; c += kWidth) {
        const Gathered<T, kWidth> first(upper + c * from.column, from.column, columns - c);
        const Gathered<T, kWidth> second(lower + c * from.column, from.column, paired ? columns - c : 0);
        Isa::store(target + c, Isa::read_stacked(first.elements, second.elements));
      }
    }
  }
};

}  // namespace heedful::cpu
