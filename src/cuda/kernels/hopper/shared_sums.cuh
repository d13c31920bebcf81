// Sums that several items contribute to, with no kernel to clear them and none to convert them.
//
// Each contributor gets a rank. The first stores its part in fp32, the middle ones add theirs with the copy
// engine, and the last loads the sum, adds its own part in registers and writes the final result. A round is
// one such exchange, of up to 32 floats a computing thread, through a stage that has its own carrier warp.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/hopper/pipe.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::hopper {

constexpr int kRoundFloats = 32;

template <int kFloats>
struct alignas(1024) SumStage {
  Floats4 parts[kFloats / 4][kSumThreads];
};

template <int kStages>
class SharedSums {
 public:
  // Both the announcing and the computing warps keep one.
  class Position {
   public:
    HEEDFUL_DEVICE uint32_t stage() const { return count_ % kStages; }
    HEEDFUL_DEVICE uint32_t use() const { return count_ / kStages; }
    HEEDFUL_DEVICE void advance() { ++count_; }

   private:
    static_assert(kStages == 1 || kStages == 2, "the count may wrap");
    uint32_t count_ = 0;
  };

  HEEDFUL_DEVICE void init() {
    for (Carrier& carrier : carriers_) {
      carrier.queue.init(1);
      mbarrier_init(carrier.ready, 1);
      mbarrier_init(carrier.used, kSumThreads / 32);
    }
  }

  // In the order of arrival, which makes no block wait for one that is behind it. For the whole loading warp:
  // a block must draw its ranks in the order of its rounds, or two blocks could wait for each other.
  HEEDFUL_DEVICE static uint32_t draw_rank(SumState& state) {
    return uniform(lane() == 0 ? atomic_add(&state.arrived, 1U) : 0);
  }

  // Queues a round, for the whole loading warp. `in_order` makes the additions follow the ranks.
  HEEDFUL_DEVICE void announce(Position& position, float* sum, SumState& state, int floats, uint32_t rank,
                               uint32_t contributors, bool in_order) {
    const Role role = rank == 0 ? Role::kStore : (rank + 1 == contributors ? Role::kFinish : Role::kAdd);
    post(position,
         {sum, &state.done, role == Role::kAdd && !in_order ? 1 : rank, static_cast<uint16_t>(floats), role});
  }

  HEEDFUL_DEVICE void stop(Position& position) {
    for (int n = 0; n < kStages; ++n) post(position, {nullptr, nullptr, 0, 0, Role::kStop});
  }

  // The life of a stage's carrier warp.
  HEEDFUL_DEVICE void carry(int stage, uint32_t buffer) {
    if (!elect_one()) return;
    Carrier& carrier = carriers_[stage];
    for (uint32_t use = 0;; ++use) {
      carrier.queue.wait(use);
      const Round round = carrier.rounds[use % kQueued];
      mbarrier_arrive(carrier.queue.emptied[use % kQueued]);
      if (round.role == Role::kStop) return;
      const uint32_t bytes = round.floats * kSumThreads * 4;

      carrier.finishing = round.role == Role::kFinish;
      if (round.role != Role::kFinish) mbarrier_arrive(carrier.ready);
      if (round.after > 0) {
        wait_until_at_least(round.done, round.after);
        fence_global_for_async();
      }
      if (round.role == Role::kFinish) {
        mbarrier_arrive_expecting(carrier.ready, bytes);
        bulk_load(buffer, round.sum, bytes, carrier.ready);
      }
      mbarrier_wait(carrier.used, use % 2);
      if (round.role == Role::kFinish) continue;

      // Here, after the barrier, it costs the computing warps nothing.
      fence_shared_for_async();
      if (round.role == Role::kStore) {
        bulk_store(round.sum, buffer, bytes);
      } else {
        bulk_add(round.sum, buffer, bytes);
      }
      bulk_commit();
      bulk_wait<0>();
      fence_global_for_async();
      add_release(round.done, 1);
    }
  }

  // For the computing warps: x goes through as many rounds as it needs. True if it now holds the whole sum.
  template <class Stage, int kCount>
  HEEDFUL_DEVICE bool exchange(Position& position, Stage (&stages)[kStages], float (&x)[kCount]) {
    bool finishing = false;
    HEEDFUL_UNROLL
    for (int first = 0; first < kCount; first += kRoundFloats) {
      Carrier& carrier = carriers_[position.stage()];
      Floats4* part = &stages[position.stage()].parts[0][thread_index() - kWarpgroup];
      mbarrier_wait(carrier.ready, position.use() % 2);
      finishing = carrier.finishing;
      if (finishing) {
        HEEDFUL_UNROLL
        for (int i = first; i < lesser(first + kRoundFloats, kCount); i += 4, part += kSumThreads) {
          const Floats4 others = *part;
          HEEDFUL_UNROLL
          for (int n = 0; n < 4; ++n) x[i + n] += others.value[n];
        }
      } else {
        HEEDFUL_UNROLL
        for (int i = first; i < lesser(first + kRoundFloats, kCount); i += 4, part += kSumThreads) {
          *part = {{x[i], x[i + 1], x[i + 2], x[i + 3]}};
        }
      }
      arrive_as_warp(carrier.used);
      position.advance();
    }
    return finishing;
  }

 private:
  static constexpr int kQueued = 4;
  enum class Role : uint16_t { kStore, kAdd, kFinish, kStop };

  struct Round {
    float* sum;
    uint32_t* done;  // counts the parts that are in the sum
    uint32_t after;  // how many of them must be there first
    uint16_t floats;
    Role role;
  };

  struct Carrier {
    Pipe<kQueued> queue;
    Round rounds[kQueued];
    Mbarrier ready;  // the carrier and its load arrive; computing warps wait, then use the stage
    Mbarrier used;   // computing warps arrive; the carrier waits
    bool finishing;
  };

  HEEDFUL_DEVICE void post(Position& position, const Round& round) {
    Carrier& carrier = carriers_[position.stage()];
    Mbarrier& barrier = carrier.queue.acquire(position.use());
    if (elect_one()) {
      carrier.rounds[position.use() % kQueued] = round;
      mbarrier_arrive(barrier);
    }
    position.advance();
  }

  Carrier carriers_[kStages];
};

}  // namespace heedful::cuda::hopper
