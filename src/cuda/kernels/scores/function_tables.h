// What users' functions read in the workspace: where their tensors lie, and a summary of a mask_mod.
#pragma once

#include "core/bounds.h"
#include "core/sequence.h"

namespace heedful::cuda {

// Summaries have an entry for each cell of this many queries or keys.
constexpr int kCellSize = 64;

// A mask_mod's values that depend on one side alone, where interval arithmetic could not follow them: their
// bounds within each cell.
struct Spans {
  View cells;
  bool is_packed = false;  // a sequence's cells then begin one later for each cell of rows before it

  template <int kCount>
  HEEDFUL_INLINE Bounds* at(BatchIndex batch, int32_t first_row, int64_t head, int32_t cell) const {
    const int64_t before = is_packed ? first_row / kCellSize : 0;
    return static_cast<Bounds*>(cells.data) + (cells.offset(batch, head) + before + cell) * kCount;
  }
};

// For a loop over them: `any` of a captured row has one for each element.
template <int kCount>
constexpr int kUnrolledSpans = kCount <= 8 ? kCount : 1;

struct FunctionTables : Captured {
  Spans spans[2];  // of the queries, and of the keys
};

// The indices that a function is called with. T is int32_t, or Bounds for a tile.
template <class T>
struct Indices {
  int32_t batch, head;
  T query, key;
  float real_query = 0, real_key = 0;  // since a conversion for each score would be slow
  float real_distance = 0;             // their difference, which the scores of a diagonal share
};

HEEDFUL_INLINE Indices<int32_t> indices_at(int64_t batch, int64_t head, int32_t query, int32_t key) {
  const auto real_query = static_cast<float>(query);
  const auto real_key = static_cast<float>(key);
  return {static_cast<int32_t>(batch), static_cast<int32_t>(head), query, key, real_query, real_key,
          real_query - real_key};
}

// For a tile within its sequence: whether MaskMod is always true, and whether it may be.
template <class MaskMod>
HEEDFUL_INLINE Bounds mask_bounds(const Captured* captured, const Sequence& s, int64_t head, Range queries,
                                  Range keys) {
  Bounds known[2][greater(greater(MaskMod::kQuerySpans, MaskMod::kKeySpans), 1)];
  const auto gather = [&]<int kSide, int kCount>(int32_t first_row, Range rows) {
    if constexpr (kCount > 0) {
      const Spans& spans = static_cast<const FunctionTables*>(captured)->spans[kSide];
      const int32_t first = rows.begin / kCellSize;
      HEEDFUL_NO_UNROLL
      for (int32_t cell = first; cell <= (rows.end - 1) / kCellSize; ++cell) {
        const Bounds* of_cell = spans.at<kCount>(s.batch, first_row, head, cell);
        HEEDFUL_UNROLL_BY(kUnrolledSpans<kCount>)
        for (int n = 0; n < kCount; ++n)
          known[kSide][n] = cell == first ? of_cell[n] : of_cell[n].with(known[kSide][n]);
      }
    }
  };
  gather.template operator()<0, MaskMod::kQuerySpans>(s.q_first_row, queries);
  gather.template operator()<1, MaskMod::kKeySpans>(s.kv_first_row, keys);
  const auto all = [](Range rows) { return Bounds{rows.begin + 0.0, rows.end - 1.0}; };
  return MaskMod::bounds(
      captured, {static_cast<int32_t>(s.batch.inner), static_cast<int32_t>(head), all(queries), all(keys)},
      known[0], known[1]);
}

}  // namespace heedful::cuda
