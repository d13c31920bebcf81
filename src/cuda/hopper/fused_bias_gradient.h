// The bias's gradient from the dS that the backward kernel gives out.
#pragma once

#include "cuda/hopper/backward_tuning.h"

namespace heedful::cuda::hopper {

struct BiasGradientChoice {
  int way = kBiasGradientApart;
  // What the gradient adds to the backward pass, in microseconds on an H200.
  double time = 0;
  double time_apart = 0;
};

// `d_bias` may be absent.
BiasGradientChoice choose_bias_gradient(const Problem& problem, const DeviceInfo& device, const View& d_bias);

// It does nothing for kBiasGradientApart.
class FusedBiasGradient {
 public:
  // Before the backward kernel: tells `params` where dS goes.
  FusedBiasGradient(Launcher& launcher, FusedParams& params, const BackwardTiles& tiles);

  uint32_t* stored_tiles() const { return cells_.stored; }
  void finish(Launcher& launcher) const;

 private:
  void take_sums(Launcher& launcher, bool clears);
  void take_flags(Launcher& launcher, int64_t count);
  void take_tiles(Launcher& launcher, FusedParams& params);
  Grid grid() const;

  int way_;
  bool in_place_ = false;
  bool visits_all_ = false;
  Extents extents_{};
  BiasCellParams cells_;
  ScatteredSums by_key_;
};

}  // namespace heedful::cuda::hopper
