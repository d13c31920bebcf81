// A dense bias's way through shared memory into the scores.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/ptx/ampere.cuh"

namespace heedful::cuda::hopper {

// An element of the bias takes this many of a tile's columns.
template <class Config>
constexpr int kBiasWidth = size_of(Config::kBiasType) / 2;

// A part of the bias. Rows of the tile beyond `queries` become zeros, and keys beyond `keys` anything.
struct BiasRows {
  BatchIndex batch;
  int32_t head;
  Range queries, keys;
};

// For rows that begin at multiples of 16 bytes, which TMA brings.
template <class Config>
struct AlignedBiasTile : Tile<Config::kQueryTile, Config::kKeyTile * kBiasWidth<Config>> {
  static constexpr int kWriters = 1;

  // By a whole warp. rows_of(box) gives the BiasRows of each kBoxRows of the tile.
  template <int kBoxRows, class Params, class RowsOf>
  HEEDFUL_DEVICE void bring(const Params& params, Mbarrier& barrier, Eviction eviction, RowsOf rows_of) {
    constexpr int kBoxes = Config::kQueryTile / kBoxRows;
    if (elect_one()) mbarrier_arrive_expecting(barrier, this->kBytes);
    sync_warp();
    const int box = kBoxes == 1 ? 0 : lane();
    if (kBoxes == 1 ? !elect_one() : box >= kBoxes) return;
    const View& bias = params.tiled_bias;
    const BiasRows rows = rows_of(box);
    const int64_t first = bias.offset(rows.batch, bias.slice(rows.head), rows.queries.begin);
    this->load(params.bias, Rows::at(first, bias.row, rows.queries.size(), kBoxRows), barrier, eviction,
               rows.keys.begin * kBiasWidth<Config>, box * kBoxRows);
  }

  template <bool kKeyRows>
  HEEDFUL_DEVICE static uint32_t skew_of(const Place<kKeyRows>& /*place*/) {
    return 0;
  }

  // Calls use(i, bias) for a thread's elements of the 16 rows from `first`; or, kKeyRows, of the 16 columns.
  template <bool kKeyRows, int kCount, class Use>
  HEEDFUL_DEVICE void for_each(int first, uint32_t /*skew*/, const View& /*bias*/, Use use) const {
    if constexpr (Config::kBiasType == DType::kFloat32) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; i += 2) {
        const int row = first + lane_row(half_of(i));
        const int column = lane_column() + column_of(i);
        const Floats2 pair = kKeyRows ? Floats2{{this->template floats_at<float>(column, row),
                                                 this->template floats_at<float>(column + 1, row)}}
                                      : this->template floats_at<Floats2>(row, column);
        use(i, pair.value[0]);
        use(i + 1, pair.value[1]);
      }
    } else {
      HEEDFUL_UNROLL
      for (int step = 0; step < kCount / 8; ++step) {
        uint32_t pairs[4];
        load_matrices<kKeyRows>(
            pairs, kKeyRows ? this->address(16 * step + lane() / 16 * 8 + lane() % 8, first + (lane() & 8))
                            : this->address(first + lane() % 16, 16 * step + lane() / 16 * 8));
        HEEDFUL_UNROLL
        for (int i = 0; i < 8; ++i) use(8 * step + i, unpack<Config::kType>(pairs[i / 2], i % 2));
      }
    }
  }
};

// For any other rows. cp.async brings the aligned pieces of 16 bytes that hold a row, so its first element
// lies as far into the tile's row as into its piece: the row's skew. Rows that are 8 apart have the same.
template <class Config>
struct alignas(1024) SkewedBiasTile {
  static constexpr int kWriters = 32;
  static constexpr int kSize = size_of(Config::kBiasType);
  static constexpr int kPitch = skewed_row_bytes(Config::kKeyTile, Config::kBiasType);

  uint8_t bytes[Config::kQueryTile * kPitch];

  template <int kBoxRows, class Params, class RowsOf>
  HEEDFUL_DEVICE void bring(const Params& params, Mbarrier& barrier, Eviction /*eviction*/, RowsOf rows_of) {
    HEEDFUL_NO_UNROLL
    for (int box = 0; box < Config::kQueryTile / kBoxRows; ++box)
      copy<kBoxRows>(params.problem.bias, rows_of(box), shared_address(bytes) + box * kBoxRows * kPitch);
    mbarrier_arrive_after_copies(barrier);
  }

  // Its low four bits are those of the address of the fragment's corner.
  template <bool kKeyRows>
  HEEDFUL_DEVICE static uint32_t skew_of(const Place<kKeyRows>& place) {
    const View& bias = place.problem.bias;
    return static_cast<uint32_t>(
        address_of(bias, place.sequence.batch, place.head, place.first_query, place.first_key));
  }

  template <bool kKeyRows, int kCount, class Use>
  HEEDFUL_DEVICE void for_each(int first, uint32_t skew, const View& bias, Use use) const {
    const auto at = [&](int query, int key) {
      const uint32_t of_row = (skew + query * static_cast<uint32_t>(bias.row) * kSize) % 16;
      return bytes + (query + (kKeyRows ? 0 : first)) * kPitch + of_row +
             (key + (kKeyRows ? first : 0)) * kSize;
    };
    const uint8_t* const own[2] = {kKeyRows ? at(lane_column(), lane_row(0)) : at(lane_row(0), lane_column()),
                                   at(lane_column() + 1, lane_row(0))};
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      use(i, kKeyRows ? load_float(own[i % 2] + column_of(i & ~1) * kPitch, Config::kBiasType, 8 * half_of(i))
                      : load_float(own[0] + 8 * half_of(i) * kPitch, Config::kBiasType, column_of(i)));
    }
  }

 private:
  HEEDFUL_DEVICE static uint64_t address_of(const View& bias, BatchIndex batch, int64_t head, int32_t query,
                                            int32_t key) {
    return reinterpret_cast<uint64_t>(bias.data) +
           (bias.offset(batch, bias.slice(head), query) + key) * kSize;
  }

  // A lane takes one piece of every eighth row.
  template <int kBoxRows>
  HEEDFUL_DEVICE static void copy(const View& bias, const BiasRows& rows, uint32_t to) {
    constexpr int kPieces = kPitch / 16;
    const uint64_t corner = address_of(bias, rows.batch, rows.head, rows.queries.begin, rows.keys.begin);
    const int64_t row_bytes = bias.row * kSize;
    const int count = rows.keys.empty() ? 0 : rows.queries.size();
    HEEDFUL_NO_UNROLL
    for (uint32_t n = lane(); n < 8 * kPieces; n += 32) {
      const auto row = static_cast<int>(n / kPieces);
      const auto within = static_cast<int>(n % kPieces * 16);
      const uint64_t begin = corner + row * row_bytes;
      const int used = clamped(static_cast<int>(begin % 16) + rows.keys.size() * kSize - within, 0, 16);
      // NOLINTNEXTLINE(performance-no-int-to-ptr)
      const char* from = reinterpret_cast<const char*>((begin & ~uint64_t{15}) + within);
      const auto copy_row = [&](int below, int size) {
        copy_async<16>(to + 16 * n + below * kPitch, from, size);
        from += 8 * row_bytes;
      };
      // A size that changes takes more instructions than all the rest.
      if (count == kBoxRows) {
        HEEDFUL_UNROLL
        for (int below = 0; below < kBoxRows; below += 8) copy_row(below, used);
      } else {
        HEEDFUL_UNROLL
        for (int below = 0; below < kBoxRows; below += 8) copy_row(below, below < count - row ? used : 0);
      }
    }
  }
};

template <class Config>
using BiasTileOf =
    typename Either<Config::kSkewedBias, SkewedBiasTile<Config>, AlignedBiasTile<Config>>::Type;

// By the warp that brings them: a thread must not end before its copies.
template <class Config>
HEEDFUL_DEVICE void finish_bias_tiles() {
  if constexpr (Config::kSkewedBias) {
    commit_copies();
    wait_for_copies<0>();
  }
}

// Adds tiles of the bias to others, if a variant has any. NVRTC 13.0 miscompiles [[no_unique_address]] after
// over-aligned members, so an empty member will not do.
template <class Others, class BiasTile, int kCount>
struct WithBias : Others {
  BiasTile bias[kCount];
};
template <class Others, class BiasTile>
struct WithBias<Others, BiasTile, 0> : Others {};

// After modify(): adds the 16 rows of `tile` from `first`; or, kKeyRows, its 16 columns from there.
template <class Config, bool kKeyRows, int kCount, class Params>
HEEDFUL_DEVICE void add_bias_tile(float (&x)[kCount], const BiasTileOf<Config>& tile, int first,
                                  uint32_t skew, const Params& params) {
  const float factor = kScalesWithBias<Config> ? first_factor<Config>(params.constants) : 1;
  tile.template for_each<kKeyRows, kCount>(
      first, skew, params.problem.bias, [&](int i, float bias) { x[i] = multiply_add(x[i], factor, bias); });
}

// What is left of that where the tile would be all zeros.
template <class Config, int kCount>
HEEDFUL_DEVICE void add_zero_bias(float (&x)[kCount], const ScoreConstants& constants) {
  if constexpr (kScalesWithBias<Config>) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = rounded_product(x[i], first_factor<Config>(constants));
  }
}

}  // namespace heedful::cuda::hopper
