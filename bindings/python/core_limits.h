// Loops that run at the limits of one CPU core, for the benchmark to time.
#pragma once

#include <cstddef>
#include <cstdint>

#include "heedful/heedful.h"

namespace heedful::python {

// Multiplies and adds in registers, with the widest instructions for `dtype`. Returns the FLOP done.
double multiply_in_registers(heedful_dtype dtype, int64_t rounds);

// Reads the whole cache lines of a buffer in order, and returns the sum of their 64-bit words.
uint64_t read_in_order(const void* data, size_t bytes);

}  // namespace heedful::python
