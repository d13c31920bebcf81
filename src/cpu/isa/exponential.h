// exp, log and tanh of vectors.
#pragma once

#include <limits>
#include <numbers>

#include "cpu/isa/vectors.h"

namespace heedful::cpu {

struct Polynomial {
  static constexpr int kTerms = 16;
  double coefficients[kTerms];
};

// (2^f - 1) / f for |f| <= 1/2: its Taylor series, with each excess term replaced by the lower ones of a
// Chebyshev polynomial. That is within a few percent of the best fit.
constexpr Polynomial fit_exp2(int degree) {
  constexpr int kTerms = Polynomial::kTerms;
  double chebyshev[kTerms][kTerms] = {{1}, {0, 2}};  // of 2f
  for (int n = 2; n < kTerms; ++n) {
    for (int i = 0; i <= n; ++i) {
      chebyshev[n][i] = (i > 0 ? 4 * chebyshev[n - 1][i - 1] : 0) - chebyshev[n - 2][i];
    }
  }
  Polynomial fit{{std::numbers::ln2}};
  for (int i = 1; i < kTerms; ++i)
    fit.coefficients[i] = fit.coefficients[i - 1] * std::numbers::ln2 / (i + 1);
  for (int n = kTerms - 1; n > degree; --n) {
    const double share = fit.coefficients[n] / chebyshev[n][n];
    for (int i = 0; i <= n; ++i) fit.coefficients[i] -= share * chebyshev[n][i];
  }
  return fit;
}

enum class Base : bool { kE, kTwo };

template <class Isa>
class Exponential {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  // In place, of kSign * x <= 0. Exactly 1 at 0, and exactly 0 where it would underflow. The chain of
  // operations is long, so several vectors take each step together.
  template <int kSign = 1, int kCount>
  static HEEDFUL_FORCE_INLINE void exp(Vec (&x)[kCount]) {
    const Parts<kDegree, kCount> parts(x, Count<kSign>{});
    HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] = parts.fraction[i] * parts.quotient[i] + 1;
    HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] *= parts.power[i];
  }

  static HEEDFUL_FORCE_INLINE Vec exp(Vec x) {
    Vec one[] = {x};
    exp(one);
    return one[0];
  }

  // exp(-x) in place, for x >= 0, with the same exact ends. Weights that will be rounded to bf16 take a
  // shorter way, whose rounding of x * log2(e) would show in fp32.
  template <int kCount>
  static HEEDFUL_FORCE_INLINE void decay(Vec (&x)[kCount]) {
    if constexpr (Isa::kPerWord == 2) {
      // 2^f for f from 0 to 1: of the fits that meet both ends, that with the least relative error, 3.4e-6.
      constexpr Real kTerms[] = {1, 0.693032146F, 0.241379768F, 0.0520323701F, 0.0135557465F};
      Vec fraction[kCount], power[kCount];
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] *= -std::numbers::log2e_v<Real>;
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
        fraction[i] = Isa::above_floor(x[i]);
        power[i] = Isa::splat(kTerms[4]);
      }
      HEEDFUL_UNROLLED for (int term = 3; term >= 0; --term) {
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) power[i] = power[i] * fraction[i] + kTerms[term];
      }
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] = Isa::times_power(power[i], x[i]);
    } else {
      exp<-1>(x);
    }
  }

  static HEEDFUL_FORCE_INLINE Vec decay(Vec x) {
    Vec one[] = {x};
    decay(one);
    return one[0];
  }

  // Of a positive, normal x: x = 2^power * (1 + f), where 1 + f is within a factor of sqrt(2) of 1, and
  // log(1 + f) = f - excess.
  struct Logarithm {
    Vec power, f, excess;

    HEEDFUL_FORCE_INLINE explicit Logarithm(Vec x) {
      using Bits = typename Isa::Bits;
      constexpr auto kUnits = static_cast<Real>(int64_t{1} << kMantissaBits);  // its lowest bit counts 1
      constexpr int kTerms = sizeof(Real) == 8 ? 10 : 4;

      const Bits one = Isa::bits(Isa::splat(1));
      const Bits biased =
          (Isa::bits(x) + one - Isa::bits(Isa::splat(std::numbers::sqrt2_v<Real> / 2))) >> kMantissaBits;
      power = Isa::from_bits(biased | Isa::bits(Isa::splat(kUnits))) - (kUnits + kBias);
      f = Isa::from_bits(Isa::bits(x) + one - (biased << kMantissaBits)) - 1;
      // log(1 + f) = 2 atanh(s) = 2s + s * rest, and 2s = f - s * f.
      const Vec s = f / (f + 2);
      Vec rest{};
      HEEDFUL_UNROLLED for (int n = kTerms; n > 0; --n) rest =
          (rest + Real{2} / static_cast<Real>(2 * n + 1)) * (s * s);
      excess = s * (f - rest);
    }

    // Within an ulp, and exactly 0 at 1.
    HEEDFUL_FORCE_INLINE Vec natural() const {
      constexpr double kLn2High = 0x1.62e4p-1;  // short, so its multiples are exact
      constexpr double kLn2Low = 0x1.7f7d1cf79abcap-20;
      return power * static_cast<Real>(kLn2High) + (f - (excess - power * static_cast<Real>(kLn2Low)));
    }
    HEEDFUL_FORCE_INLINE Vec binary_fraction() const { return (f - excess) * std::numbers::log2e_v<Real>; }
    HEEDFUL_FORCE_INLINE Vec binary() const { return power + binary_fraction(); }
  };

  // For a positive, normal x, or NaN.
  static HEEDFUL_FORCE_INLINE Vec log(Vec x) { return x > 0 ? Logarithm(x).natural() : x; }

  // base^x = power * (1 + rest), with a small relative error in `rest` too. x must not exceed the first
  // argument at which the power is infinite.
  struct Powers {
    Vec power, rest;

    HEEDFUL_FORCE_INLINE Vec value() const { return (rest + 1) * power; }
    HEEDFUL_FORCE_INLINE Vec less_one() const { return rest * power + (power - 1); }
  };

  template <Base kBase>
  static HEEDFUL_FORCE_INLINE Powers powers(Vec x) {
    const Parts<kDegree + 1, 1, kBase> parts({x}, Count<1>{});
    return {parts.power[0], parts.fraction[0] * parts.quotient[0]};
  }

  // With a small relative error near 0 too, since a large cap magnifies it.
  static HEEDFUL_FORCE_INLINE Vec tanh(Vec x) {
    const Vec expm1 = powers<Base::kE>(Isa::min(x, -x) * 2).less_one();
    const Vec negative = expm1 / (expm1 + 2);
    return x < 0 ? negative : -negative;
  }

 private:
  static constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
  static constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
  // Relative errors of exp: 1e-15, 2e-7 and, for weights that will be rounded to bf16, 6e-6.
  static constexpr int kDegree = sizeof(Real) == 8 ? 10 : 5 - Isa::kPerWord;

  // base^(kSign * x) = power * (1 + fraction * quotient)
  template <int kFitDegree, int kCount, Base kBase = Base::kE>
  struct Parts {
    Vec power[kCount], fraction[kCount], quotient[kCount];

    template <int kSign>
    HEEDFUL_FORCE_INLINE Parts(const Vec (&x)[kCount], Count<kSign> /*sign*/) {
      // Adding this rounds to an integer, and leaves it, biased, in the lowest bits.
      constexpr auto kRounder = static_cast<Real>((int64_t{3} << (kMantissaBits - 1)) + kBias);
      // This makes the power's bits all zero.
      constexpr Real kLowest = -kBias * (kBase == Base::kE ? std::numbers::ln2_v<Real> : 1);
      constexpr Real kLog2 = kSign * (kBase == Base::kE ? std::numbers::log2e_v<Real> : 1);
      constexpr Polynomial kFit = fit_exp2(kFitDegree);

      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
        fraction[i] = kSign > 0 ? Isa::max(Isa::splat(kLowest), x[i]) : Isa::min(Isa::splat(-kLowest), x[i]);
      }
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) power[i] = fraction[i] * kLog2 + kRounder;
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
        fraction[i] = fraction[i] * kLog2 - (power[i] - kRounder);
        power[i] = Isa::from_bits(Isa::bits(power[i]) << kMantissaBits);
        quotient[i] = Isa::splat(static_cast<Real>(kFit.coefficients[kFitDegree]));
      }
      HEEDFUL_UNROLLED for (int term = kFitDegree - 1; term >= 0; --term) {
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
          quotient[i] = quotient[i] * fraction[i] + static_cast<Real>(kFit.coefficients[term]);
        }
      }
    }
  };
};

}  // namespace heedful::cpu
