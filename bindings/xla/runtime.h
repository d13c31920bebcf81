// What a handler asks of XLA's runtime.
//
// XLA's C++ wrappers declare the version of the headers that they were built with, and an older runtime
// refuses that. This uses the C interface alone, and of it only version 0.3, which JAX 0.10 has.
#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "../named_call.h"
#include "xla/ffi/api/c_api.h"

namespace heedful::bindings {

constexpr int kFfiMajor = 0;
constexpr int kFfiMinor = 3;
static_assert(XLA_FFI_API_MAJOR == kFfiMajor && XLA_FFI_API_MINOR >= kFfiMinor, "needs jaxlib 0.10 or later");

// XLA calls a handler once without work, to learn its version. Returns whether this was that call.
inline bool answer_metadata(XLA_FFI_CallFrame& frame) {
  if (frame.extension_start == nullptr || frame.extension_start->type != XLA_FFI_Extension_Metadata) {
    return false;
  }
  XLA_FFI_Metadata& metadata =
      *reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame.extension_start)->metadata;
  metadata.api_version = {XLA_FFI_Api_Version_STRUCT_SIZE, nullptr, kFfiMajor, kFfiMinor};
  metadata.traits = 0;
  metadata.state_type_id = {0};
  return true;
}

class Runtime {
 public:
  explicit Runtime(const XLA_FFI_CallFrame& frame) : api_(*frame.api), frame_(frame) {}

  XLA_FFI_Error* error(XLA_FFI_Error_Code code, const char* text) const {
    XLA_FFI_Error_Create_Args args = {XLA_FFI_Error_Create_Args_STRUCT_SIZE, nullptr, text, code};
    return api_.XLA_FFI_Error_Create(&args);
  }

  [[nodiscard]] void* stream() const {
    XLA_FFI_Stream_Get_Args args = {XLA_FFI_Stream_Get_Args_STRUCT_SIZE, nullptr, frame_.ctx, nullptr};
    if (failed(api_.XLA_FFI_Stream_Get(&args))) throw Failure(HEEDFUL_RUNTIME_ERROR, "XLA gave no stream");
    return args.stream;
  }

  [[nodiscard]] int32_t device() const {
    XLA_FFI_DeviceOrdinal_Get_Args args = {XLA_FFI_DeviceOrdinal_Get_Args_STRUCT_SIZE, nullptr, frame_.ctx,
                                           0};
    if (failed(api_.XLA_FFI_DeviceOrdinal_Get(&args))) {
      throw Failure(HEEDFUL_RUNTIME_ERROR, "XLA named no device");
    }
    return args.device_ordinal;
  }

  // From the GPU's pool, which reuses memory in stream order: it may be released while kernels are queued.
  [[nodiscard]] std::shared_ptr<void> device_memory(size_t bytes) const {
    XLA_FFI_DeviceMemory_Allocate_Args args = {
        XLA_FFI_DeviceMemory_Allocate_Args_STRUCT_SIZE, nullptr, frame_.ctx, bytes, 1, nullptr};
    if (failed(api_.XLA_FFI_DeviceMemory_Allocate(&args))) {
      throw Failure(HEEDFUL_OUT_OF_MEMORY,
                    "XLA could not allocate a workspace of " + std::to_string(bytes) + " bytes");
    }
    return {args.data, [this, bytes](void* data) {
              XLA_FFI_DeviceMemory_Free_Args freed = {XLA_FFI_DeviceMemory_Free_Args_STRUCT_SIZE, nullptr,
                                                      frame_.ctx, bytes, data};
              failed(api_.XLA_FFI_DeviceMemory_Free(&freed));
            }};
  }

  // Of the CPU's pool; 1 if there is none.
  [[nodiscard]] int32_t threads() const {
    int64_t count = 0;
    XLA_FFI_ThreadPool_NumThreads_Args args = {XLA_FFI_ThreadPool_NumThreads_Args_STRUCT_SIZE, nullptr,
                                               frame_.ctx, &count};
    return failed(api_.XLA_FFI_ThreadPool_NumThreads(&args)) || count < 1 ? 1 : static_cast<int32_t>(count);
  }

  // A heedful_parallel_for, whose executor is a Runtime. The caller may itself be one of the pool's threads,
  // so it takes tasks too, and waits only for those that have begun.
  static void parallel_for(void* executor, int32_t count, void (*task)(void*, int32_t), void* state) {
    const auto loop = std::make_shared<Loop>(count, task, state);
    for (int32_t i = 1; i < count; ++i) static_cast<const Runtime*>(executor)->schedule(loop);
    loop->work();
    for (int32_t done = loop->done; done < count; done = loop->done) loop->done.wait(done);
  }

 private:
  struct Loop {
    Loop(int32_t tasks, void (*function)(void*, int32_t), void* argument)
        : count(tasks), task(function), state(argument) {}

    void work() {
      for (int32_t i = next++; i < count; i = next++) {
        task(state, i);
        if (++done == count) done.notify_one();
      }
    }

    int32_t count;
    void (*task)(void*, int32_t);
    void* state;
    std::atomic<int32_t> next = 0, done = 0;
  };

  // A helper may start after the loop has ended, so it shares its ownership.
  void schedule(const std::shared_ptr<Loop>& loop) const {
    using Share = std::shared_ptr<Loop>;
    const auto help = [](void* data) { (*std::unique_ptr<Share>(static_cast<Share*>(data)))->work(); };
    auto* share = new Share(loop);
    XLA_FFI_ThreadPool_Schedule_Args args = {XLA_FFI_ThreadPool_Schedule_Args_STRUCT_SIZE, nullptr,
                                             frame_.ctx, help, share};
    if (failed(api_.XLA_FFI_ThreadPool_Schedule(&args))) delete share;
  }

  bool failed(XLA_FFI_Error* error) const {
    if (error == nullptr) return false;
    XLA_FFI_Error_Destroy_Args args = {XLA_FFI_Error_Destroy_Args_STRUCT_SIZE, nullptr, error};
    api_.XLA_FFI_Error_Destroy(&args);
    return true;
  }

  const XLA_FFI_Api& api_;
  const XLA_FFI_CallFrame& frame_;
};

}  // namespace heedful::bindings
