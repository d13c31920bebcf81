// The backward pass for head sizes up to 192, and value sizes up to 128. A work tile is a tile of 128 keys,
// for some query heads of their group; each of two consumer warpgroups keeps dK and dV of 64 keys in
// registers.
//
// Scores are computed transposed, so that the weights and their gradients feed dV and dK from registers. The
// gradients also go through shared memory into this tile's part of dQ, which joins a shared sum.
#pragma once

#include "cuda/kernels/hopper/backward_rounds.cuh"
#include "cuda/kernels/hopper/diagonal_sums.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/transposed_step.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Backward {
  using Params = FusedParams;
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
  // dK and dV then leave 40 registers for other products, which therefore come in parts.
  static constexpr bool kHead192 = Config::kHeadDim > 128;

  struct Shared {
    typename Stream::Tiles tiles;
    Tile<Config::kKeyTile, Config::kQueryTile> score_gradients;
    Stage stages[Reduction::kStages];
    alignas(1024) typename Stream::StatisticsStages statistics;
    typename Stream::Control control;
    Reduction reduction;
    Mbarrier gradients_read;  // consumer warps arrive after dQ, and wait before they overwrite its operand
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");
  static constexpr int kGradientsWritten = 1;  // the named barrier that both warpgroups pass before dQ
  static constexpr int kScoresIssued = 2;      // the first warpgroup arrives after S and dP; the second waits

  class Consumer {
   public:
    HEEDFUL_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          control_(shared.control),
          warp_(warp),
          step_(params, shared.statistics, shared.control, 16 * warp),
          reduction_(shared.reduction, shared.stages) {}

    HEEDFUL_DEVICE void run() {
      for (WorkCursor work_use;; work_use.advance()) {
        const WorkTile& work = control_.queue.wait(work_use);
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
        control_.queue.release(work_use);
      }
    }

   private:
    using Operands = uint32_t[kScoreCount / 8][4];
    static constexpr int kPiece = kScoreCount / Config::kValuePieces;  // of dV
    // The exponentials' offsets are loaded before the product that they would wait behind. A function's
    // derivatives leave fewer registers for that.
    static constexpr int kLoadedAhead = Config::kScoreMod && Config::kHeadDim > 64 ? kPiece : 2 * kPiece;

    HEEDFUL_DEVICE void take_steps(const WorkTile& work) {
      step_.begin_work();
      control_.values.wait(key_use_);
      control_.keys.wait(key_use_);
      for (uint32_t flags = 0; (flags & kLastStep) == 0;) {
        flags = uniform(step_.flags());
        if (Stream::kMarksIdle && (flags & kIdle << warp_ / 4) != 0) {
          take_idle_step(work, flags);
        } else if constexpr (kHead192) {
          take_step_at_192(work, flags);
        } else {
          take_step(work, flags);
        }
      }
      key_use_.advance();
    }

    // Issuing a product blocks until all but about four of its instructions are done, so arithmetic overlaps
    // only what was issued just before it.
    HEEDFUL_DEVICE void take_step(const WorkTile& work, uint32_t flags) {
      const int first_row = warp_ / 4 * 64;
      const auto& q = shared_.tiles.q[query_use_.stage()];
      const auto& d_out = shared_.tiles.d_out[query_use_.stage()];
      float weights[kScoreCount];
      float gradients[kScoreCount];
      step_.read_tables(work);  // while registers are free
      step_.draw_keys(work);
      await_turn();
      step_.initialize_scores(weights);
      step_.initialize_gradients(gradients);
      multiply_rows<kType>(weights, shared_.tiles.k[key_use_.stage()], first_row, q,
                           Step::kInitializesScores);
      multiply_rows<kType>(gradients, shared_.tiles.v, first_row, d_out, Step::kInitializesGradients);
      pass_turn();
      reduction_.hand_over();
      finish<1>(weights);
      if constexpr (!Config::kDropout) step_.load_offsets(0, kLoadedAhead);
      step_.take_scores(weights, work, shared_.tiles, bias_use_);

      Operands packed_weights;
      Operands packed_gradients;
      take_pieces<0, kScoreCount>(weights, gradients, packed_weights, packed_gradients, flags);
      // dK has no need of the other warpgroup: a part of it covers the barrier, and the rest dQ's way out.
      const auto end = [&]<int kBeforeBarrier, int kBeforeQueries>() {
        const auto issue = [&](Range queries) {
          multiply<kType>(d_k_, packed_gradients, q, (flags & kFirstStep) == 0, queries);
        };
        if (kBeforeBarrier > 0) issue({0, kBeforeBarrier});
        meet();
        if (kBeforeQueries > kBeforeBarrier) issue({kBeforeBarrier, kBeforeQueries});
        end_step<1>(
            work, flags, [&] { issue({kBeforeQueries, Config::kQueryTile}); }, packed_weights,
            packed_gradients);
      };
      if constexpr (!Config::kStaggers) {
        end.template operator()<32, 32>();
      } else if (warp_ < 4) {
        end.template operator()<Config::kQueryTile, Config::kQueryTile>();
      } else {
        end.template operator()<0, Config::kQueryTile / 2>();
      }
    }

    // With kStaggers the first warpgroup leads, so that the exponentials of each meet the other's products.
    HEEDFUL_DEVICE void await_turn() const {
      if (Config::kStaggers && warp_ >= 4) barrier_sync(kScoresIssued, 2 * kWarpgroup);
    }
    HEEDFUL_DEVICE void pass_turn() const {
      if (Config::kStaggers && warp_ < 4) barrier_arrive(kScoresIssued, 2 * kWarpgroup);
    }

    HEEDFUL_DEVICE static void meet() {
      fence_shared_for_async();
      barrier_sync(kGradientsWritten, 2 * kWarpgroup);
    }

    // The parts of v.d_out grow as the weights give up registers. dK reads the gradients from shared memory.
    HEEDFUL_DEVICE void take_step_at_192(const WorkTile& work, uint32_t flags) {
      const int first_row = warp_ / 4 * 64;
      const auto& q = shared_.tiles.q[query_use_.stage()];
      const auto& d_out = shared_.tiles.d_out[query_use_.stage()];
      const auto issue_gradients = [&](auto& part, int query) {
        multiply_rows<kType>(part, shared_.tiles.v, first_row + hidden_zero(flags, query / 16), d_out, true,
                             {0, Config::kValueDim}, query);
      };
      float weights[kScoreCount];
      float gradients[kScoreCount];
      step_.initialize_scores(weights);
      step_.initialize_gradients(part_of<0, 8>(gradients), 0);
      multiply_rows<kType>(weights, shared_.tiles.k[key_use_.stage()], first_row, q, true);
      issue_gradients(part_of<0, 8>(gradients), 0);
      reduction_.hand_over();
      finish<1>(weights);
      step_.take_scores(weights, work, shared_.tiles, bias_use_);

      Operands packed_weights;
      Operands packed_gradients;
      take_pieces<0, 8>(weights, gradients, packed_weights, packed_gradients, flags);
      step_.initialize_gradients(part_of<8, 16>(gradients), 16);
      issue_gradients(part_of<8, 16>(gradients), 16);
      take_pieces<8, 16>(weights, gradients, packed_weights, packed_gradients, flags);
      step_.initialize_gradients(part_of<16, 32>(gradients), 32);
      issue_gradients(part_of<16, 32>(gradients), 32);
      take_pieces<16, 32>(weights, gradients, packed_weights, packed_gradients, flags);
      end_step_at_192<1>(work, flags, [&](Range queries) {
        multiply<kType>(d_k_, shared_.score_gradients, first_row, q, (flags & kFirstStep) == 0, queries);
      });
    }

    // Takes elements [kBegin, kEnd) from scores to dV and to their gradients, while the latest product still
    // gives them v.d_out. Each piece of dV runs while the next is exponentiated.
    template <int kBegin, int kEnd>
    HEEDFUL_DEVICE void take_pieces(float (&weights)[kScoreCount], float (&gradients)[kScoreCount],
                                    Operands& packed_weights, Operands& packed_gradients, uint32_t flags) {
      // A draw serves a weight and its gradient at once, so dropout needs v.d_out before dV.
      constexpr int kEarly = Config::kDropout ? kScoreCount / 2 : 0;
      if constexpr (Config::kDropout) {
        step_.exponentiate(weights, 0, kEarly);
        pin(part_of<0, kEarly>(weights));
        control_.queries.end_basic_block(query_use_);
        finish<0>(gradients);
      }
      HEEDFUL_UNROLL
      for (int first = kBegin; first < kEnd; first += kPiece) {
        const int end = first + kPiece;
        if constexpr (Config::kDropout) {
          if (first >= kEarly) step_.exponentiate(weights, first, end);
          step_.differentiate(gradients, weights, first, end);
          pack_operands<kType>(packed_weights, weights, first, end);
        } else {
          step_.load_offsets(first + kLoadedAhead, lesser(end + kLoadedAhead, kScoreCount));
          step_.take_weights(weights, packed_weights, first, end);
        }
        multiply<kType>(d_v_, packed_weights, shared_.tiles.d_out[query_use_.stage()],
                        (flags & kFirstStep) == 0, {2 * first, 2 * end});
        if constexpr (!Config::kDropout) {
          if (first == kBegin) finish<1>(part_of<kBegin, kEnd>(gradients));
          HEEDFUL_UNROLL
          for (int i = first; i < end; ++i) gradients[i] *= weights[i];
        }
        give_to_bias(gradients, first, end);
        step_.through_modifiers(gradients, first, end);
        pack_operands<kType>(packed_gradients, gradients, first, end);
        if (first == kBegin && kEnd == kScoreCount) release_values(flags);
        share_gradients(packed_gradients, {2 * first, 2 * end});
      }
    }

    // Elements [begin, end) of the logits' gradient, in the rounds that BackwardRounds announces.
    HEEDFUL_DEVICE void give_to_bias(const float (&gradients)[kScoreCount], int begin, int end) {
      if constexpr (Config::kBiasGradient == kBiasGradientByKey) {
        HEEDFUL_UNROLL
        for (int i = begin; i < end; ++i)
          key_sums_[i % 4] = i < 4 ? gradients[i] : key_sums_[i % 4] + gradients[i];
      } else if constexpr (Config::kBiasGradient != kBiasGradientApart) {
        constexpr bool kAdds = Config::kBiasGradient == kBiasGradientAdded;
        constexpr int kOfRound = kAdds ? Rounds::kAddedFloats : kScoreCount;
        HEEDFUL_UNROLL
        for (int i = begin; i < end; i += 8) {
          if (i % kOfRound == 0) reduction_.begin_round(false);
          const float* x = gradients + i;
          if constexpr (kAdds) {
            Floats4* part = &reduction_.stage().parts[i % kOfRound / 4][thread_index() - kWarpgroup];
            part[0] = {{x[0], x[1], x[2], x[3]}};
            part[kSumThreads] = {{x[4], x[5], x[6], x[7]}};
          } else {
            const auto& tile = reduction_.stage().template as<typename Rounds::ScoreTile>();
            store_matrices<true>(
                tile.address(lane() / 16 * 8 + lane() % 8, 16 * warp_ + (lane() & 8)) + tile.offset(2 * i, 0),
                {pack<kType>(x[0], x[1]), pack<kType>(x[2], x[3]), pack<kType>(x[4], x[5]),
                 pack<kType>(x[6], x[7])});
          }
          if ((i + 8) % kOfRound == 0) {
            reduction_.end_round();
            reduction_.hand_over();
          }
        }
      }
    }

    HEEDFUL_DEVICE void add_key_sums(const Place<true>& place) const {
      if constexpr (Config::kBiasGradient == kBiasGradientByKey) {
        const View& to = params_.gradients.d_bias;
        const auto head = static_cast<uint32_t>(place.head);
        const float sums[2] = {row_sum(key_sums_[0] + key_sums_[1]), row_sum(key_sums_[2] + key_sums_[3])};
        const int32_t key = place.first_key + lane_row(lane() % 2);
        if (lane() % 4 < 2 && key < place.sequence.kv_length)
          atomic_add(to.at<float>(place.sequence.batch, head / to.heads_per_slice) + key,
                     lane() % 2 == 0 ? sums[0] : sums[1]);
      }
    }

    // The warpgroup's keys are all hidden, so it only has its share of dQ to compute.
    HEEDFUL_DEVICE void take_idle_step(const WorkTile& work, uint32_t flags) {
      await_turn();
      pass_turn();
      reduction_.hand_over();
      if ((flags & kFirstStep) != 0) {
        clear(d_k_);
        clear(d_v_);
      }
      if (Stream::loads_bias(flags)) {
        control_.bias.wait(bias_use_);
        control_.bias.release(bias_use_);
        bias_use_.advance();
      }
      release_values(flags);
      give_to_bias({}, 0, kScoreCount);
      share_gradients({}, {0, Config::kQueryTile});
      if constexpr (kHead192) {
        end_step_at_192<0>(work, flags, [](Range) {});
      } else {
        meet();
        end_step<0>(work, flags, [] {});
      }
    }

    // After meet(): computes dQ and sends it on its way. issue_rest() commits kRest more products, which
    // `operands` feed.
    template <int kRest, class IssueRest, class... Registers>
    HEEDFUL_DEVICE void end_step(const WorkTile& work, uint32_t flags, IssueRest issue_rest,
                                 Registers&... operands) {
      float d_q[kQueryCount];
      multiply_columns<kType>(d_q, shared_.score_gradients, kSplitRows ? warp_ / 4 * 64 : 0,
                              shared_.tiles.k[key_use_.stage()], first_query_column());
      const bool last = (flags & kLastStep) != 0;
      const Duty duty = duty_in(flags, kQueryDutyShift);
      const Place<true> place = step_.place(work);
      const Cursor<Config::kStages> use = query_use_;
      query_use_.advance();
      issue_rest();
      // Shared memory is slow to answer now, but the warp would only wait for the products anyway.
      if (!last) step_.begin(query_use_);
      if constexpr (kRest > 0) add_key_sums(place);
      if constexpr (Config::kSumsDiagonals && kRest > 0) {
        add_diagonal_sums<kType>(params_.diagonals, shared_.score_gradients, 16 * warp_, place,
                                 Config::kHeadDim + Config::kValueDim > 128 ? hidden_zero(flags, 0) : 0);
      }

      finish<kRest>(d_q);
      mbarrier_arrive(shared_.gradients_read);
      if (last) control_.keys.release(key_use_);
      write_query_gradient(place, d_q, duty);
      if constexpr (kRest > 0) finish<0>(d_v_, d_k_, operands...);
      control_.queries.release(use);
      if (last) reduction_.hand_over();
    }

    // The same in two parts: a panel, and a half of the third. issue_rest(queries) follows each.
    template <int kRest, class IssueRest>
    HEEDFUL_DEVICE void end_step_at_192(const WorkTile& work, uint32_t flags, IssueRest issue_rest) {
      constexpr int kPanel = kPanelColumns / 2;
      const auto& k = shared_.tiles.k[key_use_.stage()];
      float d_q[kQueryCount];
      meet();
      multiply_columns<kType>(part_of<0, kPanel>(d_q), shared_.score_gradients, 0, k, column_at_192(0));
      issue_rest({0, 32});
      finish<kRest>(part_of<0, kPanel>(d_q));
      write_query_part<0, Stage::kFloats>(work, d_q, flags);
      reduction_.hand_over();

      multiply_columns<kType>(part_of<kPanel, kQueryCount>(d_q), shared_.score_gradients,
                              hidden_zero(flags, 3), k, column_at_192(kPanel));
      issue_rest({32, Config::kQueryTile});
      finish<kRest>(part_of<kPanel, kQueryCount>(d_q));
      const bool last = (flags & kLastStep) != 0;
      if (last) control_.keys.release(key_use_);
      write_query_part<Stage::kFloats, kQueryCount>(work, d_q, flags);
      if constexpr (kRest > 0) finish<0>(d_v_, d_k_);
      mbarrier_arrive(shared_.gradients_read);
      control_.queries.release(query_use_);
      query_use_.advance();
      if (last) {
        reduction_.hand_over();
      } else {
        step_.begin(query_use_);
      }
    }

    // After v.d_out is done.
    HEEDFUL_DEVICE void release_values(uint32_t flags) {
      if ((flags & kLastStep) != 0) control_.values.release(key_use_);
    }

    HEEDFUL_DEVICE void share_gradients(const Operands& gradients, Range queries) {
      if (queries.begin == 0) {
        mbarrier_wait(shared_.gradients_read, gradients_parity_);
        gradients_parity_ ^= 1;
      }
      store_operands(shared_.score_gradients, 16 * warp_, gradients, queries);
    }

    HEEDFUL_DEVICE int first_query_column() const { return kSplitRows ? 0 : warp_ / 4 * 2 * kQueryCount; }

    HEEDFUL_DEVICE int first_query_row() const { return 16 * (kSplitRows ? warp_ : warp_ % 4); }

    HEEDFUL_DEVICE void write_query_gradient(const Place<true>& place, float (&d_q)[kQueryCount], Duty duty) {
      if (duty != Duty::kNone) reduction_.exchange(d_q, duty == Duty::kTake);
      if (duty == Duty::kGive) return;
      if constexpr (Config::kWritesTiles) {
        reduction_.begin_round(false);
        store_query_tile(d_q);
        reduction_.end_round();
      } else {
        store_query_rows(place, first_query_column(), d_q);
      }
    }

    HEEDFUL_DEVICE void store_query_tile(float (&d_q)[kQueryCount]) {
      auto& tile = reduction_.stage().template as<typename Stream::QueryTile>();
      const float scale = params_.constants.scale;
      // store_scaled() begins at a multiple of its width, or of a panel's.
      constexpr int kRun = kSplitRows || kQueryCount != 24 ? kQueryCount : 8;
      HEEDFUL_UNROLL
      for (int first = 0; first < kQueryCount; first += kRun) {
        float run[kRun];
        HEEDFUL_UNROLL
        for (int i = 0; i < kRun; ++i) run[i] = d_q[first + i];
        store_scaled<kType>(tile, first_query_row(), first_query_column() + 2 * first, run, {scale, scale});
      }
    }

    // Where the 16 columns from element i of dQ at head size 192 lie.
    HEEDFUL_DEVICE int column_at_192(int i) const {
      constexpr int kPanel = kPanelColumns / 2;
      return 2 * (i < kPanel ? warp_ / 4 * kPanel + i : kPanel + warp_ / 4 * (kQueryCount - kPanel) + i);
    }

    template <int kBegin, int kEnd>
    HEEDFUL_DEVICE void write_query_part(const WorkTile& work, float (&d_q)[kQueryCount], uint32_t flags) {
      const Duty duty = duty_in(flags, kQueryDutyShift);
      if (duty != Duty::kNone) reduction_.exchange(part_of<kBegin, kEnd>(d_q), duty == Duty::kTake);
      if (duty == Duty::kGive) return;
      HEEDFUL_UNROLL
      for (int first = kBegin; first < kEnd; first += 8) {
        float run[8];
        HEEDFUL_UNROLL
        for (int i = 0; i < 8; ++i) run[i] = d_q[first + i];
        store_query_rows(step_.place(work), column_at_192(first), run);
      }
    }

    template <int kCount>
    HEEDFUL_DEVICE void store_query_rows(const Place<true>& place, int column,
                                         const float (&x)[kCount]) const {
      const View& to = params_.gradients.d_q;
      const Sequence& sequence = place.sequence;
      const int32_t query = place.first_query + first_query_row();
      store_rows<Config::kGradientType>(
          to, to.offset(sequence.batch, place.head, sequence.q_first_row + query) + column,
          to.given() ? sequence.q_length - query : 0, Config::kHeadDim - column, x,
          {params_.constants.scale, params_.constants.scale});
    }

    HEEDFUL_DEVICE void write_key_gradients(const WorkTile& work, Duty duty) {
      if (duty != Duty::kNone) {
        reduction_.exchange(d_v_, duty == Duty::kTake);
        reduction_.exchange(d_k_, duty == Duty::kTake);
      }
      reduction_.hand_over();
      if (duty == Duty::kGive) return;
      const float of_values = params_.constants.keep_scale;
      const float of_keys = params_.constants.scale;
      if constexpr (Config::kWritesTiles) {
        reduction_.begin_round(false);
        store_scaled<kType>(reduction_.stage().template as<typename Stream::ValueTile>(), 16 * warp_, 0, d_v_,
                            {of_values, of_values});
        if constexpr (!Rounds::kWritesBoth) {
          reduction_.end_round();
          reduction_.begin_round(false);
        }
        store_scaled<kType>(Rounds::key_tile(reduction_.stage()), 16 * warp_, 0, d_k_, {of_keys, of_keys});
        reduction_.end_round();
        reduction_.hand_over();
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
    Reduction::User<Stage> reduction_;

    typename Stream::KeyUse key_use_;
    Cursor<Config::kStages> query_use_;
    Cursor<1> bias_use_;
    uint32_t gradients_parity_ = 1;
    float key_sums_[4];  // of a step's dS, with kBiasGradientByKey
    float d_k_[Rounds::kKeyCount] = {};
    float d_v_[Rounds::kValueCount] = {};
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      if (params.problem.q.data != nullptr) prefetch_tensor_maps(params.q, params.k, params.v, params.d_out);
      shared.control.init(2 * kWarpgroup, 2 * kWarpgroup);
      shared.reduction.init();
      mbarrier_init(shared.gradients_read, 2 * kWarpgroup);
    }
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) {
            Rounds rounds(params, shared.reduction);
            Stream::produce(params, shared.tiles, shared.statistics, shared.control, rounds);
            rounds.stop();
          } else if (warp == 1) {
            shared.control.queue.run_scheduler(BinScheduler<Drawing::kInOrder, kIsListed<Config>>(
                params.problem, params.schedule, Stream::tiling()));
          } else {
            Stage& stage = shared.stages[warp - 2];
            shared.reduction.run_store_warp(
                warp - 2, shared_address(&stage),
                [&](const Reduction::Results& results) { Rounds::write(params, stage, results); });
          }
        },
        [&](int warp) { Consumer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper
