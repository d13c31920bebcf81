// Writes the parts of results that no kernel computes.
#pragma once

#include <initializer_list>

#include "core/problem.h"
#include "cpu/team.h"

namespace heedful::cpu {

struct Filling {
  const View& view;  // may be absent
  int columns = 1;
  bool minus_infinity = false;  // instead of 0; for lse
};

// The unused rows of padded and packed sequences.
void fill_query_padding(const Team& team, const Problem& problem, std::initializer_list<Filling> tensors);
void fill_key_padding(const Team& team, const Problem& problem, std::initializer_list<Filling> tensors);

void fill_with_zeros(const Team& team, const View& view, const Extent& extent, int columns);

}  // namespace heedful::cpu
