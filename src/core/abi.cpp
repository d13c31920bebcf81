// The functions of heedful.h: each checks its structs, validates, dispatches and lets no exception out.
#include <algorithm>
#include <array>
#include <cstddef>
#include <cstring>
#include <new>
#include <optional>
#include <string>
#include <type_traits>

#include "core/append_call.h"
#include "core/derivative_call.h"
#include "core/dispatch.h"
#include "core/fields.h"
#include "core/function.h"
#include "core/overlap.h"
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

// The size that a struct had in the first release.
template <class T>
constexpr size_t kFirstSize = sizeof(T);
template <>
constexpr size_t kFirstSize<heedful_problem> = 2152;
template <>
constexpr size_t kFirstSize<heedful_results> = offsetof(heedful_results, max_logits);
template <>
constexpr size_t kFirstSize<heedful_gradients> = offsetof(heedful_gradients, d_captured);
template <>
constexpr size_t kFirstSize<heedful_append_problem> = offsetof(heedful_append_problem, k_scale);
template <>
constexpr size_t kFirstSize<heedful_context> = 56;

// A caller's struct, as this version declares it. An earlier, shorter one is completed with zeros, and copied
// back unless it is const. A later one is served as long as it leaves its further fields at zero.
template <class T>
class Sized {
 public:
  Sized(const char* name, T* given) : given_(given) {
    constexpr size_t kLargestStruct = size_t{1} << 16;
    const size_t size = not_null(name, given).struct_size;
    if (size == sizeof(T)) return;
    if (size < kFirstSize<Struct> || size > kLargestStruct || size % alignof(T) != 0) {
      refuse(name, " has struct_size ", size, ", but it must be the size of the struct, ", sizeof(T));
    }
    if (size < sizeof(T)) {
      std::memcpy(&completed_.emplace(), given, size);
      return;
    }
    const auto* bytes = reinterpret_cast<const char*>(given);
    if (std::any_of(bytes + sizeof(T), bytes + size, [](char byte) { return byte != 0; })) {
      fail(HEEDFUL_UNSUPPORTED, name, " sets a field past its first ", sizeof(T),
           " bytes, which this version of the library does not know");
    }
  }
  Sized(const Sized&) = delete;
  Sized& operator=(const Sized&) = delete;

  // Threads may share a struct that nothing writes to, so an unchanged one is left alone.
  ~Sized() {
    if constexpr (!std::is_const_v<T>) {
      if (completed_ && std::memcmp(given_, &*completed_, completed_->struct_size) != 0) {
        std::memcpy(given_, &*completed_, completed_->struct_size);
      }
    }
  }

  T& operator*() { return completed_ ? *completed_ : *given_; }
  T* operator->() { return &**this; }

 private:
  using Struct = std::remove_const_t<T>;

  T* given_;
  std::optional<Struct> completed_;
};

// Returns whether the call runs.
bool check_context(const heedful_context& context) {
  if (context.action < HEEDFUL_RUN || context.action > HEEDFUL_PREPARE) {
    refuse("action is ", context.action, ", but must be HEEDFUL_RUN, HEEDFUL_MEASURE or HEEDFUL_PREPARE");
  }
  if (context.threads < 0) refuse("threads is ", context.threads, ", but must not be negative");
  if (context.parallel_for != nullptr && context.threads == 0) {
    refuse("parallel_for is given, so threads must be at least 1");
  }
  return context.action == HEEDFUL_RUN;
}

// Passes become a Work by reference, which allocates nothing.
template <class Pass>
void perform(Device device, heedful_context& context, const Pass& pass, const Work& expected_next = {}) {
  const Work work = std::cref(pass);
  Call call(device, context, &work);
  perform_on_device(call, work, expected_next);
  if (!call.runs() || context.allocate != nullptr) context.workspace_bytes = call.workspace_bytes();
}

template <class Pass>
void perform(const CheckedProblem& checked, heedful_context& context, const Pass& pass,
             const Work& expected_next = {}) {
  const auto checked_pass = [&](Call& call) {
    if (call.runs() && call.device().type == HEEDFUL_DEVICE_CPU) check_indices(checked.problem());
    pass(call);
  };
  perform(checked.device(), context, checked_pass, expected_next);
}

// Pages have no backward pass to choose for; asking for one fails when it is asked.
bool expects_backward(const Problem& problem, const heedful_results& results) {
  return results.for_backward != 0 && !problem.page_table.given();
}

// What the caller left out is taken to be compact.
Explanation explain_call(const heedful_problem& source, const heedful_results* given_results,
                         const heedful_gradients* given_gradients) {
  const CheckedProblem checked(source, Operation::kAttention, false);
  heedful_results results = given_results != nullptr ? *Sized("results", given_results) : heedful_results{};
  if (!given(results.out)) results.out = checked.compact_out();
  Gradients gradients;
  if (given_gradients != nullptr) {
    heedful_gradients completed = *Sized("gradients", given_gradients);
    if (!given(completed.d_out)) completed.d_out = checked.compact_out();
    if (!given(results.lse)) results.lse = checked.compact_lse();
    gradients = checked.gradients(completed);
  }
  const bool backward = given_gradients != nullptr || expects_backward(checked.problem(), results);
  return explain(
      {checked.problem(), checked.results(results, Role::kResult), gradients, checked.device(), backward},
      Policy(source, checked.settings()));
}

// Of the order that is the count of directions. With one, its out and lse are also the derivative's.
void differentiate(const heedful_problem* problem, const heedful_results* results,
                   std::span<heedful_tangents> directions, const heedful_results& derivative,
                   heedful_context* context) {
  Sized source("problem", problem);
  Sized where("context", context);
  const bool runs = check_context(*where);
  const CheckedProblem checked(*source, Operation::kAttention, runs);
  Sized of_forward("results", results);
  const Results saved = checked.results(*of_forward, Role::kInput);
  const Results written = check_derivative(checked, derivative.out, derivative.lse, Role::kResult);
  std::array<Tangents, 2> views;
  for (size_t i = 0; i < directions.size(); ++i)
    views.at(i) = check_tangents(*source, checked, directions[i], runs);
  const Derivatives& derivatives = derivatives_for(*source, checked, saved, of_forward->backend);
  if (directions.size() == 1) directions[0].out = directions[0].lse = {};
  if (runs) check_overlap(*source, *of_forward, directions, derivative);
  perform(checked, *where, [&](Call& call) {
    if (!checked.has_queries()) return;
    derivatives.jvp(checked.problem(), saved, std::span(views).first(directions.size()), written, call);
  });
}

}  // namespace
}  // namespace heedful

using namespace heedful;  // NOLINT(google-build-using-namespace): the ABI lies outside any namespace

heedful_status heedful_forward(const heedful_problem* problem, heedful_results* results,
                               heedful_context* context) {
  return guarded([&] {
    Sized source("problem", problem);
    Sized where("context", context);
    const CheckedProblem checked(*source, Operation::kAttention, check_context(*where));
    const Problem& valid = checked.problem();
    Sized written("results", results);
    const Results outputs = checked.results(*written, Role::kResult);
    const bool trains = expects_backward(valid, *written);
    const Choice choice =
        choose({valid, outputs, {}, checked.device(), trains}, Policy(*source, checked.settings()));
    if (where->action == HEEDFUL_RUN) check_overlap(*source, *written);
    const auto forward = [&](Call& call) {
      if (checked.has_queries()) choice.backend.forward(valid, outputs, call);
    };
    const auto likely_backward = [&](Call& call) {
      // cuDNN would make a whole plan for the guess.
      if (!trains || choice.id == HEEDFUL_BACKEND_CUDNN) return;
      Gradients shaped_like_inputs{outputs.out, {}, valid.q, valid.k, valid.v, {}, valid.sinks};
      choice.backend.backward(valid, outputs, shaped_like_inputs, call);
      // The gradient of a sum or a mean is one number, which one more kernel spreads out.
      shaped_like_inputs.d_out.column = 0;
      choice.backend.backward(valid, outputs, shaped_like_inputs, call);
      if (valid.modifiers.score_mod == nullptr) return;
      std::array<CapturedGradient, Captured::kTensors> trained{};
      for (const Partial& partial : valid.modifiers.score_mod->partials)
        trained.at(partial.tensor).elements = 1;
      shaped_like_inputs.d_captured = trained.data();
      choice.backend.backward(checked.problem_for(shaped_like_inputs), outputs, shaped_like_inputs, call);
    };
    perform(checked, *where, forward, std::cref(likely_backward));
    written->backend = choice.id;
    if (where->action == HEEDFUL_RUN) count_forward_pass(choice.id);
  });
}

heedful_status heedful_backward(const heedful_problem* problem, const heedful_results* results,
                                const heedful_gradients* gradients, heedful_context* context) {
  return guarded([&] {
    Sized source("problem", problem);
    Sized where("context", context);
    const CheckedProblem checked(*source, Operation::kAttention, check_context(*where));
    Sized wanted("gradients", gradients);
    const Gradients views = checked.gradients(*wanted);
    const Problem valid = checked.problem_for(views);
    Sized of_forward("results", results);
    const Results saved = checked.results(*of_forward, Role::kInput);
    const Choice choice = choose({valid, saved, views, checked.device(), true},
                                 Policy(*source, checked.settings(), of_forward->backend));
    if (where->action == HEEDFUL_RUN) check_overlap(*source, *of_forward, *wanted);
    perform(checked, *where, [&](Call& call) { choice.backend.backward(valid, saved, views, call); });
  });
}

heedful_status heedful_jvp(const heedful_problem* problem, const heedful_results* results,
                           const heedful_tangents* tangents, heedful_context* context) {
  return guarded([&] {
    std::array directions{*Sized("tangents", tangents)};
    heedful_results derivative{};
    derivative.out = directions[0].out;
    derivative.lse = directions[0].lse;
    differentiate(problem, results, directions, derivative, context);
  });
}

heedful_status heedful_second_jvp(const heedful_problem* problem, const heedful_results* results,
                                  const heedful_tangents* first, const heedful_tangents* second,
                                  const heedful_results* derivative, heedful_context* context) {
  return guarded([&] {
    std::array directions{*Sized("first", first), *Sized("second", second)};
    Sized written("derivative", derivative);
    check_absent("lse_residual", written->lse_residual, "in a derivative");
    check_absent("max_logits", written->max_logits, "in a derivative");
    differentiate(problem, results, directions, *written, context);
  });
}

heedful_status heedful_hvp(const heedful_problem* problem, const heedful_results* results,
                           const heedful_tangents* tangents, const heedful_gradients* gradients,
                           heedful_context* context) {
  return guarded([&] {
    Sized source("problem", problem);
    Sized where("context", context);
    const bool runs = check_context(*where);
    const CheckedProblem checked(*source, Operation::kAttention, runs);
    Sized wanted("gradients", gradients);
    const Gradients views = checked.gradients(*wanted);
    if (views.d_captured != nullptr)
      fail(HEEDFUL_UNSUPPORTED, "d_captured is given, but a captured tensor has no second derivative");
    Sized of_forward("results", results);
    const Results saved = checked.results(*of_forward, Role::kInput);
    Sized direction("tangents", tangents);
    const Tangents along = check_tangents(*source, checked, *direction, runs);
    const Derivatives& derivatives = derivatives_for(*source, checked, saved, of_forward->backend);
    if (runs) check_overlap(*source, *of_forward, *wanted, &*direction);
    perform(checked, *where,
            [&](Call& call) { derivatives.hvp(checked.problem(), saved, along, views, call); });
  });
}

heedful_status heedful_scores(const heedful_problem* problem, const heedful_tensor* weights,
                              heedful_context* context) {
  return guarded([&] {
    Sized source("problem", problem);
    Sized where("context", context);
    const CheckedProblem checked(*source, Operation::kScores, check_context(*where),
                                 &not_null("weights", weights));
    const Problem& valid = checked.problem();
    const View view = checked.weights(*weights);
    const Companions& companions =
        companions_for_scores(valid, checked.device(), Policy(*source, checked.settings()));
    if (where->action == HEEDFUL_RUN) check_overlap(*source, *weights);
    perform(checked, *where, [&](Call& call) {
      if (has_elements(*weights)) companions.scores(valid, view, call);
    });
  });
}

heedful_status heedful_scores_backward(const heedful_problem* problem, const heedful_gradients* gradients,
                                       heedful_context* context) {
  return guarded([&] {
    Sized source("problem", problem);
    Sized wanted("gradients", gradients);
    Sized where("context", context);
    const CheckedProblem checked(*source, Operation::kScores, check_context(*where), &wanted->d_out);
    const Problem& valid = checked.problem();
    const Gradients views = checked.gradients(*wanted);
    const Companions& companions =
        companions_for_scores(valid, checked.device(), Policy(*source, checked.settings()));
    if (where->action == HEEDFUL_RUN) check_overlap(*source, heedful_results{}, *wanted);
    perform(checked, *where, [&](Call& call) { companions.scores_backward(valid, views, call); });
  });
}

heedful_status heedful_merge(const heedful_parts* parts, const heedful_results* merged,
                             heedful_context* context) {
  return guarded([&] {
    Sized where("context", context);
    const CheckedMerge checked(*Sized("parts", parts), false, check_context(*where));
    const Results outputs = checked.results(*Sized("merged", merged));
    const Companions& companions = companions_for(checked.device(), outputs.out.dtype);
    if (where->action == HEEDFUL_RUN) check_overlap(*parts, *merged);
    perform(checked.device(), *where, [&](Call& call) {
      if (has_elements(merged->out)) companions.merge(checked.problem(), outputs, call);
    });
  });
}

heedful_status heedful_merge_backward(const heedful_parts* parts, const heedful_gradients* gradients,
                                      heedful_context* context) {
  return guarded([&] {
    Sized where("context", context);
    const CheckedMerge checked(*Sized("parts", parts), true, check_context(*where));
    const Gradients views = checked.gradients(*Sized("gradients", gradients));
    const Companions& companions = companions_for(checked.device(), views.d_out.dtype);
    if (where->action == HEEDFUL_RUN) check_overlap(*parts, *gradients);
    perform(checked.device(), *where, [&](Call& call) {
      if (has_elements(gradients->d_out)) companions.merge_backward(checked.problem(), views, call);
    });
  });
}

heedful_status heedful_append(const heedful_append_problem* problem, heedful_context* context) {
  return guarded([&] {
    Sized where("context", context);
    const CheckedAppend checked = check_append(*Sized("problem", problem), check_context(*where));
    const Append& append = checked.append;
    companions_for(checked.device, append.k.to.dtype);  // fails if the device cannot run
    perform(checked.device, *where, [&](Call& call) {
#ifdef HEEDFUL_WITH_CUDA
      if (call.device().type == HEEDFUL_DEVICE_CUDA) return cuda_append(append, call);
#endif
      if (call.runs()) check_indices(append);
      cpu_append(append, call);
    });
  });
}

heedful_status heedful_describe_results(const heedful_problem* problem, heedful_results* results) {
  return guarded([&] {
    Sized source("problem", problem);
    const CheckedProblem checked(*source, given(source->v) ? Operation::kAttention : Operation::kScores,
                                 false);
    Sized described("results", results);
    described->out = checked.compact_out();
    described->lse = checked.compact_lse();
  });
}

heedful_status heedful_explain(const heedful_problem* problem, const heedful_results* results,
                               const heedful_gradients* gradients, heedful_backend* chosen,
                               const char** text) {
  return guarded([&] {
    Explanation explanation = explain_call(*Sized("problem", problem), results, gradients);
    last_text = std::move(explanation.reasons);
    if (chosen != nullptr) *chosen = explanation.chosen;
    if (text != nullptr) *text = last_text.c_str();
  });
}

const heedful_field* heedful_problem_field(size_t index) {
  return index < kFields.size() ? &kFields[index] : nullptr;
}

const char* heedful_backend_name(heedful_backend backend) { return backend_name(backend); }

heedful_status heedful_backend_from_name(const char* name, heedful_backend* backend) {
  return guarded([&] { not_null("backend", backend) = backend_named("backend", &not_null("name", name)); });
}

uint64_t heedful_call_count(heedful_backend backend) { return forward_passes(backend); }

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
