#include "cpu/chains.h"

#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace heedful::cpu {

void Turn::wait(uint64_t position) const {
  constexpr int kSpins = 2000;
  if (before_.progress == nullptr) return;
  for (int spins = 0; before_.progress->load(std::memory_order_acquire) < before_.start + position;) {
    // The other thread may need this core.
    if (spins == kSpins) {
      std::this_thread::yield();
    } else {
      ++spins;
    }
  }
}

void Turn::end() const {
  wait_for_end();
  own_.progress->store(own_.start + kEnd, std::memory_order_release);
}

// Hands out the blocks of one chain.
class alignas(kCacheLine) Chains::Cursor {
 public:
  void start(const Chains& chains, int64_t chain) {
    const std::scoped_lock lock(mutex_);
    slice_ = chain / chains.copies_;
    copy_ = chain % chains.copies_;
    sharer_ = copy_ * chains.sharers_ / chains.copies_;
    end_ = (copy_ + 1) * chains.sharers_ / chains.copies_;
    block_ = 0;
    before_ = {};
  }

  std::optional<std::pair<Link, Turn>> take(const Chains& chains, const Blocking& blocking, int slot,
                                            Turn::Mark own) {
    const std::scoped_lock lock(mutex_);
    if (sharer_ == end_) return std::nullopt;
    int64_t index[3];
    int64_t slice = slice_;
    int64_t sharer = sharer_;
    for (int i = 2; i >= 0; --i) {
      int64_t& number = chains.axes_[i].shared ? sharer : slice;
      index[i] = number % chains.axes_[i].size;
      number /= chains.axes_[i].size;
    }
    const Sequence sequence = sequence_of(chains.problem_, {index[0], index[1]});
    const bool last = block_ + 1 >= blocking.blocks_in(sequence);
    const Link link{blocking.block(sequence, index[2], block_), block_ == 0, last, slot, copy_};
    block_ = last ? 0 : block_ + 1;
    if (last) ++sharer_;
    return std::pair{link, Turn(std::exchange(before_, own), own)};
  }

 private:
  std::mutex mutex_;
  int64_t slice_ = 0;  // the place on the axes that are not shared
  int64_t copy_ = 0;
  int64_t sharer_ = 0;  // the place on those that are
  int64_t end_ = 0;
  int64_t block_ = 0;
  Turn::Mark before_;
};

Chains::Chains(const Problem& problem, const View& d_bias, int64_t most_copies, const Team& team)
    : problem_(problem),
      team_(team),
      axes_{{problem.outer_batch, d_bias.given() && d_bias.outer == 0},
            {problem.inner_batch, d_bias.given() && d_bias.inner == 0},
            {problem.kv_heads, d_bias.given() && d_bias.head == 0}} {
  // Short sequences leave no room to follow one another, so they need many chains. The count shapes the sums,
  // and so must not depend on the team.
  constexpr int64_t kEnoughChains = 64;
  for (const Axis& axis : axes_) (axis.shared ? sharers_ : count_) *= axis.size;
  if (sharers_ == 0 || count_ == 0) {
    count_ = 0;
    return;
  }
  copies_ = clamped<int64_t>(lesser(most_copies, kEnoughChains / count_), 1, sharers_);
  count_ *= copies_;
}

void Chains::run(const Blocking& blocking,
                 const std::function<void(int, const Link&, const Turn&)>& job) const {
  struct alignas(kCacheLine) Counter {
    Turn::Progress progress = 0;
  };
  const int slots = this->slots();
  std::vector<Counter> counters(team_.size());
  std::vector<Cursor> cursors(slots);
  for (int slot = 0; slot < slots; ++slot) cursors[slot].start(*this, slot);
  std::atomic<int64_t> ticket = slots;

  team_.run([&](int worker) {
    Turn::Progress& progress = counters[worker].progress;
    const auto drain = [&](int slot) {
      while (const auto next = cursors[slot].take(*this, blocking, slot, {&progress, progress.load()})) {
        job(worker, next->first, next->second);
        next->second.end();
      }
    };
    // A worker helps others only when no chain is left to start, so a slot is never reused under a helper.
    while (worker < slots) {
      drain(worker);
      const int64_t chain = ticket++;
      if (chain >= count_) break;
      cursors[worker].start(*this, chain);
    }
    for (int i = 0; i < slots; ++i) drain((worker + i) % slots);
  });
}

}  // namespace heedful::cpu
