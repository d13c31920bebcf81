// Fills the TileBits. A warp takes one fragment of some of a list's slots.
#pragma once

#include "cuda/kernels/scores/visibility.cuh"
#include "cuda/kernels/sparse/list_tiles.cuh"

namespace heedful::cuda {

template <class Config>
struct FindTileBits : ListKernel<Config> {
  using Base = ListKernel<Config>;
  using Base::tiling;
  static constexpr bool kByKeys = Config::kByKeys;
  static constexpr int kFragments = TileBits::fragments(tiling());
  static constexpr int kCount = TileBits::columns(tiling()) / 2;
  using Bits = VisibleBits<kCount>;
  static_assert(sizeof(Bits) == TileBits::thread_bytes(tiling()));

  static HEEDFUL_DEVICE void fill(const ListParams& params, const typename Base::Plane& plane, int32_t tile,
                                  int fragment, int32_t part) {
    const Sequence& s = plane.sequence;
    const TileLists& lists = params.sides[kByKeys ? 1 : 0].lists;
    const TileList list = lists.at(s.batch, kByKeys ? s.kv_first_row : s.q_first_row, plane.head, tile);
    const int32_t first_row =
        (kByKeys ? tiling().keys(s, tile) : tiling().queries(s, tile)).begin + kWarpRows * fragment;
    HEEDFUL_NO_UNROLL
    for (int32_t first = 0; first < list.count; first += 32) {
      const Meeting own =
          lane() < list.count - first ? lists.meetings[list.first + first + lane()] : Meeting(0, 0, 0);
      HEEDFUL_NO_UNROLL
      for (uint32_t left = ballot(own.slot() >= 0 && own.slot() % params.bit_parts == part); left != 0;
           left &= left - 1) {
        const int owner = lowest_bit(left);
        const int32_t other = shuffle(own.without_slot().tile(), owner);
        const uint32_t found = shuffle(own.half(tiling().has_halves() ? fragment / 4 : 0), owner);
        const Place<kByKeys> place{params.problem, s, plane.head,
                                   kByKeys ? tiling().queries(s, other).begin : first_row,
                                   kByKeys ? first_row : tiling().keys(s, other).begin};
        Visibility<kCount> visibility;
        if (found != 0) visibility.template find<Config>(place, (found & kSomeHidden) != 0);
        const uint32_t slot = list.first_slot + shuffle(own.slot(), owner);
        *params.bits.template at<Bits, kFragments>(slot, fragment, lane()) = visibility.bits();
      }
    }
  }

  static HEEDFUL_DEVICE void run(const ListParams& params) {
    Base::follow_previous_kernel();
    const int32_t at_once = params.sides[kByKeys ? 1 : 0].warps;
    const CellCounts counts{1, 1, params.sequences * params.slices, at_once, params.bit_parts * kFragments};
    Base::template for_each_cell<32>(counts, [&](BatchIndex, int64_t index, int32_t first, int32_t warp) {
      const auto plane = Base::plane_at(params, index);
      for (int32_t tile = first; tile < tiling().work_tiles(plane.sequence); tile += at_once)
        fill(params, plane, tile, warp % kFragments, warp / kFragments);
    });
  }
};

}  // namespace heedful::cuda
