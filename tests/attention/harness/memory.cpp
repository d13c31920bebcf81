#include "harness/memory.h"

#include <dlfcn.h>
#include <malloc.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <new>
#include <stdexcept>

#include "harness/case.h"

namespace harness {
namespace {

constexpr std::align_val_t kAlignment{256};
constexpr size_t kSparseBytes = size_t{1} << 28;

// Each case frees megabytes that the next one needs. Handed back to the system, they took 38% of the time.
// NOLINTNEXTLINE(concurrency-mt-unsafe)
[[maybe_unused]] const bool heap_is_kept =
    mallopt(M_MMAP_MAX, 0) != 0 && mallopt(M_TRIM_THRESHOLD, 1 << 29) != 0;

// The driver that the library loads.
class Driver {
 public:
  Driver() {
    const char* path = std::getenv("HEEDFUL_CUDA_DRIVER");  // NOLINT(concurrency-mt-unsafe)
    library_ = dlopen(path != nullptr ? path : "libcuda.so.1", RTLD_NOW);
    if (library_ == nullptr) throw std::runtime_error(dlerror());  // NOLINT(concurrency-mt-unsafe)
    call("cuInit", 0U);
    call("cuDeviceGet", &device_, 0);
    call("cuDevicePrimaryCtxRetain", &context_, device_);
  }

  // Any thread may call, and leaves with the context that it had.
  template <class... Arguments>
  void in_context(const char* name, Arguments... arguments) const {
    call("cuCtxPushCurrent_v2", context_);
    const int status = entry<Arguments...>(name)(arguments...);
    void* popped = nullptr;
    call("cuCtxPopCurrent_v2", &popped);
    check(name, status);
  }

  int attribute(int which) const {
    int value = 0;
    call("cuDeviceGetAttribute", &value, which, device_);
    return value;
  }

 private:
  template <class... Arguments>
  auto entry(const char* name) const -> int (*)(Arguments...) {
    void* symbol = dlsym(library_, name);
    if (symbol == nullptr) throw std::runtime_error(text("the driver has no ", name));
    return reinterpret_cast<int (*)(Arguments...)>(symbol);
  }

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const {
    check(name, entry<Arguments...>(name)(arguments...));
  }

  void check(const char* name, int status) const {
    if (status == 0) return;
    const char* message = nullptr;
    entry<int, const char**>("cuGetErrorString")(status, &message);
    throw std::runtime_error(text(name, " failed with ", status, ": ", message != nullptr ? message : "?"));
  }

  void* library_;
  int device_ = 0;
  void* context_ = nullptr;
};

const Driver& driver() {
  static const Driver loaded;
  return loaded;
}

}  // namespace

std::optional<std::string> missing_gpu() {
  try {
    driver();
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return text("no GPU: ", error.what());
  }
}

int gpu_arch() {
  constexpr int kMajor = 75;
  constexpr int kMinor = 76;
  return 10 * driver().attribute(kMajor) + driver().attribute(kMinor);
}

void finish_gpu_work() { driver().in_context("cuCtxSynchronize"); }

Memory::Memory(bool on_gpu, size_t bytes) : on_gpu_(on_gpu), bytes_(bytes) {
  if (bytes == 0) return;
  if (on_gpu) {
    driver().in_context("cuMemAlloc_v2", &data_, bytes);
  } else if (bytes < kSparseBytes) {
    data_ = static_cast<char*>(operator new(bytes, kAlignment));
  } else {
    void* pages =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    madvise(pages, bytes, MADV_NOHUGEPAGE);
    data_ = static_cast<char*>(pages);
  }
}

Memory::~Memory() {
  if (data_ == nullptr) return;
  if (on_gpu_) {
    try {
      driver().in_context("cuMemFree_v2", data_);
    } catch (const std::runtime_error&) {
      return;  // a kernel failed, which is reported already
    }
  } else if (bytes_ < kSparseBytes) {
    operator delete(data_, kAlignment);
  } else {
    munmap(data_, bytes_);
  }
}

void Memory::write(size_t offset, const void* source, size_t bytes) const {
  if (bytes == 0) return;
  if (on_gpu_) return driver().in_context("cuMemcpyHtoD_v2", data_ + offset, source, bytes);
  std::memcpy(data_ + offset, source, bytes);
}

void Memory::read(size_t offset, void* destination, size_t bytes) const {
  if (bytes == 0) return;
  if (on_gpu_) return driver().in_context("cuMemcpyDtoH_v2", destination, data_ + offset, bytes);
  std::memcpy(destination, data_ + offset, bytes);
}

}  // namespace harness
