// score_mod, mask_mod, the gradients of the tensors that they capture, and max_logits. On a GPU each function
// is a kernel of its own, so the cases take them in pairs.
#include "harness/number.h"
#include "target.h"

namespace harness {
namespace {

class Functions : public Served, public testing::WithParamInterface<const char*> {};

TEST_P(Functions, AgreeWithTheReference) {
  expect_right(text("B=2 H=4 Hk=2 T=200 S=330 max_logits=1 ", GetParam()));
}

INSTANTIATE_TEST_SUITE_P(
    Training, Functions,
    testing::Values("score_mod=relative mask_mod=documents T=330 int64=captured deterministic=1 repeats=1",
                    "score_mod=relative q_packed=random kv_packed=random dropout=0.1",
                    "score_mod=distances mask_mod=box dtype=fp16 D=128 softcap=3 kv_starts=random",
                    "score_mod=logarithm mask_mod=causal softcap=3 sinks=H",
                    "score_mod=alibi mask_mod=prefix fp32=captured d_lse=1",
                    "score_mod=squash mask_mod=box dtype=fp16 D=128 bias=1,H,T,S alibi=H",
                    "score_mod=softcap mask_mod=documents T=330 sinks=H",
                    "score_mod=softcap softcap=1.5 T=70",
                    "score_mod=negative mask_mod=neighbours dropout=0.2",
                    "score_mod=hiding mask_mod=blocks q_packed=random kv_packed=random",
                    "score_mod=guarded mask_mod=guarded kv_starts=random precise=1",
                    "score_mod=gates mask_mod=dilated causal=1 layout=random dtype=fp32",
                    "score_mod=dot mask_mod=any B=1 H=2 T=100 fp32=captured",
                    "score_mod=sines softcap=3 deterministic=1 B=1 H=2 T=70 S=130",
                    "score_mod=kinds B=2 H=3 Hk=1 T=150 S=200 int64=captured",
                    "score_mod=kinds B=1 H=2 T=130 causal=1 deterministic=1 repeats=1",
                    "score_mod=own_tables B=1 H=2 T=140 fp32=captured", "score_mod=cancelled B=1 H=2 T=140",
                    "score_mod=delicate dtype=fp16 B=1 H=2 T=130", "score_mod=buckets B=1 H=2 T=130",
                    "mask_mod=table H=2 T=400 S=450 causal=1 deterministic=1",
                    "mask_mod=blocks H=2 T=330 S=400 kv_lengths=random kv_starts=random",
                    "mask_mod=disc B=1 H=2 T=600 S=700", "mask_mod=octaves B=1 H=2 T=200 S=900",
                    "score_mod=long_parts H=2 T=100", "score_mod=relative mask_mod=causal D=160 B=1",
                    "score_mod=dense segments=3 N=2 B=1 op=scores dtype=fp32"));

INSTANTIATE_TEST_SUITE_P(
    Decoding, Functions,
    testing::Values(
        "T=1 S=900 page=16 omit=lse_residual score_mod=relative mask_mod=blocks sinks=H",
        "T=3 S=900 backward=0 omit=lse_residual score_mod=gates mask_mod=documents softcap=3",
        "T=2 S=500 backward=0 omit=lse_residual score_mod=sines mask_mod=any",
        "T=40 q_packed=1,40 page=16 omit=lse_residual score_mod=guarded mask_mod=dilated causal=1"));

class MaxLogits : public Served {};

TEST_F(MaxLogits, LeaveOutTheSink) {
  for (const char* words : {"T=150 kv_lengths=100,0", "T=2 backward=0 omit=lse_residual kv_lengths=1200,0"}) {
    Inputs inputs = inputs_of(text("B=2 H=2 S=1200 causal=1 sinks=H max_logits=1 ", words));
    inputs.arrays["sinks"].values = {12, -kInfinity};
    expect_right(inputs);
  }
}

TEST_F(MaxLogits, CountTheLowestBias) {
  expect_right("H=2 T=150 S=300 bias=1,1,T,S additive=lowest pattern=blocks sinks=H max_logits=1");
}

class InvariantFunctions : public Served {};

TEST_F(InvariantFunctions, GiveAFewRowsTheBitsOfAll) {
  const std::string words =
      "H=4 Hk=1 T=300 invariant=1 poison=0 backward=0 omit=lse_residual fp32=out "
      "max_logits=1 score_mod=relative mask_mod=neighbours ";
  const Arrays all = run_only(inputs_of(words + "q_lengths=300"));
  for (const int rows : {1, 5, 70}) {
    for (const auto& [name, few] : run_only(inputs_of(text(words, "q_lengths=", rows)))) {
      for (size_t i = 0; i < few.values.size(); ++i) {
        if (few.index_of(i)[kRow] >= rows) continue;
        ASSERT_EQ(few.values[i], all.at(name).values[i]) << name << " with " << rows << " rows";
      }
    }
  }
}

}  // namespace
}  // namespace harness
