// The backward pass of many short sequences with narrow heads and a dense bias, as in vision's window
// attention. A block takes all scores of a head at once, and stays with the heads that share a slice of the
// bias.
//
// So a thread always has the same scores: it keeps their bias in shared memory, and the sum of their
// gradients in registers. A warp finds P, dS and dQ of 16 queries; then a warpgroup finds dK and dV of 64
// keys.
#pragma once

#include "cuda/kernels/hopper/bias_tile.cuh"
#include "cuda/kernels/hopper/masking.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/hopper/whole_params.h"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/scores/gradient.cuh"
#include "cuda/kernels/support/deltas.cuh"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::hopper {

template <class Config>
class BackwardWhole {
 public:
  using Params = WholeParams;
  static constexpr int kQueries = Config::kQueryTile;
  static constexpr int kKeys = Config::kKeyTile;
  static constexpr int kThreads = ceil_div(greater(kQueries, kKeys), 64) * kWarpgroup;
  static constexpr int kBlocksPerMultiprocessor = Config::kBlocks;

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    for (uint32_t tile_index = block_index(); tile_index < params.plan.work_tiles;
         tile_index += block_count())
      BackwardWhole(params, tile_index).take_work();
  }

 private:
  static constexpr DType kType = Config::kType;
  static constexpr int kHeadColumns = round_up(Config::kHeadDim, 16);
  static constexpr int kValueColumns = round_up(Config::kValueDim, 16);
  static constexpr int kSecond = second_column(greater(Config::kHeadDim, Config::kValueDim));
  static constexpr int kOutPieces = ceil_div(Config::kValueDim, 32);
  // Where only the tile's overhang hides scores, a bias of -inf does that.
  static constexpr bool kMasksByPosition = Config::kRagged || Config::kHasWindow;
  static constexpr bool kHasTables = Config::kMask || Config::kSegments || Config::kMaskMod;

  using ScoreTile = Tile<kQueries, kKeys>;
  struct Stage {
    Tile<kQueries, kSecond + kValueColumns> queries;                       // and d_out
    Tile<stored_key_rows(kQueries, kKeys), kSecond + kValueColumns> keys;  // and values
  };
  struct Shared {
    Stage stages[2];
    ScoreTile weights, gradients;
    Words4 bias[kQueries / 16][kKeys / 16 * kBiasWidth<Config>][32];  // each warp's fragment
  };
  static_assert(sizeof(Shared) <= kSharedBytes, "use a smaller tile");

  struct Unit {
    int32_t outer, inner, head;
  };

  // What a thread reads for its two rows straight from global memory, one unit ahead.
  struct RowInputs {
    Words4 out[2][kOutPieces];
    float lse[2], d_lse[2];
  };

  struct Facts {
    float offsets[2], deltas[2];
    bool huge;
  };

  HEEDFUL_DEVICE BackwardWhole(const Params& params, uint32_t tile_index)
      : params_(params),
        shared_(shared_memory<Shared>()),
        tile_index_(tile_index),
        warp_(uniform(thread_index() / 32)) {}

  HEEDFUL_DEVICE void take_work() {
    const WholePlan& plan = params_.plan;
    const BiasPlace own = plan.own.locate(tile_index_ % plan.slices);
    const auto unit_of = [&](uint32_t sharer) {
      const BiasPlace at = plan.shared.locate(sharer);
      return Unit{own.outer + at.outer, own.inner + at.inner, own.head * plan.shared.head + at.head};
    };
    uint32_t sharer = tile_index_ / plan.slices * plan.sharers_per_part;
    const uint32_t end = lesser(sharer + plan.sharers_per_part, plan.sharers);

    Unit unit = unit_of(sharer);
    sync_block();  // the work tile before may still be reading the stage
    load_tiles(shared_.stages[0], unit);
    RowInputs inputs = load_rows(unit);
    if (has_queries()) load_bias(unit);
    clear(sums_);
    wait_for_copies<0>();
    fence_shared_for_async();
    for (int stage = 0;; stage ^= 1) {
      const bool last = ++sharer == end;
      const Unit next = unit_of(last ? sharer - 1 : sharer);
      sync_block();
      if (!last) load_tiles(shared_.stages[stage ^ 1], next);
      take_unit(shared_.stages[stage], unit, inputs, next);
      if (last) break;
      unit = next;
    }
    if (Config::kSumsScores && has_queries()) store_sums();
  }

  // Leaves the next unit's `inputs`.
  HEEDFUL_DEVICE void take_unit(const Stage& stage, Unit unit, RowInputs& inputs, Unit next) {
    const Sequence s = sequence(unit);
    const Gradients& to = params_.gradients;
    const float scale = params_.constants.scale;
    float d_q[kHeadColumns / 2] = {};
    if (warp_ / 4 * 64 < kQueries)
      take_keys<0>(stage, s, unit.head, find_facts(stage, s, unit.head, inputs), d_q);
    // A fence waits for the thread's loads and stores too, so this one serves the next unit's tiles as well.
    wait_for_copies<0>();
    fence_shared_for_async();
    sync_block();
    inputs = load_rows(next);

    const auto store_queries = [&] {
      if (!to.d_q.given() || !has_queries()) return;
      store_rows<Config::kGradientType>(to.d_q,
                                        to.d_q.offset(s.batch, unit.head, s.q_first_row + first_row()),
                                        s.q_length - first_row(), Config::kHeadDim, d_q, {scale, scale});
    };
    if (warp_ / 4 * 64 >= kKeys) return store_queries();
    float d_k[kHeadColumns / 2];
    float d_v[kValueColumns / 2];
    multiply_columns<kType>(d_k, shared_.gradients, warp_ / 4 * 64, stage.queries, 0);
    multiply_columns<kType>(d_v, shared_.weights, warp_ / 4 * 64, stage.queries, kSecond);
    const auto store_keys = [&](const View& view, int columns, const auto& x, float factor) {
      if (!view.given() || first_row() >= kKeys) return;
      store_rows<Config::kGradientType>(view, view.offset(s.batch, unit.head, s.kv_first_row + first_row()),
                                        s.kv_length - first_row(), columns, x, {factor, factor});
    };
    store_queries();
    finish<0>(d_k, d_v);
    store_keys(to.d_k, Config::kHeadDim, d_k, scale);
    store_keys(to.d_v, Config::kValueDim, d_v, params_.constants.keep_scale);
  }

  // The keys from kFirst, a piece at a time.
  template <int kFirst>
  HEEDFUL_DEVICE void take_keys(const Stage& stage, const Sequence& s, int32_t head, const Facts& facts,
                                float (&d_q)[kHeadColumns / 2]) {
    constexpr int kCount = lesser(Config::kPieceKeys, kKeys - kFirst) / 2;
    const Place<false> place{params_.problem, s, head, first_row(), kFirst};
    float weights[kCount];
    float gradients[kCount];
    multiply_rows<kType>(weights, columns_of<kHeadColumns>(stage.queries, 0), warp_ / 4 * 64,
                         columns_of<kHeadColumns>(stage.keys, 0), false, {0, kHeadColumns}, kFirst);
    multiply_rows<kType>(gradients, columns_of<kValueColumns>(stage.queries, kSecond), warp_ / 4 * 64,
                         columns_of<kValueColumns>(stage.keys, kSecond), false, {0, kValueColumns}, kFirst);
    finish<0>(weights, gradients, d_q);

    uint32_t packed[kCount / 8][4] = {};
    if (has_queries()) {
      Derivatives<Config, kCount> derivatives;
      find_weights<kFirst>(weights, derivatives, place, facts);
      DropoutStream draws;
      if constexpr (Config::kDropout) draws = dropout_stream(params_.problem.dropout, s.batch, head);
      logit_gradients<Config>(
          gradients, weights, [&](int i) { return facts.deltas[half_of(i)]; }, place, draws,
          params_.constants);
      if constexpr (Config::kSumsScores) {
        HEEDFUL_UNROLL
        for (int i = 0; i < kCount; ++i) sums_[kFirst / 2 + i] += gradients[i];
      }
      through_modifiers(gradients, derivatives);
      pack_operands<kType>(packed, weights);
      share<kFirst>(shared_.weights, packed);
      pack_operands<kType>(packed, gradients);
      share<kFirst>(shared_.gradients, packed);
    }

    pin(packed);
    wgmma_fence();
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount / 8; ++n)
      wgmma<kType, true>(d_q, packed[n],
                         advanced(stage.keys.descriptor(), stage.keys.offset(kFirst + 16 * n, 0)), true);
    wgmma_commit();
    if constexpr (kFirst + 2 * kCount < kKeys) {
      take_keys<kFirst + 2 * kCount>(stage, s, head, facts, d_q);
    } else {
      finish<0>(d_q, packed);
    }
  }

  template <int kFirst, int kCount>
  HEEDFUL_DEVICE void find_weights(float (&scores)[kCount], Derivatives<Config, kCount>& derivatives,
                                   const Place<false>& place, const Facts& facts) const {
    modify(scores, derivatives, place, params_.constants, false);
    add_kept_bias<kFirst>(scores);
    if constexpr (kHasTables) {
      Visibility<kCount> visibility;
      if (place.sequence.q_length > 0 && place.sequence.kv_length > 0)
        visibility.template find_by_tables<Config>(place);
      visibility.mask(scores);
    }
    if constexpr (kMasksByPosition) {
      const Sequence& s = place.sequence;
      const Diagonals seen = diagonals_at(s, place.first_query, kFirst);
      const auto seen_by = [&](int row, int last_row) {
        return Range{greater(seen.lowest + last_row, s.kv_start - kFirst),
                     place.first_query + last_row < s.q_length
                         ? lesser(seen.highest + row + 1, s.kv_length - kFirst)
                         : 0};
      };
      mask_outside(scores, seen_by(0, 15),
                   {seen_by(lane_row(0), lane_row(0)), seen_by(lane_row(1), lane_row(1))});
    } else if constexpr (Config::kScoreMod) {
      // A function may give NaN for keys that are not there, which no bias hides.
      const Range keys{0, place.sequence.kv_length - kFirst};
      mask_outside(scores, keys, {keys, keys});
    }
    if (facts.huge) subtract_huge_lse(scores, params_.constants.unit, place, params_.results);
    rebuild_weights(scores, facts.huge ? 1 : params_.constants.unit,
                    [&](int i) { return facts.offsets[half_of(i)]; });
  }

  // It rounds as the forward pass does.
  template <int kFirst, int kCount>
  HEEDFUL_DEVICE void add_kept_bias(float (&scores)[kCount]) const {
    constexpr int kAtOnce = 8 / kBiasWidth<Config>;
    const float factor = kScalesWithBias<Config> ? first_factor<Config>(params_.constants) : 1;
    HEEDFUL_UNROLL
    for (int first = 0; first < kCount; first += kAtOnce) {
      const Words4 words = shared_.bias[warp_][(kFirst / 2 + first) / kAtOnce][lane()];
      HEEDFUL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const float bias =
            kAtOnce == 4 ? float_from_bits(words.word[n % 4]) : unpack<kType>(words.word[n / 2], n % 2);
        scores[first + n] = multiply_add(scores[first + n], factor, bias);
      }
    }
  }

  // Each thread reads back only what it has written.
  HEEDFUL_DEVICE void load_bias(Unit unit) {
    constexpr int kAtOnce = 8 / kBiasWidth<Config>;
    const Problem& problem = params_.problem;
    const View& bias = problem.bias;
    const int64_t corner = bias.offset({unit.outer, unit.inner}, bias.slice(unit.head));
    HEEDFUL_UNROLL
    for (int first = 0; first < kKeys / 2; first += kAtOnce) {
      float x[kAtOnce];
      HEEDFUL_UNROLL
      for (int n = 0; n < kAtOnce; ++n) {
        const int query = first_row() + lane_row(half_of(n));
        const int key = lane_column() + column_of(first + n);
        x[n] = query < problem.queries.longest && key < problem.keys.longest
                   ? load_float(bias.data, Config::kBiasType, corner + query * bias.row + key * bias.column)
                   : -infinity();
      }
      Words4 words;
      HEEDFUL_UNROLL
      for (int n = 0; n < 4; ++n)
        words.word[n] =
            kAtOnce == 4 ? bits_of(x[n]) : pack<kType>(x[2 * n % kAtOnce], x[(2 * n + 1) % kAtOnce]);
      shared_.bias[warp_][first / kAtOnce][lane()] = words;
    }
  }

  template <int kFirst, int kSteps>
  HEEDFUL_DEVICE void share(ScoreTile& tile, const uint32_t (&operands)[kSteps][4]) const {
    const uint32_t first = tile.address(first_row() + lane() % 16, lane() / 16 * 8);
    HEEDFUL_UNROLL
    for (int n = 0; n < kSteps; ++n) {
      const int step = kFirst / 16 + n;
      store_matrices((first ^ step % 4 * 32) + step / 4 * ScoreTile::kPanelBytes, operands[n]);
    }
  }

  HEEDFUL_DEVICE void load_tiles(Stage& stage, Unit unit) const {
    const Sequence s = sequence(unit);
    const Problem& problem = params_.problem;
    const auto load = [&]<int kRows, int kColumns>(auto& tile, int to_column, const View& view, int32_t first,
                                                   Range used) {
      constexpr int kLanes = kColumns <= 32 ? 4 : 8;  // of a row
      const int column = thread_index() % kLanes * 8;
      const int own_row = thread_index() / kLanes;
      const uint16_t* from = view.at<uint16_t>(s.batch, unit.head, first) + own_row * view.row + column;
      HEEDFUL_UNROLL
      for (int row = 0; row < kRows; row += kThreads / kLanes) {
        if (row + own_row >= kRows || column >= round_up(kColumns, 16)) continue;
        copy_async_if(tile.address(own_row, to_column + column) + tile.offset(row, 0), from + row * view.row,
                      row + own_row >= used.begin && row + own_row < used.end && column < kColumns);
      }
    };
    const Range queries{0, s.q_length};
    const Range keys{Config::kRagged ? s.kv_start : 0, s.kv_length};
    load.template operator()<kQueries, Config::kHeadDim>(stage.queries, 0, problem.q, s.q_first_row, queries);
    load.template operator()<kKeys, Config::kHeadDim>(stage.keys, 0, problem.k, s.kv_first_row, keys);
    load.template operator()<kQueries, Config::kValueDim>(stage.queries, kSecond, params_.gradients.d_out,
                                                          s.q_first_row, queries);
    load.template operator()<kKeys, Config::kValueDim>(stage.keys, kSecond, problem.v, s.kv_first_row, keys);
    commit_copies();
  }

  HEEDFUL_DEVICE RowInputs load_rows(Unit unit) const {
    const Sequence s = sequence(unit);
    const View& out = params_.results.out;
    const View& lse = params_.results.lse;
    const View& d_lse = params_.gradients.d_lse;
    const int32_t first = s.q_first_row + first_row();
    RowInputs inputs{.out = {}, .lse = {-infinity(), -infinity()}, .d_lse = {}};
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = lane_row(half);
      if (first_row() + row >= s.q_length) continue;
      inputs.lse[half] = lse.at<float>(s.batch, unit.head, first)[row * lse.row];
      if constexpr (Config::kLseGradient)
        inputs.d_lse[half] = d_lse.at<float>(s.batch, unit.head, first)[row * d_lse.row];
      HEEDFUL_UNROLL
      for (int n = 0; n < kOutPieces; ++n) {
        if (out_column(n) >= Config::kValueDim) continue;
        inputs.out[half][n] = *reinterpret_cast<const Words4*>(out.at<uint16_t>(s.batch, unit.head, first) +
                                                               row * out.row + out_column(n));
      }
    }
    return inputs;
  }

  HEEDFUL_DEVICE Facts find_facts(const Stage& stage, const Sequence& s, int32_t head,
                                  const RowInputs& inputs) const {
    Facts facts{};
    if (!has_queries()) return facts;
    facts.huge = any_lane(is_huge(inputs.lse[0]) || is_huge(inputs.lse[1]));
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int row = first_row() + lane_row(half);
      float sum = 0;
      HEEDFUL_UNROLL
      for (int n = 0; n < kOutPieces; ++n) {
        if (out_column(n) >= Config::kValueDim) continue;
        const Words4 d_out = *reinterpret_cast<const Words4*>(
            stage.queries.bytes + stage.queries.swizzled_offset(row, kSecond + out_column(n)));
        HEEDFUL_UNROLL
        for (int i = 0; i < 8; ++i) {
          sum = multiply_add(unpack<kType>(d_out.word[i / 2], i % 2),
                             unpack<kType>(inputs.out[half][n].word[i / 2], i % 2), sum);
        }
      }
      sum = row_sum(sum) - inputs.d_lse[half];
      if constexpr (Config::kUnroundsLoneValues) {
        sum += support::rounding_of_lone_value<kType>(params_.problem, s, head, row, params_.results.out,
                                                      params_.gradients.d_out, params_.constants.keep_scale);
      }
      facts.deltas[half] = inputs.lse[half] == -infinity() ? 0 : sum;
      facts.offsets[half] = exponent_offset(inputs.lse[half], facts.huge);
      if (params_.deltas.given() && lane_column() == 0 && row < s.q_length)
        *params_.deltas.at<float>(s.batch, head, s.q_first_row + row) = facts.deltas[half];
    }
    return facts;
  }

  HEEDFUL_DEVICE void store_sums() const {
    Floats4* to = reinterpret_cast<Floats4*>(params_.plan.sums) +
                  (int64_t{tile_index_} * (kQueries / 16) + warp_) * (kKeys / 8 * 32) + lane();
    HEEDFUL_UNROLL
    for (int i = 0; i < kKeys / 2; i += 4)
      to[i / 4 * 32] = {{sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]}};
  }

  HEEDFUL_DEVICE Sequence sequence(Unit unit) const {
    if constexpr (Config::kRagged) return sequence_of(params_.problem, {unit.outer, unit.inner});
    Sequence s = params_.sequence;
    s.batch = {static_cast<uint32_t>(unit.outer), static_cast<uint32_t>(unit.inner)};
    s.q_first_row = s.kv_first_row = s.kv_start = 0;
    return s;
  }

  HEEDFUL_DEVICE int first_row() const { return kWarpRows * warp_; }
  HEEDFUL_DEVICE bool has_queries() const { return kQueries == kThreads / 2 || first_row() < kQueries; }
  static HEEDFUL_DEVICE int out_column(int piece) { return 32 * piece + 4 * lane_column(); }

  const Params& params_;
  Shared& shared_;
  const uint32_t tile_index_;
  const int warp_;
  float sums_[kKeys / 2];
};

// Adds up the parts of each slice, in a fixed order. A block has 16 queries by 8 keys.
template <class Config>
struct SumBiasParts {
  using Params = PartSumParams;
  static constexpr int kThreads = 32 * kPartSumWarps;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& of_warps = shared_memory<Floats4[kPartSumWarps][32]>();
    const WholePlan& plan = params.plan;
    const int warp = thread_index() / 32;
    const auto add = [](Floats4& to, const Floats4& x) {
      HEEDFUL_UNROLL
      for (int i = 0; i < 4; ++i) to.value[i] += x.value[i];
    };
    const Floats4* first = reinterpret_cast<const Floats4*>(plan.sums) + int64_t{block_index()} * 32 + lane();
    wait_for_previous_kernel();
    Floats4 sum{};
    for (uint32_t part = warp; part < plan.work_tiles / plan.slices; part += kPartSumWarps)
      add(sum, first[int64_t{part} * block_count() * 32]);
    of_warps[warp][lane()] = sum;
    sync_block();
    if (warp != 0) return;

    HEEDFUL_UNROLL
    for (int n = 1; n < kPartSumWarps; ++n) add(sum, of_warps[n][lane()]);
    const int run = block_index() / params.key_groups;
    const BiasPlace own = plan.own.locate(run / params.runs);
    HEEDFUL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const int query = run % params.runs * kWarpRows + lane_row(half_of(i));
      const int key = block_index() % params.key_groups * 8 + lane_column() + column_of(i);
      if (query < params.queries && key < params.keys)
        store_element(params.d_bias, params.d_bias.offset(own.batch(), own.head, query, key), sum.value[i]);
    }
  }
};

}  // namespace heedful::cuda::hopper
