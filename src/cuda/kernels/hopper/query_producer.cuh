// The producer warp of the kernels whose work tiles are key tiles: it streams queries, d_out, their
// statistics and bias past them, from the last query tile to the first.
#pragma once

#include "cuda/kernels/hopper/bias_tile.cuh"
#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/schedule/schedulers.cuh"
#include "cuda/kernels/schedule/work_queue.cuh"

namespace heedful::cuda::hopper {

struct StepPlace {
  int32_t head, first_query;
  int32_t entry;              // in the arrays of BackwardScratch
  uint32_t contributors;      // to its dQ
  uint32_t key_tiles_before;  // among the candidates of its queries' walk, or kDrawnRank
};

// Ranks in a sum follow the tile indices, unless skipped tiles make them slower to count than to draw. All
// sums must do the same: a work tile that waits for a later one may hold up one that this one waits for.
template <class Config>
constexpr bool kMayDrawRanks = kIsSparse<Config> && !Config::kDeterministic;
constexpr uint32_t kDrawnRank = ~0U;

template <class Config>
HEEDFUL_DEVICE bool draws_ranks(const BackwardParams& params) {
  return kMayDrawRanks<Config> && (!kIsListed<Config> || params.lists.findings->irregular != 0);
}

// Keys whose second panel begins at column kHalf, so that each half of dQ's columns reads one panel.
template <int kRowCount, int kColumnCount, int kHalf>
struct HalvedTile : Tile<kRowCount, kColumnCount> {
  using Whole = Tile<kRowCount, kColumnCount>;

  HEEDFUL_DEVICE static constexpr int place(int column) {
    return column < kHalf ? column : column - kHalf + kPanelColumns;
  }
  HEEDFUL_DEVICE static constexpr uint32_t offset(int row, int column) {
    return Whole::offset(row, place(column));
  }
  HEEDFUL_DEVICE uint32_t descriptor(int row = 0, int column = 0) const {
    return Whole::descriptor(row, place(column));
  }

  HEEDFUL_DEVICE void load(const TensorMap& map, Rows rows, Mbarrier& barrier) {
    HEEDFUL_UNROLL
    for (int column = 0; column <= kHalf; column += kHalf) {
      tma_load(shared_address(this->bytes) + offset(0, column), map,
               {column, rows.box_row, rows.low, rows.high}, barrier, Eviction::kNormal);
    }
  }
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
  using BiasTile = BiasTileOf<Config>;

  static constexpr int kQueryHalf = 2 * query_sum_floats(Config::kQueryTile, Config::kHeadDim);
  using LoadedKeys =
      typename Either<(Config::kKeyTile == 128 && Config::kHeadDim > kPanelColumns &&
                       kQueryHalf < kPanelColumns),
                      HalvedTile<Config::kKeyTile, Config::kHeadDim, kQueryHalf>, KeyTile>::Type;

  struct Streamed {
    LoadedKeys k[Config::kKeyStages];
    ValueTile v;  // a work tile is done with it early enough for the next to load its own
    QueryTile q[Config::kStages];
    OutTile d_out[Config::kStages];
  };
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? 1 : 0>;

  using StatisticsStages = Statistics<Config>[Config::kStages];

  // A consumer warp would wait long for any of these.
  struct ModifierInputs {
    HeadValues<Config> of_head;
    int32_t first_key = 0;
  };

  struct Control : RowScaleStages<Config, Config::kQueryTile> {
    Step steps[Config::kStages];  // these three travel with the queries
    ModifierInputs modifiers[Config::kModifiesLogits ? Config::kStages : 1];
    DropoutAxis dropout_keys[Config::kDropout ? Config::kStages : 1];
    WorkQueue<WorkTile> queue;
    Pipe<Config::kKeyStages> keys;
    Pipe<1> values;
    Pipe<Config::kStages> queries;
    Pipe<1> bias;

    HEEDFUL_DEVICE void init(int consumer_threads, int bias_threads) {
      queue.init(consumer_threads + 32);
      keys.init(consumer_threads);
      values.init(consumer_threads);
      queries.init(consumer_threads);
      bias.init(bias_threads, BiasTile::kWriters);
    }
  };

  // A place in the pipes of the keys and the values, which a work tile uses once if it has work.
  using KeyUse = Cursor<Config::kKeyStages>;

  static HEEDFUL_DEVICE bool loads_bias(uint32_t flags) {
    return kTiledBias && (!Config::kScansBias || (flags & kZeroBias) == 0);
  }

  // The key tiles that a query tile meets.
  static HEEDFUL_DEVICE Walk<Config, false> walk_of_queries(const BackwardParams& params,
                                                            const Sequence& sequence, int32_t head,
                                                            int32_t tile) {
    return {params.tiles, params.lists.of_queries, tiling(), sequence, head, tile};
  }

  static HEEDFUL_DEVICE Rows key_rows(const View& view, const WorkTile& work) {
    const Sequence& sequence = work.sequence;
    return KeyTile::rows_of(view, view.offset(sequence.batch, work.kv_head, sequence.kv_first_row),
                            tiling().keys(sequence, work.tile));
  }

  // For each step the whole warp calls rounds.draw(work, place, flags) while its loads run, which returns
  // more flags, and then rounds.announce() with the same arguments.
  template <class Rounds>
  static HEEDFUL_DEVICE void produce(const BackwardParams& params, Tiles& tiles, StatisticsStages& statistics,
                                     Control& control, Rounds& rounds) {
    const Problem& problem = params.problem;
    KeyUse key_use;
    Cursor<Config::kStages> query_use;
    Cursor<1> bias_use;

    for (WorkCursor work_use;; work_use.advance()) {
      const WorkTile& work = control.queue.wait(work_use);
      if (uniform(work.heads) == 0) return finish_bias_tiles<Config>();
      const Steps steps{params, work, walk_of_keys(params, work)};
      const int32_t last =
          last_step<kFilters<Config>>(steps.count(), [&](int32_t n) { return steps.meeting(n); });
      // A work tile with no work has a step all the same, since it still owes its gradients.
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
        // Before the stage comes free, since the loads are on the critical path from then on.
        const StepRows rows = kPreparesRows ? prepared.rows : rows_of(params, work.sequence, prepared.step);
        Mbarrier& barrier = control.queries.acquire(query_use);
        const uint32_t stage = query_use.stage();
        query_use.advance();
        if (works && lane() == owner) {
          bulk_load(shared_address(&statistics[stage]),
                    static_cast<const Statistics<Config>*>(params.scratch.statistics) +
                        static_cast<uint32_t>(prepared.entry),
                    sizeof(Statistics<Config>), barrier);
          tiles.q[stage].load(params.q, rows.q, barrier);
          tiles.d_out[stage].load(params.d_out, rows.d_out, barrier);
          if constexpr (kHasRowScales<Config>) {
            bulk_load(shared_address(control.row_scales[stage]),
                      params.piece_scales.of_tile(
                          problem.queries, work.sequence, work.sequence.q_first_row, prepared.step.head(),
                          prepared.step.first() / Config::kQueryTile, Config::kQueryTile),
                      kScaleBytes, barrier);
          }
        }
        const StepPlace place{shuffle(prepared.step.head(), owner), shuffle(prepared.step.first(), owner),
                              shuffle(prepared.entry, owner), shuffle(prepared.contributors, owner),
                              shuffle(prepared.key_tiles_before, owner)};
        if constexpr (Config::kDropout) {
          const DropoutStream dropout = dropout_stream(problem.dropout, work.sequence.batch, place.head);
          if (lane() == owner) control.dropout_keys[stage] = dropout.keys;
        }
        if constexpr (Config::kModifiesLogits) {
          const int32_t first_key = tiling().keys(work.sequence, work.tile).begin;
          const HeadValues<Config> of_head(Place<true>{problem, work.sequence, place.head, 0, first_key});
          if (lane() == owner) control.modifiers[stage] = {of_head, first_key};
        }
        const uint32_t duties = rounds.draw(work, place, flags);
        if (lane() == owner) {
          Step step = prepared.step;
          step.add_flags(flags | duties);
          control.steps[stage] = step;
          mbarrier_arrive_expecting(barrier, works ? kStepBytes : 0);
        }

        // The first queries' stage comes free before the keys' does.
        if (works && (flags & kFirstStep) != 0) load_keys(params, tiles, control, work, key_use);
        if constexpr (kTiledBias) {
          if (works && loads_bias(shuffle(prepared.step.flags(), owner)))
            load_bias(params, tiles, control, work, place, bias_use);
        }
        rounds.announce(work, place, flags);
      };
      for_each_step<kFilters<Config>>(
          greater(last, 0), [&](int32_t n) { return works ? steps.meeting(n) : Meeting(0, 0, 0); },
          [&](int32_t n, Meeting meeting) { return works ? steps.prepare(n, meeting) : Prepared{}; }, visit);
      control.queue.release(work_use);
    }
  }

 private:
  // TransposedStep's initial accumulators make keys past the length harmless, unless something is added to
  // their scores.
  static constexpr int kWholeKeys =
      Config::kStatisticsTile && Config::kBias == kNoBias && !Config::kModifiesLogits ? 0 : Config::kKeyTile;
  static constexpr uint32_t kScaleBytes = kHasRowScales<Config> ? 4 * Config::kQueryTile : 0;
  static constexpr uint32_t kStepBytes =
      QueryTile::kBytes + OutTile::kBytes + sizeof(Statistics<Config>) + kScaleBytes;

  struct StepRows {
    Rows q, d_out;
  };
  static HEEDFUL_DEVICE StepRows rows_of(const BackwardParams& params, const Sequence& sequence,
                                         const Step& step) {
    const Range queries{step.first(),
                        step.first() + lesser(Config::kQueryTile, sequence.q_length - step.first())};
    const auto rows = [&](const View& view) {
      return QueryTile::rows_of(view, view.offset(sequence.batch, step.head(), sequence.q_first_row),
                                queries);
    };
    return {rows(params.problem.q), rows(params.gradients.d_out)};
  }

  static constexpr bool kPreparesRows = Config::kHelperRegisters > 24;  // or they are found for each step
  struct Prepared {
    Step step;
    StepRows rows;
    int32_t entry;
    uint32_t contributors, key_tiles_before;
  };

  // The steps of a work tile, numbered in their order. Its heads have the same walk.
  struct Steps {
    const BackwardParams& params;
    const WorkTile& work;
    Walk<Config, true> walk;

    struct Pair {
      int32_t head, candidate;
    };

    HEEDFUL_DEVICE int32_t count() const { return walk.size() * uniform(work.heads); }

    HEEDFUL_DEVICE Pair pair(uint32_t n) const {
      const uint32_t period = params.heads_outer ? walk.size() : work.heads;
      const auto slow = static_cast<int32_t>(n / period);
      const auto fast = static_cast<int32_t>(n % period);
      return {work.head + (params.heads_outer ? slow : fast),
              walk.size() - 1 - (params.heads_outer ? fast : slow)};
    }

    HEEDFUL_DEVICE Meeting meeting(int32_t n) const {
      return walk.template at<kMarksIdle>(pair(n).candidate, params.tiles, tiling(), work.sequence, work.head,
                                          work.tile);
    }

    HEEDFUL_DEVICE Prepared prepare(int32_t n, Meeting meeting) const {
      const Sequence& sequence = work.sequence;
      const struct {
        int32_t head, tile;
      } at{pair(n).head, meeting.tile()};
      const Range queries = tiling().queries(sequence, at.tile);
      const int32_t entry =
          params.scratch.entry(work.query_slot, tiling().query_tiles(sequence), params.schedule.heads,
                               params.schedule.group, work.kv_head, at.head, at.tile);
      const SumState& state = params.scratch.query_states[entry];
      Step step(sequence, at.head, queries, tiling().keys(sequence, work.tile), kWholeKeys, false);
      step.set_slot(walk.slot_at(pair(n).candidate));
      step.add_flags(state.flags | flags_of<Config>(meeting));
      uint32_t before = draws_ranks<Config>(params) ? kDrawnRank : work.tile - state.first_key_tile;
      if constexpr (!kMayDrawRanks<Config>)
        before = walk_of_queries(params, sequence, at.head, at.tile).before(work.tile);
      return {step, rows_of(params, sequence, step), entry, state.contributors, before};
    }
  };

  // The parts of a unit end at the same queries for every key tile, so that a work tile only depends on those
  // of its own unit.
  static HEEDFUL_DEVICE Walk<Config, true> walk_of_keys(const BackwardParams& params, const WorkTile& work) {
    Walk<Config, true> walk(params.tiles, params.lists.of_keys, tiling(), work.sequence, work.head,
                            work.tile);
    if (work.parts > 1 && kIsListed<Config> && params.schedule.tables.used()) {
      walk.keep_even_part(work.part, work.parts);
    } else if (work.parts > 1) {
      const int32_t each = ceil_div<int32_t>(tiling().query_tiles(work.sequence), work.parts);
      walk.keep({walk.before(work.part * each), walk.before((work.part + 1) * each)});
    }
    walk.make_uniform();
    return walk;
  }

  static HEEDFUL_DEVICE void load_keys(const BackwardParams& params, Tiles& tiles, Control& control,
                                       const WorkTile& work, KeyUse& use) {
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
                                       const WorkTile& work, const StepPlace& place, Cursor<1>& use) {
    const Sequence& sequence = work.sequence;
    const BiasRows rows{sequence.batch, place.head,
                        tiling().queries(sequence, place.first_query / Config::kQueryTile),
                        tiling().keys(sequence, work.tile)};
    tiles.bias[0].template bring<Config::kQueryTile>(params, control.bias.acquire(use), Eviction::kNormal,
                                                     [&](int) { return rows; });
    use.advance();
  }
};

}  // namespace heedful::cuda::hopper
