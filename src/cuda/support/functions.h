// What a GPU pass does for users' functions and for max_logits, before and after its main kernels.
#pragma once

#include "core/function.h"
#include "cuda/kernels/scores/diagonal_sums.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

// The problem as kernels take it: where a mask_mod needs them, its `captured` points to FunctionTables in the
// workspace. A score_mod's kernels get theirs from the launcher.
Problem with_function_tables(Launcher& launcher, Problem problem);

// Sets kMaskMod, and defines the function.
void set_mask_mod(KernelSpec& spec, const Problem& problem);
void define_score_mod(KernelSpec& spec, const Problem& problem);

bool mask_mod_depends_on(const Problem& problem, uint8_t index);
// See FunctionSource.
bool has_heavy_score_mod(const Problem& problem, bool beside_diagonals = false);

// Whether a backward kernel should be able to fill DiagonalSums. It is compiled before the gradients are
// known.
bool may_sum_diagonals(const Problem& problem);
// Whether all the wanted gradients of captured tensors follow from DiagonalSums, and some are not 0.
bool gradients_follow_diagonals(const Problem& problem, const Gradients& gradients);
// Clears the sums, and those gradients.
DiagonalSums take_diagonal_sums(Launcher& launcher, const Problem& problem, const Gradients& gradients);
void scatter_diagonal_sums(Launcher& launcher, const Problem& problem, const DiagonalSums& sums,
                           const Gradients& gradients);

// Gives the forward kernels a place for max_logits, from which finish() takes them to the caller's.
class MaxLogitsInWorkspace {
 public:
  MaxLogitsInWorkspace(Launcher& launcher, const Problem& problem, const Results& results);

  const Results& results() const { return results_; }
  void finish() const;

 private:
  Launcher& launcher_;
  const Problem& problem_;
  Results results_;
  View destination_;
};

}  // namespace heedful::cuda
