// dK and dV in fp32, in the block of hopper/backward_keys.cuh. The first warpgroup keeps K, and computes the
// weights and dV. The second keeps V, is handed the weights, and computes dK.
#pragma once

#include "cuda/kernels/hopper/backward_keys.cuh"
#include "cuda/kernels/hopper/fp32/products.cuh"

namespace heedful::cuda::hopper::fp32 {

template <class Config>
struct BackwardKeys {
  using Params = BackwardParams;
  using Block = hopper::BackwardKeys<In16Bits<Config>>;
  using Shared = typename Block::Shared;
  using Stream = typename Block::Stream;
  using Step = typename Block::Step;
  using Use = Cursor<Config::kStages>;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kQueryTile / 2;

  // The life of a warp that keeps the tensor kOwn. weigh(products, step, work, use) turns the products with
  // that into the weights of the other streamed tensor.
  template <int kOwn, class Weigh>
  static HEEDFUL_DEVICE void sum_over_steps(const Params& params, Shared& shared, int warp, const View& to,
                                            float factor, Weigh weigh) {
    auto& control = shared.control;
    auto& tiles = shared.tiles;
    auto& own_pipe = kOwn == kOfHeadDim ? control.keys : control.values;
    auto& other_pipe = kOwn == kOfHeadDim ? control.values : control.keys;
    typename Stream::KeyUse key_use;
    Use use;
    for (WorkCursor work_use;; work_use.advance()) {
      const WorkTile& work = control.queue.wait(work_use);
      if (uniform(work.heads) == 0) return;
      WeightedSum<Config, 1 - kOwn> sum;
      control.queries.wait(use);
      if ((uniform(control.steps[use.stage()].flags()) & kNoWork) != 0) {
        control.queries.release(use);
        use.advance();
      } else {
        using OwnTile =
            typename Either<kOwn == kOfHeadDim, typename Stream::KeyTile, typename Stream::ValueTile>::Type;
        own_pipe.wait(key_use);
        const OwnRows<Config, kOwn, OwnTile> own(params, work, one_of<kOwn>(tiles.k[0], tiles.v), 16 * warp);
        other_pipe.wait(key_use);
        other_pipe.release(key_use);

        for (uint32_t flags = 0; (flags & kLastStep) == 0; use.advance()) {
          const auto& q = tiles.q[use.stage()];
          const auto& d_out = tiles.d_out[use.stage()];
          Step step(params, shared.statistics, control, 16 * warp);
          step.begin(use);
          float products[kScoreCount];
          own.issue(products, one_of<kOwn>(q, d_out), hidden_zero(flags, 0));
          const StreamedScales<kScoreCount> scales(control.row_scales[use.stage()]);
          flags = uniform(step.flags());
          if constexpr (kOwn == kOfHeadDim) step.read_tables(work);
          finish<0>(products);
          if ((flags & kLastStep) != 0) own_pipe.release(key_use);
          own.unscale(products, scales);
          weigh(products, step, work, use);
          sum.add(products, scales, one_of<1 - kOwn>(q, d_out), [] {}, [&] { control.queries.release(use); });
        }
        key_use.advance();
        sum.unscale(params, work);
      }
      // If a group's heads or the queries are shared out, each unit has a head of its own to write to.
      store_key_rows<Config>(to, work, work.head / work.heads * work.parts + work.part, 16 * warp, sum.kSize,
                             sum.sums, factor);
      control.queue.release(work_use);
    }
  }

  template <int kWhich, class First, class Second>
  static HEEDFUL_DEVICE const auto& one_of(const First& first, const Second& second) {
    if constexpr (kWhich == 0) {
      return first;
    } else {
      return second;
    }
  }

  static HEEDFUL_DEVICE void compute_values(const Params& params, Shared& shared, int warp) {
    auto& handover = shared.handovers[warp];
    Cursor<1> handover_use;
    Cursor<1> bias_use;
    const auto weigh = [&](float (&weights)[kScoreCount], Step& step, const WorkTile& work, Use /*use*/) {
      step.take_scores(weights, work, shared.tiles, bias_use);
      Mbarrier& filled = handover.pipe.acquire(handover_use);
      step.exponentiate(weights);
      float factors[kScoreCount];
      step.draw_keys(work);
      step.split_weights(factors, weights);
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; i += 4)
        handover.weights[i / 4][lane()] = {{factors[i], factors[i + 1], factors[i + 2], factors[i + 3]}};
      mbarrier_arrive(filled);
      handover_use.advance();
    };
    sum_over_steps<kOfHeadDim>(params, shared, warp, params.gradients.d_v, params.constants.keep_scale,
                               weigh);
  }

  static HEEDFUL_DEVICE void compute_keys(const Params& params, Shared& shared, int warp) {
    auto& handover = shared.handovers[warp];
    Cursor<1> handover_use;
    const auto weigh = [&](float (&gradients)[kScoreCount], Step& step, const WorkTile& /*work*/, Use use) {
      handover.pipe.wait(handover_use);
      HEEDFUL_UNROLL
      for (int first = 0; first < kScoreCount; first += 4) {
        const Floats4 factors = handover.weights[first / 4][lane()];
        Floats2 starts{};
        if constexpr (Step::kInitializesGradients) {
          starts = *reinterpret_cast<const Floats2*>(shared.statistics[use.stage()].minus_deltas +
                                                     lane_column() + column_of(first));
        }
        HEEDFUL_UNROLL
        for (int i = first; i < first + 4; ++i) {
          if constexpr (Step::kInitializesGradients) gradients[i] += starts.value[i % 2];
          gradients[i] = step.differentiate(i, gradients[i], factors.value[i % 4]);
        }
      }
      handover.pipe.release(handover_use);
      handover_use.advance();
    };
    sum_over_steps<kOfValueDim>(params, shared, warp, params.gradients.d_k, params.constants.scale, weigh);
  }

  static HEEDFUL_DEVICE void run(const Params& params) { Block::template run_with<BackwardKeys>(params); }
};

}  // namespace heedful::cuda::hopper::fp32
