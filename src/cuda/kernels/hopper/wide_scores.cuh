// Stores P and dS of a chunk, in 16 bits. All tiles take as long, so they are dealt to the blocks in turn.
#pragma once

#include "cuda/kernels/hopper/panel_stream.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/row_facts.cuh"
#include "cuda/kernels/hopper/wide_plan.cuh"
#include "cuda/kernels/scores/visibility.cuh"
#include "cuda/kernels/sparse/walk.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct WideScores {
  using Params = WideScoresParams;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = kWideTile / 2;
  static constexpr int kDescribed = 3;
  static constexpr int kBand = 4;  // query slots that pass over the keys together, and so share them in L2
  static_assert(Config::kQueryTile == kWideTile && Config::kKeyTile == kWideTile);

  struct Work {
    uint16_t* stored;  // null ends the block
    Sequence sequence;
    Range queries, keys;
    int32_t head;
    bool partial;  // tables hide some of it
    DropoutStream dropout;
  };

  struct Shared {
    Panels<Config> panels[Config::kStages];
    Pipe<Config::kStages> panel_pipe;
    Descriptions<Work, kDescribed> work;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages");

  // The chunk's tiles, of one head, by the numbers that TileSlot::tiles_before counts.
  static HEEDFUL_DEVICE int64_t end_of(const TileSlot& slot) {
    return slot.tiles_before + slot.others.size();
  }

  struct Located {
    int32_t slot, key_tile;
  };

  // A band goes key tile by key tile as far as all its slots have one, and then slot by slot.
  static HEEDFUL_DEVICE Located locate(const WideChunk& chunk, Range slots, int64_t number) {
    const int32_t first =
        slots.begin + kBand * last_that(ceil_div(slots.size(), kBand), [&](int32_t band) {
                        return chunk.queries[slots.begin + kBand * band].tiles_before <= number;
                      });
    const TileSlot* band = chunk.queries + first;
    const int count = lesser(slots.end - first, +kBand);
    int32_t common = band[0].others.size();
    for (int n = 1; n < count; ++n) common = lesser(common, band[n].others.size());
    auto left = static_cast<int32_t>(number - band[0].tiles_before);
    if (left < count * common) return {first + left % count, band[left % count].others.begin + left / count};
    left -= count * common;
    int n = 0;
    for (; left >= band[n].others.size() - common; ++n) left -= band[n].others.size() - common;
    return {first + n, band[n].others.begin + common + left};
  }

  static HEEDFUL_DEVICE void produce(const Params& params, Shared& shared) {
    const WideChunk& chunk = params.chunk;
    if (block_index() == 0 && lane() == 0) *chunk.next_work = 0;
    const Range slots = chunk.slots();
    const int64_t begin = slots.empty() ? 0 : chunk.queries[slots.begin].tiles_before;
    const int64_t end = slots.empty() ? 0 : end_of(chunk.queries[slots.end - 1]);
    const auto count = static_cast<int32_t>(lesser<int64_t>(end - begin, chunk.most_tiles)) * chunk.heads;
    PanelProducer<Config> panel_producer(shared.panels, shared.panel_pipe);
    Cursor<kDescribed> use;
    // Each lane finds one of the block's next 32 tiles.
    for (int32_t first = block_index(); first < count; first += 32 * block_count()) {
      const int32_t own = lesser(first + lane() * block_count(), count - 1);
      const Located at = locate(chunk, slots, begin + own / chunk.heads);
      const TileSlot& slot = chunk.queries[at.slot];
      const int32_t head = chunk.first_head + own % chunk.heads;
      const uint32_t found = chunk.coverage<Config>(slot.sequence, head, slot.tile, at.key_tile);
      for (uint32_t left = ballot(first + lane() * block_count() < count && (found & kSomeVisible) != 0);
           left != 0; left &= left - 1) {
        const Work& work = shared.work.send(use, lowest_bit(left), [&](Work& next) {
          next.head = head;
          next.partial = (found & kSomeHidden) != 0;
          next.stored = chunk.stored + chunk.stored_at(slot, at.key_tile, next.head);
          next.sequence = slot.sequence;
          next.queries = slot.rows;
          next.keys = wide_tiling().keys(slot.sequence, at.key_tile);
          if constexpr (Config::kDropout)
            next.dropout = dropout_stream(params.problem.dropout, slot.sequence.batch, next.head);
        });
        const ScoreTile tile{work.sequence, work.head, work.head / chunk.group, work.queries, work.keys};
        panel_producer.load_for_scores(params, tile);
        panel_producer.load_for_gradients(params, tile);
      }
    }
    shared.work.send(use, 0, [](Work& next) { next.stored = nullptr; });
  }

  // One chain over the columns in ascending order, as in the forward pass.
  template <int kColumns>
  static HEEDFUL_DEVICE void multiply_panels(float (&d)[kScoreCount], Shared& shared,
                                             Cursor<Config::kStages>& use, int warp) {
    HEEDFUL_UNROLL
    for (int column = 0; column < kColumns; column += kPanelColumns, use.advance()) {
      shared.panel_pipe.wait(use);
      const Panels<Config>& panels = shared.panels[use.stage()];
      multiply_rows<Config::kType>(d, panels.queries, warp / 4 * 64, panels.keys, column > 0,
                                   {0, kColumns - column});
      if (column == 0) continue;
      wgmma_wait<1>();
      shared.panel_pipe.release(use.previous());
    }
    finish<0>(d);
    shared.panel_pipe.release(use.previous());
  }

  static HEEDFUL_DEVICE void store(uint16_t* to, int warp, float (&x)[kScoreCount]) {
    const View panel{.data = to + kWarpRows * warp * kPanelColumns, .row = kPanelColumns};
    store_rows<Config::kType>(panel, 0, kWarpRows, kPanelColumns, part_of<0, 32>(x), {1, 1});
    store_rows<Config::kType>(panel, kStoredPanel, kWarpRows, kPanelColumns, part_of<32, 64>(x), {1, 1});
  }

  static HEEDFUL_DEVICE void consume(const Params& params, Shared& shared, int warp) {
    Cursor<Config::kStages> panel_use;
    for (Cursor<kDescribed> use;; use.advance()) {
      const Work& work = shared.work.wait(use);
      if (uniform(work.stored == nullptr ? 1 : 0) != 0) return;
      const Place<false> place{params.problem, work.sequence, work.head,
                               work.queries.begin + kWarpRows * warp, work.keys.begin};
      const RowFacts facts(params, RowFacts::Source::at(params, place), 0);
      const bool whole = work.queries.size() == kWideTile && work.keys.size() == kWideTile &&
                         work.sequence.sees_all(work.queries, work.keys);
      const bool partial = kHasTables<Config> && uniform(work.partial ? 1 : 0) != 0;
      const bool masks = partial || uniform(whole ? 0 : 1) != 0;
      Visibility<kScoreCount> visibility;
      if (masks) visibility.template find<Config>(place, partial);

      float weights[kScoreCount];
      multiply_panels<Config::kHeadDim>(weights, shared, panel_use, warp);
      Derivatives<Config, kScoreCount> derivatives;
      modify(weights, derivatives, place, params.constants);
      if (masks) visibility.mask(weights);
      facts.rebuild(weights, params, place);
      if constexpr (!Config::kDropout) store(work.stored, warp, weights);

      float gradients[kScoreCount];
      multiply_panels<Config::kValueDim>(gradients, shared, panel_use, warp);
      logit_gradients<Config>(
          gradients, weights, [&](int i) { return facts.delta(i); }, place, work.dropout, params.constants);
      through_modifiers(gradients, derivatives);
      if constexpr (Config::kDropout) store(work.stored, warp, weights);
      store(work.stored + 2 * kStoredPanel, warp, gradients);
      shared.work.pipe.release(use);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      shared.panel_pipe.init(2 * kWarpgroup);
      shared.work.pipe.init(2 * kWarpgroup);
    }
    let_next_kernel_start();
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) produce(params, shared);
        },
        [&](int warp) { consume(params, shared, warp); });
  }
};

}  // namespace heedful::cuda::hopper
