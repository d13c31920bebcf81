#include "cpu/blocks.h"

#include <algorithm>

namespace heedful::cpu {
namespace {

// Half of a 1 MB second-level cache. More panels make each load of K and V go further.
constexpr int64_t kBlockBytes = 512 << 10;
constexpr int kTasksPerThread = 4;

double query_rows(const Problem& problem) {
  const int64_t slots = problem.queries.offsets.given() ? problem.outer_batch : problem.sequences();
  return static_cast<double>(slots) * problem.queries.rows * static_cast<double>(problem.heads);
}

}  // namespace

Blocking::Blocking(const Problem& problem, const Team& team, int64_t panel_bytes) : group_(problem.group()) {
  auto most = static_cast<double>(
      lesser(kBlockBytes / panel_bytes, ceil_div<int64_t>(strips_in(problem.queries.longest), kPanelStrips)));
  if (team.size() > 1) most = lesser(most, query_rows(problem) / kPanel / kTasksPerThread / team.size());
  panels_ = static_cast<int>(clamped<double>(most, 1, kMostPanels));
}

int64_t Blocking::blocks_in(const Sequence& sequence) const {
  return ceil_div<int64_t>(panels_in(sequence), panels_);
}

Block Blocking::block(const Sequence& sequence, int64_t kv_head, int64_t index) const {
  const int64_t blocks = blocks_in(sequence);
  const int64_t panels = panels_in(sequence);
  const auto first_of = [&](int64_t block) {
    return block * (panels / blocks) + lesser(block, panels % blocks);
  };
  return cut(sequence, kv_head, first_of(blocks - 1 - index), first_of(blocks - index));
}

Block Blocking::cut(const Sequence& sequence, int64_t kv_head, int64_t first, int64_t end) const {
  const int64_t strips = lesser(end * kPanelStrips, strips_in(sequence.q_length)) - first * kPanelStrips;
  return {sequence, kv_head, first * kPanelStrips, static_cast<int>(strips), group_};
}

Numbering::Place Numbering::find(int64_t task) const {
  const int64_t sequence = std::upper_bound(firsts_, firsts_ + problem_.sequences(), task) - firsts_ - 1;
  return {sequence, task - firsts_[sequence]};
}

Team team_for(const Problem& problem, const Call& call) {
  // Moving a row costs about as much as meeting this many rows of the other side.
  constexpr double kMove = 16;
  const double keys = problem.keys.longest;
  const double key_rows = keys * static_cast<double>(problem.sequences() * problem.kv_heads);
  const double pairs = query_rows(problem) * (keys + kMove) + key_rows * kMove;
  return {call.context(), pairs * (problem.head_dim + problem.value_dim)};
}

}  // namespace heedful::cpu
