// Copies the fp8 values that are in use into tiles for Fp8Forward, since wgmma cannot transpose 8-bit
// operands. A tile is an image of shared memory, whose rows are V's columns. Keys that no query sees are
// zeros.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/support/fp8_elements.cuh"

namespace heedful::cuda::hopper {

template <class Config>
struct TransposeValues {
  using Params = TransposeParams;
  using ValueTile = TransposedValueTile<Config>;
  static constexpr int kThreads = kSupportThreads;
  static constexpr int kBlocksPerMultiprocessor = 3;
  // A thread moves a piece of each of 16 keys.
  static constexpr int kRuns = Config::kKeyTile / 16;
  static constexpr int kItems = kRuns * ValueTile::kRows / kPiece;

  // The keys of a run are ordered as a row's weights lie in the registers of its four lanes.
  static HEEDFUL_DEVICE void store(uint8_t* tile, int column, int run, const Fp8Piece (&keys)[16]) {
    HEEDFUL_UNROLL
    for (int n = 0; n < kPiece; ++n) {
      Words4 words;
      HEEDFUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const auto pair = [&](int key) {
          return permute_bytes(keys[key].word[n / 4], keys[key + 1].word[n / 4], n % 4 < 2 ? 0x5140 : 0x7362);
        };
        words.word[i] = permute_bytes(pair(2 * i), pair(2 * i + 8), n % 2 == 0 ? 0x5410 : 0x7632);
      }
      *reinterpret_cast<Words4*>(tile + ValueTile::swizzled_offset(column + n, 8 * run)) = words;
    }
  }

  static HEEDFUL_DEVICE void transpose(const Params& p, uint8_t* tile, const Sequence& s, int64_t head,
                                       int64_t first_key) {
    const Problem& problem = p.plan.problem;
    const Range seen = s.keys_seen_by({0, s.q_length});
    HEEDFUL_NO_UNROLL
    for (int item = thread_index(); item < kItems; item += kThreads) {
      const int run = item % kRuns;
      const int column = item / kRuns * kPiece;
      Fp8Piece keys[16];
      HEEDFUL_UNROLL
      for (int n = 0; n < 16; ++n) {
        const int64_t key = first_key + 16 * run + n;
        constexpr uint32_t kOne = 0x38;
        if (Config::kSumsByProduct && column == ValueTile::kRows - 16) keys[n].word[0] = kOne;
        if (key < seen.begin || key >= seen.end || column >= Config::kValueDim) continue;
        BatchIndex batch = s.batch;
        auto row = static_cast<int32_t>(s.kv_first_row + key);
        if constexpr (Config::kPaged) {
          auto page = static_cast<int32_t>(key);
          row = p.plan.page_size.peel(page);
          batch = {0, pool_page(problem, s.batch, page)};
        }
        keys[n] = *reinterpret_cast<const Fp8Piece*>(problem.v.at<uint8_t>(batch, head, row) + column);
      }
      store(tile, column, run, keys);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const CopyPlan& plan = p.plan;
    const int64_t heads = plan.problem.kv_heads;
    HEEDFUL_NO_UNROLL
    for (int64_t n = block_index(); n < (1 + plan.total() / Config::kKeyTile) * heads; n += block_count()) {
      uint8_t* const tile = p.tiles + n * ValueTile::kBytes;
      const int64_t place = (n / heads - 1) * Config::kKeyTile;
      const int64_t sequence = plan.sequence_at(place);
      if (place >= 0 && plan.ends[sequence] > plan.room) return;
      const Sequence s = place < 0 ? Sequence{} : plan.sequence(sequence);
      transpose(p, tile, s, n % heads, place - plan.origins[sequence]);
    }
  }
};

}  // namespace heedful::cuda::hopper
