// dK and dV for head sizes above 128, where one warpgroup cannot hold both. A work tile is a tile of 64 keys:
// the first warpgroup computes its weights and dV, and hands the weights to the second, which computes dK.
#pragma once

#include "cuda/kernels/hopper/diagonal_sums.cuh"
#include "cuda/kernels/hopper/query_producer.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/stored_params.h"
#include "cuda/kernels/hopper/transposed_step.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardKeys {
  using Params = KeyGradientParams;
  using Stream = QueryStream<Config>;
  using Step = TransposedStep<Config>;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kQueryTile / 2;
  static constexpr DType kType = Config::kType;
  static_assert(Config::kKeyTile == 64);

  // Between a warp of the first warpgroup and its twin in the second.
  struct Handover {
    Floats4 weights[kScoreCount / 4][32];
    Pipe<1> pipe;
  };

  // A warp's dS, on its way to the DiagonalSums. It lies over the weights that it was made from.
  struct WarpTile {
    static constexpr int kColumns = Config::kQueryTile;
    uint32_t first;

    HEEDFUL_DEVICE uint32_t address(int row, int column) const {
      return first + 2 * (row * (kColumns + 8) + column);
    }

    HEEDFUL_DEVICE void store(const uint32_t (&packed)[kScoreCount / 8][4]) const {
      sync_warp();
      HEEDFUL_UNROLL
      for (int n = 0; n < kScoreCount / 8; ++n)
        store_matrices(address(lane() % 16, 16 * n + lane() / 16 * 8), packed[n]);
      sync_warp();
    }
  };

  struct Shared {
    typename Stream::Tiles tiles;
    alignas(1024) typename Stream::StatisticsStages statistics;
    Handover handovers[4];
    typename Stream::Control control;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  // Its results go straight from registers to memory.
  struct NoRounds {
    static HEEDFUL_DEVICE uint32_t draw(const WorkTile& /*work*/, const StepPlace& /*step*/,
                                        uint32_t /*flags*/) {
      return 0;
    }
    static HEEDFUL_DEVICE void announce(const WorkTile& /*work*/, const StepPlace& /*step*/,
                                        uint32_t /*flags*/) {}
  };

  // Calls take_step(work, key stage, query use, sum), which returns the step's flags, and stores each sum.
  template <int kColumns, class Function>
  static HEEDFUL_DEVICE void sum_over_steps(Shared& shared, int warp, const View& to, float factor,
                                            Function take_step) {
    auto& control = shared.control;
    typename Stream::KeyUse key_use;
    Cursor<Config::kStages> query_use;
    for (WorkCursor work_use;; work_use.advance()) {
      const WorkTile& work = control.queue.wait(work_use);
      if (uniform(work.heads) == 0) return;
      float sum[round_up(kColumns, 16) / 2];
      clear(sum);
      control.queries.wait(query_use);
      if ((uniform(control.steps[query_use.stage()].flags()) & kNoWork) != 0) {
        control.queries.release(query_use);
        query_use.advance();
      } else {
        control.keys.wait(key_use);
        control.values.wait(key_use);
        for (bool last = false; !last; query_use.advance()) {
          last = (take_step(work, key_use.stage(), query_use, sum) & kLastStep) != 0;
          control.queries.release(query_use);
        }
        control.keys.release(key_use);
        control.values.release(key_use);
        key_use.advance();
      }
      // If a group's heads are shared out, each unit has a head of its own to write to.
      store_key_rows<Config>(to, work, work.head / work.heads, 16 * warp, kColumns, sum, factor);
      control.queue.release(work_use);
    }
  }

  static HEEDFUL_DEVICE void compute_values(const Params& params, Shared& shared, int warp) {
    Handover& handover = shared.handovers[warp];
    Cursor<1> handover_use;
    Cursor<1> bias_use;
    const auto take_step = [&](const WorkTile& work, uint32_t key_stage, Cursor<Config::kStages> use,
                               auto& d_v) {
      float weights[kScoreCount];
      Step step(params, shared.statistics, shared.control, 16 * warp);
      step.begin(use);
      step.begin_work();
      step.initialize_scores(weights);
      multiply_rows<kType>(weights, shared.tiles.k[key_stage], 0, shared.tiles.q[use.stage()],
                           Step::kInitializesScores);
      step.read_tables(work);
      step.draw_keys(work);
      finish<0>(weights);
      step.take_scores(weights, work, shared.tiles, bias_use);
      step.exponentiate(weights);

      float factors[kScoreCount];
      step.split_weights(factors, weights);
      Mbarrier& filled = handover.pipe.acquire(handover_use);
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; i += 4) {
        handover.weights[i / 4][lane()] = {{factors[i], factors[i + 1], factors[i + 2], factors[i + 3]}};
      }
      mbarrier_arrive(filled);
      handover_use.advance();

      uint32_t packed[kScoreCount / 8][4];
      pack_operands<kType>(packed, weights);
      multiply<kType>(d_v, packed, shared.tiles.d_out[use.stage()]);
      finish<0>(d_v, packed);
      return step.flags();
    };
    sum_over_steps<Config::kValueDim>(shared, warp, params.gradients.d_v, params.constants.keep_scale,
                                      take_step);
  }

  // For BackwardStored. All sequences are alike then.
  static HEEDFUL_DEVICE void store_scores(const Params& params, const Place<true>& place, int warp,
                                          const float (&gradients)[kScoreCount]) {
    const int32_t query_tile = place.first_query / kStoredSide;
    const int32_t n = place.first_key / kStoredSide -
                      stored_tiling().key_tiles_of(params.schedule.sequence, query_tile).begin;
    const int64_t first = params.stored.at(params.schedule, place.sequence.batch,
                                           static_cast<int32_t>(place.head), query_tile, n);
    store_rows<kType>({.data = params.stored.data, .row = kStoredSide},
                      first + kWarpRows * kStoredSide * warp, kWarpRows, kStoredSide, gradients, {1, 1});
  }

  static HEEDFUL_DEVICE void compute_keys(const Params& params, Shared& shared, int warp) {
    Handover& handover = shared.handovers[warp];
    Cursor<1> handover_use;
    const auto take_step = [&](const WorkTile& work, uint32_t /*key_stage*/, Cursor<Config::kStages> use,
                               auto& d_k) {
      float gradients[kScoreCount];
      Step step(params, shared.statistics, shared.control, 16 * warp);
      step.begin(use);
      step.begin_work();
      step.initialize_gradients(gradients);
      multiply_rows<kType>(gradients, shared.tiles.v, 0, shared.tiles.d_out[use.stage()],
                           Step::kInitializesGradients);
      finish<0>(gradients);

      handover.pipe.wait(handover_use);
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; i += 4) {
        const Floats4 factors = handover.weights[i / 4][lane()];
        HEEDFUL_UNROLL
        for (int n = 0; n < 4; ++n)
          gradients[i + n] = step.differentiate(i + n, gradients[i + n], factors.value[n]);
      }
      if constexpr (!Config::kSumsDiagonals) handover.pipe.release(handover_use);

      uint32_t packed[kScoreCount / 8][4];
      pack_operands<kType>(packed, gradients);
      const WarpTile tile{shared_address(handover.weights)};
      if constexpr (Config::kSumsDiagonals) tile.store(packed);
      multiply<kType>(d_k, packed, shared.tiles.q[use.stage()]);
      if constexpr (Config::kSumsDiagonals) {
        add_diagonal_sums<kType>(params.diagonals, tile, 0, step.place(work), hidden_zero(step.flags(), 0));
        sync_warp();
        handover.pipe.release(handover_use);
      }
      handover_use.advance();
      if constexpr (Config::kStoresScores) store_scores(params, step.place(work), warp, gradients);
      finish<0>(d_k, packed);
      return step.flags();
    };
    sum_over_steps<Config::kHeadDim>(shared, warp, params.gradients.d_k, params.constants.scale, take_step);
  }

  static HEEDFUL_DEVICE void run(const Params& params) { run_with<BackwardKeys>(params); }

  // The fp32 kernel has the same block, with other consumers.
  template <class Consumers>
  static HEEDFUL_DEVICE void run_with(const typename Consumers::Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      shared.control.init(2 * kWarpgroup, kWarpgroup);
      for (int warp = 0; warp < 4; ++warp) shared.handovers[warp].pipe.init(32, 32);
    }
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          NoRounds rounds;
          if (warp == 0) Stream::produce(params, shared.tiles, shared.statistics, shared.control, rounds);
          if (warp == 1)
            shared.control.queue.run_scheduler(
                BinScheduler<Drawing::kInOrder>(params.problem, params.schedule, Stream::tiling()));
        },
        [&](int warp) {
          if (warp < 4) {
            Consumers::compute_values(params, shared, warp);
          } else {
            Consumers::compute_keys(params, shared, warp - 4);
          }
        });
  }
};

}  // namespace heedful::cuda::hopper
