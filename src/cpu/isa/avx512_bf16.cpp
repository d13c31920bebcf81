// AVX-512 with vdpbf16ps, which multiplies two pairs of bf16 in each lane.
#include "cpu/isa/avx512.h"
#include "cpu/isa/table.h"

namespace heedful::cpu {
namespace {

struct Avx512Bf16 : Avx512Floats<Avx512Bf16> {
  static constexpr int kPerWord = 2;

  static HEEDFUL_FORCE_INLINE Vec dot(Vec sum, Vec a, Vec b) {
    return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
  }

  // A register that is cleared costs less than one that is copied, which GCC would choose.
  static HEEDFUL_FORCE_INLINE Vec first_dot(Vec a, Vec b) {
    Vec sum;
    asm volatile("vpxord %x0, %x0, %x0" : "=v"(sum));
    return dot(sum, a, b);
  }

  // x - floor(x), which is less than 1, and 0 for an infinity.
  static HEEDFUL_FORCE_INLINE Vec above_floor(Vec x) {
    return _mm512_maskz_reduce_ps(kAll, x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  }
  // a * 2^floor(x)
  static HEEDFUL_FORCE_INLINE Vec times_power(Vec a, Vec x) { return _mm512_maskz_scalef_ps(kAll, a, x); }

  // Flushes subnormals, as the arithmetic before it does.
  static HEEDFUL_FORCE_INLINE Halves to_bfloat16(Floats x) {
    return __builtin_bit_cast(Halves, _mm512_maskz_cvtneps_pbh(kAll, x));
  }

  // The words (a0, a1), (a2, a3), ..., (b14, b15).
  static HEEDFUL_FORCE_INLINE Vec side_by_side(Vec a, Vec b) {
    return __builtin_bit_cast(Vec, _mm512_cvtne2ps_pbh(b, a));
  }

  // The words (a0, b0), (a1, b1), ...
  static HEEDFUL_FORCE_INLINE Vec stacked(Vec a, Vec b) {
    const Words order = lane_numbers<Words>() * 0x10001 + (kWidth << 16);
    return __builtin_bit_cast(Vec, _mm512_permutexvar_epi16(__builtin_bit_cast(__m512i, order),
                                                            __builtin_bit_cast(__m512i, side_by_side(a, b))));
  }

  // The same, from the first or second half of two rows of words.
  static HEEDFUL_FORCE_INLINE Vec stacked_halves(Vec a, Vec b, int half) {
    const Words order = (lane_numbers<Words>() + half * kWidth) * 0x10001 + (2 * kWidth << 16);
    return __builtin_bit_cast(
        Vec, _mm512_permutex2var_epi16(__builtin_bit_cast(__m512i, a), __builtin_bit_cast(__m512i, order),
                                       __builtin_bit_cast(__m512i, b)));
  }

  // Makes stacked words of two rows of 32, the quick way: a gets columns 0-3, 8-11, ... and b the others.
  static HEEDFUL_FORCE_INLINE void stack_unordered(Vec& a, Vec& b) {
    const auto upper = __builtin_bit_cast(__m512i, a);
    const auto lower = __builtin_bit_cast(__m512i, b);
    a = __builtin_bit_cast(Vec, _mm512_unpacklo_epi16(upper, lower));
    b = __builtin_bit_cast(Vec, _mm512_unpackhi_epi16(upper, lower));
  }

  // For sums of such words.
  static HEEDFUL_FORCE_INLINE void restore_order(Vec& a, Vec& b) {
    const Words order{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
    const Vec first = _mm512_permutex2var_ps(a, __builtin_bit_cast(__m512i, order), b);
    b = _mm512_permutex2var_ps(a, __builtin_bit_cast(__m512i, order + 8), b);
    a = first;
  }

  static HEEDFUL_FORCE_INLINE Vec read_stacked(const float* a, const float* b) {
    return stacked(load(a), load(b));
  }

  static HEEDFUL_FORCE_INLINE Vec read_stacked(const Bfloat16* a, const Bfloat16* b) {
    return __builtin_bit_cast(Vec, widen(load<Halves>(a)) | widen(load<Halves>(b)) << 16);
  }
};

}  // namespace

constinit const Kernels<float> kAvx512Bf16Kernels = kernels_of<Avx512Bf16>();

}  // namespace heedful::cpu
