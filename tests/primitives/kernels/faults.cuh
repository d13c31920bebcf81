// A sound kernel that adds 32 to each number, with one fault planted on request. For the emulator alone.
#pragma once

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/hopper.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "primitives/kernels/params.h"

namespace heedful::cuda::primitives {

template <class Config>
struct Faulty {
  using Params = FaultParams;
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 2;

  struct Shared {
    uint32_t ones[2048];
    float data[kChunkWords];
    float copy[kChunkWords];
    Mbarrier full;
  };

  static HEEDFUL_DEVICE void set_up(Fault fault, Shared& shared, int thread) {
    for (int i = thread; i < 2048; i += kThreads) shared.ones[i] = pack<DType::kBfloat16>(1, 1);
    if (fault != Fault::kNoSharedFence) fence_shared_for_async();
    if (thread == 0) mbarrier_init(shared.full, fault == Fault::kNeverArrives ? 2 : 1);
    sync_block();
    if (thread < 128) {
      shrink_registers<96>();
    } else if (fault == Fault::kTooManyRegisters) {
      grow_registers<168>();
    } else {
      grow_registers<160>();
    }
  }

  // The thread's number, by two routes.
  static HEEDFUL_DEVICE float load(const Params& params, Shared& shared, int thread) {
    const Fault fault = params.fault;
    if (fault != Fault::kNoWaitForKernel) wait_for_previous_kernel();
    if (thread == 0) {
      mbarrier_arrive_expecting(shared.full, sizeof(shared.data));
      bulk_load(shared_address(shared.data), params.data, sizeof(shared.data), shared.full);
    }
    copy_async<4>(shared_address(&shared.copy[thread]), &params.data[thread], 4);
    commit_copies();
    if (fault != Fault::kNoWaitForCopy) wait_for_copies<0>();
    if (fault != Fault::kNoWaitForLoad) mbarrier_wait(shared.full, 0);
    return (shared.data[thread] + shared.copy[thread]) / 2;
  }

  static HEEDFUL_DEVICE float thirty_two(Fault fault, Shared& shared) {
    const uint64_t ones = uint64_t{0x40000040} << 32 | shared_address(shared.ones) >> 4;
    float d[8];
    if (fault != Fault::kNoProductFence) wgmma_fence();
    wgmma<DType::kBfloat16, false, false>(d, ones, ones, false);
    wgmma<DType::kBfloat16, false, false>(d, ones + 2, ones + 2, true);
    wgmma_commit();
    if (fault == Fault::kOperandOverwritten && thread_index() == 0) shared.ones[0] = 0;
    if (fault == Fault::kAccumulatorWritten) d[1] = 0;
    const float early = d[0];
    wgmma_wait<0>();
    return fault == Fault::kAccumulatorRead ? early : d[0];
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    const Fault fault = params.fault;
    const int thread = thread_index();
    set_up(fault, shared, thread);
    const float addend = thirty_two(fault, shared);
    shared.copy[thread] = load(params, shared, thread) + addend;

    if (fault == Fault::kGlobalOverrun) params.data[thread + 1] = 0;
    if (fault == Fault::kSharedOverrun && thread == 0) (&shared + 1)->ones[0] = 0;
    if (fault == Fault::kMisaligned) *reinterpret_cast<uint64_t*>(&params.data[1]) = 0;
    if (fault == Fault::kDivergence && thread % 2 == 0) sync_warp();
    fence_shared_for_async();
    if (fault != Fault::kNoBarrier) sync_block();
    if (thread != 0) return;
    if (fault == Fault::kNoWaitForPhase) {
      mbarrier_arrive(shared.full);
      mbarrier_arrive(shared.full);
    }
    bulk_store(params.data, shared_address(shared.copy), sizeof(shared.copy));
    bulk_commit();
    if (fault == Fault::kSourceOverwritten) shared.copy[0] = 0;
    if (fault != Fault::kNoWaitForStore) bulk_wait_read<0>();
  }
};

}  // namespace heedful::cuda::primitives
