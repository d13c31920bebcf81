// The stand-in for NVRTC. It builds a kernel's real source with the host's compiler, against the emulator's
// headers, into a shared library that it keeps for later runs. The "cubin" is that library's path.
#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <utility>

#include "core/settings.h"
#include "cuda/driver_api.h"
#include "module.h"

namespace heedful::emulator {
namespace {

namespace api = cuda::api;
namespace fs = std::filesystem;
using api::Result;

constexpr Result kCompilationFailed = 6;
constexpr std::array kArchs = {80, 86, 89, 90, 100, 120};
constexpr const char* kSource = "variant.cpp";

constexpr const char* kEntry = R"(
extern "C" [[gnu::visibility("default")]] const heedful::emulator::KernelEntry heedful_kernel_entry =
    heedful::emulator::entry_of<heedful::cuda::variant::Kernel>();
)";

constexpr const char* kFlags =
    "-std=c++20 -Og -g1 -pipe -shared -nostdlib -fPIC -fno-plt -fvisibility=hidden -fno-gnu-unique "
    "-fno-exceptions -fno-rtti -fno-omit-frame-pointer -fno-strict-aliasing -ffp-contract=off "
    "-ftrivial-auto-var-init=pattern -fno-sanitize-recover=all -Wno-unknown-pragmas "
    // Most kernels run for less time than they take to build, and these passes take a quarter of that.
    "-fdisable-rtl-combine -fdisable-rtl-cse1 -fdisable-rtl-postreload -fno-forward-propagate -fno-dce "
    "-fno-cprop-registers -fno-compare-elim -fno-combine-stack-adjustments -fno-reorder-blocks "
    "-fno-shrink-wrap -fno-split-wide-types -fno-guess-branch-probability -fno-ipa-modref "
    "-fno-ipa-pure-const -fira-region=one -fno-ira-share-spill-slots -fno-ira-share-save-slots "
#ifdef __SANITIZE_ADDRESS__
    // A message for each check of undefined behaviour would make the code four times as large.
    "-fsanitize=address,undefined -fsanitize-undefined-trap-on-error "
    "--param=asan-instrumentation-with-call-threshold=0";
#else
    "-fsanitize=thread,alignment --param=tsan-instrument-func-entry-exit=0";  // see accesses.cpp
#endif

struct Program {
  std::map<std::string, std::string> files;  // by the path that includes them
  std::string log;
  std::string image;
};

void use_emulated_headers(Program& program) {
  for (const auto& file : fs::recursive_directory_iterator(HEEDFUL_EMULATED_HEADERS)) {
    if (!file.is_regular_file()) continue;
    const std::string path = file.path().lexically_relative(HEEDFUL_EMULATED_HEADERS);
    if (path != "kernel_entry.h" && !program.files.contains(path)) continue;
    program.files[path] = concat(std::ifstream(file.path()).rdbuf());
  }
}

fs::path cached_path(const Program& program) {
  std::string all = kFlags;
  for (const auto& [path, text] : program.files) all.append(path).append(text);
  const std::string_view chosen = setting("HEEDFUL_EMULATOR_CACHE");
  return fs::absolute(chosen.empty() ? HEEDFUL_KERNEL_FOLDER : chosen) /
         concat(std::hex, std::hash<std::string>()(all), ".so");
}

bool build(Program& program) {
  const fs::path folder = concat(program.image, ".", getpid(), ".", &program);
  for (const auto& [path, text] : program.files) {
    fs::create_directories((folder / path).parent_path());
    std::ofstream(folder / path) << text;
  }
  Dl_info emulator{};
  dladdr(&kArchs, &emulator);

  std::vector<std::string> command = {HEEDFUL_KERNEL_COMPILER};
  std::istringstream flags(kFlags);
  for (std::string flag; flags >> flag;) command.push_back(flag);
  command.insert(command.end(), {"-I", folder, "-include", folder / "kernel_entry.h",
                                 concat("-ffile-prefix-map=", folder.string(), "/=/src/"), folder / kSource,
                                 emulator.dli_fname, "-lgcc", "-o", folder / "kernel.so"});
  const bool built = run_program(command, program.log);
  if (built) fs::rename(folder / "kernel.so", program.image);
  fs::remove_all(folder);
  return built;
}

const Program& program_of(api::Program program) { return *static_cast<Program*>(program); }

Result tell_size(const std::string& text, size_t* bytes) {
  *bytes = text.size() + 1;
  return 0;
}

Result tell(const std::string& text, char* room) {
  std::copy_n(text.c_str(), text.size() + 1, room);
  return 0;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVRTC's names
#pragma GCC visibility push(default)
extern "C" {

Result nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return 0;
}

const char* nvrtcGetErrorString(Result result) {
  return result == 0 ? "NVRTC_SUCCESS" : "NVRTC_ERROR_COMPILATION";
}

Result nvrtcGetNumSupportedArchs(int* count) {
  *count = kArchs.size();
  return 0;
}

Result nvrtcGetSupportedArchs(int* archs) {
  std::ranges::copy(kArchs, archs);
  return 0;
}

Result nvrtcCreateProgram(api::Program* handle, const char* source, const char* /*name*/, int header_count,
                          const char* const* header_texts, const char* const* header_paths) {
  auto* program = new Program;
  program->files[kSource] = concat(source, kEntry);
  for (int i = 0; i < header_count; ++i) program->files[header_paths[i]] = header_texts[i];
  *handle = program;
  return 0;
}

Result nvrtcDestroyProgram(api::Program* handle) {
  delete static_cast<Program*>(std::exchange(*handle, nullptr));
  return 0;
}

Result nvrtcCompileProgram(api::Program handle, int /*option_count*/, const char* const* /*options*/) {
  Program& program = *static_cast<Program*>(handle);
  try {
    use_emulated_headers(program);
    program.image = cached_path(program);
    if (fs::exists(program.image) || build(program)) return 0;
  } catch (const std::exception& error) {
    program.log = error.what();
  }
  return kCompilationFailed;
}

Result nvrtcGetProgramLogSize(api::Program handle, size_t* bytes) {
  return tell_size(program_of(handle).log, bytes);
}
Result nvrtcGetProgramLog(api::Program handle, char* text) { return tell(program_of(handle).log, text); }
Result nvrtcGetCUBINSize(api::Program handle, size_t* bytes) {
  return tell_size(program_of(handle).image, bytes);
}
Result nvrtcGetCUBIN(api::Program handle, char* bytes) { return tell(program_of(handle).image, bytes); }
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

}  // namespace heedful::emulator
