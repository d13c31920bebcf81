// Fills the PieceTables, a block for each. A thread takes a run of tiles, and they keep their order.
#pragma once

#include "cuda/kernels/schedule/chaining.cuh"
#include "cuda/kernels/scores/fragment.cuh"
#include "cuda/kernels/sparse/balance.h"

namespace heedful::cuda {

template <class Config>
struct BalanceLists {
  using Params = BalanceParams;
  static constexpr int kThreads = kBalanceThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kWarps = kThreads / 32;

  struct Sums {
    int64_t before, all;
  };

  // Over the block's threads. Each call needs a `round` of its own.
  static HEEDFUL_DEVICE Sums sum_over_block(int64_t term, int round) {
    using OfWarps = int64_t[3][kWarps];
    static_assert(sizeof(OfWarps) <= kBalanceSharedBytes);
    auto& of_warps = shared_memory<OfWarps>()[round];
    const int64_t in_warp = running_sum(term);
    if (lane() == 31) of_warps[thread_index() / 32] = in_warp;
    sync_block();
    Sums sums{in_warp - term, 0};
    HEEDFUL_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp < thread_index() / 32) sums.before += of_warps[warp];
      sums.all += of_warps[warp];
    }
    return sums;
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    beside_previous_kernel_if(params.lists_are_written, [&] { fill(params); });
  }

  static HEEDFUL_DEVICE void fill(const Params& params) {
    const PieceTables& tables = params.tables;
    if (params.merge_count != nullptr && block_index() == 0 && thread_index() == 0) *params.merge_count = 0;
    const int32_t sequence = block_index() / tables.per_sequence;
    const int32_t head = block_index() % tables.per_sequence * tables.heads_per_table;
    const BatchIndex batch{sequence / params.inner_batch, sequence % params.inner_batch};
    const int32_t run = ceil_div(params.tiles, kThreads);
    const Range own{thread_index() * run, lesser((thread_index() + 1) * run, params.tiles)};

    // Under a causal mask the first keys and the last queries have the most steps.
    const auto tile_at = [&](int32_t rank) { return params.by_keys ? rank : params.tiles - 1 - rank; };
    const auto steps_at = [&](int32_t rank) {
      int32_t most = 0;
      for (int32_t n = 0; n < tables.heads_per_table; n += params.lists.heads_per_slice)
        most = greater(most, params.lists.at(batch, 0, head + n, tile_at(rank)).count);
      return most;
    };
    int64_t steps = 0;
    for (int32_t rank = own.begin; rank < own.end; ++rank) steps += steps_at(rank);
    steps = sum_over_block(steps, 0).all;
    const int64_t share = ceil_div<int64_t>(steps, tables.pieces - params.tiles);
    // The schedule's tail evens out lists that are no longer than a triangle's, and keeps more in L2.
    // Query tiles have no such tail, so only those that begin early may be that long.
    const int64_t ordinary = lesser(9 * steps / (4 * params.tiles), 3 * share);
    const auto longest_at = [&](int32_t rank) {
      const bool may_be_long = params.by_keys || rank < params.tiles / 2;
      return greater<int64_t>(greater(share, may_be_long ? ordinary : 0), params.fewest_steps);
    };

    // The pieces of a key tile share one slot for their sums; those of a query tile take one each.
    const auto for_each_tile = [&](int64_t slot, int64_t slots, auto visit) {
      for (int32_t rank = own.begin; rank < own.end; ++rank) {
        const auto parts =
            static_cast<int32_t>(greater<int64_t>(ceil_div<int64_t>(steps_at(rank), longest_at(rank)), 1));
        const int32_t needed = parts == 1 ? 0 : (params.by_keys ? 1 : parts);
        visit(tile_at(rank), slot + needed <= slots ? parts : 1, static_cast<int32_t>(slot));
        slot += needed;
      }
      return slot;
    };
    const int64_t first_slot =
        sum_over_block(for_each_tile(0, 0, [](int32_t, int32_t, int32_t) {}), 1).before;
    int64_t count = 0;
    for_each_tile(first_slot, tables.slots, [&](int32_t, int32_t parts, int32_t) { count += parts; });
    const Sums pieces = sum_over_block(count, 2);

    // Short lists cannot lag behind each other as ordered sums need. And lists that hold much less than a
    // triangle's half of the queries would leave most parts of a regular tail empty, and waiting.
    const int64_t fewest_ordered = greater(24, params.query_tiles * 2 / 5);
    const bool irregular = pieces.all > params.tiles || steps < fewest_ordered * params.tiles;
    if (irregular && thread_index() == 0) tables.findings->irregular = 1;
    if (thread_index() == 0) atomic_raise(&tables.findings->most_pieces, static_cast<uint32_t>(pieces.all));

    Piece* table = tables.data + int64_t{block_index()} * tables.pieces;
    Piece* next = table + pieces.before;
    for_each_tile(first_slot, tables.slots, [&](int32_t tile, int32_t parts, int32_t slot) {
      const int32_t of_piece = steps_at(tile_at(tile)) / parts;
      for (int32_t part = 0; part < parts; ++part)
        *next++ = {tile, static_cast<int16_t>(part), static_cast<int16_t>(parts), slot, of_piece};
    });
    for (int64_t n = pieces.all + thread_index(); n < tables.pieces; n += kThreads)
      table[n] = {-1, 0, 1, 0, 0};
  }
};

}  // namespace heedful::cuda
