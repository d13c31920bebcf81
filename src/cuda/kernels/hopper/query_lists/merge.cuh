// Combines what a chunk's pairs left, in the order of each list: out by the weights of the softmax, or dQ by
// a sum. A thread takes 16 bytes of each pair of one bundle. Padding has no pairs, and so gets its zeros
// here.
#pragma once

#include "cuda/kernels/hopper/query_lists/sort.cuh"
#include "cuda/kernels/scores/softmax.cuh"
#include "cuda/kernels/support/elements.cuh"

namespace heedful::cuda::hopper::query_lists {

template <class Config>
struct Merge {
  using Params = MergeParams;
  static constexpr int kThreads = kMergeThreads;
  static constexpr int kBlocksPerMultiprocessor = 3;
  static constexpr int kInFlight = 8;
  static constexpr int kBundleRows = Config::kBundleRows;
  static constexpr int kPairThreads = ceil_div(Config::kColumns, kWordColumns) * kBundleRows * 4;

  static HEEDFUL_DEVICE PartialTotals add_pairs(const Params& params, int32_t bundle, int place,
                                                float (&x)[kPiece]) {
    const auto pairs = static_cast<int32_t>(params.numbering.pairs.value());
    const int32_t* ranks = params.ranks + bundle * pairs;
    const int64_t first_pair = bundle * pairs - params.partial.first_pair;
    const Words4* words =
        static_cast<const Words4*>(params.partial.words) + first_pair * kPairThreads + place;
    const int64_t first_totals = first_pair * kBundleRows + place / 4 % kBundleRows;
    PartialTotals all{-infinity(), 0};
    HEEDFUL_NO_UNROLL
    for (int32_t first = 0; first < pairs; first += kInFlight) {
      bool there[kInFlight];
      HEEDFUL_UNROLL
      for (int n = 0; n < kInFlight; ++n)
        there[n] = (ranks[lesser(first + n, pairs - 1)] >= 0) & (first + n < pairs);
      Words4 parts[kInFlight] = {};
      PartialTotals totals[kInFlight];
      HEEDFUL_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        totals[n] = {-infinity(), 0};
        if (!there[n]) continue;
        parts[n] = words[int64_t{first + n} * kPairThreads];
        if constexpr (Config::kWeighs)
          totals[n] = params.partial.totals[first_totals + (first + n) * kBundleRows];
      }

      float offset = 0;
      if constexpr (Config::kWeighs) {
        float top = all.running_max;
        HEEDFUL_UNROLL
        for (const PartialTotals& of_pair : totals) top = maximum(top, of_pair.running_max);
        offset = top == -infinity() ? 0 : top;
        const float earlier = fast_exp(all.running_max - offset);
        all = {top, all.sum * earlier};
        HEEDFUL_UNROLL
        for (float& sum : x) sum *= earlier;
      }
      HEEDFUL_UNROLL
      for (int n = 0; n < kInFlight; ++n) {
        const float weight = Config::kWeighs ? totals[n].sum * fast_exp(totals[n].running_max - offset) : 1;
        all.sum += weight;
        HEEDFUL_UNROLL
        for (int i = 0; i < kPiece; ++i)
          x[i] = multiply_add(unpack<Config::kType>(parts[n].word[i / 2], i % 2), weight, x[i]);
      }
    }
    return all;
  }

  // From pairs of columns that lie 8 apart to 8 adjacent ones, among a row's four lanes.
  static HEEDFUL_DEVICE void transpose(float (&x)[kPiece]) {
    HEEDFUL_UNROLL
    for (int n = 0; n < 2; ++n) {
      uint32_t w[4] = {bits_of(x[n]), bits_of(x[2 + n]), bits_of(x[4 + n]), bits_of(x[6 + n])};
      trade(w[0], w[1], 1);
      trade(w[2], w[3], 1);
      trade(w[0], w[2], 2);
      trade(w[1], w[3], 2);
      HEEDFUL_UNROLL
      for (int i = 0; i < 4; ++i) x[2 * i + n] = float_from_bits(w[i]);
    }
  }

  static HEEDFUL_DEVICE float sink_of(const Problem& problem, const Bundle& bundle, int32_t head) {
    if (!problem.sinks.given()) return -infinity();
    const Sequence sequence = sequence_around(problem, bundle);
    return has_query(sequence, bundle)
               ? load_element(problem.sinks, problem.sinks.offset(sequence.batch, head))
               : -infinity();
  }

  static HEEDFUL_DEVICE void run(const Params& params) {
    wait_for_previous_kernel();
    let_next_kernel_start();
    const int64_t thread = int64_t{block_index()} * kThreads + thread_index();
    const auto place = static_cast<int>(thread % kPairThreads);
    const auto index = static_cast<int32_t>(params.bundles.begin + thread / kPairThreads);
    const int row = place / 4 % kBundleRows;
    const bool exists = index < params.bundles.end && row < params.numbering.heads;
    float x[kPiece] = {};
    PartialTotals totals{};
    if (exists) totals = add_pairs(params, index, place, x);
    transpose(x);
    const int column = place / (4 * kBundleRows) * kWordColumns + place % 4 * kPiece;
    if (!exists || column >= Config::kColumns) return;

    const Bundle bundle = params.numbering.bundle(index);
    const int32_t head = bundle.head + row;
    if constexpr (Config::kWeighs) {
      const Softmax::Row total =
          Softmax::finish(totals.running_max, totals.sum, sink_of(params.problem, bundle, head));
      HEEDFUL_UNROLL
      for (float& sum : x) sum *= total.factor;
      const auto write = [&](const View& view, float value) {
        if (column == 0 && view.given()) *view.at<float>(bundle.line, head, bundle.row) = value;
      };
      write(params.results.lse, total.lse.lse);
      write(params.results.lse_residual, total.lse.residual);
      write(params.results.max_logits, totals.running_max);
    }
    store_piece(params.to, params.to.view.offset(bundle.line, head, bundle.row, column), kPiece, x);
  }
};

}  // namespace heedful::cuda::hopper::query_lists
