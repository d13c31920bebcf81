// The forward pass's choices that are made for speed alone. A model of cost ranks the tilings.
#pragma once

#include "cuda/hopper/budgets.h"

namespace heedful::cuda::hopper {

struct ForwardChoices : KeyStreamTiles {
  bool decodes = false;         // the decode kernel runs instead
  bool split_schedule = false;  // see split_kv.h
  float split_clocks = 40000;   // the shortest walk that gains by it
  int finest_cut = 0;
  float compute_bias = 1.2F;     // a step with one warpgroup at rest takes less time
  bool skips_idle_rows = false;  // a warpgroup with no rows sits a work tile out

  bool speculates = false;
  int early_weights = 0;        // of a speculative softmax, taken while the output's product runs
  bool long_ping_pong = false;  // a warpgroup keeps its turn beyond the early weights

  int held_columns = 0;  // of Q in registers, above head size 256

  int lookahead = 4;
  float tail_waves = 2.5F;
};

// Where no data is given, a narrower v with k's strides is taken for a view.
bool values_are_in_keys(const Problem& problem);

// Whether the kernel for heads above 256 serves them.
bool serves_wide_heads(const Problem& problem);

// Whether it also gathers them, as a list of tokens names them.
bool serves_token_lists(const Problem& problem, const View& out);

// Modelled clocks until the last block is done. It ranks tilings, and knows nothing of masks.
double forward_clocks(const Problem& problem, const KeyStreamTiles& tiles, int multiprocessors);

// The copy of v is planned in such tiles, so it comes before the other choices.
int choose_fp8_key_tile(const Problem& problem);

ForwardChoices choose_forward(const Problem& problem, const Results& results, const DeviceInfo& device,
                              int fp8_key_tile = 0);

}  // namespace heedful::cuda::hopper
