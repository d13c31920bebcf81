// The checks of derivatives.h, and its implementation on each type of device.
#pragma once

#include <span>

#include "core/tangents.h"
#include "core/validate.h"
#include "heedful/derivatives.h"

namespace heedful {

Tangents check_tangents(const heedful_problem& source, const CheckedProblem& checked,
                        const heedful_tangents& tangents, bool runs);
// The derivative of out and lse, of either order.
Results check_derivative(const CheckedProblem& checked, const heedful_tensor& out, const heedful_tensor& lse,
                         Role role);

struct Derivatives {
  // Writes the derivative of the results along one direction, or along two.
  void (*jvp)(const Problem& problem, const Results& results, std::span<const Tangents> directions,
              const Results& derivative, Call& call);
  void (*hvp)(const Problem& problem, const Results& results, const Tangents& tangents,
              const Gradients& gradients, Call& call);
};

// Each is defined in its own folder. The GPU's needs HEEDFUL_WITH_CUDA.
const Derivatives& cpu_derivatives();
// `renews_lse`: the forward pass's scores had other last bits than those of these kernels.
const Derivatives& cuda_derivatives(bool renews_lse);

// Fails if the device cannot run them, or cannot draw the forward pass's dropout mask.
const Derivatives& derivatives_for(const heedful_problem& source, const CheckedProblem& checked,
                                   const Results& results, heedful_backend of_forward);

}  // namespace heedful
