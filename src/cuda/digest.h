#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace heedful::cuda {

// 128-bit FNV-1a over a list of strings. It guards against accidents; file permissions keep people out.
class Digest {
 public:
  static constexpr size_t kHexDigits = 32;

  Digest& add(std::string_view text) {
    for (const unsigned char byte : text) mix(byte);
    mix(text.size());
    return *this;
  }

  std::string hex() const {
    std::string digits;
    for (size_t i = 0; i < kHexDigits; ++i) digits += "0123456789abcdef"[(state_ >> (4 * i)) % 16];
    return digits;
  }

 private:
  void mix(uint64_t value) { state_ = (state_ ^ value) * (__uint128_t{1} << 88 | 0x13b); }

  __uint128_t state_ = __uint128_t{0x6c62272e07bb0142} << 64 | 0x62b821756295c58d;
};

}  // namespace heedful::cuda
