#include "cuda/decode/decode.h"

#include <algorithm>

#include "core/fp8.h"
#include "cuda/decode/plan.h"
#include "cuda/support/score_options.h"
#include "cuda/support/support.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda {
namespace {

using decoding::Params;
using decoding::Plan;
using decoding::Tiling;
using decoding::usual_length;

// Finding the hidden tiles takes a launch, which only a long read repays.
bool skips_hidden_tiles(const Problem& problem, const DeviceInfo& device) {
  const bool hides = problem.mask.given() || problem.queries.segments.given() || problem.mask_mod != nullptr;
  if (problem.kv_indices.given() || !hides) return false;
  const double bytes = static_cast<double>(problem.sequences() * problem.kv_heads) *
                       static_cast<double>(usual_length(problem, problem.keys)) *
                       (problem.head_dim + problem.value_dim) * size_of(problem.k.dtype);
  return bytes > static_cast<double>(device.l2_bytes) / 2;
}

void launch(Launcher& launcher, KernelSpec spec, const Plan& plan, const auto& params) {
  const Problem& problem = params.problem;
  const Tiling& t = plan.tiling;
  set_score_options(spec, problem);
  // TF32 gains no time here, but dP cancels delta only if both passes round v alike.
  spec.set("kTf32", problem.allow_tf32 && t.dtype == DType::kFloat32)
      .set("kPaged", problem.page_table.given())
      .set("kRagged", decoding::splits_on_device(problem))
      .set("kSkips", params.mapped_heads > 0)
      .set("kCacheType", t.dtype)
      .set("kHeadDim", t.head_dim)
      .set("kValueDim", t.value_dim)
      .set("kSlices", t.slices)
      .set("kRowWarps", t.row_warps)
      .set("kKeyWarps", t.key_warps)
      .set("kLeastResident", t.least_resident)
      .set("kStep", t.step)
      .set("kStages", t.stages)
      .set("kLatent", t.latent)
      .set("kBackward", t.backward);
  if (is_fp8(t.dtype)) {
    spec.set("kConvertsFp8", launcher.device().arch >= 90)
        .set("kCacheAligned", rows_are_aligned(problem.k, key_extents(problem, problem.head_dim)) &&
                                  rows_are_aligned(problem.v, key_extents(problem, problem.value_dim)));
  }
  launcher.launch(spec,
                  {.blocks = params.splits * params.head_sets.value(),
                   .threads = t.threads(),
                   .shared_bytes = t.shared_bytes()},
                  params);
}

// The kernel reads fp8 rows wherever they lie.
Problem readable(Launcher& launcher, Problem problem) {
  if (!is_fp8(problem.k.dtype)) return with_aligned_inputs(launcher, problem);
  const Extents extents = query_extents(problem, problem.head_dim);
  if (!rows_are_aligned(problem.q, extents))
    problem.q = aligned_input(launcher, problem.q, widened(problem.dtype()), extents);
  return problem;
}

void decode_up_to(int32_t most_queries, Launcher& launcher, const Problem& problem, const Results& results,
                  bool pads = true) {
  if (problem.sequences() == 0) {
    fill_query_padding(launcher, problem, results.out, problem.value_dim, results.lse, results.lse_residual);
    return;
  }
  Params params;
  params.problem = readable(launcher, problem);
  params.constants = score_constants(problem);
  params.results = results;
  if (pads)
    params.padding =
        query_padding(problem, results.out, problem.value_dim, results.lse, results.lse_residual);
  if (skips_hidden_tiles(problem, launcher.device())) {
    params.map = scan_tiles(launcher, problem);
    const bool by_head = (problem.mask.head != 0 && problem.mask.heads_per_slice == 1) ||
                         mask_mod_depends_on(problem, kOnHead);
    params.mapped_heads = by_head ? static_cast<int32_t>(problem.group()) : 1;
  }
  const Plan plan = plan_forward(launcher.call(), launcher.device(), most_queries, params);

  const auto writer = [&](const char* header, const char* name) {
    return KernelSpec(header, name)
        .set("kOutType", results.out.dtype)
        .set("kOutAligned", rows_are_aligned(results.out, query_extents(problem, problem.value_dim)));
  };
  launch(launcher,
         writer("cuda/kernels/decode/decode.cuh", "decoding::Decode")
             .set("kMaxLogits", results.max_logits.given())
             .set("kFillsPadding", params.padding.lines > 0),
         plan, params);
  launcher.launch(
      writer("cuda/kernels/decode/combine.cuh", "decoding::Combine").set("kValueDim", problem.value_dim),
      {.blocks = ceil_div<int64_t>(plan.combine_threads, decoding::kCombineThreads),
       .threads = decoding::kCombineThreads,
       .dependent_launch = true},
      params);
}

void launch_backward(Launcher& launcher, const Problem& problem, const Results& results,
                     decoding::BackwardParams& params) {
  if (problem.sequences() == 0) return;
  params.problem = problem;
  params.constants = score_constants(problem);
  params.results = results;
  const Plan plan = plan_backward(launcher.device(), params);
  const bool in_fixed_point = params.d_k.largest.given() || params.d_v.largest.given();
  KernelSpec spec("cuda/kernels/decode/backward.cuh", "decoding::GatheredBackward");
  spec.set("kFindsDeltas", params.correction.corrected.given()).set("kDeterministic", in_fixed_point);
  for (const bool finds_largest : {true, false}) {
    params.finds_largest = finds_largest;
    if (in_fixed_point || !finds_largest) launch(launcher, spec, plan, params);
  }
}

}  // namespace

// The kernels count rows, and positions in a list, in 32 bits.
bool fits_decode(const Problem& problem) {
  constexpr int64_t kLimit = int64_t{1} << 30;
  return problem.queries.longest * problem.group() < kLimit &&
         int64_t{problem.index_count} * problem.index_keys < kLimit;
}

// Up to 16 queries, tiles of one head's queries would be nearly empty; a few more pay if the group still fits
// one block. Short keys leave nothing to split, so they only come here if their tile would be as empty.
bool suits_decode(const Problem& problem) {
  if (!fits_decode(problem)) return false;
  if (gathers(problem)) return true;
  const int64_t queries = usual_length(problem, problem.queries);
  // One long sequence among packed ones would read its keys once for each tile.
  const bool unknown = problem.queries.offsets.given() && problem.queries.typical >= problem.queries.rows;
  if (unknown) return queries <= 2;
  if (queries <= kMostDecodedQueries) return queries <= 4 || problem.keys.typical >= 8 * queries;
  const int64_t rows = queries * problem.group();
  return rows <= 64 && problem.keys.typical >= 16 * rows;
}

void decode(Launcher& launcher, const Problem& problem, const Results& results) {
  decode_up_to(problem.queries.longest, launcher, problem, results);
}

void decode_without_padding(Launcher& launcher, const Problem& problem, const Results& results) {
  decode_up_to(problem.queries.longest, launcher, problem, results, false);
}

bool mixes_decodes_and_prefills(const Problem& problem) {
  const Side& queries = problem.queries;
  const bool packed = queries.offsets.given();
  if (!fits_decode(problem) || gathers(problem) || problem.sequences() < 2) return false;
  if (!packed && !queries.lengths.given()) return false;
  // Without a cache, a short sequence has few keys too, and costs little in any kernel.
  const bool has_cache =
      problem.page_table.given() || usual_length(problem, problem.keys) > usual_length(problem, queries);
  const int64_t longest =
      packed ? std::min<int64_t>(queries.typical, queries.rows - (problem.inner_batch - 1)) : queries.typical;
  return has_cache && longest > kMostDecodedQueries && longest * problem.group() > 64;
}

void decode_short_sequences(Launcher& launcher, const Problem& problem, const Results& results) {
  decode_up_to(kMostDecodedQueries, launcher, problem, results);
}

bool gathers(const Problem& problem) {
  if (!problem.kv_indices.given() || problem.value_dim == 0 || !fits_decode(problem)) return false;
  // Whole tiles are quicker. But they could reach into pages that no list names, and take keys in another
  // order.
  const bool whole_tiles = problem.index_rows % kCellSize == 0 && problem.index_keys % kCellSize == 0 &&
                           !problem.kv_starts.given();
  return !whole_tiles || problem.page_table.given() || problem.batch_invariant;
}

bool gathers_in_backward(const Problem& problem, const DeviceInfo& device) {
  return gathers(problem) && decoding::backward_tiling(problem, device).shared_bytes() <= device.shared_bytes;
}

void gather_gradients(Launcher& launcher, const Problem& problem, const Results& results,
                      const Gradients& gradients, const View& deltas) {
  const Extents of_keys = key_extents(problem, problem.head_dim);
  const Extents of_values = key_extents(problem, problem.value_dim);
  decoding::BackwardParams params;
  params.d_out = gradients.d_out;
  params.deltas = deltas;
  params.d_q = gradients.d_q;
  params.d_k = clear_sums(launcher, gradients.d_k, of_keys, problem.deterministic);
  params.d_v = clear_sums(launcher, gradients.d_v, of_values, problem.deterministic);
  launch_backward(launcher, problem, results, params);
  finish_sums(launcher, params.d_k, gradients.d_k, of_keys);
  finish_sums(launcher, params.d_v, gradients.d_v, of_values);
  fill_query_padding(launcher, problem, gradients.d_q, problem.head_dim, {}, {});
}

void gather_delta_correction(Launcher& launcher, const Problem& problem, const Results& results,
                             const DeltaCorrection& correction) {
  decoding::BackwardParams params;
  params.d_out = correction.d_out.view;
  params.correction = correction;
  launch_backward(launcher, problem, results, params);
}

}  // namespace heedful::cuda
