// The operations of users' functions, on whole vectors.
#pragma once

#include "cpu/functions/operations.h"
#include "cpu/isa/elementary.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

// Wide is the same instruction set in fp64.
template <class Isa, class Wide>
class Operations {
 public:
  static Operation find(Op op, DType from, DType to) {
    if (from == DType::kInt32) return of<int32_t>(op, to);
    return from == DType::kInt64 ? of<int64_t>(op, to) : of<Real>(op, to);
  }

 private:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;
  using Doubles = typename Wide::Vec;
  using Math = Elementary<Isa>;
  using WideMath = Elementary<Wide>;

  template <class T, int kLanes>
  static HEEDFUL_FORCE_INLINE auto read(Operand from, int line, int lane) {
    return Isa::template load<typename VectorOf<T, kLanes>::Type>(from.data + line * from.pitch +
                                                                  lane * sizeof(T));
  }

  // Applies a lambda of one, two or three vectors. First is the type of the first operand.
  template <class T, class Result = T, class First = T,
            size_t kLaneBytes = greater(sizeof(T), sizeof(Result)), class F>
  static Operation each_vector(F /*f*/) {
    return [](const Arguments& given) {
      constexpr int kLanes = sizeof(Vec) / kLaneBytes;
      using Results = typename VectorOf<Result, kLanes>::Type;
      const Arguments x = given;  // which the stores cannot alias
      for (int line = 0; line < x.lines; ++line) {
#pragma GCC unroll 2
        for (int lane = 0; lane < kStrip; lane += kLanes) {
          const auto a = read<First, kLanes>(x.a, line, lane);
          char* const to = x.result.data + line * x.result.pitch + lane * sizeof(Result);
          if constexpr (std::is_invocable_v<F, decltype(a)>) {
            Isa::store(to, __builtin_convertvector(F()(a), Results));
          } else if constexpr (const auto b = read<T, kLanes>(x.b, line, lane);
                               std::is_invocable_v<F, decltype(a), decltype(b)>) {
            Isa::store(to, __builtin_convertvector(F()(a, b), Results));
          } else {
            Isa::store(to, F()(a, b, read<T, kLanes>(x.c, line, lane)));
          }
        }
      }
      return false;
    };
  }

  // The lanes that a vector's formula does not serve take a function of two numbers. So no lane's bits depend
  // on its neighbours.
  template <class Of, class Results, class Truths, class Operands, class F>
  static HEEDFUL_FORCE_INLINE Results or_one_by_one(Results results, Truths is_served, Operands a, Operands b,
                                                    F f) {
    if (Of::all(is_served)) [[likely]]
      return results;
    for (int lane = 0; lane < Of::kWidth; ++lane) {
      if (is_served[lane] == 0) results[lane] = f(a[lane], b[lane]);
    }
    return results;
  }

  // AVX2 cannot convert int64. The lowest bits of this number count in ones, to either side. A huge integer
  // gives a wrong number, but a huge one or NaN.
  static constexpr double kOnes = 0x1.8p52;
  using Longs = typename VectorOf<int64_t, Wide::kWidth>::Type;

  template <class Lanes>
  static HEEDFUL_FORCE_INLINE Doubles to_doubles(Lanes x) {
    if constexpr (std::is_same_v<Lanes, Longs>) {
      const auto bits = __builtin_bit_cast(typename Wide::Bits, x);
      return Wide::from_bits(bits + __builtin_bit_cast(uint64_t, kOnes)) - kOnes;
    } else {
      return __builtin_convertvector(x, Doubles);
    }
  }

  // For an integer, x must be whole.
  template <class T>
  static HEEDFUL_FORCE_INLINE auto from_doubles(Doubles x) {
    if constexpr (std::is_same_v<T, int64_t>) {
      return __builtin_bit_cast(Longs, Wide::bits(x + kOnes) - __builtin_bit_cast(uint64_t, kOnes));
    } else {
      return __builtin_convertvector(x, typename VectorOf<T, Wide::kWidth>::Type);
    }
  }

  // Applies a lambda of two vectors of doubles, or where an operand is huge or NaN, one of two numbers.
  template <class T, class F, class OfHuge>
  static Operation in_doubles(F /*f*/, OfHuge /*of_huge*/) {
    return each_vector<T, T, T, sizeof(double)>([](auto a, auto b) __attribute__((always_inline)) {
      constexpr double kHuge = 0x1p45;
      const Doubles x = to_doubles(a);
      const Doubles y = to_doubles(b);
      const auto results = from_doubles<T>(F()(x, y));
      if constexpr (std::is_same_v<T, int32_t>) return results;
      return or_one_by_one<Wide>(results, WideMath::abs(x) + WideMath::abs(y) < kHuge, a, b, OfHuge());
    });
  }

  template <class T>
  static Operation of(Op op, DType to) {
    // So that integers wrap.
    using Ring =
        std::conditional_t<std::is_integral_v<T>, std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>, T>;
    switch (op) {
      case Op::kCast:
        return cast<T>(to);
      case Op::kNegate:
        return each_vector<Ring>([](auto a) { return -a; });
      case Op::kAdd:
        return each_vector<Ring>([](auto a, auto b) { return a + b; });
      case Op::kSubtract:
        return each_vector<Ring>([](auto a, auto b) { return a - b; });
      case Op::kMultiply:
        return each_vector<Ring>([](auto a, auto b) { return a * b; });
      case Op::kEqual:
        return each_vector<T, int32_t>([](auto a, auto b) { return a == b; });
      case Op::kNotEqual:
        return each_vector<T, int32_t>([](auto a, auto b) { return a != b; });
      case Op::kLess:
        return each_vector<T, int32_t>([](auto a, auto b) { return a < b; });
      case Op::kLessEqual:
        return each_vector<T, int32_t>([](auto a, auto b) { return a <= b; });
      case Op::kWhere:
        return each_vector<T, T, int32_t>(
            [](auto a, auto b, auto c) { return __builtin_convertvector(a, decltype(b < c)) != 0 ? b : c; });
      default:
        if constexpr (std::is_integral_v<T>) {
          return of_integers<T, Ring>(op);
        } else {
          return of_reals(op);
        }
    }
  }

  template <class T>
  static Operation cast(DType to) {
    const auto same = [](auto a) { return a; };
    if (to == DType::kInt32) return each_vector<T, int32_t>(same);
    if (to != DType::kInt64) return each_vector<T, Real>(same);
    if constexpr (std::is_integral_v<T>) {
      return each_vector<T, int64_t>(same);
    } else {
      return to_int64;
    }
  }

  // AVX2 converts only to int32.
  static bool to_int64(const Arguments& given) {
    using Narrow = typename VectorOf<int32_t, Isa::kWidth>::Type;
    const Arguments x = given;
    for (int line = 0; line < x.lines; ++line) {
      for (int first = 0; first < kStrip; first += Isa::kWidth) {
        const Vec a = read<Real, Isa::kWidth>(x.a, line, first);
        int64_t* const result = x.result.line<int64_t>(line) + first;
        if (Isa::all(Math::abs(a) < 0x1p31F)) [[likely]] {
          const Narrow narrow = __builtin_convertvector(a, Narrow);
#pragma omp simd
          for (int lane = 0; lane < Isa::kWidth; ++lane) result[lane] = narrow[lane];
        } else {
          for (int lane = 0; lane < Isa::kWidth; ++lane) result[lane] = to_integer(a[lane]);
        }
      }
    }
    return false;
  }

  template <class T, class Ring>
  static Operation of_integers(Op op) {
    static constexpr Ring kLastBit = 8 * sizeof(T) - 1;
    switch (op) {
      case Op::kPosition:
        return position<T>;
      case Op::kAbs:
        return each_vector<Ring>([](auto a) { return a >> kLastBit != 0 ? -a : a; });
      case Op::kMinimum:
        return each_vector<T>([](auto a, auto b) { return a < b ? a : b; });
      case Op::kMaximum:
        return each_vector<T>([](auto a, auto b) { return a > b ? a : b; });
      case Op::kNot:
        return each_vector<T>([](auto a) { return ~a; });
      case Op::kAnd:
        return each_vector<T>([](auto a, auto b) { return a & b; });
      case Op::kOr:
        return each_vector<T>([](auto a, auto b) { return a | b; });
      case Op::kXor:
        return each_vector<T>([](auto a, auto b) { return a ^ b; });
      // No vector divides integers, but the quotient of doubles has the same floor.
      case Op::kFloorDivide:
        return in_doubles<T>([](Doubles a, Doubles b) { return b == 0 ? b : WideMath::floor(a / b); },
                             [](T a, T b) { return floor_divide(a, b); });
      case Op::kRemainder:
        return in_doubles<T>([](Doubles a, Doubles b) { return b == 0 ? b : a - WideMath::floor(a / b) * b; },
                             [](T a, T b) { return floor_remainder(a, b); });
      case Op::kShiftLeft:
        return each_vector<Ring>([](auto a, auto n) { return n > kLastBit ? Ring{0} : a << (n & kLastBit); });
      default:
        return each_vector<T>(
            [](auto a, auto n) { return a >> ((n & ~T{kLastBit}) != 0 ? T{kLastBit} : n); });
    }
  }

  static Operation of_reals(Op op) {
    switch (op) {
      case Op::kAbs:
        return each_vector<Real>([](Vec a) { return Math::abs(a); });
      case Op::kRound:
        return each_vector<Real>([](Vec a) { return Math::round(a); });
      case Op::kFloor:
        return each_vector<Real>([](Vec a) { return Math::floor(a); });
      case Op::kSqrt:
        return each_vector<Real>([](Vec a) { return Math::sqrt(a); });
      case Op::kExp:
        return each_vector<Real>([](Vec a) { return Math::exp(a); });
      case Op::kTanh:
        return each_vector<Real>([](Vec a) { return Exponential<Isa>::tanh(a); });
      case Op::kDivide:
        return each_vector<Real>([](Vec a, Vec b) { return a / b; });
      // NOLINTBEGIN(misc-redundant-expression): true for NaN
      case Op::kMinimum:
        return each_vector<Real>([](Vec a, Vec b) { return a != a ? a : Isa::min(a, b); });
      case Op::kMaximum:
        return each_vector<Real>([](Vec a, Vec b) { return a != a ? a : Isa::max(a, b); });
      // NOLINTEND(misc-redundant-expression)
      default:
        if constexpr (std::is_same_v<Real, float>) {
          return of_floats(op);
        } else {
          return fp64_elementary(op);
        }
    }
  }

  static Operation of_floats(Op op) {
    switch (op) {
      case Op::kExp2:
        return each_vector<Real>([](Vec a) { return Math::exp2(a); });
      case Op::kExpm1:
        return each_vector<Real>([](Vec a) { return Math::expm1(a); });
      case Op::kLog:
        return each_vector<Real>([](Vec a) { return Math::log(a); });
      case Op::kLog2:
        return each_vector<Real>([](Vec a) { return Math::log2(a); });
      case Op::kLog10:
        return each_vector<Real>([](Vec a) { return Math::log10(a); });
      case Op::kLog1p:
        return each_vector<Real>([](Vec a) { return Math::log1p(a); });
      case Op::kAtan:
        return each_vector<Real>([](Vec a) { return Math::atan(a); });
      case Op::kErf:
        return each_vector<Real>([](Vec a) { return Math::erf(a); });
      case Op::kSin:
        return in_doubles<Real>([](Doubles a, Doubles) { return WideMath::template sine<false>(a); },
                                [](Real a, Real) { return __builtin_sinf(a); });
      case Op::kCos:
        return in_doubles<Real>([](Doubles a, Doubles) { return WideMath::template sine<true>(a); },
                                [](Real a, Real) { return __builtin_cosf(a); });
      default:
        return power;
    }
  }

  // Repeated squaring in doubles loses less than a hundredth of a float's ulp, up to this exponent.
  static constexpr Real kMostSquared = 0x1p20;

  // A line of a^b, which is right where b is whole and at most that.
  static HEEDFUL_FORCE_INLINE void whole_powers(const Arguments& x, int line, Real* to) {
    constexpr int kCount = kStrip / Wide::kWidth;
    const auto doubles = [&](Operand from, int n) {
      return to_doubles(read<Real, Wide::kWidth>(from, line, n * Wide::kWidth));
    };
    Doubles squares[kCount];
    Doubles products[kCount];
    Longs exponents[kCount];
    Longs bits{};
    Longs signs{};
    HEEDFUL_UNROLLED for (int n = 0; n < kCount; ++n) {
      const Doubles size = WideMath::abs(doubles(x.b, n));
      squares[n] = doubles(x.a, n);
      products[n] = Wide::splat(1);
      exponents[n] = from_doubles<int64_t>(size <= kMostSquared ? size : Doubles{});
      bits |= exponents[n];
      signs |= doubles(x.b, n) < 0;
    }
    for (int64_t bit = 1; !Wide::all(bits < bit); bit *= 2) {
      HEEDFUL_UNROLLED for (int n = 0; n < kCount; ++n) {
        products[n] *= (exponents[n] & bit) == 0 ? Wide::splat(1) : squares[n];
        squares[n] *= squares[n];
      }
    }
    const bool divides = !Wide::all(signs == 0);
    HEEDFUL_UNROLLED for (int n = 0; n < kCount; ++n) {
      if (divides) products[n] = doubles(x.b, n) < 0 ? 1 / products[n] : products[n];
      Isa::store(to + n * Wide::kWidth, from_doubles<Real>(products[n]));
    }
  }

  // A floor or a comparison would show the least error in 10^-2 or 9^1.5. So a whole exponent is worked out
  // in doubles, and a result that is nearly whole by the C library.
  //
  // Each stage takes several lines, since the processor cannot overlap formulas as long as the whole.
  static bool power(const Arguments& given) {
    constexpr int kLines = 8;
    const Arguments x = given;
    const auto off_whole = [](Vec z) { return Math::abs(z - Math::round(z)); };
    // The sum is NaN if either is infinite.
    const auto is_usual = [&](Vec a, Vec b) { return off_whole(b) + a * 0 > 0; };
    const auto is_whole = [](Vec b) {
      constexpr Real kRounder = 0x1p23;
      const Vec size = Math::abs(b);
      return (size + kRounder - kRounder == size) & (size <= kMostSquared);
    };
    for (int first = 0; first < x.lines; first += kLines) {
      const int lines = lesser(kLines, x.lines - first);
      typename Math::Exponent exponents[kLines * kStrip / Isa::kWidth];
      Real wholes[kLines * kStrip];
      const auto stage = [&](auto step) __attribute__((always_inline)) {
        for (int line = 0; line < lines; ++line) {
          for (int lane = 0; lane < kStrip; lane += Isa::kWidth) {
            const int at = line * kStrip + lane;
            step(read<Real, Isa::kWidth>(x.a, first + line, lane),
                 read<Real, Isa::kWidth>(x.b, first + line, lane), exponents[at / Isa::kWidth], wholes + at,
                 x.result.line<Real>(first + line) + lane);
          }
        }
      };
      decltype(is_whole(Vec{})) whole_counts{};  // negated
      stage([&](Vec, Vec b, auto&, auto...) { whole_counts += is_whole(b); });
      const bool has_whole = !Isa::all(whole_counts == 0);
      const bool all_whole = Isa::all(whole_counts == -lines * kStrip / Isa::kWidth);
      for (int line = 0; has_whole && line < lines; ++line)
        whole_powers(x, first + line, all_whole ? x.result.line<Real>(first + line) : wholes + line * kStrip);
      if (all_whole) continue;
      stage([](Vec a, Vec b, auto& exponent, auto...) { exponent = Math::exponent_of_power(a, b); });
      stage([](Vec, Vec, auto& exponent, auto...) { exponent.rounded = exponent.power_of_two(); });
      stage([&](Vec a, Vec b, auto& exponent, const Real* whole, Real* to) {
        Vec result = exponent.rounded;
        auto is_served = is_usual(a, b) & ~(off_whole(result) < result * 1e-5F);
        if (has_whole) {
          result = is_whole(b) ? Isa::load(whole) : result;
          is_served |= is_whole(b);
        }
        Isa::store(to, or_one_by_one<Isa>(result, is_served, a, b,
                                          [](Real p, Real q) { return __builtin_powf(p, q); }));
      });
    }
    return false;
  }

  template <class T>
  static bool position(const Arguments& given) {
    constexpr int kLanes = sizeof(Vec) / sizeof(T);
    using Positions = typename VectorOf<int32_t, kLanes>::Type;
    const Arguments x = given;
    const auto size = read<T, kLanes>(x.b, 0, 0);
    const auto zero = size ^ size;  // NOLINT(misc-redundant-expression)
    auto moved = zero;
    for (int line = 0; line < x.lines; ++line) {
      for (int lane = 0; lane < kStrip; lane += kLanes) {
        const auto index = read<T, kLanes>(x.a, line, lane);
        const auto wrapped = index + (index < 0 ? size : zero);
        const auto inside = wrapped < 0 ? zero : (wrapped < size ? wrapped : size - 1);
        moved |= inside ^ wrapped;
        Isa::store(x.result.data + line * x.result.pitch + lane * sizeof(int32_t),
                   __builtin_convertvector(inside, Positions));
      }
    }
    T any = 0;
    for (int lane = 0; lane < kLanes; ++lane) any |= moved[lane];
    return any != 0;
  }
};

}  // namespace heedful::cpu
