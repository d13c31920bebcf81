#include "cudnn/sizes.h"

#include <algorithm>
#include <bit>

namespace heedful::cuda::cudnn {

int64_t size_class(int64_t size, int64_t unit) {
  return round_up(size,
                  std::max(static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size))) / 2, unit));
}

ShownSizes::ShownSizes(const Request& request)
    : problem_(request.problem),
      sequences_(problem_.inner_batch),
      query_rows_(problem_.queries.rows),
      key_rows_(problem_.keys.rows) {
  const Problem& p = problem_;
  if (p.queries.offsets.given() && p.keys.offsets.given() && !p.deterministic && p.dropout.threshold == 0)
    sequences_ = std::min(size_class(sequences_, 1), kLongestAxis);

  // Multiples of 128 are few, and worth a plan that needs no copy.
  const auto rounded = [](const Side& side) -> int64_t {
    return side.offsets.given() || side.rows % 128 == 0 ? side.rows
                                                        : std::min(size_class(side.rows), kMostRows);
  };
  query_rows_ = rounded(p.queries);
  key_rows_ = rounded(p.keys);
  const int64_t columns = std::max(p.head_dim, p.value_dim);
  const bool fits = std::max(element_count(queries(columns)), element_count(keys(columns))) < kMostElements &&
                    (!p.deterministic || score_bytes() <= kMostScoreBytes);
  if (fits && !p.bias.given() && p.dropout.threshold == 0 && !p.page_table.given()) return;

  query_rows_ = p.queries.rows;
  key_rows_ = p.keys.rows;
  // Its forward kernel for one query lets the warps add up in any order, so the last bits do not repeat. A
  // second query leads it to its ordinary kernel.
  if (query_rows_ == 1 && !p.queries.offsets.given() && !request.gradients.d_out.given()) query_rows_ = 2;
}

double ShownSizes::score_bytes() const {
  return 2.0 * static_cast<double>(sequences_) * static_cast<double>(problem_.heads) * most_queries() *
         most_keys();
}

Extents ShownSizes::queries(int64_t columns) const {
  Extents extents = query_extents(problem_, columns);
  extents.rows = query_rows_;
  return extents;
}

Extents ShownSizes::keys(int64_t columns) const {
  Extents extents = key_extents(problem_, columns);
  if (!problem_.page_table.given()) extents.rows = key_rows_;
  return extents;
}

int32_t ShownSizes::most_rows(const Side& side, int64_t rows) {
  return static_cast<int32_t>(side.offsets.given() ? std::min(size_class(side.typical), kMostRows) : rows);
}

}  // namespace heedful::cuda::cudnn
