// Which rounds of the Reduction a step and a work tile of the backward pass have, as its producer warp
// announces them and its store warps write their results. backward.cuh goes through the same rounds.
#pragma once

#include "cuda/kernels/hopper/query_producer.cuh"
#include "cuda/kernels/hopper/reduction.cuh"

namespace heedful::cuda::hopper {

// A step's flags hold its Duty for dQ, and the last step's that for dK and dV.
constexpr int kQueryDutyShift = 8;
constexpr int kKeyDutyShift = 10;

HEEDFUL_DEVICE Duty duty_in(uint32_t flags, int shift) { return static_cast<Duty>(flags >> shift & 3); }

template <class Config>
class BackwardRounds {
 public:
  using Stream = QueryStream<Config>;
  using QueryTile = typename Stream::QueryTile;
  using KeyTile = typename Stream::KeyTile;
  using ValueTile = typename Stream::ValueTile;
  static constexpr int kKeyCount = KeyTile::kColumns / 2;
  static constexpr int kValueCount = ValueTile::kColumns / 2;
  static constexpr int kQueryCount = query_sum_floats(Config::kQueryTile, Config::kHeadDim);

  using Stage = ReductionStage<Config::kSumColumns / 2 * kSumThreads * 4>;
  // A consumer thread's share of dS in a round of additions: a whole cell, or a half.
  static constexpr int kAddedFloats = Stage::kFloats / 16 * 16;
  using ScoreTile = Tile<Config::kQueryTile, Config::kKeyTile>;
  static_assert(Config::kKeyTile == 128 &&
                ceil_div(kValueCount, Stage::kFloats) + ceil_div(kKeyCount, Stage::kFloats) <= kMostRounds);
  struct BothTiles {
    ValueTile d_v;
    KeyTile d_k;
  };
  static constexpr bool kWritesBoth = sizeof(BothTiles) <= sizeof(Stage);  // in one round

  HEEDFUL_DEVICE BackwardRounds(const BackwardParams& params, Reduction& reduction)
      : params_(params), reduction_(reduction) {}

  // Draws a step's ranks, and returns its duties as flags.
  HEEDFUL_DEVICE uint32_t draw(const WorkTile& work, const StepPlace& step, uint32_t flags) {
    uint32_t duties = 0;
    if ((flags & kNoWork) == 0) {
      queries_ = {query_rank(work, step), step.contributors};
      duties = static_cast<uint32_t>(queries_.duty()) << kQueryDutyShift;
    }
    if ((flags & kLastStep) == 0) return duties;

    const int32_t group = params_.schedule.group;
    keys_.contributors = uniform(group / work.heads * work.parts);
    if (keys_.contributors == 1) return duties;
    keys_.rank = !draws_ranks<Config>(params_)
                     ? (work.head - work.kv_head * group) / work.heads * work.parts + work.part
                     : Rank::draw(params_.scratch.key_states[key_entry(work)]);
    return duties | static_cast<uint32_t>(keys_.duty()) << kKeyDutyShift;
  }

  // Once the consumer warps have the step, since this may have to wait for them.
  HEEDFUL_DEVICE void announce(const WorkTile& work, const StepPlace& step, uint32_t flags) {
    if ((flags & kNoWork) == 0) {
      announce_scores(work, step);
      announce_queries(work, step);
    }
    if ((flags & kLastStep) != 0) announce_keys(work);
  }

  HEEDFUL_DEVICE void stop() { reduction_.stop(position_); }

  static HEEDFUL_DEVICE void write(const FusedParams& params, Stage& stage,
                                   const Reduction::Results& results) {
    if (Config::kBiasGradient == kBiasGradientStored && results.which >= kFirstScores) {
      const Rows& rows = results.rows[0];
      const auto key = static_cast<int32_t>(results.which - kFirstScores);
      HEEDFUL_UNROLL
      for (int column = 0; column < Config::kKeyTile; column += kPanelColumns) {
        tma_store(params.d_scores, {key + column, rows.box_row, rows.low, rows.high},
                  shared_address(&stage) + ScoreTile::offset(0, column));
      }
      return;
    }
    if constexpr (Config::kWritesTiles) write_tiles(params, stage, results);
  }

  static HEEDFUL_DEVICE void write_tiles(const FusedParams& params, Stage& stage,
                                         const Reduction::Results& results) {
    const Gradients& to = params.gradients;
    if (results.which == kQueries) {
      if (to.d_q.given()) stage.template as<QueryTile>().store(params.d_q, results.rows[0]);
      return;
    }
    if ((results.which & kValues) != 0 && to.d_v.given())
      stage.template as<ValueTile>().store(params.d_v, results.rows[0]);
    if ((results.which & kKeys) != 0 && to.d_k.given()) key_tile(stage).store(params.d_k, results.rows[1]);
  }

  static HEEDFUL_DEVICE KeyTile& key_tile(Stage& stage) {
    if constexpr (kWritesBoth) {
      return stage.template as<BothTiles>().d_k;
    } else {
      return stage.template as<KeyTile>();
    }
  }

 private:
  static constexpr uint32_t kQueries = 0;
  static constexpr uint32_t kValues = 1;
  static constexpr uint32_t kKeys = 2;
  static constexpr uint32_t kFirstScores = 4;  // plus the first key
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return Stream::tiling(); }

  HEEDFUL_DEVICE uint32_t query_rank(const WorkTile& work, const StepPlace& step) const {
    if (kMayDrawRanks<Config> && (!kIsListed<Config> || step.key_tiles_before == kDrawnRank))
      return Rank::draw(params_.scratch.query_states[step.entry]);
    if constexpr (!kFilters<Config>) return step.key_tiles_before;
    const int32_t tile = step.first_query / Config::kQueryTile;
    const auto walk = Stream::walk_of_queries(params_, work.sequence, step.head, tile);
    return count_steps<true>(static_cast<int32_t>(step.key_tiles_before), [&](int32_t n) {
      return walk.at(n, params_.tiles, tiling(), work.sequence, step.head, tile);
    });
  }

  HEEDFUL_DEVICE int64_t key_entry(const WorkTile& work) const {
    if (kIsListed<Config> && params_.has_key_slots) return work.partial;
    return params_.scratch.entry(work.key_slot, tiling().key_tiles(work.sequence),
                                 static_cast<int32_t>(params_.problem.kv_heads), 1, work.kv_head,
                                 work.kv_head, work.tile) -
           params_.scratch.first_key_entry;
  }

  // The latest entry that had this one's place in the ring of sums, or null.
  HEEDFUL_DEVICE const SumState* earlier_in_ring(int32_t entry) const {
    const BackwardScratch& scratch = params_.scratch;
    HEEDFUL_NO_UNROLL
    for (entry -= scratch.ring_entries; entry >= 0; entry -= scratch.ring_entries) {
      if (scratch.query_states[entry].contributors > 1) return scratch.query_states + entry;
    }
    return nullptr;
  }

  HEEDFUL_DEVICE void announce_scores(const WorkTile& work, const StepPlace& step) {
    const BatchIndex batch = work.sequence.batch;
    const View& to = params_.gradients.d_bias;
    uint32_t* const stored = params_.scratch.stored_scores;
    if constexpr (Config::kBiasGradient == kBiasGradientAdded) {
      const int32_t slice =
          to.head == 0 ? 0 : (to.heads_per_slice == 1 ? step.head : step.head / to.heads_per_slice);
      const int64_t offset = to.offset(batch, slice, step.first_query / kBiasCellQueries, work.tile);
      // Of those that share the cell, it comes first in the order of the work.
      const bool first = stored != nullptr && (to.outer != 0 || batch.outer == 0) &&
                         (to.inner != 0 || batch.inner == 0) && step.head == slice * to.heads_per_slice;
      HEEDFUL_UNROLL
      for (int n = 0; n < Config::kQueryTile / 2 / kAddedFloats; ++n) {
        reduction_.announce(position_, static_cast<float*>(to.data) + offset + n * kAddedFloats * kSumThreads,
                            kAddedFloats, stored != nullptr ? stored + offset / kBiasCellFloats + n : nullptr,
                            first);
      }
    } else if constexpr (Config::kBiasGradient == kBiasGradientStored) {
      const Problem& problem = params_.problem;
      if (stored != nullptr && lane() == 0) {
        const int64_t line = (batch.outer * problem.inner_batch + batch.inner) * problem.heads + step.head;
        stored[stored_tile(line, problem.queries.longest, problem.keys.longest, step.first_query,
                           work.tile)] = 1;
      }
      // The rows past the sequence's length hold zeros.
      const int32_t rows = lesser(problem.queries.longest - step.first_query, Config::kQueryTile);
      reduction_.announce(
          position_,
          {{Rows::at(to.offset(batch, step.head, step.first_query), to.row, rows, Config::kQueryTile), {}},
           kFirstScores + work.tile * Config::kKeyTile});
    }
  }

  HEEDFUL_DEVICE void announce_queries(const WorkTile& work, const StepPlace& step) {
    const BackwardScratch& scratch = params_.scratch;
    if (queries_.duty() != Duty::kNone) {
      const uint32_t place = static_cast<uint32_t>(step.entry) % static_cast<uint32_t>(scratch.ring_entries);
      float* sum = scratch.query_sums + int64_t{place} * (kQueryCount * kSumThreads);
      const SumState* earlier = queries_.rank == 0 ? earlier_in_ring(step.entry) : nullptr;
      HEEDFUL_UNROLL
      for (int done = 0; done < kQueryCount; done += Stage::kFloats) {
        reduction_.announce(position_, sum + done * kSumThreads, lesser(Stage::kFloats, kQueryCount - done),
                            scratch.query_states[step.entry], done / Stage::kFloats, queries_,
                            Config::kDeterministic, earlier);
      }
    }
    if (!Config::kWritesTiles || queries_.duty() == Duty::kGive) return;
    const Sequence& sequence = work.sequence;
    const View& to = params_.gradients.d_q;
    const Rows rows = QueryTile::rows_of(to, to.offset(sequence.batch, step.head, sequence.q_first_row),
                                         tiling().queries(sequence, step.first_query / Config::kQueryTile));
    reduction_.announce(position_, {{rows, {}}, kQueries});
  }

  HEEDFUL_DEVICE void announce_keys(const WorkTile& work) {
    if (keys_.duty() != Duty::kNone) {
      const int64_t entry = key_entry(work);
      SumState& state = params_.scratch.key_states[entry];
      float* sum = params_.scratch.key_sums + entry * ((kKeyCount + kValueCount) * kSumThreads);
      HEEDFUL_NO_UNROLL
      for (int done = 0, part = 0; done < kValueCount + kKeyCount; ++part) {
        const int floats =
            lesser(Stage::kFloats, (done < kValueCount ? kValueCount : kValueCount + kKeyCount) - done);
        reduction_.announce(position_, sum + done * kSumThreads, floats, state, part, keys_,
                            Config::kDeterministic);
        done += floats;
      }
    }
    if (!Config::kWritesTiles || keys_.duty() == Duty::kGive) return;
    const Rows values = Stream::key_rows(params_.gradients.d_v, work);
    if constexpr (!kWritesBoth) reduction_.announce(position_, {{values, {}}, kValues});
    reduction_.announce(position_,
                        {{kWritesBoth ? values : Rows{}, Stream::key_rows(params_.gradients.d_k, work)},
                         kWritesBoth ? kValues | kKeys : kKeys});
  }

  const BackwardParams& params_;
  Reduction& reduction_;
  Reduction::Position position_;
  Rank queries_, keys_;
};

}  // namespace heedful::cuda::hopper
