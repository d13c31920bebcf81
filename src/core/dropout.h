// The dropout mask: a pure function of seed, sequence, head, query and key.
//
// Each query and each key of a head gets a well-mixed odd word, and a pair is kept if the product of its two
// words is high enough. Multiplying by an odd word is a bijection, so each row and each column is as random
// as the words themselves, at one multiplication a score in any register layout.
#pragma once

#include "core/problem.h"

namespace heedful {

HEEDFUL_INLINE uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
  return x ^ (x >> 31);
}

// The words of one axis of one head.
struct DropoutAxis {
  uint32_t start = 0;  // holds the axis's origin too
  uint32_t salt = 0;

  // Word is uint32_t or a vector of them.
  template <class Word>
  HEEDFUL_INLINE Word word(Word position) const {
    Word x = position + start;
    x = (x ^ (x >> 16)) * 0x7feb352dU;
    x = (x ^ (x >> 15) ^ salt) * 0x846ca68bU;
    return (x ^ (x >> 16)) | 1U;
  }
};

struct DropoutStream {
  DropoutAxis queries, keys;
};

HEEDFUL_INLINE DropoutStream dropout_stream(const Dropout& dropout, BatchIndex batch, int64_t head) {
  constexpr uint64_t kGolden = 0x9e3779b97f4a7c15ULL;
  const auto origin = [&](int which) {
    const int64_t more =
        dropout.origins.given() ? dropout.origins.integer(which * dropout.origins.column) : 0;
    return static_cast<uint64_t>(dropout.origin[which]) + static_cast<uint64_t>(more);
  };
  const auto step = [&](int which, int64_t index) {
    return static_cast<uint64_t>(dropout.steps[which]) * static_cast<uint64_t>(index);
  };
  const auto axis = [&](uint64_t bits, int which) {
    return DropoutAxis{static_cast<uint32_t>(bits + origin(which)), static_cast<uint32_t>(bits >> 32)};
  };
  const int64_t seed = dropout.seeds.given() ? dropout.seeds.at(batch) : dropout.seed;
  uint64_t state = mix64(static_cast<uint64_t>(seed) + kGolden);
  state = mix64(state + origin(0) + step(0, batch.outer) + step(1, batch.inner));
  state = mix64(state + origin(1) + step(2, head));
  return {axis(state, 2), axis(mix64(state + kGolden), 3)};
}

// A pair is kept if query word * key word > this, modulo 2^32. Products are odd, so never equal to a multiple
// of 2^16.
HEEDFUL_INLINE uint32_t dropout_limit(const Dropout& dropout) {
  return dropout.threshold >= 65536 ? ~0U : dropout.threshold << 16;
}

}  // namespace heedful
