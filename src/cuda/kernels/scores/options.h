// What the host tells the score pieces. They also read the constants of a kernel's Config that
// set_score_options() sets.
#pragma once

#include "core/base.h"

namespace heedful::cuda {

// Values of kBias.
constexpr int kNoBias = 0;
constexpr int kBiasByKey = 1;    // the same for every query
constexpr int kBiasStrided = 2;  // read element by element
constexpr int kBiasTiled = 3;    // the kernel brings it through shared memory itself

// The problem's numbers in fp32. The pieces turn a product q.k into a score, and score * unit is the logit:
// a positive scale or cap is left to the exponential's own multiplication.
struct ScoreConstants {
  float before = 1;  // the product's factor, if kScaleFirst or kSoftcap
  float after = 1;   // the factor of tanh, if kScaleFirst
  float unit = 1;
  float unit_log2e = 1;  // the exponential's factor
  float scale = 1;
  float keep_scale = 1;
  uint32_t dropout_limit = 0;
};

}  // namespace heedful::cuda
