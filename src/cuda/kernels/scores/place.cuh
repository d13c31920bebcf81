#pragma once

#include "core/sequence.h"
#include "cuda/kernels/scores/fragment.cuh"
#include "cuda/kernels/scores/options.h"

namespace heedful::cuda {

// Which scores a warp's fragment holds. Its rows are queries, or keys where a kernel works on the transpose.
// The pipeline also takes other kinds of Place, of which it asks the two constants, the two references, and
// the functions about a thread's elements.
template <bool kRowsAreKeys>
struct Place {
  static constexpr bool kKeyRows = kRowsAreKeys;
  static constexpr bool kPacksHeads = false;  // all rows have one head, and rows and columns are ranges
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

  // Of a thread's two rows, and of its element i.
  HEEDFUL_DEVICE int64_t head_of(int /*half*/) const { return head; }
  HEEDFUL_DEVICE int32_t row_at(int half) const { return row(lane_row(half)); }
  HEEDFUL_DEVICE int32_t column_at(int i) const { return column(lane_column() + column_of(i)); }
  // The same for a function, which clamps what it indexes with. So they may lie past the lengths.
  HEEDFUL_DEVICE int32_t raw_row(int half) const { return first_row() + lane_row(half); }
  HEEDFUL_DEVICE int32_t raw_column(int i) const { return first_column() + lane_column() + column_of(i); }
  HEEDFUL_DEVICE float real_column(int i) const {
    return static_cast<float>(raw_column(0)) + static_cast<float>(column_of(i));
  }
  // query + diagonal - key
  HEEDFUL_DEVICE float distance(int i) const {
    return first_distance(sequence.diagonal) + distance_from_first(i);
  }
  HEEDFUL_DEVICE float first_distance(int64_t diagonal) const {
    const int64_t corner = first_query + diagonal - first_key;
    return static_cast<float>(corner + (kKeyRows ? -1 : 1) * (lane_row(0) - lane_column()));
  }
  HEEDFUL_DEVICE static float distance_from_first(int i) {
    return static_cast<float>((kKeyRows ? -1 : 1) * (8 * half_of(i) - column_of(i)));
  }

  // Hopper's kernels leave such queries visible, but a function may give anything for them.
  template <int kCount>
  HEEDFUL_DEVICE void hide_overhanging_queries(float (&scores)[kCount], int32_t q_length) const {
    const int32_t left = uniform(q_length - first_query);
    if (left >= (kKeyRows ? 2 * kCount : 16)) return;
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if ((kKeyRows ? lane_column() + column_of(i) : lane_row(half_of(i))) >= left) scores[i] = -infinity();
    }
  }

 private:
  HEEDFUL_DEVICE static int32_t within(int32_t first, int n, int32_t length) {
    return static_cast<int32_t>(lesser<uint32_t>(static_cast<uint32_t>(first) + n, greater(length - 1, 0)));
  }
};

}  // namespace heedful::cuda
