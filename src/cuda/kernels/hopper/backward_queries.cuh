// dQ for head sizes above 128, where a block has no room to add to it beside dK and dV. It walks as the
// forward pass does, computes the scores and their gradient again, and keeps dQ in registers.
#pragma once

#include "cuda/kernels/hopper/key_producer.cuh"
#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/row_facts.cuh"
#include "cuda/kernels/schedule/schedulers.cuh"
#include "cuda/kernels/scores/visibility.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardQueries {
  using Params = BackwardParams;
  using Stream = KeyStream<Config>;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  using OutTile = Tile<Config::kQueryTile, Config::kValueDim>;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kType;
  static_assert(Config::kQueryTile == 128 && Config::kQueryStages == 1 && Config::kPackedHeads == 1);

  struct Shared {
    QueryTile q;
    OutTile d_out;
    typename Stream::Tiles tiles;
    typename Stream::Control control;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  static HEEDFUL_DEVICE void compute(const Params& params, Shared& shared, int warp) {
    auto& control = shared.control;
    Cursor<1> query_use;
    Cursor<Config::kStages> key_use;
    Cursor<Stream::kBiasStages> bias_use;
    for (WorkCursor work_use;; work_use.advance(), query_use.advance()) {
      const WorkTile& work = control.queue.wait(work_use);
      if (uniform(work.heads) == 0) return;
      const Sequence& sequence = work.sequence;
      Place<false> place{params.problem, sequence, work.head, work.tile * Config::kQueryTile + 16 * warp, 0};
      const RowFacts facts(params, RowFacts::Source::at(params, place), 0);
      DropoutStream dropout;
      if constexpr (Config::kDropout)
        dropout = dropout_stream(params.problem.dropout, sequence.batch, work.head);
      float d_q[QueryTile::kColumns / 2];
      clear(d_q);
      control.queries.wait(query_use);

      for (uint32_t flags = 0; (flags & kLastStep) == 0; key_use.advance()) {
        const auto& k = shared.tiles.k[key_use.stage()];
        float weights[kScoreCount];
        float gradients[kScoreCount];
        control.values.wait(key_use);
        control.keys.wait(key_use);
        const Step step = control.steps[key_use.stage()];
        multiply_rows<kType>(weights, shared.q, warp / 4 * 64, k);
        multiply_rows<kType>(gradients, shared.d_out, warp / 4 * 64, shared.tiles.v[key_use.stage()]);
        flags = uniform(step.flags());
        place.first_key = step.first();
        Masking<Config, false, kScoreCount> masking;
        masking.read_tables(flags, Stream::half_of_warp(warp), place);

        finish<1>(weights);
        Derivatives<Config, kScoreCount> derivatives;
        modify(weights, derivatives, place, params.constants);
        Stream::add_bias(weights, shared.tiles, control, bias_use, flags, 16 * warp, params.constants);
        masking.mask(weights, step, flags, Stream::half_of_warp(warp), 16 * warp);
        facts.rebuild(weights, params, place);
        pin(weights);
        control.keys.end_basic_block(key_use);

        finish<0>(gradients);
        control.values.release(key_use);
        if ((flags & kLastStep) != 0) control.queries.release(query_use);
        logit_gradients<Config>(
            gradients, weights, [&](int i) { return facts.delta(i); }, place, dropout, params.constants);
        through_modifiers(gradients, derivatives);
        uint32_t packed[kScoreCount / 8][4];
        pack_operands<kType>(packed, gradients);
        multiply<kType>(d_q, packed, k);
        finish<0>(d_q, packed);
        control.keys.release(key_use);
      }

      const View& to = params.gradients.d_q;
      const int32_t head = Config::kSplitsKeys ? work.head * work.parts + work.part : work.head;
      store_rows<Config::kGradientType>(
          to, to.offset(sequence.batch, head, sequence.q_first_row + place.first_query),
          sequence.q_length - place.first_query, Config::kHeadDim, d_q,
          {params.constants.scale, params.constants.scale});
      control.queue.release(work_use);
    }
  }

  static HEEDFUL_DEVICE void produce(int warp, const Params& params, Shared& shared) {
    Stream::template produce<QueryTile::kBytes + OutTile::kBytes>(
        warp, params, shared.tiles, shared.control, [&](const WorkTile& work, uint32_t, Mbarrier& barrier) {
          const int32_t row = work.sequence.q_first_row;
          Stream::load_rows(shared.q, params.q, params.problem.q, work, row, 0, barrier, Eviction::kFirst);
          Stream::load_rows(shared.d_out, params.d_out, params.gradients.d_out, work, row, 0, barrier,
                            Eviction::kFirst);
        });
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) shared.control.init(2 * kWarpgroup);
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == Stream::kSchedulerWarp) {
            shared.control.queue.run_scheduler(
                BinScheduler<Drawing::kOwnFirst>(params.problem, params.schedule, Stream::tiling()));
          } else {
            produce(warp, params, shared);
          }
        },
        [&](int warp) { compute(params, shared, warp); });
  }
};

}  // namespace heedful::cuda::hopper
