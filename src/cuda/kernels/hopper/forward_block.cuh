// What the blocks of the forward kernels share: their shared memory and their helper warps. A work tile
// is a query tile.
#pragma once

#include "cuda/kernels/hopper/key_producer.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/schedule/schedulers.cuh"
#include "cuda/kernels/scores/softmax.cuh"

namespace heedful::cuda::hopper {

// The scheduler warp works out where the results of a work tile's first head begin, which the consumer warps
// have no time for.
struct ForwardWorkTile : WorkTile {
  alignas(16) Softmax::Ending ending;
  int64_t out;
};

template <class Config>
struct ForwardBlock {
  using Stream = KeyStream<Config, ForwardWorkTile>;
  using WorkUse = typename Stream::Queue::Use;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  static constexpr int kWarpgroups = Config::kQueryTile / 64;  // that compute scores
  static constexpr bool kHeadRows = Config::kHeadsPerWarp > 1;

  struct Queries {
    QueryTile q[Config::kQueryStages];
  };
  // A warp's rows of the output wait here for the copy engine, if there is room.
  struct QueriesAndOutput : Queries {
    Tile<16, Config::kValueDim> out[4 * kWarpgroups];
  };
  struct Shared : Either<Config::kWritesTiles, QueriesAndOutput, Queries>::Type {
    typename Stream::Tiles tiles;
    typename Stream::Control control;
  };
  static_assert(sizeof(Shared) <= shared_bytes_of_block(Config::kResidentBlocks),
                "use fewer stages or a smaller tile");

  // The life of a block whose consumers all have the same role.
  template <class Consumer>
  static HEEDFUL_DEVICE void run(const ForwardParams& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k);
      if constexpr (!Stream::kTransposedValues) prefetch_tensor_maps(params.v);
      shared.control.init(kWarpgroups * kWarpgroup);
    }
    split_roles<kWarpgroups, Config::kHelperRegisters, Config::kResidentBlocks>(
        [&](int warp) { help(warp, params, shared); },
        [&](int warp) { Consumer(params, shared, warp).run(); });
  }

  // The life of a helper warp.
  static HEEDFUL_DEVICE void help(int warp, const ForwardParams& params, Shared& shared) {
    if (warp == Stream::kSchedulerWarp) {
      if constexpr (Config::kSplitsKeys) let_next_kernel_start();
      schedule(params, shared);
    } else {
      produce(warp, params, shared);
    }
  }

 private:
  static HEEDFUL_DEVICE void produce(int warp, const ForwardParams& params, Shared& shared) {
    Stream::template produce<QueryTile::kBytes>(warp, params, shared.tiles, shared.control,
                                                [&](const WorkTile& work, uint32_t stage, Mbarrier& barrier) {
                                                  Stream::load_rows(shared.q[stage], params.q,
                                                                    params.problem.q, work,
                                                                    work.sequence.q_first_row, barrier);
                                                });
  }

  static HEEDFUL_DEVICE void schedule(const ForwardParams& params, Shared& shared) {
    const auto complete = [&](ForwardWorkTile& work) {
      const Sequence& sequence = work.sequence;
      work.ending = Softmax::Ending::at({params.problem, sequence, work.head, 0, 0}, params.results);
      work.out = params.results.out.offset(sequence.batch, work.head, sequence.q_first_row);
      if (Config::kSplitsKeys && work.parts > 1 && work.part == 0) {
        params.partials.tiles[atomic_add(params.partials.merge_count, 1U)] = {
            sequence.batch, sequence.q_first_row, sequence.q_length, work.head,
            work.tile,      work.partial,         work.parts};
      }
    };
    if constexpr (Config::kSplitSchedule) {
      shared.control.queue.run_scheduler(SplitScheduler(params.splits, Stream::tiling()), complete);
    } else {
      using Scheduler =
          BinScheduler<Config::kWorkBatch == 1 ? Drawing::kOwnFirst : Drawing::kDealt, Config::kSplitsKeys>;
      shared.control.queue.run_scheduler(Scheduler(params.problem, params.schedule, Stream::tiling()),
                                         complete);
    }
  }
};

// Left alone, the warpgroups fall into step: they share one unit while the other is idle. So they take turns
// at the exponentials. Each waits on its own named barrier and arrives on the next.
template <int kWarpgroups, bool kTaken = true>
struct PingPong {
  int warpgroup;

  HEEDFUL_DEVICE void open() const {
    if (warpgroup == kWarpgroups - 1) pass();
  }
  HEEDFUL_DEVICE void take() const {
    if constexpr (kTaken) barrier_sync(1 + warpgroup, 2 * kWarpgroup);
  }
  // ptxas hoists the arrival above any arithmetic but that of `sum`, which never has these bits.
  HEEDFUL_DEVICE void pass(float sum = 0) const {
    const int next = 1 + (warpgroup + 1U) % kWarpgroups;
    if constexpr (kTaken) barrier_arrive(bits_of(sum) == 0x80000001 ? 0 : next, 2 * kWarpgroup);
  }
  HEEDFUL_DEVICE void close() const {
    if (warpgroup == 0) take();
  }
};

}  // namespace heedful::cuda::hopper
