#include "cuda/variants.h"

#include <algorithm>
#include <array>
#include <bit>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <iomanip>
#include <thread>

#include "core/settings.h"
#include "cuda/devices.h"
#include "cuda/disk_cache.h"
#include "cuda/driver.h"
#include "cuda/program.h"

namespace heedful::cuda {
namespace {

constexpr int kBucketBits = 10;

// Lists that only grow, at their heads.
constinit std::array<std::atomic<Variant*>, 1 << kBucketBits> buckets{};
constinit ProcessLock adding;

size_t bucket_of(const KernelSpec& spec) {
  constexpr uint64_t kOdd = 0x9e3779b97f4a7c15ULL;
  uint64_t hash = std::strlen(spec.name()) * kOdd;
  for (const KernelSpec::Constant& constant : spec.constants()) hash = std::rotl(hash, 7) ^ constant.value;
  for (const char* text : spec.definitions()) hash = (hash + reinterpret_cast<uintptr_t>(text)) * kOdd;
  return hash >> (64 - kBucketBits);
}

bool same_text(const char* a, const char* b) { return a == b || std::strcmp(a, b) == 0; }

// Every later process would compile again, so this is said once even without HEEDFUL_LOG.
void warn_once(const std::string& reason) {
  static constinit std::atomic<bool> warned = false;
  if (!warned.exchange(true)) std::fputs(concat("heedful: ", reason, "\n").c_str(), stderr);
}

Variant::Built read_or_compile(const KernelSpec& spec, int arch, std::chrono::milliseconds delay) {
  const Loaded<Compiler>& compiler = load_compiler();
  if (!compiler.failure.empty()) fail(HEEDFUL_MISSING_LIBRARY, compiler.failure);
  const Program program = program_of(spec, embedded_header);
  const std::string key = compiler.library.key(program, arch);
  const DiskCache disk = DiskCache::from_settings();
  if (std::optional<Binary> binary = disk.load(key)) {
    log_line("read ", describe(spec), ": ", Report(binary->log).text(), "\n  ", disk.path_of(key));
    return {program.entry, std::move(*binary), false};
  }

  std::this_thread::sleep_for(delay);
  const auto start = std::chrono::steady_clock::now();
  Binary binary = compiler.library.compile(program, arch);
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const std::optional<std::string> not_stored = disk.store(key, binary);
  log_line("compiled ", describe(spec), " for sm_", arch, " in ", std::fixed, std::setprecision(2),
           time.count(), " s: ", Report(binary.log).text(), "\n  ", not_stored.value_or(disk.path_of(key)));
  if (not_stored && disk.on()) {
    if (offline()) fail(HEEDFUL_RUNTIME_ERROR, *not_stored);  // storing it was the whole point
    warn_once(*not_stored);
  }
  return {program.entry, std::move(binary), true};
}

}  // namespace

Variant::Variant(const KernelSpec& spec, int arch) : spec_(spec), arch_(arch) {}

bool Variant::is(const KernelSpec& spec, int arch) const {
  const auto same = [](const KernelSpec::Constant& a, const KernelSpec::Constant& b) {
    return a.value == b.value && a.kind == b.kind && same_text(a.name, b.name);
  };
  const auto ours = spec_.constants();
  const auto theirs = spec.constants();
  if (arch != arch_ || ours.size() != theirs.size() || spec.definitions() != spec_.definitions())
    return false;
  // Equal literals mostly have one address.
  return same_text(spec.name(), spec_.name()) && same_text(spec.header(), spec_.header()) &&
         (std::memcmp(ours.data(), theirs.data(), ours.size_bytes()) == 0 ||
          std::ranges::equal(ours, theirs, same));
}

Variant& Variant::find(const KernelSpec& spec, int arch) {
  std::atomic<Variant*>& bucket = buckets[bucket_of(spec)];
  const auto search = [&] {
    Variant* variant = bucket.load(std::memory_order_acquire);
    while (variant != nullptr && !variant->is(spec, arch)) variant = variant->next_;
    return variant;
  };
  if (Variant* variant = search()) return *variant;
  const std::lock_guard hold(adding);
  if (Variant* variant = search()) return *variant;
  auto* variant = new Variant(spec, arch);
  variant->next_ = bucket.load(std::memory_order_relaxed);
  bucket.store(variant, std::memory_order_release);
  return *variant;
}

std::vector<const Variant*> Variant::all() {
  std::vector<const Variant*> variants;
  for (const std::atomic<Variant*>& bucket : buckets) {
    for (const Variant* variant = bucket; variant != nullptr; variant = variant->next_)
      variants.push_back(variant);
  }
  return variants;
}

const Variant::Built& Variant::build(std::chrono::milliseconds delay) {
  return built_.get([&] { return read_or_compile(spec_, arch_, delay); });
}

api::Function Variant::function(const Context& context, int shared_bytes) {
  InContext& here = loaded_[&context];
  const api::Function loaded = here.function.get([&] {
    const Built& code = build();
    const Driver& cuda = driver();
    const RelaxedCapture relaxed;
    api::Module module = nullptr;
    api::Function entry = nullptr;
    api::Result result = cuda.load_module(&module, code.binary.cubin.data());
    if (result == 0) result = cuda.function(&entry, module, code.entry.c_str());
    if (result != 0) cuda.raise(result, concat("loading ", describe(spec_)));
    return entry;
  });
  if (shared_bytes > here.allowed_shared_bytes) {
    const std::lock_guard hold(here.raising);
    const RelaxedCapture relaxed;
    const int bytes = greater<int>(shared_bytes, here.allowed_shared_bytes);
    const api::Result result =
        driver().set_function_attribute(loaded, api::kFunctionDynamicSharedBytes, bytes);
    if (result != 0) driver().raise(result, concat("giving ", bytes, " shared bytes to ", describe(spec_)));
    here.allowed_shared_bytes = bytes;
  }
  return loaded;
}

}  // namespace heedful::cuda
