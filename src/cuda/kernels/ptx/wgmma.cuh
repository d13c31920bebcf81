// Hopper's asynchronous matrix product: 64 x N x 16 for a warpgroup, into N / 2 floats a thread. In e4m3 the
// same bytes make 64 x N x 32, and operands in shared memory must be K-major.
#pragma once

#include "cuda/kernels/ptx/common.cuh"

namespace heedful::cuda {

// Before the first product of a batch, and after any write to its registers.
HEEDFUL_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
HEEDFUL_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Until all but the latest kPending groups are done.
template <int kPending>
HEEDFUL_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of a register across a fence or a wait.
HEEDFUL_DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
HEEDFUL_DEVICE void pin(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// Assembly has no variadic operands, so each width is spelled out, from the one before it.
// clang-format off
#define HEEDFUL_EIGHT(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3]), \
                         "+f"(d[(i) + 4]), "+f"(d[(i) + 5]), "+f"(d[(i) + 6]), "+f"(d[(i) + 7])
#define HEEDFUL_NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define HEEDFUL_NAMES_32 HEEDFUL_NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define HEEDFUL_NAMES_48 HEEDFUL_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define HEEDFUL_NAMES_64 HEEDFUL_NAMES_48 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define HEEDFUL_NAMES_80 HEEDFUL_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define HEEDFUL_NAMES_96 HEEDFUL_NAMES_80 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define HEEDFUL_NAMES_112 HEEDFUL_NAMES_96 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define HEEDFUL_NAMES_128 HEEDFUL_NAMES_112 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define HEEDFUL_NAMES_144 HEEDFUL_NAMES_128 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define HEEDFUL_NAMES_160 HEEDFUL_NAMES_144 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define HEEDFUL_NAMES_176 HEEDFUL_NAMES_160 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define HEEDFUL_NAMES_192 HEEDFUL_NAMES_176 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define HEEDFUL_NAMES_208 HEEDFUL_NAMES_192 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define HEEDFUL_NAMES_224 HEEDFUL_NAMES_208 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define HEEDFUL_NAMES_240 HEEDFUL_NAMES_224 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define HEEDFUL_NAMES_256 HEEDFUL_NAMES_240 ",%120,%121,%122,%123,%124,%125,%126,%127"
#define HEEDFUL_OPERANDS_16 HEEDFUL_EIGHT(0)
#define HEEDFUL_OPERANDS_32 HEEDFUL_OPERANDS_16, HEEDFUL_EIGHT(8)
#define HEEDFUL_OPERANDS_48 HEEDFUL_OPERANDS_32, HEEDFUL_EIGHT(16)
#define HEEDFUL_OPERANDS_64 HEEDFUL_OPERANDS_48, HEEDFUL_EIGHT(24)
#define HEEDFUL_OPERANDS_80 HEEDFUL_OPERANDS_64, HEEDFUL_EIGHT(32)
#define HEEDFUL_OPERANDS_96 HEEDFUL_OPERANDS_80, HEEDFUL_EIGHT(40)
#define HEEDFUL_OPERANDS_112 HEEDFUL_OPERANDS_96, HEEDFUL_EIGHT(48)
#define HEEDFUL_OPERANDS_128 HEEDFUL_OPERANDS_112, HEEDFUL_EIGHT(56)
#define HEEDFUL_OPERANDS_144 HEEDFUL_OPERANDS_128, HEEDFUL_EIGHT(64)
#define HEEDFUL_OPERANDS_160 HEEDFUL_OPERANDS_144, HEEDFUL_EIGHT(72)
#define HEEDFUL_OPERANDS_176 HEEDFUL_OPERANDS_160, HEEDFUL_EIGHT(80)
#define HEEDFUL_OPERANDS_192 HEEDFUL_OPERANDS_176, HEEDFUL_EIGHT(88)
#define HEEDFUL_OPERANDS_208 HEEDFUL_OPERANDS_192, HEEDFUL_EIGHT(96)
#define HEEDFUL_OPERANDS_224 HEEDFUL_OPERANDS_208, HEEDFUL_EIGHT(104)
#define HEEDFUL_OPERANDS_240 HEEDFUL_OPERANDS_224, HEEDFUL_EIGHT(112)
#define HEEDFUL_OPERANDS_256 HEEDFUL_OPERANDS_240, HEEDFUL_EIGHT(120)
#define HEEDFUL_WIDTHS(X) \
  X(16, 8, 9, 10, 11, 12, 13, 14) \
  X(32, 16, 17, 18, 19, 20, 21, 22) \
  X(48, 24, 25, 26, 27, 28, 29, 30) \
  X(64, 32, 33, 34, 35, 36, 37, 38) \
  X(80, 40, 41, 42, 43, 44, 45, 46) \
  X(96, 48, 49, 50, 51, 52, 53, 54) \
  X(112, 56, 57, 58, 59, 60, 61, 62) \
  X(128, 64, 65, 66, 67, 68, 69, 70) \
  X(144, 72, 73, 74, 75, 76, 77, 78) \
  X(160, 80, 81, 82, 83, 84, 85, 86) \
  X(176, 88, 89, 90, 91, 92, 93, 94) \
  X(192, 96, 97, 98, 99, 100, 101, 102) \
  X(208, 104, 105, 106, 107, 108, 109, 110) \
  X(224, 112, 113, 114, 115, 116, 117, 118) \
  X(240, 120, 121, 122, 123, 124, 125, 126) \
  X(256, 128, 129, 130, 131, 132, 133, 134)

#define HEEDFUL_OPCODE(n, type) \
  "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" HEEDFUL_NAMES_##n "}, "
#define HEEDFUL_SHARED_A(n, type, i0, i1, i2, i3, i4) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0 ", 0; " HEEDFUL_OPCODE(n, type) \
               "%" #i1 ", %" #i2 ", p, 1, 1, %" #i3 ", %" #i4 "; }" : HEEDFUL_OPERANDS_##n \
               : "r"(int{accumulate}), "l"(a), "l"(b), "n"(int{kTransposeA}), "n"(int{kTransposeB}))
#define HEEDFUL_REGISTER_A(n, type, i0, i1, i2, i3, i4, i5, i6) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0 ", 0; " HEEDFUL_OPCODE(n, type) \
               "{%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5 ", p, 1, 1, %" #i6 "; }" : HEEDFUL_OPERANDS_##n \
               : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kTransposeB}))
#define HEEDFUL_E4M3(n, i0, i1, i2) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k32.f32.e4m3.e4m3 {" HEEDFUL_NAMES_##n "}, %" #i1 ", %" #i2 ", p, 1, 1; }" : HEEDFUL_OPERANDS_##n \
               : "r"(int{accumulate}), "l"(a), "l"(b))
#define HEEDFUL_REGISTER_E4M3(n, i0, i1, i2, i3, i4, i5, i6) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #n \
               "k32.f32.e4m3.e4m3 {" HEEDFUL_NAMES_##n "}, {%" #i1 ",%" #i2 ",%" #i3 ",%" #i4 "}, %" #i5 ", p, 1, 1; }" \
               : HEEDFUL_OPERANDS_##n : "r"(int{accumulate}), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))

// d = a * b, plus d if `accumulate`. a and b are matrix descriptors; a transposed operand is MN-major. The second
// form has A in registers, which must stay as they are until the wait. Each N, a multiple of 16 up to 256, is an
// overload: one template with every width's assembly took a fifth of the front end's time.
#define HEEDFUL_WGMMA(n, i0, i1, i2, i3, i4, i5, i6) \
  template <DType kType, bool kTransposeA, bool kTransposeB> \
  HEEDFUL_DEVICE void wgmma(float (&d)[(n) / 2], uint64_t a, uint64_t b, bool accumulate) { \
    if constexpr (kType == DType::kFloat8E4m3) HEEDFUL_E4M3(n, i0, i1, i2); \
    if constexpr (kType == DType::kBfloat16) HEEDFUL_SHARED_A(n, "bf16", i0, i1, i2, i3, i4); \
    if constexpr (kType == DType::kFloat16) HEEDFUL_SHARED_A(n, "f16", i0, i1, i2, i3, i4); \
  } \
  template <DType kType, bool kTransposeB> \
  HEEDFUL_DEVICE void wgmma(float (&d)[(n) / 2], const uint32_t (&a)[4], uint64_t b, bool accumulate) { \
    if constexpr (kType == DType::kFloat8E4m3) HEEDFUL_REGISTER_E4M3(n, i0, i1, i2, i3, i4, i5, i6); \
    if constexpr (kType == DType::kBfloat16) HEEDFUL_REGISTER_A(n, "bf16", i0, i1, i2, i3, i4, i5, i6); \
    if constexpr (kType == DType::kFloat16) HEEDFUL_REGISTER_A(n, "f16", i0, i1, i2, i3, i4, i5, i6); \
  }
// clang-format on

HEEDFUL_WIDTHS(HEEDFUL_WGMMA)

}  // namespace heedful::cuda
