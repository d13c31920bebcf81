#include "cuda/hopper/query_lists.h"

#include <bit>
#include <numeric>

#include "cuda/hopper/sweep.h"
#include "cuda/hopper/variants.h"
#include "cuda/kernels/hopper/query_lists/params.h"

namespace heedful::cuda::hopper::query_lists {
namespace {

struct Choices {
  int run_steps = 32;     // that a chunk should give the average key tile
  int block_steps = 128;  // and each multiprocessor
  int run_cost = 1;       // in steps
  int stages = 0;
  int key_stages = 1;
};

template <class Visit>
void for_each_choice(Choices& choices, Visit visit) {
  visit("run_steps", choices.run_steps);
  visit("block_steps", choices.block_steps);
  visit("run_cost", choices.run_cost);
  visit("stages", choices.stages);
  visit("key_stages", choices.key_stages);
}

int key_tile_of(const Problem& problem) { return problem.index_keys % 128 == 0 ? 128 : 64; }

int32_t tiles_of_entry(const Problem& problem) {
  return ceil_div(lesser(problem.index_keys, problem.keys.longest), key_tile_of(problem));
}

int bundle_heads(const Problem& problem) {
  const View& lists = problem.kv_indices;
  const int64_t sharing = lists.head == 0 ? problem.group() : lists.heads_per_slice;
  return static_cast<int>(sharing <= kStepRows ? sharing : std::gcd<int64_t>(sharing, kStepRows));
}

int bundle_rows(const Problem& problem) {
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(bundle_heads(problem))));
}

int64_t plane_count(const Problem& problem) {
  const Extents stored = query_extents(problem, 1);
  return stored.outer * stored.inner * problem.kv_heads;
}

int64_t bundles_of_plane(const Problem& problem) {
  return problem.queries.rows * (problem.group() / bundle_heads(problem));
}

// The key tiles that the lists of one plane may name.
int64_t plane_tiles(const Problem& problem) {
  const int tile = key_tile_of(problem);
  if (!problem.queries.offsets.given()) return ceil_div(problem.keys.longest, tile);
  return problem.keys.offsets.given() ? problem.keys.rows / tile + problem.inner_batch
                                      : problem.inner_batch * ceil_div(problem.keys.longest, tile);
}

Choices choose_forward_stages(const Problem& problem) {
  Choices choices;
  const int rows = key_tile_of(problem);
  const int keys = tile_bytes(rows, problem.head_dim) + tile_bytes(rows, problem.value_dim);
  const int step = tile_bytes(kStepRows, problem.head_dim) + kStepRows / bundle_rows(problem) * sizeof(Entry);
  constexpr int kRoom = kSharedBytes - 512;
  choices.stages = keys + 6 * step <= kRoom ? 6 : 3;
  choices.key_stages = clamped((kRoom - choices.stages * step) / keys, 1, 3);
  return swept("lists.forward", choices);
}

Choices choose_backward_stages(const Problem& problem) {
  Choices choices;
  choices.run_cost = 2;
  choices.stages = key_tile_of(problem) == 128 ? 3 : 4;
  if (problem.head_dim > 128) choices.stages = 2;
  choices.key_stages = widest(problem) <= 64 ? 2 : 1;
  return swept("lists.backward", choices);
}

// A chunk's results wait in the workspace, so it is kept to twice the size of q, unless that would leave the
// multiprocessors too little. A smaller one keeps its queries in L2, and a larger one loads keys less often.
Numbering number(const Problem& problem, const Choices& choices, int blocks) {
  const Extents stored = query_extents(problem, 1);
  const int heads = bundle_heads(problem);
  const int64_t pairs = int64_t{problem.index_count} * tiles_of_entry(problem);
  const int64_t step_pairs = kStepRows / bundle_rows(problem);
  const int64_t tiles = plane_tiles(problem);
  const int64_t planes = plane_count(problem);
  const int64_t plane_bundles = bundles_of_plane(problem);

  constexpr int64_t kFewestBlockSteps = 32;
  const int64_t wanted = greater(choices.run_steps * tiles, int64_t{choices.block_steps} * blocks);
  const int64_t steps =
      greater(lesser(wanted, 2 * planes * plane_bundles / step_pairs), kFewestBlockSteps * blocks);
  const int64_t bundles = greater<int64_t>(steps * step_pairs / pairs, 1);
  const int64_t section_bundles = ceil_div(plane_bundles, ceil_div(plane_bundles, bundles));
  const int64_t plane_sections = ceil_div(plane_bundles, section_bundles);
  const int64_t chunk_sections =
      ceil_div(planes, ceil_div(planes, greater<int64_t>(bundles / plane_bundles, 1)));
  const int64_t section_pairs = section_bundles * pairs;
  const auto narrow = [](int64_t n) { return static_cast<int32_t>(n); };
  return {.pairs = Divisor(pairs),
          .tiles_of_entry = Divisor(tiles_of_entry(problem)),
          .bundles = Divisor(problem.group() / heads),
          .rows = Divisor(stored.rows),
          .kv_heads = Divisor(problem.kv_heads),
          .inner = Divisor(stored.inner),
          .heads = heads,
          .key_tile = key_tile_of(problem),
          .step_pairs = narrow(step_pairs),
          .page_rows = problem.page_table.given() ? std::gcd(problem.page_size, key_tile_of(problem)) : 1,
          .tiles = narrow(tiles),
          .plane_bundles = narrow(plane_bundles),
          .section_bundles = narrow(section_bundles),
          .plane_sections = narrow(plane_sections),
          .chunk_sections = narrow(chunk_sections),
          .sections = narrow(planes * plane_sections),
          .chunk_steps = narrow(chunk_sections * lesser(section_pairs / step_pairs + tiles, section_pairs))};
}

int32_t chunk_count(const Numbering& numbering) {
  return ceil_div(numbering.sections, numbering.chunk_sections);
}

SortedPairs sort_pairs(Launcher& launcher, const Problem& problem, const Numbering& numbering, int run_cost) {
  constexpr const char* kHeader = "cuda/kernels/hopper/query_lists/sort.cuh";
  Call& call = launcher.call();
  const int blocks = launcher.device().multiprocessors;
  const int64_t chunks = chunk_count(numbering);
  const int64_t steps = chunks * numbering.chunk_steps;
  const int64_t runs = int64_t{numbering.sections} * numbering.tiles;
  // Each segment has a count for each tile, and one thread adds up a tile's.
  const int64_t section_pairs = numbering.section_bundles * numbering.pairs.value();
  const int64_t segments =
      clamped<int64_t>(section_pairs / greater(2 * int64_t{numbering.tiles}, int64_t{128}), 1, 128);

  SortParams params{.problem = problem, .numbering = numbering, .sorted = {}};
  const int64_t counts = runs * segments;
  const int64_t zeros = counts + ceil_div<int64_t>(chunks * (blocks + 1), 2);
  params.counts = call.take<uint64_t>(zeros);
  launcher.zero(params.counts, zeros * sizeof(uint64_t));
  params.sorted = {.ranks = call.take<int32_t>(numbering.first_pair(numbering.sections)),
                   .entries = call.take<Entry>(steps * numbering.step_pairs),
                   .runs = call.take<Run>(steps),
                   .shares = call.take<int32_t>(chunks * (blocks + 1)),
                   .turns = call.runs() ? reinterpret_cast<uint32_t*>(params.counts + counts) : nullptr};
  params.sizes = call.take<RunSize>(runs);
  params.segments = static_cast<int32_t>(segments);
  params.segment_pairs = static_cast<int32_t>(ceil_div(section_pairs, segments));
  params.blocks = blocks;
  params.run_cost = run_cost;

  const Grid warps{.blocks = ceil_div<int64_t>(numbering.sections * segments, kSortThreads / 32),
                   .threads = kSortThreads,
                   .dependent_launch = true};
  launcher.launch(KernelSpec(kHeader, "hopper::query_lists::SortPairs").set("kPlaces", false), warps, params);
  launcher.launch(KernelSpec(kHeader, "hopper::query_lists::SizeRuns"),
                  {.blocks = chunks,
                   .threads = kSortThreads,
                   .shared_bytes = kSortThreads / 32 * 2 * sizeof(int32_t),
                   .dependent_launch = true},
                  params);
  launcher.launch(KernelSpec(kHeader, "hopper::query_lists::SortPairs").set("kPlaces", true), warps, params);
  return params.sorted;
}

// `view` itself, or a copy in the workspace, such that TMA can take a bundle's heads as the rows of a box.
View readable_by_heads(Launcher& launcher, const Problem& problem, const View& view, int columns) {
  const auto turned = [](View v) {
    std::swap(v.head, v.row);
    return v;
  };
  Extents extents = query_extents(problem, columns);
  std::swap(extents.heads, extents.rows);
  return turned(readable(launcher, turned(view), problem.dtype(), extents));
}

// Shaped like lse, but with a bundle's values side by side.
View row_values_by_query(Call& call, const Problem& problem) {
  const Extents e = query_extents(problem, 1);
  View view = compact_view(call, DType::kFloat32, {e.outer, e.inner, 1, e.rows, e.heads});
  std::swap(view.head, view.column);
  return view;
}

TensorMap bundle_map(const Launcher& launcher, const Problem& problem, View view, int columns) {
  view.row = view.head;
  return row_map(launcher, view, columns, bundle_rows(problem));
}

// Launches a pass's kernel and the merge for each chunk.
class Chunks {
 public:
  Chunks(Launcher& launcher, const Problem& given, const Results& results, const Choices& choices)
      : launcher_(launcher), choices_(choices) {
    Problem& problem = params.problem = given;
    problem.q = readable_by_heads(launcher, given, given.q, given.head_dim);
    problem.k = readable(launcher, given.k, given.dtype(), key_extents(given, given.head_dim));
    problem.v = readable(launcher, given.v, given.dtype(), key_extents(given, given.value_dim));
    params.results = results;
    params.constants = score_constants(problem);
    params.inverse_scale = static_cast<float>(1 / problem.scale);
    params.numbering = number(problem, choices, launcher.device().multiprocessors);
    const int key_box = page_rows() > 0 ? page_rows() : key_tile_of(problem);
    params.q = bundle_map(launcher, problem, problem.q, problem.head_dim);
    params.k = row_map(launcher, problem.k, problem.head_dim, key_box);
    params.v = row_map(launcher, problem.v, problem.value_dim, key_box);
  }

  KernelSpec variant(const char* header, const char* name) const {
    const Problem& problem = params.problem;
    KernelSpec spec(header, name);
    spec.set("kType", problem.dtype())
        .set("kHeadDim", problem.head_dim)
        .set("kValueDim", problem.value_dim)
        .set("kKeyTile", key_tile_of(problem))
        .set("kBundleRows", bundle_rows(problem))
        .set("kPageRows", page_rows())
        .set("kKeyMask", problem.mask.given())
        .set("kStages", choices_.stages)
        .set("kKeyStages", choices_.key_stages);
    return spec;
  }

  // `to` has `columns`, and may be absent. It is a weighted mean if `weighs`, and else a sum.
  void run(const KernelSpec& spec, int consumers, const View& to, int columns, bool weighs) {
    Call& call = launcher_.call();
    const Problem& problem = params.problem;
    const Numbering& numbering = params.numbering;
    const int blocks = launcher_.device().multiprocessors;
    const SortedPairs sorted = sort_pairs(launcher_, problem, numbering, choices_.run_cost);
    const int64_t rows = int64_t{numbering.first_pair(numbering.chunk_sections)} * bundle_rows(problem);
    const int padded = round_up(columns, kWordColumns);
    params.partial.words = call.take<uint16_t>(rows * padded);
    params.partial.totals = call.take<PartialTotals>(weighs ? rows : 0);

    KernelSpec merge("cuda/kernels/hopper/query_lists/merge.cuh", "hopper::query_lists::Merge");
    merge.set("kType", problem.dtype())
        .set("kColumns", columns)
        .set("kBundleRows", bundle_rows(problem))
        .set("kWeighs", weighs);
    const cuda::Rows result{to, to.given() && rows_are_aligned(to, query_extents(problem, columns))};
    // One chunk shows all kernels to a call that does not run.
    for (int32_t chunk = 0; chunk < (call.runs() ? chunk_count(numbering) : 1); ++chunk) {
      const Range sections = numbering.sections_of(chunk);
      const Range bundles{numbering.first_bundle(sections.begin), numbering.first_bundle(sections.end)};
      const int64_t step = int64_t{chunk} * numbering.chunk_steps;
      const int64_t share = int64_t{chunk} * (blocks + 1);
      params.sorted = {sorted.ranks, sorted.entries + step * numbering.step_pairs, sorted.runs + step,
                       sorted.shares + share, sorted.turns + share};
      params.partial.first_pair = numbering.first_pair(sections.begin);
      launcher_.launch(spec, persistent_grid(blocks, consumers), params);
      if (!to.given()) continue;
      const int64_t threads = int64_t{bundles.size()} * bundle_rows(problem) * padded / kPiece;
      launcher_.launch(
          merge,
          {.blocks = ceil_div<int64_t>(threads, kMergeThreads),
           .threads = kMergeThreads,
           .dependent_launch = true},
          MergeParams{problem, params.results, result, numbering, sorted.ranks, params.partial, bundles});
    }
  }

  ChunkParams params{};

 private:
  int page_rows() const { return params.problem.page_table.given() ? params.numbering.page_rows : 0; }

  Launcher& launcher_;
  Choices choices_;
};

}  // namespace

bool has_them(const Problem& problem) {
  return problem.kv_indices.given() && problem.index_rows < kCellSize && problem.index_keys % 64 == 0;
}

std::optional<std::string> decline(const Request& request) {
  const Problem& problem = request.problem;
  const auto without = [](const char* what) {
    return concat("it serves lists for single queries without ", what);
  };
  if (problem.mask.row != 0 || problem.mask.head != 0) return without("a mask that differs by query or head");
  if (problem.queries.segments.given() || problem.mask_mod != nullptr)
    return without("segments or a mask_mod");
  if (problem.modifiers.any() || problem.bias.given() || problem.dropout.threshold > 0)
    return without("a score modifier, a bias or dropout");
  if (problem.batch_invariant || size_of(problem.k.dtype) != 2) return without("batch_invariant or fp8");
  if (problem.page_table.given() && problem.kv_starts.given()) return without("kv_starts in pages");
  if (!(problem.scale > 1e-20 && problem.scale < 1e20)) return without("a negative or extreme scale");
  if (problem.head_dim > 192 || problem.value_dim > 128)
    return "it serves lists for single queries up to D = 192 and Dv = 128";
  const double plane_pairs =
      static_cast<double>(bundles_of_plane(problem)) * problem.index_count * tiles_of_entry(problem);
  const double pairs = plane_pairs * static_cast<double>(plane_count(problem));
  const auto tiles = static_cast<double>(plane_tiles(problem));
  if (pairs == 0 || problem.sequences() == 0) return "the lists name nothing";
  if (pairs > 1e9 || tiles > 1e9) return "kv_indices name more than 10^9 tiles";
  constexpr int kDecodedQueries = 16;
  if (!request.needs_backward && (problem.queries.typical <= kDecodedQueries || plane_pairs < tiles))
    return "so few queries share no key tiles, and their lists are the decode kernel's";
  return std::nullopt;
}

void forward(Launcher& launcher, const Problem& problem, const Results& results) {
  Chunks chunks(launcher, problem, results, choose_forward_stages(problem));
  chunks.run(chunks.variant("cuda/kernels/hopper/query_lists/forward.cuh", "hopper::query_lists::Forward"), 3,
             results.out, problem.value_dim, true);
}

void backward(Launcher& launcher, const Problem& problem, const Results& results, const Gradients& given) {
  Gradients gradients = given;
  gradients.d_out = readable_by_heads(launcher, problem, given.d_out, problem.value_dim);
  const View deltas = row_values_by_query(launcher.call(), problem);
  row_deltas(launcher, problem, results, gradients, deltas);
  sinks_gradient_from_deltas(launcher, problem, results, deltas, gradients.d_sinks);
  if (!gradients.d_q.given() && !gradients.d_k.given() && !gradients.d_v.given()) return;

  const Extents of_keys = key_extents(problem, problem.head_dim);
  const Extents of_values = key_extents(problem, problem.value_dim);
  const ScatteredSums d_k = clear_sums(launcher, gradients.d_k, of_keys, false);
  const ScatteredSums d_v = clear_sums(launcher, gradients.d_v, of_values, false);
  Chunks chunks(launcher, problem, results, choose_backward_stages(problem));
  ChunkParams& params = chunks.params;
  params.d_out = bundle_map(launcher, problem, gradients.d_out, problem.value_dim);
  params.d_out_rows = gradients.d_out;
  params.deltas = deltas;
  params.d_k = d_k.sums;
  params.d_v = d_v.sums;
  chunks.run(chunks.variant("cuda/kernels/hopper/query_lists/backward.cuh", "hopper::query_lists::Backward")
                 .set("kDeterministic", problem.deterministic),
             2, gradients.d_q, problem.head_dim, false);
  finish_sums(launcher, d_k, gradients.d_k, of_keys);
  finish_sums(launcher, d_v, gradients.d_v, of_values);
}

}  // namespace heedful::cuda::hopper::query_lists
