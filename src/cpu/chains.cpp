#include "cpu/chains.h"

#include <chrono>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace heedful::cpu {

// After a short spin it sleeps, since the other thread may need this core; that also lets it get ahead.
// Yielding instead would give away a whole time slice on a busy machine.
void Turn::wait_for(uint64_t key) const {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kSpin(50);
  constexpr std::chrono::microseconds kNap(50);
  for (const Mark& mark : earlier_) {
    if (mark.passed(key)) continue;
    for (const Clock::time_point deadline = Clock::now() + kSpin; !mark.passed(key);) {
      if (Clock::now() > deadline) std::this_thread::sleep_for(kNap);
    }
  }
}

// Hands out the blocks of one chain after another.
class alignas(kCacheLine) Chains::Cursor {
 public:
  Cursor(const Chains& chains, const Blocking& blocking, std::atomic<int64_t>& ticket, int slot)
      : chains_(chains), blocking_(blocking), ticket_(ticket), slot_(slot), next_(advance()) {
    running_.reserve(chains.team_.size());
  }

  // `earlier` gets the blocks to wait for; it must have room for one from each worker.
  std::optional<Link> take(Turn::Mark own, std::vector<Turn::Mark>& earlier) {
    const std::scoped_lock lock(mutex_);
    if (!next_) next_ = advance();
    if (!next_) return std::nullopt;
    Link link = *next_;
    // The last chains are left for whoever is free.
    const bool early = chains_.count_ - ticket_ >= chains_.slots();
    next_ = sharer_ < end_ || early ? advance() : std::nullopt;
    if (next_) link.upcoming = next_->block;
    std::erase_if(running_, [](const Turn::Mark& mark) { return mark.passed(Turn::kEnd); });
    earlier.assign(running_.begin(), running_.end());
    running_.push_back(own);
    return link;
  }

 private:
  std::optional<Link> advance() {
    if (sharer_ == end_) {
      const int64_t chain = ticket_++;
      if (chain >= chains_.count_) return std::nullopt;
      slice_ = chain / chains_.copies_;
      copy_ = chain % chains_.copies_;
      sharer_ = copy_ * chains_.sharers_ / chains_.copies_;
      end_ = (copy_ + 1) * chains_.sharers_ / chains_.copies_;
    }
    int64_t index[3];
    int64_t slice = slice_;
    int64_t sharer = sharer_;
    for (int i = 2; i >= 0; --i) {
      int64_t& number = chains_.axes_[i].shared ? sharer : slice;
      index[i] = number % chains_.axes_[i].size;
      number /= chains_.axes_[i].size;
    }
    const Sequence sequence = sequence_of(chains_.problem_, {index[0], index[1]});
    const bool last = block_ + 1 >= blocking_.blocks_in(sequence);
    const Link link{blocking_.block(sequence, index[2], block_), block_ == 0, last, slot_, copy_, {}};
    block_ = last ? 0 : block_ + 1;
    if (last) ++sharer_;
    return link;
  }

  const Chains& chains_;
  const Blocking& blocking_;
  std::atomic<int64_t>& ticket_;
  int slot_;
  std::mutex mutex_;
  int64_t slice_ = 0;  // the place on the axes that are not shared
  int64_t copy_ = 0;
  int64_t sharer_ = 0;  // the place on those that are
  int64_t end_ = 0;
  int64_t block_ = 0;
  std::vector<Turn::Mark> running_;
  std::optional<Link> next_;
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
  struct alignas(kCacheLine) Worker {
    std::atomic<uint64_t> progress = 0;
    std::vector<Turn::Mark> earlier;
  };
  const int slots = this->slots();
  std::vector<Worker> workers(team_.size());
  for (Worker& worker : workers) worker.earlier.reserve(workers.size());
  std::atomic<int64_t> ticket = 0;
  std::deque<Cursor> cursors;
  for (int slot = 0; slot < slots; ++slot) cursors.emplace_back(*this, blocking, ticket, slot);

  // A worker leaves its own cursor only when no chain is left to start.
  team_.run([&](int worker) {
    auto& [progress, earlier] = workers[worker];
    for (int i = 0; i < slots;) {
      const Turn::Mark own{&progress, progress.load()};
      if (const std::optional<Link> link = cursors[(worker + i) % slots].take(own, earlier)) {
        const Turn turn(earlier, own);
        job(worker, *link, turn);
        turn.pass(Turn::kEnd);
      } else {
        ++i;
      }
    }
  });
}

}  // namespace heedful::cpu
