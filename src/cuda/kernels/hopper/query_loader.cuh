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

  struct Streamed {
    KeyTile k[Config::kKeyStages];
    ValueTile v[Config::kKeyStages];
    QueryTile q[Config::kStages];
    OutTile d_out[Config::kStages];
  };
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? 1 : 0>;

  using StatisticsStages = Statistics<Config>[Config::kStages];

  struct Control {
    SumState states[Config::kStages];  // these three travel with the queries
    Step steps[Config::kStages];
    DropoutStream dropout[Config::kDropout ? Config::kStages : 1];
    WorkQueue<Work> queue;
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

  struct Prepared {
    Step step;
    Rows q, d_out;
    int32_t entry;
  };

  // Calls after_step(work, prepared, the lane that prepared it) and after_item(work) in the whole warp.
  template <class AfterStep, class AfterItem>
  static HEEDFUL_DEVICE void load(const BackwardParams& params, Tiles& tiles, StatisticsStages& statistics,
                                  Control& control, AfterStep after_step, AfterItem after_item) {
    const Problem& problem = params.problem;
    Cursor<Config::kKeyStages> key_use;
    Cursor<Config::kStages> query_use;
    Cursor<1> bias_use;

    for (Item item;; item.advance(), key_use.advance()) {
      const Work& work = control.queue.wait(item);
      if (uniform(work.heads) == 0) return;
      const Sequence& sequence = work.sequence;
      const Range query_tiles = uniform(query_tiles_of(work));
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
                                                      tiling().keys(sequence, work.tile));
      };
      const auto prepare = [&](int32_t n) {
        const Pair at = pair(n);
        const Range queries = tiling().queries(sequence, at.tile);
        const auto rows = [&](const View& view) {
          return QueryTile::rows_of(view, view.offset(sequence.batch, at.head, sequence.q_first_row),
                                    queries);
        };
        return Prepared{
            Step(sequence, at.head, queries, tiling().keys(sequence, work.tile), Config::kKeyTile, false),
            rows(problem.q), rows(params.gradients.d_out),
            tile_entry(work.query_slot, tiling().query_tiles(sequence), params.schedule.heads, at.head,
                       at.tile)};
      };

      bool wanted = false;
      const auto visit = [&](const Prepared& prepared, int owner, uint32_t flags, int32_t left) {
        if (!wanted && left <= params.schedule.lookahead) {
          wanted = true;
          control.queue.want_next();
        }
        Step step = prepared.step;
        step.add_flags(flags);
        DropoutStream dropout;
        if constexpr (Config::kDropout)
          dropout = dropout_stream(problem.dropout, sequence.batch, step.head());
        Mbarrier& barrier = control.queries.acquire(query_use);
        if (lane() == owner) {
          const uint32_t stage = query_use.stage();
          control.steps[stage] = step;
          if constexpr (Config::kDropout) control.dropout[stage] = dropout;
          mbarrier_arrive_expecting(
              barrier, QueryTile::kBytes + OutTile::kBytes + sizeof(Statistics<Config>) + sizeof(SumState));
          bulk_load(shared_address(&control.states[stage]), params.scratch.query_states + prepared.entry,
                    sizeof(SumState), barrier);
          bulk_load(shared_address(&statistics[stage]),
                    static_cast<const Statistics<Config>*>(params.scratch.statistics) + prepared.entry,
                    sizeof(Statistics<Config>), barrier);
          tiles.q[stage].load(params.q, prepared.q, barrier);
          tiles.d_out[stage].load(params.d_out, prepared.d_out, barrier);
        }
        query_use.advance();

        // The first queries' stage comes free before the keys' does.
        if ((flags & kFirstStep) != 0) load_keys(params, tiles, control, work, key_use);
        if constexpr (kTiledBias) {
          // From the owner, so that the arithmetic needs no register of this warp's few.
          const int32_t first = shuffle(step.first(), owner);
          const Rows rows = BiasTile::rows_of(
              problem.bias, problem.bias.offset(sequence.batch, shuffle(step.head(), owner)),
              {first, lesser(first + Config::kQueryTile, sequence.q_length)});
          Mbarrier& bias_barrier = control.bias.acquire(bias_use);
          if (elect_one()) {
            mbarrier_arrive_expecting(bias_barrier, BiasTile::kBytes);
            tiles.bias[0].load(params.bias, rows, bias_barrier, Eviction::kNormal,
                               work.tile * Config::kKeyTile);
          }
          bias_use.advance();
        }
        after_step(work, prepared, owner);
      };

      const int32_t last = last_step<kIsSparse<Config>>(query_tiles.size() * uniform(work.heads), coverage);
      if (last < 0) {
        control.queue.want_next();
        Mbarrier& barrier = control.keys.acquire(key_use);
        if (elect_one()) {
          control.has_steps[key_use.stage()] = false;
          mbarrier_arrive(barrier);
        }
      } else if (elect_one()) {
        KeyTile::prefetch(params.k, key_rows(problem.k, work));
        ValueTile::prefetch(params.v, key_rows(problem.v, work));
      }
      for_each_step<kIsSparse<Config>>(last, coverage, prepare, visit);
      after_item(work);
      control.queue.release(item);
    }
  }

 private:
  // Parts end at the same queries for every key tile, so that an item only depends on those of its own unit.
  static HEEDFUL_DEVICE Range query_tiles_of(const Work& work) {
    const Range all = tiling().query_tiles_of(work.sequence, work.tile);
    if (work.query_parts == 1) return all;
    const int32_t each = ceil_div<int32_t>(tiling().query_tiles(work.sequence), work.query_parts);
    return {greater(all.begin, work.query_part * each), lesser(all.end, (work.query_part + 1) * each)};
  }

  static HEEDFUL_DEVICE Rows key_rows(const View& view, const Work& work) {
    const Sequence& sequence = work.sequence;
    return KeyTile::rows_of(view, view.offset(sequence.batch, work.kv_head, sequence.kv_first_row),
                            tiling().keys(sequence, work.tile));
  }

  static HEEDFUL_DEVICE void load_keys(const BackwardParams& params, Tiles& tiles, Control& control,
                                       const Work& work, Cursor<Config::kKeyStages> use) {
    const Rows k = key_rows(params.problem.k, work);
    const Rows v = key_rows(params.problem.v, work);
    Mbarrier& barrier = control.keys.acquire(use);
    if (!elect_one()) return;
    control.has_steps[use.stage()] = true;
    mbarrier_arrive_expecting(barrier, KeyTile::kBytes + ValueTile::kBytes);
    tiles.k[use.stage()].load(params.k, k, barrier);
    tiles.v[use.stage()].load(params.v, v, barrier);
  }
};

}  // namespace heedful::cuda::hopper
