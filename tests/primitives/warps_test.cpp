#include <bit>
#include <cmath>
#include <numeric>

#include "primitives/device.h"

namespace heedful::cuda::primitives {
namespace {

constexpr const char* kWarps = "primitives/kernels/warps.cuh";

using Warps = DeviceTest;

TEST_F(Warps, LoadAndStoreMatrices) {
  std::vector<uint16_t> rows(256);
  std::iota(rows.begin(), rows.end(), 1);
  const std::vector<uint16_t> blank(256);
  for (const bool transposed : {false, true}) {
    std::vector<uint16_t> registers(256);
    for (int i = 0; i < 256; ++i) {
      const int lane = i / 8;
      int row = lane / 4;
      int column = lane % 4 * 2 + i % 2;
      if (transposed) std::swap(row, column);
      registers[i] = rows[(31 - (i % 8 / 2 * 8 + row)) * 8 + column];
    }
    const KernelSpec load = KernelSpec(kWarps, "primitives::LoadMatrices").set("kTransposed", transposed);
    EXPECT_EQ(apply(load, {1, 32, 512}, rows, blank), registers);
    const KernelSpec store = KernelSpec(kWarps, "primitives::StoreMatrices").set("kTransposed", transposed);
    EXPECT_EQ(apply(store, {1, 32, 512}, registers, blank), rows);
  }
}

TEST_F(Warps, ShufflesVotesAndBits) {
  std::vector<int> in(32);
  for (int lane = 0; lane < 32; ++lane) in[lane] = (lane + 1) * 40503 << lane % 9;
  std::vector<int> expected;
  for (int lane = 0; lane < 32; ++lane) {
    const auto own = static_cast<uint32_t>(in[lane]);
    expected.insert(expected.end(), {in[(lane * 7 + 3) % 32], in[lane ^ 5], 0x49249249, 1, std::popcount(own),
                                     std::countr_zero(own), 31 - std::countl_zero(own), 1});
  }
  EXPECT_EQ(apply({kWarps, "primitives::Exchanges"}, {1, 32}, in, std::vector<int>(256)), expected);
}

TEST_F(Warps, AtomicAdditions) {
  std::vector<uint32_t> in(320);
  std::iota(in.begin(), in.end(), 1);
  constexpr float kSum = 160 * 321;
  EXPECT_EQ(apply({kWarps, "primitives::Atomics"}, {10, 32}, in, std::vector<float>(5)),
            (std::vector{kSum, 2 * kSum, 3 * kSum, 4 * kSum, -kSum}));
}

TEST_F(Warps, ACounterWrapsAndOutlastsItsLaunch) {
  const auto count_to_four = [&] {
    return apply({kWarps, "primitives::Counts"}, {2, 32}, std::vector<uint32_t>{4}, std::vector<uint32_t>(5));
  };
  // 64 threads leave out one number, which is one lower each time.
  for (int launch = 0; launch < 5; ++launch) {
    std::vector<uint32_t> expected(5, 13);
    expected[4 - launch] = 12;
    EXPECT_EQ(count_to_four(), expected);
  }
}

// To `digits` binary places, ties to even, in a format whose exponents go from `lowest` to `highest`.
double rounded(double x, int digits, int lowest, int highest) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int last_place = std::max(std::ilogb(x), lowest) - digits + 1;
  const double nearest = std::ldexp(std::nearbyint(std::ldexp(x, -last_place)), last_place);
  return std::abs(nearest) < std::ldexp(2, highest) ? nearest : x * INFINITY;
}

double flushed(double x) { return std::abs(x) < 0x1p-126 ? std::copysign(0, x) : x; }

void expect_near(const char* what, float x, float got, double exact, double relative, double absolute = 0) {
  const bool same = std::isnan(exact) ? std::isnan(got) : got == static_cast<float>(exact);
  EXPECT_TRUE(same || std::abs(got - exact) < relative * std::abs(exact) + absolute)
      << what << " of " << x << " is " << got << ", not " << exact;
}

TEST_F(Warps, ConversionsAndApproximations) {
  std::vector<float> in = {0,         INFINITY,   -INFINITY,  NAN,         1e-40F,   0x1.01p0F,
                           0x1.03p0F, 0x1.002p0F, 0x1.006p0F, 0x1p-25F,    0x3p-25F, 65519,
                           65520,     -127,       3.4e38F,    0x1.ffep-15F};
  for (float x = 1e-9F; in.size() < 512; x *= -1.07F) in.push_back(x);
  const auto out = apply({kWarps, "primitives::Arithmetic"}, {16, 32}, in, std::vector<float>(8 * in.size()));
  for (size_t i = 0; i < in.size(); ++i) {
    const float x = in[i];
    const double wide = x;
    const float* got = &out[8 * i];
    expect_near("bf16", x, got[0], rounded(x, 8, -126, 127), 0);
    expect_near("fp16", x, got[1], rounded(x, 11, -14, 15), 0);
    expect_near("exp2", x, got[2], flushed(std::exp2(wide)), 0x1p-21);
    expect_near("log2", x, got[3], std::log2(std::abs(flushed(x))), 0x1p-21, 0x1p-21);
    expect_near("reciprocal", x, got[4], flushed(1 / flushed(x)), 0x1p-22);
    expect_near("tanh", x, got[5], std::tanh(wide), 0x1p-11);
    expect_near("maximum", x, got[6], std::fmax(x, 1.0F), 0);
    expect_near("multiply_add", x, got[7], wide * wide - static_cast<float>(wide * wide), 0);
  }
}

TEST_F(Warps, EveryE4m3NumberAndBytePermutations) {
  std::vector<uint8_t> in(256);
  std::iota(in.begin(), in.end(), 0);
  const auto out = apply({kWarps, "primitives::Bytes"}, {2, 32}, in, std::vector<uint32_t>(6 * 64));
  for (int byte = 0; byte < 256; ++byte) {
    const int exponent = byte / 8 % 16;
    double size = exponent == 0 ? std::ldexp(byte % 8, -9) : std::ldexp(8 + byte % 8, exponent - 10);
    if (byte % 128 == 127) size = NAN;
    const auto got = std::bit_cast<float>(out[byte / 4 * 6 + byte % 4]);
    expect_near("e4m3", static_cast<float>(byte), got, byte < 128 ? size : -size, 0);
    EXPECT_EQ(out[byte / 4 * 6 + 5] >> byte % 4 * 8 & 0xff, byte == 255 ? 127 : byte);
  }
  for (uint32_t n = 0; n < 64; ++n)
    EXPECT_EQ(out[6 * n + 4], 4 * n | (4 * n + 3) << 8 | 0xdd << 16 | (4 * n + 1) << 24);
}

}  // namespace
}  // namespace heedful::cuda::primitives
