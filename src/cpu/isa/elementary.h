// The elementary functions of users' programs, on vectors and for any argument.
#pragma once

#include "cpu/isa/exponential.h"

namespace heedful::cpu {

template <class Isa>
class Elementary {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static HEEDFUL_FORCE_INLINE Vec abs(Vec x) { return Isa::from_bits(Isa::bits(x) << 1 >> 1); }

  // Half to even.
  static HEEDFUL_FORCE_INLINE Vec round(Vec x) {
    constexpr Real kWhole = 1 / Limits::epsilon();  // from here on there is no fraction
    return abs(x) < kWhole ? signed_like(x, (abs(x) + kWhole) - kWhole) : x;
  }

  static HEEDFUL_FORCE_INLINE Vec floor(Vec x) { return round(x) > x ? round(x) - 1 : round(x); }

  static HEEDFUL_FORCE_INLINE Vec sqrt(Vec x) {
    Real lanes[Isa::kWidth];
    Isa::store(lanes, x);
#pragma omp simd
    for (int i = 0; i < Isa::kWidth; ++i)
      lanes[i] = sizeof(Real) == 4 ? __builtin_sqrtf(lanes[i]) : __builtin_sqrt(lanes[i]);
    return Isa::load(lanes);
  }

  // The relative error of this and of expm1 grows with x, by an ulp for every 4, or faster without FMA.
  static HEEDFUL_FORCE_INLINE Vec exp(Vec x) { return powers_of_e(x).value(); }

  // ---- For fp32, within 4 ulps

  static HEEDFUL_FORCE_INLINE Vec expm1(Vec x) { return powers_of_e(x).less_one(); }

  // Exact at whole numbers.
  static HEEDFUL_FORCE_INLINE Vec exp2(Vec x) {
    constexpr Real kOverflow = Limits::max_exponent;
    return powers<Base::kTwo>(x >= kOverflow ? Isa::splat(kOverflow + 0.25F) : x).value();
  }

  static HEEDFUL_FORCE_INLINE Vec log(Vec x) { return with_ends(x, logarithm_of(x).natural()); }

  // Exact at the powers of two.
  static HEEDFUL_FORCE_INLINE Vec log2(Vec x) { return with_ends(x, logarithm_of(x).binary()); }

  // Exact at the powers of ten.
  static HEEDFUL_FORCE_INLINE Vec log10(Vec x) {
    constexpr Real kHigh = 0x1.344p-2F;  // of log10(2): short, so its multiples are exact
    constexpr Real kLow = 0x1.3509f8p-18F;
    const auto [power, f, excess] = logarithm_of(x);
    return with_ends(x, power * kHigh + (power * kLow + (f - excess) * std::numbers::log10e_v<Real>));
  }

  static HEEDFUL_FORCE_INLINE Vec log1p(Vec x) {
    const Vec sum = x + 1;
    typename Exponential<Isa>::Logarithm logarithm(sum);
    logarithm.excess -= (x - (sum - 1)) / sum;  // what the sum has lost
    return with_ends(sum, logarithm.natural());
  }

  static HEEDFUL_FORCE_INLINE Vec atan(Vec x) {
    // (atan(t) / t - 1) / t^2 in t^2, for t up to 1: the fit of least relative error in atan, 1.7e-8.
    constexpr Real kTerms[] = {-0.333331525F,  0.199937731F,  -0.142110556F,  0.106660046F,
                               -0.0755221471F, 0.0432118624F, -0.0163679291F, 0.00292069255F};
    const Vec t = Isa::min(1 / abs(x), abs(x));
    const Vec angle = t + t * (t * t) * polynomial(kTerms, t * t);
    return signed_like(x, abs(x) > 1 ? std::numbers::pi_v<Real> / 2 - angle : angle);
  }

  static HEEDFUL_FORCE_INLINE Vec erf(Vec x) {
    // log2(erfc(t)) / t, up to 4, where erf rounds to 1: the fit of least relative error in erf, 3.5e-8.
    constexpr Real kTerms[] = {-1.62790704F,     -0.918443441F,   -0.148329824F,   0.0278753154F,
                               -0.000296747603F, -0.00180591515F, 0.000549676828F, -5.87303257e-05F};
    const Vec t = Isa::min(Isa::splat(4), abs(x));
    const auto erfc = Exponential<Isa>::template powers<Base::kTwo>(t * polynomial(kTerms, t));
    return signed_like(x, abs(erfc.less_one()));
  }

  struct Exponent {
    Vec rounded, lost;

    HEEDFUL_FORCE_INLINE Vec power_of_two() const {
      return exp2(rounded) * (abs(lost) < 1 ? lost * std::numbers::ln2_v<Real> + 1 : Isa::splat(1));
    }
  };

  // log2(x^y), for a finite x and a y that is not whole. The power's error grows with y, by an ulp for
  // every 2.
  static HEEDFUL_FORCE_INLINE Exponent exponent_of_power(Vec x, Vec y) {
    const auto logarithm = logarithm_of(x);
    const Vec exponent = Isa::in_register(y * with_ends(x, logarithm.binary()));
    return {exponent, (y * logarithm.power - exponent) + y * logarithm.binary_fraction()};
  }

  // ---- In fp64, for arguments up to 2^45 and results in fp32

  template <bool kCosine>
  static HEEDFUL_FORCE_INLINE Vec sine(Vec x) {
    constexpr Real kHigh = 0x1.45f306dp-2;  // of 1 / pi: so short that its products are exact
    constexpr Real kLow = 0x1.9391054a7f09dp-31;
    constexpr Real kPhase = kCosine ? 0.5 : 0;
    constexpr Real kRounder = 0x1.8p52;  // adding it leaves the nearest integer in the lowest bits
    // sin(pi r) / r in r^2, for |r| up to 1/2: the fit of least relative error, 2.1e-11.
    constexpr Real kTerms[] = {3.141592653523221,   -5.167712762081887,  2.5501632390749895,
                               -0.5992513145944738, 0.08204640085701456, -0.007022027615271164};
    const Vec half_turns = (x * std::numbers::inv_pi_v<Real> + kPhase) + kRounder;
    const Vec r = (x * kHigh - (half_turns - kRounder - kPhase)) + x * kLow;
    return Isa::from_bits(Isa::bits(r * polynomial(kTerms, r * r)) ^ Isa::bits(half_turns) << 63);
  }

 private:
  using Limits = std::numeric_limits<Real>;
  static constexpr Real kNan = Limits::quiet_NaN();

  static HEEDFUL_FORCE_INLINE Vec signed_like(Vec x, Vec size) {
    return Isa::from_bits(Isa::bits(size) | (Isa::bits(x) ^ Isa::bits(abs(x))));
  }

  template <int kCount>
  static HEEDFUL_FORCE_INLINE Vec polynomial(const Real (&terms)[kCount], Vec x) {
    Vec sum = Isa::splat(terms[kCount - 1]);
    HEEDFUL_UNROLLED for (int n = kCount - 2; n >= 0; --n) sum = sum * x + terms[n];
    return sum;
  }

  // The first power of two that is infinite may have a factor below 1, so the largest number stands in for
  // it.
  template <Base kBase>
  static HEEDFUL_FORCE_INLINE auto powers(Vec x) {
    constexpr Real kLargest = Limits::max();
    auto parts = Exponential<Isa>::template powers<kBase>(x);
    parts.power = Isa::min(parts.power, Isa::splat(kLargest));
    return parts;
  }

  static HEEDFUL_FORCE_INLINE auto powers_of_e(Vec x) {
    constexpr Real kOverflow = sizeof(Real) == 8 ? 710 : 89;
    return powers<Base::kE>(Isa::min(Isa::splat(kOverflow), x));
  }

  // Of subnormal numbers too.
  static HEEDFUL_FORCE_INLINE auto logarithm_of(Vec x) {
    constexpr Real kLeastNormal = Limits::min();
    constexpr int kShift = Limits::digits;
    typename Exponential<Isa>::Logarithm logarithm(x < kLeastNormal ? x * (int64_t{1} << kShift) : x);
    logarithm.power -= x < kLeastNormal ? Isa::splat(kShift) : Vec{};
    return logarithm;
  }

  static HEEDFUL_FORCE_INLINE Vec with_ends(Vec x, Vec logarithm) {
    constexpr Real kInfinite = Limits::infinity();
    return x > 0 ? (x < kInfinite ? logarithm : x) : (x == 0 ? Isa::splat(-kInfinite) : Isa::splat(kNan));
  }
};

}  // namespace heedful::cpu
