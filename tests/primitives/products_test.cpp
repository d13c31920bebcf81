#include <algorithm>
#include <bit>
#include <random>

#include "emulator/floats.h"
#include "primitives/device.h"

namespace heedful::cuda::primitives {
namespace {

using emulator::narrow;

constexpr const char* kProducts = "primitives/kernels/products.cuh";
constexpr int kDepth = 16 * kProductSteps;

// Rows of M or N; the product sums along each.
using Matrix = std::vector<std::vector<float>>;

template <class Draw>
Matrix matrix_of(int rows, int depth, Draw draw) {
  Matrix matrix(rows, std::vector<float>(depth));
  for (auto& row : matrix) std::ranges::generate(row, draw);
  return matrix;
}

Matrix small_integers(int rows, int depth, unsigned seed) {
  std::mt19937 random(seed);
  return matrix_of(rows, depth, [&] { return static_cast<float>(random() % 15) - 7; });
}

Matrix add_product(Matrix sums, const Matrix& a, const Matrix& b) {
  for (size_t m = 0; m < a.size(); ++m) {
    for (size_t n = 0; n < b.size(); ++n) {
      for (size_t k = 0; k < a[m].size(); ++k) sums[m][n] += a[m][k] * b[n][k];
    }
  }
  return sums;
}

// The elements of each thread in turn, as an accumulator holds them.
std::vector<float> in_registers(const Matrix& matrix) {
  std::vector<float> values;
  for (size_t thread = 0; thread < 2 * matrix.size(); ++thread) {
    for (size_t i = 0; i < matrix[0].size() / 2; ++i) {
      values.push_back(
          matrix[thread / 32 * 16 + thread % 32 / 4 + i / 2 % 2 * 8][i / 4 * 8 + thread % 4 * 2 + i % 2]);
    }
  }
  return values;
}

uint32_t pair_of(DType type, float low, float high) {
  return narrow(type, low) | uint32_t{narrow(type, high)} << 16;
}

// Element k of a row, or in e4m3 its pair k. The numbers must be 0, or normal ones of that type.
uint16_t sixteen_bits(DType type, const std::vector<float>& row, size_t k) {
  if (type != DType::kFloat8E4m3) return narrow(type, row[k]);
  const auto byte = [](float x) {
    const uint16_t half = narrow(DType::kFloat16, x / 256);
    return (half >> 8 & 0x80) | (half >> 7 & 0x7f);
  };
  return byte(row[2 * k]) | byte(row[2 * k + 1]) << 8;
}

// Appends an operand to an image of shared memory.
void lay_out(const Matrix& matrix, DType type, bool transposed, std::vector<uint16_t>& image,
             uint64_t* descriptors) {
  const int count = static_cast<int>(matrix.size());
  const int rows = transposed ? kDepth : count;
  const size_t begin = image.size();
  image.resize(begin + size_t{kDepth} * (transposed ? round_up(count, 64) : count), 0x7fff);
  for (int i = 0; i < count; ++i) {
    for (int k = 0; k < kDepth; ++k) {
      image[begin + (transposed ? tile_index(rows, k, i) : tile_index(rows, i, k))] =
          sixteen_bits(type, matrix[i], k);
    }
  }
  const int panel_bytes = 128 * rows;
  for (int step = 0; step < kProductSteps; ++step) {
    const int offset = transposed ? 2048 * step : 32 * (step % 4) + panel_bytes * (step / 4);
    descriptors[step] = uint64_t{0x40000040} << 32 | panel_bytes >> 4 << 16 | (2 * begin + offset) >> 4;
  }
}

enum class Source : uint8_t { kMajorK, kMajorMN, kRegisters };

class Products : public DeviceTest {
 protected:
  std::vector<float> wgmma(DType type, const Matrix& a, Source a_source, const Matrix& b, Source b_source,
                           const Matrix& d, bool accumulate) {
    ProductParams params{};
    params.transpose_a = a_source == Source::kMajorMN;
    params.transpose_b = b_source == Source::kMajorMN;
    params.accumulate = accumulate;
    std::vector<uint16_t> image;
    lay_out(b, type, params.transpose_b, image, params.b);
    if (a_source == Source::kRegisters) {
      Matrix bits(a.size(), std::vector<float>(kDepth));
      for (size_t m = 0; m < a.size(); ++m) {
        for (int k = 0; k < kDepth; ++k) bits[m][k] = sixteen_bits(type, a[m], k);
      }
      const std::vector<float> halves = in_registers(bits);
      std::vector<uint32_t> pairs(halves.size() / 2);
      for (size_t i = 0; i < halves.size(); ++i)
        pairs[i / 2] |= static_cast<uint32_t>(halves[i]) << i % 2 * 16;
      params.a_registers = upload(pairs);
    } else {
      lay_out(a, type, params.transpose_a, image, params.a);
    }
    params.image = reinterpret_cast<uint32_t*>(upload(image));
    params.image_words = static_cast<int>(image.size() / 2);
    params.d = upload(in_registers(d));
    KernelSpec spec(kProducts, "primitives::Wgmma");
    spec.set("kType", type).set("kColumns", static_cast<int>(b.size()));
    launcher().launch(spec, {1, 128, 4 * params.image_words}, params);
    return download<float>(params.d, a.size() * b.size());
  }

  void check_views(DType type, int columns) {
    const Matrix a = small_integers(64, kDepth, 1);
    const Matrix b = small_integers(columns, kDepth, 2);
    const Matrix d = small_integers(64, columns, 3);
    const std::vector<float> added = in_registers(add_product(d, a, b));
    for (const Source a_source : {Source::kMajorK, Source::kMajorMN, Source::kRegisters}) {
      for (const Source b_source : {Source::kMajorK, Source::kMajorMN}) {
        EXPECT_EQ(wgmma(type, a, a_source, b, b_source, d, true), added)
            << "N " << columns << ", views " << static_cast<int>(a_source) << static_cast<int>(b_source);
      }
    }
    const Matrix zeros(64, std::vector<float>(columns));
    EXPECT_EQ(wgmma(type, a, Source::kMajorK, b, Source::kMajorK, d, false),
              in_registers(add_product(zeros, a, b)));
  }

  std::vector<float> mma(DType type, const std::vector<uint32_t>& operands, const Matrix& d) {
    return apply(KernelSpec(kProducts, "primitives::Mma").set("kType", type), {1, 32}, operands,
                 in_registers(d));
  }
};

TEST_F(Products, WgmmaInEveryViewAndWidth) {
  for (const int columns : {16, 32, 48, 64, 80, 96, 128, 192, 256}) check_views(DType::kBfloat16, columns);
}

TEST_F(Products, WgmmaOfFloat16) { check_views(DType::kFloat16, 80); }

TEST_F(Products, WgmmaOfE4m3) {
  const Matrix a = small_integers(64, 2 * kDepth, 1);
  const Matrix b = small_integers(80, 2 * kDepth, 2);
  const Matrix d = small_integers(64, 80, 3);
  for (const Source a_source : {Source::kMajorK, Source::kRegisters}) {
    EXPECT_EQ(wgmma(DType::kFloat8E4m3, a, a_source, b, Source::kMajorK, d, true),
              in_registers(add_product(d, a, b)));
  }
}

TEST_F(Products, WgmmaGivesTheSameBitsWithItsFactorsSwapped) {
  std::mt19937 random(4);
  const auto draw = [&] { return std::normal_distribution<float>()(random); };
  const Matrix q = matrix_of(64, kDepth, draw);
  const Matrix k = matrix_of(64, kDepth, draw);
  const auto product = [&](const Matrix& a, const Matrix& b) {
    return wgmma(DType::kBfloat16, a, Source::kMajorK, b, Source::kMajorK, small_integers(64, 64, 5), false);
  };
  float next = 0;
  const Matrix places = matrix_of(64, 64, [&] { return next++; });
  const std::vector<float> place_of_register = in_registers(places);
  const std::vector<float> scores = product(q, k);
  Matrix transposed = places;
  for (size_t i = 0; i < scores.size(); ++i) {
    const auto place = static_cast<size_t>(place_of_register[i]);
    transposed[place % 64][place / 64] = scores[i];
  }
  EXPECT_EQ(product(k, q), in_registers(transposed));
}

TEST_F(Products, MmaOfSixteenBitTypes) {
  const Matrix a = small_integers(16, 16, 1);
  const Matrix b = small_integers(8, 16, 2);
  const Matrix d = small_integers(16, 8, 3);
  for (const DType type : {DType::kBfloat16, DType::kFloat16}) {
    std::vector<uint32_t> operands;
    for (int lane = 0; lane < 32; ++lane) {
      const auto add = [&](const std::vector<float>& row, int k) {
        operands.push_back(pair_of(type, row[k], row[k + 1]));
      };
      for (int i = 0; i < 4; ++i) add(a[lane / 4 + i % 2 * 8], lane % 4 * 2 + i / 2 * 8);
      for (int i = 0; i < 2; ++i) add(b[lane / 4], lane % 4 * 2 + i * 8);
    }
    EXPECT_EQ(mma(type, operands, d), in_registers(add_product(d, a, b)));
  }
}

TEST_F(Products, MmaOfTf32IgnoresTheLowBits) {
  const Matrix a = small_integers(16, 8, 1);
  const Matrix b = small_integers(8, 8, 2);
  const Matrix d = small_integers(16, 8, 3);
  std::vector<uint32_t> operands;
  const auto add = [&](float x) { operands.push_back(std::bit_cast<uint32_t>(x) | 0x1fff); };
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) add(a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4]);
    for (int i = 0; i < 2; ++i) add(b[lane / 4][lane % 4 + i * 4]);
  }
  EXPECT_EQ(mma(DType::kFloat32, operands, d), in_registers(add_product(d, a, b)));
}

}  // namespace
}  // namespace heedful::cuda::primitives
