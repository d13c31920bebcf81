// A summary of the mask, an additive bias, the segments and a mask_mod, from which a tile of any shape is
// found empty, partial or full in a few reads.
#pragma once

#include "cuda/kernels/scores/function_tables.h"

namespace heedful::cuda {

// What a tile holds. It is partial if it has both of the first two.
constexpr uint32_t kSomeVisible = 1;
constexpr uint32_t kSomeHidden = 2;  // by the mask, the segments, the lists or a mask_mod
constexpr uint32_t kSomeBias = 4;    // the bias was scanned, and is not all 0
// Of a bias's cell only: it holds the lowest finite number, which hides a key from a row that has a better.
constexpr uint32_t kSomeLowest = 8;

// From the bounds of a mask_mod.
HEEDFUL_INLINE uint32_t coverage_of(Bounds sees) {
  return (sees.high != 0 ? kSomeVisible : 0) | (sees.low == 0 ? kSomeHidden : 0);
}

HEEDFUL_INLINE Range common_part(Range a, Range b) {
  return {greater(a.begin, b.begin), lesser(a.end, b.end)};
}

// Of the ids of kCellSize stored rows, leaving out the negative ones.
struct alignas(16) SegmentSpan {
  int64_t lowest;  // above highest if there is none
  int64_t highest;
  Range matches;       // the other side's stored rows with any of these ids lie within it
  uint32_t signature;  // a hashed bit for each id
  uint32_t uniform;    // all are equal and not negative
};

struct TileMap {
  // A byte for each cell, broadcast as its source is. A mask of large blocks is its own summary. Without a
  // mask, mask_cells may be those of a mask_mod.
  View mask_cells, bias_cells;
  bool cells_are_blocks = false;
  int32_t mask_cell_rows = kCellSize;
  int32_t mask_cell_keys = kCellSize;
  // For each cell of rows: whether they all see a key whose bias outweighs the lowest number.
  View anchored;
  View query_spans, key_spans;
  const Captured* captured = nullptr;  // the problem's

  // For ranges within their sequence. It may call a tile partial that is not, as it does all under lists.
  template <class Config>
  HEEDFUL_INLINE uint32_t coverage(const Sequence& sequence, int64_t head, Range queries, Range keys) const {
    return coverage_without_lists<Config>(sequence, head, queries, keys) | (Config::kLists ? kSomeHidden : 0);
  }

  template <class Config>
  HEEDFUL_INLINE uint32_t coverage_without_lists(const Sequence& sequence, int64_t head, Range queries,
                                                 Range keys) const {
    uint32_t found = kSomeVisible;
    const auto narrow = [&](uint32_t more) { found = ((found | more) & ~kSomeVisible) | (found & more); };
    if constexpr (Config::kMask) narrow(by_mask(sequence.batch, head, queries, keys));
    if constexpr (Config::kScansBias) narrow(by_bias(sequence.batch, head, queries, keys));
    if constexpr (Config::kSegments) narrow(by_segments(sequence, queries, keys));
    if constexpr (Config::kMaskMod) {
      if ((found & kSomeVisible) == 0) return found;
      using MaskMod = typename Config::MaskMod;
      const bool is_scanned = MaskMod::kHidesBounds && !Config::kMask && mask_cells.given();
      narrow(is_scanned ? by_mask(sequence.batch, head, queries, keys)
                        : coverage_of(mask_bounds<MaskMod>(captured, sequence, head, queries, keys)));
    }
    return found;
  }

  // Bounds on the keys that `queries` can see, and on the queries that can see `keys`. Outside them
  // coverage() finds nothing visible.
  template <class Config>
  HEEDFUL_INLINE Range keys_seen_by(const Sequence& s, Range queries) const {
    const Range seen = s.keys_seen_by(queries);
    if (!Config::kSegments || seen.empty()) return seen;
    return common_part(seen, shifted(span(query_spans, s.batch, s.q_first_row, queries), s.kv_first_row));
  }
  template <class Config>
  HEEDFUL_INLINE Range queries_seeing(const Sequence& s, Range keys) const {
    const Range seeing = s.queries_seeing(keys);
    if (!Config::kSegments || seeing.empty()) return seeing;
    return common_part(seeing, shifted(span(key_spans, s.batch, s.kv_first_row, keys), s.q_first_row));
  }

 private:
  HEEDFUL_INLINE static Range cells_of(Range range, int32_t size) {
    return {range.begin / size, (range.end - 1) / size + 1};
  }

  HEEDFUL_INLINE uint32_t by_mask(BatchIndex batch, int64_t head, Range queries, Range keys) const {
    const Range rows = cells_of(queries, mask_cell_rows);
    const Range columns = cells_of(keys, mask_cell_keys);
    uint32_t found = 0;
    HEEDFUL_NO_UNROLL
    for (int row = rows.begin; row < rows.end; ++row) {
      const uint8_t* cells = mask_cells.at<uint8_t>(batch, mask_cells.slice(head), row);
      HEEDFUL_NO_UNROLL
      for (int column = columns.begin; column < columns.end; ++column) {
        const uint32_t cell = cells[column * mask_cells.column];
        found |= cells_are_blocks ? (cell != 0 ? kSomeVisible : kSomeHidden) : cell;
      }
    }
    return found;
  }

  HEEDFUL_INLINE uint32_t by_bias(BatchIndex batch, int64_t head, Range queries, Range keys) const {
    const Range rows = cells_of(queries, kCellSize);
    const Range columns = cells_of(keys, kCellSize);
    const int64_t slice = bias_cells.slice(head);
    uint32_t found = 0;
    HEEDFUL_NO_UNROLL
    for (int row = rows.begin; row < rows.end; ++row) {
      const uint8_t* cells = bias_cells.at<uint8_t>(batch, slice, row);
      uint32_t of_row = 0;
      HEEDFUL_NO_UNROLL
      for (int column = columns.begin; column < columns.end; ++column)
        of_row |= cells[column * bias_cells.column];
      const bool outweighed = anchored.given() && *anchored.at<uint8_t>(batch, slice, row) != 0;
      found |= (of_row & ~kSomeLowest) | ((of_row & kSomeLowest) != 0 && !outweighed ? kSomeVisible : 0);
    }
    return found;
  }

  HEEDFUL_INLINE uint32_t by_segments(const Sequence& s, Range queries, Range keys) const {
    const SegmentSpan q = span(query_spans, s.batch, s.q_first_row, queries);
    const SegmentSpan k = span(key_spans, s.batch, s.kv_first_row, keys);
    if (greater(q.lowest, k.lowest) > lesser(q.highest, k.highest) || (q.signature & k.signature) == 0 ||
        common_part(common_part(shifted(q, s.kv_first_row), s.keys_seen_by(queries)), keys).empty() ||
        common_part(common_part(shifted(k, s.q_first_row), s.queries_seeing(keys)), queries).empty()) {
      return kSomeHidden;
    }
    return kSomeVisible | (q.uniform == 0 || k.uniform == 0 ? kSomeHidden : 0);
  }

  HEEDFUL_INLINE static Range shifted(const SegmentSpan& span, int32_t first_row) {
    return {span.matches.begin - first_row, span.matches.end - first_row};
  }

  HEEDFUL_INLINE static SegmentSpan span(const View& spans, BatchIndex batch, int32_t first_row, Range rows) {
    const SegmentSpan* cell = spans.at<SegmentSpan>(batch) + (first_row + rows.begin) / kCellSize;
    const SegmentSpan* last = spans.at<SegmentSpan>(batch) + (first_row + rows.end - 1) / kCellSize;
    SegmentSpan all = *cell;
    HEEDFUL_NO_UNROLL
    while (cell++ != last) {
      all = {lesser(all.lowest, cell->lowest),
             greater(all.highest, cell->highest),
             {lesser(all.matches.begin, cell->matches.begin), greater(all.matches.end, cell->matches.end)},
             all.signature | cell->signature,
             all.uniform & cell->uniform};
    }
    if (all.lowest != all.highest) all.uniform = 0;
    return all;
  }
};

}  // namespace heedful::cuda
