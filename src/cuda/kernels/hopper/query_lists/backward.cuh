// The backward pass of one chunk, with the transposed step of hopper/backward.cuh. A warpgroup keeps dK and
// dV of 64 keys over a run, and then adds them to their sums. So two share each step of a tile of 128 keys,
// and take turns with one of 64. Each pair's part of dQ is left for the merge.
#pragma once

#include "cuda/kernels/hopper/query_lists/stream.cuh"
#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/scores/gradient.cuh"

namespace heedful::cuda::hopper::query_lists {

template <class Config>
struct Backward {
  using Params = ChunkParams;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kTeamSize = Config::kKeyTile / 64;  // in warpgroups
  // Above head size 128, dK and dV leave registers for the scores of half a step, and for 32 columns of dQ.
  static constexpr bool kHead192 = Config::kHeadDim > 128;
  static constexpr int kPartRows = kHead192 ? kStepRows / 2 : kStepRows;
  static constexpr int kScoreCount = kPartRows / 2;
  static constexpr int kBundleRows = Config::kBundleRows;
  static constexpr DType kType = Config::kType;
  using Stream = PairStream<Config, 2, kTeamSize>;
  using OutTile = Tile<kStepRows, Config::kValueDim>;

  // Named barriers.
  static constexpr int kGradientsWritten = 1;  // and the next: a team passes its own before dQ
  static constexpr int kFirstTeamAdded = 3;

  struct alignas(16) Statistics {
    float offsets[kStepRows];       // -lse / scale, which the scores start from
    float minus_deltas[kStepRows];  // and dP
    float huge_lse[2][kStepRows];   // and its residual
    uint32_t flags;                 // kOnEdge and kHugeLse
  };

  struct Shared {
    typename Stream::Tiles tiles;
    OutTile d_out[Config::kStages];
    // The barrier of a team's next step shows that all have read this one's, so two for each team suffice.
    Tile<Config::kKeyTile, kStepRows> score_gradients[2 * Stream::kTeams];
    Statistics statistics[Config::kStages];
    Stream stream;
    int32_t share, next_share;  // the next that has steps
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages");

  static HEEDFUL_DEVICE void gather(const Params& params, Shared& shared, int32_t step) {
    struct {
      float lse = 0, residual = 0, delta = 0;
    } rows[2];
    bool masked = false;
    HEEDFUL_UNROLL
    for (int i = 0; i < 2; ++i) {
      const int row = 32 * i + lane();
      const Entry entry = shared.stream.read_entry(params, step, row / kBundleRows);
      masked |= entry.end - entry.begin < Config::kKeyTile;
      if (entry.pair < 0 || row % kBundleRows >= params.numbering.heads) continue;
      const Bundle bundle = params.numbering.bundle_of_pair(entry.pair);
      const auto read = [&](const View& view) {
        return *view.at<float>(bundle.line, bundle.head + row % kBundleRows, bundle.row);
      };
      rows[i].lse = read(params.results.lse);
      rows[i].delta = read(params.deltas);
      if (is_huge(rows[i].lse) && params.results.lse_residual.given())
        rows[i].residual = read(params.results.lse_residual);
    }
    const bool huge = any_lane(is_huge(rows[0].lse) || is_huge(rows[1].lse));
    masked = any_lane(masked);

    const auto fill = [&](uint32_t stage) {
      Statistics& to = shared.statistics[stage];
      HEEDFUL_UNROLL
      for (int i = 0; i < 2; ++i) {
        const int row = 32 * i + lane();
        to.offsets[row] = exponent_offset(rows[i].lse, huge, params.inverse_scale);
        to.minus_deltas[row] = -rows[i].delta;
        if (!huge) continue;
        to.huge_lse[0][row] = rows[i].lse == -infinity() ? 0 : rows[i].lse;
        to.huge_lse[1][row] = rows[i].residual;
      }
      if (lane() == 0) to.flags = (masked ? kOnEdge : 0) | (huge ? kHugeLse : 0);
    };
    shared.stream.load_step(
        params, shared.tiles, step, OutTile::kBytes, fill,
        [&](uint32_t stage, const auto& box) { box(shared.d_out[stage], params.d_out, params.d_out_rows); });
  }

  class Consumer {
   public:
    HEEDFUL_DEVICE Consumer(const Params& params, Shared& shared, int warp)
        : params_(params),
          shared_(shared),
          stream_(shared.stream),
          team_(warp / (4 * kTeamSize)),
          warp_(warp % (4 * kTeamSize)) {}

    HEEDFUL_DEVICE void run() {
      int32_t step = team_;
      bool is_first = true;
      stream_.for_each_run([&](const Run& shared_run, int32_t end, Cursor<Config::kKeyStages> use) {
        const bool has_steps = Stream::kTeams == 1 || step < end;
        for (bool accumulate = false; step < end; step += Stream::kTeams, accumulate = true)
          take_step(step, use.stage(), accumulate);
        const Run run = shared_run;
        stream_.release_keys(use);
        if constexpr (Config::kDeterministic) await_turn(run);
        if (has_steps) {
          add_to_sums(params_.d_v, run, Config::kValueDim, d_v_, 1);
          add_to_sums(params_.d_k, run, Config::kHeadDim, d_k_, params_.constants.scale);
        }
        if constexpr (Config::kDeterministic) end_turn(is_first);
        is_first = false;
      });
    }

   private:
    using Scores = float[kScoreCount];
    using Operands = uint32_t[kStepRows / 16][4];

    // Calls use(i, value) for each element of a part, with the value of its query.
    template <class Use>
    HEEDFUL_DEVICE static void for_each_of(const float* of_queries, Use use) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; i += 2) {
        const Floats2 pair = *reinterpret_cast<const Floats2*>(of_queries + lane_column() + column_of(i));
        use(i, pair.value[0]);
        use(i + 1, pair.value[1]);
      }
    }

    HEEDFUL_DEVICE void mask(uint32_t stage, int first_row) {
      const int of_lane = kBundleRows < 8 ? lane_column() / kBundleRows : 0;
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; ++i) {
        const Entry entry = stream_.entry(stage, (first_row + column_of(i)) / kBundleRows + of_lane);
        const int key = 16 * warp_ + lane_row(half_of(i));
        if (key < entry.begin || key >= entry.end) weights_[i] = -infinity();
      }
    }

    HEEDFUL_DEVICE void hide_keys(uint32_t key_stage) {
      const uint32_t hidden = stream_.hidden_keys(key_stage, warp_);
      if (hidden == 0) return;
      HEEDFUL_UNROLL
      for (int i = 0; i < kScoreCount; ++i) {
        if ((hidden >> lane_row(half_of(i)) & 1) != 0) weights_[i] = -infinity();
      }
    }

    // As subtract_huge_lse() does.
    HEEDFUL_DEVICE void subtract_lse(uint32_t stage, int first_row) {
      HEEDFUL_UNROLL
      for (float& score : weights_) score = rounded_product(score, params_.constants.unit);
      HEEDFUL_NO_UNROLL
      for (const auto& term : shared_.statistics[stage].huge_lse)
        for_each_of(term + first_row, [&](int i, float x) { weights_[i] -= x; });
    }

    HEEDFUL_DEVICE auto& shared_gradients(int32_t step) const {
      return shared_.score_gradients[static_cast<uint32_t>(step) % (2 * Stream::kTeams)];
    }

    // Takes a part's rows from S to dV and dS. Each piece of dV runs while the next is exponentiated.
    HEEDFUL_DEVICE void take_part(int32_t step, int first_row, uint32_t key_stage, bool accumulate,
                                  Operands& packed_weights, Operands& packed_gradients) {
      const uint32_t stage = Stream::stage_of(step);
      const auto& d_out = shared_.d_out[stage];
      const Statistics& statistics = shared_.statistics[stage];
      const uint32_t flags = statistics.flags;
      for_each_of(statistics.offsets + first_row, [&](int i, float x) { weights_[i] = x; });
      for_each_of(statistics.minus_deltas + first_row, [&](int i, float x) { gradients_[i] = x; });
      pin(weights_);
      pin(gradients_);
      multiply_rows<kType>(weights_, shared_.tiles.k[key_stage], warp_ / 4 * 64, shared_.tiles.q[stage], true,
                           {0, Config::kHeadDim}, first_row);
      multiply_rows<kType>(gradients_, shared_.tiles.v[key_stage], warp_ / 4 * 64, d_out, true,
                           {0, Config::kValueDim}, first_row);
      finish<1>(weights_);
      if ((flags & kOnEdge) != 0) mask(stage, first_row);
      if constexpr (Config::kKeyMask) hide_keys(key_stage);
      if ((flags & kHugeLse) != 0) subtract_lse(stage, first_row);
      const float factor = (flags & kHugeLse) != 0 ? kLog2E : params_.constants.unit * kLog2E;

      HEEDFUL_UNROLL
      for (int first = 0; first < kScoreCount; first += 8) {
        const Range queries{first_row + 2 * first, first_row + 2 * first + 16};
        const auto round = [&](Operands& to, const Scores& x) {
          HEEDFUL_UNROLL
          for (int n = 0; n < 4; ++n)
            to[queries.begin / 16][n] = pack<kType>(x[first + 2 * n], x[first + 2 * n + 1]);
        };
        HEEDFUL_UNROLL
        for (int i = first; i < first + 8; ++i) weights_[i] = fast_exp2(weights_[i] * factor);
        round(packed_weights, weights_);
        multiply<kType>(d_v_, packed_weights, d_out, accumulate, queries);
        if (first == 0) finish<1>(gradients_);
        HEEDFUL_UNROLL
        for (int i = first; i < first + 8; ++i) gradients_[i] *= weights_[i];
        round(packed_gradients, gradients_);
        store_operands(shared_gradients(step), 16 * warp_, packed_gradients, queries);
      }
    }

    // Computes dQ and stores it, while the product of issue_rest() runs.
    template <class IssueRest>
    HEEDFUL_DEVICE void take_query_gradient(int32_t step, uint32_t key_stage, IssueRest issue_rest) {
      constexpr int kOwnColumns = Stream::KeyTile::kPanels * kPanelColumns / kTeamSize;
      constexpr int kAtOnce = kHead192 ? kWordColumns : lesser(kOwnColumns, kPanelColumns);
      const int rows[2] = {warp_ % 4 * 16 + lane_row(0), warp_ % 4 * 16 + lane_row(1)};
      const auto pair_of = [&](int row) {
        return stream_.entry(Stream::stage_of(step), row / kBundleRows).pair;
      };
      fence_shared_for_async();
      barrier_sync(kGradientsWritten + team_, kTeamSize * kWarpgroup);
      HEEDFUL_UNROLL
      for (int done = 0; done < kOwnColumns; done += kAtOnce) {
        const int column = warp_ / 4 * kOwnColumns + done;
        const int32_t pairs[2] = {pair_of(rows[0]), pair_of(rows[1])};
        float d_q[kAtOnce / 2];
        multiply_columns<kType>(d_q, shared_gradients(step), 0, shared_.tiles.k[key_stage], column);
        if (done == 0) {
          issue_rest();
          finish<1>(d_q);
        } else {
          finish<0>(d_q);
        }
        HEEDFUL_UNROLL
        for (int half = 0; half < 2; ++half) {
          Stream::template store_row<Config::kHeadDim>(params_.partial, pairs[half], rows[half], half,
                                                       column / kWordColumns, d_q, params_.constants.scale);
        }
      }
    }

    // The first half of dK covers the barrier before dQ, and the second dQ's way out.
    HEEDFUL_DEVICE void take_step(int32_t step, uint32_t key_stage, bool accumulate) {
      constexpr int kHalf = kStepRows / 2;
      const auto& q = shared_.tiles.q[Stream::stage_of(step)];
      Operands packed_weights;
      Operands packed_gradients;
      stream_.await_step(step);
      take_part(step, 0, key_stage, accumulate, packed_weights, packed_gradients);
      multiply<kType>(d_k_, packed_gradients, q, accumulate, {0, kHalf});
      if constexpr (kHead192) {
        finish<0>(d_v_, d_k_);
        take_part(step, kHalf, key_stage, true, packed_weights, packed_gradients);
      }
      take_query_gradient(step, key_stage,
                          [&] { multiply<kType>(d_k_, packed_gradients, q, true, {kHalf, kStepRows}); });
      stream_.end_basic_block(step);
      finish<0>(d_v_, d_k_);
      stream_.release_step(step);
    }

    template <int kCount>
    HEEDFUL_DEVICE void add_to_sums(const View& sums, const Run& run, int columns, const float (&x)[kCount],
                                    float factor) const {
      if (!sums.given()) return;
      // Neighbouring lanes trade, so that each has four adjacent columns.
      const int first_column = 8 * (lane() & 1) + 2 * (lane() & 2);
      HEEDFUL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int key = 16 * warp_ + lane_row(half);
        float* row = sums.at<float>({run.outer, run.inner}, run.kv_head, run.first_row + key) + first_column;
        HEEDFUL_UNROLL
        for (int i = 2 * half; i < kCount; i += 8) {
          float four[4];
          HEEDFUL_UNROLL
          for (int n = 0; n < 2; ++n) {
            uint32_t left = bits_of(x[i + n] * factor);
            uint32_t right = bits_of(x[i + 4 + n] * factor);
            trade(left, right, 1);
            four[n] = float_from_bits(left);
            four[2 + n] = float_from_bits(right);
          }
          if (key < run.keys && (columns % 16 == 0 || column_of(i) + first_column < columns))
            atomic_add_four(row + column_of(i), four);
        }
      }
    }

    // A run that goes on in the next share is added to there first, since that share begins with it. The
    // first team adds before the second.
    HEEDFUL_DEVICE void await_turn(const Run& run) const {
      if (run.end > stream_.steps()) {
        wait_until_at_least(params_.sorted.turns + shared_.next_share, 2 * kWarpgroup);
      }
      if (team_ == 1) barrier_sync(kFirstTeamAdded, 2 * kWarpgroup);
    }
    HEEDFUL_DEVICE void end_turn(bool is_first) const {
      if (Stream::kTeams > 1 && team_ == 0) {
        fence_device();
        barrier_sync(kFirstTeamAdded, 2 * kWarpgroup);
      }
      if (is_first) add_release(params_.sorted.turns + shared_.share, 1);
    }

    const Params& params_;
    Shared& shared_;
    Stream& stream_;
    const int team_;
    const int warp_;  // within it
    // Of one part. As local variables, ptxas finds no place for them beside dK and dV, and spills.
    Scores weights_ = {};
    Scores gradients_ = {};
    float d_k_[Stream::KeyTile::kColumns / 2] = {};
    float d_v_[Stream::ValueTile::kColumns / 2] = {};
  };

  // With `deterministic`, shares are drawn from the last to the first, so a block only waits for one that
  // runs.
  static HEEDFUL_DEVICE void choose_share(const Params& params, Shared& shared) {
    const SortedPairs& sorted = params.sorted;
    int32_t share = block_index();
    if constexpr (Config::kDeterministic) {
      share = block_count() - 1 - static_cast<int32_t>(atomic_add(sorted.turns + block_count(), 1U));
      int32_t next = share + 1;
      while (next < block_count() && sorted.shares[next] == sorted.shares[next + 1]) ++next;
      shared.share = share;
      shared.next_share = next;
    }
    shared.stream.take_share(params, share);
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      prefetch_tensor_maps(params.q, params.k, params.v, params.d_out);
      shared.stream.init();
      wait_for_previous_kernel();
      choose_share(params, shared);
    }
    split_roles<2, 40>(
        [&](int warp) {
          let_next_kernel_start();
          shared.stream.produce(params, shared.tiles, warp,
                                [&](int32_t step) { gather(params, shared, step); });
        },
        [&](int warp) { Consumer(params, shared, warp).run(); });
  }
};

}  // namespace heedful::cuda::hopper::query_lists
