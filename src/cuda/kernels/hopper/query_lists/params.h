// What the host passes to the kernels for kv_indices with a list for each query. docs/kernels.md has their
// scheme, and these words:
//
//   bundle    heads of one query that share a list and a key head, and which one TMA box brings
//   pair      a bundle and one key tile that its list names
//   plane     the bundles of one key head in one stored line of queries: a sequence, or all packed ones
//   section   a plane, or a part of one; its pairs are sorted by key tile
//   run       the pairs of a section that have the same key tile, in steps of 64 rows
//   chunk     the sections of one launch
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/support/params.h"

namespace heedful::cuda::hopper::query_lists {

constexpr int kStepRows = 64;
constexpr int kSortThreads = 256;
constexpr int kMergeThreads = 256;
constexpr int kWordColumns = 32;  // a row's four lanes hold these in 16 bytes each

struct Bundle {
  BatchIndex line;
  int32_t row, kv_head, head;
};

// How bundles, pairs, sections and chunks are numbered. Each is a range of the one before.
struct Numbering {
  Divisor pairs;                  // of a bundle
  Divisor tiles_of_entry;         // of the list
  Divisor bundles;                // of a query and a key head
  Divisor rows, kv_heads, inner;  // as the queries are stored
  int32_t heads = 0;              // of a bundle
  int32_t key_tile = 0;
  int32_t step_pairs = 0;
  int32_t page_rows = 0;  // of a box that never straddles a page; 1 without pages
  int32_t tiles = 0;      // that a plane may name
  int32_t plane_bundles = 0;
  int32_t section_bundles = 0;
  int32_t plane_sections = 0;
  int32_t chunk_sections = 0;
  int32_t sections = 0;
  int32_t chunk_steps = 0;  // at most

  HEEDFUL_INLINE int32_t first_bundle(int32_t section) const {
    return section / plane_sections * plane_bundles + section % plane_sections * section_bundles;
  }
  HEEDFUL_INLINE int32_t first_pair(int32_t section) const {
    return first_bundle(section) * static_cast<int32_t>(pairs.value());
  }
  HEEDFUL_INLINE Range sections_of(int32_t chunk) const {
    return {chunk * chunk_sections, lesser((chunk + 1) * chunk_sections, sections)};
  }

  HEEDFUL_INLINE Bundle bundle(int32_t index) const {
    const int32_t within = bundles.peel(index);
    const int32_t row = rows.peel(index);
    const int32_t kv_head = kv_heads.peel(index);
    const int32_t sequence = inner.peel(index);
    return {
        {index, sequence}, row, kv_head, (kv_head * static_cast<int32_t>(bundles.value()) + within) * heads};
  }
  HEEDFUL_INLINE Bundle bundle_of_pair(int32_t pair) const {
    pairs.peel(pair);
    return bundle(pair);
  }
};

// A pair in its sorted place.
struct alignas(8) Entry {
  int32_t pair;        // negative where it only fills the last step of a run
  int16_t begin, end;  // the keys of the tile that its query sees
};

struct Run {
  int32_t end;  // its last step, plus 1
  int32_t outer, inner, kv_head;
  int32_t first_row, keys;
};

struct RunSize {
  int32_t first_step, pairs;
};

// Steps count from their chunk's first.
struct SortedPairs {
  int32_t* ranks = nullptr;   // of each pair: negative if its query sees no key of its tile
  Entry* entries = nullptr;   // [chunk][step][pair]
  Run* runs = nullptr;        // [chunk][step]
  int32_t* shares = nullptr;  // [chunk][block + 1]: the first step of each
  uint32_t* turns = nullptr;  // the same; zeros, with which the deterministic backward pass orders its sums
};

struct SortParams {
  Problem problem;
  Numbering numbering;
  SortedPairs sorted;
  uint64_t* counts =
      nullptr;  // [section][segment][tile]: zeros, then its pairs, then those of earlier segments
  RunSize* sizes = nullptr;  // [section][tile]
  int32_t segments = 0;      // of a section: each is one warp's
  int32_t segment_pairs = 0;
  int32_t blocks = 0;
  int32_t run_cost = 0;  // in steps
};

// What each pair of a chunk leaves for the merge: its rows of out or of dQ, in the order of the registers.
struct PairResults {
  void* words = nullptr;            // [pair][32 columns][row][lane of the row]: 16 bytes each
  PartialTotals* totals = nullptr;  // [pair][row]; only in the forward pass
  int32_t first_pair = 0;
};

struct ChunkParams {
  TensorMap q, k, v, d_out;
  Problem problem;
  Results results;
  View d_out_rows, deltas;
  View d_k, d_v;  // sums in fp32
  ScoreConstants constants;
  float inverse_scale = 0;
  Numbering numbering;
  SortedPairs sorted;  // of this chunk
  PairResults partial;
};

struct MergeParams {
  Problem problem;
  Results results;
  cuda::Rows to;
  Numbering numbering;
  const int32_t* ranks = nullptr;
  PairResults partial;
  Range bundles;
};

}  // namespace heedful::cuda::hopper::query_lists
