// Hides the scores of a step that a warp must not see. Queries past their length are left visible: they are
// zeros, with results that are not stored and gradients of zero.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"

namespace heedful::cuda::hopper {

// For a step of gathered keys.
template <int kCount>
HEEDFUL_DEVICE void mask_absent_keys(float (&scores)[kCount], const Step& step) {
  const uint32_t present = step.present() >> lane_column();
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) scores[i] = (present >> column_of(i) & 1) != 0 ? scores[i] : -infinity();
}

// An edge mostly cuts off few of a warp's columns, so they are visited from each side, 16 at a time, until
// all rows see the rest.
template <int kCount>
HEEDFUL_DEVICE void mask_outside(float (&scores)[kCount], Range of_all, const Range (&of_row)[2]) {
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

// With kOneQuery the rows are heads of the same query.
template <class Config, bool kKeyRows, int kCount, bool kOneQuery = false>
class Masking {
 public:
  // For each step of a kernel with TileBits, as early as may be: nothing waits for the load before mask().
  // The warp's rows begin `first_row` after the tile's first.
  HEEDFUL_DEVICE void load_bits(const TileBits& bits, const Step& step, int first_row) {
    if constexpr (kHasTileBits<Config>) {
      if (has_bits(step.flags()))
        tables_ = *bits.at<Bits, TileBits::fragments(tiling())>(step.slot(), first_row / kWarpRows, lane());
    }
  }

  // It needs no score, so it can overlap the product. `flags` are the step's, and `half` is the warp's.
  HEEDFUL_DEVICE void read_tables(uint32_t flags, int half, const Place<kKeyRows>& place) {
    if (!needs_tables(flags, half) || has_bits(flags)) return;
    Visibility<kCount> found;
    if (kHasTables<Config> && (flags & kPartial << half) != 0) found.template find_by_tables<Config>(place);
    tables_ = found.bits();
  }

  // Whether there is anything to do. One branch around it all keeps the usual step as short as a dense one.
  HEEDFUL_DEVICE static bool hides_some(uint32_t flags, int half) {
    return (flags & (kOnEdge | (kIsSparse<Config> ? (kIdle | kPartial) << half : 0))) != 0;
  }

  HEEDFUL_DEVICE static bool has_bits(uint32_t flags) {
    return kHasTileBits<Config> && (flags & kHasBits) != 0;
  }

  HEEDFUL_DEVICE static bool needs_tables(uint32_t flags, int half) {
    return kIsSparse<Config> && (flags & (kIdle | kPartial) << half) != 0;
  }

  HEEDFUL_DEVICE void mask(float (&scores)[kCount], const Step& step, uint32_t flags, int half,
                           int first_row) const {
    if (!hides_some(flags, half)) return;
    if (needs_tables(flags, half) || has_bits(flags)) tables_.mask(scores);
    if ((flags & kOnEdge) == 0 || has_bits(flags)) return;
    const Diagonals seen = step.diagonals();
    const int begin = first_row + (kKeyRows ? -seen.highest : seen.lowest);
    const int end = first_row + (kKeyRows ? -seen.lowest : seen.highest) + 1;
    // The columns that all the warp's rows from `row` to `last_row` see.
    const auto seen_by = [&](int row, int last_row) -> Range {
      if constexpr (kKeyRows) return {begin + last_row, first_row + last_row < step.keys() ? end + row : 0};
      if constexpr (kOneQuery) return {begin, lesser(end, step.keys())};
      return {begin + last_row, lesser(end + row, step.keys())};
    };
    mask_outside(scores, seen_by(0, 15),
                 {seen_by(lane_row(0), lane_row(0)), seen_by(lane_row(1), lane_row(1))});
  }

 private:
  using Bits = VisibleBits<kCount>;

  HEEDFUL_DEVICE static constexpr Tiling tiling() {
    if constexpr (kKeyRows) {
      return {Config::kQueryTile, Config::kKeyTile, true};
    } else {
      return Tiling::of<Config>(false);
    }
  }

  Bits tables_;
};

}  // namespace heedful::cuda::hopper
