// An array laid out on the device, with poison in every byte that is not an input's element.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "harness/array.h"
#include "harness/case.h"
#include "harness/memory.h"

namespace harness {

// As a float of any dtype it is NaN.
constexpr unsigned char kPoison = 0xff;
constexpr int64_t kGuardBytes = 256;

class Buffer {
 public:
  // A result is all poison, and has guard bytes around it. An input has none, so that the sanitizers and the
  // emulator see a read past its end.
  Buffer(const Case& test, std::string name, const Array& array, bool is_result);

  const heedful_tensor& tensor() const { return tensor_; }

  // Each throws if a byte has changed that must not: any of an input, and any between a result's elements.
  Array read_result() const;
  void check_unchanged() const;

 private:
  void lay_out(const Case& test, bool is_result);
  // Calls function(place of its first value, that value's byte in the image).
  template <class Function>
  void each_row(Function function) const;
  std::vector<unsigned char> download() const;

  std::string name_;
  Array array_;  // without its values
  size_t count_;
  heedful_tensor tensor_{};
  // The image on the host is one piece for each index of a far axis, else one. In elements:
  Index strides_{};
  int64_t first_ = 0;
  int64_t pieces_ = 1;
  int64_t piece_size_ = 0;
  int64_t piece_stride_ = 0;
  std::vector<unsigned char> image_;
  std::unique_ptr<Memory> memory_;
};

}  // namespace harness
