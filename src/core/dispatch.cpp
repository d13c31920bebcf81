#include "core/dispatch.h"

#include <array>
#include <atomic>
#include <optional>
#include <set>
#include <span>

#include "core/arguments.h"
#include "core/fp8.h"
#include "core/settings.h"

namespace heedful {
namespace {

// By number.
constexpr std::array<const char*, 5> kNames = {"auto", "cpu", "hopper", "portable", "cudnn"};

std::array<std::atomic<uint64_t>, kNames.size()> forward_counts;

// The fastest first.
using Order = std::array<heedful_backend, 4>;
constexpr Order kOrder = {HEEDFUL_BACKEND_CPU, HEEDFUL_BACKEND_HOPPER, HEEDFUL_BACKEND_PORTABLE,
                          HEEDFUL_BACKEND_CUDNN};
constexpr Order kOrderForCudnn = {HEEDFUL_BACKEND_CPU, HEEDFUL_BACKEND_HOPPER, HEEDFUL_BACKEND_CUDNN,
                                  HEEDFUL_BACKEND_PORTABLE};
constexpr Order kOrderForPortable = {HEEDFUL_BACKEND_CPU, HEEDFUL_BACKEND_PORTABLE, HEEDFUL_BACKEND_HOPPER,
                                     HEEDFUL_BACKEND_CUDNN};

constexpr const char* kNotBuilt = "not in this build";
constexpr const char* kNoFloat64 = "float64 runs on the CPU only";

const Backend* built(heedful_backend id) {
  if (id == HEEDFUL_BACKEND_CPU) return &cpu_backend();
#ifdef HEEDFUL_WITH_CUDA
  if (id == HEEDFUL_BACKEND_HOPPER) return &hopper_backend();
  if (id == HEEDFUL_BACKEND_PORTABLE) return &portable_backend();
#endif
#ifdef HEEDFUL_WITH_CUDNN
  if (id == HEEDFUL_BACKEND_CUDNN) return &cudnn_backend();
#endif
  return nullptr;
}

const Companions* built_companions(heedful_device_type type) {
  if (type == HEEDFUL_DEVICE_CPU) return &cpu_companions();
#ifdef HEEDFUL_WITH_CUDA
  if (type == HEEDFUL_DEVICE_CUDA) return &cuda_companions();
#endif
  return nullptr;
}

std::optional<std::string> unavailable(Device device) {
  const Companions* companions = built_companions(device.type);
  return companions != nullptr ? companions->unavailable(device.index) : std::nullopt;
}

const Order& order_for(const Request& request) {
  const Backend* hopper =
      request.device.type == HEEDFUL_DEVICE_CUDA ? built(HEEDFUL_BACKEND_HOPPER) : nullptr;
  if (hopper != nullptr && hopper->gives_way(request)) return kOrderForPortable;
  const Backend* cudnn = built(HEEDFUL_BACKEND_CUDNN);
  return cudnn != nullptr && cudnn->is_preferred(request) ? kOrderForCudnn : kOrder;
}

uint32_t bit(heedful_backend id) { return 1U << id; }

heedful_backend known(const char* what, heedful_backend id) {
  if (backend_name(id) == nullptr) {
    refuse(what, " is ", id, ", but must be a HEEDFUL_BACKEND_ value, from 0 to ", kNames.size() - 1);
  }
  return id;
}

uint32_t disabled_in(std::string_view list) {
  uint32_t disabled = 0;
  while (!list.empty()) {
    std::string_view name = list.substr(0, list.find(','));
    list.remove_prefix(lesser(name.size() + 1, list.size()));
    while (name.starts_with(' ')) name.remove_prefix(1);
    while (name.ends_with(' ')) name.remove_suffix(1);
    if (name.empty()) continue;
    disabled |= 2U << index_among("a name in HEEDFUL_DISABLE", name, std::span(kNames).subspan(1));
  }
  return disabled;
}

const char* lacking_for_scores(const Features& features, const Problem& problem) {
  if (problem.has_functions() && !features.functions) {
    return "it does not support score_mod and mask_mod";
  }
  if (is_fp8(problem.k.dtype) && !features.fp8) return "it does not support fp8";
  if (problem.kv_indices.given() && !features.kv_indices) return "it does not support kv_indices";
  if (!features.heads_per_slice && (problem.bias.heads_per_slice > 1 || problem.mask.heads_per_slice > 1)) {
    return "it does not support a bias or mask with Hk heads";
  }
  return nullptr;
}

const char* lacking(const Features& features, const Request& request) {
  const Problem& problem = request.problem;
  if (problem.batch_invariant && !features.batch_invariant) return "it does not support batch_invariant";
  if (request.results.max_logits.given() && !features.max_logits) return "it does not support max_logits";
  if (problem.precise_gradients && request.needs_backward && !features.precise_gradients) {
    return "it does not support precise_gradients";
  }
  return lacking_for_scores(features, problem);
}

// Why the back end is not even asked, or null. It builds no string, as most calls pass over one this way.
const char* ruled_out(heedful_backend id, const Problem& problem, Device device, const Policy& policy) {
  const bool on_cpu = device.type == HEEDFUL_DEVICE_CPU;
  if (on_cpu != (id == HEEDFUL_BACKEND_CPU)) {
    return on_cpu ? "the tensors are on the CPU" : "the tensors are on a GPU";
  }
  if (policy.forced != HEEDFUL_BACKEND_AUTO && policy.forced != id) return "another back end is forced";
  if ((policy.disabled_by_caller & bit(id)) != 0) return "disabled by the caller";
  if ((policy.disabled_by_setting & bit(id)) != 0) return "disabled by HEEDFUL_DISABLE";
  if (!on_cpu && problem.dtype() == DType::kFloat64) return kNoFloat64;
  if (problem.dropout.threshold != 0 && policy.forward != HEEDFUL_BACKEND_AUTO &&
      (policy.forward == HEEDFUL_BACKEND_CUDNN) != (id == HEEDFUL_BACKEND_CUDNN)) {
    return "its dropout mask differs from that of the back end that ran the forward pass";
  }
  return built(id) == nullptr ? kNotBuilt : nullptr;
}

std::optional<std::string> declined(heedful_backend id, const Request& request) {
  if (auto reason = unavailable(request.device)) return reason;
  if (const char* reason = lacking(built(id)->features(), request)) return reason;
  return built(id)->decline(request);
}

heedful_backend first_to_serve(const Request& request, const Policy& policy) {
  const auto serves = [&](heedful_backend id) {
    return ruled_out(id, request.problem, request.device, policy) == nullptr && !declined(id, request);
  };
  if (policy.forward != HEEDFUL_BACKEND_AUTO && serves(policy.forward)) return policy.forward;
  for (const heedful_backend id : order_for(request)) {
    if (id != policy.forward && serves(id)) return id;
  }
  return HEEDFUL_BACKEND_AUTO;
}

std::string reason_against(heedful_backend id, const Request& request, const Policy& policy) {
  if (const char* reason = ruled_out(id, request.problem, request.device, policy)) return reason;
  std::string reason = declined(id, request).value_or("it could serve, but is not the first choice");
  for (char& letter : reason) letter = letter == '\n' ? ' ' : letter;
  return reason;
}

[[noreturn]] void fail_to_choose(const Request& request, const Policy& policy) {
  for (const heedful_backend id : kOrder) {
    if (ruled_out(id, request.problem, request.device, policy) != nullptr) continue;
    if (const auto reason = unavailable(request.device)) fail(HEEDFUL_MISSING_LIBRARY, *reason);
  }
  if (policy.forced != HEEDFUL_BACKEND_AUTO) {
    fail(HEEDFUL_UNSUPPORTED, "the back end '", backend_name(policy.forced),
         "' is forced, but cannot serve: ", reason_against(policy.forced, request, policy));
  }
  std::string reasons = explain(request, policy).reasons;
  reasons.pop_back();
  fail(HEEDFUL_UNSUPPORTED, "no back end can serve this call:\n", reasons);
}

// Lengths are left out, so that a model's calls make a few lines. Each thread remembers for itself, which
// needs no lock.
void log_choice(const Request& request, heedful_backend id) {
  const Problem& p = request.problem;
  const auto option = [](bool on, const char* name) { return on ? name : ""; };
  const char* pass = request.needs_backward ? "forward, for a backward pass" : "forward";
  std::string modifiers;
  p.modifiers.for_each([&](const Modifier& modifier) {
    if (modifier.on) modifiers += concat(", ", modifier.name);
  });
  const std::string line = concat(
      backend_name(id), " serves ", request.gradients.d_out.given() ? "backward" : pass, ": ",
      name_of(request.device), ", ", name_of(p.dtype()), ", D = ", p.head_dim, ", Dv = ", p.value_dim,
      option(is_fp8(p.k.dtype), ", fp8"), option(p.window_right == 0, ", causal"),
      option(p.window_left != kUnbounded || p.lookback.given(), ", window"), option(p.ragged(), ", lengths"),
      option(p.page_table.given(), ", pages"), option(p.queries.segments.given(), ", segments"),
      option(p.mask.given(), ", mask"), option(p.mask_mod != nullptr, ", mask_mod"),
      option(p.bias.given(), ", bias"), modifiers, option(p.sinks.given(), ", sinks"),
      option(p.dropout.threshold != 0, ", dropout"), option(p.deterministic, ", deterministic"),
      option(p.kv_indices.given(), ", kv_indices"), option(p.batch_invariant, ", batch_invariant"),
      option(p.precise_gradients, ", precise_gradients"));
  constexpr size_t kMostRemembered = 1024;
  thread_local std::set<std::string> logged;
  if (logged.size() == kMostRemembered) logged.clear();
  if (logged.insert(line).second) log_line(line);
}

void check_policy_for_scores(const Problem& problem, Device device, const Policy& policy) {
  if (policy.forced == HEEDFUL_BACKEND_AUTO) return;
  const char* reason = ruled_out(policy.forced, problem, device, policy);
  if (reason == nullptr && policy.forced == HEEDFUL_BACKEND_CUDNN && problem.dropout.threshold != 0) {
    reason = "scores cannot show its dropout mask";
  }
  if (reason != nullptr) {
    fail(HEEDFUL_UNSUPPORTED, "the back end '", backend_name(policy.forced),
         "' is forced, but cannot serve: ", reason);
  }
}

}  // namespace

const char* backend_name(heedful_backend backend) {
  return backend >= 0 && backend < std::ssize(kNames) ? kNames[backend] : nullptr;
}

heedful_backend backend_named(const char* what, std::string_view name) {
  return static_cast<heedful_backend>(index_among(what, name, kNames));
}

Policy::Policy(const heedful_problem& problem, const CallSettings& settings, heedful_backend of_forward)
    : forced(known("backend", problem.backend)),
      forward(known("the results' backend", of_forward)),
      disabled_by_caller(problem.disabled_backends),
      disabled_by_setting(disabled_in(settings.disable)) {
  if (!settings.backend.empty()) {
    const heedful_backend by_setting = backend_named("HEEDFUL_BACKEND", settings.backend);
    if (forced == HEEDFUL_BACKEND_AUTO) forced = by_setting;
  }
  logs = is_switched_on("HEEDFUL_LOG",
                        settings.log);  // NOLINT(*-prefer-member-initializer): its error comes last
}

Choice choose(const Request& request, const Policy& policy) {
  const heedful_backend id = first_to_serve(request, policy);
  if (id == HEEDFUL_BACKEND_AUTO) fail_to_choose(request, policy);
  if (policy.logs) log_choice(request, id);
  return {id, *built(id)};
}

Explanation explain(const Request& request, const Policy& policy) {
  Explanation explanation;
  explanation.chosen = first_to_serve(request, policy);
  for (const heedful_backend id : kOrder) {
    if (id == explanation.chosen) continue;
    Request asked = request;
    asked.is_passed_over = explanation.chosen != HEEDFUL_BACKEND_AUTO;
    explanation.reasons += concat(backend_name(id), ": ", reason_against(id, asked, policy), "\n");
  }
  return explanation;
}

void perform_on_device(Call& call, const Work& work, const Work& expected_next) {
  built_companions(call.device().type)->perform(call, work, expected_next);
}

const Companions& companions_for(Device device, DType dtype) {
  const Companions* companions = built_companions(device.type);
  if (companions == nullptr) fail(HEEDFUL_UNSUPPORTED, "device ", name_of(device), " is ", kNotBuilt);
  if (device.type != HEEDFUL_DEVICE_CPU && dtype == DType::kFloat64) fail(HEEDFUL_UNSUPPORTED, kNoFloat64);
  if (const auto reason = unavailable(device)) fail(HEEDFUL_MISSING_LIBRARY, *reason);
  return *companions;
}

const Companions& companions_for_scores(const Problem& problem, Device device, const Policy& policy) {
  check_policy_for_scores(problem, device, policy);
  const Companions& companions = companions_for(device, problem.dtype());
  if (const char* reason = lacking_for_scores(companions.features(), problem)) {
    fail(HEEDFUL_UNSUPPORTED, "scores on ", name_of(device), " cannot serve this call: ", reason);
  }
  return companions;
}

void count_forward_pass(heedful_backend backend) {
  forward_counts[backend].fetch_add(1, std::memory_order_relaxed);
}

uint64_t forward_passes(heedful_backend backend) {
  return backend_name(backend) == nullptr ? 0 : forward_counts[backend].load(std::memory_order_relaxed);
}

std::string library_info() {
  std::string text = concat("heedful ", HEEDFUL_VERSION_MAJOR, ".", HEEDFUL_VERSION_MINOR, ".",
                            HEEDFUL_VERSION_PATCH, "\nback ends in this build:");
  for (const heedful_backend id : kOrder) {
    if (built(id) != nullptr) text += concat(" ", backend_name(id));
  }
  text += '\n';
  for (const char* variable : {"HEEDFUL_BACKEND", "HEEDFUL_DISABLE", "HEEDFUL_LOG", "HEEDFUL_BATCH_INVARIANT",
                               "HEEDFUL_PRECISE_GRADIENTS"}) {
    if (!setting(variable).empty()) text += concat(variable, "=", setting(variable), "\n");
  }
  for (const heedful_device_type type : {HEEDFUL_DEVICE_CPU, HEEDFUL_DEVICE_CUDA}) {
    if (const Companions* companions = built_companions(type)) text += companions->info();
    if (!text.ends_with('\n')) text += '\n';
  }
  for (const heedful_backend id : kOrder) {
    if (built(id) != nullptr) text += built(id)->info();
  }
  return text;
}

}  // namespace heedful
