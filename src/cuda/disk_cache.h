// Compiled kernels on disk, shared by a user's processes. No fault of it is fatal: a file that cannot be
// trusted is not loaded, and one that cannot be written is compiled again next time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "cuda/binary.h"

namespace heedful::cuda {

class DiskCache {
 public:
  // Off if there is no folder or no room.
  DiskCache(std::string folder, int64_t most_bytes) : folder_(std::move(folder)), most_bytes_(most_bytes) {}
  static DiskCache from_settings();

  // A key is part of a file's name, and begins with "heedful_".
  std::optional<Binary> load(const std::string& key) const;

  // Why it was not stored, or nothing if it was. Makes room by deleting the least recently used.
  std::optional<std::string> store(const std::string& key, const Binary& binary) const;

  bool on() const { return !folder_.empty() && most_bytes_ > 0; }

  // The file begins with the cubin, so cuobjdump reads it.
  std::string path_of(const std::string& key) const;

  // One line for people.
  std::string state() const;

 private:
  std::string folder_;
  int64_t most_bytes_;
};

}  // namespace heedful::cuda
