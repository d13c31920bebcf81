// Any processor: 16-byte vectors, of which SSE2 has 16.
#include "cpu/isa/table.h"

namespace heedful::cpu {
namespace {

template <class Real>
struct Generic : Vectors<Generic<Real>, Real, 16> {
  static constexpr int kBlockRows = 4;
  static constexpr int kBlockVectors = 2;
  static constexpr int kFetchRows = 16;
  static constexpr int kExpBatch = 2;
  static constexpr int kDecodeSums = 8;
};

}  // namespace

constinit const KernelSet kGenericKernels = kernel_set<Generic<float>, Generic<double>>();
constinit const VectorOperations kDoubleOperations = Operations<Generic<double>, Generic<double>>::find;

}  // namespace heedful::cpu
