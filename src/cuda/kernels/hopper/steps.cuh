// The loading warp alone decides which steps an item has, and describes each to the warps that compute.
#pragma once

#include "core/dropout.h"
#include "cuda/kernels/hopper/pipe.cuh"
#include "cuda/kernels/scores/tile_map.h"
#include "cuda/kernels/scores/visibility.cuh"

namespace heedful::cuda::hopper {

constexpr uint32_t kFirstStep = 1;
constexpr uint32_t kLastStep = 2;
constexpr uint32_t kOnEdge = 4;   // some scores are hidden by position
constexpr uint32_t kPartial = 8;  // some may be hidden by the mask or the segments
constexpr uint32_t kNoWork = 16;  // it only stands in for the steps of an item that has none
constexpr uint32_t kHugeLse = 32;
constexpr uint32_t kIdle = 64;  // no query sees the first 64 keys; the next bit says that of the second 64

HEEDFUL_DEVICE bool hides(uint32_t flags) { return (flags & (kOnEdge | kPartial)) != 0; }

// One of four zeros that ptxas cannot see through: no flag has bits 12 to 15. Products that share an operand
// add different ones to its address, or its descriptors would be kept in registers between them.
HEEDFUL_DEVICE int hidden_zero(uint32_t flags, int which) {
  return static_cast<int>(flags >> (12 + which) & 1);
}

template <class Config>
constexpr bool kIsSparse = Config::kMask || Config::kSegments;

class alignas(16) Step {
 public:
  Step() = default;
  // It is on an edge if it has fewer than `whole_keys`.
  HEEDFUL_DEVICE Step(const Sequence& sequence, int32_t head, Range queries, Range keys, int whole_keys,
                      bool brings_keys)
      : flags_(keys.size() << 16), first_(brings_keys ? keys.begin : queries.begin), head_(head) {
    const Diagonals seen = diagonals_at(sequence, queries.begin, keys.begin);
    diagonals_ = static_cast<uint32_t>(seen.lowest) << 16 | static_cast<uint16_t>(seen.highest);
    if (keys.size() < whole_keys || seen.lowest > 1 - queries.size() || seen.highest < keys.size() - 1)
      flags_ |= kOnEdge;
  }

  HEEDFUL_DEVICE void add_flags(uint32_t flags) { flags_ |= flags; }
  HEEDFUL_DEVICE uint32_t flags() const { return flags_; }
  // The first key or query of the tile that the step brings.
  HEEDFUL_DEVICE int32_t first() const { return first_; }
  HEEDFUL_DEVICE int32_t head() const { return head_; }
  HEEDFUL_DEVICE int keys() const { return static_cast<int>(flags_ >> 16); }
  // From the tile's corner.
  HEEDFUL_DEVICE Diagonals diagonals() const {
    return {static_cast<int32_t>(diagonals_) >> 16, static_cast<int16_t>(diagonals_)};
  }

 private:
  uint32_t flags_;  // and, in the upper half, the number of keys
  int32_t first_;
  int32_t head_;
  uint32_t diagonals_;
};

// Of steps first .. first + 31, those before `count` in which the mask and the segments leave a score.
template <class Coverage>
HEEDFUL_DEVICE uint32_t visible_steps(int32_t first, int32_t count, Coverage coverage_of) {
  return ballot(lane() < count - first && (coverage_of(first + lane()) & kSomeVisible) != 0);
}

// The functions below are for a whole warp. coverage_of(n) gives step n's bits of tile_map.h.

template <bool kSparse, class Coverage>
HEEDFUL_DEVICE int32_t count_steps(int32_t count, Coverage coverage_of) {
  int32_t found = kSparse ? 0 : count;
  HEEDFUL_NO_UNROLL
  for (int32_t first = 0; kSparse && first < count; first += 32)
    found += count_bits(visible_steps(first, count, coverage_of));
  return found;
}

// -1 if there is none.
template <bool kSparse, class Coverage>
HEEDFUL_DEVICE int32_t last_step(int32_t count, Coverage coverage_of) {
  if constexpr (kSparse) {
    HEEDFUL_NO_UNROLL
    for (int32_t first = (count - 1) & ~31; first >= 0; first -= 32) {
      const uint32_t visible = visible_steps(first, count, coverage_of);
      if (visible != 0) return first + highest_bit(visible);
    }
  }
  return kSparse ? -1 : count - 1;
}

// Visits step `last` and the steps before it that are not empty. One warp is too slow to work out a step's
// addresses in the time of a step, so each lane prepares one of 32 with prepare(n). Then all lanes call
// visit(what they prepared, the step's lane, its flags, how many may follow).
template <bool kSparse, class Coverage, class Prepare, class Visit>
HEEDFUL_DEVICE void for_each_step(int32_t last, Coverage coverage_of, Prepare prepare, Visit visit) {
  uint32_t flags = kFirstStep;
  HEEDFUL_NO_UNROLL
  for (int32_t first = 0; first <= last; first += 32) {
    const int32_t own = lesser(first + lane(), last);
    const uint32_t coverage = kSparse ? coverage_of(own) : kSomeVisible;
    const uint32_t partial = kSparse ? ballot(coverage != kSomeVisible) : 0;
    uint32_t visible = ballot(own == first + lane() && (own == last || (coverage & kSomeVisible) != 0));
    if (visible == 0) continue;
    const auto prepared = prepare(own);
    HEEDFUL_NO_UNROLL
    for (; visible != 0; visible &= visible - 1, flags = 0) {
      const int owner = lowest_bit(visible);
      const int32_t left = last - first - owner;
      visit(prepared, owner,
            flags | (left == 0 ? kLastStep : 0) | ((partial >> owner & 1) != 0 ? kPartial : 0), left);
    }
  }
}

}  // namespace heedful::cuda::hopper
