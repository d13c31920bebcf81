// The loading warp of the kernels whose items are key tiles: it streams queries, d_out, their statistics and
// bias past them, from the last query tile to the first.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/hopper/work_queue.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct QueryStream {
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return {Config::kQueryTile, Config::kKeyTile, true}; }
  static constexpr bool kTiledBias = Config::kBias == kBiasTiled;
  using KeyTile = Tile<Config::kKeyTile, Config::kHeadDim>;
  using ValueTile = Tile<Config::kKeyTile, Config::kValueDim>;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  using OutTile = Tile<Config::kQueryTile, Config::kValueDim>;
  using BiasTile = Tile<Config::kQueryTile, Config::kKeyTile>;
  using Statistics = RowStatistics<Config::kQueryTile>;

  struct Streamed {
    KeyTile k[Config::kKeyStages];
    ValueTile v[Config::kKeyStages];
    QueryTile q[Config::kStages];
    OutTile d_out[Config::kStages];
  };
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? 1 : 0>;

  struct Control {
    Statistics statistics[Config::kStages];  // these and the steps travel with the queries
    Step steps[Config::kStages];
    WorkQueue queue;
    Pipe<Config::kKeyStages> keys;
    Pipe<Config::kStages> queries;
    Pipe<1> bias;
    bool has_steps[Config::kKeyStages];  // travels with the keys

    HEEDFUL_DEVICE void init(int computing_warps, int bias_warps) {
      queue.init(computing_warps + 1);
      keys.init(computing_warps);
      queries.init(computing_warps);
      bias.init(bias_warps);
    }
  };

  // Calls after_step(work, head, query tile, its entry) and after_item(work) in the whole warp.
  template <class AfterStep, class AfterItem>
  static HEEDFUL_DEVICE void load(const BackwardParams& params, Tiles& tiles, Control& control,
                                  AfterStep after_step, AfterItem after_item) {
    const Problem& problem = params.problem;
    Cursor<Config::kKeyStages> key_use;
    Cursor<Config::kStages> query_use;
    Cursor<1> bias_use;

    for (WorkQueue::Position item;; item.advance(), key_use.advance()) {
      const Work& work = control.queue.wait(item);
      if (work.heads == 0) return;
      const Sequence& sequence = work.sequence;
      const Range keys = tiling().keys(sequence, work.tile);
      const Range query_tiles = tiling().query_tiles_of(sequence, work.tile);
      struct Pair {
        int32_t head, tile;
      };
      const auto pair = [&](uint32_t n) -> Pair {
        const uint32_t period = params.heads_outer ? query_tiles.size() : work.heads;
        const auto slow = static_cast<int32_t>(n / period);
        const auto fast = static_cast<int32_t>(n % period);
        return {work.head + (params.heads_outer ? slow : fast),
                query_tiles.end - 1 - (params.heads_outer ? fast : slow)};
      };
      const auto coverage = [&](int32_t n) {
        const Pair at = pair(n);
        return params.tiles.template coverage<Config>(sequence, at.head, tiling().queries(sequence, at.tile),
                                                      keys);
      };

      StepFinder<kIsSparse<Config>> finder(query_tiles.size() * work.heads);
      finder.advance(coverage);
      if (finder.done()) {
        control.queue.want_next();
        Mbarrier& barrier = control.keys.acquire(key_use);
        if (elect_one()) {
          control.has_steps[key_use.stage()] = false;
          mbarrier_arrive(barrier);
        }
      } else if (elect_one()) {
        KeyTile::prefetch(params.k, key_rows(problem.k, work, keys));
        ValueTile::prefetch(params.v, key_rows(problem.v, work, keys));
      }
      bool wanted = false;
      for (bool first = true; !finder.done(); first = false, query_use.advance()) {
        const Pair at = pair(finder.index());
        const Range queries = tiling().queries(sequence, at.tile);
        uint32_t flags = finder.flags() | (tiling().on_edge(sequence, queries, keys) ? kOnEdge : 0);
        finder.advance(coverage);
        if (finder.done()) flags |= kLastStep;
        if (!wanted && finder.left() <= params.schedule.lookahead) {
          wanted = true;
          control.queue.want_next();
        }

        const int32_t entry = tile_entry(work.query_slot, tiling().query_tiles(sequence),
                                         params.schedule.heads, at.head, at.tile);
        const auto rows = [&](const View& view) {
          return QueryTile::rows_of(view, view.offset(sequence.batch, at.head, sequence.q_first_row),
                                    queries);
        };
        if (params.prefetch && elect_one()) {
          QueryTile::prefetch(params.q, rows(problem.q));
          OutTile::prefetch(params.d_out, rows(params.gradients.d_out));
        }
        Mbarrier& barrier = control.queries.acquire(query_use);
        if (elect_one()) {
          const uint32_t stage = query_use.stage();
          Step& step = control.steps[stage];
          step.flags = flags;
          step.first = queries.begin;
          step.head = at.head;
          if constexpr (Config::kDropout)
            step.dropout = dropout_stream(problem.dropout, sequence.batch, at.head);
          mbarrier_arrive_expecting(barrier, QueryTile::kBytes + OutTile::kBytes + sizeof(Statistics));
          tiles.q[stage].load(params.q, rows(problem.q), barrier);
          tiles.d_out[stage].load(params.d_out, rows(params.gradients.d_out), barrier);
          bulk_load(shared_address(&control.statistics[stage]),
                    static_cast<const Statistics*>(params.scratch.statistics) + entry, sizeof(Statistics),
                    barrier);
        }

        // The first queries' stage comes free before the keys' does.
        if (first) load_keys(params, tiles, control, work, keys, key_use);
        if constexpr (kTiledBias) {
          Mbarrier& bias_barrier = control.bias.acquire(bias_use);
          if (elect_one()) {
            mbarrier_arrive_expecting(bias_barrier, BiasTile::kBytes);
            tiles.bias[0].load(
                params.bias,
                BiasTile::rows_of(problem.bias, problem.bias.offset(sequence.batch, at.head), queries),
                bias_barrier, Eviction::kNormal, keys.begin);
          }
          bias_use.advance();
        }
        after_step(work, at.head, at.tile, entry);
      }
      after_item(work);
      control.queue.release(item);
    }
  }

 private:
  static HEEDFUL_DEVICE Rows key_rows(const View& view, const Work& work, Range keys) {
    return KeyTile::rows_of(view, view.offset(work.sequence.batch, work.kv_head, work.sequence.kv_first_row),
                            keys);
  }

  static HEEDFUL_DEVICE void load_keys(const BackwardParams& params, Tiles& tiles, Control& control,
                                       const Work& work, Range keys, Cursor<Config::kKeyStages> use) {
    Mbarrier& barrier = control.keys.acquire(use);
    if (!elect_one()) return;
    control.has_steps[use.stage()] = true;
    mbarrier_arrive_expecting(barrier, KeyTile::kBytes + ValueTile::kBytes);
    tiles.k[use.stage()].load(params.k, key_rows(params.problem.k, work, keys), barrier);
    tiles.v[use.stage()].load(params.v, key_rows(params.problem.v, work, keys), barrier);
  }
};

}  // namespace heedful::cuda::hopper
