// Carries work tiles from a block's scheduler warp, which works ahead of the loads, to the other warps.
#pragma once

#include "cuda/kernels/schedule/pipe.cuh"
#include "cuda/kernels/schedule/tiling.h"

namespace heedful::cuda {

// Entry is WorkTile, or derives from it. Where work tiles are short, kBatch lanes decode one each.
template <class Entry, int kBatch = 1>
class WorkQueue {
 public:
  static constexpr int kDepth = 4 * kBatch;
  using Use = Cursor<kDepth>;

  HEEDFUL_DEVICE void init(int readers) {
    pipe_.init(readers, 32);
    mbarrier_init(wanted_, 32);
  }

  HEEDFUL_DEVICE const Entry& wait(Use use) {
    pipe_.wait(use);
    return at(use);
  }
  HEEDFUL_DEVICE const Entry& at(Use use) const { return slots_[use.stage()]; }
  HEEDFUL_DEVICE void release(Use use) { pipe_.release(use); }

  // A producer warp calls this once for each work tile. A tile index drawn long before its turn would
  // unbalance the end, and hold up the work tiles that depend on it. Batches are dealt, not drawn.
  HEEDFUL_DEVICE void want_next() {
    if constexpr (kBatch == 1) mbarrier_arrive(wanted_);
  }

  // For the whole scheduler warp. complete(entry) fills in what the scheduler does not know of.
  template <class Scheduler, class Complete>
  HEEDFUL_DEVICE void run_scheduler(const Scheduler& scheduler, Complete complete) {
    Use use;
    for (uint32_t n = 0;; n += kBatch) {
      HEEDFUL_NO_UNROLL
      for (int i = 0; i < kBatch; ++i) pipe_.acquire(use + i);
      if (kBatch == 1 ? elect_one() : lane() < kBatch) {
        const int i = kBatch == 1 ? 0 : lane();
        Entry& work = slots_[use.stage() + i];
        scheduler.next(work, n + i);
        if (work.heads != 0) complete(work);
      }
      sync_warp();
      const bool done = slots_[use.stage() + kBatch - 1].heads == 0;
      HEEDFUL_NO_UNROLL
      for (int i = 0; i < kBatch; ++i, use.advance()) mbarrier_arrive(pipe_.filled[use.stage()]);
      if (done) return let_next_kernel_start();
      if constexpr (kBatch == 1) mbarrier_wait(wanted_, n % 2);
    }
  }

  template <class Scheduler>
  HEEDFUL_DEVICE void run_scheduler(const Scheduler& scheduler) {
    run_scheduler(scheduler, [](Entry&) {});
  }

 private:
  Pipe<kDepth> pipe_;
  Mbarrier wanted_;  // a producer warp arrives; the scheduler warp waits
  Entry slots_[kDepth];
};

using WorkCursor = WorkQueue<WorkTile>::Use;

}  // namespace heedful::cuda
