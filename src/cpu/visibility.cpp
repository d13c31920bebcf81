#include "cpu/visibility.h"

#include "cpu/rows.h"

namespace heedful::cpu {
namespace {

// The flags of a cell of the mask.
constexpr uint8_t kSomeTrue = 1;
constexpr uint8_t kSomeFalse = 2;

IdSpan ids_of(const View& segments, BatchIndex batch, int64_t first_row, Range rows) {
  IdSpan span{std::numeric_limits<int64_t>::max(), std::numeric_limits<int64_t>::min()};
  for (int32_t row = rows.begin; row < rows.end; ++row) {
    const int64_t id = segments.integer(segments.offset(batch, 0, first_row + row));
    span = {lesser(span.low, id), greater(span.high, id)};
  }
  return span;
}

// Key j lies in cell (shift + j) / span.
struct Cells {
  int64_t first, last, shift, span;

  Cells(Range keys, int64_t shift, int64_t span)
      : first((shift + keys.begin) / span), last((shift + keys.end - 1) / span), shift(shift), span(span) {}

  template <class Test>
  bool all(Test test) const {
    for (int64_t cell = first; cell <= last; ++cell) {
      if (!test(cell)) return false;
    }
    return true;
  }

  template <class Test>
  Range trim(Range keys, Test hidden) {
    while (first <= last && hidden(first)) ++first;
    while (first < last && hidden(last)) --last;
    return run_in(keys, first * span - shift, (last + 1 - first) * span);
  }
};

// Eight bools at a time.
uint8_t flags_of(const uint8_t* entries, int64_t stride, int64_t count) {
  constexpr uint64_t kOnes = 0x0101010101010101;
  uint64_t some_true = 0;
  uint64_t some_false = 0;
  int64_t i = 0;
  for (; stride == 1 && i + 8 <= count; i += 8) {
    uint64_t bytes = 0;
    std::memcpy(&bytes, entries + i, sizeof bytes);
    some_true |= bytes;
    some_false |= (bytes - kOnes) & ~bytes & kOnes << 7;
  }
  for (; i < count; ++i) (entries[i * stride] != 0 ? some_true : some_false) = 1;
  return (some_true != 0 ? kSomeTrue : 0) | (some_false != 0 ? kSomeFalse : 0);
}

}  // namespace

Visibility::Axis::Axis(int64_t stride, int32_t positions, int32_t block, int cell_positions) {
  if (stride == 0) return;
  entries = ceil_div(positions, block);
  per_cell = greater(1, cell_positions / block);
  span = per_cell * block;
  cells = ceil_div(entries, per_cell);
}

Visibility::Visibility(const Problem& problem, Call& call)
    : problem_(problem),
      mask_rows_(problem.mask.row, problem.queries.longest, problem.mask_block_rows, kStrip),
      mask_keys_(problem.mask.column, problem.keys.longest, problem.mask_block_keys, kCellKeys),
      mask_extent_(own_extent(problem, problem.mask, mask_rows_.cells)),
      id_extent_(own_extent(problem, problem.keys.segments, ceil_div(problem.keys.rows, kCellKeys))) {
  if (problem.mask.given()) flags_ = take_view<uint8_t>(call, DType::kBool, mask_extent_, mask_keys_.cells);
  if (problem.keys.segments.given()) key_ids_ = call.take<IdSpan>(id_extent_.total_rows());
}

void Visibility::summarise(const Team& team) const {
  constexpr int kCellsPerRun = 256;
  if (problem_.sequences() == 0 || problem_.queries.longest == 0 || problem_.keys.longest == 0) return;
  if (problem_.mask.given()) {
    const int64_t step = ceil_div<int64_t>(kCellsPerRun, mask_keys_.cells);
    team.for_each_run(mask_extent_, step, [&](int, BatchIndex batch, int64_t head, Range cell_rows) {
      for (int32_t row = cell_rows.begin; row < cell_rows.end; ++row) summarise_mask(batch, head, row);
    });
  }
  if (problem_.keys.segments.given()) {
    team.for_each_run(id_extent_, kCellsPerRun, [&](int, BatchIndex batch, int64_t, Range cells) {
      for (int64_t cell = cells.begin; cell < cells.end; ++cell) {
        const Range rows = run_in({0, problem_.keys.rows}, cell * kCellKeys, kCellKeys);
        key_ids(batch)[cell] = ids_of(problem_.keys.segments, batch, 0, rows);
      }
    });
  }
}

void Visibility::summarise_mask(BatchIndex batch, int64_t head, int64_t cell_row) const {
  const View& mask = problem_.mask;
  const Axis keys = mask_keys_;
  uint8_t* const flags = flags_.at<uint8_t>(batch, head, cell_row);
  std::memset(flags, 0, keys.cells);
  const int64_t end = lesser((cell_row + 1) * mask_rows_.per_cell, mask_rows_.entries);
  const int64_t stride = mask.column;
  // A constant size lets the compiler unroll the common case.
  const int64_t common = stride == 1 && keys.per_cell == kCellKeys ? keys.entries / kCellKeys : 0;
  for (int64_t row = cell_row * mask_rows_.per_cell; row < end; ++row) {
    const uint8_t* const entries = mask.at<const uint8_t>(batch, head, row);
    for (int64_t cell = 0; cell < common; ++cell)
      flags[cell] |= flags_of(entries + cell * kCellKeys, 1, kCellKeys);
    for (int64_t cell = common; cell < keys.cells; ++cell) {
      const int64_t first = cell * keys.per_cell;
      flags[cell] |= flags_of(entries + first * stride, stride, lesser(keys.per_cell, keys.entries - first));
    }
  }
}

auto Visibility::mask_flags(const Sequence& sequence, const Strip& strip) const {
  const Cells rows(strip.queries, 0, mask_rows_.span);
  const uint8_t* const first = flags_.at<const uint8_t>(sequence.batch, strip.head, rows.first);
  return [first, count = rows.last + 1 - rows.first, pitch = flags_.row](int64_t cell) {
    uint8_t flags = first[cell];
    for (int64_t row = 1; row < count; ++row) flags |= first[row * pitch + cell];
    return flags;
  };
}

IdSpan* Visibility::key_ids(BatchIndex batch) const {
  const int64_t outer = id_extent_.outer > 1 ? batch.outer : 0;
  const int64_t inner = id_extent_.inner > 1 ? batch.inner : 0;
  return key_ids_ + (outer * id_extent_.inner + inner) * id_extent_.rows;
}

Strip Visibility::strip(const Sequence& sequence, int64_t head, Range queries) const {
  Strip strip{head, queries, sequence.keys_seen_by(queries), {}};
  if (problem_.queries.segments.given()) {
    strip.ids = ids_of(problem_.queries.segments, sequence.batch, sequence.q_first_row, queries);
  }
  strip.keys = trimmed(sequence, strip, strip.keys);
  return strip;
}

Range Visibility::trimmed(const Sequence& sequence, const Strip& strip, Range keys) const {
  keys = intersection(keys, strip.keys);
  if (problem_.keys.segments.given() && !keys.empty()) {
    const IdSpan* const ids = key_ids(sequence.batch);
    const int64_t low = greater<int64_t>(strip.ids.low, 0);
    if (strip.ids.high < low) return {};
    keys = Cells(keys, sequence.kv_first_row, kCellKeys).trim(keys, [&](int64_t cell) {
      return ids[cell].high < low || ids[cell].low > strip.ids.high;
    });
  }
  if (problem_.mask.given() && !keys.empty()) {
    const auto flags = mask_flags(sequence, strip);
    keys =
        Cells(keys, 0, mask_keys_.span).trim(keys, [&](int64_t cell) { return flags(cell) == kSomeFalse; });
  }
  return keys;
}

bool Visibility::segments_match(const Sequence& sequence, const Strip& strip, Range keys) const {
  if (!problem_.keys.segments.given()) return true;
  const IdSpan* const ids = key_ids(sequence.batch);
  const int64_t id = strip.ids.low;
  return id >= 0 && id == strip.ids.high &&
         Cells(keys, sequence.kv_first_row, kCellKeys).all([&](int64_t cell) {
           return ids[cell].low == id && ids[cell].high == id;
         });
}

bool Visibility::mask_is_full(const Sequence& sequence, const Strip& strip, Range keys) const {
  if (!problem_.mask.given()) return true;
  const auto flags = mask_flags(sequence, strip);
  return Cells(keys, 0, mask_keys_.span).all([&](int64_t cell) { return flags(cell) == kSomeTrue; });
}

bool Visibility::hides_any(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const {
  const bool all_by_position = sequence.sees_all(strip.queries, keys);
  const bool all_by_segment = segments_match(sequence, strip, keys);
  const bool all_by_mask = mask_is_full(sequence, strip, keys);
  if (all_by_position && all_by_segment && all_by_mask) return false;

  const int count = keys.size();
  const auto lanes_before = [&](int64_t query) {
    return (1U << clamped<int64_t>(query - strip.queries.begin, 0, kStrip)) - 1;
  };
  if (all_by_position) {
    for (int j = 0; j < count; ++j) seen[j] = 0xffff;
  } else {
    for (int j = 0; j < count; ++j) {
      const int64_t key = keys.begin + j;
      const uint32_t lanes = lanes_before(key - sequence.lowest + 1) & ~lanes_before(key - sequence.highest);
      seen[j] = key < sequence.kv_start ? 0 : lanes;
    }
  }
  if (!all_by_segment) apply_segments(sequence, strip, keys, seen);
  if (!all_by_mask) apply_mask(sequence, strip, keys, seen);
  return true;
}

void Visibility::apply_segments(const Sequence& sequence, const Strip& strip, Range keys,
                                uint16_t* seen) const {
  const auto id_of = [&](const View& segments, int64_t row) {
    return segments.integer(segments.offset(sequence.batch, 0, row));
  };
  int64_t query_ids[kStrip];
  for (int i = 0; i < strip.queries.size(); ++i) {
    query_ids[i] = id_of(problem_.queries.segments, sequence.q_first_row + strip.queries.begin + i);
  }
  // Ids come in runs, so the last answer usually holds.
  int64_t last_id = -1;
  uint32_t lanes = 0;
  for (int j = 0; j < keys.size(); ++j) {
    const int64_t id = id_of(problem_.keys.segments, sequence.kv_first_row + keys.begin + j);
    if (id != last_id) {
      last_id = id;
      lanes = 0;
      for (int i = 0; id >= 0 && i < strip.queries.size(); ++i) lanes |= (query_ids[i] == id ? 1U : 0U) << i;
    }
    seen[j] &= lanes;
  }
}

void Visibility::apply_mask(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const {
  const View& mask = problem_.mask;
  const int32_t block_rows = problem_.mask_block_rows;
  const int32_t block_keys = problem_.mask_block_keys;
  const Cells columns(keys, 0, block_keys);
  const auto entries = static_cast<int>(columns.last + 1 - columns.first);

  uint16_t lanes[kKeyTile] = {};  // for each entry
  for (int i = 0; i < strip.queries.size();) {
    const int32_t query = strip.queries.begin + i;
    const int alike = mask.row == 0 ? kStrip : lesser(kStrip, block_rows - query % block_rows);
    const auto bits = static_cast<uint16_t>(((1U << alike) - 1) << i);
    const uint8_t* const row =
        mask.at<const uint8_t>(sequence.batch, strip.head, query / block_rows, columns.first);
    if (mask.column == 1) {
      for (int e = 0; e < entries; ++e) lanes[e] |= row[e] != 0 ? bits : 0;
    } else {
      for (int e = 0; e < entries; ++e) lanes[e] |= row[e * mask.column] != 0 ? bits : 0;
    }
    i += alike;
  }
  if (block_keys == 1) {
    for (int j = 0; j < entries; ++j) seen[j] &= lanes[j];
  } else {
    for (int j = 0; j < keys.size(); ++j) seen[j] &= lanes[(keys.begin + j) / block_keys - columns.first];
  }
}

}  // namespace heedful::cpu
