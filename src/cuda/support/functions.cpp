#include "cuda/support/functions.h"

#include <algorithm>

#include "cuda/kernels/sparse/function_params.h"
#include "cuda/support/function_source.h"
#include "cuda/support/support.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda {
namespace {

constexpr const char* kHeader = "cuda/kernels/sparse/scan_functions.cuh";

// Sequences and heads share their spans unless the values tell them apart.
CellCounts take_spans(Call& call, const Problem& problem, const Side& side, int count, uint8_t depends,
                      Spans& spans) {
  const bool by_batch = (depends & kOnBatch) != 0;
  spans.is_packed = by_batch && side.offsets.given();
  const CellCounts counts{
      spans.is_packed ? problem.outer_batch : 1, by_batch ? problem.inner_batch : 1,
      (depends & kOnHead) != 0 ? problem.heads : 1,
      ceil_div<int64_t>(side.rows, kCellSize * (spans.is_packed ? problem.inner_batch : 1)), 1};
  const int64_t cells = ceil_div(side.rows, kCellSize);
  View& view = spans.cells;
  view.inner = by_batch ? (spans.is_packed ? 1 : cells) : 0;
  const int64_t of_outer = spans.is_packed ? cells + counts.inner : cells * counts.inner;
  view.outer = spans.is_packed ? of_outer : 0;
  view.head = counts.heads > 1 ? of_outer * counts.outer : 0;
  view.data = call.take<Bounds>(of_outer * counts.outer * counts.heads * count);
  return counts;
}

// With no memory yet.
DiagonalSums lay_out_diagonals(const Problem& problem) {
  const Function& function = *problem.modifiers.score_mod;
  const bool by_batch = (function.nodes[function.result].depends & kOnBatch) != 0;
  const int32_t origin = problem.keys.longest + DiagonalSums::kOverhang;
  return {.length = round_up(origin + problem.queries.longest + DiagonalSums::kOverhang + 8, 8),
          .origin = round_up(origin, 8),
          .per_batch = by_batch ? static_cast<int32_t>(problem.heads) : 0};
}

int64_t batches_of(const Problem& problem, const DiagonalSums& sums) {
  return sums.per_batch > 0 ? problem.inner_batch : 1;
}

}  // namespace

Problem with_function_tables(Launcher& launcher, Problem problem) {
  if (problem.mask_mod == nullptr && problem.captured == nullptr) return problem;
  if (problem.sequences() == 0 || problem.queries.rows == 0 || problem.keys.rows == 0) {
    // The captured tensors may be empty too.
    problem.mask_mod = problem.modifiers.score_mod = nullptr;
    return problem;
  }
  launcher.set_captured(problem.captured);
  if (problem.mask_mod == nullptr) return problem;
  const FunctionSource& source = source_of(*problem.mask_mod);
  FunctionTablesParams params{};
  if (problem.captured != nullptr) static_cast<Captured&>(params.tables) = *problem.captured;
  int64_t warps = 0;
  for (int which = 0; which < 2; ++which) {
    if (source.spans.at(which) == 0) continue;
    params.counts[which] =
        take_spans(launcher.call(), problem, which == 0 ? problem.queries : problem.keys,
                   source.spans.at(which), source.spans_depend.at(which), params.tables.spans[which]);
    warps = greater(warps, params.counts[which].total());
  }
  if (warps == 0 && !source.reads_tensors) return problem;
  problem.captured = params.copy = launcher.call().take<FunctionTables>(1);
  params.problem = problem;
  if (warps == 0) params.problem.mask_mod = nullptr;
  KernelSpec spec(kHeader, "ScanFunctions");
  set_mask_mod(spec, params.problem);
  launcher.launch(spec, scan_grid(launcher, greater<int64_t>(warps, 1), 32), params);
  return problem;
}

void set_mask_mod(KernelSpec& spec, const Problem& problem) {
  spec.set("kMaskMod", problem.mask_mod != nullptr);
  if (problem.mask_mod != nullptr) spec.define(source_of(*problem.mask_mod).text.c_str());
}

void define_score_mod(KernelSpec& spec, const Problem& problem) {
  if (problem.modifiers.score_mod == nullptr) return;
  const FunctionSource& source = source_of(*problem.modifiers.score_mod);
  spec.define(source.text.c_str());
  if (source.reads_tensors) spec.take_captured();
}

bool mask_mod_depends_on(const Problem& problem, uint8_t index) {
  const Function* mask = problem.mask_mod;
  return mask != nullptr && (mask->nodes[mask->result].depends & index) != 0;
}

bool has_heavy_score_mod(const Problem& problem, bool beside_diagonals) {
  if (problem.modifiers.score_mod == nullptr) return false;
  const FunctionSource& source = source_of(*problem.modifiers.score_mod);
  return beside_diagonals ? source.is_heavy_beside_diagonals : source.is_heavy;
}

bool may_sum_diagonals(const Problem& problem) {
  const Function* function = problem.modifiers.score_mod;
  // The sums are of rounded terms, and are added in any order.
  if (function == nullptr || problem.precise_gradients || problem.deterministic) return false;
  return std::ranges::any_of(function->partials, [&](const Partial& partial) {
    return (source_of(*function).off_diagonals >> partial.tensor & 1) == 0 &&
           (function->nodes[partial.element].depends & kOnKey) != 0;
  });
}

bool gradients_follow_diagonals(const Problem& problem, const Gradients& gradients) {
  if (gradients.d_captured == nullptr || !may_sum_diagonals(problem)) return false;
  const Function* function = problem.modifiers.score_mod;
  uint32_t wanted = 0;
  for (const Partial& partial : function->partials)
    wanted |= gradients.d_captured[partial.tensor].elements > 0 ? 1U << partial.tensor : 0;
  if (wanted == 0 || (wanted & source_of(*function).off_diagonals) != 0) return false;
  // Any packed sequence may be the longest, so sums for each could outgrow the inputs.
  return lay_out_diagonals(problem).per_batch == 0 ||
         !(problem.queries.offsets.given() || problem.keys.offsets.given());
}

DiagonalSums take_diagonal_sums(Launcher& launcher, const Problem& problem, const Gradients& gradients) {
  for (const CapturedGradient& gradient : std::span(gradients.d_captured, Captured::kTensors)) {
    if (gradient.elements > 0) launcher.zero(gradient.data, gradient.elements * sizeof(float));
  }
  DiagonalSums sums = lay_out_diagonals(problem);
  const int64_t floats = batches_of(problem, sums) * problem.heads * sums.length;
  sums.data = launcher.call().take<float>(floats);
  launcher.zero(sums.data, floats * sizeof(float));
  return sums;
}

void scatter_diagonal_sums(Launcher& launcher, const Problem& problem, const DiagonalSums& sums,
                           const Gradients& gradients) {
  const Range diagonals{1 - problem.keys.longest, problem.queries.longest};
  const CellCounts counts{1, batches_of(problem, sums), problem.heads, ceil_div(diagonals.size(), 32), 1};
  ScatterDiagonalsParams params{*launcher.captured(), sums, diagonals, counts, {}};
  for (int n = 0; n < Captured::kTensors; ++n) {
    const CapturedGradient& gradient = gradients.d_captured[n];
    if (gradient.elements > 0) params.gradients[n] = static_cast<float*>(gradient.data);
  }
  KernelSpec spec("cuda/kernels/scores/scatter_diagonals.cuh", "ScatterDiagonals");
  spec.set("kType", problem.dtype()).define(source_of(*problem.modifiers.score_mod).text.c_str());
  launcher.launch(spec, scan_grid(launcher, counts.total(), 32), params);
}

MaxLogitsInWorkspace::MaxLogitsInWorkspace(Launcher& launcher, const Problem& problem, const Results& results)
    : launcher_(launcher), problem_(problem), results_(results), destination_(results.max_logits) {
  if (!destination_.given()) return;
  results_.max_logits = compact_row_values(launcher.call(), problem);
  const Extents e = query_extents(problem, 1);
  if (element_count(e) == 0) return;
  const int64_t last = results_.max_logits.offset({e.outer - 1, e.inner - 1}, e.heads - 1, e.rows - 1);
  launcher.zero(results_.max_logits.data, (last + 1) * sizeof(uint32_t));
}

void MaxLogitsInWorkspace::finish() const {
  if (!destination_.given()) return;
  const Extents e = query_extents(problem_, 1);
  const CellCounts counts{e.outer, e.inner, e.heads, e.rows, 1};
  launcher_.launch(KernelSpec(kHeader, "FinishMaxLogits"), scan_grid(launcher_, counts.total(), 1),
                   MaxLogitsParams{results_.max_logits, destination_, counts});
}

}  // namespace heedful::cuda
