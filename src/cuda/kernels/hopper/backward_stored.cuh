// dQ = dS K for head sizes above 128, from the tiles of dS that BackwardKeys has stored. Each consumer
// warpgroup keeps 64 queries, and they share the keys.
#pragma once

#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/stored_params.h"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/schedule/schedulers.cuh"
#include "cuda/kernels/schedule/work_queue.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardStored {
  using Params = StoredQueriesParams;
  using KeyTile = Tile<kStoredSide, Config::kHeadDim>;
  using ScoreTile = Tile<kStoredSide, kStoredSide>;
  using Use = Cursor<Config::kStages>;
  static constexpr int kConsumers = 2;
  static constexpr int kThreads = (1 + kConsumers) * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return stored_query_tiling(); }

  struct Stage {
    KeyTile k;
    ScoreTile scores[kConsumers];
  };

  struct Shared {
    Stage stages[Config::kStages];
    Pipe<Config::kStages> pipe;
    WorkQueue<WorkTile> queue;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages");

  // The key tiles that were stored for a warpgroup's queries.
  static HEEDFUL_DEVICE Range tiles_of(const WorkTile& work, int consumer) {
    return stored_tiling().key_tiles_of(work.sequence, work.tile * kConsumers + consumer);
  }

  // A lane for each warpgroup loads its dS, and a further one the keys.
  static HEEDFUL_DEVICE void produce(const Params& params, Shared& shared) {
    Use use;
    for (WorkCursor work_use;; work_use.advance()) {
      const WorkTile& work = shared.queue.wait(work_use);
      if (uniform(work.heads) == 0) return;
      const Sequence& s = work.sequence;
      const Range all = uniform(tiling().key_tiles_of(s, work.tile));
      const Range own = lane() < kConsumers ? tiles_of(work, lane()) : Range{};
      const int32_t wanted_at = greater(all.end - params.schedule.lookahead, all.begin);
      if (all.empty()) shared.queue.want_next();
      for (int32_t tile = all.begin; tile < all.end; ++tile, use.advance()) {
        if (tile == wanted_at) shared.queue.want_next();
        Stage& stage = shared.stages[use.stage()];
        Mbarrier& barrier = shared.pipe.acquire(use);
        if (tile >= own.begin && tile < own.end) {
          const int64_t first = params.stored.at(params.schedule, s.batch, work.head,
                                                 work.tile * kConsumers + lane(), tile - own.begin);
          mbarrier_arrive_expecting(barrier, ScoreTile::kBytes);
          stage.scores[lane()].load(params.scores, Rows::at(first, 0, kStoredSide, kStoredSide), barrier,
                                    Eviction::kFirst);
        } else if (lane() < kConsumers) {
          mbarrier_arrive(barrier);
        } else if (lane() == kConsumers) {
          const View& k = params.problem.k;
          mbarrier_arrive_expecting(barrier, KeyTile::kBytes);
          stage.k.load(params.k, KeyTile::rows_of(k, k.offset(s.batch, work.kv_head), tiling().keys(s, tile)),
                       barrier);
        }
      }
      shared.queue.release(work_use);
    }
  }

  static HEEDFUL_DEVICE void pass(Shared& shared, Use& use, int32_t steps) {
    HEEDFUL_NO_UNROLL
    for (; steps > 0; --steps, use.advance()) {
      shared.pipe.wait(use);
      shared.pipe.release(use);
    }
  }

  static HEEDFUL_DEVICE void multiply_steps(float (&d_q)[KeyTile::kColumns / 2], Shared& shared, Use& use,
                                            int consumer, int32_t steps) {
    const auto issue = [&] {
      shared.pipe.wait(use);
      const Stage& stage = shared.stages[use.stage()];
      const uint32_t scores = stage.scores[consumer].descriptor();
      const uint32_t keys = stage.k.descriptor();
      wgmma_fence();
      HEEDFUL_UNROLL
      for (int k = 0; k < kStoredSide; k += 16) {
        wgmma<Config::kType, true, true>(d_q, advanced(scores, ScoreTile::offset(k, 0)),
                                         advanced(keys, KeyTile::offset(k, 0)), true);
      }
      wgmma_commit();
    };
    pin(d_q);
    issue();
    HEEDFUL_NO_UNROLL
    while (use.advance(), --steps > 0) {
      issue();
      wgmma_wait<1>();
      shared.pipe.release(use.previous());
    }
    finish<0>(d_q);
    shared.pipe.release(use.previous());
  }

  static HEEDFUL_DEVICE void consume(const Params& params, Shared& shared, int warp) {
    Use use;
    for (WorkCursor work_use;; work_use.advance()) {
      const WorkTile& work = shared.queue.wait(work_use);
      if (uniform(work.heads) == 0) return;
      const Sequence& s = work.sequence;
      const Range all = uniform(tiling().key_tiles_of(s, work.tile));
      const Range own = uniform(tiles_of(work, warp / 4));
      float d_q[KeyTile::kColumns / 2];
      clear(d_q);
      if (!own.empty()) {
        pass(shared, use, own.begin - all.begin);
        multiply_steps(d_q, shared, use, warp / 4, own.size());
      }
      pass(shared, use, own.empty() ? all.size() : all.end - own.end);
      const int32_t query = work.tile * tiling().query_tile + kWarpRows * warp;
      store_rows<Config::kGradientType>(params.d_q, params.d_q.offset(s.batch, work.head, query),
                                        s.q_length - query, Config::kHeadDim, d_q,
                                        {params.scale, params.scale});
      shared.queue.release(work_use);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.k, params.scores);
      shared.pipe.init(kConsumers * kWarpgroup, kConsumers + 1);
      shared.queue.init(kConsumers * kWarpgroup + 32);
    }
    split_roles<kConsumers, 32>(
        [&](int warp) {
          if (warp == 0) produce(params, shared);
          if (warp == 1)
            shared.queue.run_scheduler(
                BinScheduler<Drawing::kOwnFirst>(params.problem, params.schedule, tiling()));
        },
        [&](int warp) { consume(params, shared, warp); });
  }
};

}  // namespace heedful::cuda::hopper
