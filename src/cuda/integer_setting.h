#pragma once

#include <charconv>
#include <cstdint>
#include <optional>

#include "core/settings.h"

namespace heedful::cuda {

constexpr int kKiB = 1 << 10;
constexpr int64_t kMiB = 1 << 20;

// Nothing if the variable is not set.
inline std::optional<int64_t> integer_setting(const char* variable, int64_t least, int64_t most) {
  const std::string_view text = setting(variable);
  if (text.empty()) return std::nullopt;
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc() || end != text.end() || value < least || value > most) {
    fail(HEEDFUL_INVALID_ARGUMENT, variable, " is '", text, "', but must be a whole number from ", least,
         " to ", most);
  }
  return value;
}

}  // namespace heedful::cuda
