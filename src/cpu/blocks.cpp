#include "cpu/blocks.h"

#include <algorithm>

namespace heedful::cpu {
namespace {

// Half of a 1 MB second-level cache. More panels make each load of K and V go further.
constexpr int64_t kBlockBytes = 512 << 10;
constexpr int kTasksPerThread = 4;
// Moving a row costs about as much as meeting this many rows of the other side.
constexpr double kMove = 16;

double query_rows(const Problem& problem) {
  const int64_t slots = problem.queries.offsets.given() ? problem.outer_batch : problem.sequences();
  return static_cast<double>(slots) * problem.queries.rows * static_cast<double>(problem.heads);
}

// A few queries leave lanes empty, unless a strip takes several heads. That reads q in shorter pieces, so it
// must save more than a few strips.
StripShape best_shape(int32_t queries, int64_t heads) {
  constexpr int kPlenty = 8 * kStrip;
  const auto shape_of = [](int rows) { return StripShape{rows, kStrip / rows}; };
  StripShape best = shape_of(lesser(queries, kStrip));
  for (int rows = kStrip / 2; rows > 0 && heads > 1 && queries < kPlenty; rows /= 2) {
    if (8 * shape_of(rows).count_in(queries, heads) < 7 * best.count_in(queries, heads))
      best = shape_of(rows);
  }
  return best;
}

}  // namespace

Cohorts::Cohorts(const Problem& problem, const Sequence& sequence)
    : sequence_(sequence), group_(problem.group()) {
  const View& lists = problem.kv_indices;
  queries_ = clamped(sequence.q_length, 1, lists.given() ? problem.index_rows : INT32_MAX);
  heads_ = lists.head != 0 ? lists.heads_per_slice : group_;
  shape_ = best_shape(queries_, heads_);
  count_ = ceil_div(sequence.q_length, queries_) * (group_ / heads_);
  panels_ = ceil_div<int64_t>(shape_.count_in(queries_, heads_), kPanelStrips);
}

Block Cohorts::cut(int64_t kv_head, int64_t first, int64_t end) const {
  const int64_t cohort = first / panels_;
  const int64_t abreast = group_ / heads_;
  const Range queries = run_in({0, sequence_.q_length}, cohort / abreast * queries_, queries_);
  const int64_t first_strip = first % panels_ * kPanelStrips;
  const int64_t left = shape_.count_in(queries.size(), heads_) - first_strip;
  return {.sequence = sequence_,
          .kv_head = kv_head,
          .queries = queries,
          .first_head = kv_head * group_ + cohort % abreast * heads_,
          .heads = heads_,
          .shape = shape_,
          .first_panel = first,
          .first_strip = first_strip,
          .strips = static_cast<int>(clamped<int64_t>(left, 0, (end - first) * kPanelStrips))};
}

int32_t Cohorts::reach_before(const Block& block) const {
  if (count_ > 1) return INT32_MAX;
  const int32_t end = sequence_.keys_seen_by({0, block.strip(-1).queries.end}).end;
  return end < sequence_.kv_length ? end + 1 : end;  // a word may have one more key
}

Blocking::Blocking(const Problem& problem, const Team& team, int64_t panel_bytes, bool fixed)
    : problem_(problem) {
  Sequence longest;
  longest.q_length = problem.queries.longest;
  auto most = static_cast<double>(
      lesser((kBlockBytes + panel_bytes / 2) / panel_bytes, Cohorts(problem, longest).panels_in_each()));
  constexpr int kUsualThreads = 16;
  const int threads = fixed ? kUsualThreads : team.size();
  if (threads > 1) most = lesser(most, query_rows(problem) / kPanel / kTasksPerThread / threads);
  panels_ = static_cast<int>(clamped<double>(most, 1, kMostPanels));
}

int64_t Blocking::blocks_in(const Sequence& sequence) const {
  const Cohorts cohorts(problem_, sequence);
  return cohorts.count() * ceil_div<int64_t>(cohorts.panels_in_each(), panels_);
}

Block Blocking::block(const Sequence& sequence, int64_t kv_head, int64_t index) const {
  const Cohorts cohorts(problem_, sequence);
  const int64_t panels = cohorts.panels_in_each();
  const auto blocks = ceil_div<int64_t>(panels, panels_);
  const auto first_of = [&](int64_t block) {
    return block / blocks * panels + block % blocks * (panels / blocks) +
           lesser(block % blocks, panels % blocks);
  };
  const int64_t number = cohorts.count() * blocks - 1 - index;
  return cohorts.cut(kv_head, first_of(number), first_of(number + 1));
}

Numbering::Place Numbering::find(int64_t task) const {
  const int64_t sequence = std::upper_bound(firsts_, firsts_ + problem_.sequences(), task) - firsts_ - 1;
  return {sequence, task - firsts_[sequence]};
}

int64_t tasks_in_a_row(const Problem& problem, const Team& team, const Sequence& sequence, int64_t own,
                       int64_t left) {
  constexpr double kMostWork = 1 << 25;  // under a millisecond of the forward pass
  const double head_work = (sequence.q_length + kMove) * (sequence.kv_length + kMove) *
                           static_cast<double>(problem.group()) * (problem.head_dim + problem.value_dim);
  const int64_t share = lesser(own, left / kTasksPerThread / team.size());
  return greater<int64_t>(1, lesser(share, static_cast<int64_t>(kMostWork / head_work)));
}

int32_t most_keys_seen(const Problem& problem) {
  if (!problem.kv_indices.given()) return problem.keys.longest;
  return static_cast<int32_t>(
      lesser<int64_t>(problem.keys.longest, int64_t{problem.index_count} * problem.index_keys));
}

double work_in(const Problem& problem) {
  const double keys = most_keys_seen(problem);
  const double key_rows = keys * static_cast<double>(problem.sequences() * problem.kv_heads);
  const double pairs = query_rows(problem) * (keys + kMove) + key_rows * kMove;
  return pairs * (problem.head_dim + problem.value_dim);
}

}  // namespace heedful::cpu
