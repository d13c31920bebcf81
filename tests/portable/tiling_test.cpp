#include "cuda/portable/tiling.h"

#include <gtest/gtest.h>

namespace heedful::cuda::portable {
namespace {

void expect_usable(Pass pass, const Problem& problem, int shared_bytes) {
  const Tiling t = choose_tiling(pass, problem, shared_bytes);
  const bool fits = shared_map(pass, t).bytes <= shared_bytes;
  // What Tile::fill asks of the rows that it copies.
  const auto fills = [&](int rows) { return rows % (t.threads() / 8) == 0 || t.threads() / 8 % rows == 0; };
  const bool joins =
      t.stages == 2 && !t.own_in_registers && t.step >= 4 * t.row_warps && t.row_warps % 4 == 0;
  ASSERT_TRUE(fits && fills(t.step) && fills(t.own_rows()) && t.step % 16 == 0 && t.threads() >= 128 &&
              t.threads() <= 256 && (joins || pass != Pass::kAllGradients))
      << "pass " << static_cast<int>(pass) << ", " << size_of(t.dtype) << "-byte elements, D " << t.head_dim
      << ", Dv " << t.value_dim << ", " << shared_bytes << " bytes";
}

void expect_all_passes_usable(const Problem& problem) {
  for (const int kilobytes : {99, 163, 227}) {
    for (const Pass pass : {Pass::kForward, Pass::kQueryGradients, Pass::kKeyGradients, Pass::kScoreSums}) {
      expect_usable(pass, problem, kilobytes * 1024);
    }
    if (can_join_gradients(problem)) expect_usable(Pass::kAllGradients, problem, kilobytes * 1024);
  }
}

TEST(Tiling, EveryPairOfHeadSizesFitsEveryCard) {
  for (const DType dtype : {DType::kBfloat16, DType::kFloat32}) {
    for (int options = 0; options < 3; ++options) {
      Problem problem;
      problem.q.dtype = dtype;
      problem.modifiers.softcap = options;
      if (options == 2) problem.bias = {.dtype = dtype, .row = 1};
      for (problem.head_dim = 4; problem.head_dim <= 576; problem.head_dim += 4) {
        for (problem.value_dim = 0; problem.value_dim <= 576 && !HasFailure(); problem.value_dim += 4) {
          expect_all_passes_usable(problem);
        }
      }
    }
  }
}

}  // namespace
}  // namespace heedful::cuda::portable
