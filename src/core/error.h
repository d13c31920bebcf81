// The one exception of the library. The C ABI turns it into a status and a message.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

#include "heedful/heedful.h"

namespace heedful {

class Error : public std::runtime_error {
 public:
  Error(heedful_status status, const std::string& message) : std::runtime_error(message), status_(status) {}
  heedful_status status() const { return status_; }

 private:
  heedful_status status_;
};

template <class... Pieces>
std::string concat(const Pieces&... pieces) {
  std::ostringstream text;
  (text << ... << pieces);
  return text.str();
}

template <class... Pieces>
[[noreturn]] void fail(heedful_status status, const Pieces&... pieces) {
  throw Error(status, concat(pieces...));
}

}  // namespace heedful
