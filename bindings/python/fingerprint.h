// A hash of what decides the size of a call's workspace: all but the addresses.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "heedful/options.h"

namespace heedful::python {

class Fingerprint {
 public:
  void add(uint64_t word) { value_ = (std::rotl(value_, 27) ^ word) * kOdd; }

  void add(const heedful_tensor& tensor) {
    constexpr uintptr_t kAlignment = 16;  // below which rows are copied
    const uintptr_t misalignment = reinterpret_cast<uintptr_t>(tensor.data) % kAlignment;
    add(tensor.dtype | tensor.device_type << 8 | misalignment << 16 |
        static_cast<uint64_t>(tensor.device_index) << 32);
    for (int i = 0; i < tensor.rank; ++i) add(tensor.sizes[i] ^ std::rotl<uint64_t>(tensor.strides[i], 32));
  }

  // A field that is no tensor.
  void add(const heedful_field& field, const heedful_problem& problem) {
    add(field.offset);
    for (size_t at = 0; at < field.size; at += sizeof(uint32_t)) {
      uint32_t word = 0;
      std::memcpy(&word, reinterpret_cast<const char*>(&problem) + field.offset + at, sizeof word);
      add(word);
    }
  }

  [[nodiscard]] uint64_t value() const { return value_; }

 private:
  static constexpr uint64_t kOdd = 0x9e3779b97f4a7c15;

  uint64_t value_ = 1;
};

}  // namespace heedful::python
