// Before the backward pass, a block for each query tile and head: its rows' statistics, how many key tiles
// will contribute to its dQ, and zeros for that dQ if none will.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/hopper/steps.cuh"
#include "cuda/kernels/scores/gradient.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct BackwardPrologue {
  using Params = BackwardParams;

  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 3;
  static constexpr int kLanesPerRow = 8;
  static constexpr int kRowsAtOnce = kThreads / kLanesPerRow;
  static constexpr int kPasses = Config::kQueryTile / kRowsAtOnce;
  static HEEDFUL_DEVICE constexpr Tiling tiling() { return {Config::kQueryTile, Config::kKeyTile, true}; }

  // The sum over 8 columns of d_out * out.
  static HEEDFUL_DEVICE float dot(const Params& params, BatchIndex batch, int32_t head, int32_t row,
                                  int column) {
    const Words4 gradient =
        *reinterpret_cast<const Words4*>(params.gradients.d_out.at<uint16_t>(batch, head, row) + column);
    float sum = 0;
    const auto add = [&](int n, float out) {
      sum = multiply_add(unpack<Config::kType>(gradient.word[n / 2], n % 2), out, sum);
    };
    if constexpr (Config::kOutType == DType::kFloat32) {
      const auto* from =
          reinterpret_cast<const Floats4*>(params.results.out.at<float>(batch, head, row) + column);
      const Floats4 out[2] = {from[0], from[1]};
      HEEDFUL_UNROLL
      for (int n = 0; n < 8; ++n) add(n, out[n / 4].value[n % 4]);
    } else {
      const Words4 out =
          *reinterpret_cast<const Words4*>(params.results.out.at<uint16_t>(batch, head, row) + column);
      HEEDFUL_UNROLL
      for (int n = 0; n < 8; ++n) add(n, unpack<Config::kType>(out.word[n / 2], n % 2));
    }
    return sum;
  }

  // By all the lanes of row n; this one is `part` among them.
  static HEEDFUL_DEVICE void write_row(Statistics<Config>& statistics, int n, int part, float offset,
                                       float minus_delta) {
    if constexpr (Config::kStatisticsTile) {
      // The product multiplies these by zeros too, so none may be infinite.
      float rest = part < 4 ? maximum(offset, -3e38F) : minus_delta;
      uint32_t piece = 0;
      HEEDFUL_UNROLL
      for (int earlier = 0; earlier < 4; ++earlier) {
        if (earlier > part % 4) continue;
        rest -= unpack<DType::kBfloat16>(piece, 0);
        piece = pack<DType::kBfloat16>(rest, 0);
      }
      statistics.pieces[n / kPanelColumns][part][n % kPanelColumns ^ 8 * part] = static_cast<uint16_t>(piece);
    } else if (part < 2) {
      (part == 0 ? statistics.offsets : statistics.minus_deltas)[n] = part == 0 ? offset : minus_delta;
    }
  }

  // Returns whether some row's lse is huge.
  static HEEDFUL_DEVICE bool write_rows(const Params& params, const Sequence& sequence, int32_t head,
                                        Range queries, Statistics<Config>& statistics) {
    const BatchIndex batch = sequence.batch;
    const auto stored_row = [&](int n) {
      return sequence.q_first_row + queries.begin + lesser(n, queries.size() - 1);
    };
    const auto lse_of = [&](int n) {
      const float lse = *params.results.lse.at<float>(batch, head, stored_row(n));
      return n < queries.size() ? lse : -infinity();
    };

    const int part = thread_index() % kLanesPerRow;
    const int first = thread_index() / kLanesPerRow;
    float sums[kPasses] = {};
    HEEDFUL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      HEEDFUL_UNROLL
      for (int column = 0; column < Config::kValueDim; column += 8 * kLanesPerRow) {
        if (column + 8 * part >= Config::kValueDim) continue;
        sums[pass] += dot(params, batch, head, stored_row(first + pass * kRowsAtOnce), column + 8 * part);
      }
    }
    bool huge = false;
    HEEDFUL_UNROLL
    for (int n = 0; n < Config::kQueryTile; n += 32) huge |= is_huge(lse_of(n + lane()));
    huge = any_lane(huge);

    HEEDFUL_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int n = first + pass * kRowsAtOnce;
      const float lse = lse_of(n);
      float delta = sums[pass];
      for (int mask = 1; mask < kLanesPerRow; mask *= 2) delta += shuffle_xor(delta, mask);
      if (params.gradients.d_lse.given())
        delta -= *params.gradients.d_lse.at<float>(batch, head, stored_row(n));
      if (lse == -infinity()) delta = 0;
      write_row(statistics, n, part, exponent_offset(lse, huge, params.lse_factor), -delta);
      if (params.deltas.given() && part == 0 && n < queries.size())
        *params.deltas.at<float>(batch, head, stored_row(n)) = delta;
    }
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
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Schedule& schedule = params.schedule;
    const BackwardScratch& scratch = params.scratch;
    const bool planned = schedule.planned != nullptr;
    if (!planned && block_index() == 0 && thread_index() == 0) *schedule.next_ticket = 0;
    for (int64_t n = int64_t{block_index()} * kThreads + thread_index();
         n < int64_t{scratch.key_entries} * kKeySumsPerTile; n += int64_t{block_count()} * kThreads) {
      scratch.key_states[n] = {};
    }

    // Backwards, so that what the main kernel reads first is still in L2.
    const uint32_t block = block_count() - 1 - block_index();
    const auto slot = static_cast<int32_t>(block / schedule.heads);
    const auto head = static_cast<int32_t>(block % schedule.heads);
    if (planned ? slot >= schedule.planned->query_slots : schedule.query_tiles == 0) return;
    PlacedSequence placed;
    schedule.place(placed, schedule.unsorted,
                   planned ? schedule.slot_owners[slot] : slot / schedule.query_tiles);
    const Sequence& sequence = placed.sequence;
    const int32_t tile = slot - placed.query_slot;
    if (sequence.q_length == 0) return;
    const Range queries = tiling().queries(sequence, tile);

    const int32_t entry =
        tile_entry(placed.query_slot, tiling().query_tiles(sequence), schedule.heads, head, tile);
    Statistics<Config>& statistics = static_cast<Statistics<Config>*>(scratch.statistics)[entry];
    const bool huge = write_rows(params, sequence, head, queries, statistics);
    if (thread_index() >= 32) return;

    uint32_t contributors = 1;
    if (Config::kSumsQueries && params.gradients.d_q.given()) {
      const Range key_tiles = tiling().key_tiles_of(sequence, tile);
      contributors = count_steps<kIsSparse<Config>>(key_tiles.size(), [&](int32_t n) {
        return params.tiles.template coverage<Config>(sequence, head, queries,
                                                      tiling().keys(sequence, key_tiles.begin + n));
      });
    }
    if (contributors == 0) clear_query_gradient(params, sequence, head, queries);
    if (lane() != 0) return;
    scratch.query_states[entry] = {0, 0, contributors,
                                   (huge ? kHugeLse : 0) | (contributors > 1 ? kSharedQueries : 0)};
  }
};

}  // namespace heedful::cuda::hopper
