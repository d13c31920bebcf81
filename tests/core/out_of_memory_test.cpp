// Running out of memory is an ordinary error, after which the next call works. This is a program of its own,
// as it replaces operator new.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

#include "fixture.h"

namespace {

// When it is 0, the next allocation of any thread fails.
std::atomic<int64_t> allocations_left = -1;

// NOLINTBEGIN(cppcoreguidelines-no-malloc, cert-dcl54-cpp, misc-new-delete-overloads)
void* allocate(size_t bytes, size_t alignment) {
  void* data = nullptr;
  if (allocations_left-- == 0 || posix_memalign(&data, alignment, bytes) != 0) throw std::bad_alloc();
  return data;
}

}  // namespace

void* operator new(size_t bytes) { return allocate(bytes, alignof(std::max_align_t)); }
void* operator new(size_t bytes, std::align_val_t alignment) {
  return allocate(bytes, static_cast<size_t>(alignment));
}
void operator delete(void* data) noexcept { std::free(data); }
void operator delete(void* data, size_t /*bytes*/) noexcept { std::free(data); }
void operator delete(void* data, std::align_val_t /*alignment*/) noexcept { std::free(data); }
void operator delete(void* data, size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(data);
}
// NOLINTEND(cppcoreguidelines-no-malloc, cert-dcl54-cpp, misc-new-delete-overloads)

namespace {

class OutOfMemory : public SmallCall {
 protected:
  static constexpr int64_t kRows = 128;  // enough work for three threads
  static constexpr int64_t kColumns = 32;
  static constexpr int64_t kElements = kRows * kColumns;

  // With q = k = 0 and ones in v and d_out, both out and d_v are all ones.
  OutOfMemory() {
    for (heedful::Tensor* each : {&q, &k, &v, &results.out, &gradients.d_out, &gradients.d_v}) {
      *each = tensor({kRows, 1, kColumns});
    }
    results.lse = tensor({1, kRows});
    std::fill_n(floats(v), kElements, 1);
    std::fill_n(floats(gradients.d_out), kElements, 1);
  }

  static float* floats(const heedful_tensor& x) { return static_cast<float*>(x.data); }

  // Fails each of the call's allocations in turn.
  template <class Call>
  void starve(const heedful_tensor& result, Call call) {
    heedful_context c{};
    c.struct_size = sizeof c;
    c.threads = 3;
    c.action = HEEDFUL_MEASURE;
    ASSERT_EQ(call(&c), HEEDFUL_OK) << heedful_last_error();
    std::vector<char> workspace(c.workspace_bytes);
    c.workspace = workspace.data();
    c.action = HEEDFUL_RUN;

    int errors = 0;
    for (int64_t spared = 0, unused = -1; unused < 0; ++spared) {
      std::fill_n(floats(result), kElements, 0);
      allocations_left = spared;
      heedful_status status = call(&c);
      unused = allocations_left.exchange(-1);
      if (status == HEEDFUL_OUT_OF_MEMORY) {
        ++errors;
        status = call(&c);
      }
      ASSERT_EQ(status, HEEDFUL_OK) << heedful_last_error();
      for (int64_t i = 0; i < kElements; ++i)
        ASSERT_NEAR(floats(result)[i], 1, 1e-5) << "allocation " << spared;
    }
    EXPECT_GT(errors, 0);
  }

  void starve_both_passes() {
    const heedful_problem problem = heedful::detail::to_c(q, k, v, options);
    heedful_results saved = heedful::detail::to_c(results);
    const heedful_gradients wanted = heedful::detail::to_c(gradients);
    starve(saved.out, [&](heedful_context* c) { return heedful_forward(&problem, &saved, c); });
    starve(wanted.d_v, [&](heedful_context* c) { return heedful_backward(&problem, &saved, &wanted, c); });
  }
};

// There each call starts threads of its own, and must not leave those that did start.
TEST_F(OutOfMemory, InAForkedChild) {
  std::fflush(stdout);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(60);
    starve_both_passes();
    std::fflush(stdout);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

TEST_F(OutOfMemory, AtEachAllocation) { starve_both_passes(); }

}  // namespace
