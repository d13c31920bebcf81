// The host's side of kernels/scores: a problem's constants at compile time and at run time.
#pragma once

#include <numbers>

#include "core/dropout.h"
#include "core/lse.h"
#include "core/modifiers.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/support/functions.h"

namespace heedful::cuda {

// ALiBi's slopes can take the scale's reciprocal instead, which spares a multiplication for each score.
inline bool alibi_takes_products(const Problem& problem) {
  return problem.modifiers.alibi.given() && problem.modifiers.count() == 1 && size_of(problem.dtype()) == 2 &&
         !problem.q_scale.given && !problem.k_scale.given && problem.scale > 1e-4 && problem.scale < 1e4;
}

// Whether scores must be true logits before the softmax, since the bias or a modifier needs them, their
// factor could not be folded into the exponential, or a cap lets them be huge.
inline bool scales_first(const Problem& problem) {
  const double cap = problem.modifiers.softcap;
  const double unit = cap > 0 ? cap : problem.scale;
  return problem.bias.given() || (problem.modifiers.need_logits() && !alibi_takes_products(problem)) ||
         unit < 1e-30 || unit > 1e30 || cap > kHugeLogit / 2;
}

// `tiled_bias`: the kernel brings the bias through shared memory. `scans_bias`: its TileMap summarises the
// bias.
inline void set_score_options(KernelSpec& spec, const Problem& problem, bool tiled_bias = false,
                              bool scans_bias = false) {
  int bias = kNoBias;
  if (problem.bias.given()) bias = problem.bias.row == 0 ? kBiasByKey : kBiasStrided;
  spec.set("kType", problem.dtype())
      .set("kScaleFirst", scales_first(problem))
      .set("kModifiesLogits", problem.modifiers.need_logits())
      .set("kDerivatives", problem.modifiers.need_derivative())
      .set("kBias", tiled_bias ? kBiasTiled : bias)
      .set("kBiasType", problem.bias.given() ? problem.bias.dtype : problem.dtype())
      .set("kScansBias", scans_bias)
      .set("kLists", problem.kv_indices.given())
      .set("kInvariant", problem.batch_invariant)
      .set("kMask", problem.mask.given())
      .set("kSegments", problem.queries.segments.given())
      .set("kDropout", problem.dropout.threshold > 0);
  problem.modifiers.for_each([&](const Modifier& modifier) { spec.set(modifier.constant, modifier.on); });
  set_mask_mod(spec, problem);
  define_score_mod(spec, problem);
}

inline ScoreConstants score_constants(const Problem& problem) {
  const double cap = problem.modifiers.softcap;
  const double unit = cap > 0 ? cap : problem.scale;
  const double scale =
      problem.modifiers.score_mod != nullptr ? 1 : problem.scale;  // which precedes a function
  const float unit_left = scales_first(problem) ? 1 : static_cast<float>(unit);
  return {.before = static_cast<float>(cap > 0 ? scale / cap : scale),
          .after = static_cast<float>(cap),
          .unit = unit_left,
          .unit_log2e = unit_left * std::numbers::log2e_v<float>,
          .scale = static_cast<float>(problem.scale),
          .keep_scale = static_cast<float>(problem.dropout.keep_scale),
          .dropout_limit = dropout_limit(problem.dropout)};
}

}  // namespace heedful::cuda
