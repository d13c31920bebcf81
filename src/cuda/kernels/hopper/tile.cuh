// Tiles of 16-bit elements in shared memory: their layout, their loads and their products.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/ptx/hopper.cuh"
#include "cuda/kernels/ptx/wgmma.cuh"
#include "cuda/kernels/scores/modifiers.cuh"
#include "cuda/kernels/scores/store_rows.cuh"

namespace heedful::cuda::hopper {

// Where TMA finds the first `rows` rows from element `first`. The host's maps have the axes (column, row of
// the box, offset in 16 bytes, that offset's high bits). Sliding the box past its own end, and the offset
// back by as much, makes the hardware fill the other rows with zeros, so that nothing beyond a length is ever
// read. The offset may then be negative: 2^64 bytes are added to it, since addresses wrap and coordinates do
// not.
struct Rows {
  int32_t box_row, low, high;

  HEEDFUL_DEVICE static Rows at(int64_t first, int64_t row_stride, int rows, int box_rows) {
    const int64_t offset = (first - (box_rows - rows) * row_stride) >> 3;
    return {box_rows - rows, static_cast<int32_t>(offset & ((1 << kOffsetLowBits) - 1)),
            static_cast<int32_t>(offset >> kOffsetLowBits) + (1 << (60 - kOffsetLowBits))};
  }
};

// Panels of 64 columns with the 128-byte swizzle. Columns past the tensor's last are zeros.
template <int kRowCount, int kColumnCount>
struct alignas(1024) Tile {
  static_assert(kRowCount % 16 == 0 && kRowCount <= 256, "a tile's rows are a multiple of 16, up to 256");
  static constexpr int kRows = kRowCount;
  static constexpr int kColumns = round_up(kColumnCount, 16);
  static constexpr int kPanels = ceil_div(kColumnCount, kPanelColumns);
  static constexpr int kPanelBytes = 128 * kRows;
  static constexpr int kBytes = kPanels * kPanelBytes;

  uint8_t bytes[kBytes];

  // Of the 16 bytes from `column`, a multiple of 8.
  HEEDFUL_DEVICE uint32_t address(int row, int column) const {
    return shared_address(bytes) + swizzled_offset(row, column);
  }
  HEEDFUL_DEVICE static uint32_t swizzled_offset(int row, int column) {
    return (column >> 6) * kPanelBytes + row * 128 + ((column >> 3 ^ row) & 7) * 16;
  }

  // An fp32 element, or a pair of them, where each takes two columns.
  template <class T>
  HEEDFUL_DEVICE const T& floats_at(int row, int element) const {
    const uint32_t within = address(row, 2 * element & ~7) - shared_address(bytes) + element % 4 * 4;
    return *reinterpret_cast<const T*>(bytes + within);
  }

  // For wgmma, from a row that is a multiple of 8. It serves as a K-major and as an MN-major operand.
  HEEDFUL_DEVICE uint32_t descriptor(int row = 0, int column = 0) const {
    return (shared_address(bytes) + offset(row, column)) / 16 + (kPanelBytes / 16 << 16);
  }
  HEEDFUL_DEVICE static constexpr uint32_t offset(int row, int column) {
    return column / 64 * kPanelBytes + row * 128 + column % 64 * 2;
  }

  HEEDFUL_DEVICE static Rows rows_of(const View& view, int64_t first, Range rows) {
    return Rows::at(first + rows.begin * view.row, view.row, rows.end - rows.begin, kRows);
  }

  // By one thread. The barrier must expect kBytes for a whole tile.
  HEEDFUL_DEVICE void load(const TensorMap& map, Rows rows, Mbarrier& barrier,
                           Eviction eviction = Eviction::kNormal, int first_column = 0, int to_row = 0) {
    HEEDFUL_UNROLL
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      tma_load(shared_address(bytes) + offset(to_row, column), map,
               {first_column + column, rows.box_row, rows.low, rows.high}, barrier, eviction);
    }
  }

  // By one thread, as part of a bulk group.
  HEEDFUL_DEVICE void store(const TensorMap& map, Rows rows) const {
    HEEDFUL_UNROLL
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      tma_store(map, {column, rows.box_row, rows.low, rows.high}, shared_address(bytes) + offset(0, column));
    }
  }

  HEEDFUL_DEVICE static void prefetch(const TensorMap& map, Rows rows, int first_column = 0) {
    HEEDFUL_UNROLL
    for (int column = 0; column < kColumns; column += kPanelColumns) {
      tma_prefetch(map, {first_column + column, rows.box_row, rows.low, rows.high});
    }
  }
};

// The rows are V's columns, and each element is two keys in fp8.
template <class Config>
using TransposedValueTile =
    Tile<transposed_value_rows(Config::kValueDim, Config::kSumsByProduct), Config::kKeyTile / 2>;

// Some whole panels of a tile, or columns within one, as an operand of multiply().
template <class T, int kColumnCount>
struct TileColumns {
  static constexpr int kRows = T::kRows;
  static constexpr int kColumns = kColumnCount;
  const T& tile;
  int first;

  HEEDFUL_DEVICE uint32_t descriptor(int row = 0) const { return tile.descriptor(row, first); }
  HEEDFUL_DEVICE static constexpr uint32_t offset(int row, int column) { return T::offset(row, column); }
};

template <int kCount, class T>
HEEDFUL_DEVICE TileColumns<T, kCount> columns_of(const T& tile, int first) {
  return {tile, first};
}

// Adds the 128-byte swizzle and the 1024 bytes between groups of 8 rows.
HEEDFUL_DEVICE uint64_t advanced(uint32_t descriptor, uint32_t bytes) {
  return uint64_t{0x40000040} << 32 | (descriptor + bytes / 16);
}

template <int kCount>
HEEDFUL_DEVICE void pin(float (&x)[kCount]) {
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; ++i) cuda::pin(x[i]);
}

template <int kSteps>
HEEDFUL_DEVICE void pin(uint32_t (&x)[kSteps][4]) {
  HEEDFUL_UNROLL
  for (int i = 0; i < 4 * kSteps; ++i) cuda::pin(x[i / 4][i % 4]);
}

// Elements [kBegin, kEnd) of a fragment, as one of its own.
template <int kBegin, int kEnd, int kCount>
HEEDFUL_DEVICE auto& part_of(float (&x)[kCount]) {
  static_assert(kBegin < kEnd && kEnd <= kCount);
  return *reinterpret_cast<float (*)[kEnd - kBegin]>(x + kBegin);
}

// Each product below is issued and committed as one group. Its registers are the caller's again after
// finish().

// d = a[first_row : +64] * transpose(b[b_row : +2 * kCount]), plus d if `accumulate`. Only `columns` count.
template <DType kType, int kCount, class A, class B>
HEEDFUL_DEVICE void multiply_rows(float (&d)[kCount], const A& a, int first_row, const B& b,
                                  bool accumulate = false, Range columns = {0, A::kColumns}, int b_row = 0) {
  static_assert(A::kColumns == B::kColumns);
  const uint32_t from_a = a.descriptor(first_row);
  const uint32_t from_b = b.descriptor(b_row);
  wgmma_fence();
  HEEDFUL_UNROLL
  for (int k = 0; k < A::kColumns; k += 16) {
    if (k < columns.begin || k >= columns.end) continue;
    wgmma<kType, false, false>(d, advanced(from_a, A::offset(0, k)), advanced(from_b, B::offset(0, k)),
                               accumulate || k > 0);
  }
  wgmma_commit();
}

// The same for a in registers.
template <DType kType, int kCount, int kSteps, class B>
HEEDFUL_DEVICE void multiply_rows(float (&d)[kCount], uint32_t (&a)[kSteps][4], const B& b, int b_row,
                                  bool accumulate) {
  const uint32_t from_b = b.descriptor(b_row);
  wgmma_fence();
  HEEDFUL_UNROLL
  for (int k = 0; k < 16 * kSteps; k += 16)
    wgmma<kType, false>(d, a[k / 16], advanced(from_b, B::offset(0, k)), accumulate || k > 0);
  wgmma_commit();
}

// d = a * b, plus d if `accumulate`. Only `rows` of b count.
template <DType kType, class B>
HEEDFUL_DEVICE void multiply(float (&d)[B::kColumns / 2], uint32_t (&a)[B::kRows / 16][4], const B& b,
                             bool accumulate = true, Range rows = {0, B::kRows}) {
  const uint32_t from_b = b.descriptor();
  if (rows.begin == 0) pin(d);
  HEEDFUL_UNROLL
  for (int i = 0; i < B::kRows / 4; ++i) {
    if (i >= rows.begin / 4 && i < rows.end / 4) cuda::pin(a[i / 4][i % 4]);
  }
  wgmma_fence();
  HEEDFUL_UNROLL
  for (int k = 0; k < B::kRows; k += 16) {
    if (k < rows.begin || k >= rows.end) continue;
    wgmma<kType, true>(d, a[k / 16], advanced(from_b, B::offset(k, 0)), accumulate || k > 0);
  }
  wgmma_commit();
}

// The same for a[first_row : +64] in shared memory.
template <DType kType, class A, class B>
HEEDFUL_DEVICE void multiply(float (&d)[B::kColumns / 2], const A& a, int first_row, const B& b,
                             bool accumulate, Range rows) {
  static_assert(A::kColumns == B::kRows);
  const uint32_t from_a = a.descriptor(first_row);
  const uint32_t from_b = b.descriptor();
  if (rows.begin == 0) pin(d);
  wgmma_fence();
  HEEDFUL_UNROLL
  for (int k = rows.begin; k < rows.end; k += 16) {
    wgmma<kType, false, true>(d, advanced(from_a, A::offset(0, k)), advanced(from_b, B::offset(k, 0)),
                              accumulate || k > 0);
  }
  wgmma_commit();
}

// d = transpose(a[:, a_column : +64]) * b[:, b_column : +2 * kCount].
template <DType kType, int kCount, class A, class B>
HEEDFUL_DEVICE void multiply_columns(float (&d)[kCount], const A& a, int a_column, const B& b, int b_column) {
  static_assert(A::kRows == B::kRows);
  const uint32_t from_a = a.descriptor(0, a_column);
  const uint32_t from_b = b.descriptor(0, b_column);
  wgmma_fence();
  HEEDFUL_UNROLL
  for (int k = 0; k < A::kRows; k += 16) {
    wgmma<kType, true, true>(d, advanced(from_a, A::offset(k, 0)), advanced(from_b, B::offset(k, 0)), k > 0);
  }
  wgmma_commit();
}

// Waits until only the latest kPending products run, and hands back the registers of the others.
template <int kPending, class... Registers>
HEEDFUL_DEVICE void finish(Registers&... registers) {
  wgmma_wait<kPending>();
  (pin(registers), ...);
}

// Writes `columns` of packed operands to the 16 rows of `tile` from `first_row`, and from `first_column`,
// which is a multiple of their width or of a panel's.
template <class T, int kSteps>
HEEDFUL_DEVICE void store_operands(T& tile, int first_row, const uint32_t (&operands)[kSteps][4],
                                   Range columns = {0, 16 * kSteps}, int first_column = 0) {
  // The swizzle makes the other addresses an exclusive or away, so that they need no register for long.
  const uint32_t first = tile.address(first_row + lane() % 16, first_column + lane() / 16 * 8);
  HEEDFUL_UNROLL
  for (int step = columns.begin / 16; step < columns.end / 16; ++step) {
    store_matrices((first ^ step % 4 * 32) + step / 4 * T::kPanelBytes, operands[step]);
  }
}

// The same for x * factors[half], rounded to kType.
template <DType kType, class T, int kCount>
HEEDFUL_DEVICE void store_scaled(T& tile, int first_row, int first_column, const float (&x)[kCount],
                                 const float (&factors)[2]) {
  uint32_t operands[kCount / 8][4];
  HEEDFUL_UNROLL
  for (int i = 0; i < kCount; i += 2) {
    operands[i / 8][i / 2 % 4] = pack<kType>(x[i] * factors[half_of(i)], x[i + 1] * factors[half_of(i)]);
  }
  store_operands(tile, first_row, operands, {0, 2 * kCount}, first_column);
}

}  // namespace heedful::cuda::hopper
