// The forward pass in 16 bits, for heads up to 256. Each consumer warpgroup has 64 rows of the query tile.
//
// In step j a warpgroup issues S(j) = Q K(j)' together with O += P(j - 1) V(j - 1), and turns S(j) into P(j)
// while that product and the other warpgroups' run. With kChains that runs on from work tile to work tile, so
// an epilogue hides behind the first step of the next. docs/kernels.md draws the schedule.
#pragma once

#include "cuda/kernels/hopper/forward_results.cuh"
#include "cuda/kernels/hopper/forward_scores.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Forward {
  using Params = ForwardParams;
  using Block = ForwardBlock<Config>;
  using Shared = typename Block::Shared;
  // The widest heads leave the exponentials' unit idle anyway, and have no register to spare.
  using OwnPingPong = PingPong<Block::kWarpgroups, (Config::kValueDim <= 192 && Block::kWarpgroups > 1)>;
  static constexpr int kThreads = kWarpgroup * (Block::kWarpgroups + 1);
  static constexpr int kBlocksPerMultiprocessor = Config::kResidentBlocks;
  // With one stage, the next Q is still on its way when a work tile ends, and the epilogue covers that.
  static constexpr bool kChains = Config::kQueryStages > 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kValueType;
  // A step that searches moves the running maxima early, which spares later speculations from failing.
  static constexpr float kSlack = Config::kInvariant ? Softmax::kSpeculationSlack<kType> : 5;

  class Consumer {
   public:
    HEEDFUL_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : shared_(shared),
          ping_pong_{warp / 4},
          scorer_(params, shared, warp),
          writer_(params, shared, warp) {}

    HEEDFUL_DEVICE void run() {
      ping_pong_.open();
      for (Work work = scorer_.begin_work(); work != Work::kNone;) {
        const bool idle = Config::kSkipsIdleRows && work == Work::kIdle;
        work = idle ? scorer_.skip_work(ping_pong_, value_use_) : take_chain();
        if constexpr (kChains && !Config::kSkipsIdleRows) break;
      }
      ping_pong_.close();
      writer_.drain();
    }

   private:
    // Takes work tiles for as long as they have rows for it, and returns what the next has.
    HEEDFUL_DEVICE Work take_chain() {
      // Prologue: P(0).
      softmax_ = {};
      scorer_.await_step();
      scorer_.issue(scores_);
      Softmax::Exponent exponent;
      scorer_.template take<0>(scores_);
      update_max(exponent);
      ping_pong_.take();
      take_weights(exponent);
      ping_pong_.pass();
      bool speculates = Config::kSpeculates && softmax_.can_speculate();

      Work next = Work::kNone;
      bool accumulate = false;
      for (;; value_use_.advance()) {
        // 1. After a work tile's last step, move on to the next.
        if (!kChains && scorer_.is_last_step()) break;
        const bool new_work = kChains && scorer_.is_last_step();
        const Softmax finished = softmax_;
        if (new_work) {
          speculates = false;
          next = scorer_.next_work();
          if (next != Work::kRows) break;
          softmax_ = {};
        }

        // 2. Issue S(j) and O += P(j - 1) V(j - 1). Then wait for S(j), and apply the modifiers and masks.
        scorer_.await_step();
        scorer_.issue(scores_);
        issue_output(accumulate);
        accumulate = !new_work;
        scorer_.template take<1, true>(scores_);

        // 3. While O's product runs: the start of a speculative softmax, or the search for the maximum.
        Softmax::Speculation<kScoreCount> speculation;
        Softmax::Rescale rescale{};
        if (speculates) {
          ping_pong_.take();
          begin_speculation(speculation);
        } else {
          scorer_.add_deferred(scores_, 0, kScoreCount);
          rescale = update_max(exponent);
        }
        if (speculates && !Config::kLongPingPong) ping_pong_.pass();
        finish_output();

        // 4. P(j - 1)'s registers are free, so the speculation can end. Most steps end with it.
        if (speculates) {
          if (end_speculation(speculation)) {
            if constexpr (Config::kLongPingPong) ping_pong_.pass();
            continue;
          }
          rescale = update_max(exponent);
        }

        // 5. Otherwise O is rescaled, or is a finished work tile's, and P(j) comes from the new maximum.
        if (new_work) {
          writer_.write(scorer_.work_use().previous(), finished, out_);
        } else {
          rescale.apply(out_);
        }
        if (!speculates) ping_pong_.take();
        take_weights(exponent);
        if (new_work) writer_.send(scorer_.work_use().previous());
        if (!speculates || Config::kLongPingPong) ping_pong_.pass();
        // Scores that have just grown may well grow again.
        speculates = Config::kSpeculates && (new_work || !rescale.needed) && softmax_.can_speculate();
      }

      // Epilogue: the last O += P V.
      issue_output(accumulate);
      finish_output();
      value_use_.advance();
      const auto last = kChains ? scorer_.work_use().previous() : scorer_.work_use();
      writer_.write(last, softmax_, out_);
      writer_.send(last);
      return kChains ? next : scorer_.next_work();
    }

    HEEDFUL_DEVICE void issue_output(bool accumulate) {
      shared_.control.values.wait(value_use_);
      multiply<kType>(out_, weights_, shared_.tiles.v[value_use_.stage()], accumulate);
    }

    HEEDFUL_DEVICE void finish_output() {
      finish<0>(out_, weights_);
      shared_.control.values.release(value_use_);
    }

    HEEDFUL_DEVICE Softmax::Rescale update_max(Softmax::Exponent& exponent) {
      return softmax_.update_max<Config::kInvariant>(scores_, scorer_.unit(), kSlack, exponent);
    }

    HEEDFUL_DEVICE void begin_speculation(Softmax::Speculation<kScoreCount>& speculation) {
      pin(scores_);
      scorer_.add_deferred(scores_, 0, Config::kEarlyWeights);
      softmax_.speculate(speculation, scores_, scorer_.unit(), 0, Config::kEarlyWeights);
      pin(speculation.sums);
    }

    // False if the running maximum no longer serves.
    HEEDFUL_DEVICE bool end_speculation(Softmax::Speculation<kScoreCount>& speculation) {
      scorer_.add_deferred(scores_, Config::kEarlyWeights, kScoreCount);
      softmax_.speculate(speculation, scores_, scorer_.unit(), Config::kEarlyWeights, kScoreCount);
      pack_operands<kType>(weights_, speculation.weights);
      pin(weights_);
      return softmax_.accept<kType>(speculation);
    }

    // The exponentials bound this, and leave room for the sums and the rounding between them.
    HEEDFUL_DEVICE void take_weights(const Softmax::Exponent& exponent) {
      softmax_.exponentiate<Config::kInvariant>(scores_, exponent);
      scorer_.apply_dropout(scores_);
      pack_operands<kType>(weights_, scores_);
    }

    Shared& shared_;
    const OwnPingPong ping_pong_;
    Scorer<Config> scorer_;
    const RowWriter<Config> writer_;
    Cursor<Config::kStages> value_use_;
    Softmax softmax_;
    float scores_[kScoreCount];
    uint32_t weights_[kScoreCount / 8][4];
    float out_[round_up(Config::kValueDim, 16) / 2] = {};
  };

  static HEEDFUL_DEVICE void run(const Params& params) { Block::template run<Consumer>(params); }
};

}  // namespace heedful::cuda::hopper
