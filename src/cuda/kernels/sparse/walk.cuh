// The walk of one tile over the other side's: a range, or a compact list.
#pragma once

#include "cuda/kernels/scores/fragment.cuh"
#include "cuda/kernels/sparse/tile_lists.h"

namespace heedful::cuda {

template <class Config>
constexpr bool kHasTables = Config::kMask || Config::kSegments || Config::kLists || Config::kMaskMod;
template <class Config>
constexpr bool kIsListed = Config::kTileLists;
template <class Config>
constexpr bool kIsSparse = kHasTables<Config> || Config::kScansBias;
template <class Config>
constexpr bool kHasTileBits = requires { requires Config::kTileBits; };
// Whether some candidates of a walk may turn out to be empty.
template <class Config>
constexpr bool kFilters = kIsSparse<Config> && !kIsListed<Config>;

HEEDFUL_DEVICE Range even_part(int32_t count, int32_t part, int32_t parts) {
  const auto begin = [&](int32_t n) { return n * (count / parts) + lesser(n, count % parts); };
  return {begin(part), begin(part + 1)};
}

// The candidates of a key tile if kOfKeys, else of a query tile, in ascending order. It keeps little, and
// works the rest out again, since producer warps have few registers.
template <class Config, bool kOfKeys>
class Walk {
 public:
  HEEDFUL_DEVICE Walk(const TileMap& map, const TileLists& lists, const Tiling& tiling, const Sequence& s,
                      int32_t head, int32_t tile) {
    if constexpr (kIsListed<Config>) {
      if (tile >= (kOfKeys ? tiling.key_tiles(s) : tiling.query_tiles(s))) return;
      const TileList list = lists.at(s.batch, kOfKeys ? s.kv_first_row : s.q_first_row, head, tile);
      meetings_ = lists.meetings + list.first;
      span_ = {0, list.count};
      first_slot_ = list.first_slot;
    } else if constexpr (kOfKeys) {
      span_ = tiling.query_tiles_with(map.queries_seeing<Config>(s, tiling.keys(s, tile)));
    } else {
      span_ = tiling.key_tiles_with(s, map.keys_seen_by<Config>(s, tiling.queries(s, tile)));
    }
  }

  HEEDFUL_DEVICE int32_t size() const { return span_.size(); }

  // How many candidates lie before `tile`.
  HEEDFUL_DEVICE int32_t before(int32_t tile) const {
    if constexpr (!kIsListed<Config>) return clamped(tile - span_.begin, 0, size());
    Range left = span_;
    HEEDFUL_NO_UNROLL
    while (!left.empty()) {
      const int32_t middle = left.begin + left.size() / 2;
      left = listed(middle).tile() < tile ? Range{middle + 1, left.end} : Range{left.begin, middle};
    }
    return left.begin - span_.begin;
  }

  // Keeps these candidates alone.
  HEEDFUL_DEVICE void keep(Range kept) { span_ = {span_.begin + kept.begin, span_.begin + kept.end}; }

  HEEDFUL_DEVICE void keep_even_part(int32_t part, int32_t parts) { keep(even_part(size(), part, parts)); }

  // The whole warp has the same walk, and the compiler may know it.
  HEEDFUL_DEVICE void make_uniform() { span_ = uniform(span_); }

  // Without kLooks, a dense walk spares itself the search for empty halves.
  template <bool kLooks = false>
  HEEDFUL_DEVICE Meeting at(int32_t n, const TileMap& map, const Tiling& tiling, const Sequence& s,
                            int32_t head, int32_t tile) const {
    if constexpr (kIsListed<Config>) return listed(span_.begin + n);
    const int32_t other = span_.begin + n;
    if constexpr (!kLooks && !kIsSparse<Config>) return {other, kSomeVisible, kSomeVisible};
    return Meeting::of<Config>(map, tiling, s, head, tiling.queries(s, kOfKeys ? other : tile),
                               tiling.keys(s, kOfKeys ? tile : other), other,
                               [](int, TileHalf) { return kSomeVisible; });
  }

  // Of candidate n among the TileBits, or -1.
  HEEDFUL_DEVICE int32_t slot_at(int32_t n) const {
    if (!kHasTileBits<Config> || span_.empty()) return -1;
    const int32_t slot = meetings_[span_.begin + n].slot();
    return slot < 0 ? -1 : first_slot_ + slot;
  }

 private:
  HEEDFUL_DEVICE Meeting listed(int32_t n) const {
    return kHasTileBits<Config> ? meetings_[n].without_slot() : meetings_[n];
  }

  const Meeting* meetings_ = nullptr;
  int32_t first_slot_ = 0;
  Range span_;
};

// The functions below are for a whole warp. meeting_of(n) gives step n's Meeting; with kSkips, the steps in
// which it has nothing visible are left out.

constexpr uint32_t kFirstStep = 1;
constexpr uint32_t kLastStep = 2;

template <class MeetingOf>
HEEDFUL_DEVICE uint32_t visible_steps(int32_t first, int32_t count, MeetingOf meeting_of) {
  return ballot(lane() < count - first && meeting_of(first + lane()).visible());
}

template <bool kSkips, class MeetingOf>
HEEDFUL_DEVICE int32_t count_steps(int32_t count, MeetingOf meeting_of) {
  int32_t found = kSkips ? 0 : count;
  HEEDFUL_NO_UNROLL
  for (int32_t first = 0; kSkips && first < count; first += 32)
    found += count_bits(visible_steps(first, count, meeting_of));
  return found;
}

// -1 if there is none.
template <bool kSkips, class MeetingOf>
HEEDFUL_DEVICE int32_t last_step(int32_t count, MeetingOf meeting_of) {
  if constexpr (kSkips) {
    HEEDFUL_NO_UNROLL
    for (int32_t first = (count - 1) & ~31; first >= 0; first -= 32) {
      const uint32_t visible = visible_steps(first, count, meeting_of);
      if (visible != 0) return first + highest_bit(visible);
    }
  }
  return kSkips ? -1 : count - 1;
}

// Visits step `last` and the steps before it. One warp is too slow to work out a step's addresses in the time
// of a step, so each lane prepares one of 32 with prepare(n, its meeting). Then all lanes call visit(what
// they prepared, the step's lane, kFirstStep and kLastStep, how many may follow).
template <bool kSkips, class MeetingOf, class Prepare, class Visit>
HEEDFUL_DEVICE void for_each_step(int32_t last, MeetingOf meeting_of, Prepare prepare, Visit visit) {
  uint32_t flags = kFirstStep;
  HEEDFUL_NO_UNROLL
  for (int32_t first = 0; first <= last; first += 32) {
    const int32_t own = lesser(first + lane(), last);
    const Meeting meeting = meeting_of(own);
    uint32_t visible = ballot(own == first + lane() && (!kSkips || own == last || meeting.visible()));
    if (visible == 0) continue;
    const auto prepared = prepare(own, meeting);
    HEEDFUL_NO_UNROLL
    for (; visible != 0; visible &= visible - 1, flags = 0) {
      const int owner = lowest_bit(visible);
      const int32_t left = last - first - owner;
      visit(prepared, owner, flags | (left == 0 ? kLastStep : 0), left);
    }
  }
}

}  // namespace heedful::cuda
