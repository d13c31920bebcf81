// Hides the scores of a tile that is not wholly visible: by position, by mask and by segment.
#pragma once

#include "cuda/kernels/scores/mask_bits.cuh"
#include "cuda/kernels/scores/place.cuh"

namespace heedful::cuda {

// Sequence's rule in small numbers: from a corner, a query sees a key if lowest <= key - query <= highest.
struct Diagonals {
  int lowest, highest;
};

HEEDFUL_DEVICE Diagonals diagonals_at(const Sequence& sequence, int32_t query, int32_t key) {
  const auto from_corner = [&](int32_t limit) {
    return static_cast<int>(clamped<int64_t>(int64_t{query - key} + limit, -1024, 1024));
  };
  return {from_corner(sequence.lowest), from_corner(sequence.highest)};
}

// One bit for each element of a fragment. Finding them needs no score, so it can overlap the product.
template <int kCount>
class Visibility {
 public:
  template <class Config, bool kKeyRows>
  HEEDFUL_DEVICE void find(const Place<kKeyRows>& place, bool read_tables = true) {
    const Sequence& s = place.sequence;
    by_position<kKeyRows>(diagonals_at(s, place.first_query, place.first_key),
                          {0, s.q_length - place.first_query},
                          {s.kv_start - place.first_key, s.kv_length - place.first_key});
    if (read_tables) by_tables<Config>(place);
  }

  // By the mask and the segments alone.
  template <class Config, bool kKeyRows>
  HEEDFUL_DEVICE void find_by_tables(const Place<kKeyRows>& place) {
    HEEDFUL_UNROLL
    for (int word = 0; word < kWords; ++word) bits_[0][word] = bits_[1][word] = ~0U;
    by_tables<Config>(place);
  }

  HEEDFUL_DEVICE void hide(float (&scores)[kCount], float as = -infinity()) const {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((bits_[half_of(i)][bit_of(i) / 32] & (1U << bit_of(i) % 32)) == 0) scores[i] = as;
    }
  }

 private:
  static constexpr int kWords = ceil_div(kCount, 64);

  HEEDFUL_DEVICE static constexpr int bit_of(int i) { return 2 * (i / 4) + i % 2; }

  // The bits, in one word, of this thread's columns before `column`.
  HEEDFUL_DEVICE static uint32_t before(int column, int word) {
    const int own = greater(column - lane_column(), 0);
    const int count = 2 * (own >> 3) + lesser(own & 7, 2) - 32 * word;
    return count >= 32 ? ~0U : (1U << greater(count, 0)) - 1;
  }

  // The diagonals, and the ranges in use, count from the fragment's corner.
  template <bool kKeyRows>
  HEEDFUL_DEVICE void by_position(Diagonals seen, Range queries, Range keys) {
    const Range rows = kKeyRows ? keys : queries;
    const Range columns = kKeyRows ? queries : keys;
    if constexpr (kKeyRows) seen = {-seen.highest, -seen.lowest};
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(half);
      const int begin = greater(row + seen.lowest, columns.begin);
      const int end =
          row >= rows.begin && row < rows.end ? clamped(columns.end, 0, row + seen.highest + 1) : 0;
      HEEDFUL_UNROLL
      for (int word = 0; word < kWords; ++word) bits_[half][word] = before(end, word) & ~before(begin, word);
    }
  }

  template <class Config, bool kKeyRows>
  HEEDFUL_DEVICE void by_tables(const Place<kKeyRows>& place) {
    if constexpr (Config::kMask) by_mask(place);
    if constexpr (Config::kSegments) by_segment(place);
  }

  HEEDFUL_DEVICE void keep_if(int i, bool visible) {
    if (!visible) bits_[half_of(i)][bit_of(i) / 32] &= ~(1U << bit_of(i) % 32);
  }

  template <bool kKeyRows>
  HEEDFUL_DEVICE void by_mask(const Place<kKeyRows>& place) {
    const auto sixteen = [&](int query, int key) {
      return mask_bits(place.problem, place.sequence.batch, place.head, place.query(query),
                       place.first_key + key, place.sequence.kv_length);
    };
    if constexpr (kKeyRows) {
      ColumnValues<uint32_t, kCount>([&](int query) {
        return sixteen(query, 0);
      }).for_each([&](int i, uint32_t keys) { keep_if(i, (keys >> lane_row(half_of(i)) & 1) != 0); });
    } else {
      // Each lane of a row reads every fourth run of 16 keys, for both of its rows.
      constexpr int kRuns = kCount / 8;
      uint32_t held[ceil_div(kRuns, 4)];
      HEEDFUL_UNROLL
      for (int n = 0; n < ceil_div(kRuns, 4); ++n) {
        const int key = 64 * n + 8 * lane_column();
        held[n] = sixteen(lane_row(0), key) | sixteen(lane_row(1), key) << 16;
      }
      HEEDFUL_UNROLL
      for (int run = 0; run < kRuns; ++run) {
        const uint32_t pairs = shuffle(held[run / 4], (lane() & ~3) + run % 4) >> lane_column() & 0x03030303U;
        const uint32_t hidden = ~(pairs | pairs >> 6);
        bits_[0][run / 8] &= ~((hidden & 15) << 4 * (run % 8));
        bits_[1][run / 8] &= ~((hidden >> 16 & 15) << 4 * (run % 8));
      }
    }
  }

  template <bool kKeyRows>
  HEEDFUL_DEVICE void by_segment(const Place<kKeyRows>& place) {
    const auto segment = [&](bool of_key, int n) {
      const View& ids = of_key ? place.problem.keys.segments : place.problem.queries.segments;
      const int32_t row =
          of_key ? place.sequence.kv_first_row + place.key(n) : place.sequence.q_first_row + place.query(n);
      return ids.integer(ids.offset(place.sequence.batch, 0, row));
    };
    const int64_t of_row[2] = {segment(kKeyRows, lane_row(0)), segment(kKeyRows, lane_row(1))};
    ColumnValues<int64_t, kCount>([&](int column) {
      return segment(!kKeyRows, column);
    }).for_each([&](int i, int64_t id) { keep_if(i, id == of_row[half_of(i)] && id >= 0); });
  }

  uint32_t bits_[2][kWords] = {};
};

}  // namespace heedful::cuda
