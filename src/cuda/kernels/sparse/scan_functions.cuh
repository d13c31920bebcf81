// Copies the FunctionTables to the workspace, and fills their spans, in time linear in the lengths.
#pragma once

#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/scores/max_logits.cuh"
#include "cuda/kernels/sparse/cell_scan.cuh"
#include "cuda/kernels/sparse/function_params.h"

namespace heedful::cuda {

template <class Config>
struct ScanFunctions : CellScan {
  using Params = FunctionTablesParams;

  template <int kSide, int kCount>
  static HEEDFUL_DEVICE void scan_cell(const Params& params, BatchIndex batch, int64_t head, Range slot,
                                       int32_t cell) {
    Bounds spans[kCount];
    for (int n = lane(); n < kCellSize; n += 32) {
      const int32_t row = cell * kCellSize + lesser(n, slot.size() - 1 - cell * kCellSize);
      Bounds values[kCount];
      Config::MaskMod::template tabulate<kSide>(
          &params.tables, {static_cast<int32_t>(batch.inner), static_cast<int32_t>(head), row, row}, values);
      HEEDFUL_UNROLL_BY(kUnrolledSpans<kCount>)
      for (int i = 0; i < kCount; ++i) spans[i] = n < 32 ? values[i] : spans[i].with(values[i]);
    }
    HEEDFUL_UNROLL_BY(kUnrolledSpans<kCount>)
    for (int i = 0; i < kCount; ++i) {
      for (int mask = 1; mask < 32; mask *= 2)
        spans[i] = spans[i].with({shuffle_xor(spans[i].low, mask), shuffle_xor(spans[i].high, mask)});
      if (lane() == 0) params.tables.spans[kSide].at<kCount>(batch, slot.begin, head, cell)[i] = spans[i];
    }
  }

  template <int kSide, int kCount>
  static HEEDFUL_DEVICE void scan_side(const Params& params) {
    if constexpr (kCount > 0) {
      const Side& side = kSide == 0 ? params.problem.queries : params.problem.keys;
      const CellCounts& counts = params.counts[kSide];
      for_each_cell<32>(counts, [&](BatchIndex batch, int64_t head, int32_t warp, int32_t) {
        const Range slot = params.tables.spans[kSide].is_packed ? slot_of(side, batch) : Range{0, side.rows};
        for (int64_t cell = warp; cell < ceil_div(slot.size(), kCellSize); cell += counts.rows)
          scan_cell<kSide, kCount>(params, batch, head, slot, static_cast<int32_t>(cell));
      });
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    if (block_index() == 0 && thread_index() == 0) *params.copy = params.tables;
    if constexpr (Config::kMaskMod) {
      scan_side<0, Config::MaskMod::kQuerySpans>(params);
      scan_side<1, Config::MaskMod::kKeySpans>(params);
    }
  }
};

template <class Config>
struct FinishMaxLogits : CellScan {
  using Params = MaxLogitsParams;

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    for_each_cell<1>(params.counts, [&](BatchIndex batch, int64_t head, int32_t row, int32_t) {
      *params.to.at<float>(batch, head, row) = from_ordered_bits(*params.from.at<uint32_t>(batch, head, row));
    });
  }
};

}  // namespace heedful::cuda
