// A block's share of all the steps, from lengths that only the device may know, and its walk through it.
#pragma once

#include "cuda/kernels/decode/rows.cuh"

namespace heedful::cuda::decoding {

// The part of one line that lies in a share.
struct Piece {
  Sequence sequence;
  int64_t kv_head;
  int32_t first_row;
  Range keys;
  int32_t slot;  // for its partial result; negative if it is the whole line
};

// It lives in shared memory.
template <class Config, int kThreads>
class Share {
 public:
  // All threads call this; it ends without a barrier.
  HEEDFUL_DEVICE void find(const Params& p) {
    int32_t index = block_index();
    const int32_t kv_head = p.kv_heads.peel(index);
    if constexpr (Config::kRagged) {
      find_by_lengths(p, index);
    } else if (thread_index() == 0) {
      quota_ = p.quota;
      sequence_ = index * p.quota;
      start_ = -p.sequence_cost.peel(sequence_);
    }
    if (thread_index() != 0) return;
    index_ = index;
    piece_.kv_head = kv_head;
    line_ = 0;
    if (records(p) && !p.lines_by_sequence) p.lines[index] = {};
  }

  // All threads call this, and then have the next piece, or null.
  HEEDFUL_DEVICE const Piece* next(const Params& p) {
    sync_block();
    if (thread_index() == 0) has_piece_ = advance(p);
    sync_block();
    return has_piece_ ? &piece_ : nullptr;
  }

 private:
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kRows = 16 * Config::kRowWarps;
  static constexpr int kOverhead = Config::kRagged ? kLineOverhead : 0;

  static HEEDFUL_DEVICE Lines lines_at(const Params& p, int64_t sequence) {
    if constexpr (Config::kRagged) {
      return lines_of(sequence_of(p.problem, p.batch_of(sequence)), p.group.value(), kRows, Config::kStep,
                      kOverhead);
    } else {
      Lines lines = p.each;
      lines.sequence.batch = p.batch_of(sequence);
      return lines;
    }
  }

  HEEDFUL_DEVICE bool records(const Params& p) const { return p.lines != nullptr && piece_.kv_head == 0; }

  // Every block sums all the costs by itself, which is quicker than a launch. Each thread takes a run of
  // sequences, and the one in whose run the share begins says so.
  HEEDFUL_DEVICE void find_by_lengths(const Params& p, int32_t index) {
    const int64_t sequences = p.problem.sequences();
    const int64_t run = ceil_div<int64_t>(sequences, kThreads);
    const int64_t first = thread_index() * run;
    int64_t mine = 0;
    HEEDFUL_NO_UNROLL
    for (int64_t i = first; i < lesser(first + run, sequences); ++i) mine += lines_at(p, i).total_cost();
    int64_t end = mine;
    HEEDFUL_UNROLL
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = shuffle(end, greater(lane() - distance, 0));
      if (lane() >= distance) end += earlier;
    }
    if (lane() == 31) of_warp_[thread_index() / 32] = end;
    if (thread_index() == 0) {
      sequence_ = sequences;
      quota_ = start_ = 0;
    }
    sync_block();

    int64_t total = 0;
    HEEDFUL_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) {
      if (warp == thread_index() / 32) end += total;
      total += of_warp_[warp];
    }
    const int64_t quota = ceil_div<int64_t>(total, p.shares);
    const int64_t begin = index * quota;
    if (begin < end - mine || begin >= end) return;
    quota_ = quota;
    sequence_ = first;
    start_ = end - mine - begin;
  }

  HEEDFUL_DEVICE bool advance(const Params& p) {
    HEEDFUL_NO_UNROLL
    while (sequence_ < p.problem.sequences() && start_ < quota_) {
      const Lines lines = lines_at(p, sequence_);
      const int64_t sequence = sequence_;
      const int32_t line = line_;
      const int64_t start = start_;
      const int64_t end = start + lines.cost;
      start_ = end;
      line_ = line + 1 == lines.count ? 0 : line + 1;
      if (line + 1 == lines.count) ++sequence_;
      if (end <= 0) continue;

      const auto key_at = [&](int64_t position) {
        const int64_t offset = (position - start - kOverhead) * Config::kStep;
        return lines.keys.begin + static_cast<int32_t>(clamped<int64_t>(offset, 0, lines.keys.size()));
      };
      const Sequence& s = lines.sequence;
      piece_.sequence = s;
      piece_.first_row = line * kRows;
      piece_.keys = {key_at(0), key_at(quota_)};
      piece_.slot = end > quota_ ? 2 * index_ + 1 : -1;
      if (start < 0) {
        piece_.slot = 2 * index_;
      } else if (records(p)) {
        const auto shares = static_cast<int32_t>(ceil_div(end, quota_));
        p.lines[p.lines_by_sequence ? sequence : index_] = {s.batch, s.q_first_row, s.q_length,
                                                            line,    index_,        shares};
      }
      return true;
    }
    return false;
  }

  Piece piece_;
  int64_t of_warp_[kWarps];
  int64_t quota_;  // the share's steps
  // The next line, and its first step, counted from the share's first.
  int64_t sequence_;
  int64_t start_;
  int32_t line_;
  int32_t index_;
  bool has_piece_;
};

}  // namespace heedful::cuda::decoding
