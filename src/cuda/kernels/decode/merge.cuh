// Merges the partial results of split lines, in a fixed order. Neighbouring lanes divide the shares of one
// piece of one row.
#pragma once

#include "cuda/kernels/decode/rows.cuh"

namespace heedful::cuda::decoding {

template <class Config>
struct Merge {
  using Params = decoding::Params;
  static constexpr int kThreads = kMergeThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kInFlight = 4;

  static HEEDFUL_DEVICE void run(const Params& p) {
    uint32_t index = static_cast<uint32_t>(block_index()) * kThreads + thread_index();
    const auto peel = [&](int64_t size) {
      const uint32_t rest = index % static_cast<uint32_t>(size);
      index /= static_cast<uint32_t>(size);
      return static_cast<int>(rest);
    };
    const int first = peel(p.share_lanes);
    const int column = peel(p.partial_floats / kPiece - 1) * kPiece;
    const int row = peel(p.used_rows);
    const int kv_head = peel(p.problem.kv_heads);

    wait_for_previous_kernel();
    SplitLine line = index < static_cast<uint32_t>(p.line_count) ? p.lines[index] : SplitLine{};
    if (!any_lane(line.shares > 1)) return;
    const Sequence s{.batch = line.batch, .q_first_row = line.q_first_row, .q_length = line.q_length};
    const Row at = row_of(p, s, kv_head, line.row_tile * p.tile_rows + row);
    if (line.shares < 2 || at.query == s.q_length) line.shares = 0;

    Partial total;
    HEEDFUL_NO_UNROLL
    for (int share = first; share < line.shares; share += kInFlight * p.share_lanes) {
      Partial parts[kInFlight];
      HEEDFUL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int n = share + i * p.share_lanes;
        const float* from = p.partial(2 * (line.first_share + n) + (n == 0 ? 1 : 0), kv_head, row);
        if (n < line.shares) parts[i] = Partial::read(from, column, p.partial_floats);
      }
      HEEDFUL_UNROLL
      for (const Partial& part : parts) total.add(part);
    }
    HEEDFUL_NO_UNROLL
    for (int distance = 1; distance < p.share_lanes; distance *= 2) {
      Partial other{{}, shuffle_xor(total.reference, distance), shuffle_xor(total.sum, distance)};
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i) other.out[i] = shuffle_xor(total.out[i], distance);
      total.add(other);
    }
    if (line.shares > 0 && first == 0) total.finish(p, s, at, column);
  }
};

}  // namespace heedful::cuda::decoding
