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
  static HEEDFUL_FORCE_INLINE Vec reference(Vec maximum) { return maximum == kHidden ? Vec{} : maximum; }

  // Calls visit(address, line, first lane).
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void for_each_vector(Lines<Real> lines, Visit visit) {
    for (int lane = 0; lane < kStrip; lane += kWidth) {
      for (int line = 0; line < lines.count; ++line)
        visit(lines.data + line * lines.pitch + lane, line, lane);
    }
  }

  static void hide(Lines<Real> logits, const uint16_t* seen) {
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

  static void softmax_step(Lines<Real> logits, Running<Real> running, const DropoutTile& dropout) {
    with_dropout(dropout, logits.count, [&](int lane, auto keep) {
      Real* const data = logits.data + lane;
      const int64_t pitch = logits.pitch;
      const Vec old = Isa::load(running.maximum + lane);
      const Vec maximum = maximum_of({data, pitch, logits.count}, old);
      const Vec offset = reference(maximum);

      Vec sum{};
      in_batches(logits.count, [&]<int kCount>(int line, Count<kCount>) __attribute__((always_inline)) {
        Vec x[kCount];
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) x[i] =
            Isa::load(data + (line + i) * pitch) - offset;
        Exponential<Isa>::exp(x);
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) sum += x[i];
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; i += Isa::kPerWord) {
          Vec word = keep(line + i, x[i]);
          if constexpr (Isa::kPerWord == 2) {
            word = Isa::stacked(word, kCount > 1 ? keep(line + i + 1, x[(i + 1) % kCount]) : Vec{});
          }
          Isa::store(data + (static_cast<unsigned>(line) + i) / Isa::kPerWord * pitch, word);
        }
      });

      const Vec rescale = Exponential<Isa>::exp(old - offset);
      Isa::store(running.maximum + lane, maximum);
      Isa::store(running.sum + lane, Isa::load(running.sum + lane) * rescale + sum);
      Isa::store(running.rescale + lane, rescale);
    });
  }

  // As split_lse does for one row.
  static void softmax_end(Real* maximum, Real* sum, Real* scales) {
    for (int lane = 0; lane < kStrip; lane += kWidth) {
      const Vec largest = Isa::load(maximum + lane);
      const Vec total = Isa::load(sum + lane);
      const Vec log_sum = total == 0 ? Vec{} : Exponential<Isa>::log(total);
      const Vec lse = largest + log_sum;
      Isa::store(maximum + lane, lse);
      Isa::store(sum + lane, lse * 0 == 0 ? (largest - lse) + log_sum : Vec{});
      Isa::store(scales + lane, total == 0 ? Vec{} : Isa::load(scales + lane) / total);
    }
  }

  static void gradient_step(Lines<Real> logits, Real* gradient, Saved<Real> saved,
                            const DropoutTile& dropout) {
    with_dropout(dropout, logits.count, [&](int lane, auto keep) {
      const Vec lse = Isa::load(saved.lse + lane);
      const Vec residual = Isa::load(saved.residual + lane);
      const Vec delta = Isa::load(saved.delta + lane);
      Real* const score = logits.data + lane;
      Real* const d_score = gradient + lane;
      const int64_t pitch = logits.pitch;
      in_batches(logits.count, [&]<int kCount>(int line, Count<kCount>) __attribute__((always_inline)) {
        Vec x[kCount];
        rebuild_weights({score + line * pitch, pitch}, lse, residual, x);
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
          const int64_t at = (line + i) * pitch;
          Isa::store(score + at, keep(line + i, x[i]));
          Isa::store(d_score + at, x[i] * (keep(line + i, Isa::load(d_score + at)) - delta));
        }
      });
    });
  }

  static void gradient_words(Lines<Real> logits, const Real* gradient, Saved<Real> saved,
                             const ScoreWords<Real>& to) {
    if constexpr (Isa::kPerWord == 2) {
      static_assert(kWidth == kStrip);
      const Vec lse = Isa::load(saved.lse);
      const Vec residual = Isa::load(saved.residual);
      const Vec delta = Isa::load(saved.delta);
      const int64_t pitch = logits.pitch;
      const ScoreWords<Real> words = to;
      in_batches(logits.count, [&]<int kCount>(int line, Count<kCount>) __attribute__((always_inline)) {
        Vec x[kCount];
        rebuild_weights({logits.data + line * pitch, pitch}, lse, residual, x);
        HEEDFUL_UNROLLED for (int i = 0; i < kCount; i += 2) {
          const int64_t at = line + i;
          const auto store_lines = [&](Rows<Real> rows, Vec both) {
            Isa::store(rows.data + at * rows.pitch, Isa::template half<0>(both));
            if (kCount > 1) Isa::store(rows.data + (at + 1) * rows.pitch, Isa::template half<1>(both));
          };
          const Vec second = x[(i + 1) % kCount];
          const Vec d_scores = Isa::side_by_side(
              x[i] * (Isa::load(gradient + at * pitch) - delta),
              kCount > 1 ? second * (Isa::load(gradient + (at + 1) * pitch) - delta) : Vec{});
          store_lines(words.weights, Isa::side_by_side(x[i], second));
          store_lines(words.gradient, d_scores);
          Isa::store(words.stacked_gradient.data + (at >> 1) * words.stacked_gradient.pitch,
                     Isa::restacked(d_scores));
        }
      });
    }
  }

  static void sum_weights(Lines<Real> logits, Saved<Real> saved, Real* sums) {
    for_each_vector(logits, [&](const Real* at, int, int lane) {
      const Vec shifted = (Isa::load(at) - Isa::load(saved.lse + lane)) - Isa::load(saved.residual + lane);
      Isa::store(sums + lane, Isa::load(sums + lane) + Exponential<Isa>::exp(Isa::min(Vec{}, shifted)));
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

  // Calls visit(first line, constant count). Only the last count can be odd, and then it is 1.
  template <class Visit>
  static HEEDFUL_FORCE_INLINE void in_batches(int lines, Visit visit) {
    constexpr int kBatch = Isa::kExpBatch;
    int line = 0;
    for (; line + kBatch <= lines; line += kBatch) visit(line, Count<kBatch>{});
    if constexpr (Isa::kPerWord == 2) {
      for (; line + 2 <= lines; line += 2) visit(line, Count<2>{});
    }
    for (; line < lines; ++line) visit(line, Count<1>{});
  }

  // No weight exceeds 1, even if the caller's lse has lost its residual.
  template <int kCount>
  static HEEDFUL_FORCE_INLINE void rebuild_weights(Rows<Real> logits, Vec lse, Vec residual,
                                                   Vec (&x)[kCount]) {
    HEEDFUL_UNROLLED for (int i = 0; i < kCount; ++i) {
      x[i] = Isa::min(Vec{}, (Isa::load(logits.data + i * logits.pitch) - lse) - residual);
    }
    Exponential<Isa>::exp(x);
  }

  static HEEDFUL_FORCE_INLINE Vec maximum_of(Lines<Real> lines, Vec start) {
    constexpr int kChains = 4;
    Vec best[kChains] = {start, start, start, start};
    int line = 0;
    for (; line + kChains <= lines.count; line += kChains) {
      HEEDFUL_UNROLLED for (int i = 0; i < kChains; ++i) {
        best[i] = Isa::max(best[i], Isa::load(lines.data + (line + i) * lines.pitch));
      }
    }
    for (; line < lines.count; ++line)
      best[0] = Isa::max(best[0], Isa::load(lines.data + line * lines.pitch));
    return Isa::max(Isa::max(best[0], best[1]), Isa::max(best[2], best[3]));
  }

  // Calls body(lane, keep) for each vector of the strip; keep(line, x) zeroes the lanes that are dropped.
  template <class Body>
  static HEEDFUL_FORCE_INLINE void with_dropout(const DropoutTile& dropout, int lines, Body body) {
    const uint32_t limit = dropout.limit;
    if (limit == 0) {
      for (int lane = 0; lane < kStrip; lane += kWidth) body(lane, [](int, Vec x) { return x; });
      return;
    }
    // Each head fills a whole strip from its first lane on, and the next overwrites the excess.
    alignas(kCacheLine) uint32_t queries[2 * kStrip];
    alignas(kCacheLine) uint32_t keys[kKeyTile][2 * kStrip];
    for (int head = 0, first = 0; head < dropout.heads; ++head, first += dropout.queries) {
      const DropoutStream stream = dropout.streams[head];
      uint32_t words[kKeyTile];
      for (int line = 0; line < lines; line += kWidth)
        Isa::store(words + line, stream.keys.word(Isa::template load<Words>(dropout.keys + line)));
      for (int lane = 0; lane < kStrip; lane += kWidth) {
        Isa::store(queries + first + lane,
                   stream.queries.word(Isa::template lane_numbers<Words>() + (dropout.first_query + lane)));
        for (int line = 0; line < lines; ++line) Isa::store(keys[line] + first + lane, Words{} + words[line]);
      }
    }
    for (int lane = 0; lane < kStrip; lane += kWidth) {
      const auto own = Isa::template load<Words>(queries + lane);
      body(lane, [&](int line, Vec x) {
        return Isa::if_above(own * Isa::template load<Words>(keys[line] + lane), limit, x);
      });
    }
  }
};

}  // namespace heedful::cpu
