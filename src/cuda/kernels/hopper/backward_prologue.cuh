// Before the backward pass, a block for each query tile and head: its rows' statistics, how many key tiles
// will contribute to its dQ, and zeros for that dQ if none will.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/ptx/ampere.cuh"
#include "cuda/kernels/schedule/chaining.cuh"
#include "cuda/kernels/scores/gradient.cuh"
#include "cuda/kernels/scores/store_rows.cuh"
#include "cuda/kernels/support/deltas.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardPrologue {
  using Params = BackwardParams;

  static constexpr int kThreads = Config::kQueryTile;  // one for each row
  // All loads of a thread's rows are in flight at once, which takes registers.
  static constexpr bool kIsLight =
      !kIsListed<Config> && Config::kValueDim <= (Config::kStatisticsTile ? 128 : 96);
  static constexpr int kBlocksPerMultiprocessor = (kIsLight ? 512 : 384) / kThreads;
  // That read a row together.
  static constexpr int kLanesPerRow = round_up(Config::kValueDim, 32) % 64 != 0 ? 4 : 8;
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return {Config::kQueryTile, Config::kKeyTile, true}; }

  // The sum over 8 columns of d_out * out.
  template <class Out>
  static HEEDFUL_DEVICE float dot(const uint16_t* d_out, const Out* from) {
    const Words4 gradient = *reinterpret_cast<const Words4*>(d_out);
    float sum = 0;
    const auto add = [&](int n, float out) {
      sum = multiply_add(unpack<Config::kType>(gradient.word[n / 2], n % 2), out, sum);
    };
    if constexpr (Config::kOutType == DType::kFloat32) {
      const Floats4 out[2] = {reinterpret_cast<const Floats4*>(from)[0],
                              reinterpret_cast<const Floats4*>(from)[1]};
      HEEDFUL_UNROLL
      for (int n = 0; n < 8; ++n) add(n, out[n / 4].value[n % 4]);
    } else {
      const Words4 out = *reinterpret_cast<const Words4*>(from);
      HEEDFUL_UNROLL
      for (int n = 0; n < 8; ++n) add(n, unpack<Config::kType>(out.word[n / 2], n % 2));
    }
    return sum;
  }

  // That sum over all columns, for this thread's row of the `rows` from `first_row`.
  static HEEDFUL_DEVICE float delta_of_row(const Params& params, BatchIndex batch, int32_t head,
                                           int32_t first_row, int rows) {
    using Out = typename Either<Config::kOutType == DType::kFloat32, float, uint16_t>::Type;
    const int part = thread_index() % kLanesPerRow;
    const auto row_of = [&](int n) { return lesser(thread_index() - part + n, rows - 1); };
    float sums[kLanesPerRow] = {};
    if constexpr (Config::kType == DType::kFloat32) {
      // Rolled, or the loads would fill all registers.
      HEEDFUL_NO_UNROLL
      for (int column = 4 * part; column < Config::kValueDim; column += 4 * kLanesPerRow) {
        HEEDFUL_UNROLL
        for (int n = 0; n < kLanesPerRow; ++n) {
          const auto load = [&](const View& view) {
            return *reinterpret_cast<const Floats4*>(view.at<float>(batch, head, first_row + row_of(n)) +
                                                     column);
          };
          const Floats4 both[2] = {load(params.gradients.d_out), load(params.results.out)};
          HEEDFUL_UNROLL
          for (int i = 0; i < 4; ++i) {
            // As dP rounds it, so that the two cancel where a row has one key.
            const float d_out = both[0].value[i];
            const bool rounds = params.problem.allow_tf32 && magnitude(d_out) < 1e38F;
            sums[n] = multiply_add(rounds ? float_from_bits(nearest_tf32(d_out)) : d_out, both[1].value[i],
                                   sums[n]);
          }
        }
      }
    } else {
      const uint16_t* d_out = params.gradients.d_out.at<uint16_t>(batch, head, first_row) + 8 * part;
      const Out* out = params.results.out.at<Out>(batch, head, first_row) + 8 * part;
      HEEDFUL_UNROLL
      for (int n = 0; n < kLanesPerRow; ++n) {
        HEEDFUL_UNROLL
        for (int column = 0; column < Config::kValueDim; column += 8 * kLanesPerRow) {
          // No branch, which would keep the loads apart.
          const bool inside = column + 8 * part < Config::kValueDim;
          const int from = inside ? column : -8 * part;
          const float sum = dot(d_out + row_of(n) * params.gradients.d_out.row + from,
                                out + row_of(n) * params.results.out.row + from);
          sums[n] += inside ? sum : 0;
        }
      }
    }
    // Each round, a lane keeps half of its rows and hands the others to a neighbour.
    HEEDFUL_UNROLL
    for (int half = kLanesPerRow / 2; half > 0; half /= 2) {
      const bool upper = (part & half) != 0;
      HEEDFUL_UNROLL
      for (int n = 0; n < half; ++n) {
        sums[n] = (upper ? sums[n + half] : sums[n]) + shuffle_xor(upper ? sums[n] : sums[n + half], half);
      }
    }
    return sums[0];
  }

  static HEEDFUL_DEVICE void write_row(Statistics<Config>& statistics, float offset, float minus_delta,
                                       uint32_t dropout_word) {
    const int n = thread_index();
    if constexpr (Config::kStatisticsTile) {
      // The product multiplies these by zeros too, so none may be infinite.
      float rests[2] = {maximum(offset, -3e38F), minus_delta};
      HEEDFUL_UNROLL
      for (int row = 0; row < 8; ++row) {
        const uint32_t piece = pack<DType::kBfloat16>(rests[row / 4], 0);
        rests[row / 4] -= unpack<DType::kBfloat16>(piece, 0);
        statistics.pieces[n / kPanelColumns][row][n % kPanelColumns ^ 8 * row] = static_cast<uint16_t>(piece);
      }
    } else if constexpr (Config::kDropout) {
      statistics.offsets[n] = offset;
      statistics.pairs[n / 2].minus_deltas[n % 2] = minus_delta;
      statistics.pairs[n / 2].words[n % 2] = dropout_word;
    } else {
      statistics.offsets[n] = offset;
      statistics.minus_deltas[n] = minus_delta;
    }
  }

  // Returns whether some row's lse is huge.
  static HEEDFUL_DEVICE bool write_rows(const Params& params, const Sequence& sequence, int32_t head,
                                        Range queries, Statistics<Config>& statistics) {
    const BatchIndex batch = sequence.batch;
    const int32_t first_row = sequence.q_first_row + queries.begin;
    const float* lses = params.results.lse.at<float>(batch, head, first_row);
    const auto lse_of = [&](int n) {
      return n < queries.size() ? lses[n * params.results.lse.row] : -infinity();
    };
    float of_warps[kThreads / 32];
    HEEDFUL_UNROLL
    for (int n = 0; n < kThreads / 32; ++n) of_warps[n] = lse_of(thread_index() ^ 32 * n);
    const float lse = of_warps[0];

    float delta = delta_of_row(params, batch, head, first_row, queries.size());
    const bool inside = thread_index() < queries.size();
    const int32_t row = first_row + thread_index();
    if (params.gradients.d_lse.given() && inside)
      delta -= *params.gradients.d_lse.at<float>(batch, head, row);
    if constexpr (Config::kUnroundsLoneValues) {
      delta += support::rounding_of_lone_value<Config::kType>(
          params.problem, sequence, head, queries.begin + thread_index(), params.results.out,
          params.gradients.d_out, params.constants.keep_scale);
    }
    if (lse == -infinity()) delta = 0;
    if (params.deltas.given() && inside) *params.deltas.at<float>(batch, head, row) = delta;

    bool huge = false;
    HEEDFUL_UNROLL
    for (int n = 0; n < kThreads / 32; ++n) huge |= is_huge(of_warps[n]);
    huge = any_lane(huge);
    const auto query = static_cast<uint32_t>(queries.begin + thread_index());
    write_row(statistics, exponent_offset(lse, huge, params.lse_factor), -delta,
              Config::kDropout ? dropout_stream(params.problem.dropout, batch, head).queries.word(query) : 0);
    return huge;
  }

  static HEEDFUL_DEVICE void clear_query_gradient(const Params& params, const Sequence& sequence,
                                                  int32_t head, Range queries) {
    const View& d_q = params.gradients.d_q;
    const int bytes = size_of(d_q.dtype);
    for (int32_t query = queries.begin + lane() / 8; query < queries.end; query += 4) {
      char* row = static_cast<char*>(d_q.data) +
                  d_q.offset(sequence.batch, head, sequence.q_first_row + query) * bytes;
      for (int byte = lane() % 8 * 16; byte < params.problem.head_dim * bytes; byte += 128) {
        *reinterpret_cast<Words4*>(row + byte) = {};
      }
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    // It needs nothing from the kernels that follow ListTiles, unless one of them makes the plan.
    const bool is_apart = kIsListed<Config> && params.lists.are_written && params.schedule.planned == nullptr;
    beside_previous_kernel_if(is_apart, [&] { prepare(params); });
  }

  static HEEDFUL_DEVICE void prepare(const Params& params) {
    const Schedule& schedule = params.schedule;
    const BackwardScratch& scratch = params.scratch;
    const bool planned = schedule.planned != nullptr;
    if (!planned && block_index() == 0 && thread_index() == 0) *schedule.next_tile_index = 0;
    for (int64_t n = int64_t{block_index()} * kThreads + thread_index(); n < scratch.key_entries;
         n += int64_t{block_count()} * kThreads) {
      scratch.key_states[n] = {};
    }

    // Backwards, so that what the main kernel reads first is still in L2.
    const uint32_t block = block_count() - 1 - block_index();
    const auto slot = static_cast<int32_t>(block / schedule.heads);
    const auto head = static_cast<int32_t>(block % schedule.heads);
    if (planned ? slot >= schedule.planned->query_slots : schedule.query_tiles == 0) return;
    PlacedSequence placed;
    schedule.place(placed, params.problem,
                   planned ? schedule.slot_owners[slot] : slot / schedule.query_tiles);
    const Sequence& sequence = placed.sequence;
    const int32_t tile = slot - placed.query_slot;
    if (tile >= tiling().query_tiles(sequence)) return;
    const Range queries = tiling().queries(sequence, tile);

    const int32_t entry = scratch.entry(placed.query_slot, tiling().query_tiles(sequence), schedule.heads,
                                        schedule.group, head / schedule.group, head, tile);
    Statistics<Config>& statistics = static_cast<Statistics<Config>*>(scratch.statistics)[entry];
    const bool huge = write_rows(params, sequence, head, queries, statistics);
    if (thread_index() >= 32) return;

    uint32_t contributors = 1;
    int32_t first_key_tile = 0;
    if (Config::kSumsQueries && params.gradients.d_q.given()) {
      const Walk<Config, false> walk(params.tiles, params.lists.of_queries, tiling(), sequence, head, tile);
      contributors = count_steps<kFilters<Config>>(
          walk.size(), [&](int32_t n) { return walk.at(n, params.tiles, tiling(), sequence, head, tile); });
      if constexpr (kIsListed<Config>)
        first_key_tile = static_cast<int32_t>(
            params.lists.of_queries.at(sequence.batch, sequence.q_first_row, head, tile).first);
    }
    if (contributors == 0) clear_query_gradient(params, sequence, head, queries);
    if (lane() != 0) return;
    if (first_key_tile < 0) params.lists.findings->irregular = 1;
    scratch.query_states[entry] = {contributors, huge ? kHugeLse | kOnEdge : 0, first_key_tile, 0, {}};
  }
};

}  // namespace heedful::cuda::hopper
