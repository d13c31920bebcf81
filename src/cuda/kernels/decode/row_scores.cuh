// The score options for fragments whose rows each have a head and a position of their own.
#pragma once

#include "core/dropout.h"
#include "cuda/kernels/decode/rows.cuh"
#include "cuda/kernels/scores/modifiers.cuh"

namespace heedful::cuda::decoding {

// One of a thread's two rows.
template <class Config>
class RowScores {
 public:
  HEEDFUL_DEVICE RowScores(const Params& p, const Sequence& s, Row row)
      : p_(p), s_(s), row_(row), seen_(s.keys_seen_by({row.query, row.query + 1})) {
    if (seen_.empty()) return;
    const Problem& problem = p.problem;
    if constexpr (Config::kAlibi) slope_ = *problem.alibi.at<float>(s.batch, row.head);
    if constexpr (Config::kSegments) {
      segment_ = segment(problem.queries, s.q_first_row + row.query);
      if (segment_ < 0) seen_ = {};
    }
    if constexpr (Config::kDropout) {
      const DropoutStream stream = dropout_stream(problem.dropout, s.batch, row.head);
      query_word_ = stream.queries.word(static_cast<uint32_t>(row.query));
      key_words_ = stream.keys;
    }
  }

  // From a scaled and capped product to the score, which is -inf if the row does not see the key.
  HEEDFUL_DEVICE float finish(float score, uint32_t key_or_beyond) const {
    if (key_or_beyond - seen_.begin >= static_cast<uint32_t>(seen_.size())) return -infinity();
    const auto key = static_cast<int32_t>(key_or_beyond);
    const Problem& problem = p_.problem;
    if constexpr (Config::kAlibi) {
      score = multiply_add(-slope_, magnitude(static_cast<float>(row_.query + s_.diagonal - key)), score);
    }
    if constexpr (Config::kBias != kNoBias) {
      score += load_float(problem.bias.data, Config::kBiasType,
                          problem.bias.offset(s_.batch, row_.head, row_.query, key));
    }
    bool visible = true;
    if constexpr (Config::kMask) {
      const int32_t column = problem.mask_block_keys == 1 ? key : key / problem.mask_block_keys;
      visible =
          *problem.mask.at<uint8_t>(s_.batch, row_.head, row_.query / problem.mask_block_rows, column) != 0;
    }
    if constexpr (Config::kSegments)
      visible = visible && segment(problem.keys, s_.kv_first_row + key) == segment_;
    return visible ? score : -infinity();
  }

  HEEDFUL_DEVICE bool keeps(uint32_t key) const {
    return key_words_.word(key) * query_word_ > p_.constants.dropout_limit;
  }

 private:
  HEEDFUL_DEVICE int64_t segment(const Side& side, int32_t row) const {
    return side.segments.integer(side.segments.offset(s_.batch, 0, row));
  }

  const Params& p_;
  const Sequence& s_;
  Row row_;
  Range seen_;
  float slope_ = 0;
  int64_t segment_ = 0;
  uint32_t query_word_ = 0;
  DropoutAxis key_words_;
};

}  // namespace heedful::cuda::decoding
