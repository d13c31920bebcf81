// exp and tanh of vectors.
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

template <class Isa>
class Exponential {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  // For x <= 0. Exactly 1 at 0. Tiny results become 0, which keeps subnormals out of the products.
  static HEEDFUL_FORCE_INLINE Vec exp(Vec x) {
    const Parts parts = split<kDegree>(x);
    return x < kLowest ? Vec{} : (parts.fraction * parts.quotient + 1) * parts.power;
  }

  // With a small relative error near 0 too, since a large cap magnifies it.
  static HEEDFUL_FORCE_INLINE Vec tanh(Vec x) {
    const Parts parts = split<kDegree + 1>(Isa::max(Isa::splat(kLowest), Isa::min(x, -x) * 2));
    const Vec expm1 = parts.fraction * parts.quotient * parts.power + (parts.power - 1);
    const Vec negative = expm1 / (expm1 + 2);
    return x < 0 ? negative : -negative;
  }

 private:
  static constexpr bool kDouble = sizeof(Real) == 8;
  // Relative errors of exp: 1e-15, 2e-7 and, for weights that will be rounded to bf16, 6e-6.
  static constexpr int kDegree = kDouble ? 10 : 5 - Isa::kPerWord;
  static constexpr Real kLowest = kDouble ? -600 : -70;

  // exp(x) = power * (1 + fraction * quotient)
  struct Parts {
    Vec power, fraction, quotient;
  };

  template <int kFitDegree>
  static HEEDFUL_FORCE_INLINE Parts split(Vec x) {
    constexpr int kMantissaBits = std::numeric_limits<Real>::digits - 1;
    constexpr int kBias = std::numeric_limits<Real>::max_exponent - 1;
    // Adding this rounds to an integer, and leaves it, biased, in the lowest bits.
    constexpr auto kRounder = static_cast<Real>((int64_t{3} << (kMantissaBits - 1)) + kBias);
    constexpr Real kLog2E = std::numbers::log2e_v<Real>;
    constexpr Polynomial kFit = fit_exp2(kFitDegree);

    const Vec rounded = x * kLog2E + kRounder;
    const Vec fraction = x * kLog2E - (rounded - kRounder);
    Vec quotient = Isa::splat(static_cast<Real>(kFit.coefficients[kFitDegree]));
    HEEDFUL_UNROLLED for (int i = kFitDegree - 1; i >= 0; --i) {
      quotient = quotient * fraction + static_cast<Real>(kFit.coefficients[i]);
    }
    const auto exponent = __builtin_bit_cast(typename Isa::Bits, rounded) << kMantissaBits;
    return {__builtin_bit_cast(Vec, exponent), fraction, quotient};
  }
};

}  // namespace heedful::cpu
