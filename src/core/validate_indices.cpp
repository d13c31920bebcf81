#include "core/sequence.h"
#include "core/validate.h"

namespace heedful {
namespace {

struct Names {
  const char* offsets;
  const char* lengths;
  const char* rows;
};

// Where a message points, such as "q_lengths[3]".
std::string entry_name(const Problem& problem, const char* name, BatchIndex batch) {
  if (problem.outer_batch > 1) return concat(name, "[", batch.outer, ", ", batch.inner, "]");
  return concat(name, "[", batch.inner, "]");
}

void check_entry(const Problem& problem, const char* name, const View& view, BatchIndex batch, int64_t least,
                 int64_t most) {
  if (!view.given()) return;
  const int64_t value = view.integer(view.offset(batch));
  if (value < least || value > most) {
    refuse(entry_name(problem, name, batch), " is ", value, ", but must be from ", least, " to ", most);
  }
}

void check_side(const Problem& problem, const Side& side, const Names& names, BatchIndex batch) {
  check_entry(problem, names.offsets, side.offsets, batch, 0, side.rows);
  const Range slot = slot_of(side, batch);
  check_entry(problem, names.offsets, side.offsets, {batch.outer, batch.inner + 1}, slot.begin, side.rows);
  check_entry(problem, names.lengths, side.lengths, batch, 0, lesser(slot.size(), side.longest));
  if (!side.lengths.given() && slot.size() > side.longest) {
    refuse(entry_name(problem, names.offsets, batch), " begins a sequence of ", slot.size(), " ", names.rows,
           ", but the bias, mask or weights have room for ", side.longest);
  }
}

void check_pages(const Problem& problem, BatchIndex batch) {
  const Sequence sequence = sequence_of(problem, batch);
  if (sequence.kv_start == sequence.kv_length) return;
  const int32_t end = ceil_div(sequence.kv_length, problem.page_size);
  for (int32_t page = sequence.kv_start / problem.page_size; page < end; ++page) {
    const int64_t number = problem.page_table.integer(problem.page_table.offset(batch, 0, 0, page));
    if (number < 0 || number >= problem.pool_pages) {
      refuse(entry_name(problem, "page_table", batch), "[", page, "] is ", number,
             ", but a page in use must be from 0 to ", problem.pool_pages - 1);
    }
  }
}

}  // namespace

void check_indices(const Problem& problem) {
  if (!problem.ragged()) return;
  for (int64_t sequence = 0; sequence < problem.sequences(); ++sequence) {
    const BatchIndex batch = problem.batch_index(sequence);
    check_side(problem, problem.queries, {"q_offsets", "q_lengths", "queries"}, batch);
    check_side(problem, problem.keys, {"kv_offsets", "kv_lengths", "keys"}, batch);
    check_entry(problem, "kv_starts", problem.kv_starts, batch, 0, slot_of(problem.keys, batch).size());
    if (problem.page_table.given()) check_pages(problem, batch);
  }
}

}  // namespace heedful
