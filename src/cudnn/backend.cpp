// The back end that runs NVIDIA's kernels.
#include "core/backend.h"

#include "cuda/devices.h"
#include "cudnn/hard_rows.h"
#include "cudnn/library.h"
#include "cudnn/limits.h"
#include "cudnn/pass.h"
#include "cudnn/plans.h"

namespace heedful::cuda::cudnn {
namespace {

int version() { return load_library().library.version; }

// Throws why cuDNN cannot serve.
void ask_cudnn(const Request& request, Plan::Stage stage) {
  Call call = Call::measuring(request.device);
  Plan::of(lay_out(request, version(), call).graph, stage);
}

// A pass with its plan and all its workspace.
class Run {
 public:
  Run(const Request& request, Call& call)
      : launcher(call),
        pass(lay_out(request, version(), call)),
        plan_(Plan::of(pass.graph, Plan::Stage::kBuilt)),
        workspace_(call.take<char>(plan_->workspace_bytes())) {}

  // Between the repacking of the inputs and of the results.
  template <class Work>
  void perform(const Work& work) {
    repack(pass.before);
    clear_padding();
    if (pass.has(kQLengths) || pass.has(kSeed)) write_indices(launcher, pass.indices);
    work();
    repack(pass.after);
  }

  void execute() const {
    if (launcher.call().runs()) plan_->execute(pass.pointers, workspace_, launcher.call().context().stream);
  }

  Launcher launcher;
  Pass pass;

 private:
  void repack(std::span<const Repacking> list) {
    for (const auto& [from, to, extents] : list) {
      if (from.given() && to.given()) copy(launcher, from, to, extents);
    }
  }

  void clear_padding() {
    Problem stored = pass.tensors.problem;
    stored.queries.rows = pass.stored_queries;
    stored.keys.rows = pass.stored_keys;
    fill_key_padding(launcher, stored, pass.cleared[kK], pass.cleared[kV]);
    for (const Slot slot : {kQ, kOut, kDOut})
      fill_query_padding(launcher, stored, pass.cleared[slot],
                         slot == kQ ? stored.head_dim : stored.value_dim, {}, {});
  }

  std::shared_ptr<Plan> plan_;
  char* workspace_;
};

// The problem with only the keys whose gradients cuDNN writes.
Problem with_served_keys(const Pass& pass) {
  Problem problem = pass.tensors.problem;
  if (pass.has(kKvLengths))
    problem.keys.lengths = {.data = pass.indices.kv_lengths, .dtype = DType::kInt32, .inner = 1};
  return problem;
}

bool decodes(const Problem& problem) {
  constexpr int64_t kMostQueries = 16;
  const Side& queries = problem.queries;
  return queries.rows <= kMostQueries * (queries.offsets.given() ? problem.inner_batch : 1) &&
         problem.keys.rows > queries.rows;
}

class CudnnBackend final : public Backend {
 public:
  // cuDNN is ahead of mma.sync where the tensor cores have faster instructions: from sm_90 up to the consumer
  // cards. Its exemptions from the contract concern a bias, dropout and pages. Decoding is bound by memory.
  bool is_preferred(const Request& request) const override {
    const Problem& p = request.problem;
    if (request.device.type != HEEDFUL_DEVICE_CUDA || p.bias.given() || p.dropout.threshold != 0 ||
        p.page_table.given() || decodes(p) || unavailable(request.device.index)) {
      return false;
    }
    const int arch = device_info(request.device.index).arch;
    return arch >= 90 && arch < 120;
  }

  std::string info() const override { return concat("cuDNN: ", library_state(), "\n"); }

  std::optional<std::string> decline(const Request& request) const override {
    if (offline()) return "cuDNN plans only on a real GPU, and HEEDFUL_OFFLINE_ARCH is set";
    if (const char* reason = known_limit(request)) return reason;
    if (!load_library().failure.empty()) return load_library().failure;
    if (const char* reason = known_limit(request, version())) return reason;
    try {
      if (request.needs_backward && !request.gradients.d_out.given()) {
        Results results = request.results;
        results.lse.dtype = DType::kFloat32;
        Gradients likely;
        likely.d_out = results.out;
        ask_cudnn({request.problem, results, likely, request.device, true}, Plan::Stage::kChecked);
      }
      ask_cudnn(request, request.is_passed_over ? Plan::Stage::kChecked : Plan::Stage::kBuilt);
    } catch (const Error& error) {
      if (error.status() == HEEDFUL_OUT_OF_MEMORY) throw;
      return error.what();
    }
    return std::nullopt;
  }

  void forward(const Problem& problem, const Results& results, Call& call) const override {
    Run run({problem, results, {}, call.device()}, call);
    const HardRowsParams& tensors = run.pass.tensors;
    run.perform([&] {
      run.execute();
      if (run.pass.has(kStats)) finish_forward(run.launcher, tensors);
      fill_query_padding(run.launcher, problem, tensors.results.out, problem.value_dim, results.lse,
                         results.lse_residual);
    });
  }

  void backward(const Problem& problem, const Results& results, const Gradients& gradients,
                Call& call) const override {
    Run run({problem, results, gradients, call.device(), true}, call);
    Launcher& launcher = run.launcher;
    const HardRowsParams& tensors = run.pass.tensors;
    sinks_gradient(launcher, problem, results, gradients);
    run.perform([&] {
      // cuDNN leaves out the tiles that are hidden, and may read rows past a length.
      launcher.zero(tensors.gradients.d_bias.data, run.pass.d_bias_bytes);
      if (run.pass.has(kQLengths)) launcher.zero(tensors.stats.data, run.pass.stats_bytes);
      hide_hard_rows(launcher, tensors);
      run.execute();
      fill_query_padding(launcher, problem, tensors.gradients.d_q, problem.head_dim, {}, {});
      fill_key_padding(launcher, with_served_keys(run.pass), tensors.gradients.d_k, tensors.gradients.d_v);
      add_hard_gradients(launcher, tensors);
    });
  }
};

}  // namespace
}  // namespace heedful::cuda::cudnn

const heedful::Backend& heedful::cudnn_backend() {
  static constinit const cuda::cudnn::CudnnBackend kBackend;
  return kBackend;
}
