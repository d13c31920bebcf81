// The small kernels before and after the backward pass over lists of single tokens.
#pragma once

#include "cuda/kernels/hopper/token_params.h"
#include "cuda/kernels/hopper/wide_plan.cuh"
#include "cuda/kernels/scores/list_bits.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::hopper {

// A block keeps the keys of one list that its query sees, and deals them into ascending buckets. The sums of
// all keys may be far larger than L2; but blocks that go through the keys together add to few at a time.
template <class Config>
struct SortTokens {
  using Params = TokenParams;
  static constexpr int kThreads = kTokenBuckets;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE TokenList locate(const Problem& problem, int32_t index) {
    const Side& side = problem.queries;
    const int32_t row = index % side.rows;
    const auto kv_head = static_cast<int32_t>(index / side.rows % problem.kv_heads);
    const int64_t line = index / side.rows / problem.kv_heads;
    if (!side.offsets.given()) return {problem.batch_index(line), kv_head, row, 0};
    return {batch_around(problem, side, {line, 0}, row), kv_head, row, 0};
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<SortedTokens>();
    const Problem& problem = params.problem;
    TokenList list = locate(problem, block_index());
    const Sequence s = sequence_of(problem, list.batch);
    const int32_t query = list.row - s.q_first_row;
    const Range seen = query >= 0 ? s.keys_seen_by({query, query + 1}) : Range{};
    const int64_t first = first_entry(problem, s, list.kv_head * problem.group(), query);
    const int32_t of_bucket = seen.size() / kTokenBuckets + 1;
    const auto for_each_key = [&](auto visit) {
      constexpr int kAtOnce = 8;
      for (int32_t entry = thread_index(); entry < problem.index_count && !seen.empty();
           entry += kAtOnce * kThreads) {
        int64_t keys[kAtOnce];
        HEEDFUL_UNROLL
        for (int n = 0; n < kAtOnce; ++n)
          keys[n] = first_listed_key(problem, first, lesser(entry + n * kThreads, problem.index_count - 1));
        HEEDFUL_UNROLL
        for (int n = 0; n < kAtOnce; ++n) {
          if (entry + n * kThreads < problem.index_count && keys[n] >= seen.begin && keys[n] < seen.end)
            visit(static_cast<int32_t>(keys[n]), static_cast<int32_t>(keys[n] - seen.begin) / of_bucket);
        }
      }
    };

    shared.counts[thread_index()] = 0;
    sync_block();
    for_each_key([&](int32_t, int32_t bucket) { atomic_add(&shared.counts[bucket], 1U); });
    sync_block();
    if (thread_index() < 32) {
      uint32_t total = 0;
      for (int bucket = lane(); bucket < kTokenBuckets; bucket += 32) {
        const uint32_t end = total + running_sum(shared.counts[bucket]);
        shared.counts[bucket] = end - shared.counts[bucket];
        total = shuffle(end, 31);
      }
      if (lane() == 0) shared.total = static_cast<int32_t>(total);
    }
    sync_block();
    const int32_t count = shared.total;
    int32_t* keys = params.keys + int64_t{block_index()} * params.list_pitch;
    for_each_key([&](int32_t key, int32_t bucket) {
      const uint32_t place = atomic_add(&shared.counts[bucket], 1U);
      (place < kStagedTokens ? shared.staged : keys)[place] = s.kv_first_row + key;
    });
    sync_block();
    list.steps = ceil_div(count, kTokenStep);
    for (int32_t place = thread_index(); place < list.steps * kTokenStep; place += kThreads) {
      if (place >= count || place < kStagedTokens) keys[place] = place < count ? shared.staged[place] : -1;
    }
    if (thread_index() == 0) params.lists[block_index()] = list;
  }
};

// A block turns a few keys' sums into their rows of dK and dV.
template <class Config>
struct FinishTokenSums {
  using Params = TokenParams;
  static constexpr int kColumns = Config::kKeyColumns + Config::kValueColumns;
  static constexpr int kThreads = round_up(kColumns / 8, 32);
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void store(const View& to, int64_t element, const float (&x)[8], float factor) {
    if constexpr (Config::kGradientType == DType::kFloat32) {
      auto* fours = reinterpret_cast<Floats4*>(static_cast<float*>(to.data) + element);
      HEEDFUL_UNROLL
      for (int i = 0; i < 8; i += 4)
        fours[i / 4] = {{x[i] * factor, x[i + 1] * factor, x[i + 2] * factor, x[i + 3] * factor}};
    } else {
      Words4 pairs{};
      HEEDFUL_UNROLL
      for (int i = 0; i < 8; i += 2)
        pairs.word[i / 2] = pack<Config::kGradientType>(x[i] * factor, x[i + 1] * factor);
      *reinterpret_cast<Words4*>(static_cast<uint16_t*>(to.data) + element) = pairs;
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    const Problem& problem = params.problem;
    const int column = 8 * thread_index();
    if (column >= kColumns) return;
    const int32_t of_head = ceil_div(problem.keys.rows, kFinishedKeys);
    const auto kv_heads = static_cast<int32_t>(problem.kv_heads);
    const int32_t first_row = block_index() % of_head * kFinishedKeys;
    const int32_t head = block_index() / of_head % kv_heads;
    const int32_t line = block_index() / of_head / kv_heads;
    const BatchIndex batch = problem.keys.offsets.given() ? BatchIndex{line, 0} : problem.batch_index(line);
    float x[kFinishedKeys][8];
    HEEDFUL_UNROLL
    for (int n = 0; n < kFinishedKeys; ++n) {
      const float* sums = params.sums.at<float>(batch, head, lesser(first_row + n, problem.keys.rows - 1));
      HEEDFUL_UNROLL
      for (int i = 0; i < 8; ++i) x[n][i] = sums[token_sum_place(column + i, kColumns / kPanelColumns)];
    }
    const bool of_values = column >= Config::kKeyColumns;
    const View& to = of_values ? params.gradients.d_v : params.gradients.d_k;
    HEEDFUL_UNROLL
    for (int n = 0; n < kFinishedKeys; ++n) {
      if (first_row + n >= problem.keys.rows) break;
      store(to, to.offset(batch, head, first_row + n, of_values ? column - Config::kKeyColumns : column),
            x[n], of_values ? 1 : params.constants.scale);
    }
  }
};

}  // namespace heedful::cuda::hopper
