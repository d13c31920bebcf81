// The forward pass for heads above 256, whose query tile has 64 rows. O alone fills half of the registers, so
// the consumers have two roles. One warpgroup computes S and P, and two others each keep half of O's columns.
//
// Reading Q from shared memory would take longer than its product with so few keys. So most of Q lies in the
// first warpgroup's registers. docs/kernels.md draws the schedule.
#pragma once

#include "cuda/kernels/hopper/forward_results.cuh"
#include "cuda/kernels/hopper/forward_scores.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct WideForward {
  using Params = ForwardParams;
  using Block = ForwardBlock<Config>;
  static constexpr int kThreads = 4 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr int kOwnColumns = Config::kValueDim / 2;
  static constexpr int kOutputRegisters = 160;
  static constexpr int kScoreRegisters = 512 - 2 * kOutputRegisters - Config::kHelperRegisters;
  static constexpr DType kType = Config::kValueType;
  static_assert(Config::kQueryTile == 64 && !Config::kWritesTiles && !Config::kSkipsIdleRows);

  // What comes with P, for the two rows of four lanes.
  struct alignas(16) RowFactors {
    float rescale[2];
    float normalise[2];  // negative until the work tile's last step
  };

  struct Shared {
    typename Block::Shared block;
    Tile<64, 2 * Config::kKeyTile> weights;  // two stages, side by side
    RowFactors factors[2][32];
    Pipe<2> handover;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  class ScoreWarp {
   public:
    HEEDFUL_DEVICE ScoreWarp(const Params& params, Shared& shared, int warp)
        : shared_(shared),
          warp_(warp),
          scorer_(params, shared.block, warp),
          writer_(params, shared.block, warp) {}

    HEEDFUL_DEVICE void run() {
      for (Work work = scorer_.begin_work(); work != Work::kNone; work = scorer_.next_work()) {
        HEEDFUL_UNROLL
        for (int n = 0; n < Config::kHeldColumns / 16; ++n)
          load_matrices(q_[n], scorer_.q().address(16 * warp_ + lane() % 16, 16 * n + lane() / 16 * 8));
        Softmax softmax;
        for (bool first = true, last = false; !last; first = false, use_.advance()) {
          float scores[kScoreCount];
          scorer_.await_step();
          fence_shared_for_async();  // for the last step's P, and for gathered keys
          issue_scores(scores, !first);
          last = scorer_.is_last_step();
          scorer_.template take<0>(scores);
          pin(q_);
          take_weights(scores, softmax, last);
        }
        fence_shared_for_async();
        hand_over();
        writer_.send(scorer_.work_use());
      }
    }

   private:
    // P(j - 1) is held back until S(j) is under way, so that its product runs beside the softmax of S(j).
    HEEDFUL_DEVICE void issue_scores(float (&scores)[kScoreCount], bool holds_weights) {
      constexpr int kHeld = Config::kHeldColumns;
      multiply_rows<Config::kKeyType>(scores, q_, scorer_.k(), 0, false);
      if (holds_weights) hand_over();
      if constexpr (kHeld < Config::kHeadDim)
        multiply_rows<Config::kKeyType>(scores, scorer_.q(), 0, scorer_.k(), true, {kHeld, Config::kHeadDim});
      shared_.handover.acquire(use_);  // while the warp would only wait for S
    }

    HEEDFUL_DEVICE void take_weights(float (&scores)[kScoreCount], Softmax& softmax, bool last) {
      constexpr float kSlack = 5;
      const Softmax::Rescale rescale = softmax.absorb(scores, scorer_.unit(), kSlack);
      scorer_.apply_dropout(scores);
      uint32_t weights[kScoreCount / 8][4];
      pack_operands<kType>(weights, scores);
      store_operands(shared_.weights, 16 * warp_, weights, {0, Config::kKeyTile},
                     use_.stage() * Config::kKeyTile);
      RowFactors factors{{rescale.factors[0], rescale.factors[1]}, {-1, -1}};
      if (last) writer_.write_totals(scorer_.work_use(), softmax, factors.normalise);
      if (lane_column() == 0) shared_.factors[use_.stage()][8 * warp_ + lane() / 4] = factors;
    }

    HEEDFUL_DEVICE void hand_over() { mbarrier_arrive(shared_.handover.filled[use_.previous().stage()]); }

    Shared& shared_;
    const int warp_;
    Scorer<Config> scorer_;
    const RowWriter<Config> writer_;
    Cursor<2> use_;
    uint32_t q_[Config::kHeldColumns / 16][4];
  };

  // `warp` counts within the warpgroup, whose columns begin at `first_column`.
  static HEEDFUL_DEVICE void sum_outputs(const Params& params, Shared& shared, int warp, int first_column) {
    // One instruction may not name more registers than a thread has at the launch, so O comes in two parts.
    constexpr int kCount = kOwnColumns / 2;
    constexpr int kFirstCount = lesser(kCount, 64);
    constexpr Range kKeys{0, Config::kKeyTile};
    auto& control = shared.block.control;
    auto& value_pipe = Config::kValuesInKeys ? control.keys : control.values;
    const auto& stages = Block::Stream::value_stages(shared.block.tiles);
    const RowWriter<Config> writer(params, shared.block, warp);
    Cursor<2> use;
    Cursor<Config::kStages> value_use;
    for (typename Block::WorkUse work_use; uniform(control.queue.wait(work_use).heads) != 0;
         work_use.advance()) {
      float out[kCount];
      clear(out);
      RowFactors factors;
      do {
        value_pipe.wait(value_use);
        if constexpr (Config::kGathers && !Config::kValuesInKeys) fence_shared_for_async();
        shared.handover.wait(use);
        factors = shared.factors[use.stage()][8 * warp + lane() / 4];
        const bool rescales = any_lane(factors.rescale[0] != 1 || factors.rescale[1] != 1);
        Softmax::Rescale{rescales, {factors.rescale[0], factors.rescale[1]}}.apply(out);
        const auto weights = columns_of<Config::kKeyTile>(shared.weights, use.stage() * Config::kKeyTile);
        const auto& values = stages[value_use.stage()];
        multiply<kType>(part_of<0, kFirstCount>(out), weights, 0,
                        columns_of<2 * kFirstCount>(values, first_column), true, kKeys);
        if constexpr (kFirstCount < kCount) {
          multiply<kType>(part_of<kFirstCount, kCount>(out), weights, 0,
                          columns_of<2 * (kCount - kFirstCount)>(values, first_column + 2 * kFirstCount),
                          true, kKeys);
        }
        finish<0>(out);
        value_pipe.release(value_use);
        shared.handover.release(use);
        value_use.advance();
        use.advance();
      } while (uniform(factors.normalise[0]) < 0);
      writer.write_columns(work_use, {first_column, first_column + kOwnColumns}, out, factors.normalise);
      writer.send(work_use);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k, params.v);
      shared.block.control.init(kWarpgroup, 2 * kWarpgroup);
      shared.handover.init(2 * kWarpgroup, kWarpgroup);
    }
    split_three_roles<Config::kHelperRegisters, kScoreRegisters, kOutputRegisters>(
        [&](int warp) { Block::help(warp, params, shared.block); },
        [&](int warp) { ScoreWarp(params, shared, warp).run(); },
        [&](int warp) { sum_outputs(params, shared, warp % 4, warp / 4 * kOwnColumns); });
  }
};

}  // namespace heedful::cuda::hopper
