// How queries are dealt out. The strips that read one key head of one sequence are numbered by position and
// then by head, so a group shares each load of K and V. Four strips make a panel, whatever the thread count;
// a block, the work of one task, is some panels.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backend.h"
#include "core/sequence.h"
#include "cpu/kernels.h"
#include "cpu/team.h"

namespace heedful::cpu {

constexpr int kMostPanels = 16;
constexpr int kMostStrips = kMostPanels * kPanelStrips;

struct Block {
  Sequence sequence;
  int64_t kv_head = 0;
  int64_t first_strip = 0;
  int strips = 0;
  int64_t group = 1;

  struct Place {
    int64_t head;
    Range queries;
  };

  Place strip(int index) const {
    const int64_t number = first_strip + index;
    const auto first = static_cast<int32_t>(number / group * kStrip);
    return {kv_head * group + number % group, {first, first + lesser(kStrip, sequence.q_length - first)}};
  }
};

// Some strips of one panel against at most kKeyTile keys.
struct Tile {
  int first_strip = 0;
  int end_strip = 0;
  Range keys;

  int lanes() const { return (end_strip - first_strip) * kStrip; }
};

class Blocking {
 public:
  // A panel keeps `panel_bytes` in the cache while the keys pass.
  Blocking(const Problem& problem, const Team& team, int64_t panel_bytes);

  // The most in a block.
  int panels() const { return panels_; }

  // For each key head.
  int64_t blocks_in(const Sequence& sequence) const;

  // Counts from the last queries, which under a causal mask have the most work.
  Block block(const Sequence& sequence, int64_t kv_head, int64_t index) const;

  int64_t panels_in(const Sequence& sequence) const {
    return ceil_div<int64_t>(strips_in(sequence.q_length), kPanelStrips);
  }

  // Of panels [first, end). No result depends on where blocks are cut.
  Block cut(const Sequence& sequence, int64_t kv_head, int64_t first, int64_t end) const;

 private:
  int64_t strips_in(int32_t queries) const { return ceil_div(queries, kStrip) * group_; }

  int64_t group_;
  int panels_;
};

// Numbers the tasks of all sequences, when each has a different count.
class Numbering {
 public:
  struct Place {
    int64_t sequence;
    int64_t task;  // within the sequence
  };

  Numbering(const Problem& problem, Call& call)
      : problem_(problem), firsts_(call.take<int64_t>(problem.sequences() + 1)) {}

  // Returns the total.
  template <class Count>
  int64_t count(Count tasks_of) {
    firsts_[0] = 0;
    for (int64_t i = 0; i < problem_.sequences(); ++i) {
      firsts_[i + 1] = firsts_[i] + tasks_of(sequence_of(problem_, problem_.batch_index(i)));
    }
    return firsts_[problem_.sequences()];
  }

  int64_t first_of(int64_t sequence) const { return firsts_[sequence]; }
  Place find(int64_t task) const;

 private:
  const Problem& problem_;
  int64_t* firsts_;
};

// Calls job(worker, block, that worker's next block or null) for the blocks of every sequence with more than
// `fewest` queries.
template <class Job>
void for_each_block(const Problem& problem, const Team& team, const Blocking& blocking, Numbering& numbering,
                    int fewest, Job job) {
  const int64_t tasks = numbering.count([&](const Sequence& sequence) {
    return sequence.q_length > fewest ? problem.kv_heads * blocking.blocks_in(sequence) : 0;
  });
  if (tasks == 0) return;
  const auto block_of = [&](int64_t task) -> std::optional<Block> {
    if (task >= tasks) return std::nullopt;
    const Numbering::Place place = numbering.find(task);
    const Sequence sequence = sequence_of(problem, problem.batch_index(place.sequence));
    const int64_t blocks = blocking.blocks_in(sequence);
    return blocking.block(sequence, place.task / blocks, place.task % blocks);
  };
  std::atomic<int64_t> ticket = 0;
  team.run([&](int worker) {
    for (std::optional<Block> block = block_of(ticket++); block;) {
      // The last blocks are left for whoever is free.
      const bool early = tasks - ticket > 2 * (team.size() - 1);
      const std::optional<Block> upcoming = early ? block_of(ticket++) : std::nullopt;
      job(worker, *block, upcoming ? &*upcoming : nullptr);
      block = early ? upcoming : block_of(ticket++);
    }
  });
}

// A team for the size of the problem.
Team team_for(const Problem& problem, const Call& call);

}  // namespace heedful::cpu
