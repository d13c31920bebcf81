// Hides the scores of a tile that is not wholly visible: by position, mask, segment, list and function.
#pragma once

#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/scores/list_bits.cuh"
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

// One bit for each element of a fragment, in as few words as hold them.
template <int kCount>
struct alignas(kCount <= 32 ? 4 : 8) VisibleBits {
  static constexpr int kRowBits = kCount <= 32 ? 16 : 32 * ceil_div(kCount, 64);
  uint32_t words[kRowBits / 16] = {};

  HEEDFUL_DEVICE void mask(float (&scores)[kCount], float as = -infinity()) const {
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount; ++n) {
      // In the order of the bits, since one instruction turns several neighbours into predicates.
      const int half = n / (kCount / 2);
      const int i = n % (kCount / 2) / 2 * 4 + 2 * half + n % 2;
      const int bit = half * kRowBits + bit_of(i);
      if ((words[bit / 32] & (1U << bit % 32)) == 0) scores[i] = as;
    }
  }
};

// Finds them, which needs no score, so it can overlap the product.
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

  // By all but the positions.
  template <class Config, bool kKeyRows>
  HEEDFUL_DEVICE void find_by_tables(const Place<kKeyRows>& place) {
    HEEDFUL_UNROLL
    for (int word = 0; word < kWords; ++word) bits_[0][word] = bits_[1][word] = ~0U;
    by_tables<Config>(place);
  }

  HEEDFUL_DEVICE VisibleBits<kCount> bits() const {
    if constexpr (kCount <= 32) return {{(bits_[0][0] & 0xffff) | bits_[1][0] << 16}};
    VisibleBits<kCount> all;
    HEEDFUL_UNROLL
    for (int word = 0; word < VisibleBits<kCount>::kRowBits / 16; ++word)
      all.words[word] = bits_[word / kWords][word % kWords];
    return all;
  }

  HEEDFUL_DEVICE void mask(float (&scores)[kCount], float as = -infinity()) const { bits().mask(scores, as); }

 private:
  static constexpr int kWords = ceil_div(kCount, 64);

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
    const Problem& problem = place.problem;
    const Sequence& s = place.sequence;
    if constexpr (Config::kMask) {
      by_runs<kKeyRows>([&](int query, int key) {
        return mask_bits(problem, s.batch, place.head, place.query(query), place.first_key + key,
                         s.kv_length);
      });
    }
    if constexpr (Config::kLists) {
      by_runs<kKeyRows>([&](int query, int key) {
        return list_bits(problem, s, place.head, place.query(query), place.first_key + key);
      });
    }
    if constexpr (Config::kSegments) by_segment(place);
    if constexpr (Config::kMaskMod) {
      using MaskMod = typename Config::MaskMod;
      if constexpr (MaskMod::kPatch > 0) {
        by_large_function<MaskMod>(place);
      } else {
        by_function<MaskMod>(place);
      }
    }
  }

  template <class MaskMod, bool kKeyRows>
  HEEDFUL_DEVICE void by_large_function(const Place<kKeyRows>& place) {
    constexpr int kAtOnce = kPatchSize<MaskMod::kPatch, kCount>;
    HEEDFUL_NO_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      const uint32_t visible =
          sees_patch<MaskMod>(place.problem.captured, Patch<Place<kKeyRows>, kAtOnce>(place, first));
      HEEDFUL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t hidden = (~visible >> i & 1) << bit_of(first + i) % 32;
        const int word = bit_of(first + i) / 32 * 2 + half_of(first + i);
        HEEDFUL_UNROLL
        for (int n = 0; n < 2 * kWords; ++n) bits_[n % 2][n / 2] &= n == word ? ~hidden : ~0U;
      }
    }
  }

  // 32 columns at a time, since a function may be long and registers are few. Loads wait long behind a
  // product, so each lane first finds what is costly about one column of each turn.
  template <class MaskMod, bool kKeyRows>
  HEEDFUL_DEVICE void by_function(const Place<kKeyRows>& place) {
    constexpr int kAtOnce = lesser(kCount, 16);
    const Captured* const captured = place.problem.captured;
    const auto find = [&]<bool kOfKey>(int32_t position) {
      Indices<int32_t> at = indices_of(place, 0);
      at.query = at.key = position;
      if constexpr (kOfKey) {
        return MaskMod::OfKey::find(captured, at);
      } else {
        return MaskMod::OfQuery::find(captured, at);
      }
    };
    const auto of_row = [&](int half) { return find.template operator()<kKeyRows>(place.raw_row(half)); };
    const auto of_own_column = [&](int first) {
      return find.template operator()<!kKeyRows>(place.first_column() + column_of(first) + lane());
    };
    const decltype(of_row(0)) rows[2] = {of_row(0), of_row(1)};
    constexpr int kTurns = ceil_div(kCount, kAtOnce);
    decltype(of_own_column(0)) held[kTurns];
    HEEDFUL_UNROLL
    for (int n = 0; n < kTurns; ++n) held[n] = of_own_column(n * kAtOnce);
    HEEDFUL_NO_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      Place<kKeyRows> part = place;
      (kKeyRows ? part.first_query : part.first_key) += column_of(first);
      uint32_t hidden[2] = {};
      HEEDFUL_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        if (half_of(i) != 0) continue;
        const auto column = held[0].of_lane(lane_column() + column_of(i));
        HEEDFUL_UNROLL
        for (int half = 0; half < 2; ++half) {
          const Indices<int32_t> at = indices_of(part, i + 2 * half);
          if constexpr (kKeyRows) {
            hidden[half] |= MaskMod::sees(captured, at, column, rows[half]) ? 0 : 1U << bit_of(i);
          } else {
            hidden[half] |= MaskMod::sees(captured, at, rows[half], column) ? 0 : 1U << bit_of(i);
          }
        }
      }
      HEEDFUL_UNROLL
      for (int n = 1; n < kTurns; ++n) held[n - 1] = held[n];
      HEEDFUL_UNROLL
      for (int n = 0; n < 2 * kWords; ++n)
        bits_[n % 2][n / 2] &= bit_of(first) / 32 == n / 2 ? ~(hidden[n % 2] << bit_of(first) % 32) : ~0U;
    }
  }

  HEEDFUL_DEVICE void keep_if(int i, bool visible) {
    if (!visible) bits_[half_of(i)][bit_of(i) / 32] &= ~(1U << bit_of(i) % 32);
  }

  // sixteen(query, key) has a bit for each of the 16 keys from there, both counted within the fragment.
  template <bool kKeyRows, class Sixteen>
  HEEDFUL_DEVICE void by_runs(Sixteen sixteen) {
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
    constexpr int kHeld = ceil_div(kCount, 16);
    int64_t of_column[kHeld];
    HEEDFUL_UNROLL
    for (int n = 0; n < kHeld; ++n) of_column[n] = segment(!kKeyRows, 32 * n + lane());
    const int64_t of_row = segment(kKeyRows, lane() % 16);

    // The rows mostly have one id or two, so a vote for each id is quicker than a comparison for each score.
    uint32_t kept[2][kWords] = {};
    HEEDFUL_NO_UNROLL
    for (uint32_t left = ballot(of_row >= 0); left != 0;) {
      const int64_t id = shuffle(of_row, lowest_bit(left));
      const uint32_t rows = ballot(of_row == id);
      left &= ~rows;
      HEEDFUL_UNROLL
      for (int n = 0; n < kHeld; ++n) {
        const uint32_t pairs = ballot(of_column[n] == id) >> lane_column() & 0x03030303U;
        const uint32_t own = (pairs * 0x01041040U) >> 24 << 8 * (n % 4);  // gathers the four pairs
        HEEDFUL_UNROLL
        for (int half = 0; half < 2; ++half) kept[half][n / 4] |= (rows >> lane_row(half) & 1) != 0 ? own : 0;
      }
    }
    HEEDFUL_UNROLL
    for (int word = 0; word < 2 * kWords; ++word) bits_[word % 2][word / 2] &= kept[word % 2][word / 2];
  }

  uint32_t bits_[2][kWords] = {};
};

}  // namespace heedful::cuda
