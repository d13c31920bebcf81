// A warp's arithmetic in one step of a QueryStream: 16 keys as rows, by the query tile as columns.
//
// Products keep shared memory so busy that a load behind one waits hundreds of cycles. So, where the options
// allow, -lse and -delta are the values that the products start from: put there by the tensor cores if there
// is room for a StatisticsTile, and else loaded before anything is issued.
#pragma once

#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/hopper/query_producer.cuh"
#include "cuda/kernels/scores/gradient.cuh"

namespace heedful::cuda::hopper {

template <class Config>
class TransposedStep {
 public:
  using Stream = QueryStream<Config>;
  static constexpr int kCount = Config::kQueryTile / 2;

  static constexpr bool kInitializesScores = Config::kInitializesScores;
  static constexpr bool kInitializesGradients = !Config::kDropout;
  static_assert(!Config::kStatisticsTile || (kInitializesScores && kInitializesGradients));

  // `first_row` is the warp's within the key tile.
  HEEDFUL_DEVICE TransposedStep(const BackwardParams& params, const Statistics<Config>* statistics,
                                typename Stream::Control& control, int first_row)
      : params_(params), statistics_(statistics), control_(control), first_row_(first_row) {}

  HEEDFUL_DEVICE void begin(Cursor<Config::kStages> use) {
    control_.queries.wait(use);
    stage_ = use.stage();
    step_ = control_.steps[stage_];
    if constexpr (Config::kModifiesLogits) inputs_ = control_.modifiers[stage_];
    if constexpr (kLoadsBitsEarly) load_bits();
  }

  // After a work tile's first begin().
  HEEDFUL_DEVICE void begin_work() {
    keys_ = uniform(step_.keys()) - first_row_;
    tables_query_ = -1;
  }

  // These ready the registers of k.q and of v.d_out. Call both before either product.
  HEEDFUL_DEVICE void initialize_scores(float (&scores)[kCount]) const {
    if constexpr (Config::kStatisticsTile) {
      sum_pieces(scores, 0);
    } else if constexpr (kInitializesScores) {
      load(scores, statistics().offsets);
    }
  }
  // For the tile's queries from `first_query`.
  template <int kPart>
  HEEDFUL_DEVICE void initialize_gradients(float (&gradients)[kPart], int first_query = 0) const {
    if constexpr (Config::kStatisticsTile) {
      sum_pieces(gradients, 4, first_query);
    } else if constexpr (kInitializesGradients) {
      load(gradients, statistics().minus_deltas + first_query);
    }
  }

  HEEDFUL_DEVICE uint32_t flags() const { return step_.flags(); }
  HEEDFUL_DEVICE Place<true> place(const WorkTile& work) const {
    const int32_t first_key =
        Config::kModifiesLogits ? inputs_.first_key : work.sequence.kv_start + work.tile * Config::kKeyTile;
    return {params_.problem, work.sequence, step_.head(), step_.first(), first_key + first_row_};
  }

  // Before take_scores(). It takes many registers in the few partial steps that have no TileBits.
  HEEDFUL_DEVICE void read_tables(const WorkTile& work) {
    skew_ = Stream::BiasTile::skew_of(place(work));
    if constexpr (!kLoadsBitsEarly) load_bits();
    if (masking_.has_bits(flags()) | !masking_.needs_tables(flags(), half())) return;
    // A work tile's heads come one after the other, and share their tables.
    if (step_.first() != tables_query_) masking_.read_tables(flags(), half(), place(work));
    tables_query_ = step_.first();
  }

  // From k.q to scores that only need exponentiate().
  HEEDFUL_DEVICE void take_scores(float (&scores)[kCount], const WorkTile& work,
                                  const typename Stream::Tiles& tiles, Cursor<1>& bias_use) {
    modify(scores, derivatives_, place(work), inputs_.of_head, params_.constants);
    if constexpr (Stream::kTiledBias) {
      if (Stream::loads_bias(flags())) {
        control_.bias.wait(bias_use);
        add_bias_tile<Config, true>(scores, tiles.bias[0], first_row_, skew_, params_);
        control_.bias.release(bias_use);
        bias_use.advance();
      } else {
        add_zero_bias<Config>(scores, params_.constants);
      }
    }
    // One branch for all that is rare: a step with a huge lse counts as on an edge.
    factor_ = params_.constants.unit_log2e;
    if (!masking_.hides_some(flags(), half())) return;
    masking_.mask(scores, step_, flags(), half(), first_row_);
    if ((flags() & kHugeLse) != 0) {
      subtract_huge_lse(scores, params_.constants.unit, place(work), params_.results);
      factor_ = kLog2E;
    }
  }

  // From here on, each function takes elements [begin, end).
  HEEDFUL_DEVICE void load_offsets(int begin, int end) {
    if constexpr (!kInitializesScores) {
      HEEDFUL_UNROLL
      for (int i = begin; i < end; ++i) offsets_[bit_of(i)] = of_query(statistics().offsets, i);
    }
  }

  HEEDFUL_DEVICE void exponentiate(float (&scores)[kCount], int begin = 0, int end = kCount) {
    load_offsets(begin, end);
    HEEDFUL_UNROLL
    for (int i = begin; i < end; ++i) scores[i] = weight(scores, i);
  }

  // Without dropout, after load_offsets(): packs the weights, and leaves what v.d_out - delta must be
  // multiplied by. With a bias that gives the gradient of the logits, and else that of k.q, less the scale.
  HEEDFUL_DEVICE void take_weights(float (&scores)[kCount], uint32_t (&packed)[kCount / 8][4], int begin,
                                   int end) const {
    float weights[kCount];
    HEEDFUL_UNROLL
    for (int i = begin; i < end; ++i) {
      weights[i] = weight(scores, i);
      if constexpr (Config::kSoftcap && !Config::kScaleFirst) {
        // The score is still the tanh, or hidden, so derivatives_ and its registers are not needed.
        scores[i] = weights[i] * saturated(softcap_derivative(scores[i]));
      } else {
        scores[i] = kFindsLogitGradients ? weights[i] : derivatives_.times(i, weights[i]);
      }
    }
    pack_operands<Config::kType>(packed, weights, begin, end);
  }

  // With dropout, before the two functions below.
  HEEDFUL_DEVICE void draw_keys(const WorkTile& work) {
    if constexpr (Config::kDropout) {
      const DropoutAxis keys = control_.dropout_keys[stage_];
      const auto first = static_cast<uint32_t>(place(work).first_key);
      key_words_[0] = keys.word(first + lane_row(0));
      key_words_[1] = keys.word(first + lane_row(1));
    }
  }

  // With dropout, after exponentiate(): from v.d_out to the gradient of the logits; and drops weights.
  HEEDFUL_DEVICE void differentiate(float (&gradients)[kCount], float (&weights)[kCount], int begin,
                                    int end) const {
    for_each_draw(begin, end, [&](int i, bool kept, float minus_delta) {
      gradients[i] =
          weights[i] * multiply_add(kept ? gradients[i] : 0, params_.constants.keep_scale, minus_delta);
      weights[i] = kept ? weights[i] : 0;
    });
  }

  // From there, or from the product with what take_weights() left, to the gradient of k.q, less the scale.
  HEEDFUL_DEVICE void through_modifiers(float (&gradients)[kCount], int begin, int end) const {
    if constexpr (kFindsLogitGradients) {
      HEEDFUL_UNROLL
      for (int i = begin; i < end; ++i) gradients[i] = derivatives_.times(i, gradients[i]);
    }
  }

  // The same in two halves, for two warps. A factor is a weight times the modifiers' derivative, negated if
  // dropped. A function's derivative may be negative, so then the last bit says it.
  HEEDFUL_DEVICE void split_weights(float (&factors)[kCount], float (&weights)[kCount]) const {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) factors[i] = derivatives_.times(i, weights[i]);
    if constexpr (Config::kDropout) {
      for_each_draw(0, kCount, [&](int i, bool kept, float /*minus_delta*/) {
        if constexpr (Config::kScoreMod) {
          factors[i] = float_from_bits((bits_of(factors[i]) & ~1U) | (kept ? 0 : 1));
        } else {
          factors[i] = kept ? factors[i] : -factors[i];
        }
        weights[i] = kept ? weights[i] : 0;
      });
    }
  }

  HEEDFUL_DEVICE float differentiate(int i, float gradient, float factor) const {
    if constexpr (Config::kDropout) {
      const float minus_delta = pair_of(i).minus_deltas[i % 2];
      const float if_kept = multiply_add(gradient, params_.constants.keep_scale, minus_delta);
      if constexpr (Config::kScoreMod) return factor * ((bits_of(factor) & 1) == 0 ? if_kept : minus_delta);
      return factor * (factor > 0 ? if_kept : -minus_delta);
    } else {
      return factor * gradient;
    }
  }

 private:
  static constexpr bool kFindsLogitGradients = Config::kDropout || Config::kBias != kNoBias;
  // The first products of narrow heads are too short to cover that load.
  static constexpr bool kLoadsBitsEarly = Config::kHeadDim <= 64;

  HEEDFUL_DEVICE void load_bits() {
    masking_.load_bits(params_.lists.bits, step_, first_row_);
    if (masking_.has_bits(flags())) tables_query_ = -1;
  }

  HEEDFUL_DEVICE int half() const { return first_row_ / 64; }

  HEEDFUL_DEVICE float weight(const float (&scores)[kCount], int i) const {
    if constexpr (kInitializesScores) {
      return fast_exp2(scores[i] * factor_);
    } else {
      return fast_exp2(multiply_add(scores[i], factor_, offsets_[bit_of(i)]));
    }
  }

  // The entry, in an array over the tile's queries, for element i.
  HEEDFUL_DEVICE static float of_query(const float* values, int i) {
    const Floats2 pair = *reinterpret_cast<const Floats2*>(values + lane_column() + column_of(i & ~1));
    return pair.value[i % 2];
  }

  template <int kPart>
  HEEDFUL_DEVICE static void load(float (&x)[kPart], const float* values) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kPart; ++i) x[i] = of_query(values, i);
    pin(x);
  }

  // Sets x to the sum of the tile's four rows from `first`. The product's second 8 rows are the first again.
  // Keys past the length get zeros, which makes their weights 1 and their gradients 0.
  template <int kPart>
  HEEDFUL_DEVICE void sum_pieces(float (&x)[kPart], int first, int first_query = 0) const {
    constexpr uint32_t kTwoOnes = 0x3f803f80;
    const uint32_t selected = (lane_column() & 4) == first ? kTwoOnes : 0;
    uint32_t selector[1][4] = {
        {lane_row(0) < keys_ ? selected : 0, lane_row(1) < keys_ ? selected : 0, 0, 0}};
    const uint64_t tile =
        uint64_t{1} << 62 | (1024 / 16) << 16 | (shared_address(&statistics()) + 2 * first_query) / 16;
    pin(selector);
    wgmma_fence();
    wgmma<DType::kBfloat16, true>(x, selector[0], tile, false);
  }

  HEEDFUL_DEVICE const Statistics<Config>& statistics() const { return statistics_[stage_]; }
  HEEDFUL_DEVICE auto pair_of(int i) const { return statistics().pairs[lane() % 4 + column_of(i) / 2]; }

  // Calls use(i, kept, -delta).
  template <class Function>
  HEEDFUL_DEVICE void for_each_draw(int begin, int end, Function use) const {
    HEEDFUL_UNROLL
    for (int first = begin; first < end; first += 4) {
      const auto pair = pair_of(first);
      HEEDFUL_UNROLL
      for (int i = first; i < first + 4; ++i) {
        use(i, pair.words[i % 2] * key_words_[half_of(i)] > params_.constants.dropout_limit,
            pair.minus_deltas[i % 2]);
      }
    }
  }

  const BackwardParams& params_;
  const Statistics<Config>* statistics_;
  typename Stream::Control& control_;
  const int first_row_;
  int keys_ = 0;               // from the warp's first
  int32_t tables_query_ = -1;  // the first of those whose mask and segments masking_ holds
  uint32_t stage_ = 0;
  uint32_t skew_ = 0;  // of the bias
  Step step_{};
  typename Stream::ModifierInputs inputs_;
  float factor_ = 0;
  float offsets_[kCount / 2];  // by column, unless the scores start from them
  uint32_t key_words_[2] = {};
  Masking<Config, true, kCount> masking_;
  Derivatives<Config, kCount> derivatives_;
};

// Writes a warp's 16 rows of dK or dV, if it is wanted.
template <class Config, int kCount>
HEEDFUL_DEVICE void store_key_rows(const View& to, const WorkTile& work, int32_t head, int first_row,
                                   int columns, const float (&x)[kCount], float factor) {
  if (!to.given()) return;
  const Sequence& sequence = work.sequence;
  const int32_t key = sequence.kv_start + work.tile * Config::kKeyTile + first_row;
  store_rows<Config::kGradientType>(to, to.offset(sequence.batch, head, sequence.kv_first_row + key),
                                    sequence.kv_length - key, columns, x, {factor, factor});
}

}  // namespace heedful::cuda::hopper
