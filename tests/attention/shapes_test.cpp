// Shapes and layouts that have broken other libraries.
#include <algorithm>
#include <numeric>

#include "harness/random.h"
#include "target.h"

namespace harness {
namespace {

using Shapes = Served;
// These take seconds, or gigabytes of address space.
using Large = Served;

TEST_F(Shapes, AnySizeMayBeZero) {
  for (const char* sizes : {"T=4 S=0", "T=4 S=0 causal=1", "T=0 S=4", "B=0", "N=0 B=2", "T=0 S=0"}) {
    expect_right(sizes);
    expect_right(text(sizes, " bias=1,1,1,1 sinks=H d_lse=1"));
    expect_right(text(sizes, " bias=B,H,T,S mask=B,H,T,S sinks=B,H"));
    expect_right(text(sizes, " op=scores bias=1,1,1,S"));
    expect_right(text(sizes, " op=merge"));
  }
  expect_right("B=0 q_packed=random kv_packed=random margin=5");
  expect_right("B=2 S=0 page=16 T=1");
}

TEST_F(Shapes, PackedSequencesMayBeEmpty) {
  for (const int size : {128, 256})
    expect_right(text("B=3 T=8 H=4 Hk=1 q_packed=0,8,0 kv_packed=8,8,8 D=", size));
}

// Few enough work tiles that Hopper does not sort the sequences, on the emulator too.
TEST_F(Shapes, ASmallRaggedCall) {
  for (const char* words :
       {"q_packed=200,0 kv_packed=150,50", "q_lengths=3,250 kv_lengths=0,130 kv_starts=0,70"})
    expect_right(text("B=2 T=250 S=250 H=2 Hk=1 causal=1 ", words));
}

TEST_F(Shapes, SequencesThatShareAMaskMayDifferInLookback) {
  expect_right("B=4 T=400 S=400 H=2 causal=1 lookback=B mask=1,1,T,S");
}

TEST_F(Shapes, AWrongHintChangesNoResult) {
  for (const int hint : {-1, 0, 1, 64, 1 << 30}) {
    for (const char* lengths :
         {"", "q_lengths=300,1,140 kv_lengths=random", "q_packed=300,1,140 kv_packed=same"}) {
      expect_right(text("B=3 T=300 causal=1 max_q_len=", hint, " max_kv_len=", hint, " ", lengths));
    }
  }
}

TEST_F(Shapes, TheOutputGradientMayHaveAnyStrides) {
  for (const char* storage :
       {"layout=bhtd", "layout=stepped", "layout=transposed", "layout=reversed", "expand=d_out"}) {
    expect_right(text("dtype=fp16 B=2 T=32 H=4 Hk=1 D=128 ", storage));
  }
}

TEST_F(Shapes, ABiasNeedNotBeAligned) {
  for (const char* layout : {"compact", "odd"})
    expect_right(text("dtype=fp16 H=16 T=43 bias=B,H,T,S layout=", layout));
}

TEST_F(Shapes, ABiasGradientIsSummedOverEachBroadcastAxis) {
  for (int ones = 0; ones < 16; ++ones) {
    const auto axis = [&](int bit, const char* name) { return (ones >> bit & 1) != 0 ? "1" : name; };
    expect_right(
        text("B=2 H=3 T=5 S=7 bias=", axis(0, "B"), ",", axis(1, "H"), ",", axis(2, "T"), ",", axis(3, "S")));
  }
}

TEST_F(Shapes, OnlyTheBiasMayTrain) { expect_right("B=3 H=2 T=150 bias=1,H,T,S omit=d_q,d_k,d_v"); }

TEST_F(Shapes, TwoBatchAxesBroadcastSeparately) {
  expect_right("N=2 B=3 H=2 T=70 D=32 bias=N,1,H,T,S mask=N,B,1,1,S");
  expect_right("N=3 B=2 H=2 T=16 bias=1,1,1,T,S expand=k,v");
}

TEST_F(Shapes, AKeyMaskBroadcasts) { expect_right("B=4 H=4 T=32 D=16 mask=B,1,1,S"); }

TEST_F(Shapes, NoCallRemembersTheLayoutOfAnother) {
  for (const char* words :
       {"layout=compact", "layout=padded", "dtype=fp16", "layout=bhtd", "layout=compact"}) {
    expect_right(text("H=2 T=128 ", words));
  }
}

TEST_F(Shapes, HeadSizesRunFrom1To576) {
  for (const char* sizes : {"D=1", "D=128", "D=576 Dv=512", "D=1 Dv=576"}) {
    expect_right(text("B=2 H=2 T=64 causal=1 ", sizes));
    expect_right(text("B=2 H=2 T=64 causal=1 dtype=fp32 ", sizes));
  }
}

// There are more heads than a GPU works on at once, so their sums may take turns in the workspace.
class ManyHeads : public Served, public testing::WithParamInterface<const char*> {};

TEST_P(ManyHeads, ShareTheWorkspace) {
  const int heads = on_emulator() || backend() != "hopper" ? 8 : 256;
  expect_right(text("B=4 T=200 S=330 D=8 H=", heads, " ", GetParam()));
}

INSTANTIATE_TEST_SUITE_P(Shapes, ManyHeads,
                         testing::Values("", "causal=1 deterministic=1", "q_packed=random kv_packed=random",
                                         "mask=B,1,T,S", "B=1 causal=1 D=136 Dv=8"));

// Hopper sends the gradient of such queries in two parts, and has no register to spare.
TEST_F(Shapes, KeysMayBeWiderThanValues) {
  for (const char* words :
       {"D=192 Dv=128 deterministic=1 fp32=d_q,d_k,d_v",
        "D=192 Dv=128 deterministic=1 fp32=d_q,d_k,d_v shift=15", "dtype=fp16 D=136 Dv=8 left=150",
        "D=168 Dv=72 causal=1 q_packed=random kv_packed=random sinks=H d_lse=1"}) {
    expect_right(text("B=2 T=330 S=400 Hk=2 H=4 ", words));
  }
}

// On Hopper, dQ then comes from a stored dS, a few heads at a time.
TEST_F(Shapes, HeadsUpTo256MayOutgrowTheScratch) {
  const int heads = on_gpu() && !on_emulator() ? 16 : 4;
  for (const char* words : {"causal=1", "left=200 right=10 diagonal=-70"})
    expect_right(text("B=2 T=900 S=830 D=256 H=", heads, " Hk=", heads / 2, " ", words));
}

// With lengths on the device, Hopper cuts long walks. It gives a warp the heads of a large group.
TEST_F(Shapes, FewQueriesFillTheGpu) {
  expect_right("B=2 T=30 S=4100 H=2 Hk=1 kv_lengths=4100,200 causal=1 backward=0");
  expect_right(text("B=", on_gpu() && !on_emulator() ? 90 : 4, " T=3 S=300 H=32 Hk=1 causal=1 backward=0"));
}

// Hopper splits the keys for dQ, and sums the parts.
TEST_F(Shapes, FewWideQueriesMaySeeManyKeys) {
  expect_right("B=1 T=30 S=1100 H=1 D=192 causal=1");
  if (!on_emulator()) expect_right("B=2 T=150 S=2500 H=6 Hk=2 D=256 Dv=200 mask=B,1,T,S fp32=d_q");
}

// Hopper stores their scores a chunk at a time. The emulator's chunks are small, so these take several.
TEST_F(Shapes, WideHeadsTrain) {
  for (const char* words :
       {"T=1400 causal=1 deterministic=1 repeats=1", "T=500 S=1500 H=2 left=300 right=20 diagonal=400",
        "B=5 T=400 H=2 q_packed=random kv_packed=random margin=3 causal=1 sinks=H d_lse=1",
        "B=3 T=400 q_lengths=random kv_lengths=random kv_starts=random diagonals=B causal=1",
        "T=100 S=1700 H=4 Hk=1 omit=d_v", "T=900 H=2 Hk=1 segments=4 mask=1,H,T,S"}) {
    expect_right(text("D=320 Dv=128 ", words));
  }
}

TEST_F(Shapes, WideHeadsTrainOnListsOfTokens) {
  for (const char* words :
       {"T=7 H=64 D=576 Dv=512 latent=1 sinks=H",
        "B=3 T=5 H=128 D=320 Dv=128 causal=1 q_packed=random kv_packed=random margin=2"}) {
    if (serves(Feature::kLists)) expect_right(text("Hk=1 S=200 indices=B,1 K=100 ", words));
  }
}

TEST_F(Shapes, FewQueriesReadLongCaches) {
  for (const char* words :
       {"T=1 H=8 Hk=2", "T=4 H=4 Hk=1 causal=1 page=16", "T=1 H=16 Hk=1 left=700 sinks=H page=5"}) {
    expect_right(text("B=3 S=2100 kv_lengths=2100,3,900 backward=0 repeats=1 ", words));
  }
}

TEST_F(Shapes, ValuesMayBeAViewOfTheKeys) {
  expect_right("latent=1 H=16 Hk=1 T=2 S=200 D=576 Dv=512 causal=1 page=64 omit=lse_residual");
  expect_right("latent=1 H=2 Hk=1 T=70 D=192 Dv=128 causal=1");
}

TEST_F(Shapes, OneCallServesPrefillsDraftsAndDecodes) {
  for (const char* words : {"H=4 Hk=1 page=16", "H=6 Hk=2 D=128 page=1 left=200 sinks=H", "H=2 page=256"}) {
    expect_right(
        text("B=9 T=150 S=700 q_packed=mixed kv_lengths=700,150,400,613 causal=1 omit=lse_residual ", words));
  }
}

// On the CPU these are errors. Here only the guards around the results can tell.
TEST_F(Shapes, WildIndicesAreClampedOnTheGpu) {
  if (!on_gpu() || backend() == "cudnn") GTEST_SKIP() << "only our GPU kernels clamp indices";
  for (const char* words : {"q_lengths=1 kv_lengths=1 kv_starts=1 causal=1 diagonals=B",
                            "q_packed=70 kv_packed=70 bias=1,H,T,S", "q_packed=70 kv_packed=70 D=320 Dv=128",
                            "T=2 H=64 Hk=1 q_packed=2 kv_packed=2 D=320 Dv=128 indices=B,1",
                            "T=2 S=200 page=16", "S=200 page=16"}) {
    for (int seed = 0; seed < 4; ++seed) {
      Inputs inputs = inputs_of(text("B=4 H=2 T=70 poison=0 ", words));
      Random random(seed, "wild");
      for (auto& [name, array] : inputs.arrays) {
        if (array.dtype != HEEDFUL_INT32) continue;
        array.fill(
            [&](const Index&) { return random.one_of({INT32_MIN, -1, 0, 30, 71, 200, 300, INT32_MAX}); });
      }
      EXPECT_NO_THROW(run_only(inputs)) << words;
    }
  }
}

TEST_F(Large, RowsOfABiasOrMaskMayLieBeyond32Bits) {
  for (const char* name : {"bias", "mask", "d_bias"}) {
    expect_right(text(
        "T=257 S=64 bias=1,1,T,S mask=1,1,T,S pattern=random far_axis=2 far_stride=16777216 far=", name));
  }
}

TEST_F(Large, PackedRowsMayLieBeyond32Bits) {
  expect_right("B=2 T=2048 S=64 q_packed=2048,64 kv_packed=64,64 far=d_out far_axis=0 far_stride=1048576");
  for (const char* names : {"q,out", "k,v", "d_q,d_k", "d_v"}) {
    expect_right(text("B=2 T=200 q_packed=200,64 kv_packed=same far_axis=0 far_stride=8388608 far=", names));
  }
}

TEST_F(Large, SequencesAndPagesMayLieBeyond32Bits) {
  expect_right("B=5 far=k,v far_axis=0 far_stride=1073741824");
  expect_right("B=1 T=1 S=48 page=16 far=k,v far_axis=0 far_stride=1073741824");
  for (const char* names : {"q,out", "d_out,lse", "d_q,d_k", "d_v"}) {
    expect_right(text("B=3 far_axis=0 far_stride=1073741824 far=", names));
  }
}

TEST_F(Large, BatchAndHeadsMayPass65535) {
  expect_right("dtype=fp16 B=65535 T=4 D=8 backward=0");
  expect_right("dtype=fp16 B=65536 T=4 D=8 dropout=0.5");
  expect_right("dtype=fp32 H=65536 T=10 D=2");
}

// A mask drawn from head * T * S + i * S + j in 32 bits would be the same in both heads.
TEST_F(Large, DropoutDiffersBetweenHeadsAndAgreesBetweenPasses) {
  Inputs inputs =
      inputs_of(text("H=2 Hk=1 T=65536 D=16 gain=0 dropout=0.5", on_gpu() ? "" : " left=64 right=64"));
  const Arrays results = run_only(inputs);
  if (results.empty()) return;
  const std::vector<double>& out = results.at("out").values;
  const auto second_head = out.begin() + std::ssize(out) / 2;
  const auto equal =
      std::inner_product(out.begin(), second_head, second_head, 0.0, std::plus(), std::equal_to());
  EXPECT_LT(equal, 0.05 * static_cast<double>(out.size()));

  const auto dot = [](const std::vector<double>& a, const std::vector<double>& b) {
    return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
  };
  // With two masks, the difference would be about as large as this norm.
  EXPECT_NEAR(dot(out, inputs["d_out"].values), dot(results.at("d_v").values, inputs["v"].values),
              0.02 * std::sqrt(dot(out, out)));
}

}  // namespace
}  // namespace harness
