#include "cuda/hopper/whole_backward.h"

#include "cuda/hopper/budgets.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"
#include "cuda/support/score_options.h"

namespace heedful::cuda::hopper {

template <class Visit>
void for_each_choice(WholeTiles& tiles, Visit visit) {
  visit("piece_keys", tiles.piece_keys);
  visit("blocks", tiles.blocks);
  visit("time", tiles.time);
}

namespace {

constexpr const char* kWholeKernels = "cuda/kernels/hopper/backward_whole.cuh";

bool whole_kernel_serves(const Problem& problem, const Results& results, const Gradients& gradients) {
  const View& d_bias = gradients.d_bias;
  const auto fits = [](const Side& side) { return side.longest > 0 && side.longest <= 192; };
  // Without a dense bias, the kernel for short sequences is as fast.
  return problem.bias.row != 0 && problem.bias.column != 0 && fits(problem.queries) && fits(problem.keys) &&
         problem.sequences() > 0 && problem.group() == 1 && widest(problem) <= kPanelColumns &&
         size_of(results.out.dtype) == 2 && !problem.kv_indices.given() && gradients.d_captured == nullptr &&
         (!d_bias.given() || (d_bias.row != 0 && d_bias.column != 0));
}

int whole_shared_bytes(const Problem& problem, const WholeTiles& tiles) {
  const int rows = tiles.query_tile + stored_key_rows(tiles.query_tile, tiles.key_tile);
  const int bias = tiles.query_tile * tiles.key_tile * size_of(problem.bias.dtype);
  return 2 * tile_bytes(rows, second_column(widest(problem)) + problem.value_dim) +
         2 * tile_bytes(tiles.query_tile, tiles.key_tile) + round_up(bias, 1024);
}

// The most keys that a thread's registers have room for at once, or 0.
int most_piece_keys(const Problem& problem, const WholeTiles& tiles, bool sums_scores) {
  const int beside_fragments =
      has_tables(problem) || problem.ragged() || problem.modifiers.any() || problem.dropout.threshold > 0
          ? 36
          : 20;
  const int registers = lesser(512 / (tiles.blocks * tiles.warpgroups()) / 8 * 8, 248) - beside_fragments -
                        (sums_scores ? tiles.key_tile / 2 : 0) - round_up(problem.head_dim, 16) / 2;
  if (registers < (round_up(problem.head_dim, 16) + 2 * round_up(problem.value_dim, 16)) / 2 - 8) return 0;
  return lesser(registers * 4 / 5 / 16 * 16, 64);
}

// Any gradient of the bias has its shape or, if the bias is expanded, a larger one.
WholePlan slices_and_sharers(const Problem& problem, const View& d_bias) {
  const Extents own = score_extents(problem, d_bias.given() ? d_bias : problem.bias);
  // Neighbouring blocks take neighbouring heads, which share lines of memory.
  const int64_t heads = d_bias.given() ? own.heads : problem.heads;
  const auto count = [](int64_t size, int64_t each = 1) { return static_cast<int32_t>(size / each); };
  return {.own = {count(own.outer), count(own.inner), count(heads), 1, 1},
          .shared = {count(problem.outer_batch, own.outer), count(problem.inner_batch, own.inner),
                     count(problem.heads, heads), 1, 1},
          .slices = static_cast<uint32_t>(own.outer * own.inner * heads),
          .sharers =
              static_cast<uint32_t>(problem.sequences() * problem.heads / (own.outer * own.inner * heads))};
}

// Returns the time, in units of one block.
double cut_into_parts(WholePlan& plan, int64_t blocks) {
  constexpr double kUnitsOfWorkTile = 1.5;  // for its bias and its sums
  double least = 0;
  for (int64_t waves = 1; waves <= 4; ++waves) {
    const auto parts = static_cast<uint32_t>(clamped<int64_t>(waves * blocks / plan.slices, 1, plan.sharers));
    const uint32_t each = ceil_div(plan.sharers, parts);
    const uint32_t work_tiles = ceil_div(plan.sharers, each) * plan.slices;
    const double time =
        static_cast<double>(ceil_div<int64_t>(work_tiles, blocks)) * (each + kUnitsOfWorkTile);
    if (waves > 1 && time >= least) continue;
    least = time;
    plan.work_tiles = work_tiles;
    plan.sharers_per_part = each;
  }
  return least;
}

}  // namespace

std::optional<WholeTiles> choose_whole_tiles(const Problem& problem, const Results& results,
                                             const Gradients& gradients, const DeviceInfo& device) {
  if (!whole_kernel_serves(problem, results, gradients)) return std::nullopt;
  WholeTiles tiles;
  tiles.query_tile = round_up(problem.queries.longest, 16);
  tiles.key_tile = round_up(problem.keys.longest, 16);
  tiles.shared_bytes = whole_shared_bytes(problem, tiles);
  // Each block takes a further kilobyte.
  tiles.blocks = lesser((kSharedBytes + 1024) / (tiles.shared_bytes + 1024), 3 / tiles.warpgroups());
  for (; tiles.blocks > 0; --tiles.blocks) {
    tiles.piece_keys = most_piece_keys(problem, tiles, gradients.d_bias.given());
    if (tiles.piece_keys >= 32) break;
  }
  if (tiles.blocks == 0) return std::nullopt;
  tiles = swept("backward.whole", tiles);

  tiles.plan = slices_and_sharers(problem, gradients.d_bias);
  const double units = cut_into_parts(tiles.plan, int64_t{tiles.blocks} * device.multiprocessors);
  const double bytes =
      4.0 * (problem.queries.longest + problem.keys.longest) * (problem.head_dim + problem.value_dim);
  tiles.time = 8 + units * (tiles.blocks * bytes / 26e3 + 1.6e-4 * tiles.query_tile * tiles.key_tile);
  return swept("backward.whole", tiles);
}

void whole_backward(Launcher& launcher, const BackwardParams& common, DType type, const WholeTiles& tiles) {
  const Problem& problem = common.problem;
  const View& d_bias = common.gradients.d_bias;
  const Sequence sequence = typical_sequence(problem);
  WholeParams params{problem,          common.results, common.gradients, common.deltas,
                     common.constants, sequence,       tiles.plan};
  WholePlan& plan = params.plan;
  if (d_bias.given())
    plan.sums = launcher.call().take<float>(int64_t{plan.work_tiles} * tiles.query_tile * tiles.key_tile);

  KernelSpec spec(kWholeKernels, "hopper::BackwardWhole");
  set_score_options(spec, problem, bias_is_tiled(problem));
  spec.set("kHeadDim", problem.head_dim)
      .set("kValueDim", problem.value_dim)
      .set("kGradientType", type)
      .set("kQueryTile", tiles.query_tile)
      .set("kKeyTile", tiles.key_tile)
      .set("kPieceKeys", tiles.piece_keys)
      .set("kBlocks", tiles.blocks)
      .set("kRagged", problem.ragged())
      .set("kHasWindow",
           !problem.ragged() && !sequence.sees_all({0, sequence.q_length}, {0, sequence.kv_length}))
      .set("kLseGradient", params.gradients.d_lse.given())
      .set("kUnroundsLoneValues", common.unrounds_lone_values)
      .set("kSumsScores", d_bias.given());
  launcher.launch(
      spec,
      {.blocks = lesser<int64_t>(plan.work_tiles, int64_t{tiles.blocks} * launcher.device().multiprocessors),
       .threads = 128 * tiles.warpgroups(),
       .shared_bytes = tiles.shared_bytes,
       .dependent_launch = true},
      params);
  if (!d_bias.given()) return;

  const PartSumParams sums{
      plan, d_bias, problem.queries.longest, problem.keys.longest, tiles.query_tile / 16, tiles.key_tile / 8};
  launcher.launch(KernelSpec(kWholeKernels, "hopper::SumBiasParts"),
                  {.blocks = int64_t{plan.slices} * sums.runs * sums.key_groups,
                   .threads = 32 * kPartSumWarps,
                   .shared_bytes = 32 * kPartSumWarps * 16,
                   .dependent_launch = true},
                  sums);
}

}  // namespace heedful::cuda::hopper
