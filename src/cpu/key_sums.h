// The sums over queries that make dK and dV.
#pragma once

#include "cpu/chains.h"
#include "cpu/logits.h"

namespace heedful::cpu {

// Full-precision sums of dK or dV, for each chain that is running.
template <class Real>
class KeySums {
 public:
  KeySums(const Problem& problem, const View& gradient, int columns, int slots, Call& call)
      : problem_(problem),
        gradient_(gradient),
        columns_(columns),
        // Any packed sequence might be the whole length; then a place for every row can be the smaller.
        by_row_(problem.keys.offsets.given() && int64_t{slots} * problem.keys.longest > all_rows()),
        sums_(take_rows<Real>(call, by_row_ ? all_rows() : int64_t{slots} * problem.keys.longest,
                              gradient.given() ? round_up(columns, kStrip) : 0)) {}

  Rows<Real> from(const Link& link, int32_t key) const {
    const Sequence& sequence = link.block.sequence;
    if (!by_row_) return from_row(sums_, int64_t{link.slot} * problem_.keys.longest + key);
    const int64_t head = sequence.batch.outer * problem_.kv_heads + link.block.kv_head;
    return from_row(sums_, head * problem_.keys.rows + sequence.kv_first_row + key);
  }

  bool given() const { return gradient_.given(); }
  int columns() const { return columns_; }

  Matrix result(const Link& link, int32_t key) const {
    const Sequence& sequence = link.block.sequence;
    return matrix_at(gradient_, sequence.batch, link.block.kv_head, sequence.kv_first_row + key);
  }

  // Around a block's additions to these keys. The first block of a key head clears them, and the last to see
  // them stores.
  void open(const Link& link, Range keys) const {
    if (link.first) clear(from(link, keys.begin), keys.size());
  }
  void close(const Kernels<Real>& kernels, const Link& link, Range keys, double scale) const {
    const Range done = intersection(keys, link.final_keys);
    if (!done.empty() && given())
      store_scaled(kernels, from(link, done.begin), done.size(), columns_, result(link, done.begin), scale);
  }

 private:
  int64_t all_rows() const { return problem_.outer_batch * problem_.kv_heads * problem_.keys.rows; }

  const Problem& problem_;
  const View& gradient_;
  int columns_;
  bool by_row_;
  Rows<Real> sums_;
};

// One worker's way to add its tiles to those.
template <class Real>
class KeyAdder {
 public:
  KeyAdder(const Walk& walk, const Shared<Real>& shared, Call& call, Wanted* wanted)
      : walk_(walk),
        kernels_(shared.kernels),
        wanted_(wanted),
        narrowed_(take_rows<Real>(call, kernels_.per_word == 2 ? kKeyTile / 2 : 0, kPanel)),
        gathered_(take_rows<Real>(call, shared.problem.kv_indices.given() ? kKeyTile : 0,
                                  pitch_for(greater(shared.problem.head_dim, shared.problem.value_dim)))) {}

  // sums += scores * rows, or = if they are `empty`
  void add(const Link& link, const Tile& tile, Rows<Real> scores, const QueryOperand<Real>& rows,
           const KeySums<Real>& sums, bool empty = false) const {
    Rows<Real> words = scores;
    if (kernels_.per_word == 2) {
      words = {narrowed_.data, kPanel / 2};
      kernels_.load_words(as_matrix(scores), tile.slots.size(), round_up(tile.lanes(), 2 * kStrip), words);
    }
    add_words(link, tile, words, rows, sums, empty);
  }

  void add_words(const Link& link, const Tile& tile, Rows<Real> words, const QueryOperand<Real>& rows,
                 const KeySums<Real>& sums, bool empty) const {
    const int columns = sums.columns();
    const Range reach = walk_.list().hull_of(tile.slots);
    const bool scatters = reach.size() != tile.slots.size();
    const int queries = tile.lanes() - kStrip + walk_.strips()[tile.end_strip - 1].lanes();
    kernels_.multiply({.a = words.data,
                       .a_row = words.pitch,
                       .a_depth = 1,
                       .b = rows.stacked(tile.first_strip),
                       .c = scatters ? gathered_ : sums.from(link, reach.begin),
                       .rows = tile.slots.size(),
                       .lanes = round_up(columns, kStrip),
                       .depth = kernels_.words_in(queries),
                       .update = scatters || empty ? Update::kAssign : Update::kAdd,
                       .scale = 1,
                       .rescale = nullptr,
                       .wanted = wanted_});
    if (!scatters) return;
    walk_.list().for_each_run(tile.slots, [&](Range keys, int line) {
      kernels_.add(from_row(gathered_, line), keys.size(), round_up(columns, kStrip),
                   sums.from(link, keys.begin));
    });
  }

 private:
  const Walk& walk_;
  const Kernels<Real>& kernels_;
  Wanted* wanted_;
  Rows<Real> narrowed_;  // a tile of scores as bf16
  Rows<Real> gathered_;  // a tile of dK or dV whose keys lie apart
};

}  // namespace heedful::cpu
