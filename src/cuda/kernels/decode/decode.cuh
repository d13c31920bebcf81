// Attention for few queries against many keys, at the speed of memory. A block reads the keys and values of
// each work tile of its split once for a whole head set.
#pragma once

#include "cuda/kernels/decode/group_place.cuh"
#include "cuda/kernels/scores/max_logits.cuh"
#include "cuda/kernels/support/padding.cuh"

namespace heedful::cuda::decoding {

template <class Config>
struct Decode {
  using Params = decoding::Params;
  using Shape = Block<Config>;
  static constexpr int kThreads = Shape::kThreads;
  static constexpr int kBlocksPerMultiprocessor = Config::kLeastResident;
  static constexpr int kRows = Shape::kRows;
  static constexpr int kPartialFloats = Shape::kTiling.partial_floats();

  using Out = typename Operands<Config>::Out;

  static HEEDFUL_DEVICE float* shared_partial(int key_warp, int row) {
    return portable::shared_at<float>(kStateBytes) + (key_warp * kRows + row) * kPartialFloats;
  }

  // Leaves each key warp's partial result in shared memory.
  static HEEDFUL_DEVICE void attend(const Params& p, const TilePart& part) {
    KeyStream<Config> keys(p, part);
    const Shape block;
    typename Operands<Config>::Queries q;
    q.load([&](int n) { return Shape::query_row(p, part, p.problem.q, block.warp_row + n); }, block.slice);
    const auto scale = [&](const Fp8Scale& of) { return scale_at(of, part.rows.batch, part.kv_head); };
    if constexpr (Shape::kFp8) q.scale_by(scale(p.problem.q_scale) * scale(p.problem.k_scale));
    GroupPlace<Config> place(p, part, block.warp_row);
    Softmax softmax;
    MaxLogits<Config> max_logits;
    Out out;

    keys.for_each([&](int stage, int32_t first_position) {
      if (!block.owns_rows()) return;
      const int tile_row = block.key_warp * Shape::kWarpKeys;
      place.first_position = static_cast<uint32_t>(first_position) + tile_row;
      typename Shape::Scores scores;
      if constexpr (Shape::kFp8) {
        q.multiply(scores, Shape::keys(stage), tile_row, block.slice);
      } else {
        portable::multiply_rows<Config>(scores, q, Shape::keys(stage), tile_row, block.slice);
      }
      block.exchange().sum(scores);
      Derivatives<Config, Shape::kWarpKeys / 2> unused;
      place.modify_and_mask(scores[0], unused);
      max_logits.note(scores[0]);
      softmax
          .absorb<Config::kInvariant>(scores[0], p.constants.unit, Config::kInvariant ? portable::kSlack : 0)
          .apply(out.sums[0]);
      if constexpr (Config::kDropout) drop(scores[0], place, place.draws, p.constants);
      out.add(scores, Shape::values(stage), tile_row, block.slice);
    });
    if (block.owns_rows()) {
      if constexpr (Shape::kFp8) out.scale_by(scale(p.problem.v_scale));
      publish(block, softmax, out);
      max_logits.publish(p.results, p.constants.unit, part.sequence, [&](int half) {
        const Row& row = place.own(half);
        return LogitRow{row.head, row.query, row.exists};
      });
    }
    sync_block();
  }

  static HEEDFUL_DEVICE void publish(const Shape& block, const Softmax& softmax, const Out& out) {
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      float* const to = shared_partial(block.key_warp, block.warp_row + lane_row(half));
      const Floats2 totals{{softmax.running_max(half), softmax.sum(half)}};
      if (block.slice == 0 && lane_column() == 0)
        *reinterpret_cast<Floats2*>(to + kPartialFloats - kPiece) = totals;
      if constexpr (Shape::kFp8) {
        out.write(to, half, block.slice);
      } else {
        HEEDFUL_UNROLL
        for (int i = 2 * half; i < Out::kCount; i += 4) {
          const int column = Out::column(i, block.slice);
          if (column >= Config::kValueDim) continue;
          *reinterpret_cast<Floats2*>(to + column + lane_column()) = {{out.sums[0][i], out.sums[0][i + 1]}};
        }
      }
    }
  }

  // Adds the key warps' results, and writes the rows, or their partial results if there is a slot.
  static HEEDFUL_DEVICE void deliver(const Params& p, const TilePart& part) {
    constexpr int kPieces = ceil_div(Config::kValueDim, kPiece);
    HEEDFUL_NO_UNROLL
    for (int item = thread_index(); item < kRows * kPieces; item += kThreads) {
      const int row = item / kPieces;
      const int column = item % kPieces * kPiece;
      const Row at = row_of(p, part.rows, part.head_set, row);
      if (!at.exists) break;
      Partial total = Partial::read(shared_partial(0, row), column, kPartialFloats);
      if constexpr (Config::kKeyWarps > 1) {
        Partial others[Config::kKeyWarps - 1];
        HEEDFUL_UNROLL
        for (int warp = 1; warp < Config::kKeyWarps; ++warp) {
          others[warp - 1] = Partial::read(shared_partial(warp, row), column, kPartialFloats);
        }
        total.add(others);
      }
      if (part.slot >= 0) {
        total.write(p.partial(part.slot, part.head_set, row), column, kPartialFloats);
      } else {
        total.finish<Config>(p, part.rows, at, column, true);
      }
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    let_next_kernel_start();
    Shape::for_each_tile(p, [&](const TilePart& part) {
      attend(p, part);
      deliver(p, part);
    });
    // This spares a launch. The last blocks have the least else to do.
    if constexpr (Config::kFillsPadding) {
      support::PaddingFiller<kThreads>::fill(p.problem, p.padding, block_count() - 1 - block_index());
    }
  }
};

}  // namespace heedful::cuda::decoding
