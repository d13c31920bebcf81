#include "cpu/padding.h"

#include "cpu/rows.h"

namespace heedful::cpu {
namespace {

void fill_row(const Filling& filling, BatchIndex batch, int64_t head, int64_t row) {
  const View& view = filling.view;
  char* const data = static_cast<char*>(matrix_at(view, batch, head, row).data);
  const int64_t size = size_of(view.dtype);
  if (view.column == 1) {
    std::memset(data, 0, filling.columns * size);
  } else {
    for (int c = 0; c < filling.columns; ++c) std::memset(data + c * view.column * size, 0, size);
  }
}

template <class Real>
void fill_with_minus_infinity(const View& view, BatchIndex batch, int64_t head, Range rows) {
  Real* const first = view.at<Real>(batch, head);
  for (int64_t row = rows.begin; row < rows.end; ++row) first[row * view.row] = -kInfinity<Real>;
}

// Rows that lie end to end take one memset, which need not read the memory first.
void fill_rows(const Filling& filling, BatchIndex batch, int64_t head, Range rows) {
  const View& view = filling.view;
  if (rows.empty()) return;
  if (filling.minus_infinity && view.dtype == DType::kFloat64) {
    fill_with_minus_infinity<double>(view, batch, head, rows);
  } else if (filling.minus_infinity) {
    fill_with_minus_infinity<float>(view, batch, head, rows);
  } else if (view.row == filling.columns && (view.column == 1 || filling.columns == 1)) {
    std::memset(matrix_at(view, batch, head, rows.begin).data, 0,
                rows.size() * view.row * size_of(view.dtype));
  } else {
    for (int32_t row = rows.begin; row < rows.end; ++row) fill_row(filling, batch, head, row);
  }
}

// In the order of memory.
void fill(std::initializer_list<Filling> tensors, BatchIndex batch, int64_t heads, Range rows) {
  for (const Filling& filling : tensors) {
    const View& view = filling.view;
    if (!view.given()) continue;
    if (!filling.minus_infinity && view.column == 1 && view.head == filling.columns &&
        heads * view.head <= INT32_MAX) {
      fill_rows({view, static_cast<int>(heads * view.head)}, batch, 0, rows);
    } else if (!filling.minus_infinity && view.head < view.row) {
      for (int32_t row = rows.begin; row < rows.end; ++row) {
        for (int64_t head = 0; head < heads; ++head) fill_row(filling, batch, head, row);
      }
    } else {
      for (int64_t head = 0; head < heads; ++head) fill_rows(filling, batch, head, rows);
    }
  }
}

// used(sequence) counts from the start of the sequence's slot.
void fill_padding(const Team& team, const Problem& problem, const Side& side, int64_t heads,
                  Range (*used)(const Sequence&), std::initializer_list<Filling> tensors) {
  if (!problem.ragged() || side.rows == 0) return;
  team.for_each(problem.sequences(), [&](int, int64_t index) {
    const BatchIndex batch = problem.batch_index(index);
    const Range slot = slot_of(side, batch);
    const Range rows = used(sequence_of(problem, batch));
    fill(tensors, batch, heads, {slot.begin, slot.begin + rows.begin});
    fill(tensors, batch, heads, {slot.begin + rows.end, slot.end});
  });
  if (!side.offsets.given()) return;
  for (int64_t outer = 0; outer < problem.outer_batch; ++outer) {
    Range slots;
    if (problem.inner_batch > 0) {
      slots = {slot_of(side, {outer, 0}).begin, slot_of(side, {outer, problem.inner_batch - 1}).end};
    }
    fill(tensors, {outer, 0}, heads, {0, slots.begin});
    fill(tensors, {outer, 0}, heads, {slots.end, side.rows});
  }
}

}  // namespace

void fill_query_padding(const Team& team, const Problem& problem, std::initializer_list<Filling> tensors) {
  const auto used = [](const Sequence& sequence) { return Range{0, sequence.q_length}; };
  fill_padding(team, problem, problem.queries, problem.heads, used, tensors);
}

void fill_key_padding(const Team& team, const Problem& problem, std::initializer_list<Filling> tensors) {
  fill_padding(team, problem, problem.keys, problem.kv_heads, used_keys, tensors);
}

void fill_with_zeros(const Team& team, const View& view, const Extent& extent, int columns) {
  constexpr int kElementsPerRun = 1 << 16;
  if (columns == 0) return;
  team.for_each_run(extent, ceil_div(kElementsPerRun, columns),
                    [&](int, BatchIndex batch, int64_t head, Range rows) {
                      fill_rows({view, columns}, batch, head, rows);
                    });
}

}  // namespace heedful::cpu
