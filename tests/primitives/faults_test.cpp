// The emulator reports planted faults, whatever its schedule.
#include <algorithm>
#include <cmath>

#include "core/settings.h"
#include "primitives/device.h"

namespace heedful::cuda::primitives {
namespace {

constexpr int kSchedules = 8;

// AddressSanitizer's build does not see ordinary loads and stores, or stops the process at a bad one.
#ifdef __SANITIZE_ADDRESS__
constexpr bool kSeesAccesses = false;
#else
constexpr bool kSeesAccesses = true;
#endif

class Faults : public DeviceTest {
 protected:
  void SetUp() override {
    if (setting("HEEDFUL_EMULATOR").empty()) GTEST_SKIP() << "these kernels would hang or harm a GPU";
    DeviceTest::SetUp();
  }

  std::vector<float> run(Fault fault) {
    const FaultParams params{fault, upload(std::vector<float>(kChunkWords, 10))};
    launcher().launch({"primitives/kernels/faults.cuh", "primitives::Faulty"}, {1, 256, 10248, true}, params);
    return download<float>(params.data, kChunkWords);
  }

  void expect_report(Fault fault, std::initializer_list<const char*> phrases) {
    for (int schedule = 0; schedule < kSchedules; ++schedule) {
      std::string report = "no report";
      try {
        run(fault);
      } catch (const Error& error) {
        report = error.what();
      }
      for (const char* phrase : phrases) ASSERT_PRED_FORMAT2(testing::IsSubstring, phrase, report);
    }
  }
};

constexpr const char* kPlace = "primitives/kernels/faults.cuh:";

TEST_F(Faults, NoneInTheSoundKernel) {
  for (int schedule = 0; schedule < kSchedules; ++schedule) {
    EXPECT_EQ(run(Fault::kNone), std::vector<float>(kChunkWords, 42));
  }
}

TEST_F(Faults, Deadlock) {
  expect_report(Fault::kNeverArrives, {"deadlock", "warp 7", "lacks 1 of 2 arrivals", kPlace});
  expect_report(Fault::kTooManyRegisters, {"deadlock", "40 more registers", kPlace});
}

TEST_F(Faults, Divergence) { expect_report(Fault::kDivergence, {"divergence", "sync_warp", kPlace}); }

TEST_F(Faults, MissingWaitOrFence) {
  expect_report(Fault::kNoProductFence, {"missing wgmma_fence", kPlace});
  expect_report(Fault::kAccumulatorWritten, {"missing wait", "accumulator", kPlace});
  expect_report(Fault::kNoWaitForStore, {"missing wait", "a bulk store of warp 0"});
  expect_report(Fault::kNoWaitForPhase, {"missing wait", "phase 1 of the mbarrier", kPlace});
  expect_report(Fault::kNoWaitForKernel, {"before wait_for_previous_kernel", kPlace});
}

TEST_F(Faults, EarlyReadsGiveNaN) {
  for (const Fault fault : {Fault::kAccumulatorRead, Fault::kNoWaitForCopy}) {
    EXPECT_TRUE(std::ranges::all_of(run(fault), [](float x) { return std::isnan(x); }));
  }
}

TEST_F(Faults, BadAddress) {
  if (!kSeesAccesses) GTEST_SKIP() << "the sanitizers check addresses in this build";
  expect_report(Fault::kGlobalOverrun,
                {"out of bounds", "offset 1024 of an allocation of 1024", "thread 255", kPlace});
  expect_report(Fault::kSharedOverrun, {"out of bounds", "offset 10248 of shared memory", kPlace});
  expect_report(Fault::kMisaligned, {"misaligned", kPlace});
}

TEST_F(Faults, Race) {
  if (!kSeesAccesses) GTEST_SKIP() << "ordinary accesses are not followed under AddressSanitizer";
  expect_report(Fault::kNoBarrier, {"race", "a read by a bulk store", kPlace});
  expect_report(Fault::kNoWaitForLoad, {"race", "a write by a copy on the mbarrier", kPlace});
  expect_report(Fault::kOperandOverwritten, {"race", "a read by a wgmma", kPlace});
  expect_report(Fault::kSourceOverwritten, {"race", "a read by a bulk store", kPlace});
  expect_report(Fault::kNoSharedFence, {"missing fence_shared_for_async", kPlace});
}

}  // namespace
}  // namespace heedful::cuda::primitives
