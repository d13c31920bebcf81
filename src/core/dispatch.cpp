#include "core/dispatch.h"

#include <array>
#include <optional>
#include <set>
#include <span>

#include "core/arguments.h"
#include "core/settings.h"

#ifdef HEEDFUL_WITH_CUDA
#include "cuda/launcher.h"
#endif

namespace heedful {
namespace {

// By number.
constexpr std::array<const char*, 5> kNames = {"auto", "cpu", "hopper", "portable", "cudnn"};

// The fastest first.
using Order = std::array<heedful_backend, 4>;
constexpr Order kOrder = {HEEDFUL_BACKEND_CPU, HEEDFUL_BACKEND_HOPPER, HEEDFUL_BACKEND_PORTABLE,
                          HEEDFUL_BACKEND_CUDNN};
constexpr Order kOrderForCudnn = {HEEDFUL_BACKEND_CPU, HEEDFUL_BACKEND_HOPPER, HEEDFUL_BACKEND_CUDNN,
                                  HEEDFUL_BACKEND_PORTABLE};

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

std::optional<std::string> unavailable([[maybe_unused]] Device device) {
#ifdef HEEDFUL_WITH_CUDA
  if (device.type == HEEDFUL_DEVICE_CUDA) return cuda::unavailable(device.index);
#endif
  return std::nullopt;
}

// cuDNN is ahead of mma.sync where the tensor cores have faster instructions: from sm_90 up to the consumer
// cards. It gets only calls that its exemptions from the contract cannot touch, and that come in few shapes,
// as it plans anew for each.
bool suits_cudnn([[maybe_unused]] const Request& request) {
#ifdef HEEDFUL_WITH_CUDNN
  constexpr int kRoundLength = 128;
  const Problem& p = request.problem;
  if (request.device.type != HEEDFUL_DEVICE_CUDA || p.ragged() || p.bias.given() ||
      p.dropout.threshold != 0 || p.queries.rows % kRoundLength != 0 || p.keys.rows % kRoundLength != 0 ||
      unavailable(request.device)) {
    return false;
  }
  const int arch = cuda::device_info(request.device.index).arch;
  return arch >= 90 && arch < 120;
#else
  return false;
#endif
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
  return built(id)->decline(request);
}

heedful_backend first_to_serve(const Request& request, const Policy& policy) {
  const auto serves = [&](heedful_backend id) {
    return ruled_out(id, request.problem, request.device, policy) == nullptr && !declined(id, request);
  };
  if (policy.forward != HEEDFUL_BACKEND_AUTO && serves(policy.forward)) return policy.forward;
  for (const heedful_backend id : suits_cudnn(request) ? kOrderForCudnn : kOrder) {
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
  const std::string line =
      concat(backend_name(id), " serves ", request.gradients.d_out.given() ? "backward" : pass, ": ",
             name_of(request.device), ", ", name_of(p.dtype()), ", D = ", p.head_dim, ", Dv = ", p.value_dim,
             option(p.window_right == 0, ", causal"), option(p.window_left != kUnbounded, ", window"),
             option(p.ragged(), ", lengths"), option(p.page_table.given(), ", pages"),
             option(p.queries.segments.given(), ", segments"), option(p.mask.given(), ", mask"),
             option(p.bias.given(), ", bias"), modifiers, option(p.sinks.given(), ", sinks"),
             option(p.dropout.threshold != 0, ", dropout"), option(p.deterministic, ", deterministic"));
  constexpr size_t kMostRemembered = 1024;
  thread_local std::set<std::string> logged;
  if (logged.size() == kMostRemembered) logged.clear();
  if (logged.insert(line).second) log_line(line);
}

}  // namespace

const char* backend_name(heedful_backend backend) {
  return backend >= 0 && backend < std::ssize(kNames) ? kNames[backend] : nullptr;
}

heedful_backend backend_named(const char* what, std::string_view name) {
  return static_cast<heedful_backend>(index_among(what, name, kNames));
}

Policy::Policy(const heedful_problem& problem, heedful_backend of_forward)
    : forced(known("backend", problem.backend)),
      forward(known("the results' backend", of_forward)),
      disabled_by_caller(problem.disabled_backends),
      disabled_by_setting(disabled_in(setting("HEEDFUL_DISABLE"))) {
  if (const std::string_view name = setting("HEEDFUL_BACKEND"); !name.empty()) {
    const heedful_backend by_setting = backend_named("HEEDFUL_BACKEND", name);
    if (forced == HEEDFUL_BACKEND_AUTO) forced = by_setting;
  }
}

Choice choose(const Request& request, const Policy& policy) {
  const heedful_backend id = first_to_serve(request, policy);
  if (id == HEEDFUL_BACKEND_AUTO) fail_to_choose(request, policy);
  if (logging()) log_choice(request, id);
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

const Companions& companions_for(Device device, DType dtype) {
  const Companions* companions = built_companions(device.type);
  if (companions == nullptr) fail(HEEDFUL_UNSUPPORTED, "device ", name_of(device), " is ", kNotBuilt);
  if (device.type != HEEDFUL_DEVICE_CPU && dtype == DType::kFloat64) fail(HEEDFUL_UNSUPPORTED, kNoFloat64);
  if (const auto reason = unavailable(device)) fail(HEEDFUL_MISSING_LIBRARY, *reason);
  return *companions;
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

std::string library_info() {
  std::string text = concat("heedful ", HEEDFUL_VERSION_MAJOR, ".", HEEDFUL_VERSION_MINOR, ".",
                            HEEDFUL_VERSION_PATCH, "\nback ends in this build:");
  for (const heedful_backend id : kOrder) {
    if (built(id) != nullptr) text += concat(" ", backend_name(id));
  }
  text += '\n';
  for (const char* variable : {"HEEDFUL_BACKEND", "HEEDFUL_DISABLE", "HEEDFUL_LOG"}) {
    if (!setting(variable).empty()) text += concat(variable, "=", setting(variable), "\n");
  }
  for (const heedful_device_type type : {HEEDFUL_DEVICE_CPU, HEEDFUL_DEVICE_CUDA}) {
    if (const Companions* companions = built_companions(type)) text += companions->info();
    if (!text.ends_with('\n')) text += '\n';
  }
  return text;
}

}  // namespace heedful
