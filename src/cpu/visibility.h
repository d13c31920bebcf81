// Which keys a strip of queries sees: by position, segment, mask and bias together.
#pragma once

#include "cpu/cell_flags.h"
#include "cpu/segment_index.h"

namespace heedful::cpu {

class Visibility {
 public:
  Visibility(const Problem& problem, Call& call);

  // Call this before anything below.
  void summarise(const Team& team);

  const CellFlags& mask() const { return mask_; }
  const CellFlags& bias() const { return bias_; }

  // Whether hides_any does.
  bool differs_by_head() const { return problem_.mask.head != 0; }

  // The first run of `keys` that the summaries do not show to be hidden. It may end before they do.
  Range first_run(const Sequence& sequence, const Strip& strip, Range keys, Faint faint) const;

  // A quick test for all heads at once: true only if these queries see all of `keys`.
  bool shows_all(const Sequence& sequence, Range queries, Range keys) const {
    return !problem_.mask.given() && !problem_.keys.segments.given() && !bias_.has_gaps() &&
           sequence.sees_all(queries, keys);
  }

  // False if the strip surely sees all of `keys`, which are at most kKeyTile. Otherwise sets bit i of seen[j]
  // if lane i sees the jth of them. A bias hides keys by itself.
  bool hides_any(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const;

 private:
  void apply_mask(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const;

  const Problem& problem_;
  SegmentIndex segments_;
  CellFlags mask_, bias_;
};

}  // namespace heedful::cpu
