// The functions that a case names or draws, and the tensors that they capture.
#pragma once

#include "harness/inputs.h"

namespace harness {

// Writes the steps of a case's score_mod and mask_mod, and adds the arrays captured0, captured1, ...
void add_functions(Inputs& inputs);

// Adds one more such array, of zeros, and returns its number.
int64_t capture(Inputs& inputs, heedful_dtype dtype, const std::vector<int64_t>& sizes);

inline std::string captured_name(int64_t number) { return "captured" + std::to_string(number); }
int64_t captured_count(const Inputs& inputs);

}  // namespace harness
