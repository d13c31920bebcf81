// The state of a running kernel, and what instructions are built from. One kernel runs at a time, on the
// host thread that launched it.
#pragma once

#include <array>
#include <cstdint>
#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "core/base.h"
#include "core/error.h"
#include "fiber.h"
#include "module.h"
#include "shared_memory.h"
#include "sums.h"

namespace heedful::emulator {

constexpr int kLanes = 32;

struct Block;
struct Lane;
struct Warp;
using WaitList = std::vector<Lane*>;

// A bulk store or reduction that has not reached global memory.
struct BulkStore {
  uint8_t* destination = nullptr;
  std::vector<uint8_t> data;
  bool adds = false;
  uint32_t group = 0;
  uint32_t time = 0;

  void land();
};

// A cp.async that has not reached shared memory.
struct AsyncCopy {
  uint32_t destination = 0;
  uint32_t bytes = 0;
  uint32_t group = 0;
  Site site{};
  std::array<uint8_t, 16> data{};
};

struct Lane {
  Fiber fiber;
  Warp* warp = nullptr;
  int index = 0;
  void* operands = nullptr;  // of the collective instruction that it is in

  // What it waits for, put into words only for a report.
  std::string (*describe)(const void*) = nullptr;
  const void* description = nullptr;

  std::vector<BulkStore> bulk_stores;
  uint32_t bulk_groups = 0;
  std::vector<AsyncCopy> async_copies;
  uint32_t async_groups = 0;
};

// Registers that belong to the tensor cores until their group is waited for.
struct Accumulator {
  std::array<float*, kLanes> registers{};
  std::vector<Column> columns;
  uint32_t group = 0;
};

struct Warp {
  Block* block = nullptr;
  int index = 0;
  std::array<Lane, kLanes> lanes;

  // Masks of lanes.
  uint32_t live = 0;
  uint32_t ready = 0;
  uint32_t gathered = 0;
  const char* instruction = nullptr;  // that the gathered lanes are in
  bool descending = false;            // the order in which lanes run
  bool scheduled = false;

  Clock clock;
  int registers = 0;
  uint8_t bulk_agent = 0;  // 0 until it has one
  uint32_t bulk_time = 0;

  std::vector<Accumulator> accumulators;
  uint32_t product_groups = 0;
  bool product_fenced = false;

  template <class Operands>
  Operands& operands(int lane) {
    return *static_cast<Operands*>(lanes[lane].operands);
  }

  // Passes on all that this warp has done and seen so far.
  void release(Clock& to) {
    to.join(clock);
    ++clock.seen[index];
  }
};

struct Warpgroup {
  uint8_t agent = 0;  // 0 until it has one
  WaitList waiters;
};

struct NamedBarrier {
  int threads = 0;  // 0 for all that are live
  uint32_t arrived_warps = 0;
  uint32_t waiting_warps = 0;
  uint32_t phase = 0;
  Clock clock;
  WaitList waiters;
};

struct MemoryBarrier {
  uint32_t address = 0;
  int arrivals = 0;
  int missing_arrivals = 0;
  int64_t missing_bytes = 0;
  uint32_t phase = 0;
  uint32_t awaited_phases = 0;
  uint8_t agent = 0;  // 0 until a copy signals it
  Clock arriving;
  Clock completed;
  WaitList waiters;
};

struct Block {
  int index = 0;
  SharedMemory* shared = nullptr;
  std::vector<Warp> warps;
  uint32_t live_warps = 0;
  std::array<Warpgroup, kMostWarps / 4> warpgroups;
  std::array<NamedBarrier, 16> named_barriers;
  std::deque<MemoryBarrier> memory_barriers;
  int free_registers = 0;
  WaitList register_waiters;
  bool may_touch_global = false;
};

// A copy into shared memory that has not signalled its barrier.
struct Delivery {
  MemoryBarrier* barrier = nullptr;
  uint32_t bytes = 0;
  uint32_t phase = 0;

  void land() const;
};

struct Launch {
  const Module* module = nullptr;
  const void* params = nullptr;
  size_t params_bytes = 0;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  int resident_blocks = 0;
  bool dependent_launch = false;
  uint64_t seed = 0;
};

// Runs it to its end. Throws the report of a fault.
void run(const Launch& launch);

// ---- For instructions, while a kernel runs

inline Lane* running_lane = nullptr;
inline Warp& running_warp() { return *running_lane->warp; }
inline Block& running_block() { return *running_warp().block; }
inline Launch launch_in_progress;
inline const Launch& running_launch() { return launch_in_progress; }
[[gnu::always_inline]] inline Site running_site() {
  return running_launch().module->site(__builtin_frame_address(0));
}

// Ends the launch; the report gets the running thread's place.
[[noreturn]] void abort_launch(const std::string& message);
template <class... Pieces>
[[noreturn]] [[gnu::noinline]] void fault(const Pieces&... pieces) {
  abort_launch(concat(pieces...));
}

uint32_t random_below(uint32_t bound);
// Whether this asynchronous operation lands at once; the seed sets how many do.
bool lands_early();
void deliver_later(const Delivery& delivery);

// Other warps may run first.
void yield();
void suspend();
void wake(WaitList& waiters);
// Those who spin on global memory.
WaitList& pollers();

template <class Done, class Describe>
void wait_until(WaitList& waiters, const Done& done, const Describe& describe) {
  Lane& lane = *running_lane;
  lane.description = &describe;
  lane.describe = [](const void* it) -> std::string { return (*static_cast<const Describe*>(it))(); };
  while (!done()) {
    waiters.push_back(&lane);
    suspend();
  }
  lane.describe = nullptr;
}

// True in the last lane to come, which then acts for all and calls scatter().
bool gather(const char* instruction, void* operands);
void scatter();

template <class Action>
void together(const char* instruction, void* operands, const Action& action) {
  if (!gather(instruction, operands)) return;
  action(running_warp());
  scatter();
}

// The same for instructions that need all 32 lanes.
template <class Action>
void all_together(const char* instruction, void* operands, const Action& action) {
  together(instruction, operands, [&](Warp& warp) {
    if (warp.live != ~0U) fault(instruction, " needs all 32 lanes");
    action(warp);
  });
}

// Ends the barrier's phase if its last warp has come, or has exited.
void try_to_open(Block& block, NamedBarrier& barrier);

inline Access access_of(const Warp& warp, Access::Kind kind, Site site) {
  return {kind, static_cast<uint8_t>(warp.index), 0, warp.clock.seen[warp.index], site};
}
// Of a kernel's registers. Under AddressSanitizer, memcpy is a slow call even for so little.
inline void copy_four(void* to, const void* from) {
  using Four [[gnu::vector_size(16), gnu::aligned(4), gnu::may_alias]] = uint32_t;
  *static_cast<Four*>(to) = *static_cast<const Four*>(from);
}

// An ordinary access by the running warp, checked and recorded.
inline uint8_t* touch_shared(uint32_t address, uint32_t bytes, Access::Kind kind,
                             Site site = running_site()) {
  const Warp& warp = running_warp();
  return warp.block->shared->touch(address, bytes, access_of(warp, kind, site), warp.clock);
}
void check_global(const void* pointer, size_t bytes);
inline void check_alignment(const char* what, uint64_t value, uint64_t alignment) {
  if (value % alignment != 0) [[unlikely]] {
    fault("misaligned: ", +what, " is ", value % alignment, " past a multiple of ", +alignment);
  }
}

// What each waiting warp of the block waits for, and where.
std::string describe_waits(const Block& block);
// The source lines of a lane, which need not be running.
std::string describe_place(const Lane& lane);

}  // namespace heedful::emulator
