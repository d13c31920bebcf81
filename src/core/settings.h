// The HEEDFUL_* environment variables.
#pragma once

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

// The place of `value` among `known`. Otherwise an error that names `what` and lists them.
inline size_t index_among(const char* what, std::string_view value, std::span<const char* const> known) {
  for (size_t i = 0; i < known.size(); ++i) {
    if (value == known[i]) return i;
  }
  std::string list;
  for (const char* name : known) list += (list.empty() ? "" : ", ") + std::string(name);
  fail(HEEDFUL_INVALID_ARGUMENT, what, " is '", value, "', but must be one of: ", list);
}

inline bool logging() {
  static constexpr const char* kValues[] = {"0", "1"};
  const std::string_view value = setting("HEEDFUL_LOG");
  return !value.empty() && index_among("HEEDFUL_LOG", value, kValues) == 1;
}

// One line on stderr, if HEEDFUL_LOG is 1.
template <class... Pieces>
void log_line(const Pieces&... pieces) {
  if (logging()) std::fputs(concat("heedful: ", pieces..., "\n").c_str(), stderr);
}

}  // namespace heedful
