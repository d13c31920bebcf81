// The functions of heedful.h: each checks its structs, validates, dispatches and lets no exception out.
#include <algorithm>
#include <new>
#include <string>

#include "core/dispatch.h"
#include "core/validate.h"
#include "heedful/heedful.h"

namespace heedful {
namespace {

thread_local std::string last_error;
thread_local std::string last_text;

heedful_status failed(heedful_status status, const char* message) noexcept {
  try {
    last_error = message;
  } catch (const std::bad_alloc&) {
    last_error = "out of memory";  // fits in any string without allocating
  }
  return status;
}

template <class Body>
heedful_status guarded(const Body& body) noexcept {
  try {
    body();
    return HEEDFUL_OK;
  } catch (const Error& error) {
    return failed(error.status(), error.what());
  } catch (const std::bad_alloc&) {
    return failed(HEEDFUL_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return failed(HEEDFUL_RUNTIME_ERROR, error.what());
  } catch (...) {
    return failed(HEEDFUL_RUNTIME_ERROR, "an unknown exception was thrown");
  }
}

template <class T>
T& not_null(const char* name, T* pointer) {
  if (pointer == nullptr) refuse(name, " is NULL, but must be given");
  return *pointer;
}

// A caller built with a newer header is served as long as it leaves the newer fields at zero. No struct has
// grown yet; when one does, a smaller one must be copied into a zeroed one here.
template <class T>
T& sized(const char* name, T* pointer) {
  constexpr size_t kLargestStruct = size_t{1} << 16;
  const size_t size = not_null(name, pointer).struct_size;
  if (size == sizeof(T)) return *pointer;
  if (size < sizeof(T) || size > kLargestStruct) {
    refuse(name, " has struct_size ", size, ", but it must be the size of the struct, ", sizeof(T));
  }
  const auto* bytes = reinterpret_cast<const char*>(pointer);
  if (std::any_of(bytes + sizeof(T), bytes + size, [](char byte) { return byte != 0; })) {
    fail(HEEDFUL_UNSUPPORTED, name, " sets a field past its first ", sizeof(T),
         " bytes, which this version of the library does not know");
  }
  return *pointer;
}

// Returns whether the call runs.
bool check_context(const heedful_context* pointer) {
  const heedful_context& context = sized("context", pointer);
  if (context.action < HEEDFUL_RUN || context.action > HEEDFUL_PREPARE) {
    refuse("action is ", context.action, ", but must be HEEDFUL_RUN, HEEDFUL_MEASURE or HEEDFUL_PREPARE");
  }
  if (context.threads < 0) refuse("threads is ", context.threads, ", but must not be negative");
  if (context.parallel_for != nullptr && context.threads == 0) {
    refuse("parallel_for is given, so threads must be at least 1");
  }
  return context.action == HEEDFUL_RUN;
}

template <class Work>
void perform(Device device, heedful_context& context, const Work& work) {
  Call call(device, context);
  // GPU back ends take workspace between their launches, and a call that is refused must have queued nothing.
  if (call.runs() && device.type == HEEDFUL_DEVICE_CUDA) {
    Call measuring = Call::measuring(device);
    work(measuring);
    call.require_workspace(measuring.workspace_bytes());
  }
  work(call);
  if (!call.runs()) context.workspace_bytes = call.workspace_bytes();
}

template <class Work>
void perform(const CheckedProblem& checked, heedful_context& context, const Work& work) {
  perform(checked.device(), context, [&](Call& call) {
    if (call.runs() && call.device().type == HEEDFUL_DEVICE_CPU) check_indices(checked.problem());
    work(call);
  });
}

// Pages have no backward pass to choose for; asking for one fails when it is asked.
bool expects_backward(const Problem& problem, const heedful_results& results) {
  return results.for_backward != 0 && !problem.page_table.given();
}

const Companions& companions_for_scores(const heedful_problem& source, const CheckedProblem& checked) {
  check_policy_for_scores(checked.problem(), checked.device(), Policy(source));
  return companions_for(checked.device(), checked.problem().dtype());
}

// What the caller left out is taken to be compact.
Explanation explain_call(const heedful_problem& source, const heedful_results* given_results,
                         const heedful_gradients* given_gradients) {
  const CheckedProblem checked(source, Operation::kAttention, false);
  heedful_results results = given_results != nullptr ? sized("results", given_results) : heedful_results{};
  if (!given(results.out)) results.out = checked.compact_out();
  Gradients gradients;
  if (given_gradients != nullptr) {
    heedful_gradients completed = sized("gradients", given_gradients);
    if (!given(completed.d_out)) completed.d_out = checked.compact_out();
    if (!given(results.lse)) results.lse = checked.compact_lse();
    gradients = checked.gradients(completed);
  }
  const bool backward = given_gradients != nullptr || expects_backward(checked.problem(), results);
  return explain(
      {checked.problem(), checked.results(results, Role::kResult), gradients, checked.device(), backward},
      Policy(source));
}

}  // namespace
}  // namespace heedful

using namespace heedful;  // NOLINT(google-build-using-namespace): the ABI lies outside any namespace

heedful_status heedful_forward(const heedful_problem* problem, heedful_results* results,
                               heedful_context* context) {
  return guarded([&] {
    const CheckedProblem checked(sized("problem", problem), Operation::kAttention, check_context(context));
    const Problem& valid = checked.problem();
    const Results outputs = checked.results(sized("results", results), Role::kResult);
    const Choice choice =
        choose({valid, outputs, {}, checked.device(), expects_backward(valid, *results)}, Policy(*problem));
    perform(checked, *context, [&](Call& call) {
      if (checked.has_queries()) choice.backend.forward(valid, outputs, call);
    });
    results->backend = choice.id;
  });
}

heedful_status heedful_backward(const heedful_problem* problem, const heedful_results* results,
                                const heedful_gradients* gradients, heedful_context* context) {
  return guarded([&] {
    const CheckedProblem checked(sized("problem", problem), Operation::kAttention, check_context(context));
    const Problem& valid = checked.problem();
    const Gradients views = checked.gradients(sized("gradients", gradients));
    const Results saved = checked.results(sized("results", results), Role::kInput);
    const Choice choice =
        choose({valid, saved, views, checked.device(), true}, Policy(*problem, results->backend));
    perform(checked, *context, [&](Call& call) { choice.backend.backward(valid, saved, views, call); });
  });
}

heedful_status heedful_scores(const heedful_problem* problem, const heedful_tensor* weights,
                              heedful_context* context) {
  return guarded([&] {
    const CheckedProblem checked(sized("problem", problem), Operation::kScores, check_context(context),
                                 &not_null("weights", weights));
    const View view = checked.weights(*weights);
    const Companions& companions = companions_for_scores(*problem, checked);
    perform(checked, *context, [&](Call& call) {
      if (has_elements(*weights)) companions.scores(checked.problem(), view, call);
    });
  });
}

heedful_status heedful_scores_backward(const heedful_problem* problem, const heedful_gradients* gradients,
                                       heedful_context* context) {
  return guarded([&] {
    const CheckedProblem checked(sized("problem", problem), Operation::kScores, check_context(context),
                                 &sized("gradients", gradients).d_out);
    const Gradients views = checked.gradients(*gradients);
    const Companions& companions = companions_for_scores(*problem, checked);
    perform(checked, *context,
            [&](Call& call) { companions.scores_backward(checked.problem(), views, call); });
  });
}

heedful_status heedful_merge(const heedful_parts* parts, const heedful_results* merged,
                             heedful_context* context) {
  return guarded([&] {
    const CheckedMerge checked(sized("parts", parts), false, check_context(context));
    const Results outputs = checked.results(sized("merged", merged));
    const Companions& companions = companions_for(checked.device(), outputs.out.dtype);
    perform(checked.device(), *context, [&](Call& call) {
      if (has_elements(merged->out)) companions.merge(checked.problem(), outputs, call);
    });
  });
}

heedful_status heedful_merge_backward(const heedful_parts* parts, const heedful_gradients* gradients,
                                      heedful_context* context) {
  return guarded([&] {
    const CheckedMerge checked(sized("parts", parts), true, check_context(context));
    const Gradients views = checked.gradients(sized("gradients", gradients));
    const Companions& companions = companions_for(checked.device(), views.d_out.dtype);
    perform(checked.device(), *context, [&](Call& call) {
      if (has_elements(gradients->d_out)) companions.merge_backward(checked.problem(), views, call);
    });
  });
}

heedful_status heedful_describe_results(const heedful_problem* problem, heedful_results* results) {
  return guarded([&] {
    const bool has_v = given(sized("problem", problem).v);
    const CheckedProblem checked(*problem, has_v ? Operation::kAttention : Operation::kScores, false);
    sized("results", results).out = checked.compact_out();
    results->lse = checked.compact_lse();
  });
}

heedful_status heedful_explain(const heedful_problem* problem, const heedful_results* results,
                               const heedful_gradients* gradients, heedful_backend* chosen,
                               const char** text) {
  return guarded([&] {
    Explanation explanation = explain_call(sized("problem", problem), results, gradients);
    last_text = std::move(explanation.reasons);
    if (chosen != nullptr) *chosen = explanation.chosen;
    if (text != nullptr) *text = last_text.c_str();
  });
}

const char* heedful_backend_name(heedful_backend backend) { return backend_name(backend); }

heedful_status heedful_backend_from_name(const char* name, heedful_backend* backend) {
  return guarded([&] { not_null("backend", backend) = backend_named("backend", &not_null("name", name)); });
}

heedful_status heedful_info(const char** text) {
  return guarded([&] {
    last_text = library_info();
    not_null("text", text) = last_text.c_str();
  });
}

const char* heedful_last_error() { return last_error.c_str(); }

int32_t heedful_version() {
  return HEEDFUL_VERSION_MAJOR * 10000 + HEEDFUL_VERSION_MINOR * 100 + HEEDFUL_VERSION_PATCH;
}
