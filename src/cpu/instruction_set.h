// Chooses the kernels: the best that the processor has and HEEDFUL_CPU_ISA allows.
#pragma once

#include <string>

#include "cpu/kernels.h"

namespace heedful::cpu {

const Kernels<float>& float_kernels(DType dtype);
const Kernels<double>& double_kernels();

// The set in use, and the others that could be.
std::string describe_instruction_sets();

// Calls visit with the kernels for inputs of this type.
template <class Visit>
auto with_kernels(DType dtype, Visit visit) {
  return dtype == DType::kFloat64 ? visit(double_kernels()) : visit(float_kernels(dtype));
}

}  // namespace heedful::cpu
