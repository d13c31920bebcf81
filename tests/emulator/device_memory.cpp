#include "device_memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <cstring>

#include "core/base.h"
#include "core/error.h"

namespace heedful::emulator {
namespace {

constexpr size_t kPage = 4096;
constexpr size_t kAlignment = 256;
constexpr size_t kGuard = 16 * kPage;
// Larger allocations stay untouched, so that tests of far offsets cost no memory.
constexpr size_t kMostPoisoned = size_t{256} << 20;

}  // namespace

void* DeviceMemory::allocate(size_t bytes) {
  if (bytes > size_t{1} << 40) return nullptr;
  const size_t usable = round_up(bytes, kPage);
  void* mapping =
      mmap(nullptr, usable + 2 * kGuard, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* first = static_cast<char*>(mapping) + kGuard;
  if (mprotect(first, usable, PROT_READ | PROT_WRITE) != 0) {
    munmap(mapping, usable + 2 * kGuard);
    return nullptr;
  }
  char* data = first + usable - round_up(bytes, kAlignment);
  if (bytes <= kMostPoisoned) std::memset(data, kPoison, bytes);
  ASAN_POISON_MEMORY_REGION(first, data - first);
  ASAN_POISON_MEMORY_REGION(data + bytes, round_up(bytes, kAlignment) - bytes);
  const auto begin = reinterpret_cast<uintptr_t>(data);
  by_end_[begin + bytes] = {begin, bytes};
  return data;
}

bool DeviceMemory::release(void* data) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  const auto found = by_end_.upper_bound(begin);
  if (found == by_end_.end() || found->second.begin != begin) return false;
  const size_t usable = round_up(found->second.bytes, kPage);
  char* first = static_cast<char*>(data) - begin % kPage;
  ASAN_UNPOISON_MEMORY_REGION(first, kPage);
  ASAN_UNPOISON_MEMORY_REGION(first + usable - kPage, kPage);
  munmap(first - kGuard, usable + 2 * kGuard);
  by_end_.erase(found);
  latest_ = {};
  return true;
}

bool DeviceMemory::holds(const void* pointer, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  if (latest_.holds(address, bytes)) return true;
  const auto found = by_end_.upper_bound(address);
  if (found != by_end_.end()) latest_ = found->second;
  return latest_.holds(address, bytes);
}

std::string DeviceMemory::locate(const void* pointer) const {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  const auto found = by_end_.lower_bound(greater(address, kGuard) - kGuard);
  if (found == by_end_.end() || found->second.begin - kGuard > address) {
    return concat("address ", pointer, ", far from every allocation");
  }
  const auto offset = static_cast<int64_t>(address - found->second.begin);
  return concat("offset ", offset, " of an allocation of ", found->second.bytes, " bytes");
}

DeviceMemory& device_memory() {
  static DeviceMemory memory;
  return memory;
}

}  // namespace heedful::emulator
