// Instructions of threads, warps and blocks: places, shuffles, barriers, atomics and registers.
#include <bit>
#include <cstring>

#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/ptx/hopper.cuh"
#include "machine.h"

namespace heedful::emulator {

void try_to_open(Block& block, NamedBarrier& barrier) {
  const int needed = barrier.threads == 0 ? std::popcount(block.live_warps) : barrier.threads / kLanes;
  if (barrier.arrived_warps == 0 || std::popcount(barrier.arrived_warps) < needed) return;
  for (Warp& warp : block.warps) {
    if ((barrier.waiting_warps >> warp.index & 1) != 0) warp.clock.join(barrier.clock);
  }
  barrier.clock = {};
  barrier.arrived_warps = barrier.waiting_warps = 0;
  ++barrier.phase;
  wake(barrier.waiters);
}

namespace {

void arrive(Warp& warp, int id, int threads, bool waits) {
  NamedBarrier& barrier = warp.block->named_barriers[id];
  const uint32_t bit = 1U << warp.index;
  if ((barrier.arrived_warps & bit) != 0) fault("this warp arrives twice in one phase of barrier ", id);
  if (barrier.arrived_warps != 0 && barrier.threads != threads) {
    fault("barrier ", id, " is given ", threads, " threads here, and ", barrier.threads, " by another warp");
  }
  barrier.threads = threads;
  barrier.arrived_warps |= bit;
  if (waits) barrier.waiting_warps |= bit;
  warp.release(barrier.clock);
  const uint32_t phase = barrier.phase;
  try_to_open(*warp.block, barrier);
  wait_until(
      barrier.waiters, [&] { return !waits || barrier.phase != phase; },
      [&] {
        return concat(id == 0 ? "sync_block" : concat("barrier ", id, " of ", threads, " threads"),
                      ", reached by the warps of mask 0x", std::hex, barrier.arrived_warps);
      });
}

void arrive_at_named(int id, int threads, bool waits) {
  if (id < 1 || id > 15) fault("named barriers are 1 to 15, not ", id);
  if (threads <= 0 || threads % kLanes != 0) fault("a barrier counts whole warps, not ", threads, " threads");
  together(waits ? "barrier_sync" : "barrier_arrive", nullptr,
           [&](Warp& warp) { arrive(warp, id, threads, waits); });
}

struct Matrices {
  uint32_t* registers;
  uint32_t address;
};

uint32_t row_address(Warp& warp, int lane) {
  const uint32_t address = warp.operands<Matrices>(lane).address;
  check_alignment("a matrix row's address", address, 16);
  return address;
}

template <class T>
T add_atomically(T* sum, T value) {
  check_alignment("an atomic's address", reinterpret_cast<uintptr_t>(sum), sizeof(T));
  if (!running_block().shared->near(sum)) check_global(sum, sizeof(T));
  return std::exchange(*sum, *sum + value);
}

}  // namespace
}  // namespace heedful::emulator

namespace heedful::cuda {

using namespace emulator;

int thread_index() { return running_warp().index * kLanes + running_lane->index; }
int block_index() { return running_block().index; }
int block_count() { return running_launch().blocks; }

void* emulated::shared_memory(uint64_t bytes) {
  const SharedMemory& shared = *running_block().shared;
  if (bytes > shared.bytes())
    fault("the layout needs ", bytes, " shared bytes, and the launch gave ", shared.bytes());
  return shared.data();
}

uint32_t shared_address(const void* pointer) {
  const SharedMemory& shared = *running_block().shared;
  if (!shared.near(pointer)) fault("shared_address is given a pointer to other memory");
  return shared.address_of(pointer);
}

void emulated::load_matrices(uint32_t* m, uint32_t address, bool transposed) {
  Matrices own{m, address};
  all_together("load_matrices", &own, [&](Warp& warp) {
    std::array<uint32_t, kLanes> addresses;
    for (int lane = 0; lane < kLanes; ++lane) addresses[lane] = row_address(warp, lane);
    Fragment rows;
    warp.block->shared->read_cells(addresses, access_of(warp, Access::Kind::kLoad, running_site()),
                                   warp.clock, rows.data());
    const Fragment registers = share_out(rows, transposed);
    for (int lane = 0; lane < kLanes; ++lane)
      copy_four(warp.operands<Matrices>(lane).registers, registers[lane].data());
  });
}

void emulated::store_matrices(uint32_t address, const uint32_t* m, bool transposed) {
  Matrices own{const_cast<uint32_t*>(m), address};
  all_together("store_matrices", &own, [&](Warp& warp) {
    const Site site = running_site();
    for (int lane = 0; lane < kLanes; ++lane) {
      const auto element = [&](int row, int column) {
        const uint32_t pair = warp.operands<Matrices>(4 * row + column / 2).registers[lane / 8];
        return static_cast<uint16_t>(pair >> column % 2 * 16);
      };
      std::array<uint16_t, 8> row{};
      for (int n = 0; n < 8; ++n) row[n] = transposed ? element(n, lane % 8) : element(lane % 8, n);
      std::memcpy(touch_shared(row_address(warp, lane), 16, Access::Kind::kStore, site), row.data(), 16);
    }
  });
}

void sync_block() {
  together("sync_block", nullptr, [](Warp& warp) { arrive(warp, 0, 0, true); });
}
void sync_warp() {
  together("sync_warp", nullptr, [](Warp&) {});
}
void barrier_sync(int id, int threads) { arrive_at_named(id, threads, true); }
void barrier_arrive(int id, int threads) { arrive_at_named(id, threads, false); }

bool elect_one() {
  together("elect_one", nullptr, [](Warp&) {});
  return running_lane->index == 0;
}

void emulated::shuffle(void* value, int bytes, int lane) {
  struct Shuffle {
    uint64_t given;
    uint64_t taken;
    int source;
  } own{0, 0, lane & (kLanes - 1)};
  std::memcpy(&own.given, value, bytes == 4 ? 4 : 8);
  together("shuffle", &own, [](Warp& warp) {
    for (uint32_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
      auto& taker = warp.operands<Shuffle>(std::countr_zero(lanes));
      if ((warp.live >> taker.source & 1) == 0)
        fault("shuffle reads lane ", taker.source, ", which has exited");
      taker.taken = warp.operands<Shuffle>(taker.source).given;
    }
  });
  std::memcpy(value, &own.taken, bytes == 4 ? 4 : 8);
}

uint32_t ballot(bool vote) {
  uint32_t own = vote ? 1U << running_lane->index : 0;
  together("ballot", &own, [](Warp& warp) {
    uint32_t votes = 0;
    for (uint32_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
      votes |= warp.operands<uint32_t>(std::countr_zero(lanes));
    }
    for (uint32_t lanes = warp.live; lanes != 0; lanes &= lanes - 1) {
      warp.operands<uint32_t>(std::countr_zero(lanes)) = votes;
    }
  });
  return own;
}

uint32_t atomic_add(uint32_t* counter, uint32_t value) {
  const uint32_t old = add_atomically(counter, value);
  wake(pollers());
  yield();
  return old;
}

uint32_t atomic_count(uint32_t* counter, uint32_t last) {
  const uint32_t old = add_atomically(counter, 0U);
  *counter = old >= last ? 0 : old + 1;
  yield();
  return old;
}

uint64_t atomic_add(uint64_t* counter, uint64_t value) { return add_atomically(counter, value); }
uint32_t atomic_exchange(uint32_t* word, uint32_t value) {
  const uint32_t old = add_atomically(word, 0U);
  *word = value;
  return old;
}
uint64_t atomic_compare_swap(uint64_t* word, uint64_t expected, uint64_t value) {
  const uint64_t old = add_atomically(word, uint64_t{0});
  if (old == expected) *word = value;
  return old;
}
void atomic_raise(uint32_t* most, uint32_t value) {
  if (value > add_atomically(most, 0U)) *most = value;
}
void atomic_add(float* sum, float value) { add_atomically(sum, value); }
void atomic_add_four(float* sums, const float* x) {
  check_alignment("an atomic's address", reinterpret_cast<uintptr_t>(sums), 16);
  for (int i = 0; i < 4; ++i) add_atomically(sums + i, x[i]);
}
void add_release(uint32_t* counter, uint32_t value) { atomic_add(counter, value); }

void wait_until_at_least(const uint32_t* counter, uint32_t value) {
  check_global(counter, sizeof(uint32_t));
  wait_until(
      pollers(), [&] { return *counter >= value; },
      [&] { return concat("a counter to go from ", *counter, " to ", value); });
  yield();
}

void wait_for_previous_kernel() { running_block().may_touch_global = true; }

void emulated::set_registers(int count, bool grows) {
  all_together("setmaxnreg", nullptr, [&](Warp& warp) {
    if (count % 8 != 0 || count < 24 || count > 256 ||
        (grows ? count < warp.registers : count > warp.registers)) {
      fault("registers cannot ", grows ? "grow" : "shrink", " from ", warp.registers, " to ", count);
    }
    Block& block = *warp.block;
    const int more = count - warp.registers;
    wait_until(
        block.register_waiters, [&] { return block.free_registers >= more; },
        [&] { return concat(more, " more registers, of which ", block.free_registers, " are free"); });
    block.free_registers -= more;
    warp.registers = count;
    wake(block.register_waiters);
  });
}

}  // namespace heedful::cuda
