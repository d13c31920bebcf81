#include "cpu/lookahead.h"

#include "cpu/rows.h"

namespace heedful::cpu {

void Lookahead::begin(const Block& block, const Block* upcoming) {
  block_ = &block;
  upcoming_ = upcoming;
  near_end_ = at_end_ = false;
  lasting_ = 0;
  upcoming_keys_ = {};
  if (upcoming == nullptr || upcoming->strips == 0) return;
  const Range seen = upcoming->sequence.keys_seen_by(upcoming->strip(0).queries);
  if (!seen.empty()) upcoming_keys_ = run_in(seen, seen.begin, kKeyTile);
}

void Lookahead::step(Range keys, int32_t end) {
  // Any earlier, and the cache would lose the rows again.
  constexpr int kLastKeys = 5 * kKeyTile;
  wanted_.count = lesser(wanted_.count, lasting_);
  if (!near_end_ && end - keys.end <= kLastKeys) {
    near_end_ = true;
    add_queries(*block_, tensors_.result);
    for (const Tensor& input : tensors_.inputs) {
      if (upcoming_ != nullptr) add_queries(*upcoming_, input);
    }
  }
  // A short last step would not have the time to fetch these.
  if (!at_end_ && end - keys.end < kKeyTile / 2) {
    at_end_ = true;
    if (!upcoming_keys_.empty()) add_keys(*upcoming_, upcoming_keys_);
  }
  lasting_ = wanted_.count;

  if (keys.end < end) {
    next_block_ = block_;
    next_keys_ = run_in({keys.end, end}, keys.end, kKeyTile);
    add_keys(*block_, next_keys_);
  } else {
    next_block_ = upcoming_keys_.empty() ? nullptr : upcoming_;
    next_keys_ = upcoming_keys_;
  }
}

void Lookahead::add(const Matrix& matrix, int rows, int columns) {
  if (matrix.column != 1 || rows == 0 || columns == 0 || wanted_.count == Wanted::kMost) return;
  const int size = size_of(matrix.dtype);
  const int64_t stride = matrix.row * size;
  const auto skew = static_cast<int>(reinterpret_cast<uintptr_t>(matrix.data) % kCacheLine);
  const int slack = stride % kCacheLine == 0 ? skew : kCacheLine;
  wanted_.stretches[wanted_.count++] = {static_cast<const char*>(matrix.data), stride, stride == 0 ? 1 : rows,
                                        round_up(columns * size + slack, kCacheLine)};
}

void Lookahead::add_queries(const Block& block, const Tensor& tensor) {
  for (int s = 0; tensor.view.given() && s < block.strips; ++s) {
    const auto [head, queries] = block.strip(s);
    add(matrix_at(tensor.view, block.sequence.batch, head, block.sequence.q_first_row + queries.begin),
        queries.size(), tensor.columns);
  }
}

void Lookahead::add_bias(std::span<const Tile> remaining) {
  if (!problem_.bias.given()) return;
  if (!remaining.empty()) {
    add_bias(*block_, remaining.front());
  } else if (next_block_ != nullptr) {
    const int strips = next_block_->strips;
    add_bias(*next_block_, {round_up(strips, kPanelStrips) - kPanelStrips, strips, next_keys_});
  }
}

void Lookahead::add_bias(const Block& block, const Tile& tile) {
  for (const View* view : {&std::as_const(tensors_.d_bias), &problem_.bias}) {
    for (int s = tile.first_strip; view->given() && s < tile.end_strip; ++s) {
      const auto [head, queries] = block.strip(s);
      add(matrix_at(*view, block.sequence.batch, head, queries.begin, tile.keys.begin), queries.size(),
          tile.keys.size());
    }
  }
}

void Lookahead::add_keys(const Block& block, Range keys) {
  for (const Tensor& cache :
       {Tensor{problem_.v, problem_.value_dim}, Tensor{problem_.k, problem_.head_dim}}) {
    if (!cache.view.given()) continue;
    for_each_stretch(problem_, cache.view, block.sequence, block.kv_head, keys,
                     [&](int32_t, int count, const Matrix& rows) { add(rows, count, cache.columns); });
  }
}

}  // namespace heedful::cpu
