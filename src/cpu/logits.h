// The logits of a block of queries, tile by tile. Every pass gets them from here, so the backward pass meets
// the very bits that the forward pass did.
#pragma once

#include <array>
#include <span>

#include "cpu/blocks.h"
#include "cpu/operands.h"

namespace heedful::cpu {

// What the workers of one call share.
template <class Real>
struct Shared {
  Shared(const Problem& problem, const Kernels<Real>& kernels, Call& call)
      : problem(problem), kernels(kernels), team(team_for(problem, call)), visibility(problem, call) {}

  const Problem& problem;
  const Kernels<Real>& kernels;
  Team team;
  Visibility visibility;
};

template <class Real>
class Logits {
 public:
  // `stacked` is for Q and K.
  Logits(const Shared<Real>& shared, Call& call, int panels, Stacked stacked, Wanted* wanted);

  // Lays out the strips. Their queries are loaded next, by load_queries.
  void begin(const Block& block);
  // `lse` is as for QueryOperand::load, with kStrip entries for each strip.
  void load_queries(const Real* lse);

  const Sequence& sequence() const { return block_.sequence; }
  std::span<const Strip> strips() const { return {strips_.data(), static_cast<size_t>(block_.strips)}; }
  // The block sees none outside these.
  Range keys() const { return keys_; }

  // Finds the tiles that are not empty among `keys`, which begin on a multiple of kKeyTile or at the first
  // key in use, and loads K for them. Panels come last first, as blocks do, so that sums over queries have
  // one order however the panels are dealt out.
  std::span<const Tile> plan(Range keys);
  // Loads the same keys' rows of another tensor.
  void load_like_keys(const View& view, KeyOperand<Real>& operand) const;

  // Fills scores(): modified, and -inf where hidden. `slopes`, if not null, is laid out like them and gets
  // the modifiers' derivative.
  void compute(const Tile& tile, Real* slopes = nullptr) const;

  Rows<Real> scores() const { return scores_; }
  // One strip of a buffer laid out like scores().
  static Lines<Real> lines(Rows<Real> buffer, const Tile& tile, int strip) {
    return {buffer.data + (strip - tile.first_strip) * kStrip, buffer.pitch, tile.keys.size()};
  }
  DropoutTile dropout(const Tile& tile, int strip) const;

  // For tensors shaped like the weights: their part of one strip, a row for each query.
  Rows<Real> read_rows(const View& view, const Tile& tile, int strip) const;
  Rows<Real> rows_of(Lines<Real> lines) const;

  const QueryOperand<Real>& queries() const { return queries_; }
  const KeyOperand<Real>& key_rows() const { return key_rows_; }

 private:
  static constexpr int kMostTiles = kMostPanels * kKeyTile / Visibility::kCellKeys;

  void plan_panel(int first_strip, Range keys);

  const Shared<Real>& shared_;
  QueryOperand<Real> queries_;
  KeyOperand<Real> key_rows_;
  Rows<Real> scores_;
  Rows<Real> staging_;

  Block block_;
  Range keys_;
  std::array<Strip, kMostStrips> strips_;
  std::array<DropoutStream, kMostStrips> dropout_;

  Range loaded_;
  std::array<Tile, kMostTiles> tiles_;
  size_t tile_count_ = 0;
};

// Calls visit for the part of `keys` in each key tile.
template <class Visit>
void for_each_key_tile(Range keys, int tile, Visit visit) {
  if (keys.empty()) return;
  for (int64_t first = keys.begin - keys.begin % tile; first < keys.end; first += tile) {
    visit(run_in(keys, first, tile));
  }
}

}  // namespace heedful::cpu
