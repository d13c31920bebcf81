// The HEEDFUL_* environment variables.
#pragma once

#include <unistd.h>

#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <string_view>

#include "core/error.h"

namespace heedful {

// The variable's value now; empty if it is not set.
inline std::string_view setting(const char* variable) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe): the library never sets one
  return value == nullptr ? "" : value;
}

// Those that every call follows. One pass over the environment costs less than a search for each.
struct CallSettings {
  std::string_view backend, disable, log, batch_invariant, precise_gradients;

  static CallSettings now() {
    CallSettings found;
    for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
      if (**entry != 'H' || (*entry)[1] != 'E') continue;
      const std::string_view text = *entry;
      const auto read = [&](std::string_view start, std::string_view& value) {
        if (text.starts_with(start) && value.data() == nullptr) value = text.substr(start.size());
      };
      read("HEEDFUL_BACKEND=", found.backend);
      read("HEEDFUL_DISABLE=", found.disable);
      read("HEEDFUL_LOG=", found.log);
      read("HEEDFUL_BATCH_INVARIANT=", found.batch_invariant);
      read("HEEDFUL_PRECISE_GRADIENTS=", found.precise_gradients);
    }
    return found;
  }
};

// The place of `value` among `known`. Otherwise an error that names `what` and lists them.
inline size_t index_among(const char* what, std::string_view value, std::span<const char* const> known) {
  for (size_t i = 0; i < known.size(); ++i) {
    if (value == known[i]) return i;
  }
  std::string list;
  for (const char* name : known) list += (list.empty() ? "" : ", ") + std::string(name);
  fail(HEEDFUL_INVALID_ARGUMENT, what, " is '", value, "', but must be one of: ", list);
}

inline bool is_switched_on(const char* variable, std::string_view value) {
  static constexpr const char* kValues[] = {"0", "1"};
  return !value.empty() && index_among(variable, value, kValues) == 1;
}

inline bool logging() { return is_switched_on("HEEDFUL_LOG", setting("HEEDFUL_LOG")); }

// One line on stderr, if HEEDFUL_LOG is 1.
template <class... Pieces>
void log_line(const Pieces&... pieces) {
  if (logging()) std::fputs(concat("heedful: ", pieces..., "\n").c_str(), stderr);
}

}  // namespace heedful
