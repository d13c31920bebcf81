// The portable back end, and the GPU's scores, which run on its kernels.
#include "cuda/decode/decode.h"
#include "cuda/decode/fp8.h"
#include "cuda/info.h"
#include "cuda/portable/passes.h"
#include "cuda/support/functions.h"
#include "cuda/support/support.h"

namespace heedful {
namespace cuda::portable {
namespace {

std::optional<std::string> unfit(int device_index) {
  constexpr int kLeastSharedBytes = 99 * 1024;
  if (auto reason = unavailable(device_index)) return reason;
  const DeviceInfo& device = device_info(device_index);
  if (device.arch < 80) return concat("needs sm_80 or later, and the device is sm_", device.arch);
  if (device.shared_bytes >= kLeastSharedBytes) return std::nullopt;
  return concat("needs 99 KB of shared memory, and the device has ", device.shared_bytes / 1024);
}

void forward_or_decode(Launcher& launcher, const Problem& problem, const Results& results) {
  if (mixes_decodes_and_prefills(problem)) {
    forward_of_mixed_batch(launcher, problem, results);
  } else if (suits_decode(problem)) {
    decode(launcher, problem, results);
  } else {
    forward(launcher, problem, results);
  }
}

class PortableBackend final : public Backend {
 public:
  Features features() const override {
    return {.precise_gradients = true,
            .batch_invariant = true,
            .kv_indices = true,
            .heads_per_slice = true,
            .functions = true,
            .max_logits = true,
            .fp8 = true};
  }

  std::optional<std::string> decline(const Request& request) const override {
    return unfit(request.device.index);
  }

  void forward(const Problem& given, const Results& given_results, Call& call) const override {
    Launcher launcher(call);
    const Problem problem = with_function_tables(launcher, given);
    const MaxLogitsInWorkspace max_logits(launcher, problem, given_results);
    const bool decodes = suits_decode(problem) && !mixes_decodes_and_prefills(problem);
    forward_or_widen(launcher, problem, max_logits.results(), {.run = forward_or_decode, .decodes = decodes});
    max_logits.finish();
  }

  void backward(const Problem& given, const Results& results, const Gradients& gradients,
                Call& call) const override {
    Launcher launcher(call);
    const Problem problem = with_function_tables(launcher, given);
    portable::backward(launcher, problem, results, with_exact_deltas(launcher, problem, results, gradients));
  }
};

class CudaCompanions final : public Companions {
 public:
  Features features() const override {
    return {.kv_indices = true, .heads_per_slice = true, .functions = true, .fp8 = true};
  }

  void scores(const Problem& given, const View& view, Call& call) const override {
    Launcher launcher(on_fit_device(call));
    const Problem problem = with_widened_inputs(launcher, with_function_tables(launcher, given));
    weights(launcher, problem, find_lse(launcher, problem), view);
  }

  void scores_backward(const Problem& given, const Gradients& gradients, Call& call) const override {
    Launcher launcher(on_fit_device(call));
    const Problem problem = with_function_tables(launcher, given);
    backward(launcher, problem, find_lse(launcher, problem), gradients);
  }

  void merge(const MergeProblem& problem, const Results& merged, Call& call) const override {
    Launcher launcher(on_fit_device(call));
    cuda::merge(launcher, problem, merged);
  }

  void merge_backward(const MergeProblem& problem, const Gradients& gradients, Call& call) const override {
    Launcher launcher(on_fit_device(call));
    cuda::merge_backward(launcher, problem, gradients);
  }

  std::optional<std::string> unavailable(int device_index) const override {
    return cuda::unavailable(device_index);
  }

  void perform(Call& call, const Work& work, const Work& expected_next) const override {
    cuda::perform(call, work, expected_next);
  }

  std::string info() const override { return cuda::info(); }

 private:
  static Results find_lse(Launcher& launcher, const Problem& problem) {
    const Results results{.out = {},
                          .lse = compact_row_values(launcher.call(), problem),
                          .lse_residual = compact_row_values(launcher.call(), problem)};
    forward(launcher, problem, results);
    return results;
  }
};

}  // namespace

Call& on_fit_device(Call& call) {
  if (const auto reason = unfit(call.device().index)) fail(HEEDFUL_UNSUPPORTED, "this operation ", *reason);
  return call;
}

}  // namespace cuda::portable

const Backend& portable_backend() {
  static const cuda::portable::PortableBackend backend;
  return backend;
}

const Companions& cuda_companions() {
  static const cuda::portable::CudaCompanions companions;
  return companions;
}

}  // namespace heedful
