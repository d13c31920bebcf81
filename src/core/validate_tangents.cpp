#include <algorithm>

#include "core/derivative_call.h"
#include "core/dispatch.h"

namespace heedful {
namespace {

template <class Check>
auto among_tangents(const Check& check) {
  try {
    return check();
  } catch (const Error& error) {
    fail(error.status(), "among the tangents, ", error.what());
  }
}

// Puts the tangent in its input's place, if it is given. Their last `axes` must agree.
void substitute(const char* name, heedful_tensor& input, const heedful_tensor& tangent, int axes) {
  if (!given(tangent) && tangent.data == nullptr) return;
  if (!given(input)) refuse(name, " is given, but the problem has none");
  if (axes == HEEDFUL_MAX_RANK)
    check_outline(name, tangent, {dtype_of(input)}, input.rank, input.rank, "its input's");
  for (int place = 1; place <= axes; ++place) {
    if (size_from_end(tangent, place) == size_from_end(input, place)) continue;
    refuse(name, " has size ", size_from_end(tangent, place), " on axis -", place, ", but its input has ",
           size_from_end(input, place));
  }
  input = tangent;
}

}  // namespace

Results check_derivative(const CheckedProblem& checked, const heedful_tensor& out, const heedful_tensor& lse,
                         Role role) {
  return among_tangents([&] {
    heedful_results results{};
    results.out = out;
    results.lse = lse;
    if (!given(lse)) refuse("lse is absent, but must be given");
    return checked.results(results, role);
  });
}

Tangents check_tangents(const heedful_problem& source, const CheckedProblem& checked,
                        const heedful_tangents& tangents, bool runs) {
  // The rules for a tangent are those for its input.
  const Problem moved = among_tangents([&] {
    heedful_problem problem = source;
    substitute("q", problem.q, tangents.q, HEEDFUL_MAX_RANK);
    substitute("k", problem.k, tangents.k, HEEDFUL_MAX_RANK);
    substitute("v", problem.v, tangents.v, HEEDFUL_MAX_RANK);
    substitute("bias", problem.bias, tangents.bias, 3);
    substitute("sinks", problem.sinks, tangents.sinks, 1);
    return CheckedProblem(problem, Operation::kAttention, runs).problem();
  });
  const auto own = [](const heedful_tensor& tangent, const View& view) {
    return given(tangent) ? view : View{};
  };
  const Results results = check_derivative(checked, tangents.out, tangents.lse, Role::kInput);
  return {.q = own(tangents.q, moved.q),
          .k = own(tangents.k, moved.k),
          .v = own(tangents.v, moved.v),
          .bias = own(tangents.bias, moved.bias),
          .sinks = own(tangents.sinks, moved.sinks),
          .out = results.out,
          .lse = results.lse};
}

const Derivatives& derivatives_for(const heedful_problem& source, const CheckedProblem& checked,
                                   const Results& results, heedful_backend of_forward) {
  const Problem& problem = checked.problem();
  companions_for(checked.device(), problem.dtype());
  const auto ran = [&](heedful_backend id) {
    const Request request{problem, results, {}, checked.device(), !problem.page_table.given()};
    return choose(request, Policy(source, checked.settings(), of_forward)).id == id;
  };
  if (problem.dropout.threshold != 0 && ran(HEEDFUL_BACKEND_CUDNN)) {
    fail(HEEDFUL_UNSUPPORTED,
         "cudnn draws its own dropout mask, which has no forward-mode or second derivative: force the back "
         "end 'portable'");
  }
#ifdef HEEDFUL_WITH_CUDA
  if (checked.device().type == HEEDFUL_DEVICE_CUDA)
    return cuda_derivatives(problem.dtype() == DType::kFloat32 && ran(HEEDFUL_BACKEND_HOPPER));
#endif
  return cpu_derivatives();
}

}  // namespace heedful
