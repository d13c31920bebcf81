#include "cuda/decode/decode.h"

#include <algorithm>
#include <bit>

#include "core/sequence.h"
#include "cuda/kernels/decode/params.h"
#include "cuda/portable/tiling.h"
#include "cuda/support/score_options.h"
#include "cuda/support/support.h"

namespace heedful::cuda {
namespace {

using decoding::Params;
using decoding::Tiling;

// Packed sequences without a hint count as being of their mean length.
int64_t usual_length(const Problem& problem, const Side& side) {
  if (!side.offsets.given() || side.typical < side.rows) return side.typical;
  return ceil_div<int64_t>(side.rows, std::max<int64_t>(problem.inner_batch, 1));
}

int64_t usual_rows(const Problem& problem) {
  return usual_length(problem, problem.queries) * problem.group();
}

Tiling choose_tiling(const Problem& problem, int shared_bytes) {
  constexpr int kStageBytes = 36 * 1024;
  Tiling t{.dtype = problem.dtype(),
           .head_dim = problem.head_dim,
           .value_dim = problem.value_dim,
           .slices = portable::slices_for(problem)};
  const auto fragments = ceil_div<int64_t>(usual_rows(problem), 16);
  t.row_warps =
      std::min(static_cast<int>(std::bit_ceil<uint64_t>(std::min<int64_t>(fragments, 4))), 8 / t.slices);
  const int teams = std::max(4 / (t.slices * t.row_warps), 1);
  // A warp takes 16 keys a step, or 32 if registers and shared memory allow.
  t.step = (portable::option_load(problem) > 1 ? 16 : 32) * teams;
  while (t.step > 16 * teams && t.stage_bytes() > kStageBytes) t.step /= 2;
  t.key_warps = teams;
  t.stages = std::clamp(3 * kStageBytes / t.stage_bytes(), 3, 6);
  while (t.stages > 1 && t.shared_bytes() > shared_bytes) --t.stages;
  return t;
}

// Keys that are read only once need not push other data out of L2, which may first have to be written back.
// Marking them to leave first saves some microseconds, but slows a long read by more than that.
Retention choose_retention(const Problem& problem, const Tiling& t, const DeviceInfo& device) {
  if (usual_rows(problem) > t.rows()) return Retention::kNormal;
  const double keys = static_cast<double>(problem.sequences() * problem.kv_heads) *
                      static_cast<double>(usual_length(problem, problem.keys));
  const double caches = keys * t.stage_bytes() / t.step / static_cast<double>(device.l2_bytes);
  return caches > 0.2 && caches < 4 ? Retention::kLeavesFirst : Retention::kUnchanged;
}

// Sets the shares, and says whether a line may lie in several.
bool deal(Params& params, const Tiling& t, const DeviceInfo& device) {
  const Problem& problem = params.problem;
  // A block's use of shared memory costs 1 KB more, and the registers hold 256 threads in any case.
  const int resident = std::min((device.shared_bytes + 1024) / (t.shared_bytes() + 1024), 256 / t.threads());
  const auto shares_with = [&](int64_t blocks_each) {
    return std::max<int64_t>(blocks_each * device.multiprocessors / problem.kv_heads, 1);
  };
  if (problem.ragged()) {
    const int64_t usual_lines =
        problem.sequences() * std::max<int64_t>(ceil_div<int64_t>(usual_rows(problem), t.rows()), 1);
    const int64_t most_steps =
        usual_lines * (ceil_div(problem.keys.longest, t.step) + decoding::kLineOverhead);
    params.shares = static_cast<int32_t>(std::min(shares_with(resident), most_steps));
    return params.shares > 1;
  }

  params.each = decoding::lines_of(sequence_of(problem, {}), problem.group(), t.rows(), t.step, 0);
  params.sequence_cost = Divisor(params.each.total_cost());
  const int64_t lines = problem.sequences() * params.each.count;
  const int64_t steps = params.each.cost;
  // With little arithmetic, one block on most multiprocessors fills the memory's bandwidth. Whole lines then
  // save the merge, and failing that, fewer shares shorten it.
  const bool light = t.row_warps == 1 && t.dtype != DType::kFloat32 && portable::option_load(problem) == 0;
  for (const int blocks_each : {resident, light ? 1 : resident}) {
    const int64_t shares = shares_with(blocks_each);
    const int64_t whole = ceil_div(lines, shares) * steps;
    params.quota = std::max<int64_t>(ceil_div(lines * steps, shares), 1);
    if (whole > params.quota + std::max<int64_t>(params.quota / 8, 2)) continue;
    params.quota = whole;
    break;
  }
  params.shares = static_cast<int32_t>(ceil_div(lines * steps, params.quota));
  return params.quota % steps != 0;
}

// Takes the partial results' workspace, and counts the merge's threads.
int64_t plan_merge(Call& call, Params& params, const Tiling& t) {
  const Problem& problem = params.problem;
  const int64_t most_rows = problem.queries.longest * problem.group();
  params.tile_rows = t.rows();
  params.used_rows = static_cast<int32_t>(std::min<int64_t>(most_rows, t.rows()));
  params.partial_floats = t.partial_floats();
  params.lines_by_sequence = most_rows <= t.rows() && problem.sequences() < params.shares;
  params.line_count = params.lines_by_sequence ? static_cast<int32_t>(problem.sequences()) : params.shares;
  // A lane reads four shares at once.
  const auto lanes = static_cast<uint64_t>(ceil_div<int64_t>(params.shares / problem.sequences(), 4));
  params.share_lanes = static_cast<int32_t>(std::min<uint64_t>(std::bit_ceil(lanes), 16));

  const int64_t rows = problem.kv_heads * params.used_rows;
  params.lines = call.take<decoding::SplitLine>(params.line_count);
  params.partials = call.take<float>(int64_t{2} * params.shares * rows * params.partial_floats);
  return params.line_count * rows * ceil_div(problem.value_dim, kPiece) * params.share_lanes;
}

}  // namespace

// Up to 16 queries, tiles of one head's queries would be nearly empty; a few more pay if the group still fits
// one block. Short keys leave nothing to split, so they only come here if their tile would be as empty.
bool suits_decode(const Problem& problem) {
  if (problem.queries.longest * problem.group() >= int64_t{1} << 30) return false;  // rows count in 32 bits
  const int64_t queries = usual_length(problem, problem.queries);
  // One long sequence among packed ones would read its keys once for each tile.
  const bool unknown = problem.queries.offsets.given() && problem.queries.typical >= problem.queries.rows;
  if (unknown) return queries <= 2;
  if (queries <= 16) return queries <= 4 || problem.keys.typical >= 8 * queries;
  return queries * problem.group() <= 64 && problem.keys.typical >= 1024;
}

void decode(Launcher& launcher, const Problem& problem, const Results& results) {
  if (problem.sequences() > 0) {
    const DeviceInfo& device = launcher.device();
    const Tiling t = choose_tiling(problem, device.shared_bytes);
    Params params;
    params.problem = with_aligned_inputs(launcher, problem);
    params.constants = score_constants(problem);
    params.results = results;
    params.page_size = Divisor(problem.page_size);
    params.group = Divisor(problem.group());
    params.kv_heads = Divisor(problem.kv_heads);
    params.mask_block_keys = Divisor(problem.mask_block_keys);
    params.inner_batch = Divisor(problem.inner_batch);
    params.retention = choose_retention(problem, t, device);
    params.idle_rounds = device.arch >= 90 ? 1 : 0;
    const bool splits = deal(params, t, device);
    const int64_t merge_threads = splits ? plan_merge(launcher.call(), params, t) : 0;

    const auto writer = [&](const char* header, const char* name) {
      return KernelSpec(header, name)
          .set("kValueDim", t.value_dim)
          .set("kOutType", results.out.dtype)
          .set("kOutAligned", rows_are_aligned(results.out, query_extents(problem, problem.value_dim)));
    };
    KernelSpec spec = writer("cuda/kernels/decode/decode.cuh", "decoding::Decode");
    set_score_options(spec, problem);
    spec.set("kTf32", false)
        .set("kPaged", problem.page_table.given())
        .set("kRagged", problem.ragged())
        .set("kHeadDim", t.head_dim)
        .set("kSlices", t.slices)
        .set("kRowWarps", t.row_warps)
        .set("kKeyWarps", t.key_warps)
        .set("kStep", t.step)
        .set("kStages", t.stages);
    launcher.launch(spec,
                    {.blocks = params.shares * problem.kv_heads,
                     .threads = t.threads(),
                     .shared_bytes = t.shared_bytes()},
                    params);
    launcher.launch(writer("cuda/kernels/decode/merge.cuh", "decoding::Merge"),
                    {.blocks = ceil_div<int64_t>(merge_threads, decoding::kMergeThreads),
                     .threads = decoding::kMergeThreads,
                     .starts_early = true},
                    params);
  }
  fill_query_padding(launcher, problem, results.out, problem.value_dim, results.lse, results.lse_residual);
}

}  // namespace heedful::cuda
