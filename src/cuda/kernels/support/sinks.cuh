// The gradient of a sink: minus the sum, over its rows, of the sink's weight times the row's delta.
// A block sums one element, in a fixed order.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::support {

template <class Config>
struct SinksGradient {
  using Params = SinksParams;
  static constexpr int kThreads = Params::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kWarps = kThreads / 32;

  struct Shared {
    float sums[kWarps];
  };

  static HEEDFUL_DEVICE float sum_of_rows(const Params& p, BatchIndex batch, int64_t head, int first,
                                          int step) {
    const Sequence s = sequence_of(p.problem, batch);
    const float sink = load_element(p.problem.sinks, p.problem.sinks.offset(batch, head));
    float sum = 0;
    for (int64_t i = first; i < s.q_length; i += step) {
      const int64_t row = s.q_first_row + i;
      const float lse = *p.lse.at<float>(batch, head, row);
      const float residual = p.lse_residual.given() ? *p.lse_residual.at<float>(batch, head, row) : 0;
      const float delta = *p.deltas.at<float>(batch, head, row);
      sum -= lse == -infinity() ? 0 : fast_exp((sink - lse) - residual) * delta;
    }
    return sum;
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    const int64_t head = block_index() % p.heads;
    const BatchIndex batch{block_index() / p.heads / p.inner, block_index() / p.heads % p.inner};
    const int64_t outers = p.d_sinks.outer == 0 ? p.problem.outer_batch : 1;
    const int64_t inners = p.d_sinks.inner == 0 ? p.problem.inner_batch : 1;
    const int64_t heads = p.d_sinks.head == 0 ? p.problem.heads : 1;

    // Many short sequences get a warp each, and few long ones the whole block.
    const int team = p.problem.queries.typical > 2048 ? kThreads : 32;
    float sum = 0;
    for (int64_t i = thread_index() / team; i < outers * inners * heads; i += kThreads / team) {
      const BatchIndex term{batch.outer + i / heads / inners, batch.inner + i / heads % inners};
      sum += sum_of_rows(p, term, head + i % heads, thread_index() % team, team);
    }

    Shared& shared = shared_memory<Shared>();
    sum = sum_over_lanes(sum, 32);
    if (thread_index() % 32 == 0) shared.sums[thread_index() / 32] = sum;
    sync_block();
    if (thread_index() != 0) return;
    for (int warp = 1; warp < kWarps; ++warp) sum += shared.sums[warp];
    store_element(p.d_sinks, p.d_sinks.offset(batch, head), sum);
  }
};

}  // namespace heedful::cuda::support
