#include "cpu/walk.h"

namespace heedful::cpu {

void Walk::begin(const Block& block, Faint faint) {
  block_ = block;
  last_.question = {};
  list_.load(block);
  origin_ = list_.slot_at(block.sequence.kv_start);
  const Range piece = block.pieces > 1 ? keys_of_piece() : used_keys(block.sequence);
  Range keys;
  for (int s = 0; s < block.strips; ++s) {
    strips_[s] = block.strip(s);
    cursors_[s] = {intersection(block.sequence.keys_seen_by(strips_[s].queries), piece), {}, faint};
    keys = hull(keys, cursors_[s].keys);
  }
  slots_ = list_.slots_of(keys);
  if (mask_) mask_->begin(block.sequence.batch, strips(), slots_);
}

// An equal share of the cohort's key tiles.
Range Walk::keys_of_piece() const {
  const Range all = list_.slots_of(sequence().keys_seen_by(block_.queries));
  if (all.empty()) return {};
  const int64_t first = all.begin - (all.begin - origin_) % kKeyTile;
  const auto tiles = ceil_div<int64_t>(all.end - first, kKeyTile);
  const auto cut = [&](int piece) { return first + tiles * piece / block_.pieces * kKeyTile; };
  const Range slots = run_in(all, cut(block_.piece), cut(block_.piece + 1) - cut(block_.piece));
  return slots.empty() ? Range{} : list_.hull_of(slots);
}

void Walk::rewind() {
  for (int s = 0; s < block_.strips; ++s) seek(s, cursors_[s].keys.begin);
  find_coming(slots_.begin);
}

// To the strip's first run from this key on.
void Walk::seek(int strip, int32_t key) {
  Cursor& cursor = cursors_[strip];
  cursor.run = {};
  while (key < cursor.keys.end) {
    const Range run = visibility_.first_run(sequence(), strips_[strip], {key, cursor.keys.end}, cursor.faint);
    cursor.run = list_.slots_of(run);
    if (run.empty() || !cursor.run.empty() || cursor.run.end >= slots_.end) return;
    key = list_.key_at(cursor.run.end);
  }
}

// From the first slot to the last that the strip sees in the key tile. Its cursor moves past them.
Range Walk::take(int strip, Range key_tile) {
  Range& run = cursors_[strip].run;
  Range taken;
  while (!run.empty() && run.begin < key_tile.end) {
    taken = hull(taken, intersection(run, key_tile));
    if (run.end > key_tile.end) break;
    if (run.end >= slots_.end) {
      run = {};
    } else {
      seek(strip, list_.key_at(run.end));
    }
  }
  return taken;
}

// What it leaves of the slots that were taken. If bounds hide the whole key tile, the cursor goes on to the
// next keys that they do not.
Range Walk::apply_mask_mod(int strip, Range slots) {
  const auto [shown, next_key] = mask_->judge(strip);
  if (shown == Shown::kAll) return slots;
  if (shown == Shown::kNone) {
    seek(strip, next_key);
    return {};
  }
  const Range left = mask_->trim(strip, slots);
  if (mask_->interpreter().needs_check()) {
    uint16_t seen[kKeyTile];
    if (!options_hide_any(strip, slots, seen)) std::fill_n(seen, slots.size(), kAllLanes);
    mask_->interpreter().check(seen);
  }
  return left;
}

bool Walk::options_hide_any(int strip, Range slots, uint16_t* seen) const {
  if (visibility_.shows_all(sequence(), strips_[strip].queries, list_.hull_of(slots))) return false;
  const Strip& place = strips_[strip];
  const std::array question = {place.queries.begin, place.queries.end, place.heads, slots.begin, slots.end};
  if (question == last_.question) {
    if (last_.hides) std::copy_n(last_.seen.begin(), slots.size(), seen);
    return last_.hides;
  }
  bool hides = false;
  list_.for_each_run(slots, [&](Range keys, int line) {
    if (visibility_.hides_any(sequence(), strips_[strip], keys, seen + line)) {
      hides = true;
    } else {
      std::fill_n(seen + line, keys.size(), kAllLanes);
    }
  });
  if (block_.heads > place.heads && !visibility_.differs_by_head()) {
    last_.question = question;
    last_.hides = hides;
    if (hides) std::copy_n(seen, slots.size(), last_.seen.begin());
  }
  return hides;
}

bool Walk::shows_all(const Tile& tile) const {
  const Range queries = {strips_[tile.first_strip].queries.begin, strips_[tile.end_strip - 1].queries.end};
  return !mask_ && visibility_.shows_all(sequence(), queries, list_.hull_of(tile.slots));
}

bool Walk::hides_any(int strip, Range slots, uint16_t* seen) const {
  const bool hides = options_hide_any(strip, slots, seen);
  const uint16_t* const shown = mask_ ? mask_->lanes_seeing(strip, slots) : nullptr;
  if (shown == nullptr) return hides;
  if (!hides) std::fill_n(seen, slots.size(), kAllLanes);
  for (int line = 0; line < slots.size(); ++line) seen[line] &= shown[line];
  return true;
}

Range Walk::key_tile_of(int32_t slot) const {
  return run_in({origin_, slots_.end}, slot - (slot - origin_) % kKeyTile, kKeyTile);
}

void Walk::find_coming(int32_t from) {
  Range rest;
  scores_left_ = 0;
  ended_ = 0;
  for (int s = 0; s < block_.strips; ++s) {
    const Range run = {greater(cursors_[s].run.begin, from), cursors_[s].run.end};
    if (run.empty()) {
      ended_ |= StripSet{1} << s;
    } else {
      rest = hull(rest, run);
      scores_left_ += int64_t{run.size()} * kStrip;
    }
  }
  coming_ = rest.empty() ? Range{} : intersection(rest, key_tile_of(rest.begin));
}

Tile Walk::coming_tile() const {
  int end = block_.strips;
  while (end > 0 && intersection(cursors_[end - 1].run, coming_).empty()) --end;
  return {greater(0, end - 1) / kPanelStrips * kPanelStrips, end, coming_};
}

Tile Walk::first_tile_of(const Block& block) const {
  // A short last panel would not have the time to fetch the next.
  Tile tile{greater(0, block.strips - kPanelStrips) / kPanelStrips * kPanelStrips, block.strips, {}};
  if (list_.given()) return tile;
  const auto first_run = [&](int index) {
    const Strip strip = block.strip(index);
    Range seen = block.sequence.keys_seen_by(strip.queries);
    // Most likely it is the same queries' next piece.
    if (block.piece > 0) seen.begin = greater(seen.begin, slots_.end);
    return seen.empty() ? Range{} : visibility_.first_run(block.sequence, strip, seen, Faint::kSkipped);
  };
  const Range run = first_run(0);
  if (run.empty()) return tile;
  tile.slots = run_in(block.sequence.keys_seen_by(block.queries), run.begin, kKeyTile);
  if (tile.first_strip > 0 && first_run(block.strips - 1).begin >= tile.slots.end)
    return {0, lesser(kPanelStrips, block.strips), tile.slots};
  return tile;
}

std::span<const Tile> Walk::step() {
  const Range key_tile = key_tile_of(coming_.begin);
  if (mask_) mask_->set_key_tile(key_tile);
  // Neighbours share a product if they reach the same cells, which trims diagonals and documents' corners.
  const auto same_cells = [&](Range a, Range b) {
    const auto cell = [&](int32_t slot) { return static_cast<unsigned>(slot - key_tile.begin) / kCellKeys; };
    return cell(a.begin) == cell(b.begin) && cell(a.end - 1) == cell(b.end - 1);
  };
  size_t count = 0;
  present_ = {};
  for (int s = block_.strips - 1; s >= 0; --s) {
    const Range run = cursors_[s].run;
    Range taken = run.begin <= key_tile.begin && run.end > key_tile.end ? key_tile : take(s, key_tile);
    if (mask_ && !taken.empty()) taken = apply_mask_mod(s, taken);
    if (taken.empty()) continue;
    const int32_t odd = per_word_ - 1;
    const int32_t first = taken.begin - ((taken.begin - key_tile.begin) & odd);
    const Range slots = {first, first + lesser((taken.end - first + odd) & ~odd, key_tile.end - first)};
    present_ = hull(present_, slots);
    Tile* const last = count > 0 && (s + 1) % kPanelStrips != 0 ? &tiles_[count - 1] : nullptr;
    if (last != nullptr && last->first_strip == s + 1 && same_cells(last->slots, slots)) {
      *last = {s, last->end_strip, hull(last->slots, slots)};
    } else {
      tiles_[count++] = {s, s + 1, slots};
    }
  }
  find_coming(key_tile.end);
  return {tiles_.data(), count};
}

}  // namespace heedful::cpu
