// What the lanes of a warp do together, and alone.
#pragma once

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/fp8.cuh"
#include "cuda/kernels/ptx/hopper.cuh"
#include "primitives/kernels/params.h"

namespace heedful::cuda::primitives {

struct OneWarp {
  using Params = InOut;
  static constexpr int kThreads = 32;
  static constexpr int kBlocksPerMultiprocessor = 1;
};

// Lane l names row 31 - l of 32 rows of 16 bytes, and writes out its registers.
template <class Config>
struct LoadMatrices : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& words = shared_memory<uint32_t[128]>();
    const int lane = thread_index();
    for (int i = lane; i < 128; i += 32) words[i] = params.in[i];
    sync_warp();
    uint32_t m[4];
    load_matrices<Config::kTransposed>(m, shared_address(&words[4 * (31 - lane)]));
    for (int i = 0; i < 4; ++i) params.out[4 * lane + i] = m[i];
  }
};

// Its inverse.
template <class Config>
struct StoreMatrices : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& words = shared_memory<uint32_t[128]>();
    const int lane = thread_index();
    uint32_t m[4];
    for (int i = 0; i < 4; ++i) m[i] = params.in[4 * lane + i];
    store_matrices<Config::kTransposed>(shared_address(&words[4 * (31 - lane)]), m);
    sync_warp();
    for (int i = lane; i < 128; i += 32) params.out[i] = words[i];
  }
};

template <class Config>
struct Exchanges : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    const int lane = thread_index();
    const uint32_t own = params.in[lane];
    uint32_t* out = &params.out[8 * lane];
    out[0] = shuffle(own, lane * 7 + 3);
    out[1] = static_cast<uint32_t>(shuffle_xor(uint64_t{own} << 32, 5) >> 32);
    out[2] = ballot(lane % 3 == 0);
    out[3] = (any_lane(lane == 9) ? 1 : 0) + (any_lane(lane == 32) ? 2 : 0);
    out[4] = count_bits(own);
    out[5] = lowest_bit(own);
    out[6] = highest_bit(own);
    out[7] = block_count();
  }
};

// Every thread of the grid adds its input to five sums.
template <class Config>
struct Atomics : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    auto* sums = reinterpret_cast<float*>(params.out);
    const auto x = static_cast<float>(params.in[block_index() * 32 + thread_index()]);
    const float multiples[4] = {x, 2 * x, 3 * x, 4 * x};
    atomic_add_four(sums, multiples);
    fence_device();
    atomic_add(sums + 4, -x);
  }
};

// Every thread counts once, and tallies the number that it got.
template <class Config>
struct Counts : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    static uint32_t counter;
    atomic_add(params.out + atomic_count(&counter, params.in[0]), 1U);
  }
};

template <class Config>
struct Arithmetic : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    const int index = block_index() * 32 + thread_index();
    const float x = float_from_bits(params.in[index]);
    uint32_t* out = &params.out[8 * index];
    out[0] = bits_of(unpack<DType::kBfloat16>(pack<DType::kBfloat16>(x, 1), 0));
    out[1] = bits_of(unpack<DType::kFloat16>(pack<DType::kFloat16>(1, x), 1));
    out[2] = bits_of(fast_exp2(x));
    out[3] = bits_of(fast_log2(magnitude(x)));
    out[4] = bits_of(fast_reciprocal(x));
    out[5] = bits_of(fast_tanh(x));
    out[6] = bits_of(maximum(x, 1));
    out[7] = bits_of(multiply_add(x, x, -rounded_product(x, x)));
  }
};

template <class Config>
struct Bytes : OneWarp {
  static HEEDFUL_DEVICE void run(const Params& params) {
    const int index = block_index() * 32 + thread_index();
    uint32_t pairs[2];
    widen_e4m3(pairs, params.in[index]);
    uint32_t* out = &params.out[6 * index];
    for (int i = 0; i < 4; ++i) out[i] = bits_of(unpack<DType::kFloat16>(pairs[i / 2], i % 2));
    out[4] = permute_bytes(params.in[index], 0xddccbbaa, 0x1730);
    // Each is less than half a step from its number, or beyond the largest.
    const auto near = [&](int i) { return float_from_bits(out[i]) * (i % 2 == 0 ? 0.98F : 1.02F); };
    out[5] = pack_e4m3(near(0), near(1), near(2), near(3));
  }
};

}  // namespace heedful::cuda::primitives
