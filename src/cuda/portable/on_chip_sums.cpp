#include "cuda/portable/on_chip_sums.h"

#include <algorithm>
#include <bit>

#include "core/function.h"

namespace heedful::cuda::portable {
namespace {

// A block has one sequence and one head, so only some of a tensor's indices vary within it.
struct Reach {
  int64_t stride = 1;
  int64_t span = 1;
  double additions = 0;  // by a block, at most
};

Reach reach_of(const Problem& problem, const Captured& captured, int tensor, const Tiling& tiling) {
  const Function& function = *problem.modifiers.score_mod;
  const int rank = function.signature.tensors[tensor].rank;
  std::vector<int32_t> first;
  Range varying{rank, 0};
  Reach reach;
  for (const Partial& partial : function.partials) {
    if (partial.tensor != tensor) continue;
    const std::vector<int32_t> positions = function.positions_of(partial);
    if (first.empty()) first = positions;
    for (int axis = 0; axis < rank; ++axis) {
      const bool varies = (function.nodes[positions[axis]].depends & (kOnQuery | kOnKey | kOnScore)) != 0;
      if (varies || positions[axis] != first[axis])
        varying = {lesser(varying.begin, axis), greater(varying.end, axis + 1)};
    }
    const Node& node = function.nodes[partial.element];
    const double of_key = node.is_mixed() ? tiling.own_rows() : tiling.row_warps;
    const bool by_keys = node.is_mixed() || (node.depends & kOnKey) != 0;
    reach.additions += by_keys ? of_key * greater(problem.keys.typical, 1) : tiling.threads();
  }
  const int32_t* sizes = captured.sizes;
  for (int n = 0; n < tensor; ++n) sizes += function.signature.tensors[n].rank;
  for (int axis = varying.begin; axis < rank; ++axis)
    (axis < varying.end ? reach.span : reach.stride) *= sizes[axis];
  return reach;
}

}  // namespace

int place_on_chip(CapturedParams& params, const Captured& captured, int wanted, const Tiling& tiling,
                  int room) {
  constexpr int kMostBytes = 32 * 1024;  // more would keep other blocks off the multiprocessor
  constexpr double kLeastAdditions = 8;  // for each slot, which must be cleared and read again
  constexpr uint64_t kLeastCopies = 4;   // with fewer, lanes that meet wait longer than for global memory
  const int slot_bytes = params.problem.deterministic ? sizeof(int64_t) : sizeof(float);
  const int most = std::min(room, kMostBytes) / slot_bytes;
  int32_t& taken = params.on_chip_slots;
  for (auto left = static_cast<unsigned>(wanted); left != 0; left &= left - 1) {
    const int tensor = std::countr_zero(left);
    const auto [stride, span, additions] = reach_of(params.problem, captured, tensor, tiling);
    const auto fitting =
        static_cast<uint64_t>(std::min<double>(most - taken, additions / kLeastAdditions)) / span;
    if (fitting < kLeastCopies) continue;
    const uint64_t share = (most - taken) / std::popcount(left) / span;  // the other tensors may need theirs
    const auto copies = static_cast<int32_t>(
        std::bit_floor(std::min({fitting, std::max(share, kLeastCopies), uint64_t{32}})));
    params.captured_sums[tensor].on_chip = {Divisor(stride), Divisor(span), taken, copies};
    taken += static_cast<int32_t>(span) * copies;
  }
  return taken * slot_bytes;
}

}  // namespace heedful::cuda::portable
