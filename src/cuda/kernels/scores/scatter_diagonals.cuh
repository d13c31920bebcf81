// From the DiagonalSums to the gradients of captured tensors, a warp for each 32 diagonals.
#pragma once

#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/sparse/cell_scan.cuh"
#include "cuda/kernels/sparse/function_params.h"

namespace heedful::cuda {

template <class Config>
struct ScatterDiagonals : CellScan {
  using Params = ScatterDiagonalsParams;
  using ScoreMod = typename Config::ScoreMod;

  template <class Partials>
  static HEEDFUL_DEVICE void add_shares(const Params& params, const Indices<int32_t>& at, float sum) {
    if constexpr (Partials::kCount > 0) {
      ScoreShare<typename ScoreMod::Element> shares[Partials::kCount];
      Partials::find(&params.captured, 0, at, shares);
      HEEDFUL_UNROLL_BY(kUnrolledPartials<Partials>)
      for (int n = 0; n < Partials::kCount; ++n) {
        float* const gradient = params.gradients[Partials::tensor_of(n)];
        if (gradient == nullptr) continue;
        const auto [element, factor] = shares[n];
        // The factor of a hidden diagonal may be anything.
        float term = sum == 0 ? 0 : sum * factor;
        // A clamp or a bucket gives many diagonals one element.
        if (!any_lane(element != uniform(element))) {
          HEEDFUL_UNROLL
          for (int mask = 1; mask < 32; mask *= 2) term += shuffle_xor(term, mask);
          if (lane() != 0) term = 0;
        }
        if (term != 0) atomic_add(gradient + element, term);
      }
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    for_each_cell<32>(params.counts, [&](BatchIndex batch, int64_t head, int32_t run, int32_t) {
      const int32_t diagonal = params.diagonals.begin + 32 * run + lane();
      const int32_t query = greater(diagonal, 0);
      const Indices<int32_t> at = indices_at(batch.inner, head, query, query - diagonal);
      const float sum = diagonal < params.diagonals.end ? *params.sums.at(batch, head, diagonal) : 0;
      add_shares<typename ScoreMod::AlongKeys>(params, at, sum);
      add_shares<typename ScoreMod::AlongSomeKeys>(params, at, sum);
      add_shares<typename ScoreMod::AlongQueries>(params, at, sum);
      add_shares<typename ScoreMod::AlongDiagonals>(params, at, sum);
    });
  }
};

}  // namespace heedful::cuda
