// Stacks, and switching between them without a system call. For x86-64.
#pragma once

#include <cstddef>
#include <cstdint>

namespace heedful::emulator {

// Default-constructed, it stands for the host thread.
class Fiber {
 public:
  static constexpr int kMostFibers = 16384;

  static bool on_a_stack(const void* pointer) {
    return reinterpret_cast<uintptr_t>(pointer) - stacks_ < kMostFibers * kStride;
  }

  // `entry` calls begin() first, and never returns.
  void prepare(int stack_index, void (*entry)());
  static void begin();
  // Clears what AddressSanitizer knows of frames that will never return.
  static void abandon_all();

  // From this fiber, which is running. If it `ends`, nothing will switch back to it.
  void switch_to(Fiber& next, bool ends = false);

  // The innermost frame of a fiber that is not running.
  const void* frame() const { return *static_cast<void* const*>(stack_pointer_); }

 private:
  static constexpr size_t kStackBytes = size_t{256} << 10;
  static constexpr size_t kStride = kStackBytes + 4096;  // with a guard page

  static void arrived(void* fake_stack);

  static inline uintptr_t stacks_ = 0;
  static inline int usable_ = 0;
  static inline Fiber* leaving_ = nullptr;

  void* stack_pointer_ = nullptr;
  const void* bottom_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace heedful::emulator
