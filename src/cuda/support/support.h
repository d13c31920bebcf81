// What every GPU back end needs around its main kernels: repacking, padding and small reductions.
#pragma once

#include <cstdint>

#include "cuda/kernels/support/params.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

// The sizes that go with a View's strides.
struct Extents {
  int64_t outer, inner, heads, rows, columns;
};

inline double element_count(const Extents& e) {
  return static_cast<double>(e.outer * e.inner * e.heads) * static_cast<double>(e.rows) *
         static_cast<double>(e.columns);
}

// Of q-like and k-like tensors as they are stored: inner is 1 if they are packed, and paged ones are the
// pool.
Extents query_extents(const Problem& problem, int64_t columns);
Extents key_extents(const Problem& problem, int64_t columns);
// Of a tensor with a value for each score, or for each sum of them: 1 on the axes where its stride is 0.
Extents score_extents(const Problem& problem, const View& view);

// Whether columns are neighbours, and each row begins at a multiple of 16 bytes, with no negative stride.
bool rows_are_aligned(const View& view, const Extents& extents);

// Takes workspace for a tensor whose axes lie in the order of Extents, with rows padded to 8 elements.
View compact_view(Call& call, DType dtype, const Extents& extents);

// The tensor itself if it has this dtype and aligned rows, else such a copy in the workspace.
View aligned_input(Launcher& launcher, const View& view, DType dtype, const Extents& extents);
// The same for q, k and v.
Problem with_aligned_inputs(Launcher& launcher, const Problem& problem);

// Between any strides and floating dtypes.
void copy(Launcher& launcher, const View& from, const View& to, const Extents& extents);

// Sums compact fp32 tensors of the workspace that lie part_stride elements apart, in order.
void sum_parts(Launcher& launcher, const View& first_part, int parts, int64_t part_stride, const View& to,
               const Extents& extents);

// These write zeros, and -inf to lse, in all rows that no sequence uses. Any of the tensors may be absent.
// With `overlaps` they run beside the end of the kernel before, which must leave those rows alone, and must
// have waited for its own predecessor before it lets them start.
void fill_query_padding(Launcher& launcher, const Problem& problem, const View& rows, int64_t columns,
                        const View& lse, const View& lse_residual, bool overlaps = false);
void fill_key_padding(Launcher& launcher, const Problem& problem, const View& d_k, const View& d_v,
                      bool overlaps = false);

// For a kernel that fills it itself; no lines if there is none.
Padding query_padding(const Problem& problem, const View& rows, int64_t columns, const View& lse,
                      const View& lse_residual);

// Zeros in the workspace for kernels to add to, and their way to the result. That may be absent.
ScatteredSums clear_sums(Launcher& launcher, const View& result, const Extents& extents, bool fixed_point);
void finish_sums(Launcher& launcher, const ScatteredSums& sums, const View& result, const Extents& extents);

// Writes d_out . out - d_lse, or 0 where lse is -inf, to an fp32 tensor shaped like lse. With `in_tf32`,
// d_out is rounded as dP rounds it, so that the two cancel where a row has one key.
void row_deltas(Launcher& launcher, const Problem& problem, const Results& results,
                const Gradients& gradients, const View& deltas, bool in_tf32 = false);

// Both repeat bit for bit, and do nothing if d_sinks is absent. The first takes workspace for the deltas.
void sinks_gradient(Launcher& launcher, const Problem& problem, const Results& results,
                    const Gradients& gradients);
void sinks_gradient_from_deltas(Launcher& launcher, const Problem& problem, const Results& results,
                                const View& deltas, const View& d_sinks);

// Writes zeros to a d_bias that vanishes, and returns the gradients that are left to compute.
Gradients without_vanishing_bias(Launcher& launcher, const Problem& problem, Gradients gradients);

// Takes workspace for an fp32 tensor shaped like lse.
View compact_row_values(Call& call, const Problem& problem);

void merge(Launcher& launcher, const MergeProblem& problem, const Results& merged);
void merge_backward(Launcher& launcher, const MergeProblem& problem, const Gradients& gradients);

}  // namespace heedful::cuda
