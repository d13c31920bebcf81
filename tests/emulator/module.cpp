#include "module.h"

#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <sstream>

#include "core/error.h"
#include "fiber.h"

namespace heedful::emulator {

bool run_program(const std::vector<std::string>& arguments, std::string& output) {
  std::vector<char*> argv(arguments.size() + 1);
  std::ranges::transform(arguments, argv.begin(), [](auto& text) { return const_cast<char*>(text.c_str()); });
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::runtime_error("cannot open a pipe");
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
  pid_t child = 0;
  const bool started = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), environ) == 0;
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);

  output = started ? "" : concat("cannot run ", arguments[0], "\n");
  std::array<char, 1024> piece{};
  for (ssize_t count = 0; (count = read(ends[0], piece.data(), piece.size())) > 0;) {
    output.append(piece.data(), count);
  }
  close(ends[0]);
  int status = 0;
  return started && waitpid(child, &status, 0) == child && status == 0;
}

Module::Module(std::string path) : path_(std::move(path)) {
  void* library = dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library != nullptr) entry_ = static_cast<const KernelEntry*>(dlsym(library, "heedful_kernel_entry"));
  if (entry_ == nullptr) throw std::runtime_error(dlerror());

  Dl_info info{};
  dladdr(entry_, &info);
  base_ = reinterpret_cast<uintptr_t>(info.dli_fbase);
  const auto* file = static_cast<const Elf64_Ehdr*>(info.dli_fbase);
  const auto* segments = reinterpret_cast<const Elf64_Phdr*>(base_ + file->e_phoff);
  for (const Elf64_Phdr& segment : std::span(segments, file->e_phnum)) {
    bytes_ = std::max(bytes_, segment.p_vaddr + segment.p_memsz);
  }
}

void Module::trace(const void* frame, std::span<uint32_t> calls) const {
  for (size_t count = 0; count < calls.size() && Fiber::on_a_stack(frame);) {
    const auto* words = static_cast<const void* const*>(frame);
    if (holds(words[1])) calls[count++] = reinterpret_cast<uintptr_t>(words[1]) - base_;
    frame = words[0];
  }
}

Site Module::site(const void* frame) const {
  uint32_t innermost = 0;
  while (Fiber::on_a_stack(frame)) {
    const auto* words = static_cast<const void* const*>(frame);
    if (holds(words[1])) {
      const uint32_t call = reinterpret_cast<uintptr_t>(words[1]) - base_;
      if (innermost != 0) return {innermost, call};
      innermost = call;
    }
    frame = words[0];
  }
  return {innermost, 0};
}

std::string Module::lines(std::span<const uint32_t> calls) const {
  if (calls[0] == 0) return "";
  std::vector<std::string> arguments = {"addr2line", "--inlines", "--exe", path_};
  for (const uint32_t call : calls) {
    if (call != 0) arguments.push_back(concat(std::hex, call - 1));
  }
  std::string output;
  run_program(arguments, output);

  std::istringstream stream(output);
  std::string text;
  for (std::string line; std::getline(stream, line);) {
    if (line.find("/ptx/") != std::string::npos || line.find("kernel_entry.h") != std::string::npos) continue;
    const size_t begin = line.starts_with("/src/") ? 5 : 0;
    text += "      " + line.substr(begin, line.find(" (discriminator") - begin) + "\n";
  }
  return text;
}

}  // namespace heedful::emulator
