// A kernel built for the host, and places in its source.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "kernel_entry.h"

namespace heedful::emulator {

// The innermost return addresses in a kernel, as offsets in its module; 0 where there are fewer.
using Site = std::array<uint32_t, 2>;

// Runs a program, without a shell. Returns whether it succeeded, and all that it printed in `output`.
bool run_program(const std::vector<std::string>& arguments, std::string& output);

class Module {
 public:
  explicit Module(std::string path);

  const KernelEntry& entry() const { return *entry_; }
  bool holds(const void* pointer) const { return reinterpret_cast<uintptr_t>(pointer) - base_ < bytes_; }

  // Follows frame pointers outwards, and keeps the calls made by the kernel.
  void trace(const void* frame, std::span<uint32_t> calls) const;
  Site site(const void* frame) const;
  // One indented "file:line" for each call, inlined ones too.
  std::string lines(std::span<const uint32_t> calls) const;

  std::string name;
  int most_shared_bytes = 48 << 10;

 private:
  std::string path_;
  const KernelEntry* entry_ = nullptr;
  uintptr_t base_ = 0;
  uintptr_t bytes_ = 0;
};

}  // namespace heedful::emulator
