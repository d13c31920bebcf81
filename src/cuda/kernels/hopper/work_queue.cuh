// Turns tickets into work. One warp of each block draws and decodes them, off the loads' critical path.
#pragma once

#include "cuda/kernels/hopper/pipe.cuh"
#include "cuda/kernels/hopper/schedule.h"
#include "cuda/kernels/stream_places.h"

namespace heedful::cuda::hopper {

constexpr int kQueueDepth = 4;
using Item = Cursor<kQueueDepth>;

// Entry is Work, or derives from it.
template <class Entry>
class WorkQueue {
 public:
  HEEDFUL_DEVICE void init(int readers) {
    pipe_.init(readers, 32);
    mbarrier_init(wanted_, 32);
  }

  HEEDFUL_DEVICE const Entry& wait(Item position) {
    pipe_.wait(position);
    return at(position);
  }
  HEEDFUL_DEVICE const Entry& at(Item position) const { return slots_[position.stage()]; }
  HEEDFUL_DEVICE void release(Item position) { pipe_.release(position); }

  // The loading warp calls this once an item. A ticket drawn long before its turn would unbalance the end,
  // and hold up the items that depend on it.
  HEEDFUL_DEVICE void want_next() { mbarrier_arrive(wanted_); }

  // kOwnFirst saves the first draw; it is for kernels whose items never wait for each other.
  // complete(entry) fills in the rest of an entry.
  template <bool kOwnFirst, class Complete>
  HEEDFUL_DEVICE void serve(const Schedule& schedule, const Tiling& tiling, Complete complete) {
    bool own = kOwnFirst;
    for (Item position;; position.advance()) {
      Mbarrier& filled = pipe_.acquire(position);
      Entry& work = slots_[position.stage()];
      if (elect_one()) {
        while (!decode(work, own ? block_index() : draw<kOwnFirst>(schedule), schedule, tiling)) own = false;
        if (work.heads != 0) complete(work);
      }
      own = false;
      sync_warp();
      const bool done = work.heads == 0;
      mbarrier_arrive(filled);
      if (done) return;
      mbarrier_wait(wanted_, position % 2);
    }
  }

  template <bool kOwnFirst>
  HEEDFUL_DEVICE void serve(const Schedule& schedule, const Tiling& tiling) {
    serve<kOwnFirst>(schedule, tiling, [](Entry&) {});
  }

 private:
  template <bool kOwnFirst>
  HEEDFUL_DEVICE static uint32_t draw(const Schedule& schedule) {
    if (schedule.next_ticket == nullptr) return ~0U;
    if (kOwnFirst && schedule.stream_place >= 0) {
      // Each block has one ticket without a draw, and draws one past the end. So there are as many draws as
      // tickets, and the last leaves the counter at 0 for the next launch.
      static uint32_t counters[kStreamPlaces];
      return atomic_count(counters + schedule.stream_place, schedule.bin.tickets() - 1) + block_count();
    }
    return atomic_add(schedule.next_ticket, 1U) + (kOwnFirst ? block_count() : 0);
  }

  // False for a ticket that stands for nothing: a tile that only other sequences of its bin have.
  HEEDFUL_DEVICE static bool decode(Work& work, uint32_t ticket, const Schedule& schedule,
                                    const Tiling& tiling) {
    work.heads = 0;
    Bin bin = schedule.bin;
    if (schedule.planned != nullptr) {
      const uint32_t* ends = schedule.planned->ends;
      int index = 0;
      HEEDFUL_UNROLL
      for (int step = kBinCount / 2; step > 0; step /= 2)
        index += ends[index + step - 1] <= ticket ? step : 0;
      bin = schedule.planned->bins[index];
      ticket -= ends[index] - bin.tickets();
    }
    if (ticket >= bin.tickets()) return true;

    const bool in_tail = ticket >= bin.bulk.tickets;
    const Band band = in_tail ? bin.tail : bin.bulk;
    if (in_tail) ticket -= bin.bulk.tickets;
    // The short group comes first.
    const uint32_t short_group = band.units % band.group;
    const uint32_t units_before = ticket / bin.tiles;
    const bool in_short = units_before < short_group;
    const uint32_t first_unit = in_short ? 0 : units_before - (units_before - short_group) % band.group;
    const uint32_t units = in_short ? short_group : band.group;
    ticket -= first_unit * bin.tiles;
    const auto rank = static_cast<int32_t>(ticket / units);
    const uint32_t unit = first_unit + ticket % units;
    const uint32_t head = band.first_head + unit / band.query_parts * band.heads_per_unit;
    work.query_part = static_cast<int16_t>(unit % band.query_parts);
    work.query_parts = static_cast<int16_t>(band.query_parts);

    const uint32_t sequence = bin.first_sequence + head / schedule.heads;
    work.head = static_cast<int32_t>(head % schedule.heads);
    work.heads = band.heads_per_unit;
    work.kv_head = work.head / schedule.group;
    schedule.place(work, sequence);
    // Under a causal mask the first keys and the last queries have the most steps.
    const int32_t items = tiling.items(work.sequence);
    work.tile = tiling.by_keys ? rank : items - 1 - rank;
    return rank < items;
  }

  Pipe<kQueueDepth> pipe_;
  Mbarrier wanted_;  // the loading warp arrives; the serving warp waits
  Entry slots_[kQueueDepth];
};

}  // namespace heedful::cuda::hopper
