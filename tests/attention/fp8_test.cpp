// fp8 inputs, against the formula on their scaled values. The cases share few kernel variants, as each costs
// the emulator a build.
#include <cmath>

#include "harness/number.h"
#include "harness/reference.h"
#include "harness/run.h"
#include "target.h"

namespace harness {
namespace {

class Fp8 : public Served {
 protected:
  void SetUp() override {
    Served::SetUp();
    if (!serves(Feature::kFp8)) GTEST_SKIP() << "this back end has no fp8";
  }
};
using Fp8Options = Fp8;
using Fp8Accuracy = Fp8;

constexpr const char* kServer = "cache=e4m3 scales=B,Hk H=8 Hk=2 D=64 page=16 causal=1 ";

TEST_F(Fp8, DecodesAndDrafts) {
  for (const char* words :
       {"B=3 T=1 S=700 kv_lengths=700,0,33", "B=2 T=4 S=300 left=70 unseen=-1 scales=Hk",
        "B=2 T=1 S=100 kv_starts=37,99 scales=1", "B=2 T=1 S=40 scales=", "B=2 T=1 S=0", "B=0 T=1 S=40"}) {
    expect_right(text(kServer, words));
  }
}

TEST_F(Fp8, MixedBatches) {
  for (const char* words : {"", "left=50 unseen=-1", "max_q_len=90 max_kv_len=260",
                            "max_q_len=90 max_kv_len=130", "max_q_len=90 max_kv_len=1", "fp8_q=1"}) {
    expect_right(text(
        kServer, "B=6 T=90 S=260 q_packed=1,90,3,0,40,50 kv_lengths=200,130,3,9,260,50 margin=2 ", words));
  }
}

// A server's table and pool have room for far more than a step reads.
TEST_F(Fp8, TheWorkspaceFollowsTheKeysInUse) {
  const auto measure = [](const char* words) {
    harness::Run run(inputs_of(text(kServer, "B=4 S=256 max_kv_len=256 ", words)));
    run.problem.k.sizes[0] = run.problem.v.sizes[0] = int64_t{1} << 24;
    run.problem.page_table.sizes[1] = 1 << 13;
    run.context.action = HEEDFUL_MEASURE;
    EXPECT_EQ(heedful_forward(&run.problem, &run.results, &run.context), HEEDFUL_OK) << heedful_last_error();
    return run.context.workspace_bytes;
  };
  constexpr size_t kTableInFp8 = size_t{4} * 16 * 2 * 128 << 13;
  for (const char* words : {"T=1", "T=100", "T=100 invariant=1"})
    EXPECT_LT(measure(words), kTableInFp8 / 2) << words;
}

// One key, whose weight is 1. Its columns hold every number of the format.
void expect_every_value(const std::string& words) {
  Inputs inputs = inputs_of("B=2 S=1 H=8 Hk=2 D=64 page=16 kv_lengths=1,1 " + words);
  Array& v = inputs.arrays["v"];
  for (const Sequence& s : sequences_of(inputs)) {
    for (int64_t n = 0; n < 128; ++n) {
      Index at = s.key(n / 64, 0);
      at[kColumn] = n % 64;
      const auto byte = static_cast<unsigned char>(128 * s.inner + n);
      v[at] = decode(&byte, v.dtype);
    }
  }
  const Arrays results = run_only(inputs);
  if (results.empty()) return;
  Array expected = results.at("out");
  expected.fill([&](const Index& at) {
    Index from = Sequence(inputs, 0, at[kInner]).key(at[kHead] / 4, 0);
    from[kColumn] = at[kColumn];
    return v[from] + 0;  // a sum loses the sign of zero
  });
  EXPECT_TRUE(same_values(results.at("out"), expected)) << words;
}

TEST_F(Fp8, EveryNumberIsWidenedExactly) {
  for (const char* words : {"cache=e4m3 T=1", "cache=e5m2 T=1", "cache=e4m3 T=40", "cache=e5m2 T=40"})
    expect_every_value(words);
}

TEST_F(Fp8, ANanInAKeyReachesItsRows) {
  Inputs inputs = inputs_of(text(kServer, "B=2 T=1 S=100"));
  inputs.arrays["k"][Sequence(inputs, 0, 1).key(0, 77)] = kNan;
  expect_right(inputs);
}

// bf16 queries may lie far outside fp16's range, and each row elsewhere.
TEST_F(Fp8, ScalesAndQueriesOfAnySize) {
  for (const double size : {0x1p-60, 0x1p60}) {
    for (const char* words : {"T=1", "T=40"}) {
      Inputs inputs = inputs_of(text(kServer, "B=2 S=100 ", words));
      Array& q = inputs.arrays["q"];
      q.fill([&](const Index& at) { return q[at] * size * (at[kHead] % 2 == 0 ? 1 : 0x1p-40); });
      for (double& scale : inputs.arrays["k_scale"].values) scale /= size;
      expect_right(inputs);
    }
  }
}

TEST_F(Fp8Options, HeadSizesAndLayouts) {
  for (const char* words :
       {"T=2 D=128 dtype=fp16 cache=e5m2 layout=bhtd", "T=8 D=256 kv_lengths=random",
        "T=1 D=80 Dv=16 layout=padded", "T=3 D=37 Dv=3 layout=padded", "T=1 D=72 page=7 layout=transposed",
        "T=70 D=40 Dv=24 layout=odd", "T=1 H=16 Hk=1 D=576 Dv=512 latent=1 page=64",
        "T=2 H=64 Hk=1 D=576 Dv=512 latent=1 page=64 S=70"}) {
    expect_right(text("cache=e4m3 scales=B,Hk B=2 S=150 H=8 Hk=2 ", words));
  }
}

TEST_F(Fp8Options, InBothKindsOfKernel) {
  for (const char* rows : {"T=3 ", "T=80 "}) {
    for (const char* words : {"N=2 softcap=5 sinks=H alibi=H bias=1,H,T,S mask=B,1,T,S dropout=0.25 "
                              "score_mod=relative max_logits=1",
                              "indices=B,Hk index_keys=4 K=20 page=16 causal=1",
                              "fp8_q=1 dtype=fp16 q_packed=random kv_packed=random segments=2"}) {
      expect_right(text("cache=e4m3 scales=B,Hk B=2 S=150 H=4 Hk=2 ", rows, words));
    }
  }
}

// Hopper then takes both products in fp8.
TEST_F(Fp8Options, ManyQueriesInFp8) {
  const std::string shared = "cache=e4m3 fp8_q=1 scales=B,Hk B=2 T=200 S=330 H=4 Hk=2 max_logits=1 ";
  Inputs inputs = inputs_of(shared + "D=128 causal=1");
  expect_right(inputs);
  inputs.arrays["k_scale"].values = {0, -0.5, 0.5, 1};
  expect_right(inputs);
  expect_right(shared + "D=48 softcap=3 q_packed=random kv_packed=random");
  expect_right(shared + "D=128 causal=1 page=16 kv_lengths=330,250 dtype=fp16");
  expect_right(shared + "D=128 causal=1 left=100 kv_starts=37,330 gain=300");
  expect_right(shared + "D=256 Dv=144 B=1 H=2 Hk=1 dropout=0.25 sinks=H");
  expect_right(shared + "D=192 Dv=128 B=1 H=2 Hk=1 T=70 S=1700 omit=lse,lse_residual");
  expect_right(shared + "D=16 B=1 H=2 Hk=1 T=70 S=1700 omit=lse,lse_residual");
}

TEST_F(Fp8Options, Scores) {
  expect_right("op=scores cache=e4m3 scales=B,Hk fp8_q=1 dtype=fp16 B=2 T=20 S=70 H=4 Hk=2 page=16 causal=1");
}

TEST_F(Fp8Options, ADecodeHasTheBitsOfItsPrefillUnderBatchInvariance) {
  const std::string shared = "cache=e4m3 scales=Hk S=130 H=4 Hk=2 causal=1 invariant=1 fp32=out ";
  const Inputs prefill = inputs_of(shared + "T=130");
  Inputs step = inputs_of(shared + "T=1");
  const auto last_row = [](const Array& from, Array like) {
    like.fill([&](const Index& at) { return from[{0, 0, at[kHead], 129, at[kColumn]}]; });
    return like;
  };
  step.arrays["q"] = last_row(prefill["q"], step["q"]);
  const Arrays whole = expect_right(prefill);
  const Arrays alone = expect_right(step);
  if (whole.empty() || alone.empty()) return;
  EXPECT_TRUE(same_values(alone.at("out"), last_row(whole.at("out"), alone.at("out"))));
}

// docs/fp8.md gives the errors that this records.
TEST_F(Fp8Accuracy, DoesNotFallWithLength) {
  for (const int64_t keys : {1 << 10, 1 << 18}) {
    for (const bool dominant : {false, true}) {
      for (const int fp8_q : {0, 1}) {
        Inputs inputs = inputs_of(text("cache=e4m3 scales=Hk T=2 D=16 S=", keys, " fp8_q=", fp8_q));
        Array& v = inputs.arrays["v"];
        for (double& value : v.values) value = rounded(value + 1, v.dtype);
        // The first key weighs about as much as all others would with unit scales.
        const double product = inputs["k_scale"].values[0] * (fp8_q != 0 ? inputs["q_scale"].values[0] : 1);
        for (int64_t i = 0; dominant && i < 2; ++i) {
          inputs.arrays["q"][{0, 0, 0, i, 0}] = 1;
          inputs.arrays["k"][{}] = rounded(4 * (std::log(keys) + 0.5) / product, v.dtype);
        }
        const Arrays results = expect_right(inputs);
        if (results.empty()) return;
        const Array exact = reference(inputs).at("out").array;
        const double error =
            distance(results.at("out"), exact) / distance(exact, blank_results(inputs).at("out"));
        EXPECT_LT(error, epsilon_of(HEEDFUL_BFLOAT16));
        RecordProperty(text("keys_", keys, dominant ? "_dominant" : "_mean", "_fp8_q_", fp8_q), text(error));
      }
    }
  }
}

}  // namespace
}  // namespace harness
