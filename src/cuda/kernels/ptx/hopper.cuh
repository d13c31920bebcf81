// Hopper's barriers, copy engine and register control.
#pragma once

#include "cuda/kernels/ptx/common.cuh"
#include "cuda/kernels/tensor_map.h"

namespace heedful::cuda {

// True in one lane of a converged warp, the same one each time.
HEEDFUL_DEVICE bool elect_one() {
  uint32_t elected = 0;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// For whole warpgroups.
template <int kCount>
HEEDFUL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
HEEDFUL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// The inverse of load_matrices.
template <bool kTransposed = false>
HEEDFUL_DEVICE void store_matrices(uint32_t address, const uint32_t (&m)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  }
}

// ---- mbarrier

struct alignas(8) Mbarrier {
  uint64_t state;
};

HEEDFUL_DEVICE void mbarrier_init(Mbarrier& barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals)
               : "memory");
}

HEEDFUL_DEVICE void mbarrier_arrive(Mbarrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

// Arrives, and keeps the phase open until copies have delivered `bytes` more.
HEEDFUL_DEVICE void mbarrier_arrive_expecting(Mbarrier& barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)),
               "r"(bytes)
               : "memory");
}

// Arrives once this thread's cp.async so far are done.
HEEDFUL_DEVICE void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

// Waits until the phase of this parity is over. On a new barrier, parity 1 passes.
HEEDFUL_DEVICE void mbarrier_wait(Mbarrier& barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }" ::"r"(
          shared_address(&barrier)),
      "r"(parity)
      : "memory");
}

// ---- The copy engine

// Puts this thread's ordinary writes to shared memory before later reads by wgmma or the copy engine.
HEEDFUL_DEVICE void fence_shared_for_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
// Orders the copy engine's accesses to global memory with this thread's flags.
HEEDFUL_DEVICE void fence_global_for_async() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

enum class Eviction : uint64_t {
  kNormal = 0x1000000000000000,
  kFirst = 0x12f0000000000000,
  kLast = 0x14f0000000000000,
};

HEEDFUL_DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One box of a four-dimensional map. The whole box counts on the barrier, zero-filled parts too.
HEEDFUL_DEVICE void tma_load(uint32_t destination, const TensorMap& map, const int32_t (&at)[4],
                             Mbarrier& barrier, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2,%3,%4,%5}], [%6], %7;" ::"r"(destination),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(shared_address(&barrier)),
      "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

// The other way, as part of a bulk group. What lies outside the tensor is not written.
HEEDFUL_DEVICE void tma_store(const TensorMap& map, const int32_t (&at)[4], uint32_t source) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1,%2,%3,%4}], [%5];" ::"l"(&map),
               "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(source)
               : "memory");
}

// Brings a box to L2.
HEEDFUL_DEVICE void tma_prefetch(const TensorMap& map, const int32_t (&at)[4]) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1,%2,%3,%4}];" ::"l"(&map), "r"(at[0]),
               "r"(at[1]), "r"(at[2]), "r"(at[3])
               : "memory");
}

// Linear copies: addresses and sizes are multiples of 16 bytes.
HEEDFUL_DEVICE void bulk_load(uint32_t destination, const void* source, uint32_t bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
          destination),
      "l"(source), "r"(bytes), "r"(shared_address(&barrier))
      : "memory");
}

HEEDFUL_DEVICE void bulk_prefetch(const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(source), "r"(bytes) : "memory");
}

HEEDFUL_DEVICE void bulk_store(void* destination, uint32_t source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(destination), "r"(source),
               "r"(bytes)
               : "memory");
}

HEEDFUL_DEVICE void bulk_add(float* destination, uint32_t source, uint32_t bytes) {
  asm volatile(
      "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(destination),
      "r"(source), "r"(bytes)
      : "memory");
}

HEEDFUL_DEVICE void bulk_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but this thread's latest kPending groups have read their source.
template <int kPending>
HEEDFUL_DEVICE void bulk_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Until they have written their destination too.
template <int kPending>
HEEDFUL_DEVICE void bulk_wait() {
  asm volatile("cp.async.bulk.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace heedful::cuda
