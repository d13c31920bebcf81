// For kernels in which q, k, d_out and v all change with each tile of scores, and so stream in small pieces.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/schedule/pipe.cuh"

namespace heedful::cuda::hopper {

// 64 columns of q and k, or of d_out and v.
template <class Config>
struct Panels {
  Tile<Config::kQueryTile, kPanelColumns> queries;
  Tile<Config::kKeyTile, kPanelColumns> keys;
};

// The used rows of a tile of scores.
struct ScoreTile {
  const Sequence& sequence;
  int32_t head, kv_head;
  Range queries, keys;
};

// For a whole producer warp.
template <class Config>
class PanelProducer {
 public:
  HEEDFUL_DEVICE PanelProducer(Panels<Config> (&stages)[Config::kStages], Pipe<Config::kStages>& pipe)
      : stages_(stages), pipe_(pipe) {}

  template <class Params>
  HEEDFUL_DEVICE void load_for_scores(const Params& params, const ScoreTile& tile) {
    load(tile, params.q, params.problem.q, params.k, params.problem.k, Config::kHeadDim);
  }
  template <class Params>
  HEEDFUL_DEVICE void load_for_gradients(const Params& params, const ScoreTile& tile) {
    load(tile, params.d_out, params.gradients.d_out, params.v, params.problem.v, Config::kValueDim);
  }

 private:
  HEEDFUL_DEVICE void load(const ScoreTile& tile, const TensorMap& query_map, const View& query_view,
                           const TensorMap& key_map, const View& key_view, int columns) {
    const Sequence& s = tile.sequence;
    const Rows queries = decltype(Panels<Config>::queries)::rows_of(
        query_view, query_view.offset(s.batch, tile.head, s.q_first_row), tile.queries);
    const Rows keys = decltype(Panels<Config>::keys)::rows_of(
        key_view, key_view.offset(s.batch, tile.kv_head, s.kv_first_row), tile.keys);
    HEEDFUL_NO_UNROLL
    for (int column = 0; column < columns; column += kPanelColumns, use_.advance()) {
      Mbarrier& barrier = pipe_.acquire(use_);
      if (!elect_one()) continue;
      Panels<Config>& panels = stages_[use_.stage()];
      mbarrier_arrive_expecting(barrier, sizeof(panels));
      panels.queries.load(query_map, queries, barrier, Eviction::kNormal, column);
      panels.keys.load(key_map, keys, barrier, Eviction::kNormal, column);
    }
  }

  Panels<Config> (&stages_)[Config::kStages];
  Pipe<Config::kStages>& pipe_;
  Cursor<Config::kStages> use_;
};

// Descriptions of work, from a producer warp to the consumers.
template <class Entry, int kDepth>
struct Descriptions {
  Entry entries[kDepth];
  Pipe<kDepth> pipe;

  // For the whole warp, of which lane `owner` calls fill(entry).
  template <class Fill>
  HEEDFUL_DEVICE const Entry& send(Cursor<kDepth>& use, int owner, Fill fill) {
    Mbarrier& barrier = pipe.acquire(use);
    Entry& entry = entries[use.stage()];
    if (lane() == owner) {
      fill(entry);
      mbarrier_arrive(barrier);
    }
    sync_warp();
    use.advance();
    return entry;
  }

  HEEDFUL_DEVICE const Entry& wait(Cursor<kDepth> use) {
    pipe.wait(use);
    return entries[use.stage()];
  }
};

}  // namespace heedful::cuda::hopper
