#include "cpu/logits.h"

#include <algorithm>

#include "cpu/score_bound.h"

namespace heedful::cpu {

template <class Real>
void Shared<Real>::summarise() {
  visibility.summarise(team);
  if (functions.mask_bounds) functions.mask_bounds->summarise(team);
  // The proof reads all of K and V, which is all that a few queries would do. ALiBi or a score_mod could
  // lift a faint key.
  constexpr int kFewestQueries = 32;
  const double depth = visibility.bias().faint_depth();
  if (depth == 0 || problem.queries.longest < kFewestQueries || problem.modifiers.need_logits()) return;
  // Faint logits then lie a quarter of the depth below the floor, far beyond the range of exp.
  if (score_bound(problem, kernels, team) < depth / 4) faint_floor = static_cast<Real>(-depth / 2);
}

template <class Real>
Logits<Real>::Logits(const Shared<Real>& shared, Call& call, int panels, Stacked stacked, Wanted* wanted,
                     const CompiledFunction* score_mod)
    : Walk(shared.problem, shared.visibility, shared.functions, shared.kernels.per_word, call),
      shared_(shared),
      has_modifiers_(shared.problem.modifiers.any()),
      changes_scores_(has_modifiers_ || shared.functions.score_mod || shared.problem.bias.given()),
      queries_(shared.kernels, call, panels, shared.problem.head_dim, stacked),
      key_rows_(shared.kernels, call, shared.problem.head_dim, stacked, wanted),
      scores_(take_scores<Real>(call)),
      // A run that begins anywhere in a row is filled up to a whole strip.
      staging_(take_rows<Real>(call, kStrip, kKeyTile + kStrip)) {
  if (!shared.functions.score_mod) return;
  score_mod_.emplace(score_mod != nullptr ? *score_mod : *shared.functions.score_mod, Across::kQueries,
                     panels * kPanelStrips, call);
}

template <class Real>
void Logits<Real>::begin(const Block& block) {
  Walk::begin(block, shared_.faint_floor ? Faint::kSkipped : Faint::kKept);
  scale_ = static_cast<Real>(score_scale(shared_.problem, block.sequence.batch, block.kv_head));
}

template <class Real>
bool Logits<Real>::needs_faint(int strip, const Real* totals) const {
  const std::optional<Real> floor = shared_.faint_floor;
  return floor &&
         !std::all_of(totals, totals + strips()[strip].lanes(), [&](Real total) { return total > *floor; });
}

template <class Real>
void Logits<Real>::set_queries(const Real* lse) {
  lse_ = lse;
  unread_ = all_strips();
  if (!score_mod_ || slots().empty()) return;
  score_mod_->set_rows(sequence().batch, strips());
  for (int s = 0; s < block().strips; ++s) {
    real_lanes_[s] = 0;
    for (int lane = 0; lane < strips()[s].lanes(); ++lane)
      real_lanes_[s] |= lse == nullptr || lse[s * kStrip + lane] != kInfinity<Real> ? 1 << lane : 0;
  }
}

template <class Real>
void Logits<Real>::load_keys() {
  const Problem& problem = shared_.problem;
  key_rows_.load(problem, problem.k, *this);
  if (problem.dropout.threshold == 0 && !problem.modifiers.need_logits()) return;
  const std::span<const int32_t> keys = list().keys_in(present(), keys_.data());
  if (score_mod_) score_mod_->set_keys(keys);
}

template <class Real>
void Logits<Real>::compute(const Tile& tile, Real* derivatives) {
  multiply(tile);
  if (is_plain(tile)) return;
  for (int s = tile.first_strip; s < tile.end_strip; ++s) finish(tile, s, derivatives);
}

template <class Real>
void Logits<Real>::multiply(const Tile& tile) {
  for_each_strip(take_from(unread_, tile.strips()), [&](int s) {
    queries_.load(shared_.problem.q, sequence(), s, strips()[s],
                  lse_ != nullptr ? lse_ + s * kStrip : nullptr);
  });
  key_rows_.times(tile.slots, queries_.transposed(tile.first_strip), tile.lanes(), scale_, scores_);
}

template <class Real>
void Logits<Real>::finish(const Tile& tile, int strip, Real* derivatives) {
  const Problem& problem = shared_.problem;
  const Lines<Real> logits = lines(scores_, tile, strip);
  if (score_mod_) {
    score_mod_->run(strip, {tile.slots.begin - present().begin, tile.slots.end - present().begin},
                    as_operand(logits));
  }
  if (has_modifiers_) modify(tile, strip, derivatives);
  if (!shared_.visibility.bias().is_open(sequence().batch, strips()[strip], list().hull_of(tile.slots))) {
    shared_.kernels.add_transposed(read_rows(problem.bias, tile, strip), kStrip, logits.count,
                                   {logits.data, logits.pitch});
  }
  hide(tile, strip);
}

template <class Real>
void Logits<Real>::modify(const Tile& tile, int index, Real* derivatives) const {
  const Modifiers& modifiers = shared_.problem.modifiers;
  const Strip& strip = strips()[index];
  const Lines<Real> logits = lines(scores_, tile, index);
  Distances<Real> distances;
  if (modifiers.use_distance()) {
    std::ranges::fill(distances.slopes, 0);
    std::ranges::fill(distances.lanes, 0);
    strip.for_each_lane([&](int lane, int64_t head, int32_t query) {
      distances.slopes[lane] = *modifiers.alibi.at<float>(sequence().batch, head);
      distances.lanes[lane] = static_cast<Real>(query - strip.queries.begin);
    });
    const int64_t position = sequence().diagonal + strip.queries.begin;
    const int32_t* const keys = keys_of(tile);
    for (int line = 0; line < logits.count; ++line)
      distances.lines[line] = static_cast<Real>(position - keys[line]);
  }
  shared_.kernels.modify(logits, modifiers, distances,
                         derivatives != nullptr ? derivatives + (logits.data - scores_.data) : nullptr);
}

template <class Real>
void Logits<Real>::hide(const Tile& tile, int strip) const {
  uint16_t seen[kKeyTile];
  bool hides = hides_any(strip, tile.slots, seen);
  // A score_mod may make NaN of the scores of a query of zeros.
  if (score_mod_ && (real_lanes_[strip] != kAllLanes || score_mod_->needs_check())) {
    if (!std::exchange(hides, true)) std::fill_n(seen, tile.slots.size(), kAllLanes);
    for (int line = 0; line < tile.slots.size(); ++line) seen[line] &= real_lanes_[strip];
    if (score_mod_->needs_check()) score_mod_->check(seen);
  }
  if (hides) shared_.kernels.hide(lines(scores_, tile, strip), seen);
}

template <class Real>
DropoutTile Logits<Real>::dropout(const Tile& tile, int index) {
  const Dropout& dropout = shared_.problem.dropout;
  if (dropout.threshold == 0) return {};
  const Strip& strip = strips()[index];
  for (int h = 0; h < strip.heads; ++h)
    streams_[h] = dropout_stream(dropout, sequence().batch, strip.head + h);
  return {dropout_limit(dropout),
          streams_.data(),
          strip.heads,
          strip.queries.size(),
          static_cast<uint32_t>(strip.queries.begin),
          keys_of(tile)};
}

template <class Real>
Rows<Real> Logits<Real>::read_rows(const View& view, const Tile& tile, int index) const {
  const Strip& strip = strips()[index];
  const bool is_one_piece = strip.heads == 1 && list().hull_of(tile.slots).size() == tile.slots.size();
  Rows<Real> rows = staging_;
  for_each_piece(tile, index, staging_, [&](int64_t head, Range keys, Rows<Real> to) {
    const Matrix from = scores_at(view, sequence().batch, head, strip.queries, keys.begin);
    if (is_one_piece) {
      rows = read_strip(shared_.kernels, from, strip.lanes(), keys.size(), to);
    } else {
      shared_.kernels.load(from, strip.queries.size(), keys.size(), to);
    }
  });
  if (!is_one_piece) clear(from_row(staging_, strip.lanes()), kStrip - strip.lanes());
  return rows;
}

template <class Real>
Rows<Real> Logits<Real>::rows_of(Lines<Real> lines) const {
  shared_.kernels.transpose({lines.data, lines.pitch}, lines.count, kStrip, staging_);
  return staging_;
}

template struct Shared<float>;
template struct Shared<double>;
template class Logits<float>;
template class Logits<double>;

}  // namespace heedful::cpu
