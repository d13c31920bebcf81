// Philox4x32-10 (Salmon and others, 2011), the generator that frameworks use on a GPU.
#pragma once

#include <array>
#include <cstdint>

namespace heedful::python {

// The first two of the four words at `counter`, the first one high.
constexpr uint64_t philox(uint64_t key, uint64_t counter) {
  const auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  const auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32); };
  std::array<uint32_t, 4> words = {low(counter), high(counter), 0, 0};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * words[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * words[2];
    words = {high(second) ^ words[1] ^ (low(key) + round * 0x9E3779B9U), low(second),
             high(first) ^ words[3] ^ (high(key) + round * 0xBB67AE85U), low(first)};
  }
  return uint64_t{words[0]} << 32 | words[1];
}

}  // namespace heedful::python
