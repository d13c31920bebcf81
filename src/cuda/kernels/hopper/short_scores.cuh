// A score warp's work in one step of the backward kernel for short sequences: P, dS and dQ of one run.
//
// Where a row's weights in the key tile add up to 1, its delta is the sum of P dP, and out is never read.
#pragma once

#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/hopper/short_producer.cuh"
#include "cuda/kernels/scores/gradient.cuh"
#include "cuda/kernels/scores/visibility.cuh"
#include "cuda/kernels/support/deltas.cuh"

namespace heedful::cuda::hopper {

template <class Config>
class ShortScores {
 public:
  static constexpr DType kType = Config::kType;
  static constexpr int kCount = Config::kKeyTile / 2;
  using Operands = uint32_t[kCount / 8][4];

  HEEDFUL_DEVICE ShortScores(const ShortParams& params, ShortShared<Config>& shared, uint32_t stage,
                             uint32_t flags, int warp)
      : params_(params),
        shared_(shared),
        step_(shared.steps[stage]),
        stage_(stage),
        warp_(warp),
        has_run_((flags & ShortStep::kHasRun << warp) != 0),
        adds_sums_(Config::kManyKeyTiles && (flags & ShortStep::kLaterKeys) != 0) {}

  // Gives the packed weights and gradients of the products. After it, the step is no longer read.
  HEEDFUL_DEVICE void differentiate(uint32_t key_stage, Operands& packed_weights,
                                    Operands& packed_gradients) {
    if (has_run_) read_run();
    float weights[kCount];
    float gradients[kCount];
    multiply_rows<kType>(weights, shared_.q[stage_], 0, shared_.k[key_stage]);
    multiply_rows<kType>(gradients, shared_.d_out[stage_], 0, shared_.v[key_stage]);
    finish<1>(weights);
    Derivatives<Config, kCount> derivatives;
    if (has_run_) find_weights(weights, derivatives);
    finish<0>(gradients);
    if (has_run_) {
      if constexpr (Config::kDropout) drop_gradients(gradients, weights);
      find_deltas(weights, gradients);
      const float scale = Config::kScalesScores ? params_.constants.scale : 1;
      const float offsets[2] = {-deltas_[0] * scale, -deltas_[1] * scale};
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        gradients[i] = derivatives.times(
            i, undropped(weights[i]) * multiply_add(gradients[i], scale, offsets[half_of(i)]));
        if constexpr (Config::kDropout) weights[i] = maximum(weights[i], 0);
      }
    }
    pack_operands<kType>(packed_weights, weights);
    pack_operands<kType>(packed_gradients, gradients);
  }

  // dQ, a panel at a time; each is stored while the next is multiplied. Calls meanwhile() during the first,
  // and done() once k has been read.
  template <class Keys, class Meanwhile, class Done>
  HEEDFUL_DEVICE void finish_queries(Operands& gradients, const Keys& k, LineStaging& staging,
                                     Meanwhile meanwhile, Done done) const {
    float panel[panel_count(0)];
    pin(gradients);
    multiply_panel<0>(panel, gradients, k);
    meanwhile();
    finish_panels<0>(panel, gradients, k, staging, done);
  }

 private:
  HEEDFUL_DEVICE const Sequence& sequence() const { return step_.unit.sequence; }
  HEEDFUL_DEVICE const ShortStep::Run& run() const { return step_.runs[warp_]; }
  HEEDFUL_DEVICE int32_t head() const { return step_.unit.first_head + run().head; }
  HEEDFUL_DEVICE Place<false> place() const {
    return {params_.problem, sequence(), head(), run().first_query, step_.first_key};
  }
  HEEDFUL_DEVICE int64_t first_in(const View& view) const {
    return view.offset(sequence().batch, head(), sequence().q_first_row + run().first_query);
  }
  // Of the thread's row, or of the last that the sequence has.
  HEEDFUL_DEVICE int safe_row(int half) const { return lesser(lane_row(half), rows_ - 1); }
  HEEDFUL_DEVICE float& stored_delta(int half) const {
    return static_cast<float*>(
        params_.deltas.data)[first_in(params_.deltas) + safe_row(half) * params_.deltas.row];
  }

  // Before the products, since a load behind one waits long.
  HEEDFUL_DEVICE void read_run() {
    const Sequence& s = sequence();
    const int32_t query = first_query_ = run().first_query;
    head_in_group_ = run().head;
    first_result_ = step_.unit.d_q;
    rows_ = s.q_length - query;
    keys_ = s.kv_length - step_.first_key;
    seen_ = {query - step_.first_key + s.lowest, query - step_.first_key + s.highest};
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half)
      lse_[half] = lane_row(half) < rows_ ? run().lse[lane_row(half)] : -infinity();
    if constexpr (Config::kManyKeyTiles) {
      leaves_sums_ = sees_keys_from(s, query, step_.first_key + Config::kKeyTile);
      if (adds_sums_ || leaves_sums_) first_sum_ = first_in(params_.query_sums);
      if (adds_sums_) {
        deltas_[0] = stored_delta(0);
        deltas_[1] = stored_delta(1);
      } else if (leaves_sums_) {
        deltas_from_out<true>();
      }
    }
  }

  // Queries past the length stay visible, and their lse makes their weights 0.
  HEEDFUL_DEVICE void mask(float (&scores)[kCount]) const {
    if constexpr (Config::kMask || Config::kSegments || Config::kMaskMod) {
      Visibility<kCount> visibility;
      if (any_lane(keys_ > 0)) visibility.template find_by_tables<Config>(place());
      visibility.mask(scores);
    }
    const auto seen_by = [&](int row, int last_row) {
      return Range{seen_.lowest + last_row, lesser(seen_.highest + row + 1, keys_)};
    };
    mask_outside(scores, seen_by(0, kRunRows - 1),
                 {seen_by(lane_row(0), lane_row(0)), seen_by(lane_row(1), lane_row(1))});
  }

  // It must round as add_bias_tile() does in the forward pass.
  HEEDFUL_DEVICE void add_dense_bias(float (&scores)[kCount]) const {
    const View& bias = params_.problem.bias;
    const float factor = kScalesWithBias<Config> ? first_factor<Config>(params_.constants) : 1;
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int64_t first = bias.offset(sequence().batch, bias.slice(head()), first_query_ + safe_row(half));
      const char* row = static_cast<const char*>(bias.data) +
                        (first + step_.first_key + lane_column()) * size_of(Config::kBiasType);
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        if (half_of(i) != half) continue;
        const bool inside = column_of(i) < keys_ - lane_column();
        scores[i] =
            multiply_add(scores[i], factor, inside ? load_float(row, Config::kBiasType, column_of(i)) : 0);
      }
    }
  }

  HEEDFUL_DEVICE void find_weights(float (&scores)[kCount], Derivatives<Config, kCount>& derivatives) const {
    modify(scores, derivatives, place(), params_.constants);
    if constexpr (Config::kBias == kBiasTiled) add_dense_bias(scores);
    mask(scores);
    const bool huge = any_lane(is_huge(lse_[0]) || is_huge(lse_[1]));
    if (huge) subtract_huge_lse(scores, params_.constants.unit, place(), params_.results);
    const float offsets[2] = {exponent_offset(lse_[0], huge), exponent_offset(lse_[1], huge)};
    rebuild_weights(scores, huge ? 1 : params_.constants.unit, [&](int i) { return offsets[half_of(i)]; });
  }

  // The weights that were dropped are negated.
  HEEDFUL_DEVICE void drop_gradients(float (&gradients)[kCount], float (&weights)[kCount]) const {
    const DropoutStream draws = dropout_stream(params_.problem.dropout, sequence().batch, head());
    for_each_draw<kCount>(place(), draws, params_.constants, [&](int i, bool kept) {
      gradients[i] = kept ? gradients[i] * params_.constants.keep_scale : 0;
      weights[i] = kept ? weights[i] : -weights[i];
    });
  }
  static HEEDFUL_DEVICE float undropped(float weight) {
    return Config::kDropout ? magnitude(weight) : weight;
  }

  // d_out . out - d_lse, with all loads under way at once or with few registers.
  template <bool kAtOnce>
  HEEDFUL_DEVICE void deltas_from_out() {
    const View& out = params_.results.out;
    const int64_t first = first_in(out);
    float sums[2] = {};
    const auto add = [&](int first_column) {
      const int column = lesser(first_column + 4 * lane_column(), Config::kValueDim - 8);
      HEEDFUL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const auto& tile = shared_.d_out[stage_];
        const Words4 d_out = *reinterpret_cast<const Words4*>(
            tile.bytes + tile.swizzled_offset(warp_ * kRunRows + lane_row(half), column));
        const float sum = dot(d_out, first + safe_row(half) * out.row + column);
        sums[half] += first_column + 4 * lane_column() < Config::kValueDim ? sum : 0;
      }
    };
    if constexpr (kAtOnce) {
      HEEDFUL_UNROLL
      for (int column = 0; column < Config::kValueDim; column += 32) add(column);
    } else {
      HEEDFUL_NO_UNROLL
      for (int column = 0; column < Config::kValueDim; column += 32) add(column);
    }
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) deltas_[half] = row_sum(sums[half]) - d_lse(half);
  }

  HEEDFUL_DEVICE float d_lse(int half) const {
    return Config::kLseGradient ? run().d_lse[safe_row(half)] : 0;
  }

  // With the 8 elements of out from `element`.
  HEEDFUL_DEVICE float dot(const Words4& d_out, int64_t element) const {
    constexpr bool kWide = Config::kOutType == DType::kFloat32;
    const auto* from = reinterpret_cast<const Words4*>(static_cast<const char*>(params_.results.out.data) +
                                                       element * size_of(Config::kOutType));
    const Words4 out[2] = {from[0], from[kWide ? 1 : 0]};
    float sum = 0;
    HEEDFUL_UNROLL
    for (int n = 0; n < 8; ++n) {
      const float x =
          kWide ? float_from_bits(out[n / 4].word[n % 4]) : unpack<kType>(out[0].word[n / 2], n % 2);
      sum = multiply_add(unpack<kType>(d_out.word[n / 2], n % 2), x, sum);
    }
    return sum;
  }

  HEEDFUL_DEVICE float sink_weight(int half) const {
    const View& sinks = params_.problem.sinks;
    const float sink = load_float(sinks.data, sinks.dtype, sinks.offset(sequence().batch, head()));
    return fast_exp2((sink - lse_[half]) * kLog2E);
  }

  // A row needs out if it has keys in another tile or, as in a ring, in another call.
  HEEDFUL_DEVICE void find_deltas(const float (&weights)[kCount], const float (&gradients)[kCount]) {
    support::DeltaSums sums[2][2];  // two chains a row, to hide the instructions' latency
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      support::DeltaSums& to = sums[half_of(i)][i % 2];
      const float weight = undropped(weights[i]);
      to = i < 4 ? support::DeltaSums{weight, weight * gradients[i]}
                 : support::DeltaSums{to.weights + weight, multiply_add(weight, gradients[i], to.products)};
    }
    float own[2];
    bool whole[2];
    bool lacks = false;
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float total = row_sum(sums[half][0].weights + sums[half][1].weights);
      if constexpr (Config::kSinks) total += sink_weight(half);
      const float rounding = 0x1p-16F + 0x1p-22F * lesser(magnitude(lse_[half]), +kHugeLogit);
      own[half] =
          row_sum(sums[half][0].products + sums[half][1].products) * fast_reciprocal(total) - d_lse(half);
      whole[half] = magnitude(total - 1) < rounding;
      lacks |= !whole[half] && lse_[half] != -infinity();
    }
    if (!adds_sums_ && !leaves_sums_ && any_lane(lacks)) deltas_from_out<false>();
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      if (whole[half]) deltas_[half] = own[half];
      if (lse_[half] == -infinity()) deltas_[half] = 0;
      if ((Config::kWritesDeltas || leaves_sums_) && !adds_sums_ && lane_column() == 0 &&
          lane_row(half) < rows_)
        stored_delta(half) = deltas_[half];
    }
  }

  static HEEDFUL_DEVICE constexpr int panel_count(int column) {
    return lesser(round_up(Config::kHeadDim, 16) - column, kPanelColumns) / 2;
  }

  template <int kColumn, int kPanel, class Keys>
  static HEEDFUL_DEVICE void multiply_panel(float (&panel)[kPanel], const Operands& gradients,
                                            const Keys& k) {
    const uint32_t from_k = k.descriptor(0, kColumn);
    wgmma_fence();
    HEEDFUL_UNROLL
    for (int key = 0; key < Config::kKeyTile; key += 16)
      wgmma<kType, true>(panel, gradients[key / 16], advanced(from_k, Keys::offset(key, 0)), key > 0);
    wgmma_commit();
  }

  template <int kColumn, int kPanel, class Keys, class Done>
  HEEDFUL_DEVICE void finish_panels(float (&panel)[kPanel], Operands& gradients, const Keys& k,
                                    LineStaging& staging, Done done) const {
    constexpr int kNext = kColumn + kPanelColumns;
    if constexpr (kNext < Config::kHeadDim) {
      float next[panel_count(kNext)];
      multiply_panel<kNext>(next, gradients, k);
      finish<1>(panel);
      store_panel<kColumn>(panel, staging);
      finish_panels<kNext>(next, gradients, k, staging, done);
    } else {
      finish<0>(panel, gradients);
      done();
      store_panel<kColumn>(panel, staging);
    }
  }

  template <int kColumn, int kPanel>
  HEEDFUL_DEVICE void store_panel(const float (&panel)[kPanel], LineStaging& staging) const {
    if (!has_run_ || !params_.gradients.d_q.given()) return;
    constexpr int kColumns = lesser(Config::kHeadDim - kColumn, kPanelColumns);
    const View& sums = params_.query_sums;
    float x[kPanel];
    HEEDFUL_UNROLL
    for (int i = 0; i < kPanel; ++i) x[i] = panel[i];
    if (adds_sums_) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kColumns / 2; i += 2) {
        if (lane_row(half_of(i)) >= rows_) continue;
        const float* row =
            static_cast<const float*>(sums.data) + first_sum_ + lane_row(half_of(i)) * sums.row;
        const Floats2 pair = *reinterpret_cast<const Floats2*>(row + lane_column() + kColumn + column_of(i));
        x[i] += pair.value[0];
        x[i + 1] += pair.value[1];
      }
    }
    if (leaves_sums_) {
      store_rows<DType::kFloat32>(sums, first_sum_ + kColumn, rows_, kColumns, x, {1, 1});
    } else {
      const View& d_q = params_.gradients.d_q;
      staging.store<Config::kGradientType, kColumns, !Config::kScalesScores>(
          d_q, first_result_ + d_q.offset({}, head_in_group_, first_query_) + kColumn, rows_, x,
          params_.constants.scale);
    }
  }

  const ShortParams& params_;
  ShortShared<Config>& shared_;
  const ShortStep& step_;
  const uint32_t stage_;
  const int warp_;
  const bool has_run_;
  const bool adds_sums_;      // an earlier key tile has left a part of dQ, and the deltas
  bool leaves_sums_ = false;  // a later one will add to it
  int32_t rows_ = 0;          // that are left in the sequence
  int32_t keys_ = 0;
  int32_t head_in_group_ = 0;
  int32_t first_query_ = 0;
  Diagonals seen_{};
  float lse_[2] = {};
  float deltas_[2] = {};
  int64_t first_result_ = 0;  // of the unit
  int64_t first_sum_ = 0;
};

}  // namespace heedful::cuda::hopper
