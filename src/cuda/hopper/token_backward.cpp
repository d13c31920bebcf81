// The backward pass over lists of single tokens, for wide heads in large groups.
#include "cuda/hopper/forward_tuning.h"
#include "cuda/hopper/passes.h"
#include "cuda/hopper/sweep.h"
#include "cuda/hopper/variants.h"
#include "cuda/kernels/hopper/token_params.h"

namespace heedful::cuda::hopper {
namespace {

struct TokenChoices {
  float lead = 0;  // in steps
  bool prefetches_sums = false;
};

template <class Visit>
void for_each_choice(TokenChoices& choices, Visit visit) {
  visit("lead", choices.lead);
  visit("prefetches_sums", choices.prefetches_sums);
}

// Additions that miss L2 are three times as slow. Keeping pace and prefetching cost time where none would.
TokenChoices choose_pace(const Problem& problem, const DeviceInfo& device, int columns) {
  const Side& side = problem.keys;
  const int64_t keys = lesser<int64_t>(
      side.typical, side.offsets.given() ? int64_t{2} * side.rows / problem.inner_batch : side.rows);
  const double caches = 4.0 * columns * static_cast<double>(keys) / static_cast<double>(device.l2_bytes);
  // Of the additions of blocks that keep pace, this share is the first to a key.
  const double first = static_cast<double>(keys) / device.multiprocessors / greater(problem.index_count, 1);
  TokenChoices choices{.prefetches_sums = caches > 2 && first > 1.0 / 6};
  if (caches > 0.75) choices.lead = choices.prefetches_sums ? 1.4F : 2;
  return swept("backward.tokens", choices);
}

int64_t row_count(const Extents& extents) {
  return extents.outer * extents.inner * extents.heads * extents.rows;
}

}  // namespace

std::optional<std::string> decline_token_backward(const Problem& problem) {
  if (problem.deterministic) return "deterministic with kv_indices";
  if (greater(element_count(query_extents(problem, 1)), element_count(key_extents(problem, 1))) > 2e9 ||
      problem.index_count > 1e9) {
    return "more than 10^9 rows or entries with kv_indices";
  }
  return std::nullopt;
}

void token_backward(Launcher& launcher, const BackwardParams& common, DType type) {
  Call& call = launcher.call();
  const Problem& problem = common.problem;
  const Gradients& gradients = common.gradients;
  row_deltas(launcher, problem, common.results, gradients, common.deltas);
  const int key_columns = gradients.d_k.given() ? problem.head_dim : 0;
  const int value_columns = gradients.d_v.given() ? problem.value_dim : 0;
  if (key_columns + value_columns == 0 && !gradients.d_q.given()) return;
  const bool values_in_keys = values_are_in_keys(problem);
  const TokenChoices choices = choose_pace(problem, launcher.device(), key_columns + value_columns);
  const int blocks = launcher.device().multiprocessors;

  TokenParams params{problem, common.results, gradients, common.deltas, common.constants, {}};
  params.list_count = static_cast<int32_t>(row_count(query_extents(problem, 1)) / problem.group());
  params.list_pitch = round_up(problem.index_count, kTokenStep);
  params.lists = call.take<TokenList>(params.list_count);
  params.keys = call.take<int32_t>(int64_t{params.list_count} * params.list_pitch);
  const Extents sums = key_extents(problem, key_columns + value_columns);
  params.sums = compact_view(call, DType::kFloat32, sums);
  params.steps_done = call.take<uint32_t>(1);
  params.longest_lead = static_cast<int32_t>(choices.lead * static_cast<float>(blocks));
  params.prefetches_sums = choices.prefetches_sums;
  launcher.zero(params.sums.data, row_count(sums) * sums.columns * sizeof(float));
  launcher.zero(params.steps_done, sizeof(uint32_t));
  constexpr const char* kHeader = "cuda/kernels/hopper/token_lists.cuh";
  launcher.launch(
      KernelSpec(kHeader, "hopper::SortTokens"),
      {.blocks = params.list_count, .threads = kTokenBuckets, .shared_bytes = sizeof(SortedTokens)}, params);

  const auto with_columns = [&](KernelSpec spec) {
    return spec.set("kGradientType", type)
        .set("kKeyColumns", key_columns)
        .set("kValueColumns", value_columns);
  };
  KernelSpec spec = with_columns({"cuda/kernels/hopper/token_backward.cuh", "hopper::TokenBackward"});
  set_score_options(spec, problem);
  spec.set("kHeadDim", problem.head_dim)
      .set("kValueDim", problem.value_dim)
      .set("kGroup", static_cast<int>(problem.group()))
      .set("kValuesInKeys", values_in_keys)
      .set("kStages", values_in_keys ? 2 : 1);
  launcher.launch(spec, persistent_grid(blocks, 2), params);
  if (sums.columns == 0) return;
  launcher.launch(with_columns({kHeader, "hopper::FinishTokenSums"}),
                  {.blocks = row_count(sums) / sums.rows * ceil_div<int64_t>(sums.rows, kFinishedKeys),
                   .threads = round_up((key_columns + value_columns) / 8, 32)},
                  params);
}

}  // namespace heedful::cuda::hopper
