// What the host passes to the kernels that copy fp8 keys and values for sequences with many queries.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda {

// Which sequences get a copy, and where. Places in it count keys.
struct CopyPlan {
  Problem problem;
  Divisor page_size, inner_batch;
  int32_t key_tile = 0;             // if it is made of tiles that count from kv_start, and not of pages
  int32_t most_direct_queries = 0;  // sequences with no more are left to the decode kernel
  int64_t room = kUnbounded;        // so are those that find none

  // Results. Each sequence has its queries in one of the two lengths, and none in the other.
  View copied_lengths, direct_lengths;
  int64_t* origins = nullptr;  // where each sequence's key 0 would lie
  int64_t* ends = nullptr;     // of each sequence's keys

  HEEDFUL_INLINE Sequence sequence(int64_t n) const {
    const int64_t inner = inner_batch.peel(n);
    return sequence_of(problem, {n, inner});
  }

  HEEDFUL_INLINE int64_t total() const { return lesser(ends[problem.sequences() - 1], room); }

  HEEDFUL_INLINE int64_t sequence_at(int64_t place) const {
    return last_that(problem.sequences(), [&](int64_t n) { return ends[n - 1] <= place; });
  }
};

struct WidenedTensor {
  View to;         // absent if there is nothing to copy
  Divisor pieces;  // of a row
  bool from_aligned = false;
};

struct WidenParams {
  CopyPlan plan;
  WidenedTensor k, v;
  View page_table;
};

}  // namespace heedful::cuda
