// What the cudnn back end promises to serve. It runs on a GPU, and on the emulator against model.cpp.
#include <gtest/gtest.h>

#include <algorithm>
#include <regex>

#include "harness/check.h"
#include "harness/memory.h"
#include "harness/number.h"
#include "harness/run.h"

namespace harness {
namespace {

Inputs inputs_of(const std::string& words) { return make_inputs(parse_case("backend=cudnn D=16 " + words)); }

// Before 9.18, some of these cases meet a known fault, and the reason for declining names a version.
bool is_declined_as_too_old(const Verdict& verdict) {
  const char* info = nullptr;
  std::cmatch minor;
  return verdict.outcome == Outcome::kDeclined && verdict.report.find("cuDNN 9.") != std::string::npos &&
         heedful_info(&info) == HEEDFUL_OK &&
         std::regex_search(info, minor, std::regex(R"(cuDNN: 9\.(\d+))")) && std::stoi(minor[1]) < 18;
}

void expect_right(const Inputs& inputs) {
  const Verdict verdict = check(inputs);
  if (is_declined_as_too_old(verdict)) GTEST_SKIP() << verdict.report;
  EXPECT_EQ(verdict.outcome, Outcome::kPassed) << "attention_case " << to_words(inputs.test) << "\n"
                                               << verdict.report;
}

class Cudnn : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (const auto reason = missing_gpu()) GTEST_SKIP() << *reason;
    const char* info = nullptr;
    ASSERT_EQ(heedful_info(&info), HEEDFUL_OK) << heedful_last_error();
    if (std::string_view(info).find("cuDNN is not usable") != std::string_view::npos) GTEST_SKIP() << info;
  }
};

using Serves = Cudnn;
TEST_P(Serves, Case) { expect_right(inputs_of(GetParam())); }

INSTANTIATE_TEST_SUITE_P(
    Layouts, Serves,
    testing::Values("B=2 T=70 S=130 H=2 D=64", "B=2 T=70 H=4 Hk=2 D=128 layout=bhtd dtype=fp16",
                    "B=2 T=33 S=65 H=2 Hk=1 layout=aligned seed=1", "B=2 T=33 S=65 H=2 layout=random seed=2",
                    "B=2 T=33 H=2 expand=d_out,k omit=d_q,d_v,lse_residual", "B=none T=40 D=192 Dv=128",
                    "T=40 D=256", "T=40 D=24 Dv=40", "B=2 T=1 S=130 H=4 Hk=1",
                    "B=2 T=1 S=130 H=4 Hk=1 backward=0 omit=lse,lse_residual",
                    "B=2 T=130 H=2 Hk=1 causal=1 deterministic=1 repeats=2"));

INSTANTIATE_TEST_SUITE_P(Windows, Serves,
                         testing::Values("T=40 S=300 causal=1", "T=200 S=40 causal=1",
                                         "T=40 S=300 causal=1 diagonal=0", "T=200 S=40 causal=1 diagonal=0",
                                         "T=200 causal=1 left=17", "T=70 left=0 right=0",
                                         "T=150 left=20 right=33", "T=70 S=300 causal=1 left=9",
                                         "T=300 S=70 left=9 diagonal=0", "T=70 right=9 diagonal=-4",
                                         "T=200 S=40 causal=1 backward=0 omit=lse,lse_residual"));

INSTANTIATE_TEST_SUITE_P(
    Lengths, Serves,
    testing::Values(
        "B=4 T=70 S=140 H=2 q_lengths=70,0,5,33 kv_lengths=140,9,0,65 int64=all",
        "B=3 T=140 H=2 Hk=1 causal=1 q_lengths=140,90,1 kv_lengths=100,131,2",
        "B=2 T=70 causal=1 left=9 diagonal=0 kv_lengths=70,20",
        "B=4 T=140 H=2 D=64 q_packed=140,0,7,65 kv_packed=same causal=1",
        "B=3 T=70 H=4 Hk=2 D=64 q_packed=0,70,8 kv_packed=8,33,0 margin=3 layout=padded",
        "B=3 T=70 H=2 q_packed=70,20,9 kv_packed=same q_lengths=60,20,0 kv_lengths=70,3,9 layout=bhtd",
        "B=2 T=140 H=2 Hk=1 q_packed=140,30 kv_packed=same max_q_len=30 max_kv_len=30",
        "B=2 T=40 S=70 H=2 q_packed=40,3 kv_lengths=70,20 backward=0",
        "B=5 T=70 H=2 q_packed=70,20,9,1,33 kv_packed=same causal=1",
        "B=2 T=300 S=600 causal=1 q_lengths=140,30 kv_lengths=45,520",
        "B=3 T=2 S=128 H=2 Hk=1 D=64 page=16 kv_lengths=128,0,17 causal=1"));

INSTANTIATE_TEST_SUITE_P(Modifiers, Serves,
                         testing::Values("B=2 T=64 H=2 bias=1,1,T,S", "B=2 T=70 S=136 H=2 bias=1,H,T,S",
                                         "B=2 T=43 H=2 bias=B,1,T,S",
                                         "B=2 T=43 S=65 H=2 Hk=1 bias=B,H,T,S layout=odd",
                                         "B=2 T=140 H=2 bias=1,H,T,S causal=1",
                                         "B=2 T=64 H=2 bias=1,H,T,S fp32=bias omit=d_bias",
                                         "B=2 T=64 H=2 bias=B,1,1,S omit=d_bias",
                                         "B=2 T=72 H=2 bias=1,H,T,S q_lengths=72,9 kv_lengths=30,72",
                                         "T=40 S=8 bias=1,1,T,S holes=0.8", "B=2 T=70 H=2 sinks=H",
                                         "T=70 S=30 H=2 sinks=H causal=1 fp32=sinks"));

INSTANTIATE_TEST_SUITE_P(
    Mixtures, Serves,
    testing::Values("B=2 T=70 H=2 q_packed=70,8 kv_packed=33,8 margin=3",
                    "B=2 T=70 H=2 q_packed=70,8 kv_packed=33,8 layout=padded",
                    "B=3 T=70 H=2 q_packed=9,70,8 kv_packed=0,33,8",
                    "B=2 T=140 H=2 Hk=1 q_packed=140,9 kv_packed=same causal=1 deterministic=1 sinks=H",
                    "B=2 T=140 D=192 Dv=128 q_packed=9,140 kv_packed=same causal=1 left=40",
                    "B=2 T=70 S=131 H=2 bias=1,1,1,S omit=d_bias dtype=fp16",
                    "B=2 T=70 S=131 H=2 Hk=1 bias=B,H,1,S omit=d_bias kv_lengths=131,4",
                    "B=2 T=150 S=70 H=2 bias=1,1,T,S left=30 right=5 diagonal=0 deterministic=1",
                    "B=2 T=70 H=2 D=128 bias=B,H,T,S expand=bias causal=1",
                    "B=2 T=1 S=70 H=2 bias=B,1,1,S backward=0", "B=2 T=1 S=140 H=4 Hk=2 kv_lengths=140,3",
                    "B=2 T=140 H=2 Hk=1 D=8 q_lengths=140,9 kv_lengths=3,140 deterministic=1",
                    "B=2 T=1 S=40 H=4 Hk=1 D=128 page=1 kv_lengths=40,7",
                    "B=2 T=20 S=128 H=2 page=64 q_packed=20,3 kv_lengths=70,128 causal=1 sinks=H"));

// These would go to a kernel of cuDNN whose last bits do not repeat.
INSTANTIATE_TEST_SUITE_P(OneQuery, Serves,
                         testing::Values("B=3 T=1 S=900 H=8 Hk=2 kv_lengths=900,3,500 backward=0 repeats=10",
                                         "B=2 T=1 S=300 H=4 Hk=2 causal=1 left=200 repeats=3",
                                         "B=2 T=1 S=300 H=4 Hk=2 causal=1 diagonal=200 repeats=3"));

// cuDNN alone gives a NaN d_q for these.
INSTANTIATE_TEST_SUITE_P(VeryNegativeScores, Serves,
                         testing::Values("T=192 D=64 bias=1,1,T,S shift=4 gain=0.1",
                                         "T=1 S=128 D=64 shift=4 gain=0.1",
                                         "T=300 S=270 D=16 shift=8 gain=0.1 causal=1 left=3",
                                         "B=2 T=20 S=97 H=2 Hk=1 D=64 shift=4 gain=0.1 causal=1"));

TEST_F(Cudnn, RowsOfTheLowestNumberAreRightBesideOrdinaryOnes) {
  Inputs inputs = inputs_of("B=2 T=40 S=72 H=4 Hk=2 bias=1,H,T,S");
  Array& bias = inputs.arrays["bias"];
  bias.fill([&](const Index& at) { return at[kRow] % 7 == at[kHead] ? lowest_of(bias.dtype) : bias[at]; });
  expect_right(inputs);
}

TEST_F(Cudnn, SaysWhyItDeclines) {
  const std::pair<const char*, const char*> cases[] = {{"dtype=fp32", "only float16"},
                                                       {"mask=1,1,T,S", "no mask"},
                                                       {"softcap=5", "softcap"},
                                                       {"alibi=H", "ALiBi"},
                                                       {"segments=2", "segments"},
                                                       {"kv_starts=3", "kv_starts"},
                                                       {"lookback=B", "lookback"},
                                                       {"causal=1 diagonals=B", "diagonal"},
                                                       {"causal=1 diagonal=-1", "diagonal"},
                                                       {"scale=-1", "positive scale"},
                                                       {"scale=0", "positive scale"},
                                                       {"N=2", "one batch axis"},
                                                       {"S=1", "two keys"},
                                                       {"D=20", "multiples of 8"},
                                                       {"fp32=out", "float32 out"},
                                                       {"fp32=d_k", "float32 gradients"},
                                                       {"bias=1,1,T,S fp32=bias,d_bias", "float32 gradients"},
                                                       {"T=1 S=8 bias=1,1,1,S omit=d_bias", "one query"},
                                                       {"d_lse=1", "gradient of lse"},
                                                       {"bias=1,1,1,S", "one row"},
                                                       {"bias=1,1,T,1", "over the keys"},
                                                       {"dropout=1", "dropout of 1"},
                                                       {"dropout=0.5 origin=0,0,1,0", "origin"},
                                                       {"page=24 T=1 S=48", "power of two"},
                                                       {"D=128 Dv=256", "unequal head sizes"}};
  for (const auto& [words, reason] : cases) {
    const Verdict verdict = check(inputs_of(words));
    EXPECT_EQ(verdict.outcome, Outcome::kDeclined) << words;
    EXPECT_NE(verdict.report.find(reason), std::string::npos) << words << verdict.report;
  }
}

TEST_F(Cudnn, ComesBeforePortableWhereNoExemptionApplies) {
  const auto choice = [](const char* words) {
    harness::Run run(inputs_of(text("backend=gpu T=128 ", words)));
    run.problem.disabled_backends = 1U << HEEDFUL_BACKEND_HOPPER;
    heedful_backend chosen = HEEDFUL_BACKEND_AUTO;
    const char* reasons = nullptr;
    EXPECT_EQ(heedful_explain(&run.problem, &run.results, &run.gradients, &chosen, &reasons), HEEDFUL_OK);
    return chosen;
  };
  for (const char* words : {"causal=1", "T=77 S=130", "kv_lengths=9", "B=2 q_packed=128,9 kv_packed=same"}) {
    EXPECT_EQ(choice(words),
              gpu_arch() >= 90 && gpu_arch() < 120 ? HEEDFUL_BACKEND_CUDNN : HEEDFUL_BACKEND_PORTABLE)
        << words;
  }
  for (const char* words : {"T=1 S=130", "dropout=0.1", "bias=1,1,T,S", "softcap=5"}) {
    EXPECT_EQ(choice(words), HEEDFUL_BACKEND_PORTABLE) << words;
  }
}

// The mask is cuDNN's own, so the reference cannot judge. With V the identity, out shows the mask, and with
// d_out the identity too, d_v is its transpose.
TEST_F(Cudnn, DropoutHasItsRateAndOneMaskInBothPasses) {
  for (const char* words : {"", "seeds=1", "shift=4"}) {
    Inputs inputs = inputs_of(text("T=64 D=64 H=4 gain=0 dropout=0.3 ", words));
    for (const char* name : {"v", "d_out"})
      inputs.arrays[name].fill([](const Index& at) { return at[kRow] == at[kColumn]; });
    const Arrays results = results_of(inputs);
    const Array& out = results.at("out");
    const auto count = static_cast<double>(out.values.size());
    EXPECT_NEAR(static_cast<double>(std::ranges::count(out.values, 0.0)) / count, 0.3, 0.015) << words;
    EXPECT_NEAR(std::ranges::max(out.values) * 64, 1 / 0.7, 0.02) << words;
    int differing = 0;
    for (size_t n = 0; n < out.values.size(); ++n) {
      Index at = out.index_of(n);
      std::swap(at[kRow], at[kColumn]);
      differing += (out.values[n] == 0) == (results.at("d_v")[at] == 0) ? 0 : 1;
    }
    EXPECT_EQ(differing, 0) << words;

    EXPECT_TRUE(same_values(results_of(inputs).at("out"), out)) << words;
    if (inputs["seeds"].given()) ++inputs.arrays["seeds"].values[0];
    ++inputs.test.seed;
    EXPECT_FALSE(same_values(results_of(inputs).at("out"), out)) << words;
  }
}

}  // namespace
}  // namespace harness
