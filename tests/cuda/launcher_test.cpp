// The launcher and the caches behind it, on fake_cuda.cpp.
#include "cuda/launcher.h"

#include <dlfcn.h>
#include <gtest/gtest.h>

#include <fstream>
#include <latch>
#include <set>
#include <thread>

#include "cuda/devices.h"
#include "cuda/driver.h"
#include "cuda/info.h"
#include "cuda/kernels/stream_places.h"
#include "cudnn/bounded_cache.h"
#include "fake_cuda.h"
#include "scratch.h"

namespace {
thread_local int64_t allocations = 0;
}

// NOLINTBEGIN(cppcoreguidelines-no-malloc, cert-dcl54-cpp, misc-new-delete-overloads)
void* operator new(size_t bytes) {
  ++allocations;
  return std::malloc(bytes);
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t /*bytes*/) noexcept { std::free(data); }
// NOLINTEND(cppcoreguidelines-no-malloc, cert-dcl54-cpp, misc-new-delete-overloads)

namespace heedful::cuda {

std::optional<std::string> embedded_header(std::string_view /*path*/) { return ""; }

namespace {

constexpr Grid kOneBlock = {.blocks = 1, .threads = 32};

Work launching(int variant, const Grid& grid = kOneBlock) {
  return [=](Call& call) {
    Launcher(call).launch(KernelSpec("kernel.cuh", "Kernel").set("kVariant", variant), grid,
                          call.device().index);
  };
}

void launch(int variant, int device = 0, heedful_action action = HEEDFUL_RUN, const Grid& grid = kOneBlock) {
  const Work work = launching(variant, grid);
  heedful_context context{};
  context.action = action;
  Call call({HEEDFUL_DEVICE_CUDA, device}, context);
  allocations = 0;
  perform(call, work, {});
}

// Returns the size of the workspace, unless it runs.
size_t perform_on(FakeContext* stream, const Work& work, const Work& expected_next = {},
                  heedful_action action = HEEDFUL_RUN) {
  static std::array<char, 4096> workspace;
  heedful_context context{};
  context.action = action;
  context.stream = stream;
  context.workspace = workspace.data();
  context.workspace_bytes = workspace.size();
  Call call({HEEDFUL_DEVICE_CUDA, 0}, context);
  perform(call, work, expected_next);
  return call.workspace_bytes();
}

api::Context current_context() {
  api::Context context = nullptr;
  driver().current_context(&context);
  return context;
}

void expect_error(heedful_status status, const char* words, const std::function<void()>& work) {
  try {
    work();
    ADD_FAILURE() << "no error mentions " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.status(), status);
    EXPECT_TRUE(mentions(error.what(), words));
  }
}

// Libraries and kernels are loaded once a process, so each test runs in a child of a process that has none.
class Launch : public testing::Test {
 protected:
  void in_new_process(const std::function<void()>& test) const {
    EXPECT_TRUE(succeeds(start_child([&] {
      set_variable("HEEDFUL_CUDA_DRIVER", HEEDFUL_FAKE_CUDA);
      set_variable("HEEDFUL_NVRTC", HEEDFUL_FAKE_CUDA);
      set_variable("HEEDFUL_CACHE_DIR", cache.path());
      set_variable("HEEDFUL_CACHE_MB", "1");
      test();
      std::fflush(stdout);
      return !HasFailure();
    })));
  }

  ScratchFolder cache;
  FakeCuda& fake = fake_cuda();
};

TEST_F(Launch, NoTwoStreamsShareAPlace) {
  const auto place_of = [](uintptr_t stream, heedful_action action = HEEDFUL_RUN) {
    heedful_context context{};
    context.action = action;
    context.stream = reinterpret_cast<void*>(stream);  // NOLINT(performance-no-int-to-ptr): the fake's id
    Call call({HEEDFUL_DEVICE_CUDA, 0}, context);
    return Launcher(call).stream_place();
  };
  in_new_process([&] {
    std::set<int> places;
    for (uintptr_t stream = 0; stream < kStreamPlaces; ++stream) {
      places.insert(place_of(stream).value_or(-1));
      EXPECT_EQ(place_of(stream), place_of(stream));
      EXPECT_FALSE(place_of(stream + kStreamPlaces));
    }
    EXPECT_EQ(places.size(), kStreamPlaces);
    EXPECT_EQ(*places.begin(), 0);
    EXPECT_EQ(*places.rbegin(), kStreamPlaces - 1);
    EXPECT_FALSE(place_of(0, HEEDFUL_PREPARE));
    fake.capturing = true;
    EXPECT_FALSE(place_of(0));
  });
}

TEST_F(Launch, MeasuringCompilesNothingAndPreparingLeavesNothingToDo) {
  in_new_process([&] {
    launch(0, 0, HEEDFUL_MEASURE);
    launch(0, 0, HEEDFUL_RUN, {.blocks = 0, .threads = 32});
    EXPECT_EQ(fake.compilations, 0);
    launch(0, 0, HEEDFUL_PREPARE);
    EXPECT_EQ(fake.launches, 0);
    launch(0);
    const bool available = !unavailable(0);
    EXPECT_EQ(allocations, 0);
    launch(0, 0, HEEDFUL_RUN, {.blocks = 1, .threads = 32, .dependent_launch = true});
    EXPECT_EQ(allocations, 0);
    EXPECT_TRUE(available);
    EXPECT_EQ(fake.compilations, 1);
    EXPECT_EQ(fake.loads, 1);
    EXPECT_EQ(fake.launches, 2);
    EXPECT_EQ(fake.dependent_launches, 1);
  });
}

TEST_F(Launch, ManyThreadsOnTwoDevicesShareEachCompilationAndKeepTheirContexts) {
  in_new_process([&] {
    constexpr int kThreads = 8;
    constexpr int kVariants = 40;
    std::vector<std::jthread> threads;
    threads.reserve(kThreads);
    for (int thread = 0; thread < kThreads; ++thread) {
      threads.emplace_back([thread] {
        std::optional<CurrentContext> callers;
        if (thread % 2 == 0) callers.emplace(1);
        const api::Context before = current_context();
        for (int i = 0; i < 2 * kVariants; ++i) {
          launch(i / 2, i % 2, HEEDFUL_RUN, {.blocks = 1, .threads = 32, .shared_bytes = thread << 14});
        }
        EXPECT_EQ(current_context(), before);
      });
    }
    threads.clear();
    EXPECT_EQ(fake.compilations, kVariants);
    EXPECT_EQ(fake.loads, 2 * kVariants);
    EXPECT_EQ(fake.launches, 2 * kVariants * kThreads);
  });
}

TEST_F(Launch, RunsInTheContextOfTheStreamOrElseOfTheThread) {
  in_new_process([&] {
    FakeContext of_thread;
    FakeContext of_stream;
    FakeContext elsewhere{.device = 1};
    launch(0);
    const api::Context primary = fake.last_launch_context;
    const auto expect_context = [&](FakeContext* current, FakeContext* stream, api::Context expected) {
      std::jthread([&] {
        if (current != nullptr) driver().push_context(current);
        perform_on(stream, launching(0));
        EXPECT_EQ(fake.last_launch_context, expected);
        EXPECT_EQ(current_context(), current);
      }).join();
    };
    expect_context(&of_thread, nullptr, &of_thread);
    expect_context(&of_thread, &of_stream, &of_stream);
    expect_context(nullptr, &of_stream, &of_stream);
    expect_context(&elsewhere, nullptr, primary);
    EXPECT_EQ(fake.loads, 3);
    ++of_stream.id;  // it was destroyed, and another has its address
    expect_context(nullptr, &of_stream, &of_stream);
    EXPECT_EQ(fake.loads, 4);
    EXPECT_EQ(fake.compilations, 1);
  });
}

TEST_F(Launch, PlansForTheMultiprocessorsOfTheContextWithinTheMeasuredWorkspace) {
  in_new_process([&] {
    FakeContext green{.multiprocessors = 16};
    int planned = 0;
    const auto taking = [&](int bytes_each) -> Work {
      return [&planned, bytes_each](Call& call) {
        planned = Launcher(call).device().multiprocessors;
        call.take<char>(2000 + bytes_each * planned);
      };
    };
    perform_on(&green, taking(10));
    EXPECT_EQ(planned, 16);
    perform_on(&green, taking(-10));
    EXPECT_EQ(planned, 132);
    const size_t measured = perform_on(nullptr, taking(10), {}, HEEDFUL_MEASURE);
    EXPECT_EQ(perform_on(&green, taking(10), {}, HEEDFUL_MEASURE), measured);
    EXPECT_GE(perform_on(&green, taking(10), {}, HEEDFUL_PREPARE), measured);
  });
}

TEST_F(Launch, ARunThatCanAllocateIsMeasuredOnlyIfItsWorkspaceIsTooSmall) {
  in_new_process([&] {
    launch(0);
    std::array<char, 1024> given{};
    std::vector<char> allocated;
    int plans = 0;
    char* last_piece = nullptr;
    const auto run = [&](int64_t bytes) {
      const Work work = [&](Call& call) {
        ++plans;
        call.take<char>(100);
        launching(0)(call);
        last_piece = call.take<char>(bytes);
      };
      heedful_context context{};
      context.workspace = given.data();
      context.workspace_bytes = given.size();
      context.allocator = &allocated;
      context.allocate = [](void* allocator, size_t size) -> void* {
        static_cast<std::vector<char>*>(allocator)->resize(size);
        return static_cast<std::vector<char>*>(allocator)->data();
      };
      Call call({HEEDFUL_DEVICE_CUDA, 0}, context, &work);
      plans = 0;
      perform(call, work, {});
    };
    run(100);
    EXPECT_EQ(plans, 1);
    EXPECT_TRUE(allocated.empty());
    run(2000);
    EXPECT_EQ(plans, 2);
    EXPECT_TRUE(last_piece >= allocated.data() && last_piece + 2000 <= allocated.data() + allocated.size());
    EXPECT_EQ(fake.launches, 3);
  });
}

TEST_F(Launch, CompilesTheKernelsOfBothPassesSideBySide) {
  in_new_process([&] {
    std::latch all(3);
    fake.while_compiling = [&] { all.arrive_and_wait(); };
    const Work forward = [](Call& call) {
      launching(0)(call);
      launching(1)(call);
    };
    perform_on(nullptr, forward, launching(2));
    EXPECT_EQ(fake.launches, 2);
    launch(2);
    EXPECT_EQ(fake.compilations, 3);
  });
}

TEST_F(Launch, APassThatIsOnlyExpectedCannotFailTheCall) {
  in_new_process([&] {
    perform_on(nullptr, launching(0), launching(1, {.blocks = -1}));
    EXPECT_EQ(fake.launches, 1);
  });
}

TEST_F(Launch, DifferentVariantsCompileAtOnce) {
  in_new_process([&] {
    std::latch both(2);
    fake.while_compiling = [&] { both.arrive_and_wait(); };
    std::jthread other([] { launch(1); });
    launch(2);
    other.join();
    EXPECT_EQ(fake.launches, 2);
  });
}

TEST_F(Launch, AChildForkedDuringACompilationDoesNotWaitForIt) {
  in_new_process([&] {
    const pid_t parent = getpid();
    std::latch compiling(1);
    std::latch done(1);
    fake.while_compiling = [&] {
      if (getpid() != parent) return;
      compiling.count_down();
      done.wait();
    };
    const std::jthread other([] { launch(0); });
    compiling.wait();
    EXPECT_TRUE(succeeds(start_child([&] {
      launch(0);
      return fake.launches == 1;
    })));
    done.count_down();
  });
}

TEST_F(Launch, TheFirstCallMayBeCaptured) {
  in_new_process([&] {
    fake.capturing = true;
    launch(0);
    int mode = 0;
    driver().exchange_capture_mode(&mode);
    EXPECT_EQ(mode, 0) << "the thread's capture mode was not put back";
    EXPECT_EQ(fake.launches, 1);
  });
}

TEST_F(Launch, WorksAfterRunningOutOfMemory) {
  in_new_process([&] {
    fake.failing_loads = 1;
    expect_error(HEEDFUL_OUT_OF_MEMORY, "loading Kernel kVariant=7", [] { launch(7); });
    launch(7);
    EXPECT_EQ(fake.launches, 1);
  });
}

TEST_F(Launch, FindsWhatAnOfflineProcessCompiled) {
  in_new_process([&] {
    set_variable("HEEDFUL_CUDA_DRIVER", "/absent");
    set_variable("HEEDFUL_OFFLINE_ARCH", "90");
    launch(0, 0, HEEDFUL_PREPARE);
    expect_error(HEEDFUL_UNSUPPORTED, "HEEDFUL_OFFLINE_ARCH", [] { launch(0); });
    EXPECT_EQ(fake.compilations, 1);
  });
  in_new_process([&] {
    launch(0);
    EXPECT_TRUE(mentions(info(), "0 compiled, 1 read from the cache"));
  });
  for (const auto& file : std::filesystem::directory_iterator(cache.path()))
    std::ofstream(file.path()) << "altered";
  in_new_process([&] {
    launch(0);
    EXPECT_EQ(fake.compilations, 1);
  });
}

TEST_F(Launch, WarnsOnceOfACacheThatItCannotWriteButFailsOffline) {
  in_new_process([&] {
    set_variable("HEEDFUL_CACHE_DIR", "/dev/null/cache");
    testing::internal::CaptureStderr();
    launch(0);
    launch(1);
    const std::string warnings = testing::internal::GetCapturedStderr();
    EXPECT_TRUE(mentions(warnings, "set HEEDFUL_CACHE_DIR"));
    EXPECT_EQ(std::ranges::count(warnings, '\n'), 1);
    EXPECT_EQ(fake.launches, 2);
  });
  in_new_process([&] {
    set_variable("HEEDFUL_CACHE_DIR", "/dev/null/cache");
    set_variable("HEEDFUL_OFFLINE_ARCH", "90");
    expect_error(HEEDFUL_RUNTIME_ERROR, "cannot be written", [] { launch(0, 0, HEEDFUL_PREPARE); });
  });
}

TEST_F(Launch, SaysWhatIsMissingAndHowToGetIt) {
  const auto expect_reason = [&](const char* variable, const char* value, int device, const char* reason) {
    in_new_process([&] {
      set_variable(variable, value);
      EXPECT_TRUE(mentions(unavailable(device), reason));
    });
  };
  expect_reason("HEEDFUL_CUDA_DRIVER", "/absent", 0, "install NVIDIA's driver");
  expect_reason("HEEDFUL_CUDA_DRIVER", "libm.so.6", 0, "lacks cuInit");
  expect_reason("HEEDFUL_NVRTC", "/absent", 0, "pip install nvidia-cuda-nvrtc");
  expect_reason("HEEDFUL_OFFLINE_ARCH", "120", 0, "cannot compile for sm_120");
  expect_reason("HEEDFUL_LOG", "0", 2, "there is no GPU 2: the driver shows 2");
  expect_reason("HEEDFUL_LOG", "0", -1, "there is no GPU -1");
}

TEST_F(Launch, FindsNvrtcInAWheelBesideALoadedExtensionIfTheDriverCanRunIt) {
  const std::string packages = cache.path() + "/site-packages/";
  const std::string newer = packages + "nvidia/cu13/lib/libnvrtc.so.13";
  const std::string older = packages + "nvidia/cuda_nvrtc/lib/libnvrtc.so.12";
  for (const std::filesystem::path file : {packages + "extension.so", newer, older}) {
    std::filesystem::create_directories(file.parent_path());
    std::filesystem::copy_file(HEEDFUL_FAKE_CUDA, file);
  }
  in_new_process([&] {
    set_variable("HEEDFUL_NVRTC", "");
    ASSERT_NE(dlopen((packages + "extension.so").c_str(), RTLD_NOW), nullptr);
    EXPECT_EQ(Compiler::load(13000).library.path(), newer);
    EXPECT_TRUE(mentions(Compiler::load(12080).failure,
                         (older + " is NVRTC 13.0, but the driver is for CUDA 12").c_str()));
  });
}

TEST_F(Launch, RefusesUnknownSettingsAndObeysTheCapOnSharedMemory) {
  in_new_process([&] {
    set_variable("HEEDFUL_OFFLINE_ARCH", "hopper");
    expect_error(HEEDFUL_INVALID_ARGUMENT, "80, 86, 87, 89, 90, 100, 103, 110, 120, 121",
                 [] { unavailable(0); });
    set_variable("HEEDFUL_OFFLINE_ARCH", "");
    set_variable("HEEDFUL_SHARED_KB", "99k");
    expect_error(HEEDFUL_INVALID_ARGUMENT, "HEEDFUL_SHARED_KB is '99k'", [] { unavailable(0); });
    set_variable("HEEDFUL_SHARED_KB", "99");
    EXPECT_EQ(device_info(1).shared_bytes, 99 << 10);
    const auto too_large = [] {
      launch(0, 0, HEEDFUL_RUN, {.blocks = 1, .threads = 32, .shared_bytes = 100 << 10});
    };
    expect_error(HEEDFUL_UNSUPPORTED, "shared memory", too_large);
  });
}

TEST_F(Launch, TheKeyFollowsWhatTheBinaryDependsOnAndNothingElse) {
  in_new_process([&] {
    std::map<std::string, std::string> files = {
        {"a.cuh", "#include \"b.cuh\"\n"}, {"b.cuh", ""}, {"c.cuh", ""}};
    const auto key = [&](bool constant = true, int arch = 90) {
      const auto read = [&](std::string_view path) { return files.at(std::string(path)); };
      return Compiler::load(0).library.key(program_of(KernelSpec("a.cuh", "A").set("kB", constant), read),
                                           arch);
    };
    std::set<std::string> keys = {key(), key(false), key(true, 80)};
    files["c.cuh"] = "not included";
    EXPECT_TRUE(keys.contains(key()));
    files["b.cuh"] = "included by the included";
    keys.insert(key());
    set_variable("HEEDFUL_NVRTC_OPTIONS", "-lineinfo");
    keys.insert(key());
    const std::string patched = cache.path() + "/libpatched.so";
    std::filesystem::copy_file(HEEDFUL_FAKE_CUDA, patched);
    std::ofstream(patched, std::ios::app) << "another build";
    set_variable("HEEDFUL_NVRTC", patched);
    keys.insert(key());
    EXPECT_EQ(keys.size(), 6);
  });
}

TEST(Report, IsCleanOnlyWithFiguresAndNoSpillStackOrNotice) {
  const std::string clean =
      "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads\nUsed 168 registers\n";
  EXPECT_TRUE(Report(clean).clean());
  EXPECT_EQ(Report(clean).registers, 168);
  EXPECT_FALSE(Report("").clean());
  EXPECT_FALSE(Report(clean + "16 bytes stack frame").clean());
  EXPECT_FALSE(Report(clean + "0 bytes spill stores, 4 bytes spill loads").clean());
  EXPECT_FALSE(Report(clean + "ptxas info : (C7510) Potential Performance Loss").clean());
}

TEST(PlanCache, ForgetsTheLeastRecentlyUsedButNotUnderItsHolder) {
  cudnn::BoundedCache<int, int> cache(2);
  *cache[1] = 1;
  const std::shared_ptr<int> held = cache[2];
  *held = 2;
  EXPECT_EQ(*cache[1], 1);
  *cache[3] = 3;
  EXPECT_EQ(*cache[1], 1);
  EXPECT_EQ(*cache[2], 0);
  EXPECT_EQ(*held, 2);
}

TEST(PlanCache, ServesManyThreads) {
  cudnn::BoundedCache<int, std::atomic<int>> cache(5);
  std::vector<std::jthread> threads;
  for (int step = 1; step <= 8; ++step) {
    threads.emplace_back([&cache, step] {
      for (int i = 0; i < 2000; ++i) {
        const int key = i * step % 11 + 1;
        const int before = cache[key]->exchange(key);
        EXPECT_TRUE(before == 0 || before == key);
      }
    });
  }
}

}  // namespace
}  // namespace heedful::cuda
