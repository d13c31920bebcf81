// A summary of the mask and the segments, from which a tile of any shape is found empty, partial or full.
#pragma once

#include "core/sequence.h"

namespace heedful::cuda {

constexpr int kCellSize = 64;

// What a tile holds; both bits make it partial.
constexpr uint32_t kSomeVisible = 1;
constexpr uint32_t kSomeHidden = 2;

// Of the ids of kCellSize stored rows.
struct SegmentSpan {
  int64_t lowest;  // of those not negative; above highest if there is none
  int64_t highest;
  int64_t uniform;  // all are equal and not negative
};

struct TileMap {
  View cells;  // a byte for each square of the mask, broadcast as the mask is
  View query_spans, key_spans;

  // For ranges within their sequence. It may call a tile partial that is not.
  template <class Config>
  HEEDFUL_INLINE uint32_t coverage(const Sequence& sequence, int64_t head, Range queries, Range keys) const {
    uint32_t found = kSomeVisible;
    if constexpr (Config::kMask) {
      found = 0;
      HEEDFUL_NO_UNROLL
      for (int row = queries.begin / kCellSize; row <= (queries.end - 1) / kCellSize; ++row) {
        const uint8_t* flags = cells.at<uint8_t>(sequence.batch, head, row);
        const int step = static_cast<int>(cells.column);
        HEEDFUL_NO_UNROLL
        for (int column = keys.begin / kCellSize; column <= (keys.end - 1) / kCellSize; ++column) {
          found |= flags[column * step];  // NOLINT(bugprone-implicit-widening-of-multiplication-result)
        }
      }
    }
    if constexpr (Config::kSegments) {
      const SegmentSpan q = span(query_spans, sequence.batch, sequence.q_first_row, queries);
      const SegmentSpan k = span(key_spans, sequence.batch, sequence.kv_first_row, keys);
      if (greater(q.lowest, k.lowest) > lesser(q.highest, k.highest)) return kSomeHidden;
      if (q.uniform == 0 || k.uniform == 0) found |= kSomeHidden;
    }
    return found;
  }

 private:
  HEEDFUL_INLINE static SegmentSpan span(const View& spans, BatchIndex batch, int32_t first_row, Range rows) {
    const SegmentSpan* cell = spans.at<SegmentSpan>(batch) + (first_row + rows.begin) / kCellSize;
    const SegmentSpan* last = spans.at<SegmentSpan>(batch) + (first_row + rows.end - 1) / kCellSize;
    SegmentSpan all = *cell;
    HEEDFUL_NO_UNROLL
    while (cell++ != last) {
      all = {lesser(all.lowest, cell->lowest), greater(all.highest, cell->highest),
             all.uniform & cell->uniform};
    }
    if (all.lowest != all.highest) all.uniform = 0;
    return all;
  }
};

// The sizes of the first three axes of a summary, and of its rows and columns.
struct CellCounts {
  int64_t outer, inner, heads, rows, columns;
};

struct MaskScanParams {
  Problem problem;
  View cells;
  CellCounts counts;
};

struct SegmentScanParams {
  View ids, spans;
  CellCounts counts;
  int32_t rows;
};

}  // namespace heedful::cuda
