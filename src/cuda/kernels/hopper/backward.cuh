// The backward pass for head sizes up to 128. An item is a tile of 128 keys, for some query heads of their
// group; each of two computing warpgroups keeps dK and dV of 64 keys in registers.
//
// Scores are computed transposed, so that the weights and their gradients feed dV and dK from registers. The
// gradients also go through shared memory into this tile's part of dQ, which joins a shared sum.
#pragma once

#include "cuda/kernels/hopper/backward_rounds.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/transposed_step.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Backward {
  using Params = BackwardParams;
  using Stream = QueryStream<Config>;
  using Step = TransposedStep<Config>;
  using Rounds = BackwardRounds<Config>;
  using Stage = typename Rounds::Stage;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr DType kType = Config::kType;
  static constexpr int kScoreCount = Config::kQueryTile / 2;
  // The warpgroups split dQ by rows if it has 128, and else by columns.
  static constexpr bool kSplitRows = Config::kQueryTile == 128;
  static constexpr int kQueryCount = Rounds::kQueryCount;

  struct Shared {
    typename Stream::Tiles tiles;
    Tile<Config::kKeyTile, Config::kQueryTile> score_gradients;
    Stage stages[Outlet::kStages];
    alignas(1024) typename Stream::StatisticsStages statistics;
    typename Stream::Control control;
    Outlet outlet;
    Mbarrier gradients_read;  // computing warps arrive after dQ, and wait before they overwrite its operand
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");
  static constexpr int kGradientsWritten = 1;  // the named barrier that both warpgroups pass before dQ

  class Computer {
   public:
    HEEDFUL_DEVICE Computer(const Params& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          control_(shared.control),
          warp_(warp),
          step_(params, shared.statistics, shared.control, 16 * warp),
          outlet_(shared.outlet, shared.stages) {}

    HEEDFUL_DEVICE void run() {
      for (Item item;; item.advance()) {
        const Work& work = control_.queue.wait(item);
        if (uniform(work.heads) == 0) return;
        step_.begin(query_use_);
        if ((uniform(step_.flags()) & kNoWork) == 0) {
          take_steps(work);
        } else {
          clear(d_k_);
          clear(d_v_);
          control_.queries.release(query_use_);
          query_use_.advance();
        }
        write_key_gradients(work, duty_in(uniform(step_.flags()), kKeyDutyShift));
        control_.queue.release(item);
      }
    }

   private:
    using Operands = uint32_t[kScoreCount / 8][4];

    HEEDFUL_DEVICE void take_steps(const Work& work) {
      step_.begin_item();
      control_.values.wait(key_use_.values);
      control_.keys.wait(key_use_.keys);
      for (uint32_t flags = 0; (flags & kLastStep) == 0;) {
        flags = uniform(step_.flags());
        if (Stream::kMarksIdle && (flags & kIdle << warp_ / 4) != 0) {
          take_idle_step(work, flags);
        } else {
          take_step(work, flags);
        }
      }
      key_use_.advance();
    }

    // Issuing a product blocks until all but about four of its instructions are done, so arithmetic overlaps
    // only what was issued just before it.
    HEEDFUL_DEVICE void take_step(const Work& work, uint32_t flags) {
      const int first_row = warp_ / 4 * 64;
      const auto& q = shared_.tiles.q[query_use_.stage()];
      const auto& d_out = shared_.tiles.d_out[query_use_.stage()];
      const bool accumulate = (flags & kFirstStep) == 0;
      float weights[kScoreCount];
      float gradients[kScoreCount];
      step_.seed_scores(weights);
      step_.seed_gradients(gradients);
      multiply_rows<kType>(weights, shared_.tiles.k[key_use_.keys.stage()], first_row, q, Step::kSeedsScores);
      multiply_rows<kType>(gradients, shared_.tiles.v, first_row, d_out, Step::kSeedsGradients);
      outlet_.hand_over();
      step_.read_tables(work);
      finish<1>(weights);
      step_.take_scores(weights, work, shared_.tiles, bias_use_);

      Operands packed_weights;
      Operands packed_gradients;
      if constexpr (Config::kDropout) {
        // The draws are made once, for the weights and their gradients together.
        step_.exponentiate(weights);
        pin(weights);
        control_.queries.end_basic_block(query_use_);
        finish<0>(gradients);
        step_.differentiate(gradients, weights, work);
        pack_operands<kType>(packed_weights, weights);
        multiply<kType>(d_v_, packed_weights, d_out, accumulate);
        pack_operands<kType>(packed_gradients, gradients);
        share_gradients(packed_gradients, {0, Config::kQueryTile}, flags);
      } else {
        // Each piece of dV runs while the next is exponentiated.
        constexpr int kPiece = Config::kQueryTile / Config::kValuePieces;
        HEEDFUL_UNROLL
        for (int query = 0; query < Config::kQueryTile; query += kPiece) {
          step_.take_weights(weights, packed_weights, query / 2, (query + kPiece) / 2);
          multiply<kType>(d_v_, packed_weights, d_out, accumulate, {query, query + kPiece});
          if (query == 0) finish<1>(gradients);
          HEEDFUL_UNROLL
          for (int i = query / 2; i < (query + kPiece) / 2; ++i) gradients[i] *= weights[i];
          pack_operands<kType>(packed_gradients, gradients, query / 2, (query + kPiece) / 2);
          share_gradients(packed_gradients, {query, query + kPiece}, flags);
        }
      }
      // dK has no need of the other warpgroup: a part of it covers the barrier, and the rest dQ's way out.
      constexpr int kBefore = 32;
      multiply<kType>(d_k_, packed_gradients, q, accumulate, {0, kBefore});
      end_step<1>(
          work, flags,
          [&] { multiply<kType>(d_k_, packed_gradients, q, true, {kBefore, Config::kQueryTile}); },
          packed_weights, packed_gradients);
    }

    // The warpgroup's keys are all hidden, so it only has its share of dQ to compute.
    HEEDFUL_DEVICE void take_idle_step(const Work& work, uint32_t flags) {
      outlet_.hand_over();
      if ((flags & kFirstStep) != 0) {
        clear(d_k_);
        clear(d_v_);
      }
      if constexpr (Stream::kTiledBias) {
        control_.bias.wait(bias_use_);
        control_.bias.release(bias_use_);
        bias_use_.advance();
      }
      share_gradients({}, {0, Config::kQueryTile}, flags);
      end_step<0>(work, flags, [] {});
    }

    // Computes dQ and sends it on its way. issue_rest() commits kRest more products, which `operands` feed.
    template <int kRest, class IssueRest, class... Registers>
    HEEDFUL_DEVICE void end_step(const Work& work, uint32_t flags, IssueRest issue_rest,
                                 Registers&... operands) {
      fence_shared_for_async();
      barrier_sync(kGradientsWritten, 2 * kWarpgroup);
      float d_q[kQueryCount];
      multiply_columns<kType>(d_q, shared_.score_gradients, kSplitRows ? warp_ / 4 * 64 : 0,
                              shared_.tiles.k[key_use_.keys.stage()], first_query_column());
      const bool last = (flags & kLastStep) != 0;
      const Duty duty = duty_in(flags, kQueryDutyShift);
      const Place<true> place = step_.place(work);
      const Cursor<Config::kStages> use = query_use_;
      query_use_.advance();
      issue_rest();
      // Shared memory is slow to answer now, but the warp would only wait for the products anyway.
      if (!last) step_.begin(query_use_);

      finish<kRest>(d_q);
      mbarrier_arrive(shared_.gradients_read);
      if (last) control_.keys.release(key_use_.keys);
      write_query_gradient(place, d_q, duty);
      if constexpr (kRest > 0) finish<0>(d_v_, d_k_, operands...);
      control_.queries.release(use);
      if (last) outlet_.hand_over();
    }

    // After v.d_out is done.
    HEEDFUL_DEVICE void share_gradients(const Operands& gradients, Range queries, uint32_t flags) {
      if (queries.begin == 0) {
        if ((flags & kLastStep) != 0) control_.values.release(key_use_.values);
        mbarrier_wait(shared_.gradients_read, gradients_parity_);
        gradients_parity_ ^= 1;
      }
      store_operands(shared_.score_gradients, 16 * warp_, gradients, queries);
    }

    HEEDFUL_DEVICE int first_query_column() const { return kSplitRows ? 0 : warp_ / 4 * 2 * kQueryCount; }

    HEEDFUL_DEVICE void write_query_gradient(const Place<true>& place, float (&d_q)[kQueryCount], Duty duty) {
      if (duty != Duty::kNone) outlet_.exchange(d_q, duty == Duty::kTake);
      if (duty == Duty::kGive) return;
      const int first_row = 16 * (kSplitRows ? warp_ : warp_ % 4);
      const float factors[2] = {params_.constants.scale, params_.constants.scale};
      if constexpr (Config::kWritesTiles) {
        outlet_.begin_round(false);
        store_scaled<kType>(outlet_.stage().template as<typename Stream::QueryTile>(), first_row,
                            first_query_column(), d_q, factors);
        outlet_.end_round();
      } else {
        const View& to = params_.gradients.d_q;
        const Sequence& sequence = place.sequence;
        const int32_t query = place.first_query + first_row;
        store_rows<Config::kGradientType>(
            to, to.offset(sequence.batch, place.head, sequence.q_first_row + query) + first_query_column(),
            to.given() ? sequence.q_length - query : 0, Config::kHeadDim - first_query_column(), d_q,
            factors);
      }
    }

    HEEDFUL_DEVICE void write_key_gradients(const Work& work, Duty duty) {
      if (duty != Duty::kNone) {
        outlet_.exchange(d_v_, duty == Duty::kTake);
        outlet_.exchange(d_k_, duty == Duty::kTake);
      }
      outlet_.hand_over();
      if (duty == Duty::kGive) return;
      const float of_values = params_.constants.keep_scale;
      const float of_keys = params_.constants.scale;
      if constexpr (Config::kWritesTiles) {
        outlet_.begin_round(false);
        store_scaled<kType>(outlet_.stage().template as<typename Stream::ValueTile>(), 16 * warp_, 0, d_v_,
                            {of_values, of_values});
        if constexpr (!Rounds::kWritesBoth) {
          outlet_.end_round();
          outlet_.begin_round(false);
        }
        store_scaled<kType>(Rounds::key_tile(outlet_.stage()), 16 * warp_, 0, d_k_, {of_keys, of_keys});
        outlet_.end_round();
        outlet_.hand_over();
      } else {
        const Gradients& to = params_.gradients;
        store_key_rows<Config>(to.d_v, work, work.kv_head, 16 * warp_, Config::kValueDim, d_v_, of_values);
        store_key_rows<Config>(to.d_k, work, work.kv_head, 16 * warp_, Config::kHeadDim, d_k_, of_keys);
      }
    }

    const Params& params_;
    Shared& shared_;
    typename Stream::Control& control_;
    const int warp_;
    Step step_;
    Outlet::User<Stage> outlet_;

    typename Stream::KeyUse key_use_;
    Cursor<Config::kStages> query_use_;
    Cursor<1> bias_use_;
    uint32_t gradients_parity_ = 1;
    float d_k_[Rounds::kKeyCount] = {};
    float d_v_[Rounds::kValueCount] = {};
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      if (params.problem.q.data != nullptr) prefetch_tensor_maps(params.q, params.k, params.v, params.d_out);
      shared.control.init(2 * kWarpgroup, 2 * kWarpgroup);
      shared.outlet.init();
      mbarrier_init(shared.gradients_read, 2 * kWarpgroup);
    }
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) {
            Rounds rounds(params, shared.outlet);
            Stream::load(params, shared.tiles, shared.statistics, shared.control, rounds);
            rounds.stop();
          } else if (warp == 1) {
            shared.control.queue.template serve<false>(params.schedule, Stream::tiling());
          } else {
            Stage& stage = shared.stages[warp - 2];
            shared.outlet.carry(warp - 2, shared_address(&stage), [&](const Outlet::Results& results) {
              Rounds::write(params, stage, results);
            });
          }
        },
        [&](int warp) { Computer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper
