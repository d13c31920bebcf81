// Before a kernel streams a pair of fp32 tensors: one kernel finds their columns' scales, and a second writes
// their pieces and their rows' scales. Neither reads padding.
#pragma once

#include "cuda/kernels/hopper/fp32/pieces.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::hopper::fp32 {

// A thread's eight columns of a row, which kLanes neighbours read together.
template <int kSize>
struct RowPart {
  static constexpr int kLanes = kSize <= 16 ? 2 : (kSize <= 32 ? 4 : (kSize <= 64 ? 8 : 16));
  float x[8] = {};

  HEEDFUL_DEVICE static int column() { return thread_index() % kLanes * 8; }

  HEEDFUL_DEVICE void load(const float* row) {
    if (column() >= kSize) return;
    const Floats4 both[2] = {reinterpret_cast<const Floats4*>(row + column())[0],
                             reinterpret_cast<const Floats4*>(row + column())[1]};
    HEEDFUL_UNROLL
    for (int i = 0; i < 8; ++i) x[i] = both[i / 4].value[i % 4];
  }

  // An infinity or a NaN must not cost the other elements their bits.
  HEEDFUL_DEVICE float size(int i) const { return magnitude(x[i]) < infinity() ? magnitude(x[i]) : 0; }

  HEEDFUL_DEVICE RowScale scale() const {
    float largest = 0;
    HEEDFUL_UNROLL
    for (int i = 0; i < 8; ++i) largest = maximum(largest, size(i));
    HEEDFUL_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2)
      largest = maximum(largest, shuffle_xor(largest, distance));
    return RowScale(largest);
  }
};

// The rows of the streamed tensors that a sequence uses.
template <class Config>
HEEDFUL_DEVICE Range used_rows(const Sequence& s) {
  if constexpr (Config::kOfKeys) return {s.kv_first_row + s.kv_start, s.kv_first_row + s.kv_length};
  return {s.q_first_row, s.q_first_row + s.q_length};
}

// A block for each sequence, key head and tensor. A faint column's scale lifts it until, in some row, it is
// as large as that row's largest. So no element loses by it.
template <class Config>
struct ScaleColumns {
  using Params = SplitParams;
  static constexpr int kThreads = kScanThreads;
  static constexpr int kBlocksPerMultiprocessor = 8;
  static constexpr int kWarps = kThreads / 32;
  static constexpr float kFaint = 0x1p6F;  // where a row's largest is 2^14

  struct Shared {
    float largest[kWarps][kWidestHead];
  };

  // Raises `largest` by four turns of the warp, which begin `stride` rows apart, and returns whether no
  // column is faint any more.
  template <int kSize>
  static HEEDFUL_DEVICE bool scan(float (&largest)[8], const float* first, int64_t row_stride, Range rows,
                                  int stride) {
    using Part = RowPart<kSize>;
    Part parts[4];
    HEEDFUL_UNROLL
    for (int turn = 0; turn < 4; ++turn) {
      const int n = turn * stride + lane() / Part::kLanes;
      if (n < rows.size()) parts[turn].load(first + (rows.begin + n) * row_stride);
    }
    HEEDFUL_UNROLL
    for (const Part& part : parts) {
      const float factor = part.scale().to_pieces();
      HEEDFUL_UNROLL
      for (int i = 0; i < 8; ++i) largest[i] = maximum(largest[i], part.size(i) * factor);
    }
    bool faint = false;
    HEEDFUL_UNROLL
    for (float& of_column : largest) {
      HEEDFUL_UNROLL
      for (int distance = Part::kLanes; distance < 32; distance *= 2)
        of_column = maximum(of_column, shuffle_xor(of_column, distance));
      faint |= of_column < kFaint;
    }
    return !any_lane(faint && Part::column() < kSize);
  }

  template <int kWhich, int kSize>
  static HEEDFUL_DEVICE void find(const Params& p, BatchIndex batch, int64_t kv_head) {
    using Part = RowPart<kSize>;
    constexpr int kWarpTurn = 32 / Part::kLanes;
    const View& view = p.from[kWhich];
    const Range rows = used_rows<Config>(sequence_of(p.problem, batch));
    const int64_t heads = Config::kOfKeys ? 1 : p.problem.group();
    const float* first = view.at<float>(batch, kv_head * heads);
    float* scales = p.scales.columns + column_scales_at(p.problem, batch, kv_head, kWhich);
    const int warp = thread_index() / 32;

    // Mostly the first few rows settle it, and all warps look at those.
    float largest[8] = {};
    if (scan<kSize>(largest, first, view.row, rows, kWarpTurn)) {
      scales[thread_index()] = 1;
      return;
    }
    bool settled = false;
    for (int64_t head = 0; head < heads && !settled; ++head, first += view.head) {
      for (Range left{rows.begin + warp * kWarpTurn, rows.end}; !left.empty() && !settled;
           left.begin += 4 * kWarps * kWarpTurn)
        settled = scan<kSize>(largest, first, view.row, left, kWarps * kWarpTurn);
    }

    auto& shared = shared_memory<Shared>();
    HEEDFUL_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (lane() < Part::kLanes) shared.largest[warp][Part::column() + i] = largest[i];
    }
    sync_block();
    float of_column = 0;
    for (int n = 0; n < kWarps && thread_index() < kSize; ++n)
      of_column = maximum(of_column, shared.largest[n][thread_index()]);
    scales[thread_index()] = of_column > 0 && of_column < kFaint ? RowScale(of_column).power() * 0x1p-14F : 1;
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const auto kv_heads = static_cast<uint32_t>(p.problem.kv_heads);
    const uint32_t line = block_index() / 2;
    const BatchIndex batch = p.problem.batch_index(line / kv_heads);
    if (block_index() % 2 == 0) {
      find<kOfHeadDim, Config::kHeadDim>(p, batch, line % kv_heads);
    } else {
      find<kOfValueDim, Config::kValueDim>(p, batch, line % kv_heads);
    }
  }
};

// A block for each head, tensor and tile of the scales' lines. Rows that a tile lacks get a scale too.
template <class Config>
struct SplitRows {
  using Params = SplitParams;
  static constexpr int kThreads = kSplitThreads;
  static constexpr int kBlocksPerMultiprocessor = 6;
  static constexpr int kRows = Config::kRows;

  // In a packed tensor, that of the last sequence whose tiles begin at or before `tile`.
  static HEEDFUL_DEVICE BatchIndex batch_of(const Problem& problem, const Side& side, uint32_t line,
                                            uint32_t tile) {
    if (!side.offsets.given()) return problem.batch_index(line);
    return {line, last_that(problem.inner_batch, [&](int64_t inner) {
              return first_tile(side, {line, inner}, slot_of(side, {line, inner}).begin, kRows) <= tile;
            })};
  }

  template <int kWhich, int kSize>
  static HEEDFUL_DEVICE void split(const Params& p, BatchIndex batch, int32_t head, Range rows,
                                   uint32_t tile) {
    using Part = RowPart<kSize>;
    constexpr int kTurnRows = kThreads / Part::kLanes;
    constexpr int kTurns = lesser(ceil_div(kRows, kTurnRows), 4);
    const int32_t kv_head = Config::kOfKeys ? head : head / static_cast<int32_t>(p.problem.group());
    auto* const scales =
        reinterpret_cast<uint16_t*>(p.scales.rows.at<uint32_t>(batch, head) + int64_t{tile} * kRows);
    Part lifts;
    lifts.load(p.scales.columns + column_scales_at(p.problem, batch, kv_head, kWhich));

    HEEDFUL_NO_UNROLL
    for (int first = 0; first < kRows; first += kTurns * kTurnRows) {
      const auto row_of = [&](int turn) { return first + turn * kTurnRows + thread_index() / Part::kLanes; };
      Part parts[kTurns];
      HEEDFUL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        if (row_of(turn) < rows.size())
          parts[turn].load(p.from[kWhich].template at<float>(batch, head, rows.begin + row_of(turn)));
      }
      HEEDFUL_UNROLL
      for (int turn = 0; turn < kTurns; ++turn) {
        const int row = row_of(turn);
        const RowScale scale = parts[turn].scale();
        if (Part::column() == 0 && row < kRows)
          scales[2 * place_of_scale(row) + kWhich] = static_cast<uint16_t>(bits_of(scale.power()) >> 16);
        if (row >= rows.size() || Part::column() >= round_up(kSize, 16)) continue;
        store<kSize>(p.to[kWhich].template at<uint16_t>(batch, head, rows.begin + row) + Part::column(),
                     parts[turn], lifts, scale);
      }
    }
  }

  template <int kSize>
  static HEEDFUL_DEVICE void store(uint16_t* to, const RowPart<kSize>& part, const RowPart<kSize>& columns,
                                   RowScale scale) {
    const auto scaled = [&](int i) {
      const float reciprocal = float_from_bits((254U << 23) - bits_of(columns.x[i]));
      return part.x[i] * reciprocal * scale.to_pieces();
    };
    Words4 high;
    Words4 low;
    HEEDFUL_UNROLL
    for (int n = 0; n < 4; ++n) {
      const PairOfPieces pieces = pieces_of(scaled(2 * n), scaled(2 * n + 1));
      high.word[n] = pieces.high;
      low.word[n] = pieces.low;
    }
    *reinterpret_cast<Words4*>(to) = high;
    if constexpr (Config::kPieces == 2) *reinterpret_cast<Words4*>(to + low_column(kSize)) = low;
  }

  static HEEDFUL_DEVICE void run(const Params& p) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const Problem& problem = p.problem;
    const Side& side = Config::kOfKeys ? problem.keys : problem.queries;
    const auto heads = static_cast<uint32_t>(Config::kOfKeys ? problem.kv_heads : problem.heads);
    const auto tiles = static_cast<uint32_t>(tiles_of_line(problem, side, kRows));
    // Backwards, so that what the next kernel reads first is still in L2.
    const uint32_t block = block_count() - 1 - block_index();
    const auto head = static_cast<int32_t>(block / 2 % heads);
    const uint32_t tile = block / 2 / heads % tiles;
    const BatchIndex batch = batch_of(problem, side, block / 2 / heads / tiles, tile);

    const Range used = used_rows<Config>(sequence_of(problem, batch));
    const int64_t before = (tile - first_tile(side, batch, slot_of(side, batch).begin, kRows)) * kRows;
    Range rows;
    if (before >= 0 && before < used.size()) {
      rows.begin = used.begin + static_cast<int32_t>(before);
      rows.end = rows.begin + lesser(kRows, used.end - rows.begin);
    }
    if (block % 2 == 0) {
      split<kOfHeadDim, Config::kHeadDim>(p, batch, head, rows, tile);
    } else {
      split<kOfValueDim, Config::kValueDim>(p, batch, head, rows, tile);
    }
  }
};

}  // namespace heedful::cuda::hopper::fp32
