// Memory on the CPU or on GPU 0, which may be the emulator's.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace harness {

// Why there is no GPU to test on.
std::optional<std::string> missing_gpu();
// 90 for sm_90.
int gpu_arch();
// Waits for the GPU, and throws if a kernel failed.
void finish_gpu_work();

// Aligned to 256 bytes. A large one takes host memory only where it is written.
class Memory {
 public:
  Memory(bool on_gpu, size_t bytes);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  char* data() const { return data_; }
  void write(size_t offset, const void* source, size_t bytes) const;
  void read(size_t offset, void* destination, size_t bytes) const;

 private:
  bool on_gpu_;
  size_t bytes_;
  char* data_ = nullptr;
};

}  // namespace harness
