// What only the CPU back end has: instruction sets, floating-point modes and its schedules.
#include <gtest/gtest.h>

#include <array>
#include <cfenv>
#include <cstdlib>
#include <cstring>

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

// NOLINTBEGIN(concurrency-mt-unsafe): no other thread reads the environment meanwhile
class CappedIsa {
 public:
  explicit CappedIsa(const char* name) { setenv("HEEDFUL_CPU_ISA", name, 1); }
  ~CappedIsa() { unsetenv("HEEDFUL_CPU_ISA"); }
  CappedIsa(const CappedIsa&) = delete;
  CappedIsa& operator=(const CappedIsa&) = delete;
};
// NOLINTEND(concurrency-mt-unsafe)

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
    EXPECT_STREQ(error.what(),
                 "HEEDFUL_CPU_ISA is 'sse9', but must be one of: avx512_bf16, avx512, avx2, neon, generic");
  }
}

class EachIsa : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    if (heedful::info().find(text("cpu: ", GetParam(), " (")) == std::string::npos) {
      GTEST_SKIP() << "this processor lacks it";
    }
  }

 private:
  CappedIsa cap_{GetParam()};
};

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

INSTANTIATE_TEST_SUITE_P(Cpu, EachIsa, testing::Values("avx512_bf16", "avx512", "avx2", "neon", "generic"),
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
                    "T=700 H=3 Hk=1 mask=1,H,T,S bias=1,1,T,1", "T=1100 B=2 bias=1,1,T,S causal=1 dtype=fp32",
                    "N=2 B=40 T=70 H=2 bias=N,1,H,T,S q_lengths=random kv_lengths=random",
                    "B=5 T=500 H=2 Hk=1 q_packed=random kv_packed=random margin=3 dropout=0.2",
                    "B=3 T=300 H=2 op=scores bias=1,1,1,S",
                    "B=3 T=40 S=3000 H=4 Hk=2 q_packed=1,40,8 page=16 omit=lse_residual"));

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
