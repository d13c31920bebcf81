// Finds a block's share of all the steps, from lengths that only the device may know.
#pragma once

#include "cuda/kernels/decode/rows.cuh"
#include "cuda/kernels/portable/tile.cuh"

namespace heedful::cuda::decoding {

// The lines of one sequence, which all have the same steps. There is always one, and it always costs
// something, so that some block writes its result.
template <int kRows, int kStep>
struct Lines {
  Sequence sequence;
  Range keys;
  int32_t steps;
  int64_t count, cost;

  HEEDFUL_DEVICE Lines(const Params& p, int64_t index)
      : sequence(sequence_of(p.problem, batch_of(p.problem, index))),
        keys(sequence.keys_seen_by({0, sequence.q_length})),
        steps(ceil_div(keys.size(), kStep)),
        count(greater<int64_t>(ceil_div<int64_t>(sequence.q_length * p.group.value(), kRows), 1)),
        cost(greater<int64_t>(steps + p.line_cost, 1)) {}

 private:
  static HEEDFUL_DEVICE BatchIndex batch_of(const Problem& problem, int64_t index) {
    return problem.outer_batch == 1 ? BatchIndex{0, index} : problem.batch_index(index);
  }
};

struct Share {
  int64_t quota = 0;     // share s has the steps from s * quota
  int64_t sequence = 0;  // the one in which it begins; beyond the last if it is empty
  int64_t start = 0;     // that sequence's first step
};

// Every block sums the costs by itself: that is quicker than a launch. It uses the start of shared memory.
template <int kThreads, class Lines>
HEEDFUL_DEVICE Share find_share(const Params& p, int share) {
  constexpr int kWarps = kThreads / 32;
  struct Shared {
    int64_t of_warp[kWarps];
    int64_t sequence, start;
  };
  Shared& shared = shared_memory<Shared>();
  const auto cost_of = [&](int64_t sequence) {
    const Lines lines(p, sequence);
    return lines.count * lines.cost;
  };

  const int64_t sequences = p.problem.sequences();
  const int64_t each = ceil_div<int64_t>(sequences, kThreads);
  int64_t sequence = thread_index() * each;
  int64_t mine = 0;
  HEEDFUL_NO_UNROLL
  for (int64_t i = sequence; i < lesser(sequence + each, sequences); ++i) mine += cost_of(i);
  int64_t end = mine;
  HEEDFUL_UNROLL
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = shuffle(end, greater(lane() - distance, 0));
    if (lane() >= distance) end += earlier;
  }
  if (lane() == 31) shared.of_warp[thread_index() / 32] = end;
  sync_block();

  int64_t total = 0;
  HEEDFUL_UNROLL
  for (int warp = 0; warp < kWarps; ++warp) {
    if (warp == thread_index() / 32) end += total;
    total += shared.of_warp[warp];
  }
  const int64_t quota = ceil_div<int64_t>(total, p.shares);
  const int64_t begin = share * quota;
  if (begin >= total) return {quota, sequences, total};
  int64_t start = end - mine;
  if (start <= begin && begin < end) {
    HEEDFUL_NO_UNROLL
    for (int64_t left = each; left > 1; --left, ++sequence) {
      const int64_t cost = cost_of(sequence);
      if (start + cost > begin) break;
      start += cost;
    }
    shared.sequence = sequence;
    shared.start = start;
  }
  sync_block();
  const Share found{quota, shared.sequence, shared.start};
  sync_block();
  return found;
}

}  // namespace heedful::cuda::decoding
