// What a back end is asked, and what it answers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "core/error.h"
#include "core/problem.h"
#include "heedful/heedful.h"

namespace heedful {

struct Device {
  heedful_device_type type = HEEDFUL_DEVICE_CPU;
  int32_t index = 0;
};

class Call;

// A pass of one back end, for any Call.
using Work = std::function<void(Call&)>;

// One call's resources. A back end takes the same path whether it measures, prepares or runs, and only skips
// the work itself, so the workspace it asks for is the one it uses.
class Call {
 public:
  static constexpr size_t kAlignment = 256;

  // With `work`, which is what will be done with it, the call can ask the context's allocator.
  Call(Device device, const heedful_context& context, const Work* work = nullptr)
      : device_(device), context_(context), work_(context.allocate != nullptr ? work : nullptr) {}

  static Call measuring(Device device) {
    heedful_context context{};
    context.action = HEEDFUL_MEASURE;
    return {device, context};
  }

  Device device() const { return device_; }
  const heedful_context& context() const { return context_; }
  bool runs() const { return context_.action == HEEDFUL_RUN; }
  bool can_allocate() const { return work_ != nullptr; }

  // Only the calling thread may ask. After a yes, a back end winds down its threads and calls stop().
  bool should_stop() const {
    return context_.should_stop != nullptr && context_.should_stop(context_.stop_state) != 0;
  }
  [[noreturn]] static void stop() { fail(HEEDFUL_STOPPED, "the call was stopped by should_stop"); }

  // A piece of the workspace, not initialised; null unless the call runs. On the CPU, take all pieces before
  // any work; on a GPU, a call that cannot allocate has been measured first.
  template <class T>
  T* take(int64_t count) {
    size_t bytes = 0;
    const size_t begin = round_up(taken_, kAlignment);
    if (__builtin_mul_overflow(count, sizeof(T), &bytes) || __builtin_add_overflow(begin, bytes, &taken_) ||
        taken_ > kMostBytes) {
      fail(HEEDFUL_OUT_OF_MEMORY, "the workspace would not fit the address space");
    }
    if (!runs() || bytes == 0) return nullptr;
    if (context_.workspace == nullptr || workspace_bytes() > context_.workspace_bytes) grow();
    const size_t skip = -reinterpret_cast<uintptr_t>(context_.workspace) % kAlignment;
    return reinterpret_cast<T*>(static_cast<char*>(context_.workspace) + skip + begin);
  }

  size_t workspace_bytes() const { return taken_ == 0 ? 0 : taken_ + kAlignment; }

  void require_workspace(size_t bytes) const {
    if (bytes > 0 && context_.workspace == nullptr) {
      fail(HEEDFUL_INVALID_ARGUMENT,
           "workspace is NULL, but this call needs one: ask for its size with HEEDFUL_MEASURE");
    }
    if (bytes > context_.workspace_bytes) {
      fail(HEEDFUL_INVALID_ARGUMENT, "workspace has ", context_.workspace_bytes,
           " bytes, which is too few: ask for its size with HEEDFUL_MEASURE");
    }
  }

 private:
  static constexpr size_t kMostBytes = size_t{1} << 62;

  // Later pieces lie in the new workspace where they would have lain from the start.
  [[gnu::noinline]] void grow() {
    if (can_allocate()) {
      Call measured(device_, context_);
      measured.context_.action = HEEDFUL_MEASURE;
      (*std::exchange(work_, nullptr))(measured);
      context_.workspace_bytes = measured.workspace_bytes();
      context_.workspace = context_.allocate(context_.allocator, context_.workspace_bytes);
      if (context_.workspace == nullptr)
        fail(HEEDFUL_OUT_OF_MEMORY, "allocate gave no workspace of ", context_.workspace_bytes, " bytes");
    }
    require_workspace(workspace_bytes());
  }

  Device device_;
  heedful_context context_;
  const Work* work_;
  size_t taken_ = 0;
};

// What a back end must serve. results and gradients hold what is known of them so far.
struct Request {
  const Problem& problem;
  const Results& results;
  const Gradients& gradients;
  Device device;
  bool needs_backward = false;
  bool is_passed_over = false;  // only the reason is wanted, so nothing should be compiled to find it
};

// A bias that is the same for all of a row's keys changes no weight. Summing its gradient would give only
// rounding errors.
inline bool bias_gradient_vanishes(const Problem& problem, const Gradients& gradients) {
  return gradients.d_bias.given() && gradients.d_bias.column == 0 && !problem.sinks.given() &&
         !gradients.d_lse.given();
}

// Options that not every back end honours. Dispatch declines for one that does not, so that none is ignored.
struct Features {
  bool precise_gradients = false;
  bool batch_invariant = false;
  bool kv_indices = false;
  bool heads_per_slice = false;  // a bias or mask with Hk heads; lists with Hk heads go with kv_indices
  bool functions = false;        // score_mod and mask_mod
  bool max_logits = false;
  bool fp8 = false;
};

// Any size of the problem may be 0, except that heads, kv_heads and the head sizes are at least 1.
class Backend {
 public:
  virtual ~Backend() = default;

  virtual Features features() const { return {}; }
  // Why it cannot serve, or nothing if it can. Only asked about its own type of device.
  virtual std::optional<std::string> decline(const Request& request) const = 0;
  // Whether it should be asked before its usual turn.
  virtual bool is_preferred(const Request& /*request*/) const { return false; }
  // Whether the next one, which is faster here, should be asked first.
  virtual bool gives_way(const Request& /*request*/) const { return false; }
  // Lines for heedful_info.
  virtual std::string info() const { return ""; }
  virtual void forward(const Problem& problem, const Results& results, Call& call) const = 0;
  virtual void backward(const Problem& problem, const Results& results, const Gradients& gradients,
                        Call& call) const = 0;
};

// One part of a merge. d_out and d_lse are results of the backward pass.
struct Part {
  View out, lse, d_out, d_lse;
};

struct MergeProblem {
  int64_t outer_batch = 1;
  int64_t inner_batch = 1;
  int64_t heads = 0;
  int64_t rows = 0;
  int64_t value_dim = 0;
  std::span<const Part> parts;
};

// The operations beside attention. Each type of device has one implementation, so there is no dispatch.
class Companions {
 public:
  virtual ~Companions() = default;

  // Why nothing can run on that device, and how to mend it.
  virtual std::optional<std::string> unavailable(int /*device_index*/) const { return std::nullopt; }
  // Does the work of any back end. `expected_next` is the pass that is likely to follow, or is empty.
  virtual void perform(Call& call, const Work& work, const Work& /*expected_next*/) const { work(call); }

  // Of scores, to which the two flags mean nothing.
  virtual Features features() const { return {}; }
  // The weights have queries.longest rows and keys.longest columns.
  virtual void scores(const Problem& problem, const View& weights, Call& call) const = 0;
  virtual void scores_backward(const Problem& problem, const Gradients& gradients, Call& call) const = 0;
  virtual void merge(const MergeProblem& problem, const Results& merged, Call& call) const = 0;
  virtual void merge_backward(const MergeProblem& problem, const Gradients& gradients, Call& call) const = 0;
  // Lines for heedful_info.
  virtual std::string info() const = 0;
};

// Each is defined in its own folder. The GPU's need HEEDFUL_WITH_CUDA, and cuDNN's HEEDFUL_WITH_CUDNN too.
const Backend& cpu_backend();
const Backend& hopper_backend();
const Backend& portable_backend();
const Backend& cudnn_backend();
const Companions& cpu_companions();
const Companions& cuda_companions();

}  // namespace heedful
