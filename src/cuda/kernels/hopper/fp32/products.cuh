// A warpgroup's two kinds of product with a streamed tile of pieces. Each is three in fp16: two with a low
// piece, which come first since the tensor cores truncate their sums, and that of the high ones. With
// `allow_tf32` it is only the last.
#pragma once

#include "cuda/kernels/hopper/fp32/pieces.cuh"
#include "cuda/kernels/hopper/tile.cuh"
#include "cuda/kernels/schedule/pipe.cuh"

namespace heedful::cuda::hopper::fp32 {

// To tiles and their producers, a row of fp32 or of pieces is a wider one of 16-bit elements.
template <class Config>
struct In16Bits : Config {
  static constexpr int kHeadDim = split_width(Config::kHeadDim);
  static constexpr int kValueDim = split_width(Config::kValueDim);
};

template <class Config, int kWhich>
constexpr int kSizeOf = kWhich == kOfHeadDim ? Config::kHeadDim : Config::kValueDim;

// The scales of a streamed tile's rows, which are the columns of a fragment.
template <int kCount>
class StreamedScales {
 public:
  HEEDFUL_DEVICE explicit StreamedScales(const uint32_t (&words)[2 * kCount]) {
    HEEDFUL_UNROLL
    for (int n = 0; n < kCount / 8; ++n)
      words_[n] = *reinterpret_cast<const Words4*>(words + 16 * n + 2 * lane_column());
  }

  HEEDFUL_DEVICE float of(int which, int i) const {
    return unpack<DType::kBfloat16>(words_[i / 8].word[i / 4 % 2 * 2 + i % 2], which);
  }

 private:
  Words4 words_[kCount / 8];
};

// Calls use(i, scale) for each element of a fragment that spans a row of the streamed tensor `which`.
template <int kCount, class Params, class Use>
HEEDFUL_DEVICE void for_each_column_scale(const Params& params, const WorkTile& work, int which, Use use) {
  const float* scales = params.piece_scales.columns +
                        column_scales_at(params.problem, work.sequence.batch, work.kv_head, which);
  HEEDFUL_UNROLL
  for (int first = 0; first < kCount; first += 4) {
    const Floats2 pair = *reinterpret_cast<const Floats2*>(scales + lane_column() + column_of(first));
    HEEDFUL_UNROLL
    for (int i = first; i < first + 4; ++i) use(i, pair.value[i % 2]);
  }
}

// A fragment as the left operands of products.
template <int kCount, bool kSigned = true>
struct Operands {
  uint32_t high[kCount / 8][4];
  uint32_t low[kCount / 8][4];
  float factors[2];  // see RowScale::from_product()

  HEEDFUL_DEVICE explicit Operands(const float (&x)[kCount]) {
    float largest[2][2] = {};  // two chains a row, to hide the instruction's latency
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      float& chain = largest[half_of(i)][i / 4 % 2];
      if constexpr (kSigned) {
        const float of_pair = maximum(magnitude(x[i]), magnitude(x[i + 1]));
        chain = i < 8 ? of_pair : maximum(chain, of_pair);
      } else {
        // Integers have an instruction for the largest of three.
        const auto bits = [](float number) { return static_cast<int32_t>(bits_of(number)); };
        chain = float_from_bits(greater(greater(bits(chain), bits(x[i])), bits(x[i + 1])));
      }
    }
    const RowScale scales[2] = {RowScale(row_maximum(maximum(largest[0][0], largest[0][1]))),
                                RowScale(row_maximum(maximum(largest[1][0], largest[1][1])))};
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const float factor = scales[half_of(i)].to_pieces();
      const PairOfPieces pieces = pieces_of(x[i] * factor, x[i + 1] * factor);
      high[i / 8][i / 2 % 4] = pieces.high;
      low[i / 8][i / 2 % 4] = pieces.low;
    }
    factors[0] = scales[0].from_product();
    factors[1] = scales[1].from_product();
  }
};

// The 64 rows that a warpgroup keeps through a work tile, to multiply them by the transposes of the streamed
// tensor kWhich. They arrive in fp32, take on that tensor's column scales, and are split in place.
//
// Their pieces must not stay in registers: ptxas 13.0 may give those to another product of the same shape.
template <class Config, int kWhich, class Own>
class OwnRows {
 public:
  // `first_row` is the warp's within the tile.
  template <class Params>
  HEEDFUL_DEVICE OwnRows(const Params& params, const WorkTile& work, const Own& tile, int first_row)
      : descriptor_(tile.descriptor(first_row / 64 * 64)) {
    float x[kColumns / 2];
    for_each_column_scale<kColumns / 2>(params, work, kWhich, [&](int i, float scale) {
      const int row = first_row + lane_row(half_of(i));
      x[i] = tile.template floats_at<Floats2>(row, lane_column() + column_of(i & ~1)).value[i % 2] * scale;
    });
    const Operands<kColumns / 2> operands(x);
    factors_[0] = operands.factors[0];
    factors_[1] = operands.factors[1];
    sync_warp();
    store_operands(tile, first_row, operands.high);
    if constexpr (Config::kPieces == 2) store_operands(tile, first_row, operands.low, {0, kColumns}, kLow);
    fence_shared_for_async();
    barrier_sync(kFirstBarrier + thread_index() / kWarpgroup, kWarpgroup);
  }

  // Commits one group. `zero` is a hidden_zero(), or the tile's descriptors would each keep a register.
  template <int kCount, class T>
  HEEDFUL_DEVICE void issue(float (&d)[kCount], const T& streamed, int zero) const {
    const uint32_t from_a = descriptor_ + zero;
    const uint32_t from_b = streamed.descriptor();
    const auto product = [&](int own_column, int streamed_column, bool accumulate) {
      HEEDFUL_UNROLL
      for (int k = 0; k < kColumns; k += 16) {
        wgmma<DType::kFloat16, false, false>(d, advanced(from_a, Own::offset(0, own_column + k)),
                                             advanced(from_b, T::offset(0, streamed_column + k)),
                                             accumulate || k > 0);
      }
    };
    wgmma_fence();
    if constexpr (Config::kPieces == 2) {
      // The queries' low pieces come first, whichever side they are on, so that all kernels get the same
      // bits.
      constexpr int kFirst = Config::kStreamsKeys ? kLow : 0;
      product(kFirst, kLow - kFirst, false);
      product(kLow - kFirst, kFirst, true);
    }
    product(0, 0, Config::kPieces == 2);
    wgmma_commit();
  }

  // After the product is done.
  template <int kCount>
  HEEDFUL_DEVICE void unscale(float (&d)[kCount], const StreamedScales<kCount>& scales) const {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) d[i] *= scales.of(kWhich, i) * factors_[half_of(i)];
  }

 private:
  static constexpr int kColumns = round_up(kSizeOf<Config, kWhich>, 16);
  static constexpr int kLow = low_column(kSizeOf<Config, kWhich>);
  static constexpr int kFirstBarrier = 8;  // after the ping-pong's

  uint32_t descriptor_;
  float factors_[2];
};

// The sum over a work tile's steps of weights times the streamed tensor kWhich.
//
// The weights take on their columns' scales, and then each of their rows gets a scale for this step alone.
// Its product starts from zero, and ordinary additions sum the steps, which also bounds the truncation.
template <class Config, int kWhich>
struct WeightedSum {
  static constexpr int kSize = kSizeOf<Config, kWhich>;
  static constexpr int kSumCount = round_up(kSize, 16) / 2;

  float sums[kSumCount] = {};

  // Calls before() once the operands are ready, and after() once the tile has been read.
  template <int kCount, class T, class Before, class After>
  HEEDFUL_DEVICE void add(float (&weights)[kCount], const StreamedScales<kCount>& scales, const T& streamed,
                          Before before, After after) {
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) weights[i] *= scales.of(kWhich, i);
    Operands<kCount, kWhich == kOfHeadDim> operands(weights);  // v and d_out are weighed by probabilities
    pin(operands.high);
    if constexpr (Config::kPieces == 2) pin(operands.low);
    before();

    float part[kSumCount];
    const uint32_t from_b = streamed.descriptor();
    const auto product = [&](const uint32_t (&a)[kCount / 8][4], int column, bool accumulate) {
      HEEDFUL_UNROLL
      for (int k = 0; k < T::kRows; k += 16) {
        wgmma<DType::kFloat16, true>(part, a[k / 16], advanced(from_b, T::offset(k, column)),
                                     accumulate || k > 0);
      }
    };
    wgmma_fence();
    if constexpr (Config::kPieces == 2) {
      product(operands.high, low_column(kSize), false);
      product(operands.low, 0, true);
    }
    product(operands.high, 0, Config::kPieces == 2);
    wgmma_commit();
    finish<0>(part, operands.high);
    if constexpr (Config::kPieces == 2) pin(operands.low);
    after();
    HEEDFUL_UNROLL
    for (int i = 0; i < kSumCount; ++i)
      sums[i] = multiply_add(part[i], operands.factors[half_of(i)], sums[i]);
  }

  // After the last step.
  template <class Params>
  HEEDFUL_DEVICE void unscale(const Params& params, const WorkTile& work) {
    for_each_column_scale<kSumCount>(params, work, kWhich, [&](int i, float scale) { sums[i] *= scale; });
  }
};

}  // namespace heedful::cuda::hopper::fp32
