// What a scheduler warp does for each work tile: it draws a tile index and decodes it. Each scheduler's
// next(work, n) fills in the block's nth work tile, whose `heads` are 0 if none is left.
#pragma once

#include "cuda/kernels/ptx/common.cuh"
#include "cuda/kernels/schedule/bins.h"
#include "cuda/kernels/schedule/split_kv.h"
#include "cuda/kernels/stream_places.h"

namespace heedful::cuda {

// Without a counter. The rotation keeps a block from always getting the same place in a period of the order.
HEEDFUL_DEVICE uint32_t dealt_tile_index(uint32_t n) {
  return n * block_count() + (block_index() + n) % block_count();
}

enum class Drawing : uint8_t {
  kInOrder,   // work tiles may wait for earlier ones
  kOwnFirst,  // they never do, so a block's first needs no draw
  kDealt,     // they are so short that a draw would take longer
};

template <Drawing kDrawing, bool kTakesPieces = false>
class BinScheduler {
 public:
  HEEDFUL_DEVICE BinScheduler(const Problem& problem, const Schedule& schedule, Tiling tiling)
      : problem_(problem), schedule_(schedule), tiling_(tiling) {}

  HEEDFUL_DEVICE void next(WorkTile& work, uint32_t n) const {
    if constexpr (kDrawing == Drawing::kDealt) {
      // One that stands for nothing is left with no queries.
      if (!decode(work, dealt_tile_index(n))) work.tile = work.sequence.q_length = 0;
    } else {
      bool own = kDrawing == Drawing::kOwnFirst && n == 0;
      while (!decode(work, own ? block_index() : draw())) own = false;
    }
  }

 private:
  HEEDFUL_DEVICE bool takes_pieces() const { return kTakesPieces && schedule_.tables.used(); }

  // The host's, with as many tile indices for each unit as the device has found.
  HEEDFUL_DEVICE Bin only_bin() const {
    Bin bin = schedule_.bin;
    if (kTakesPieces && schedule_.tables.data != nullptr) {
      const auto pieces = static_cast<int32_t>(schedule_.tables.findings->most_pieces);
      bin.set_tiles(takes_pieces() ? pieces : schedule_.key_tiles);
    }
    return bin;
  }

  HEEDFUL_DEVICE uint32_t draw() const {
    constexpr bool kOwnFirst = kDrawing == Drawing::kOwnFirst;
    if (kOwnFirst && schedule_.stream_place >= 0) {
      // Each block has one tile index without a draw, and draws one past the end. So there are as many draws
      // as work tiles, and the last leaves the counter at 0 for the next launch.
      static uint32_t counters[kStreamPlaces];
      return atomic_count(counters + schedule_.stream_place, only_bin().work_tiles() - 1) + block_count();
    }
    if (schedule_.next_tile_index == nullptr) return ~0U;
    return atomic_add(schedule_.next_tile_index, 1U) + (kOwnFirst ? block_count() : 0);
  }

  // False for an index that stands for nothing: a tile that only other sequences of its bin have.
  HEEDFUL_DEVICE bool decode(WorkTile& work, uint32_t index) const {
    work.heads = 0;
    Bin bin = only_bin();
    if (schedule_.planned != nullptr) {
      const uint32_t* ends = schedule_.planned->ends;
      int found = 0;
      HEEDFUL_UNROLL
      for (int step = kBinCount / 2; step > 0; step /= 2) found += ends[found + step - 1] <= index ? step : 0;
      bin = schedule_.planned->bins[found];
      index -= ends[found] - bin.work_tiles();
    }
    const PieceTables& tables = schedule_.tables;
    if (index >= bin.work_tiles()) return true;

    const bool in_tail = index >= bin.bulk.work_tiles;
    const Band band = in_tail ? bin.tail : bin.bulk;
    if (in_tail) index -= bin.bulk.work_tiles;
    // The short group comes first.
    const uint32_t short_group = band.units % band.group;
    const uint32_t units_before = index / bin.tiles;
    const bool in_short = units_before < short_group;
    const uint32_t first_unit = in_short ? 0 : units_before - (units_before - short_group) % band.group;
    const uint32_t units = in_short ? short_group : band.group;
    index -= first_unit * bin.tiles;
    const auto rank = static_cast<int32_t>(index / units);
    const uint32_t unit = first_unit + index % units;
    const uint32_t in_band = unit / band.query_parts * band.heads_per_unit;
    const uint32_t head = head_at(band.first_head + in_band, bin);
    work.part = static_cast<int16_t>(unit % band.query_parts);
    work.parts = static_cast<int16_t>(band.query_parts);

    const auto in_sequence = static_cast<int32_t>(head % schedule_.heads);
    work.head = in_sequence * tiling_.packed_heads;
    work.heads = band.heads_per_unit;
    work.kv_head = in_sequence / schedule_.group;
    schedule_.place(work, problem_, bin.first_sequence + head / schedule_.heads);
    if (takes_pieces()) {
      if (!take_piece(work, head, rank, in_tail && tiling_.by_keys)) return false;
    } else {
      // Under a causal mask the first keys and the last queries have the most steps.
      const int32_t tiles = tiling_.work_tiles(work.sequence);
      work.tile = tiling_.by_keys ? rank : tiles - 1 - rank;
      if (rank >= tiles) return false;
    }
    if (kTakesPieces && tiling_.by_keys && in_tail && tables.tail_cut > 0) {
      work.partial = tables.first_tail_slot + work.tile +
                     static_cast<int32_t>(in_band) / schedule_.group * schedule_.key_tiles;
    }
    return true;
  }

  // The head at this place in the bin's order, counted over its sequences.
  HEEDFUL_DEVICE uint32_t head_at(uint32_t place, const Bin& bin) const {
    if (!tiling_.by_keys || !schedule_.by_key_heads) return place;
    const Band& tail = bin.tail;
    const uint32_t sequences =
        (tail.first_head + tail.units / tail.query_parts * tail.heads_per_unit) / schedule_.heads;
    const uint32_t group = place / schedule_.group;
    return group % sequences * schedule_.heads + group / sequences * schedule_.group +
           place % schedule_.group;
  }

  // `head` counts over the sequences.
  HEEDFUL_DEVICE bool take_piece(WorkTile& work, uint32_t head, int32_t rank, bool may_be_cut) const {
    const PieceTables& tables = schedule_.tables;
    const uint32_t table = head / schedule_.heads * tables.sequence_step + work.head / tables.heads_per_table;
    const Piece piece = tables.data[int64_t{table} * tables.pieces + rank];
    // The units of a cut tail cut a piece further, but the first of them takes all of a short one.
    constexpr int32_t kFewestSteps = 12;
    const int32_t parts =
        may_be_cut && piece.parts == 1 ? clamped<int32_t>(piece.steps / kFewestSteps, 1, work.parts) : 1;
    if (may_be_cut && piece.steps < kFewestSteps) work.heads = schedule_.bin.bulk.heads_per_unit;
    if (piece.tile < 0 || (may_be_cut && (work.part >= parts || work.head % work.heads != 0))) return false;
    work.tile = piece.tile;
    work.part = static_cast<int16_t>(piece.part + work.part);
    work.parts = static_cast<int16_t>(piece.parts * parts);
    work.partial = static_cast<int32_t>(tiling_.by_keys ? head / schedule_.group : head) * tables.slots +
                   piece.slot + (tiling_.by_keys ? 0 : piece.part);
    return true;
  }

  const Problem& problem_;
  const Schedule& schedule_;
  const Tiling tiling_;
};

class SplitScheduler {
 public:
  HEEDFUL_DEVICE SplitScheduler(const SplitSchedule& schedule, Tiling tiling)
      : schedule_(schedule), tiling_(tiling) {}

  HEEDFUL_DEVICE void next(WorkTile& work, uint32_t n) const {
    work.heads = 0;
    const uint32_t units = schedule_.policy.units;
    if (schedule_.queues == nullptr) {
      const uint32_t index = dealt_tile_index(n);
      if (index >= schedule_.work_tiles) return;
      const SplitSequence& each = schedule_.each;
      const uint32_t of_sequence = each.tiles * each.splits * units;
      const uint32_t sequence = index / of_sequence;
      work.sequence = each.sequence;
      work.sequence.batch = {sequence / schedule_.inner_batch, sequence % schedule_.inner_batch};
      decode(work, each, index % of_sequence, static_cast<int32_t>(sequence) * each.tiles);
      return;
    }
    SplitQueues& queues = *schedule_.queues;
    int queue = block_index() < queues.compute_blocks ? 0 : 1;
    uint32_t index = atomic_add(&queues.next[queue], 1U);
    if (index >= queues.ends[queue]) {
      queue ^= 1;
      index = atomic_add(&queues.next[queue], 1U);
      if (index >= queues.ends[queue]) return;
    }
    const SplitSequence& s = schedule_.sequences[schedule_.slot_owners[index / units]];
    work.sequence = s.sequence;
    decode(work, s, index - s.first_slot * units, 0);
  }

 private:
  // A section of the units goes tile by tile, longest first. `tiles_before` are those that `s` does not
  // count.
  HEEDFUL_DEVICE void decode(WorkTile& work, const SplitSequence& s, uint32_t index,
                             int32_t tiles_before) const {
    const SplitPolicy& policy = schedule_.policy;
    const int32_t tiles = s.tiles;
    const int32_t splits = s.splits;
    const uint32_t of_unit = tiles * splits;
    const int32_t cached = policy.section_keys / greater(s.sequence.kv_length, 1);
    const uint32_t section = clamped<uint32_t>(
        greater<uint32_t>(lesser(cached, policy.units) * schedule_.group, policy.blocks / of_unit),
        schedule_.group, policy.units);
    const uint32_t first_unit = index / of_unit / section * section;
    const uint32_t units = lesser(section, policy.units - first_unit);
    index -= first_unit * of_unit;
    const auto unit = static_cast<int32_t>(first_unit + index % units);
    const auto rank = static_cast<int32_t>(index / units);

    work.tile = tiles - 1 - rank / splits;
    work.head = unit * tiling_.packed_heads;
    work.heads = 1;
    work.kv_head = unit / schedule_.group;
    work.part = static_cast<int16_t>(rank % splits);
    work.parts = static_cast<int16_t>(splits);
    work.partial = (s.first_partial + tiles_before * splits) * policy.units +
                   (unit * tiles + work.tile) * splits + work.part;
  }

  const SplitSchedule& schedule_;
  const Tiling tiling_;
};

}  // namespace heedful::cuda
