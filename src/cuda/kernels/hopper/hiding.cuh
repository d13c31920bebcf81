// Hides the scores of a step that a warp must not see. Queries past their length are left visible: they are
// zeros, with results that are not stored and gradients of zero.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"

namespace heedful::cuda::hopper {

template <class Config, bool kKeyRows, int kCount>
class Hiding {
 public:
  // It needs no score, so it can overlap the product.
  HEEDFUL_DEVICE void read_tables(uint32_t flags, const Place<kKeyRows>& place) {
    if (kIsSparse<Config> && (flags & kPartial) != 0) tables_.template find_by_tables<Config>(place);
  }

  // For a warp whose rows begin at `first_row` of the tile. `flags` are the step's.
  HEEDFUL_DEVICE void hide(float (&scores)[kCount], const Step& step, uint32_t flags, int first_row) const {
    if (kIsSparse<Config> && (flags & kPartial) != 0) tables_.hide(scores);
    if ((flags & kOnEdge) == 0) return;
    const Diagonals seen = step.diagonals();
    const int begin = first_row + (kKeyRows ? -seen.highest : seen.lowest);
    const int end = first_row + (kKeyRows ? -seen.lowest : seen.highest) + 1;
    // The columns that all the warp's rows from `row` to `last_row` see.
    const auto seen_by = [&](int row, int last_row) -> Range {
      if constexpr (kKeyRows) return {begin + last_row, first_row + last_row < step.keys() ? end + row : 0};
      return {begin + last_row, lesser(end + row, step.keys())};
    };
    hide_outside(scores, seen_by(0, 15),
                 {seen_by(lane_row(0), lane_row(0)), seen_by(lane_row(1), lane_row(1))});
  }

 private:
  // An edge mostly cuts off few of a warp's columns, so they are visited from each side, 16 at a time, until
  // all rows see the rest.
  HEEDFUL_DEVICE static void hide_outside(float (&scores)[kCount], Range of_all, const Range (&of_row)[2]) {
    HEEDFUL_UNROLL
    for (int first = kCount - 8; first >= 0; first -= 8) {
      if (2 * first + 16 <= of_all.end) break;
      HEEDFUL_UNROLL
      for (int i = first; i < first + 8; ++i) {
        if (column_of(i) >= of_row[half_of(i)].end - lane_column()) scores[i] = -infinity();
      }
    }
    HEEDFUL_UNROLL
    for (int first = 0; first < kCount; first += 8) {
      if (2 * first >= of_all.begin) break;
      HEEDFUL_UNROLL
      for (int i = first; i < first + 8; ++i) {
        if (column_of(i) < of_row[half_of(i)].begin - lane_column()) scores[i] = -infinity();
      }
    }
  }

  Visibility<kCount> tables_;
};

}  // namespace heedful::cuda::hopper
