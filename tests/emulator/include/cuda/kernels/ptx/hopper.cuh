// The emulator's counterpart of the product's header of this name.
#pragma once

#include "cuda/kernels/ptx/common.cuh"
#include "cuda/kernels/tensor_map.h"

#pragma GCC visibility push(default)
namespace heedful::cuda {

namespace emulated {
void set_registers(int count, bool grows);
void bulk_wait(int pending, bool written);
void store_matrices(uint32_t address, const uint32_t* m, bool transposed);
}  // namespace emulated

struct alignas(8) Mbarrier {
  uint64_t state;
};

enum class Eviction : uint64_t { kNormal, kFirst, kLast };

bool elect_one();
template <bool kTransposed = false>
void store_matrices(uint32_t address, const uint32_t (&m)[4]) {
  emulated::store_matrices(address, m, kTransposed);
}

void mbarrier_init(Mbarrier& barrier, int arrivals);
void mbarrier_arrive(Mbarrier& barrier);
void mbarrier_arrive_expecting(Mbarrier& barrier, uint32_t bytes);
void mbarrier_arrive_after_copies(Mbarrier& barrier);
void mbarrier_wait(Mbarrier& barrier, uint32_t parity);

void fence_shared_for_async();
void prefetch_tensor_map(const TensorMap& map);
void tma_load(uint32_t destination, const TensorMap& map, const int32_t (&at)[4], Mbarrier& barrier,
              Eviction eviction);
void tma_store(const TensorMap& map, const int32_t (&at)[4], uint32_t source);
void bulk_load(uint32_t destination, const void* source, uint32_t bytes, Mbarrier& barrier);
void bulk_store(void* destination, uint32_t source, uint32_t bytes);
void bulk_add(float* destination, uint32_t source, uint32_t bytes);
void bulk_commit();

}  // namespace heedful::cuda
#pragma GCC visibility pop

namespace heedful::cuda {

template <int kCount>
void grow_registers() {
  emulated::set_registers(kCount, true);
}
template <int kCount>
void shrink_registers() {
  emulated::set_registers(kCount, false);
}

inline void fence_global_for_async() {}
inline void bulk_prefetch(const void* /*source*/, uint32_t /*bytes*/) {}
inline void tma_prefetch(const TensorMap& map, const int32_t (& /*at*/)[4]) { prefetch_tensor_map(map); }

template <int kPending>
void bulk_wait_read() {
  emulated::bulk_wait(kPending, false);
}
template <int kPending>
void bulk_wait() {
  emulated::bulk_wait(kPending, true);
}

}  // namespace heedful::cuda
