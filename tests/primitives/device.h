// Runs test kernels on device 0, which is a GPU or the emulator.
#pragma once

#include <gtest/gtest.h>

#include <optional>
#include <vector>

#include "cuda/launcher.h"
#include "primitives/kernels/params.h"

namespace heedful::cuda::primitives {

// What is uploaded lives as long as the test.
class DeviceTest : public testing::Test {
 protected:
  void SetUp() override;
  void TearDown() override;

  Launcher& launcher() { return launcher_.value(); }

  template <class T>
  T* upload(const std::vector<T>& values) {
    return static_cast<T*>(upload_bytes(values.data(), values.size() * sizeof(T)));
  }

  template <class T>
  std::vector<T> download(const void* source, size_t count) {
    std::vector<T> values(count);
    download_bytes(values.data(), source, count * sizeof(T));
    return values;
  }

  // Runs a kernel that takes InOut. `out` is what it finds there.
  template <class Out, class In>
  std::vector<Out> apply(const KernelSpec& spec, const Grid& grid, const std::vector<In>& in,
                         const std::vector<Out>& out) {
    const InOut params{reinterpret_cast<uint32_t*>(upload(in)), reinterpret_cast<uint32_t*>(upload(out))};
    launcher().launch(spec, grid, params);
    return download<Out>(params.out, out.size());
  }

 private:
  void* upload_bytes(const void* source, size_t bytes);
  static void download_bytes(void* destination, const void* source, size_t bytes);

  heedful_context context_{};
  Call call_{{HEEDFUL_DEVICE_CUDA, 0}, context_};
  std::optional<Launcher> launcher_;
  std::vector<uint64_t> allocations_;
};

// Where element (row, column) of a swizzled 16-bit tile of `rows` rows lies, in elements.
constexpr int tile_index(int rows, int row, int column) {
  return column / 64 * 64 * rows + row * 64 + (column % 64 / 8 ^ row % 8) * 8 + column % 8;
}

}  // namespace heedful::cuda::primitives
