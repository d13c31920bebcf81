// Attention over the union of disjoint key sets, from the attention over each.
#pragma once

#include "core/backend.h"

namespace heedful::cpu {

void merge(const MergeProblem& problem, const Results& merged, Call& call);
void merge_backward(const MergeProblem& problem, const Gradients& gradients, Call& call);

}  // namespace heedful::cpu
