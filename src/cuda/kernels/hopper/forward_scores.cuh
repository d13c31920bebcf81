// A consumer warp's way through the work tiles and steps of a forward pass, as far as their masked scores.
#pragma once

#include "core/fp8.h"
#include "cuda/kernels/hopper/forward_block.cuh"
#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/scores/dropout.cuh"
#include "cuda/kernels/scores/max_logits.cuh"
#include "cuda/kernels/scores/modifiers.cuh"

namespace heedful::cuda::hopper {

// What a work tile has for a warpgroup.
enum class Work : uint8_t { kNone, kIdle, kRows };

template <class Config>
class Scorer {
 public:
  using Block = ForwardBlock<Config>;
  using Stream = typename Block::Stream;
  static constexpr int kCount = Config::kKeyTile / 2;

  HEEDFUL_DEVICE Scorer(const ForwardParams& params, typename Block::Shared& shared, int warp)
      : params_(params), shared_(shared), control_(shared.control), warp_(warp) {}

  HEEDFUL_DEVICE Work begin_work() {
    const WorkTile& work = control_.queue.wait(work_use_);
    if (uniform(work.heads) == 0) return Work::kNone;
    control_.queries.wait(query_use_);
    if constexpr (Config::kSkipsIdleRows) {
      const int32_t first_query = Stream::tiling().warp_rows(work.tile, warp_ / 4 * 4).first_query;
      if (uniform(work.sequence.q_length - first_query) <= 0) return Work::kIdle;
    }
    if constexpr (kFp8) read_fp8_scales();
    first_row_ = rows_of(work).first_query - Stream::tiling().warp_rows(work.tile, 0).first_query;
    of_head_ = HeadValues<Config>(place());
    skew_ = Stream::skew_of(place());
    if constexpr (Config::kDropout)
      dropout_ = dropout_stream(params_.problem.dropout, work.sequence.batch, work.head + rows_of(work).head);
    return Work::kRows;
  }

  // The caller releases the last one's place in the queue, once its results are written.
  HEEDFUL_DEVICE Work next_work() {
    work_use_.advance();
    query_use_.advance();
    return begin_work();
  }

  // Only keeps the pipes and the ping-pong going, which leaves the tensor cores to the other warpgroups.
  template <class PingPong>
  HEEDFUL_DEVICE Work skip_work(const PingPong& ping_pong, Cursor<Config::kStages>& value_use) {
    for (uint32_t flags = 0; (flags & kLastStep) == 0; key_use_.advance(), value_use.advance()) {
      await_step();
      flags = uniform(step_.flags());
      control_.keys.release(key_use_);
      Stream::skip_bias(control_, bias_use_, flags);
      ping_pong.take();
      ping_pong.pass();
      control_.values.wait(value_use);
      control_.values.release(value_use);
    }
    control_.queries.release(query_use_);
    control_.queue.release(work_use_);
    return next_work();
  }

  HEEDFUL_DEVICE typename Block::WorkUse work_use() const { return work_use_; }
  HEEDFUL_DEVICE const auto& q() const { return shared_.q[query_use_.stage()]; }
  HEEDFUL_DEVICE const auto& k() const { return shared_.tiles.k[key_use_.stage()]; }
  HEEDFUL_DEVICE bool is_last_step() const { return (step_.flags() & kLastStep) != 0; }
  HEEDFUL_DEVICE bool hidden_false() const { return hidden_zero(uniform(step_.flags()), 0) != 0; }
  // What turns a score into a logit.
  HEEDFUL_DEVICE float unit() const { return kFp8 ? unit_ : params_.constants.unit; }

  HEEDFUL_DEVICE void await_step() {
    control_.keys.wait(key_use_);
    step_ = control_.steps[key_use_.stage()];
    masking_ = {};
    masking_.load_bits(params_.lists.bits, step_, first_row());
  }

  HEEDFUL_DEVICE void issue(float (&scores)[kCount]) const {
    multiply_rows<Config::kKeyType>(scores, q(), warp_ / 4 * 64, k());
  }

  // Waits for S, while the kPending products after it still run, and applies the modifiers and masks.
  // With kDefers, the caller then owes each score add_deferred().
  template <int kPending, bool kDefers = false>
  HEEDFUL_DEVICE void take(float (&scores)[kCount]) {
    const uint32_t flags = uniform(step_.flags());
    const Place<false> early = place();  // so that its loads wait with the flags'

    finish<kPending>(scores);
    if constexpr (!Config::kValuesInKeys) control_.keys.release(key_use_);
    key_use_.advance();
    if ((flags & kLastStep) != 0) control_.queries.release(query_use_);

    if (kFp8 && fp8_factor_ != 1) {
      HEEDFUL_UNROLL
      for (float& score : scores) score *= fp8_factor_;
    }
    Derivatives<Config, kCount> unused;
    if constexpr (kDefers && kDefersAlibi) {
      alibi_ = of_head_.alibi(early, params_.constants);
    } else {
      modify(scores, unused, early, of_head_, params_.constants);
    }
    Stream::add_bias(scores, shared_.tiles, control_, bias_use_, flags, 16 * warp_, skew_, params_);
    if constexpr (Config::kGathers) {
      mask_absent_keys(scores, step_);
    } else if (masking_.hides_some(flags, Stream::half_of_warp(warp_))) {
      masking_.read_tables(flags, Stream::half_of_warp(warp_), place());
      masking_.mask(scores, step_, flags, Stream::half_of_warp(warp_), first_row());
    }
    max_logits_.note(scores);
    if (Config::kMaxLogits && (flags & kLastStep) != 0) publish_max_logits();
  }

  HEEDFUL_DEVICE void add_deferred(float (&scores)[kCount], int begin, int end) const {
    if constexpr (kDefersAlibi) alibi_.add(scores, begin, end);
  }

  HEEDFUL_DEVICE void apply_dropout(float (&weights)[kCount]) const {
    if constexpr (Config::kDropout) drop(weights, place(), dropout_, params_.constants);
  }

  // For the present work tile.
  HEEDFUL_DEVICE float fp8_scale(const Fp8Scale& scale) const {
    const WorkTile& work = control_.queue.at(work_use_);
    return uniform(scale_at(scale, work.sequence.batch, work.kv_head));
  }

 private:
  static constexpr bool kFp8 = is_fp8(Config::kKeyType);
  static constexpr bool kDefersAlibi = kHasOnlyAlibi<Config> && !Config::kMaxLogits;

  HEEDFUL_DEVICE WarpRows rows_of(const WorkTile& work) const {
    return Stream::tiling().warp_rows(work.tile, warp_);
  }

  HEEDFUL_DEVICE Place<false> place() const {
    const WorkTile& work = control_.queue.at(work_use_);
    const WarpRows rows = rows_of(work);
    return {params_.problem, work.sequence, work.head + rows.head, rows.first_query, step_.first()};
  }

  // How far the warp's first query is from the tile's.
  HEEDFUL_DEVICE int first_row() const {
    constexpr Tiling kTiling = Stream::tiling();
    if constexpr (kTiling.warps() % kTiling.warps_per_query() == 0)
      return kTiling.queries_per_warp() * (warp_ / kTiling.warps_per_query());
    return first_row_;
  }

  // They join the unit, by which the exponential multiplies anyway, if it stays positive and no option comes
  // between.
  HEEDFUL_DEVICE void read_fp8_scales() {
    const float factor = fp8_scale(params_.problem.q_scale) * fp8_scale(params_.problem.k_scale);
    const float unit = params_.constants.unit * factor;
    const bool joins = !Config::kScaleFirst && !Config::kSoftcap && unit > 1e-30F && unit < 1e30F;
    fp8_factor_ = joins ? 1 : factor;
    unit_ = joins ? unit : params_.constants.unit;
  }

  HEEDFUL_DEVICE void publish_max_logits() {
    const ForwardWorkTile& work = control_.queue.at(work_use_);
    const WarpRows rows = rows_of(work);
    max_logits_.publish(params_.results, unit(), work.sequence, [&](int half) {
      const int row = lane_row(half);
      return LogitRow{work.head + rows.head + (Block::kHeadRows ? row : 0),
                      rows.first_query + (Block::kHeadRows ? 0 : row),
                      row < Stream::tiling().rows_left(work.ending.rows, rows)};
    });
  }

  const ForwardParams& params_;
  typename Block::Shared& shared_;
  typename Stream::Control& control_;
  const int warp_;

  typename Block::WorkUse work_use_;
  int first_row_ = 0;
  uint32_t skew_ = 0;  // of the bias
  float fp8_factor_ = 1;
  float unit_ = 1;
  Cursor<Config::kQueryStages> query_use_;
  Cursor<Config::kStages> key_use_;
  Cursor<Stream::kBiasStages> bias_use_;
  Step step_{};
  HeadValues<Config> of_head_;
  Alibi<false> alibi_;
  Masking<Config, false, kCount, Block::kHeadRows> masking_;
  DropoutStream dropout_;
  MaxLogits<Config> max_logits_;
};

}  // namespace heedful::cuda::hopper
