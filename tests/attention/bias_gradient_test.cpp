// The ways in which Hopper's backward pass finds a bias's gradient.
#include "harness/run.h"
#include "target.h"

namespace harness {
namespace {

using BiasGradient = Served;

// With more work tiles than blocks, so that the order of the work matters.
TEST_F(BiasGradient, SharersAddToIt) {
  const int sequences = on_gpu() && !on_emulator() ? 21 : 5;
  for (const char* words : {"bias=1,H,T,S", "bias=1,Hk,T,S causal=1", "bias=B,1,T,S left=90 fp32=d_bias",
                            "N=2 H=2 Hk=2 bias=1,B,H,T,S layout=aligned"}) {
    expect_right(text("B=", sequences, " T=200 S=333 H=4 Hk=2 ", words));
  }
}

TEST_F(BiasGradient, ItIsStoredWhereNothingSharesIt) {
  for (const char* words : {"S=328", "S=328 causal=1", "S=333 left=20 right=20"})
    expect_right(text("B=2 T=300 H=2 bias=B,H,T,S deterministic=1 repeats=1 ", words));
}

TEST_F(BiasGradient, OptionsCombine) {
  expect_right(
      "dtype=fp16 B=7 T=150 S=270 H=2 D=80 bias=1,H,T,S causal=1 q_lengths=random kv_lengths=random "
      "dropout=0.25 softcap=5 d_lse=1");
}

// Its tile leaves the other tiles the least room.
TEST_F(BiasGradient, ItMayBeFp32AtAnyHeadSize) {
  for (const char* words : {"B=5 D=128 causal=1", "B=2 D=256 deterministic=1"})
    expect_right(text("T=200 S=264 H=1 bias=1,H,T,S fp32=bias,d_bias ", words));
}

// These are larger than q, and so are read in place, in each kernel that brings tiles of a bias.
TEST_F(BiasGradient, ItsRowsMayBeginAnywhere) {
  for (const char* words :
       {"H=4 Hk=2 bias=B,1,T,S kv_starts=3,140 kv_lengths=399,301 q_lengths=190,7", "bias=1,1,T,S dtype=fp32",
        "D=128 bias=B,1,T,S layout=odd causal=1", "D=128 bias=1,1,T,S fp32=bias dropout=0.1",
        "B=1 D=256 bias=1,1,T,S fp32=bias,d_bias kv_lengths=397", "T=20 H=8 Hk=2 bias=B,H,T,S dtype=fp16"}) {
    expect_right(text("B=2 T=200 S=403 ", words));
  }
}

TEST_F(BiasGradient, ABiasOfKeysIsSummedOverTheQueries) {
  for (const char* shape : {"B,1,1,S", "1,H,1,S"})
    expect_right(text("B=3 T=200 S=333 H=4 Hk=2 causal=1 kv_starts=random bias=", shape));
}

// As in vision. A block stays with one slice of the bias, or takes several in turn.
TEST_F(BiasGradient, WindowsShareIt) {
  const int windows = on_gpu() && !on_emulator() ? 300 : 14;
  for (const char* words : {"T=49 H=3 bias=1,H,T,S", "T=144 H=2 bias=1,H,T,S"})
    expect_right(text("B=", windows, " D=32 repeats=1 deterministic=1 ", words));
  expect_right(text("N=", windows, " B=5 T=49 H=3 D=32 bias=1,B,H,T,S"));
  expect_right(text("B=", windows,
                    " T=70 S=100 H=2 D=40 Dv=56 bias=1,1,T,S fp32=bias,d_bias causal=1 dropout=0.25 ",
                    "q_lengths=random kv_lengths=random kv_starts=random d_lse=1 sinks=H"));
}

}  // namespace
}  // namespace harness
