// The vector layer, in the compiler's portable extensions. An instruction set derives from it, replaces what
// it can do better, and adds its register blocking.
//
// Everything in this folder is a template over that derived type, which each source file declares in an
// unnamed namespace. So the linker can never swap a function for a copy built with other instructions.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

// For loops over registers, whose arrays must never reach memory.
#define HEEDFUL_UNROLLED _Pragma("GCC unroll 32")
#define HEEDFUL_FORCE_INLINE inline __attribute__((always_inline))

namespace heedful::cpu {

enum class Bfloat16 : uint16_t {};
enum class Float16 : uint16_t {};
enum class Float8E4m3 : uint8_t {};
enum class Float8E5m2 : uint8_t {};

template <int kValue>
using Count = std::integral_constant<int, kValue>;

template <class T, int kWidth>
struct VectorOf {
  using Type __attribute__((vector_size(kWidth * sizeof(T)))) = T;
};

template <class Isa, class Element, int kBytes>
struct Vectors {  // NOLINT(bugprone-crtp-constructor-accessibility): never constructed
  using Real = Element;
  static constexpr int kWidth = kBytes / sizeof(Real);
  static constexpr int kPerWord = 1;

  using Bit = std::conditional_t<sizeof(Real) == 4, uint32_t, uint64_t>;
  using Vec = typename VectorOf<Real, kWidth>::Type;
  using Bits = typename VectorOf<Bit, kWidth>::Type;
  using Floats = typename VectorOf<float, kWidth>::Type;
  using Words = typename VectorOf<uint32_t, kWidth>::Type;
  using Halves = typename VectorOf<uint16_t, kWidth>::Type;
  using Bytes = typename VectorOf<uint8_t, kWidth>::Type;

  template <class T = Vec>
  static HEEDFUL_FORCE_INLINE T load(const void* from) {
    T x;
    std::memcpy(&x, from, sizeof x);
    return x;
  }

  template <class T>
  static HEEDFUL_FORCE_INLINE void store(void* to, T x) {
    std::memcpy(to, &x, sizeof x);
  }

  static HEEDFUL_FORCE_INLINE Vec splat(Real x) { return x - Vec{}; }

  static HEEDFUL_FORCE_INLINE Bits bits(Vec x) { return __builtin_bit_cast(Bits, x); }
  static HEEDFUL_FORCE_INLINE Vec from_bits(Bits x) { return __builtin_bit_cast(Vec, x); }

  // Keeps the compiler from loading x again for each use, and from fusing a product with the next sum.
  static HEEDFUL_FORCE_INLINE Vec in_register(Vec x) {
#ifdef __x86_64__
    asm("" : "+v"(x));
#elif defined(__aarch64__)
    asm("" : "+w"(x));
#endif
    return x;
  }

  // Also keeps what is done with x from moving to an earlier place.
  static HEEDFUL_FORCE_INLINE Vec pinned(Vec x) {
#ifdef __x86_64__
    asm volatile("" : "+v"(x));
#elif defined(__aarch64__)
    asm volatile("" : "+w"(x));
#endif
    return x;
  }

  // 0, 1, 2, ...
  template <class T>
  static HEEDFUL_FORCE_INLINE T lane_numbers() {
    T x{};
    HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i) x[i] = i;
    return x;
  }

  // Both give NaN if b is NaN.
  static HEEDFUL_FORCE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
  static HEEDFUL_FORCE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }

  // sum + the product of two words, in each lane.
  static HEEDFUL_FORCE_INLINE Vec dot(Vec sum, Vec a, Vec b) { return sum + a * b; }
  static HEEDFUL_FORCE_INLINE Vec first_dot(Vec a, Vec b) { return a * b; }

  // x where the lane's bit is set.
  static HEEDFUL_FORCE_INLINE Vec select(uint32_t bits, Vec x, Vec otherwise) {
    return ((Bits{} + 1) << lane_numbers<Bits>() & bits) != 0 ? x : otherwise;
  }

  // x where words > limit, else 0.
  static HEEDFUL_FORCE_INLINE Vec if_above(Words words, uint32_t limit, Vec x) {
    return __builtin_convertvector(words, Bits) > limit ? x : Vec{};
  }

  static HEEDFUL_FORCE_INLINE Halves widen_bytes(Bytes x) { return __builtin_convertvector(x, Halves); }
  static HEEDFUL_FORCE_INLINE Words widen(Halves x) { return __builtin_convertvector(x, Words); }
  static HEEDFUL_FORCE_INLINE Halves narrow(Words x) { return __builtin_convertvector(x, Halves); }

  static HEEDFUL_FORCE_INLINE Floats from_bfloat16(Halves x) {
    return __builtin_bit_cast(Floats, Isa::widen(x) << 16);
  }

  static HEEDFUL_FORCE_INLINE Halves to_bfloat16(Floats x) {
    const auto bits = __builtin_bit_cast(Words, x);
    const Words nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    const Words quiet_nan = bits | 0x400000;
    return Isa::narrow(((bits & 0x7fffffff) > 0x7f800000 ? quiet_nan : nearest_even) >> 16);
  }

  static HEEDFUL_FORCE_INLINE Floats from_float16(Halves x) {
    const Words bits = Isa::widen(x);
    const Words size = bits & 0x7fff;
    const Words normal = (size << 13) + ((127 - 15) << 23);
    // Under the exponent of 0.5 a mantissa counts in units of 2^-24, as a subnormal half does.
    const auto subnormal = __builtin_bit_cast(Words, __builtin_bit_cast(Floats, size | 0x3f000000) - 0.5F);
    const Words finite = size < 0x400 ? subnormal : normal;
    return __builtin_bit_cast(Floats, (size >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits ^ size) << 16);
  }

  static HEEDFUL_FORCE_INLINE Halves to_float16(Floats x) {
    const auto bits = __builtin_bit_cast(Words, x);
    const Words size = bits & 0x7fffffff;
    const Words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    const Words subnormal = __builtin_bit_cast(Words, __builtin_bit_cast(Floats, size) + 0.5F) - 0x3f000000;
    Words half = size < ((127 - 14) << 23) ? subnormal : normal;
    half = size >= ((127 + 16) << 23) ? Words{} + 0x7c00 : half;
    half = size > 0x7f800000 ? Words{} + 0x7e00 : half;
    return Isa::narrow(half | (bits ^ size) >> 16);
  }

  // Its bits lie one place lower in a half that is 2^-8 times its size. Only NaN has them all.
  static HEEDFUL_FORCE_INLINE Floats from_e4m3(Bytes x) {
    const Halves bits = Isa::widen_bytes(x);
    const Halves nan = (bits ^ (bits + 1)) & 0x80;
    return Isa::from_float16((bits + (bits & 0x80) + nan) << 7) * 256;
  }

  // kWidth elements of a tensor.
  template <class T>
  static HEEDFUL_FORCE_INLINE Vec read(const T* from) {
    if constexpr (std::is_same_v<T, Real>) {
      return load(from);
    } else if constexpr (std::is_same_v<T, float>) {
      return __builtin_convertvector(load<Floats>(from), Vec);
    } else if constexpr (std::is_same_v<T, Bfloat16>) {
      return Isa::from_bfloat16(load<Halves>(from));
    } else if constexpr (std::is_same_v<T, Float8E4m3>) {
      return from_e4m3(load<Bytes>(from));
    } else if constexpr (std::is_same_v<T, Float8E5m2>) {
      return Isa::from_float16(Isa::widen_bytes(load<Bytes>(from)) << 8);
    } else {
      return Isa::from_float16(load<Halves>(from));
    }
  }

  template <class T>
  static HEEDFUL_FORCE_INLINE void write(T* to, Vec x) {
    if constexpr (std::is_same_v<T, Real>) {
      store(to, x);
    } else if constexpr (std::is_same_v<T, float>) {
      store(to, __builtin_convertvector(x, Floats));
    } else if constexpr (std::is_same_v<T, Bfloat16>) {
      store(to, Isa::to_bfloat16(x));
    } else {
      store(to, Isa::to_float16(x));
    }
  }

  // Swaps the odd runs of kRun lanes in a with the even runs in b.
  template <int kRun>
  static HEEDFUL_FORCE_INLINE void exchange(Vec& a, Vec& b) {
    const Vec even = runs<kRun, 0>(a, b, Lanes{});
    b = runs<kRun, kRun>(a, b, Lanes{});
    a = even;
  }

  // Of the lanes of both, a gets the even ones and b the odd.
  static HEEDFUL_FORCE_INLINE void unzip(Vec& a, Vec& b) {
    const Vec even = every_other<0>(a, b, Lanes{});
    b = every_other<1>(a, b, Lanes{});
    a = even;
  }

  // Undoes that.
  static HEEDFUL_FORCE_INLINE void zip(Vec& a, Vec& b) {
    const Vec first = in_turn<0>(a, b, Lanes{});
    b = in_turn<kWidth / 2>(a, b, Lanes{});
    a = first;
  }

  // Of kWidth vectors.
  template <int kRun = kWidth / 2>
  static HEEDFUL_FORCE_INLINE void transpose(Vec* x) {
    HEEDFUL_UNROLLED for (int i = 0; i < kWidth; ++i) {
      if ((i & kRun) == 0) Isa::template exchange<kRun>(x[i], x[i + kRun]);
    }
    if constexpr (kRun > 1) transpose<kRun / 2>(x);
  }

  // Lane i is the sum of x[i]'s lanes. Overwrites x.
  template <int kRun = kWidth / 2>
  static HEEDFUL_FORCE_INLINE Vec lane_sums(Vec* x) {
    HEEDFUL_UNROLLED for (int i = 0; i < kRun; ++i) {
      Isa::template exchange<kRun>(x[i], x[i + kRun]);
      x[i] += x[i + kRun];
    }
    if constexpr (kRun > 1) return lane_sums<kRun / 2>(x);
    return x[0];
  }

  // Combines all lanes, into every lane.
  template <int kRun = kWidth / 2, class Combine>
  static HEEDFUL_FORCE_INLINE Vec reduce(Vec x, Combine combine) {
    Vec other = x;
    Isa::template exchange<kRun>(x, other);
    if constexpr (kRun > 1) return reduce<kRun / 2>(combine(x, other), combine);
    return combine(x, other);
  }

  // Of a comparison's lanes.
  template <class Truths>
  static HEEDFUL_FORCE_INLINE bool all(Truths x) {
    const auto both = [](Vec a, Vec b) { return from_bits(bits(a) & bits(b)); };
    return bits(reduce(__builtin_bit_cast(Vec, x), both))[0] != 0;
  }

 private:
  using Lanes = std::make_integer_sequence<int, kWidth>;

  // Lanes of b count from kWidth.
  template <int... kSource>
  static HEEDFUL_FORCE_INLINE Vec pick(Vec a, Vec b) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource...);
#else
    return __builtin_shuffle(a, b, Bits{kSource...});
#endif
  }

  template <int kRun, int kFirst, int... kLane>
  static HEEDFUL_FORCE_INLINE Vec runs(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return pick<(kFirst + ((kLane & kRun) != 0 ? kWidth + kLane - kRun : kLane))...>(a, b);
  }

  template <int kFirst, int... kLane>
  static HEEDFUL_FORCE_INLINE Vec every_other(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return pick<(kFirst + 2 * kLane)...>(a, b);
  }

  template <int kFirst, int... kLane>
  static HEEDFUL_FORCE_INLINE Vec in_turn(Vec a, Vec b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return pick<(kFirst + kLane / 2 + kLane % 2 * kWidth)...>(a, b);
  }
};

}  // namespace heedful::cpu
