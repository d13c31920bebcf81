// The loading warp of the kernels whose items are key tiles: it streams queries, d_out, their statistics and
// bias past them, from the last query tile to the first.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/hopper/work_queue.cuh"

namespace heedful::cuda::hopper {

struct StepPlace {
  int32_t head, first_query;
  int32_t entry;              // in the arrays of BackwardScratch
  uint32_t contributors;      // to its dQ
  uint32_t key_tiles_before;  // that its queries can see
};

template <class Config>
struct QueryStream {
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return {Config::kQueryTile, Config::kKeyTile, true}; }
  static constexpr bool kTiledBias = Config::kBias == kBiasTiled;
  // Only where a diagonal leaves half of the keys unseen.
  static constexpr bool kMarksIdle = Config::kKeyTile == 2 * Config::kQueryTile;
  using KeyTile = Tile<Config::kKeyTile, Config::kHeadDim>;
  using ValueTile = Tile<Config::kKeyTile, Config::kValueDim>;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  using OutTile = Tile<Config::kQueryTile, Config::kValueDim>;
  using BiasTile = Tile<Config::kQueryTile, Config::kKeyTile>;

  struct Streamed {
    KeyTile k[Config::kKeyStages];
    ValueTile v;  // an item is done with it early enough for the next to load its own
    QueryTile q[Config::kStages];
    OutTile d_out[Config::kStages];
  };
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? 1 : 0>;

  using StatisticsStages = Statistics<Config>[Config::kStages];

  struct Control {
    Step steps[Config::kStages];  // these two travel with the queries
    DropoutStream dropout[Config::kDropout ? Config::kStages : 1];
    WorkQueue<Work> queue;
    Pipe<Config::kKeyStages> keys;
    Pipe<1> values;
    Pipe<Config::kStages> queries;
    Pipe<1> bias;

    HEEDFUL_DEVICE void init(int computing_threads, int bias_threads) {
      queue.init(computing_threads + 32);
      keys.init(computing_threads);
      values.init(computing_threads);
      queries.init(computing_threads);
      bias.init(bias_threads);
    }
  };

  // A place in the pipes of the keys and the values, which an item uses once if it has work.
  using KeyUse = Cursor<Config::kKeyStages>;

  static HEEDFUL_DEVICE Rows key_rows(const View& view, const Work& work) {
    const Sequence& sequence = work.sequence;
    return KeyTile::rows_of(view, view.offset(sequence.batch, work.kv_head, sequence.kv_first_row),
                            tiling().keys(sequence, work.tile));
  }

  // For each step the whole warp calls rounds.draw(work, place, flags) while its loads run, which returns
  // more flags, and then rounds.announce() with the same arguments.
  template <class Rounds>
  static HEEDFUL_DEVICE void load(const BackwardParams& params, Tiles& tiles, StatisticsStages& statistics,
                                  Control& control, Rounds& rounds) {
    const Problem& problem = params.problem;
    KeyUse key_use;
    Cursor<Config::kStages> query_use;
    Cursor<1> bias_use;

    for (Item item;; item.advance()) {
      const Work& work = control.queue.wait(item);
      if (uniform(work.heads) == 0) return;
      const Steps steps{params, work, uniform(query_tiles_of(work))};
      const int32_t last =
          last_step<kIsSparse<Config>>(steps.count(), [&](int32_t n) { return steps.coverage(n); });
      // An item with no work has a step all the same, since it still owes its gradients.
      const bool works = last >= 0;
      if (works && elect_one()) {
        KeyTile::prefetch(params.k, key_rows(problem.k, work));
        ValueTile::prefetch(params.v, key_rows(problem.v, work));
      }

      bool wanted = false;
      const auto visit = [&](const Prepared& prepared, int owner, uint32_t flags, int32_t left) {
        if (!wanted && left <= params.schedule.lookahead) {
          wanted = true;
          control.queue.want_next();
        }
        if (!works) flags |= kNoWork;
        Mbarrier& barrier = control.queries.acquire(query_use);
        const uint32_t stage = query_use.stage();
        query_use.advance();
        if (works && lane() == owner) {
          bulk_load(shared_address(&statistics[stage]),
                    static_cast<const Statistics<Config>*>(params.scratch.statistics) + prepared.entry,
                    sizeof(Statistics<Config>), barrier);
          tiles.q[stage].load(params.q, prepared.q, barrier);
          tiles.d_out[stage].load(params.d_out, prepared.d_out, barrier);
        }
        const StepPlace place{shuffle(prepared.step.head(), owner), shuffle(prepared.step.first(), owner),
                              shuffle(prepared.entry, owner), shuffle(prepared.contributors, owner),
                              shuffle(prepared.key_tiles_before, owner)};
        if constexpr (Config::kDropout) {
          const DropoutStream dropout = dropout_stream(problem.dropout, work.sequence.batch, place.head);
          if (lane() == owner) control.dropout[stage] = dropout;
        }
        const uint32_t duties = rounds.draw(work, place, flags);
        if (lane() == owner) {
          Step step = prepared.step;
          step.add_flags(flags | duties | prepared.flags);
          control.steps[stage] = step;
          mbarrier_arrive_expecting(barrier, works ? kStepBytes : 0);
        }

        // The first queries' stage comes free before the keys' does.
        if (works && (flags & kFirstStep) != 0) load_keys(params, tiles, control, work, key_use);
        if constexpr (kTiledBias) {
          if (works) load_bias(params, tiles, control, work, place, bias_use);
        }
        rounds.announce(work, place, flags);
      };
      for_each_step<kIsSparse<Config>>(
          greater(last, 0), [&](int32_t n) { return works ? steps.coverage(n) : kSomeVisible; },
          [&](int32_t n) { return works ? steps.prepare(n) : Prepared{}; }, visit);
      control.queue.release(item);
    }
  }

 private:
  // TransposedStep's seeds make keys past the length harmless, unless something is added to their scores.
  static constexpr int kWholeKeys =
      Config::kStatisticsTile && Config::kBias == kNoBias && !Config::kModifiesLogits ? 0 : Config::kKeyTile;
  static constexpr uint32_t kStepBytes = QueryTile::kBytes + OutTile::kBytes + sizeof(Statistics<Config>);

  struct Prepared {
    Step step;
    Rows q, d_out;
    int32_t entry;
    uint32_t flags, contributors, key_tiles_before;
  };

  // The steps of an item, numbered in their order.
  struct Steps {
    const BackwardParams& params;
    const Work& work;
    Range query_tiles;

    struct Pair {
      int32_t head, tile;
    };

    HEEDFUL_DEVICE int32_t count() const { return query_tiles.size() * uniform(work.heads); }

    HEEDFUL_DEVICE Pair pair(uint32_t n) const {
      const uint32_t period = params.heads_outer ? query_tiles.size() : work.heads;
      const auto slow = static_cast<int32_t>(n / period);
      const auto fast = static_cast<int32_t>(n % period);
      return {work.head + (params.heads_outer ? slow : fast),
              query_tiles.end - 1 - (params.heads_outer ? fast : slow)};
    }

    HEEDFUL_DEVICE uint32_t coverage(int32_t n) const {
      const Pair at = pair(n);
      return params.tiles.template coverage<Config>(work.sequence, at.head,
                                                    tiling().queries(work.sequence, at.tile),
                                                    tiling().keys(work.sequence, work.tile));
    }

    HEEDFUL_DEVICE Prepared prepare(int32_t n) const {
      const Sequence& sequence = work.sequence;
      const Pair at = pair(n);
      const Range queries = tiling().queries(sequence, at.tile);
      const auto rows = [&](const View& view) {
        return QueryTile::rows_of(view, view.offset(sequence.batch, at.head, sequence.q_first_row), queries);
      };
      const int32_t entry = tile_entry(work.query_slot, tiling().query_tiles(sequence), params.schedule.heads,
                                       at.head, at.tile);
      const SumState& state = params.scratch.query_states[entry];
      return {Step(sequence, at.head, queries, tiling().keys(sequence, work.tile), kWholeKeys, false),
              rows(params.problem.q),
              rows(params.gradients.d_out),
              entry,
              state.flags | idle_halves(params, work, at.head, queries),
              state.contributors,
              static_cast<uint32_t>(work.tile - tiling().key_tiles_of(sequence, at.tile).begin)};
    }
  };

  // Parts end at the same queries for every key tile, so that an item only depends on those of its own unit.
  static HEEDFUL_DEVICE Range query_tiles_of(const Work& work) {
    const Range all = tiling().query_tiles_of(work.sequence, work.tile);
    if (work.query_parts == 1) return all;
    const int32_t each = ceil_div<int32_t>(tiling().query_tiles(work.sequence), work.query_parts);
    return {greater(all.begin, work.query_part * each), lesser(all.end, (work.query_part + 1) * each)};
  }

  static HEEDFUL_DEVICE uint32_t idle_halves(const BackwardParams& params, const Work& work, int32_t head,
                                             Range queries) {
    if constexpr (!kMarksIdle) return 0;
    const Range tile = tiling().keys(work.sequence, work.tile);
    const Range seen = work.sequence.keys_seen_by(queries);
    uint32_t flags = 0;
    HEEDFUL_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Range keys{greater(tile.begin + 64 * half, seen.begin),
                       lesser(lesser(tile.begin + 64 * half + 64, tile.end), seen.end)};
      if (keys.empty() ||
          (params.tiles.template coverage<Config>(work.sequence, head, queries, keys) & kSomeVisible) == 0)
        flags |= kIdle << half;
    }
    return flags;
  }

  static HEEDFUL_DEVICE void load_keys(const BackwardParams& params, Tiles& tiles, Control& control,
                                       const Work& work, KeyUse& use) {
    const auto load_tile = [&](auto& tile, const TensorMap& map, const View& view, auto& pipe, uint32_t at) {
      const Rows rows = key_rows(view, work);
      Mbarrier& barrier = pipe.acquire(at);
      if (!elect_one()) return;
      mbarrier_arrive_expecting(barrier, sizeof(tile));
      tile.load(map, rows, barrier);
    };
    // In the order in which their stages come free.
    if constexpr (Config::kKeyStages == 1)
      load_tile(tiles.v, params.v, params.problem.v, control.values, use);
    load_tile(tiles.k[use.stage()], params.k, params.problem.k, control.keys, use);
    if constexpr (Config::kKeyStages > 1) load_tile(tiles.v, params.v, params.problem.v, control.values, use);
    use.advance();
  }

  static HEEDFUL_DEVICE void load_bias(const BackwardParams& params, Tiles& tiles, Control& control,
                                       const Work& work, const StepPlace& place, Cursor<1>& use) {
    const View& bias = params.problem.bias;
    const Rows rows =
        BiasTile::rows_of(bias, bias.offset(work.sequence.batch, place.head),
                          tiling().queries(work.sequence, place.first_query / Config::kQueryTile));
    Mbarrier& barrier = control.bias.acquire(use);
    if (elect_one()) {
      mbarrier_arrive_expecting(barrier, BiasTile::kBytes);
      tiles.bias[0].load(params.bias, rows, barrier, Eviction::kNormal, work.tile * Config::kKeyTile);
    }
    use.advance();
  }
};

}  // namespace heedful::cuda::hopper
