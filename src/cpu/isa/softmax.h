// What happens to a strip of scores between the products. Queries lie across the lanes, so maxima and sums
// need no shuffle.
#pragma once

#include <limits>

#include "cpu/isa/exponential.h"
#include "cpu/kernels.h"

namespace heedful::cpu {

template <class Isa>
class Softmax {
 public:
  using Real = typename Isa::Real;
  using Vec = typename Isa::Vec;

  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

  // What to subtract from logits with this maximum. Subtracting first keeps huge logits exact.
  static HEEDFUL_FORCE_INLINE Vec finite_maximum(Vec maximum) { return maximum == kHidden ? Vec{} : maximum; }

  // Calls visit(address, line, first lane).
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void for_each_vector(Lines<Real> lines, Visit visit) {
    for (int lane = 0; lane < kStrip; lane += kWidth) {
      for (int line = 0; line < lines.count; ++line)
        visit(lines.data + line * lines.pitch + lane, line, lane);
    }
  }

  static void hide(const Lines<Real>& logits, const uint16_t* seen) {
    for_each_vector(logits, [&](Real* at, int line, int lane) {
      Isa::store(at, Isa::select(seen[line] >> lane, Isa::load(at), Isa::splat(kHidden)));
    });
  }

  static void scale_by(Lines<Real> lines, Rows<Real> factors, Rows<Real> to) {
    for_each_vector(lines, [&](Real* at, int line, int lane) {
      const Vec x = Isa::load(at);
      Isa::store(to.data + line * to.pitch + lane,
                 x == 0 ? x : x * Isa::load(factors.data + line * factors.pitch + lane));
    });
  }

  static void softmax_step(const Lines<Real>& logits, const Running<Real>& running,
                           const DropoutTile& dropout) {
    with_dropout(dropout, logits.count, [&](int lane, auto keep) {
      Real* const data = logits.data + lane;
      const Vec old = Isa::load(running.maximum + lane);
      const Vec maximum = maximum_of(data, logits.count, old);
      const Vec offset = finite_maximum(maximum);
      const Vec rescale = Exponential<Isa>::decay(offset - old);
      Isa::store(running.maximum + lane, maximum);
      Isa::store(running.rescale + lane, rescale);

      Vec sum{};
      in_batches(logits.count, [&]<int kCount>(int64_t line, Count<kCount>) __attribute__((always_inline)) {
        Vec x[kCount];
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] =
            offset - Isa::load(data + (line + i) * kPitch);
        Exponential<Isa>::decay(x);
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) sum += x[i];
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; i += Isa::kPerWord) {
          Vec word = keep(line + i, x[i]);
          if constexpr (Isa::kPerWord == 2) {
            word = Isa::stacked(word, kCount > 1 ? keep(line + i + 1, x[(i + 1) % kCount]) : Vec{});
          }
          Isa::store(data + line * (kPitch / Isa::kPerWord) + i / Isa::kPerWord * kPitch, word);
        }
      });
      Isa::store(running.sum + lane, Isa::load(running.sum + lane) * rescale + sum);
    });
  }

  // As split_lse does for one row.
  static void softmax_end(Real* maximum, Real* sum, Real scale, Real* scales) {
    for (int lane = 0; lane < kStrip; lane += kWidth) {
      const Vec largest = Isa::load(maximum + lane);
      const Vec total = Isa::load(sum + lane);
      const Vec log_sum = total == 0 ? Vec{} : Exponential<Isa>::log(total);
      const Vec lse = largest + log_sum;
      Isa::store(maximum + lane, lse);
      Isa::store(sum + lane, lse * 0 == 0 ? (largest - lse) + log_sum : Vec{});
      Isa::store(scales + lane, total == 0 ? Vec{} : scale / total);
    }
  }

  static void gradient_step(const Lines<Real>& logits, Real* gradient, const Saved<Real>& saved,
                            const DropoutTile& dropout) {
    with_dropout(dropout, logits.count, [&](int lane, auto keep) {
      const Vec lse = Isa::load(saved.lse + lane);
      const Vec residual = Isa::load(saved.residual + lane);
      const Vec delta = Isa::load(saved.delta + lane);
      Real* const score = logits.data + lane;
      Real* const d_score = gradient + lane;
      in_batches(logits.count, [&]<int kCount>(int64_t line, Count<kCount>) __attribute__((always_inline)) {
        Vec x[kCount];
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] =
            depth_of(score + (line + i) * kPitch, lse, residual);
        Exponential<Isa>::decay(x);
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
          const int64_t at = (line + i) * kPitch;
          Isa::store(score + at, keep(line + i, x[i]));
          Isa::store(d_score + at, x[i] * (keep(line + i, Isa::load(d_score + at)) - delta));
        }
      });
    });
  }

  static void gradient_words(const Lines<Real>& logits, int strips, const Real* gradient,
                             const Saved<Real>& saved, const ScoreWords<Real>& to) {
    if constexpr (Isa::kPerWord == 2) {
      int lane = 0;
      for (; lane + kStrip < strips * kStrip; lane += 2 * kStrip)
        words_of<2>(logits, lane, gradient, saved, to);
      if (lane < strips * kStrip) words_of<1>(logits, lane, gradient, saved, to);
    }
  }

  static void sum_weights(Lines<Real> logits, Saved<Real> saved, Real* sums) {
    for_each_vector(logits, [&](const Real* at, int, int lane) {
      const Vec depth = depth_of(at, Isa::load(saved.lse + lane), Isa::load(saved.residual + lane));
      Isa::store(sums + lane, Isa::load(sums + lane) + Exponential<Isa>::decay(depth));
    });
  }

  static void settle_whole_weights(Lines<Real> weights, Real* gradient, const Real* d_lse) {
    for_each_vector(weights, [&](const Real* weight, int, int lane) {
      Real* const at = gradient + (weight - weights.data);
      Isa::store(at, Isa::load(weight) == 1 ? Isa::load(d_lse + lane) : Isa::load(at));
    });
  }

 private:
  using Words = typename Isa::Words;
  static constexpr int kWidth = Isa::kWidth;
  static constexpr int64_t kPitch = kScorePitch;

  // Calls visit(first line, constant count). Only the last count can be odd, and then it is 1.
  template <int kBatch = Isa::kExpBatch, class Visit>
  static HEEDFUL_FORCE_INLINE void in_batches(int64_t lines, Visit visit) {
    int64_t line = 0;
    for (; line + kBatch <= lines; line += kBatch) visit(line, Count<kBatch>{});
    if constexpr (kBatch > 2) {
      for (; line + 2 <= lines; line += 2) visit(line, Count<2>{});
    }
    if (line < lines) visit(line, Count<1>{});
  }

  // Minus the logarithm of a weight. None exceeds 1, even if the caller's lse has lost its residual.
  static HEEDFUL_FORCE_INLINE Vec depth_of(const Real* logit, Vec lse, Vec residual) {
    return Isa::max(Vec{}, (lse - Isa::load(logit)) + residual);
  }

  // Two strips fill a vector of words.
  template <int kStrips>
  static HEEDFUL_FORCE_INLINE void words_of(Lines<Real> logits, int lane, const Real* gradient,
                                            Saved<Real> saved, ScoreWords<Real> to) {
    static_assert(kWidth == kStrip);
    Vec lse[kStrips], residual[kStrips], delta[kStrips];
    HEEDFUL_UNROLLED for (int s = 0; s < kStrips; ++s) {
      lse[s] = Isa::load(saved.lse + lane + s * kStrip);
      residual[s] = Isa::load(saved.residual + lane + s * kStrip);
      delta[s] = Isa::load(saved.delta + lane + s * kStrip);
    }
    in_batches<4 / kStrips>(logits.count, [&]<int kCount>(int64_t line,
                                                          Count<kCount>) __attribute__((always_inline)) {
      const auto at = [&](int i) { return (line + i / kStrips) * kPitch + lane + i % kStrips * kStrip; };
      Vec x[kCount * kStrips];
      HEEDFUL_UNROLLED for (int i = 0; i < kCount * kStrips; ++i) {
        x[i] = depth_of(logits.data + at(i), lse[i % kStrips], residual[i % kStrips]);
      }
      Exponential<Isa>::decay(x);
      const auto store_line = [&](Real* rows, int i) {
        const Vec words = Isa::side_by_side(x[i * kStrips], x[i * kStrips + kStrips - 1]);
        Isa::store(rows + (line + i) * ScoreWords<Real>::kPitch + lane / 2, words);
        return words;
      };
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) store_line(to.weights, i);
      HEEDFUL_UNROLLED for (int i = 0; i < kCount * kStrips; ++i) x[i] *=
          Isa::load(gradient + at(i)) - delta[i % kStrips];
      HEEDFUL_UNROLLED for (int i = 0; i < kCount; i += 2) {
        const Vec upper = store_line(to.gradient, i);
        const Vec lower = kCount > 1 ? store_line(to.gradient, (i + 1) % kCount) : Vec{};
        Real* const stacked = to.stacked_gradient + (line + i) * (ScoreWords<Real>::kStackedPitch / 2) + lane;
        HEEDFUL_UNROLLED for (int s = 0; s < kStrips; ++s)
            Isa::store(stacked + s * kStrip, Isa::stacked_halves(upper, lower, s));
      }
    });
  }

  static HEEDFUL_FORCE_INLINE Vec maximum_of(const Real* lines, int64_t count, Vec start) {
    constexpr int kChains = 4;
    Vec best[kChains] = {start, start, start, start};
    in_batches<2 * kChains>(
        count, [&]<int kCount>(int64_t line, Count<kCount>) __attribute__((always_inline)) {
          HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
            best[i % kChains] = Isa::max(best[i % kChains], Isa::load(lines + (line + i) * kPitch));
          }
        });
    return Isa::max(Isa::max(best[0], best[1]), Isa::max(best[2], best[3]));
  }

  // Calls body(lane, keep) for each vector of the strip; keep(line, x) zeroes the lanes that are dropped.
  template <class Body>
  static HEEDFUL_FORCE_INLINE void with_dropout(const DropoutTile& dropout, int lines, Body body) {
    const uint32_t limit = dropout.limit;
    if (limit == 0) {
      for (int lane = 0; lane < kStrip; lane += kWidth) body(lane, [](int64_t, Vec x) { return x; });
      return;
    }
    uint32_t words[kKeyTile];
    const auto draw_keys = [&](const DropoutStream stream) __attribute__((always_inline)) {
      for (int line = 0; line < lines; line += kWidth)
        Isa::store(words + line, stream.keys.word(Isa::template load<Words>(dropout.keys + line)));
    };
    const auto draw_queries = [&](int head, int lane) __attribute__((always_inline)) {
      return dropout.streams[head].queries.word(Isa::template lane_numbers<Words>() +
                                                (dropout.first_query + lane));
    };
    if (dropout.heads == 1) {
      draw_keys(dropout.streams[0]);
      for (int lane = 0; lane < kStrip; lane += kWidth) {
        const Words own = draw_queries(0, lane);
        body(lane, [&](int64_t line, Vec x) { return Isa::if_above(own * words[line], limit, x); });
      }
      return;
    }
    // Each head fills a whole strip from its first lane on, and the next overwrites the excess.
    alignas(kCacheLine) uint32_t queries[2 * kStrip];
    alignas(kCacheLine) uint32_t keys[kKeyTile][2 * kStrip];
    for (int head = 0, first = 0; head < dropout.heads; ++head, first += dropout.queries) {
      draw_keys(dropout.streams[head]);
      for (int lane = 0; lane < kStrip; lane += kWidth) {
        Isa::store(queries + first + lane, draw_queries(head, lane));
        for (int line = 0; line < lines; ++line) Isa::store(keys[line] + first + lane, Words{} + words[line]);
      }
    }
    for (int lane = 0; lane < kStrip; lane += kWidth) {
      const auto own = Isa::template load<Words>(queries + lane);
      body(lane, [&](int64_t line, Vec x) {
        return Isa::if_above(own * Isa::template load<Words>(keys[line] + lane), limit, x);
      });
    }
  }
};

}  // namespace heedful::cpu
