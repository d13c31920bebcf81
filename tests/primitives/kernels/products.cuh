// Lone products on the tensor cores.
#pragma once

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/hopper.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "primitives/kernels/params.h"

namespace heedful::cuda::primitives {

template <class Config>
struct Wgmma {
  using Params = ProductParams;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kCount = Config::kColumns / 2;

  template <bool kRegisterA, bool kTransposeA, bool kTransposeB>
  static HEEDFUL_DEVICE void multiply(const Params& params, uint32_t image) {
    float d[kCount];
    uint32_t a[kProductSteps][4];
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      d[i] = params.d[thread_index() * kCount + i];
      pin(d[i]);
    }
    if constexpr (kRegisterA) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kProductSteps * 4; ++i) {
        a[i / 4][i % 4] = params.a_registers[thread_index() * kProductSteps * 4 + i];
        pin(a[i / 4][i % 4]);
      }
    }
    wgmma_fence();
    HEEDFUL_UNROLL
    for (int step = 0; step < kProductSteps; ++step) {
      const uint64_t b = params.b[step] + (image >> 4);
      const bool accumulate = params.accumulate || step > 0;
      if constexpr (kRegisterA) {
        wgmma<Config::kType, kTransposeB>(d, a[step], b, accumulate);
      } else {
        wgmma<Config::kType, kTransposeA, kTransposeB>(d, params.a[step] + (image >> 4), b, accumulate);
      }
    }
    wgmma_commit();
    wgmma_wait<0>();
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      pin(d[i]);
      params.d[thread_index() * kCount + i] = d[i];
    }
  }

  template <bool kTransposeB>
  static HEEDFUL_DEVICE void choose_a(const Params& params, uint32_t image) {
    if (params.a_registers != nullptr) {
      multiply<true, false, kTransposeB>(params, image);
    } else if (params.transpose_a) {
      multiply<false, true, kTransposeB>(params, image);
    } else {
      multiply<false, false, kTransposeB>(params, image);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    uint32_t* image = &shared_memory<uint32_t>();
    for (int i = thread_index(); i < params.image_words; i += kThreads) image[i] = params.image[i];
    fence_shared_for_async();
    sync_block();
    if constexpr (Config::kType == DType::kFloat8E4m3) {
      params.a_registers != nullptr ? multiply<true, false, false>(params, shared_address(image))
                                    : multiply<false, false, false>(params, shared_address(image));
    } else if (params.transpose_b) {
      choose_a<true>(params, shared_address(image));
    } else {
      choose_a<false>(params, shared_address(image));
    }
  }
};

// Each lane has four words of A and two of B, and adds to its four results.
template <class Config>
struct Mma {
  using Params = InOut;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerMultiprocessor = 1;

  static HEEDFUL_DEVICE void run(const Params& params) {
    const uint32_t* in = &params.in[thread_index() * 6];
    uint32_t* out = &params.out[thread_index() * 4];
    const uint32_t a[4] = {in[0], in[1], in[2], in[3]};
    float d[4];
    for (int i = 0; i < 4; ++i) d[i] = float_from_bits(out[i]);
    if constexpr (Config::kType == DType::kFloat32) {
      mma_tf32(d, a, in[4], in[5]);
    } else {
      mma<Config::kType>(d, a, in[4], in[5]);
    }
    for (int i = 0; i < 4; ++i) out[i] = bits_of(d[i]);
  }
};

}  // namespace heedful::cuda::primitives
