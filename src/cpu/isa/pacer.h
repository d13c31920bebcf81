// Prefetches for decoding at the pace of its reads, so that memory is never idle.
#pragma once

#include "cpu/isa/vectors.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

// Holds the busy part of a walk in registers, for a loop that reads kBytesRead a turn.
template <class Isa, int kBytesRead>
class Pacer {
 public:
  // Where several passes read the same bytes, each goes its share of the way.
  HEEDFUL_FORCE_INLINE Pacer(Ahead& ahead, int passes)
      : ahead_(ahead), step_(passes == 1 ? kPiece : ceil_div(kPiece, passes)) {
    enter_run(ahead.byte);
  }
  HEEDFUL_FORCE_INLINE ~Pacer() { ahead_.byte = ahead_.run_bytes + from_end_; }
  Pacer(const Pacer&) = delete;
  Pacer& operator=(const Pacer&) = delete;

  HEEDFUL_FORCE_INLINE void advance() {
    HEEDFUL_UNROLLED for (int piece = 0; piece < kBytesRead; piece += kPiece) {
      HEEDFUL_UNROLLED for (int byte = 0; byte < kPiece; byte += kCacheLine) {
        __builtin_prefetch(run_end_ + from_end_ + byte, 0, 2);
      }
      from_end_ += step_;
      if (from_end_ >= 0) [[unlikely]] {
        if (++ahead_.run == ahead_.runs) {
          ahead_.run = 0;
          if (ahead_.row != ahead_.last_row) ++ahead_.row;
        }
        enter_run(from_end_);
      }
    }
  }

 private:
  static constexpr int kPiece = lesser(kBytesRead, 2 * kCacheLine);  // more would overshoot short runs

  HEEDFUL_FORCE_INLINE void enter_run(int64_t byte) {
    run_end_ = *ahead_.row + ahead_.run * ahead_.run_stride + ahead_.run_bytes;
    from_end_ = byte - ahead_.run_bytes;
  }

  Ahead& ahead_;
  int64_t step_;
  const char* run_end_ = nullptr;
  int64_t from_end_ = 0;  // negative, so that its addition is also the test
};

}  // namespace heedful::cpu
