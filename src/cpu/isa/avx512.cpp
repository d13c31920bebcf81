// AVX-512 F, BW, DQ and VL.
#include "cpu/isa/avx512.h"

#include "cpu/isa/table.h"

namespace heedful::cpu {
namespace {

struct Avx512 : Avx512Floats<Avx512> {};
struct Avx512Double : Vectors<Avx512Double, double, 64>, Avx512Blocking {
  static HEEDFUL_FORCE_INLINE bool all(auto truths) { return Avx512::all(truths); }
};

}  // namespace

constinit const KernelSet kAvx512Kernels = kernel_set<Avx512, Avx512Double>();

}  // namespace heedful::cpu
