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

  struct Task {
    int first_share, column, row, kv_head;
  };

  static HEEDFUL_DEVICE void merge(const Params& p, const SplitLine& line, const Task& task, bool real) {
    const Sequence s{.batch = line.batch, .q_first_row = line.q_first_row, .q_length = line.q_length};
    const Row at = row_of(p, s, task.kv_head, line.row_tile * p.tile_rows + task.row);
    const int shares = line.shares < 2 || at.query == s.q_length ? 0 : line.shares;
    if (!any_lane(shares > 0)) return;

    Partial total;
    HEEDFUL_NO_UNROLL
    for (int share = task.first_share; share < shares; share += kInFlight * p.share_lanes) {
      Partial parts[kInFlight];
      HEEDFUL_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int n = share + i * p.share_lanes;
        const float* from = p.partial(2 * (line.first_share + n) + (n == 0 ? 1 : 0), task.kv_head, task.row);
        if (real && n < shares) parts[i] = Partial::read(from, task.column, p.partial_floats);
      }
      total.add(parts);
    }
    HEEDFUL_NO_UNROLL
    for (int distance = 1; distance < p.share_lanes; distance *= 2) {
      Partial other[1] = {{{}, shuffle_xor(total.reference, distance), shuffle_xor(total.sum, distance)}};
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i) other[0].out[i] = shuffle_xor(total.out[i], distance);
      total.add(other);
    }
    total.finish<Config>(p, s, at, task.column, real && shares > 0 && task.first_share == 0);
  }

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

    // The kernel starts early, and is so short that fetching its instructions from memory would take most of
    // its time. So it first goes through them idly, on a line that is not there.
    HEEDFUL_NO_UNROLL
    for (int round = p.idle_rounds; round >= 0; --round) {
      SplitLine line{.q_length = p.tile_rows, .shares = 2};
      if (round == 0) {
        wait_for_previous_kernel();
        line = index < static_cast<uint32_t>(p.line_count) ? p.lines[index] : SplitLine{};
      }
      merge(p, line, {first, column, row, kv_head}, round == 0);
    }
  }
};

}  // namespace heedful::cuda::decoding
