// A block's shared memory, which remembers who touched each byte, and so finds races whatever the schedule.
//
// Whatever can touch it is an agent with its own time: a warp, a warpgroup's tensor cores, a warp's bulk
// stores, the copies that signal one mbarrier. Barriers and waits pass on vector clocks.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "module.h"

namespace heedful::emulator {

constexpr int kMostWarps = 32;
constexpr int kMostAgents = 128;

struct Clock {
  // Each agent's accesses up to this time are known to be over. Warps are the first agents.
  std::array<uint32_t, kMostAgents> seen{};
  // Each warp's stores up to this time have passed a fence_shared_for_async.
  std::array<uint32_t, kMostWarps> fenced{};

  void join(const Clock& other);
};

struct Access {
  enum class Kind : uint8_t { kLoad, kAsyncLoad, kStore, kAsyncStore };

  Kind kind = Kind::kLoad;
  uint8_t agent = 0;
  uint16_t byte_mask = 0;
  uint32_t time = 0;
  Site site{};

  bool stores() const { return kind >= Kind::kStore; }
};

class SharedMemory {
 public:
  // As on the hardware, which keeps the first kilobyte.
  static constexpr uint32_t kFirstAddress = 1024;

  struct Agent {
    std::string name;
    uint32_t latest = 0;  // of its accesses
  };

  SharedMemory();
  ~SharedMemory();
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  void reset(uint32_t bytes);
  uint32_t bytes() const { return bytes_; }
  uint8_t* data() const { return window_ + kWindow / 2; }

  // Also true well out of bounds, so that such a pointer is reported as a shared one.
  bool near(const void* pointer) const {
    return reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(window_) < kWindow;
  }
  uint32_t address_of(const void* pointer) const {
    return static_cast<uint32_t>(static_cast<const uint8_t*>(pointer) - data()) + kFirstAddress;
  }

  uint8_t add_agent(std::string name);
  const std::vector<Agent>& agents() const { return agents_; }

  // Checks and records an access that comes after all that `known` has seen.
  uint8_t* touch(uint32_t address, uint32_t bytes, Access access, const Clock& known);
  // The same for whole cells, which it copies one after another.
  void read_cells(std::span<const uint32_t> addresses, Access access, const Clock& known, void* copies);

 private:
  static constexpr size_t kWindow = size_t{4} << 20;
  static constexpr uint32_t kCellBytes = 16;

  uint32_t checked_offset(uint32_t address, uint32_t bytes) const;
  void touch_cell(uint32_t cell, Access access, const Clock& known);
  [[noreturn]] void report(const char* what, uint32_t cell, Access access, Access earlier) const;

  uint8_t* window_;
  uint32_t bytes_ = 0;
  // Entry n of a cell's history is at n * layer_ + cell, so that neighbouring cells share the host's cache
  // lines.
  std::vector<Access> history_;
  std::vector<uint16_t> lengths_;
  size_t layer_ = 0;
  std::vector<Agent> agents_;
};

// Where the 128-byte swizzle puts an address.
constexpr uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

}  // namespace heedful::emulator
