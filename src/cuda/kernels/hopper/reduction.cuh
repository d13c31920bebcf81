// The way out of a block for the backward pass's gradients: two stages of shared memory, used in turn, each
// with a warp that carries it to global memory or back. One use of a stage is a round.
//
// Several work tiles may contribute to a gradient, and no kernel clears or converts their sum. Each
// contributor gets a rank. The first stores its part in fp32, the middle ones add theirs with the copy
// engine, and the last takes the sum, adds its own part in registers and writes the result.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/schedule/pipe.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::hopper {

// What a contributor does about the sum.
enum class Duty : uint32_t { kNone, kGive, kTake };

struct Rank {
  uint32_t rank = 0;
  uint32_t contributors = 1;

  // In the order of arrival, which makes no block wait for one that is behind it. For the whole producer
  // warp: a block must draw its ranks in the order of its rounds, or two blocks could wait for each other.
  HEEDFUL_DEVICE static uint32_t draw(SumState& state) {
    return uniform(lane() == 0 ? atomic_add(&state.arrived, 1U) : 0);
  }

  HEEDFUL_DEVICE Duty duty() const {
    if (contributors == 1) return Duty::kNone;
    return rank + 1 == contributors ? Duty::kTake : Duty::kGive;
  }
};

template <int kBytes>
struct alignas(1024) ReductionStage {
  static constexpr int kFloats = kBytes / kSumThreads / 4;  // for each consumer thread
  Floats4 parts[kFloats / 4][kSumThreads];

  template <class T>
  HEEDFUL_DEVICE T& as() {
    static_assert(sizeof(T) <= kBytes);
    return *reinterpret_cast<T*>(this);
  }
};

class Reduction {
 public:
  static constexpr int kStages = 2;
  static constexpr int kQueued = 3;

  // Both the announcing and the consumer warps keep one.
  class Position {
   public:
    HEEDFUL_DEVICE uint32_t stage() const { return count_ % kStages; }
    HEEDFUL_DEVICE uint32_t use() const { return count_ / kStages; }
    HEEDFUL_DEVICE void advance() { count_ = Pipe<kStages * kQueued>::after(count_); }

   private:
    uint32_t count_ = 0;
  };

  struct Sum {
    float* floats;
    uint32_t* done;        // counts the contributors that have finished with it
    const uint32_t* gate;  // the round waits until this counter is at `opening`
    uint32_t opening;
  };

  // Up to two tiles of results; `which` is for the kernel to interpret.
  struct Results {
    Rows rows[2];
    uint32_t which;
  };

  HEEDFUL_DEVICE void init() {
    for (StoreWarp& store_warp : store_warps_) {
      store_warp.queue.init(1);
      mbarrier_init(store_warp.vacant, 1);
      mbarrier_init(store_warp.loaded, 1);
      mbarrier_init(store_warp.used, kSumThreads);
    }
  }

  // ---- For the whole producer warp: these queue a round.

  // For one `part` of a sum. `in_order` makes the additions follow the ranks. The first contributor waits
  // until the part's memory has been left by `earlier`, if that is given.
  HEEDFUL_DEVICE void announce(Position& position, float* floats, int count, SumState& state, int part,
                               Rank rank, bool in_order, const SumState* earlier = nullptr) {
    uint32_t* done = state.done + part;
    const bool takes = rank.duty() == Duty::kTake;
    post(position, rank.rank == 0 ? Action::kStore : (takes ? Action::kLoad : Action::kAdd), count,
         [&](Round& round) {
           if (earlier != nullptr) {
             round.sum = {floats, done, earlier->done + part, earlier->contributors};
           } else {
             round.sum = {floats, done, done, takes || in_order ? rank.rank : lesser(rank.rank, 1U)};
           }
         });
  }

  // For a sum that is only read once this kernel has ended. Its `first` contributor stores and sets `stored`,
  // which the others wait for. Without `stored`, another kernel has cleared it.
  HEEDFUL_DEVICE void announce(Position& position, float* floats, int count, uint32_t* stored, bool first) {
    post(position, first ? Action::kStore : Action::kAddUncounted, count,
         [&](Round& round) { round.sum = {floats, stored, stored, first || stored == nullptr ? 0U : 1U}; });
  }

  HEEDFUL_DEVICE void announce(Position& position, const Results& results) {
    post(position, Action::kWrite, 0, [&](Round& round) { round.results = results; });
  }

  HEEDFUL_DEVICE void stop(Position& position) {
    for (int n = 0; n < kStages; ++n) post(position, Action::kStop, 0, [](Round&) {});
  }

  // ---- The life of a stage's store warp warp. write(results) starts the copies of a round of results.

  template <class Write>
  HEEDFUL_DEVICE void run_store_warp(int stage, uint32_t buffer, Write write) {
    if (!elect_one()) return;
    StoreWarp& store_warp = store_warps_[stage];
    for (Cursor<kQueued> use;; use.advance()) {
      store_warp.queue.wait(use);
      const Round round = store_warp.rounds[use.stage()];
      const Order order = store_warp.orders[use.stage()];
      mbarrier_arrive(store_warp.queue.emptied[use.stage()]);
      if (order.action == Action::kStop) break;
      const uint32_t bytes = order.floats * kSumThreads * 4;

      if (order.action != Action::kWrite && round.sum.opening > 0) {
        wait_until_at_least(round.sum.gate, round.sum.opening);
        fence_global_for_async();
      }
      if (order.action == Action::kLoad) {
        mbarrier_arrive_expecting(store_warp.loaded, bytes);
        bulk_load(buffer, round.sum.floats, bytes, store_warp.loaded);
      }
      mbarrier_wait(store_warp.used, use % 2);
      // Here, after the barrier, it costs the consumer warps nothing.
      fence_shared_for_async();
      if (order.action == Action::kStore) bulk_store(round.sum.floats, buffer, bytes);
      if (order.action == Action::kAdd || order.action == Action::kAddUncounted)
        bulk_add(round.sum.floats, buffer, bytes);
      if (order.action == Action::kWrite) write(round.results);
      bulk_commit();
      bulk_wait_read<0>();
      mbarrier_arrive(store_warp.vacant);

      if (order.action == Action::kLoad) {
        atomic_add(round.sum.done, 1U);
      } else if (order.action == Action::kStore || order.action == Action::kAdd) {
        bulk_wait<0>();
        fence_global_for_async();
        add_release(round.sum.done, 1);
      }
    }
    bulk_wait<0>();
  }

  // ---- A consumer warp's side.

  template <class Stage>
  class User {
   public:
    HEEDFUL_DEVICE User(Reduction& reduction, Stage (&stages)[kStages])
        : reduction_(reduction), stages_(stages) {}

    HEEDFUL_DEVICE void begin_round(bool takes) {
      hand_over();
      StoreWarp& store_warp = reduction_.store_warps_[position_.stage()];
      // A load implies this, but every phase of a barrier must be waited for.
      mbarrier_wait(store_warp.vacant, position_.use() % 2 ^ 1);
      if (takes) mbarrier_wait(store_warp.loaded, loads_ >> position_.stage() & 1);
    }

    // Gives or takes x, in as many rounds as it needs.
    template <int kCount>
    HEEDFUL_DEVICE void exchange(float (&x)[kCount], bool takes) {
      HEEDFUL_UNROLL
      for (int first = 0; first < kCount; first += Stage::kFloats) {
        begin_round(takes);
        Floats4* part = &stage().parts[0][thread_index() - kWarpgroup];
        if (takes) {
          loads_ ^= 1U << position_.stage();
          HEEDFUL_UNROLL
          for (int i = first; i < lesser(first + Stage::kFloats, kCount); i += 4, part += kSumThreads) {
            const Floats4 others = *part;
            HEEDFUL_UNROLL
            for (int n = 0; n < 4; ++n) x[i + n] += others.value[n];
          }
        } else {
          HEEDFUL_UNROLL
          for (int i = first; i < lesser(first + Stage::kFloats, kCount); i += 4, part += kSumThreads) {
            *part = {{x[i], x[i + 1], x[i + 2], x[i + 3]}};
          }
        }
        end_round();
      }
    }

    HEEDFUL_DEVICE Stage& stage() { return stages_[position_.stage()]; }

    HEEDFUL_DEVICE void end_round() {
      position_.advance();
      holds_ = true;
    }

    // Lets the store warp have the round that ended last, if it does not yet. The copy engine serves in
    // order, so this is best put off until the next loads are under way.
    HEEDFUL_DEVICE void hand_over() {
      if (holds_) mbarrier_arrive(reduction_.store_warps_[position_.stage() ^ 1].used);
      holds_ = false;
    }

   private:
    Reduction& reduction_;
    Stage (&stages_)[kStages];
    Position position_;
    bool holds_ = false;
    uint32_t loads_ = 0;  // a bit for each stage: the parity of its next load
  };

 private:
  enum class Action : uint8_t { kStore, kAdd, kAddUncounted, kLoad, kWrite, kStop };

  struct Order {
    Action action;
    uint8_t floats;
  };

  union Round {
    Sum sum;
    Results results;
  };

  struct StoreWarp {
    Pipe<kQueued> queue;
    Round rounds[kQueued];
    Order orders[kQueued];
    Mbarrier vacant;  // the store warp arrives after each round; consumer warps wait, then fill the stage
    Mbarrier loaded;  // the store warp and its load arrive; consumer warps wait, then read the stage
    Mbarrier used;    // consumer warps arrive; the store warp waits
  };

  template <class Fill>
  HEEDFUL_DEVICE void post(Position& position, Action action, int floats, Fill fill) {
    StoreWarp& store_warp = store_warps_[position.stage()];
    Mbarrier& barrier = store_warp.queue.acquire(position.use());
    if (elect_one()) {
      const uint32_t slot = Pipe<kQueued>::stage(position.use());
      store_warp.orders[slot] = {action, static_cast<uint8_t>(floats)};
      fill(store_warp.rounds[slot]);
      mbarrier_arrive(barrier);
    }
    position.advance();
  }

  StoreWarp store_warps_[kStages];
};

}  // namespace heedful::cuda::hopper
