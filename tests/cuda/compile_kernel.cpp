// A developer's tool: compiles one variant from the sources on disk, and prints what ptxas says of it.
#include <chrono>
#include <fstream>
#include <iostream>
#include <span>
#include <sstream>

#include "core/settings.h"
#include "cuda/compiler.h"

namespace heedful::cuda {
namespace {

constexpr const char* kUsage =
    "usage: compile_kernel HEADER NAME [kConstant=VALUE ...] [--arch=90] [--out=kernel.cubin]\n"
    "  e.g. compile_kernel cuda/kernels/hopper/forward.cuh hopper::Forward kHeadDim=128 kType=bf16\n"
    "Exits with 1 for an error, and 2 for a spill, local memory or a serialised wgmma.\n";

std::optional<std::string> read_from_disk(std::string_view path) {
  const std::ifstream file(path.starts_with('/') ? std::string(path) : concat(HEEDFUL_SOURCE_ROOT "/", path));
  if (!file) return std::nullopt;
  return concat(file.rdbuf());
}

void set_constant(KernelSpec& spec, const char* name, const std::string& value) {
  if (value == "true" || value == "false") {
    spec.set(name, value == "true");
  } else if (value.find_first_not_of("-0123456789") == std::string::npos) {
    spec.set(name, std::stoi(value));
  } else {
    spec.set(name, static_cast<DType>(index_among(name, value, kDTypeNames)));
  }
}

int compile_kernel(std::span<char*> arguments) {
  if (arguments.size() < 2) fail(HEEDFUL_INVALID_ARGUMENT, kUsage);
  KernelSpec spec(arguments[0], arguments[1]);
  int arch = 90;
  std::string out = "kernel.cubin";
  for (char* argument : arguments.subspan(2)) {
    const size_t equals = std::string_view(argument).find('=');
    if (equals == std::string_view::npos) fail(HEEDFUL_INVALID_ARGUMENT, argument, " has no value\n", kUsage);
    argument[equals] = '\0';
    const std::string_view name = argument;
    const std::string value = argument + equals + 1;
    if (name == "--arch") {
      arch = std::stoi(value);
    } else if (name == "--out") {
      out = value;
    } else {
      set_constant(spec, argument, value);
    }
  }

  const auto [compiler, failure] = Compiler::load(0);
  if (!failure.empty()) fail(HEEDFUL_MISSING_LIBRARY, failure);
  const auto start = std::chrono::steady_clock::now();
  const Binary binary = compiler.compile(program_of(spec, read_from_disk), arch);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  if (!(std::ofstream(out, std::ios::binary) << binary.cubin << std::flush)) {
    fail(HEEDFUL_RUNTIME_ERROR, out, " cannot be written");
  }
  const Report report(binary.log);
  std::cout << binary.log << out << " in " << time.count() << " s: " << report.text() << "\n";
  return report.clean() ? 0 : 2;
}

}  // namespace
}  // namespace heedful::cuda

int main(int count, char** arguments) {
  try {
    return heedful::cuda::compile_kernel(std::span(arguments, count).subspan(1));
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
