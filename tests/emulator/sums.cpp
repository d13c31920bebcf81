#include "sums.h"

#include <bit>

#include "floats.h"

namespace heedful::emulator {
namespace {

constexpr int kWordColumns = 8;

float from_tf32(uint32_t bits) { return std::bit_cast<float>(bits & 0xffffe000); }

}  // namespace

EMULATOR_VECTORISED void add_product(std::span<Column> sums, std::span<const Column> a, Factor b) {
  using Floats = float __attribute__((vector_size(sizeof(Column)), aligned(4), may_alias));
  using Doubles = double __attribute__((vector_size(2 * sizeof(Column))));
  using Bits = uint64_t __attribute__((vector_size(sizeof(Doubles))));
  constexpr uint64_t kBitsOfAFloat = ~uint64_t{0} << 29;
  constexpr int kTogether = 4;
  const auto* left = reinterpret_cast<const Floats*>(a.data());
  for (size_t first = 0; first < sums.size(); first += kTogether) {
    Floats terms[kTogether] = {};
    for (size_t k = 0; k < a.size(); ++k) {
#pragma GCC unroll 4
      for (int n = 0; n < kTogether; ++n)
        terms[n] += left[k] * b.data[k * b.depth_step + (first + n) * b.column_step];
    }
#pragma GCC unroll 4
    for (int n = 0; n < kTogether; ++n) {
      Floats& sum = *reinterpret_cast<Floats*>(sums[first + n].data());
      const Doubles exact =
          __builtin_convertvector(sum, Doubles) + __builtin_convertvector(terms[n], Doubles);
      sum = __builtin_convertvector(reinterpret_cast<Doubles>(reinterpret_cast<Bits>(exact) & kBitsOfAFloat),
                                    Floats);
    }
  }
}

EMULATOR_VECTORISED void widen_words(DType type, std::span<const uint32_t> words, float* values) {
  using Half [[gnu::may_alias]] = uint16_t;
  const auto* halves = reinterpret_cast<const Half*>(words.data());
  const auto* bytes = reinterpret_cast<const std::byte*>(words.data());
  const size_t count = words.size() * elements_in_word(type);
  if (type == DType::kBfloat16) {
    for (size_t i = 0; i < count; ++i) values[i] = widen(DType::kBfloat16, halves[i]);
  } else if (type == DType::kFloat16) {
    for (size_t i = 0; i < count; ++i) values[i] = widen(DType::kFloat16, halves[i]);
  } else if (type == DType::kFloat32) {
    for (size_t i = 0; i < count; ++i) values[i] = from_tf32(words[i]);
  } else {
    for (size_t i = 0; i < count; ++i) values[i] = widen_e4m3_byte(bytes[i]);
  }
}

EMULATOR_VECTORISED void read_a(DType type, const Fragment& registers, std::span<Column> a) {
  std::array<std::array<uint32_t, 16>, kWordColumns> words;
  for (unsigned row = 0; row < 8; ++row) {
#pragma GCC unroll 16
    for (unsigned i = 0; i < 16; ++i)
      words[i / 4 + i % 4 / 2 * 4][row + i % 2 * 8] = registers[4 * row + i / 4][i % 4];
  }
  const auto each = [&](int count, auto value_of) __attribute__((always_inline)) {
    for (int column = 0; column < kWordColumns; ++column) {
      for (int place = 0; place < count; ++place) {
        for (int row = 0; row < 16; ++row)
          a[column * count + place][row] = value_of(words[column][row] >> 32 / count * place);
      }
    }
  };
  if (type == DType::kBfloat16) return each(2, [](uint32_t bits) { return widen(DType::kBfloat16, bits); });
  if (type == DType::kFloat16) return each(2, [](uint32_t bits) { return widen(DType::kFloat16, bits); });
  if (type == DType::kFloat32) return each(1, from_tf32);
  each(4, [](uint32_t bits) { return widen_e4m3_byte(static_cast<std::byte>(bits)); });
}

Fragment share_out(const Fragment& rows, bool transposed) {
  Fragment registers;
  for (unsigned group = 0; group < 8; ++group) {
#pragma GCC unroll 16
    for (unsigned i = 0; i < 16; ++i) {
      const unsigned place = i / 4;
      const auto* matrix = &rows[i % 4 * 8];
      const auto half = [&](unsigned row) { return matrix[row][group / 2] >> group % 2 * 16; };
      registers[4 * group + place][i % 4] =
          transposed ? (half(2 * place) & 0xffff) | half(2 * place + 1) << 16 : matrix[group][place];
    }
  }
  return registers;
}

void read_a(Factor rows, std::span<Column> a) {
  for (size_t k = 0; k < a.size(); ++k) {
#pragma GCC unroll 16
    for (int m = 0; m < 16; ++m) a[k][m] = rows.data[k * rows.depth_step + m * rows.column_step];
  }
}

void place_registers(const float* registers, int lane, std::span<Column> columns) {
  for (size_t n = lane % 4 * 2; n < columns.size(); n += 8) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) columns[n + i % 2][lane / 4 + i / 2 * 8] = *registers++;
  }
}

void fill_registers(float* registers, int lane, std::span<const Column> columns) {
  for (size_t n = lane % 4 * 2; n < columns.size(); n += 8) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) *registers++ = columns[n + i % 2][lane / 4 + i / 2 * 8];
  }
}

void add_fragments(DType type, Fragment& d, const Fragment& a, const std::array<uint32_t, 64>& b) {
  const int depth = kWordColumns * elements_in_word(type);
  std::array<Column, 16> left;
  std::array<uint32_t, 64> words;
  std::array<float, 128> right;
  std::array<Column, 8> sums;
  const auto each_sum = [&](auto visit) {
    for (unsigned row = 0; row < 8; ++row) {
#pragma GCC unroll 16
      for (unsigned i = 0; i < 16; ++i)
        visit(sums[i / 4 * 2 + i % 2][row + i / 2 % 2 * 8], d[4 * row + i / 4][i % 4]);
    }
  };
  each_sum([](float& sum, uint32_t bits) { sum = std::bit_cast<float>(bits); });
  for (unsigned column = 0; column < 8; ++column) {
#pragma GCC unroll 8
    for (unsigned i = 0; i < 8; ++i) words[8 * column + i / 2 + i % 2 * 4] = b[8 * column + i];
  }
  read_a(type, a, left);
  widen_words(type, words, right.data());
  add_product(sums, std::span(left).first(depth), {right.data(), 1, depth});
  each_sum([](float sum, uint32_t& bits) { bits = std::bit_cast<uint32_t>(sum); });
}

}  // namespace heedful::emulator
