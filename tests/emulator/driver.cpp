// The stand-in for the CUDA driver. It has one device, and all work is done by the time its call returns.
#include <cstdio>
#include <cstring>
#include <deque>
#include <functional>
#include <mutex>

#include "core/settings.h"
#include "cuda/driver_api.h"
#include "device_memory.h"
#include "machine.h"
#include "tiled_map.h"

namespace heedful::emulator {
namespace {

namespace api = cuda::api;
using api::Result;

constexpr Result kInvalidValue = 1;
constexpr Result kInvalidDevice = 101;
constexpr Result kInvalidImage = 200;
constexpr Result kLaunchFailed = 719;

thread_local std::string error_text;
thread_local std::vector<api::Context> contexts;

// Runs a call under the device's lock. An exception becomes `failure`, and the text of cuGetErrorString.
Result serve(Result failure, const std::function<void()>& call) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  try {
    call();
    return 0;
  } catch (const std::exception& error) {
    error_text = error.what();
    return failure;
  }
}

void require(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

void require_context() { require(!contexts.empty() && contexts.back() != nullptr, "no context is current"); }

void* device_range(uint64_t address, size_t bytes) {
  require_context();
  void* pointer = reinterpret_cast<void*>(address);
  if (!device_memory().holds(pointer, bytes)) {
    throw std::out_of_range(concat("out of bounds: ", bytes, " bytes at ", device_memory().locate(pointer)));
  }
  return pointer;
}

int number_setting(const char* variable, int otherwise) {
  const std::string_view value = setting(variable);
  return value.empty() ? otherwise : std::stoi(std::string(value));
}

int arch() { return number_setting("HEEDFUL_EMULATOR_ARCH", 90); }
int multiprocessors() { return greater(number_setting("HEEDFUL_EMULATOR_MULTIPROCESSORS", 3), 1); }

int most_shared_bytes() {
  const int usual_kb = arch() == 90 || arch() == 100 ? 227 : (arch() == 80 ? 163 : 99);
  return number_setting("HEEDFUL_EMULATOR_SHARED_KB", usual_kb) << 10;
}

int device_attribute(int attribute) {
  switch (attribute) {
    case api::kMultiprocessorCount:
      return multiprocessors();
    case api::kL2Bytes:
      return number_setting("HEEDFUL_EMULATOR_L2_KB", 512) << 10;
    case api::kCapabilityMajor:
      return arch() / 10;
    case api::kCapabilityMinor:
      return arch() % 10;
    case api::kMostSharedBytesPerBlock:
      return most_shared_bytes();
    default:
      throw std::invalid_argument(concat("attribute ", attribute, " is not emulated"));
  }
}

void launch_kernel(const api::LaunchConfig& config, const Module& module, const void* params) {
  const KernelEntry& entry = module.entry();
  require_context();
  require(config.blocks[1] == 1 && config.blocks[2] == 1 && config.threads[1] == 1 && config.threads[2] == 1,
          "only one-dimensional grids are emulated");
  require(config.blocks[0] >= 1 && config.blocks[0] < 1U << 31, "a grid has 1 to 2^31 - 1 blocks");
  require(config.threads[0] >= 1 && config.threads[0] <= lesser<unsigned>(entry.threads, 1024),
          "the block has no threads, or more than the kernel's launch bounds");
  require(config.shared_bytes <= static_cast<unsigned>(module.most_shared_bytes),
          "the launch asks for more shared memory than the kernel may have");

  alignas(128) static std::array<char, 32764> constants;
  std::memcpy(constants.data(), params, entry.params_bytes);
  static uint64_t launches = 0;

  Launch launch;
  launch.module = &module;
  launch.params = constants.data();
  launch.blocks = static_cast<int>(config.blocks[0]);
  launch.threads = static_cast<int>(config.threads[0]);
  launch.shared_bytes = static_cast<int>(config.shared_bytes);
  const int fitting = (most_shared_bytes() + 1024) / (launch.shared_bytes + 1024);
  launch.resident_blocks = multiprocessors() * greater(lesser(entry.blocks_per_multiprocessor, fitting), 1);
  launch.seed = number_setting("HEEDFUL_EMULATOR_SEED", 0) * uint64_t{1000003} + launches++;
  for (const auto& attribute : std::span(config.attributes, config.attribute_count)) {
    require(attribute.id == api::kProgrammaticStreamSerialization && arch() >= 90,
            "unknown launch attribute");
    launch.dependent_launch = attribute.value[0] != 0;
  }
  run(launch);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the driver's names
#pragma GCC visibility push(default)
extern "C" {

Result cuInit(unsigned /*flags*/) { return 0; }
Result cuCtxSynchronize() { return serve(kInvalidValue, require_context); }
Result cuThreadExchangeStreamCaptureMode(int* /*mode*/) { return 0; }

// Now and then it says yes, so that tests also take the ways that serve a graph.
Result cuStreamIsCapturing(api::Stream /*stream*/, int* status) {
  static int calls = number_setting("HEEDFUL_EMULATOR_SEED", 0);
  return serve(kInvalidValue, [&] { *status = static_cast<int>(++calls % 3 == 0); });
}

Result cuStreamGetId(api::Stream stream, uint64_t* id) {
  *id = reinterpret_cast<uintptr_t>(stream);
  return 0;
}

Result cuDriverGetVersion(int* version) {
  *version = 13000;
  return 0;
}

Result cuGetErrorString(Result result, const char** text) {
  *text = result == 0 ? "no error" : error_text.c_str();
  return 0;
}

Result cuDeviceGetCount(int* count) {
  *count = 1;
  return 0;
}

Result cuDeviceGet(int* device, int index) {
  *device = index;
  return serve(kInvalidDevice, [&] { require(index == 0, "invalid device ordinal"); });
}

Result cuDeviceGetName(char* name, int room, int /*device*/) {
  std::snprintf(name, room, "Emulator");
  return 0;
}

Result cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  return serve(kInvalidValue, [&] { *value = device_attribute(attribute); });
}

Result cuDevicePrimaryCtxRetain(api::Context* context, int /*device*/) {
  *context = &device_memory();
  return 0;
}

Result cuCtxGetCurrent(api::Context* context) {
  *context = contexts.empty() ? nullptr : contexts.back();
  return 0;
}

Result cuCtxGetId(api::Context /*context*/, uint64_t* id) {
  *id = 1;
  return 0;
}

Result cuCtxGetDevice(int* device) { return cuDeviceGet(device, 0); }

Result cuStreamGetCtx(api::Stream /*stream*/, api::Context* context) {
  return cuDevicePrimaryCtxRetain(context, 0);
}

Result cuCtxPushCurrent_v2(api::Context context) {
  contexts.push_back(context);
  return 0;
}

Result cuCtxPopCurrent_v2(api::Context* context) {
  return serve(kInvalidValue, [&] {
    require_context();
    if (context != nullptr) *context = contexts.back();
    contexts.pop_back();
  });
}

Result cuMemAlloc_v2(uint64_t* address, size_t bytes) {
  return serve(bytes == 0 ? kInvalidValue : api::kOutOfMemory, [&] {
    require_context();
    require(bytes != 0, "an allocation cannot be empty");
    *address = reinterpret_cast<uint64_t>(device_memory().allocate(bytes));
    require(*address != 0, "out of memory");
  });
}

Result cuMemFree_v2(uint64_t address) {
  return serve(kInvalidValue, [&] {
    require(address == 0 || device_memory().release(reinterpret_cast<void*>(address)), "not an allocation");
  });
}

Result cuMemcpyHtoD_v2(uint64_t address, const void* source, size_t bytes) {
  return bytes == 0 ? 0
                    : serve(kInvalidValue, [&] { std::memcpy(device_range(address, bytes), source, bytes); });
}

Result cuMemcpyDtoH_v2(void* destination, uint64_t address, size_t bytes) {
  return bytes == 0
             ? 0
             : serve(kInvalidValue, [&] { std::memcpy(destination, device_range(address, bytes), bytes); });
}

Result cuMemsetD8Async(uint64_t address, unsigned char value, size_t bytes, api::Stream /*stream*/) {
  return bytes == 0 ? 0
                    : serve(kInvalidValue, [&] { std::memset(device_range(address, bytes), value, bytes); });
}

// The stand-in compiler's image is the path of a shared library.
Result cuModuleLoadData(api::Module* module, const void* image) {
  static std::deque<Module> modules;
  return serve(kInvalidImage, [&] {
    require_context();
    *module = &modules.emplace_back(static_cast<const char*>(image));
  });
}

Result cuModuleGetFunction(api::Function* function, api::Module module, const char* name) {
  *function = module;
  return serve(kInvalidValue, [&] { static_cast<Module*>(module)->name = name; });
}

Result cuFuncSetAttribute(api::Function function, int attribute, int value) {
  return serve(kInvalidValue, [&] {
    require(attribute == api::kFunctionDynamicSharedBytes, "this attribute is not emulated");
    require(value <= most_shared_bytes(), "the device has less shared memory");
    static_cast<Module*>(function)->most_shared_bytes = value;
  });
}

Result cuLaunchKernelEx(const api::LaunchConfig* config, api::Function function, void** arguments,
                        void** /*extra*/) {
  return serve(kLaunchFailed, [&] { launch_kernel(*config, *static_cast<Module*>(function), arguments[0]); });
}

Result cuTensorMapEncodeTiled(void* map, int type, uint32_t rank, const void* base, const uint64_t* sizes,
                              const uint64_t* stride_bytes, const uint32_t* box, const uint32_t* steps,
                              int interleave, int swizzle, int /*promotion*/, int fill) {
  return serve(kInvalidValue, [&] {
    require_context();
    require((type == api::kMapUint8 || type == api::kMapUint16 || type == api::kMapFloat32) &&
                interleave == api::kMapInterleaveNone && swizzle == api::kMapSwizzle128 &&
                fill == api::kMapFillZero,
            "this kind of tensor map is not emulated");
    require(reinterpret_cast<uintptr_t>(map) % 64 == 0, "a tensor map is aligned to 64 bytes");
    require(rank >= 1 && rank <= 5, "a tensor map has rank 1 to 5");

    TiledMap tiled;
    tiled.base = reinterpret_cast<uint64_t>(base);
    tiled.rank = rank;
    tiled.stride_bytes[0] = type == api::kMapFloat32 ? 4 : (type == api::kMapUint16 ? 2 : 1);
    require(tiled.base % 16 == 0 && tiled.base >> 57 == 0,
            "a tensor's address is a multiple of 16, below 2^57");
    for (uint32_t axis = 0; axis < rank; ++axis) {
      require(sizes[axis] >= 1 && sizes[axis] <= uint64_t{1} << 32, "a tensor's sizes are 1 to 2^32");
      require(box[axis] >= 1 && box[axis] <= 256, "a box's sizes are 1 to 256");
      require(steps[axis] == 1, "element strides are not emulated");
      tiled.sizes[axis] = sizes[axis];
      tiled.box[axis] = box[axis];
      if (axis == 0) continue;
      const uint64_t stride = tiled.stride_bytes[axis] = stride_bytes[axis - 1];
      require(stride % 16 == 0 && stride >> 40 == 0, "a tensor's strides are multiples of 16, below 2^40");
    }
    const uint64_t row_bytes = box[0] * tiled.stride_bytes[0];
    require(row_bytes % 16 == 0 && row_bytes <= 128, "a box's rows are multiples of 16 bytes, up to 128");
    std::memcpy(map, &tiled, sizeof(tiled));
  });
}
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace heedful::emulator
