#include "primitives/device.h"

#include <filesystem>
#include <fstream>

#include "cuda/driver.h"
#include "cuda/program.h"

namespace heedful::cuda {

// In place of the product's, which does not have the test kernels.
std::optional<std::string> embedded_header(std::string_view path) {
  // A test that was built on another machine is run from the root of the sources.
  const char* root = std::filesystem::exists(HEEDFUL_PROJECT_ROOT) ? HEEDFUL_PROJECT_ROOT : ".";
  const std::ifstream file(concat(root, path.starts_with("primitives/") ? "/tests/" : "/src/", path));
  if (!file) return std::nullopt;
  return concat(file.rdbuf());
}

namespace primitives {
namespace {

template <class... Arguments>
void call_driver(const char* symbol, Arguments... arguments) {
  static const SharedLibrary library({"HEEDFUL_CUDA_DRIVER", {"libcuda.so.1"}, {}});
  api::Result (*function)(Arguments...) = nullptr;
  library.bind(function, symbol);
  driver().check(function(arguments...), symbol);
}

}  // namespace

void DeviceTest::SetUp() {
  if (const auto reason = unavailable(0)) {
    ASSERT_EQ(std::getenv("HEEDFUL_EMULATOR"), nullptr) << *reason;
    GTEST_SKIP() << *reason;
  }
  if (device_info(0).arch != 90) GTEST_SKIP() << "these kernels are for sm_90";
  launcher_.emplace(call_);
}

void DeviceTest::TearDown() {
  for (const uint64_t address : allocations_) call_driver("cuMemFree_v2", address);
}

void* DeviceTest::upload_bytes(const void* source, size_t bytes) {
  uint64_t address = 0;
  call_driver("cuMemAlloc_v2", &address, bytes);
  allocations_.push_back(address);
  call_driver("cuMemcpyHtoD_v2", address, source, bytes);
  return reinterpret_cast<void*>(address);
}

void DeviceTest::download_bytes(void* destination, const void* source, size_t bytes) {
  call_driver("cuMemcpyDtoH_v2", destination, reinterpret_cast<uint64_t>(source), bytes);
}

}  // namespace primitives
}  // namespace heedful::cuda
