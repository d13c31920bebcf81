#pragma once

#include "core/sequence.h"
#include "cuda/kernels/scores/fragment.cuh"
#include "cuda/kernels/scores/options.h"

namespace heedful::cuda {

// Which scores a warp's fragment holds. Its rows are queries, or keys where a kernel works on the transpose.
template <bool kKeyRows>
struct Place {
  const Problem& problem;
  const Sequence& sequence;
  int64_t head;
  int32_t first_query;
  int32_t first_key;

  HEEDFUL_DEVICE int32_t first_row() const { return kKeyRows ? first_key : first_query; }
  HEEDFUL_DEVICE int32_t first_column() const { return kKeyRows ? first_query : first_key; }

  // Positions that are safe to read at: a tile may overhang its sequence.
  HEEDFUL_DEVICE int32_t query(int n) const { return within(first_query, n, sequence.q_length); }
  HEEDFUL_DEVICE int32_t key(int n) const { return within(first_key, n, sequence.kv_length); }
  HEEDFUL_DEVICE int32_t row(int n) const { return kKeyRows ? key(n) : query(n); }
  HEEDFUL_DEVICE int32_t column(int n) const { return kKeyRows ? query(n) : key(n); }

 private:
  HEEDFUL_DEVICE static int32_t within(int32_t first, int n, int32_t length) {
    return static_cast<int32_t>(lesser<uint32_t>(static_cast<uint32_t>(first) + n, greater(length - 1, 0)));
  }
};

}  // namespace heedful::cuda
