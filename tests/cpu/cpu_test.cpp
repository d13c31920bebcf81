// What only the CPU back end has: instruction sets, floating-point modes and its schedules.
#include <gtest/gtest.h>
#include <pthread.h>

#include <array>
#include <cfenv>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <thread>

#include "each_isa.h"
#include "harness/check.h"
#include "harness/number.h"
#include "harness/run.h"
#include "heedful/heedful.hpp"

namespace harness {
namespace {

Inputs inputs_of(const std::string& words) { return make_inputs(parse_case(words)); }

void expect_same(const Arrays& a, const Arrays& b) {
  for (const auto& [name, array] : a) EXPECT_TRUE(same_values(array, b.at(name))) << name;
}

TEST(InstructionSets, TheCapIsHonouredAndChecked) {
  {
    const CappedIsa cap("generic");
    EXPECT_NE(heedful::info().find("cpu: generic ("), std::string::npos) << heedful::info();
  }
  const CappedIsa cap("sse9");
  try {
    results_of(inputs_of(""));
    ADD_FAILURE() << "an unknown name was accepted";
  } catch (const CallFailed& error) {
    EXPECT_STREQ(
        error.what(),
        "HEEDFUL_CPU_ISA is 'sse9', but must be one of: amx, avx512_bf16, avx512, avx2, neon, generic");
  }
}

// Merging one part copies it.
void expect_copied(const std::string& words, const std::string& from, const std::string& to,
                   const std::vector<double>& numbers) {
  constexpr size_t kColumns = 64;
  Inputs inputs =
      inputs_of(text("op=merge parts=1 D=", kColumns, " T=", numbers.size() / kColumns, " ", words));
  inputs.arrays.at(from).values = numbers;
  inputs.arrays.at("lses0").fill([](const Index&) { return 0; });
  const Array copy = results_of(inputs).at(to);
  for (size_t i = 0; i < numbers.size(); ++i) {
    const double expected = rounded(numbers[i], copy.dtype);
    if (std::abs(numbers[i]) < std::numeric_limits<float>::min()) continue;  // x86 flushes these
    ASSERT_TRUE(copy.values[i] == expected || (std::isnan(expected) && std::isnan(copy.values[i])))
        << words << ": " << numbers[i] << " became " << copy.values[i];
  }
}

TEST_P(EachIsa, ConvertsEveryShortNumberAndRoundsEveryTieToEven) {
  for (const char* name : {"fp16", "bf16"}) {
    const auto number = [dtype = dtype_named(name)](int bits) {
      return decode(std::bit_cast<std::array<unsigned char, 2>>(static_cast<uint16_t>(bits)).data(), dtype);
    };
    std::vector<double> exact, between;
    for (int bits = 0; bits < 1 << 16; ++bits) {
      exact.push_back(number(bits));
      // Past the largest number, the step is the one before it.
      const double step =
          std::isinf(number(bits + 1)) ? number(bits) - number(bits - 1) : number(bits + 1) - number(bits);
      for (const double share : {0.499, 0.5, 0.501})
        between.push_back(static_cast<float>(number(bits) + share * step));
    }
    expect_copied(text("dtype=", name, " backward=0 fp32=out"), "outs0", "out", exact);
    expect_copied(text("dtype=", name, " fp32=out,d_out"), "d_out", "d_outs0", between);
  }
}

// The mean of sixteen equal values is exact.
TEST_P(EachIsa, WidensEveryFp8NumberExactly) {
  for (const char* words : {"cache=e4m3", "cache=e5m2", "cache=e4m3 dtype=fp16", "cache=e5m2 dtype=fp16"}) {
    for (const char* pass : {"", " omit=lse_residual"}) {
      Inputs inputs = inputs_of(text("T=16 q_lengths=1 Dv=256 scale=0 fp32=out ", words, pass));
      Array& v = inputs.arrays["v"];
      v.fill([&](const Index& at) {
        const auto bits = static_cast<unsigned char>(at[kColumn]);
        return decode(&bits, v.dtype) + 0.0;  // as no sum is -0
      });
      Array out = results_of(inputs).at("out");
      out.fill([&](const Index& at) { return out[{0, 0, 0, 0, at[kColumn]}]; });
      EXPECT_TRUE(same_values(out, v)) << words << pass;
    }
  }
}

TEST_P(EachIsa, DecodesEveryGroupSizeAndHeadSize) {
  for (const char* words :
       {"T=1 H=7 Hk=1 D=96 Dv=160", "T=1 H=24 Hk=8 D=32 Dv=48", "T=3 H=6 Hk=3 D=72 Dv=33 page=7",
        "T=8 H=2 D=32 causal=1 left=700",
        "T=2 H=4 Hk=2 D=32 softcap=3 bias=B,1,T,S mask=1,H,1,S alibi=H sinks=H dropout=0.3"}) {
    for (const char* dtype : {"bf16", "fp16", "fp32", "fp64"}) {
      const Verdict verdict = check(inputs_of(text(
          "B=2 S=1100 kv_lengths=1100,77 backward=0 omit=lse_residual threads=3 dtype=", dtype, " ", words)));
      EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
    }
  }
}

// With equal logits a row's sum is its count of keys.
TEST_P(EachIsa, TakesLogarithmsWithinAnUlp) {
  for (const auto& [dtype, digits] : {std::pair{"bf16", 24}, {"fp32", 24}, {"fp64", 53}}) {
    const Array lse =
        results_of(inputs_of(text("T=400 D=2 causal=1 scale=0 backward=0 dtype=", dtype))).at("lse");
    EXPECT_EQ(lse.values.front(), 0);
    for (size_t keys = 2; keys <= lse.values.size(); ++keys) {
      const long double exact = std::log(static_cast<long double>(keys));
      ASSERT_LT(std::abs(lse.values[keys - 1] - exact), std::ldexp(1.0, std::ilogb(exact) + 1 - digits))
          << dtype << ", " << keys;
    }
  }
}

// Each width of a block has its own counts of rows.
TEST_P(EachIsa, MultipliesBlocksOfEveryShape) {
  for (const char* words :
       {"T=5 S=23 D=15 Dv=80", "T=32 S=119 D=31 Dv=40", "T=48 S=15 D=47 Dv=16", "T=80 S=20 D=32 Dv=71"}) {
    for (const char* dtype : {"bf16", "fp32", "fp64"}) {
      const Verdict verdict = check(inputs_of(text("H=2 dtype=", dtype, " ", words)));
      EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
    }
  }
}

// A key's gradients are stored by the last block that sees it, and a strip's results after its last tile.
TEST_P(EachIsa, EndsKeysAndStripsInAnyBlock) {
  for (const char* words : {"T=420 S=453 causal=1", "T=420 S=97 causal=1 sinks=H",
                            "T=210 H=2 Hk=1 causal=1 left=40 dropout=0.2"}) {
    const Verdict verdict = check(inputs_of(text("D=16 threads=4 ", words)));
    EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, EachIsa,
                         testing::Values("amx", "avx512_bf16", "avx512", "avx2", "neon", "generic"),
                         [](const auto& test) { return test.param; });

class Schedules : public testing::TestWithParam<const char*> {};

// The thread count changes the size of a block, and whether blocks follow one another along a chain.
TEST_P(Schedules, GiveTheSameBitsAtAnyThreadCount) {
  const Inputs inputs = inputs_of(text("D=16 fp32=all threads=1 ", GetParam()));
  const Arrays expected = results_of(inputs);
  harness::Run run(inputs);
  for (const int threads : {2, 3, 16}) {
    run.context.threads = threads;
    run.perform();
    expect_same(expected, run.read_results());
  }
}

INSTANTIATE_TEST_SUITE_P(
    Cpu, Schedules,
    testing::Values("T=1300", "T=1300 causal=1 left=150 kv_starts=33", "T=1300 segments=5 sinks=H",
                    "T=500 S=701 H=3 Hk=1 causal=1", "T=900 S=333 causal=1 sinks=H",
                    "B=9 T=40 H=12 q_lengths=random kv_lengths=random",
                    "T=700 H=3 Hk=1 mask=1,H,T,S bias=1,1,T,1", "T=1100 B=2 bias=1,1,T,S causal=1 dtype=fp32",
                    "N=2 B=40 T=70 H=2 bias=N,1,H,T,S q_lengths=random kv_lengths=random",
                    "B=5 T=500 H=2 Hk=1 q_packed=random kv_packed=random margin=3 dropout=0.2",
                    "B=3 T=300 H=2 op=scores bias=1,1,1,S",
                    "B=3 T=40 S=3000 H=4 Hk=2 q_packed=1,40,8 page=16 omit=lse_residual",
                    "T=600 H=2 Hk=1 bias=1,1,T,S additive=lowest pattern=blocks precise=1",
                    "T=300 S=900 H=4 Hk=1 indices=B,Hk K=100 causal=1",
                    "T=700 H=2 Hk=1 indices=B,H index_rows=200 index_keys=64",
                    "T=900 score_mod=relative mask_mod=documents dtype=fp64",
                    "B=3 T=300 H=4 Hk=2 score_mod=gates bias=1,H,1,S",
                    "N=2 T=1030 score_mod=dense mask_mod=window"));

TEST(Splits, FewQueriesShareOutLongKeys) {
  for (const char* words :
       {"B=3 T=40 q_packed=1,40,9 kv_lengths=2500,1100,2400 page=16 causal=1 left=2000 sinks=H unseen=-1",
        "T=33 kv_starts=77 bias=1,1,T,S additive=both pattern=blocks dropout=0.1 alibi=H",
        "T=40 bias=1,1,T,S additive=lowest pattern=blocks", "T=12 kv_starts=2400", "T=2 indices=B,Hk K=2000",
        "T=20 indices=1,H index_rows=16 index_keys=64 K=30 causal=1"}) {
    const Verdict verdict = check(
        inputs_of(text("H=4 Hk=2 S=2500 D=16 dtype=fp32 backward=0 omit=lse_residual threads=3 ", words)));
    EXPECT_EQ(verdict.outcome, Outcome::kPassed) << words << "\n" << verdict.report;
  }
}

// The walk drops the hidden quarters of a run's first and last cell, and the summary takes 4,096 keys at a
// time.
TEST(DenseMasks, RunsBeginAndEndAtAnyKey) {
  for (const char* words : {"H=4 Hk=1", "causal=1 left=4000 kv_starts=21"}) {
    Inputs inputs = inputs_of(text("T=150 S=4210 D=8 mask=1,1,T,S ", words));
    inputs.arrays["mask"].fill([](const Index& at) {
      const int64_t strip = at[kRow] / 16;
      return (at[kColumn] + 5 * strip) % 203 < 1 + 11 * strip && at[kRow] % 16 >= strip ? 1 : 0;
    });
    const Verdict verdict = check(inputs);
    EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
  }
}

// Results of a megabyte or more are probed for new pages, which must spare their gaps.
TEST(Pages, LargeResultsAreRightInAnyLayout) {
  for (const char* words :
       {"B=70 T=8", "B=70 T=8 layout=odd", "B=70 T=16 q_packed=random kv_packed=random margin=3"}) {
    const Verdict verdict = check(inputs_of(text("H=8 D=64 dtype=fp32 threads=2 ", words)));
    EXPECT_EQ(verdict.outcome, Outcome::kPassed) << words << "\n" << verdict.report;
  }
}

TEST(Indices, BadListsAndPagesAreNamed) {
  Inputs inputs = inputs_of("B=2 H=4 Hk=2 T=3 S=40 page=8 indices=B,Hk K=3 index_keys=8 poison=0");
  Array& lists = inputs.arrays["kv_indices"];
  lists.fill([](const Index& at) { return at[kColumn] == 0 ? 1 : (at[kRow] == 0 ? -1 : 5); });
  inputs.arrays["page_table"][{0, 1, 0, 0, 2}] = -1;
  EXPECT_EQ(check(inputs).outcome, Outcome::kPassed) << "only what a list names counts";
  lists[{0, 1, 1, 2, 2}] = 1;
  EXPECT_EQ(check(inputs).report,
            "  kv_indices has 1 twice in the list of sequence[1], head 1, row 2, but the entries of a list "
            "must be distinct\n");
  lists[{0, 1, 1, 2, 2}] = 2;
  EXPECT_EQ(check(inputs).report, "  page_table[1][2] is -1, but a page in use must be from 0 to 11\n");
}

// A call asks whether to stop at each step of each block, so the questions count its work.
struct Stopper {
  explicit Stopper(const Inputs& inputs, int64_t patience = INT64_MAX) : run(inputs), limit(patience) {
    run.context.stop_state = this;
    run.context.should_stop = [](void* state) -> int32_t {
      Stopper& self = *static_cast<Stopper*>(state);
      EXPECT_EQ(std::this_thread::get_id(), self.caller);
      return ++self.questions > self.limit ? 1 : 0;
    };
  }

  harness::Run run;
  int64_t limit;
  int64_t questions = 0;
  std::thread::id caller = std::this_thread::get_id();
};

TEST(Growth, StepsFollowWhatIsKept) {
  const auto steps = [](const std::string& words, int64_t length) {
    Inputs inputs = inputs_of(text("D=8 threads=1 poison=0 T=", length, " ", words));
    for (auto& [name, array] : inputs.arrays) {
      // Documents of 100 tokens, with ids in no order and a -1 after each.
      if (!name.ends_with("segments")) continue;
      array.fill([](const Index& at) { return at[kRow] % 101 == 100 ? -1 : at[kRow] / 101 * 7919 % 10007; });
    }
    Stopper counter(inputs);
    counter.run.perform();
    return counter.questions;
  };
  for (const char* words : {"segments=1", "mask=1,1,T,S pattern=global block_rows=128 block_keys=128",
                            "indices=1,1 index_rows=64 index_keys=64", "mask_mod=window",
                            "mask_mod=documents", "mask_mod=neighbours"}) {
    EXPECT_LE(steps(words, 30720), 12 * steps(words, 3072)) << words;
  }
}

// A NaN that is hidden may leak, but not from a tile that is skipped.
TEST(Growth, AnAdditiveMaskSkipsTiles) {
  for (const char* words : {"T=64", "T=1 backward=0 omit=lse_residual"}) {
    Inputs inputs = inputs_of(text("S=512 bias=1,1,T,S ", words));
    inputs.arrays["bias"].fill([](const Index& at) { return at[kColumn] / 128 == 1 ? -kInfinity : 0; });
    const Arrays clean = results_of(inputs);
    Array& v = inputs.arrays["v"];
    v.fill([&](const Index& at) { return at[kRow] / 128 == 1 ? kNan : v[at]; });
    expect_same(clean, results_of(inputs));
  }
}

TEST(Growth, TheLowestNumberIsSkippedUnlessANanLiesUnderIt) {
  Inputs inputs = inputs_of("T=64 S=9600 D=8 bias=1,1,1,S threads=1");
  inputs.arrays["bias"].fill(
      [](const Index& at) { return at[kColumn] < 96 ? 0 : lowest_of(HEEDFUL_BFLOAT16); });
  Stopper counter(inputs);
  counter.run.perform();
  EXPECT_LT(counter.questions, 9600 / 96);
  inputs.arrays["v"].values.back() = kNan;
  EXPECT_TRUE(std::isnan(results_of(inputs).at("out").values.back()));
}

TEST(Stopping, EndsEachPassEarly) {
  for (const char* words : {"T=4000", "T=4000 threads=3", "T=1 S=60000 omit=lse_residual backward=0"}) {
    const Inputs inputs = inputs_of(text("D=8 threads=1 poison=0 ", words));
    Stopper stopper(inputs, 3);
    harness::Run& run = stopper.run;
    std::vector<char> workspace(1 << 24);
    run.context.workspace = workspace.data();
    run.context.workspace_bytes = workspace.size();
    // The other threads may do all the work before the calling one has asked again.
    if (inputs.test.threads > 1) stopper.limit = 0;
    EXPECT_EQ(heedful_forward(&run.problem, &run.results, &run.context), HEEDFUL_STOPPED) << words;
    EXPECT_EQ(std::exchange(stopper.questions, 0), stopper.limit + 1) << words;
    if (!inputs.test.has_backward()) continue;
    EXPECT_EQ(heedful_backward(&run.problem, &run.results, &run.gradients, &run.context), HEEDFUL_STOPPED)
        << words;
    if (inputs.test.threads == 1) {
      EXPECT_TRUE(std::isnan(run.read_results().at("d_q").values.front())) << words;
    }
  }
}

// In a process of its own, which has no pool of threads yet.
TEST(ThreadsDeathTest, ACallGoesOnWhereNoThreadCanStart) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto run_without_room = [] {
    const Inputs inputs = inputs_of("H=4 T=300 threads=1");
    const Arrays expected = results_of(inputs);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, size_t{1} << 60);
    pthread_setattr_default_np(&attributes);
    harness::Run run(inputs);
    run.context.threads = 4;
    run.perform();
    std::_Exit(same_values(expected.at("d_k"), run.read_results().at("d_k")) ? 0 : 1);
  };
  EXPECT_EXIT(run_without_room(), testing::ExitedWithCode(0), "");
}

#ifdef __x86_64__
TEST(FloatModes, TheCallersAreNeitherUsedNorChanged) {
  const Inputs inputs = inputs_of("T=100 dtype=fp32 threads=1");
  const Arrays expected = results_of(inputs);
  harness::Run run(inputs);
  std::fesetround(FE_UPWARD);
  const unsigned modes = __builtin_ia32_stmxcsr() & ~FE_ALL_EXCEPT;
  run.perform();
  EXPECT_EQ(__builtin_ia32_stmxcsr() & ~FE_ALL_EXCEPT, modes);
  std::fesetround(FE_TONEAREST);
  expect_same(expected, run.read_results());
}
#endif

}  // namespace
}  // namespace harness
