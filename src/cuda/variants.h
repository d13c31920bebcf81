// The kernels that this process has asked for. Finding one takes no lock and allocates nothing. They are
// never unloaded, as a CUDA graph may still hold them.
#pragma once

#include <atomic>
#include <chrono>
#include <string>
#include <vector>

#include "cuda/binary.h"
#include "cuda/driver_api.h"
#include "cuda/launcher.h"
#include "cuda/lazy.h"

namespace heedful::cuda {

class Variant {
 public:
  struct Built {
    std::string entry;
    Binary binary;
    bool compiled = false;  // rather than read from disk
  };

  static Variant& find(const KernelSpec& spec, int arch);
  static std::vector<const Variant*> all();

  const KernelSpec& spec() const { return spec_; }

  // Reads it from disk or compiles it, once. Only callers that want this same variant wait. A
  // compilation starts after `delay`.
  const Built& build(std::chrono::milliseconds delay = {});
  const Built* built() const { return built_.peek(); }

  // Loaded in the context, which must be current, and allowed that much shared memory.
  api::Function function(const Context& context, int shared_bytes);

 private:
  struct InContext {
    Lazy<api::Function> function;
    std::atomic<int> allowed_shared_bytes = 0;
    ProcessLock raising;
  };

  Variant(const KernelSpec& spec, int arch);
  bool is(const KernelSpec& spec, int arch) const;

  KernelSpec spec_;
  int arch_;
  Variant* next_ = nullptr;
  Lazy<Built> built_;
  Registry<const Context*, InContext> loaded_;
};

}  // namespace heedful::cuda
