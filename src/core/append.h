// A validated append to a cache, and where each of its rows goes. The CPU and the GPU share this.
#pragma once

#include "core/fp8.h"
#include "core/sequence.h"

namespace heedful {

// The rows of q, k or v in all sequences, numbered from 0 to `count`.
struct NewRows {
  View from, to;   // `to` is the rotated q, or a cache
  View offsets;    // if they are packed
  Fp8Scale scale;  // divides what goes into an fp8 cache
  int64_t count = 0;
  int64_t per_sequence = 0;  // if they are not
  int32_t heads = 0;
  int32_t columns = 0;
};

// A cache without a page table has one page for each sequence.
struct Append {
  NewRows q, k, v;
  View lengths, new_lengths, page_table;
  View cos, sin, rotary_starts;
  int64_t sequences = 0;
  int64_t pool_pages = 0;
  int64_t page_size = 0;
  int64_t capacity = 0;   // keys of one sequence
  int64_t positions = 0;  // rows of cos and sin
  int32_t pairs = 0;      // their columns
  bool interleaved = false;
  bool queries_advance = false;
};

// One sequence's rows among NewRows. On the GPU nothing has checked the offsets, so they are clamped.
struct RowSpan {
  int64_t first = 0;
  int64_t count = 0;
};

HEEDFUL_INLINE int64_t entry_of(const View& view, int64_t sequence) {
  return view.integer(sequence * view.inner);
}

HEEDFUL_INLINE RowSpan span_of(const NewRows& rows, int64_t sequence) {
  if (!rows.offsets.given()) return {sequence * rows.per_sequence, rows.per_sequence};
  const int64_t first = clamped<int64_t>(entry_of(rows.offsets, sequence), 0, rows.count);
  return {first, clamped(entry_of(rows.offsets, sequence + 1), first, rows.count) - first};
}

// The last sequence that begins at or before a row.
HEEDFUL_INLINE int64_t sequence_at(const NewRows& rows, int64_t sequences, int64_t row) {
  if (!rows.offsets.given()) return row / rows.per_sequence;
  return last_that(sequences, [&](int64_t n) { return entry_of(rows.offsets, n) <= row; });
}

struct AppendedSequence {
  int64_t index = 0;
  int64_t cached = 0;  // keys before the append
  int64_t added = 0;
  int64_t rotary_start = 0;
  int64_t rotary_count = 0;  // the positions that it needs
  bool has_room = false;
  bool has_positions = false;

  HEEDFUL_INLINE AppendedSequence(const Append& append, int64_t sequence)
      : index(sequence),
        cached(entry_of(append.lengths, sequence)),
        added(span_of(append.k, sequence).count),
        rotary_start(append.rotary_starts.given() ? entry_of(append.rotary_starts, sequence) : cached),
        has_room(cached >= 0 && cached <= append.capacity - added) {
    const int64_t queries = span_of(append.q, sequence).count;
    rotary_count = greater(added, append.queries_advance ? queries : lesser<int64_t>(queries, 1));
    has_positions = append.pairs == 0 || rotary_count == 0 ||
                    (rotary_start >= 0 && rotary_start <= append.positions - rotary_count);
  }

  HEEDFUL_INLINE bool fits() const { return has_room && has_positions; }

  // One that does not fit is full, so that its queries see a key, and their NaN reaches the output.
  HEEDFUL_INLINE int64_t new_length(const Append& append) const {
    return fits() ? cached + added : append.capacity;
  }

  // The page of the pool for its `key`th new key, unchecked.
  HEEDFUL_INLINE int64_t page_of(const Append& append, int64_t key) const {
    if (!append.page_table.given()) return index;
    const int64_t column = (cached + key) / append.page_size;
    return append.page_table.integer(append.page_table.offset({0, index}, 0, 0, column));
  }
};

HEEDFUL_INLINE bool is_in_pool(const Append& append, int64_t page) {
  return page >= 0 && page < append.pool_pages;
}

enum class RowFate : uint8_t { kSkipped, kCopied, kRotated, kPoisoned };

// Offsets are those of head 0, in elements.
struct RowMove {
  RowFate fate = RowFate::kSkipped;
  int64_t from = 0;
  int64_t to = 0;
  int64_t position = 0;
  int64_t sequence = 0;  // of a key or value, for its scale
};

// A row that belongs to no sequence is copied. One whose key was not stored becomes NaN.
HEEDFUL_INLINE RowMove query_move(const Append& append, int64_t row) {
  const NewRows& q = append.q;
  const AppendedSequence sequence(append, sequence_at(q, append.sequences, row));
  const RowSpan span = span_of(q, sequence.index);
  const int64_t place = row - span.first;
  const int64_t stored = q.offsets.given() ? row : place;
  RowMove move{RowFate::kCopied, q.from.offset({0, sequence.index}, 0, stored),
               q.to.offset({0, sequence.index}, 0, stored)};
  if (place < 0 || place >= span.count) return move;
  const int64_t own_key = greater<int64_t>(place + sequence.added - span.count, 0);
  if (!sequence.fits() || (sequence.added > 0 && !is_in_pool(append, sequence.page_of(append, own_key)))) {
    move.fate = RowFate::kPoisoned;
  } else if (append.pairs > 0) {
    move.fate = RowFate::kRotated;
    move.position = sequence.rotary_start + (append.queries_advance ? place : 0);
  }
  return move;
}

// For k or v.
HEEDFUL_INLINE RowMove cache_move(const Append& append, const NewRows& rows, int64_t row, bool is_key) {
  const AppendedSequence sequence(append, sequence_at(rows, append.sequences, row));
  const int64_t place = row - span_of(rows, sequence.index).first;
  if (place < 0 || place >= sequence.added || !sequence.fits()) return {};
  const int64_t page = sequence.page_of(append, place);
  if (!is_in_pool(append, page)) return {};
  return {is_key && append.pairs > 0 ? RowFate::kRotated : RowFate::kCopied,
          rows.from.offset({0, sequence.index}, 0, rows.offsets.given() ? row : place),
          rows.to.offset({0, page}, 0, (sequence.cached + place) % append.page_size),
          sequence.rotary_start + place, sequence.index};
}

// A rotated feature is x[column] cos[pair] + sign x[partner] sin[pair].
struct RotaryPlace {
  int32_t pair;
  int32_t partner;
  int32_t sign;
};

// For column < 2 pairs.
HEEDFUL_INLINE RotaryPlace rotary_place(const Append& append, int32_t column) {
  if (append.interleaved) return {column / 2, column ^ 1, column % 2 == 0 ? -1 : 1};
  if (column < append.pairs) return {column, column + append.pairs, -1};
  return {column - append.pairs, column - append.pairs, 1};
}

}  // namespace heedful
