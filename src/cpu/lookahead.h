// Tells the products what to fetch. One head's rows are short and far apart, which the processor's own
// prefetchers do not follow; unaided, packing waits on memory for up to a quarter of the time.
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

  // What a block touches besides K, V and the bias.
  struct Tensors {
    std::array<Tensor, 5> inputs;   // a row for each query, read at the start
    std::array<Tensor, 3> results;  // likewise, written at the end
    View d_bias;
  };

  // The products take `terms` multiply-adds of words for each score.
  Lookahead(const Problem& problem, const Tensors& tensors, int64_t terms)
      : problem_(problem), tensors_(tensors), terms_(terms) {}

  // The walk has begun its block. `upcoming` is this worker's next block, or null.
  void begin(const Walk& walk, const Block* upcoming);

  // The walk has taken a step, whose tiles are about to be worked on.
  void step(std::span<const Tile> tiles);

  // The first of the step's remaining tiles is next, and fetches the bias of the one after it. The cache
  // could not hold a whole step's.
  void add_bias(std::span<const Tile> remaining);

  // Comes before all that was asked for so far, and lapses at the next step.
  void add(const Matrix& matrix, int rows, int columns);

  Wanted* wanted() { return &wanted_; }

 private:
  int64_t pace_for(int first_stretch, int64_t scores) const;
  void push(const Matrix& matrix, int rows, int columns);
  void add_queries(const Block& block, const Tensor& tensor);
  void add_keys(const Block& block, Range keys);
  void add_short_list(const Block& block);
  void add_bias(const Block& block, const Tile& tile);

  const Problem& problem_;
  Tensors tensors_;
  int64_t terms_;
  const Walk* walk_ = nullptr;
  const Block* upcoming_ = nullptr;
  Range upcoming_keys_;  // its first tile
  bool near_end_ = false;
  bool at_end_ = false;
  int lasting_ = 0;     // stretches that outlast a step
  int64_t scores_ = 0;  // of the step
  int64_t pace_ = 0;    // of the step, without the bias
  Wanted wanted_{};
};

}  // namespace heedful::cpu
