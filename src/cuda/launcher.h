// How GPU back ends name, compile and launch their kernels.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/backend.h"
#include "cuda/context.h"
#include "cuda/kernels/tensor_map.h"

namespace heedful::cuda {

// Why no kernel can run on this device (no driver, no NVRTC, no such device), and how to mend it.
std::optional<std::string> unavailable(int device_index);
const DeviceInfo& device_info(int device_index);

// A variant of a kernel. `header` defines
//
//   template <class Config> struct <name> {
//     using Params = ...;
//     static constexpr int kThreads, kBlocksPerMultiprocessor;
//     static HEEDFUL_DEVICE void run(const Params&);
//   };
//
// and Config is generated with one constant for each set(): a bool, an int or a DType. All strings are
// literals, so that finding a loaded kernel allocates nothing.
class KernelSpec {
 public:
  enum class Kind : int32_t {  // NOLINT(performance-enum-size): so that a Constant has no padding
    kBool,
    kInt,
    kDType
  };
  struct Constant {
    const char* name;
    int32_t value;
    Kind kind;
  };

  // For example ("cuda/kernels/hopper/forward.cuh", "hopper::Forward"); the name is within heedful::cuda.
  KernelSpec(const char* header, const char* name) : header_(header), name_(name) {}

  KernelSpec& set(const char* name, bool value) { return add({name, value ? 1 : 0, Kind::kBool}); }
  KernelSpec& set(const char* name, int value) { return add({name, value, Kind::kInt}); }
  KernelSpec& set(const char* name, DType value) {
    return add({name, static_cast<int>(value), Kind::kDType});
  }

  // Adds members to Config. The text must last as long as the process, and is known by its address.
  KernelSpec& define(const char* members) {
    definitions_.at(definitions_[0] == nullptr ? 0 : 1) = members;
    return *this;
  }
  // The definitions read the Launcher's Captured, which then precedes the kernel's parameters.
  KernelSpec& take_captured() {
    takes_captured_ = true;
    return *this;
  }

  const char* header() const { return header_; }
  const char* name() const { return name_; }
  std::span<const Constant> constants() const { return {constants_.data(), count_}; }
  const std::array<const char*, 2>& definitions() const { return definitions_; }
  bool takes_captured() const { return takes_captured_; }

 private:
  KernelSpec& add(Constant constant) {
    constants_.at(count_++) = constant;
    return *this;
  }

  const char* header_;
  const char* name_;
  std::array<Constant, 48> constants_;  // NOLINT(*-member-init): only count_ of them are read
  size_t count_ = 0;
  std::array<const char*, 2> definitions_{};
  bool takes_captured_ = false;
};

struct Grid {
  int64_t blocks = 0;  // below 2^31; nothing is launched for 0
  int threads = 0;
  int shared_bytes = 0;
  // The kernel may start while the one before it still runs; it must call wait_for_previous_kernel() before
  // it touches global memory. Ignored below sm_90.
  bool dependent_launch = false;
};

// A tiled TMA map with the 128-byte swizzle. Elements outside it read as zeros.
struct TensorMapShape {
  const void* base = nullptr;
  int element_bytes = 2;
  int rank = 0;
  std::array<uint64_t, 5> sizes{};
  std::array<uint64_t, 5> stride_bytes{};  // the first is implied, and ignored
  std::array<uint32_t, 5> box{};
};

// Does a call's work in the caller's context, once it is known to fit the workspace or can allocate one. If
// it lacks a kernel, all of its kernels and those of `expected_next`, which may be empty, are compiled side
// by side.
void perform(Call& call, const Work& work, const Work& expected_next);

// Queues a call's work on its stream. It only compiles when the call prepares, and does nothing when the call
// measures.
class Launcher {
 public:
  explicit Launcher(Call& call);
  Launcher(const Launcher&) = delete;
  Launcher& operator=(const Launcher&) = delete;

  Call& call() const { return call_; }
  // With the multiprocessors that the call may use.
  const DeviceInfo& device() const { return device_; }

  template <class Params>
  void launch(const KernelSpec& spec, const Grid& grid, const Params& params) {
    static_assert(sizeof(Params) <= kMostParamBytes);
    launch_bytes(spec, grid, &params, sizeof(Params));
  }
  // In host memory, for the kernels that take it.
  void set_captured(const Captured* captured) { captured_ = captured; }
  const Captured* captured() const { return captured_; }

  // A number below kStreamPlaces that no other stream ever gets, so kernels that have it run one after
  // another. There is none unless the call runs, nor in a capture, since a graph may be replayed on any
  // stream.
  std::optional<int> stream_place() const;

  void zero(void* data, size_t bytes);
  TensorMap tensor_map(const TensorMapShape& shape) const;

 private:
  static constexpr size_t kMostParamBytes = 4096;  // before CUDA 12.1

  void launch_bytes(const KernelSpec& spec, const Grid& grid, const void* params, size_t bytes);

  Call& call_;
  DeviceInfo device_;
  std::optional<CurrentContext> entered_;  // outside perform()
  const Context* context_ = nullptr;
  const Captured* captured_ = nullptr;
};

}  // namespace heedful::cuda
