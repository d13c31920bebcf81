#include <numeric>

#include "cuda/hopper/passes.h"
#include "cuda/hopper/planner.h"
#include "cuda/hopper/variants.h"
#include "cuda/support/destination.h"
#include "cuda/support/tile_map.h"

namespace heedful::cuda::hopper {
namespace {

// How many keys one copy brings from a paged cache without crossing a page; 0 without pages.
int page_rows(const Problem& problem, int key_tile) {
  if (!problem.page_table.given()) return 0;
  return problem.kv_starts.given() ? 1 : std::gcd(problem.page_size, key_tile);
}

}  // namespace

void forward(Launcher& launcher, const Problem& given, const Results& results) {
  const Problem problem = readable(launcher, given);
  const Extents extents = query_extents(problem, problem.value_dim);
  const auto out = Destination::of_rows(launcher.call(), results.out, results.out.dtype, extents);
  const View out_rows = with_row_stride(out.view(), extents);
  fill_query_padding(launcher, given, out.view(), problem.value_dim, results.lse, results.lse_residual);

  const KeyStreamTiles tiles = choose_forward_tiles(problem, takes_tiles(out_rows));
  const TileMap map = scan_tiles(launcher, problem);
  const Planned planned = plan_query_items(launcher, problem, tiles.query_tile, tiles.key_tile);
  const int paged = page_rows(problem, tiles.key_tile);
  const int key_box = paged > 0 ? paged : tiles.key_tile;
  const ForwardParams params{
      .q = row_map(launcher, problem.q, problem.head_dim, tiles.query_tile),
      .k = row_map(launcher, problem.k, problem.head_dim, key_box),
      .v = row_map(launcher, problem.v, problem.value_dim, key_box),
      .bias = bias_map(launcher, problem, tiles.query_tile),
      .out = tiles.writes_tiles ? row_map(launcher, out_rows, problem.value_dim, 16) : TensorMap{},
      .problem = problem,
      .results = {out_rows, results.lse, results.lse_residual},
      .constants = score_constants(problem),
      .tiles = map,
      .schedule = planned.schedule,
  };
  KernelSpec spec = variant("cuda/kernels/hopper/forward.cuh", "hopper::Forward", problem, tiles);
  spec.set("kOutType", results.out.dtype)
      .set("kQueryStages", tiles.query_stages)
      .set("kPageRows", paged)
      .set("kWritesTiles", tiles.writes_tiles)
      .set("kLongTurns", tiles.long_turns)
      .set("kGuesses", tiles.guesses)
      .set("kEarlyWeights", tiles.early_weights);
  launcher.launch(spec, persistent_grid(planned.blocks, tiles.query_tile / 64), params);
  out.finish(launcher);
}

}  // namespace heedful::cuda::hopper
