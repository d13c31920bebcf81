#include "fake_cuda.h"

#include <cstring>
#include <deque>
#include <mutex>
#include <string>
#include <utility>

namespace heedful::cuda {
namespace {

using api::Result;

constexpr Result kInvalid = 1;
constexpr std::string_view kLog = "0 bytes stack frame, 0 bytes spill stores\nUsed 8 registers";

struct Module {
  api::Context context;
  std::atomic<int> shared_bytes = 0;
};

std::array<FakeContext, 2> contexts = {{{.device = 0}, {.device = 1}}};
thread_local std::array<api::Context, 4> stack{};
thread_local size_t depth = 0;
thread_local int capture_mode = 0;

const FakeContext& context_at(api::Context context) { return *static_cast<FakeContext*>(context); }

template <class T>
Result give(T* place, std::type_identity_t<T> value) {
  *place = value;
  return 0;
}

}  // namespace

FakeCuda& fake_cuda() {
  static FakeCuda state;
  return state;
}

// NOLINTBEGIN(readability-identifier-naming): NVIDIA's names
#pragma GCC visibility push(default)
extern "C" {

Result cuInit(unsigned /*flags*/) { return 0; }
Result cuDriverGetVersion(int* version) { return give(version, 13000); }
Result cuGetErrorString(Result /*result*/, const char** text) { return give(text, "a fault"); }
Result cuDeviceGetCount(int* count) { return give(count, 2); }
Result cuDeviceGet(int* device, int index) { return give(device, index); }
Result cuDeviceGetName(char* name, int /*room*/, int /*device*/) { return give(name, 'G'); }
Result cuDevicePrimaryCtxRetain(api::Context* context, int device) {
  return give(context, &contexts.at(device));
}
Result cuCtxGetCurrent(api::Context* context) { return give(context, stack.at(depth)); }
Result cuCtxGetId(api::Context context, uint64_t* id) { return give(id, context_at(context).id); }
Result cuCtxGetDevice(int* device) { return give(device, context_at(stack.at(depth)).device); }
Result cuCtxGetDevResource(api::Context context, api::Resource* resource, int /*type*/) {
  return give(&resource->multiprocessors, context_at(context).multiprocessors);
}
// The tests of stream ids use small numbers as streams.
Result cuStreamGetCtx(api::Stream stream, api::Context* context) {
  return reinterpret_cast<uintptr_t>(stream) < 1 << 16 ? kInvalid : give(context, stream);
}
Result cuCtxPushCurrent_v2(api::Context context) { return give(&stack.at(++depth), context); }
Result cuCtxPopCurrent_v2(api::Context* context) { return give(context, stack.at(depth--)); }
Result cuThreadExchangeStreamCaptureMode(int* mode) { return give(mode, std::exchange(capture_mode, *mode)); }
Result cuStreamIsCapturing(api::Stream /*stream*/, int* status) {
  return give(status, fake_cuda().capturing ? 1 : 0);
}
Result cuStreamGetId(api::Stream stream, uint64_t* id) {
  return give(id, reinterpret_cast<uintptr_t>(stream));
}
Result cuModuleGetFunction(api::Function* function, api::Module module, const char* /*name*/) {
  return give(function, module);
}
Result cuMemsetD8Async() { return kInvalid; }
Result cuTensorMapEncodeTiled() { return kInvalid; }

Result cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  if (attribute == api::kCapabilityMinor) return give(value, 0);
  if (attribute == api::kMultiprocessorCount) return give(value, 132);
  return give(value, attribute == api::kCapabilityMajor ? 9 : 227 << 10);
}

Result cuModuleLoadData(api::Module* module, const void* /*cubin*/) {
  static std::mutex mutex;
  static std::deque<Module> modules;
  const std::lock_guard hold(mutex);
  if (depth == 0 || (fake_cuda().capturing && capture_mode != api::kCaptureModeRelaxed)) return kInvalid;
  if (fake_cuda().failing_loads > 0) {
    --fake_cuda().failing_loads;
    return api::kOutOfMemory;
  }
  ++fake_cuda().loads;
  return give(module, &modules.emplace_back(stack.at(depth)));
}

Result cuFuncSetAttribute(api::Function function, int /*attribute*/, int value) {
  static_cast<Module*>(function)->shared_bytes = value;
  return 0;
}

// The tests pass the device's index as the kernel's parameter.
Result cuLaunchKernelEx(const api::LaunchConfig* config, api::Function function, void** arguments,
                        void** /*extra*/) {
  const Module& module = *static_cast<Module*>(function);
  if (module.context != stack.at(depth) ||
      context_at(module.context).device != *static_cast<int*>(arguments[0]) ||
      std::cmp_greater(config->shared_bytes, module.shared_bytes.load())) {
    return kInvalid;
  }
  ++fake_cuda().launches;
  fake_cuda().last_launch_context = module.context;
  fake_cuda().dependent_launches += static_cast<int>(config->attribute_count);
  return 0;
}

Result nvrtcVersion(int* major, int* minor) { return give(major, 13) + give(minor, 0); }
const char* nvrtcGetErrorString(Result /*result*/) { return "a fault"; }
Result nvrtcGetNumSupportedArchs(int* count) { return give(count, 2); }
Result nvrtcGetSupportedArchs(int* archs) { return give(archs, 80) + give(archs + 1, 90); }
Result nvrtcCreateProgram() { return 0; }
Result nvrtcDestroyProgram() { return 0; }
Result nvrtcGetProgramLogSize(api::Program /*program*/, size_t* bytes) { return give(bytes, kLog.size()); }
Result nvrtcGetCUBINSize(api::Program /*program*/, size_t* bytes) { return give(bytes, 1); }
Result nvrtcGetCUBIN(api::Program /*program*/, char* bytes) { return give(bytes, 'c'); }

Result nvrtcGetProgramLog(api::Program /*program*/, char* text) {
  kLog.copy(text, kLog.size());
  return 0;
}

Result nvrtcCompileProgram() {
  ++fake_cuda().compilations;
  if (fake_cuda().while_compiling) fake_cuda().while_compiling();
  return 0;
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace heedful::cuda
