// Matrices of doubles, and their products as a BLAS would make them in some dtype.
#pragma once

#include <cstdint>

#include "harness/doubles.h"
#include "heedful/heedful.h"

namespace harness {

// A matrix, or its transpose, in place.
struct Factor {
  double operator()(int64_t row, int64_t column) const { return data[row * row_step + column * column_step]; }

  const double* data;
  int64_t rows, columns;
  int64_t row_step, column_step;
};

struct Matrix {
  Matrix(int64_t row_count, int64_t column_count)
      : rows(row_count), columns(column_count), values(rows * columns) {}

  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }
  operator Factor() const { return {values.data(), rows, columns, columns, 1}; }

  int64_t rows, columns;
  Doubles values;
};

inline Factor transposed(const Matrix& a) { return {a.values.data(), a.columns, a.rows, 1, a.columns}; }

// Each element is summed in the order of its terms, in fp32 for the shorter dtypes, and then rounded. Zeros
// of `a` are skipped, so that a hidden key's NaN stays hidden.
Matrix product(const Factor& a, const Factor& b, heedful_dtype precision);

}  // namespace harness
