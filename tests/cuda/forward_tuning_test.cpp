// The model of cost that ranks Hopper's forward tilings, and the choices that it leads to.
#include "cuda/hopper/forward_tuning.h"

#include <gtest/gtest.h>

#include <set>
#include <tuple>
#include <vector>

namespace heedful::cuda::hopper {
namespace {

constexpr DeviceInfo kDevice = {
    .arch = 90, .multiprocessors = 132, .shared_bytes = 227 << 10, .l2_bytes = 50 << 20};

struct Sizes {
  int64_t batch = 8;
  int32_t length = 4096;
  int32_t head_dim = 128;
  int64_t group = 1;
  bool causal = false;
};

Problem problem_of(const Sizes& sizes) {
  Problem problem;
  problem.inner_batch = sizes.batch;
  problem.heads = 32;
  problem.kv_heads = problem.heads / sizes.group;
  problem.head_dim = problem.value_dim = sizes.head_dim;
  const auto compact = [&](int64_t heads) {
    const int64_t row = heads * sizes.head_dim;
    return View{.dtype = DType::kBfloat16,
                .inner = row * sizes.length,
                .head = sizes.head_dim,
                .row = row,
                .column = 1};
  };
  problem.q = compact(problem.heads);
  problem.k = problem.v = compact(problem.kv_heads);
  for (Side* side : {&problem.queries, &problem.keys})
    side->rows = side->longest = side->typical = sizes.length;
  if (sizes.causal) problem.window_right = 0;
  return problem;
}

ForwardChoices choose(const Problem& problem) {
  return choose_forward(problem, {problem.q, {}, {}}, kDevice);
}

double clocks(const Problem& problem, const KeyStreamTiles& tiles = {}) {
  return forward_clocks(problem, tiles, kDevice.multiprocessors);
}

auto tiling_of(const ForwardChoices& c) { return std::tuple(c.query_tile, c.key_tile, c.packed_heads); }

// Each differs from the one before in little.
std::vector<Problem> many_problems() {
  std::vector<Problem> problems;
  for (const int32_t head_dim : {32, 64, 96, 128, 192, 256}) {
    for (const int32_t length : {33, 77, 130, 197, 300, 577, 1000, 5000}) {
      for (const int64_t group : {1, 4}) {
        Problem problem = problem_of({.length = length, .head_dim = head_dim, .group = group});
        problems.push_back(problem);
        problem.inner_batch = 64;
        problems.push_back(problem);
        problem.window_right = 0;
        problems.push_back(problem);
        problem.window_left = 20;
        problems.push_back(problem);
        problem.keys.lengths = {.dtype = DType::kInt32, .inner = 1};
        problems.push_back(problem);
        problem.bias = {.dtype = DType::kBfloat16, .row = round_up(length, 8), .column = 1};
        problems.push_back(problem);
        problem.dropout.threshold = 1000;
        problems.push_back(problem);
      }
    }
  }
  return problems;
}

TEST(Model, PutsLongCallsNearTheBoundOfTheTensorCores) {
  const Problem problem = problem_of({.length = 16384});
  const double flop = 4.0 * 8 * 32 * 16384 * 16384 * 128;
  const double bound = flop / 4096 / kDevice.multiprocessors;
  EXPECT_GT(clocks(problem), bound);
  EXPECT_LT(clocks(problem), 1.3 * bound);
}

TEST(Model, CountsOnlyTheTilesThatPositionsShow) {
  Problem problem = problem_of({.length = 16384, .causal = true});
  const double full = clocks(problem_of({.length = 16384}));
  EXPECT_NEAR(clocks(problem) / full, 0.5, 0.03);
  problem.window_left = 2047;
  EXPECT_NEAR(clocks(problem) / full, 0.125, 0.03);
}

TEST(Model, RunsEqualWorkTilesInWaves) {
  const auto of_batch = [](int64_t batch) { return clocks(problem_of({.batch = batch, .length = 128})); };
  EXPECT_DOUBLE_EQ(of_batch(4), of_batch(1));
  EXPECT_GT(of_batch(5), of_batch(4));
  EXPECT_DOUBLE_EQ(of_batch(9) - of_batch(5), of_batch(5) - of_batch(1));
}

TEST(Choices, PreferTilesThatTheKeysFill) {
  for (const int32_t length : {48, 80, 96, 192, 288}) {
    const ForwardChoices c = choose(problem_of({.batch = 64, .length = length, .head_dim = 64}));
    EXPECT_EQ(length % c.key_tile, 0) << length << " keys in tiles of " << c.key_tile;
  }
}

TEST(Choices, LeaveRegistersToSpeculateUnlessThatWastesKeys) {
  EXPECT_TRUE(choose(problem_of({.length = 2000, .head_dim = 256})).speculates);
  EXPECT_EQ(choose(problem_of({.length = 400, .head_dim = 256})).key_tile, 80);
}

TEST(Choices, FitSharedMemory) {
  for (const Problem& problem : many_problems()) {
    const ForwardChoices c = choose(problem);
    EXPECT_TRUE(c.decodes || c.fit(problem, problem.head_dim))
        << problem.head_dim << ", " << problem.keys.rows;
  }
}

Problem few_queries(Sizes sizes, int32_t queries) {
  Problem problem = problem_of(sizes);
  problem.queries.rows = problem.queries.longest = problem.queries.typical = queries;
  problem.keys.lengths = {.dtype = DType::kInt32, .inner = 1};
  return problem;
}

TEST(Choices, SplitKeysWhoseWalkOutlastsThePlanner) {
  EXPECT_FALSE(choose(few_queries({.length = 1024}, 40)).split_schedule);
  EXPECT_TRUE(choose(few_queries({.length = 1024 * 8}, 40)).split_schedule);
  Problem windowed = few_queries({.length = 1024 * 8, .causal = true}, 40);
  windowed.window_left = 1000;
  EXPECT_FALSE(choose(windowed).split_schedule);
}

TEST(Choices, FillAWarpWithHeadsWhereQueriesCannot) {
  EXPECT_EQ(choose(few_queries({.batch = 256, .length = 400, .group = 32}, 3)).heads_per_warp, 16);
  EXPECT_EQ(choose(few_queries({.batch = 256, .length = 400, .group = 32}, 32)).heads_per_warp, 1);
  EXPECT_EQ(choose(few_queries({.length = 200, .head_dim = 512, .group = 32}, 2)).heads_per_warp, 16);
}

// The ranking recalls its last answer.
TEST(Choices, DoNotDependOnTheCallBefore) {
  const std::vector<Problem> problems = many_problems();
  for (size_t n = 1; n < problems.size(); ++n) {
    choose(problems[n - 1]);
    const ForwardChoices after_its_like = choose(problems[n]);
    choose(problem_of({.length = 9999}));
    EXPECT_EQ(tiling_of(choose(problems[n])), tiling_of(after_its_like)) << "problem " << n;
  }
}

// Each tiling is a kernel to compile.
TEST(Choices, AreFewForAllLengths) {
  for (const int32_t head_dim : {64, 128, 256}) {
    std::set<std::tuple<int, int, int>> tilings;
    for (int32_t length = 17; length < 8192; length += 1 + length / 64)
      tilings.insert(tiling_of(choose(problem_of({.length = length, .head_dim = head_dim, .causal = true}))));
    EXPECT_LE(tilings.size(), 16) << "at head size " << head_dim;
  }
}

TEST(Choices, KeepOneKeyTileUnderBatchInvariance) {
  for (const int32_t head_dim : {64, 128, 256}) {
    std::set<int> key_tiles;
    for (const int64_t batch : {1, 64}) {
      for (const int32_t length : {1, 50, 200, 4096}) {
        Problem problem = problem_of({.batch = batch, .length = length, .head_dim = head_dim, .group = 4});
        problem.batch_invariant = true;
        key_tiles.insert(choose(problem).key_tile);
      }
    }
    EXPECT_EQ(key_tiles.size(), 1) << "at head size " << head_dim;
  }
}

}  // namespace
}  // namespace heedful::cuda::hopper
