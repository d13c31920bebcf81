#include "cuda/binary.h"

#include <cstdlib>
#include <sstream>

#include "core/base.h"
#include "core/error.h"

namespace heedful::cuda {
namespace {

// Adds the number that stands before `unit`, if the line has it.
void add_figure(const std::string& line, const char* unit, int& total) {
  const size_t end = line.find(unit);
  if (end == std::string::npos || end == 0) return;
  const size_t begin = line.find_last_not_of("0123456789", end - 1) + 1;
  if (begin < end) total = greater(total, 0) + std::stoi(line.substr(begin, end - begin));
}

}  // namespace

Report::Report(const std::string& log) {
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    add_figure(line, " registers", registers);
    add_figure(line, " bytes stack frame", stack_bytes);
    add_figure(line, " bytes spill stores", spill_bytes);
    add_figure(line, " bytes spill loads", spill_bytes);
    if (line.find("(C75") != std::string::npos) notices.push_back(line);
  }
}

std::string Report::text() const {
  std::string text =
      concat(registers, " registers, ", spill_bytes, " bytes of spills, ", stack_bytes, " of stack");
  for (const std::string& notice : notices) text += "\n  " + notice;
  return text;
}

}  // namespace heedful::cuda
