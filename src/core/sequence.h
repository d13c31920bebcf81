// Which keys a query sees by position: lengths, packing, the diagonal and the window.
#pragma once

#include "core/problem.h"

namespace heedful {

// [begin, end); empty if end <= begin.
struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  HEEDFUL_INLINE bool empty() const { return end <= begin; }
  HEEDFUL_INLINE int32_t size() const { return empty() ? 0 : end - begin; }
};

// `count` rows from `first`, as far as they are below `length`.
HEEDFUL_INLINE Range rows_below(int32_t first, int count, int32_t length) {
  return {first, first + lesser(count, length - first)};
}

// The last n below `count` for which holds(n), where it holds up to some point; else 0.
template <class Index, class Holds>
HEEDFUL_INLINE Index last_that(Index count, Holds holds) {
  Index last = 0;
  HEEDFUL_NO_UNROLL
  while (count - last > 1) {
    const Index middle = last + (count - last) / 2;
    const bool held = holds(middle);
    last = held ? middle : last;
    count = held ? count : middle;
  }
  return last;
}

// One sequence. Query i and key j count from its first row, left padding included.
struct Sequence {
  BatchIndex batch;
  int64_t diagonal = 0;
  int32_t q_first_row = 0;  // where it begins in packed tensors; else 0
  int32_t kv_first_row = 0;
  int32_t q_length = 0;
  int32_t kv_start = 0;  // keys [kv_start, kv_length) are used
  int32_t kv_length = 0;
  int32_t lowest = 0;  // the window keeps lowest <= j - i <= highest
  int32_t highest = 0;

  // The keys that any of `queries` sees; exact for one query.
  HEEDFUL_INLINE Range keys_seen_by(Range queries) const {
    const int32_t end = lesser(queries.end, q_length);
    if (end <= queries.begin) return {};
    return {shifted(queries.begin, lowest, kv_start, kv_length), shifted(end, highest, kv_start, kv_length)};
  }

  // The queries that see any of `keys`; exact for one key.
  HEEDFUL_INLINE Range queries_seeing(Range keys) const {
    const int32_t begin = greater(keys.begin, kv_start);
    const int32_t end = lesser(keys.end, kv_length);
    if (end <= begin) return {};
    return {shifted(begin, -highest, 0, q_length), shifted(end, -lowest, 0, q_length)};
  }

  // Whether all of `keys` are used and seen by all of `queries`, which must be used.
  HEEDFUL_INLINE bool sees_all(Range queries, Range keys) const {
    return keys.begin >= kv_start && keys.end <= kv_length && keys.begin - (queries.end - 1) >= lowest &&
           (keys.end - 1) - queries.begin <= highest;
  }

 private:
  HEEDFUL_INLINE static int32_t shifted(int32_t x, int32_t by, int32_t low, int32_t high) {
    return static_cast<int32_t>(clamped<int64_t>(int64_t{x} + by, low, high));
  }
};

// The rows that a sequence may use. On the GPU nothing has checked the offsets, so they are clamped.
HEEDFUL_INLINE Range slot_of(const Side& side, BatchIndex batch) {
  if (!side.offsets.given()) return {0, side.rows};
  const int64_t entry = side.offsets.offset(batch);
  const int64_t begin = clamped<int64_t>(side.offsets.integer(entry), 0, side.rows);
  const int64_t end = clamped<int64_t>(side.offsets.integer(entry + side.offsets.inner), begin, side.rows);
  return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
}

HEEDFUL_INLINE int32_t clamped_entry(const View& view, BatchIndex batch, int32_t most, int32_t otherwise) {
  if (!view.given()) return otherwise;
  return static_cast<int32_t>(clamped<int64_t>(view.integer(view.offset(batch)), 0, most));
}

HEEDFUL_INLINE Sequence sequence_in(const Problem& problem, BatchIndex batch, Range q_slot, Range kv_slot) {
  Sequence s;
  s.batch = batch;
  s.q_first_row = q_slot.begin;
  s.kv_first_row = kv_slot.begin;
  const int32_t q_room = lesser(q_slot.size(), problem.queries.longest);
  const int32_t kv_room = lesser(kv_slot.size(), problem.keys.longest);
  s.q_length = clamped_entry(problem.queries.lengths, batch, q_room, q_room);
  s.kv_length = clamped_entry(problem.keys.lengths, batch, kv_room, kv_room);
  s.kv_start = clamped_entry(problem.kv_starts, batch, s.kv_length, 0);

  s.diagonal = problem.bottom_right ? s.kv_length - s.q_length : problem.diagonal;
  if (problem.diagonals.given()) s.diagonal = clamped(problem.diagonals.at(batch), -kFarthest, kFarthest);
  const int64_t lookback = problem.lookback.given() ? problem.lookback.at(batch) : -1;
  const int64_t left = lookback < 0 ? problem.window_left : lesser(lookback, problem.window_left);
  s.lowest = static_cast<int32_t>(clamped<int64_t>(s.diagonal - left, -s.q_length, s.kv_length));
  s.highest =
      static_cast<int32_t>(clamped<int64_t>(s.diagonal + problem.window_right, -s.q_length, s.kv_length));
  return s;
}

HEEDFUL_INLINE Sequence sequence_of(const Problem& problem, BatchIndex batch) {
  return sequence_in(problem, batch, slot_of(problem.queries, batch), slot_of(problem.keys, batch));
}

// For the host's estimates, which cannot read the device's tensors.
HEEDFUL_INLINE Sequence sequence_of_lengths(Problem problem, int32_t queries, int32_t keys) {
  problem.queries.lengths = problem.keys.lengths = problem.kv_starts = {};
  problem.bottom_right |= problem.diagonals.given();  // as in a cache that is mostly full
  problem.diagonals = problem.lookback = {};
  return sequence_in(problem, {}, {0, queries}, {0, keys});
}

// The page of the pool that holds a sequence's `page`th page, clamped into the pool.
HEEDFUL_INLINE int64_t pool_page(const Problem& problem, BatchIndex batch, int64_t page) {
  const int64_t entry = problem.page_table.integer(problem.page_table.offset(batch, 0, 0, page));
  return clamped<int64_t>(entry, 0, problem.pool_pages - 1);
}

// In a packed tensor a row belongs to the last sequence that begins at or before it, if to any. `line` is the
// row's batch index in the tensor.
HEEDFUL_INLINE BatchIndex batch_around(const Problem& problem, const Side& side, BatchIndex line,
                                       int32_t row) {
  if (!side.offsets.given()) return line;
  return {line.outer, last_that(problem.inner_batch, [&](int64_t inner) {
            return side.offsets.integer(side.offsets.offset({line.outer, inner})) <= row;
          })};
}

}  // namespace heedful
