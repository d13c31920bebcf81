// The loading warp of the kernels whose items are query tiles: it streams keys, values and bias past them.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/hopper/work_queue.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct KeyStream {
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return {Config::kQueryTile, Config::kKeyTile, false}; }
  static constexpr bool kTiledBias = Config::kBias == kBiasTiled;
  using KeyTile = Tile<Config::kKeyTile, Config::kHeadDim>;
  using ValueTile = Tile<Config::kKeyTile, Config::kValueDim>;
  using BiasTile = Tile<Config::kQueryTile, Config::kKeyTile>;

  struct Streamed {
    KeyTile k[Config::kStages];
    ValueTile v[Config::kStages];
  };
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? Config::kBiasStages : 0>;

  struct Control {
    WorkQueue queue;
    Pipe<Config::kQueryStages> queries;
    Pipe<Config::kStages> keys, values;
    Pipe<Config::kBiasStages> bias;
    Step steps[Config::kStages];  // each travels with its keys

    HEEDFUL_DEVICE void init(int computing_warps) {
      queue.init(computing_warps + 1);
      queries.init(computing_warps);
      keys.init(computing_warps);
      values.init(computing_warps);
      bias.init(computing_warps);
    }
  };

  static HEEDFUL_DEVICE Rows query_rows(const View& view, const Work& work) {
    const Sequence& sequence = work.sequence;
    return BiasTile::rows_of(view, view.offset(sequence.batch, work.head, sequence.q_first_row),
                             tiling().queries(sequence, work.tile));
  }

  // For a computing warp, whose rows of the tile begin at `first_row`.
  template <int kCount>
  static HEEDFUL_DEVICE void add_bias(float (&scores)[kCount], const Tiles& tiles, Control& control,
                                      Cursor<Config::kBiasStages>& use, int first_row) {
    if constexpr (kTiledBias) {
      control.bias.wait(use);
      add_tile<Config::kType, false>(scores, tiles.bias[use.stage()], first_row);
      control.bias.release(use);
      use.advance();
    }
  }

  // load_queries(work, stage, barrier) is called by one thread for each item, and announces its own bytes.
  // With kLateValues, a step's values are used, and so loaded, after the keys of the next.
  template <bool kLateValues, class Params, class LoadQueries>
  static HEEDFUL_DEVICE void load(const Params& params, Tiles& tiles, Control& control,
                                  LoadQueries load_queries) {
    const Problem& problem = params.problem;
    Cursor<Config::kQueryStages> query_use;
    Cursor<Config::kStages> key_use;
    Cursor<Config::kBiasStages> bias_use;

    struct {
      bool waiting = false;
      WorkQueue::Position item;
      Cursor<Config::kStages> use;
      Range keys;
      bool last = false;
    } late;
    const auto load_late_values = [&] {
      if (!late.waiting) return;
      Mbarrier& barrier = control.values.acquire(late.use);
      load_keys(tiles.v[late.use.stage()], params.v, problem, problem.v, control.queue.at(late.item),
                late.keys, barrier);
      if (late.last) control.queue.release(late.item);
      late.waiting = false;
    };

    for (WorkQueue::Position item;; item.advance(), query_use.advance()) {
      const Work& work = control.queue.wait(item);
      if (work.heads == 0) break;
      const Sequence& sequence = work.sequence;
      const Range queries = tiling().queries(sequence, work.tile);
      const Range key_tiles = tiling().key_tiles_of(sequence, work.tile);
      StepFinder<kIsSparse<Config>> finder(key_tiles.size());
      const auto coverage = [&](int32_t n) {
        return params.tiles.template coverage<Config>(sequence, work.head, queries,
                                                      tiling().keys(sequence, key_tiles.begin + n));
      };
      bool wanted = finder.left() <= params.schedule.lookahead;
      if (wanted) control.queue.want_next();

      // With one stage the queries wait for the last step's scores, and so for its values' turn.
      if constexpr (Config::kQueryStages == 1) load_late_values();
      Mbarrier& query_barrier = control.queries.acquire(query_use);
      if (elect_one()) load_queries(work, query_use.stage(), query_barrier);

      finder.advance(coverage);
      for (uint32_t flags = kFirstStep; (flags & kLastStep) == 0; key_use.advance()) {
        // An item that sees no key still has one step, of no keys.
        const Range keys =
            finder.done() ? Range{} : tiling().keys(sequence, key_tiles.begin + finder.index());
        flags |= finder.flags() | (tiling().on_edge(sequence, queries, keys) ? kOnEdge : 0);
        finder.advance(coverage);
        if (finder.done()) flags |= kLastStep;
        if (!wanted && finder.left() <= params.schedule.lookahead) {
          wanted = true;
          control.queue.want_next();
        }

        if constexpr (!kLateValues) {
          late = {true, item, key_use, keys, false};
          load_late_values();
        }
        Mbarrier& barrier = control.keys.acquire(key_use);
        if (elect_one()) {
          Step& step = control.steps[key_use.stage()];
          step.flags = flags;
          step.first = keys.empty() ? sequence.kv_length : keys.begin;
        }
        load_keys(tiles.k[key_use.stage()], params.k, problem, problem.k, work, keys, barrier);
        if constexpr (Config::kBiasStages == 1) load_late_values();
        if constexpr (kTiledBias) {
          Mbarrier& bias_barrier = control.bias.acquire(bias_use);
          if (elect_one()) {
            mbarrier_arrive_expecting(bias_barrier, BiasTile::kBytes);
            const Rows rows =
                BiasTile::rows_of(problem.bias, problem.bias.offset(sequence.batch, work.head), queries);
            tiles.bias[bias_use.stage()].load(params.bias, rows, bias_barrier, Eviction::kNormal, keys.begin);
          }
          bias_use.advance();
        }
        if constexpr (Config::kBiasStages > 1) load_late_values();
        if constexpr (kLateValues) late = {true, item, key_use, keys, (flags & kLastStep) != 0};
        flags &= kLastStep;
      }
      if constexpr (!kLateValues) control.queue.release(item);
    }

    load_late_values();
    Mbarrier& barrier = control.keys.acquire(key_use);
    if (elect_one()) {
      control.steps[key_use.stage()].flags = kNoMoreWork;
      mbarrier_arrive(barrier);
    }
  }

 private:
  template <class T>
  static HEEDFUL_DEVICE void load_keys(T& tile, const TensorMap& map, const Problem& problem,
                                       const View& view, const Work& work, Range keys, Mbarrier& barrier) {
    if (elect_one()) mbarrier_arrive_expecting(barrier, T::kBytes);
    if constexpr (Config::kPageRows == 0) {
      const int64_t first = view.offset(work.sequence.batch, work.kv_head, work.sequence.kv_first_row);
      if (elect_one()) tile.load(map, T::rows_of(view, first, keys), barrier);
    } else {
      // Each lane loads boxes of kPageRows rows, which never straddle a page.
      sync_warp();
      HEEDFUL_NO_UNROLL
      for (int row = lane() * Config::kPageRows; row < T::kRows; row += 32 * Config::kPageRows) {
        const int rows = clamped(keys.size() - row, 0, Config::kPageRows);
        const int32_t key = keys.begin + row;
        const int64_t page = rows > 0 ? pool_page(problem, work.sequence.batch, key / problem.page_size) : 0;
        const int64_t first = view.offset({0, page}, work.kv_head, key % problem.page_size);
        tile.load(map, Rows::at(first, view.row, rows, Config::kPageRows), barrier, Eviction::kNormal, 0,
                  row);
      }
    }
  }
};

}  // namespace heedful::cuda::hopper
