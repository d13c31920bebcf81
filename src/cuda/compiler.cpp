#include "cuda/compiler.h"

#include <sys/stat.h>

#include <memory>
#include <sstream>

#include "core/settings.h"
#include "cuda/digest.h"

namespace heedful::cuda {
namespace {

constexpr int kOldestMajor = 12;
constexpr int kNewestMajor = 13;

int newest_major(int driver_version) {
  return driver_version == 0 ? kNewestMajor : clamped(driver_version / 1000, kOldestMajor, kNewestMajor);
}

}  // namespace

Loaded<Compiler> Compiler::load(int driver_version) {
  try {
    Compiler compiler;
    compiler.open(driver_version);
    return {compiler, ""};
  } catch (const Error& error) {
    return {{},
            concat("NVRTC, which compiles the GPU kernels, is not usable (", error.what(),
                   "): run `pip install nvidia-cuda-nvrtc", newest_major(driver_version) == 12 ? "-cu12" : "",
                   "`, or install the CUDA toolkit and set CUDA_HOME")};
  }
}

void Compiler::open(int driver_version) {
  LibrarySearch search{"HEEDFUL_NVRTC", {}, {"nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"}};
  for (int major = newest_major(driver_version); major >= kOldestMajor; --major) {
    search.names.push_back(concat("libnvrtc.so.", major));
  }
  const SharedLibrary library(search);
  path_ = library.path();
#define HEEDFUL_BIND(name, symbol, ...) library.bind(nvrtc_.name, #symbol);
  HEEDFUL_NVRTC_ENTRIES(HEEDFUL_BIND)
#undef HEEDFUL_BIND

  check(nvrtc_.version(&major_, &minor_), "asking for its version");
  if (major_ < kOldestMajor) fail(HEEDFUL_MISSING_LIBRARY, path_, " is ", name(), ", but 12.0 is the least");
  if (driver_version != 0 && major_ > driver_version / 1000) {
    fail(HEEDFUL_MISSING_LIBRARY, path_, " is ", name(), ", but the driver is for CUDA ",
         driver_version / 1000);
  }
  library.open_neighbour(concat("libnvrtc-builtins.so.", major_, ".", minor_));
  if (struct stat status{}; stat(path_.c_str(), &status) == 0) file_bytes_ = status.st_size;

  int count = 0;
  check(nvrtc_.arch_count(&count), "asking for its architectures");
  archs_.resize(count);
  check(nvrtc_.archs(archs_.data()), "asking for its architectures");

  std::istringstream extra{std::string(setting("HEEDFUL_NVRTC_OPTIONS"))};
  for (std::string option; extra >> option;) extra_options_.push_back(option);
}

std::string Compiler::name() const { return concat("NVRTC ", major_, ".", minor_); }

int Compiler::target_for(int arch) const {
  int target = 0;
  for (const int known : archs_) {
    if (known / 10 == arch / 10 && known <= arch) target = greater(target, known);
  }
  return target;
}

std::vector<std::string> Compiler::options(int arch) const {
  const int target = target_for(arch);
  std::vector<std::string> options = {concat("--gpu-architecture=sm_", target, target == 90 ? "a" : ""),
                                      "--std=c++20", "--device-as-default-execution-space",
                                      "--ptxas-options=--verbose"};
  const std::pair version(major_, minor_);
  if (version >= std::pair(12, 4)) options.emplace_back("--minimal");
  // Its own cache would start the driver, and keeps no report.
  if (version >= std::pair(12, 9)) options.emplace_back("--no-cache");
  options.insert(options.end(), extra_options_.begin(), extra_options_.end());
  return options;
}

std::string Compiler::key(const Program& program, int arch) const {
  Digest digest;
  digest.add(name()).add(std::to_string(file_bytes_)).add(program.source);
  for (const std::string& option : options(arch)) digest.add(option);
  for (const auto& [path, text] : program.headers) digest.add(path).add(text);
  return concat(program.entry, "-sm", arch, "-", digest.hex());
}

void Compiler::check(api::Result result, const std::string& doing) const {
  if (result == 0) return;
  fail(result == api::kCompilerOutOfMemory ? HEEDFUL_OUT_OF_MEMORY : HEEDFUL_RUNTIME_ERROR, "NVRTC gave ",
       nvrtc_.error_text(result), " when ", doing);
}

Binary Compiler::compile(const Program& program, int arch) const {
  std::vector<const char*> paths;
  std::vector<const char*> texts;
  for (const auto& [path, text] : program.headers) {
    paths.push_back(path.c_str());
    texts.push_back(text.c_str());
  }
  api::Program handle = nullptr;
  check(nvrtc_.create(&handle, program.source.c_str(), (program.entry + ".cu").c_str(),
                      static_cast<int>(paths.size()), texts.data(), paths.data()),
        "creating a program");
  const std::unique_ptr<api::Program, decltype(nvrtc_.destroy)> owner(&handle, nvrtc_.destroy);
  const auto read = [&](auto size_of, auto bytes_of) {
    size_t size = 0;
    check(size_of(handle, &size), "measuring its output");
    std::string bytes(size, '\0');
    check(bytes_of(handle, bytes.data()), "reading its output");
    return bytes;
  };

  const std::vector<std::string> words = options(arch);
  std::vector<const char*> arguments;
  arguments.reserve(words.size());
  for (const std::string& word : words) arguments.push_back(word.c_str());
  const api::Result result = nvrtc_.compile(handle, static_cast<int>(arguments.size()), arguments.data());

  std::string log = read(nvrtc_.log_size, nvrtc_.log);
  std::erase(log, '\0');
  check(result, concat("compiling ", program.entry, ":\n", log, "\n", program.source));
  return {read(nvrtc_.cubin_size, nvrtc_.cubin), log};
}

}  // namespace heedful::cuda
