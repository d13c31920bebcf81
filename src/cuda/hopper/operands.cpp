#include "cuda/hopper/operands.h"

#include "cuda/kernels/hopper/params.h"

namespace heedful::cuda::hopper {
namespace {

// TMA takes strides below 2^40 bytes.
constexpr int64_t kLongestRowStride = int64_t{1} << 38;

// A copy that TMA can read pays where many heads or sequences share the bias, and memory then stays linear.
bool bias_is_worth_copying(const Problem& problem) {
  if (problem.kv_starts.given() && problem.bias.column == 1) return false;  // its rows are skewed anyway
  const Extents extents = score_extents(problem, problem.bias);
  return !tma_can_read(problem.bias, extents) &&
         element_count(extents) <= element_count(query_extents(problem, problem.head_dim));
}

// Key tiles begin at kv_start, and a box of TMA only at a multiple of 16 bytes.
bool needs_skew(const Problem& problem) {
  return problem.kv_starts.given() || !(tma_can_read(problem.bias, score_extents(problem, problem.bias)) ||
                                        bias_is_worth_copying(problem));
}

}  // namespace

bool tma_can_read(const View& view, const Extents& extents) {
  return rows_are_aligned(view, extents) && (view.row != 0 || extents.rows <= 1) &&
         view.row * size_of(view.dtype) <= 2 * kLongestRowStride;
}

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
  if (problem.v.given())
    result.v = readable(launcher, problem.v, problem.dtype(), key_extents(problem, problem.value_dim));

  if (bias_is_tiled(problem) && bias_is_worth_copying(problem)) {
    const Extents extents = score_extents(problem, problem.bias);
    View& bias = result.bias = readable(launcher, problem.bias, problem.bias.dtype, extents);
    bias.heads_per_slice = problem.bias.heads_per_slice;
  }

  const auto empty = [](const Side& side) { return side.rows == 0 || side.longest == 0; };
  if (empty(problem.keys)) {
    // The forward pass still loads tiles of no rows, from maps that need some address.
    result.k = result.v = {.data = result.q.data, .dtype = problem.dtype(), .row = 8, .column = 1};
    result.page_table = {};
    result.keys.longest = 0;
  }
  if (empty(problem.keys) || empty(problem.queries)) {
    result.bias = result.mask = result.kv_indices = result.queries.segments = result.keys.segments = {};
    result.mask_mod = nullptr;
  }
  return result;
}

bool bias_is_tiled(const Problem& problem) {
  const View& bias = problem.bias;
  if (!bias.given() || bias.row == 0 || bias.column == 0) return false;
  // Operands in fp32 and the widest heads leave no room for a tile of fp32.
  const int widest = greater(problem.head_dim, problem.value_dim);
  const bool has_room =
      widest <= (problem.dtype() == DType::kFloat32 ? kPanelColumns : 256) && problem.keys.longest < 1 << 30;
  if (size_of(bias.dtype) == 4 && !has_room) return false;
  // Nor do those heads for skewed rows, or dropout's words beside such rows of fp32.
  const bool is_full =
      widest > 256 || (size_of(bias.dtype) == 4 && problem.dropout.threshold > 0 && widest > kPanelColumns);
  if (is_full) return !needs_skew(problem);
  return bias.column == 1 || bias_is_worth_copying(problem);
}

bool bias_is_skewed(const Problem& problem) { return bias_is_tiled(problem) && needs_skew(problem); }

int bias_tile_bytes(const Problem& problem, int queries, int keys) {
  if (!bias_is_tiled(problem)) return 0;
  const DType dtype = problem.bias.dtype;
  return queries *
         (needs_skew(problem) ? skewed_row_bytes(keys, dtype) : round_up(keys * size_of(dtype), 128));
}

View in_16_bits(View view) {
  for (int64_t* stride : {&view.outer, &view.inner, &view.head, &view.row})
    *stride *= size_of(view.dtype) / 2;
  return view;
}

View tiled_bias(const Problem& problem) { return in_16_bits(problem.bias); }

TensorMap row_map(const Launcher& launcher, const View& view, int64_t columns, int box_rows) {
  if (view.data == nullptr || !launcher.call().runs()) return {};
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
  return bias_is_tiled(problem) && !needs_skew(problem)
             ? row_map(launcher, tiled_bias(problem),
                       int64_t{problem.keys.longest} * size_of(problem.bias.dtype) / 2, box_rows)
             : TensorMap{};
}

}  // namespace heedful::cuda::hopper
