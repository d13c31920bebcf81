// Where a block's terms for the gradients of captured tensors go. Additions to one address of global memory
// take turns across the whole GPU, so a block sums a small table in shared memory first.
#pragma once

#include "cuda/kernels/portable/block.cuh"
#include "cuda/kernels/support/scattered_sums.cuh"

namespace heedful::cuda::portable {

template <class Config>
class CapturedSummer {
 public:
  using Element = typename Config::ScoreMod::Element;

  // A sum of terms that all go to one element.
  struct Run {
    Element element = 0;
    float sum = 0;
  };

  static HEEDFUL_DEVICE constexpr bool is_wanted(int tensor) {
    return (Config::kWantedTensors >> tensor & 1) != 0;
  }

  // A barrier must follow.
  static HEEDFUL_DEVICE void clear(const CapturedParams& p) {
    HEEDFUL_NO_UNROLL
    for (int n = thread_index(); n < p.on_chip_slots; n += kThreads) slots()[n] = 0;
  }

  template <bool kMayBeOnChip = true>
  static HEEDFUL_DEVICE void add(const CapturedParams& p, int tensor, Run run) {
    const CapturedSums& to = p.captured_sums[tensor];
    if (run.sum == 0) return;
    const Slot term = term_of(p, to, run);
    const OnChip& table = to.on_chip;
    if (!kMayBeOnChip || table.copies == 0) return add_to_global(p, to, run.element, term);
    table.stride.peel(run.element);
    const auto place = static_cast<int>(table.span.peel(run.element));
    Slot* const slot = slots() + table.first_slot + place * table.copies + (lane() & (table.copies - 1));
    if (Config::kDeterministic && p.finds_largest) {
      atomic_raise(reinterpret_cast<uint32_t*>(slot), static_cast<uint32_t>(term));
    } else {
      atomic_add(slot, term);
    }
  }
  static HEEDFUL_CALLED void add_by_call(const CapturedParams& p, int tensor, Run run) {
    add(p, tensor, run);
  }

  // All threads call this last. `at` is any of the block's scores.
  static HEEDFUL_DEVICE void flush(const CapturedParams& p, const Indices<int32_t>& at) {
    if (p.on_chip_slots == 0) return;
    sync_block();
    HEEDFUL_NO_UNROLL
    for (int tensor = 0; (Config::kWantedTensors >> tensor) != 0; ++tensor) {
      const CapturedSums& to = p.captured_sums[tensor];
      const OnChip& table = to.on_chip;
      if (table.copies == 0) continue;
      const int64_t any =
          Config::ScoreMod::any_element(captured_by_score_mod<Config>(p.problem), 0, at, tensor);
      int64_t above = any;
      table.stride.peel(above);
      const int64_t first = any - table.span.peel(above) * table.stride.value();
      HEEDFUL_NO_UNROLL
      for (int place = thread_index(); place < table.span.value(); place += kThreads) {
        const Slot sum = of_all_copies(p, slots() + table.first_slot + place * table.copies, table.copies);
        if (sum != 0) add_to_global(p, to, first + place * table.stride.value(), sum);
      }
    }
  }

 private:
  using Shape = Block<Config, Pass::kCapturedGradients>;
  static constexpr int kThreads = Shape::kThreads;

  // An integer is in fixed point, or is the bits of the largest term.
  using Slot = typename Either<Config::kDeterministic, uint64_t, float>::Type;

  static HEEDFUL_DEVICE Slot* slots() { return shared_at<Slot>(Shape::kMap.bytes); }

  static HEEDFUL_DEVICE Slot term_of(const CapturedParams& p, const CapturedSums& to, Run run) {
    if constexpr (Config::kDeterministic) {
      if (p.finds_largest) return bits_of(run.sum) & 0x7fffffffU;
      return static_cast<uint64_t>(support::FixedPoint(to.largest[run.element]).from(run.sum));
    } else {
      return run.sum;
    }
  }

  static HEEDFUL_DEVICE void add_to_global(const CapturedParams& p, const CapturedSums& to, int64_t element,
                                           Slot term) {
    if (Config::kDeterministic && p.finds_largest) {
      atomic_raise(to.largest + element, static_cast<uint32_t>(term));
    } else {
      atomic_add(static_cast<Slot*>(to.sums) + element, term);
    }
  }

  static HEEDFUL_DEVICE Slot of_all_copies(const CapturedParams& p, const Slot* copies, int count) {
    Slot sum = 0;
    for (int n = 0; n < count; ++n) {
      const Slot copy = copies[(n + lane()) & (count - 1)];  // lanes begin in different banks
      sum = Config::kDeterministic && p.finds_largest ? greater(sum, copy) : sum + copy;
    }
    return sum;
  }
};

}  // namespace heedful::cuda::portable
