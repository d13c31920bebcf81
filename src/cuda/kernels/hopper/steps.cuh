// The producer warps alone decide which steps a work tile has, and describe each to the consumer warps.
#pragma once

#include "core/dropout.h"
#include "cuda/kernels/schedule/pipe.cuh"
#include "cuda/kernels/scores/visibility.cuh"
#include "cuda/kernels/sparse/walk.cuh"

namespace heedful::cuda::hopper {

// Beside kFirstStep and kLastStep.
constexpr uint32_t kOnEdge = 4;    // some scores are hidden by position
constexpr uint32_t kZeroBias = 8;  // so no tile of it is loaded
constexpr uint32_t kNoWork = 16;   // it only stands in for the steps of a work tile that has none
constexpr uint32_t kHugeLse = 32;
// Of the tile's first half; the next bit says the same of the second.
constexpr uint32_t kIdle = 64;           // no score is visible
constexpr uint32_t kPartial = 1U << 16;  // some may be hidden by more than their position
constexpr uint32_t kHasBits = 1U << 18;  // a slot of the TileBits says all that is hidden, by position too

// One of four zeros that ptxas cannot see through: no flag has bits 12 to 15. Products that share an operand
// add different ones to its address, or its descriptors would be kept in registers between them.
HEEDFUL_DEVICE int hidden_zero(uint32_t flags, int which) {
  return static_cast<int>(flags >> (12 + which) & 1);
}

template <class Config>
HEEDFUL_DEVICE uint32_t flags_of(Meeting meeting) {
  uint32_t flags =
      Config::kScansBias && ((meeting.half(0) | meeting.half(1)) & kSomeBias) == 0 ? kZeroBias : 0;
  HEEDFUL_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (meeting.half(half) == 0) flags |= kIdle << half;
    if (kHasTables<Config> && (meeting.half(half) & kSomeHidden) != 0) flags |= kPartial << half;
  }
  return flags;
}

class alignas(16) Step {
 public:
  Step() = default;
  // It is on an edge if it has fewer than `whole_keys`.
  HEEDFUL_DEVICE Step(const Sequence& sequence, int32_t head, Range queries, Range keys, int whole_keys,
                      bool brings_keys)
      : flags_(keys.size() << kKeysShift), first_(brings_keys ? keys.begin : queries.begin), head_(head) {
    const Diagonals seen = diagonals_at(sequence, queries.begin, keys.begin);
    diagonals_ = static_cast<uint32_t>(seen.lowest) << 16 | static_cast<uint16_t>(seen.highest);
    if (keys.size() < whole_keys || seen.lowest > 1 - queries.size() || seen.highest < keys.size() - 1)
      flags_ |= kOnEdge;
  }

  // Of gathered keys, with a bit for each that is there.
  HEEDFUL_DEVICE Step(uint32_t present, uint32_t flags)
      : flags_(flags), first_(0), head_(0), diagonals_(present) {}

  HEEDFUL_DEVICE uint32_t present() const { return diagonals_; }
  HEEDFUL_DEVICE void add_flags(uint32_t flags) { flags_ |= flags; }
  // Of the TileBits, or -1. It replaces the diagonals.
  HEEDFUL_DEVICE void set_slot(int32_t slot) {
    if (slot < 0) return;
    flags_ |= kHasBits;
    diagonals_ = slot;
  }
  HEEDFUL_DEVICE uint32_t slot() const { return diagonals_; }
  HEEDFUL_DEVICE uint32_t flags() const { return flags_; }
  // The first key or query of the tile that the step brings.
  HEEDFUL_DEVICE int32_t first() const { return first_; }
  HEEDFUL_DEVICE int32_t head() const { return head_; }
  HEEDFUL_DEVICE int keys() const { return static_cast<int>(flags_ >> kKeysShift); }
  // From the tile's corner.
  HEEDFUL_DEVICE Diagonals diagonals() const {
    return {static_cast<int32_t>(diagonals_) >> 16, static_cast<int16_t>(diagonals_)};
  }

 private:
  static constexpr int kKeysShift = 20;

  uint32_t flags_;  // and, above them, the number of keys
  int32_t first_;
  int32_t head_;
  uint32_t diagonals_;
};

}  // namespace heedful::cuda::hopper
