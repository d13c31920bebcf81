#include <algorithm>
#include <numeric>

#include "primitives/device.h"

namespace heedful::cuda::primitives {
namespace {

constexpr const char* kCopies = "primitives/kernels/copies.cuh";

template <class T>
std::vector<T> counting(size_t count, T first) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

// A map of (column, row of the box, low and high part of an offset). The offset, in 16-byte units, picks the
// tile; starting its rows late makes the hardware fill the rest with zeros. It can be negative, so 2^64 bytes
// are added to it: addresses wrap, and coordinates do not.
class OffsetMaps : public DeviceTest {
 protected:
  static constexpr int kRows = 200;
  static constexpr int kColumns = 72;
  static constexpr int64_t kRowElements = 88;

  // Maps the tensor from `lead` bytes before it.
  void map(int box_rows, int64_t lead = 0) {
    on_device_ = upload(tensor_);
    const auto address = reinterpret_cast<uintptr_t>(on_device_);
    box_rows_ = box_rows;
    lead_ = lead;
    params_ = {};
    params_.map = launcher().tensor_map(
        {.base = reinterpret_cast<void*>(address - lead_),
         .rank = 4,
         .sizes = {kColumns, static_cast<uint64_t>(box_rows), 1 << 30, (1 << 30) + (1 << 20)},
         .stride_bytes = {2, 2 * kRowElements, 16, uint64_t{1} << 34},
         .box = {64, static_cast<uint32_t>(box_rows), 1, 1}});
    expected_.assign(kTileBytes / 2, 1);
  }

  // A box whose first `valid` rows come from the tensor, to this row of the tile.
  void add_box(int tile_row, int row, int column, int valid) {
    const int late = box_rows_ - valid;
    const int64_t offset = (lead_ + 2 * kRowElements * (row - late)) / 16;
    params_.boxes[params_.box_count++] = {128U * tile_row,
                                          {column, late, static_cast<int32_t>(offset & ((1 << 30) - 1)),
                                           static_cast<int32_t>(offset >> 30) + (1 << 30)}};
    params_.bytes += 128 * box_rows_;
    for (int r = 0; r < box_rows_; ++r) {
      for (int c = 0; c < 64; ++c) {
        const bool inside = r < valid && r + late >= 0 && column + c >= 0 && column + c < kColumns;
        expected_[tile_index(0, tile_row + r, c)] =
            inside ? tensor_.at((row + r) * kRowElements + column + c) : 0;
      }
    }
  }

  void check() {
    params_.out = upload(std::vector<uint32_t>(kTileBytes / 4));
    launcher().launch({kCopies, "primitives::LoadBoxes"}, {1, 32, kTileBytes + 8}, params_);
    EXPECT_EQ(download<uint16_t>(params_.out, expected_.size()), expected_) << box_rows_ << " rows a box";
  }

  // The other way: the boxes, negated, must change just the elements that loading them would read.
  void check_stores() {
    std::vector<uint16_t> tile = expected_;
    std::vector<uint16_t> tensor = tensor_;
    for (uint16_t& element : tile) {
      if (element >= 2) tensor.at(element - 2) = static_cast<uint16_t>(~element);
      element = static_cast<uint16_t>(~element);
    }
    params_.out = reinterpret_cast<uint32_t*>(upload(tile));
    launcher().launch({kCopies, "primitives::StoreBoxes"}, {1, 32, kTileBytes + 8}, params_);
    EXPECT_EQ(download<uint16_t>(on_device_, tensor.size()), tensor);
  }

 private:
  BoxParams params_{};
  uint16_t* on_device_ = nullptr;
  std::vector<uint16_t> tensor_ = counting<uint16_t>(kRows * kRowElements, 2);
  std::vector<uint16_t> expected_;
  int box_rows_ = 0;
  int64_t lead_ = 0;
};

TEST_F(OffsetMaps, WholeTile) {
  map(128);
  add_box(0, 37, 0, 128);
  check();
}

TEST_F(OffsetMaps, RaggedTilesEndInZeros) {
  for (const int valid : {0, 1, 7, 63}) {
    map(64);
    add_box(0, 0, 0, valid);
    add_box(64, kRows - valid, 0, valid);
    check();
  }
}

TEST_F(OffsetMaps, ZerosOutsideTheColumnsAndBeforeTheRows) {
  map(32);
  add_box(0, 5, 64, 32);
  add_box(32, 5, -16, 32);
  add_box(64, 5, 128, 32);
  add_box(96, -3, 0, 35);
  check();
}

TEST_F(OffsetMaps, OffsetsAcrossTheHighPart) {
  map(64, (int64_t{3} << 34) - 2 * kRowElements * 100);
  add_box(0, 3, 0, 64);
  add_box(64, 150, 0, 50);
  check();
}

TEST_F(OffsetMaps, StoresLeaveOutWhatLoadsFillWithZeros) {
  map(32);
  add_box(0, 0, 0, 5);
  add_box(32, 40, 64, 32);
  add_box(64, 100, 0, 0);
  add_box(96, kRows - 31, 0, 31);
  check_stores();
}

TEST_F(OffsetMaps, BoxesOfFewRowsFollowTheTilesSwizzle) {
  for (const int rows : {1, 2, 4, 8, 16}) {
    map(rows);
    for (int box = 1; box < 8; ++box) add_box(box * rows, box * 53 % 180, 0, box == 7 ? rows / 2 : rows);
    check();
  }
}

using Copies = DeviceTest;

TEST_F(Copies, BulkStoreAndAdditionsInTicketOrder) {
  constexpr int kBlocks = 20;
  const std::vector<float> chunks = counting<float>(size_t{kBlocks} * kChunkWords, 0);
  std::vector<float> sums(kChunkWords);
  for (size_t i = 0; i < chunks.size(); ++i) sums[i % kChunkWords] += chunks[i];
  for (int repeat = 0; repeat < 8; ++repeat) {
    const ChainParams params{upload(chunks), upload(counting<float>(kChunkWords, 9)),
                             upload(counting(2, 5U))};
    launcher().zero(params.counters, 8);
    launcher().launch({kCopies, "primitives::Chain"}, {kBlocks, 1, 2048, true}, params);
    EXPECT_EQ(download<float>(params.sums, kChunkWords), sums);
  }
}

TEST_F(Copies, RingOfMbarriersWithTurnsOnNamedBarriers) {
  const std::vector<uint32_t> chunks = counting(size_t{kRingRounds} * kChunkWords, 1U);
  std::vector<uint32_t> folded(128);
  for (size_t i = 0; i < chunks.size(); ++i) folded[i % 128] = 3 * folded[i % 128] + chunks[i];
  for (int repeat = 0; repeat < 8; ++repeat) {
    EXPECT_EQ(apply({kCopies, "primitives::Ring"}, {1, 384, 4096}, chunks, std::vector<uint32_t>(128)),
              folded);
  }
}

TEST_F(Copies, CopyAsyncFillsWithZeros) {
  const std::vector<uint8_t> bytes = counting<uint8_t>(640, 1);
  std::vector<uint8_t> expected(bytes.size());
  for (size_t lane = 0; lane < 32; ++lane) {
    std::copy_n(&bytes[16 * lane], lane % 17, &expected[16 * lane]);
    std::copy_n(&bytes[512 + 4 * lane], lane % 5, &expected[512 + 4 * lane]);
  }
  EXPECT_EQ(apply({kCopies, "primitives::CopyAsync"}, {1, 32, 648}, bytes, bytes), expected);
}

}  // namespace
}  // namespace heedful::cuda::primitives
