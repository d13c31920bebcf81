#include "cpu/team.h"

#include <pthread.h>

#include <cmath>
#include <exception>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace heedful::cpu {
namespace {

// About five microseconds.
constexpr double kLeastWork = 1 << 18;

#ifdef _OPENMP
// Linux marks a process that has forked and not called exec since. That catches a fork from before we loaded.
bool began_as_fork() {
  constexpr int kFieldsBeforeFlags = 6;
  constexpr uint64_t kForkedWithoutExec = 0x40;
  std::string text;
  std::getline(std::ifstream("/proc/self/stat"), text);
  std::istringstream fields(text.substr(text.rfind(')') + 1));
  for (int i = 0; i < kFieldsBeforeFlags; ++i) fields >> text;
  uint64_t flags = 0;
  return fields >> flags && (flags & kForkedWithoutExec) != 0;
}

// In a forked child, OpenMP would wait for ever on threads that only the parent has.
bool forked = [] {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  return began_as_fork();
}();
#endif

void run_on_new_threads(int count, void (*job)(void*, int32_t), void* state) {
  std::vector<std::thread> threads;
  threads.reserve(count);
  for (int worker = 1; worker < count; ++worker) {
    try {
      threads.emplace_back(job, state, worker);
    } catch (const std::exception&) {  // no thread or no memory; unwinding past running threads would abort
      job(state, worker);
    }
  }
  job(state, 0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

#ifdef __x86_64__
FloatMode::FloatMode() : saved_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON); }
FloatMode::~FloatMode() { _mm_setcsr(saved_); }
#else
FloatMode::FloatMode() = default;
FloatMode::~FloatMode() = default;
#endif

int default_threads() {
#ifdef _OPENMP
  return omp_get_max_threads();
#else
  return greater(1, static_cast<int>(std::thread::hardware_concurrency()));
#endif
}

Team::Team(const heedful_context& context, double work)
    : parallel_for_(context.parallel_for),
      executor_(context.executor),
      allowed_(context.threads > 0 ? context.threads : default_threads()),
      size_(static_cast<int>(clamped<double>(std::floor(work / kLeastWork), 1, allowed_))) {}

void Team::launch(void (*job)(void*, int32_t), void* state) const {
  if (size_ == 1) {
    job(state, 0);
  } else if (parallel_for_ != nullptr) {
    parallel_for_(executor_, size_, job, state);
#ifdef _OPENMP
  } else if (!forked) {
    // Never fewer threads than the pool has, or libgomp ends the rest and must start them again.
#pragma omp parallel for schedule(static, 1) num_threads(greater(size_, lesser(allowed_, default_threads())))
    for (int worker = 0; worker < size_; ++worker) job(state, worker);
#endif
  } else {
    run_on_new_threads(size_, job, state);
  }
}

}  // namespace heedful::cpu
