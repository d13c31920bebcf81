// The walk over a list of single tokens, for a work tile that is 64 heads of one query.
//
// TMA would take nine copies for each row of a latent, so two producer warps gather the rows with cp.async.
// They take the steps in turn, so that one looks its list up while the other copies. Readers must call
// fence_shared_for_async() after their wait.
#pragma once

#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/schedule/work_queue.cuh"
#include "cuda/kernels/scores/list_bits.cuh"

namespace heedful::cuda::hopper {

template <class Config, class Tiles, class Control>
class KeyGatherer {
 public:
  static_assert(Config::kKeyTile == 32);

  HEEDFUL_DEVICE KeyGatherer(const Problem& problem, Tiles& tiles, Control& control, int which)
      : problem_(problem), tiles_(tiles), control_(control), which_(which) {}

  HEEDFUL_DEVICE void take(const WorkTile& work, int32_t query, int32_t lookahead) {
    const int32_t all = greater(ceil_div(problem_.index_count, Config::kKeyTile), 1);
    const Range own = even_part(all, work.part, work.parts);
    const int32_t steps = greater(own.size(), 1);
    for (int32_t step = 0; step < steps; ++step, use_.advance()) {
      if (which_ == 0 && step == greater(steps - lookahead, 0)) control_.queue.want_next();
      if (use_ % 2 != which_) continue;
      const int32_t entry = (own.begin + step) * Config::kKeyTile + lane();
      const int32_t key = step < own.size() ? listed_key(work, query, entry) : -1;
      const uint64_t row = address_of(problem_.k, work, key);
      const Step described(ballot(key >= 0), step + 1 == steps ? kLastStep : 0);
      Mbarrier& filled = control_.keys.acquire(use_);
      if (lane() == 0) {
        control_.steps[use_.stage()] = described;
        mbarrier_arrive(filled);
      }
      copy_rows(tiles_.k[use_.stage()], row, filled);
      if constexpr (!Config::kValuesInKeys) {
        const uint64_t values = address_of(problem_.v, work, key);
        copy_rows(tiles_.v[use_.stage()], values, control_.values.acquire(use_));
      }
    }
  }

 private:
  // -1 if the entry names no key that the query sees.
  HEEDFUL_DEVICE int32_t listed_key(const WorkTile& work, int32_t query, int32_t entry) const {
    if (entry >= problem_.index_count) return -1;
    const Sequence& s = work.sequence;
    const int64_t key = first_listed_key(problem_, first_entry(problem_, s, work.head, query), entry);
    const Range seen = s.keys_seen_by({query, query + 1});
    return key >= seen.begin && key < seen.end ? static_cast<int32_t>(key) : -1;
  }

  // 0 for no key.
  HEEDFUL_DEVICE uint64_t address_of(const View& view, const WorkTile& work, int32_t key) const {
    if (key < 0) return 0;
    const Sequence& s = work.sequence;
    if constexpr (Config::kPageRows == 0)
      return reinterpret_cast<uint64_t>(view.at<uint16_t>(s.batch, work.kv_head, s.kv_first_row + key));
    const int64_t page = pool_page(problem_, s.batch, key / problem_.page_size);
    return reinterpret_cast<uint64_t>(view.at<uint16_t>({0, page}, work.kv_head, key % problem_.page_size));
  }

  // Eight lanes copy a row's part of a panel. Lane n holds row n's address.
  template <class T>
  HEEDFUL_DEVICE void copy_rows(T& tile, uint64_t of_lane, Mbarrier& filled) const {
    const int column = lane() % 8 * 8;
    // A shuffle waits behind the products' reads of shared memory, so several are under way at once.
    constexpr int kAtOnce = 4;
    HEEDFUL_NO_UNROLL
    for (int first = lane() / 8; first < Config::kKeyTile; first += 4 * kAtOnce) {
      uint64_t addresses[kAtOnce];
      HEEDFUL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) addresses[n] = shuffle(of_lane, first + 4 * n);
      HEEDFUL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const auto* from =
            addresses[n] != 0 ? reinterpret_cast<const uint16_t*>(addresses[n]) : problem_.k.at<uint16_t>({});
        const uint32_t to = tile.address(first + 4 * n, column);
        HEEDFUL_UNROLL
        for (int panel = 0; panel < T::kPanels; ++panel)
          copy_async_if(to + T::offset(0, panel * kPanelColumns), from + panel * kPanelColumns + column,
                        addresses[n] != 0);
      }
    }
    mbarrier_arrive_after_copies(filled);
  }

  const Problem& problem_;
  Tiles& tiles_;
  Control& control_;
  const uint32_t which_;
  Cursor<Config::kStages> use_;
};

}  // namespace heedful::cuda::hopper
