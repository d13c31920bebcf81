// The back end for sm_90: what it serves.
#include "core/backend.h"

#include "cuda/decode/fp8.h"
#include "cuda/hopper/forward_tuning.h"
#include "cuda/hopper/fp32.h"
#include "cuda/hopper/passes.h"
#include "cuda/hopper/query_lists.h"
#include "cuda/hopper/short_tuning.h"
#include "cuda/kernels/hopper/params.h"
#include "cuda/portable/passes.h"
#include "cuda/support/functions.h"

namespace heedful {
namespace cuda::hopper {
namespace {

// Tile indices, and the entries of the workspace's arrays, are counted in 32 bits.
bool countable(const Problem& problem, const Side& side) {
  constexpr double kSmallestTile = 64;
  const auto stored = static_cast<double>(side.offsets.given() ? problem.outer_batch : problem.sequences());
  const double tiles = stored * side.rows / kSmallestTile + static_cast<double>(problem.sequences());
  return tiles * static_cast<double>(problem.heads) < 1e9 && side.rows <= INT32_MAX - 1024;
}

// Whether whole tiles serve the lists. Finer ones are the portable back end's, which gathers rows.
std::optional<std::string> decline_lists(const Problem& problem) {
  if (!problem.kv_indices.given()) return std::nullopt;
  const int32_t rows = problem.index_rows;
  if (rows < kCellSize || problem.index_keys < kCellSize)
    return concat(
        "it serves kv_indices in blocks of at least ", kCellSize, " by ", kCellSize,
        ", of fewer queries by a multiple of 64, or of single tokens for wide heads in groups of 64");
  // A tile must not reach into a page that no list names.
  if (problem.page_table.given() && (problem.index_keys % kCellSize != 0 || problem.kv_starts.given() ||
                                     (rows % 128 != 0 && rows < problem.queries.longest))) {
    return "with pages it serves kv_indices in multiples of 128 by 64, and without kv_starts";
  }
  const double links = static_cast<double>(ceil_div(problem.queries.longest, rows)) * problem.index_count *
                       (lesser(problem.index_keys, problem.keys.longest) / 32.0 + 2);
  if (links > 2e9) return "kv_indices name more than 10^9 tiles for one head";
  return std::nullopt;
}

class Hopper final : public Backend {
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
    if (is_fp8(request.problem.dtype())) {
      Problem wide = request.problem;
      wide.q.dtype = widened(wide.q.dtype);
      return decline({wide, request.results, request.gradients, request.device});
    }
    const Problem& problem = request.problem;
    const DeviceInfo& device = device_info(request.device.index);
    if (device.arch != 90) return concat("it needs an sm_90 GPU, and this one is sm_", device.arch);
    if (device.shared_bytes < kSharedBytes)
      return concat("it needs ", kSharedBytes, " bytes of shared memory");
    if (problem.dtype() == DType::kFloat32) {
      if (const char* lacking = fp32::lacking(request))
        return concat("in float32, it does not serve ", lacking);
    }
    for (const int size : {problem.head_dim, problem.value_dim}) {
      if (size % 8 != 0) return concat("head size ", size, " is not a multiple of 8");
      if (size > 256 && !serves_wide_heads(problem)) {
        return concat("head size ", size,
                      " is above 256: that needs D a multiple of 32, Dv one of 128 up to 512, "
                      "and no dense bias, lists of blocks or batch_invariant");
      }
    }
    if (!countable(problem, problem.queries) ||
        (!problem.page_table.given() && !countable(problem, problem.keys))) {
      return "the problem has more than 10^9 tiles";
    }
    const double score_tiles = static_cast<double>(problem.sequences() * problem.heads) *
                               ceil_div(problem.queries.longest, 128) * ceil_div(problem.keys.longest, 64);
    if (problem.bias.given() && request.needs_backward && score_tiles > 2e9)
      return "the bias's gradient has more than 2 * 10^9 tiles to sum";
    if (widest(problem) > 256 && request.needs_backward) {
      if (const auto lacking = decline_wide_backward(problem, device))
        return concat("above head size 256, its backward pass does not serve ", *lacking);
    }
    if (serves_token_lists(problem, request.results.out)) return std::nullopt;
    if (query_lists::has_them(problem)) return query_lists::decline(request);
    return decline_lists(problem);
  }

  bool gives_way(const Request& request) const override {
    return request.problem.dtype() == DType::kFloat32 && !unavailable(request.device.index) &&
           !fp32::is_faster(request.problem, device_info(request.device.index));
  }

  void forward(const Problem& given, const Results& results, Call& call) const override {
    Launcher launcher(call);
    if (query_lists::has_them(given)) {
      query_lists::forward(launcher, given, results);
      return;
    }
    const Problem problem = with_function_tables(launcher, given);
    const MaxLogitsInWorkspace max_logits(launcher, problem, results);
    forward_or_widen(launcher, problem, max_logits.results(),
                     {.run = problem.dtype() == DType::kFloat32 ? fp32::forward : hopper::forward,
                      .fp8_key_tile = fp8_key_tile(problem),
                      .run_in_fp8 = forward_in_fp8});
    max_logits.finish();
  }

  void backward(const Problem& given, const Results& results, const Gradients& given_gradients,
                Call& call) const override {
    Launcher launcher(call);
    const Problem problem = with_function_tables(launcher, given);
    if (problem.dtype() == DType::kFloat32)
      return hopper::backward(launcher, problem, results, given_gradients, false);
    if (const auto tiles = choose_short_tiles(problem, results, given_gradients, launcher.device()))
      return backward_of_short(launcher, problem, results, given_gradients, *tiles);
    // The prologue mends such rows, which spares a launch.
    const bool unrounds =
        widest(problem) <= 256 && portable::only_lone_positions_round(problem, results, given_gradients);
    const Gradients gradients =
        unrounds ? given_gradients : portable::with_exact_deltas(launcher, problem, results, given_gradients);
    if (query_lists::has_them(problem)) {
      query_lists::backward(launcher, problem, results, gradients);
      return;
    }
    hopper::backward(launcher, problem, results, gradients, unrounds);
    if (!sums_diagonals(problem, gradients))
      portable::captured_gradients(launcher, problem, results, gradients);
  }
};

}  // namespace
}  // namespace cuda::hopper

const Backend& hopper_backend() {
  static const cuda::hopper::Hopper backend;
  return backend;
}

}  // namespace heedful
