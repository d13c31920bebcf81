// Which keys a strip of queries sees: by position, segment and mask together.
#pragma once

#include <cstdint>

#include "core/backend.h"
#include "core/sequence.h"
#include "cpu/team.h"

namespace heedful::cpu {

// The least and the greatest of some segment ids.
struct IdSpan {
  int64_t low = 0;
  int64_t high = 0;
};

// Up to kStrip consecutive queries of one head.
struct Strip {
  int64_t head = 0;
  Range queries;
  Range keys;  // it sees none outside these
  IdSpan ids;
};

// Keeps a summary of the mask and of the keys' segments, cell by cell, so that most tiles are found empty or
// full without reading either.
class Visibility {
 public:
  static constexpr int kCellKeys = 32;

  Visibility(const Problem& problem, Call& call);

  // Call this before anything below.
  void summarise(const Team& team) const;

  Strip strip(const Sequence& sequence, int64_t head, Range queries) const;

  // Without the keys at either end that the summaries show to be hidden.
  Range trimmed(const Sequence& sequence, const Strip& strip, Range keys) const;

  // A quick test for all heads at once: true only if these queries see all of `keys`.
  bool shows_all(const Sequence& sequence, Range queries, Range keys) const {
    return !problem_.mask.given() && !problem_.keys.segments.given() && sequence.sees_all(queries, keys);
  }

  // False if the strip surely sees all of `keys`, which are at most kKeyTile. Otherwise sets bit i of seen[j]
  // if its query i sees the jth of them.
  bool hides_any(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const;

 private:
  // One axis of the mask.
  struct Axis {
    Axis(int64_t stride, int32_t positions, int32_t block, int cell_positions);

    int64_t entries = 1;
    int64_t per_cell = 1;             // entries
    int64_t span = int64_t{1} << 31;  // positions in a cell
    int64_t cells = 1;
  };

  void summarise_mask(BatchIndex batch, int64_t head, int64_t cell_row) const;
  // The union of the flags that the strip meets in a column of cells.
  auto mask_flags(const Sequence& sequence, const Strip& strip) const;
  IdSpan* key_ids(BatchIndex batch) const;
  bool segments_match(const Sequence& sequence, const Strip& strip, Range keys) const;
  bool mask_is_full(const Sequence& sequence, const Strip& strip, Range keys) const;
  void apply_segments(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const;
  void apply_mask(const Sequence& sequence, const Strip& strip, Range keys, uint16_t* seen) const;

  const Problem& problem_;
  Axis mask_rows_, mask_keys_;
  Extent mask_extent_;  // its rows are rows of cells
  View flags_;
  Extent id_extent_;  // its rows are cells
  IdSpan* key_ids_ = nullptr;
};

}  // namespace heedful::cpu
