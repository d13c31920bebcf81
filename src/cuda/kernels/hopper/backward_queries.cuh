// dQ for head sizes above 128, where a block has no room to add to it beside dK and dV. It computes the
// scores and their gradient again, and keeps dQ in registers.
#pragma once

#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/hopper/query_gradient_block.cuh"
#include "cuda/kernels/scores/visibility.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardQueries {
  using Params = BackwardParams;
  using Block = QueryGradientBlock<Config>;
  using Stream = typename Block::Stream;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kType;

  static HEEDFUL_DEVICE void take_work(const Params& params, typename Block::Shared& shared, int warp,
                                       typename Block::OwnQueries& own, typename Block::Uses& uses) {
    auto& control = shared.control;
    auto& [work, place, facts, dropout] = own;
    auto& [query_use, key_use, bias_use] = uses;
    const uint32_t skew = Stream::skew_of(place);
    float d_q[Block::QueryTile::kColumns / 2];
    clear(d_q);

    for (uint32_t flags = 0; (flags & kLastStep) == 0; key_use.advance()) {
      const auto& k = shared.tiles.k[key_use.stage()];
      float weights[kScoreCount];
      float gradients[kScoreCount];
      control.values.wait(key_use);
      control.keys.wait(key_use);
      const Step step = control.steps[key_use.stage()];
      multiply_rows<kType>(weights, shared.q[query_use.stage()], warp / 4 * 64, k);
      multiply_rows<kType>(gradients, shared.d_out[query_use.stage()], warp / 4 * 64,
                           shared.tiles.v[key_use.stage()]);
      flags = uniform(step.flags());
      place.first_key = step.first();
      Masking<Config, false, kScoreCount> masking;
      masking.read_tables(flags, Stream::half_of_warp(warp), place);

      finish<1>(weights);
      Derivatives<Config, kScoreCount> derivatives;
      modify(weights, derivatives, place, params.constants);
      Stream::add_bias(weights, shared.tiles, control, bias_use, flags, 16 * warp, skew, params);
      masking.mask(weights, step, flags, Stream::half_of_warp(warp), 16 * warp);
      facts.rebuild(weights, params, place);
      pin(weights);
      control.keys.end_basic_block(key_use);

      finish<0>(gradients);
      control.values.release(key_use);
      if ((flags & kLastStep) != 0) control.queries.release(query_use);
      logit_gradients<Config>(
          gradients, weights, [&](int i) { return own.facts.delta(i); }, place, dropout, params.constants);
      through_modifiers(gradients, derivatives);
      uint32_t packed[kScoreCount / 8][4];
      pack_operands<kType>(packed, gradients);
      multiply<kType>(d_q, packed, k);
      finish<0>(d_q, packed);
      control.keys.release(key_use);
    }

    const int32_t head = Config::kSplitsKeys ? work.head * work.parts + work.part : work.head;
    own.template store<Config::kGradientType>(params, head, Config::kHeadDim, d_q);
  }

  static HEEDFUL_DEVICE void run(const Params& params) { Block::template run<BackwardQueries>(params); }
};

}  // namespace heedful::cuda::hopper
