// The interpreter of users' functions: its check of indices, and the order of its sums.
#include "harness/functions.h"

#include <gtest/gtest.h>

#include <functional>

#include "harness/check.h"
#include "harness/run.h"

namespace harness {
namespace {

constexpr const char* kTiled = "T=40 ";
constexpr const char* kDecoded = "T=3 backward=0 omit=lse_residual ";

// The function sees its indices, the score, and a tensor of ones.
struct Arguments : Indices {
  Term score, table;
};
using Body = std::function<Term(const Arguments&)>;

Verdict check_with(const std::string& words, Steps Inputs::* which, const std::vector<int64_t>& sizes,
                   const Body& body) {
  Inputs inputs = make_inputs(parse_case("dtype=fp32 H=2 S=200 " + words));
  const int64_t number = capture(inputs, HEEDFUL_FLOAT32, sizes);
  std::ranges::fill(inputs.arrays[captured_name(number)].values, 1);
  Steps& steps = inputs.*which;
  body({Indices(steps),
        {steps, {which == &Inputs::score_mod ? HEEDFUL_OP_SCORE : HEEDFUL_OP_KEY, 0, 0, 0}},
        {steps, {HEEDFUL_OP_TENSOR, number, 0, 0}}});
  return check(inputs);
}

TEST(StrayIndices, AreNamedWithTheirPlace) {
  for (const char* words : {kTiled, kDecoded}) {
    EXPECT_EQ(
        check_with(words, &Inputs::score_mod, {2, 150},
                   [](const Arguments& x) { return x.score + x.table[x.h][x.k]; })
            .report,
        "  score_mod has an index out of range on axis 1 of a captured tensor of shape (2, 150), at b = 0, "
        "h = 0, q_idx = 0, kv_idx = 150\n");
    EXPECT_EQ(
        check_with(words, &Inputs::mask_mod, {1}, [](const Arguments& x) { return x.table[0 - x.q] < 0.0; })
            .report,
        "  mask_mod has an index out of range on axis 0 of a captured tensor of shape (1), at b = 0, h = 0, "
        "q_idx = 2, kv_idx = 0\n");
  }
}

TEST(StrayIndices, CountOnlyIfTheResultTakesThemAndTheScoreIsSeen) {
  struct Row {
    const char* words;
    Steps Inputs::* which;
    Body body;
    bool is_refused;
  };
  const auto by_key = [](const Arguments& x) { return x.score * x.table[x.k]; };
  const auto by_distance = [](const Arguments& x) { return x.score * x.table[x.k - x.q]; };
  const auto shown = [](const Arguments& x) { return 0.0 < x.table[x.k]; };
  const auto by_score = [](int64_t spread) {
    return [=](const Arguments& x) { return x.table[apply(HEEDFUL_OP_TO_INTEGER, x.score * spread)] * 0.5; };
  };
  const Row rows[] = {
      {"kv_lengths=100", &Inputs::score_mod, by_key, false},
      {"kv_lengths=101", &Inputs::score_mod, by_key, true},
      {"diagonal=0 right=99", &Inputs::score_mod, by_distance, false},
      {"diagonal=0 right=100", &Inputs::score_mod, by_distance, true},
      {"mask_mod=window", &Inputs::score_mod, by_distance, false},
      {"mask_mod=dilated", &Inputs::score_mod, by_distance, true},
      {"", &Inputs::score_mod, [&](const Arguments& x) { return where(x.k < 100, by_key(x), 0.0); }, false},
      {"", &Inputs::score_mod, [&](const Arguments& x) { return where(x.k < 101, by_key(x), 0.0); }, true},
      {"", &Inputs::score_mod, by_score(2), false},
      {"", &Inputs::score_mod, by_score(100), true},
      {"diagonal=0 causal=1", &Inputs::mask_mod, shown, false},
      {"", &Inputs::mask_mod, [&](const Arguments& x) { return shown(x) & (x.k < 100); }, false},
      {"", &Inputs::mask_mod, [&](const Arguments& x) { return (99 < x.k) | shown(x); }, false},
      {"", &Inputs::mask_mod, [&](const Arguments& x) { return (100 < x.k) | shown(x); }, true},
      {"", &Inputs::mask_mod, [&](const Arguments& x) { return shown(x) | shown(x); }, true},
  };
  for (const Row& row : rows) {
    for (const char* words : {kTiled, kDecoded}) {
      const Verdict verdict = check_with(text(words, row.words), row.which, {100}, row.body);
      SCOPED_TRACE(text("row ", &row - rows, " with ", words, "\n", verdict.report));
      EXPECT_EQ(verdict.outcome == Outcome::kFailed, row.is_refused);
      EXPECT_EQ(verdict.report.find("out of range") != std::string::npos, row.is_refused);
    }
  }
}

// Its gradient has too many elements for a copy, and no index of its own.
TEST(CapturedGradients, OfALargeFlatTensorHaveOneOrder) {
  const auto gradient = [](int threads) {
    const Verdict verdict =
        check_with(text("T=300 D=16 threads=", threads), &Inputs::score_mod, {1 << 20 | 1},
                   [](const Arguments& x) { return x.score * x.table[(x.q + x.k) * 2000]; });
    EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
    return verdict.results.at("d_captured0");
  };
  EXPECT_TRUE(same_values(gradient(1), gradient(3)));
}

}  // namespace
}  // namespace harness
