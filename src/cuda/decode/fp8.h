// Calls with fp8 inputs, for both back ends. The decode kernel reads the cache itself. For sequences with
// many queries, another kernel reads a copy: of their keys and values in 16 bits, or of their values
// transposed.
#pragma once

#include "core/fp8.h"
#include "cuda/kernels/support/widen_params.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

struct ForwardPass {
  void (*run)(Launcher&, const Problem&, const Results&);
  bool decodes = false;  // it would run the decode kernel too, so a copy cannot pay
  // If this is not 0, run_in_fp8 takes q, k and v as they are, and makes its own copy in such tiles.
  int fp8_key_tile = 0;
  void (*run_in_fp8)(Launcher&, const Problem&, const CopyPlan&, const Results&) = nullptr;
};

// A problem without fp8 goes straight to `pass`.
void forward_or_widen(Launcher& launcher, const Problem& problem, const Results& results, ForwardPass pass);

// With a copy for every sequence. A problem without fp8 stays as it is.
Problem with_widened_inputs(Launcher& launcher, const Problem& problem);

}  // namespace heedful::cuda
