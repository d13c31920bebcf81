// Around cuDNN's backward pass: one kernel hides the hard rows from it, and another adds their gradients.
#pragma once

#include "cuda/kernels/cudnn/hard_rows.cuh"

namespace heedful::cuda::cudnn {

// Whether a used row is hard, and has a weight that is not 0.
HEEDFUL_DEVICE bool owes_gradients(const HardRowsParams& p, const Head& head, int32_t i) {
  return head.is_hard(p.results.lse, i) && !head.keys_of(i).empty() &&
         head.of_row(p.results.lse, i) != -infinity();
}

// Writes cuDNN's lse. It is +inf for hard rows and padding, which makes all their weights 0.
template <class Config>
struct HideHardRows {
  using Params = HardRowsParams;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kBlocksPerMultiprocessor = 3;

  static HEEDFUL_DEVICE void run(const Params& p) {
    if (!warp_has_head(p)) return;
    const Head head = head_of_warp(p);
    const int32_t rows = slot_of(p.problem.queries, head.sequence.batch).size();
    const bool any_hard = scan_rows(p, head, p.results.lse, rows, [&](int32_t i, float lse, bool easy) {
      head.of_row(p.stats, i) = easy ? lse : infinity();
    });
    if (!any_hard) return;
    bool owes = false;
    for_each_hard_row(p, head, p.results.lse, [&](int32_t i) { owes = owes || owes_gradients(p, head, i); });
    if (lane() == 0) atomic_add(p.found, 1U);
    if (lane() == 0 && owes) atomic_add(p.found + 1, 1U);
  }
};

// Each element has one writer, which sums in a fixed order.
template <class Config>
struct AddHardGradients {
  using Params = HardRowsParams;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Pair {
    float weight = 0;  // after dropout
    float d_logit = 0;
  };

  static HEEDFUL_DEVICE Pair pair_of(const Params& p, const Head& head, int32_t i, int32_t j) {
    if (i >= head.sequence.q_length || !owes_gradients(p, head, i)) return {};
    if (j < head.keys_of(i).begin || j >= head.keys_of(i).end) return {};
    const Results& results = p.results;
    const View& d_out = p.gradients.d_out;
    const View& v = p.problem.v;
    const float residual = results.lse_residual.given() ? head.of_row(results.lse_residual, i) : 0;
    const float weight = fast_exp((head.logit(i, j) - head.of_row(results.lse, i)) - residual);
    const float factor = head.dropout_factor(i, j);
    const int64_t row = head.query_row(d_out, i);
    const float d_weight = dot(d_out, row, v, head.key_row(v, j), p.problem.value_dim);
    const float delta = dot(d_out, row, results.out, head.query_row(results.out, i), p.problem.value_dim);
    return {weight * factor, weight * (d_weight * factor - delta)};
  }

  // By one warp, a key to each lane.
  static HEEDFUL_DEVICE void write_query(const Params& p, const Head& head, int32_t i) {
    const Range keys = head.keys_of(i);
    WarpRow d_q(p.problem.head_dim);
    for (int32_t first = keys.begin; first < keys.end; first += 32) {
      const int32_t j = first + lane();
      d_q.add(p.problem.k, head.key_row(p.problem.k, j), pair_of(p, head, i, j).d_logit);
    }
    d_q.store(p.gradients.d_q, head.query_row(p.gradients.d_q, i), static_cast<float>(p.problem.scale));
  }

  // By one warp, a query to each lane. `leader` is the first head of its group.
  static HEEDFUL_DEVICE void add_to_key(const Params& p, const Head& leader, int32_t j) {
    const Gradients& gradients = p.gradients;
    const Range queries = leader.sequence.queries_seeing({j, j + 1});
    const float once = lane() == 0 ? 1 : 0;
    WarpRow d_k(p.problem.head_dim);
    WarpRow d_v(p.problem.value_dim);
    d_k.add(gradients.d_k, leader.key_row(gradients.d_k, j), once);
    d_v.add(gradients.d_v, leader.key_row(gradients.d_v, j), once);
    for (Head head = leader; head.head < leader.head + p.problem.group(); ++head.head) {
      for (int32_t first = queries.begin; first < queries.end; first += 32) {
        const int32_t i = first + lane();
        const Pair pair = pair_of(p, head, i, j);
        d_k.add(p.problem.q, head.query_row(p.problem.q, i),
                pair.d_logit * static_cast<float>(p.problem.scale));
        d_v.add(gradients.d_out, head.query_row(gradients.d_out, i), pair.weight);
      }
    }
    d_k.store(gradients.d_k, leader.key_row(gradients.d_k, j));
    d_v.store(gradients.d_v, leader.key_row(gradients.d_v, j));
  }

  // By one thread. d_bias may broadcast over the batch and the heads, and `leader` is the first of those.
  static HEEDFUL_DEVICE void add_to_bias(const Params& p, const Head& leader, int32_t i, int32_t j) {
    const View& d_bias = p.gradients.d_bias;
    const BatchIndex batch = leader.sequence.batch;
    float sum = 0;
    for (int64_t b = 0; b < (d_bias.inner == 0 ? p.problem.inner_batch : 1); ++b) {
      for (int64_t h = 0; h < (d_bias.head == 0 ? p.problem.heads : 1); ++h) {
        sum += pair_of(p, Head(p, batch.inner + b, leader.head + h), i, j).d_logit;
      }
    }
    const int64_t element = d_bias.offset(batch, leader.head, i, j);
    if (sum != 0) store_element(d_bias, element, load_element(d_bias, element) + sum);
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    if (p.found[0] == 0 || !warp_has_head(p)) return;
    const Head head = head_of_warp(p);
    const Sequence& s = head.sequence;
    for_each_hard_row(p, head, p.results.lse, [&](int32_t i) { write_query(p, head, i); });
    if (p.found[1] == 0) return;

    if (head.head % p.problem.group() == 0) {
      for_each_warp_of_rows(p, s.kv_length, [&](int32_t first) {
        for (int32_t j = first; j < lesser(first + 32, s.kv_length); ++j) add_to_key(p, head, j);
      });
    }
    const View& d_bias = p.gradients.d_bias;
    if (!d_bias.given() || (d_bias.inner == 0 && s.batch.inner != 0) || (d_bias.head == 0 && head.head != 0))
      return;
    for_each_warp_of_rows(p, p.problem.keys.rows, [&](int32_t first) {
      const int32_t j = first + lane();
      for (int32_t i = 0; j < p.problem.keys.rows && i < p.problem.queries.rows; ++i)
        add_to_bias(p, head, i, j);
    });
  }
};

}  // namespace heedful::cuda::cudnn
