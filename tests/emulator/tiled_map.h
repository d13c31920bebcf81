// What the emulator keeps in a TensorMap.
#pragma once

#include <array>
#include <cstdint>

namespace heedful::emulator {

struct TiledMap {
  static constexpr uint64_t kSignature = 0x70616d64656c6974;

  uint64_t signature = kSignature;
  uint64_t base = 0;
  uint32_t rank = 0;
  std::array<uint32_t, 5> box{};
  std::array<uint64_t, 5> sizes{};
  std::array<uint64_t, 5> stride_bytes{};  // the first is the size of an element
};

}  // namespace heedful::emulator
