// The producer warps of the kernels whose work tiles are query tiles. One streams the keys past them, one the
// values, and one brings the queries and the bias. All three take the same walk, each at its own pace.
#pragma once

#include "core/fp8.h"
#include "cuda/kernels/hopper/bias_tile.cuh"
#include "cuda/kernels/hopper/gathered_keys.cuh"
#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/schedule/work_queue.cuh"

namespace heedful::cuda::hopper {

template <class Config, class Entry = WorkTile>
struct KeyStream {
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return Tiling::of<Config>(false); }
  static constexpr bool kTiledBias = Config::kBias == kBiasTiled;
  static constexpr int kBiasStages = Config::kBiasStages;
  static constexpr int kSchedulerWarp = 1;  // the others of its warpgroup are the producers
  using KeyTile = Tile<Config::kKeyTile, Config::kHeadDim>;
  static constexpr bool kTransposedValues = is_fp8(Config::kValueType);
  using ValueTile = typename Either<kTransposedValues, TransposedValueTile<Config>,
                                    Tile<Config::kKeyTile, Config::kValueDim>>::Type;
  using BiasTile = BiasTileOf<Config>;
  using Queue = WorkQueue<Entry, Config::kWorkBatch>;

  struct Keys {
    KeyTile k[Config::kStages];
  };
  struct KeysAndValues : Keys {
    ValueTile v[Config::kStages];
  };
  // A latent's values are its keys' first columns, and are loaded once.
  using Streamed = typename Either<Config::kValuesInKeys, Keys, KeysAndValues>::Type;
  using Tiles = WithBias<Streamed, BiasTile, kTiledBias ? kBiasStages : 0>;

  struct Control : RowScaleStages<Config, Config::kKeyTile> {
    Queue queue;
    Pipe<Config::kQueryStages> queries;
    Pipe<Config::kStages> keys, values;
    Pipe<kBiasStages> bias;
    Step steps[Config::kStages];  // each travels with its keys

    // The threads that compute scores also read the values, unless there are `output_threads` for that.
    HEEDFUL_DEVICE void init(int score_threads, int output_threads = 0) {
      const int value_threads = output_threads > 0 ? output_threads : score_threads;
      queue.init(score_threads + output_threads + (Config::kValuesInKeys && !Config::kGathers ? 2 : 3) * 32);
      queries.init(score_threads);
      keys.init(Config::kValuesInKeys ? value_threads : score_threads, Config::kGathers ? 33 : 1);
      values.init(value_threads, Config::kGathers ? 32 : 1);
      bias.init(score_threads, BiasTile::kWriters);
    }
  };

  static HEEDFUL_DEVICE const auto& value_stages(const Tiles& tiles) {
    if constexpr (Config::kValuesInKeys) {
      return tiles.k;
    } else {
      return tiles.v;
    }
  }

  // The half of the tile that a consumer warp's rows belong to.
  static HEEDFUL_DEVICE int half_of_warp(int warp) { return tiling().has_halves() ? warp / 4 : 0; }

  // For all steps of a warp's work tile, since they are whole pieces of 16 bytes apart.
  static HEEDFUL_DEVICE uint32_t skew_of(Place<false> place) {
    place.first_key = place.sequence.kv_start;
    return BiasTile::skew_of(place);
  }

  // For a consumer warp, whose rows of the tile begin at `first_row`. `flags` are the step's.
  template <int kCount, class Params>
  static HEEDFUL_DEVICE void add_bias(float (&scores)[kCount], const Tiles& tiles, Control& control,
                                      Cursor<kBiasStages>& use, uint32_t flags, int first_row, uint32_t skew,
                                      const Params& params) {
    if constexpr (kTiledBias) {
      if (!has_bias(flags)) {
        add_zero_bias<Config>(scores, params.constants);
        return;
      }
      control.bias.wait(use);
      add_bias_tile<Config, false>(scores, tiles.bias[use.stage()], first_row, skew, params);
      control.bias.release(use);
      use.advance();
    }
  }

  // The same for a warp that has no rows.
  static HEEDFUL_DEVICE void skip_bias(Control& control, Cursor<kBiasStages>& use, uint32_t flags) {
    if (!kTiledBias || !has_bias(flags)) return;
    control.bias.wait(use);
    control.bias.release(use);
    use.advance();
  }

  // For the whole warp: the work tile's rows of `view`, whose sequence begins at `first_row`.
  template <class T>
  static HEEDFUL_DEVICE void load_rows(T& tile, const TensorMap& map, const View& view, const WorkTile& work,
                                       int32_t first_row, Mbarrier& barrier) {
    const int box = Config::kPackedHeads == 1 ? 0 : lane();
    if (Config::kPackedHeads == 1 ? !elect_one() : box >= tiling().warps()) return;
    const WarpRows rows = tiling().warp_rows(work.tile, box);
    const int64_t first =
        view.offset(work.sequence.batch, view.slice(work.head + rows.head), first_row + rows.first_query);
    const int count = clamped(tiling().rows_left(work.sequence.q_length, rows), 0, kBoxRows);
    tile.load(map, Rows::at(first, tiling().row_stride(view), count, kBoxRows), barrier, Eviction::kFirst, 0,
              box * kBoxRows);
  }

  // The life of a producer warp. For each work tile a whole warp calls load_queries(work, stage, barrier),
  // whose copies bring kQueryBytes.
  template <int kQueryBytes, class Params, class LoadQueries>
  static HEEDFUL_DEVICE void produce(int warp, const Params& params, Tiles& tiles, Control& control,
                                     LoadQueries load_queries) {
    if (warp == 3) {
      produce_queries<kQueryBytes>(params, tiles, control, load_queries);
    } else if constexpr (Config::kGathers) {
      KeyGatherer<Config, Tiles, Control> gatherer(params.problem, tiles, control, warp / 2);
      for_each_work_tile(control, [&](const WorkTile& work) {
        gatherer.take(work, tiling().warp_rows(work.tile, 0).first_query, params.schedule.lookahead);
      });
      // A thread must not end before its copies.
      commit_copies();
      wait_for_copies<0>();
    } else if (warp == 0) {
      produce_keys<true>(params, params.k, params.problem.k, tiles.k, control.keys, control);
    } else if constexpr (kTransposedValues) {
      produce_transposed_values(params, tiles, control);
    } else if constexpr (!Config::kValuesInKeys) {
      produce_keys<false>(params, params.v, params.problem.v, tiles.v, control.values, control);
    }
  }

 private:
  static constexpr int kBoxRows = Config::kPackedHeads == 1 ? Config::kQueryTile : kWarpRows;  // of queries

  static HEEDFUL_DEVICE bool has_bias(uint32_t flags) {
    return !Config::kScansBias || (flags & kZeroBias) == 0;
  }

  template <class Visit>
  static HEEDFUL_DEVICE void for_each_work_tile(Control& control, Visit visit) {
    for (typename Queue::Use use;; use.advance()) {
      const WorkTile& work = control.queue.wait(use);
      if (uniform(work.heads) == 0) return;
      visit(work);
      control.queue.release(use);
    }
  }

  static HEEDFUL_DEVICE void expect(Mbarrier& barrier, uint32_t bytes) {
    if (elect_one()) mbarrier_arrive_expecting(barrier, bytes);
    sync_warp();
  }

  // for_each_step() over the work tile's part of its walk, with prepare(keys, flags, slot). One that sees no
  // key still has a step, in which all is hidden.
  template <class Params, class Prepare, class Visit>
  static HEEDFUL_DEVICE void walk_keys(const Params& params, const WorkTile& work, Prepare prepare,
                                       Visit visit) {
    const Sequence& sequence = work.sequence;
    Walk<Config, false> walk(params.tiles, params.lists.of_queries, tiling(), sequence, work.head, work.tile);
    if (Config::kSplitsKeys && work.parts > 1) walk.keep_even_part(work.part, work.parts);
    walk.make_uniform();

    // Scores fall with the distance under ALiBi, so the running maximum is found first by starting at the
    // diagonal. Batch invariance needs one order for all.
    int32_t nearest = 0;
    if constexpr (Config::kModifiesLogits && !Config::kInvariant) {
      const int64_t key =
          tiling().queries(sequence, work.tile).end - 1 + sequence.diagonal - sequence.kv_start;
      const auto tile = static_cast<int32_t>(clamped<int64_t>(key, 0, sequence.kv_length)) / Config::kKeyTile;
      nearest = lesser(walk.before(tile), walk.size() - 1);
    }
    const auto meeting_of = [&](int32_t n) {
      if (walk.size() == 0) return Meeting(0, 0, 0);
      return walk.at(n <= nearest ? nearest - n : n, params.tiles, tiling(), sequence, work.head, work.tile);
    };
    for_each_step<kFilters<Config>>(
        greater(last_step<kFilters<Config>>(walk.size(), meeting_of), 0), meeting_of,
        [&](int32_t n, Meeting meeting) {
          return prepare(meeting.visible() ? tiling().keys(sequence, meeting.tile()) : Range{},
                         kIsSparse<Config> ? flags_of<Config>(meeting) : 0,
                         walk.slot_at(n <= nearest ? nearest - n : n));
        },
        visit);
  }

  // Loads tiles from pages, in boxes that never straddle one. A lane looks one box up, so the warp looks up
  // several steps at once, before their stages come free.
  class PageBoxes {
   public:
    HEEDFUL_DEVICE PageBoxes(const Problem& problem, const View& view, const WorkTile& work)
        : problem_(problem), view_(view), work_(work) {}

    // The lanes prepare other steps.
    HEEDFUL_DEVICE void forget() { first_owner_ = -kSteps; }

    // `step` is the one that this lane has prepared.
    HEEDFUL_DEVICE void look_up(const Step& step, int owner) {
      if (owner < first_owner_ + kSteps) return;
      first_owner_ = owner;
      const int from = lesser(owner + lane() / kBoxes, 31);
      keys_.begin = shuffle(step.first(), from);
      keys_.end = keys_.begin + shuffle(step.keys(), from);
      rows_ = box(lane() % kBoxes);
    }

    template <class T>
    HEEDFUL_DEVICE void load(T& tile, const TensorMap& map, Mbarrier& barrier, int owner) const {
      if (lane() / kBoxes != owner - first_owner_) return;
      tile.load(map, rows_, barrier, Eviction::kNormal, 0, lane() % kBoxes * kBoxRows);
      HEEDFUL_NO_UNROLL
      for (int n = lane() + 32; kBoxes > 32 && n < kBoxes; n += 32)
        tile.load(map, box(n), barrier, Eviction::kNormal, 0, n * kBoxRows);
    }

   private:
    static constexpr int kBoxRows = Config::kPageRows > 0 ? Config::kPageRows : Config::kKeyTile;
    static constexpr int kBoxes = Config::kKeyTile / kBoxRows;
    static constexpr int kSteps = greater(32 / kBoxes, 1);

    HEEDFUL_DEVICE Rows box(int n) const {
      const Sequence& sequence = work_.sequence;
      const int32_t key = keys_.begin + n * kBoxRows;
      // A page that no query sees may hold anything.
      const Range seen = sequence.keys_seen_by(tiling().queries(sequence, work_.tile));
      const int rows =
          key < seen.end && key + kBoxRows > seen.begin ? clamped(keys_.end - key, 0, kBoxRows) : 0;
      const auto index =
          static_cast<int32_t>(static_cast<uint32_t>(key) / static_cast<uint32_t>(problem_.page_size));
      const int64_t page = rows > 0 ? pool_page(problem_, sequence.batch, index) : 0;
      return Rows::at(view_.offset({0, page}, work_.kv_head, key - index * problem_.page_size), view_.row,
                      rows, kBoxRows);
    }

    const Problem& problem_;
    const View& view_;
    const WorkTile& work_;
    int first_owner_ = 0;
    Range keys_;
    Rows rows_{};
  };

  template <class Params>
  static HEEDFUL_DEVICE void load_scales(const Params& params, const WorkTile& work, const Step& step,
                                         Control& control, Cursor<Config::kStages> use) {
    const Sequence& sequence = work.sequence;
    const int32_t tile = greater(step.first() - sequence.kv_start, 0) / Config::kKeyTile;
    bulk_load(shared_address(control.row_scales[use.stage()]),
              params.piece_scales.of_tile(params.problem.keys, sequence, sequence.kv_first_row, work.kv_head,
                                          tile, Config::kKeyTile),
              sizeof(control.row_scales[0]), control.keys.filled[use.stage()]);
  }

  // Of the keys, with which the steps travel, or of the values.
  template <bool kDescribes, class Params, class T>
  static HEEDFUL_DEVICE void produce_keys(const Params& params, const TensorMap& map, const View& view,
                                          T (&stages)[Config::kStages], Pipe<Config::kStages>& pipe,
                                          Control& control) {
    struct Prepared {
      Step step;
      Rows rows;
    };
    constexpr bool kBringsScales = kDescribes && kHasRowScales<Config>;
    constexpr uint32_t kScaleBytes = kBringsScales ? 4 * Config::kKeyTile : 0;
    Cursor<Config::kStages> use;
    for_each_work_tile(control, [&](const WorkTile& work) {
      const Sequence& sequence = work.sequence;
      PageBoxes pages(params.problem, view, work);
      const auto prepare = [&](Range keys, uint32_t flags, int32_t slot) {
        Prepared prepared{
            Step(sequence, 0, tiling().queries(sequence, work.tile), keys, Config::kKeyTile, true), {}};
        prepared.step.add_flags(flags);
        prepared.step.set_slot(slot);
        if constexpr (Config::kPageRows == 0)
          prepared.rows =
              T::rows_of(view, view.offset(sequence.batch, work.kv_head, sequence.kv_first_row), keys);
        pages.forget();
        return prepared;
      };
      bool wanted = !kDescribes;
      walk_keys(params, work, prepare,
                [&](const Prepared& prepared, int owner, uint32_t flags, int32_t left) {
                  if (!wanted && left < params.schedule.lookahead) {
                    wanted = true;
                    control.queue.want_next();
                  }
                  if constexpr (Config::kPageRows > 0) pages.look_up(prepared.step, owner);
                  Mbarrier& barrier = pipe.acquire(use);
                  T& tile = stages[use.stage()];
                  if (lane() == owner) {
                    if constexpr (kDescribes) {
                      Step step = prepared.step;
                      step.add_flags(flags);
                      control.steps[use.stage()] = step;
                    }
                    mbarrier_arrive_expecting(barrier, T::kBytes + kScaleBytes);
                    if constexpr (kBringsScales) load_scales(params, work, prepared.step, control, use);
                    if constexpr (Config::kPageRows == 0) tile.load(map, prepared.rows, barrier);
                  }
                  if constexpr (Config::kPageRows > 0) {
                    sync_warp();
                    pages.load(tile, map, barrier, owner);
                  }
                  use.advance();
                });
    });
  }

  static HEEDFUL_DEVICE void produce_transposed_values(const ForwardParams& params, Tiles& tiles,
                                                       Control& control) {
    const TransposedValues& values = params.transposed_values;
    Cursor<Config::kStages> use;
    for_each_work_tile(control, [&](const WorkTile& work) {
      const BatchIndex batch = work.sequence.batch;
      const int64_t origin = values.origins[batch.outer * params.problem.inner_batch + batch.inner];
      const auto tile_of = [&](Range keys, uint32_t /*flags*/, int32_t /*slot*/) {
        const int64_t place = keys.empty() ? -1 : (origin + keys.begin) / Config::kKeyTile;
        const int64_t entry = clamped<int64_t>(1 + place, 0, values.entries - 1);
        return values.tiles + (entry * params.problem.kv_heads + work.kv_head) * ValueTile::kBytes;
      };
      walk_keys(params, work, tile_of, [&](const uint8_t* tile, int owner, uint32_t, int32_t) {
        Mbarrier& barrier = control.values.acquire(use);
        if (lane() == owner) {
          mbarrier_arrive_expecting(barrier, ValueTile::kBytes);
          bulk_load(shared_address(&tiles.v[use.stage()]), tile, ValueTile::kBytes, barrier);
        }
        use.advance();
      });
    });
  }

  template <int kQueryBytes, class Params, class LoadQueries>
  static HEEDFUL_DEVICE void produce_queries(const Params& params, Tiles& tiles, Control& control,
                                             LoadQueries load_queries) {
    Cursor<Config::kQueryStages> query_use;
    Cursor<kBiasStages> bias_use;
    for_each_work_tile(control, [&](const WorkTile& work) {
      Mbarrier& query_barrier = control.queries.acquire(query_use);
      expect(query_barrier, kQueryBytes);
      load_queries(work, query_use.stage(), query_barrier);
      query_use.advance();
      if constexpr (kTiledBias) {
        const auto first_key = [](Range keys, uint32_t flags, int32_t) {
          return has_bias(flags) ? keys.begin : -1;
        };
        walk_keys(params, work, first_key, [&](int32_t prepared, int owner, uint32_t, int32_t) {
          const int32_t key = shuffle(prepared, owner);
          if (key < 0) return;
          const Sequence& sequence = work.sequence;
          tiles.bias[bias_use.stage()].template bring<kBoxRows>(
              params, control.bias.acquire(bias_use), Eviction::kNormal, [&](int box) -> BiasRows {
                const WarpRows rows = tiling().warp_rows(work.tile, box);
                const int count = clamped(tiling().rows_left(sequence.q_length, rows), 0, kBoxRows);
                return {sequence.batch,
                        work.head + rows.head,
                        {rows.first_query, rows.first_query + count},
                        {key, key + clamped(sequence.kv_length - key, 0, Config::kKeyTile)}};
              });
          bias_use.advance();
        });
      }
    });
    finish_bias_tiles<Config>();
  }
};

}  // namespace heedful::cuda::hopper
