#include "cpu/visibility.h"

#include <algorithm>

namespace heedful::cpu {

Visibility::Visibility(const Problem& problem, Call& call)
    : problem_(problem),
      segments_(problem, call),
      mask_(problem, problem.mask, problem.mask_block_rows, problem.mask_block_keys, call),
      bias_(problem, problem.bias, 1, 1, call) {}

void Visibility::summarise(const Team& team) {
  if (problem_.sequences() == 0 || problem_.queries.longest == 0 || problem_.keys.longest == 0) return;
  segments_.build(team);
  mask_.summarise(team);
  bias_.summarise(team);
}

Range Visibility::first_run(const Sequence& sequence, const Strip& strip, Range keys, Faint faint) const {
  if (!problem_.keys.segments.given() && !mask_.has_gaps() && !bias_.has_gaps())
    return keys.empty() ? Range{} : keys;
  // Each option in turn moves the beginning on, until all agree.
  for (;;) {
    const Range by_segment = segments_.first_run(sequence, strip.queries, keys);
    if (by_segment.empty()) return {};
    const Range by_mask = mask_.first_run(sequence.batch, strip, by_segment, faint);
    const Range by_all = bias_.first_run(sequence.batch, strip, by_mask, faint);
    if (!by_all.empty()) return by_all;
    keys.begin = by_mask.empty() ? by_segment.end : by_mask.end;
  }
}

bool Visibility::hides_any(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const {
  const bool all_by_position = sequence.sees_all(strip.queries, keys);
  const bool all_by_segment = segments_.all_match(sequence, strip.queries, keys);
  const bool all_by_mask = mask_.is_open(sequence.batch, strip, keys);
  if (all_by_position && all_by_segment && all_by_mask) return false;

  const int count = keys.size();
  const int rows = strip.queries.size();
  const auto lanes_before = [&](int64_t query) {
    return (1U << clamped<int64_t>(query - strip.queries.begin, 0, rows)) - 1;
  };
  std::fill_n(seen, count, lanes_before(strip.queries.end));
  // Only the keys at either end can be hidden by position.
  const auto by_position = [&](int j) {
    const int64_t key = keys.begin + j;
    seen[j] = lanes_before(key - sequence.lowest + 1) & ~lanes_before(key - sequence.highest);
    return seen[j] != lanes_before(strip.queries.end);
  };
  if (!all_by_position) {
    int first = 0;
    while (first < count && by_position(first)) ++first;
    for (int last = count - 1; last > first && by_position(last);) --last;
  }
  if (!all_by_segment) segments_.apply(sequence, strip.queries, keys, seen);
  if (strip.heads > 1) {
    uint16_t first_lanes = 0;
    strip.for_each_head([&](int64_t, int lane) { first_lanes |= 1U << lane; });
    for (int j = 0; j < count; ++j) seen[j] *= first_lanes;
  }
  if (!all_by_mask) apply_mask(sequence, strip, keys, seen);
  return true;
}

void Visibility::apply_mask(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const {
  const View& mask = problem_.mask;
  const int32_t block_rows = problem_.mask_block_rows;
  const int32_t block_keys = problem_.mask_block_keys;
  const int32_t first = keys.begin / block_keys;
  const int entries = (keys.end - 1) / block_keys + 1 - first;

  uint16_t lanes[kKeyTile] = {};  // for each entry
  strip.for_each_head([&](int64_t head, int lane) {
    for (int32_t query = strip.queries.begin; query < strip.queries.end;) {
      const int left = strip.queries.end - query;
      const int alike = mask.row == 0 ? left : lesser(left, block_rows - query % block_rows);
      const auto bits = static_cast<uint16_t>(((1U << alike) - 1) << lane);
      const uint8_t* const row =
          mask.at<const uint8_t>(sequence.batch, mask.slice(head), query / block_rows, first);
      if (mask.column == 1) {
        for (int e = 0; e < entries; ++e) lanes[e] |= row[e] != 0 ? bits : 0;
      } else {
        for (int e = 0; e < entries; ++e) lanes[e] |= row[e * mask.column] != 0 ? bits : 0;
      }
      query += alike;
      lane += alike;
    }
  });
  if (block_keys == 1) {
    for (int j = 0; j < entries; ++j) seen[j] &= lanes[j];
  } else {
    for (int j = 0; j < keys.size(); ++j) seen[j] &= lanes[(keys.begin + j) / block_keys - first];
  }
}

}  // namespace heedful::cpu
