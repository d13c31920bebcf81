// The schedule of the backward pass, which gives every sum one order at any thread count.
//
// Blocks that add to the same gradient form a chain: those of one key head of one sequence, and of all that
// share a slice of the bias or of a captured tensor. Each block walks up the keys, and adds at a key only
// once all earlier blocks have passed there or ended. With enough chains each worker runs its own and never
// waits; otherwise several follow one another along a chain, a key tile apart. Blocks are taken in order, so
// those awaited are always running.
#pragma once

#include <atomic>
#include <chrono>
#include <functional>
#include <span>

#include "cpu/blocks.h"

namespace heedful::cpu {

// A block's place behind the earlier ones that are still running.
class Turn {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr uint64_t kEnd = uint64_t{1} << 31;

  // How far one block has come.
  struct Mark {
    // Its worker's count of ended blocks times kEnd, plus the key that the present block has reached.
    std::atomic<uint64_t>* progress = nullptr;
    uint64_t start = 0;

    bool passed(uint64_t key) const { return progress->load(std::memory_order_acquire) >= start + key; }
  };

  Turn(const Team& team, std::span<const Mark> earlier, Mark own)
      : team_(team), earlier_(earlier), own_(own) {}

  // Returns once no earlier block will touch a key below `key`; for kEnd, once all have ended.
  void wait_for(uint64_t key) const;
  // Promises the same of this block.
  void pass(uint64_t key) const { own_.progress->store(own_.start + key, std::memory_order_release); }

  Clock::duration waited() const { return waited_; }

 private:
  const Team& team_;
  std::span<const Mark> earlier_;
  Mark own_;
  mutable Clock::duration waited_{};
};

struct Link {
  Block block;
  bool first = false;  // of its sequence and key head, which have at least one block, if only an empty one
  Range final_keys;    // that no later block of those sees, and no earlier one has stored
  int slot = 0;        // chains with one number follow one another, so they can share memory
  int64_t copy = 0;    // of the gradients that sequences or heads share
  std::optional<Block> upcoming;  // likely to be the same worker's next
};

// The axes along which blocks add to the same elements of a gradient.
struct Sharing {
  bool outer = false;
  bool inner = false;
  bool kv_heads = false;
  int64_t most_copies = 1;    // of those gradients, over which the sharers may be split
  bool fixed_blocks = false;  // the sums follow the cuts between blocks, so those must not follow the team
};

class Chains {
 public:
  Chains(const Problem& problem, const Sharing& sharing, const Team& team);

  int slots() const { return static_cast<int>(lesser<int64_t>(team_.size(), count_)); }
  int64_t copies() const { return copies_; }

  void run(const Blocking& blocking,
           const std::function<void(int worker, const Link&, const Turn&)>& job) const;

 private:
  class Cursor;

  // Whether workers must follow one another from the start, and blocks may be cut to suit them.
  bool are_shared() const { return count_ < team_.size() && !fixed_blocks_; }

  // Outer batch, inner batch and key heads.
  struct Axis {
    int64_t size;
    bool shared;
  };

  const Problem& problem_;
  const Team& team_;
  Axis axes_[3];
  bool fixed_blocks_;
  int64_t sharers_ = 1;
  int64_t copies_ = 1;
  int64_t count_ = 1;
};

}  // namespace heedful::cpu
