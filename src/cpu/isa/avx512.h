// AVX-512: 32 registers of 64 bytes.
#pragma once

#include <immintrin.h>

#include "cpu/isa/vectors.h"

namespace heedful::cpu {

struct Avx512Blocking {
  static constexpr int kBlockRows = 6;
  static constexpr int kBlockVectors = 4;
  static constexpr int kFetchRows = 16;
  static constexpr int kExpBatch = 6;
  static constexpr int kDecodeSums = 16;
};

// The masked forms compile to the same instructions, without GCC 12's false warnings of undefined values.
template <class Isa>
// NOLINTNEXTLINE(bugprone-crtp-constructor-accessibility): never constructed
struct Avx512Floats : Vectors<Isa, float, 64>, Avx512Blocking {
  using Base = Vectors<Isa, float, 64>;
  using typename Base::Halves;
  using typename Base::Vec;
  using typename Base::Words;
  static constexpr __mmask16 kAll = 0xffff;

  static HEEDFUL_FORCE_INLINE Vec max(Vec a, Vec b) { return _mm512_maskz_max_ps(kAll, a, b); }
  static HEEDFUL_FORCE_INLINE Vec min(Vec a, Vec b) { return _mm512_maskz_min_ps(kAll, a, b); }

  static HEEDFUL_FORCE_INLINE Vec select(uint32_t bits, Vec x, Vec otherwise) {
    return _mm512_mask_blend_ps(static_cast<__mmask16>(bits), otherwise, x);
  }

  static HEEDFUL_FORCE_INLINE bool all(auto truths) {
    return _mm512_movepi32_mask(__builtin_bit_cast(__m512i, truths)) == kAll;
  }

  // Unlike the general permutes, these keep their operands and need no table.
  template <int kRun>
  static HEEDFUL_FORCE_INLINE void exchange(Vec& a, Vec& b) {
    const Vec first = a;
    if constexpr (kRun == 8) {
      a = _mm512_maskz_shuffle_f32x4(kAll, first, b, 0x44);
      b = _mm512_maskz_shuffle_f32x4(kAll, first, b, 0xee);
    } else if constexpr (kRun == 4) {
      a = _mm512_mask_shuffle_f32x4(first, 0xf0f0, b, b, 0xa0);
      b = _mm512_mask_shuffle_f32x4(b, 0x0f0f, first, first, 0xf5);
    } else if constexpr (kRun == 2) {
      a = _mm512_maskz_shuffle_ps(kAll, first, b, 0x44);
      b = _mm512_maskz_shuffle_ps(kAll, first, b, 0xee);
    } else {
      a = _mm512_mask_moveldup_ps(first, 0xaaaa, b);
      b = _mm512_mask_movehdup_ps(b, 0x5555, first);
    }
  }

  static HEEDFUL_FORCE_INLINE Halves widen_bytes(typename Base::Bytes x) {
    return __builtin_bit_cast(Halves, _mm256_cvtepu8_epi16(__builtin_bit_cast(__m128i, x)));
  }
  static HEEDFUL_FORCE_INLINE Words widen(Halves x) {
    return __builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(kAll, __builtin_bit_cast(__m256i, x)));
  }
  static HEEDFUL_FORCE_INLINE Halves narrow(Words x) {
    return __builtin_bit_cast(Halves, _mm512_maskz_cvtepi32_epi16(kAll, __builtin_bit_cast(__m512i, x)));
  }
  static HEEDFUL_FORCE_INLINE Vec from_float16(Halves x) {
    return _mm512_maskz_cvtph_ps(kAll, __builtin_bit_cast(__m256i, x));
  }
  static HEEDFUL_FORCE_INLINE Halves to_float16(Vec x) {
    return __builtin_bit_cast(Halves, _mm512_maskz_cvtps_ph(kAll, x, _MM_FROUND_TO_NEAREST_INT));
  }
};

}  // namespace heedful::cpu
