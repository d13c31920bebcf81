// Writes the rows that no sequence uses, which the attention kernels never visit.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/schedule/chaining.cuh"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::support {

template <int kThreads>
struct PaddingFiller {
  static constexpr int kWarps = kThreads / 32;

  static HEEDFUL_DEVICE bool is_used(const Problem& problem, const Padding& p, const Side& side,
                                     BatchIndex batch, int32_t row) {
    if (problem.inner_batch == 0) return false;
    const Sequence s = sequence_of(problem, batch_around(problem, side, batch, row));
    const int32_t position = row - (p.of_keys ? s.kv_first_row : s.q_first_row);
    return p.of_keys ? position >= s.kv_start && position < s.kv_length
                     : position >= 0 && position < s.q_length;
  }

  // A warp clears the rows first_row + i for each bit i of `rows`.
  static HEEDFUL_DEVICE void clear(const Rows& to, int columns, int64_t heads, BatchIndex batch,
                                   int64_t first_row, uint32_t rows) {
    const float zeros[kPiece] = {};
    const int pieces = ceil_div(columns, kPiece);
    int piece = thread_index() % 32;
    for (int64_t head = 0;; piece += 32) {
      head += piece / pieces;
      piece %= pieces;
      if (head >= heads) return;
      for (uint32_t left = rows; left != 0; left &= left - 1) {
        const int column = piece * kPiece;
        store_piece(to, to.view.offset(batch, head, first_row + lowest_bit(left), column), columns - column,
                    zeros);
      }
    }
  }

  // All blocks of the grid call this, each with a number of its own.
  static HEEDFUL_DEVICE void fill(const Problem& problem, const Padding& p, int block) {
    const Side& side = p.of_keys ? problem.keys : problem.queries;
    const int lane = thread_index() % 32;
    const int64_t tiles = ceil_div(side.rows, p.warp_rows);
    for (int64_t tile = int64_t{block} * kWarps + thread_index() / 32; tile < p.lines * tiles;
         tile += int64_t{block_count()} * kWarps) {
      const int64_t line = tile / tiles;
      const BatchIndex batch = side.offsets.given() ? BatchIndex{line, 0} : problem.batch_index(line);
      const int64_t first_row = (tile - line * tiles) * p.warp_rows;
      // Where there are fewer rows than lanes, several lanes share a row's heads.
      const int64_t row = first_row + (lane & (p.warp_rows - 1));
      const bool unused = row < side.rows && !is_used(problem, p, side, batch, static_cast<int32_t>(row));

      const uint32_t rows = ballot(unused && lane < p.warp_rows);
      for (int i = 0; i < 2 && rows != 0; ++i) {
        if (p.zeroed[i].view.given()) clear(p.zeroed[i], p.columns[i], p.heads, batch, first_row, rows);
      }
      for (int64_t head = lane / p.warp_rows; unused && head < p.heads; head += 32 / p.warp_rows) {
        if (p.lse.given()) *p.lse.at<float>(batch, head, row) = -infinity();
        if (p.lse_residual.given()) *p.lse_residual.at<float>(batch, head, row) = 0;
      }
    }
  }
};

template <class Config>
struct FillPadding {
  using Params = PaddingParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void run(const Params& p) {
    beside_previous_kernel_if(true,
                              [&] { PaddingFiller<kThreads>::fill(p.problem, p.padding, block_index()); });
  }
};

}  // namespace heedful::cuda::support
