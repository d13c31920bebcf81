// Builds TileLists, a warp for each list, from the TileMap and from kv_indices.
#pragma once

#include "cuda/kernels/scores/functions.cuh"
#include "cuda/kernels/sparse/cell_scan.cuh"
#include "cuda/kernels/sparse/tile_lists.h"

namespace heedful::cuda {

template <class Config>
struct ListKernel : CellScan {
  using Params = ListParams;
  static constexpr int kWarps = kThreads / 32;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return Tiling::of<Config>(Config::kByKeys); }

  // A sequence and a slice of the heads.
  struct Plane {
    Sequence sequence;
    int32_t head;
    uint32_t* links;
  };

  static HEEDFUL_DEVICE Plane plane_at(const Params& params, int64_t index) {
    const int64_t slice = index % params.slices;
    return {sequence_of(params.problem, params.problem.batch_index(index / params.slices)),
            static_cast<int32_t>(slice * params.sides[0].lists.heads_per_slice),
            params.links + index * params.links_per_plane()};
  }

  static HEEDFUL_DEVICE Range block_within(int64_t block, int32_t size, Range used) {
    if (block < 0 || block >= used.end) return {};
    return {static_cast<int32_t>(clamped<int64_t>(block * size, used.begin, used.end)),
            static_cast<int32_t>(lesser<int64_t>((block + 1) * size, used.end))};
  }

  // The scores that entry n of a block of queries names.
  static HEEDFUL_DEVICE TileHalf named(const Problem& problem, const Plane& plane, int32_t block, int32_t n) {
    const Sequence& s = plane.sequence;
    const View& lists = problem.kv_indices;
    const int64_t entry = lists.integer(lists.offset(s.batch, lists.slice(plane.head), block, n));
    return {block_within(block, problem.index_rows, {0, s.q_length}),
            block_within(entry, problem.index_keys, {s.kv_start, s.kv_length})};
  }

  static HEEDFUL_DEVICE uint32_t* chains_of(const Params& params, const Plane& plane, int32_t key_tile) {
    const Sequence& s = plane.sequence;
    return params.chain_heads +
           params.sides[1].lists.index(s.batch, s.kv_first_row, plane.head, key_tile) * kChains;
  }
};

template <class Config>
struct ChainEntries : ListKernel<Config> {
  using Base = ListKernel<Config>;

  static HEEDFUL_DEVICE void run(const ListParams& params) {
    Base::follow_previous_kernel();
    const Problem& problem = params.problem;
    const CellCounts counts{1, 1, params.sequences * params.slices, params.query_blocks, problem.index_count};
    Base::template for_each_cell<1>(counts, [&](BatchIndex, int64_t index, int32_t block, int32_t n) {
      const auto plane = Base::plane_at(params, index);
      if (block >= ceil_div(plane.sequence.q_length, problem.index_rows)) return;
      const Range tiles =
          Base::tiling().key_tiles_with(plane.sequence, Base::named(problem, plane, block, n).keys);
      uint32_t link = (static_cast<uint32_t>(block) * problem.index_count + n) * params.links_per_entry;
      for (int32_t tile = tiles.begin; tile < tiles.end; ++tile, ++link)
        plane.links[link] = atomic_exchange(Base::chains_of(params, plane, tile) + block % kChains, link + 1);
    });
  }
};

template <class Config>
struct ListTiles : ListKernel<Config> {
  using Base = ListKernel<Config>;
  using Base::tiling;
  using typename Base::Plane;

  // For each tile of a window: how many scores of each half the entries name, in 16 bits each.
  using Areas = uint32_t[kListWindow];

  template <bool kOfKeys>
  class Builder {
   public:
    HEEDFUL_DEVICE Builder(const ListParams& params, const Plane& plane, int32_t tile)
        : params_(params),
          plane_(plane),
          tile_(tile),
          own_(kOfKeys ? tiling().keys(plane.sequence, tile) : tiling().queries(plane.sequence, tile)) {}

    HEEDFUL_DEVICE void run() {
      const Sequence& s = plane_.sequence;
      const ListParams::OfSide& side = params_.sides[kOfKeys ? 1 : 0];
      const int64_t index =
          side.lists.index(s.batch, kOfKeys ? s.kv_first_row : s.q_first_row, plane_.head, tile_);
      const Range candidates = tiles_with(kOfKeys ? params_.map.template queries_seeing<Config>(s, own_)
                                                  : params_.map.template keys_seen_by<Config>(s, own_));
      list_ = {index * side.capacity, 0, static_cast<int32_t>(index * slots())};
      if constexpr (Config::kLists) {
        if (!kOfKeys || reserve(side)) take_named(candidates);
      } else {
        for (int32_t first = candidates.begin; first < candidates.end; first += 32)
          append(first + lane(), first + lane() < candidates.end, 0);
      }
      if (!kOfKeys && side.capacity == 0) list_.first = span_.size() == list_.count ? span_.begin : -1;
      if (lane() == 0) side.lists.lists[index] = list_;
    }

   private:
    HEEDFUL_DEVICE int32_t slots() const {
      return kOfKeys == Config::kByKeys ? params_.bits.slots_per_list : 0;
    }

    HEEDFUL_DEVICE Range tiles_with(Range others) const {
      return kOfKeys ? tiling().query_tiles_with(others) : tiling().key_tiles_with(plane_.sequence, others);
    }

    HEEDFUL_DEVICE TileHalf scores_with(int32_t other) const {
      const Sequence& s = plane_.sequence;
      return kOfKeys ? TileHalf{tiling().queries(s, other), own_} : TileHalf{own_, tiling().keys(s, other)};
    }

    // Calls visit(scores) in some lane for each entry that touches this tile.
    template <class Visit>
    HEEDFUL_DEVICE void for_each_entry(Visit visit) const {
      const Problem& problem = params_.problem;
      const int32_t count = problem.index_count;
      if constexpr (kOfKeys) {
        // Only the chains of overlapping sequences can fail to end.
        int64_t left = params_.links_per_plane();
        for (uint32_t link = Base::chains_of(params_, plane_, tile_)[lane()];
             link - 1 < params_.links_per_plane() && left-- > 0; link = plane_.links[link - 1]) {
          const uint32_t entry = (link - 1) / params_.links_per_entry;
          visit(Base::named(problem, plane_, entry / count, entry % count));
        }
      } else {
        for (int32_t block = own_.begin / problem.index_rows; block <= (own_.end - 1) / problem.index_rows;
             ++block) {
          for (int32_t n = lane(); n < count; n += 32) visit(Base::named(problem, plane_, block, n));
        }
      }
    }

    // Any key tile may be named by every query, so these lists share their room.
    HEEDFUL_DEVICE bool reserve(const ListParams::OfSide& side) {
      uint64_t most = 0;
      for_each_entry([&](TileHalf scores) { most += tiles_with(scores.queries).size(); });
      for (int mask = 1; mask < 32; mask *= 2) most += shuffle_xor(most, mask);
      const uint64_t first = shuffle(lane() == 0 ? atomic_add(params_.meetings_taken, most) : 0, 0);
      list_.first = static_cast<int64_t>(first);
      return first + most <= static_cast<uint64_t>(side.capacity);
    }

    HEEDFUL_DEVICE void take_named(Range candidates) {
      Areas& areas = shared_memory<Areas[Base::kWarps]>()[thread_index() / 32];
      for (int32_t first = candidates.begin; first < candidates.end; first += kListWindow) {
        const Range window{first, first + lesser(kListWindow, candidates.end - first)};
        uint32_t touched = 0;  // a bit for each 32 tiles
        for_each_entry([&](TileHalf scores) {
          const Range tiles = common_part(tiles_with(kOfKeys ? scores.queries : scores.keys), window);
          for (int32_t other = tiles.begin; other < tiles.end; ++other) {
            atomic_add(&areas[other - first], area_in(scores, other, 0) | area_in(scores, other, 1) << 16);
            touched |= 1U << (other - first) / 32;
          }
        });
        sync_warp();
        for (touched = Base::or_over_warp(touched); touched != 0; touched &= touched - 1) {
          const int place = 32 * lowest_bit(touched) + lane();
          append(first + place, areas[place] != 0, areas[place]);
          areas[place] = 0;
        }
        sync_warp();
      }
    }

    HEEDFUL_DEVICE uint32_t area_in(TileHalf scores, int32_t other, int which) const {
      const TileHalf whole = scores_with(other);
      const TileHalf half = tiling().half_of(whole.queries, whole.keys, which);
      return common_part(scores.queries, half.queries).size() * common_part(scores.keys, half.keys).size();
    }

    // For the whole warp, with a tile in each lane.
    HEEDFUL_DEVICE void append(int32_t other, bool exists, uint32_t areas) {
      Meeting meeting(other, 0, 0);
      if (exists) {
        const TileHalf whole = scores_with(other);
        meeting =
            Meeting::of<Config>(params_.map, tiling(), plane_.sequence, plane_.head, whole.queries,
                                whole.keys, other, [&](int which, TileHalf half) {
                                  if constexpr (!Config::kLists) return kSomeVisible;
                                  const auto area = static_cast<int32_t>(areas >> 16 * which & 0xffff);
                                  return (area > 0 ? kSomeVisible : 0) |
                                         (area != half.queries.size() * half.keys.size() ? kSomeHidden : 0);
                                });
      }
      const uint32_t earlier = (1U << lane()) - 1;
      const uint32_t partial = ballot(meeting.is_partial());
      const int32_t slot = partial_ + count_bits(partial & earlier);
      if (meeting.is_partial() && slot < slots()) meeting.set_slot(slot);
      partial_ += count_bits(partial);

      const uint32_t kept = ballot(meeting.visible());
      const ListParams::OfSide& side = params_.sides[kOfKeys ? 1 : 0];
      if (meeting.visible() && side.capacity > 0)
        side.lists.meetings[list_.first + list_.count + count_bits(kept & earlier)] = meeting;
      if (!kOfKeys && Config::kByKeys && kept != 0) {
        if (list_.count == 0) span_.begin = shuffle(other, lowest_bit(kept));
        span_.end = shuffle(other, highest_bit(kept)) + 1;
      }
      list_.count += count_bits(kept);
    }

    const ListParams& params_;
    const Plane& plane_;
    const int32_t tile_;
    const Range own_;
    TileList list_{};
    Range span_;           // of its tiles
    int32_t partial_ = 0;  // meetings so far
  };

  static HEEDFUL_DEVICE bool runs_backwards(const Side& side, BatchIndex batch) {
    const View& offsets = side.offsets;
    return offsets.given() &&
           offsets.integer(offsets.offset(batch) + offsets.inner) < offsets.integer(offsets.offset(batch));
  }

  static HEEDFUL_DEVICE void run(const ListParams& params) {
    if constexpr (Config::kLists) {
      Areas& areas = shared_memory<Areas[Base::kWarps]>()[thread_index() / 32];
      for (int n = lane(); n < kListWindow; n += 32) areas[n] = 0;
      sync_warp();
    }
    Base::follow_previous_kernel();
    if (block_index() == 0 && thread_index() == 0) *params.findings = {};
    const int32_t of_queries = params.sides[0].warps;
    const int32_t of_keys = params.sides[1].warps;
    const CellCounts counts{1, 1, params.sequences * params.slices, 1, of_queries + of_keys};
    Base::template for_each_cell<32>(counts, [&](BatchIndex, int64_t index, int32_t, int32_t warp) {
      const Plane plane = Base::plane_at(params, index);
      const Sequence& s = plane.sequence;
      if (runs_backwards(params.problem.queries, s.batch) || runs_backwards(params.problem.keys, s.batch))
        *params.sides[0].lists.overlapping = 1;
      if (warp < of_queries) {
        for (int32_t tile = warp; tile < tiling().query_tiles(s); tile += of_queries)
          Builder<false>(params, plane, tile).run();
      } else if constexpr (Config::kByKeys) {
        for (int32_t tile = warp - of_queries; tile < tiling().key_tiles(s); tile += of_keys)
          Builder<true>(params, plane, tile).run();
      }
    });
  }
};

}  // namespace heedful::cuda
