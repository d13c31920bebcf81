// Builds the schedule from lengths on the device: a stable counting sort of the sequences by their tiles,
// with a warp for each bin.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/scores/fragment.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Plan {
  using Params = PlanParams;
  static constexpr int kThreads = kPlanThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Totals {
    int64_t sequences, query_slots, key_slots, tickets;
    float steps;
  };
  struct Shared {
    Totals of_bin[kBinCount];
  };
  static_assert(sizeof(Shared) <= kPlanSharedBytes);

  // Longest first: powers of two down to 16 tiles, then each count alone.
  static HEEDFUL_DEVICE int bin_of(int32_t items) {
    if (items <= 16) return kBinCount - greater(items, 1);
    return greater(kBinCount - 13 - highest_bit(items - 1), 0);
  }

  template <class T, class Combine>
  static HEEDFUL_DEVICE T across_lanes(T x, Combine combine) {
    for (int mask = 1; mask < 32; mask *= 2) x = combine(x, shuffle_xor(x, mask));
    return x;
  }
  template <class T>
  static HEEDFUL_DEVICE T sum(T x) {
    return across_lanes(x, [](T a, T b) { return a + b; });
  }
  template <class T>
  static HEEDFUL_DEVICE T most(T x) {
    return across_lanes(x, [](T a, T b) { return greater(a, b); });
  }

  // Gives this lane `count` places from `next` on, after those of the lanes before it.
  static HEEDFUL_DEVICE int64_t take_places(int64_t& next, int64_t count) {
    int64_t end = count;
    for (int distance = 1; distance < 32; distance *= 2) {
      const int64_t earlier = shuffle(end, (lane() - distance) & 31);
      if (lane() >= distance) end += earlier;
    }
    const int64_t first = next + end - count;
    next += shuffle(end, 31);
    return first;
  }

  static HEEDFUL_DEVICE BinLoad measure_bin(const Params& params, int bin, Totals& totals) {
    const Tiling& tiling = params.policy.tiling;
    Totals mine{};
    BinLoad load;
    float items = 0;
    for (int64_t n = lane(); n < params.problem.sequences(); n += 32) {
      const Sequence& s = params.unsorted[n];
      if (bin_of(tiling.items(s)) != bin) continue;
      const ItemCost cost = tiling.cost(s);
      ++mine.sequences;
      mine.query_slots += tiling.query_tiles(s);
      mine.key_slots += tiling.key_tiles(s);
      mine.steps += cost.average * static_cast<float>(tiling.items(s));
      items += static_cast<float>(tiling.items(s));
      load.tiles = greater(load.tiles, tiling.items(s));
      load.cost.longest = greater(load.cost.longest, cost.longest);
    }
    if (any_lane(mine.sequences > 0)) {
      mine = {sum(mine.sequences), sum(mine.query_slots), sum(mine.key_slots), 0, sum(mine.steps)};
      load.sequences = static_cast<uint32_t>(mine.sequences);
      load.tiles = most(load.tiles);
      load.cost = {most(load.cost.longest), mine.steps / greater(sum(items), 1.0F)};
    }
    if (lane() == 0) totals = mine;
    return load;
  }

  static HEEDFUL_DEVICE void place_sequences(const Params& params, int bin, Totals next) {
    const Tiling& tiling = params.policy.tiling;
    const int64_t count = params.problem.sequences();
    for (int64_t first = 0; first < count; first += 32) {
      Sequence s = params.unsorted[lesser(first + lane(), count - 1)];
      const bool member = first + lane() < count && bin_of(tiling.items(s)) == bin;
      const uint32_t members = ballot(member);
      if (members == 0) continue;
      const int64_t index = next.sequences + count_bits(members & ((1U << lane()) - 1));
      next.sequences += count_bits(members);
      const int32_t tiles = member ? tiling.query_tiles(s) : 0;
      const int64_t query_slot = take_places(next.query_slots, tiles);
      const int64_t key_slot = take_places(next.key_slots, member ? tiling.key_tiles(s) : 0);
      if (!member) continue;

      // Only offsets that run backwards, so that sequences overlap, can outgrow the workspace.
      const bool fits =
          query_slot + tiles <= params.query_slots && key_slot + tiling.key_tiles(s) <= params.key_slots;
      if (!fits) s.q_length = s.kv_length = s.kv_start = 0;
      params.sequences[index] = {s, static_cast<int32_t>(lesser<int64_t>(query_slot, params.query_slots)),
                                 static_cast<int32_t>(key_slot)};
      if (params.slot_owners == nullptr) continue;
      for (int64_t slot = query_slot; slot < lesser<int64_t>(query_slot + tiles, params.query_slots);
           ++slot) {
        params.slot_owners[slot] = static_cast<int32_t>(index);
      }
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    let_next_kernel_start();
    Totals* of_bin = shared_memory<Shared>().of_bin;
    const Problem& problem = params.problem;
    for (int64_t n = thread_index(); n < problem.sequences(); n += kThreads) {
      params.unsorted[n] = sequence_of(problem, problem.batch_index(n));
    }
    sync_block();

    const int bin = thread_index() / 32;
    BinLoad load = measure_bin(params, bin, of_bin[bin]);
    sync_block();

    const Totals other = of_bin[lane()];
    Bin made;
    if (load.sequences > 0) {
      const Totals earlier = lane() < bin ? other : Totals{};
      const Totals before{sum(earlier.sequences), sum(earlier.query_slots), sum(earlier.key_slots), 0, 0};
      const auto heads = static_cast<float>(problem.heads);
      load.all_steps = sum(other.steps) * heads;
      load.later_steps = sum(lane() > bin ? other.steps : 0) * heads;
      const bool countable = int64_t{load.sequences} * load.tiles < (int64_t{1} << 31) / problem.heads;
      if (countable) made = make_bin(params.policy, load, static_cast<uint32_t>(before.sequences));
      place_sequences(params, bin, before);
    }
    sync_block();
    if (lane() == 0) {
      params.planned->bins[bin] = made;
      of_bin[bin].tickets = made.tickets();
    }
    sync_block();

    if (bin != 0) return;
    int64_t tickets = 0;
    const int64_t end = take_places(tickets, of_bin[lane()].tickets) + of_bin[lane()].tickets;
    params.planned->ends[lane()] = static_cast<uint32_t>(lesser(end, int64_t{1} << 31));
    const int64_t slots = sum(other.query_slots);
    if (lane() != 0) return;
    params.planned->query_slots = static_cast<int32_t>(lesser<int64_t>(slots, params.query_slots));
    *params.next_ticket = 0;
  }
};

}  // namespace heedful::cuda::hopper
