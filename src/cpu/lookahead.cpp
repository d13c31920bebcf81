#include "cpu/lookahead.h"

#include <bit>

#include "cpu/rows.h"

namespace heedful::cpu {
namespace {

// How long before its use a thing is asked for: one that a tile needs, and one that a step or a block does.
constexpr int64_t kTileLead = int64_t{kPanel} * kKeyTile;
constexpr int64_t kStepLead = 3 * kTileLead;

}  // namespace

void Lookahead::begin(const Walk& walk, const Block* upcoming) {
  walk_ = &walk;
  upcoming_ = upcoming;
  inputs_ = ~std::exchange(upcoming_tile_, {}).strips();
  results_ = walk.all_strips();
  lacks_upcoming_ = true;
}

void Lookahead::begin_step(std::span<const Tile> tiles) {
  step_end_ = tiles_due_ = now_;
  for (const Tile& tile : tiles) step_end_ += tile.scores();
  block_end_ = step_end_ + walk_->scores_left();
  tiles_ = tiles;
  lacks_keys_ = lacks_next_scores_ = true;
}

// Returns whether the step's end has just come near.
bool Lookahead::look_from(const Tile& tile) {
  const Block& block = walk_->block();
  const int64_t end = now_ + tile.scores();
  const bool is_ending = block_end_ < end + kStepLead;
  for (; !tiles_.empty() && tiles_due_ < end + kTileLead; tiles_ = tiles_.subspan(1)) {
    const Tile& later = tiles_.front();
    add_queries(block, take_from(inputs_, later.strips()), tensors_.inputs, tiles_due_);
    add_scores(block, later, tiles_due_);
    tiles_due_ += later.scores();
    if (!is_ending)
      add_queries(block, take_from(results_, later.strips() & walk_->ended()), tensors_.results, tiles_due_);
  }
  if (step_end_ >= end + kStepLead) return false;
  const bool is_new = std::exchange(lacks_keys_, false);
  if (is_new) {
    walk_->list().for_each_run(walk_->coming(), [&](Range run, int) { add_keys(block, run, step_end_); });
    add_queries(block, take_from(inputs_, walk_->coming_tile().strips()), tensors_.inputs, step_end_);
  }
  // A short last step would not have the time to fetch these. Results come last, since a load that waits
  // holds up more than a store.
  if (is_ending && std::exchange(lacks_upcoming_, false)) {
    if (upcoming_ != nullptr && upcoming_->strips > 0) add_upcoming(block_end_);
    add_queries(block, std::exchange(results_, 0), tensors_.results, block_end_);
  }
  if (step_end_ < end + kTileLead && std::exchange(lacks_next_scores_, false)) {
    if (!walk_->coming().empty()) {
      add_scores(block, walk_->coming_tile(), step_end_);
    } else if (upcoming_ != nullptr) {
      add_scores(*upcoming_, upcoming_tile_, step_end_);
    }
  }
  return is_new;
}

// What is wanted takes at most two thirds of the time until it is due: at a faster pace the products would
// wait where memory is slow.
void Lookahead::set_pace() {
  int64_t lines = 0;
  float pace = 0;
  for (int i = 0; i < wanted_.end; ++i) {
    const Stretch& stretch = wanted_.stretches[i];
    lines += int64_t{stretch.rows} * stretch.columns;
    if (i + 1 == wanted_.end || wanted_.stretches[i + 1].due != stretch.due)
      pace = greater(pace, static_cast<float>(lines) / static_cast<float>(stretch.due - now_));
  }
  wanted_.pace =
      static_cast<int64_t>(lesser(1.5F * pace / static_cast<float>(terms_), 1.0F) * Wanted::kPerLine) + 1;
}

// Also drops what has been fetched, and what is too late.
void Lookahead::pass(const Tile& tile) {
  now_ += tile.scores();
  const std::span left(wanted_.stretches + wanted_.first, wanted_.stretches + wanted_.end);
  wanted_.first = wanted_.end = 0;
  for (const Stretch& stretch : left) {
    if (stretch.due > now_) wanted_.stretches[wanted_.end++] = stretch;
  }
}

void Lookahead::add_upcoming(int64_t due) {
  const Block& block = *upcoming_;
  upcoming_tile_ = walk_->first_tile_of(block);
  add_keys(block, upcoming_tile_.slots, due);
  add_queries(block, strips_in(0, block.strips), tensors_.saved, due);
  add_queries(block, upcoming_tile_.strips(), tensors_.inputs, due);
  // Only sorting a long list would tell which keys come first, and their wait is a small part of its time.
  if (!walk_->list().given() || most_keys_seen(problem_) > 2 * kKeyTile) return;
  for_each_listed_block(problem_, block.sequence, problem_.kv_indices.slice(block.first_head),
                        block.queries.begin, [&](int32_t entry) {
                          const int64_t size = problem_.index_keys;
                          add_keys(block, run_in(used_keys(block.sequence), entry * size, size), due);
                        });
}

void Lookahead::add_queries(const Block& block, StripSet strips, std::span<const Tensor> tensors,
                            int64_t due) {
  while (strips != 0 && due > now_) {
    const int first = std::countr_zero(strips);
    const int together = block.heads == 1 ? std::countr_one(strips >> first) : 1;
    strips &= ~strips_in(first, first + together);
    Strip strip = block.strip(first);
    strip.queries = run_in(block.queries, strip.queries.begin, int64_t{together} * block.shape.queries);
    for (const Tensor& tensor : tensors) {
      if (!tensor.view.given()) continue;
      for_each_matrix(tensor.view, block.sequence, strip, [&](const Matrix& rows, int) {
        push(rows, strip.queries.size(), tensor.columns, due);
      });
    }
  }
}

void Lookahead::add_keys(const Block& block, Range keys, int64_t due) {
  const auto add_cache = [&](const View& cache, int columns) {
    if (!cache.given() || keys.empty()) return;
    for_each_stretch(problem_, cache, block.sequence, block.kv_head, keys,
                     [&](int32_t, int count, const Matrix& rows) { push(rows, count, columns, due); });
  };
  add_cache(problem_.k, problem_.head_dim);
  add_cache(problem_.v, problem_.value_dim);
}

// The tile's part of the bias, its gradient and a dense mask.
void Lookahead::add_scores(const Block& block, const Tile& tile, int64_t due) {
  const bool has_mask =
      problem_.mask.given() && problem_.mask_block_rows == 1 && problem_.mask_block_keys == 1;
  if ((!problem_.bias.given() && !has_mask) || walk_->list().given() || tile.slots.empty() || due <= now_)
    return;
  const BatchIndex batch = block.sequence.batch;
  int32_t last_query = -1;
  for (int s = tile.first_strip; s < tile.end_strip; ++s) {
    const Strip strip = block.strip(s);
    const bool repeats = std::exchange(last_query, strip.queries.begin) == strip.queries.begin;
    const auto add_view = [&](const View& view, const CellFlags* flags) {
      if (!view.given() || (repeats && view.head == 0) ||
          (flags != nullptr && flags->is_open(batch, strip, tile.slots)))
        return;
      for (int h = 0; h < (view.head != 0 ? strip.heads : 1); ++h) {
        push(scores_at(view, batch, strip.head + h, strip.queries, tile.slots.begin), strip.queries.size(),
             tile.slots.size(), due);
      }
    };
    add_view(problem_.bias, &walk_->visibility().bias());
    if (has_mask) add_view(problem_.mask, &walk_->visibility().mask());
    add_view(tensors_.d_bias, nullptr);
  }
}

void Lookahead::push(const Matrix& matrix, int rows, int columns, int64_t due) {
  if ((matrix.column != 1 && columns > 1) || rows == 0 || columns == 0 || wanted_.end == Wanted::kMost)
    return;
  const int size = size_of(matrix.dtype);
  const int64_t stride = matrix.row * size;
  int64_t bytes = int64_t{columns} * size;
  if (stride == 0 || stride == bytes) bytes += (std::exchange(rows, 1) - 1) * stride;
  const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(matrix.data) % kCacheLine);
  const int slack = rows == 1 || stride % kCacheLine == 0 ? skew : kCacheLine;
  const auto lines = static_cast<int>(ceil_div<int64_t>(bytes + slack, kCacheLine));
  const auto* const first = static_cast<const char*>(matrix.data);
  wanted_.stretches[wanted_.end++] = rows >= lines ? Stretch{due, first, stride, kCacheLine, rows, lines}
                                                   : Stretch{due, first, kCacheLine, stride, lines, rows};
}

}  // namespace heedful::cpu
