// AVX2 with FMA and F16C: 16 registers of 32 bytes.
#include <immintrin.h>

#include "cpu/isa/table.h"

namespace heedful::cpu {
namespace {

struct Blocking {
  static constexpr int kBlockRows = 6;
  static constexpr int kBlockVectors = 2;
  static constexpr int kFetchRows = 8;
  static constexpr int kExpBatch = 4;
  static constexpr int kDecodeSums = 8;
};

struct Avx2 : Vectors<Avx2, float, 32>, Blocking {
  static HEEDFUL_FORCE_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
  static HEEDFUL_FORCE_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }

  static HEEDFUL_FORCE_INLINE Words widen(Halves x) {
    return __builtin_bit_cast(Words, _mm256_cvtepu16_epi32(__builtin_bit_cast(__m128i, x)));
  }
  static HEEDFUL_FORCE_INLINE Floats from_float16(Halves x) {
    return _mm256_cvtph_ps(__builtin_bit_cast(__m128i, x));
  }
  static HEEDFUL_FORCE_INLINE Halves to_float16(Floats x) {
    return __builtin_bit_cast(Halves, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
  }
};

struct Avx2Double : Vectors<Avx2Double, double, 32>, Blocking {};

}  // namespace

constinit const KernelSet kAvx2Kernels{kernels_of<Avx2>(), kernels_of<Avx2Double>()};

}  // namespace heedful::cpu
