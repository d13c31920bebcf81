// The forward pass in fp32. Each consumer warpgroup has 64 rows of the query tile, and waits for each of its
// products: they are three times as long as in 16 bits, so the other warpgroups' cover its arithmetic.
#pragma once

#include "cuda/kernels/hopper/forward_results.cuh"
#include "cuda/kernels/hopper/forward_scores.cuh"
#include "cuda/kernels/hopper/fp32/products.cuh"

namespace heedful::cuda::hopper::fp32 {

template <class Config>
struct Forward {
  using Params = ForwardParams;
  using Block = ForwardBlock<In16Bits<Config>>;
  using Shared = typename Block::Shared;
  static constexpr int kThreads = kWarpgroup * (Block::kWarpgroups + 1);
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr float kSlack = 5;

  class Consumer {
   public:
    HEEDFUL_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          warp_(warp),
          ping_pong_{warp / 4},
          scorer_(params, shared, warp),
          writer_(params, shared, warp) {}

    HEEDFUL_DEVICE void run() {
      ping_pong_.open();
      for (Work work = scorer_.begin_work(); work != Work::kNone;)
        work = work == Work::kIdle ? scorer_.skip_work(ping_pong_, use_) : take_work();
      ping_pong_.close();
    }

   private:
    HEEDFUL_DEVICE Work take_work() {
      auto& control = shared_.control;
      const WorkTile& work = control.queue.at(scorer_.work_use());
      const OwnRows<Config, kOfHeadDim, typename Block::QueryTile> queries(params_, work, scorer_.q(),
                                                                           16 * warp_);
      Softmax softmax;
      WeightedSum<Config, kOfValueDim> out;
      do {
        float scores[kScoreCount];
        scorer_.await_step();
        queries.issue(scores, scorer_.k(), scorer_.hidden_false() ? 1 : 0);
        const StreamedScales<kScoreCount> scales(control.row_scales[use_.stage()]);
        ping_pong_.take();
        finish<0>(scores);
        queries.unscale(scores, scales);
        scorer_.template take<0>(scores);

        Softmax::Exponent exponent;
        softmax.update_max<false>(scores, scorer_.unit(), kSlack, exponent).apply(out.sums);
        softmax.exponentiate<true>(scores, exponent);  // which sums a step's weights apart
        scorer_.apply_dropout(scores);
        out.add(
            scores, scales, shared_.tiles.v[use_.stage()],
            [&] {
              control.values.wait(use_);
              ping_pong_.pass();
            },
            [&] { control.values.release(use_); });
        use_.advance();
      } while (!scorer_.is_last_step());

      out.unscale(params_, work);
      float factors[2];
      writer_.write_totals(scorer_.work_use(), softmax, factors);
      writer_.write_columns(scorer_.work_use(), {0, Config::kValueDim}, out.sums, factors);
      writer_.send(scorer_.work_use());
      return scorer_.next_work();
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
    const PingPong<Block::kWarpgroups, Config::kPingPong> ping_pong_;
    Scorer<In16Bits<Config>> scorer_;
    const RowWriter<In16Bits<Config>> writer_;
    Cursor<Config::kStages> use_;
  };

  static HEEDFUL_DEVICE void run(const Params& params) { Block::template run<Consumer>(params); }
};

}  // namespace heedful::cuda::hopper::fp32
