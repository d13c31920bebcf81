// Describes each tile of a wide backward pass, and cuts the query tiles into chunks that fit the workspace.
#pragma once

#include "cuda/kernels/hopper/wide_params.h"
#include "cuda/kernels/schedule/tiling.h"
#include "cuda/kernels/scores/functions.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct PlanWideTiles {
  using Params = WidePlanParams;
  static constexpr int kThreads = kWidePlanThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  static HEEDFUL_DEVICE int32_t first_slot(const Problem& problem, const Side& side, BatchIndex batch) {
    const int64_t line = side.offsets.given() ? batch.outer : batch.outer * problem.inner_batch + batch.inner;
    return static_cast<int32_t>(line * tiles_of_line(problem, side, kWideTile) +
                                first_tile(side, batch, slot_of(side, batch).begin, kWideTile));
  }

  static HEEDFUL_DEVICE BatchIndex owner_of(const Problem& problem, const Side& side, int32_t slot) {
    const int32_t line = slot / static_cast<int32_t>(tiles_of_line(problem, side, kWideTile));
    if (!side.offsets.given()) return problem.batch_index(line);
    return {line, last_that(static_cast<int32_t>(problem.inner_batch),
                            [&](int32_t inner) { return first_slot(problem, side, {line, inner}) <= slot; })};
  }

  template <bool kOfKeys>
  static HEEDFUL_DEVICE TileSlot describe(const Params& params, int32_t index) {
    constexpr Tiling kTiling = wide_tiling();
    const Problem& problem = params.problem;
    const Side& side = kOfKeys ? problem.keys : problem.queries;
    const BatchIndex batch = owner_of(problem, side, index);
    TileSlot slot;
    const Sequence& s = slot.sequence = sequence_of(problem, batch);
    slot.first_other = first_slot(problem, kOfKeys ? problem.queries : problem.keys, batch);
    slot.tile = index - first_slot(problem, side, batch);
    if (slot.tile < 0 || slot.tile >= (kOfKeys ? kTiling.key_tiles(s) : kTiling.query_tiles(s))) return slot;
    slot.rows = kOfKeys ? kTiling.keys(s, slot.tile) : kTiling.queries(s, slot.tile);
    slot.others = kOfKeys ? kTiling.query_tiles_with(params.map.queries_seeing<Config>(s, slot.rows))
                          : kTiling.key_tiles_with(s, params.map.keys_seen_by<Config>(s, slot.rows));
    return slot;
  }

  // For one warp.
  static HEEDFUL_DEVICE void cut_chunks(const WidePlan& plan) {
    int64_t total = 0;
    for (int32_t first = 0; first < plan.query_slots; first += 32) {
      const int32_t index = first + lane();
      const int32_t tiles = index < plan.query_slots ? plan.queries[index].others.size() : 0;
      const int64_t end = total + running_sum(tiles);
      total = shuffle(end, 31);
      if (index < plan.query_slots) plan.queries[index].tiles_before = end - tiles;
      // No slot has more tiles than a chunk.
      const int64_t next = end / plan.chunk_tiles;
      if (next * plan.chunk_tiles > end - tiles && next < plan.chunks) plan.chunk_starts[next] = index + 1;
    }
  }

  // Keys that no query sees go to one chunk too, for their zeros.
  static HEEDFUL_DEVICE void join_reaches(const WidePlan& plan, int32_t index) {
    const TileSlot& slot = plan.keys[index];
    if (slot.rows.empty()) return;
    const auto chunk_of = [&](int32_t tile) {
      const TileSlot& queries = plan.queries[lesser(slot.first_other + tile, plan.query_slots - 1)];
      return static_cast<int32_t>(lesser<int64_t>(queries.tiles_before / plan.chunk_tiles, plan.chunks - 1));
    };
    const int32_t last = chunk_of(greater(slot.others.end - 1, 0));
    for (int32_t chunk = chunk_of(slot.others.begin); chunk <= last; ++chunk) {
      atomic_raise(&plan.reaches[chunk].from_begin, plan.key_slots - index);
      atomic_raise(&plan.reaches[chunk].end, index + 1);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const WidePlan& plan = params.plan;
    const auto for_each = [](int32_t count, auto visit) {
      for (int32_t index = thread_index(); index < count; index += kThreads) visit(index);
    };
    for_each(plan.query_slots, [&](int32_t index) { plan.queries[index] = describe<false>(params, index); });
    for_each(plan.key_slots, [&](int32_t index) { plan.keys[index] = describe<true>(params, index); });
    for_each(plan.chunks + 1,
             [&](int32_t chunk) { plan.chunk_starts[chunk] = chunk == 0 ? 0 : plan.query_slots; });
    for_each(plan.chunks, [&](int32_t chunk) { plan.reaches[chunk] = {0, 0}; });
    sync_block();
    if (thread_index() < 32) cut_chunks(plan);
    sync_block();
    for_each(plan.key_slots, [&](int32_t index) { join_reaches(plan, index); });
  }
};

}  // namespace heedful::cuda::hopper
