#include "cpu/instruction_set.h"

#include <array>

#include "core/settings.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace heedful::cpu {
namespace {

// From the best down.
constexpr std::array kNames = {"avx512_bf16", "avx512", "avx2", "neon", "generic"};

struct InstructionSet {
  const KernelSet* kernels = nullptr;  // null if the processor lacks it
  const Kernels<float>* bfloat16 = nullptr;
};

using InstructionSets = std::array<InstructionSet, kNames.size()>;

InstructionSets detect() {
  InstructionSets sets;
  auto& [avx512_bf16, avx512, avx2, neon, generic] = sets;
  generic = {&kGenericKernels};
#ifdef __x86_64__
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
  if (!f16c || !__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  avx2 = {&kAvx2Kernels};
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    avx512 = {&kAvx512Kernels};
    if (__builtin_cpu_supports("avx512bf16")) avx512_bf16 = {&kAvx512Kernels, &kAvx512Bf16Kernels};
  }
#elif defined(__aarch64__)
  neon = {&kNeonKernels};
#endif
  return sets;
}

const InstructionSets& present() {
  static const InstructionSets kSets = detect();
  return kSets;
}

size_t chosen() {
  const std::string_view cap = setting("HEEDFUL_CPU_ISA");
  size_t index = cap.empty() ? 0 : index_among("HEEDFUL_CPU_ISA", cap, kNames);
  while (present()[index].kernels == nullptr) ++index;
  return index;
}

}  // namespace

const Kernels<float>& float_kernels(DType dtype) {
  const InstructionSet& set = present()[chosen()];
  return dtype == DType::kBfloat16 && set.bfloat16 != nullptr ? *set.bfloat16 : set.kernels->float32;
}

const Kernels<double>& double_kernels() { return present()[chosen()].kernels->float64; }

std::string describe_instruction_sets() {
  std::string names;
  for (size_t i = 0; i < kNames.size(); ++i) {
    if (present()[i].kernels != nullptr) names += concat(names.empty() ? "" : ", ", kNames[i]);
  }
  return concat(kNames[chosen()], " (available: ", names, ")");
}

}  // namespace heedful::cpu
