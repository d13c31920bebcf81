// The forward pass. An item is a query tile of one head; each computing warpgroup has 64 of its rows.
//
// A warpgroup issues the scores of one step together with the output of the step before, and takes its
// softmax while they and the other warpgroups' products run. The chain runs on from item to item, so an
// item's epilogue hides behind the first step of the next. After that step it mostly guesses its weights: see
// Softmax::Guess.
#pragma once

#include "cuda/kernels/hopper/hiding.cuh"
#include "cuda/kernels/hopper/key_loader.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/scores/dropout.cuh"
#include "cuda/kernels/scores/modifiers.cuh"
#include "cuda/kernels/scores/softmax.cuh"

namespace heedful::cuda::hopper {

// The serving warp works out where an item's results go, which the computing warps have no time for.
struct ForwardWork : Work {
  alignas(16) Softmax::Ending ending;
  int64_t out;
};

template <class Config>
struct Forward {
  using Params = ForwardParams;
  using Stream = KeyStream<Config, ForwardWork>;
  using QueryTile = Tile<Config::kQueryTile, Config::kHeadDim>;
  static constexpr int kWarpgroups = Config::kQueryTile / 64;
  static constexpr int kThreads = kWarpgroup * (kWarpgroups + 1);
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kScoreCount = Config::kKeyTile / 2;
  static constexpr DType kType = Config::kType;
  static constexpr float kSlack = 5;  // weights stay below e^5, well within fp16

  // A warp's rows of the output wait here for the copy engine, if there is room.
  using OutTile = Tile<16, Config::kValueDim>;
  struct Queries {
    QueryTile q[Config::kQueryStages];
  };
  struct QueriesAndOutput : Queries {
    OutTile out[4 * kWarpgroups];
  };

  struct Shared : Either<Config::kWritesTiles, QueriesAndOutput, Queries>::Type {
    typename Stream::Tiles tiles;
    typename Stream::Control control;
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");

  // Left alone, the warpgroups fall into step: they share one unit while the other is idle. So they take
  // turns at the exponentials. Each waits on its own named barrier and arrives on
  // the next.
  struct Turns {
    // The widest heads leave that unit idle anyway, and have no register to spare.
    static constexpr bool kTaken = Config::kValueDim <= 192;
    int warpgroup;

    HEEDFUL_DEVICE void open() const {
      if (warpgroup == kWarpgroups - 1) pass();
    }
    HEEDFUL_DEVICE void take() const {
      if constexpr (kTaken) barrier_sync(1 + warpgroup, 2 * kWarpgroup);
    }
    HEEDFUL_DEVICE void pass() const {
      if constexpr (kTaken) barrier_arrive(1 + (warpgroup + 1U) % kWarpgroups, 2 * kWarpgroup);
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
      if (!begin_item()) return;
      const Turns turns{warp_ / 4};
      await_step();
      issue_scores();
      Softmax::Exponent exponent;
      take_scores<0>();
      move_reference(exponent);
      take_weights(exponent);
      turns.open();
      bool guesses = Config::kGuesses && softmax_.can_guess();

      Cursor<Config::kStages> value_use;
      bool accumulate = false;
      for (;; value_use.advance()) {
        const bool first = (step_.flags() & kLastStep) != 0;
        const Softmax earlier_softmax = softmax_;
        if (first) {
          item_.advance();
          query_use_.advance();
          guesses = false;
          if (!begin_item()) {
            item_ = item_.previous();
            break;
          }
        }

        await_step();
        issue_scores();
        issue_output(value_use, accumulate);
        accumulate = !first;
        take_scores<1>();

        // While the output's product runs: the first part of a guess, or the search for the largest score.
        Softmax::Guess<kScoreCount> guess;
        Softmax::Rescale rescale{};
        if (guesses) {
          turns.take();
          pin(scores_);
          softmax_.guess(guess, scores_, params_.constants.unit, 0, Config::kEarlyWeights);
          pin(guess.sums);
        } else {
          rescale = move_reference(exponent);
        }
        if (guesses && !Config::kLongTurns) turns.pass();
        finish<0>(out_, weights_);
        control_.values.release(value_use);
        if (guesses) {
          softmax_.guess(guess, scores_, params_.constants.unit, Config::kEarlyWeights, kScoreCount);
          pack_operands<kType>(weights_, guess.weights);
          pin(weights_);
          if (softmax_.accept(guess)) {
            if constexpr (Config::kLongTurns) turns.pass();
            continue;
          }
          rescale = move_reference(exponent);
        }

        if (first) {
          write_results(item_.previous(), earlier_softmax);
        } else {
          rescale.apply(out_);
        }
        if (!guesses) turns.take();
        take_weights(exponent);
        if (first) send_results(item_.previous());
        if (!guesses || Config::kLongTurns) turns.pass();
        // Scores that have just grown may well grow again, as they do under ALiBi.
        guesses = Config::kGuesses && (first || !rescale.needed) && softmax_.can_guess();
      }

      issue_output(value_use, accumulate);
      turns.close();
      finish<0>(out_, weights_);
      write_results(item_, softmax_);
      send_results(item_);
      if (Config::kWritesTiles && elect_one()) bulk_wait<0>();
    }

   private:
    HEEDFUL_DEVICE Place<false> place() const {
      const Work& work = control_.queue.at(item_);
      return {params_.problem, work.sequence, work.head, work.tile * Config::kQueryTile + 16 * warp_,
              step_.first()};
    }

    // False if there is none.
    HEEDFUL_DEVICE bool begin_item() {
      const Work& work = control_.queue.wait(item_);
      if (uniform(work.heads) == 0) return false;
      softmax_ = {};
      if constexpr (Config::kDropout)
        dropout_ = dropout_stream(params_.problem.dropout, work.sequence.batch, work.head);
      control_.queries.wait(query_use_);
      return true;
    }

    HEEDFUL_DEVICE void await_step() {
      control_.keys.wait(key_use_);
      step_ = control_.steps[key_use_.stage()];
    }

    HEEDFUL_DEVICE void issue_scores() {
      multiply_rows<kType>(scores_, shared_.q[query_use_.stage()], warp_ / 4 * 64,
                           shared_.tiles.k[key_use_.stage()]);
    }

    HEEDFUL_DEVICE void issue_output(Cursor<Config::kStages> use, bool accumulate) {
      control_.values.wait(use);
      multiply<kType>(out_, weights_, shared_.tiles.v[use.stage()], accumulate);
    }

    // While the kPending products after the scores still run.
    template <int kPending>
    HEEDFUL_DEVICE void take_scores() {
      const uint32_t flags = uniform(step_.flags());
      Hiding<Config, false, kScoreCount> hiding;
      hiding.read_tables(flags, place());

      finish<kPending>(scores_);
      control_.keys.release(key_use_);
      key_use_.advance();
      if ((flags & kLastStep) != 0) control_.queries.release(query_use_);

      modify<Config>(scores_, place(), params_.constants);
      Stream::add_bias(scores_, shared_.tiles, control_, bias_use_, 16 * warp_, params_.constants);
      hiding.hide(scores_, step_, flags, 16 * warp_);
    }

    HEEDFUL_DEVICE Softmax::Rescale move_reference(Softmax::Exponent& exponent) {
      return softmax_.move_reference(scores_, params_.constants.unit, kSlack, exponent);
    }

    // The exponentials bound this, and leave room for the sums and the rounding between them.
    HEEDFUL_DEVICE void take_weights(const Softmax::Exponent& exponent) {
      softmax_.exponentiate(scores_, exponent);
      if constexpr (Config::kDropout) drop(scores_, place(), dropout_, params_.constants);
      pack_operands<kType>(weights_, scores_);
    }

    HEEDFUL_DEVICE void write_results(Item item, const Softmax& softmax) {
      const ForwardWork& work = control_.queue.at(item);
      const View& out = params_.results.out;
      const int first_row = 16 * warp_;
      float factors[2];
      softmax.finish(factors, work.ending, first_row, params_.results, params_.constants);
      if constexpr (Config::kWritesTiles) {
        if (elect_one()) bulk_wait_read<0>();
        sync_warp();
        store_scaled<kType>(shared_.out[warp_], 0, 0, out_, factors);
      } else {
        store_rows<Config::kOutType>(out, work.out + first_row * out.row, work.ending.rows - first_row,
                                     Config::kValueDim, out_, factors);
      }
    }

    // Some time after write_results(), so that the fence has nothing left to wait for.
    HEEDFUL_DEVICE void send_results(Item item) {
      if constexpr (Config::kWritesTiles) {
        const ForwardWork& work = control_.queue.at(item);
        const int64_t stride = params_.results.out.row;
        const Rows rows = Rows::at(work.out + 16 * warp_ * stride, stride,
                                   clamped(work.ending.rows - 16 * warp_, 0, 16), 16);
        fence_shared_for_async();
        sync_warp();
        if (elect_one()) {
          shared_.out[warp_].store(params_.out, rows);
          bulk_commit();
        }
      }
      control_.queue.release(item);
    }

    const Params& params_;
    Shared& shared_;
    typename Stream::Control& control_;
    const int warp_;

    Item item_;
    Cursor<Config::kQueryStages> query_use_;
    Cursor<Config::kStages> key_use_;
    Cursor<Stream::kBiasStages> bias_use_;
    Step step_;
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

  static HEEDFUL_DEVICE void serve(const Params& params, Shared& shared) {
    shared.control.queue.template serve<true>(params.schedule, Stream::tiling(), [&](ForwardWork& work) {
      const Sequence& sequence = work.sequence;
      const int32_t query = work.tile * Config::kQueryTile;
      work.ending = Softmax::Ending::at({params.problem, sequence, work.head, query, 0}, params.results);
      work.out = params.results.out.offset(sequence.batch, work.head, sequence.q_first_row + query);
    });
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k, params.v);
      shared.control.init(kWarpgroups * kWarpgroup);
    }
    split_roles<kWarpgroups, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) {
            load(params, shared);
          } else if (warp == 1) {
            serve(params, shared);
          }
        },
        [&](int warp) { Computer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper
