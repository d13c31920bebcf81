// The emulator's counterpart of the product's header of this name.
#pragma once

#include "cuda/kernels/ptx/common.cuh"
#include "cuda/kernels/retention.h"

#pragma GCC visibility push(default)
namespace heedful::cuda {

namespace emulated {
// kFloat32 stands for tf32.
void mma(DType type, float* d, const uint32_t* a, uint32_t b0, uint32_t b1);
void copy_async(uint32_t address, int bytes, const void* source, int source_bytes);
void wait_for_copies(int pending);
}  // namespace emulated

void commit_copies();
void atomic_add_four(float* sums, const float* x);

}  // namespace heedful::cuda
#pragma GCC visibility pop

namespace heedful::cuda {

template <DType kType>
void mma(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulated::mma(kType, d, a, b0, b1);
}

inline void mma_tf32(float* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulated::mma(DType::kFloat32, d, a, b0, b1);
}

template <int kBytes>
void copy_async(uint32_t address, const void* source, int source_bytes) {
  static_assert(kBytes == 4 || kBytes == 16);
  emulated::copy_async(address, kBytes, source, source_bytes);
}

inline uint32_t nearest_tf32(float x) { return (bits_of(x) + 0x1000U) & 0xffffe000U; }

inline uint64_t cache_policy(Retention /*retention*/) { return 0; }

inline void copy_async_if(uint32_t address, const void* source, bool read, uint64_t /*policy*/ = 0) {
  copy_async<16>(address, source, read ? 16 : 0);
}

template <int kPending>
void wait_for_copies() {
  emulated::wait_for_copies(kPending);
}

}  // namespace heedful::cuda
