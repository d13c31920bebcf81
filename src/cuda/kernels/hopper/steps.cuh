// The loading warp alone decides which steps an item has, and describes each to the warps that compute.
#pragma once

#include "core/dropout.h"
#include "cuda/kernels/hopper/pipe.cuh"
#include "cuda/kernels/scores/tile_map.h"

namespace heedful::cuda::hopper {

constexpr uint32_t kFirstStep = 1;
constexpr uint32_t kLastStep = 2;
constexpr uint32_t kOnEdge = 4;   // some scores are hidden by position
constexpr uint32_t kPartial = 8;  // some may be hidden by the mask or the segments
constexpr uint32_t kNoMoreWork = 16;

HEEDFUL_DEVICE bool hides(uint32_t flags) { return (flags & (kOnEdge | kPartial)) != 0; }

template <class Config>
constexpr bool kIsSparse = Config::kMask || Config::kSegments;

struct alignas(16) Step {
  uint32_t flags;
  int32_t first;  // the first key or query of the tile that the step brings
  int32_t head;
  DropoutStream dropout;
};

// Walks 0 .. count - 1, passing over the steps that the mask or the segments leave empty. For a whole warp,
// which looks at 32 steps at a time; coverage_of(n) gives the bits of tile_map.h.
template <bool kSparse>
class StepFinder {
 public:
  HEEDFUL_DEVICE explicit StepFinder(int32_t count) : count_(count) {}

  HEEDFUL_DEVICE bool done() const { return index_ >= count_; }
  HEEDFUL_DEVICE int32_t index() const { return index_; }
  HEEDFUL_DEVICE int32_t left() const { return count_ - index_; }
  HEEDFUL_DEVICE uint32_t flags() const {
    return kSparse && !done() && (partial_ >> index_ % 32 & 1) != 0 ? kPartial : 0;
  }

  // Also finds the first step.
  template <class Function>
  HEEDFUL_DEVICE void advance(Function coverage_of) {
    ++index_;
    if constexpr (kSparse) {
      while (!done()) {
        if (index_ % 32 == 0) {
          const uint32_t coverage = lane() < left() ? coverage_of(index_ + lane()) : 0;
          visible_ = ballot((coverage & kSomeVisible) != 0);
          partial_ = ballot((coverage & kSomeHidden) != 0);
        }
        const uint32_t ahead = visible_ >> index_ % 32;
        if (ahead != 0) {
          index_ += lowest_bit(ahead);
          return;
        }
        index_ = (index_ | 31) + 1;
      }
    }
  }

 private:
  int32_t count_;
  int32_t index_ = -1;
  uint32_t visible_ = 0;
  uint32_t partial_ = 0;
};

// How many of 0 .. count - 1 a StepFinder would visit. For a whole warp.
template <class Config, class Function>
HEEDFUL_DEVICE int32_t count_steps(int32_t count, Function coverage_of) {
  if constexpr (!kIsSparse<Config>) return count;
  int32_t found = 0;
  HEEDFUL_NO_UNROLL
  for (int32_t first = 0; first < count; first += 32) {
    found += count_bits(ballot(first + lane() < count && (coverage_of(first + lane()) & kSomeVisible) != 0));
  }
  return found;
}

}  // namespace heedful::cuda::hopper
