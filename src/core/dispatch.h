// Which back end serves a call, and why the others do not.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "core/backend.h"
#include "core/settings.h"

namespace heedful {

// Null for an unknown number.
const char* backend_name(heedful_backend backend);
// An unknown name is an error about `what`.
heedful_backend backend_named(const char* what, std::string_view name);

// What the caller and the environment allow.
struct Policy {
  // `of_forward` is the back end whose results a backward pass reads, if that is known.
  Policy(const heedful_problem& problem, const CallSettings& settings,
         heedful_backend of_forward = HEEDFUL_BACKEND_AUTO);

  heedful_backend forced = HEEDFUL_BACKEND_AUTO;
  heedful_backend forward = HEEDFUL_BACKEND_AUTO;
  uint32_t disabled_by_caller = 0;
  uint32_t disabled_by_setting = 0;
  bool logs = false;
};

struct Choice {
  heedful_backend id;
  const Backend& backend;
};

// Fails, with the reasons, if none can serve.
Choice choose(const Request& request, const Policy& policy);

struct Explanation {
  heedful_backend chosen = HEEDFUL_BACKEND_AUTO;
  std::string reasons;  // a line for each other back end
};

Explanation explain(const Request& request, const Policy& policy);

// For a device on which a back end or the companions have been found.
void perform_on_device(Call& call, const Work& work, const Work& expected_next);

// Fails if the device cannot run them.
const Companions& companions_for(Device device, DType dtype);
// Scores have one implementation on each device, so a policy can only be at odds with them.
const Companions& companions_for_scores(const Problem& problem, Device device, const Policy& policy);

void count_forward_pass(heedful_backend backend);
uint64_t forward_passes(heedful_backend backend);

std::string library_info();

}  // namespace heedful
