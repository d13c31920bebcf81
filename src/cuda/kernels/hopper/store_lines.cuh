// Writes a fragment to global memory in whole lines, through a kilobyte of shared memory. That takes a third
// of the instructions of store_rows.
#pragma once

#include "cuda/kernels/hopper/tile.cuh"

namespace heedful::cuda::hopper {

// A warp's own: 8 rows of one panel.
struct alignas(128) LineStaging {
  Words4 pieces[8][8];

  // Stores x, times `factor` if kScales, to the first `rows` rows and kColumns columns from element `first`.
  template <DType kType, int kColumns, bool kScales, int kCount>
  HEEDFUL_DEVICE void store(const View& view, int64_t first, int rows, const float (&x)[kCount],
                            float factor) {
    if constexpr (kType == DType::kFloat32) {
      store_rows<kType>(view, first, rows, kColumns, x, {kScales ? factor : 1, kScales ? factor : 1});
    } else {
      const int row = lane() / 8;
      const int piece = lane() % 8;
      Words4* to =
          reinterpret_cast<Words4*>(static_cast<uint16_t*>(view.data) + first + row * view.row) + piece;
      HEEDFUL_UNROLL
      for (int column = 0; column < kColumns; column += kPanelColumns) {
        Words4 lines[4];
        HEEDFUL_UNROLL
        for (int half = 0; half < 2; ++half) {
          sync_warp();
          stage<kType, kScales>(x, column / 2 + 2 * half, factor);
          sync_warp();
          lines[2 * half] = pieces[row][piece ^ row];
          lines[2 * half + 1] = pieces[row + 4][piece ^ (row + 4)];
        }
        HEEDFUL_UNROLL
        for (int n = 0; n < 4; ++n) {
          if (row + 4 * n < rows && column + 8 * piece < kColumns)
            to[n * (view.row >> 1) + column / 8] = lines[n];
        }
      }
    }
  }

 private:
  // The row of element `first`, from there.
  template <DType kType, bool kScales, int kCount>
  HEEDFUL_DEVICE void stage(const float (&x)[kCount], int first, float factor) {
    HEEDFUL_UNROLL
    for (int piece = 0; piece < 8; piece += 4) {
      uint32_t pairs[4] = {};
      HEEDFUL_UNROLL
      for (int n = 0; n < 4; ++n) {
        const int i = first + 4 * (piece + n);
        if (i < kCount)
          pairs[n] = kScales ? pack<kType>(x[i] * factor, x[i + 1] * factor) : pack<kType>(x[i], x[i + 1]);
      }
      if (first + 4 * piece < kCount)
        store_matrices(shared_address(&pieces[lane() % 8][(piece + lane() / 8) ^ lane() % 8]), pairs);
    }
  }
};

}  // namespace heedful::cuda::hopper
