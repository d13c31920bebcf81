// The back end for sm_90: what it serves.
#include "core/backend.h"

#include "cuda/decode/decode.h"
#include "cuda/hopper/passes.h"
#include "cuda/kernels/hopper/params.h"

namespace heedful {
namespace cuda::hopper {
namespace {

// Tickets, and the entries of the workspace's arrays, are counted in 32 bits.
bool countable(const Problem& problem, const Side& side) {
  constexpr double kSmallestTile = 64;
  const auto stored = static_cast<double>(side.offsets.given() ? problem.outer_batch : problem.sequences());
  const double tiles = stored * side.rows / kSmallestTile + static_cast<double>(problem.sequences());
  return tiles * static_cast<double>(problem.heads) < 1e9 && side.rows <= INT32_MAX - 1024;
}

class Hopper final : public Backend {
 public:
  std::optional<std::string> decline(const Request& request) const override {
    const Problem& problem = request.problem;
    const DeviceInfo& device = device_info(request.device.index);
    if (device.arch != 90) return concat("it needs an sm_90 GPU, and this one is sm_", device.arch);
    if (device.shared_bytes < kSharedBytes)
      return concat("it needs ", kSharedBytes, " bytes of shared memory");
    if (size_of(problem.dtype()) != 2) return "it serves bfloat16 and float16 only";
    for (const int size : {problem.head_dim, problem.value_dim}) {
      if (size % 8 != 0 || size > 256) return concat("head size ", size, " is not a multiple of 8 up to 256");
    }
    if (!countable(problem, problem.queries) ||
        (!problem.page_table.given() && !countable(problem, problem.keys))) {
      return "the problem has more than 10^9 tiles";
    }
    const double score_tiles = static_cast<double>(problem.sequences() * problem.heads) *
                               ceil_div(problem.queries.longest, 128) * ceil_div(problem.keys.longest, 64);
    if (problem.bias.given() && request.needs_backward && score_tiles > 2e9)
      return "the bias's gradient has more than 2 * 10^9 tiles to sum";
    return std::nullopt;
  }

  void forward(const Problem& problem, const Results& results, Call& call) const override {
    Launcher launcher(call);
    if (suits_decode(problem)) {
      decode(launcher, problem, results);
    } else {
      hopper::forward(launcher, problem, results);
    }
  }

  void backward(const Problem& problem, const Results& results, const Gradients& gradients,
                Call& call) const override {
    Launcher launcher(call);
    hopper::backward(launcher, problem, results, gradients);
  }
};

}  // namespace
}  // namespace cuda::hopper

const Backend& hopper_backend() {
  static const cuda::hopper::Hopper backend;
  return backend;
}

}  // namespace heedful
