// Scalar instructions.
#include <cmath>

#include "cuda/kernels/ptx/common.cuh"
#include "floats.h"

namespace heedful::cuda {
namespace {

float flushed(float x) { return std::fabs(x) < 0x1p-126F ? std::copysign(0.0F, x) : x; }

}  // namespace

uint32_t emulated::pack(DType type, float low, float high) {
  return emulator::narrow(type, low) | uint32_t{emulator::narrow(type, high)} << 16;
}
float emulated::widen(DType type, uint16_t bits) { return emulator::widen(type, bits); }

float maximum(float a, float b) { return std::isnan(a) || b > a ? b : a; }
float multiply_add(float a, float b, float c) { return std::fma(a, b, c); }
float fast_exp2(float x) { return x < -126.0F ? 0.0F : std::exp2(x); }
float fast_log2(float x) { return std::log2(flushed(x)); }
float fast_reciprocal(float x) { return flushed(1.0F / flushed(x)); }
float fast_tanh(float x) { return std::tanh(x); }

}  // namespace heedful::cuda
