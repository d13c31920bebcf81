// Inputs of which a back end skips much: it must skip nothing that counts.
#include <cmath>

#include "harness/number.h"
#include "target.h"

namespace harness {
namespace {

using Sparsity = Served;

// Training; and over pages, decoding and a few more queries, which Hopper gives to different kernels.
void expect_right_in_each_pass(const std::string& words) {
  expect_right("B=2 H=2 Hk=1 T=400 S=530 D=32 " + words);
  for (const int queries : {2, 12}) {
    expect_right(
        text("B=2 H=4 Hk=2 S=900 D=32 page=16 kv_lengths=900,500 omit=lse_residual T=", queries, " ", words));
  }
}

TEST_F(Sparsity, MasksMayHaveBlocks) {
  for (const char* words :
       {"pattern=blocks mask=B,H,T,S", "pattern=global mask=1,1,T,S causal=1 kv_starts=5,70",
        "pattern=blocks mask=1,H,T,S block_rows=64 block_keys=64",
        "pattern=random mask=B,1,T,S block_rows=128 block_keys=128"}) {
    expect_right_in_each_pass(words);
  }
}

// On a device with a tiny L2, only some of these tiles have their bits found beforehand.
TEST_F(Sparsity, AllTilesMayBePartial) {
  expect_right("H=2 Hk=1 T=450 S=6000 D=8 mask=1,1,T,S pattern=random");
}

// The backward pass cuts its last work tiles again, by heads and by queries, unless their lists are short.
TEST_F(Sparsity, FewKeysMayHaveLongLists) {
  for (const char* words :
       {"B=2 H=4 Hk=2 T=1700 mask=B,1,T,S pattern=blocks", "H=3 T=3300 mask=1,1,T,S pattern=random",
        "H=4 Hk=2 T=3300 mask=1,H,T,S pattern=global", "H=1 T=1400 mask=1,1,T,S pattern=blocks",
        "H=1 T=2000 mask=1,1,T,S pattern=global deterministic=1 repeats=1"}) {
    expect_right(text("S=330 D=72 Dv=8 ", words));
  }
}

TEST_F(Sparsity, SegmentsMayHaveAnyIds) {
  for (const char* words : {"ids=any segments=8", "ids=any segments=8 int64=all", "ids=separated segments=6",
                            "ids=scattered segments=3", "ids=scattered segments=300"}) {
    expect_right_in_each_pass(words);
    expect_right(text("B=3 T=300 D=32 q_packed=300,45,200 kv_packed=same ", words));
  }
}

// With `blocks`, some rows have nothing but the low number.
TEST_F(Sparsity, ABiasMayBeAnAdditiveMask) {
  for (const char* words :
       {"additive=inf bias=B,1,T,S", "additive=lowest bias=1,1,T,S", "additive=both bias=1,H,T,S fp32=bias",
        "additive=lowest bias=B,1,1,S causal=1", "additive=lowest bias=1,1,T,S sinks=H pattern=tiles"}) {
    expect_right_in_each_pass(text("pattern=blocks ", words));
  }
}

TEST_F(Sparsity, ShortPaddedRowsOfTheLowestNumberHaveFiniteGradients) {
  expect_right(
      "N=2 B=2 T=8 H=16 Hk=1 causal=1 bias=B,1,T,S additive=lowest q_lengths=random fp32=bias seed=7");
}

// The first row's score for the last key is 2^17, which outweighs the lowest fp16 number.
TEST_F(Sparsity, AScoreMayOutweighTheLowestNumber) {
  Inputs inputs = inputs_of("dtype=fp16 T=200 S=520 bias=1,1,T,S backward=0");
  inputs.arrays["bias"].fill(
      [](const Index& at) { return at[kColumn] < 128 ? 0 : lowest_of(HEEDFUL_FLOAT16); });
  inputs.arrays["q"].fill([](const Index& at) { return at[kRow] == 0 ? 128 : 0; });
  inputs.arrays["k"].fill([](const Index& at) { return at[kRow] == 519 ? 128 : 0; });
  inputs.arrays["v"].fill([](const Index& at) { return at[kRow] == 519 ? 1 : 0; });
  const Arrays results = run_only(inputs);
  if (results.empty()) return;
  EXPECT_EQ((results.at("out")[{0, 0, 0, 0}]), 1);
  EXPECT_EQ((results.at("out")[{0, 0, 0, 1}]), 0);
}

TEST_F(Sparsity, ABiasOrAMaskMayHaveASliceForEachKeyHead) {
  if (!serves(Feature::kKeyHeadSlices)) GTEST_SKIP() << "this back end needs a slice for each query head";
  for (const char* words : {"bias=B,Hk,T,S", "bias=1,Hk,1,S mask=B,Hk,T,S", "bias=1,Hk,T,1 d_lse=1",
                            "op=scores bias=1,Hk,T,S mask=1,Hk,T,S"}) {
    expect_right(text("B=2 H=6 Hk=2 T=150 S=200 D=32 ", words));
    expect_right(text("B=2 H=6 Hk=2 T=2 S=300 D=32 backward=0 omit=lse_residual ", words));
  }
}

TEST_F(Sparsity, ListsNameBlocksOrTokens) {
  if (!serves(Feature::kLists)) GTEST_SKIP() << "this back end takes no kv_indices";
  for (const char* words : {"indices=B,H index_rows=128 index_keys=128 K=2",
                            "indices=1,1 index_rows=64 index_keys=64 K=3 causal=1 kv_starts=5,70",
                            "indices=B,Hk index_keys=64 K=4 causal=1", "indices=B,Hk K=130 sinks=H"}) {
    expect_right_in_each_pass(words);
  }
  for (const char* rows : {"1", "64"}) {
    expect_right(
        text("B=3 H=4 Hk=2 T=150 S=400 D=32 q_packed=150,1,70 kv_packed=400,100,0 margin=3 "
             "indices=B,Hk index_keys=64 index_rows=",
             rows));
  }
}

// Hopper sorts such lists by key tile. These cases take several chunks, and blocks share a tile's queries.
TEST_F(Sparsity, EachQueryMayListItsOwnBlocks) {
  if (backend() != "hopper") GTEST_SKIP() << "this back end treats them as any other lists";
  for (const char* words :
       {"H=16 Hk=1 T=200 S=530 D=128 causal=1 d_lse=1", "H=16 Hk=1 T=60 S=300 D=128 gain=100",
        "B=2 H=8 Hk=2 T=300 S=330 index_keys=64 left=200 right=20 kv_starts=5,70 q_lengths=300,33 "
        "dtype=fp16 deterministic=1 repeats=1",
        "B=3 H=12 Hk=2 T=150 S=400 D=136 Dv=72 index_keys=256 q_packed=150,1,70 kv_packed=400,100,0 margin=3 "
        "sinks=B,H deterministic=1 repeats=1",
        "B=2 H=2 Hk=1 T=70 S=500 indices=B,H index_rows=3 page=16 kv_lengths=500,300 causal=1 left=150 "
        "unseen=nan max_logits=1",
        "B=2 H=8 Hk=1 T=90 S=300 causal=1 mask=B,1,1,S",
        "B=2 H=4 Hk=1 T=70 S=300 index_keys=64 q_packed=70,20 kv_packed=300,150 mask=B,1,1,S "
        "block_keys=64"}) {
    const Arrays results = expect_right(text("indices=B,Hk index_keys=128 K=3 ", words));
    EXPECT_FALSE(results.empty()) << "declined: " << words;
  }
}

// Naming every key as often changes no weight.
TEST_F(Sparsity, ARepeatedEntryStaysInBoundsOnAGpu) {
  if (!serves(Feature::kLists) || !on_gpu()) GTEST_SKIP() << "this back end refuses it";
  Inputs inputs = inputs_of("H=16 Hk=1 T=100 S=300 D=128 indices=B,Hk index_keys=128 K=4");
  inputs.arrays["kv_indices"].fill([](const Index&) { return 2; });
  inputs.arrays["v"].fill([](const Index& at) { return at[kRow] >= 256 ? 1 : 0; });
  const Arrays results = run_only(inputs);
  for (int64_t row = 0; row < 100; ++row) EXPECT_NEAR((results.at("out")[{0, 0, 0, row}]), 1, 0.01);
}

TEST_F(Sparsity, ListsOfTokensReachAWideLatent) {
  if (!serves(Feature::kLists)) GTEST_SKIP() << "this back end takes no kv_indices";
  for (const char* words : {"T=12 deterministic=1 repeats=1", "T=1 page=64 omit=lse_residual"}) {
    expect_right(text("H=20 Hk=1 S=260 D=576 Dv=512 indices=B,1 K=110 causal=1 sinks=H ", words));
  }
}

using LongKeys = Served;

// On a device with a tiny L2, lists of these tiles would outgrow q, so the kernels ask the tile map instead.
TEST_F(LongKeys, AreWalkedSparsely) {
  expect_right("T=130 S=70000 D=8 segments=200 ids=separated deterministic=1");
  expect_right("T=130 S=70000 D=8 mask=1,1,T,S block_rows=512 block_keys=512 pattern=global");
}

TEST_F(Sparsity, LargeGroupsGatherTokensInInference) {
  if (!serves(Feature::kLists)) GTEST_SKIP() << "this back end takes no kv_indices";
  for (const char* words : {"D=576 Dv=512 latent=1 sinks=H", "D=512 Dv=256 page=16 q_packed=3,2"}) {
    const Arrays results =
        expect_right(text("B=2 T=3 S=300 H=64 Hk=1 indices=B,1 K=150 causal=1 backward=0 ", words));
    EXPECT_FALSE(results.empty()) << "declined: " << words;
  }
}

}  // namespace
}  // namespace harness
