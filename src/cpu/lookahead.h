// Tells the products what to fetch. One head's rows are short and far apart, which the processor's own
// prefetchers do not follow; unaided, packing waits on memory for up to a quarter of the time.
//
// Each thing is asked for a tile or a few before its use. A step passes the whole block through the cache,
// which would lose it again. Time is counted in scores.
#pragma once

#include <array>
#include <span>

#include "cpu/walk.h"

namespace heedful::cpu {

class Lookahead {
 public:
  struct Tensor {
    View view;  // may be absent
    int columns = 0;
  };

  // What a block touches besides K, V, the mask and the bias. All but d_bias have a row for each query.
  struct Tensors {
    std::array<Tensor, 2> saved;    // read at the block's start
    std::array<Tensor, 3> inputs;   // read at a strip's first tile
    std::array<Tensor, 3> results;  // written after its last
    View d_bias;
  };

  // The products take `terms` multiply-adds of words for each score.
  Lookahead(const Problem& problem, const Tensors& tensors, int64_t terms)
      : problem_(problem), tensors_(tensors), terms_(terms) {}

  // The walk has begun its block. `upcoming` is this worker's next block, or null.
  void begin(const Walk& walk, const Block* upcoming);

  // Calls visit(tile) for each of a step's tiles, and near_end(the scores left) once, which may add what that
  // end needs.
  template <class NearEnd, class Visit>
  void for_each_tile(std::span<const Tile> tiles, NearEnd near_end, Visit visit) {
    begin_step(tiles);
    for (const Tile& tile : tiles) {
      if (look_from(tile)) near_end(step_end_ - now_);
      set_pace();
      visit(tile);
      pass(tile);
    }
  }

  // It is due after so many more scores.
  void add(const Matrix& matrix, int rows, int columns, int64_t scores) {
    push(matrix, rows, columns, now_ + scores);
  }

  Wanted* wanted() { return &wanted_; }

 private:
  void begin_step(std::span<const Tile> tiles);
  bool look_from(const Tile& tile);
  void set_pace();
  void pass(const Tile& tile);
  void add_upcoming(int64_t due);
  void add_queries(const Block& block, StripSet strips, std::span<const Tensor> tensors, int64_t due);
  void add_keys(const Block& block, Range keys, int64_t due);
  void add_scores(const Block& block, const Tile& tile, int64_t due);
  void push(const Matrix& matrix, int rows, int columns, int64_t due);

  const Problem& problem_;
  Tensors tensors_;
  int64_t terms_;
  const Walk* walk_ = nullptr;
  const Block* upcoming_ = nullptr;
  Tile upcoming_tile_;  // a guess at its first
  int64_t now_ = 0;
  int64_t step_end_ = 0;
  int64_t block_end_ = 0;
  // What has not been asked for.
  std::span<const Tile> tiles_;
  int64_t tiles_due_ = 0;
  StripSet inputs_ = 0, results_ = 0;
  bool lacks_keys_ = false, lacks_next_scores_ = false, lacks_upcoming_ = false;
  Wanted wanted_{};
};

}  // namespace heedful::cpu
