// A summary of a mask or a bias: what each cell of about 16 x 32 scores holds. Most tiles are then found
// empty or full without reading either.
#pragma once

#include <atomic>

#include "cpu/strip.h"

namespace heedful::cpu {

constexpr int kCellKeys = 32;

// Faint keys are those whose bias is finite but far below zero, like the lowest number in an additive mask.
enum class Faint : bool { kSkipped, kKept };

class CellFlags {
 public:
  // An entry of the view stands for block_rows x block_keys scores. The view may be absent.
  CellFlags(const Problem& problem, const View& view, int32_t block_rows, int32_t block_keys, Call& call);

  // Call this before anything below.
  void summarise(const Team& team);

  // Whether any cell at all could be skipped.
  bool has_gaps() const { return gaps_ != 0; }
  // No faint key's bias is above minus this. It is 0 if no cell is faint.
  double faint_depth() const;

  // The first run of `keys` that the strip cannot skip, or its beginning if it is long.
  Range first_run(BatchIndex batch, const Strip& strip, Range keys, Faint faint) const;

  // True only if the view changes none of these scores.
  bool is_open(BatchIndex batch, const Strip& strip, Range keys) const;

 private:
  struct Axis {
    Axis(int64_t stride, int32_t positions, int32_t block, int cell_positions);

    int64_t entries = 1;
    int64_t per_cell = 1;             // entries
    int64_t span = int64_t{1} << 31;  // positions in a cell
    int64_t cells = 1;
  };
  class StripRows;

  // From this cell on.
  void summarise_mask(BatchIndex batch, int64_t slice, int64_t row, int64_t cell, uint8_t* flags) const;
  template <class Bits>
  void summarise_bias(BatchIndex batch, int64_t slice, int64_t row, uint8_t* flags);

  const View& view_;
  Axis rows_, keys_;
  Extent extent_;                       // its rows are rows of cells
  View flags_;                          // absent with lists, whose cost must not follow T x S
  std::atomic<uint8_t> gaps_ = 0;       // the flags of the cells that have nothing open
  std::atomic<bool> any_open_ = false;  // in all its entries
  std::atomic<int> faint_exponent_ = std::numeric_limits<int>::max();
};

}  // namespace heedful::cpu
