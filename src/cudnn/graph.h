// One pass as cuDNN sees it. A plan depends on nothing else, so this is the key of the plan cache too.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>

#include "core/view.h"

namespace heedful::cuda::cudnn {

// The tensors. The first kPackable may be packed, and then slot kOffsets + slot has their offsets.
enum Slot : uint8_t {
  kQ,
  kOut,
  kStats,
  kDOut,
  kDQ,
  kK,
  kV,
  kDK,
  kDV,
  kPackable,
  kBias = kPackable,
  kDBias,
  kSinks,
  kQLengths,
  kKvLengths,
  kKPages,
  kVPages,
  kSeed,
  kSeedOffset,
  kOffsets,
  kSlots = kOffsets + kPackable
};

// The axes are batch, head, row and column.
struct Tensor {
  DType dtype = DType::kAbsent;
  std::array<int64_t, 4> sizes{};
  std::array<int64_t, 4> strides{};

  bool given() const { return dtype != DType::kAbsent; }
  auto operator<=>(const Tensor&) const = default;
};

// Query i keeps the keys j with i - left < j - shift <= i + right. The shift is 0, or if bottom_right the
// sequence's key count minus its query count.
struct Band {
  std::optional<int> left;   // at least 1
  std::optional<int> right;  // at least 0
  bool bottom_right = false;

  auto operator<=>(const Band&) const = default;
};

struct Graph {
  std::array<Tensor, kSlots> tensors;
  Band band;
  float scale = 1;
  float dropout = 0;
  bool deterministic = false;
  int64_t packed_queries = 0;  // at least the totals; they size the backward pass's workspace
  int64_t packed_keys = 0;
  int device_index = 0;

  bool backward() const { return tensors[kDOut].given(); }
  auto operator<=>(const Graph&) const = default;
};

using Pointers = std::array<void*, kSlots>;

}  // namespace heedful::cuda::cudnn
