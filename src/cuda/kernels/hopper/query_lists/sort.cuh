// Turns the lists around: a counting sort of each section's pairs by key tile. A warp counts a segment of
// them in order, so every run is in the order of its queries, on any schedule.
#pragma once

#include "cuda/kernels/hopper/query_lists/params.h"
#include "cuda/kernels/schedule/wide_sums.cuh"
#include "cuda/kernels/scores/list_bits.cuh"

namespace heedful::cuda::hopper::query_lists {

// The sequence that has the bundle's query, unless that is padding.
HEEDFUL_DEVICE Sequence sequence_around(const Problem& problem, const Bundle& bundle) {
  return sequence_of(problem, batch_around(problem, problem.queries, bundle.line, bundle.row));
}

HEEDFUL_DEVICE bool has_query(const Sequence& sequence, const Bundle& bundle) {
  return bundle.row >= sequence.q_first_row && bundle.row - sequence.q_first_row < sequence.q_length;
}

// Counts the pairs; or, with Config::kPlaces and after SizeRuns, writes each to its place.
template <class Config>
struct SortPairs {
  using Params = SortParams;
  static constexpr int kThreads = kSortThreads;
  static constexpr int kBlocksPerMultiprocessor = 3;

  struct Named {
    int32_t tile = -1;  // among those of its plane
    Entry entry{};
    Run run{};
  };

  static HEEDFUL_DEVICE Named look_up(const Params& params, int32_t pair) {
    const Problem& problem = params.problem;
    const Numbering& numbering = params.numbering;
    const int32_t size = numbering.key_tile;
    int32_t index = pair;
    int32_t entry = numbering.pairs.peel(index);
    const int32_t within = numbering.tiles_of_entry.peel(entry);
    const Bundle bundle = numbering.bundle(index);
    const Sequence s = sequence_around(problem, bundle);
    if (!has_query(s, bundle)) return {};

    const int32_t query = bundle.row - s.q_first_row;
    const int64_t first = first_listed_key(problem, first_entry(problem, s, bundle.head, query), entry) +
                          int64_t{within} * size;
    const Range seen = s.keys_seen_by({query, query + 1});
    if (seen.empty() || first >= seen.end || first + size <= seen.begin) return {};

    // A page that no query sees may hold anything.
    const Range used = s.keys_seen_by({0, s.q_length});
    const auto key = static_cast<int32_t>(first);
    const Range keys{greater(key, used.begin - used.begin % numbering.page_rows),
                     lesser(key + size, used.end)};
    const auto sequence = static_cast<int32_t>(s.batch.inner);
    int32_t first_tile = 0;
    if (problem.queries.offsets.given()) {
      first_tile = problem.keys.offsets.given() ? s.kv_first_row / size + sequence
                                                : sequence * ceil_div(problem.keys.longest, size);
    }
    return {first_tile + key / size,
            {pair, static_cast<int16_t>(greater(seen.begin - keys.begin, 0)),
             static_cast<int16_t>(lesser(seen.end, keys.end) - keys.begin)},
            {0, static_cast<int32_t>(s.batch.outer), sequence, bundle.kv_head, s.kv_first_row + keys.begin,
             keys.size()}};
  }

  static HEEDFUL_DEVICE void place(const Params& params, int32_t section, Named named, int32_t rank) {
    const Numbering& numbering = params.numbering;
    const int32_t step_pairs = numbering.step_pairs;
    const RunSize size = params.sizes[int64_t{section} * numbering.tiles + named.tile];
    const int64_t first_step =
        int64_t{section / numbering.chunk_sections} * numbering.chunk_steps + size.first_step;
    Entry* entries = params.sorted.entries + first_step * step_pairs;
    entries[rank] = named.entry;
    if (rank + 1 == size.pairs) {
      for (int32_t n = size.pairs; n % step_pairs != 0; ++n)
        entries[n] = {-1, 0, static_cast<int16_t>(numbering.key_tile)};
    }
    named.run.end = size.first_step + ceil_div(size.pairs, step_pairs);
    if (rank % step_pairs == 0) params.sorted.runs[first_step + rank / step_pairs] = named.run;
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    const Numbering& numbering = params.numbering;
    const int64_t warp = int64_t{block_index()} * (kThreads / 32) + thread_index() / 32;
    if (warp >= int64_t{numbering.sections} * params.segments) return;
    const auto section = static_cast<int32_t>(warp / params.segments);
    const int64_t begin = numbering.first_pair(section) + warp % params.segments * params.segment_pairs;
    const int64_t end = lesser<int64_t>(begin + params.segment_pairs, numbering.first_pair(section + 1));
    uint64_t* counts = params.counts + warp * numbering.tiles;

    for (int64_t pair = begin + lane(); pair - lane() < end; pair += 32) {
      const Named named = pair < end ? look_up(params, static_cast<int32_t>(pair)) : Named{};
      const bool counted = named.tile >= 0;
      if constexpr (Config::kPlaces) {
        if (counted)
          place(params, section, named, static_cast<int32_t>(counts[named.tile]) + params.sorted.ranks[pair]);
      } else {
        const uint64_t rank = take_from(counts, greater(named.tile, 0), counted ? 1 : 0);
        if (pair < end) params.sorted.ranks[pair] = counted ? static_cast<int32_t>(rank) : -1;
      }
    }
  }
};

// A block for each chunk gives its runs their steps, and cuts those into shares of equal cost.
template <class Config>
struct SizeRuns {
  using Params = SortParams;
  static constexpr int kThreads = kSortThreads;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kInFlight = 16;

  struct Sums {
    int32_t steps, cost;
  };
  using Shared = Sums[kThreads / 32];

  static HEEDFUL_DEVICE Sums sums_of(const Params& params, int32_t pairs) {
    const int32_t steps = ceil_div(pairs, params.numbering.step_pairs);
    return {steps, pairs > 0 ? steps + params.run_cost : 0};
  }

  // Returns the run's pairs.
  static HEEDFUL_DEVICE int32_t add_segments(const Params& params, int64_t run) {
    const int64_t tiles = params.numbering.tiles;
    uint64_t* counts = params.counts + run / tiles * params.segments * tiles + run % tiles;
    uint64_t pairs = 0;
    for (int32_t first = 0; first < params.segments; first += kInFlight) {
      uint64_t own[kInFlight];
      HEEDFUL_UNROLL
      for (int n = 0; n < kInFlight; ++n)
        own[n] = first + n < params.segments ? counts[(first + n) * tiles] : 0;
      HEEDFUL_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        if (own[n] != 0) counts[(first + n) * tiles] = pairs;
        pairs += own[n];
      }
    }
    return static_cast<int32_t>(pairs);
  }

  // For the whole block: returns `total` plus the terms of earlier threads, and then adds all terms to it.
  static HEEDFUL_DEVICE Sums add_up(Sums& total, Sums term) {
    auto& of_warps = shared_memory<Shared>();
    const Sums so_far{running_sum(term.steps), running_sum(term.cost)};
    sync_block();
    if (lane() == 31) of_warps[thread_index() / 32] = so_far;
    sync_block();
    Sums before{};
    for (int warp = 0; warp < kThreads / 32; ++warp) {
      if (warp == thread_index() / 32)
        before = {total.steps + so_far.steps - term.steps, total.cost + so_far.cost - term.cost};
      total = {total.steps + of_warps[warp].steps, total.cost + of_warps[warp].cost};
    }
    return before;
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    const Range sections = params.numbering.sections_of(block_index());
    const int64_t begin = int64_t{sections.begin} * params.numbering.tiles;
    const int64_t end = int64_t{sections.end} * params.numbering.tiles;
    Sums own{};
    for (int64_t run = begin + thread_index(); run < end; run += kThreads) {
      params.sizes[run].pairs = add_segments(params, run);
      const Sums term = sums_of(params, params.sizes[run].pairs);
      own = {own.steps + term.steps, own.cost + term.cost};
    }
    Sums all{};
    add_up(all, own);

    int32_t* shares = params.sorted.shares + int64_t{block_index()} * (params.blocks + 1);
    const int32_t each = greater(ceil_div(all.cost, params.blocks), 1);
    for (int32_t block = ceil_div(all.cost, each) + thread_index(); block <= params.blocks; block += kThreads)
      shares[block] = all.steps;
    Sums total{};
    for (int64_t run = begin + thread_index(); run - thread_index() < end; run += kThreads) {
      const Sums term = sums_of(params, run < end ? params.sizes[run].pairs : 0);
      const Sums before = add_up(total, term);
      if (run < end) params.sizes[run].first_step = before.steps;
      for (int32_t block = ceil_div(before.cost, each); block * each < before.cost + term.cost; ++block)
        shares[block] = before.steps + greater(block * each - before.cost - params.run_cost, 0);
    }
  }
};

}  // namespace heedful::cuda::hopper::query_lists
