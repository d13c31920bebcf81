// What the tests of the caches share.
#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace heedful::cuda {

class ScratchFolder {
 public:
  ScratchFolder() : path_(testing::TempDir() + "heedful-XXXXXX") {
    if (mkdtemp(path_.data()) == nullptr) throw std::runtime_error("no temporary folder");
  }
  ~ScratchFolder() {
    std::error_code ignored;
    std::filesystem::permissions(path_, std::filesystem::perms::owner_all, ignored);
    std::filesystem::remove_all(path_, ignored);
  }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

// The child dies if it hangs.
inline pid_t start_child(const std::function<bool()>& work) {
  std::fflush(stdout);
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("fork failed");
  if (child > 0) return child;
  alarm(60);
  try {
    _exit(work() ? 0 : 1);
  } catch (...) {
    _exit(2);
  }
}

inline bool succeeds(pid_t child) {
  int status = 0;
  return waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0;
}

inline testing::AssertionResult mentions(const std::optional<std::string>& text, const char* words) {
  if (text && text->find(words) != std::string::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the text is: " << text.value_or("(none)");
}

// NOLINTBEGIN(concurrency-mt-unsafe): the tests call it before they start threads
inline void set_variable(const char* name, const std::string& value) { setenv(name, value.c_str(), 1); }
// NOLINTEND(concurrency-mt-unsafe)

}  // namespace heedful::cuda
