// A warp's arithmetic in one step of a QueryStream: 16 keys as rows, by the query tile as columns.
#pragma once

#include "cuda/kernels/hopper/query_loader.cuh"
#include "cuda/kernels/scores/gradient.cuh"
#include "cuda/kernels/scores/visibility.cuh"

namespace heedful::cuda::hopper {

template <class Config>
class TransposedStep {
 public:
  using Stream = QueryStream<Config>;
  static constexpr int kCount = Config::kQueryTile / 2;

  // Make it while the products run. `first_row` is the warp's within the key tile.
  HEEDFUL_DEVICE TransposedStep(const BackwardParams& params, typename Stream::Control& control,
                                const Work& work, uint32_t stage, int first_row)
      : params_(params),
        control_(control),
        work_(work),
        step_(control.steps[stage]),
        statistics_(control.statistics[stage]),
        first_row_(first_row),
        flags_(uniform(step_.flags | (statistics_.facts.huge != 0 ? kHugeLse : 0))) {
    if (hides(flags_)) visibility_.template find<Config>(place(), (flags_ & kPartial) != 0);
  }

  HEEDFUL_DEVICE bool last() const { return (flags_ & kLastStep) != 0; }
  HEEDFUL_DEVICE uint32_t contributors() const { return uniform(statistics_.facts.contributors); }
  HEEDFUL_DEVICE Place<true> place() const {
    return {params_.problem, work_.sequence, step_.head, step_.first,
            work_.sequence.kv_start + work_.tile * Config::kKeyTile + first_row_};
  }

  // From k.q to the weights.
  HEEDFUL_DEVICE void rebuild(float (&scores)[kCount], const typename Stream::Tiles& tiles,
                              Cursor<1>& bias_use) {
    modify(scores, slopes_, place(), params_.constants);
    if constexpr (Stream::kTiledBias) {
      control_.bias.wait(bias_use);
      add_tile<Config::kType, true>(scores, tiles.bias[0], first_row_);
      control_.bias.release(bias_use);
      bias_use.advance();
    }
    if (hides(flags_)) visibility_.hide(scores);
    float unit = params_.constants.unit;
    if ((flags_ & kHugeLse) != 0) {
      subtract_huge_lse(scores, unit, place(), params_.results);
      unit = 1;
    }
    rebuild_weights(scores, unit, [&](int i) { return of_query(statistics_.offsets, i); });
  }

  // From v.d_out to the gradient of k.q, less the scale; and drops weights.
  HEEDFUL_DEVICE void differentiate(float (&gradients)[kCount], float (&weights)[kCount]) const {
    logit_gradients<Config>(
        gradients, weights, [&](int i) { return of_query(statistics_.deltas, i); }, place(), step_.dropout,
        params_.constants);
    through_softcap(gradients, slopes_);
  }

  // The same in two halves, for two warps. A factor is a weight times the softcap's slope, negated if
  // dropped.
  HEEDFUL_DEVICE void split_weights(float (&factors)[kCount], float (&weights)[kCount]) const {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) factors[i] = slopes_.times(i, weights[i]);
    if constexpr (Config::kDropout) {
      for_each_draw<kCount>(place(), step_.dropout, params_.constants, [&](int i, bool kept) {
        factors[i] = kept ? factors[i] : -factors[i];
        weights[i] = kept ? weights[i] : 0;
      });
    }
  }

  HEEDFUL_DEVICE static float differentiate(float gradient, float factor, float delta,
                                            const ScoreConstants& constants) {
    if constexpr (Config::kDropout)
      return factor * (factor > 0 ? multiply_add(gradient, constants.keep_scale, -delta) : delta);
    return factor * (gradient - delta);
  }

  // The entry, in an array over the tile's queries, for element i.
  HEEDFUL_DEVICE static float of_query(const float* values, int i) {
    const Floats2 pair = *reinterpret_cast<const Floats2*>(values + lane_column() + column_of(i & ~1));
    return pair.value[i % 2];
  }

 private:
  static constexpr uint32_t kHugeLse = 1U << 31;

  const BackwardParams& params_;
  typename Stream::Control& control_;
  const Work& work_;
  const Step& step_;
  const typename Stream::Statistics& statistics_;
  const int first_row_;
  const uint32_t flags_;
  Visibility<kCount> visibility_;
  Slopes<Config, kCount> slopes_;
};

// Writes a warp's 16 rows of dK or dV, if it is wanted.
template <class Config, int kCount>
HEEDFUL_DEVICE void store_key_rows(const View& to, const Work& work, int32_t head, int first_row, int columns,
                                   const float (&x)[kCount], float factor) {
  if (!to.given()) return;
  const Sequence& sequence = work.sequence;
  const int32_t key = sequence.kv_start + work.tile * Config::kKeyTile + first_row;
  store_rows<Config::kGradientType>(to, to.offset(sequence.batch, head, sequence.kv_first_row + key),
                                    sequence.kv_length - key, columns, x, {factor, factor});
}

}  // namespace heedful::cuda::hopper
