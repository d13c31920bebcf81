// The logits of a block of queries, tile by tile. Every pass gets them from here, so the backward pass meets
// the very bits that the forward pass did.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "cpu/operands.h"

namespace heedful::cpu {

// What the workers of one call share.
template <class Real>
struct Shared {
  Shared(const Problem& problem, const Kernels<Real>& kernels, Call& call)
      : problem(problem),
        kernels(kernels),
        team(call, work_in(problem)),
        visibility(problem, call),
        functions(problem, call) {}

  // Call this before any pass runs.
  void summarise();

  const Problem& problem;
  const Kernels<Real>& kernels;
  Team team;
  Visibility visibility;
  Functions functions;
  // In a row whose maximum or lse is above this, every faint key's weight is exactly 0.
  std::optional<Real> faint_floor;
};

template <class Real>
class Logits : public Walk {
 public:
  // `stacked` is for Q and K. `score_mod`, if not null, stands in for the shared one.
  Logits(const Shared<Real>& shared, Call& call, int panels, Stacked stacked, Wanted* wanted,
         const CompiledFunction* score_mod = nullptr);

  // The walk skips faint keys, if it may. Call set_queries next.
  void begin(const Block& block);
  // Whether that could change a row of the strip, given each lane's maximum or lse.
  bool needs_faint(int strip, const Real* totals) const;
  // `lse` is as for QueryOperand::load, with kStrip entries for each strip, and must last. A strip is loaded
  // by its first tile.
  void set_queries(const Real* lse);

  // Calls visit(tiles) for each step of the walk, with K loaded.
  template <class Visit>
  void for_each_step(Visit visit) {
    for (rewind(); !coming().empty() && !shared_.team.is_stopping();) {
      const std::span<const Tile> tiles = step();
      if (tiles.empty()) continue;
      load_keys();
      visit(tiles);
    }
  }

  // Fills scores(): modified, and -inf where hidden. `derivatives`, if not null, is laid out like them and
  // gets the cap's derivative.
  void compute(const Tile& tile, Real* derivatives = nullptr);
  // The same in two parts: the product, and then all the rest for each strip.
  void multiply(const Tile& tile);
  void finish(const Tile& tile, int strip, Real* derivatives);
  // Whether that would do nothing for any strip.
  bool is_plain(const Tile& tile) const { return !changes_scores_ && shows_all(tile); }
  // As the last finish() left it.
  const Evaluator& score_mod() const { return score_mod_->values(); }

  Rows<Real> scores() const { return scores_; }
  // One strip of a buffer laid out like scores().
  static Lines<Real> lines(Rows<Real> buffer, const Tile& tile, int strip) {
    return {buffer.data + (strip - tile.first_strip) * kStrip, buffer.pitch, tile.slots.size()};
  }
  // Multiplies one strip's lines by their part of such a buffer.
  void scale_by(Lines<Real> own, Rows<Real> factors, const Tile& tile, int strip) const {
    shared_.kernels.scale_by(own, {lines(factors, tile, strip).data, factors.pitch}, {own.data, own.pitch});
  }
  // It lasts until the next.
  DropoutTile dropout(const Tile& tile, int strip);

  // For tensors shaped like the weights: their part of one strip, a row for each lane.
  Rows<Real> read_rows(const View& view, const Tile& tile, int strip) const;
  Rows<Real> rows_of(Lines<Real> lines) const;
  // Calls visit(head, keys, their part of `rows`) for the pieces in which those lie in such a tensor.
  template <class Visit>
  void for_each_piece(const Tile& tile, int strip, Rows<Real> rows, Visit visit) const {
    strips()[strip].for_each_head([&](int64_t head, int lane) {
      list().for_each_run(tile.slots,
                          [&](Range keys, int line) { visit(head, keys, from_row(rows, lane, line)); });
    });
  }

  const QueryOperand<Real>& queries() const { return queries_; }
  const KeyOperand<Real>& key_rows() const { return key_rows_; }

 private:
  void load_keys();
  const int32_t* keys_of(const Tile& tile) const { return &keys_[tile.slots.begin - present().begin]; }
  void modify(const Tile& tile, int strip, Real* derivatives) const;
  void hide(const Tile& tile, int strip) const;

  const Shared<Real>& shared_;
  bool has_modifiers_;
  bool changes_scores_;
  Real scale_ = 1;
  QueryOperand<Real> queries_;
  StripSet unread_ = 0;
  const Real* lse_ = nullptr;
  KeyOperand<Real> key_rows_;
  Rows<Real> scores_;
  Rows<Real> staging_;
  std::array<int32_t, kKeyTile + kStrip> keys_{};  // in the step's slots, for dropout, ALiBi and score_mod
  std::optional<Interpreter> score_mod_;
  std::array<uint16_t, kMostStrips> real_lanes_{};  // those whose query was loaded, rather than zeros
  std::array<DropoutStream, kStrip> streams_;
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
