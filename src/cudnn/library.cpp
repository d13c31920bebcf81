#include "cudnn/library.h"

#include "core/error.h"
#include "cuda/lazy.h"

namespace heedful::cuda::cudnn {
namespace {

// 9.10.0 and 9.10.1 are faulty throughout, and earlier ones mask with a finite number.
constexpr int kOldestVersion = 91002;

std::string version_text(int version) {
  return concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

Library open_library() {
  const SharedLibrary file(
      {"HEEDFUL_CUDNN_LIBRARY", {"libcudnn.so.9"}, {"nvidia/cudnn/lib", "nvidia/cu13/lib"}});
  size_t (*version)() = nullptr;
  file.bind(version, "cudnnGetVersion");
  Library library{file.handle(), file.path(), static_cast<int>(version())};
  if (library.version < kOldestVersion) {
    fail(HEEDFUL_MISSING_LIBRARY, library.path, " is ", version_text(library.version), ", but ",
         version_text(kOldestVersion), " is the least");
  }
  return library;
}

}  // namespace

const Loaded<Library>& load_library() {
  static constinit Lazy<Loaded<Library>> loaded;
  return loaded.get([]() -> Loaded<Library> {
    try {
      return {open_library(), ""};
    } catch (const Error& error) {
      return {{},
              concat("cuDNN is not usable (", error.what(),
                     "): run `pip install nvidia-cudnn-cu13`, or -cu12 for CUDA 12")};
    }
  });
}

std::string library_state() {
  const auto& [library, failure] = load_library();
  return failure.empty() ? concat(version_text(library.version), " at ", library.path) : failure;
}

}  // namespace heedful::cuda::cudnn
