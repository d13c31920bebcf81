// The arithmetic of the tensor cores, in the host's widest vectors.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "core/view.h"

#define EMULATOR_VECTORISED [[gnu::target_clones("avx512f", "avx2", "default")]]

namespace heedful::emulator {

// One column of a warp's 16 rows of a product.
using Column = std::array<float, 16>;

// Element (k, n) is at k * depth_step + n * column_step.
struct Factor {
  const float* data;
  int depth_step;
  int column_step;
};

// Every term is exact and the order of the sum is fixed, so swapping the factors transposes the same bits.
// The sum is rounded towards zero, as the hardware's is, so its errors add up over a long chain of products.
// Columns come in fours.
void add_product(std::span<Column> sums, std::span<const Column> a, Factor b);

// The elements of each word, the lowest first. kFloat32 stands for tf32.
void widen_words(DType type, std::span<const uint32_t> words, float* values);

// The four registers of each lane, for a fragment of 16 rows.
using Fragment = std::array<std::array<uint32_t, 4>, 32>;

// What each lane gets of four matrices of 8 by 8 halves.
Fragment share_out(const Fragment& rows, bool transposed);

// An A operand has 8 columns of words.
void read_a(DType type, const Fragment& registers, std::span<Column> a);
void read_a(Factor rows, std::span<Column> a);
// d += a b, where each lane has two registers of b.
void add_fragments(DType type, Fragment& d, const Fragment& a, const std::array<uint32_t, 64>& b);

// The columns that a word of an operand holds.
constexpr int elements_in_word(DType type) {
  return type == DType::kFloat32 ? 1 : (type == DType::kFloat8E4m3 ? 4 : 2);
}

// Between one lane's registers and an accumulator's columns.
void place_registers(const float* registers, int lane, std::span<Column> columns);
void fill_registers(float* registers, int lane, std::span<const Column> columns);

}  // namespace heedful::emulator
