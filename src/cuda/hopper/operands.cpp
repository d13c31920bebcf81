#include "cuda/hopper/operands.h"

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {
namespace {

// TMA takes strides below 2^40 bytes.
constexpr int64_t kLongestRowStride = int64_t{1} << 38;

bool tma_can_read(const View& view, const Extents& extents) {
  return rows_are_aligned(view, extents) && (view.row != 0 || extents.rows <= 1) &&
         view.row <= kLongestRowStride;
}

}  // namespace

View readable(Launcher& launcher, const View& view, DType dtype, const Extents& extents) {
  View result = view;
  if (view.dtype != dtype || !tma_can_read(view, extents)) {
    result = compact_view(launcher.call(), dtype, extents);
    copy(launcher, view, result, extents);
  }
  return with_row_stride(result, extents);
}

View with_row_stride(View view, const Extents& extents) {
  if (extents.rows <= 1) view.row = 8;
  return view;
}

bool takes_tiles(const View& result) {
  return !result.given() || (size_of(result.dtype) == 2 && result.row > 0 && result.row <= kLongestRowStride);
}

Problem readable(Launcher& launcher, const Problem& problem) {
  Problem result = problem;
  result.q = readable(launcher, problem.q, problem.dtype(), query_extents(problem, problem.head_dim));
  result.k = readable(launcher, problem.k, problem.dtype(), key_extents(problem, problem.head_dim));
  result.v = readable(launcher, problem.v, problem.dtype(), key_extents(problem, problem.value_dim));

  const auto empty = [](const Side& side) { return side.rows == 0 || side.longest == 0; };
  if (empty(problem.keys)) {
    // The forward pass still loads tiles of no rows, from maps that need some address.
    result.k = result.v = {.data = result.q.data, .dtype = problem.dtype(), .row = 8, .column = 1};
    result.page_table = {};
    result.keys.longest = 0;
  }
  if (empty(problem.keys) || empty(problem.queries)) {
    result.bias = result.mask = result.queries.segments = result.keys.segments = {};
  }
  return result;
}

bool bias_is_tiled(const Problem& problem) {
  const View& bias = problem.bias;
  const Extents extents{problem.outer_batch, problem.inner_batch, problem.heads, problem.queries.longest,
                        problem.keys.longest};
  // Key tiles begin at kv_start, and a box only at a multiple of 16 bytes.
  return bias.dtype == problem.dtype() && bias.row != 0 && bias.column == 1 && tma_can_read(bias, extents) &&
         !problem.kv_starts.given();
}

TensorMap row_map(const Launcher& launcher, const View& view, int64_t columns, int box_rows) {
  if (view.data == nullptr) return {};
  const auto row_bytes = static_cast<uint64_t>(2 * view.row);
  const auto rows = static_cast<uint32_t>(box_rows);
  return launcher.tensor_map({
      .base = view.data,
      .element_bytes = 2,
      .rank = 4,
      .sizes = {static_cast<uint64_t>(columns), rows, uint64_t{1} << kOffsetLowBits, (1 << 30) + (1 << 20)},
      .stride_bytes = {2, row_bytes, 16, uint64_t{16} << kOffsetLowBits},
      .box = {kPanelColumns, rows, 1, 1},
  });
}

TensorMap bias_map(const Launcher& launcher, const Problem& problem, int box_rows) {
  return bias_is_tiled(problem) ? row_map(launcher, problem.bias, problem.keys.longest, box_rows)
                                : TensorMap{};
}

}  // namespace heedful::cuda::hopper
