// A vector whose storage goes to a later one. AddressSanitizer unmaps each large block when it is freed, and
// fresh pages cost the tests more than their arithmetic.
#pragma once

#include <vector>

namespace harness {

class Doubles : public std::vector<double> {
 public:
  Doubles() = default;
  explicit Doubles(size_t count, double value = 0);
  Doubles(const Doubles& other);
  Doubles(Doubles&&) = default;
  using vector::operator=;
  Doubles& operator=(Doubles other) noexcept {
    swap(other);
    return *this;
  }
  ~Doubles();
};

}  // namespace harness
