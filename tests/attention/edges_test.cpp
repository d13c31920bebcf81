// Lengths on either side of every tile edge, for each class of head size and for all pairs of options.
#include <array>
#include <bit>

#include "target.h"

namespace harness {
namespace {

constexpr std::array<int, 26> kLengths = {0,  1,  15, 16, 17,  31,  32,  33,  63,  64,  65,  79,  80,
                                          81, 95, 96, 97, 127, 128, 129, 191, 192, 193, 255, 256, 257};

// Each step pairs every length with another.
int partner(size_t i, size_t step) { return kLengths[(i + step) % kLengths.size()]; }

std::string all_lengths(size_t step) {
  std::string list;
  for (size_t i = 0; i < kLengths.size(); ++i) list += text(i == 0 ? "" : ",", partner(i, step));
  return list;
}

class Edges : public Served, public testing::WithParamInterface<const char*> {};

TEST_P(Edges, Dense) {
  for (size_t i = 0; i < kLengths.size() && !HasFailure(); ++i) {
    expect_right(text(GetParam(), " T=", kLengths[i], " S=", partner(i, 11)));
    expect_right(text(GetParam(), " causal=1 T=", kLengths[i]));
    expect_right(text(GetParam(), " causal=1 T=", kLengths[i], " S=", partner(i, 7)));
  }
}

TEST_P(Edges, Ragged) {
  const std::string batch = text(GetParam(), " T=257 B=", kLengths.size());
  expect_right(text(batch, " q_lengths=", all_lengths(0), " kv_lengths=", all_lengths(5)));
  expect_right(text(batch, " causal=1 q_packed=", all_lengths(0), " kv_packed=", all_lengths(24)));
}

INSTANTIATE_TEST_SUITE_P(Heads, Edges,
                         testing::Values("D=64", "dtype=fp16 D=128", "D=256", "D=192 Dv=128",
                                         "dtype=fp16 D=32", "D=72 Dv=96", "dtype=fp32 D=64",
                                         "dtype=fp32 D=37 Dv=5", "dtype=fp64 D=24"));

// Each option is off in two of six rows, and no two in the same two. So any two are on together in some row,
// and each is on without the other in some row.
constexpr size_t kMixedRows = 6;
constexpr std::array kOptions = {"causal=1",
                                 "left=100 right=40",
                                 "softcap=5",
                                 "bias=1,H,T,S",
                                 "q_lengths=random kv_lengths=random kv_starts=random",
                                 "mask=B,1,T,S",
                                 "alibi=H",
                                 "sinks=H",
                                 "dropout=0.25",
                                 "segments=2",
                                 "deterministic=1",
                                 "q_packed=random kv_packed=random margin=3",
                                 "Hk=1",
                                 "d_lse=1",
                                 "fp32=out,d_q,d_k,d_v"};
static_assert(kOptions.size() <= kMixedRows * (kMixedRows - 1) / 2);

// Few enough kernel variants for the emulator to build them all.
std::vector<std::string> covering_rows() {
  std::vector<std::string> rows = {"D=64",       "dtype=fp16 D=128", "D=192 Dv=128",
                                   "D=32 Dv=96", "dtype=fp16 D=64",  "D=256"};
  size_t option = 0;
  for (unsigned off = 0; off < 1U << kMixedRows && option < kOptions.size(); ++off) {
    if (std::popcount(off) != 2) continue;
    for (size_t row = 0; row < kMixedRows; ++row) {
      if ((off >> row & 1U) == 0) rows[row] += text(" ", kOptions[option]);
    }
    ++option;
  }
  rows.insert(rows.end(), {"dtype=fp16 D=64", "D=128 causal=1 Hk=1", "D=192 Dv=128 causal=1 Hk=1",
                           "D=128 causal=1 Hk=1 page=16 kv_lengths=random",
                           "dtype=fp32 D=37 Dv=20 causal=1 bias=B,1,1,S layout=odd"});
  return rows;
}

class Pairs : public Served, public testing::WithParamInterface<std::string> {};

TEST_P(Pairs, AtTileEdges) {
  // Each row takes another third of the lengths.
  for (size_t i = GetParam().size() % 3; i < kLengths.size() && !HasFailure(); i += 3) {
    expect_right(text("B=2 H=2 ", GetParam(), " T=", kLengths[i], " S=", partner(i, 10), " seed=", i));
  }
  expect_right(text("B=3 H=2 ", GetParam(), " T=290 S=330"));
}

INSTANTIATE_TEST_SUITE_P(Options, Pairs, testing::ValuesIn(covering_rows()));

}  // namespace
}  // namespace harness
