#include "cpu/lookahead.h"

#include "cpu/rows.h"

namespace heedful::cpu {
namespace {

int64_t scores_in(std::span<const Tile> tiles) {
  int64_t scores = 0;
  for (const Tile& tile : tiles) scores += tile.scores();
  return scores;
}

}  // namespace

void Lookahead::begin(const Walk& walk, const Block* upcoming) {
  walk_ = &walk;
  upcoming_ = upcoming;
  near_end_ = at_end_ = false;
  lasting_ = 0;
  upcoming_keys_ = {};
  if (upcoming == nullptr || upcoming->strips == 0 || walk.list().given()) return;
  Range seen = upcoming->sequence.keys_seen_by(upcoming->strip(0).queries);
  // Most likely it is the same queries' next piece.
  if (upcoming->piece > 0) seen.begin = greater(seen.begin, walk.slots().end);
  if (!seen.empty()) upcoming_keys_ = run_in(seen, seen.begin, kKeyTile);
}

// At this pace the stretches from that one up take two thirds of the products of so many scores. A faster one
// would have them wait where memory is slow.
int64_t Lookahead::pace_for(int first_stretch, int64_t scores) const {
  int64_t lines = 0;
  for (const Stretch& stretch : std::span(wanted_.stretches, wanted_.count).subspan(first_stretch))
    lines += int64_t{stretch.rows} * stretch.columns;
  return lesser(ceil_div(3 * lines * Wanted::kPerLine, 2 * scores * terms_), Wanted::kPerLine);
}

void Lookahead::step(std::span<const Tile> tiles) {
  const int64_t left = walk_->scores_left();
  const int64_t whole_step = int64_t{walk_->block().strips} * kStrip * kKeyTile;
  scores_ = scores_in(tiles);
  wanted_.count = lesser(wanted_.count, lasting_);
  // Any earlier, and the cache would lose these again.
  if (!near_end_ && left < whole_step) {
    near_end_ = true;
    for (const Tensor& input : tensors_.inputs) {
      if (upcoming_ != nullptr) add_queries(*upcoming_, input);
    }
    for (const Tensor& result : tensors_.results) add_queries(walk_->block(), result);
  }
  // A short last step would not have the time to fetch these.
  if (!at_end_ && left < whole_step / 2) {
    at_end_ = true;
    if (!upcoming_keys_.empty()) add_keys(*upcoming_, upcoming_keys_);
    if (upcoming_ != nullptr && walk_->list().given()) add_short_list(*upcoming_);
  }
  lasting_ = wanted_.count;
  pace_ = pace_for(0, scores_ + left);
  walk_->list().for_each_run(walk_->coming(), [&](Range run, int) { add_keys(walk_->block(), run); });
  wanted_.pace = pace_ += pace_for(lasting_, scores_);
}

void Lookahead::add(const Matrix& matrix, int rows, int columns) {
  const int before = wanted_.count;
  push(matrix, rows, columns);
  wanted_.pace = pace_ += pace_for(before, scores_);
}

void Lookahead::push(const Matrix& matrix, int rows, int columns) {
  if ((matrix.column != 1 && columns > 1) || rows == 0 || columns == 0 || wanted_.count == Wanted::kMost)
    return;
  const int size = size_of(matrix.dtype);
  const int64_t stride = matrix.row * size;
  int64_t bytes = int64_t{columns} * size;
  if (stride == 0 || stride == bytes) bytes += (std::exchange(rows, 1) - 1) * stride;
  const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(matrix.data) % kCacheLine);
  const int slack = rows == 1 || stride % kCacheLine == 0 ? skew : kCacheLine;
  const auto lines = static_cast<int>(ceil_div<int64_t>(bytes + slack, kCacheLine));
  const auto* const first = static_cast<const char*>(matrix.data);
  wanted_.stretches[wanted_.count++] = rows >= lines ? Stretch{first, stride, kCacheLine, rows, lines}
                                                     : Stretch{first, kCacheLine, stride, lines, rows};
}

void Lookahead::add_queries(const Block& block, const Tensor& tensor) {
  if (!tensor.view.given()) return;
  const int together = block.heads == 1 ? block.strips : 1;
  for (int s = 0; s < block.strips; s += together) {
    Strip strip = block.strip(s);
    strip.queries = run_in(block.queries, strip.queries.begin, int64_t{together} * block.shape.queries);
    for_each_matrix(tensor.view, block.sequence, strip,
                    [&](const Matrix& rows, int) { push(rows, strip.queries.size(), tensor.columns); });
  }
}

void Lookahead::add_bias(std::span<const Tile> remaining) {
  if (walk_->list().given()) return;
  const auto last_panel = [&](const Block& block, Range keys) {
    add_bias(block, {round_up(block.strips, kPanelStrips) - kPanelStrips, block.strips, keys});
  };
  const int before = wanted_.count;
  if (remaining.size() > 1) {
    add_bias(walk_->block(), remaining[1]);
  } else if (!walk_->coming().empty()) {
    last_panel(walk_->block(), walk_->coming());
  } else if (!upcoming_keys_.empty()) {
    last_panel(*upcoming_, upcoming_keys_);
  }
  wanted_.pace = pace_ + pace_for(before, remaining.front().scores());
}

void Lookahead::add_bias(const Block& block, const Tile& tile) {
  for (const View* view : {&std::as_const(tensors_.d_bias), &problem_.bias}) {
    for (int s = tile.first_strip; view->given() && s < tile.end_strip; ++s) {
      const Strip strip = block.strip(s);
      strip.for_each_head([&](int64_t head, int) {
        push(scores_at(*view, block.sequence.batch, head, strip.queries, tile.slots.begin),
             strip.queries.size(), tile.slots.size());
      });
    }
  }
}

// Only sorting a long list would tell which keys come first, and their wait is a small part of its time.
void Lookahead::add_short_list(const Block& block) {
  if (block.strips == 0 || most_keys_seen(problem_) > 2 * kKeyTile) return;
  for_each_listed_block(problem_, block.sequence, problem_.kv_indices.slice(block.first_head),
                        block.queries.begin, [&](int32_t entry) {
                          const int64_t size = problem_.index_keys;
                          add_keys(block, run_in(used_keys(block.sequence), entry * size, size));
                        });
}

void Lookahead::add_keys(const Block& block, Range keys) {
  for (const Tensor& cache :
       {Tensor{problem_.v, problem_.value_dim}, Tensor{problem_.k, problem_.head_dim}}) {
    if (!cache.view.given()) continue;
    for_each_stretch(problem_, cache.view, block.sequence, block.kv_head, keys,
                     [&](int32_t, int count, const Matrix& rows) { push(rows, count, cache.columns); });
  }
}

}  // namespace heedful::cpu
