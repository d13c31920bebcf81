// The emulator's counterpart of the product's header of this name.
#pragma once

#include "cuda/kernels/ptx/common.cuh"

#pragma GCC visibility push(default)
namespace heedful::cuda {

namespace emulated {

struct ProductForm {
  DType type;
  uint16_t columns;
  bool transpose_a;
  bool transpose_b;
};

// A is in shared memory if a_registers is null.
void wgmma(ProductForm form, float* d, const uint32_t* a_registers, uint64_t a, uint64_t b, bool accumulate);
void wgmma_wait(int pending);

}  // namespace emulated

void wgmma_fence();
void wgmma_commit();

}  // namespace heedful::cuda
#pragma GCC visibility pop

namespace heedful::cuda {

template <int kPending>
void wgmma_wait() {
  emulated::wgmma_wait(kPending);
}

inline void pin(float& /*x*/) {}
inline void pin(uint32_t& /*x*/) {}

template <DType kType, bool kTransposeA, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], uint64_t a, uint64_t b, bool accumulate) {
  static_assert(kCount % 8 == 0 && kCount <= 128, "N must be a multiple of 16, up to 256");
  emulated::wgmma({kType, 2 * kCount, kTransposeA, kTransposeB}, d, nullptr, a, b, accumulate);
}

template <DType kType, bool kTransposeB, int kCount>
void wgmma(float (&d)[kCount], const uint32_t (&a)[4], uint64_t b, bool accumulate) {
  static_assert(kCount % 8 == 0 && kCount <= 128, "N must be a multiple of 16, up to 256");
  emulated::wgmma({kType, 2 * kCount, false, kTransposeB}, d, a, 0, b, accumulate);
}

}  // namespace heedful::cuda
