#include "cuda/portable/passes.h"

#include <algorithm>
#include <array>

#include "cuda/kernels/portable/params.h"
#include "cuda/portable/tiling.h"
#include "cuda/support/destination.h"
#include "cuda/support/score_options.h"
#include "cuda/support/support.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::portable {
namespace {

// Launches the kernels of one call, which share their parameters.
class Kernels {
 public:
  Kernels(Launcher& launcher, const Problem& problem, const Results& results)
      : launcher_(launcher), problem_(params_.problem) {
    params_.problem = with_aligned_inputs(launcher, problem);
    params_.constants = score_constants(problem);
    params_.map = scan_tiles(launcher, problem);
    params_.page_size = Divisor(problem.page_size);
    params_.group = Divisor(problem.group());
    params_.results = results;
  }

  void forward() {
    const View out = params_.results.out;
    const Destination destination = rows_of(out, query_extents(problem_, problem_.value_dim));
    params_.results.out = destination.view();
    const Tiling t = tiling(Pass::kForward);
    launch(spec("cuda/kernels/portable/forward.cuh", "portable::Forward", t), Pass::kForward, t,
           order_queries(t.own_rows()));
    destination.finish(launcher_);
    fill_query_padding(launcher_, problem_, out, problem_.value_dim, params_.results.lse,
                       params_.results.lse_residual);
  }

  void weights(const View& weights) { sum_scores(kSumWeights, weights, score_extents(problem_, weights)); }

  void backward(const Gradients& gradients) {
    find_deltas(gradients);
    sinks_gradient_from_deltas(launcher_, problem_, params_.results, params_.deltas, gradients.d_sinks);
    if (gradients.d_bias.given())
      sum_scores(kSumLogitGradients, gradients.d_bias, score_extents(problem_, gradients.d_bias));

    const Destination d_q = rows_of(gradients.d_q, query_extents(problem_, problem_.head_dim));
    params_.d_q = d_q.view();
    const bool of_keys = gradients.d_k.given() || gradients.d_v.given();
    const bool joined = of_keys && gradients.d_q.given() && can_join_gradients(problem_);
    if (of_keys) key_gradients(gradients, joined);
    if (gradients.d_q.given() && !joined) {
      const Tiling t = tiling(Pass::kQueryGradients);
      launch(spec("cuda/kernels/portable/query_gradients.cuh", "portable::QueryGradients", t),
             Pass::kQueryGradients, t, order_queries(t.own_rows()));
    }
    d_q.finish(launcher_);
    fill_query_padding(launcher_, problem_, gradients.d_q, problem_.head_dim, {}, {});
  }

 private:
  Call& call() const { return launcher_.call(); }
  Tiling tiling(Pass pass) const { return choose_tiling(pass, problem_, launcher_.device().shared_bytes); }
  bool has_vector_atomics() const { return launcher_.device().arch >= 90; }

  // The kernels write rows in whichever dtype the result has.
  Destination rows_of(const View& result, const Extents& extents, int parts = 1) const {
    return Destination::of_rows(call(), result, result.dtype, extents, parts);
  }

  KernelSpec spec(const char* header, const char* name, const Tiling& t) const {
    KernelSpec spec(header, name);
    set_score_options(spec, problem_);
    spec.set("kTf32", problem_.allow_tf32 && t.dtype == DType::kFloat32)
        .set("kPaged", problem_.page_table.given())
        .set("kHeadDim", t.head_dim)
        .set("kValueDim", t.value_dim)
        .set("kSlices", t.slices)
        .set("kRowWarps", t.row_warps)
        .set("kFragments", t.fragments)
        .set("kStep", t.step)
        .set("kStages", t.stages)
        .set("kOwnInRegisters", t.own_in_registers)
        .set("kBlocks", 1);
    return spec;
  }

  void launch(const KernelSpec& kernel, Pass pass, const Tiling& t, int64_t blocks) {
    launch(kernel, {.blocks = blocks, .threads = t.threads(), .shared_bytes = shared_map(pass, t).bytes});
  }

  void launch(const KernelSpec& kernel, Grid grid) {
    constexpr int64_t kMostBlocks = int64_t{1} << 30;
    const int64_t blocks = grid.blocks;
    for (int64_t first = 0; first < blocks; first += kMostBlocks) {
      params_.order.first_block = first;
      grid.blocks = std::min(blocks - first, kMostBlocks);
      launcher_.launch(kernel, grid, params_);
    }
  }

  // Sets the order of a kernel that owns tiles of `own`, and counts its blocks. Its sections hold whole
  // clusters of `sharers` heads, which stream the same `streamed_rows`.
  int64_t order(const Side& own, int tile_rows, int64_t heads, int64_t sharers, int64_t streamed_rows) {
    const int64_t bytes =
        streamed_rows * (problem_.head_dim + problem_.value_dim) * size_of(problem_.dtype());
    const int64_t lines = heads * (own.offsets.given() ? problem_.outer_batch : problem_.sequences());
    const int64_t tiles = tiles_of_line(problem_, own, tile_rows);
    // Unless the last section fills the device a few times, its longest block runs on alone at the end.
    const int64_t least_blocks = int64_t{5} * launcher_.device().multiprocessors;
    const int64_t clusters = std::max(launcher_.device().l2_bytes / 3 / std::max<int64_t>(bytes, 1),
                                      ceil_div(least_blocks, std::max<int64_t>(tiles, 1) * sharers));
    const int64_t section_lines = clusters * sharers;
    params_.order = {
        .heads = heads, .section_lines = section_lines, .first_lines = lines % section_lines, .tiles = tiles};
    return lines * tiles;
  }

  // Under a causal mask the longest tiles go first: the last queries, and the first keys.
  int64_t order_queries(int tile_rows) {
    const int64_t blocks =
        order(problem_.queries, tile_rows, problem_.heads, problem_.group(), problem_.keys.typical);
    params_.order.last_first = true;
    return blocks;
  }

  // Into how many parts to split each of `blocks` sums of `terms`, so that the device has enough to do.
  int parts_for(int64_t blocks, int64_t terms) const {
    constexpr int64_t kLeastTerms = 8;
    const int64_t wanted = int64_t{3} * launcher_.device().multiprocessors / std::max<int64_t>(blocks, 1);
    return static_cast<int>(std::max<int64_t>(std::min(wanted, terms / kLeastTerms), 1));
  }

  void find_deltas(const Gradients& gradients) {
    const View deltas = compact_row_values(call(), problem_);
    if (problem_.value_dim == 0) {
      params_.d_out = gradients.d_out;
      sum_scores(kSumDeltas, deltas,
                 {problem_.outer_batch, problem_.inner_batch, problem_.heads, problem_.queries.longest, 1});
    } else {
      Gradients aligned = gradients;
      aligned.d_out = aligned_input(launcher_, gradients.d_out, problem_.dtype(),
                                    query_extents(problem_, problem_.value_dim));
      params_.d_out = aligned.d_out;
      row_deltas(launcher_, problem_, params_.results, aligned, deltas);
    }
    params_.deltas = deltas;
  }

  void key_gradients(const Gradients& gradients, bool joined) {
    constexpr const char* kHeader = "cuda/kernels/portable/key_gradients.cuh";
    const Pass pass = joined ? Pass::kAllGradients : Pass::kKeyGradients;
    const Tiling t = tiling(pass);
    const auto order_keys = [&](int parts) {
      return order(problem_.keys, t.own_rows(), problem_.kv_heads * parts, parts,
                   problem_.group() * problem_.queries.typical * (joined ? 2 : 1));
    };
    const int parts = parts_for(order_keys(1), problem_.group() * ceil_div(problem_.queries.typical, t.step));
    const Destination d_k = rows_of(gradients.d_k, key_extents(problem_, problem_.head_dim), parts);
    const Destination d_v = rows_of(gradients.d_v, key_extents(problem_, problem_.value_dim), parts);
    params_.parts = parts;
    params_.d_k = d_k.view();
    params_.d_v = d_v.view();
    params_.d_k_part = d_k.part_stride();
    params_.d_v_part = d_v.part_stride();
    if (joined) clear_query_sums(t.step);

    launch(spec(kHeader, "portable::KeyGradients", t)
               .set("kAddsQueryGradients", joined)
               .set("kVectorAtomics", has_vector_atomics()),
           pass, t, order_keys(parts));
    if (joined) {
      launch(KernelSpec(kHeader, "portable::FinishQueryGradients")
                 .set("kType", t.dtype)
                 .set("kHeadDim", t.head_dim)
                 .set("kStep", t.step)
                 .set("kVectorAtomics", has_vector_atomics()),
             {.blocks = order_queries(t.step), .threads = 2 * t.step});
    }
    d_k.finish(launcher_);
    d_v.finish(launcher_);
    fill_key_padding(launcher_, problem_, gradients.d_k, gradients.d_v);
  }

  void clear_query_sums(int tile_rows) {
    const Extents extents = query_extents(problem_, round_up(problem_.head_dim, 16));
    const int64_t line_floats =
        tiles_of_line(problem_, problem_.queries, tile_rows) * tile_rows * extents.columns;
    const int64_t floats = extents.outer * extents.inner * extents.heads * line_floats;
    params_.query_sums = {call().take<float>(floats), line_floats, tile_rows,
                          static_cast<int32_t>(extents.columns)};
    launcher_.zero(params_.query_sums.data, floats * sizeof(float));
  }

  void sum_scores(int what, const View& result, const Extents& extents) {
    const Tiling t = tiling(Pass::kScoreSums);
    const std::array<int64_t, 5> own{extents.columns, extents.rows, extents.heads, extents.inner,
                                     extents.outer};
    const std::array<int64_t, 5> full{problem_.keys.longest, problem_.queries.longest, problem_.heads,
                                      problem_.inner_batch, problem_.outer_batch};
    const std::array<int64_t, 5> tile{t.step, t.own_rows(), 1, 1, 1};
    int64_t blocks = 1;
    params_.terms = 1;
    for (size_t axis = 0; axis < own.size(); ++axis) {
      const int64_t kept = ceil_div(own[axis], tile[axis]);
      const int64_t summed = own[axis] == full[axis] ? 1 : ceil_div(full[axis], tile[axis]);
      params_.axes[axis] = {Divisor(kept), Divisor(summed)};
      blocks *= kept;
      params_.terms *= summed;
    }
    params_.sums_keys = own[0] != full[0];
    params_.sums_queries = own[1] != full[1];
    params_.parts = what == kSumLogitGradients ? parts_for(blocks, params_.terms) : 1;

    const auto destination = Destination::of_elements(call(), result, extents, params_.parts);
    params_.sums = destination.view();
    params_.sums_part = destination.part_stride();
    launch(spec("cuda/kernels/portable/score_sums.cuh", "portable::ScoreSums", t).set("kSum", what),
           Pass::kScoreSums, t, blocks * params_.parts);
    destination.finish(launcher_);
  }

  KernelParams params_;
  Launcher& launcher_;
  const Problem& problem_;
};

}  // namespace

void forward(Launcher& launcher, const Problem& problem, const Results& results) {
  Kernels(launcher, problem, results).forward();
}

void backward(Launcher& launcher, const Problem& problem, const Results& results,
              const Gradients& gradients) {
  Kernels(launcher, problem, results).backward(without_vanishing_bias(launcher, problem, gradients));
}

void weights(Launcher& launcher, const Problem& problem, const Results& results, const View& weights) {
  Kernels(launcher, problem, results).weights(weights);
}

}  // namespace heedful::cuda::portable
