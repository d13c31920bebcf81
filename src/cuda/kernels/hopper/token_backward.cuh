// The backward pass over lists of single tokens. A work tile is 64 heads of one query, and a step 32 keys.
//
// The additions to dK and dV bound it, so two warpgroups do little but keep them flowing: each multiplies
// every other pair of their panels, and keeps half of dQ. The third gathers the keys and finds P and dS.
#pragma once

#include "cuda/kernels/hopper/roles.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/hopper/token_params.h"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/scores/gradient.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct TokenBackward {
  using Params = TokenParams;
  static constexpr int kThreads = 3 * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr DType kType = Config::kType;
  static constexpr int kStages = Config::kStages;
  static constexpr int kCount = kTokenStep / 2;
  static constexpr int kKeyPanels = Config::kKeyColumns / kPanelColumns;  // of dK, if it is wanted
  static constexpr int kPanels = kKeyPanels + Config::kValueColumns / kPanelColumns;
  static constexpr int kScorersBarrier = 1;
  static_assert(Config::kGroup % kTokenHeads == 0);
  static_assert(Config::kHeadDim % kPanelColumns == 0 && Config::kValueDim % kPanelColumns == 0);

  using KeyTile = Tile<kTokenStep, Config::kHeadDim>;
  using ValueTile = Tile<kTokenStep, Config::kValueDim>;
  using ScoreTile = Tile<kTokenHeads, 2 * kTokenStep>;  // P, and then dS
  struct Keys {
    KeyTile k;
  };
  struct KeysAndValues : Keys {
    ValueTile v;
  };

  struct Shared {
    Tile<kTokenHeads, Config::kHeadDim> q;
    Tile<kTokenHeads, Config::kValueDim> d_out;
    typename Either<Config::kValuesInKeys, Keys, KeysAndValues>::Type stages[kStages];
    ScoreTile scores[2];
    alignas(8) int32_t keys[2][kTokenStep];  // travel with the scores
    Pipe<2> score_pipe;
    Pipe<kStages> key_pipe;  // only emptied: the scorers fill it for themselves
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use fewer stages");

  template <class T>
  static HEEDFUL_DEVICE const auto& panel_of(const T& tile, int panel) {
    return *reinterpret_cast<const Tile<T::kRows, kPanelColumns>*>(tile.bytes + panel * T::kPanelBytes);
  }

  // Work tiles are dealt to the blocks in turn.
  struct Work {
    static constexpr int kTiles = Config::kGroup / kTokenHeads;
    const TokenList& list;
    const int32_t* keys;
    int32_t head;

    HEEDFUL_DEVICE Work(const Params& params, int32_t index)
        : list(params.lists[index / kTiles]),
          keys(params.keys + int64_t{index / kTiles} * params.list_pitch),
          head(list.kv_head * Config::kGroup + index % kTiles * kTokenHeads) {}
  };

  template <class Role>
  static HEEDFUL_DEVICE void take_work_tiles(const Params& params, Role role) {
    for (int32_t index = block_index(); index < params.list_count * Work::kTiles; index += block_count())
      role.take(index);
  }

  class Scorer {
   public:
    HEEDFUL_DEVICE Scorer(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), warp_(warp) {}

    HEEDFUL_DEVICE void take(int32_t index) {
      const Work work(params_, index);
      const TokenList& list = work.list;
      const int32_t steps = uniform(list.steps);
      if (steps == 0) return;
      read_statistics(list, work.head);
      Cursor<2> other = score_use_;
      other.advance();
      shared_.score_pipe.acquire(other);  // the last step's products read q and d_out
      copy_heads(shared_.q, params_.problem.q, list, work.head);
      copy_heads(shared_.d_out, params_.gradients.d_out, list, work.head);

      // Blocks that have taken as many steps are among the same keys, whatever lists they had before.
      const auto start = static_cast<int32_t>(taken_ % steps);
      const auto key_of = [&](int32_t step) {
        if (step >= steps) return -1;
        return work.keys[(start + step - (start + step < steps ? 0 : steps)) * kTokenStep + lane()];
      };
      int32_t key = key_of(0);
      int32_t next = key_of(1);
      if constexpr (kStages == 2) gather(list, key);
      HEEDFUL_NO_UNROLL
      for (int32_t step = 0; step < steps; ++step) {
        const int32_t later = key_of(step + 2);
        if (kStages == 1 || step + 1 < steps) {
          gather(list, kStages == 1 ? key : next);
        } else {
          commit_copies();
        }
        wait_for_copies<kStages - 1>();
        fence_shared_for_async();
        barrier_sync(kScorersBarrier, kWarpgroup);
        score(list, key);
        key = next;
        next = later;
      }
    }

   private:
    HEEDFUL_DEVICE void read_statistics(const TokenList& list, int32_t head) {
      HEEDFUL_UNROLL
      for (int half = 0; half < 2; ++half) {
        const int row = kWarpRows * warp_ + lane_row(half);
        const auto read = [&](const View& view) {
          return view.given() ? *view.at<float>(list.batch, head + row, list.row) : 0;
        };
        const float lse = read(params_.results.lse);
        lse_[half] = lse == -infinity() ? infinity() : lse;
        residuals_[half] = lse == -infinity() ? 0 : read(params_.results.lse_residual);
        deltas_[half] = read(params_.deltas);
      }
    }

    // Eight lanes copy a row's part of a panel. row_at(row) is its offset from `first`, in rows, or -1.
    template <class T, class RowAt>
    HEEDFUL_DEVICE void copy_rows(T& tile, const uint16_t* first, int64_t stride, RowAt row_at) const {
      const int column = lane() % 8 * 8;
      HEEDFUL_NO_UNROLL
      for (int pass = 0; pass < T::kRows / 16; ++pass) {
        const int row = 16 * pass + 4 * warp_ + lane() / 8;
        const int32_t at = row_at(row);
        const uint16_t* from = first + greater(at, 0) * stride + column;
        const uint32_t to = tile.address(row, column);
        HEEDFUL_UNROLL
        for (int panel = 0; panel < T::kPanels; ++panel)
          copy_async_if(to + panel * T::kPanelBytes, from + panel * kPanelColumns, at >= 0);
      }
    }

    template <class T>
    HEEDFUL_DEVICE void copy_heads(T& tile, const View& view, const TokenList& list, int32_t head) const {
      copy_rows(tile, view.at<uint16_t>(list.batch, head, list.row), view.head, [](int row) { return row; });
    }

    // Lane n has key n.
    HEEDFUL_DEVICE void gather(const TokenList& list, int32_t key) {
      const auto copy = [&](auto& tile, const View& view) {
        copy_rows(tile, view.at<uint16_t>(list.batch, list.kv_head), view.row,
                  [&](int row) { return shuffle(key, row); });
      };
      shared_.key_pipe.acquire(gather_use_);
      auto& stage = shared_.stages[gather_use_.stage()];
      copy(stage.k, params_.problem.k);
      if constexpr (!Config::kValuesInKeys) copy(stage.v, params_.problem.v);
      commit_copies();
      gather_use_.advance();
    }

    // Holds back a block that is ahead of the average. The wait is bounded, since the others may not be
    // running.
    HEEDFUL_DEVICE void keep_pace() const {
      constexpr int kMostLooks = 16;
      constexpr int kHopelessLead = 16;  // steps
      HEEDFUL_NO_UNROLL
      for (int look = 0; params_.longest_lead > 0 && look < kMostLooks; ++look) {
        const uint32_t done = uniform(lane() == 0 ? atomic_add(params_.steps_done, 0U) : 0);
        const auto lead = static_cast<int32_t>(taken_ * block_count() - done);
        if (lead <= params_.longest_lead || lead > kHopelessLead * block_count()) break;
      }
    }

    // Rolled, or its descriptors overflow the uniform registers, and ptxas uses none in the whole kernel.
    template <class A, class B>
    HEEDFUL_DEVICE static void multiply_by_panels(float (&d)[kCount], const A& a, const B& b) {
      HEEDFUL_NO_UNROLL
      for (int panel = 0; panel < A::kPanels; ++panel)
        multiply_rows<kType>(d, panel_of(a, panel), 0, panel_of(b, panel), panel > 0);
    }

    HEEDFUL_DEVICE void score(const TokenList& list, int32_t key) {
      const auto& stage = shared_.stages[kStages == 1 ? 0 : uniform(score_use_.stage())];
      float weights[kCount];
      float gradients[kCount];
      multiply_by_panels(weights, shared_.q, stage.k);
      if constexpr (Config::kValuesInKeys) {
        multiply_by_panels(gradients, shared_.d_out, stage.k);
      } else {
        multiply_by_panels(gradients, shared_.d_out, stage.v);
      }
      finish<0>(weights, gradients);

      Derivatives<Config, kCount> derivatives;
      scale_and_cap(weights, derivatives, params_.constants);
      const uint32_t present = ballot(key >= 0) >> lane_column();
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const float logit = rounded_product(weights[i], params_.constants.unit);
        const float weight = fast_exp2(((logit - lse_[half_of(i)]) - residuals_[half_of(i)]) * kLog2E);
        weights[i] = (present >> column_of(i) & 1) != 0 ? weight : 0;
        gradients[i] = weights[i] * (gradients[i] - deltas_[half_of(i)]);
      }
      through_modifiers(gradients, derivatives);

      Mbarrier& barrier = shared_.score_pipe.acquire(score_use_);
      ScoreTile& tile = shared_.scores[score_use_.stage()];
      store_scaled<kType>(tile, kWarpRows * warp_, 0, weights, {1, 1});
      store_scaled<kType>(tile, kWarpRows * warp_, kTokenStep, gradients, {1, 1});
      if (warp_ == 0) shared_.keys[score_use_.stage()][lane()] = key;
      fence_shared_for_async();
      if (warp_ == 0) keep_pace();
      if (warp_ == 0 && params_.prefetches_sums && key >= 0)
        bulk_prefetch(params_.sums.at<float>(list.batch, list.kv_head, key), 4 * kPanels * kPanelColumns);
      mbarrier_arrive(barrier);
      ++taken_;
      score_use_.advance();
    }

    const Params& params_;
    Shared& shared_;
    const int warp_;
    Cursor<kStages> gather_use_;
    Cursor<2> score_use_;
    uint32_t taken_ = 0;  // steps
    float lse_[2], residuals_[2], deltas_[2];
  };

  class Adder {
   public:
    HEEDFUL_DEVICE Adder(const Params& params, Shared& shared, int warp)
        : params_(params), shared_(shared), side_(warp / 4), warp_(warp % 4) {}

    HEEDFUL_DEVICE void take(int32_t index) {
      const TokenList& list = Work(params_, index).list;
      float* const sums = params_.sums.at<float>(list.batch, list.kv_head);
      float d_q[kHalf / 2];
      float d_q_rest[kCount];
      clear(d_q);
      clear(d_q_rest);
      HEEDFUL_NO_UNROLL
      for (int32_t left = uniform(list.steps); left > 0; --left, score_use_.advance()) {
        shared_.score_pipe.wait(score_use_);
        stage_ = uniform(score_use_.stage());
        add_to_queries(d_q, d_q_rest);
        shared_.key_pipe.release(stage_);
        HEEDFUL_NO_UNROLL
        for (int panel = 2 * side_; panel + 1 < kPanels; panel += 4) add_to_keys<true>(sums, uniform(panel));
        if (kPanels % 2 == 1 && side_ == kPanels / 2 % 2) add_to_keys<false>(sums, kPanels - 1);
        shared_.score_pipe.release(score_use_);
        if (thread_index() == kWarpgroup) atomic_add(params_.steps_done, 1U);
      }

      View to = params_.gradients.d_q;
      if (!to.given()) return;
      const Work work(params_, uniform(index));  // anew, since no register is free to keep it
      const int64_t first = to.offset(work.list.batch, work.head + kWarpRows * warp_, work.list.row);
      to.row = to.head;
      const auto store = [&](const auto& x, int column) {
        store_rows<Config::kGradientType>(to, first + column, kWarpRows, Config::kHeadDim, x,
                                          {params_.constants.scale, params_.constants.scale});
      };
      store(d_q, side_ * kHalf);
      if constexpr (kHasRest) store(d_q_rest, 2 * kHalf + side_ * kPanelColumns / 2);
    }

   private:
    // Each side has these whole panels of dQ, and half of one that is left.
    static constexpr int kHalf = Config::kHeadDim / (2 * kPanelColumns) * kPanelColumns;
    static constexpr bool kHasRest = 2 * kHalf < Config::kHeadDim;

    HEEDFUL_DEVICE void add_to_queries(float (&d_q)[kHalf / 2], float (&rest)[kCount]) {
      const KeyTile& k = shared_.stages[stage_ % kStages].k;
      const uint32_t gradients = shared_.scores[stage_].descriptor(0, kTokenStep);
      const auto add = [&](auto& d, int column) {
        HEEDFUL_UNROLL
        for (int key = 0; key < kTokenStep; key += 16) {
          wgmma<kType, false, true>(d, advanced(gradients, ScoreTile::offset(0, key)),
                                    advanced(k.descriptor(0, column), KeyTile::offset(key, 0)), true);
        }
      };
      pin(d_q);
      if constexpr (kHasRest) pin(rest);
      wgmma_fence();
      add(d_q, side_ * kHalf);
      if constexpr (kHasRest) add(rest, 2 * kHalf + side_ * kPanelColumns / 2);
      wgmma_commit();
      finish<0>(d_q);
      if constexpr (kHasRest) pin(rest);
    }

    // The rows of d are the panel's columns, and its columns the keys.
    HEEDFUL_DEVICE void multiply_panel(float (&d)[kCount], int panel) const {
      const bool of_keys = panel < kKeyPanels;
      multiply_columns<kType>(
          d, of_keys ? panel_of(shared_.q, panel) : panel_of(shared_.d_out, panel - kKeyPanels), 0,
          shared_.scores[stage_], of_keys ? kTokenStep : 0);
    }

    template <bool kPair>
    HEEDFUL_DEVICE void add_to_keys(float* sums, int panel) const {
      float first[kCount];
      float second[kCount];
      multiply_panel(first, panel);
      if constexpr (kPair) multiply_panel(second, panel + 1);
      finish<0>(first);
      if constexpr (kPair) pin(second);
      const int32_t* keys = shared_.keys[stage_];
      constexpr int kPitch = kPanels * kPanelColumns;
      sums += panel * kPanelColumns;
      // Eight neighbouring lanes add to one line, which is 4% faster than the fragment's own order.
      const int source = lane() % 8 * 4 + lane() / 8;
      const auto add = [&](int key, int column, float (&four)[4]) {
        HEEDFUL_UNROLL
        for (float& x : four) x = shuffle(x, source);
        const int32_t row = keys[key];
        if (row >= 0) atomic_add_four(sums + int64_t{row} * kPitch + column, four);
      };
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; i += 4) {
        const int key = column_of(i) + 2 * (source % 4);
        if constexpr (kPair) {
          HEEDFUL_UNROLL
          for (int n = 0; n < 2; ++n) {
            float four[4] = {first[i + n], first[i + n + 2], second[i + n], second[i + n + 2]};
            add(key + n, 32 * warp_ + source / 4 * 4, four);
          }
        } else {
          // Of two neighbouring rows, the first takes both for one key, and the second both for the next.
          uint32_t words[4] = {bits_of(first[i]), bits_of(first[i + 2]), bits_of(first[i + 1]),
                               bits_of(first[i + 3])};
          trade(words[0], words[2], 4);
          trade(words[1], words[3], 4);
          float four[4] = {float_from_bits(words[0]), float_from_bits(words[1]), float_from_bits(words[2]),
                           float_from_bits(words[3])};
          add(key + source / 4 % 2, 16 * warp_ + source / 8 * 4, four);
        }
      }
    }

    const Params& params_;
    Shared& shared_;
    const int side_, warp_;
    uint32_t stage_ = 0;
    Cursor<2> score_use_;
  };

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    if (thread_index() == 0) {
      shared.score_pipe.init(2 * kWarpgroup, kWarpgroup);
      shared.key_pipe.init(2 * kWarpgroup);
    }
    split_roles<2, 88>([&](int warp) { take_work_tiles(params, Scorer(params, shared, warp)); },
                       [&](int warp) {
                         take_work_tiles(params, Adder(params, shared, warp));
                         // A block that has ended must not hold back the others.
                         if (thread_index() == kWarpgroup) atomic_add(params.steps_done, 1U << 20);
                       });
  }
};

}  // namespace heedful::cuda::hopper
