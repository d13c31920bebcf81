// Many short sequences, whose backward pass has a kernel of its own on Hopper.
#include "harness/run.h"
#include "target.h"

namespace harness {
namespace {

using ShortSequences = Served;

// Each block takes more than one batch of work, and a step holds from one head to four.
TEST_F(ShortSequences, GroupsHaveAnySize) {
  const int sequences = on_gpu() && !on_emulator() ? 2200 : 50;
  for (const char* sizes : {"T=9 H=2 Hk=2", "T=20 H=2 Hk=2", "B=9 T=35 H=6 Hk=2", "B=9 T=7 H=7 Hk=1"})
    expect_right(text("B=", sequences, " S=20 D=40 causal=1 ", sizes));
}

// The forward pass then gives each multiprocessor two blocks.
TEST_F(ShortSequences, ASequenceFillsHalfATile) {
  const int sequences = on_gpu() && !on_emulator() ? 900 : 20;
  for (const char* words : {"T=49 D=32 bias=1,H,T,S", "T=40 q_lengths=random kv_lengths=random mask=B,1,T,S"})
    expect_right(text("B=", sequences, " H=2 backward=0 ", words));
}

TEST_F(ShortSequences, SomeAreLongerThanTheHint) {
  for (const char* window : {"causal=1", "left=50 right=9", "diagonal=-70 causal=1"}) {
    expect_right(text("B=9 T=150 H=4 Hk=2 D=136 Dv=64 q_packed=random kv_packed=random kv_starts=random ",
                      "max_q_len=30 max_kv_len=30 sinks=H d_lse=1 ", window));
  }
}

TEST_F(ShortSequences, BlocksShareTheQueriesOfFewKeys) {
  expect_right("T=3000 S=20 D=40 causal=1 diagonal=0");
}

TEST_F(ShortSequences, ABiasMayTrain) { expect_right("B=9 T=49 H=2 D=40 bias=1,H,T,S dropout=0.25"); }

TEST_F(ShortSequences, OptionsCombine) {
  expect_right(
      "dtype=fp16 B=5 T=70 H=2 Hk=1 D=128 softcap=5 alibi=H mask=B,1,T,S segments=2 q_lengths=random "
      "kv_lengths=random fp32=out,d_q,d_k,d_v");
}

// As in a ring: out and lse are those of all keys, and the backward pass gets the first few.
TEST_F(ShortSequences, TheBackwardPassMayHaveAPartOfTheKeys) {
  if (backend() == "cudnn") GTEST_SKIP() << "this is for heedful's own kernels";
  const Inputs inputs = inputs_of("B=9 T=20 S=50 H=2 D=40");
  harness::Run run(inputs);
  run.perform();
  const Arrays whole = run.read_results();

  for (heedful_tensor* tensor : {&run.problem.k, &run.problem.v, &run.gradients.d_k, &run.gradients.d_v})
    tensor->sizes[tensor->rank - 3] = 20;
  const auto call = [&](heedful_action action) {
    run.context.action = action;
    return heedful_backward(&run.problem, &run.results, &run.gradients, &run.context);
  };
  ASSERT_EQ(call(HEEDFUL_MEASURE), HEEDFUL_OK) << heedful_last_error();
  const Memory workspace(on_gpu(), run.context.workspace_bytes);
  run.context.workspace = workspace.data();
  ASSERT_EQ(call(HEEDFUL_RUN), HEEDFUL_OK) << heedful_last_error();
  if (on_gpu()) finish_gpu_work();

  // Those keys' gradients were written anew, and that of q lacks the others' share.
  Arrays results = run.read_results();
  EXPECT_FALSE(same_values(results.at("d_q"), whole.at("d_q")));
  results["d_q"] = whole.at("d_q");
  const Verdict verdict = judge(inputs, results);
  EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
}

}  // namespace
}  // namespace harness
