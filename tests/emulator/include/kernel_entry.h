// Put before a kernel's generated source, which it turns into plain C++.
#pragma once

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): CUDA's own names
#define __global__ inline
#define __launch_bounds__(...)
#define __grid_constant__
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace heedful::emulator {

// What a compiled kernel exports, as heedful_kernel_entry.
struct KernelEntry {
  void (*run)(const void* params);
  int params_bytes;
  int threads;
  int blocks_per_multiprocessor;
};

template <class Kernel>
constexpr KernelEntry entry_of() {
  using Params = typename Kernel::Params;
  return {[](const void* params) { Kernel::run(*static_cast<const Params*>(params)); }, sizeof(Params),
          Kernel::kThreads, Kernel::kBlocksPerMultiprocessor};
}

}  // namespace heedful::emulator
