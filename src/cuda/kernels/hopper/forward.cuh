// The forward pass. An item is a query tile of one head; each computing warpgroup has 64 of its rows.
//
// A warpgroup issues the scores of one step together with the output of the step before, and takes its
// softmax while they and the other warpgroups' products run. The chain runs on from item to item, so an
// item's epilogue hides behind the first step of the next.
#pragma once

#include "cuda/kernels/hopper/key_loader.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/scores/dropout.cuh"
#include "cuda/kernels/scores/modifiers.cuh"
#include "cuda/kernels/scores/softmax.cuh"
#include "cuda/kernels/scores/visibility.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Forward {
  using Params = ForwardParams;
  using Stream = KeyStream<Config>;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  static constexpr int kWarpgroups = Config::kQueryTile / 64;
  static constexpr int kThreads = kWarpgroup * (kWarpgroups + 1);
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kType;

  struct Shared {
    QueryTile q[Config::kQueryStages];
    typename Stream::Tiles tiles;
    typename Stream::Control control;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  // Warpgroups issue their products in turn. Each waits on its own named barrier and arrives on the next.
  struct Turns {
    int warpgroup;

    HEEDFUL_DEVICE void open() const {
      if (warpgroup == kWarpgroups - 1) pass();
    }
    HEEDFUL_DEVICE void take() const {
      if constexpr (Config::kTakeTurns) barrier_sync(1 + warpgroup, 2 * kWarpgroup);
    }
    HEEDFUL_DEVICE void pass() const {
      if constexpr (Config::kTakeTurns)
        barrier_arrive(warpgroup == kWarpgroups - 1 ? 1 : 2 + warpgroup, 2 * kWarpgroup);
    }
    HEEDFUL_DEVICE void close() const {
      if (warpgroup == 0) take();
    }
  };

  class Computer {
   public:
    HEEDFUL_DEVICE Computer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), control_(shared.control), warp_(warp) {}

    HEEDFUL_DEVICE void run() {
      if (!await_step()) return;
      const Turns turns{warp_ / 4};
      turns.open();
      begin_item();
      issue_scores();
      take_softmax<0>();
      pack_operands<kType>(weights_, scores_);

      Cursor<Config::kStages> value_use;
      bool accumulate = false;
      for (; await_step(); value_use.advance()) {
        const bool first = (flags_ & kFirstStep) != 0;
        const WorkQueue::Position earlier_item = item_;
        const Softmax earlier_softmax = softmax_;
        if (first) {
          item_.advance();
          query_use_.advance();
          begin_item();
        }

        turns.take();
        issue_scores();
        issue_output(value_use, accumulate);
        turns.pass();
        const Softmax::Rescale rescale = take_softmax<1>();
        pin(scores_);
        pin(softmax_.sums());
        control_.values.end_basic_block(value_use);
        finish<0>(out_, weights_);
        control_.values.release(value_use);
        pack_operands<kType>(weights_, scores_);
        if (first) {
          write_results(earlier_item, earlier_softmax);
        } else {
          rescale.apply(out_);
        }
        accumulate = !first;
      }

      issue_output(value_use, accumulate);
      finish<0>(out_, weights_);
      write_results(item_, softmax_);
      turns.close();
    }

   private:
    HEEDFUL_DEVICE Place<false> place(WorkQueue::Position item, int32_t first_key) const {
      const Work& work = control_.queue.at(item);
      return {params_.problem, work.sequence, work.head, work.tile * Config::kQueryTile + 16 * warp_,
              first_key};
    }

    HEEDFUL_DEVICE bool await_step() {
      control_.keys.wait(key_use_);
      flags_ = uniform(control_.steps[key_use_.stage()].flags);
      return flags_ != kNoMoreWork;
    }

    HEEDFUL_DEVICE void begin_item() {
      const Work& work = control_.queue.wait(item_);
      softmax_ = {};
      if constexpr (Config::kDropout)
        dropout_ = dropout_stream(params_.problem.dropout, work.sequence.batch, work.head);
      control_.queries.wait(query_use_);
    }

    HEEDFUL_DEVICE void issue_scores() {
      multiply_rows<kType>(scores_, shared_.q[query_use_.stage()], warp_ / 4 * 64,
                           shared_.tiles.k[key_use_.stage()]);
    }

    HEEDFUL_DEVICE void issue_output(Cursor<Config::kStages> use, bool accumulate) {
      control_.values.wait(use);
      multiply<kType>(out_, weights_, shared_.tiles.v[use.stage()], accumulate);
    }

    // kPending products were issued after the scores.
    template <int kPending>
    HEEDFUL_DEVICE Softmax::Rescale take_softmax() {
      const Place<false> here = place(item_, control_.steps[key_use_.stage()].first);
      Visibility<kScoreCount> visibility;
      if (hides(flags_)) visibility.template find<Config>(here, (flags_ & kPartial) != 0);

      finish<kPending>(scores_);
      control_.keys.release(key_use_);
      key_use_.advance();
      if ((flags_ & kLastStep) != 0) control_.queries.release(query_use_);

      modify<Config>(scores_, here, params_.constants);
      Stream::add_bias(scores_, shared_.tiles, control_, bias_use_, 16 * warp_);
      if (hides(flags_)) visibility.hide(scores_);
      const Softmax::Rescale rescale = softmax_.absorb(scores_, params_.constants.unit, Config::kSlack);
      if constexpr (Config::kDropout) drop(scores_, here, dropout_, params_.constants);
      return rescale;
    }

    HEEDFUL_DEVICE void write_results(WorkQueue::Position item, const Softmax& softmax) {
      const Place<false> here = place(item, 0);
      const Sequence& sequence = here.sequence;
      const View& out = params_.results.out;
      float factors[2];
      softmax.finish(factors, here, params_.results, params_.constants);
      store_rows<Config::kOutType>(
          out, out.offset(sequence.batch, here.head, sequence.q_first_row + here.first_query),
          sequence.q_length - here.first_query, Config::kValueDim, out_, factors);
      control_.queue.release(item);
    }

    const Params& params_;
    Shared& shared_;
    typename Stream::Control& control_;
    const int warp_;

    WorkQueue::Position item_;
    Cursor<Config::kQueryStages> query_use_;
    Cursor<Config::kStages> key_use_;
    Cursor<Config::kBiasStages> bias_use_;
    uint32_t flags_ = 0;
    DropoutStream dropout_;
    Softmax softmax_;
    float scores_[kScoreCount];
    uint32_t weights_[kScoreCount / 8][4];
    float out_[Stream::ValueTile::kColumns / 2] = {};
  };

  static HEEDFUL_DEVICE void load(const Params& params, Shared& shared) {
    Stream::template load<true>(params, shared.tiles, shared.control,
                                [&](const Work& work, uint32_t stage, Mbarrier& barrier) {
                                  mbarrier_arrive_expecting(barrier, QueryTile::kBytes);
                                  shared.q[stage].load(params.q, Stream::query_rows(params.problem.q, work),
                                                       barrier, Eviction::kFirst);
                                });
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k, params.v);
      shared.control.init(4 * kWarpgroups);
    }
    split_roles<kWarpgroups, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) load(params, shared);
          if (warp == 1) shared.control.queue.template serve<true>(params.schedule, Stream::tiling());
        },
        [&](int warp) { Computer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper
