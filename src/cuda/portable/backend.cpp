// The portable back end, and the GPU's scores, which run on its kernels.
#include "cuda/decode/decode.h"
#include "cuda/info.h"
#include "cuda/portable/passes.h"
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

class PortableBackend final : public Backend {
 public:
  std::optional<std::string> decline(const Request& request) const override {
    return unfit(request.device.index);
  }

  void forward(const Problem& problem, const Results& results, Call& call) const override {
    Launcher launcher(call);
    if (suits_decode(problem)) {
      decode(launcher, problem, results);
    } else {
      portable::forward(launcher, problem, results);
    }
  }

  void backward(const Problem& problem, const Results& results, const Gradients& gradients,
                Call& call) const override {
    Launcher launcher(call);
    portable::backward(launcher, problem, results, gradients);
  }
};

class CudaCompanions final : public Companions {
 public:
  void scores(const Problem& problem, const View& view, Call& call) const override {
    Launcher launcher(checked(call));
    weights(launcher, problem, find_lse(launcher, problem), view);
  }

  void scores_backward(const Problem& problem, const Gradients& gradients, Call& call) const override {
    Launcher launcher(checked(call));
    backward(launcher, problem, find_lse(launcher, problem), gradients);
  }

  void merge(const MergeProblem& problem, const Results& merged, Call& call) const override {
    Launcher launcher(checked(call));
    cuda::merge(launcher, problem, merged);
  }

  void merge_backward(const MergeProblem& problem, const Gradients& gradients, Call& call) const override {
    Launcher launcher(checked(call));
    cuda::merge_backward(launcher, problem, gradients);
  }

  std::string info() const override { return cuda::info(); }

 private:
  static Call& checked(Call& call) {
    if (const auto reason = unfit(call.device().index)) fail(HEEDFUL_UNSUPPORTED, "this operation ", *reason);
    return call;
  }

  static Results find_lse(Launcher& launcher, const Problem& problem) {
    const Results results{.out = {},
                          .lse = compact_row_values(launcher.call(), problem),
                          .lse_residual = compact_row_values(launcher.call(), problem)};
    forward(launcher, problem, results);
    return results;
  }
};

}  // namespace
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
