// The score options for fragments whose rows each have a head and a position of their own.
#pragma once

#include "core/dropout.h"
#include "cuda/kernels/decode/rows.cuh"
#include "cuda/kernels/scores/modifiers.cuh"

namespace heedful::cuda::decoding {

// One of a thread's two rows. It reads at clamped positions instead of branching, so that its loads overlap.
template <class Config>
class RowScores {
 public:
  HEEDFUL_DEVICE RowScores(const Params& p, const Sequence& s, Row row)
      : p_(p), s_(s), seen_(s.keys_seen_by({row.query, row.query + 1})) {
    if (s.q_length == 0) return;
    const Problem& problem = p.problem;
    const int32_t query = lesser(row.query, s.q_length - 1);
    if constexpr (Config::kModifiesLogits) {
      modifiers_.load(problem.modifiers, s.batch, row.head);
      position_ = query + s.diagonal;
    }
    if constexpr (Config::kBias != kNoBias) bias_ = problem.bias.offset(s.batch, row.head, query);
    if constexpr (Config::kMask)
      mask_ = problem.mask.at<uint8_t>(s.batch, row.head, query / problem.mask_block_rows);
    if constexpr (Config::kSegments) {
      segment_ = segment(problem.queries, s.q_first_row + query);
      if (segment_ < 0) seen_ = {};
    }
    if constexpr (Config::kDropout) {
      const DropoutStream stream = dropout_stream(problem.dropout, s.batch, row.head);
      query_word_ = stream.queries.word(static_cast<uint32_t>(query));
      key_words_ = stream.keys;
    }
  }

  // From a scaled and capped product to the score, which is -inf if the row does not see the key.
  HEEDFUL_DEVICE float finish(float score, uint32_t key_or_beyond) const {
    const Problem& problem = p_.problem;
    const auto key = static_cast<int32_t>(lesser<uint32_t>(key_or_beyond, s_.kv_length - 1));
    bool visible = key_or_beyond - seen_.begin < static_cast<uint32_t>(seen_.size());
    if constexpr (Config::kModifiesLogits)
      score = modifiers_.apply(score, static_cast<float>(position_ - key));
    if constexpr (Config::kBias != kNoBias) {
      score += load_float(problem.bias.data, Config::kBiasType, bias_ + key * problem.bias.column);
    }
    if constexpr (Config::kMask) {
      int32_t block = key;
      p_.mask_block_keys.peel(block);
      visible &= mask_[block * problem.mask.column] != 0;
    }
    if constexpr (Config::kSegments) visible &= segment(problem.keys, s_.kv_first_row + key) == segment_;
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
  Range seen_;
  LogitModifiers<Config> modifiers_;
  int64_t position_ = 0;
  int64_t bias_ = 0;
  const uint8_t* mask_ = nullptr;
  int64_t segment_ = 0;
  uint32_t query_word_ = 0;
  DropoutAxis key_words_;
};

}  // namespace heedful::cuda::decoding
