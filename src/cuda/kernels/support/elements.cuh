// Reads and writes floating tensors whose dtype is known only at run time.
#pragma once

#include "cuda/kernels/scores/store_rows.cuh"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda {

HEEDFUL_DEVICE float fast_exp(float x) { return fast_exp2(x * kLog2E); }
HEEDFUL_DEVICE float fast_log(float x) { return fast_log2(x) * kLn2; }

HEEDFUL_DEVICE uint32_t pack_as(DType dtype, float low, float high) {
  return dtype == DType::kBfloat16 ? pack<DType::kBfloat16>(low, high) : pack<DType::kFloat16>(low, high);
}

HEEDFUL_DEVICE float unpack_as(DType dtype, uint32_t pair, int half) {
  return dtype == DType::kBfloat16 ? unpack<DType::kBfloat16>(pair, half)
                                   : unpack<DType::kFloat16>(pair, half);
}

HEEDFUL_DEVICE float load_element(const View& view, int64_t offset) {
  return load_float(view.data, view.dtype, offset);
}

HEEDFUL_DEVICE void store_element(const View& view, int64_t offset, float x) {
  if (view.dtype == DType::kFloat32) {
    static_cast<float*>(view.data)[offset] = x;
  } else {
    static_cast<uint16_t*>(view.data)[offset] = static_cast<uint16_t>(pack_as(view.dtype, x, 0));
  }
}

// `left` counts the columns from the piece's first to the row's end; the others read as 0.
HEEDFUL_DEVICE void load_piece(float (&x)[kPiece], const Rows& from, int64_t offset, int64_t left) {
  const View& view = from.view;
  if (!from.aligned || left < kPiece) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) x[i] = i < left ? load_element(view, offset + i * view.column) : 0;
  } else if (view.dtype == DType::kFloat32) {
    const auto* source = reinterpret_cast<const Words4*>(static_cast<const float*>(view.data) + offset);
    const Words4 halves[2] = {source[0], source[1]};
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) x[i] = float_from_bits(halves[i / 4].word[i % 4]);
  } else {
    const Words4 pairs = *reinterpret_cast<const Words4*>(static_cast<const uint16_t*>(view.data) + offset);
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) x[i] = unpack_as(view.dtype, pairs.word[i / 2], i % 2);
  }
}

HEEDFUL_DEVICE Words4 words_of(const float* x) {
  return {{bits_of(x[0]), bits_of(x[1]), bits_of(x[2]), bits_of(x[3])}};
}

HEEDFUL_DEVICE void store_piece(const Rows& to, int64_t offset, int64_t left, const float (&x)[kPiece]) {
  const View& view = to.view;
  if (!to.aligned || left < kPiece) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) {
      if (i < left) store_element(view, offset + i * view.column, x[i]);
    }
  } else if (view.dtype == DType::kFloat32) {
    auto* target = reinterpret_cast<Words4*>(static_cast<float*>(view.data) + offset);
    target[0] = words_of(x);
    target[1] = words_of(x + 4);
  } else {
    Words4 pairs;
    HEEDFUL_UNROLL
    for (int i = 0; i < 4; ++i) pairs.word[i] = pack_as(view.dtype, x[2 * i], x[2 * i + 1]);
    *reinterpret_cast<Words4*>(static_cast<uint16_t*>(view.data) + offset) = pairs;
  }
}

// The sum over each group of `lanes` neighbours, the same in all of them.
HEEDFUL_DEVICE float sum_over_lanes(float x, int lanes) {
  for (int distance = 1; distance < lanes; distance *= 2) x += shuffle_xor(x, distance);
  return x;
}

// A thread's row of a RowGrid.
struct GridRow {
  BatchIndex batch;
  int64_t head = 0;
  int64_t row = 0;
  int first_column = 0;
  bool exists = false;  // threads without a row still take part in shuffles

  HEEDFUL_DEVICE int64_t in(const View& view, int column = 0) const {
    return view.offset(batch, head, row, column);
  }
};

// Calls visit(GridRow) equally often in all threads of a block.
template <class Visit>
HEEDFUL_DEVICE void for_each_row(const RowGrid& grid, Visit visit) {
  const int shift = lowest_bit(grid.lanes);
  const int64_t block_rows = kSupportThreads >> shift;
  for (int64_t first = block_index() * block_rows; first < grid.count; first += block_count() * block_rows) {
    int64_t index = first + (thread_index() >> shift);
    GridRow at;
    at.exists = index < grid.count;
    at.first_column = (thread_index() & (grid.lanes - 1)) * kPiece;
    at.head = grid.heads.peel(index);
    at.row = grid.rows.peel(index);
    at.batch.inner = grid.inner.peel(index);
    at.batch.outer = index;
    visit(at);
  }
}

HEEDFUL_DEVICE float in_tf32(float x) {
  return magnitude(x) < 1e38F ? float_from_bits((bits_of(x) + 0x1000U) & 0xffffe000U) : x;
}

// The dot product of a row of two tensors, or 0 if not `wanted`. All lanes call it. With
// kEager, four loads of 16-bit rows are in flight at once, which takes registers. With `b_in_tf32`, b's
// elements are rounded as an operand of a product is.
template <bool kEager = false>
HEEDFUL_DEVICE float row_dot(const RowGrid& grid, const GridRow& at, const Rows& a, const Rows& b,
                             bool wanted, bool b_in_tf32 = false) {
  float sum = 0;
  int column = at.first_column;
  const int stride = grid.lanes * kPiece;
  const DType dtype = a.view.dtype;
  const bool plain = kEager && a.aligned && b.aligned && dtype == b.view.dtype && dtype != DType::kFloat32;
  for (; wanted && plain && column + stride + kPiece <= grid.columns; column += 2 * stride) {
    const auto words = [&](const View& view, int n) {
      return *reinterpret_cast<const Words4*>(static_cast<const uint16_t*>(view.data) + at.in(view) + column +
                                              n * stride);
    };
    const Words4 x[2] = {words(a.view, 0), words(a.view, 1)};
    const Words4 y[2] = {words(b.view, 0), words(b.view, 1)};
    HEEDFUL_UNROLL
    for (int i = 0; i < 2 * kPiece; ++i) {
      sum = multiply_add(unpack_as(dtype, x[i / kPiece].word[i / 2 % 4], i % 2),
                         unpack_as(dtype, y[i / kPiece].word[i / 2 % 4], i % 2), sum);
    }
  }
  for (; wanted && column < grid.columns; column += stride) {
    float x[kPiece];
    float y[kPiece];
    load_piece(x, a, at.in(a.view, column), grid.columns - column);
    load_piece(y, b, at.in(b.view, column), grid.columns - column);
    HEEDFUL_UNROLL
    for (int i = 0; i < kPiece; ++i) sum = multiply_add(x[i], b_in_tf32 ? in_tf32(y[i]) : y[i], sum);
  }
  return sum_over_lanes(sum, grid.lanes);
}

}  // namespace heedful::cuda
