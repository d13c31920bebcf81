// An fp8 cache in the decode kernel. It stays fp8 in shared memory, and is widened in registers.
//
// Both products are in fp16, whatever q's type: an fp8 number is one instruction or less away from it, and
// several from bf16. A lane's fragment is four neighbouring bytes, so the products take columns in an order
// of their own.
#pragma once

#include "cuda/kernels/portable/products.cuh"
#include "cuda/kernels/support/fp8_elements.cuh"

namespace heedful::cuda::decoding {

// A step's rows of k or v on their way into a tile. With half the bytes in a key there is half the time to
// find it, so each lane finds one of the rows that its warp copies, and not all of its own.
template <class Config, int kThreads, class Source>
class Fp8Rows {
 public:
  static constexpr bool kHasGaps = Source::kHasGaps;

  HEEDFUL_DEVICE Fp8Rows(const Source& source, const View& view, int32_t first)
      : source_(source), view_(view), first_(first) {
    if constexpr (Config::kCacheAligned) {
      const int row = (thread_index() / 32 * 4 + lane() % 4) % kPassRows + lane() / 4 * kPassRows;
      address_ = reinterpret_cast<uint64_t>(source.row(first, row % Config::kStep));
    }
  }

  template <class Tile>
  HEEDFUL_DEVICE void fill(const Tile& tile, Range used, uint64_t policy) const {
    if constexpr (Config::kCacheAligned) {
      tile.template fill<kThreads>(*this, first_, used, policy);
    } else {
      fill_by_bytes(tile, used);
    }
  }

  // For Tile::fill, in which eight lanes share a row of each pass.
  HEEDFUL_DEVICE const char* row(int32_t /*first*/, int32_t more) const {
    return reinterpret_cast<const char*>(shuffle(address_, more / kPassRows * 4 + lane() / 8));
  }

 private:
  static constexpr int kPassRows = lesser(Config::kStep, kThreads / 8);
  static_assert(Config::kStep / kPassRows <= 8, "a warp has one lane for each of its rows");

  // Slow, but an aligned copy would be as large as the pool.
  template <class Tile>
  HEEDFUL_DEVICE void fill_by_bytes(const Tile& tile, Range used) const {
    constexpr int kWords = Tile::kStrips * Tile::kSlices * portable::kStripBytes / 4;
    HEEDFUL_NO_UNROLL
    for (int item = thread_index(); item < Config::kStep * kWords; item += kThreads) {
      const int row = item / kWords;
      const int column = item % kWords * 4;
      const bool is_used = row >= used.begin - first_ && row < used.end - first_;
      const auto* from = reinterpret_cast<const uint8_t*>(is_used ? source_.row(first_, row) : nullptr);
      uint32_t word = 0;
      HEEDFUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        if (from != nullptr && column + i < Tile::kColumns)
          word |= uint32_t{from[(column + i) * view_.column]} << 8 * i;
      }
      tile.word_at(row, column) = word;
    }
  }

  Source source_;
  const View& view_;
  int32_t first_;
  uint64_t address_ = 0;
};

template <class Config>
struct Widening {
  static constexpr DType kType = Config::kCacheType;
  static constexpr bool kConverts = kType == DType::kFloat8E4m3 && Config::kConvertsFp8;
  // What a product of the results must be multiplied by.
  static constexpr float kFactor = kConverts ? 1 : shift_factor(kType);

  // Bytes (0, 1) and (2, 3) as pairs of fp16; if kCrosswise, (0, 2) and (1, 3).
  template <bool kCrosswise>
  static HEEDFUL_DEVICE void widen(uint32_t (&pairs)[2], uint32_t four) {
    if constexpr (kConverts) {
      widen_e4m3(pairs, kCrosswise ? permute_bytes(four, 0, 0x3120) : four);
    } else {
      pairs[0] = shift_to_fp16(kType, four, 0, kCrosswise ? 2 : 1);
      pairs[1] = shift_to_fp16(kType, four, kCrosswise ? 1 : 2, 3);
    }
  }
};

// A warp's slice of its 16 queries. A chunk is the 16 columns of one instruction, and half a strip.
template <class Config>
class Fp8Queries {
 public:
  // row_at(n) is the address of the warp's nth row, or null for zeros.
  template <class RowAt>
  HEEDFUL_DEVICE void load(RowAt row_at, int slice) {
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const char* const from = row_at(lane_row(half));
      HEEDFUL_UNROLL
      for (int i = 0; i < 2 * kChunks; ++i) {
        const int column =
            (i / 4 * Config::kSlices + slice) * 32 + i / 2 % 2 * 16 + lane() % 4 * 4 + i % 2 * 2;
        if constexpr (is_fp8(Config::kType)) {
          pair_at(half, i) = shift_to_fp16(Config::kType, load_pair<uint8_t, uint16_t>(from, column), 0, 1);
        } else {
          pair_at(half, i) = load_pair<uint16_t, uint32_t>(from, column);
        }
      }
      factors_[half] = shift_factor(Config::kType);
      if constexpr (Config::kType == DType::kBfloat16) move_into_fp16(half);
    }
  }

  HEEDFUL_DEVICE void scale_by(float scale) {
    HEEDFUL_UNROLL
    for (float& factor : factors_) factor *= scale * Widening<Config>::kFactor;
  }

  // As portable::multiply_rows.
  template <int kCount, class Keys>
  HEEDFUL_DEVICE void multiply(float (&scores)[1][kCount], const Keys& tile, int tile_row, int slice) const {
    clear(scores[0]);
    HEEDFUL_UNROLL
    for (int strip = 0; strip < Keys::kStrips; ++strip) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kCount; i += 8) {
        uint32_t bytes[4];
        tile.load_right(bytes, tile_row, 2 * i, slice, strip);
        HEEDFUL_UNROLL
        for (int n = 0; n < 4; ++n) {
          uint32_t pairs[2];
          Widening<Config>::template widen<false>(pairs, bytes[n]);
          mma<DType::kFloat16>(&scores[0][i + n / 2 * 4], words_[2 * strip + n % 2], pairs[0], pairs[1]);
        }
      }
    }
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) scores[0][i] = rounded_product(scores[0][i], factors_[half_of(i)]);
  }

 private:
  static constexpr int kChunks =
      2 * portable::strips_per_slice(Config::kCacheType, Config::kHeadDim, Config::kSlices);

  template <class One, class Two>
  HEEDFUL_DEVICE static uint32_t load_pair(const char* row, int column) {
    if (row == nullptr || column >= Config::kHeadDim) return 0;
    const One* const first = reinterpret_cast<const One*>(row) + column;
    return Config::kHeadDim % 2 == 0 || column + 1 < Config::kHeadDim ? *reinterpret_cast<const Two*>(first)
                                                                      : *first;
  }

  HEEDFUL_DEVICE uint32_t& pair_at(int half, int i) { return words_[i / 2][half + i % 2 * 2]; }

  // A power of two takes the row's largest element just below 2^15. Those down to 2^-31 of it stay exact.
  HEEDFUL_DEVICE void move_into_fp16(int half) {
    const auto element = [&](int i) { return unpack<DType::kBfloat16>(pair_at(half, i / 2), i % 2); };
    float largest = 0;
    HEEDFUL_UNROLL
    for (int i = 0; i < 4 * kChunks; ++i) largest = maximum(largest, magnitude(element(i)));
    const uint32_t exponent = greater(bits_of(row_maximum(largest)) >> 23, 15U);
    const float up = float_from_bits((2 * 127 + 14 - exponent) << 23);
    factors_[half] = float_from_bits((exponent - 14) << 23);
    HEEDFUL_UNROLL
    for (int i = 0; i < 2 * kChunks; ++i)
      pair_at(half, i) = pack<DType::kFloat16>(element(2 * i) * up, element(2 * i + 1) * up);
  }

  uint32_t words_[kChunks][4];
  float factors_[2] = {1, 1};
};

// A warp's slice of the output. Of a chunk's eight sums, four are of even columns and four of odd ones.
template <class Config>
class Fp8Accumulator {
 public:
  static constexpr int kStrips =
      portable::strips_per_slice(Config::kCacheType, Config::kValueDim, Config::kSlices);

  float sums[1][16 * kStrips] = {};

  // As portable::Accumulator::add.
  template <int kWeights, class Values>
  HEEDFUL_DEVICE void add(const float (&weights)[1][kWeights], const Values& tile, int tile_row, int slice) {
    HEEDFUL_UNROLL
    for (int run = 0; run < kWeights / 8; ++run) {
      uint32_t left[4];
      HEEDFUL_UNROLL
      for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[0][8 * run + 2 * i];
        left[i] = pack<DType::kFloat16>(pair[0] * kWeightGain, pair[1] * kWeightGain);
      }
      HEEDFUL_UNROLL
      for (int strip = 0; strip < kStrips; ++strip) {
        uint32_t bytes[4];  // each holds two columns of two keys
        tile.load_right_transposed(bytes, tile_row, 16 * run, slice, strip);
        HEEDFUL_UNROLL
        for (int chunk = 0; chunk < 2; ++chunk) {
          uint32_t early[2];
          uint32_t late[2];
          Widening<Config>::template widen<true>(early, bytes[2 * chunk]);
          Widening<Config>::template widen<true>(late, bytes[2 * chunk + 1]);
          mma<DType::kFloat16>(&sums[0][16 * strip + 8 * chunk], left, early[0], late[0]);
          mma<DType::kFloat16>(&sums[0][16 * strip + 8 * chunk + 4], left, early[1], late[1]);
        }
      }
    }
  }

  HEEDFUL_DEVICE void scale_by(float scale) {
    HEEDFUL_UNROLL
    for (float& sum : sums[0]) sum *= scale * (Widening<Config>::kFactor / kWeightGain);
  }

  // Writes one of the thread's two rows, which is padded to whole pieces.
  HEEDFUL_DEVICE void write(float* row, int half, int slice) const {
    HEEDFUL_UNROLL
    for (int chunk = 0; chunk < 2 * kStrips; ++chunk) {
      const int column = (chunk / 2 * Config::kSlices + slice) * 32 + chunk % 2 * 16 + lane() % 4 * 4;
      const float* x = &sums[0][8 * chunk + 2 * half];
      if (column < round_up(Config::kValueDim, kPiece))
        *reinterpret_cast<Floats4*>(row + column) = {{x[0], x[4], x[1], x[5]}};
    }
  }

 private:
  // Keeps the many small weights beside a dominant key from vanishing in fp16, which still holds the largest.
  static constexpr float kWeightGain = 256;
  static_assert(portable::kSlack <= 5.5F);
};

// What holds a warp's queries and its output, for either kind of cache.
template <class Config, bool kFp8 = is_fp8(Config::kCacheType)>
struct Operands {
  using Queries = portable::RegisterRows<Config::kType, 1, Config::kHeadDim, Config::kSlices>;
  using Out = portable::Accumulator<Config, 1, Config::kValueDim>;
};

template <class Config>
struct Operands<Config, true> {
  using Queries = Fp8Queries<Config>;
  using Out = Fp8Accumulator<Config>;
};

}  // namespace heedful::cuda::decoding
