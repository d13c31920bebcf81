// Global memory: poisoned when fresh, and bounded to the byte.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace heedful::emulator {

// Repeated, it is a NaN in every floating-point type.
constexpr uint8_t kPoison = 0xff;

class DeviceMemory {
 public:
  // Aligned to 256 bytes, between guard pages; null if there is no room.
  void* allocate(size_t bytes);
  bool release(void* data);

  bool holds(const void* pointer, size_t bytes);
  // Where a stray address lies, for a report.
  std::string locate(const void* pointer) const;

 private:
  struct Range {
    uintptr_t begin = 0;
    size_t bytes = 0;

    bool holds(uintptr_t address, size_t count) const {
      return count <= bytes && address - begin <= bytes - count;
    }
  };

  std::map<uintptr_t, Range> by_end_;
  Range latest_;
};

DeviceMemory& device_memory();

}  // namespace heedful::emulator
