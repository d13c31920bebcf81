// The threads of one call.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/backend.h"
#include "core/sequence.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

// The sizes of a tensor's leading axes.
struct Extent {
  int64_t outer = 1;
  int64_t inner = 1;
  int64_t heads = 1;
  int64_t rows = 1;

  int64_t total_rows() const { return outer * inner * heads * rows; }
};

// On x86, while it lasts, this thread rounds to nearest and flushes subnormal results to zero. Tiny weights
// would otherwise cost some processors a hundred cycles an operation, and the bits would depend on the modes
// that each pool's threads happen to have.
class FloatMode {
 public:
  FloatMode();
  ~FloatMode();
  FloatMode(const FloatMode&) = delete;
  FloatMode& operator=(const FloatMode&) = delete;

 private:
  [[maybe_unused]] uint32_t saved_ = 0;
};

class Team {
 public:
  // `work` counts multiply-adds, roughly: a small call is not worth waking a thread for.
  Team(const heedful_context& context, double work);

  int size() const { return size_; }

  // Calls job(worker) for each worker. They may run at once or one after another, and must not throw.
  template <class Job>
  void run(Job job) const {
    launch(
        [](void* state, int32_t worker) {
          const FloatMode mode;
          (*static_cast<Job*>(state))(worker);
        },
        &job);
  }

  // Calls job(worker, i) for each i in [0, count), starting them in order.
  template <class Job>
  void for_each(int64_t count, Job job) const {
    if (count == 0) return;
    std::atomic<int64_t> ticket = 0;
    (count == 1 ? alone() : *this).run([&](int worker) {
      for (int64_t i = ticket++; i < count; i = ticket++) job(worker, i);
    });
  }

  // Calls job(worker, batch, head, rows) for runs of at most `step` rows.
  template <class Job>
  void for_each_run(const Extent& extent, int64_t step, Job job) const {
    const int64_t runs = ceil_div(extent.rows, step);
    for_each(extent.outer * extent.inner * extent.heads * runs, [&](int worker, int64_t i) {
      const int64_t sequence = i / runs / extent.heads;
      const int64_t first = i % runs * step;
      job(worker, BatchIndex{sequence / extent.inner, sequence % extent.inner}, i / runs % extent.heads,
          Range{static_cast<int32_t>(first), static_cast<int32_t>(lesser(first + step, extent.rows))});
    });
  }

 private:
  Team alone() const {
    Team team = *this;
    team.size_ = 1;
    return team;
  }

  void launch(void (*job)(void*, int32_t), void* state) const;

  heedful_parallel_for parallel_for_;
  void* executor_;
  int allowed_;
  int size_;
};

// What a context with no thread count gets.
int default_threads();

}  // namespace heedful::cpu
