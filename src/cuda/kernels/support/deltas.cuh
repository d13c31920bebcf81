// Each row's delta: d_out . out - d_lse, which the softmax's gradient subtracts from every weight's.
#pragma once

#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::support {

template <class Config>
struct Deltas {
  using Params = DeltasParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void run(const Params& p) {
    for_each_row(p.grid, [&](const GridRow& at) {
      // Padding and rows without a key have lse -inf, and their gradients may hold anything.
      const bool live = at.exists && load_element(p.lse, at.in(p.lse)) != -infinity();
      float delta = row_dot(p.grid, at, p.out, p.d_out, live);
      if (!at.exists || at.first_column != 0) return;
      if (live && p.d_lse.given()) delta -= load_element(p.d_lse, at.in(p.d_lse));
      store_element(p.deltas, at.in(p.deltas), delta);
    });
  }
};

}  // namespace heedful::cuda::support
