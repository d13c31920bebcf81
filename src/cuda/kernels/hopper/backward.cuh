// The backward pass for head sizes up to 128. An item is a tile of 128 keys, for some query heads of their
// group; each of two computing warpgroups keeps dK and dV of 64 keys in registers.
//
// Scores are computed transposed, so that the weights and their gradients feed dV and dK from registers. The
// gradients also go through shared memory into this tile's part of dQ, which joins a shared sum.
#pragma once

#include "cuda/kernels/hopper/query_loader.cuh"
#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/shared_sums.cuh"
#include "cuda/kernels/hopper/transposed_step.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct Backward {
  using Params = BackwardParams;
  using Stream = QueryStream<Config>;
  using Step = TransposedStep<Config>;
  using Sums = SharedSums<Config::kSumStages>;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr DType kType = Config::kType;
  static constexpr int kScoreCount = Config::kQueryTile / 2;
  static constexpr int kKeyCount = Stream::KeyTile::kColumns / 2;
  static constexpr int kValueCount = Stream::ValueTile::kColumns / 2;
  // The warpgroups split dQ by rows if it has 128, and else by columns.
  static constexpr bool kSplitRows = Config::kQueryTile == 128;
  static constexpr int kQueryCount = query_sum_floats(Config::kQueryTile, Config::kHeadDim);
  static_assert(Config::kKeyTile == 128 && kQueryCount <= kRoundFloats);
  using Stage = SumStage<lesser(greater(greater(kKeyCount, kValueCount), kQueryCount), kRoundFloats)>;

  struct Shared {
    typename Stream::Tiles tiles;
    Tile<Config::kKeyTile, Config::kQueryTile> score_gradients;
    Stage stages[Config::kSumStages];
    alignas(1024) typename Stream::StatisticsStages statistics;
    typename Stream::Control control;
    Sums sums;
    Mbarrier gradients_read;  // computing warps arrive after dQ, and wait before they overwrite its operand
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages or a smaller tile");
  static constexpr int kGradientsWritten = 1;  // the named barrier that both warpgroups pass before dQ

  // Whether other items add to this one's dK and dV.
  static HEEDFUL_DEVICE bool shares_keys(const Params& params, const Work& work) {
    return any_lane(work.heads != params.schedule.group || work.query_parts > 1);
  }

  class Computer {
   public:
    HEEDFUL_DEVICE Computer(const Params& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          control_(shared.control),
          warp_(warp),
          step_(params, shared.statistics, shared.control, 16 * warp) {}

    HEEDFUL_DEVICE void run() {
      for (Item item;; item.advance(), key_use_.advance()) {
        const Work& work = control_.queue.wait(item);
        if (uniform(work.heads) == 0) return;
        clear(d_k_);
        clear(d_v_);
        control_.keys.wait(key_use_);
        if (uniform(int{control_.has_steps[key_use_.stage()]}) != 0) {
          take_steps(work);
        } else {
          control_.keys.release(key_use_);
        }
        write_key_gradients(work, d_v_, params_.gradients.d_v, Config::kValueDim,
                            params_.constants.keep_scale);
        write_key_gradients(work, d_k_, params_.gradients.d_k, Config::kHeadDim, params_.constants.scale);
        control_.queue.release(item);
      }
    }

   private:
    using Operands = uint32_t[kScoreCount / 8][4];

    // Issuing a product blocks until all but about four of its instructions are done, so arithmetic overlaps
    // only what was issued just before it.
    HEEDFUL_DEVICE void take_steps(const Work& work) {
      const int first_row = warp_ / 4 * 64;
      const auto& k = shared_.tiles.k[key_use_.stage()];
      const auto& v = shared_.tiles.v[key_use_.stage()];
      for (bool last = false; !last; query_use_.advance()) {
        const auto& q = shared_.tiles.q[query_use_.stage()];
        const auto& d_out = shared_.tiles.d_out[query_use_.stage()];
        float weights[kScoreCount];
        float gradients[kScoreCount];
        step_.begin(query_use_);
        step_.seed_scores(weights);
        step_.seed_gradients(gradients);
        multiply_rows<kType>(weights, k, first_row, q, Step::kSeedsScores);
        multiply_rows<kType>(gradients, v, first_row, d_out, Step::kSeedsGradients);
        step_.find_visibility(work);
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
          multiply<kType>(d_v_, packed_weights, d_out);
          pack_operands<kType>(packed_gradients, gradients);
          share_gradients(packed_gradients, {0, Config::kQueryTile});
        } else {
          // Each piece of dV runs while the next is exponentiated.
          constexpr int kPiece = Config::kQueryTile / Config::kValuePieces;
          HEEDFUL_UNROLL
          for (int query = 0; query < Config::kQueryTile; query += kPiece) {
            step_.take_weights(weights, packed_weights, query / 2, (query + kPiece) / 2);
            multiply<kType>(d_v_, packed_weights, d_out, true, {query, query + kPiece});
            if (query == 0) finish<1>(gradients);
            HEEDFUL_UNROLL
            for (int i = query / 2; i < (query + kPiece) / 2; ++i) gradients[i] *= weights[i];
            pack_operands<kType>(packed_gradients, gradients, query / 2, (query + kPiece) / 2);
            share_gradients(packed_gradients, {query, query + kPiece});
          }
        }
        // dK has no need of the other warpgroup: a part of it covers the barrier, and the rest dQ's way out.
        constexpr int kBefore = 32;
        multiply<kType>(d_k_, packed_gradients, q, true, {0, kBefore});
        fence_shared_for_async();
        barrier_sync(kGradientsWritten, 2 * kWarpgroup);

        float d_q[kQueryCount];
        multiply_columns<kType>(d_q, shared_.score_gradients, kSplitRows ? first_row : 0, k,
                                first_query_column());
        multiply<kType>(d_k_, packed_gradients, q, true, {kBefore, Config::kQueryTile});
        finish<1>(d_v_, packed_weights, d_q);
        arrive_as_warp(shared_.gradients_read);
        last = (step_.flags() & kLastStep) != 0;
        if (last) control_.keys.release(key_use_);
        write_query_gradient(work, d_q);
        finish<0>(d_k_, packed_gradients);
        control_.queries.release(query_use_);
      }
    }

    HEEDFUL_DEVICE void share_gradients(const Operands& gradients, Range queries) {
      if (queries.begin == 0) {
        mbarrier_wait(shared_.gradients_read, gradients_parity_);
        gradients_parity_ ^= 1;
      }
      store_operands(shared_.score_gradients, 16 * warp_, gradients, queries);
    }

    HEEDFUL_DEVICE int first_query_column() const { return kSplitRows ? 0 : warp_ / 4 * 2 * kQueryCount; }

    HEEDFUL_DEVICE void write_query_gradient(const Work& work, float (&d_q)[kQueryCount]) {
      if ((step_.flags() & kSharedQueries) != 0 && !shared_.sums.exchange(round_, shared_.stages, d_q))
        return;
      const View& to = params_.gradients.d_q;
      const Place<true> place = step_.place(work);
      const int32_t query = place.first_query + 16 * (kSplitRows ? warp_ : warp_ % 4);
      store_rows<Config::kGradientType>(
          to,
          to.offset(work.sequence.batch, place.head, work.sequence.q_first_row + query) +
              first_query_column(),
          to.given() ? work.sequence.q_length - query : 0, Config::kHeadDim - first_query_column(), d_q,
          {params_.constants.scale, params_.constants.scale});
    }

    template <int kCount>
    HEEDFUL_DEVICE void write_key_gradients(const Work& work, float (&x)[kCount], const View& to, int columns,
                                            float factor) {
      if (shares_keys(params_, work) && !shared_.sums.exchange(round_, shared_.stages, x)) return;
      store_key_rows<Config>(to, work, work.kv_head, 16 * warp_, columns, x, factor);
    }

    const Params& params_;
    Shared& shared_;
    typename Stream::Control& control_;
    const int warp_;
    Step step_;

    Cursor<Config::kKeyStages> key_use_;
    Cursor<Config::kStages> query_use_;
    Cursor<1> bias_use_;
    typename Sums::Position round_;
    uint32_t gradients_parity_ = 1;
    float d_k_[kKeyCount];
    float d_v_[kValueCount];
  };

  // Loads, and announces each round that the computing warps will come to.
  static HEEDFUL_DEVICE void load(const Params& params, Shared& shared) {
    constexpr Tiling kTiling = Stream::tiling();
    constexpr bool kInOrder = Config::kDeterministic;
    const BackwardScratch& scratch = params.scratch;
    typename Sums::Position round;

    const auto announce_queries = [&](const Work& work, const typename Stream::Prepared& prepared,
                                      int owner) {
      const int32_t entry = shuffle(prepared.entry, owner);
      SumState& state = scratch.query_states[entry];
      const uint32_t contributors = state.contributors;
      uint32_t rank = 0;
      if constexpr (kInOrder) {
        const Sequence& sequence = work.sequence;
        const int32_t head = shuffle(prepared.step.head(), owner);
        const int32_t tile = shuffle(prepared.step.first(), owner) / Config::kQueryTile;
        const int32_t first = kTiling.key_tiles_of(sequence, tile).begin;
        rank = count_steps<kIsSparse<Config>>(work.tile - first, [&](int32_t n) {
          return params.tiles.template coverage<Config>(sequence, head, kTiling.queries(sequence, tile),
                                                        kTiling.keys(sequence, first + n));
        });
      } else {
        rank = Sums::draw_rank(state);
      }
      if (uniform(contributors) == 1) return;
      shared.sums.announce(round, scratch.query_sums + int64_t{entry} * (kQueryCount * kSumThreads), state,
                           kQueryCount, rank, contributors, kInOrder);
    };

    const auto announce_keys = [&](const Work& work) {
      const int32_t group = params.schedule.group;
      if (!shares_keys(params, work)) return;
      const int64_t entry =
          tile_entry(work.key_slot, kTiling.key_tiles(work.sequence),
                     static_cast<int32_t>(params.problem.kv_heads), work.kv_head, work.tile) -
          scratch.first_key_entry;
      SumState* state = scratch.key_states + entry * kKeySumsPerTile;
      float* sum = scratch.key_sums + entry * ((kKeyCount + kValueCount) * kSumThreads);
      const uint32_t rank =
          kInOrder ? (work.head - work.kv_head * group) / work.heads * work.query_parts + work.query_part
                   : Sums::draw_rank(*state);
      HEEDFUL_NO_UNROLL
      for (int done = 0; done < kValueCount + kKeyCount;) {
        const int floats =
            lesser(kRoundFloats, (done < kValueCount ? kValueCount : kValueCount + kKeyCount) - done);
        shared.sums.announce(round, sum + done * kSumThreads, *state++, floats, rank,
                             group / work.heads * work.query_parts, kInOrder);
        done += floats;
      }
    };

    Stream::load(params, shared.tiles, shared.statistics, shared.control, announce_queries, announce_keys);
    shared.sums.stop(round);
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      if (params.problem.q.data != nullptr) prefetch_tensor_maps(params.q, params.k, params.v, params.d_out);
      shared.control.init(8, 8);
      shared.sums.init();
      mbarrier_init(shared.gradients_read, 8);
    }
    split_roles<2, Config::kHelperRegisters>(
        [&](int warp) {
          if (warp == 0) {
            load(params, shared);
          } else if (warp == 1) {
            shared.control.queue.template serve<false>(params.schedule, Stream::tiling());
          } else if (warp - 2 < Config::kSumStages) {
            shared.sums.carry(warp - 2, shared_address(&shared.stages[warp - 2]));
          }
        },
        [&](int warp) { Computer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper
