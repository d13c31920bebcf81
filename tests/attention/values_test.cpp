// Inputs whose values have broken other libraries, and conventions with known answers.
#include <algorithm>
#include <cmath>
#include <numbers>

#include "harness/number.h"
#include "harness/reference.h"
#include "target.h"

namespace harness {
namespace {

using Values = Served;
using Conventions = Served;
using ExtremeValues = Served;

void fill_rows(Array& array, const std::vector<double>& rows) {
  array.fill([&](const Index& at) { return rows.at(at[kRow]); });
}

// With q = 0 and row j of V filled with j + 1, a row's output is the mean of what it sees.
void expect_means(const std::string& words, const std::vector<double>& means) {
  Inputs inputs = inputs_of("gain=0 " + words);
  inputs.arrays["v"].fill([](const Index& at) { return at[kRow] + 1; });
  const Arrays results = expect_right(inputs);
  for (int64_t i = 0; i < std::ssize(means) && !results.empty(); ++i) {
    EXPECT_NEAR((results.at("out")[{0, 0, 0, i}]), means[i], 0.02) << words << ", row " << i;
  }
}

TEST_F(Conventions, CausalIsBottomRightUnlessTheDiagonalIsGiven) {
  expect_means("causal=1 T=2 S=5", {2.5, 3});
  expect_means("causal=1 T=5 S=2", {0, 0, 0, 1, 1.5});
  expect_means("causal=1 T=2 S=5 diagonal=0", {1, 1.5});
  expect_means("causal=1 T=5 S=2 diagonal=0", {1, 1.5, 1.5, 1.5, 1.5});
}

TEST_F(Conventions, WindowsIncludeBothEnds) {
  expect_means("T=8 causal=1 left=2", {1, 1.5, 2, 3, 4, 5, 6, 7});
  expect_means("T=4 left=0 right=1", {1.5, 2.5, 3.5, 4});
  expect_means("T=8 left=0 right=0", {1, 2, 3, 4, 5, 6, 7, 8});
}

TEST_F(Conventions, FarDiagonalsAndWideWindowsDoNotWrap) {
  expect_means("T=2 causal=1 diagonal=4294967296", {1.5, 1.5});
  expect_means("T=2 causal=1 diagonal=-4294967296", {0, 0});
  expect_means("T=2 left=4294967296 diagonal=4294967297", {2, 0});
  expect_means("T=2 left=9223372036854775807 right=9223372036854775807", {1.5, 1.5});
}

TEST_F(Conventions, LeftPaddingDoesNotShiftPositions) {
  expect_means("T=4 causal=1 kv_starts=2", {0, 0, 3, 3.5});
}

TEST_F(Conventions, ScaleMayBeNegativeOrZero) {
  for (const char* words : {"T=4 D=8", "T=4 D=8 causal=1", "T=200 D=8 causal=1"}) {
    expect_right(text(words, " scale=-1"));
    expect_right(text(words, " scale=0"));
  }
  expect_means("T=4 causal=1 scale=0 gain=1", {1, 1.5, 2, 2.5});
}

TEST_F(Values, RowsWithNoKeyAreZero) {
  for (const char* dtype : {"fp32", "bf16"}) {
    Inputs inputs = inputs_of(text("T=8 D=8 mask=1,1,T,S dtype=", dtype));
    inputs.arrays["mask"].fill([](const Index& at) { return at[kRow] < 4 && at[kColumn] < 4; });
    expect_right(inputs);
    expect_right(text("T=70 bias=1,1,T,S holes=1 dtype=", dtype));
    expect_right(text("T=70 S=3 causal=1 sinks=H d_lse=1 dtype=", dtype));
  }
}

// A kernel may assume that a tile's scores are near those before it, and must notice when they are not.
TEST_F(Values, ALateKeyMayScoreFarAboveTheOthers) {
  for (const double jump : {4, 8, 12, 100, 3000}) {
    Inputs inputs = inputs_of("dtype=fp16 T=40 S=700 bias=1,1,T,S");
    inputs.arrays["bias"].fill(
        [&](const Index& at) { return at[kRow] % 3 == 0 && at[kColumn] == 100 + 15 * at[kRow] ? jump : 0; });
    expect_right(inputs);
  }
}

TEST_F(Values, NanInAnUnusedCacheChangesNoBit) {
  for (const char* cache : {"", "page=16", "kv_starts=3,20"}) {
    const std::string words = text("B=2 T=1 S=128 kv_lengths=32,48 backward=0 ", cache);
    const Arrays poisoned = expect_right(words);
    const Arrays clean = expect_right(words + " poison=0");
    for (const auto& [name, array] : poisoned) EXPECT_TRUE(same_values(array, clean.at(name))) << name;
  }
}

TEST_F(Values, APageThatNoQuerySeesIsUnused) {
  if (!serves(Feature::kUnseenPages)) GTEST_SKIP() << "this back end reads such pages";
  for (const char* words : {"T=1 page=16 left=40 right=0", "T=100 page=16 left=40 right=0",
                            "T=100 page=3 causal=1 diagonal=7", "B=3 T=70 q_packed=0,70,1 page=1 left=41"}) {
    for (const char* unseen : {"nan", "-1"}) {
      expect_right(text("H=4 Hk=2 S=290 omit=lse_residual ", words, " unseen=", unseen));
    }
  }
}

// Trained models have such keys and values. Taken from a rounded output, delta would put d_q far off.
TEST_F(Values, PreciseGradientsBearACommonOffset) {
  if (!serves(Feature::kPreciseGradients)) GTEST_SKIP() << "this back end has no precise_gradients";
  for (const char* words : {"offset=4", "offset=16", "offset=16 dtype=fp16",
                            "offset=16 H=2 Hk=1 D=128 sinks=H dropout=0.1 d_lse=1",
                            "offset=16 B=3 q_packed=256,30,150 kv_packed=same offset_by=sequence",
                            "offset=16 segments=4 offset_by=segment", "offset=16 bias=1,1,T,S"}) {
    const Inputs inputs = inputs_of(text("T=256 causal=1 precise=1 ", words));
    const auto exact = reference(inputs);
    const auto plain = reference(inputs, dtype_named(inputs.test.dtype));
    for (const auto& [name, array] : expect_right(inputs)) {
      if (!lists("d_q,d_k,d_bias", name)) continue;
      const Array& right = exact.at(name).array;
      EXPECT_LE(distance(array, right), 3 * distance(plain.at(name).array, right)) << name << ", " << words;
    }
  }
}

TEST_F(Values, AnFp32OutputGradientCancelsOnASingleKey) { expect_right("T=200 S=1 fp32=d_out,out"); }

TEST_F(Values, Tf32CancelsOnASingleKey) {
  if (backend() == "cpu") GTEST_SKIP() << "the CPU has no TF32";
  expect_right("dtype=fp32 tf32=1 T=300 H=2 left=0 right=0 bias=B,H,T,S dropout=0.6");
  expect_right("dtype=fp32 tf32=1 B=8 T=1 S=1 H=8 Hk=2");
  expect_right("dtype=fp32 tf32=1 B=4 T=100 S=200 H=8 Hk=2 q_lengths=1,1,1,100 kv_lengths=1,1,1,1");
  for (const char* invariant : {"0", "1"}) {
    expect_right(std::string("dtype=fp32 tf32=1 B=2 T=40 S=100 H=4 Hk=2 indices=B,Hk index_rows=1 ") +
                 "index_keys=1 K=1 invariant=" + invariant);
  }
}

// Dropout's factor makes the output inexact, and the bias's gradient adds that up over the heads.
TEST_F(Values, DropoutCancelsOnASingleKey) {
  for (const char* words : {"S=1 d_lse=1", "S=1 d_lse=1 dtype=fp16", "S=70 left=0 right=0"})
    expect_right(text("T=70 H=48 Hk=1 dropout=0.25 bias=1,1,T,S ", words));
  // Here positions alone show the single key.
  for (const char* words : {"S=1", "B=2 kv_lengths=1,1 diagonal=0 dtype=fp16"})
    expect_right(text("T=70 H=48 Hk=2 dropout=0.25 ", words));
}

TEST_F(Values, ABiasThatAllKeysShareHasNoGradient) {
  for (const char* bias : {"1,1,1,1", "B,H,T,1 layout=odd"}) {
    const Arrays results = expect_right(text("B=2 H=2 T=150 bias=", bias));
    if (results.empty()) continue;
    const std::vector<double>& d_bias = results.at("d_bias").values;
    EXPECT_EQ(std::ranges::count(d_bias, 0.0), std::ssize(d_bias)) << bias;
  }
  for (const char* rival : {"sinks=H", "d_lse=1"}) expect_right(text("H=2 T=150 bias=1,H,T,1 ", rival));
}

TEST_F(Values, ABiasThatAllKeysShareHasTheGradientOfLse) {
  const Inputs inputs = inputs_of("H=2 T=70 bias=1,H,T,1 d_lse=1 dropout=0.25 fp32=d_bias");
  const Arrays results = expect_right(inputs);
  if (results.empty()) return;
  // The CPU sets it directly. A GPU sums the scores' gradients in fp32.
  const std::vector<double>& d_lse = inputs["d_lse"].values;
  for (size_t i = 0; i < d_lse.size(); ++i) {
    EXPECT_NEAR(results.at("d_bias").values[i], d_lse[i], on_gpu() ? 1e-4 : 0);
  }
}

TEST_F(Values, DropoutOfOneGivesZeros) {
  for (const auto& [name, array] : expect_right("T=70 dropout=1")) {
    if (name.starts_with("lse")) continue;
    EXPECT_EQ(std::ranges::count(array.values, 0.0), std::ssize(array.values)) << name;
  }
}

TEST_F(ExtremeValues, HugeNegativeLogitsAreNotTakenForHiddenOnes) {
  for (const char* keys : {"S=2", "S=3 mask=1,1,1,S"}) {
    Inputs inputs = inputs_of(text("T=1 gain=0 shift=32 backward=0 ", keys));
    fill_rows(inputs.arrays["v"], {1, 3, 100});
    if (inputs["mask"].given()) inputs.arrays["mask"].values = {1, 1, 0};
    const Arrays results = expect_right(inputs);
    if (results.empty()) continue;
    EXPECT_NEAR(results.at("out").values[0], 2, 0.02);
    EXPECT_NEAR(results.at("lse").values[0], -8192 + std::numbers::ln2, 2e-3);
  }
}

TEST_F(ExtremeValues, VeryNegativeLseGivesFiniteGradients) {
  for (const char* words :
       {"T=64 mask=1,1,T,S", "T=192 mask=1,1,T,S", "T=1 S=128", "T=1 S=97", "T=70 S=97"}) {
    expect_right(text(words, " pattern=full shift=4 gain=0.1"));
    expect_right(text(words, " pattern=full shift=4 gain=0.1 dtype=fp32"));
  }
}

// Row 0's bias swamps its scores, so the row is the mean of V, and adds d_out / S to each row of d_v.
void expect_swamped_row(const std::string& words, double bias) {
  Inputs inputs = inputs_of("bias=1,1,T,S " + words);
  Array& biases = inputs.arrays["bias"];
  biases.fill([&](const Index& at) { return at[kRow] == 0 ? rounded(bias, biases.dtype) : biases[at]; });
  inputs.arrays["d_out"].fill([](const Index& at) { return at[kRow] == 0 ? 1 : 0; });
  const Arrays results = expect_right(inputs);
  if (results.empty()) return;
  const double share = 1 / static_cast<double>(inputs.test.key_count());
  const auto [least, most] = std::ranges::minmax(results.at("d_v").values);
  EXPECT_NEAR(least, share, share / 50) << words << " with bias " << bias;
  EXPECT_NEAR(most, share, share / 50) << words << " with bias " << bias;
}

TEST_F(ExtremeValues, ARowOfTheLowestNumberIsTheMeanOfV) {
  for (const char* sizes : {" T=3 D=8", " T=70 S=300"}) {
    expect_swamped_row(text("dtype=fp32", sizes), lowest_of(HEEDFUL_FLOAT32));
    expect_swamped_row(text("dtype=bf16", sizes), lowest_of(HEEDFUL_BFLOAT16));
    expect_swamped_row(text("dtype=fp16 fp32=bias", sizes), lowest_of(HEEDFUL_FLOAT32));
    expect_swamped_row(text("dtype=fp64", sizes), lowest_of(HEEDFUL_FLOAT64));
  }
}

TEST_F(ExtremeValues, WeightsRebuiltFromAHugeLseSumToOne) {
  for (const double bias : {3e3, 1e6, -1e6, 1e9, -1e9, 1e30, 3e38}) {
    expect_swamped_row("T=70 S=300 gain=0 fp32=bias", bias);
    expect_swamped_row("T=70 S=300 gain=0 dtype=fp32", bias);
  }
}

TEST_F(ExtremeValues, HugeScoresWithoutABiasGiveWeightsThatSumToOne) {
  for (const char* words : {"shift=32", "shift=1024", "shift=1024 scale=-0.125", "shift=1024 dtype=fp32",
                            "shift=1024 D=320 Dv=128"}) {
    Inputs inputs = inputs_of(text("T=64 S=100 gain=0 omit=d_q,d_k ", words));
    inputs.arrays["d_out"].fill([](const Index&) { return 1; });
    const Arrays results = expect_right(inputs);
    if (results.empty()) continue;
    EXPECT_NEAR(results.at("d_v").values[0], 0.64, 0.01) << words;
  }
}

TEST_F(ExtremeValues, TheLowestNumberHidesKeysBesideOrdinaryOnes) {
  for (const heedful_dtype dtype : {HEEDFUL_BFLOAT16, HEEDFUL_FLOAT32}) {
    Inputs inputs = inputs_of(text("T=70 S=600 bias=1,1,T,S ", dtype == HEEDFUL_FLOAT32 ? "dtype=fp32" : ""));
    Array& bias = inputs.arrays["bias"];
    bias.fill(
        [&](const Index& at) { return at[kColumn] / 280 == at[kRow] % 3 ? bias[at] : lowest_of(dtype); });
    expect_right(inputs);
  }
}

TEST_F(ExtremeValues, ANanThatARowSeesReachesIt) {
  for (const std::string name : {"q", "k", "v", "bias"}) {
    for (const char* words : {"T=130", "T=130 softcap=5", "T=130 dtype=fp32", "T=2 S=300"}) {
      Inputs inputs = inputs_of(text(words, " backward=0", name == "bias" ? " bias=1,1,T,S" : ""));
      inputs.arrays[name][{0, 0, 0, 1, 3}] = kNan;
      const Arrays results = run_only(inputs);
      if (results.empty()) continue;
      EXPECT_TRUE(std::isnan(results.at("out")[{0, 0, 0, 1, 3}])) << name << ", " << words;
      EXPECT_EQ(std::isnan(results.at("out")[{0, 0, 0, 0, 3}]), name == "k" || name == "v")
          << name << ", " << words;
    }
  }
}

}  // namespace
}  // namespace harness
