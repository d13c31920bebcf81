// The sizes that cuDNN is shown. A plan serves one shape, so sizes are rounded up to a few classes, and the
// true lengths are passed as data.
#pragma once

#include "core/backend.h"
#include "cuda/support/support.h"

namespace heedful::cuda::cudnn {

constexpr int64_t kLongestAxis = 65535;     // of a CUDA grid
constexpr int64_t kMostRows = 1 << 24;      // its masks count in fp32
constexpr double kMostElements = 0x1p31;    // some of its kernels index in 32 bits
constexpr double kMostScoreBytes = 0x1p30;  // beyond this, its workspace of one number a score is not linear

// The next of two sizes for each power of two, and a multiple of `unit`.
int64_t size_class(int64_t size, int64_t unit = 128);

class ShownSizes {
 public:
  explicit ShownSizes(const Request& request);

  int64_t sequences() const { return sequences_; }
  // Of tensors as they are stored.
  Extents queries(int64_t columns) const;
  Extents keys(int64_t columns) const;
  // The most rows that cuDNN is told a sequence has.
  int32_t most_queries() const { return most_rows(problem_.queries, query_rows_); }
  int32_t most_keys() const { return most_rows(problem_.keys, key_rows_); }

  bool adds_rows() const { return query_rows_ > problem_.queries.rows || key_rows_ > problem_.keys.rows; }
  // What cuDNN keeps to be deterministic, or to give a bias's gradient.
  double score_bytes() const;

 private:
  static int32_t most_rows(const Side& side, int64_t rows);

  const Problem& problem_;
  int64_t sequences_, query_rows_, key_rows_;
};

}  // namespace heedful::cuda::cudnn
