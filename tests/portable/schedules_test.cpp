// The ways in which the portable and decode kernels divide their work, which the shared tests seldom reach.
#include "target.h"

namespace harness {
namespace {

class Schedules : public Served {};

TEST_F(Schedules, TheWidestHeadsFit) {
  expect_right("dtype=fp32 D=576 T=40 S=50 causal=1");
  expect_right("dtype=fp32 D=576 Dv=512 T=1 S=100 H=2 Hk=1 backward=0");
}

TEST_F(Schedules, FewKeysShareTheirQueriesAmongBlocks) { expect_right("D=128 T=500 S=40 H=3 Hk=1 fp32=d_k"); }

// It takes two rounds of the search by 32 lanes.
TEST_F(Schedules, BlocksFindTheirSequenceAmongMany) {
  expect_right("D=128 B=70 T=40 q_packed=random kv_packed=random margin=5 causal=1");
}

TEST_F(Schedules, DecodeSplitsEqualSequences) {
  for (const char* shape : {"B=1 T=1 S=1500", "B=5 T=2 S=700", "B=40 T=1 S=100", "B=3 T=4 S=600 left=300"}) {
    expect_right(text("D=128 H=8 Hk=2 causal=1 backward=0 repeats=1 ", shape));
  }
}

TEST_F(Schedules, DecodeBalancesUnequalSequences) {
  for (const char* shape : {"B=4 S=2000 kv_lengths=2000,0,1,65", "B=3 S=64 kv_lengths=0,0,0", "B=300 S=80"}) {
    expect_right(text("D=128 H=4 Hk=1 T=1 page=16 sinks=H repeats=1 ", shape));
  }
}

TEST_F(Schedules, DecodeServesMoreQueriesThanItsHintSays) {
  expect_right("D=128 H=4 Hk=1 B=4 T=50 S=400 page=16 causal=1 q_packed=1,50,0,7 max_q_len=1");
  expect_right("D=128 H=4 Hk=1 B=2 T=10 S=300 causal=1 backward=0 max_q_len=1");
}

}  // namespace
}  // namespace harness
