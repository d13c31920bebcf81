// A compiled kernel, and what the compiler said of it.
#pragma once

#include <string>
#include <vector>

namespace heedful::cuda {

struct Binary {
  std::string cubin;
  std::string log;
};

// The figures of ptxas; -1 where the log has none.
struct Report {
  int registers = -1;
  int stack_bytes = -1;
  int spill_bytes = -1;              // stores and loads
  std::vector<std::string> notices;  // C75xx: a wgmma was serialised, or a wait put in

  explicit Report(const std::string& log);

  bool clean() const { return stack_bytes == 0 && spill_bytes == 0 && notices.empty(); }
  std::string text() const;
};

}  // namespace heedful::cuda
