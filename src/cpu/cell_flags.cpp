#include "cpu/cell_flags.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <span>

namespace heedful::cpu {
namespace {

// A cell has the flag of each of its entries.
constexpr uint8_t kOpen = 1;    // true, or a bias of 0
constexpr uint8_t kClosed = 2;  // false, or a bias of -inf
constexpr uint8_t kFaint = 4;
constexpr uint8_t kMixed = kOpen | kClosed | kFaint;  // any other bias
// A cell of a dense mask also has a bit for each quarter of its keys, which is clear if all of them are
// hidden. Any other has all four set.
constexpr int kQuarters = 4;
constexpr uint8_t kFirstQuarter = 16;
constexpr uint8_t kAllQuarters = 0xf0;
constexpr int kQuarterKeys = kCellKeys / kQuarters;

constexpr int kLeastFaintExponent = 13;  // so that -10,000, which older models use, counts
constexpr uint64_t kEachByte = 0x0101010101010101;
constexpr int kWordCells = sizeof kEachByte;

template <class T>
T read_unaligned(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// Eight bools at a time.
uint8_t mask_flags(const uint8_t* entries, int64_t stride, int64_t count) {
  uint64_t some_true = 0;
  uint64_t some_false = 0;
  int64_t i = 0;
  for (; stride == 1 && i + kWordCells <= count; i += kWordCells) {
    const auto bytes = read_unaligned<uint64_t>(entries + i);
    some_true |= bytes;
    some_false |= (bytes - kEachByte) & ~bytes & kEachByte << 7;
  }
  for (; i < count; ++i) (entries[i * stride] != 0 ? some_true : some_false) = 1;
  return (some_true != 0 ? kOpen : 0) | (some_false != 0 ? kClosed : 0);
}

// The flags of a cell, from the union and the least of each key's entries.
uint8_t dense_flags(const uint8_t* any, const uint8_t* least) {
  uint8_t seen = 0;
  for (int quarter = 0; quarter < kQuarters; ++quarter)
    seen |=
        read_unaligned<uint64_t>(any + quarter * kQuarterKeys) != 0 ? kOpen | kFirstQuarter << quarter : 0;
  return seen | (mask_flags(least, 1, kCellKeys) & kClosed);
}

// For whole cells of a mask whose keys are adjacent. Four rows at a time are read in order, with vectors.
void summarise_dense_mask(const uint8_t* entries, int64_t stride, int64_t rows, std::span<uint8_t> flags) {
  using Bytes [[gnu::vector_size(16)]] = uint8_t;
  constexpr size_t kCellsAtOnce = 128;
  constexpr int kRowsAtOnce = 4;
  for (; !flags.empty(); entries += kCellsAtOnce * kCellKeys) {
    const size_t cells = lesser(flags.size(), kCellsAtOnce);
    uint8_t any[kCellsAtOnce * kCellKeys], least[kCellsAtOnce * kCellKeys];
    std::memset(any, 0, cells * kCellKeys);
    std::memset(least, 1, cells * kCellKeys);
    const auto flags_of = [&](size_t cell) {
      return dense_flags(any + cell * kCellKeys, least + cell * kCellKeys);
    };
    size_t settled = 0;  // no later row can change these first cells
    for (int64_t first = 0; first < rows && settled < cells; first += kRowsAtOnce) {
      const auto row = [&](int r) { return entries + lesser(first + r, rows - 1) * stride; };
      for (size_t key = settled * kCellKeys; key < cells * kCellKeys; key += sizeof(Bytes)) {
        auto some = read_unaligned<Bytes>(any + key);
        auto all = read_unaligned<Bytes>(least + key);
        for (int r = 0; r < kRowsAtOnce; ++r) {
          // The processor's own prefetches end with each page.
          if (key % kCacheLine == 0) __builtin_prefetch(row(r) + kRowsAtOnce * stride + key);
          const auto bytes = read_unaligned<Bytes>(row(r) + key);
          some |= bytes;
          all = all < bytes ? all : bytes;
        }
        std::memcpy(any + key, &some, sizeof some);
        std::memcpy(least + key, &all, sizeof all);
      }
      while (settled < cells && flags_of(settled) == (kAllQuarters | kOpen | kClosed)) ++settled;
    }
    for (size_t cell = 0; cell < cells; ++cell) flags[cell] = flags_of(cell);
    flags = flags.subspan(cells);
  }
}

// Judges a bias by its bits, of which negative numbers have the more the lower they are.
template <class Bits>
class BiasReader {
 public:
  explicit BiasReader(DType dtype)
      : digits_(sizeof(Bits) == 8 ? 52 : (sizeof(Bits) == 4 ? 23 : (dtype == DType::kFloat16 ? 10 : 7))),
        exponent_bias_((kSign >> digits_) / 2 - 1),
        minus_infinity_(static_cast<Bits>(~uint64_t{0} << digits_)),
        first_faint_(kSign | static_cast<Bits>(exponent_bias_ + kLeastFaintExponent) << digits_) {}

  uint8_t flags_of(const Bits* entries, int64_t stride, int64_t count) {
    uint8_t flags = flags_of(entries[0]);
    if (flags == kMixed ||
        (stride == 1 && std::memcmp(entries, entries + 1, (count - 1) * sizeof(Bits)) == 0))
      return flags;
    for (int64_t i = 1; i < count; ++i) flags |= flags_of(entries[i * stride]);
    return flags;
  }

  // The least among the faint numbers so far.
  int faint_exponent() const {
    return static_cast<int>((highest_faint_ ^ kSign) >> digits_) - exponent_bias_;
  }

 private:
  static constexpr Bits kSign = Bits{1} << (8 * sizeof(Bits) - 1);

  uint8_t flags_of(Bits bits) {
    if ((bits | kSign) == kSign) return kOpen;
    if (bits == minus_infinity_) return kClosed;
    if (bits < first_faint_ || bits > minus_infinity_) return kMixed;
    highest_faint_ = lesser(highest_faint_, bits);
    return kFaint;
  }

  int digits_;
  int exponent_bias_;
  Bits minus_infinity_;
  Bits first_faint_;
  Bits highest_faint_ = minus_infinity_;
};

// An open entry beside any other: the cell must be read, whatever else it holds.
bool is_settled(uint8_t flags) { return (flags & kOpen) != 0 && flags != kOpen; }

}  // namespace

// The rows of cells that a strip lies in.
class CellFlags::StripRows {
 public:
  StripRows(const CellFlags& owner, BatchIndex batch, const Strip& strip) {
    const int64_t first = strip.queries.begin / owner.rows_.span;
    const int64_t last = (strip.queries.end - 1) / owner.rows_.span;
    const bool heads_differ = owner.view_.head != 0 && owner.view_.heads_per_slice == 1;
    for (int h = 0; h < (heads_differ ? strip.heads : 1); ++h) {
      for (int64_t row = first; row <= last; ++row)
        rows_[count_++] = owner.flags_.at<const uint8_t>(batch, owner.view_.slice(strip.head + h), row);
    }
  }

  // The union of their flags, for sizeof(T) cells.
  template <class T = uint8_t>
  T at(int64_t cell) const {
    T flags = 0;
    for (int row = 0; row < count_; ++row) flags |= read_unaligned<T>(rows_[row] + cell);
    return flags;
  }

 private:
  const uint8_t* rows_[kStrip];
  int count_ = 0;
};

CellFlags::Axis::Axis(int64_t stride, int32_t positions, int32_t block, int cell_positions) {
  if (stride == 0) return;
  entries = ceil_div(positions, block);
  per_cell = greater(1, cell_positions / block);
  span = per_cell * block;
  cells = ceil_div(entries, per_cell);
}

CellFlags::CellFlags(const Problem& problem, const View& view, int32_t block_rows, int32_t block_keys,
                     Call& call)
    : view_(view),
      rows_(view.row, problem.queries.longest, block_rows, kStrip),
      keys_(view.column, problem.keys.longest, block_keys, kCellKeys),
      extent_(own_extent(problem, view, rows_.cells)) {
  if (view.given() && !problem.kv_indices.given())
    flags_ = take_view<uint8_t>(call, DType::kBool, extent_, keys_.cells);
}

void CellFlags::summarise(const Team& team) {
  constexpr int kCellsPerRun = 1024;
  if (!flags_.given()) return;
  const auto summarise_cells = [&](BatchIndex batch, int64_t slice, int64_t cell_row) {
    uint8_t* const flags = flags_.at<uint8_t>(batch, slice, cell_row);
    std::memset(flags, 0, keys_.cells);
    const int64_t begin = cell_row * rows_.per_cell;
    const int64_t end = lesser(begin + rows_.per_cell, rows_.entries);
    const bool is_dense_mask = size_of(view_.dtype) == 1 && view_.column == 1 && keys_.per_cell == kCellKeys;
    const int64_t dense_cells = is_dense_mask ? keys_.entries / kCellKeys : 0;
    summarise_dense_mask(view_.at<const uint8_t>(batch, slice, begin), view_.row, end - begin,
                         {flags, flags + dense_cells});
    const std::span rest(flags + dense_cells, flags + keys_.cells);
    for (int64_t row = begin; row < end && !std::ranges::all_of(rest, is_settled); ++row) {
      switch (size_of(view_.dtype)) {
        case 1:
          summarise_mask(batch, slice, row, dense_cells, flags);
          break;
        case 2:
          summarise_bias<uint16_t>(batch, slice, row, flags);
          break;
        case 4:
          summarise_bias<uint32_t>(batch, slice, row, flags);
          break;
        default:
          summarise_bias<uint64_t>(batch, slice, row, flags);
      }
    }
    for (uint8_t& cell : rest) cell |= kAllQuarters;
    uint8_t gaps = 0;
    bool any_open = false;
    for (const uint8_t cell : std::span(flags, keys_.cells)) {
      gaps |= (cell & kOpen) == 0 ? cell & kMixed : 0;
      any_open |= (cell & kMixed) == kOpen;
    }
    if ((gaps & ~gaps_) != 0) gaps_ |= gaps;
    if (any_open && !any_open_) any_open_ = true;
  };
  team.for_each_run(extent_, ceil_div<int64_t>(kCellsPerRun, keys_.cells),
                    [&](int, BatchIndex batch, int64_t slice, Range rows) {
                      for (int32_t row = rows.begin; row < rows.end; ++row)
                        summarise_cells(batch, slice, row);
                    });
}

void CellFlags::summarise_mask(BatchIndex batch, int64_t slice, int64_t row, int64_t cell,
                               uint8_t* flags) const {
  const Axis keys = keys_;
  const int64_t stride = view_.column;
  const uint8_t* const entries = view_.at<const uint8_t>(batch, slice, row);
  // A constant size lets the compiler use vectors.
  if (stride == 1 && keys.per_cell == 1) {
    for (; cell < keys.cells; ++cell) flags[cell] |= entries[cell] != 0 ? kOpen : kClosed;
  }
  for (; cell < keys.cells; ++cell) {
    const int64_t first = cell * keys.per_cell;
    flags[cell] |= mask_flags(entries + first * stride, stride, lesser(keys.per_cell, keys.entries - first));
  }
}

template <class Bits>
void CellFlags::summarise_bias(BatchIndex batch, int64_t slice, int64_t row, uint8_t* flags) {
  const Axis keys = keys_;
  const int64_t stride = view_.column;
  const Bits* const entries = view_.at<const Bits>(batch, slice, row);
  BiasReader<Bits> reader(view_.dtype);
  for (int64_t cell = 0, first = 0; cell < keys.cells; ++cell, first += keys.per_cell) {
    if (is_settled(flags[cell])) continue;
    flags[cell] |=
        reader.flags_of(entries + first * stride, stride, lesser(keys.per_cell, keys.entries - first));
  }
  move_to<std::less<>>(faint_exponent_, reader.faint_exponent());
}

double CellFlags::faint_depth() const { return (gaps_ & kFaint) != 0 ? std::ldexp(1.0, faint_exponent_) : 0; }

Range CellFlags::first_run(BatchIndex batch, const Strip& strip, Range keys, Faint faint) const {
  // Another option may cut the run short, and then the rest would be looked at again.
  constexpr int64_t kMostCells = 32;
  const uint8_t kept = faint == Faint::kKept ? kOpen | kFaint : kOpen;
  if (keys.empty() || !has_gaps()) return keys;
  const StripRows rows(*this, batch, strip);
  const int64_t last = (keys.end - 1) / keys_.span;
  int64_t first = keys.begin / keys_.span;
  while (first + kWordCells <= last && (rows.at<uint64_t>(first) & kept * kEachByte) == 0)
    first += kWordCells;
  while (first <= last && (rows.at(first) & kept) == 0) ++first;
  int64_t end = first;
  while (end <= last && end < first + kMostCells && (rows.at(end) & kept) != 0) ++end;
  if (end == first) return {};
  const int64_t begin =
      first * keys_.span + std::countr_zero<uint8_t>(rows.at(first) / kFirstQuarter) * kQuarterKeys;
  const int64_t stop = end * keys_.span - std::countl_zero(rows.at(end - 1)) * kQuarterKeys;
  const Range run = run_in(keys, begin, stop - begin);
  // Only hidden quarters of the run may lie among the keys.
  return run.empty() ? first_run(batch, strip, run_in(keys, end * keys_.span, INT32_MAX), faint) : run;
}

bool CellFlags::is_open(BatchIndex batch, const Strip& strip, Range keys) const {
  if (!flags_.given()) return !view_.given();
  if (!any_open_) return false;
  const StripRows rows(*this, batch, strip);
  for (int64_t cell = keys.begin / keys_.span; cell * keys_.span < keys.end; ++cell) {
    if ((rows.at(cell) & kMixed) != kOpen) return false;
  }
  return true;
}

}  // namespace heedful::cpu
