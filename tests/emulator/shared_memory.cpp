#include "shared_memory.h"

#include <sanitizer/asan_interface.h>

#include <bit>
#include <cstring>
#include <new>

#include "device_memory.h"
#include "machine.h"

namespace heedful::emulator {

constexpr std::align_val_t kWindowAlignment{1024};

namespace {

EMULATOR_VECTORISED void join_clocks(Clock& own, const Clock& other) {
  for (int i = 0; i < kMostAgents; ++i) own.seen[i] = greater(own.seen[i], other.seen[i]);
  for (int i = 0; i < kMostWarps; ++i) own.fenced[i] = greater(own.fenced[i], other.fenced[i]);
}

}  // namespace

void Clock::join(const Clock& other) { join_clocks(*this, other); }

SharedMemory::SharedMemory() : window_(static_cast<uint8_t*>(operator new(kWindow, kWindowAlignment))) {
  ASAN_POISON_MEMORY_REGION(window_, kWindow);
}

SharedMemory::~SharedMemory() { operator delete(window_, kWindowAlignment); }

void SharedMemory::reset(uint32_t bytes) {
  ASAN_POISON_MEMORY_REGION(data(), bytes_);
  ASAN_UNPOISON_MEMORY_REGION(data(), bytes);
  bytes_ = bytes;
  std::memset(data(), kPoison, bytes);
  lengths_.assign(ceil_div(bytes, kCellBytes), 0);
  layer_ = round_up<size_t>(lengths_.size(), 256) + 44;  // layers begin in different sets of the cache
  agents_.clear();
}

uint8_t SharedMemory::add_agent(std::string name) {
  if (agents_.size() == kMostAgents) fault("the emulator cannot follow so many warps and mbarriers");
  agents_.push_back({std::move(name)});
  return agents_.size() - 1;
}

inline uint32_t SharedMemory::checked_offset(uint32_t address, uint32_t bytes) const {
  const uint32_t begin = address - kFirstAddress;
  if (bytes > bytes_ || begin > bytes_ - bytes) [[unlikely]] {
    fault("out of bounds: ", +bytes, " bytes at offset ", static_cast<int32_t>(begin),
          " of shared memory, which has ", bytes_);
  }
  return begin;
}

[[gnu::always_inline]] inline void SharedMemory::touch_cell(uint32_t cell, Access access,
                                                            const Clock& known) {
  const size_t layer = layer_;
  size_t end = lengths_[cell] * layer + cell;
  uint16_t length = lengths_[cell];
  Access* const history = history_.data();
  bool recorded = false;
  for (size_t at = cell; at < end; at += layer) {
    Access& earlier = history[at];
    const bool overlaps = (earlier.byte_mask & access.byte_mask) != 0;
    if (overlaps && (earlier.stores() || access.stores())) {
      if (earlier.time > known.seen[earlier.agent]) report("race", cell, access, earlier);
      if (access.kind == Access::Kind::kAsyncLoad && earlier.kind == Access::Kind::kStore &&
          earlier.time > known.fenced[earlier.agent]) {
        report("missing fence_shared_for_async", cell, access, earlier);
      }
    }
    const bool alike = earlier.agent == access.agent && earlier.kind == access.kind;
    if (alike && earlier.time >= access.time) {
      earlier.byte_mask |= access.byte_mask;
      recorded = true;
    } else if (overlaps && (alike || access.stores())) {
      // Whatever races with these bytes of it also races with this access.
      if (const uint16_t rest = earlier.byte_mask & ~access.byte_mask; rest != 0) {
        earlier.byte_mask = rest;
      } else if (!std::exchange(recorded, true)) {
        earlier = access;
      } else {
        earlier = history[end -= layer];
        --length;
        at -= layer;
      }
    }
  }
  if (!recorded) {
    if (end >= history_.size()) history_.resize(end - cell + layer);
    history_[end] = access;
    ++length;
  }
  lengths_[cell] = length;
}

uint8_t* SharedMemory::touch(uint32_t address, uint32_t bytes, Access access, const Clock& known) {
  const uint32_t begin = checked_offset(address, bytes);
  uint32_t& latest = agents_[access.agent].latest;
  latest = greater(latest, access.time);
  for (uint32_t at = begin; at < begin + bytes;) {
    const uint32_t count = lesser(begin + bytes - at, kCellBytes - at % kCellBytes);
    access.byte_mask = ((1U << count) - 1) << at % kCellBytes;
    touch_cell(at / kCellBytes, access, known);
    at += count;
  }
  return data() + begin;
}

void SharedMemory::read_cells(std::span<const uint32_t> addresses, Access access, const Clock& known,
                              void* copies) {
  uint32_t& latest = agents_[access.agent].latest;
  latest = greater(latest, access.time);
  access.byte_mask = 0xffff;
  for (size_t i = 0; i < addresses.size(); ++i) {
    const uint32_t begin = checked_offset(addresses[i], kCellBytes);
    touch_cell(begin / kCellBytes, access, known);
    std::memcpy(static_cast<uint8_t*>(copies) + i * kCellBytes, data() + begin, kCellBytes);
  }
}

void SharedMemory::report(const char* what, uint32_t cell, Access access, Access earlier) const {
  const auto describe = [this](const Access& one) {
    return concat(one.stores() ? "a write by " : "a read by ", agents_[one.agent].name);
  };
  const uint32_t offset =
      cell * kCellBytes + std::countr_zero<uint16_t>(access.byte_mask & earlier.byte_mask);
  fault(what, " at offset ", offset, " of shared memory: ", describe(access), " is not ordered after ",
        describe(earlier), ", made at\n", running_launch().module->lines(earlier.site));
}

}  // namespace heedful::emulator
