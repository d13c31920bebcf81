// The host's side of kernels/scores: a problem's constants at compile time and at run time.
#pragma once

#include "core/dropout.h"
#include "core/modifiers.h"
#include "cuda/kernels/scores/options.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

// Whether scores must be true logits before the softmax, since something is added to them, their factor
// could not be folded into the exponential, or a cap lets them be huge.
inline bool scales_first(const Problem& problem) {
  const double unit = problem.softcap > 0 ? problem.softcap : problem.scale;
  return problem.bias.given() || problem.alibi.given() || unit < 1e-30 || unit > 1e30 ||
         problem.softcap > kHugeLogit / 2;
}

// `tiled_bias`: the kernel brings the bias through shared memory.
inline void set_score_options(KernelSpec& spec, const Problem& problem, bool tiled_bias = false) {
  int bias = kNoBias;
  if (problem.bias.given()) bias = problem.bias.row == 0 ? kBiasByKey : kBiasStrided;
  spec.set("kType", problem.dtype())
      .set("kScaleFirst", scales_first(problem))
      .set("kSoftcap", problem.softcap > 0)
      .set("kAlibi", problem.alibi.given())
      .set("kBias", tiled_bias ? kBiasTiled : bias)
      .set("kBiasType", problem.bias.given() ? problem.bias.dtype : problem.dtype())
      .set("kMask", problem.mask.given())
      .set("kSegments", problem.queries.segments.given())
      .set("kDropout", problem.dropout.threshold > 0);
}

inline ScoreConstants score_constants(const Problem& problem) {
  const bool capped = problem.softcap > 0;
  const double unit = capped ? problem.softcap : problem.scale;
  return {.before = static_cast<float>(capped ? problem.scale / problem.softcap : problem.scale),
          .after = static_cast<float>(problem.softcap),
          .unit = scales_first(problem) ? 1 : static_cast<float>(unit),
          .scale = static_cast<float>(problem.scale),
          .keep_scale = static_cast<float>(problem.dropout.keep_scale),
          .dropout_limit = dropout_limit(problem.dropout)};
}

}  // namespace heedful::cuda
