// The bias's gradient. A work tile is a tile of the bias; its steps are the sequences, heads and tiles that
// share it. Each step computes the scores and their gradient again, and adds that in registers: no atomics,
// no temporary of the scores' size, and the same bits on every run.
#pragma once

#include "cuda/kernels/hopper/bias_tile.cuh"
#include "cuda/kernels/hopper/panel_stream.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/row_facts.cuh"
#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/scores/visibility.cuh"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardBias {
  using Params = BiasGradientParams;
  using BiasTile = BiasTileOf<Config>;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kType;
  static constexpr bool kTiledBias = Config::kBias == kBiasTiled;
  static constexpr int kHeadPanels = ceil_div(Config::kHeadDim, kPanelColumns);
  static constexpr int kValuePanels = ceil_div(Config::kValueDim, kPanelColumns);
  static constexpr int kDescribed = 4;
  static constexpr uint32_t kNoMoreWork = 1U << 30;
  static constexpr uint32_t kNoScores = 1U << 31;  // the only step of a work tile that no query sees
  static_assert(Config::kQueryTile == 128 && greater(kHeadPanels, kValuePanels) <= Config::kStages);

  struct BiasStep {
    uint32_t flags;
    int32_t head, first_query, first_key;
    Sequence sequence;
    RowFacts::Source facts;
    DropoutStream dropout;
    int64_t destination;  // of the work tile
  };

  struct Streamed {
    Panels<Config> panels[Config::kStages];
  };

  struct Shared : WithBias<Streamed, BiasTile, kTiledBias ? 2 : 0> {
    Descriptions<BiasStep, kDescribed> steps;
    Pipe<Config::kStages> panel_pipe;
    Pipe<2> bias_pipe;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  class Producer {
   public:
    HEEDFUL_DEVICE Producer(const Params& params, Shared& shared)
        : params_(params), shared_(shared), panel_producer_(shared.panels, shared.panel_pipe) {}

    HEEDFUL_DEVICE void run() {
      for (uint32_t tile_index = block_index(); tile_index < params_.plan.work_tiles;) {
        const uint32_t next =
            lane() == 0 ? atomic_add(params_.schedule.next_tile_index, 1U) + block_count() : 0;
        load_work(tile_index % params_.plan.tiles_of_bias, tile_index / params_.plan.tiles_of_bias);
        tile_index = uniform(next);
      }
      shared_.steps.send(step_use_, 0, [](BiasStep& step) { step.flags = kNoMoreWork; });
      finish_bias_tiles<Config>();
    }

   private:
    struct Prepared {
      BiasPlace at;
      uint32_t flags;
    };

    HEEDFUL_DEVICE static Range used_queries(const Sequence& sequence, int32_t first) {
      return {first, first + clamped(sequence.q_length - first, 0, Config::kQueryTile)};
    }
    HEEDFUL_DEVICE static Range stored_keys(const Sequence& sequence, int32_t first) {
      return {first, first + clamped(sequence.kv_length - first, 0, Config::kKeyTile)};
    }

    HEEDFUL_DEVICE Meeting meeting(const BiasPlace& at) const {
      const Sequence sequence = sequence_of(params_.problem, at.batch());
      const Range queries = used_queries(sequence, at.query_tile * Config::kQueryTile);
      const Range keys = stored_keys(sequence, at.key_tile * Config::kKeyTile);
      const Range seen = sequence.keys_seen_by(queries);
      if (lesser(seen.end, keys.end) <= greater(seen.begin, keys.begin)) return {0, 0, 0};
      const uint32_t found = params_.tiles.template coverage<Config>(sequence, at.head, queries, keys);
      return {0, (found & kSomeVisible) != 0 ? found : 0, 0};
    }

    HEEDFUL_DEVICE void load_work(uint32_t tile, uint32_t part) {
      const BiasGradientPlan& plan = params_.plan;
      const uint32_t first = part * plan.sharers_per_part;
      const auto count = static_cast<int32_t>(lesser(plan.sharers_per_part, plan.sharers - first));
      const auto place_of = [&](int32_t n) {
        BiasPlace own = plan.own.locate(tile);
        own.head *= plan.shared.head;
        return own + plan.shared.locate(first + n);
      };
      const auto meeting_of = [&](int32_t n) { return meeting(place_of(n)); };
      const auto prepare = [&](int32_t n, Meeting found) {
        return Prepared{place_of(n), (found.half(0) & kSomeHidden) != 0 ? kPartial : 0};
      };
      const auto begin_step = [&](BiasStep& step, const BiasPlace& at, uint32_t flags) {
        step.flags = flags;
        step.head = at.head;
        step.first_query = at.query_tile * Config::kQueryTile;
        step.first_key = at.key_tile * Config::kKeyTile;
        if ((flags & kLastStep) == 0) return;
        const BiasPlace own = plan.own.locate(tile);
        step.destination = part * plan.part_stride +
                           plan.destination.offset(own.batch(), own.head, own.query_tile * Config::kQueryTile,
                                                   own.key_tile * Config::kKeyTile);
      };

      const int32_t last = last_step<true>(count, meeting_of);
      if (last < 0)
        shared_.steps.send(step_use_, 0, [&](BiasStep& step) {
          begin_step(step, plan.own.locate(tile), kNoScores | kLastStep);
        });
      for_each_step<true>(
          last, meeting_of, prepare, [&](const Prepared& prepared, int owner, uint32_t flags, int32_t) {
            const BiasStep& step = shared_.steps.send(step_use_, owner, [&](BiasStep& next) {
              begin_step(next, prepared.at, flags | prepared.flags);
              complete_step(next, prepared.at);
            });
            const ScoreTile scores{step.sequence, step.head, step.head / params_.schedule.group,
                                   used_queries(step.sequence, step.first_query),
                                   stored_keys(step.sequence, step.first_key)};
            panel_producer_.load_for_scores(params_, scores);
            if ((flags & kFirstStep) != 0) load_bias(step);
            panel_producer_.load_for_gradients(params_, scores);
          });
    }

    HEEDFUL_DEVICE void complete_step(BiasStep& step, const BiasPlace& at) const {
      const Problem& problem = params_.problem;
      step.sequence = sequence_of(problem, at.batch());
      const Range queries{step.first_query, step.first_query + Config::kQueryTile};
      const Range keys{step.first_key, step.first_key + Config::kKeyTile};
      if (queries.end > step.sequence.q_length || !step.sequence.sees_all(queries, keys))
        step.flags |= kOnEdge;
      step.facts = RowFacts::Source::at(params_, {problem, step.sequence, at.head, queries.begin, 0});
      if constexpr (Config::kDropout) step.dropout = dropout_stream(problem.dropout, at.batch(), at.head);
    }

    HEEDFUL_DEVICE void load_bias(const BiasStep& step) {
      if constexpr (kTiledBias) {
        const Problem& problem = params_.problem;
        // Sequences of any lengths share it.
        const BiasRows rows{
            step.sequence.batch,
            step.head,
            {step.first_query, lesser(step.first_query + Config::kQueryTile, problem.queries.longest)},
            {step.first_key, lesser(step.first_key + Config::kKeyTile, problem.keys.longest)}};
        shared_.bias[bias_use_.stage()].template bring<Config::kQueryTile>(
            params_, shared_.bias_pipe.acquire(bias_use_), Eviction::kFirst, [&](int) { return rows; });
        bias_use_.advance();
      }
    }

    const Params& params_;
    Shared& shared_;
    PanelProducer<Config> panel_producer_;
    Cursor<2> bias_use_;
    Cursor<kDescribed> step_use_;
  };

  class Consumer {
   public:
    HEEDFUL_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    HEEDFUL_DEVICE void run() {
      clear(sum_);
      for (Cursor<kDescribed> use;; use.advance()) {
        const BiasStep& step = shared_.steps.wait(use);
        const uint32_t flags = uniform(step.flags);
        if (flags == kNoMoreWork) return;
        if ((flags & kNoScores) == 0) take_step(step, flags, use);
        if ((flags & kLastStep) != 0) {
          store(step);
          clear(sum_);
        }
        shared_.steps.pipe.release(use);
      }
    }

   private:
    template <int kColumns>
    HEEDFUL_DEVICE void issue(float (&d)[kScoreCount]) {
      HEEDFUL_UNROLL
      for (int column = 0; column < kColumns; column += kPanelColumns, issued_.advance()) {
        shared_.panel_pipe.wait(issued_);
        const Panels<Config>& panels = shared_.panels[issued_.stage()];
        multiply_rows<kType>(d, panels.queries, warp_ / 4 * 64, panels.keys, column > 0,
                             {0, kColumns - column});
      }
    }

    HEEDFUL_DEVICE void release(int panels) {
      HEEDFUL_UNROLL
      for (int n = 0; n < panels; ++n, released_.advance()) shared_.panel_pipe.release(released_);
    }

    HEEDFUL_DEVICE void take_step(const BiasStep& step, uint32_t flags, Cursor<kDescribed> use) {
      constexpr bool kBothFit = kHeadPanels + kValuePanels <= Config::kStages;
      const Place<false> place{params_.problem, step.sequence, step.head, step.first_query + 16 * warp_,
                               step.first_key};
      const RowFacts facts(params_, step.facts, 16 * warp_);
      const bool masks = (flags & (kOnEdge | kPartial)) != 0;
      Visibility<kScoreCount> visibility;
      if (masks) visibility.template find<Config>(place, (flags & kPartial) != 0);
      float weights[kScoreCount];
      float gradients[kScoreCount];
      issue<Config::kHeadDim>(weights);
      if constexpr (kBothFit) issue<Config::kValueDim>(gradients);
      finish<kBothFit ? kValuePanels : 0>(weights);
      release(kHeadPanels);
      if constexpr (!kBothFit) issue<Config::kValueDim>(gradients);

      modify<Config>(weights, place, params_.constants);
      if constexpr (kTiledBias) {
        shared_.bias_pipe.wait(bias_use_);
        add_bias_tile<Config, false>(weights, shared_.bias[bias_use_.stage()], 16 * warp_,
                                     BiasTile::skew_of(place), params_);
        if ((flags & kLastStep) != 0) {
          shared_.bias_pipe.release(bias_use_);
          bias_use_.advance();
        }
      }
      if (masks) visibility.mask(weights);
      facts.rebuild(weights, params_, place);
      pin(weights);
      shared_.steps.pipe.end_basic_block(use);

      finish<0>(gradients);
      release(kValuePanels);
      // These tiles do not begin at kv_start, so the padding of v reaches the products.
      if (masks) visibility.mask(gradients, 0);
      logit_gradients<Config>(
          gradients, weights, [&](int i) { return facts.delta(i); }, place, step.dropout, params_.constants);
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; ++i) sum_[i] += gradients[i];
    }

    // On an axis that is summed later, the whole tile is kept.
    HEEDFUL_DEVICE void store(const BiasStep& step) const {
      const View& to = params_.plan.destination;
      const int64_t first = step.destination + 16 * warp_ * to.row;
      const int rows = (params_.plan.keeps_rows ? Config::kQueryTile
                                                : params_.problem.queries.longest - step.first_query) -
                       16 * warp_;
      const int columns =
          params_.plan.keeps_columns ? Config::kKeyTile : params_.problem.keys.longest - step.first_key;
      if constexpr (Config::kAligned) {
        store_rows<Config::kGradientType>(to, first, rows, columns, sum_, {1, 1});
      } else {
        const int64_t own = first + lane_row(0) * to.row + lane_column() * to.column;
        HEEDFUL_UNROLL
        for (int i = 0; i < kScoreCount; ++i) {
          if (lane_row(half_of(i)) >= rows || lane_column() + column_of(i) >= columns) continue;
          store_element(to, own + 8 * half_of(i) * to.row + column_of(i) * to.column, sum_[i]);
        }
      }
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
    Cursor<Config::kStages> issued_, released_;
    Cursor<2> bias_use_;
    float sum_[kScoreCount];
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      shared.panel_pipe.init(2 * kWarpgroup);
      shared.bias_pipe.init(2 * kWarpgroup, BiasTile::kWriters);
      shared.steps.pipe.init(2 * kWarpgroup);
    }
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) Producer(params, shared).run();
        },
        [&](int warp) { Consumer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper
