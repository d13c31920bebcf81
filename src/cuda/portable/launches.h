// Launches the portable kernels of one call, which share their parameters.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "cuda/kernels/portable/params.h"
#include "cuda/portable/tiling.h"
#include "cuda/support/destination.h"
#include "cuda/support/score_options.h"
#include "cuda/support/support.h"
#include "cuda/support/tile_lists.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::portable {

template <class Params>
class Launches {
 public:
  // Shared memory holds this many `copies` of a pass's map.
  Launches(Launcher& launcher, const Problem& problem, const Results& results, int copies = 1)
      : launcher_(launcher),
        problem_(params_.problem),
        scans_bias_(bias_is_worth_scanning(problem, launcher.device())),
        copies_(copies) {
    params_.problem = with_aligned_inputs(launcher, problem);
    params_.constants = score_constants(problem);
    params_.page_size = Divisor(problem.page_size);
    params_.group = Divisor(problem.group());
    params_.results = results;
  }

 protected:
  Call& call() const { return launcher_.call(); }
  int copies() const { return copies_; }

  // The kernels write rows in whichever dtype the result has.
  Destination rows_of(const View& result, const Extents& extents, int parts = 1) const {
    return Destination::of_rows(call(), result, result.dtype, extents, parts);
  }

  // Without lists a block tests each tile of its range. So they are made only while they are smaller than q;
  // those of kv_indices are no longer than the caller's.
  bool wants_lists(Pass pass, const Tiling& t) const {
    if (pass == Pass::kScoreSums) return false;
    if (problem_.kv_indices.given()) return true;
    if (params_.correction.only_lone_keys) return false;  // that search takes too few steps to repay them
    const int64_t bytes_for_each_query =
        int64_t{2} * problem_.keys.longest * 4 / (int64_t{t.own_rows()} * t.step);
    return bytes_for_each_query <= int64_t{problem_.head_dim} * heads_sharing_lists(problem_, scans_bias_);
  }

  // Launches what finds the tiles that the pass must visit.
  bool find_tiles(Pass pass, const Tiling& t) {
    if (!std::exchange(has_map_, true)) params_.map = scan_tiles(launcher_, problem_, scans_bias_);
    if (!wants_lists(pass, t)) return false;
    const bool by_keys = streams_queries(pass);
    const ListsOfSides lists = list_tiles(launcher_, problem_, params_.map,
                                          {.query_tile = by_keys ? t.step : t.own_rows(),
                                           .key_tile = by_keys ? t.own_rows() : t.step,
                                           .by_keys = by_keys});
    params_.lists = by_keys ? lists.of_keys : lists.of_queries;
    return lists.exist;
  }

  void launch(KernelSpec spec, Pass pass, const Tiling& t, int64_t blocks, int bytes_after_map = 0) {
    const bool listed = find_tiles(pass, t);
    set_score_options(spec, problem_, false, scans_bias_);
    spec.set("kTileLists", listed)
        .set("kTf32", problem_.allow_tf32 && t.dtype == DType::kFloat32)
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
    const SharedMap map = shared_map(pass, t);
    launch(spec, {.blocks = blocks,
                  .threads = t.threads(),
                  .shared_bytes = (copies_ - 1) * copy_bytes(map) + map.bytes + bytes_after_map});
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

  // For a kernel that owns keys, and writes d_k and d_v.
  void sum_over_queries(const KernelSpec& spec, Pass pass, const Tiling& t, const Gradients& gradients) {
    const auto order_keys = [&](int parts) {
      return order(problem_.keys, t.own_rows(), problem_.kv_heads * parts, parts,
                   problem_.group() * problem_.queries.typical * (pass == Pass::kAllGradients ? 2 : 1));
    };
    const bool by_heads =
        wants_lists(pass, t) && heads_sharing_lists(problem_, scans_bias_) < problem_.group();
    const int parts =
        by_heads ? static_cast<int>(problem_.group())
                 : parts_for(order_keys(1), problem_.group() * ceil_div(problem_.queries.typical, t.step));
    const Destination d_k = rows_of(gradients.d_k, key_extents(problem_, problem_.head_dim), parts);
    const Destination d_v = rows_of(gradients.d_v, key_extents(problem_, problem_.value_dim), parts);
    params_.parts = parts;
    params_.d_k = d_k.view();
    params_.d_v = d_v.view();
    params_.d_k_part = d_k.part_stride();
    params_.d_v_part = d_v.part_stride();
    launch(spec, pass, t, order_keys(parts));
    d_k.finish(launcher_);
    d_v.finish(launcher_);
    fill_key_padding(launcher_, problem_, gradients.d_k, gradients.d_v);
  }

  // For a kernel with the schedule of ScoreSums.
  void sum_scores(KernelSpec spec, int what, const Tiling& t, const View& result, const Extents& extents) {
    const std::array<int64_t, 5> own{extents.columns, extents.rows, extents.heads, extents.inner,
                                     extents.outer};
    const std::array<int64_t, 5> full{problem_.keys.longest, problem_.queries.longest, problem_.heads,
                                      problem_.inner_batch, problem_.outer_batch};
    const std::array<int64_t, 5> tile{t.step, t.own_rows(), 1, 1, 1};
    int64_t blocks = 1;
    params_.terms = 1;
    for (size_t axis = 0; axis < own.size(); ++axis) {
      const int64_t kept = ceil_div(own[axis], tile[axis]);
      const int64_t summed = own[axis] == full[axis] ? 1 : ceil_div(full[axis] / own[axis], tile[axis]);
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
    launch(spec.set("kSum", what), Pass::kScoreSums, t, blocks * params_.parts);
    destination.finish(launcher_);
  }

  Params params_;
  Launcher& launcher_;
  const Problem& problem_;

 private:
  bool scans_bias_;
  int copies_;
  bool has_map_ = false;  // gathering needs none
};

}  // namespace heedful::cuda::portable
