#include "cuda/disk_cache.h"

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <memory>
#include <random>
#include <system_error>
#include <vector>

#include "core/base.h"
#include "core/settings.h"
#include "cuda/digest.h"
#include "cuda/integer_setting.h"

namespace heedful::cuda {
namespace {

constexpr int64_t kDefaultMiB = 1024;
constexpr std::string_view kPrefix = "heedful_";
constexpr std::string_view kFinished = ".cubin";
constexpr std::string_view kUnfinished = ".partial";
constexpr auto kAbandonedAfter = std::chrono::hours(1);

std::string system_error() { return std::generic_category().message(errno); }

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  int number() const { return number_; }

  // Why it did not open, or may hold someone else's code. Root is trusted, as it fills container images.
  std::optional<std::string> fault() const {
    if (number_ < 0) return std::generic_category().message(open_error_);
    const struct stat found = status();
    if (found.st_uid != geteuid() && found.st_uid != 0) return "another user owns it";
    if ((found.st_mode & (S_IWGRP | S_IWOTH)) != 0)
      return "others can write to it; mend that with chmod go-w";
    return std::nullopt;
  }

  struct stat status() const {
    struct stat found{};
    if (fstat(number_, &found) != 0) found.st_mode = ~mode_t{0};  // trusted by no test
    return found;
  }

 private:
  int number_;
  int open_error_ = errno;
};

// Files are opened relative to this, so the folder that was checked is the one that is used.
Descriptor open_folder(const std::string& path) {
  return Descriptor(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
}

std::optional<std::string> create_folders(const std::string& path) {
  for (size_t end = 0; end != std::string::npos;) {
    end = path.find('/', end + 1);
    const std::string part = path.substr(0, end);
    if (access(part.c_str(), F_OK) != 0 && mkdir(part.c_str(), S_IRWXU) != 0 && errno != EEXIST) {
      return system_error();
    }
  }
  return std::nullopt;
}

// Repeats read or write until all of `bytes` is moved.
template <class Move>
bool move_all(Move move, int file, std::string& bytes) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = move(file, bytes.data() + done, bytes.size() - done);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

// The cubin, the log, the cubin's size, and a checksum of those and the key.
std::string encode(const std::string& key, const Binary& binary) {
  const uint64_t size = binary.cubin.size();
  std::string bytes = binary.cubin + binary.log;
  bytes.append(reinterpret_cast<const char*>(&size), sizeof size);
  return bytes + Digest().add(key).add(bytes).hex();
}

std::optional<Binary> decode(const std::string& key, const std::string& bytes) {
  uint64_t size = 0;
  if (bytes.size() < sizeof size + Digest::kHexDigits) return std::nullopt;
  const size_t payload = bytes.size() - sizeof size - Digest::kHexDigits;
  std::memcpy(&size, bytes.data() + payload, sizeof size);
  if (size > payload) return std::nullopt;
  Binary binary{bytes.substr(0, size), bytes.substr(size, payload - size)};
  if (encode(key, binary) != bytes) return std::nullopt;
  return binary;
}

struct Entry {
  std::chrono::nanoseconds used;  // since the epoch
  int64_t bytes;
  std::string name;
};

// Only our own files: the folder may hold others.
std::vector<Entry> entries_of(const Descriptor& folder, std::string_view suffix) {
  std::vector<Entry> entries;
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(
      fdopendir(openat(folder.number(), ".", O_RDONLY | O_DIRECTORY | O_CLOEXEC)), closedir);
  if (!listing) return entries;
  while (const dirent* item = readdir(listing.get())) {  // NOLINT(concurrency-mt-unsafe): the stream is ours
    const std::string name = item->d_name;
    struct stat status{};
    if (!name.starts_with(kPrefix) || !name.ends_with(suffix) ||
        fstatat(folder.number(), name.c_str(), &status, AT_SYMLINK_NOFOLLOW) != 0) {
      continue;
    }
    const auto used =
        std::chrono::seconds(status.st_mtim.tv_sec) + std::chrono::nanoseconds(status.st_mtim.tv_nsec);
    entries.push_back({used, status.st_size, name});
  }
  return entries;
}

void trim(const Descriptor& folder, int64_t most_bytes) {
  const auto now = std::chrono::system_clock::now().time_since_epoch();
  for (const Entry& entry : entries_of(folder, kUnfinished)) {
    if (now - entry.used > kAbandonedAfter) unlinkat(folder.number(), entry.name.c_str(), 0);
  }
  std::vector<Entry> entries = entries_of(folder, kFinished);
  std::ranges::sort(entries, std::greater(), &Entry::used);
  int64_t total = 0;
  for (const Entry& entry : entries) {
    total += entry.bytes;
    if (total > most_bytes) unlinkat(folder.number(), entry.name.c_str(), 0);
  }
}

// A reader sees the whole file or none. After a power cut the checksum stands in for fsync.
std::optional<std::string> write_whole(const Descriptor& folder, const std::string& key, std::string& bytes) {
  const std::string draft = concat(key, ".", getpid(), ".", std::random_device()(), kUnfinished);
  const Descriptor file(
      openat(folder.number(), draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, S_IRUSR | S_IWUSR));
  if (file.number() < 0) return file.fault();
  if (move_all(write, file.number(), bytes) &&
      renameat(folder.number(), draft.c_str(), folder.number(), concat(key, kFinished).c_str()) == 0) {
    return std::nullopt;
  }
  std::string reason = system_error();
  unlinkat(folder.number(), draft.c_str(), 0);
  return reason;
}

std::string default_folder() {
  if (setting("XDG_CACHE_HOME").starts_with('/')) return concat(setting("XDG_CACHE_HOME"), "/heedful");
  return setting("HOME").empty() ? "" : concat(setting("HOME"), "/.cache/heedful");
}

}  // namespace

DiskCache DiskCache::from_settings() {
  const std::string folder(setting("HEEDFUL_CACHE_DIR"));
  return {folder.empty() ? default_folder() : folder,
          integer_setting("HEEDFUL_CACHE_MB", 0, kMiB).value_or(kDefaultMiB) * kMiB};
}

std::string DiskCache::path_of(const std::string& key) const { return concat(folder_, "/", key, kFinished); }

std::optional<Binary> DiskCache::load(const std::string& key) const {
  if (!on()) return std::nullopt;
  const Descriptor folder = open_folder(folder_);
  if (folder.fault()) return std::nullopt;
  const Descriptor file(openat(folder.number(), concat(key, kFinished).c_str(),
                               O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC));
  if (file.fault()) return std::nullopt;
  const struct stat status = file.status();
  if (!S_ISREG(status.st_mode) || status.st_size > most_bytes_) return std::nullopt;
  std::string bytes(status.st_size, '\0');
  if (!move_all(read, file.number(), bytes)) return std::nullopt;
  futimens(file.number(), nullptr);  // marks it as used
  return decode(key, bytes);
}

std::optional<std::string> DiskCache::store(const std::string& key, const Binary& binary) const {
  if (!on()) return concat("the kernel cache is ", state());
  const auto refusal = [&](const std::string& reason) {
    return concat("the kernel cache ", folder_, " cannot be written (", reason, "); set HEEDFUL_CACHE_DIR");
  };
  std::string bytes = encode(key, binary);
  const int64_t room = most_bytes_ - static_cast<int64_t>(bytes.size());
  if (room < 0) return concat(key, " is larger than HEEDFUL_CACHE_MB allows");
  if (const auto reason = create_folders(folder_)) return refusal(*reason);
  const Descriptor folder = open_folder(folder_);
  if (const auto reason = folder.fault()) return refusal(*reason);
  trim(folder, room);
  if (const auto reason = write_whole(folder, key, bytes)) return refusal(*reason);
  return std::nullopt;
}

std::string DiskCache::state() const {
  if (most_bytes_ == 0) return "off, as HEEDFUL_CACHE_MB is 0";
  if (folder_.empty()) return "off, as none of HEEDFUL_CACHE_DIR, XDG_CACHE_HOME and HOME is set";
  if (access(folder_.c_str(), F_OK) != 0 && errno == ENOENT) return folder_ + ", not created yet";
  const Descriptor folder = open_folder(folder_);
  if (const auto reason = folder.fault()) return concat(folder_, ", not used: ", *reason);
  const std::vector<Entry> entries = entries_of(folder, kFinished);
  int64_t total = 0;
  for (const Entry& entry : entries) total += entry.bytes;
  return concat(folder_, ", ", entries.size(), " kernels, ", ceil_div(total, kMiB), " of ",
                most_bytes_ / kMiB, " MB", access(folder_.c_str(), W_OK) == 0 ? "" : ", read-only");
}

}  // namespace heedful::cuda
