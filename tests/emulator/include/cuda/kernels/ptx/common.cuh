// The emulator's counterpart of the product's header of this name, which documents each function. Work is
// left to the prebuilt library, so that a kernel builds quickly.
#pragma once

#include "core/view.h"

#pragma GCC visibility push(default)
namespace heedful::cuda {

namespace emulated {
[[gnu::const]] void* shared_memory(uint64_t bytes);
void load_matrices(uint32_t* m, uint32_t address, bool transposed);
void shuffle(void* value, int bytes, int lane);
[[gnu::const]] uint32_t pack(DType type, float low, float high);
[[gnu::const]] float widen(DType type, uint16_t bits);
}  // namespace emulated

[[gnu::const]] int thread_index();
[[gnu::const]] int block_index();
[[gnu::const]] int block_count();
[[gnu::const]] uint32_t shared_address(const void* pointer);

void sync_block();
void sync_warp();
void barrier_sync(int id, int threads);
void barrier_arrive(int id, int threads);
uint32_t ballot(bool vote);

uint32_t atomic_add(uint32_t* counter, uint32_t value);
uint64_t atomic_add(uint64_t* counter, uint64_t value);
uint32_t atomic_exchange(uint32_t* word, uint32_t value);
uint64_t atomic_compare_swap(uint64_t* word, uint64_t expected, uint64_t value);
uint32_t atomic_count(uint32_t* counter, uint32_t last);
void atomic_raise(uint32_t* most, uint32_t value);
void atomic_add(float* sum, float value);
void add_release(uint32_t* counter, uint32_t value);
void wait_until_at_least(const uint32_t* counter, uint32_t value);
void wait_for_previous_kernel();
inline void run_beside_previous_kernel() { wait_for_previous_kernel(); }

inline float saturated(float x) { return x > 0 ? (x < 1 ? x : 1) : 0; }
[[gnu::const]] float maximum(float a, float b);
[[gnu::const]] float multiply_add(float a, float b, float c);
[[gnu::const]] float fast_exp2(float x);
[[gnu::const]] float fast_log2(float x);
[[gnu::const]] float fast_reciprocal(float x);
[[gnu::const]] float fast_tanh(float x);

}  // namespace heedful::cuda
#pragma GCC visibility pop

namespace heedful::cuda {

template <class Layout>
Layout& shared_memory() {
  return *static_cast<Layout*>(emulated::shared_memory(sizeof(Layout)));
}

template <bool kTransposed = false>
void load_matrices(uint32_t (&m)[4], uint32_t address) {
  emulated::load_matrices(m, address, kTransposed);
}

template <class T>
T shuffle(T value, int lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  emulated::shuffle(&value, sizeof(T), lane);
  return value;
}
template <class T>
T shuffle_xor(T value, int mask) {
  return shuffle(value, thread_index() ^ mask);
}
inline bool any_lane(bool vote) { return ballot(vote) != 0; }

inline void fence_device() {}
inline void let_next_kernel_start() {}

inline int count_bits(uint32_t x) { return __builtin_popcount(x); }
inline int lowest_bit(uint32_t x) { return __builtin_ctz(x); }
inline int highest_bit(uint32_t x) { return 31 - __builtin_clz(x); }
inline float float_from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float magnitude(float x) { return __builtin_fabsf(x); }
inline float rounded_product(float a, float b) { return a * b; }

template <DType kType>
uint32_t pack(float low, float high) {
  return emulated::pack(kType, low, high);
}
template <DType kType>
float unpack(uint32_t pair, int half) {
  return emulated::widen(kType, static_cast<uint16_t>(half == 0 ? pair : pair >> 16));
}

}  // namespace heedful::cuda
