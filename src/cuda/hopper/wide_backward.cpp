// The backward pass for head sizes above 256: its chunks and launches.
#include "core/function.h"
#include "cuda/hopper/forward_tuning.h"
#include "cuda/hopper/passes.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/sweep.h"
#include "cuda/hopper/variants.h"
#include "cuda/kernels/hopper/wide_params.h"
#include "cuda/kernels/schedule/tiling.h"
#include "cuda/support/destination.h"

namespace heedful::cuda::hopper {
namespace {

struct WideChoices {
  float bytes_per_element = 8;  // of the larger of q and k, that stored tiles may take
  int32_t heads = 0;            // of a chunk
  int32_t parts = 0;
};

template <class Visit>
void for_each_choice(WideChoices& choices, Visit visit) {
  visit("bytes_per_element", choices.bytes_per_element);
  visit("heads", choices.heads);
  visit("parts", choices.parts);
}

int32_t slots_of(const Problem& problem, const Side& side) {
  const int64_t lines = side.offsets.given() ? problem.outer_batch : problem.sequences();
  return static_cast<int32_t>(lines * tiles_of_line(problem, side, kWideTile));
}

// The most tiles of `side` that one tile of the other meets.
int64_t most_met(const Problem& problem, const Side& side) {
  const int64_t band = lesser<int64_t>(problem.window_left, INT32_MAX) +
                       lesser<int64_t>(problem.window_right, INT32_MAX) + kWideTile - 1;
  return lesser<int64_t>(ceil_div(side.longest, kWideTile), ceil_div<int64_t>(band, kWideTile) + 1);
}

// Of one head; with lengths on the device, the most there can be.
int64_t count_score_tiles(const Problem& problem) {
  if (problem.ragged()) {
    return lesser(slots_of(problem, problem.queries) * most_met(problem, problem.keys),
                  slots_of(problem, problem.keys) * most_met(problem, problem.queries));
  }
  const Tiling tiling = wide_tiling();
  const Sequence sequence = typical_sequence(problem);
  int64_t tiles = 0;
  for (int32_t tile = 0; tile < tiling.query_tiles(sequence); ++tile)
    tiles += tiling.key_tiles_of(sequence, tile).size();
  return tiles * problem.sequences();
}

// Returns the chunks' sizes, and completes `choices`.
WidePlan cut_into_chunks(const Problem& problem, int blocks, WideChoices& choices) {
  constexpr double kTileBytesStored = 2 * kStoredTile;
  constexpr double kFewestWaves = 16;
  constexpr double kStepsBetweenSums = 32;  // which hide a key tile's way to the workspace and back
  const double key_elements = element_count(key_extents(problem, widest(problem)));
  const double elements = greater(element_count(query_extents(problem, widest(problem))), key_elements);
  const double room = choices.bytes_per_element / kTileBytesStored *
                      clamped(elements, kFewestWaves * blocks * kTileBytesStored / 8, 1e11);
  const int64_t longest = most_met(problem, problem.keys);
  const Sequence sequence = typical_sequence(problem);
  const double width = greater(wide_tiling().cost(sequence).average, 1.0F);
  const auto group = static_cast<double>(problem.group());

  // The more heads, the more work tiles; but beyond one group they only make a key tile's steps fewer.
  for (auto heads = static_cast<int32_t>(problem.heads); choices.heads == 0; --heads) {
    const bool even =
        problem.heads % heads == 0 && (heads % problem.group() == 0 || problem.group() % heads == 0);
    const bool deep = heads <= problem.group() || group * room / heads / width >= kStepsBetweenSums;
    if (heads == 1 || (even && deep && 4.0 * static_cast<double>(longest) * heads <= room))
      choices.heads = heads;
  }
  const int64_t all = greater<int64_t>(count_score_tiles(problem), 1);
  const auto fitting = static_cast<int64_t>(room / choices.heads);
  const int64_t chunks = all <= fitting ? 1 : ceil_div(all, greater(fitting - longest, longest));
  const int64_t tiles = chunks == 1 ? all : greater(ceil_div(all, chunks), longest);

  // With few keys, a key tile's steps would outlast a block's share of the chunk.
  const double deepest = lesser<double>(choices.heads, group) *
                         lesser<double>(ceil_div(sequence.q_length, kWideTile),
                                        lesser(static_cast<double>(most_met(problem, problem.queries)),
                                               static_cast<double>(tiles) / width));
  const int slices = 2 * slice_count(problem.head_dim) + slice_count(problem.value_dim);
  const double share = static_cast<double>(tiles) * choices.heads * slices / blocks;
  const double affordable = room * kTileBytesStored / (16 * key_elements);
  if (choices.parts == 0)
    choices.parts =
        static_cast<int32_t>(greater(lesser(deepest / greater(share, 4.0) + 0.7, affordable), 1.0));
  return {.query_slots = slots_of(problem, problem.queries),
          .key_slots = slots_of(problem, problem.keys),
          .chunks = static_cast<int32_t>(chunks),
          .chunk_tiles = static_cast<int32_t>(tiles),
          .most_tiles = static_cast<int32_t>(chunks == 1 ? all : tiles + longest - 1)};
}

// With the constants that TileMap reads.
KernelSpec with_tables(KernelSpec spec, const Problem& problem) {
  spec.set("kMask", problem.mask.given())
      .set("kSegments", problem.queries.segments.given())
      .set("kScansBias", false)
      .set("kLists", false);
  set_mask_mod(spec, problem);
  return spec;
}

WideChunk plan_chunks(Launcher& launcher, const Problem& problem, const TileMap& map, WideChoices& choices) {
  Call& call = launcher.call();
  WideChunk chunk;
  static_cast<WidePlan&>(chunk) = cut_into_chunks(problem, launcher.device().multiprocessors, choices);
  chunk.queries = call.take<TileSlot>(chunk.query_slots);
  chunk.keys = call.take<TileSlot>(chunk.key_slots);
  chunk.chunk_starts = call.take<int32_t>(chunk.chunks + 1);
  chunk.reaches = call.take<KeyReach>(chunk.chunks);
  chunk.map = map;
  chunk.heads = choices.heads;
  chunk.group = static_cast<int32_t>(problem.group());
  chunk.stored = call.take<uint16_t>(int64_t{chunk.most_tiles} * chunk.heads * kStoredTile);
  chunk.next_work = call.take<uint32_t>(1);
  launcher.launch(with_tables({"cuda/kernels/hopper/wide_plan.cuh", "hopper::PlanWideTiles"}, problem),
                  {.blocks = 1, .threads = kWidePlanThreads, .dependent_launch = true},
                  WidePlanParams{problem, map, chunk});
  return chunk;
}

void run_chunks(Launcher& launcher, const BackwardParams& common, DType type) {
  Call& call = launcher.call();
  const Problem& problem = common.problem;
  const Gradients& gradients = common.gradients;
  WideChoices choices = swept("backward.wide", WideChoices{});
  WideChunk chunk = plan_chunks(launcher, problem, common.tiles, choices);

  WideScoresParams scores{row_map(launcher, problem.q, problem.head_dim, kWideTile),
                          row_map(launcher, problem.k, problem.head_dim, kWideTile),
                          row_map(launcher, problem.v, problem.value_dim, kWideTile),
                          row_map(launcher, gradients.d_out, problem.value_dim, kWideTile),
                          problem,
                          common.results,
                          gradients,
                          common.deltas,
                          common.constants,
                          chunk};
  const KernelSpec of_scores = variant(
      "cuda/kernels/hopper/wide_scores.cuh", "hopper::WideScores", common,
      KeyStreamTiles{.query_tile = kWideTile, .key_tile = kWideTile, .stages = 7, .helper_registers = 56});

  const auto product = [&](const View& result, const View& right, int columns, float factor, bool of_keys) {
    if (!result.given()) return WideProduct{};
    Extents sums = key_extents(problem, columns);
    sums.heads = int64_t{ceil_div(chunk.heads, chunk.group)} * choices.parts;
    const bool has_sums = of_keys && (chunk.chunks > 1 || chunk.heads < chunk.group);
    return WideProduct{row_map(launcher, right, columns, 64),
                       right,
                       result,
                       has_sums ? compact_view(call, DType::kFloat32, sums) : View{},
                       factor,
                       slice_count(columns)};
  };
  const auto d_k =
      Destination::of_heads(call, gradients.d_k, key_extents(problem, problem.head_dim), choices.parts);
  const auto d_v =
      Destination::of_heads(call, gradients.d_v, key_extents(problem, problem.value_dim), choices.parts);
  const ScoreConstants& constants = common.constants;
  WideProductsParams products{
      row_map(launcher, {.data = chunk.stored, .row = kPanelColumns}, kPanelColumns, 64),
      product(d_k.view(), problem.q, problem.head_dim, constants.scale, true),
      product(d_v.view(), gradients.d_out, problem.value_dim, constants.keep_scale, true),
      product(gradients.d_q, problem.k, problem.head_dim, constants.scale, false),
      chunk,
      choices.parts};
  KernelSpec of_products =
      with_tables({"cuda/kernels/hopper/wide_products.cuh", "hopper::WideProducts"}, problem);
  of_products.set("kType", problem.dtype())
      .set("kGradientType", type)
      .set("kKeyGradientType", choices.parts > 1 ? DType::kFloat32 : type)
      .set("kHeadDim", problem.head_dim)
      .set("kValueDim", problem.value_dim)
      .set("kStages", 4)
      .set("kHelperRegisters", 88);

  const Grid grid = persistent_grid(launcher.device().multiprocessors, 2);
  for (chunk.first_head = 0; chunk.first_head < problem.heads; chunk.first_head += chunk.heads) {
    for (chunk.index = 0; chunk.index < chunk.chunks; ++chunk.index) {
      scores.chunk = products.chunk = chunk;
      launcher.launch(of_scores, grid, scores);
      launcher.launch(of_products, grid, products);
    }
  }
  d_k.finish(launcher);
  d_v.finish(launcher);
}

}  // namespace

std::optional<std::string> decline_wide_backward(const Problem& problem, const DeviceInfo& device) {
  // These would take a portable kernel too, which rounds S in another way.
  const Function* score_mod = problem.modifiers.score_mod;
  if (problem.precise_gradients) return "precise_gradients";
  if (score_mod != nullptr && !score_mod->partials.empty()) return "a score_mod with floating tensors";
  if (problem.sequences() == 0 || problem.queries.longest == 0 || problem.keys.longest == 0)
    return "an empty side";
  if (choose_forward(problem, {}, device).decodes) return "so few queries";
  if (problem.bias.given() && (problem.bias.row != 0 || problem.bias.column == 0))
    return "a bias, unless it varies by key and not by query";
  if (problem.kv_indices.given()) return decline_token_backward(problem);
  // Its kernels look at every tile that positions and segments leave, where the portable ones have lists.
  constexpr int64_t kMostSearchedTiles = 256;
  if ((problem.mask.row != 0 || problem.mask_mod != nullptr) && !problem.queries.segments.given() &&
      lesser<int64_t>(most_met(problem, problem.keys), problem.keys.typical / kWideTile) >
          kMostSearchedTiles) {
    return concat("a mask or mask_mod over more than ", kMostSearchedTiles * kWideTile, " keys");
  }
  return std::nullopt;
}

void wide_backward(Launcher& launcher, const BackwardParams& params, DType type) {
  const Gradients& gradients = params.gradients;
  row_deltas(launcher, params.problem, params.results, gradients, params.deltas);
  if (gradients.d_q.given() || gradients.d_k.given() || gradients.d_v.given())
    run_chunks(launcher, params, type);
}

}  // namespace heedful::cuda::hopper
