// The whole backward pass of sequences with few keys, which memory bounds. A block keeps all keys of one key
// head, and the queries of its group pass them once.
//
// Score warpgroups take the steps in turn. They compute P, dS and dQ, and hand P and dS through shared memory
// to the sum warpgroups, which keep dK and dV. A sequence with more keys than a tile takes several passes.
#pragma once

#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/short_scores.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardShort {
  using Params = ShortParams;
  using Shared = ShortShared<Config>;
  static constexpr int kWarpgroups = 1 + Config::kScoreGroups + Config::kSumGroups;
  static constexpr int kThreads = kWarpgroups * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kLaunchRegisters = launch_registers(kWarpgroups);
  static constexpr int kScoreBarrier = 2;
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  static HEEDFUL_DEVICE void compute_scores(const Params& params, Shared& shared, uint32_t group, int warp) {
    Cursor<Config::kStages> query_use;
    Cursor<Config::kKeyStages> key_use;
    for (Cursor<Config::kScoreGroups> score_use;; score_use.advance(), query_use.advance()) {
      shared.queries.wait(query_use);
      const uint32_t flags = uniform(shared.steps[query_use.stage()].flags);
      if (flags == ShortStep::kEnd) return;
      if ((flags & ShortStep::kFirst) != 0) {
        shared.keys.wait(key_use);
        // Another warp may still be writing the sums of dQ.
        if (Config::kManyKeyTiles && (flags & ShortStep::kLaterKeys) != 0)
          barrier_sync(kScoreBarrier, Config::kScoreGroups * kWarpgroup);
      }
      const auto leave_keys = [&] {
        if ((flags & ShortStep::kLast) == 0) return;
        shared.keys.release(key_use);
        key_use.advance();
      };
      if (score_use.stage() != group) {
        shared.queries.release(query_use);
        leave_keys();
        continue;
      }

      ShortScores<Config> scores(params, shared, query_use.stage(), flags, warp);
      typename ShortScores<Config>::Operands weights;
      typename ShortScores<Config>::Operands gradients;
      scores.differentiate(key_use.stage(), weights, gradients);
      shared.queries.release(query_use);
      Mbarrier& filled = shared.scores.acquire(score_use);
      store_operands(shared.weights[group], warp * kRunRows, weights);
      store_operands(shared.score_gradients[group], warp * kRunRows, gradients);
      const auto hand_over = [&] {
        fence_shared_for_async();
        mbarrier_arrive(filled);
      };
      scores.finish_queries(gradients, shared.k[key_use.stage()], shared.staging[group][warp], hand_over,
                            leave_keys);
    }
  }

  // dK or dV; or, without columns, nothing.
  template <int kColumns>
  class KeySums {
   public:
    HEEDFUL_DEVICE KeySums() {
      HEEDFUL_UNROLL
      for (auto& of_keys : sums_) clear(of_keys);
    }

    template <class Scores, class Queries>
    HEEDFUL_DEVICE void add(const Scores& scores, const Queries& queries, int run) {
      if constexpr (kColumns > 0) {
        HEEDFUL_UNROLL
        for (int n = 0; n < kPanels; ++n)
          add_pieces<0>(sums_[n], advanced(scores.descriptor(run * kRunRows, 64 * n), 0), queries, run);
      }
    }

    HEEDFUL_DEVICE void pin_all() {
      if constexpr (kColumns > 0) {
        HEEDFUL_UNROLL
        for (auto& of_keys : sums_) pin(of_keys);
      }
    }

    // The warp's rows begin at element `first`, and the tile has `rows` from there.
    template <bool kScales>
    HEEDFUL_DEVICE void store(LineStaging& staging, const View& to, int64_t first, int rows,
                              float factor) const {
      if constexpr (kColumns > 0) {
        HEEDFUL_UNROLL
        for (int n = 0; n < kPanels; ++n) {
          if (!to.given() || rows <= 64 * n) continue;
          staging.store<Config::kKeyGradientType, kColumns, kScales>(to, first + 64 * n * to.row,
                                                                     rows - 64 * n, sums_[n], factor);
        }
      }
    }

   private:
    static constexpr int kPanels = ceil_div(Config::kKeyTile, 64);
    static constexpr int kCount = greater(round_up(kColumns, 16), 16) / 2;
    // ptxas wants each instruction to fit the registers that a thread has at its launch.
    static constexpr int kPiece =
        kCount + 32 <= kLaunchRegisters ? kCount : (kLaunchRegisters - 32) / 32 * 32;

    template <int kFirst, class Queries>
    static HEEDFUL_DEVICE void add_pieces(float (&sums)[kCount], uint64_t scores, const Queries& queries,
                                          int run) {
      wgmma<Config::kType, true, true>(part_of<kFirst, lesser(kFirst + kPiece, kCount)>(sums), scores,
                                       advanced(queries.descriptor(run * kRunRows, 2 * kFirst), 0), true);
      if constexpr (kFirst + kPiece < kCount) add_pieces<kFirst + kPiece>(sums, scores, queries, run);
    }

    float sums_[kPanels][kCount];
  };

  template <int kKeyColumns, int kValueColumns>
  static HEEDFUL_DEVICE void compute_sums(const Params& params, Shared& shared, int group, int warp) {
    const Gradients& to = params.gradients;
    Cursor<Config::kStages> query_use;
    Cursor<Config::kScoreGroups> score_use;
    const auto next_flags = [&] {
      shared.queries.wait(query_use);
      return uniform(shared.steps[query_use.stage()].flags);
    };
    for (uint32_t flags = next_flags(); flags != ShortStep::kEnd; flags = next_flags()) {
      const ShortStep& first = shared.steps[query_use.stage()];
      const int32_t key = first.first_key + 16 * warp;
      const int rows = uniform(lesser(first.unit.sequence.kv_length - key, Config::kKeyTile - 16 * warp));
      const int64_t first_key = first.unit.d_k + key * to.d_k.row;
      const int64_t first_value = first.unit.d_v + key * to.d_v.row;

      KeySums<kKeyColumns> d_k;
      KeySums<kValueColumns> d_v;
      for (;; flags = next_flags()) {
        const uint32_t stage = query_use.stage();
        const uint32_t from = score_use.stage();
        shared.scores.wait(score_use);
        d_k.pin_all();
        d_v.pin_all();
        HEEDFUL_UNROLL
        for (int run = 0; run < kStepRuns; ++run) {
          if ((flags & ShortStep::kHasRun << run) == 0) continue;
          wgmma_fence();
          d_k.add(shared.score_gradients[from], shared.q[stage], run);
          d_v.add(shared.weights[from], shared.d_out[stage], run);
          wgmma_commit();
        }
        wgmma_wait<0>();
        d_k.pin_all();
        d_v.pin_all();
        shared.scores.release(score_use);
        shared.queries.release(query_use);
        score_use.advance();
        query_use.advance();
        if ((flags & ShortStep::kLast) != 0) break;
      }
      LineStaging& staging = shared.staging[group][warp];
      d_k.template store<!Config::kScalesScores>(staging, to.d_k, first_key, rows, params.constants.scale);
      d_v.template store<Config::kDropout>(staging, to.d_v, first_value, rows, params.constants.keep_scale);
    }
  }

  template <int kRegisters>
  static HEEDFUL_DEVICE void take_registers() {
    if constexpr (kRegisters > kLaunchRegisters) grow_registers<kRegisters>();
    if constexpr (kRegisters < kLaunchRegisters) shrink_registers<kRegisters>();
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k, params.v, params.d_out);
      shared.init();
    }
    start_block();
    const int group = uniform(thread_index() / kWarpgroup) - 1;
    const auto warp = [] { return uniform(thread_index() / 32 % 4); };
    if (group < 0) {
      take_registers<kShortProducerRegisters>();
      ShortProducer<Config>(params, shared, warp()).run();
    } else if (group < Config::kScoreGroups) {
      take_registers<Config::kScoreRegisters>();
      compute_scores(params, shared, Config::kScoreGroups > 1 ? group : 0, warp());
    } else {
      take_registers<Config::kSumRegisters>();
      if constexpr (Config::kSumGroups == 1) {
        compute_sums<Config::kHeadDim, Config::kValueDim>(params, shared, group, warp());
      } else if (group == Config::kScoreGroups) {
        compute_sums<Config::kHeadDim, 0>(params, shared, group, warp());
      } else {
        compute_sums<0, Config::kValueDim>(params, shared, group, warp());
      }
    }
  }
};

}  // namespace heedful::cuda::hopper
