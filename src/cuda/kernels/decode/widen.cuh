// Copies the fp8 keys and values that are in use to 16 bits, times their scales. The copy of a paged cache is
// a pool of its own, with pages of the same size; any other has its source's shape.
#pragma once

#include "core/sequence.h"
#include "cuda/kernels/support/fp8_elements.cuh"
#include "cuda/kernels/support/widen_params.h"

namespace heedful::cuda::decoding {

// A sequence, and the keys that it needs in the copy. Kernels may read any key of a page that is in use.
struct KeysToCopy {
  Sequence s;
  int64_t first = 0;
  int64_t count = 0;
  bool wanted = false;

  HEEDFUL_DEVICE KeysToCopy(const CopyPlan& p, int64_t sequence) : s(p.sequence(sequence)) {
    Range keys{s.kv_start, s.kv_length};
    if (p.problem.page_table.given() || p.key_tile > 0) keys = s.keys_seen_by({0, s.q_length});
    if (!keys.empty()) {
      const auto unit = static_cast<int32_t>(p.key_tile > 0 ? p.key_tile : p.page_size.value());
      const int32_t begin = keys.begin - (keys.begin - (p.key_tile > 0 ? s.kv_start : 0)) % unit;
      first = begin;
      count = int64_t{(keys.end - 1 - begin) / unit + 1} * unit;
    }
    wanted = s.q_length > p.most_direct_queries && count <= p.room;
    if (!wanted) count = 0;
  }
};

// One block, in which each thread takes a run of sequences.
template <class Config>
struct PlanCopy {
  using Params = CopyPlan;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  static HEEDFUL_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    const int64_t run = ceil_div<int64_t>(p.problem.sequences(), kThreads);
    const int64_t first = thread_index() * run;
    const int64_t last = lesser(first + run, p.problem.sequences());
    int64_t mine = 0;
    HEEDFUL_NO_UNROLL
    for (int64_t i = first; i < last; ++i) mine += KeysToCopy(p, i).count;

    auto& of_warp = shared_memory<int64_t[kThreads / 32]>();
    int64_t end = running_sum(mine);
    if (lane() == 31) of_warp[thread_index() / 32] = end;
    sync_block();
    for (int warp = 0; warp < thread_index() / 32; ++warp) end += of_warp[warp];

    end -= mine;
    HEEDFUL_NO_UNROLL
    for (int64_t i = first; i < last; ++i) {
      const KeysToCopy keys(p, i);
      p.origins[i] = end - keys.first;
      p.ends[i] = end += keys.count;
      const bool copied = keys.wanted && end <= p.room;
      *p.copied_lengths.at<int32_t>(keys.s.batch) = copied ? keys.s.q_length : 0;
      *p.direct_lengths.at<int32_t>(keys.s.batch) = copied ? 0 : keys.s.q_length;
    }
  }
};

// A warp takes all heads of one key at a time.
template <class Config>
struct Widen {
  using Params = WidenParams;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  struct Move {
    BatchIndex from, to;
    int64_t row;
  };

  template <class Scale>
  static HEEDFUL_DEVICE void widen(const Problem& problem, const View& from, const WidenedTensor& tensor,
                                   int columns, const Move& move, Scale scale_of) {
    if (!tensor.to.given()) return;
    const int64_t source = from.offset(move.from, 0, move.row);
    const int64_t target = tensor.to.offset(move.to, 0, move.row);
    HEEDFUL_NO_UNROLL
    for (int64_t piece = lane(); piece < problem.kv_heads * tensor.pieces.value(); piece += 32) {
      int64_t head = piece;
      const int64_t column = tensor.pieces.peel(head) * kPiece;
      float x[kPiece];
      load_fp8_piece(x, {from, tensor.from_aligned}, source + from.offset({}, head, 0, column),
                     columns - column, scale_of(head));
      Rows to{tensor.to, true};
      to.view.dtype = Config::kType;
      store_piece(to, target + head * to.view.head + column, kPiece, x);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    const CopyPlan& plan = p.plan;
    const Problem& problem = plan.problem;
    const int64_t total = plan.total();
    const int64_t warps = int64_t{block_count()} * (kThreads / 32);
    HEEDFUL_NO_UNROLL
    for (int64_t n = int64_t{block_index()} * (kThreads / 32) + thread_index() / 32; n < total; n += warps) {
      const int64_t sequence = plan.sequence_at(n);
      if (plan.ends[sequence] > plan.room) return;
      const int64_t key = n - plan.origins[sequence];
      const Sequence s = plan.sequence(sequence);
      const BatchIndex batch = s.batch;
      Move move{batch, batch, s.kv_first_row + key};
      if (problem.page_table.given()) {
        int64_t page = key;
        int64_t new_page = n;
        plan.page_size.peel(new_page);
        const int64_t row = plan.page_size.peel(page);
        move = {{0, pool_page(problem, batch, page)}, {0, new_page}, row};
        if (row == 0 && lane() == 0)
          *p.page_table.at<int32_t>(batch, 0, 0, page) = static_cast<int32_t>(new_page);
      }
      if (key < s.kv_start || key >= s.kv_length) continue;
      // q's scale goes into k too, which leaves q exact.
      widen(problem, problem.k, p.k, problem.head_dim, move, [&](int64_t head) {
        return scale_at(problem.q_scale, batch, head) * scale_at(problem.k_scale, batch, head);
      });
      widen(problem, problem.v, p.v, problem.value_dim, move,
            [&](int64_t head) { return scale_at(problem.v_scale, batch, head); });
    }
  }
};

}  // namespace heedful::cuda::decoding
