#include "cuda/program.h"

#include <cctype>

namespace heedful::cuda {
namespace {

using Kind = KernelSpec::Kind;

// "hopper::MergeSplits" gives "heedful_hopper_merge_splits".
std::string entry_of(std::string_view name) {
  std::string entry = "heedful_";
  for (const unsigned char letter : name) {
    const bool plain = std::isalnum(letter) != 0;
    if ((!plain || std::isupper(letter) != 0) && entry.back() != '_') entry += '_';
    if (plain) entry += static_cast<char>(std::tolower(letter));
  }
  return entry;
}

std::string value_of(const KernelSpec::Constant& constant) {
  if (constant.kind == Kind::kBool) return constant.value != 0 ? "true" : "false";
  return constant.kind == Kind::kInt ? std::to_string(constant.value) : kDTypeNames.at(constant.value);
}

std::string declaration_of(const KernelSpec::Constant& constant) {
  static constexpr std::array kEnumerators = {"kAbsent",     "kBool",      "kInt32",   "kInt64",
                                              "kFloat16",    "kBfloat16",  "kFloat32", "kFloat64",
                                              "kFloat8E4m3", "kFloat8E5m2"};
  if (constant.kind == Kind::kDType) {
    return concat("DType ", constant.name, " = DType::", kEnumerators.at(constant.value));
  }
  return concat(constant.kind == Kind::kBool ? "bool " : "int ", constant.name, " = ", value_of(constant));
}

void add_includes(std::string_view text, const HeaderReader& read, Program& program) {
  constexpr std::string_view kDirective = "#include \"";
  for (size_t at = text.find(kDirective); at != std::string_view::npos; at = text.find(kDirective, at + 1)) {
    if (at > 0 && text[at - 1] != '\n') continue;
    const size_t begin = at + kDirective.size();
    const std::string path(text.substr(begin, text.find('"', begin) - begin));
    if (program.headers.contains(path)) continue;
    std::optional<std::string> header = read(path);
    if (!header)
      fail(HEEDFUL_RUNTIME_ERROR, program.entry, " includes ", path, ", which is no kernel source");
    add_includes(program.headers[path] = std::move(*header), read, program);
  }
}

}  // namespace

Program program_of(const KernelSpec& spec, const HeaderReader& read) {
  Program program;
  program.entry = entry_of(spec.name());
  std::string constants;
  for (const KernelSpec::Constant& constant : spec.constants()) {
    constants += concat("  static constexpr ", declaration_of(constant), ";\n");
  }
  for (const char* members : spec.definitions()) constants += members != nullptr ? members : "";
  std::string kernel = concat(spec.name(), "<Config>");
  if (spec.takes_captured()) {
    constants += concat("  using Kernel = ", kernel, ";\n");
    kernel = "WithCaptured<Config::Kernel>";
  }
  program.source =
      concat("#include \"", spec.header(), "\"\n\n",    //
             "namespace heedful::cuda::variant {\n\n",  //
             "struct Config {\n", constants, "};\n",    //
             "using Kernel = ", kernel, ";\n\n",        //
             "extern \"C\" __global__ void __launch_bounds__(Kernel::kThreads, "
             "Kernel::kBlocksPerMultiprocessor)\n",  //
             program.entry,
             "(const __grid_constant__ Kernel::Params params) {\n  Kernel::run(params);\n}\n\n",  //
             "}  // namespace heedful::cuda::variant\n");
  add_includes(program.source, read, program);
  return program;
}

std::string describe(const KernelSpec& spec) {
  std::string text = spec.name();
  for (const KernelSpec::Constant& constant : spec.constants()) {
    text += concat(" ", constant.name, "=", value_of(constant));
  }
  return text;
}

}  // namespace heedful::cuda
