#include "harness/check.h"

#include <algorithm>
#include <iomanip>
#include <set>

#include "harness/number.h"
#include "harness/reference.h"
#include "harness/run.h"

namespace harness {
namespace {

struct Errors {
  double largest = 0;
  double norm = 0;
};

// Over the finite elements; the others are judged one by one. Without `values`, the size of `exact` itself.
Errors errors_of(const Array* values, const Array& exact) {
  Errors errors;
  for (size_t i = 0; i < exact.values.size(); ++i) {
    const double error = std::abs((values != nullptr ? values->values[i] : 0) - exact.values[i]);
    if (!std::isfinite(error)) continue;
    errors.largest = std::max(errors.largest, error);
    errors.norm += error * error;
  }
  errors.norm = std::sqrt(errors.norm);
  return errors;
}

// An element may be off by absolute + relative * max(1, its exact size).
struct Allowance {
  double absolute = 0;
  double relative = 0;
};

// Such as "0-63,128".
std::string as_ranges(const std::set<int64_t>& indices) {
  constexpr int kMostRanges = 12;
  std::string ranges;
  int count = 0;
  for (const int64_t index : indices) {
    const bool begins = !indices.contains(index - 1);
    if (begins && ++count > kMostRanges) return text(ranges, ",...,", *indices.rbegin());
    if (begins) ranges += text(count > 1 ? "," : "", index);
    if (!begins && !indices.contains(index + 1)) ranges += text("-", index);
  }
  return ranges;
}

// Where the wrong elements lie; empty if there is none.
std::string wrong_elements(const Array& got, const Expected& expected, Allowance allowed) {
  constexpr size_t kMostShown = 6;
  constexpr std::array kAxisNames = {"outer", "batch", "head", "row", "column"};
  std::vector<size_t> wrong;
  for (size_t i = 0; i < got.values.size(); ++i) {
    const double value = got.values[i];
    const double exact = expected.array.values[i];
    const bool close =
        expected.computed[i] && std::isfinite(exact) &&
        std::abs(value - exact) <= allowed.absolute + allowed.relative * std::max(1.0, std::abs(exact));
    if (!close && value != exact && !(std::isnan(value) && std::isnan(exact))) wrong.push_back(i);
  }
  if (wrong.empty()) return "";

  std::string report = text("    ", wrong.size(), " of ", got.values.size(), " wrong, ",
                            std::ranges::count_if(wrong, [&](size_t i) { return std::isnan(got.values[i]); }),
                            " of them NaN (as is what is never written), at");
  for (const AxisIndex axis : got.axes) {
    std::set<int64_t> indices;
    for (const size_t i : wrong) indices.insert(got.index_of(i)[axis]);
    report += text(" ", kAxisNames[axis], " ", as_ranges(indices), ";");
  }
  report.back() = '\n';
  const size_t shown = std::min(wrong.size(), kMostShown);
  for (size_t n = 0; n < shown; ++n) {
    const size_t i = wrong[n * wrong.size() / shown];
    report += "     ";
    for (const AxisIndex axis : got.axes) report += text(" ", kAxisNames[axis], "=", got.index_of(i)[axis]);
    report += text(": ", std::setprecision(8), got.values[i], ", not ",
                   expected.computed[i] ? "" : "exactly ", expected.array.values[i], "\n");
  }
  return report;
}

class Judge {
 public:
  Judge(const Inputs& inputs, const Arrays& results)
      : results_(results),
        precision_(precision_of(inputs.test)),
        weighs_in_fp8_(inputs.test.may_weigh_in_fp8()),
        exact_(reference(inputs)) {
    if (precision_ != HEEDFUL_FLOAT64) plain_ = reference(inputs, precision_);
  }

  // Appends to the report, and returns whether the result is right.
  bool accepts(const std::string& name, std::string& report) const {
    if (name == "lse_residual") return accepts_residual(report);
    const Array& got = results_.at(name);
    const Expected& exact = exact_.at(name);
    const Errors size = errors_of(nullptr, exact.array);
    const Errors ours = errors_of(&got, exact.array);
    const Errors plain = plain_.empty() ? Errors{} : errors_of(&plain_.at(name).array, exact.array);
    const bool is_short = bytes_of(precision_) == 2;
    const bool all_fp64 = got.dtype == HEEDFUL_FLOAT64 && results_.at("out").dtype == HEEDFUL_FLOAT64;
    const double relative = all_fp64 ? 1e-12 : 1e-5;

    Allowance allowed;
    if (lists("lse,max_logits", name)) {
      allowed = {3 * plain.largest, is_short ? epsilon_of(precision_) / 4 : relative};
    } else if (is_short) {
      allowed.absolute = 3 * plain.largest + 2 * epsilon_of(precision_) * std::max(1.0, size.largest);
      // At huge logits, rounding the scaled keys to 16 bits alone costs more than this bound.
      constexpr double kFp8Bound = 0.04;
      if (weighs_in_fp8_ && ours.norm > std::max(kFp8Bound * size.norm, plain.norm)) allowed.absolute = 0;
      // A few long sums leave too much to the plain formula's luck.
      if (!exact.energies.empty())
        allowed.absolute += epsilon_of(precision_) * std::sqrt(std::ranges::max(exact.energies));
    } else {
      // On unit inputs the plain formula's error is under a tenth of the bound. It counts only where the
      // logits are so large that fp32 cannot hold them.
      const double most = std::max(relative * std::max(size.norm, std::sqrt(exact.energy)), 3 * plain.norm);
      allowed.absolute = ours.norm <= most ? most : most / std::sqrt(got.values.size());
    }
    const std::string wrong = wrong_elements(got, exact, allowed);
    const double norm = size.norm > 0 ? size.norm : 1;
    report += text("  ", std::left, std::setw(7), name, " ", wrong.empty() ? "ok   " : "WRONG",
                   std::setprecision(3), " largest error ", ours.largest, " (plain ", plain.largest,
                   ", allowed ", allowed.absolute + allowed.relative, "), relative L2 ", ours.norm / norm,
                   " (plain ", plain.norm / norm, ")\n", wrong);
    return wrong.empty();
  }

 private:
  // TF32 has the digits of fp16, and fp8 queries are widened to bf16.
  static heedful_dtype precision_of(const Case& test) {
    if (test.fp8_q != 0) return HEEDFUL_BFLOAT16;
    return test.tf32 != 0 && test.dtype == "fp32" && test.on_gpu() ? HEEDFUL_FLOAT16
                                                                   : dtype_named(test.dtype);
  }

  // It is no more than what lse can lose in rounding. The gradients show whether it is that.
  bool accepts_residual(std::string& report) const {
    Expected zeros = exact_.at("lse");
    Array relative = results_.at("lse_residual");
    for (size_t i = 0; i < relative.values.size(); ++i) {
      const double lse = zeros.array.values[i];
      if (std::isfinite(lse)) relative.values[i] /= std::max(std::abs(lse), 16.0);
      if (std::isnan(lse)) relative.values[i] = 0;
      zeros.array.values[i] = 0;
    }
    const std::string wrong = wrong_elements(relative, zeros, {8 * epsilon_of(relative.dtype), 0});
    if (!wrong.empty()) report += "  lse_residual / lse WRONG\n" + wrong;
    return wrong.empty();
  }

  const Arrays& results_;
  heedful_dtype precision_;
  bool weighs_in_fp8_;
  std::map<std::string, Expected> exact_, plain_;
};

void check_repeats(const Inputs& inputs, Verdict& verdict) {
  const Case& test = inputs.test;
  for (int64_t repeat = 1; repeat <= test.repeats && verdict.outcome == Outcome::kPassed; ++repeat) {
    for (const auto& [name, array] : results_of(inputs)) {
      const bool promised = !name.starts_with("d_") || !test.on_gpu() || test.deterministic != 0;
      const Array& first = verdict.results.at(name);
      if (!promised || same_values(array, first)) continue;
      verdict.outcome = Outcome::kFailed;
      verdict.report += text("  ", name, " differs in repeat ", repeat, "\n",
                             wrong_elements(array, {first, std::vector<bool>(first.values.size())}, {}));
    }
  }
}

}  // namespace

double distance(const Array& a, const Array& b) {
  double sum = 0;
  for (size_t i = 0; i < a.values.size(); ++i) sum += std::pow(a.values[i] - b.values[i], 2);
  return std::sqrt(sum);
}

bool same_values(const Array& a, const Array& b) {
  return std::ranges::equal(a.values, b.values, [](double x, double y) {
    return std::bit_cast<uint64_t>(x) == std::bit_cast<uint64_t>(y) || (std::isnan(x) && std::isnan(y));
  });
}

Verdict judge(const Inputs& inputs, Arrays results) {
  Verdict verdict{Outcome::kPassed, "", std::move(results)};
  const Judge judge(inputs, verdict.results);
  for (const bool gradients : {false, true}) {
    for (const auto& [name, array] : verdict.results) {
      if (name.starts_with("d_") != gradients) continue;
      if (!judge.accepts(name, verdict.report)) verdict.outcome = Outcome::kFailed;
    }
  }
  return verdict;
}

Verdict check(const Inputs& inputs) {
  try {
    Verdict verdict = judge(inputs, results_of(inputs));
    check_repeats(inputs, verdict);
    return verdict;
  } catch (const CallFailed& error) {
    return {error.status == HEEDFUL_UNSUPPORTED ? Outcome::kDeclined : Outcome::kFailed,
            text("  ", error.what(), "\n"),
            {}};
  } catch (const std::runtime_error& error) {
    return {Outcome::kFailed, text("  ", error.what(), "\n"), {}};
  }
}

}  // namespace harness
