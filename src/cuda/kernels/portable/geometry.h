// How a kernel's work is cut into tiles, and where they lie in shared memory. Host and device share this.
#pragma once

#include "core/view.h"

namespace heedful::cuda::portable {

// Weights reach e^kSlack = 245 before the output is rescaled, which fp16 still holds.
constexpr float kSlack = 5.5F;

// A strip is the 32 bytes of a row that one product instruction reduces over; four make a panel.
constexpr int kStripBytes = 32;
constexpr int kPanelBytes = 128;

// Where `slices` warps share a row, each takes every `slices`th strip: this many. Zeros fill the rest.
HEEDFUL_INLINE constexpr int strips_per_slice(DType dtype, int columns, int slices) {
  return ceil_div(columns * size_of(dtype), kStripBytes * slices);
}

HEEDFUL_INLINE constexpr int tile_bytes(DType dtype, int rows, int columns, int slices) {
  return rows * round_up(strips_per_slice(dtype, columns, slices) * slices * kStripBytes, kPanelBytes);
}

// A block owns some rows, queries or keys, and streams the other side past them.
struct Tiling {
  DType dtype = DType::kAbsent;
  int head_dim = 0;
  int value_dim = 0;
  int slices = 1;     // warps that share the same rows
  int row_warps = 4;  // warps with different rows
  int fragments = 1;  // of 16 rows each, in a warp
  int step = 32;      // streamed rows
  int stages = 2;
  bool own_in_registers = false;

  HEEDFUL_INLINE constexpr int own_rows() const { return 16 * fragments * row_warps; }
  HEEDFUL_INLINE constexpr int threads() const { return 32 * row_warps * slices; }
  HEEDFUL_INLINE constexpr int head_bytes(int rows) const {
    return tile_bytes(dtype, rows, head_dim, slices);
  }
  HEEDFUL_INLINE constexpr int value_bytes(int rows) const {
    return tile_bytes(dtype, rows, value_dim, slices);
  }
};

enum class Pass : uint8_t {
  kForward,
  kQueryGradients,
  kKeyGradients,
  kAllGradients,
  kScoreSums,
  kDeltas,
  kCapturedGradients
};

HEEDFUL_INLINE constexpr bool streams_queries(Pass pass) {
  return pass == Pass::kKeyGradients || pass == Pass::kAllGradients;
}

// Byte offsets. "Head" tiles are q or k, and "value" tiles v or d_out. Before them all lies what the block
// knows of its work, where it takes no registers.
constexpr int kStateBytes = 128;
struct SharedMap {
  int own_head = 0;
  int own_value = 0;
  int streamed_head = 0;  // these three in stage 0
  int streamed_value = 0;
  int statistics = 0;  // lse, then delta, of each streamed query
  int stage_bytes = 0;
  int exchange = 0;         // the slices' partial products
  int score_gradients = 0;  // two tiles, on their way to d_q
  int zeros = 0;            // one for each streamed query
  int votes = 0;            // one for each warp
  int shares = 0;           // in the gradient of a captured tensor: each score, and its value's gradient
  int bytes = 0;
};

HEEDFUL_INLINE constexpr SharedMap shared_map(Pass pass, const Tiling& t) {
  const int score_bytes = t.own_rows() * t.step * 4;
  SharedMap map;
  const auto take = [&](bool wanted, int bytes) {
    const int offset = map.bytes;
    map.bytes += wanted ? bytes : 0;
    return offset;
  };
  take(true, kStateBytes);
  map.own_head = take(!t.own_in_registers, t.head_bytes(t.own_rows()));
  map.own_value = take(!t.own_in_registers && pass != Pass::kForward, t.value_bytes(t.own_rows()));
  map.streamed_head = take(true, t.head_bytes(t.step));
  map.streamed_value = take(true, t.value_bytes(t.step));
  map.statistics = take(streams_queries(pass), 2 * 4 * t.step);
  map.stage_bytes = map.bytes - map.streamed_head;
  take(true, (t.stages - 1) * map.stage_bytes);
  map.exchange = take(t.slices > 1, (pass == Pass::kForward ? 1 : 2) * t.slices * score_bytes);
  map.score_gradients = take(pass == Pass::kAllGradients, 2 * tile_bytes(t.dtype, t.own_rows(), t.step, 1));
  map.zeros = take(streams_queries(pass), 4 * t.step);
  map.votes = take(pass == Pass::kDeltas, t.threads() / 32 * 4);
  map.shares = take(pass == Pass::kCapturedGradients, t.row_warps * 16 * (t.step + 1) * 8);
  // The finished sums lie over everything else, with one more column against bank conflicts.
  if (pass == Pass::kScoreSums) map.bytes = greater(map.bytes, score_bytes + t.own_rows() * 4);
  return map;
}

// The kernels for derivatives hold a map once for the inputs, and once more for each direction.
HEEDFUL_INLINE constexpr int copy_bytes(const SharedMap& map) { return round_up(map.bytes, kPanelBytes); }

}  // namespace heedful::cuda::portable
