// The forward pass with both products in e4m3. Each consumer warpgroup has 64 rows of the query tile.
//
// e4m3 spans few powers of two, and the tensor cores sum it with about 14 bits. So the sum has two levels.
// Each step is a softmax of its own, whose P V starts from zero; ordinary fp32 arithmetic then adds it to O.
// That product takes the registers of S, so only the ping-pong overlaps products and exponentials.
#pragma once

#include "cuda/kernels/hopper/forward_results.cuh"
#include "cuda/kernels/hopper/forward_scores.cuh"
#include "cuda/kernels/ptx/fp8.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Fp8Forward {
  using Params = ForwardParams;
  using Block = ForwardBlock<Config>;
  using Shared = typename Block::Shared;
  static constexpr int kThreads = kWarpgroup * (Block::kWarpgroups + 1);
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr int kOutCount = TransposedValueTile<Config>::kRows / 2;
  static constexpr int kColumnCount = kOutCount - (Config::kSumsByProduct ? 8 : 0);
  // A wide O leaves room only for a piece of P V.
  static constexpr int kPiece = Config::kValueDim <= 128 ? kOutCount : 32;
  // A step's largest weight is 2^8, the largest power of two in e4m3.
  static constexpr float kLargestWeightPower = 8;

  class Consumer {
   public:
    HEEDFUL_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          ping_pong_{warp / 4},
          scorer_(params, shared, warp),
          writer_(params, shared, warp) {}

    HEEDFUL_DEVICE void run() {
      ping_pong_.open();
      for (Work work = scorer_.begin_work(); work != Work::kNone;) {
        const bool idle = Config::kSkipsIdleRows && work == Work::kIdle;
        work = idle ? scorer_.skip_work(ping_pong_, value_use_) : take_work();
      }
      ping_pong_.close();
      writer_.drain();
    }

   private:
    HEEDFUL_DEVICE Work take_work() {
      softmax_ = {};
      clear(out_);
      do {
        scorer_.await_step();
        scorer_.issue(scores_);
        scorer_.template take<0>(scores_);
        take_weights();
        take_output();
      } while (!scorer_.is_last_step());
      if constexpr (Config::kSumsByProduct) softmax_.set_sums(out_[kColumnCount], out_[kColumnCount + 2]);
      const float scale = scorer_.fp8_scale(params_.problem.v_scale);
      HEEDFUL_UNROLL
      for (int i = 0; i < kColumnCount; ++i) out_[i] *= scale;
      writer_.write(scorer_.work_use(), softmax_, part_of<0, kColumnCount>(out_));
      writer_.send(scorer_.work_use());
      return scorer_.next_work();
    }

    HEEDFUL_DEVICE void take_weights() {
      scale_ = softmax_.find_step_scale(scores_, scorer_.unit(), kLargestWeightPower, out_);
      ping_pong_.take();
      // Here, since it ends a basic block: ptxas would hoist the exponentials above the turn.
      shared_.control.values.wait(value_use_);
      pin(scale_.exponent.offsets);
      const float sum = softmax_.exponentiate(scores_, scale_);
      scorer_.apply_dropout(scores_);
      // A register takes four of a row's weights that are not neighbours; TransposeValues orders V to suit.
      HEEDFUL_UNROLL
      for (int n = 0; n < kScoreCount / 4; ++n) {
        const int i = n / 2 * 8 + n % 2 * 2;
        weights_[n / 4][n % 4] = pack_e4m3(scores_[i], scores_[i + 1], scores_[i + 4], scores_[i + 5]);
      }
      pin(weights_);
      ping_pong_.pass(Config::kSumsByProduct ? 0 : sum);
    }

    HEEDFUL_DEVICE void take_output() {
      constexpr int kPieces = kOutCount / kPiece;
      constexpr int kBuffers = lesser(kPieces, 2);
      float pieces[kBuffers][kPiece];
      const auto issue = [&](int n) {
        // A product that may read an earlier piece takes its registers, where ptxas would look for others.
        const bool never = n >= kBuffers && scorer_.hidden_false();
        multiply_rows<Config::kValueType>(pieces[n % kBuffers], weights_, values(), 2 * n * kPiece, never);
      };
      issue(0);
      if constexpr (kBuffers > 1) issue(1);
      HEEDFUL_UNROLL
      for (int n = 0; n < kPieces; ++n) {
        if (n + 1 < kPieces) {
          finish<kBuffers - 1>(pieces[n % kBuffers]);
        } else {
          finish<0>(pieces[n % kBuffers], weights_);
          release_values();
        }
        add(pieces[n % kBuffers], n * kPiece);
        if (n + kBuffers < kPieces) issue(n + kBuffers);
      }
    }

    HEEDFUL_DEVICE const auto& values() const { return shared_.tiles.v[value_use_.stage()]; }

    HEEDFUL_DEVICE void release_values() {
      shared_.control.values.release(value_use_);
      value_use_.advance();
    }

    HEEDFUL_DEVICE void add(const float (&piece)[kPiece], int first) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i)
        out_[first + i] = multiply_add(piece[i], scale_.factors[half_of(i)], out_[first + i]);
    }

    const Params& params_;
    Shared& shared_;
    const PingPong<Block::kWarpgroups> ping_pong_;
    Scorer<Config> scorer_;
    const RowWriter<Config> writer_;
    Cursor<Config::kStages> value_use_;
    Softmax softmax_;
    float scores_[kScoreCount];
    uint32_t weights_[kScoreCount / 16][4];
    Softmax::StepScale scale_;
    float out_[kOutCount];
  };

  static HEEDFUL_DEVICE void run(const Params& params) { Block::template run<Consumer>(params); }
};

}  // namespace heedful::cuda::hopper
