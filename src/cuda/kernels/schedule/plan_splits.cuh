// Builds a SplitSchedule from lengths on the device, so that one captured graph serves any mix of them.
#pragma once

#include "cuda/kernels/schedule/split_kv.h"
#include "cuda/kernels/schedule/wide_sums.cuh"
#include "cuda/kernels/support/padding.cuh"

namespace heedful::cuda {

template <class Config>
struct PlanSplits {
  using Params = SplitPlanParams;
  static constexpr int kThreads = kSplitPlanThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kClasses = 32;  // of length, in each queue
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return Tiling::of<Config>(false); }

  struct Sums {
    WideSum steps[2];  // of each queue
    uint32_t slots[2][kClasses];
    uint32_t tiles, partials;
  };
  struct Shared : Sums {
    float times[kFinestCut + 1];
    SplitSizes sizes[kThreads];  // of the first sequences
  };
  static_assert(sizeof(Shared) <= kSplitPlanSharedBytes);

  static HEEDFUL_DEVICE int queue_of(const SplitSequence& s) { return s.tiles > 1 ? 0 : 1; }

  // Longest first, with two classes to a power of two.
  static HEEDFUL_DEVICE uint32_t& slots_of(Shared& shared, const SplitSequence& s) {
    const auto steps = static_cast<uint32_t>(ceil_div(s.longest_steps, s.splits)) + 1;
    const int power = highest_bit(steps);
    const int rank = 2 * power + static_cast<int>((2 * steps) >> power & 1);
    return shared.slots[queue_of(s)][greater(kClasses - 1 - rank, 0)];
  }

  static HEEDFUL_DEVICE SplitSequence measure(const Params& params, Shared& shared, uint32_t n) {
    const auto inner = static_cast<uint32_t>(params.problem.inner_batch);
    SplitSequence s = SplitSequence::of(sequence_of(params.problem, {n / inner, n % inner}), tiling(),
                                        params.schedule.policy);
    // Only offsets that run backwards, so that sequences overlap, can outgrow the workspace.
    const uint32_t before = atomic_add(&shared.tiles, static_cast<uint32_t>(s.tiles));
    if (uint64_t{before} + s.tiles > static_cast<uint64_t>(params.query_slots)) {
      atomic_add(&shared.tiles, -static_cast<uint32_t>(s.tiles));
      s.tiles = 0;
    }
    return s;
  }

  static HEEDFUL_DEVICE uint64_t all_steps(const Shared& shared) {
    return shared.steps[0].value() + shared.steps[1].value();
  }

  // Each cut has a warp.
  static HEEDFUL_DEVICE void tally_cut(const SplitSchedule& schedule, Shared& shared, uint32_t sequences,
                                       int cut) {
    const SplitPolicy& policy = schedule.policy;
    CutTally all;
    HEEDFUL_NO_UNROLL
    for (uint32_t n = lane(); n < sequences; n += 32) {
      const SplitSizes s = n < kThreads ? shared.sizes[n] : schedule.sequences[n];
      if (s.tiles > 0) all.add(CutTally::of(s, s.splits_at(cut, policy, all_steps(shared)), policy));
    }
    HEEDFUL_NO_UNROLL
    for (int distance = 1; distance < 32; distance *= 2)
      all.add({shuffle_xor(all.steps, distance), shuffle_xor(all.squares, distance),
               shuffle_xor(all.longest, distance)});
    if (lane() == 0) shared.times[cut] = all.time(policy.blocks);
  }

  static HEEDFUL_DEVICE void order_queues(const SplitSchedule& schedule, Shared& shared) {
    uint32_t ends[2];
    uint32_t before = 0;
    HEEDFUL_UNROLL
    for (int queue = 0; queue < 2; ++queue) {
      const uint32_t own = shared.slots[queue][lane()];
      const uint32_t end = before + running_sum(own);
      shared.slots[queue][lane()] = end - own;
      before = shuffle(end, 31);
      ends[queue] = before * schedule.policy.units;
    }
    if (lane() != 0) return;
    const float computed = static_cast<float>(shared.steps[0].value()) * schedule.policy.compute_bias;
    const float share = computed / greater(computed + static_cast<float>(shared.steps[1].value()), 1.0F);
    *schedule.queues = {{0, ends[0]},
                        {ends[0], ends[1]},
                        static_cast<int32_t>(share * static_cast<float>(schedule.policy.blocks) + 0.99F)};
  }

  static HEEDFUL_DEVICE void plan(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) static_cast<Sums&>(shared) = {};
    const SplitSchedule& schedule = params.schedule;
    const SplitPolicy& policy = schedule.policy;
    if (params.merge_count != nullptr && thread_index() == 0) *params.merge_count = 0;
    const auto sequences = static_cast<uint32_t>(params.problem.sequences());

    // Calls visit(sequence, its number). With few sequences each stays in its thread's registers.
    SplitSequence own;
    const auto for_each_sequence = [&](auto visit) {
      sync_block();
      HEEDFUL_NO_UNROLL
      for (uint32_t n = thread_index(); n < sequences; n += kThreads) {
        if (sequences > kThreads) own = schedule.sequences[n];
        visit(own, n);
        if (sequences > kThreads) schedule.sequences[n] = own;
      }
    };

    for_each_sequence([&](SplitSequence& s, uint32_t n) {
      s = measure(params, shared, n);
      shared.steps[queue_of(s)].add(s.steps(policy));
      if (n < kThreads) shared.sizes[n] = s;
    });
    sync_block();
    if (thread_index() / 32 <= policy.finest_cut) tally_cut(schedule, shared, sequences, thread_index() / 32);
    sync_block();
    const int cut = best_cut(policy, [&](int tried) { return shared.times[tried]; });
    for_each_sequence([&](SplitSequence& s, uint32_t) {
      if (s.tiles == 0) return;
      s.splits = s.splits_at(cut, policy, all_steps(shared));
      const auto slots = static_cast<uint32_t>(s.tiles * s.splits);
      s.first_slot = static_cast<int32_t>(atomic_add(&slots_of(shared, s), slots));
      if (s.splits == 1) return;
      s.first_partial = static_cast<int32_t>(atomic_add(&shared.partials, slots));
    });
    sync_block();
    if (thread_index() < 32) order_queues(schedule, shared);
    for_each_sequence([&](SplitSequence& s, uint32_t n) {
      if (s.tiles == 0) return;
      s.first_slot += static_cast<int32_t>(slots_of(shared, s));
      schedule.sequences[n] = s;
      HEEDFUL_NO_UNROLL
      for (int32_t slot = 0; slot < s.tiles * s.splits; ++slot)
        schedule.slot_owners[s.first_slot + slot] = static_cast<int32_t>(n);
    });
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    if (block_index() == 0) plan(params);
    support::PaddingFiller<kThreads>::fill(params.problem, params.padding, block_count() - 1 - block_index());
  }
};

}  // namespace heedful::cuda
