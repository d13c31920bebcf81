#include "cpu/logits.h"

namespace heedful::cpu {

template <class Real>
Logits<Real>::Logits(const Shared<Real>& shared, Call& call, int panels, Stacked stacked, Wanted* wanted)
    : shared_(shared),
      queries_(shared.kernels, call, panels, shared.problem.head_dim, stacked),
      key_rows_(shared.kernels, call, shared.problem.head_dim, stacked, wanted),
      scores_(take_scores<Real>(call)),
      staging_(take_rows<Real>(call, kStrip, kKeyTile)) {}

template <class Real>
void Logits<Real>::begin(const Block& block) {
  const Problem& problem = shared_.problem;
  const Sequence& sequence = block.sequence;
  block_ = block;
  keys_ = {};
  for (int s = 0; s < block.strips; ++s) {
    const auto [head, queries] = block.strip(s);
    strips_[s] = shared_.visibility.strip(sequence, head, queries);
    keys_ = hull(keys_, strips_[s].keys);
    if (problem.dropout.threshold > 0) dropout_[s] = dropout_stream(problem.dropout, sequence.batch, head);
  }
}

template <class Real>
void Logits<Real>::load_queries(const Real* lse) {
  for (int s = 0; s < block_.strips; ++s) {
    queries_.load(shared_.problem.q, sequence(), s, strips_[s], lse != nullptr ? lse + s * kStrip : nullptr);
  }
}

template <class Real>
std::span<const Tile> Logits<Real>::plan(Range keys) {
  tile_count_ = 0;
  loaded_ = {};
  for (int panel = ceil_div(block_.strips, kPanelStrips) - 1; panel >= 0; --panel) {
    plan_panel(panel * kPanelStrips, keys);
  }
  const std::span<Tile> tiles(tiles_.data(), tile_count_);
  const int64_t per_word = shared_.kernels.per_word;
  for (Tile& tile : tiles) {
    // Whole words, as far as the sequence has keys.
    const int64_t first = tile.keys.begin - tile.keys.begin % per_word;
    tile.keys = run_in({0, sequence().kv_length}, first, round_up(tile.keys.end - first, per_word));
    loaded_ = hull(loaded_, tile.keys);
  }
  if (!tiles.empty()) load_like_keys(shared_.problem.k, key_rows_);
  return tiles;
}

// Each cell of keys takes only the strips that see it, which trims diagonals and the corners of documents.
template <class Real>
void Logits<Real>::plan_panel(int first_strip, Range keys) {
  const int count = lesser(kPanelStrips, block_.strips - first_strip);
  Range seen[kPanelStrips];
  Range any;
  for (int s = 0; s < count; ++s) {
    seen[s] = shared_.visibility.trimmed(sequence(), strips_[first_strip + s], keys);
    any = hull(any, seen[s]);
  }
  Tile* last = nullptr;
  for_each_key_tile(any, Visibility::kCellKeys, [&](Range cell) {
    Range strips;
    for (int s = 0; s < count; ++s) {
      if (!intersection(seen[s], cell).empty()) strips = hull(strips, {first_strip + s, first_strip + s + 1});
    }
    if (strips.empty()) {
      last = nullptr;
    } else if (last != nullptr && last->first_strip == strips.begin && last->end_strip == strips.end) {
      last->keys.end = cell.end;
    } else {
      last = &tiles_[tile_count_++];
      *last = {strips.begin, strips.end, cell};
    }
  });
}

template <class Real>
void Logits<Real>::load_like_keys(const View& view, KeyOperand<Real>& operand) const {
  operand.load(shared_.problem, view, sequence(), block_.kv_head, loaded_);
}

template <class Real>
void Logits<Real>::compute(const Tile& tile, Real* slopes) const {
  const Problem& problem = shared_.problem;
  const Kernels<Real>& kernels = shared_.kernels;
  key_rows_.times(tile.keys, queries_.transposed(tile.first_strip), tile.lanes(),
                  static_cast<Real>(problem.scale), scores_);
  for (int s = tile.first_strip; s < tile.end_strip; ++s) {
    const Lines<Real> logits = lines(scores_, tile, s);
    if (problem.modifiers.any()) {
      const int64_t distance = sequence().diagonal + strips_[s].queries.begin - tile.keys.begin;
      kernels.modify(logits, problem.modifiers, {sequence().batch, strips_[s].head, distance, 1, -1},
                     slopes != nullptr ? slopes + (logits.data - scores_.data) : nullptr);
    }
    if (problem.bias.given()) {
      kernels.add_transposed(read_rows(problem.bias, tile, s), kStrip, logits.count,
                             {logits.data, logits.pitch});
    }
    uint16_t seen[kKeyTile];
    if (shared_.visibility.hides_any(sequence(), strips_[s], tile.keys, seen)) kernels.hide(logits, seen);
  }
}

template <class Real>
DropoutTile Logits<Real>::dropout(const Tile& tile, int strip) const {
  return {dropout_[strip], dropout_limit(shared_.problem.dropout),
          static_cast<uint32_t>(strips_[strip].queries.begin), static_cast<uint32_t>(tile.keys.begin)};
}

template <class Real>
Rows<Real> Logits<Real>::read_rows(const View& view, const Tile& tile, int strip) const {
  const Range queries = strips_[strip].queries;
  const Matrix source =
      matrix_at(view, sequence().batch, strips_[strip].head, queries.begin, tile.keys.begin);
  if (tile.keys.begin >= sequence().kv_start) {
    return read_strip(shared_.kernels, source, queries.size(), tile.keys.size(), staging_);
  }
  // The first key only fills a word, and may hold anything.
  clear(staging_, kStrip);
  shared_.kernels.load(source, queries.size(), tile.keys.size(), staging_);
  for (int i = 0; i < kStrip; ++i) *from_row(staging_, i).data = 0;
  return staging_;
}

template <class Real>
Rows<Real> Logits<Real>::rows_of(Lines<Real> lines) const {
  shared_.kernels.transpose({lines.data, lines.pitch}, lines.count, kStrip, staging_);
  return staging_;
}

template class Logits<float>;
template class Logits<double>;

}  // namespace heedful::cpu
