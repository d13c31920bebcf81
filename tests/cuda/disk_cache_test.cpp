#include "cuda/disk_cache.h"

#include <gtest/gtest.h>
#include <sys/resource.h>

#include <chrono>
#include <csignal>
#include <fstream>
#include <thread>
#include <vector>

#include "core/error.h"
#include "scratch.h"

namespace heedful::cuda {
namespace {

namespace fs = std::filesystem;
using std::chrono::hours;

constexpr uid_t kNobody = 65534;

Binary binary_of(char letter, size_t bytes = 1000) {
  return {std::string(bytes, letter), concat("log of ", letter)};
}

class Disk : public testing::Test {
 protected:
  bool holds(const std::string& key, const Binary& binary) const {
    const std::optional<Binary> found = cache.load(key);
    return found && found->cubin == binary.cubin && found->log == binary.log;
  }

  ptrdiff_t file_count() const { return std::distance(fs::directory_iterator(folder), {}); }
  static void age(const fs::path& file, hours by) {
    fs::last_write_time(file, fs::last_write_time(file) - by);
  }

  static void limit_file_size(rlim_t bytes) {
    const rlimit size{bytes, bytes};
    const rlimit no_core{0, 0};
    setrlimit(RLIMIT_FSIZE, &size);
    setrlimit(RLIMIT_CORE, &no_core);
  }

  ScratchFolder home;
  std::string folder = home.path() + "/cache/heedful";
  DiskCache cache{folder, 1 << 20};
  std::string file = cache.path_of("heedful_a");
};

TEST_F(Disk, GivesBackWhatItWasGivenUnderThatKeyAlone) {
  EXPECT_FALSE(cache.load("heedful_a"));
  EXPECT_EQ(cache.store("heedful_a", binary_of('a')), std::nullopt);
  EXPECT_TRUE(holds("heedful_a", binary_of('a')));
  fs::copy_file(file, cache.path_of("heedful_b"));
  EXPECT_FALSE(cache.load("heedful_b"));
  EXPECT_TRUE(mentions(cache.state(), "2 kernels"));
}

TEST_F(Disk, IsPrivateWhateverTheUmask) {
  ASSERT_TRUE(succeeds(start_child([&] {
    umask(0);
    return !cache.store("heedful_a", binary_of('a'));
  })));
  EXPECT_EQ(fs::status(folder).permissions(), fs::perms::owner_all);
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
}

TEST_F(Disk, LoadsNoFileThatIsCutOrAlteredAtAnyByte) {
  cache.store("heedful_a", binary_of('a', 30));
  const std::string whole = concat(std::ifstream(file).rdbuf());
  ASSERT_GT(whole.size(), 30);
  for (size_t at = 0; at < whole.size(); ++at) {
    std::string altered = whole;
    altered[at] ^= 1;
    for (const std::string& bytes : {whole.substr(0, at), altered}) {
      std::ofstream(file) << bytes;
      EXPECT_FALSE(cache.load("heedful_a")) << "at byte " << at;
    }
  }
  cache.store("heedful_a", binary_of('a'));
  EXPECT_TRUE(holds("heedful_a", binary_of('a')));
}

TEST_F(Disk, LoadsNothingThatOthersCanWriteTo) {
  cache.store("heedful_a", binary_of('a'));
  for (const std::string& path : {file, folder}) {
    for (const fs::perms others : {fs::perms::group_write, fs::perms::others_write}) {
      fs::permissions(path, others, fs::perm_options::add);
      EXPECT_FALSE(cache.load("heedful_a")) << path;
      fs::permissions(path, others, fs::perm_options::remove);
      EXPECT_TRUE(cache.load("heedful_a")) << path;
    }
  }
  fs::permissions(folder, fs::perms::all);
  EXPECT_TRUE(mentions(cache.store("heedful_b", binary_of('b')), "others can write"));
  EXPECT_TRUE(mentions(cache.state(), "not used"));
}

TEST_F(Disk, LoadsNothingOfAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can give a file away";
  cache.store("heedful_a", binary_of('a'));
  ASSERT_EQ(chown(file.c_str(), kNobody, kNobody), 0);
  EXPECT_FALSE(cache.load("heedful_a"));
}

TEST_F(Disk, FollowsNoLinkAndWaitsOnNoPipe) {
  cache.store("heedful_a", binary_of('a'));
  fs::rename(file, home.path() + "/elsewhere");
  fs::create_symlink(home.path() + "/elsewhere", file);
  EXPECT_FALSE(cache.load("heedful_a"));
  ASSERT_EQ(mkfifo(cache.path_of("heedful_b").c_str(), S_IRWXU), 0);
  EXPECT_TRUE(succeeds(start_child([&] { return !cache.load("heedful_b"); })));
}

TEST_F(Disk, ServesSixteenProcessesThatStartAtOnce) {
  const Binary binary = binary_of('a', 50000);
  std::vector<pid_t> children(16);
  for (pid_t& child : children) {
    child = start_child([&] {
      bool right = true;
      for (int round = 0; round < 5; ++round)
        right &= !cache.store("heedful_a", binary) && holds("heedful_a", binary);
      return right;
    });
  }
  for (const pid_t child : children) EXPECT_TRUE(succeeds(child));
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Disk, ServesManyThreads) {
  std::vector<std::jthread> threads;
  for (char letter = 'a'; letter < 'i'; ++letter) {
    threads.emplace_back([&, letter] {
      for (const std::string& key : {concat("heedful_", letter), std::string("heedful_shared")}) {
        const Binary binary = binary_of(key.back());
        EXPECT_EQ(cache.store(key, binary), std::nullopt);
        EXPECT_TRUE(holds(key, binary));
      }
    });
  }
}

TEST_F(Disk, SurvivesAKillInMidWrite) {
  cache.store("heedful_a", binary_of('a'));
  ASSERT_FALSE(succeeds(start_child([&] {
    limit_file_size(500);  // the system kills it at that byte
    std::signal(SIGXFSZ, SIG_DFL);
    cache.store("heedful_a", binary_of('b'));
    return true;
  })));
  EXPECT_TRUE(holds("heedful_a", binary_of('a')));
  ASSERT_EQ(file_count(), 2);
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) age(entry, hours(2));
  cache.store("heedful_a", binary_of('a'));
  EXPECT_EQ(file_count(), 1);
}

TEST_F(Disk, SaysSoAndLeavesNothingBehindWhenTheDiskIsFull) {
  EXPECT_TRUE(succeeds(start_child([&] {
    limit_file_size(500);
    std::signal(SIGXFSZ, SIG_IGN);  // so the write fails part of the way, as on a full disk
    return cache.store("heedful_a", binary_of('a')).has_value();
  })));
  EXPECT_EQ(file_count(), 0);
}

TEST_F(Disk, StillLoadsFromAReadOnlyHome) {
  constexpr auto kReadOnly = static_cast<fs::perms>(0555);
  cache.store("heedful_a", binary_of('a'));
  for (const std::string& path : {file, folder, home.path() + "/cache", home.path()})
    fs::permissions(path, kReadOnly);
  EXPECT_TRUE(succeeds(start_child([&] {
    if (geteuid() == 0 && setuid(kNobody) != 0) return false;  // root can write anywhere
    const DiskCache absent(home.path() + "/absent", 1 << 20);
    return holds("heedful_a", binary_of('a')) && cache.store("heedful_b", binary_of('b')) &&
           absent.store("heedful_b", binary_of('b')) && !absent.load("heedful_b");
  })));
  for (const std::string& path : {folder, home.path() + "/cache"})
    fs::permissions(path, fs::perms::owner_all);
}

TEST_F(Disk, DeletesOnlyItsOwnLeastRecentlyUsedFilesToKeepItsLimit) {
  cache = DiskCache(folder, 3500);
  for (const char letter : {'a', 'b', 'c'}) {
    cache.store(concat("heedful_", letter), binary_of(letter));
    age(cache.path_of(concat("heedful_", letter)), hours('d' - letter));
  }
  std::ofstream(folder + "/theirs.cubin") << std::string(9000, 'x');
  ASSERT_TRUE(cache.load("heedful_a"));
  cache.store("heedful_d", binary_of('d'));
  EXPECT_FALSE(cache.load("heedful_b"));
  for (const char letter : {'a', 'c', 'd'}) EXPECT_TRUE(holds(concat("heedful_", letter), binary_of(letter)));
  EXPECT_TRUE(fs::exists(folder + "/theirs.cubin"));
  EXPECT_TRUE(mentions(cache.store("heedful_e", binary_of('e', 4000)), "HEEDFUL_CACHE_MB"));
}

TEST_F(Disk, TakesItsFolderAndLimitFromTheSettings) {
  EXPECT_TRUE(succeeds(start_child([] {
    const auto goes_to = [](const char* variable, const char* value, const std::string& path) {
      set_variable(variable, value);
      return DiskCache::from_settings().path_of("k") == path + "/k.cubin";
    };
    for (const char* variable : {"HOME", "XDG_CACHE_HOME", "HEEDFUL_CACHE_DIR"}) set_variable(variable, "");
    set_variable("HEEDFUL_CACHE_MB", "1");
    const bool right = !DiskCache::from_settings().on() && goes_to("HOME", "/h", "/h/.cache/heedful") &&
                       goes_to("XDG_CACHE_HOME", "/x", "/x/heedful") &&
                       goes_to("HEEDFUL_CACHE_DIR", "/d", "/d") && DiskCache::from_settings().on();
    set_variable("HEEDFUL_CACHE_MB", "0");
    return right && !DiskCache::from_settings().on();
  })));
}

}  // namespace
}  // namespace heedful::cuda
