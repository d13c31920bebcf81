// Copies, and the barriers that go with them.
#pragma once

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/hopper.cuh"
#include "primitives/kernels/params.h"

namespace heedful::cuda::primitives {

// Loads boxes into a tile of ones, and writes out the tile.
template <class Config>
struct LoadBoxes {
  using Params = BoxParams;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Shared {
    uint32_t tile[kTileBytes / 4];
    Mbarrier full;
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    for (int i = thread_index(); i < kTileBytes / 4; i += kThreads) shared.tile[i] = 0x00010001;
    if (thread_index() == 0) mbarrier_init(shared.full, 1);
    fence_shared_for_async();
    sync_block();
    if (elect_one()) {
      prefetch_tensor_map(params.map);
      mbarrier_arrive_expecting(shared.full, params.bytes);
      for (int i = 0; i < params.box_count; ++i) {
        const Box& box = params.boxes[i];
        tma_prefetch(params.map, box.at);
        tma_load(shared_address(shared.tile) + box.destination, params.map, box.at, shared.full,
                 i % 2 == 0 ? Eviction::kFirst : Eviction::kLast);
      }
    }
    mbarrier_wait(shared.full, 0);
    for (int i = thread_index(); i < kTileBytes / 4; i += kThreads) params.out[i] = shared.tile[i];
  }
};

// Stores boxes of the tile that `out` holds.
template <class Config>
struct StoreBoxes : LoadBoxes<Config> {
  static HEEDFUL_DEVICE void run(const BoxParams& params) {
    auto& shared = shared_memory<typename LoadBoxes<Config>::Shared>();
    for (int i = thread_index(); i < kTileBytes / 4; i += 32) shared.tile[i] = params.out[i];
    fence_shared_for_async();
    sync_block();
    if (!elect_one()) return;
    for (int i = 0; i < params.box_count; ++i) {
      tma_store(params.map, params.boxes[i].at, shared_address(shared.tile) + params.boxes[i].destination);
    }
    bulk_commit();
    bulk_wait<0>();
  }
};

// In the order of their tickets, the first block stores its chunk and the others add theirs.
template <class Config>
struct Chain {
  using Params = ChainParams;
  static constexpr int kThreads = 1;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Shared {
    float chunk[kChunkWords];
    Mbarrier full;
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    const uint32_t chunk = shared_address(shared.chunk);
    let_next_kernel_start();
    wait_for_previous_kernel();
    const uint32_t ticket = atomic_add(&params.counters[0], 1U);
    mbarrier_init(shared.full, 1);
    fence_shared_for_async();
    mbarrier_arrive_expecting(shared.full, sizeof(shared.chunk));
    bulk_load(chunk, &params.chunks[uint64_t{ticket} * kChunkWords], sizeof(shared.chunk), shared.full);
    mbarrier_wait(shared.full, 0);

    wait_until_at_least(&params.counters[1], ticket);
    fence_global_for_async();
    if (ticket == 0) {
      bulk_store(params.sums, chunk, sizeof(shared.chunk));
    } else {
      bulk_add(params.sums, chunk, sizeof(shared.chunk));
    }
    bulk_commit();
    bulk_wait_read<0>();
    bulk_wait<0>();
    fence_global_for_async();
    add_release(&params.counters[1], 1);
  }
};

// A producer feeds chunks through two stages to two warpgroups, which take turns to fold them into one
// result.
template <class Config>
struct Ring {
  using Params = InOut;
  static constexpr int kThreads = 384;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Shared {
    uint32_t stages[2][kChunkWords];
    uint32_t folded[128];
    Mbarrier full[2];
    Mbarrier empty[2];
  };

  static HEEDFUL_DEVICE void produce(const Params& params, Shared& shared) {
    for (int round = 0; round < kRingRounds; ++round) {
      const int stage = round % 2;
      mbarrier_wait(shared.empty[stage], 1 - round / 2 % 2);
      mbarrier_arrive_expecting(shared.full[stage], 4 * kChunkWords);
      bulk_load(shared_address(shared.stages[stage]), &params.in[round * kChunkWords], 4 * kChunkWords,
                shared.full[stage]);
    }
  }

  static HEEDFUL_DEVICE void consume(const Params& params, Shared& shared, int own, int thread) {
    if (own == 1) barrier_arrive(1, 256);
    for (int round = 0; round < kRingRounds; ++round) {
      const int stage = round % 2;
      mbarrier_wait(shared.full[stage], round / 2 % 2);
      barrier_sync(1 + own, 256);
      shared.folded[thread] = 3 * shared.folded[thread] + shared.stages[stage][128 * own + thread];
      barrier_arrive(2 - own, 256);
      mbarrier_arrive(shared.empty[stage]);
    }
    if (own == 0) {
      barrier_sync(1, 256);
      params.out[thread] = shared.folded[thread];
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    const int thread = thread_index();
    if (thread < 128) shared.folded[thread] = 0;
    if (thread < 2) {
      mbarrier_init(shared.full[thread], 1);
      mbarrier_init(shared.empty[thread], 256);
      fence_shared_for_async();
    }
    sync_block();
    if (thread < 128) {
      shrink_registers<24>();
      if (thread == 0) produce(params, shared);
    } else {
      grow_registers<240>();
      consume(params, shared, thread / 128 - 1, thread % 128);
    }
  }
};

// Lane l copies l % 17 of 16 bytes, and then l % 5 of 4; another lane writes them out.
template <class Config>
struct CopyAsync {
  using Params = InOut;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerMultiprocessor = 1;

  struct Shared {
    uint32_t wide[32][4];
    uint32_t narrow[32];
    Mbarrier copied;
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    const int lane = thread_index();
    if (lane == 0) mbarrier_init(shared.copied, 32);
    sync_warp();
    copy_async<16>(shared_address(shared.wide[lane]), &params.in[4 * lane], lane % 17);
    commit_copies();
    copy_async<4>(shared_address(&shared.narrow[lane]), &params.in[128 + lane], lane % 5);
    commit_copies();
    wait_for_copies<1>();
    sync_warp();
    for (int i = lane; i < 128; i += 32) params.out[i] = shared.wide[i / 4][i % 4];
    mbarrier_arrive_after_copies(shared.copied);
    mbarrier_wait(shared.copied, 0);
    params.out[159 - lane] = shared.narrow[31 - lane];
  }
};

}  // namespace heedful::cuda::primitives
