// Users' functions as source text for a kernel's Config.
#pragma once

#include <array>
#include <string>
#include <vector>

#include "core/function.h"

namespace heedful::cuda {

struct FunctionSource {
  std::string text;  // a struct ScoreMod or MaskMod. It is made of our own words, and of integers
  bool reads_tensors = false;

  // Of a mask_mod, for the queries and for the keys: how many Spans it needs, and what they depend on.
  std::array<int, 2> spans = {};
  std::array<uint8_t, 2> spans_depend = {};
  bool hides_bounds = false;  // intervals may be unable to follow a value that depends on both
  // Of a score_mod: a bit for each tensor whose gradient does not follow from DiagonalSums.
  uint32_t off_diagonals = 0;
  bool is_heavy = false;                   // it reads memory, or does much, for each score
  bool is_heavy_beside_diagonals = false;  // even where a warp shares its work along them
};

// Equal functions give the same object, which lasts as long as the process, as their kernels do.
const FunctionSource& source_of(const Function& function);

}  // namespace heedful::cuda
