#include "fiber.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>

#include <algorithm>
#include <new>

extern "C" void heedful_switch_stack(void** save, void* load);

asm(R"(
  .pushsection .text
  .type heedful_switch_stack, @function
heedful_switch_stack:
  push %rbx; push %r12; push %r13; push %r14; push %r15; push %rbp
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %rbp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx
  ret
  .size heedful_switch_stack, . - heedful_switch_stack
  .popsection
)");

namespace heedful::emulator {

void Fiber::prepare(int stack_index, void (*entry)()) {
  static char* const stacks = [] {
    void* all = mmap(nullptr, kMostFibers * kStride, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (all == MAP_FAILED) throw std::bad_alloc();
    stacks_ = reinterpret_cast<uintptr_t>(all);
    return static_cast<char*>(all);
  }();
  const auto bottom_of = [](int index) { return stacks + (index + 1) * kStride - kStackBytes; };
  for (; usable_ <= stack_index; ++usable_) {
    if (mprotect(bottom_of(usable_), kStackBytes, PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
  }

  char* bottom = bottom_of(stack_index);
  bottom_ = bottom;
  bytes_ = kStackBytes;

  // Staggered, or the lanes of a warp would all compete for the same cache sets.
  char* top = bottom + kStackBytes - size_t{64} * (stack_index % 32);
  // Six saved registers, the place to resume at, and the entry's own return address.
  auto* frame = reinterpret_cast<uintptr_t*>(top) - 8;
  std::fill_n(frame, 8, 0);
  frame[6] = reinterpret_cast<uintptr_t>(entry);
  stack_pointer_ = frame;
}

void Fiber::abandon_all() {
  ASAN_UNPOISON_MEMORY_REGION(reinterpret_cast<char*>(stacks_), usable_ * kStride);
}

void Fiber::begin() { arrived(nullptr); }

void Fiber::switch_to(Fiber& next, [[maybe_unused]] bool ends) {
  void* fake_stack = nullptr;
#ifdef __SANITIZE_ADDRESS__
  leaving_ = this;
  __sanitizer_start_switch_fiber(ends ? nullptr : &fake_stack, next.bottom_, next.bytes_);
#endif
  heedful_switch_stack(&stack_pointer_, next.stack_pointer_);
  arrived(fake_stack);
}

void Fiber::arrived([[maybe_unused]] void* fake_stack) {
#ifdef __SANITIZE_ADDRESS__
  __sanitizer_finish_switch_fiber(fake_stack, &leaving_->bottom_, &leaving_->bytes_);
#endif
}

}  // namespace heedful::emulator
