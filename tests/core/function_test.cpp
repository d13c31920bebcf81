// Users' functions at the ABI: what is refused and why, and how the C++ face writes them.

#include <algorithm>
#include <cmath>
#include <span>

#include "fixture.h"

namespace {

using E = heedful::Expression;

E steps(std::vector<heedful_step> list) { return E(std::move(list)); }

class Functions : public SmallCall {
 protected:
  Functions() {
    options.score_mod = E::score() + E::captured(0)[E::head()][E::key()];
    options.captured = {tensor({4, 5})};
    gradients.d_captured = {tensor({4, 5})};
  }

  std::vector<float> lse_with(const E& mask) {
    options.mask_mod = mask;
    EXPECT_EQ(forward(), "");
    const auto* lse = static_cast<const float*>(results.lse.data);
    return {lse, lse + 24};
  }

  // For what the C++ face cannot get wrong.
  std::string described(const std::function<void(heedful_problem&)>& spoil) {
    heedful_problem problem = heedful::detail::to_c(q, k, v, options);
    heedful_results shapes = heedful::detail::to_c(heedful::Results());
    spoil(problem);
    return refusal([&] { heedful::detail::check(heedful_describe_results(&problem, &shapes)); });
  }

  // Every element is the same one.
  heedful::Tensor repeated(const std::vector<int64_t>& shape, int64_t stride = 0) {
    return {tensor({1}).data, HEEDFUL_FLOAT32, shape, {}, std::vector(shape.size(), stride)};
  }
};

TEST_F(Functions, TheListOfSteps) {
  EXPECT_EQ(described([](heedful_problem&) {}), "");
  EXPECT_EQ(described([](heedful_problem& p) { p.score_mod.steps = nullptr; }),
            "score_mod has steps, so they must not be NULL");
  EXPECT_PRED2(has, described([](heedful_problem& p) { p.mask_mod.count = -1; }), "mask_mod has -1 steps");
  E& f = options.score_mod;
  EXPECT_REFUSED(forward, f = steps(std::vector<heedful_step>(1025)),
                 "score_mod has 1025 steps, but may have at most 1024");
  EXPECT_REFUSED(forward, f = steps({{-1, 0, 0, 0}}), "step 0 of score_mod has the unknown operation -1");
  EXPECT_REFUSED(forward, f = steps({{}, {HEEDFUL_OP_COUNT, 0, 0, 0}}),
                 "step 1 of score_mod has the unknown");
  EXPECT_REFUSED(forward, f = steps({{}, {HEEDFUL_OP_ADD, 0, 1, 0}}),
                 "step 1 of score_mod, ADD, has the operand 1, which is no earlier step");
  EXPECT_REFUSED(forward, f = steps({{}, {HEEDFUL_OP_EXP, -1, 0, 0}}), "EXP, has the operand -1");
  EXPECT_REFUSED(forward, f = steps({{HEEDFUL_OP_KEY, 1, 0, 0}}), "KEY, must have 0 in unused fields");
  EXPECT_REFUSED(forward, f = steps({{HEEDFUL_OP_REAL, 1, 0, 1}}), "REAL, must have 0 in unused fields");
  EXPECT_REFUSED(forward, f = steps({{HEEDFUL_OP_BOOL, 2, 0, 0}}), "BOOL, is 2, but must be 0 or 1");
}

TEST_F(Functions, Types) {
  E& f = options.score_mod;
  const E table = E::captured(0);
  EXPECT_REFUSED(forward, f = E::captured(1), "TENSOR, names tensor 1, but 1 are captured");
  EXPECT_REFUSED(forward, f = E::captured(-1), "names tensor -1");
  EXPECT_REFUSED(forward, f = table[0], "score_mod gives a tensor with axes left, but must give a value");
  EXPECT_REFUSED(forward, f = exp(table), "EXP, needs a value, but step 0 has axes left");
  EXPECT_REFUSED(forward, f = table[0][0][0], "INDEX, needs a tensor, but step 3 has no axis left");
  EXPECT_REFUSED(forward, f = table[0.5], "INDEX, needs an integer as its index");
  EXPECT_REFUSED(forward, f = table[true], "INDEX, needs an integer as its index");
  EXPECT_REFUSED(forward, f = E::score() & 1, "AND, takes bools and integers, not reals");
  EXPECT_REFUSED(forward, f = E::key() << 1.0, "SHIFT_LEFT, takes bools and integers");
  EXPECT_REFUSED(forward, options.mask_mod = E::score() > 0, "of mask_mod, SCORE, is for score_mod alone");
  EXPECT_REFUSED(forward, options.mask_mod = E::key() % 2, "mask_mod gives a number, but must give a bool");
  EXPECT_THROW(E() + 1, std::invalid_argument);
}

TEST_F(Functions, CapturedTensors) {
  EXPECT_EQ(described([](heedful_problem& p) { p.captured = nullptr; }),
            "captured is NULL, but captured_count is 1");
  EXPECT_PRED2(has, described([](heedful_problem& p) { p.captured_count = -1; }), "capture -1 tensors");
  options.captured.reserve(17);  // so that `first` stays in place
  heedful_tensor& first = options.captured[0];
  EXPECT_REFUSED(forward, options.score_mod = {}, "captured is given, but needs a score_mod or a mask_mod");
  EXPECT_REFUSED(forward, options.captured.resize(17, tensor({})), "17 tensors, but may capture at most 16");
  EXPECT_REFUSED(forward, options.captured.resize(8, tensor({1, 1, 1, 1, 1})), "at most 32 axes together");
  EXPECT_REFUSED(forward, first = {}, "a captured tensor is absent");
  EXPECT_REFUSED(forward, first.rank = 6, "a captured tensor has 6 axes");
  EXPECT_REFUSED(forward, first.dtype = HEEDFUL_FLOAT8_E5M2, "a captured tensor has dtype float8_e5m2");
  EXPECT_REFUSED(forward, first.device_type = HEEDFUL_DEVICE_CUDA, "a captured tensor is on device cuda:0");
  EXPECT_REFUSED(forward, first.sizes[1] = 0, "is empty, so every index is out of its range");
  EXPECT_REFUSED(forward, first = repeated({4, int64_t{1} << 31}), "but sizes must be below 2^31");
  EXPECT_PRED2(has, described([&](heedful_problem& p) { p.q = repeated({2, 3, int64_t{1} << 31, 8}); }),
               "B and H must be below 2^31");
}

TEST_F(Functions, GradientsOfCapturedTensors) {
  const std::vector<int64_t> huge(3, INT32_MAX);
  EXPECT_REFUSED(backward, gradients.d_captured.resize(2), "d_captured has 2 tensors, but 1 are captured");
  EXPECT_REFUSED(backward, options.captured[0].dtype = HEEDFUL_INT32, "its tensor is not floating-point");
  EXPECT_REFUSED(backward, gradients.d_captured[0] = tensor({5, 4}), "one of d_captured has shape (5, 4)");
  EXPECT_REFUSED(backward, gradients.d_captured[0].dtype = HEEDFUL_FLOAT16, "but must be float32");
  EXPECT_REFUSED(backward, gradients.d_captured[0].strides[0] = 6, "d_captured[0] has gaps or another order");
  options.captured.push_back(repeated(huge));
  gradients.d_captured.push_back(repeated(huge, 1));
  EXPECT_PRED2(has, backward(), "their product must be below 2^58");
}

TEST_F(Functions, MaxLogitsAreShapedLikeLseAndNotMerged) {
  EXPECT_REFUSED(forward, results.max_logits = tensor({2, 3, 4}), "max_logits has shape (2, 3, 4)");
  const heedful::Results merged = {.out = tensor({2, 3, 4, 6}), .max_logits = tensor({2, 4, 3})};
  EXPECT_PRED2(has, refusal([&] { heedful::merge({{results.out, results.lse}}, merged); }),
               "max_logits is given");
}

// q and k are 0, so the function alone makes the logits, and with one key for each row they can be read off.
TEST_F(Functions, EachOperatorOfTheCppFace) {
  const E x = E::score() + 0.75;
  const E n = E::key() - 7;
  // clang-format off
  const std::vector<std::pair<E, double>> cases = {
      {n + 2 * n - (-n), -28}, {n / 2, -3.5}, {floor_divide(n, 2), -4}, {n % 4, 1}, {pow(x, 2), 0.5625},
      {minimum(n, x), -7}, {maximum(n, x), 0.75}, {abs(n), 7}, {~n, 6}, {n & 12, 8}, {n | 2, -5}, {n ^ 1, -8},
      {n << 2, -28}, {n >> 1, -4}, {(n < -7) + 2 * (n <= -7) + 4 * (n > -8) + 8 * (n >= 0), 6},
      {(n == -7) + 2 * (n != -7), 1}, {where(n < 0, x, n), 0.75}, {to_integer(-x * 2), -1}, {to_bool(n), 1},
      {to_real(n), -7}, {stop_gradient(x), 0.75}, {floor(-x), -1}, {rint(x * 6), 4},
      {exp(x), std::exp(0.75)}, {exp2(x), std::exp2(0.75)}, {expm1(x), std::expm1(0.75)},
      {log(x), std::log(0.75)}, {log2(x), std::log2(0.75)}, {log1p(x), std::log1p(0.75)},
      {log10(x), std::log10(0.75)},
      {sqrt(x), std::sqrt(0.75)}, {tanh(x), std::tanh(0.75)}, {sin(x), std::sin(0.75)},
      {cos(x), std::cos(0.75)}, {atan(x), std::atan(0.75)}, {erf(x), std::erf(0.75)},
      {100 * E::batch() + 10 * E::head() + E::query(), 132}};
  // clang-format on
  options.mask_mod = E::key() == 0;
  results.max_logits = tensor({2, 4, 3});
  for (const auto& [function, expected] : cases) {
    options.score_mod = function;
    ASSERT_EQ(forward(), "");
    EXPECT_NEAR(static_cast<const float*>(results.max_logits.data)[23], expected, 1e-5);
  }
}

// The table is 0, so each of the 5 keys has a fifth of the weight in each of a head's 6 rows.
TEST_F(Functions, TheCppFaceGivesTheGradientOfACapturedTensor) {
  gradients.d_lse = tensor({2, 4, 3});
  std::fill_n(static_cast<float*>(gradients.d_lse.data), 24, 1);
  ASSERT_EQ(forward(), "");
  ASSERT_EQ(backward(), "");
  for (const float x : std::span(static_cast<const float*>(gradients.d_captured[0].data), 20))
    EXPECT_NEAR(x, 6.0 / 5, 1e-5);
}

// The core makes a window of such masks, but not of the same behind ^. Each set of keys has its own lse.
TEST_F(Functions, AMaskThatBecomesAWindowHidesTheSameKeys) {
  options.score_mod = E::key() + E::captured(0)[0][0];
  const E i = E::query();
  const E j = E::key();
  for (int c = -6; c <= 6; ++c) {
    for (const E& mask :
         {j <= i + c, i - j < c, ~(j - c < i), ~(-i <= c - j), abs(i - j) <= c, abs(j - i + 1) < c,
          ~(abs(i - j) < c), abs(i - c) <= j, (j > i + c) & (j <= i + 2) & (j != 3), i + j < c,
          (j <= i) | (j == c), j + j - i < c}) {
      EXPECT_EQ(lse_with(mask), lse_with(mask ^ (i < 0))) << c;
    }
  }
}

TEST_F(Functions, AnOffsetInATensorMovesThatWindow) {
  options.score_mod = E::key();
  options.captured = {tensor({}, HEEDFUL_INT64), tensor({2}, HEEDFUL_INT32)};
  const E i = E::query();
  const E j = E::key();
  const E one = E::captured(0);
  const E own = E::captured(1)[E::batch()];
  for (int c = -6; c <= 6; ++c) {
    *static_cast<int64_t*>(options.captured[0].data) = c;
    std::ranges::copy(std::array{c / 2, -c}, static_cast<int32_t*>(options.captured[1].data));
    for (const E& x :
         {one, own, E::captured(1)[0], E::captured(1)[1], E::captured(1)[1 - E::batch()], -one}) {
      for (const E& mask : {j <= i + x, j < i + x, (i + x >= j) & (i - j + x < 2), abs(j - x - i) <= 1,
                            i - j <= x, abs(i - j) <= x, (j <= i + x) & (i + one - j <= 1),
                            (j <= i + 1) & (i + x - j < 3), j <= i + x + one, j + x <= i + x, j <= x}) {
        EXPECT_EQ(lse_with(mask), lse_with(mask ^ (i < 0))) << c;
      }
    }
  }
  // Nothing is then left of the function.
  context.action = HEEDFUL_MEASURE;
  const auto workspace_with = [&](const E& mask) {
    options.mask_mod = mask;
    return heedful::attention(q, k, v, results, options, context);
  };
  EXPECT_EQ(workspace_with((j <= i + own) & (i + own - j < 2)), workspace_with((j <= i) & (i - j < 2)));
  EXPECT_GT(workspace_with(j <= i - own), workspace_with(j <= i));

  context.action = HEEDFUL_RUN;
  options.captured[1] = tensor({1}, HEEDFUL_INT32);
  options.mask_mod = j <= i + own;
  EXPECT_PRED2(has, forward(), "out of range");
}

TEST(Expression, HasNoStepTwice) {
  E sum = E::query();
  for (int i = 0; i < 40; ++i) sum = sum + sum;
  EXPECT_EQ(sum.steps().size(), 41U);
}

}  // namespace
