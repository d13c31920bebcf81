// What the tests see and set of fake_cuda.cpp, a driver with two GPUs and an NVRTC that only keep count.
#pragma once

#include <atomic>
#include <functional>

#include "cuda/driver_api.h"

namespace heedful::cuda {

// A stream's handle is the address of its context.
struct FakeContext {
  int device = 0;
  unsigned multiprocessors = 132;
  uint64_t id = 0;
};

struct FakeCuda {
  std::atomic<api::Context> last_launch_context = nullptr;
  std::atomic<int> compilations = 0;
  std::atomic<int> loads = 0;
  std::atomic<int> launches = 0;
  std::atomic<int> dependent_launches = 0;
  std::atomic<int> failing_loads = 0;  // this many run out of memory
  std::atomic<bool> capturing = false;
  std::function<void()> while_compiling;
};

__attribute__((visibility("default"))) FakeCuda& fake_cuda();

}  // namespace heedful::cuda
