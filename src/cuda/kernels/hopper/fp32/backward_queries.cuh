// dQ in fp32, and the bias's gradient. dK's kernel could not add to dQ,
// for which the scores' gradients need other scales, and so other pieces.
#pragma once

#include "cuda/kernels/hopper/fp32/products.cuh"
#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/hopper/query_gradient_block.cuh"
#include "cuda/kernels/support/scattered_sums.cuh"

namespace heedful::cuda::hopper::fp32 {

template <class Config>
struct BackwardQueries {
  using Params = BackwardParams;
  using Block = QueryGradientBlock<In16Bits<Config>>;
  using Stream = typename Block::Stream;
  static constexpr int kThreads = Block::kThreads;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;

  // Neighbouring lanes first trade halves, so that each has four columns of one row.
  static HEEDFUL_DEVICE void add_to_bias_gradient(const Params& params, const float (&gradients)[kScoreCount],
                                                  const Place<false>& place, int keys) {
    const int32_t query = place.first_query + lane_row(lane() % 2);
    const bool adds = query < place.sequence.q_length && (!Config::kSumsBiasRows || (lane() & ~2) == 0);
    support::ScatteredRow<Config::kFixedPoint> row(
        params.scattered_bias.sums,
        {place.sequence.batch, params.gradients.d_bias.slice(place.head), query, 0, adds},
        params.scattered_bias.finds_largest);
    HEEDFUL_UNROLL
    for (int i = 0; i < kScoreCount; i += 4) {
      uint32_t words[4] = {bits_of(gradients[i]), bits_of(gradients[i + 1]), bits_of(gradients[i + 2]),
                           bits_of(gradients[i + 3])};
      trade(words[0], words[2], 1);
      trade(words[1], words[3], 1);
      float four[4];
      HEEDFUL_UNROLL
      for (int n = 0; n < 4; ++n) {
        four[n] = float_from_bits(words[n]);
        HEEDFUL_UNROLL
        for (int bit = 1; Config::kSumsBiasRows && bit < 32; bit *= bit == 1 ? 4 : 2)
          four[n] += shuffle_xor(four[n], bit);
      }
      const int column = column_of(i) + (lane_column() & 4);
      if (column < keys) row.add(place.first_key + column, four);
    }
    row.finish();
  }

  static HEEDFUL_DEVICE void take_work(const Params& params, typename Block::Shared& shared, int warp,
                                       typename Block::OwnQueries& own, typename Block::Uses& uses) {
    auto& control = shared.control;
    auto& [work, place, facts, dropout] = own;
    auto& [query_use, key_use, bias_use] = uses;
    const uint32_t skew = Stream::skew_of(place);
    const OwnRows<Config, kOfHeadDim, typename Block::QueryTile> queries(
        params, work, shared.q[query_use.stage()], 16 * warp);
    const OwnRows<Config, kOfValueDim, typename Block::OutTile> d_outs(
        params, work, shared.d_out[query_use.stage()], 16 * warp);
    WeightedSum<Config, kOfHeadDim> d_q;

    for (uint32_t flags = 0; (flags & kLastStep) == 0; key_use.advance()) {
      const auto& k = shared.tiles.k[key_use.stage()];
      float weights[kScoreCount];
      float gradients[kScoreCount];
      control.values.wait(key_use);
      control.keys.wait(key_use);
      const Step step = control.steps[key_use.stage()];
      queries.issue(weights, k, hidden_zero(flags, 0));
      d_outs.issue(gradients, shared.tiles.v[key_use.stage()], hidden_zero(flags, 1));
      const StreamedScales<kScoreCount> scales(control.row_scales[key_use.stage()]);
      flags = uniform(step.flags());
      place.first_key = step.first();
      Masking<Config, false, kScoreCount> masking;
      masking.load_bits(params.lists.bits, step, 16 * warp);
      masking.read_tables(flags, Stream::half_of_warp(warp), place);

      finish<1>(weights);
      queries.unscale(weights, scales);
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
      d_outs.unscale(gradients, scales);
      logit_gradients<Config>(
          gradients, weights, [&](int i) { return own.facts.delta(i); }, place, dropout, params.constants);
      if constexpr (Config::kAddsToBias) add_to_bias_gradient(params, gradients, place, step.keys());
      through_modifiers(gradients, derivatives);
      d_q.add(gradients, scales, k, [] {}, [&] { control.keys.release(uses.keys); });
    }

    d_q.unscale(params, work);
    own.template store<DType::kFloat32>(params, work.head, Config::kHeadDim, d_q.sums);
  }

  static HEEDFUL_DEVICE void run(const Params& params) { Block::template run<BackwardQueries>(params); }
};

}  // namespace heedful::cuda::hopper::fp32
