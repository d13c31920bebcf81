// How queries are dealt out. A cohort is the queries that walk the same keys: those that read one key head of
// one sequence, and share a list if there are lists. Its strips are numbered by position and then by head, so
// a group shares each load of K and V. Four strips make a panel, whatever the thread count; a block, the work
// of one task, is some panels of one cohort.
#pragma once

#include <cstdint>
#include <optional>

#include "core/backend.h"
#include "core/sequence.h"
#include "cpu/strip.h"
#include "cpu/team.h"

namespace heedful::cpu {

constexpr int kMostPanels = 16;
constexpr int kMostStrips = kMostPanels * kPanelStrips;

// How a cohort is cut into strips.
struct StripShape {
  int queries = kStrip;
  int heads = 1;

  int64_t count_in(int32_t all_queries, int64_t all_heads) const {
    return ceil_div(all_queries, queries) * ceil_div<int64_t>(all_heads, heads);
  }
};

struct Block {
  Sequence sequence;
  int64_t kv_head = 0;
  Range queries;  // these three are the cohort's
  int64_t first_head = 0;
  int64_t heads = 1;
  StripShape shape;
  int64_t first_panel = 0;  // within the key head
  int64_t first_strip = 0;  // within the cohort
  int strips = 0;
  int piece = 0;  // of the cohort's keys
  int pieces = 1;

  Strip strip(int index) const {
    const int64_t number = first_strip + index;
    if (heads == 1)
      return {first_head, 1, run_in(queries, queries.begin + number * shape.queries, shape.queries)};
    const auto abreast = ceil_div<int64_t>(heads, shape.heads);
    const int64_t head = number % abreast * shape.heads;
    return {first_head + head, static_cast<int>(lesser<int64_t>(shape.heads, heads - head)),
            run_in(queries, queries.begin + number / abreast * shape.queries, shape.queries)};
  }
};

// The cohorts of one key head of one sequence. Their panels are numbered one after another. Those of the
// last, shorter cohorts may be empty.
class Cohorts {
 public:
  Cohorts(const Problem& problem, const Sequence& sequence);

  int64_t count() const { return count_; }
  int64_t panels_in_each() const { return panels_; }
  int64_t panels() const { return count_ * panels_; }

  // Of panels [first, end), which lie in one cohort. No result depends on where blocks are cut.
  Block cut(int64_t kv_head, int64_t first, int64_t end) const;

  // No tile of the panels before this block's has a key from here on. There must be some.
  int32_t reach_before(const Block& block) const;

 private:
  Sequence sequence_;
  int64_t group_;
  int32_t queries_;  // of each cohort
  int64_t heads_;
  StripShape shape_;
  int64_t count_;
  int64_t panels_;
};

class Blocking {
 public:
  // A panel keeps `panel_bytes` in the cache while the keys pass. Fixed blocks are the same for any team.
  Blocking(const Problem& problem, const Team& team, int64_t panel_bytes, bool fixed = false);

  // The most in a block.
  int panels() const { return panels_; }

  // For each key head.
  int64_t blocks_in(const Sequence& sequence) const;

  // Counts from the last queries, which under a causal mask have the most work.
  Block block(const Sequence& sequence, int64_t kv_head, int64_t index) const;

 private:
  const Problem& problem_;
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

// How many tasks in a row a worker takes, of the `own` that are left of a sequence and the `left` in all.
// Short heads share pages and neighbouring cache lines, so each costs more where they go to different cores.
int64_t tasks_in_a_row(const Problem& problem, const Team& team, const Sequence& sequence, int64_t own,
                       int64_t left);

// Calls job(worker, block, that worker's next block or null) for the blocks of every sequence, once for each
// of its pieces_of(sequence).
template <class Pieces, class Job>
void for_each_block(const Problem& problem, const Team& team, const Blocking& blocking, Numbering& numbering,
                    Pieces pieces_of, Job job) {
  const int64_t tasks = numbering.count([&](const Sequence& sequence) {
    return problem.kv_heads * blocking.blocks_in(sequence) * pieces_of(sequence);
  });
  if (tasks == 0) return;
  const auto block_of = [&](int64_t task) {
    const Numbering::Place place = numbering.find(task);
    const Sequence sequence = sequence_of(problem, problem.batch_index(place.sequence));
    const int64_t blocks = blocking.blocks_in(sequence);
    const int pieces = pieces_of(sequence);
    Block block = blocking.block(sequence, place.task / blocks / pieces, place.task % blocks);
    block.piece = static_cast<int>(place.task / blocks % pieces);
    block.pieces = pieces;
    return block;
  };
  const auto in_a_row = [&](int64_t task) {
    const int64_t index = numbering.find(task).sequence;
    return tasks_in_a_row(problem, team, sequence_of(problem, problem.batch_index(index)),
                          numbering.first_of(index + 1) - task, tasks - task);
  };
  std::atomic<int64_t> task_counter = 0;
  team.run([&](int worker) {
    Claim claim;
    const auto next = [&]() -> std::optional<Block> {
      const std::optional<int64_t> task = claim.next(task_counter, tasks, in_a_row);
      return task ? std::optional(block_of(*task)) : std::nullopt;
    };
    for (std::optional<Block> block = next(); !team.is_stopping() && block;) {
      // The last blocks are left for whoever is free.
      const bool early = claim.has_more() || tasks - task_counter > 2 * (team.size() - 1);
      const std::optional<Block> upcoming = early ? next() : std::nullopt;
      job(worker, *block, upcoming ? &*upcoming : nullptr);
      block = early ? upcoming : next();
    }
  });
}

// By any one cohort.
int32_t most_keys_seen(const Problem& problem);

// Multiply-adds, roughly.
double work_in(const Problem& problem);

}  // namespace heedful::cpu
