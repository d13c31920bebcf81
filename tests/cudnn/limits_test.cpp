// The limits that depend on cuDNN's version or on sizes too large to run.
#include "cudnn/limits.h"

#include <gtest/gtest.h>

#include <set>
#include <utility>

#include "core/sequence.h"
#include "cudnn/pass.h"

namespace heedful::cuda::cudnn {
namespace {

class Limits : public testing::Test {
 protected:
  Limits() {
    problem.heads = problem.kv_heads = 1;
    problem.head_dim = problem.value_dim = 128;
    problem.q.dtype = problem.k.dtype = problem.v.dtype = results.out.dtype = DType::kBfloat16;
    problem.dropout.steps[1] = problem.dropout.steps[2] = 1;
    resize(2048, 2048);
  }

  void resize(int32_t queries, int32_t keys) {
    problem.queries.rows = problem.queries.longest = problem.queries.typical = queries;
    problem.keys.rows = problem.keys.longest = problem.keys.typical = keys;
  }

  bool serves(int version, bool backward = true) const {
    return known_limit({problem, results, {}, {HEEDFUL_DEVICE_CUDA, 0}, backward}, version) == nullptr;
  }

  Problem problem;
  Results results;
};

TEST_F(Limits, DropoutAvoidsItsFaultyVersions) {
  problem.dropout.threshold = 100;
  EXPECT_TRUE(serves(91100));
  EXPECT_FALSE(serves(91101));
  EXPECT_FALSE(serves(91301));
  EXPECT_TRUE(serves(91400));
}

TEST_F(Limits, WindowsAvoidTheirFaultyVersion) {
  problem.window_left = 100;
  EXPECT_FALSE(serves(91400));
  EXPECT_TRUE(serves(91401));
  problem.window_right = 0;
  EXPECT_TRUE(serves(91400));
}

TEST_F(Limits, PackedGradientsAvoidTheirFaultyVersions) {
  problem.queries.offsets.dtype = problem.keys.offsets.dtype = DType::kInt32;
  EXPECT_FALSE(serves(91701));
  EXPECT_TRUE(serves(91701, false));
  EXPECT_TRUE(serves(91800));
}

TEST_F(Limits, MemoryStaysLinear) {
  problem.deterministic = true;
  EXPECT_TRUE(serves(91900));
  resize(32768, 32768);
  EXPECT_FALSE(serves(91900));
  EXPECT_TRUE(serves(91900, false));
}

TEST_F(Limits, NoIndexPasses32Bits) {
  problem.v.row = 1 << 20;
  EXPECT_TRUE(serves(91900));
  resize(2048, 2049);
  EXPECT_FALSE(serves(91900));
}

TEST_F(Limits, AThousandLengthsShareFewPlans) {
  problem.window_right = 0;
  std::set<Graph> graphs;
  for (int length = 1000; length < 2000; ++length) {
    resize(length, length + length % 7);
    for (View* view : {&problem.q, &problem.k, &problem.v, &results.out})
      *view = {.dtype = DType::kBfloat16, .row = 128, .column = 1};
    Call call = Call::measuring({HEEDFUL_DEVICE_CUDA, 0});
    graphs.insert(lay_out({problem, results, {}, call.device()}, 91900, call).graph);
  }
  EXPECT_LT(graphs.size(), 30);
}

TEST_F(Limits, ABandKeepsExactlyTheKeysOfTheWindow) {
  int bands = 0;
  for (int n = 0; n < 5 * 5 * 5 * 5 * 12; ++n) {
    int rest = n;
    const auto draw = [&](int count) { return std::exchange(rest, rest / count) % count; };
    const int queries = 1 + draw(5);
    resize(queries, 1 + draw(5));
    for (int64_t* side : {&problem.window_left, &problem.window_right}) {
      const int size = draw(5);
      *side = size == 4 ? kUnbounded : size;
    }
    problem.diagonal = draw(12) - 6;
    problem.bottom_right = problem.diagonal == -6;
    const std::optional<Band> band = band_of(problem, n % 2 == 0);
    if (!band) continue;
    ++bands;
    const Sequence sequence = sequence_of(problem, {});
    for (int i = 0; i < queries; ++i) {
      const Range keys = sequence.keys_seen_by({i, i + 1});
      for (int j = 0; j < problem.keys.rows; ++j) {
        const int distance = j - i - (band->bottom_right ? problem.keys.rows - queries : 0);
        ASSERT_EQ(distance > -band->left.value_or(99) && distance <= band->right.value_or(99),
                  j >= keys.begin && j < keys.end)
            << "case " << n;
      }
    }
  }
  EXPECT_GT(bands, 3000);
}

}  // namespace
}  // namespace heedful::cuda::cudnn
