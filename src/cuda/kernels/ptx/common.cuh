// The instructions of every supported GPU, each wrapped once. The emulator replaces the files of this folder,
// and no other file holds assembly or a CUDA built-in.
#pragma once

#include "core/view.h"

namespace heedful::cuda {

// ---- Place in the grid, which is one-dimensional

HEEDFUL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
HEEDFUL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
HEEDFUL_DEVICE int block_count() { return static_cast<int>(gridDim.x); }

// ---- Shared memory: all of it is dynamic, and begins 1024-byte aligned

template <class Layout>
HEEDFUL_DEVICE Layout& shared_memory() {
  extern __shared__ __align__(1024) uint8_t dynamic_shared[];
  return *reinterpret_cast<Layout*>(dynamic_shared);
}

HEEDFUL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Four 8x8 matrices of 16-bit elements; lane l gives the address of row l % 8 of matrix l / 8.
template <bool kTransposed = false>
HEEDFUL_DEVICE void load_matrices(uint32_t (&m)[4], uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(address)
                 : "memory");
  }
}

// ---- Threads together. Every lane of the warp takes part in each of these.

HEEDFUL_DEVICE void sync_block() { __syncthreads(); }
HEEDFUL_DEVICE void sync_warp() { __syncwarp(); }

// Named barriers 1 to 15. `threads` counts those that arrive and those that wait. Warps may meet at
// different instructions, which the aligned form forbids.
HEEDFUL_DEVICE void barrier_sync(int id, int threads) {
  asm volatile("barrier.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
HEEDFUL_DEVICE void barrier_arrive(int id, int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// T has 4 or 8 bytes.
template <class T>
HEEDFUL_DEVICE T shuffle(T value, int lane) {
  return __shfl_sync(~0U, value, lane);
}
template <class T>
HEEDFUL_DEVICE T shuffle_xor(T value, int mask) {
  return __shfl_xor_sync(~0U, value, mask);
}
HEEDFUL_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }
HEEDFUL_DEVICE bool any_lane(bool vote) { return __any_sync(~0U, vote) != 0; }

// ---- Global memory between blocks

// Relaxed; returns the old value.
HEEDFUL_DEVICE uint32_t atomic_add(uint32_t* counter, uint32_t value) { return atomicAdd(counter, value); }
HEEDFUL_DEVICE uint64_t atomic_add(uint64_t* counter, uint64_t value) {
  using Wide = unsigned long long;  // NOLINT(google-runtime-int): the built-in's type
  return atomicAdd(reinterpret_cast<Wide*>(counter), static_cast<Wide>(value));
}
HEEDFUL_DEVICE uint32_t atomic_exchange(uint32_t* word, uint32_t value) { return atomicExch(word, value); }
HEEDFUL_DEVICE uint64_t atomic_compare_swap(uint64_t* word, uint64_t expected, uint64_t value) {
  using Wide = unsigned long long;  // NOLINT(google-runtime-int): the built-in's type
  return atomicCAS(reinterpret_cast<Wide*>(word), static_cast<Wide>(expected), static_cast<Wide>(value));
}
// Adds 1, but after `last` comes 0.
HEEDFUL_DEVICE uint32_t atomic_count(uint32_t* counter, uint32_t last) { return atomicInc(counter, last); }
HEEDFUL_DEVICE void atomic_raise(uint32_t* most, uint32_t value) { atomicMax(most, value); }
HEEDFUL_DEVICE void atomic_add(float* sum, float value) { atomicAdd(sum, value); }

HEEDFUL_DEVICE void add_release(uint32_t* counter, uint32_t value) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
}

// Spins until *counter >= value, and acquires.
HEEDFUL_DEVICE void wait_until_at_least(const uint32_t* counter, uint32_t value) {
  uint32_t seen = 0;
  do {  // NOLINT(bugprone-infinite-loop): the assembly writes `seen`
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < value);
}

HEEDFUL_DEVICE void fence_device() { __threadfence(); }

// For kernels launched with Grid::dependent_launch: all earlier work of the stream is then done and visible.
HEEDFUL_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
// In its place, for a kernel that shares no memory with the one before but what both only read.
HEEDFUL_DEVICE void run_beside_previous_kernel() {}
HEEDFUL_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// ---- Arithmetic

HEEDFUL_DEVICE int count_bits(uint32_t x) { return __popc(x); }
// Both for x != 0.
HEEDFUL_DEVICE int lowest_bit(uint32_t x) { return __ffs(static_cast<int>(x)) - 1; }
HEEDFUL_DEVICE int highest_bit(uint32_t x) { return 31 - __clz(static_cast<int>(x)); }

HEEDFUL_DEVICE float float_from_bits(uint32_t bits) { return __uint_as_float(bits); }
HEEDFUL_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }

// Within [0, 1], and 0 for NaN. It joins the instruction before it.
HEEDFUL_DEVICE float saturated(float x) { return __saturatef(x); }
// Of a number and a NaN, the number.
HEEDFUL_DEVICE float maximum(float a, float b) { return fmaxf(a, b); }
HEEDFUL_DEVICE float magnitude(float x) { return fabsf(x); }
HEEDFUL_DEVICE float multiply_add(float a, float b, float c) { return __fmaf_rn(a, b, c); }
// Never fused with a later addition, so that two kernels round it alike.
HEEDFUL_DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }

// These three are good to about 2^-22, and flush subnormal numbers to zero.
HEEDFUL_DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
HEEDFUL_DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
HEEDFUL_DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
// Relative error up to 2^-11.
HEEDFUL_DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds to nearest; `low` goes to the lower address.
template <DType kType>
HEEDFUL_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair = 0;
  if constexpr (kType == DType::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Half 0 is the low one.
template <DType kType>
HEEDFUL_DEVICE float unpack(uint32_t pair, int half) {
  if constexpr (kType == DType::kBfloat16) {
    return float_from_bits(half == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    float x = 0;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(static_cast<uint16_t>(half == 0 ? pair : pair >> 16)));
    return x;
  }
}

}  // namespace heedful::cuda
