// How a block walks its share of a chunk's steps. One producer warp brings each run's keys and values, the
// others gather the steps' bundles in turn, and the consumers' results leave from their registers.
#pragma once

#include "cuda/kernels/hopper/query_lists/params.h"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/scores/mask_bits.cuh"

namespace heedful::cuda::hopper::query_lists {

// Steps count from the share's first, and are their own places in the pipe.
template <class Config, int kConsumers, int kConsumersOfStep>
class PairStream {
 public:
  static constexpr int kBundleRows = Config::kBundleRows;
  static constexpr int kStepPairs = kStepRows / kBundleRows;
  static constexpr int kTeams = kConsumers / kConsumersOfStep;  // which take the steps in turn
  static constexpr int kGatherers = Config::kStages % 3 == 0 ? 3 : 2;
  static_assert(Config::kStages % kGatherers == 0 && Config::kStages % kTeams == 0,
                "a stage must keep its writer and its readers, or they could miss a phase");
  using KeyTile = Tile<Config::kKeyTile, Config::kHeadDim>;
  using ValueTile = Tile<Config::kKeyTile, Config::kValueDim>;
  using QueryTile = Tile<kStepRows, Config::kHeadDim>;

  struct Tiles {
    KeyTile k[Config::kKeyStages];
    ValueTile v[Config::kKeyStages];
    QueryTile q[Config::kStages];
  };

  HEEDFUL_DEVICE void init() {
    keys_.init(kConsumers * kWarpgroup);
    queries_.init(kConsumersOfStep * kWarpgroup, 32);
  }

  // After the previous kernel, and before a barrier of all who use the stream.
  HEEDFUL_DEVICE void take_share(const ChunkParams& params, int share) {
    first_step_ = params.sorted.shares[share];
    steps_ = params.sorted.shares[share + 1] - first_step_;
  }
  HEEDFUL_DEVICE int32_t steps() const { return uniform(steps_); }

  // ---- The helper warps. gather(step) must call load_step() once.

  template <class Gather>
  HEEDFUL_DEVICE void produce(const ChunkParams& params, Tiles& tiles, int warp, Gather gather) {
    if (warp == 3) {
      load_runs(params, tiles);
    } else if (warp < kGatherers) {
      for (int32_t step = warp, end = steps(); step < end; step += kGatherers) gather(step);
    }
  }

  HEEDFUL_DEVICE Entry read_entry(const ChunkParams& params, int32_t step, int n) const {
    return params.sorted.entries[int64_t{first_step_ + step} * kStepPairs + n];
  }

  // Brings the step's queries and `other_bytes`. load(stage, box) calls box(tile, map, view) for each other
  // tensor of a bundle, and fill(stage) writes what else travels with them.
  template <class Fill, class Load>
  HEEDFUL_DEVICE void load_step(const ChunkParams& params, Tiles& tiles, int32_t step, uint32_t other_bytes,
                                Fill fill, Load load) {
    constexpr int kOfLane = ceil_div(kStepPairs, 32);
    Entry own[kOfLane];
    HEEDFUL_UNROLL
    for (int i = 0; i < kOfLane; ++i) own[i] = read_entry(params, step, (32 * i + lane()) % kStepPairs);
    const uint32_t stage = stage_of(step);
    Mbarrier& barrier = queries_.acquire(step);
    HEEDFUL_UNROLL
    for (int i = 0; i < kOfLane; ++i) {
      const int n = 32 * i + lane();
      if (n >= kStepPairs) continue;
      entries_[stage][n] = own[i];
      const Bundle bundle = params.numbering.bundle_of_pair(greater(own[i].pair, 0));
      const auto box = [&](auto& tile, const TensorMap& map, const View& view) {
        const Rows rows = Rows::at(view.offset(bundle.line, bundle.head, bundle.row), view.head,
                                   own[i].pair < 0 ? 0 : params.numbering.heads, kBundleRows);
        tile.load(map, rows, barrier, Eviction::kNormal, 0, n * kBundleRows);
      };
      box(tiles.q[stage], params.q, params.problem.q);
      load(stage, box);
    }
    fill(stage);
    if (lane() == 0) {
      mbarrier_arrive_expecting(barrier, QueryTile::kBytes + other_bytes);
    } else {
      mbarrier_arrive(barrier);
    }
  }

  // ---- The consumer warps

  // Calls take_run(run, end, use) for each run, which must call release_keys(use). `end` is that of its steps
  // in this share.
  template <class TakeRun>
  HEEDFUL_DEVICE void for_each_run(TakeRun take_run) {
    Cursor<Config::kKeyStages> use;
    for (int32_t end = 0; end < steps(); use.advance()) {
      keys_.wait(use);
      const Run& run = runs_[use.stage()];
      end = lesser(uniform(run.end), steps());
      take_run(run, end, use);
    }
  }
  HEEDFUL_DEVICE void release_keys(uint32_t use) { keys_.release(use); }
  // With Config::kKeyMask: a bit for each of a run's keys from 16 * n.
  HEEDFUL_DEVICE uint32_t hidden_keys(uint32_t key_stage, int n) const { return hidden_[key_stage][n]; }

  HEEDFUL_DEVICE static uint32_t stage_of(int32_t step) { return Pipe<Config::kStages>::stage(step); }
  HEEDFUL_DEVICE void await_step(int32_t step) { queries_.wait(step); }
  HEEDFUL_DEVICE void end_basic_block(int32_t step) { queries_.end_basic_block(step); }
  HEEDFUL_DEVICE void release_step(int32_t step) { queries_.release(step); }
  HEEDFUL_DEVICE const Entry& entry(uint32_t stage, int n) const { return entries_[stage][n]; }

  // Stores x * factor of the thread's row `half`, which is `row` of the step, as the columns from 32 *
  // first_word of kColumns.
  template <int kColumns, int kCount>
  HEEDFUL_DEVICE static void store_row(const PairResults& to, int32_t pair, int row, int half, int first_word,
                                       const float (&x)[kCount], float factor) {
    constexpr int kWords = ceil_div(kColumns, kWordColumns);
    Words4* words =
        static_cast<Words4*>(to.words) +
        ((int64_t{pair - to.first_pair} * kWords + first_word) * kBundleRows + row % kBundleRows) * 4 +
        lane() % 4;
    HEEDFUL_UNROLL
    for (int word = 0; word < ceil_div(kCount, 16); ++word) {
      Words4 packed{};
      HEEDFUL_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int i = 16 * word + 4 * n + 2 * half;
        if (i < kCount) packed.word[n] = pack<Config::kType>(x[i] * factor, x[i + 1] * factor);
      }
      if (pair >= 0 && (kColumns % kPanelColumns == 0 || first_word + word < kWords))
        words[word * kBundleRows * 4] = packed;
    }
  }

 private:
  HEEDFUL_DEVICE void note_hidden_keys(const Problem& problem, const Run& run, uint32_t key_stage) {
    const BatchIndex batch{run.outer, run.inner};
    const int32_t first = run.first_row - slot_of(problem.keys, batch).begin;
    if (lane() < Config::kKeyTile / 16)
      hidden_[key_stage][lane()] = ~mask_bits(problem, batch, 0, 0, first + 16 * lane(), first + run.keys);
    sync_warp();
  }

  HEEDFUL_DEVICE void load_runs(const ChunkParams& params, Tiles& tiles) {
    const Problem& problem = params.problem;
    constexpr int kBoxRows = Config::kPageRows > 0 ? Config::kPageRows : Config::kKeyTile;
    Cursor<Config::kKeyStages> use;
    for (int32_t step = 0; step < steps(); use.advance()) {
      Run run = params.sorted.runs[first_step_ + step];
      step = run.end -= first_step_;
      const auto for_each_box = [&](auto visit) {
        HEEDFUL_NO_UNROLL
        for (int first = lane() * kBoxRows; first < Config::kKeyTile; first += 32 * kBoxRows) {
          const int rows = clamped(run.keys - first, 0, kBoxRows);
          BatchIndex batch{run.outer, run.inner};
          int32_t row = run.first_row + first;
          if constexpr (Config::kPageRows > 0) {
            batch = {0, rows > 0 ? pool_page(problem, batch, row / problem.page_size) : 0};
            row %= problem.page_size;
          }
          const auto rows_of = [&](const View& view) {
            return Rows::at(view.offset(batch, run.kv_head, row), view.row, rows, kBoxRows);
          };
          visit(rows_of(problem.k), rows_of(problem.v), first);
        }
      };
      if constexpr (Config::kKeyStages == 1) {
        for_each_box([&](Rows k, Rows v, int) {
          KeyTile::prefetch(params.k, k);
          ValueTile::prefetch(params.v, v);
        });
      }
      Mbarrier& barrier = keys_.acquire(use);
      for_each_box([&](Rows k, Rows v, int first) {
        tiles.k[use.stage()].load(params.k, k, barrier, Eviction::kFirst, 0, first);
        tiles.v[use.stage()].load(params.v, v, barrier, Eviction::kFirst, 0, first);
      });
      if constexpr (Config::kKeyMask) note_hidden_keys(problem, run, use.stage());
      if (lane() == 0) {
        runs_[use.stage()] = run;
        mbarrier_arrive_expecting(barrier, KeyTile::kBytes + ValueTile::kBytes);
      }
    }
  }

  Pipe<Config::kKeyStages> keys_;
  Pipe<Config::kStages> queries_;
  Entry entries_[Config::kStages][kStepPairs];
  Run runs_[Config::kKeyStages];
  uint16_t hidden_[Config::kKeyStages][Config::kKeyTile / 16];
  int32_t first_step_, steps_;
};

}  // namespace heedful::cuda::hopper::query_lists
