// The shared memory of the backward kernel for short sequences, and the four warps that fill it. Each loads
// one run of every step, so a step may hold several heads of a group.
#pragma once

#include "cuda/kernels/hopper/short_params.h"
#include "cuda/kernels/hopper/store_lines.cuh"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/schedule/pipe.cuh"

namespace heedful::cuda::hopper {

struct alignas(16) ShortUnit {
  Sequence sequence;
  int32_t first_head;  // negative after the last unit
  int32_t part;
  int64_t q, d_out, lse, d_q, k, v, d_k, d_v;  // where it begins in these
};

// Whether the run from `query` sees a key from `key` on. All lanes ask together.
HEEDFUL_DEVICE bool sees_keys_from(const Sequence& s, int32_t query, int32_t key) {
  const Range keys = s.keys_seen_by({query, query + kRunRows});
  return any_lane(!keys.empty() && keys.end > key);
}

struct ShortStep {
  static constexpr uint32_t kFirst = 1;  // of its key tile
  static constexpr uint32_t kLast = 2;
  static constexpr uint32_t kEnd = 4;        // no step, and none follows
  static constexpr uint32_t kLaterKeys = 8;  // not the sequence's first key tile
  static constexpr uint32_t kHasRun = 16;    // and a bit for each further warp

  struct alignas(8) Run {
    int32_t head;  // within the group
    int32_t first_query;
    float lse[kRunRows], d_lse[kRunRows];
  };

  ShortUnit unit;
  uint32_t flags;
  int32_t first_key;
  Run runs[kStepRuns];
};

template <class Config>
struct ShortShared {
  static constexpr int kConsumers = Config::kScoreGroups + Config::kSumGroups;

  Tile<Config::kKeyTile, Config::kHeadDim> k[Config::kKeyStages];
  Tile<Config::kKeyTile, Config::kValueDim> v[Config::kKeyStages];
  Tile<kStepRows, Config::kHeadDim> q[Config::kStages];
  Tile<kStepRows, Config::kValueDim> d_out[Config::kStages];
  Tile<kStepRows, Config::kKeyTile> weights[Config::kScoreGroups], score_gradients[Config::kScoreGroups];
  LineStaging staging[kConsumers][4];
  ShortStep steps[Config::kStages];
  ShortUnit units[32];
  Pipe<Config::kKeyStages> keys;
  Pipe<Config::kStages> queries;
  Pipe<Config::kScoreGroups> scores;

  HEEDFUL_DEVICE void init() {
    keys.init(Config::kScoreGroups * kWarpgroup, 2);
    queries.init(kConsumers * kWarpgroup, kWarpgroup + kStepRuns);
    scores.init(Config::kSumGroups * kWarpgroup, kWarpgroup);
  }
};

template <class Config>
class ShortProducer {
 public:
  HEEDFUL_DEVICE ShortProducer(const ShortParams& params, ShortShared<Config>& shared, int warp)
      : params_(params), shared_(shared), warp_(warp) {}

  // Blocks take the units in turn. Drawing them from a counter is slower even where their lengths differ.
  HEEDFUL_DEVICE void run() {
    for (uint32_t taken = 0;; taken += 32) {
      if (warp_ == 0) find_unit((taken + lane()) * block_count() + block_index(), shared_.units[lane()]);
      barrier_sync(kBarrier, kWarpgroup);
      HEEDFUL_NO_UNROLL
      for (const ShortUnit& unit : shared_.units) {
        if (any_lane(unit.first_head < 0)) return end();
        int32_t first_key = unit.sequence.kv_start;
        do {
          load_key_tile(unit, first_key);
          first_key += Config::kKeyTile;
        } while (Config::kManyKeyTiles && any_lane(first_key < unit.sequence.kv_length));
      }
      barrier_sync(kBarrier, kWarpgroup);
    }
  }

 private:
  static constexpr int kBarrier = 1;

  HEEDFUL_DEVICE void find_unit(uint32_t index, ShortUnit& unit) const {
    const Problem& problem = params_.problem;
    const Gradients& gradients = params_.gradients;
    unit.first_head = -1;
    if (index >= params_.units) return;
    const auto peel = [&](int64_t count) {
      const auto rest = static_cast<int32_t>(index % static_cast<uint32_t>(count));
      index /= static_cast<uint32_t>(count);
      return rest;
    };
    const int32_t kv_head = peel(problem.kv_heads);
    unit.first_head = kv_head * params_.group;
    unit.part = peel(params_.parts);
    const int32_t inner = peel(problem.inner_batch);
    const Sequence& s = unit.sequence = sequence_of(problem, {index, inner});
    const auto of_queries = [&](const View& view) {
      return view.offset(s.batch, unit.first_head, s.q_first_row);
    };
    const auto of_keys = [&](const View& view) { return view.offset(s.batch, kv_head, s.kv_first_row); };
    unit.q = of_queries(problem.q);
    unit.d_out = of_queries(gradients.d_out);
    unit.lse = of_queries(params_.results.lse);
    unit.d_q = of_queries(gradients.d_q);
    unit.k = of_keys(problem.k);
    unit.v = of_keys(problem.v);
    unit.d_k = of_keys(gradients.d_k) + unit.part * params_.d_k_part;
    unit.d_v = of_keys(gradients.d_v) + unit.part * params_.d_v_part;
  }

  // The first key tile meets all queries, so that those without a key get their zeros.
  HEEDFUL_DEVICE void load_key_tile(const ShortUnit& unit, int32_t first_key) {
    const Sequence& s = unit.sequence;
    const bool later = Config::kManyKeyTiles && any_lane(first_key != s.kv_start);
    const Range queries =
        later ? s.queries_seeing({first_key, first_key + Config::kKeyTile}) : Range{0, s.q_length};
    const int32_t first_query = later ? uniform(queries.begin) / kRunRows * kRunRows : 0;
    const int32_t runs_of_head = uniform(queries.empty() ? 0 : ceil_div(queries.end - first_query, kRunRows));
    int32_t left = runs_of_head * params_.group;
    int32_t head = 0;
    int32_t run = 0;
    if (params_.parts > 1 && left > 0) {
      const int32_t of_part = round_up(ceil_div(left, params_.parts), kStepRuns);
      const int32_t skipped = uniform(unit.part) * of_part;
      left = clamped(left - skipped, 0, of_part);
      head = skipped / runs_of_head;
      run = skipped % runs_of_head;
    }
    if constexpr (Config::kKeyStages == 1) keys_and_values<true>(unit, first_key);

    const int place = (warp_ - first_warp_) & (kStepRuns - 1);
    run += place;
    bool first = true;
    do {
      const int count = lesser(left, kStepRuns);
      left -= count;
      Mbarrier& filled = shared_.queries.acquire(query_use_);
      if (place == kStepRuns - 1) {
        const uint32_t warps = ((1U << count) - 1) * 0x11 << first_warp_ >> kStepRuns & 15;
        describe(unit, first_key,
                 (first ? ShortStep::kFirst : 0) | (left == 0 ? ShortStep::kLast : 0) |
                     (later ? ShortStep::kLaterKeys : 0) | warps * ShortStep::kHasRun);
      }
      if (place < count) {
        HEEDFUL_NO_UNROLL
        for (; run >= runs_of_head; run -= runs_of_head) ++head;
        load_run(unit, head, first_query + run * kRunRows, filled);
        if (Config::kManyKeyTiles && !later) prefetch_out(unit, head, first_query + run * kRunRows);
      } else if (elect_one()) {
        mbarrier_arrive(filled);
      }
      mbarrier_arrive_after_copies(filled);
      query_use_.advance();
      if (first) keys_and_values<false>(unit, first_key);
      first = false;
      run += kStepRuns;
      first_warp_ = (first_warp_ + count) & (kStepRuns - 1);
    } while (left > 0);
  }

  HEEDFUL_DEVICE void describe(const ShortUnit& unit, int32_t first_key, uint32_t flags) {
    ShortStep& step = shared_.steps[query_use_.stage()];
    if (lane() < static_cast<int>(sizeof(ShortUnit) / sizeof(Words4)))
      reinterpret_cast<Words4*>(&step.unit)[lane()] = reinterpret_cast<const Words4*>(&unit)[lane()];
    if (lane() == 0) {
      step.flags = flags;
      step.first_key = first_key;
    }
    sync_warp();
  }

  HEEDFUL_DEVICE void load_run(const ShortUnit& unit, int32_t head, int32_t query, Mbarrier& filled) {
    const uint32_t stage = query_use_.stage();
    ShortStep::Run& run = shared_.steps[stage].runs[warp_];
    const int rows = lesser(unit.sequence.q_length - query, kRunRows);
    if (elect_one()) {
      run.head = head;
      run.first_query = query;
      mbarrier_arrive_expecting(filled, (sizeof(shared_.q[0]) + sizeof(shared_.d_out[0])) / kStepRuns);
      const auto load = [&](auto& tile, const TensorMap& map, const View& view, int64_t first) {
        tile.load(map, Rows::at(first + view.offset({}, head, query), view.row, rows, kRunRows), filled,
                  Eviction::kNormal, 0, warp_ * kRunRows);
      };
      load(shared_.q[stage], params_.q, params_.problem.q, unit.q);
      load(shared_.d_out[stage], params_.d_out, params_.gradients.d_out, unit.d_out);
    }
    if (lane() >= rows) return;
    const View& lse = params_.results.lse;
    copy_async<4>(shared_address(run.lse + lane()), lse.at<float>({}, head, query + lane()) + unit.lse, 4);
    if constexpr (Config::kLseGradient) {
      const Sequence& s = unit.sequence;
      copy_async<4>(
          shared_address(run.d_lse + lane()),
          params_.gradients.d_lse.at<float>(s.batch, unit.first_head + head, s.q_first_row + query + lane()),
          4);
    }
  }

  // For the deltas of a run that may have keys in a later tile.
  HEEDFUL_DEVICE void prefetch_out(const ShortUnit& unit, int32_t head, int32_t query) const {
    const Sequence& s = unit.sequence;
    if (Config::kOutType == DType::kFloat32 || !sees_keys_from(s, query, s.kv_start + Config::kKeyTile))
      return;
    const View& out = params_.results.out;
    const Rows rows = Rows::at(out.offset(s.batch, unit.first_head + head, s.q_first_row + query), out.row,
                               lesser(s.q_length - query, kRunRows), kRunRows);
    if (elect_one()) Tile<kRunRows, Config::kValueDim>::prefetch(params_.out, rows);
  }

  template <bool kOnlyToL2>
  HEEDFUL_DEVICE void keys_and_values(const ShortUnit& unit, int32_t first_key) {
    const auto load = [&](auto& tile, const TensorMap& map, const View& view, int64_t first) {
      const Rows rows = tile.rows_of(
          view, first, {first_key, lesser(first_key + Config::kKeyTile, unit.sequence.kv_length)});
      if constexpr (kOnlyToL2) {
        if (elect_one()) tile.prefetch(map, rows);
      } else {
        Mbarrier& filled = shared_.keys.acquire(key_use_);
        if (elect_one()) {
          mbarrier_arrive_expecting(filled, sizeof(tile));
          tile.load(map, rows, filled);
        }
        key_use_.advance();
      }
    };
    // The last two warps share their schedulers with the sum warps that have the fewest keys.
    if (warp_ == 2) load(shared_.k[key_use_.stage()], params_.k, params_.problem.k, unit.k);
    if (warp_ == 3) load(shared_.v[key_use_.stage()], params_.v, params_.problem.v, unit.v);
  }

  HEEDFUL_DEVICE void end() {
    Mbarrier& filled = shared_.queries.acquire(query_use_);
    if (warp_ == 0 && lane() == 0) shared_.steps[query_use_.stage()].flags = ShortStep::kEnd;
    if (lane() == 0) mbarrier_arrive(filled);
    mbarrier_arrive(filled);
  }

  const ShortParams& params_;
  ShortShared<Config>& shared_;
  const int warp_;
  int first_warp_ = 0;  // takes the next run, so that steps with few runs spread over the schedulers
  Cursor<Config::kStages> query_use_;
  Cursor<Config::kKeyStages> key_use_;
};

}  // namespace heedful::cuda::hopper
