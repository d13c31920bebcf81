// Writes lengths, offsets, pages and the seed as cuDNN takes them. It checks none, so they are clamped here.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/cudnn/params.h"
#include "cuda/kernels/ptx/common.cuh"

namespace heedful::cuda::cudnn {

template <class Config>
struct Indices {
  using Params = IndicesParams;
  static constexpr int kThreads = kBlockThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  static HEEDFUL_DEVICE void write_sequence(const Params& p, int64_t index) {
    const Problem& problem = p.problem;
    const bool exists = index < problem.inner_batch;
    const BatchIndex batch{0, exists ? index : problem.inner_batch - 1};
    const Range q_slot = slot_of(problem.queries, batch);
    const Range kv_slot = slot_of(problem.keys, batch);
    const Sequence s = sequence_in(problem, batch, q_slot, kv_slot);
    const bool served = exists && s.q_length > 0 && s.kv_length > 0 && s.q_length <= p.most_queries &&
                        s.kv_length <= p.most_keys;
    p.q_lengths[index] = served ? s.q_length : 0;
    p.kv_lengths[index] = served ? s.kv_length : 0;
    for (const Params::Offsets& offsets : p.offsets) {
      if (offsets.entries == nullptr) continue;
      const Range slot = offsets.of_keys ? kv_slot : q_slot;
      offsets.entries[index] = (exists ? slot.begin : slot.end) * offsets.row_stride;
      if (index + 1 == p.sequences) offsets.entries[index + 1] = slot.end * offsets.row_stride;
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    const Problem& problem = p.problem;
    const int64_t index = int64_t{block_index()} * kThreads + thread_index();
    if (p.q_lengths != nullptr && index < p.sequences) write_sequence(p, index);
    if (p.pages != nullptr) {
      const int64_t pages = problem.keys.rows / problem.page_size;
      if (index < problem.inner_batch * pages) {
        p.pages[index] = static_cast<int32_t>(pool_page(problem, {0, index / pages}, index % pages));
      }
    }
    if (p.seed != nullptr && index == 0) {
      *p.seed = problem.dropout.seeds.given() ? problem.dropout.seeds.at({}) : problem.dropout.seed;
      *p.seed_offset = 0;
    }
  }
};

}  // namespace heedful::cuda::cudnn
