#include "cpu/chains.h"

#include <cmath>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

namespace heedful::cpu {
namespace {

// Strips times keys, roughly: the middle strip stands for all.
double work_of(const Block& block) {
  if (block.strips == 0) return 0;
  const Range keys = block.sequence.keys_seen_by(block.strip(block.strips / 2).queries);
  return static_cast<double>(block.strips) * keys.size();
}

}  // namespace

// After a short spin it sleeps, since the other thread may need this core; that also lets it get ahead.
// Yielding instead would give away a whole time slice on a busy machine.
void Turn::wait_for(uint64_t key) const {
  constexpr std::chrono::microseconds kSpin(50);
  constexpr std::chrono::microseconds kNap(50);
  for (const Mark& mark : earlier_) {
    if (mark.passed(key)) continue;
    const Clock::time_point start = Clock::now();
    while (!mark.passed(key)) {
      // Only the calling thread can learn of a stop, which ends the earlier block too.
      if (Clock::now() > start + kSpin && !team_.is_stopping()) std::this_thread::sleep_for(kNap);
    }
    waited_ += Clock::now() - start;
  }
}

// Hands out the blocks of one chain after another.
class alignas(kCacheLine) Chains::Cursor {
 public:
  Cursor(const Chains& chains, std::atomic<int64_t>& task_counter, int slot)
      : chains_(chains), task_counter_(task_counter), slot_(slot), head_(next_head()) {
    running_.reserve(chains.team_.size());
  }

  // The block has at most `panels`. `earlier` gets the blocks to wait for; it must have room for one from
  // each worker.
  std::optional<Link> take(int panels, Turn::Mark own, std::vector<Turn::Mark>& earlier) {
    const std::scoped_lock lock(mutex_);
    if (!head_) head_ = next_head();
    if (!head_) return std::nullopt;
    const Block block = next_block(panels);
    const bool first = head_->left == head_->cohorts.panels();
    head_->left = block.first_panel;
    const int32_t later = head_->left == 0 ? 0 : head_->cohorts.reach_before(block);
    const Range final_keys = {later, std::exchange(head_->unstored, later)};
    Link link{block, first, final_keys, slot_, copy_, {}};
    if (head_->left == 0) {
      // The last chains are left for whoever is free.
      const bool early = claim_.has_more() || chains_.count_ - task_counter_ >= chains_.slots();
      head_ = sharer_ < end_ || early ? next_head() : std::nullopt;
    }
    if (head_) link.upcoming = next_block(panels);
    std::erase_if(running_, [](const Turn::Mark& mark) { return mark.passed(Turn::kEnd); });
    earlier.assign(running_.begin(), running_.end());
    running_.push_back(own);
    return link;
  }

 private:
  // One key head of one sequence.
  struct Head {
    Cohorts cohorts;
    int64_t kv_head;
    int64_t left;                  // panels, which are taken last first
    int32_t unstored = INT32_MAX;  // keys
  };

  int64_t next_size(int most) const {
    if (head_->left == 0) return 0;
    const int64_t left = (head_->left - 1) % head_->cohorts.panels_in_each() + 1;  // in its cohort
    // A worker on its own does best with equal blocks.
    return chains_.are_shared() ? lesser<int64_t>(most, left) : ceil_div(left, ceil_div<int64_t>(left, most));
  }

  Block next_block(int most) const {
    return head_->cohorts.cut(head_->kv_head, head_->left - next_size(most), head_->left);
  }

  int64_t in_a_row(int64_t chain) const {
    const Problem& problem = chains_.problem_;
    if (chains_.sharers_ > 1) return 1;
    const Sequence sequence = sequence_of(problem, problem.batch_index(chain / problem.kv_heads));
    return tasks_in_a_row(problem, chains_.team_, sequence, problem.kv_heads - chain % problem.kv_heads,
                          chains_.count_ - chain);
  }

  std::optional<Head> next_head() {
    if (sharer_ == end_) {
      const auto chain =
          claim_.next(task_counter_, chains_.count_, [&](int64_t first) { return in_a_row(first); });
      if (!chain) return std::nullopt;
      slice_ = *chain / chains_.copies_;
      copy_ = *chain % chains_.copies_;
      sharer_ = copy_ * chains_.sharers_ / chains_.copies_;
      end_ = (copy_ + 1) * chains_.sharers_ / chains_.copies_;
    }
    int64_t index[3];
    int64_t slice = slice_;
    int64_t sharer = sharer_++;
    for (int i = 2; i >= 0; --i) {
      int64_t& number = chains_.axes_[i].shared ? sharer : slice;
      index[i] = number % chains_.axes_[i].size;
      number /= chains_.axes_[i].size;
    }
    const Cohorts cohorts(chains_.problem_, sequence_of(chains_.problem_, {index[0], index[1]}));
    return Head{cohorts, index[2], cohorts.panels()};
  }

  const Chains& chains_;
  std::atomic<int64_t>& task_counter_;
  int slot_;
  std::mutex mutex_;
  Claim claim_;
  int64_t slice_ = 0;  // the place on the axes that are not shared
  int64_t copy_ = 0;
  int64_t sharer_ = 0;  // the place on those that are
  int64_t end_ = 0;
  std::vector<Turn::Mark> running_;
  std::optional<Head> head_;
};

Chains::Chains(const Problem& problem, const Sharing& sharing, const Team& team)
    : problem_(problem),
      team_(team),
      axes_{{problem.outer_batch, sharing.outer},
            {problem.inner_batch, sharing.inner},
            {problem.kv_heads, sharing.kv_heads}},
      fixed_blocks_(sharing.fixed_blocks) {
  // Short sequences leave no room to follow one another, so they need many chains. The count shapes the sums,
  // and so must not depend on the team.
  constexpr int64_t kEnoughChains = 64;
  for (const Axis& axis : axes_) (axis.shared ? sharers_ : count_) *= axis.size;
  if (sharers_ == 0 || count_ == 0) {
    count_ = 0;
    return;
  }
  copies_ = clamped<int64_t>(lesser(sharing.most_copies, kEnoughChains / count_), 1, sharers_);
  count_ *= copies_;
}

void Chains::run(const Blocking& blocking,
                 const std::function<void(int, const Link&, const Turn&)>& job) const {
  struct alignas(kCacheLine) Worker {
    std::atomic<uint64_t> progress = 0;
    std::atomic<double> speed = 0;  // over its last block; 0 if not known
    std::vector<Turn::Mark> earlier;
  };
  const int slots = this->slots();
  std::vector<Worker> workers(team_.size());
  for (Worker& worker : workers) worker.earlier.reserve(workers.size());
  std::atomic<int64_t> task_counter = 0;
  std::deque<Cursor> cursors;
  for (int slot = 0; slot < slots; ++slot) cursors.emplace_back(*this, task_counter, slot);

  // Along a shared chain a slow core holds up the others, unless its blocks are smaller. Those cost more for
  // each panel, so small differences are ignored.
  const auto panels_for = [&](double speed) {
    constexpr double kNearlyAsFast = 0.85;
    if (!are_shared() || speed == 0) return blocking.panels();
    double share = 1;
    for (const Worker& other : workers) share = lesser(share, speed / greater<double>(speed, other.speed));
    if (share > kNearlyAsFast) return blocking.panels();
    return static_cast<int>(std::lround(blocking.panels() * greater(share, 0.5)));
  };

  // A worker leaves its own cursor only when no chain is left to start.
  team_.run([&](int worker) {
    auto& [progress, speed, earlier] = workers[worker];
    for (int i = 0; i < slots && !team_.is_stopping();) {
      const Turn::Mark own{&progress, progress.load()};
      if (const std::optional<Link> link =
              cursors[(worker + i) % slots].take(panels_for(speed), own, earlier)) {
        const Turn turn(team_, earlier, own);
        const Turn::Clock::time_point start = Turn::Clock::now();
        job(worker, *link, turn);
        const Turn::Clock::duration busy = Turn::Clock::now() - start - turn.waited();
        speed = work_of(link->block) / static_cast<double>(busy.count() + 1);
        turn.pass(Turn::kEnd);
      } else {
        ++i;
      }
    }
  });
}

}  // namespace heedful::cpu
