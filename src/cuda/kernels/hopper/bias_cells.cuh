// Before and after a backward kernel that gives dS out: a block for each cell of the bias clears its sums, or
// makes its gradient from what that kernel left.
#pragma once

#include "cuda/kernels/hopper/params.h"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::hopper {

struct BiasCell {
  BiasPlace at;
  int32_t first_query, first_key;
  bool may_be_seen;

  HEEDFUL_DEVICE BiasCell(const BiasCellParams& params, uint32_t index)
      : at(params.cells.locate(index)),
        first_query(at.query_tile * kBiasCellQueries),
        first_key(at.key_tile * kBiasCellKeys) {
    const Range seen = params.widest.keys_seen_by({first_query, first_query + kBiasCellQueries});
    may_be_seen = lesser(seen.end, first_key + kBiasCellKeys) > greater(seen.begin, first_key);
  }

  // The thread's first four, as the backward kernel's consumer of the same number has them.
  HEEDFUL_DEVICE Floats4* sums(const View& all) const {
    return reinterpret_cast<Floats4*>(all.at<float>(at.batch(), at.head, at.query_tile, at.key_tile)) +
           thread_index();
  }
};

constexpr int kCellFloatsOfThread = kBiasCellFloats / kSumThreads;

template <class Config>
struct ClearBiasSums {
  using Params = BiasCellParams;
  static constexpr int kThreads = kSumThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    // Backwards, so that what is added to first is still in L2.
    const BiasCell cell(params, block_count() - 1 - block_index());
    if (!cell.may_be_seen) return;
    HEEDFUL_UNROLL
    for (int n = 0; n < kCellFloatsOfThread / 4; ++n) cell.sums(params.from)[n * kThreads] = {};
  }
};

template <class Config>
struct FinishBiasGradient {
  using Params = BiasCellParams;
  static constexpr int kThreads = kSumThreads;
  static constexpr int kBlocksPerMultiprocessor = 4;
  static constexpr int kRowPieces = kBiasCellKeys / kPiece;
  static constexpr int kPieces = kCellFloatsOfThread / kPiece;

  struct alignas(16) Shared {
    float rows[kBiasCellQueries][kBiasCellPitch];
  };

  static HEEDFUL_DEVICE int row_of(int piece) { return (piece * kThreads + thread_index()) / kRowPieces; }
  static HEEDFUL_DEVICE int piece_column() { return thread_index() % kRowPieces * kPiece; }

  static HEEDFUL_DEVICE void read_sums(const Params& params, const BiasCell& cell, Shared& shared) {
    Floats4 sums[kCellFloatsOfThread / 4] = {};
    HEEDFUL_UNROLL
    for (int n = 0; n < kCellFloatsOfThread / 4; ++n) {
      if (cell.may_be_seen) sums[n] = cell.sums(params.from)[n * kThreads];
    }
    HEEDFUL_UNROLL
    for (int i = 0; i < kCellFloatsOfThread; ++i) {
      shared.rows[lane_column() + column_of(i)][thread_index() / 32 * kWarpRows + lane_row(half_of(i))] =
          sums[i / 4].value[i % 4];
    }
  }

  static HEEDFUL_DEVICE bool was_stored(const Params& params, const BiasCell& cell) {
    if (params.stored == nullptr) return true;
    const BiasPlace& at = cell.at;
    const int64_t line = (int64_t{at.outer} * params.cells.inner + at.inner) * params.cells.head + at.head;
    return params.stored[stored_tile(line, params.widest.q_length, params.widest.kv_length,
                                     cell.first_query & -params.query_tile, at.key_tile)] != 0;
  }

  // Or zeros. Rows of the workspace are whole pieces.
  static HEEDFUL_DEVICE void read_stored(const Params& params, const BiasCell& cell, bool stored,
                                         Shared& shared) {
    const View& from = params.from;
    const int32_t key = cell.first_key + piece_column();
    HEEDFUL_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const int32_t query = lesser(cell.first_query + row_of(piece), params.widest.q_length - 1);
      Words4 pairs{};
      if (stored && key < params.widest.kv_length)
        pairs =
            *reinterpret_cast<const Words4*>(from.at<uint16_t>(cell.at.batch(), cell.at.head, query) + key);
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i)
        shared.rows[row_of(piece)][piece_column() + i] = unpack_as(from.dtype, pairs.word[i / 2], i % 2);
    }
  }

  static HEEDFUL_DEVICE void write(const Params& params, const BiasCell& cell, const Shared& shared) {
    const View& to = params.d_bias.view;
    const int64_t first = to.offset(cell.at.batch(), cell.at.head, cell.first_query, cell.first_key);
    const int rows = lesser(params.widest.q_length - cell.first_query, kBiasCellQueries);
    const int columns = params.widest.kv_length - cell.first_key;
    if (!params.d_bias.aligned) {
      const int column = thread_index() % kBiasCellKeys;
      for (int row = thread_index() / kBiasCellKeys; row < rows && column < columns;
           row += kThreads / kBiasCellKeys)
        store_element(to, first + row * to.row + column * to.column, shared.rows[row][column]);
      return;
    }
    HEEDFUL_UNROLL
    for (int piece = 0; piece < kPieces; ++piece) {
      const int row = row_of(piece);
      const auto* from = reinterpret_cast<const Floats4*>(&shared.rows[row][piece_column()]);
      const Floats4 halves[2] = {from[0], from[1]};
      float x[kPiece];
      HEEDFUL_UNROLL
      for (int i = 0; i < kPiece; ++i) x[i] = halves[i / 4].value[i % 4];
      if (row < rows)
        store_piece(params.d_bias, first + row * to.row + piece_column(), columns - piece_column(), x);
    }
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    auto& shared = shared_memory<Shared>();
    // Backwards, since what came last is still in L2.
    const BiasCell cell(params, block_count() - 1 - block_index());
    wait_for_previous_kernel();
    if constexpr (Config::kBiasGradient == kBiasGradientAdded) {
      read_sums(params, cell, shared);
    } else {
      const bool stored = was_stored(params, cell);
      if (Config::kInPlace && stored) return;
      read_stored(params, cell, stored, shared);
    }
    sync_block();
    write(params, cell, shared);
  }
};

}  // namespace heedful::cuda::hopper
