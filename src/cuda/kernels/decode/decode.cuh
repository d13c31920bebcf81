// Attention for few queries against many keys, at the speed of memory. A block reads one key head's keys and
// values once for the whole group of query heads, through a ring of stages, for each line of its share.
#pragma once

#include "cuda/kernels/decode/row_scores.cuh"
#include "cuda/kernels/decode/shares.cuh"
#include "cuda/kernels/portable/products.cuh"

namespace heedful::cuda::decoding {

template <class Config>
struct Decode {
  using Params = decoding::Params;
  static constexpr DType kType = Config::kType;
  static constexpr Tiling kTiling{kType,           Config::kHeadDim,  Config::kValueDim,
                                  Config::kSlices, Config::kRowWarps, Config::kKeyWarps,
                                  Config::kStep,   Config::kStages};
  static constexpr int kThreads = kTiling.threads();
  static constexpr int kBlocksPerMultiprocessor = 1;
  static constexpr int kRows = kTiling.rows();
  static constexpr int kStep = Config::kStep;
  static constexpr int kStages = Config::kStages;
  static constexpr int kWarpKeys = kStep / Config::kKeyWarps;
  static constexpr int kStageBytes = kTiling.stage_bytes();
  static constexpr int kKeyBytes = kTiling.key_bytes();
  static constexpr int kPartialFloats = kTiling.partial_floats();

  using Keys = portable::Tile<kType, kStep, Config::kHeadDim, Config::kSlices>;
  using Values = portable::Tile<kType, kStep, Config::kValueDim, Config::kSlices>;
  using Out = portable::Accumulator<Config, 1, Config::kValueDim>;

  static HEEDFUL_DEVICE int stage_at(int stage) { return kStateBytes + stage * kStageBytes; }

  static HEEDFUL_DEVICE float* shared_partial(int key_warp, int row) {
    return portable::shared_at<float>(kStateBytes) + (key_warp * kRows + row) * kPartialFloats;
  }

  // Leaves each key warp's partial result in shared memory.
  static HEEDFUL_DEVICE void attend(const Params& p, const Piece& piece) {
    const Sequence& s = piece.sequence;
    const int steps = ceil_div(piece.keys.size(), kStep);
    const uint64_t policy = cache_policy(p.retention);
    const auto load = [&](int step, int stage) {
      if (step < steps) {
        const auto rows = [&](const View& view) {
          return portable::key_rows<Config>(view, p.problem, p.page_size, s, piece.kv_head);
        };
        const int32_t first = piece.keys.begin + step * kStep;
        Keys(stage_at(stage)).template fill<kThreads>(rows(p.problem.k), first, piece.keys, policy);
        Values(stage_at(stage) + kKeyBytes)
            .template fill<kThreads>(rows(p.problem.v), first, piece.keys, policy);
      }
      commit_copies();
    };

    HEEDFUL_NO_UNROLL
    for (int step = 0; step < kStages - 1; ++step) load(step, step);

    const int warp = thread_index() / 32;
    const int slice = warp % Config::kSlices;
    const int team = warp / Config::kSlices;
    const int warp_row = team % Config::kRowWarps * 16;
    const int key_warp = team / Config::kRowWarps;
    const auto row_at = [&](int n) { return row_of(p, s, piece.kv_head, piece.first_row + warp_row + n); };

    portable::RegisterRows<kType, 1, Config::kHeadDim, Config::kSlices> q;
    q.load(
        [&](int n) -> const char* {
          const Row row = row_at(n);
          if (row.query == s.q_length) return nullptr;
          return portable::StridedRows<kType>(p.problem.q, s.batch, row.head, s.q_first_row)
              .row(row.query, 0);
        },
        slice);
    const RowScores<Config> rows[2] = {{p, s, row_at(lane_row(0))}, {p, s, row_at(lane_row(1))}};
    Softmax softmax;
    Out out;

    // One barrier a step shows a stage to all warps, and frees the one before.
    HEEDFUL_NO_UNROLL
    for (int step = 0; step < steps; ++step) {
      if constexpr (kStages == 1) {
        sync_block();
        load(step, 0);
      }
      wait_for_copies<greater(kStages - 2, 0)>();
      sync_block();
      if constexpr (kStages > 1) load(step + kStages - 1, (step + kStages - 1) % kStages);

      const int offset = stage_at(step % kStages);
      const int tile_row = key_warp * kWarpKeys;
      const uint32_t first_key =
          static_cast<uint32_t>(piece.keys.begin + step * kStep) + tile_row + lane_column();
      float scores[1][kWarpKeys / 2];
      portable::multiply_rows<Config>(scores, q, Keys(offset), tile_row, slice);
      portable::SliceExchange<Config::kSlices>(stage_at(kStages), team, slice).sum(scores);
      Slopes<Config, kWarpKeys / 2> unused;
      scale_and_cap(scores[0], unused, p.constants);
      HEEDFUL_UNROLL
      for (int i = 0; i < kWarpKeys / 2; ++i) {
        scores[0][i] = rows[half_of(i)].finish(scores[0][i], first_key + column_of(i));
      }
      softmax.absorb(scores[0], p.constants.unit, 0).apply(out.sums[0]);
      HEEDFUL_UNROLL
      for (int i = 0; i < kWarpKeys / 2; ++i) {
        if (Config::kDropout && !rows[half_of(i)].keeps(first_key + column_of(i))) scores[0][i] = 0;
      }
      out.add(scores, Values(offset + kKeyBytes), tile_row, slice);
    }
    wait_for_copies<0>();
    sync_block();

    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* const to = shared_partial(key_warp, warp_row + lane_row(half));
      const Floats2 totals{{softmax.reference(half), softmax.sum(half)}};
      if (slice == 0 && lane_column() == 0)
        *reinterpret_cast<Floats2*>(to + kPartialFloats - kPiece) = totals;
      HEEDFUL_UNROLL
      for (int i = 2 * half; i < Out::kCount; i += 4) {
        const int column = Out::column(i, slice);
        if (column >= Config::kValueDim) continue;
        *reinterpret_cast<Floats2*>(to + column + lane_column()) = {{out.sums[0][i], out.sums[0][i + 1]}};
      }
    }
    sync_block();
  }

  // Adds the key warps' results, and writes the rows, or their partial results if there is a slot.
  static HEEDFUL_DEVICE void deliver(const Params& p, const Piece& piece) {
    constexpr int kPieces = ceil_div(Config::kValueDim, kPiece);
    HEEDFUL_NO_UNROLL
    for (int item = thread_index(); item < kRows * kPieces; item += kThreads) {
      const int row = item / kPieces;
      const int column = item % kPieces * kPiece;
      const Row at = row_of(p, piece.sequence, piece.kv_head, piece.first_row + row);
      if (at.query == piece.sequence.q_length) break;
      Partial total = Partial::read(shared_partial(0, row), column, kPartialFloats);
      if constexpr (Config::kKeyWarps > 1) {
        Partial others[Config::kKeyWarps - 1];
        HEEDFUL_UNROLL
        for (int warp = 1; warp < Config::kKeyWarps; ++warp) {
          others[warp - 1] = Partial::read(shared_partial(warp, row), column, kPartialFloats);
        }
        total.add(others);
      }
      if (piece.slot >= 0) {
        total.write(p.partial(piece.slot, piece.kv_head, row), column, kPartialFloats);
      } else {
        total.finish<Config>(p, piece.sequence, at, column, true);
      }
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    auto& share = shared_memory<Share<Config, kThreads>>();
    static_assert(sizeof(share) <= kStateBytes);
    share.find(p);
    HEEDFUL_NO_UNROLL
    while (const Piece* piece = share.next(p)) {
      attend(p, *piece);
      deliver(p, *piece);
    }
  }
};

}  // namespace heedful::cuda::decoding
