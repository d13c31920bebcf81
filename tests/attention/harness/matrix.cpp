#include "harness/matrix.h"

#include <array>
#include <cstring>

#include "harness/number.h"

namespace harness {
namespace {

constexpr int kTileRows = 4;

// `b` is cut into panels as wide as a tile of the product, whose sums stay in registers.
template <class Real, int kVectorBytes>
class Multiplier {
 public:
  [[gnu::always_inline]] static void multiply(const Factor& a, const Factor& b, Matrix& c) {
    thread_local Multiplier kept;
    Multiplier& own = kept;
    // A row's zero need not be skipped alone if it meets only finite numbers.
    const int64_t tiled_rows = own.pack(b) ? a.rows - a.rows % kTileRows : 0;
    for (int64_t i = 0; i < tiled_rows; i += kTileRows) own.multiply_rows<kTileRows>(a, i, c);
    for (int64_t i = tiled_rows; i < a.rows; ++i) own.multiply_rows<1>(a, i, c);
  }

 private:
  static constexpr int kTileVectors = kVectorBytes == 16 ? 4 : 2;
  static constexpr int64_t kColumns = int64_t{kTileVectors} * kVectorBytes / sizeof(Real);
  using Vector [[gnu::vector_size(kVectorBytes)]] = Real;

  // Returns whether all is finite.
  [[gnu::always_inline]] bool pack(Factor b) {
    panels_.resize((b.columns + kColumns - 1) / kColumns * b.rows * kColumns);
    Real* next = panels_.data();
    for (int64_t first = 0; first < b.columns; first += kColumns) {
      const int64_t count = std::min(kColumns, b.columns - first);
      for (int64_t k = 0; k < b.rows; ++k, next += kColumns) {
        std::fill_n(next, kColumns, 0);
        for (int64_t j = 0; j < count; ++j) next[j] = static_cast<Real>(b(k, first + j));
      }
    }
    int others = 0;
    for (const Real value : panels_) others |= static_cast<int>(!std::isfinite(value));
    return others == 0;
  }

  template <int kRows>
  [[gnu::always_inline]] void multiply_rows(Factor a, int64_t first_row, Matrix& c) {
    factors_.resize(a.columns * kTileRows);
    depths_.resize(a.columns);
    int64_t count = 0;
    for (int64_t k = 0, depth = a.columns; k < depth; ++k) {
      Real size = 0;
#pragma GCC unroll 4
      for (int i = 0; i < kRows; ++i)
        size += std::abs(factors_[count * kRows + i] = static_cast<Real>(a(first_row + i, k)));
      depths_[count] = k * kColumns;
      count += size != 0 ? 1 : 0;
    }

    for (int64_t first = 0; first < c.columns; first += kColumns) {
      const Real* panel = panels_.data() + first * a.columns;
      Vector sums[kRows][kTileVectors] = {};
      for (int64_t n = 0; n < count; ++n) {
#pragma GCC unroll 4
        for (int part = 0; part < kTileVectors; ++part) {
          Vector terms;
          std::memcpy(&terms, panel + depths_[n] + kColumns / kTileVectors * part, sizeof terms);
#pragma GCC unroll 4
          for (int i = 0; i < kRows; ++i) sums[i][part] += factors_[n * kRows + i] * terms;
        }
      }
      std::array<std::array<Real, kColumns>, kRows> tile;
      std::memcpy(tile.data(), sums, sizeof sums);
      for (int i = 0; i < kRows; ++i) {
        double* row = &c(first_row + i, first);
        for (int64_t j = 0, end = std::min(kColumns, c.columns - first); j < end; ++j) row[j] = tile[i][j];
      }
    }
  }

  std::vector<Real> panels_;
  // The columns in which some of the tile's rows of `a` are not zero, and their places in a panel.
  std::vector<Real> factors_;
  std::vector<int64_t> depths_;
};

template <int kVectorBytes>
[[gnu::always_inline]] inline void multiply_in(const Factor& a, const Factor& b, bool in_fp64, Matrix& c) {
  if (in_fp64) return Multiplier<double, kVectorBytes>::multiply(a, b, c);
  Multiplier<float, kVectorBytes>::multiply(a, b, c);
}

// GCC keeps a vector that is wider than the processor's in memory. The width changes no sum's order.
HARNESS_VECTORISED void multiply(const Factor& a, const Factor& b, bool in_fp64, Matrix& c) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return multiply_in<64>(a, b, in_fp64, c);
  multiply_in<32>(a, b, in_fp64, c);
#else
  multiply_in<16>(a, b, in_fp64, c);
#endif
}

}  // namespace

Matrix product(const Factor& a, const Factor& b, heedful_dtype precision) {
  Matrix c(a.rows, b.columns);
  multiply(a, b, precision == HEEDFUL_FLOAT64, c);
  round_all(c.values, precision);
  return c;
}

}  // namespace harness
