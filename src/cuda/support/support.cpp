#include "cuda/support/support.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <limits>

#include "core/fp8.h"

namespace heedful::cuda {
namespace {

constexpr int64_t kVectorBytes = 16;

// The kernels loop over what the grid leaves.
Grid grid_for(int64_t blocks) {
  constexpr int64_t kMostBlocks = int64_t{1} << 24;
  return {.blocks = std::min(blocks, kMostBlocks), .threads = kSupportThreads};
}

Rows rows_of(const View& view, const Extents& extents) { return {view, rows_are_aligned(view, extents)}; }

// A thread takes two pieces where it can, so that finding its row costs less than reading it.
RowGrid row_grid(const Extents& e) {
  const auto lanes = std::bit_ceil(static_cast<uint64_t>(ceil_div<int64_t>(e.columns, 2 * int64_t{kPiece})));
  return {.count = e.outer * e.inner * e.heads * e.rows,
          .heads = Divisor(e.heads),
          .rows = Divisor(e.rows),
          .inner = Divisor(e.inner),
          .columns = static_cast<int32_t>(e.columns),
          .lanes = static_cast<int32_t>(std::min<uint64_t>(lanes, 32))};
}

Grid grid_for(const RowGrid& rows) {
  return grid_for(ceil_div<int64_t>(rows.count, kSupportThreads / rows.lanes));
}

bool has_unused_rows(const Side& side) {
  return side.lengths.given() || side.offsets.given() || side.longest < side.rows;
}

void fill_padding(Launcher& launcher, const Problem& problem, Padding padding, bool overlaps) {
  if (padding.lines == 0) return;
  const int32_t rows = padding.of_keys ? problem.keys.rows : problem.queries.rows;
  // A warp takes microseconds to learn which rows are unused, so all should be resident at once.
  const int64_t resident_warps = int64_t{32} * launcher.device().multiprocessors;
  while (padding.warp_rows < 32 && padding.warps(rows) > resident_warps) padding.warp_rows *= 2;
  Grid grid = grid_for(ceil_div<int64_t>(padding.warps(rows), kSupportThreads / 32));
  grid.dependent_launch = overlaps;
  launcher.launch(KernelSpec("cuda/kernels/support/padding.cuh", "support::FillPadding"), grid,
                  PaddingParams{problem, padding});
}

View zeroed_view(Launcher& launcher, DType dtype, const Extents& e) {
  const View view = compact_view(launcher.call(), dtype, e);
  launcher.zero(view.data,
                e.outer * e.inner * e.heads * e.rows * round_up<int64_t>(e.columns, kPiece) * size_of(dtype));
  return view;
}

void launch_merge(Launcher& launcher, const char* kernel, const MergeProblem& problem, const View& out,
                  const View& lse) {
  constexpr const char* kHeader = "cuda/kernels/support/merge.cuh";
  const Extents extents{problem.outer_batch, problem.inner_batch, problem.heads, problem.rows,
                        problem.value_dim};
  const auto count = static_cast<int64_t>(problem.parts.size());
  const bool tabulated = count > MergeParts::kMost;
  MergePart* const table = tabulated ? launcher.call().take<MergePart>(count) : nullptr;

  MergeParams params{.grid = row_grid(extents), .parts = {}, .out = rows_of(out, extents), .lse = lse};
  for (int64_t first = 0; first < count; first += MergeParts::kMost) {
    params.parts.count = std::min<int64_t>(count - first, MergeParts::kMost);
    for (int64_t i = 0; i < params.parts.count; ++i) {
      const Part& part = problem.parts[first + i];
      params.parts.parts[i] = {rows_of(part.out, extents), rows_of(part.d_out, extents), part.lse,
                               part.d_lse};
    }
    if (!tabulated) break;
    params.parts.table = table != nullptr ? table + first : nullptr;
    launcher.launch(KernelSpec(kHeader, "support::TabulateParts"), {.blocks = 1, .threads = 32},
                    params.parts);
  }
  params.parts.table = table;
  params.parts.count = count;
  launcher.launch(KernelSpec(kHeader, kernel), grid_for(params.grid), params);
}

}  // namespace

Extents query_extents(const Problem& problem, int64_t columns) {
  const int64_t inner = problem.queries.offsets.given() ? 1 : problem.inner_batch;
  return {problem.outer_batch, inner, problem.heads, problem.queries.rows, columns};
}

Extents key_extents(const Problem& problem, int64_t columns) {
  if (problem.page_table.given())
    return {1, problem.pool_pages, problem.kv_heads, problem.page_size, columns};
  const int64_t inner = problem.keys.offsets.given() ? 1 : problem.inner_batch;
  return {problem.outer_batch, inner, problem.kv_heads, problem.keys.rows, columns};
}

Extents score_extents(const Problem& problem, const View& view) {
  const auto size = [](int64_t stride, int64_t full) { return stride == 0 ? 1 : full; };
  return {size(view.outer, problem.outer_batch), size(view.inner, problem.inner_batch),
          size(view.head, problem.heads / view.heads_per_slice), size(view.row, problem.queries.longest),
          size(view.column, problem.keys.longest)};
}

bool rows_are_aligned(const View& view, const Extents& extents) {
  const int64_t elements = kVectorBytes / size_of(view.dtype);
  const auto fits = [&](int64_t stride, int64_t size) {
    return size <= 1 || (stride >= 0 && stride % elements == 0);
  };
  return (view.column == 1 || extents.columns <= 1) &&
         reinterpret_cast<uintptr_t>(view.data) % kVectorBytes == 0 && fits(view.outer, extents.outer) &&
         fits(view.inner, extents.inner) && fits(view.head, extents.heads) && fits(view.row, extents.rows);
}

View compact_view(Call& call, DType dtype, const Extents& extents) {
  int64_t elements = round_up<int64_t>(extents.columns, kPiece);
  const auto stride_of = [&](int64_t size) {
    const int64_t stride = size == 1 ? 0 : elements;
    if (__builtin_mul_overflow(elements, size, &elements)) elements = std::numeric_limits<int64_t>::max();
    return stride;
  };
  View view{.dtype = dtype, .column = extents.columns == 1 ? 0 : 1};
  view.row = stride_of(extents.rows);
  view.head = stride_of(extents.heads);
  view.inner = stride_of(extents.inner);
  view.outer = stride_of(extents.outer);
  if (size_of(dtype) == 8) {
    view.data = call.take<int64_t>(elements);
  } else if (size_of(dtype) == 4) {
    view.data = call.take<float>(elements);
  } else {
    view.data = call.take<uint16_t>(elements);
  }
  return view;
}

View compact_row_values(Call& call, const Problem& problem) {
  const Extents e = query_extents(problem, 1);
  View view = compact_view(call, DType::kFloat32, {e.outer, e.inner, e.heads, 1, e.rows});
  std::swap(view.row, view.column);
  return view;
}

View aligned_input(Launcher& launcher, const View& view, DType dtype, const Extents& extents) {
  if (!view.given() || (view.dtype == dtype && rows_are_aligned(view, extents))) return view;
  const View compact = compact_view(launcher.call(), dtype, extents);
  copy(launcher, view, compact, extents);
  return compact;
}

Problem with_aligned_inputs(Launcher& launcher, const Problem& problem) {
  Problem aligned = problem;
  aligned.q = aligned_input(launcher, problem.q, problem.dtype(), query_extents(problem, problem.head_dim));
  aligned.k = aligned_input(launcher, problem.k, problem.dtype(), key_extents(problem, problem.head_dim));
  aligned.v = aligned_input(launcher, problem.v, problem.dtype(), key_extents(problem, problem.value_dim));
  return aligned;
}

void copy(Launcher& launcher, const View& from, const View& to, const Extents& extents) {
  sum_parts(launcher, from, 1, 0, to, extents);
}

void sum_parts(Launcher& launcher, const View& first_part, int parts, int64_t part_stride, const View& to,
               const Extents& extents) {
  const View& from = first_part;
  const int64_t row_pieces = ceil_div<int64_t>(extents.columns, kPiece);
  CopyParams params{.from = rows_of(from, extents),
                    .to = rows_of(to, extents),
                    .axes = {{Divisor(row_pieces), from.column * kPiece, to.column * kPiece, kPiece},
                             {Divisor(extents.rows), from.row, to.row},
                             {Divisor(extents.heads), from.head, to.head},
                             {Divisor(extents.inner), from.inner, to.inner},
                             {Divisor(extents.outer), from.outer, to.outer}},
                    .pieces = extents.outer * extents.inner * extents.heads * extents.rows * row_pieces,
                    .columns = extents.columns,
                    .part_stride = part_stride,
                    .parts = parts};

  // Neighbouring threads take neighbouring elements of the tensor that they cannot move in whole pieces.
  const bool follows_source = std::abs(from.column) > 1;
  std::ranges::stable_sort(params.axes, {}, [&](const CopyParams::Axis& axis) {
    if (axis.size.value() == 1) return std::numeric_limits<int64_t>::max();
    return std::abs(follows_source ? axis.from : axis.to);
  });
  // From sm_100 on, ptxas needs more registers than five blocks would leave it. So does a sum.
  const int resident = launcher.device().arch >= 100 || parts > 1 ? 3 : 5;
  Grid grid = grid_for(ceil_div<int64_t>(params.pieces, kSupportThreads));
  grid.dependent_launch = true;
  launcher.launch(KernelSpec("cuda/kernels/support/copy.cuh", "support::Copy")
                      .set("kFromFp8", is_fp8(from.dtype))
                      .set("kSumsParts", parts > 1)
                      .set("kResident", resident),
                  grid, params);
}

Padding query_padding(const Problem& problem, const View& rows, int64_t columns, const View& lse,
                      const View& lse_residual) {
  const Side& side = problem.queries;
  if (!has_unused_rows(side)) return {};
  if (!rows.given() && !lse.given() && !lse_residual.given()) return {};
  const Extents extents = query_extents(problem, columns);
  return {.zeroed = {rows_of(rows, extents), {}},
          .columns = {static_cast<int32_t>(columns), 0},
          .lse = lse,
          .lse_residual = lse_residual,
          .lines = extents.outer * extents.inner,
          .heads = extents.heads};
}

void fill_query_padding(Launcher& launcher, const Problem& problem, const View& rows, int64_t columns,
                        const View& lse, const View& lse_residual, bool overlaps) {
  fill_padding(launcher, problem, query_padding(problem, rows, columns, lse, lse_residual), overlaps);
}

void fill_key_padding(Launcher& launcher, const Problem& problem, const View& d_k, const View& d_v,
                      bool overlaps) {
  const Side& side = problem.keys;
  if (!has_unused_rows(side) && !problem.kv_starts.given()) return;
  if (!d_k.given() && !d_v.given()) return;
  const Extents extents = key_extents(problem, problem.head_dim);
  fill_padding(launcher, problem,
               {.zeroed = {rows_of(d_k, extents), rows_of(d_v, key_extents(problem, problem.value_dim))},
                .columns = {problem.head_dim, problem.value_dim},
                .lse = {},
                .lse_residual = {},
                .lines = extents.outer * extents.inner,
                .heads = extents.heads,
                .of_keys = true},
               overlaps);
}

ScatteredSums clear_sums(Launcher& launcher, const View& result, const Extents& extents, bool fixed_point) {
  if (!result.given()) return {};
  if (!fixed_point) return {zeroed_view(launcher, DType::kFloat32, extents), {}};
  Extents of_rows = extents;
  of_rows.columns = 1;
  return {zeroed_view(launcher, DType::kInt64, extents), zeroed_view(launcher, DType::kInt32, of_rows)};
}

void finish_sums(Launcher& launcher, const ScatteredSums& sums, const View& result, const Extents& extents) {
  if (sums.largest.given()) {
    const FixedPointParams params{row_grid(extents), sums, rows_of(result, extents)};
    launcher.launch(KernelSpec("cuda/kernels/support/scattered_sums.cuh", "support::FromFixedPoint"),
                    grid_for(params.grid), params);
  } else if (result.given()) {
    copy(launcher, sums.sums, result, extents);
  }
}

void row_deltas(Launcher& launcher, const Problem& problem, const Results& results,
                const Gradients& gradients, const View& deltas, bool in_tf32) {
  const Extents extents = query_extents(problem, problem.value_dim);
  const DeltasParams params{.grid = row_grid(extents),
                            .out = rows_of(results.out, extents),
                            .d_out = rows_of(gradients.d_out, extents),
                            .lse = results.lse,
                            .d_lse = gradients.d_lse,
                            .deltas = deltas,
                            .in_tf32 = in_tf32};
  launcher.launch(KernelSpec("cuda/kernels/support/deltas.cuh", "support::Deltas"), grid_for(params.grid),
                  params);
}

void sinks_gradient(Launcher& launcher, const Problem& problem, const Results& results,
                    const Gradients& gradients) {
  if (!gradients.d_sinks.given()) return;
  const View deltas = compact_row_values(launcher.call(), problem);
  row_deltas(launcher, problem, results, gradients, deltas);
  sinks_gradient_from_deltas(launcher, problem, results, deltas, gradients.d_sinks);
}

void sinks_gradient_from_deltas(Launcher& launcher, const Problem& problem, const Results& results,
                                const View& deltas, const View& d_sinks) {
  if (!d_sinks.given()) return;
  const SinksParams params{.problem = problem,
                           .lse = results.lse,
                           .lse_residual = results.lse_residual,
                           .deltas = deltas,
                           .d_sinks = d_sinks,
                           .inner = d_sinks.inner == 0 ? 1 : problem.inner_batch,
                           .heads = d_sinks.head == 0 ? 1 : problem.heads};
  const int64_t outer = d_sinks.outer == 0 ? 1 : problem.outer_batch;
  launcher.launch(KernelSpec("cuda/kernels/support/sinks.cuh", "support::SinksGradient"),
                  {.blocks = outer * params.inner * params.heads,
                   .threads = SinksParams::kThreads,
                   .shared_bytes = SinksParams::kThreads / 32 * sizeof(float)},
                  params);
}

Gradients without_vanishing_bias(Launcher& launcher, const Problem& problem, Gradients gradients) {
  if (!bias_gradient_vanishes(problem, gradients)) return gradients;
  View zero{.dtype = DType::kFloat32};
  zero.data = launcher.call().take<float>(kPiece);
  launcher.zero(zero.data, kPiece * sizeof(float));
  copy(launcher, zero, gradients.d_bias, score_extents(problem, gradients.d_bias));
  gradients.d_bias = {};
  return gradients;
}

void merge(Launcher& launcher, const MergeProblem& problem, const Results& merged) {
  launch_merge(launcher, "support::Merge", problem, merged.out, merged.lse);
}

void merge_backward(Launcher& launcher, const MergeProblem& problem, const Gradients& gradients) {
  launch_merge(launcher, "support::MergeBackward", problem, gradients.d_out, gradients.d_lse);
}

}  // namespace heedful::cuda
