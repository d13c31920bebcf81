// A block's way through the keys. It goes straight from one key tile that a strip sees to the next, so time
// follows the tiles that are kept.
//
// Key tiles count from the sequence's first key in use, and a strip meets each in a single step. Its other
// keys only add zeros. So a row's bits depend neither on its neighbours, nor on padding, nor on what is
// skipped.
#pragma once

#include <array>
#include <bit>
#include <span>

#include "cpu/functions/tile_mask.h"
#include "cpu/key_list.h"
#include "cpu/visibility.h"

namespace heedful::cpu {

// A bit for each of a block's strips.
using StripSet = uint64_t;
static_assert(kMostStrips == 64);

inline StripSet strips_in(int first, int end) {
  return first < end ? ~StripSet{0} >> (kMostStrips - (end - first)) << first : 0;
}

// Removes `some` from the set, and returns those that were in it.
inline StripSet take_from(StripSet& set, StripSet some) { return std::exchange(set, set & ~some) & some; }

template <class Visit>
void for_each_strip(StripSet set, Visit visit) {
  for (; set != 0; set &= set - 1) visit(std::countr_zero(set));
}

// Some strips of one panel against a part of one key tile.
struct Tile {
  int first_strip = 0;
  int end_strip = 0;
  Range slots;

  StripSet strips() const { return strips_in(first_strip, end_strip); }
  int lanes() const { return (end_strip - first_strip) * kStrip; }
  int scores() const { return lanes() * slots.size(); }
};

class Walk {
 public:
  // Tiles begin on a multiple of `per_word` keys.
  Walk(const Problem& problem, const Visibility& visibility, const Functions& functions, int per_word,
       Call& call)
      : visibility_(visibility), per_word_(per_word), list_(problem, call) {
    if (functions.mask_mod) mask_.emplace(functions, list_, call);
  }
  Walk(const Walk&) = delete;
  Walk& operator=(const Walk&) = delete;

  // Lays out the strips.
  void begin(const Block& block, Faint faint);
  // These two change a strip's next walks.
  void keep_faint(int strip) { cursors_[strip].faint = Faint::kKept; }
  void leave_out(int strip) { cursors_[strip].keys = {}; }

  const Block& block() const { return block_; }
  const Sequence& sequence() const { return block_.sequence; }
  std::span<const Strip> strips() const { return {strips_.data(), static_cast<size_t>(block_.strips)}; }
  StripSet all_strips() const { return strips_in(0, block_.strips); }
  const Visibility& visibility() const { return visibility_; }
  const KeyList& list() const { return list_; }
  // What the block sees by position. A word may begin one slot earlier, and that key must not be read.
  Range slots() const { return slots_; }

  void rewind();
  // The tiles of the coming key tile, of which mask_mod may leave none. Panels come last first, as blocks do,
  // so that sums over queries have one order however the panels are dealt out.
  std::span<const Tile> step();

  // The slots of the last step's tiles, and roughly those of the next step's, which are empty at the end.
  Range present() const { return present_; }
  Range coming() const { return coming_; }

  // The scores of the later steps, as far as each strip's next run of keys goes.
  int64_t scores_left() const { return scores_left_; }
  // The strips that have no later tile.
  StripSet ended() const { return ended_; }
  // Guesses at the first tile of the next step, and of another block. With lists, the second has no slots.
  Tile coming_tile() const;
  Tile first_tile_of(const Block& block) const;

  // A quick test: true only if nothing in the tile is hidden.
  bool shows_all(const Tile& tile) const;
  // False if the strip surely sees all the slots of its tile. Otherwise sets bit i of seen[j] if lane i sees
  // the jth of them.
  bool hides_any(int strip, Range slots, uint16_t* seen) const;

 private:
  struct Cursor {
    Range keys;  // that the strip sees by position
    Range run;   // its next slots; empty at the end
    Faint faint = Faint::kKept;
  };

  // What options_hide_any last found. It also serves the same queries of the group's other heads.
  struct Answer {
    std::array<int32_t, 5> question{};
    bool hides = false;
    std::array<uint16_t, kKeyTile> seen{};
  };

  Range keys_of_piece() const;
  void seek(int strip, int32_t key);
  Range take(int strip, Range key_tile);
  Range apply_mask_mod(int strip, Range slots);
  bool options_hide_any(int strip, Range slots, uint16_t* seen) const;
  void find_coming(int32_t from);
  Range key_tile_of(int32_t slot) const;

  const Visibility& visibility_;
  int per_word_;
  KeyList list_;
  std::optional<TileMask> mask_;
  Block block_;
  std::array<Strip, kMostStrips> strips_;
  std::array<Cursor, kMostStrips> cursors_;
  std::array<Tile, kMostStrips> tiles_;
  int32_t origin_ = 0;  // of the key tiles
  Range slots_, present_, coming_;
  int64_t scores_left_ = 0;
  StripSet ended_ = 0;
  mutable Answer last_;
};

}  // namespace heedful::cpu
