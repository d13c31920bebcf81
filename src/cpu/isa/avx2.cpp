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

  static HEEDFUL_FORCE_INLINE bool all(auto truths) {
    return _mm256_movemask_ps(__builtin_bit_cast(__m256, truths)) == 0xff;
  }

  // Left to itself, GCC reorders these and moves the sums between registers, until it spills one.
  static HEEDFUL_FORCE_INLINE Vec dot(Vec sum, Vec a, Vec b) {
    asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
  }

  // Crosses the halves once, at the end.
  static HEEDFUL_FORCE_INLINE Vec lane_sums(const Vec* x) {
    const auto of_two = [x](int i) {
      return _mm256_unpacklo_ps(x[i], x[i + 1]) + _mm256_unpackhi_ps(x[i], x[i + 1]);
    };
    const auto of_four = [&](int i) {
      const Vec a = of_two(i);
      const Vec b = of_two(i + 2);
      return _mm256_shuffle_ps(a, b, 0x44) + _mm256_shuffle_ps(a, b, 0xee);
    };
    const Vec low = of_four(0);
    const Vec high = of_four(4);
    return _mm256_permute2f128_ps(low, high, 0x21) + _mm256_blend_ps(low, high, 0xf0);
  }

  static HEEDFUL_FORCE_INLINE Halves widen_bytes(Bytes x) {
    return __builtin_bit_cast(Halves, _mm_cvtepu8_epi16(_mm_cvtsi64_si128(__builtin_bit_cast(int64_t, x))));
  }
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

struct Avx2Double : Vectors<Avx2Double, double, 32>, Blocking {
  static HEEDFUL_FORCE_INLINE bool all(auto truths) { return Avx2::all(truths); }
};

}  // namespace

constinit const KernelSet kAvx2Kernels = kernel_set<Avx2, Avx2Double>();

}  // namespace heedful::cpu
