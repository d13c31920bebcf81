// Checks a kernel's ordinary loads and stores. Kernels are built with -fsanitize=thread,alignment but linked
// to these hooks instead of the sanitizers' libraries.
#include "device_memory.h"
#include "machine.h"

namespace heedful::emulator {

void check_global(const void* pointer, size_t bytes) {
  if (!device_memory().holds(pointer, bytes) && !running_launch().module->holds(pointer)) {
    fault("out of bounds: ", bytes, " bytes at ", device_memory().locate(pointer));
  }
  if (!running_block().may_touch_global) fault("global memory is touched before wait_for_previous_kernel");
}

#ifndef __SANITIZE_ADDRESS__
namespace {

[[gnu::noinline]] void check_memory(const void* pointer, size_t bytes, Access::Kind kind) {
  if (kind == Access::Kind::kLoad && running_launch().module->holds(pointer)) return;
  const SharedMemory& shared = *running_block().shared;
  if (shared.near(pointer)) {
    touch_shared(shared.address_of(pointer), bytes, kind);
  } else {
    check_global(pointer, bytes);
  }
}

[[gnu::always_inline]] inline void check(const void* pointer, size_t bytes, Access::Kind kind) {
  if (Fiber::on_a_stack(pointer)) [[likely]]
    return;
  const Launch& launch = running_launch();
  const uintptr_t in_params =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(launch.params);
  const bool is_parameter = in_params < launch.params_bytes && bytes <= launch.params_bytes - in_params;
  if (kind != Access::Kind::kLoad || !is_parameter) check_memory(pointer, bytes, kind);
}

struct TypeMismatch {
  std::array<const void*, 3> place_and_type;
  uint8_t log_alignment;
};

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming): the compiler chooses these names
#pragma GCC visibility push(default)
extern "C" {

#define HEEDFUL_HOOKS(bytes)                                                                   \
  void __tsan_read##bytes(const void* pointer) { check(pointer, bytes, Access::Kind::kLoad); } \
  void __tsan_write##bytes(const void* pointer) { check(pointer, bytes, Access::Kind::kStore); }
HEEDFUL_HOOKS(1)
HEEDFUL_HOOKS(2)
HEEDFUL_HOOKS(4)
HEEDFUL_HOOKS(8)
HEEDFUL_HOOKS(16)

void __tsan_read_range(const void* pointer, size_t bytes) { check(pointer, bytes, Access::Kind::kLoad); }
void __tsan_write_range(const void* pointer, size_t bytes) { check(pointer, bytes, Access::Kind::kStore); }
void __tsan_init() {}

void __ubsan_handle_type_mismatch_v1_abort(const TypeMismatch* mismatch, uintptr_t address) {
  check_alignment("a pointer", address, uint64_t{1} << mismatch->log_alignment);
  fault("a pointer does not suit its type");
}
}
#pragma GCC visibility pop
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)
#endif

}  // namespace heedful::emulator
