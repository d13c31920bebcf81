// A warp's two kinds of product, in every input type.
#pragma once

#include "cuda/kernels/portable/tile.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::portable {

// Four registers as the tensor cores take them.
//
// An fp32 element is its nearest TF32 number plus a remainder, and a product is two instructions: one in
// TF32, and one in bf16, twice as deep, for each side's remainder times the other side. Terms err by about
// 2^-22.
template <class Config, bool kLeft>
struct Operand {
  static constexpr bool kSplit = Config::kType == DType::kFloat32 && !Config::kTf32;
  uint32_t main[4];
  uint32_t correction[4];

  // Call once `main` holds the elements.
  HEEDFUL_DEVICE void prepare() {
    HEEDFUL_UNROLL
    for (int i = 0; i < 4; ++i) {
      const float x = float_from_bits(main[i]);
      if constexpr (kSplit) {
        main[i] = nearest_tf32(x);
        const float high = float_from_bits(main[i]);
        correction[i] =
            kLeft ? pack<DType::kBfloat16>(x - high, high) : pack<DType::kBfloat16>(high, x - high);
      } else if constexpr (Config::kType == DType::kFloat32) {
        // The instruction truncates, so add half of its last place, in a way that keeps a NaN.
        main[i] = bits_of(multiply_add(float_from_bits(main[i] & 0xff800000U), 0x1p-11F, x));
      }
    }
  }
};

// d += a b, where b is one half of `right`.
template <class Config>
HEEDFUL_DEVICE void multiply(float* d, const Operand<Config, true>& left, const Operand<Config, false>& right,
                             int half) {
  const int i = 2 * half;
  if constexpr (Operand<Config, true>::kSplit) {
    mma<DType::kBfloat16>(d, left.correction, right.correction[i], right.correction[i + 1]);
  }
  if constexpr (Config::kType == DType::kFloat32) {
    mma_tf32(d, left.main, right.main[i], right.main[i + 1]);
  } else {
    mma<Config::kType>(d, left.main, right.main[i], right.main[i + 1]);
  }
}

template <int kFragments, int kCount>
HEEDFUL_DEVICE void clear_all(float (&x)[kFragments][kCount]) {
  HEEDFUL_UNROLL
  for (auto& fragment : x) clear(fragment);
}

// A warp's slice of its own rows, held in registers as left operands.
template <DType kType, int kFragments, int kColumns, int kSlices>
class RegisterRows {
 public:
  // row_at(n) is the address of the warp's nth row, or null for zeros.
  template <class RowAt>
  HEEDFUL_DEVICE void load(RowAt row_at, int slice) {
    HEEDFUL_UNROLL
    for (int row = 0; row < 2 * kFragments; ++row) {
      const char* from = row_at(8 * row + lane_row(0));
      HEEDFUL_UNROLL
      for (int chunk = 0; chunk < 2 * kStrips; ++chunk) {
        const int byte = (chunk / 2 * kSlices + slice) * kStripBytes + chunk % 2 * 16 + lane() % 4 * 4;
        const bool whole = (chunk / 2 + 1) * kSlices * kStripBytes <= kRowBytes;
        uint32_t word = 0;
        if (from != nullptr && (whole || byte + 4 <= kRowBytes)) {
          word = *reinterpret_cast<const uint32_t*>(from + byte);
        } else if (kRowBytes % 4 != 0 && from != nullptr && byte < kRowBytes) {
          word = *reinterpret_cast<const uint16_t*>(from + byte);
        }
        words_[row / 2][chunk / 2][row % 2 + chunk % 2 * 2] = word;
      }
    }
  }

  HEEDFUL_DEVICE void get(uint32_t (&m)[4], int fragment, int strip) const {
    HEEDFUL_UNROLL
    for (int i = 0; i < 4; ++i) {
      m[i] = words_[fragment][strip][i];
    }
  }

 private:
  static constexpr int kStrips = strips_per_slice(kType, kColumns, kSlices);
  static constexpr int kRowBytes = kColumns * size_of(kType);

  uint32_t words_[kFragments][greater(kStrips, 1)][4];
};

// scores = own rows times the transpose of the tile's rows from `tile_row`, over one slice of the columns.
template <class Config, int kFragments, int kCount, class Own, class Streamed>
HEEDFUL_DEVICE void multiply_rows(float (&scores)[kFragments][kCount], const Own& own, const Streamed& tile,
                                  int tile_row, int slice) {
  clear_all(scores);
  HEEDFUL_UNROLL
  for (int strip = 0; strip < Streamed::kStrips; ++strip) {
    Operand<Config, true> left[kFragments];
    HEEDFUL_UNROLL
    for (int m = 0; m < kFragments; ++m) {
      own.get(left[m].main, m, strip);
      left[m].prepare();
    }
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; i += 8) {
      Operand<Config, false> right;
      tile.load_right(right.main, tile_row, 2 * i, slice, strip);
      right.prepare();
      HEEDFUL_UNROLL
      for (int m = 0; m < kFragments; ++m) {
        multiply(&scores[m][i], left[m], right, 0);
        multiply(&scores[m][i + 4], left[m], right, 1);
      }
    }
  }
}

// A warp's slice of a result with kColumns: out, or a gradient.
template <class Config, int kFragments, int kColumns>
class Accumulator {
 public:
  static constexpr int kStrips = strips_per_slice(Config::kType, kColumns, Config::kSlices);
  static constexpr int kStripColumns = kStripBytes / size_of(Config::kType);
  static constexpr int kStripCount = kStripColumns / 2;
  static constexpr int kCount = greater(kStrips, 1) * kStripCount;

  float sums[kFragments][kCount] = {};

  // Adds weights times the tile's rows from `tile_row`.
  template <int kWeights, class Streamed>
  HEEDFUL_DEVICE void add(const float (&weights)[kFragments][kWeights], const Streamed& tile, int tile_row,
                          int slice) {
    if constexpr (Config::kType == DType::kFloat32) {
      add_fp32(weights, tile, tile_row, slice);
    } else {
      uint32_t operands[kFragments][kWeights / 8][4];
      HEEDFUL_UNROLL
      for (int m = 0; m < kFragments; ++m) pack_operands<Config::kType>(operands[m], weights[m]);
      HEEDFUL_UNROLL
      for (int run = 0; run < kWeights / 8; ++run) {
        HEEDFUL_UNROLL
        for (int strip = 0; strip < kStrips; ++strip) {
          uint32_t right[4];
          tile.load_right_transposed(right, tile_row, 16 * run, slice, strip);
          HEEDFUL_UNROLL
          for (int m = 0; m < kFragments; ++m) {
            mma<Config::kType>(&sums[m][8 * strip], operands[m][run], right[0], right[1]);
            mma<Config::kType>(&sums[m][8 * strip + 4], operands[m][run], right[2], right[3]);
          }
        }
      }
    }
  }

  // The column of element i in the lane with lane_column() == 0.
  static HEEDFUL_DEVICE int column(int i, int slice) {
    return (i / kStripCount * Config::kSlices + slice) * kStripColumns + column_of(i % kStripCount);
  }

  // Writes a fragment's first `rows` rows, which begin at element `first` of a view with aligned rows whose
  // columns fill a multiple of 8.
  HEEDFUL_DEVICE void store(int fragment, const View& view, int64_t first, int rows, int slice,
                            const float (&factors)[2]) const {
    if (Config::kType == DType::kFloat32 || view.dtype == DType::kFloat32) {
      store_as<DType::kFloat32>(fragment, view, first, rows, slice, factors);
    } else {
      store_as<Config::kType>(fragment, view, first, rows, slice, factors);
    }
  }

 private:
  // The tensor cores round their sums towards zero, which over thousands of rows would pass fp32's error.
  // So they only sum one tile.
  template <int kWeights, class Streamed>
  HEEDFUL_DEVICE void add_fp32(const float (&weights)[kFragments][kWeights], const Streamed& tile,
                               int tile_row, int slice) {
    Operand<Config, true> left[kFragments][kWeights / 4];
    HEEDFUL_UNROLL
    for (int m = 0; m < kFragments; ++m) {
      HEEDFUL_UNROLL
      for (int i = 0; i < kWeights; ++i) {
        left[m][i / 4].main[half_of(i) + i % 2 * 2] = bits_of(weights[m][i]);
        if (i % 4 == 3) left[m][i / 4].prepare();
      }
    }
    HEEDFUL_UNROLL
    for (int strip = 0; strip < kStrips; ++strip) {
      float tile_sums[kFragments][4] = {};
      HEEDFUL_UNROLL
      for (int run = 0; run < kWeights / 8; ++run) {
        Operand<Config, false> right;
        tile.load_right_transposed(right.main, tile_row, 16 * run, slice, strip);
        right.prepare();
        HEEDFUL_UNROLL
        for (int m = 0; m < kFragments; ++m) {
          multiply(tile_sums[m], left[m][2 * run], right, 0);
          multiply(tile_sums[m], left[m][2 * run + 1], right, 1);
        }
      }
      HEEDFUL_UNROLL
      for (int i = 0; i < 4 * kFragments; ++i) sums[i / 4][4 * strip + i % 4] += tile_sums[i / 4][i % 4];
    }
  }

  template <DType kStored>
  HEEDFUL_DEVICE void store_as(int fragment, const View& view, int64_t first, int rows, int slice,
                               const float (&factors)[2]) const {
    constexpr int kRun = Config::kSlices == 1 ? kCount : kStripCount;  // elements in adjacent columns
    HEEDFUL_UNROLL
    for (int start = 0; start < kCount; start += kRun) {
      float run[kRun];
      HEEDFUL_UNROLL
      for (int i = 0; i < kRun; ++i) run[i] = sums[fragment][start + i];
      const int begin = column(start, Config::kSlices == 1 ? 0 : slice);
      store_rows<kStored>(view, first + begin, rows, round_up(kColumns, 8) - begin, run, factors);
    }
  }
};

// Sums the partial scores of the warps that share rows, so that each of them holds the same bits. A block
// barrier must lie between two uses.
template <int kSlices>
class SliceExchange {
 public:
  // `team` numbers the groups of warps that share rows.
  HEEDFUL_DEVICE SliceExchange(int offset, int team, int slice)
      : offset_(offset), team_(team), slice_(slice) {}

  template <int kFragments, int kCount>
  HEEDFUL_DEVICE void sum(float (&x)[kFragments][kCount]) const {
    if constexpr (kSlices > 1) {
      Floats4* const mine = shared_at<Floats4>(offset_) + team_ * kFloats4<kFragments * kCount> + lane();
      publish(x, mine);
      combine(mine, x);
    }
  }

  // The first goes on its way while compute_second() runs.
  template <int kFragments, int kCount, class Compute>
  HEEDFUL_DEVICE void sum(float (&first)[kFragments][kCount], float (&second)[kFragments][kCount],
                          Compute compute_second) const {
    if constexpr (kSlices > 1) {
      Floats4* const mine = shared_at<Floats4>(offset_) + team_ * 2 * kFloats4<kFragments * kCount> + lane();
      publish(first, mine);
      compute_second();
      publish(second, mine + kFloats4<kFragments * kCount>);
      combine(mine, first, second);
    } else {
      compute_second();
    }
  }

 private:
  // For a thread's kScores: the room that a team's take; and whether each slice sums only its part and then
  // shows that to all, which moves fewer bytes if there are many slices.
  template <int kScores>
  static constexpr int kFloats4 = kScores / 4 * kSlices * 32;
  template <int kScores>
  static constexpr bool kDivided = kSlices >= 4 && kScores / 4 % kSlices == 0;

  template <int kFragments, int kCount, class... More>
  HEEDFUL_DEVICE void combine(Floats4* mine, float (&first)[kFragments][kCount], More&... more) const {
    constexpr int kArray = kFloats4<kFragments * kCount>;
    barrier_sync(1 + team_, 32 * kSlices);
    if constexpr (kDivided<kFragments * kCount>) {
      sum_part(first, mine);
      (sum_part(more, mine + kArray), ...);
      barrier_sync(1 + team_, 32 * kSlices);
      gather_parts(first, mine);
      (gather_parts(more, mine + kArray), ...);
    } else {
      sum_all(first, mine);
      (sum_all(more, mine + kArray), ...);
    }
  }

  // A quad is four of a thread's scores. In shared memory each has a place for every slice.
  template <int kFragments, int kCount>
  static HEEDFUL_DEVICE Floats4 quad(const float (&x)[kFragments][kCount], int n) {
    const float* four = &x[4 * n / kCount][4 * n % kCount];
    return {{four[0], four[1], four[2], four[3]}};
  }

  template <int kFragments, int kCount>
  static HEEDFUL_DEVICE void set_quad(float (&x)[kFragments][kCount], int n, const Floats4& four) {
    HEEDFUL_UNROLL
    for (int j = 0; j < 4; ++j) x[4 * n / kCount][4 * n % kCount + j] = four.value[j];
  }

  template <int kFragments, int kCount>
  HEEDFUL_DEVICE void publish(const float (&x)[kFragments][kCount], Floats4* to) const {
    HEEDFUL_UNROLL
    for (int n = 0; n < kFragments * kCount / 4; ++n) {
      if (!kDivided<kFragments * kCount> || n % kSlices != slice_)
        (to + slice_ * 32)[n * kSlices * 32] = quad(x, n);
    }
  }

  template <int kFragments, int kCount>
  HEEDFUL_DEVICE void sum_all(float (&x)[kFragments][kCount], const Floats4* from) const {
    HEEDFUL_UNROLL
    for (int n = 0; n < kFragments * kCount / 4; ++n) set_quad(x, n, with_others(quad(x, n), from, n));
  }

  // Slice s sums the quads n with n % kSlices == s, and leaves each sum in its own place of that quad.
  template <int kFragments, int kCount>
  HEEDFUL_DEVICE void sum_part(float (&x)[kFragments][kCount], Floats4* all) const {
    Floats4* const part = all + slice_ * kSlices * 32;
    HEEDFUL_UNROLL
    for (int first = 0; first < kFragments * kCount / 4; first += kSlices) {
      Floats4 own = quad(x, first);
      HEEDFUL_UNROLL
      for (int i = 4; i < 4 * kSlices; ++i) {
        own.value[i % 4] = i / 4 == slice_ ? quad(x, first + i / 4).value[i % 4] : own.value[i % 4];
      }
      (part + slice_ * 32)[first * kSlices * 32] = with_others(own, part, first);
    }
  }

  template <int kFragments, int kCount>
  HEEDFUL_DEVICE void gather_parts(float (&x)[kFragments][kCount], const Floats4* from) const {
    HEEDFUL_UNROLL
    for (int n = 0; n < kFragments * kCount / 4; ++n) set_quad(x, n, from[(n * kSlices + n % kSlices) * 32]);
  }

  // A tree over slice ^ i has the same pairs in every slice, and addition commutes.
  HEEDFUL_DEVICE Floats4 with_others(const Floats4& own, const Floats4* from, int n) const {
    Floats4 terms[kSlices] = {own};
    HEEDFUL_UNROLL
    for (int i = 1; i < kSlices; ++i) terms[i] = (from + (slice_ ^ i) * 32)[n * kSlices * 32];
    return {
        {tree<kSlices>(terms, 0), tree<kSlices>(terms, 1), tree<kSlices>(terms, 2), tree<kSlices>(terms, 3)}};
  }

  template <int kTerms>
  static HEEDFUL_DEVICE float tree(const Floats4* terms, int j) {
    if constexpr (kTerms == 1) {
      return terms->value[j];
    } else {
      return tree<kTerms / 2>(terms, j) + tree<kTerms / 2>(terms + kTerms / 2, j);
    }
  }

  uint32_t offset_;
  int team_, slice_;
};

}  // namespace heedful::cuda::portable
