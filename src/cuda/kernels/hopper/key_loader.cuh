// The loading warp of the kernels whose items are query tiles: it streams keys, values and bias past them.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/hopper/work_queue.cuh"

namespace heedful::cuda::hopper {

template <class Config, class Entry = Work>
struct KeyStream {
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return {Config::kQueryTile, Config::kKeyTile, false}; }
  static constexpr bool kTiledBias = Config::kBias == kBiasTiled;
  static constexpr int kBiasStages = 2;
  using KeyTile = Tile<Config::kKeyTile, Config::kHeadDim>;
  using ValueTile = Tile<Config::kKeyTile, Config::kValueDim>;
  using BiasTile = Tile<Config::kQueryTile, Config::kKeyTile>;

  struct Streamed {
    KeyTile k[Config::kStages];
    ValueTile v[Config::kStages];
  };
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? kBiasStages : 0>;

  struct Control {
    WorkQueue<Entry> queue;
    Pipe<Config::kQueryStages> queries;
    Pipe<Config::kStages> keys, values;
    Pipe<kBiasStages> bias;
    Step steps[Config::kStages];  // each travels with its keys
    Rows bias_rows;               // of the loader's item, since it has no registers for them

    HEEDFUL_DEVICE void init(int computing_threads) {
      queue.init(computing_threads + 32);
      queries.init(computing_threads);
      keys.init(computing_threads);
      values.init(computing_threads);
      bias.init(computing_threads);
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
                                      Cursor<kBiasStages>& use, int first_row,
                                      const ScoreConstants& constants) {
    if constexpr (kTiledBias) {
      control.bias.wait(use);
      add_bias_tile<Config, false>(scores, tiles.bias[use.stage()], first_row, constants);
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
    Cursor<kBiasStages> bias_use;

    struct {
      int owner = -1;
      Cursor<Config::kStages> use;
      Source source{};
    } late;
    const auto load_late_values = [&] {
      if (late.owner < 0) return;
      Mbarrier& barrier = control.values.acquire(late.use);
      load_keys(tiles.v[late.use.stage()], params.v, problem, problem.v, late.source, late.owner, barrier);
      late.use.advance();
      late.owner = -1;
    };

    for (Item item;; item.advance(), query_use.advance()) {
      const Work& work = control.queue.wait(item);
      if (uniform(work.heads) == 0) break;
      const Sequence& sequence = work.sequence;
      // This warp has few registers, so it works some things out again where it needs them.
      const auto queries = [&] { return tiling().queries(sequence, work.tile); };
      const int32_t tile_count = uniform(tiling().key_tiles_of(sequence, work.tile).size());
      bool wanted = tile_count <= params.schedule.lookahead;
      if (wanted) control.queue.want_next();

      if constexpr (kTiledBias) {
        if (elect_one())
          control.bias_rows =
              BiasTile::rows_of(problem.bias, problem.bias.offset(sequence.batch, work.head), queries());
      }

      // With one stage the queries wait for the last step's scores, and so for its values' turn.
      if constexpr (Config::kQueryStages == 1) load_late_values();
      Mbarrier& query_barrier = control.queries.acquire(query_use);
      if (elect_one()) load_queries(work, query_use.stage(), query_barrier);

      // An item that sees no key still has one step, in which all is hidden.
      const auto keys_of = [&](int32_t n) {
        const Range tiles = tiling().key_tiles_of(sequence, work.tile);
        return tiles.empty() ? Range{} : tiling().keys(sequence, tiles.begin + n);
      };
      const auto coverage = [&](int32_t n) {
        const Range keys = keys_of(n);
        return keys.empty() ? kSomeVisible
                            : params.tiles.template coverage<Config>(sequence, work.head, queries(), keys);
      };
      const auto prepare = [&](int32_t n) {
        const Range keys = keys_of(n);
        return Prepared{Step(sequence, 0, queries(), keys, Config::kKeyTile, true),
                        locate(problem.k, work, keys), locate(problem.v, work, keys)};
      };
      const auto visit = [&](const Prepared& prepared, int owner, uint32_t flags, int32_t left) {
        if (!wanted && left < params.schedule.lookahead) {
          wanted = true;
          control.queue.want_next();
        }
        if constexpr (!kLateValues) {
          late = {owner, late.use, prepared.v};
          load_late_values();
        }
        Mbarrier& barrier = control.keys.acquire(key_use);
        if (lane() == owner) {
          Step step = prepared.step;
          step.add_flags(flags);
          control.steps[key_use.stage()] = step;
        }
        load_keys(tiles.k[key_use.stage()], params.k, problem, problem.k, prepared.k, owner, barrier);
        key_use.advance();
        if constexpr (kTiledBias) {
          Mbarrier& bias_barrier = control.bias.acquire(bias_use);
          if (lane() == owner) {
            mbarrier_arrive_expecting(bias_barrier, BiasTile::kBytes);
            tiles.bias[bias_use.stage()].load(params.bias, control.bias_rows, bias_barrier, Eviction::kNormal,
                                              prepared.step.first());
          }
          bias_use.advance();
        }
        load_late_values();
        if constexpr (kLateValues) late = {owner, late.use, prepared.v};
      };
      constexpr bool kSparse = kIsSparse<Config>;
      for_each_step<kSparse>(greater(last_step<kSparse>(tile_count, coverage), 0), coverage, prepare, visit);
      control.queue.release(item);
    }
    load_late_values();
  }

 private:
  struct Pages {
    int32_t outer, inner, head;
    Range keys;
  };
  using Source = typename Either<Config::kPageRows == 0, Rows, Pages>::Type;

  struct Prepared {
    Step step;
    Source k, v;
  };

  static HEEDFUL_DEVICE Source locate(const View& view, const Work& work, Range keys) {
    const BatchIndex batch = work.sequence.batch;
    if constexpr (Config::kPageRows == 0) {
      return KeyTile::rows_of(view, view.offset(batch, work.kv_head, work.sequence.kv_first_row), keys);
    } else {
      return {static_cast<int32_t>(batch.outer), static_cast<int32_t>(batch.inner), work.kv_head, keys};
    }
  }

  // `source` is that of lane `owner`.
  template <class T>
  static HEEDFUL_DEVICE void load_keys(T& tile, const TensorMap& map, const Problem& problem,
                                       const View& view, const Source& source, int owner, Mbarrier& barrier) {
    if (lane() == owner) mbarrier_arrive_expecting(barrier, T::kBytes);
    if constexpr (Config::kPageRows == 0) {
      if (lane() == owner) tile.load(map, source, barrier);
    } else {
      // Each lane loads boxes of kPageRows rows, which never straddle a page.
      const Range keys{shuffle(source.keys.begin, owner), shuffle(source.keys.end, owner)};
      HEEDFUL_NO_UNROLL
      for (int row = lane() * Config::kPageRows; row < T::kRows; row += 32 * Config::kPageRows) {
        const int rows = clamped(keys.size() - row, 0, Config::kPageRows);
        const int32_t key = keys.begin + row;
        const int64_t page =
            rows > 0 ? pool_page(problem, {source.outer, source.inner}, key / problem.page_size) : 0;
        const int64_t first = view.offset({0, page}, source.head, key % problem.page_size);
        tile.load(map, Rows::at(first, view.row, rows, Config::kPageRows), barrier, Eviction::kNormal, 0,
                  row);
      }
    }
  }
};

}  // namespace heedful::cuda::hopper
