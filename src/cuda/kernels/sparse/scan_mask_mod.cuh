// Summarises a mask_mod whose bounds may tell nothing, as for a captured (T, S) tensor. A lane bounds a cell,
// and the whole warp evaluates the scores of those that this leaves open.
#pragma once

#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/sparse/cell_scan.cuh"

namespace heedful::cuda {

template <class Config>
struct ScanMaskMod : CellScan {
  using Params = MaskScanParams;
  using MaskMod = typename Config::MaskMod;
  static constexpr uint32_t kPartial = kSomeVisible | kSomeHidden;

  // It stops as soon as it has met both kinds of score.
  static HEEDFUL_DEVICE uint32_t evaluate(const Captured* captured, int64_t batch, int64_t head,
                                          Range queries, Range keys) {
    constexpr int kAtOnce = MaskMod::kPatch > 0 ? 1 : 16;
    uint32_t found = 0;
    HEEDFUL_NO_UNROLL
    for (int first = 0; first < 2 * queries.size() && found != kPartial; first += kAtOnce) {
      HEEDFUL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const int32_t query = queries.begin + lesser((first + n) / 2, queries.size() - 1);
        const int32_t key = keys.begin + lesser((kAtOnce > 1 ? n : first) % 2 * 32 + lane(), keys.size() - 1);
        found |= sees<MaskMod>(captured, indices_at(batch, head, query, key)) ? kSomeVisible : kSomeHidden;
      }
      found = or_over_warp(found);
    }
    return found;
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    follow_previous_kernel();
    const Problem& problem = params.problem;
    for_each_cell<32>(params.counts, [&](BatchIndex batch, int64_t head, int32_t row, int32_t run) {
      const Range queries = rows_below(row * kCellSize, kCellSize, problem.queries.longest);
      const int32_t first = run * params.run_cells;
      const auto keys_of = [&](int cell) {
        return rows_below((first + cell) * kCellSize, kCellSize, problem.keys.longest);
      };
      const bool exists =
          lane() < lesser(params.run_cells, ceil_div(problem.keys.longest, kCellSize) - first);
      uint32_t found = 0;
      if (exists && params.may_see(queries.begin, (first + lane()) * kCellSize)) {
        const Bounds sees =
            mask_bounds<MaskMod>(problem.captured, Sequence{.batch = batch}, head, queries, keys_of(lane()));
        found = coverage_of(sees);
      }
      HEEDFUL_NO_UNROLL
      for (uint32_t open = ballot(found == kPartial); open != 0; open &= open - 1) {
        const uint32_t exact =
            evaluate(problem.captured, batch.inner, head, queries, keys_of(lowest_bit(open)));
        if (lane() == lowest_bit(open)) found = exact;
      }
      if (exists) *params.cells.at<uint8_t>(batch, head, row, first + lane()) = static_cast<uint8_t>(found);
    });
  }
};

}  // namespace heedful::cuda
