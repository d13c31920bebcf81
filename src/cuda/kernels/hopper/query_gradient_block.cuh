// What the kernels for dQ alone share. A work tile is a query tile, which keeps Q and dO and walks as the
// forward pass does.
#pragma once

#include "cuda/kernels/hopper/key_producer.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/row_facts.cuh"
#include "cuda/kernels/schedule/schedulers.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct QueryGradientBlock {
  using Stream = KeyStream<Config>;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  using OutTile = Tile<Config::kQueryTile, Config::kValueDim>;
  static constexpr int kWarpgroups = Config::kQueryTile / 64;
  static constexpr int kThreads = kWarpgroup * (kWarpgroups + 1);
  static_assert(Config::kPackedHeads == 1);

  struct Shared {
    QueryTile q[Config::kQueryStages];
    OutTile d_out[Config::kQueryStages];
    typename Stream::Tiles tiles;
    typename Stream::Control control;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  // What a consumer warp knows of its rows of a work tile.
  struct OwnQueries {
    const WorkTile& work;
    Place<false> place;
    const RowFacts facts;
    DropoutStream dropout;

    HEEDFUL_DEVICE OwnQueries(const BackwardParams& params, const WorkTile& tile, int warp)
        : work(tile),
          place{params.problem, work.sequence, work.head, work.tile * Config::kQueryTile + 16 * warp, 0},
          facts(params, RowFacts::Source::at(params, place), 0) {
      if constexpr (Config::kDropout)
        dropout = dropout_stream(params.problem.dropout, work.sequence.batch, work.head);
    }

    template <DType kType, int kCount>
    HEEDFUL_DEVICE void store(const BackwardParams& params, int32_t head, int columns,
                              const float (&d_q)[kCount]) const {
      const View& to = params.gradients.d_q;
      const Sequence& sequence = work.sequence;
      store_rows<kType>(to, to.offset(sequence.batch, head, sequence.q_first_row + place.first_query),
                        to.given() ? sequence.q_length - place.first_query : 0, columns, d_q,
                        {params.constants.scale, params.constants.scale});
    }
  };

  // A consumer warp's places in the pipes.
  struct Uses {
    Cursor<Config::kQueryStages> queries;
    Cursor<Config::kStages> keys;
    Cursor<Stream::kBiasStages> bias;
  };

  // A consumer warp calls Kernel::take_work(params, shared, warp, own queries, uses) once Q and dO are there.
  template <class Kernel>
  static HEEDFUL_DEVICE void run(const BackwardParams& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) shared.control.init(kWarpgroups * kWarpgroup);
    split_roles<kWarpgroups, Config::kHelperRegisters>(
        [&](int warp) { help(warp, params, shared); },
        [&](int warp) {
          Uses uses;
          for (WorkCursor work_use;; work_use.advance(), uses.queries.advance()) {
            const WorkTile& work = shared.control.queue.wait(work_use);
            if (uniform(work.heads) == 0) return;
            OwnQueries own(params, work, warp);
            shared.control.queries.wait(uses.queries);
            Kernel::take_work(params, shared, warp, own, uses);
            shared.control.queue.release(work_use);
          }
        });
  }

 private:
  static HEEDFUL_DEVICE void help(int warp, const BackwardParams& params, Shared& shared) {
    if (warp == Stream::kSchedulerWarp) {
      shared.control.queue.run_scheduler(
          BinScheduler<Drawing::kOwnFirst>(params.problem, params.schedule, Stream::tiling()));
      return;
    }
    Stream::template produce<QueryTile::kBytes + OutTile::kBytes>(
        warp, params, shared.tiles, shared.control,
        [&](const WorkTile& work, uint32_t stage, Mbarrier& barrier) {
          const int32_t row = work.sequence.q_first_row;
          Stream::load_rows(shared.q[stage], params.q, params.problem.q, work, row, barrier);
          Stream::load_rows(shared.d_out[stage], params.d_out, params.gradients.d_out, work, row, barrier);
        });
  }
};

}  // namespace heedful::cuda::hopper
