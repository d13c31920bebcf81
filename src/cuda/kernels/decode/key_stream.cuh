// The keys of a work tile, a range or those that its list names, on their way through a ring of stages.
#pragma once

#include "cuda/kernels/decode/fp8_cache.cuh"
#include "cuda/kernels/decode/splits.cuh"

namespace heedful::cuda::decoding {

// The key at a position of the tile's list, seen or not; negative if there is none.
HEEDFUL_DEVICE int64_t listed_key(const Params& p, const TilePart& part, int32_t position) {
  const int32_t within = p.index_keys.peel(position);
  const int64_t first = first_listed_key(p.problem, part.list, lesser(position, p.problem.index_count - 1));
  return position < p.problem.index_count ? first + within : -1;
}

// A key that no query of the tile sees may be given as any other such, or as a negative one.
template <class Config>
HEEDFUL_DEVICE int32_t key_at(const Params& p, const TilePart& part, uint32_t position) {
  if constexpr (Config::kLists) {
    const int64_t key = listed_key(p, part, static_cast<int32_t>(position));
    return key >= part.keys.begin && key < part.keys.end ? static_cast<int32_t>(key) : -1;
  } else {
    return static_cast<int32_t>(position);
  }
}

// The rows of k or v by their positions in a list.
template <class Config, class Rows>
struct GatheredRows {
  static constexpr bool kHasGaps = true;

  const Params& p;
  const TilePart& part;
  Rows rows;

  HEEDFUL_DEVICE const char* row(int32_t first, int32_t more) const {
    const int32_t key = key_at<Config>(p, part, first + more);
    const char* const address = rows.row(greater(key, part.keys.begin), 0);
    return key >= 0 ? address : nullptr;
  }
};

// A block's warps and shared memory.
template <class Config>
struct Block {
  static constexpr DType kType = Config::kType;
  static constexpr bool kFp8 = is_fp8(Config::kCacheType);
  static constexpr Tiling kTiling{Config::kCacheType, Config::kHeadDim,  Config::kValueDim, Config::kSlices,
                                  Config::kRowWarps,  Config::kKeyWarps, Config::kStep,     Config::kStages,
                                  Config::kLatent,    Config::kBackward};
  static constexpr int kThreads = kTiling.threads();
  static constexpr int kRows = kTiling.rows();
  static constexpr int kRowOwners = kTiling.row_owners();
  static constexpr int kWarpKeys = Config::kStep / Config::kKeyWarps;
  static constexpr int kStageBytes = kTiling.stage_bytes();
  static constexpr int kValuesInStage = Config::kLatent ? 0 : kTiling.head_bytes(Config::kStep);
  static constexpr int kExchange = kTiling.exchange();

  using Keys = portable::Tile<Config::kCacheType, Config::kStep, Config::kHeadDim, Config::kSlices>;
  using Values = portable::Tile<Config::kCacheType, Config::kStep, Config::kValueDim, Config::kSlices>;
  using Scores = float[1][kWarpKeys / 2];

  struct State {
    Split<Config, kThreads> split;
    int32_t step_in_stage[kMostStages];
  };
  static_assert(sizeof(State) <= kStateBytes);

  int warp = thread_index() / 32;
  int slice = warp % Config::kSlices;
  int team = warp / Config::kSlices;
  int warp_row = team % Config::kRowWarps * 16;
  int key_warp = team / Config::kRowWarps;

  static HEEDFUL_DEVICE Keys keys(int stage) { return Keys(kStateBytes + stage * kStageBytes); }
  static HEEDFUL_DEVICE Values values(int stage) {
    return Values(kStateBytes + stage * kStageBytes + kValuesInStage);
  }

  HEEDFUL_DEVICE bool owns_rows() const { return kRowOwners == kThreads / 32 || any_lane(warp < kRowOwners); }
  HEEDFUL_DEVICE portable::SliceExchange<Config::kSlices> exchange() const {
    return {kExchange, team, slice};
  }

  // Null if the tile has no such row.
  static HEEDFUL_DEVICE const char* query_row(const Params& p, const TilePart& part, const View& view,
                                              int n) {
    const Row row = row_of(p, part.rows, part.head_set, n);
    const char* const address =
        portable::StridedRows<kType>(view, part.rows.batch, row.head, part.rows.q_first_row)
            .row(row.query, 0);
    return row.exists ? address : nullptr;
  }

  template <class Work>
  static HEEDFUL_DEVICE void for_each_tile(const Params& p, Work work) {
    auto& split = shared_memory<State>().split;
    split.find(p);
    HEEDFUL_NO_UNROLL
    while (const TilePart* part = split.next(p)) work(*part);
  }
};

template <class Config>
class KeyStream {
 public:
  // Starts the first copies.
  HEEDFUL_DEVICE KeyStream(const Params& p, const TilePart& part)
      : p_(p),
        part_(part),
        steps_(ceil_div(part.positions.size(), +kStep)),
        policy_(cache_policy(p.retention)),
        walk_(Coverage{p, part}) {
    HEEDFUL_NO_UNROLL
    for (int stage = 0; stage < kStages - 1; ++stage) load_next(stage);
  }

  // Calls compute(stage, first position) for each step that holds a key to see. One barrier a step shows a
  // stage to all warps, and frees the one before. Another ends it.
  template <class Compute>
  HEEDFUL_DEVICE void for_each(Compute compute) {
    HEEDFUL_NO_UNROLL
    for (int32_t n = 0; kSparse || n < steps_; ++n) {
      if constexpr (kStages == 1) {
        sync_block();
        load_next(0);
      }
      wait_for_copies<greater(kStages - 2, 0)>();
      sync_block();
      const int32_t step = kSparse ? step_in(n % kStages) : n;
      if (kSparse && step >= steps_) break;
      if constexpr (kStages > 1) load_next((n + kStages - 1) % kStages);
      compute(n % kStages, part_.positions.begin + step * kStep);
    }
    wait_for_copies<0>();
    sync_block();
  }

 private:
  using Shape = Block<Config>;
  static constexpr int kStep = Config::kStep;
  static constexpr int kStages = Config::kStages;
  static constexpr bool kSparse = Config::kLists || Config::kSkips;

  struct Coverage {
    const Params& p;
    const TilePart& part;

    HEEDFUL_DEVICE uint32_t operator()(int32_t step) const {
      const Range positions = rows_below(part.positions.begin + step * kStep, kStep, part.positions.end);
      if constexpr (Config::kLists) {
        HEEDFUL_NO_UNROLL
        for (int32_t position = positions.begin, run = 0; position < positions.end; position += run) {
          int32_t entry = position;
          run = lesser(p.problem.index_keys - p.index_keys.peel(entry), positions.end - position);
          const int64_t key = listed_key(p, part, position);
          if (greater<int64_t>(key, part.keys.begin) < lesser<int64_t>(key + run, part.keys.end))
            return kSomeVisible;
        }
      } else if constexpr (Config::kSkips) {
        HEEDFUL_NO_UNROLL
        for (int n = 0; n < p.mapped_heads; ++n) {
          const int64_t head = part.head_set * p.heads_per_set.value() + n;
          if (p.map.template coverage<Config>(part.sequence, head, part.rows.queries, positions) &
              kSomeVisible) {
            return kSomeVisible;
          }
        }
      }
      return 0;
    }
  };

  static HEEDFUL_DEVICE int32_t& step_in(int stage) {
    return shared_memory<typename Shape::State>().step_in_stage[stage];
  }

  struct Cache {
    static constexpr DType kType = Config::kCacheType;
    static constexpr bool kPaged = Config::kPaged;
  };

  HEEDFUL_DEVICE auto rows_of(const View& view) const {
    auto rows = portable::key_rows<Cache>(view, p_.problem, p_.page_size, part_.sequence, part_.kv_head);
    if constexpr (Config::kLists) {
      return GatheredRows<Config, decltype(rows)>{p_, part_, rows};
    } else {
      return rows;
    }
  }

  HEEDFUL_DEVICE void fill(int stage, int32_t first) const {
    const Range& used = Config::kLists ? part_.positions : part_.keys;
    const View& k = p_.problem.k;
    const View& v = p_.problem.v;
    if constexpr (Shape::kFp8) {
      // One look-up of a page serves both.
      using Source = Fp8Rows<Config, Shape::kThreads, decltype(rows_of(k))>;
      const Source keys(rows_of(k), k, first);
      const Source values(rows_of(v), v, first);
      keys.fill(Shape::keys(stage), used, policy_);
      if constexpr (!Config::kLatent) values.fill(Shape::values(stage), used, policy_);
    } else {
      Shape::keys(stage).template fill<Shape::kThreads>(rows_of(k), first, used, policy_);
      if constexpr (!Config::kLatent)
        Shape::values(stage).template fill<Shape::kThreads>(rows_of(v), first, used, policy_);
    }
  }

  HEEDFUL_DEVICE void load_next(int stage) {
    const int32_t step = walk_.next(steps_).index;
    if (kSparse && thread_index() == 0) step_in(stage) = step;
    if (step < steps_) fill(stage, part_.positions.begin + step * kStep);
    commit_copies();
  }

  const Params& p_;
  const TilePart& part_;
  int32_t steps_;
  uint64_t policy_;
  portable::VisibleSteps<kSparse, false, Coverage> walk_;
};

}  // namespace heedful::cuda::decoding
