// The threads of one call.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <thread>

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

// Sets `extreme` to the value if that comes first in the order.
template <class Order, class T>
void move_to(std::atomic<T>& extreme, T value) {
  for (T old = extreme; Order()(value, old) && !extreme.compare_exchange_weak(old, value);) {
  }
}

// Tasks in a row that one worker has taken from a shared counter.
class Claim {
 public:
  bool has_more() const { return next_ < end_; }

  // If it has none left, it takes size(first) more, of `count` in all.
  template <class Size>
  std::optional<int64_t> next(std::atomic<int64_t>& task_counter, int64_t count, Size size) {
    for (int64_t first = has_more() ? 0 : task_counter.load(); !has_more();) {
      if (first >= count) return std::nullopt;
      if (const int64_t end = first + size(first); task_counter.compare_exchange_weak(first, end)) {
        next_ = first;
        end_ = end;
      }
    }
    return next_++;
  }

 private:
  int64_t next_ = 0;
  int64_t end_ = 0;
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
  Team(const Call& call, double work);

  int size() const { return size_; }

  // Whether the caller has asked to stop. A job that may take long asks often, and then leaves its work.
  bool is_stopping() const {
    if (call_.context().should_stop == nullptr) return false;
    if (!stopping_ && std::this_thread::get_id() == caller_ && call_.should_stop()) stopping_ = true;
    return stopping_;
  }

  // Calls job(worker) for each worker. They may run at once or one after another, and must not throw. This
  // throws after them if the call is stopping.
  template <class Job>
  void run(Job job) const {
    launch(size_, std::ref(job));
  }

  // Calls job(worker, i) for each i in [0, count), starting them in order.
  template <class Job>
  void for_each(int64_t count, Job job) const {
    if (count == 0) return;
    std::atomic<int64_t> task_counter = 0;
    const auto take_tasks = [&](int worker) {
      for (int64_t i = task_counter++; i < count && !is_stopping(); i = task_counter++) job(worker, i);
    };
    launch(count == 1 ? 1 : size_, std::ref(take_tasks));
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
  class Launch;

  void launch(int workers, const std::function<void(int)>& job) const;

  const Call& call_;
  int allowed_;
  int size_;
  bool may_take_long_;
  std::thread::id caller_ = std::this_thread::get_id();
  mutable std::atomic<bool> stopping_ = false;
};

// What a context with no thread count gets.
int default_threads();

}  // namespace heedful::cpu
