// The score pipeline's Place for a fragment whose rows each have a head and a query of their own, and whose
// columns may be any keys.
#pragma once

#include "cuda/kernels/decode/key_stream.cuh"
#include "cuda/kernels/scores/dropout.cuh"
#include "cuda/kernels/scores/modifiers.cuh"

namespace heedful::cuda::decoding {

// It reads at clamped positions instead of branching, so that its loads overlap.
template <class Config>
class GroupPlace {
 public:
  static constexpr bool kKeyRows = false;
  static constexpr bool kPacksHeads = true;

  const Problem& problem;
  const Sequence& sequence;
  uint32_t first_position = 0;
  DropoutStream draws[2];

  HEEDFUL_DEVICE GroupPlace(const Params& p, const TilePart& part, int warp_row)
      : problem(p.problem), sequence(part.sequence), p_(p), part_(part) {
    HEEDFUL_UNROLL
    for (int half = 0; half < 2; ++half) {
      const Row row = rows_[half] = row_of(p, part.rows, part.head_set, warp_row + lane_row(half));
      if (row.exists) seen_[half] = sequence.keys_seen_by({row.query, row.query + 1});
      if constexpr (Config::kMask) {
        masks_[half] = problem.mask.at<uint8_t>(sequence.batch, problem.mask.slice(row.head),
                                                row.query / problem.mask_block_rows);
      }
      if constexpr (Config::kSegments) {
        segments_[half] = row.exists ? segment(problem.queries, sequence.q_first_row + row.query) : -1;
        if (segments_[half] < 0) seen_[half] = {};
      }
      if constexpr (Config::kDropout) draws[half] = dropout_stream(problem.dropout, sequence.batch, row.head);
    }
  }

  HEEDFUL_DEVICE const Row& own(int half) const { return rows_[half]; }

  HEEDFUL_DEVICE int64_t head_of(int half) const { return rows_[half].head; }
  HEEDFUL_DEVICE int32_t row_at(int half) const { return rows_[half].query; }
  HEEDFUL_DEVICE int32_t column_at(int i) const {
    return static_cast<int32_t>(lesser<uint32_t>(key_or_unseen(i), sequence.kv_length - 1));
  }
  HEEDFUL_DEVICE int32_t raw_row(int half) const { return row_at(half); }
  HEEDFUL_DEVICE int32_t raw_column(int i) const { return column_at(i) & 0x7fffffff; }
  HEEDFUL_DEVICE float real_column(int i) const { return static_cast<float>(column_at(i)); }
  HEEDFUL_DEVICE float distance(int i) const {
    return static_cast<float>(row_at(half_of(i)) + sequence.diagonal - column_at(i));
  }

  // From products to scores, with -inf where a row does not see the key.
  template <int kCount>
  HEEDFUL_DEVICE void modify_and_mask(float (&scores)[kCount],
                                      Derivatives<Config, kCount>& derivatives) const {
    modify(scores, derivatives, *this, p_.constants);
    HEEDFUL_UNROLL
    for (int i = 0; i < kCount; ++i) scores[i] = is_visible(i) ? scores[i] : -infinity();
  }

 private:
  HEEDFUL_DEVICE uint32_t key_or_unseen(int i) const {
    return key_at<Config>(p_, part_, first_position + lane_column() + column_of(i));
  }

  HEEDFUL_DEVICE bool is_visible(int i) const {
    const int half = half_of(i);
    bool visible = key_or_unseen(i) - seen_[half].begin < static_cast<uint32_t>(seen_[half].size());
    if constexpr (Config::kMask) {
      int32_t block = column_at(i);
      p_.mask_block_keys.peel(block);
      visible &= masks_[half][block * problem.mask.column] != 0;
    }
    if constexpr (Config::kSegments) {
      visible &= segment(problem.keys, sequence.kv_first_row + column_at(i)) == segments_[half];
    }
    if constexpr (Config::kMaskMod) {
      using MaskMod = typename Config::MaskMod;
      if constexpr (MaskMod::kPatch > 0) {
        visible &= sees_patch<MaskMod>(problem.captured, Patch<GroupPlace, 1>(*this, i)) != 0;
      } else {
        visible &= sees<MaskMod>(problem.captured, indices_of(*this, i));
      }
    }
    return visible;
  }

  HEEDFUL_DEVICE int64_t segment(const Side& side, int32_t row) const {
    return side.segments.integer(side.segments.offset(sequence.batch, 0, row));
  }

  const Params& p_;
  const TilePart& part_;
  Row rows_[2];
  Range seen_[2];
  const uint8_t* masks_[2] = {};
  int64_t segments_[2] = {};
};

}  // namespace heedful::cuda::decoding
