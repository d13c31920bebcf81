// mbarriers and asynchronous copies. The copy engine touches shared memory when it is issued, under an agent
// of its own, so any access before the wait for it is a race. Its signal, or its write to global memory,
// comes late.
#include <algorithm>
#include <cstring>

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/hopper.cuh"
#include "device_memory.h"
#include "machine.h"
#include "tiled_map.h"

namespace heedful::emulator {
namespace {

// An initialised Mbarrier holds this plus its index in the block's list.
constexpr uint64_t kBarrierSignature = 0x6d62617200000000;
constexpr int64_t kMostCounted = (1 << 20) - 1;
constexpr uint32_t kRowBytes = 128;
constexpr std::array<uint64_t, 2> kAllPoison = {kPoison * 0x0101010101010101U, kPoison * 0x0101010101010101U};

std::string name_of(const MemoryBarrier& barrier) {
  return concat("the mbarrier at offset ", barrier.address - SharedMemory::kFirstAddress);
}

MemoryBarrier& state_of(const cuda::Mbarrier& barrier) {
  const uint32_t address = cuda::shared_address(&barrier);
  touch_shared(address, sizeof(barrier), Access::Kind::kLoad);
  auto& barriers = running_block().memory_barriers;
  const uint64_t index = barrier.state - kBarrierSignature;
  if (index >= barriers.size() || barriers[index].address != address) {
    fault("an mbarrier was never initialised, or was overwritten");
  }
  return barriers[index];
}

void try_to_complete(MemoryBarrier& barrier) {
  if (barrier.missing_arrivals != 0 || barrier.missing_bytes != 0) return;
  barrier.missing_arrivals = barrier.arrivals;
  ++barrier.phase;
  if (barrier.agent != 0) barrier.arriving.seen[barrier.agent] = barrier.phase;
  barrier.completed = barrier.arriving;
  wake(barrier.waiters);
}

// Where a copy that signals `barrier` may write.
uint8_t* claim(uint32_t destination, uint32_t bytes, MemoryBarrier& barrier, const Site& site) {
  SharedMemory& shared = *running_block().shared;
  if (barrier.agent == 0) barrier.agent = shared.add_agent("a copy on " + name_of(barrier));
  const Access access{Access::Kind::kAsyncStore, barrier.agent, 0, barrier.phase + 1, site};
  return shared.touch(destination, bytes, access, running_warp().clock);
}

void check_bulk(const void* global, uint32_t shared, uint32_t bytes) {
  check_alignment("a bulk copy's global address", reinterpret_cast<uintptr_t>(global), 16);
  check_alignment("a bulk copy's shared address", shared, 16);
  check_alignment("a bulk copy's size", bytes, 16);
  if (bytes != 0) check_global(global, bytes);
}

// What a store from shared memory reads.
const uint8_t* read_for_store(uint32_t source, uint32_t bytes) {
  Warp& warp = running_warp();
  SharedMemory& shared = *warp.block->shared;
  if (warp.bulk_agent == 0) warp.bulk_agent = shared.add_agent(concat("a bulk store of warp ", warp.index));
  const Access access{Access::Kind::kAsyncLoad, warp.bulk_agent, 0, ++warp.bulk_time, running_site()};
  return shared.touch(source, bytes, access, warp.clock);
}

void queue_store(void* destination, const uint8_t* data, size_t bytes, bool adds) {
  Lane& lane = *running_lane;
  lane.bulk_stores.push_back({static_cast<uint8_t*>(destination),
                              {data, data + bytes},
                              adds,
                              lane.bulk_groups,
                              lane.warp->bulk_time});
  if (lands_early()) lane.bulk_stores.back().land();
}

void start_bulk_store(void* destination, uint32_t source, uint32_t bytes, bool adds) {
  check_bulk(destination, source, bytes);
  queue_store(destination, read_for_store(source, bytes), bytes, adds);
}

TiledMap decode(const cuda::TensorMap& map) {
  static_assert(sizeof(TiledMap) <= sizeof(map));
  if (Fiber::on_a_stack(&map)) fault("a tensor map was copied out of the kernel's parameters");
  TiledMap tiled;
  std::memcpy(static_cast<void*>(&tiled), &map, sizeof(tiled));
  if (tiled.signature != TiledMap::kSignature) fault("a tensor map was never encoded");
  return tiled;
}

// Checks a copy of one box, and counts its rows.
uint32_t rows_of_box(const TiledMap& map, const int32_t (&at)[4], uint32_t shared) {
  if (map.rank != 4) fault("a box is copied with a map of rank ", map.rank);
  if (map.box[0] * map.stride_bytes[0] != kRowBytes) fault("only boxes 128 bytes wide are emulated");
  check_alignment("a box's shared address", shared, kRowBytes);
  check_alignment("a box's first column, in bytes,", at[0] * map.stride_bytes[0], 16);
  return map.box[1] * map.box[2] * map.box[3];
}

// The part of a box's row that lies inside the tensor.
struct RowPart {
  uint8_t* global = nullptr;
  size_t first_byte = 0;
  size_t bytes = 0;
};

// Addresses wrap around at 64 bits.
RowPart part_inside(const TiledMap& map, const int32_t (&at)[4], uint32_t row) {
  uint64_t address = map.base;
  for (int axis = 1; axis < 4; ++axis) {
    const auto coordinate = static_cast<uint64_t>(int64_t{at[axis]} + row % map.box[axis]);
    if (coordinate >= map.sizes[axis]) return {};
    address += coordinate * map.stride_bytes[axis];
    row /= map.box[axis];
  }
  const int64_t begin = greater<int64_t>(at[0], 0);
  const int64_t end = lesser(int64_t{at[0]} + map.box[0], static_cast<int64_t>(map.sizes[0]));
  if (begin >= end) return {};
  const uint64_t element = map.stride_bytes[0];
  const RowPart part{reinterpret_cast<uint8_t*>(address + begin * element), (begin - at[0]) * element,
                     (end - begin) * element};
  check_global(part.global, part.bytes);
  return part;
}

}  // namespace

void Delivery::land() const {
  if (barrier->phase != phase)
    fault(name_of(*barrier), " ended its phase before a copy: too few bytes were expected");
  barrier->missing_bytes -= bytes;
  try_to_complete(*barrier);
}

void BulkStore::land() {
  if (adds) {
    auto* sums = reinterpret_cast<float*>(destination);
    const auto* terms = reinterpret_cast<const float*>(data.data());
    for (size_t i = 0; i < data.size() / sizeof(float); ++i) sums[i] += terms[i];
  } else {
    std::copy(data.begin(), data.end(), destination);
  }
  data.clear();
}

}  // namespace heedful::emulator

namespace heedful::cuda {

using namespace emulator;

void mbarrier_init(Mbarrier& barrier, int arrivals) {
  if (arrivals < 1 || arrivals > kMostCounted) fault("an mbarrier cannot count ", arrivals, " arrivals");
  const uint32_t address = shared_address(&barrier);
  touch_shared(address, sizeof(barrier), Access::Kind::kStore);
  auto& barriers = running_block().memory_barriers;
  barrier.state = kBarrierSignature + barriers.size();
  MemoryBarrier& state = barriers.emplace_back();
  state.address = address;
  state.arrivals = state.missing_arrivals = arrivals;
}

void mbarrier_arrive(Mbarrier& barrier) { mbarrier_arrive_expecting(barrier, 0); }

void mbarrier_arrive_expecting(Mbarrier& barrier, uint32_t bytes) {
  MemoryBarrier& state = state_of(barrier);
  if (state.missing_arrivals == 0) fault(name_of(state), " gets more than its ", state.arrivals, " arrivals");
  if (state.awaited_phases != state.phase)
    fault("missing wait: nothing has waited for phase ", state.phase - 1, " of ", name_of(state));
  state.missing_bytes += bytes;
  if (state.missing_bytes > kMostCounted)
    fault(name_of(state), " cannot count ", state.missing_bytes, " bytes");
  --state.missing_arrivals;
  running_warp().release(state.arriving);
  try_to_complete(state);
}

void mbarrier_arrive_after_copies(Mbarrier& barrier) {
  commit_copies();
  emulated::wait_for_copies(0);
  mbarrier_arrive(barrier);
}

void mbarrier_wait(Mbarrier& barrier, uint32_t parity) {
  if (parity > 1) fault("a parity is 0 or 1, not ", parity);
  MemoryBarrier& state = state_of(barrier);
  wait_until(
      state.waiters, [&] { return state.phase % 2 != parity; },
      [&] {
        return concat(name_of(state), ", whose phase ", state.phase, " lacks ", state.missing_arrivals,
                      " of ", state.arrivals, " arrivals and ", state.missing_bytes, " bytes");
      });
  state.awaited_phases = state.phase;
  running_warp().clock.join(state.completed);
}

void fence_shared_for_async() {
  Warp& warp = running_warp();
  std::copy_n(warp.clock.seen.begin(), warp.block->warps.size(), warp.clock.fenced.begin());
  ++warp.clock.seen[warp.index];
}

void prefetch_tensor_map(const TensorMap& map) { decode(map); }

void tma_load(uint32_t destination, const TensorMap& map, const int32_t (&at)[4], Mbarrier& barrier,
              Eviction /*eviction*/) {
  const TiledMap tiled = decode(map);
  const uint32_t rows = rows_of_box(tiled, at, destination);
  MemoryBarrier& state = state_of(barrier);
  uint8_t* box = claim(destination, rows * kRowBytes, state, running_site());
  for (uint32_t row = 0; row < rows; ++row) {
    std::array<uint8_t, kRowBytes> bytes{};
    const RowPart part = part_inside(tiled, at, row);
    std::copy_n(part.global, part.bytes, &bytes[part.first_byte]);
    for (uint32_t chunk = 0; chunk < kRowBytes; chunk += 16) {
      std::memcpy(box + (swizzled(destination + row * kRowBytes + chunk) - destination), &bytes[chunk], 16);
    }
  }
  deliver_later({&state, rows * kRowBytes, state.phase});
}

void tma_store(const TensorMap& map, const int32_t (&at)[4], uint32_t source) {
  const TiledMap tiled = decode(map);
  if (std::ranges::min(at) < 0) fault("a box is stored at a negative coordinate");
  const uint32_t rows = rows_of_box(tiled, at, source);
  const uint8_t* box = read_for_store(source, rows * kRowBytes);
  for (uint32_t row = 0; row < rows; ++row) {
    std::array<uint8_t, kRowBytes> bytes{};
    for (uint32_t chunk = 0; chunk < kRowBytes; chunk += 16) {
      std::memcpy(&bytes[chunk], box + (swizzled(source + row * kRowBytes + chunk) - source), 16);
    }
    const RowPart part = part_inside(tiled, at, row);
    if (part.bytes > 0 || row == 0) queue_store(part.global, &bytes[part.first_byte], part.bytes, false);
  }
}

void bulk_load(uint32_t destination, const void* source, uint32_t bytes, Mbarrier& barrier) {
  check_bulk(source, destination, bytes);
  if (bytes == 0) return;
  MemoryBarrier& state = state_of(barrier);
  std::memcpy(claim(destination, bytes, state, running_site()), source, bytes);
  deliver_later({&state, bytes, state.phase});
}

void bulk_store(void* destination, uint32_t source, uint32_t bytes) {
  start_bulk_store(destination, source, bytes, false);
}
void bulk_add(float* destination, uint32_t source, uint32_t bytes) {
  start_bulk_store(destination, source, bytes, true);
}

// The destination counts as written both now, with poison, and at the wait.
void emulated::copy_async(uint32_t address, int bytes, const void* source, int source_bytes) {
  if (source_bytes < 0 || source_bytes > bytes) fault("cannot copy ", source_bytes, " bytes into ", bytes);
  check_alignment("a copy's shared address", address, bytes);
  AsyncCopy copy{address, static_cast<uint32_t>(bytes), running_lane->async_groups, running_site()};
  if (source_bytes != 0) {
    check_alignment("a copy's global address", reinterpret_cast<uintptr_t>(source), bytes);
    check_global(source, source_bytes);
    std::memcpy(copy.data.data(), source, source_bytes);
  }
  std::memset(touch_shared(address, bytes, Access::Kind::kStore, copy.site), kPoison, bytes);
  running_lane->async_copies.push_back(copy);
}

void commit_copies() { ++running_lane->async_groups; }

void emulated::wait_for_copies(int pending) {
  std::erase_if(running_lane->async_copies, [pending](const AsyncCopy& copy) {
    if (copy.group + pending >= running_lane->async_groups) return false;
    uint8_t* destination = touch_shared(copy.destination, copy.bytes, Access::Kind::kStore, copy.site);
    if (std::memcmp(destination, kAllPoison.data(), copy.bytes) != 0) {
      fault("missing wait: the destination of a copy_async was written while in flight");
    }
    std::memcpy(destination, copy.data.data(), copy.bytes);
    return true;
  });
}

void bulk_commit() { ++running_lane->bulk_groups; }

void emulated::bulk_wait(int pending, bool written) {
  Lane& lane = *running_lane;
  auto& stores = lane.bulk_stores;
  size_t done = 0;
  for (; done < stores.size() && stores[done].group + pending < lane.bulk_groups; ++done) {
    uint32_t& seen = lane.warp->clock.seen[lane.warp->bulk_agent];
    seen = greater(seen, stores[done].time);
  }
  // Nothing orders them among themselves.
  for (; written && done > 0; --done) {
    const auto store = stores.begin() + random_below(done);
    store->land();
    stores.erase(store);
  }
}

}  // namespace heedful::cuda
