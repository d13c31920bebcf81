// Small helpers for scratch rows, and for the rows of tensors.
#pragma once

#include <cstring>
#include <limits>
#include <optional>
#include <utility>

#include "core/backend.h"
#include "core/fp8.h"
#include "core/sequence.h"
#include "cpu/kernels.h"
#include "cpu/team.h"

namespace heedful::cpu {

template <class Real>
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();

template <class Real>
constexpr DType kDType = sizeof(Real) == 8 ? DType::kFloat64 : DType::kFloat32;

inline Range intersection(Range a, Range b) { return {greater(a.begin, b.begin), lesser(a.end, b.end)}; }

inline Range hull(Range a, Range b) {
  if (a.empty()) return b;
  return b.empty() ? a : Range{lesser(a.begin, b.begin), greater(a.end, b.end)};
}

// At most `size` from `begin` on, within `bounds`.
inline Range run_in(Range bounds, int64_t begin, int64_t size) {
  return {static_cast<int32_t>(clamped<int64_t>(begin, bounds.begin, bounds.end)),
          static_cast<int32_t>(clamped<int64_t>(begin + size, bounds.begin, bounds.end))};
}

inline Range used_keys(const Sequence& sequence) { return {sequence.kv_start, sequence.kv_length}; }

// What turns a product of the stored q and k into a score.
inline double score_scale(const Problem& problem, BatchIndex batch, int64_t kv_head) {
  return problem.scale * scale_at(problem.q_scale, batch, kv_head) *
         scale_at(problem.k_scale, batch, kv_head);
}

// What multiplies the weighted sum of the stored v.
inline double out_scale(const Problem& problem, BatchIndex batch, int64_t kv_head) {
  return problem.dropout.keep_scale * scale_at(problem.v_scale, batch, kv_head);
}

// An odd number of strips, so that a column does not crowd into a few sets of the cache.
constexpr int64_t pitch_for(int64_t columns) { return round_up<int64_t>(columns, kStrip) | kStrip; }

template <class Real>
Rows<Real> take_rows(Call& call, int64_t rows, int64_t pitch) {
  return {call.take<Real>(rows * pitch), pitch};
}

// For a tile of scores, or anything laid out like them.
template <class Real>
Rows<Real> take_scores(Call& call, bool wanted = true) {
  return take_rows<Real>(call, wanted ? kKeyTile : 0, kScorePitch);
}

template <class Real>
Rows<Real> from_row(Rows<Real> rows, int64_t row, int64_t column = 0) {
  return {rows.data + row * rows.pitch + column, rows.pitch};
}

template <class Real>
void clear(Rows<Real> rows, int64_t count) {
  if (count > 0 && rows.pitch > 0) std::memset(rows.data, 0, count * rows.pitch * sizeof(Real));
}

// The problem's batch and the view's slices of heads, except where it is broadcast.
inline Extent own_extent(const Problem& problem, const View& view, int64_t rows) {
  return {view.outer != 0 ? problem.outer_batch : 1, view.inner != 0 ? problem.inner_batch : 1,
          view.head != 0 ? problem.heads / view.heads_per_slice : 1, rows};
}

// A compact tensor in the workspace.
template <class T>
View take_view(Call& call, DType dtype, const Extent& extent, int64_t columns, int64_t copies = 1) {
  View view{call.take<T>(copies * extent.total_rows() * columns), dtype};
  int64_t stride = 1;
  const auto next = [&](int64_t size) { return size == 1 ? 0 : std::exchange(stride, stride * size); };
  view.column = next(columns);
  view.row = next(extent.rows);
  view.head = next(extent.heads);
  view.inner = next(extent.inner);
  view.outer = next(extent.outer);
  return view;
}

inline Matrix matrix_at(const View& view, BatchIndex batch, int64_t head, int64_t row, int64_t column = 0) {
  return {static_cast<char*>(view.data) + view.offset(batch, head, row, column) * size_of(view.dtype),
          view.dtype, view.row, view.column};
}

template <class Real>
Matrix as_matrix(Rows<Real> rows) {
  return {rows.data, kDType<Real>, rows.pitch, 1};
}

// Rows of words that are pairs of bf16, seen as a tensor again.
template <class Real>
Matrix as_bfloat16(Rows<Real> words) {
  return {words.data, DType::kBfloat16, 2 * words.pitch, 1};
}

// The tensor's own rows, if they are words already and `columns` is a multiple of `unit` words, a power of 2.
template <class Real>
std::optional<Rows<Real>> in_place(const Matrix& matrix, int per_word, int columns, int unit) {
  if (matrix.dtype != (per_word == 2 ? DType::kBfloat16 : kDType<Real>) || matrix.column != 1 ||
      (columns & (unit * per_word - 1)) != 0 || (matrix.row & (per_word - 1)) != 0 ||
      reinterpret_cast<uintptr_t>(matrix.data) % sizeof(Real) != 0) {
    return std::nullopt;
  }
  return Rows<Real>{static_cast<Real*>(matrix.data), matrix.row >> (per_word - 1)};
}

// A whole strip of rows to read from: the tensor's own, or a copy in `staging` that is filled with zeros.
template <class Real>
Rows<Real> read_strip(const Kernels<Real>& kernels, const Matrix& from, int rows, int columns,
                      Rows<Real> staging) {
  if (const auto own = in_place<Real>(from, 1, columns, kStrip); own && rows == kStrip) return *own;
  kernels.load(from, rows, columns, staging);
  clear(from_row(staging, rows), kStrip - rows);
  return staging;
}

// A head's sink.
template <class Real>
Real number_at(const Kernels<Real>& kernels, const View& view, BatchIndex batch, int64_t head) {
  Real strip[kStrip];
  kernels.load(matrix_at(view, batch, head, 0), 1, 1, {strip, 0});
  return strip[0];
}

template <class Real>
void store_scaled(const Kernels<Real>& kernels, Rows<Real> from, int rows, int columns, const Matrix& to,
                  double scale = 1) {
  const auto factor = static_cast<Real>(scale);
  kernels.store(from, rows, columns, &factor, 0, to);
}

// Calls visit(first key, count, matrix) for each stretch of a sequence's keys or values that has one stride.
template <class Visit>
void for_each_stretch(const Problem& problem, const View& cache, const Sequence& sequence, int64_t kv_head,
                      Range keys, Visit visit) {
  if (!problem.page_table.given()) {
    visit(keys.begin, keys.size(),
          matrix_at(cache, sequence.batch, kv_head, sequence.kv_first_row + keys.begin));
    return;
  }
  for (int32_t key = keys.begin; key < keys.end;) {
    const int32_t row = key % problem.page_size;
    const int32_t count = lesser(problem.page_size - row, keys.end - key);
    const BatchIndex page{0, pool_page(problem, sequence.batch, key / problem.page_size)};
    visit(key, count, matrix_at(cache, page, kv_head, row));
    key += count;
  }
}

}  // namespace heedful::cpu
