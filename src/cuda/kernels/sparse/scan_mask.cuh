// Summarises a mask whose blocks are smaller than a cell on some side.
#pragma once

#include "cuda/kernels/scores/store_rows.cuh"
#include "cuda/kernels/sparse/cell_scan.cuh"

namespace heedful::cuda {

template <class Config>
struct ScanMask : CellScan {
  using Params = MaskScanParams;

  // By a warp, for a cell with all its keys in whole, aligned words. Its loads go out together.
  static HEEDFUL_DEVICE uint32_t scan_words(const Problem& problem, BatchIndex batch, int64_t slice,
                                            int32_t first_query, int32_t first_key) {
    const uint8_t* const keys = problem.mask.at<uint8_t>(batch, slice) + first_key + 8 * lane_column();
    uint32_t visible = 0;
    uint32_t hidden = 0;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCellSize; n += 8) {
      const int32_t query = lesser(first_query + n + lane_row(0), problem.queries.longest - 1);
      const Words4 bytes = *reinterpret_cast<const Words4*>(keys + query * problem.mask.row);
      HEEDFUL_UNROLL
      for (const uint32_t word : bytes.word) {
        visible |= word;
        hidden |= (word - 0x01010101U) & ~word;  // sets some byte's top bit if a byte is 0
      }
    }
    return (any_lane(visible != 0) ? kSomeVisible : 0) |
           (any_lane((hidden & 0x80808080U) != 0) ? kSomeHidden : 0);
  }

  // The mask's entries on one axis that a cell touches.
  static HEEDFUL_DEVICE Range entries_of(int32_t first, int32_t length, int32_t block) {
    return {first / block, (first + lesser(kCellSize, length - first) - 1) / block + 1};
  }

  static HEEDFUL_DEVICE uint32_t scan_entry(const View& mask, const uint8_t* slice, int32_t row,
                                            int32_t column) {
    return slice[row * mask.row + column * mask.column] != 0 ? kSomeVisible : kSomeHidden;
  }

  // By a warp, whose lanes take neighbouring columns. The loads of many rows go out together.
  static HEEDFUL_DEVICE uint32_t scan_bytes(const View& mask, const uint8_t* slice, Range rows,
                                            Range columns) {
    constexpr int kRowsAtOnce = 8;
    uint32_t found = 0;
    HEEDFUL_NO_UNROLL
    for (int32_t first = 0; first < rows.size(); first += kRowsAtOnce) {
      HEEDFUL_UNROLL
      for (int n = 0; n < kRowsAtOnce * kCellSize / 32; ++n) {
        const int32_t row = rows.begin + lesser(first + n % kRowsAtOnce, rows.size() - 1);
        const int32_t column = columns.begin + lesser(n / kRowsAtOnce * 32 + lane(), columns.size() - 1);
        found |= scan_entry(mask, slice, row, column);
      }
    }
    return or_over_warp(found);
  }

  // By a thread, where a cell has few entries.
  static HEEDFUL_DEVICE uint32_t scan_blocks(const View& mask, const uint8_t* slice, Range rows,
                                             Range columns) {
    uint32_t found = 0;
    for (int32_t row = rows.begin; row < rows.end; ++row) {
      for (int32_t column = columns.begin; column < columns.end; ++column)
        found |= scan_entry(mask, slice, row, column);
    }
    return found;
  }

  static HEEDFUL_DEVICE uint32_t scan_cell(const Params& params, BatchIndex batch, int64_t slice,
                                           int32_t query, int32_t key) {
    if (!params.may_see(query, key)) return 0;
    const Problem& problem = params.problem;
    if (Config::kLanes > 1 && params.has_words && problem.keys.longest - key >= kCellSize)
      return scan_words(problem, batch, slice, query, key);
    const uint8_t* entries = problem.mask.at<uint8_t>(batch, slice);
    const Range rows = entries_of(query, problem.queries.longest, problem.mask_block_rows);
    const Range columns = entries_of(key, problem.keys.longest, problem.mask_block_keys);
    return Config::kLanes == 1 ? scan_blocks(problem.mask, entries, rows, columns)
                               : scan_bytes(problem.mask, entries, rows, columns);
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    follow_previous_kernel();
    for_each_cell<Config::kLanes>(
        params.counts, [&](BatchIndex batch, int64_t slice, int32_t row, int32_t column) {
          const uint32_t found = scan_cell(params, batch, slice, row * kCellSize, column * kCellSize);
          if (lane() % Config::kLanes == 0)
            *params.cells.at<uint8_t>(batch, slice, row, column) = static_cast<uint8_t>(found);
        });
  }
};

}  // namespace heedful::cuda
