#include "cudnn/pass.h"

#include "core/sequence.h"
#include "cudnn/limits.h"
#include "cudnn/sizes.h"

namespace heedful::cuda::cudnn {
namespace {

static_assert(IndicesParams::kPackedTensors == kPackable);

using Axes = std::array<int64_t, 4>;

Axes sizes_of(const Extents& e) { return {e.inner, e.heads, e.rows, e.columns}; }
Axes strides_of(const View& view) { return {view.inner, view.head, view.row, view.column}; }

// Whether the strides are these, wherever they matter.
bool has_strides(const View& view, const Extents& extents, const Axes& strides) {
  for (size_t axis = 0; axis < strides.size(); ++axis) {
    if (sizes_of(extents)[axis] > 1 && strides_of(view)[axis] != strides[axis]) return false;
  }
  return reinterpret_cast<uintptr_t>(view.data) % 16 == 0;
}

bool repeats(const View& view, const Extents& e) {
  return (e.inner > 1 && view.inner == 0) || (e.heads > 1 && view.head == 0) || (e.rows > 1 && view.row == 0);
}

Axes rows_outermost(const Extents& e) {
  return {e.rows * e.heads * e.columns, e.columns, e.heads * e.columns, 1};
}
Axes heads_outermost(const Extents& e) {
  return {e.heads * e.rows * e.columns, e.rows * e.columns, e.columns, 1};
}

// Whether some query of a problem that is not ragged sees no key.
bool has_empty_rows(const Problem& problem) {
  const Sequence s = sequence_of(problem, {});
  return s.keys_seen_by({0, 1}).empty() || s.keys_seen_by({s.q_length - 1, s.q_length}).empty();
}

class Layout {
 public:
  Layout(const Request& request, Call& call, Pass& pass)
      : request_(request), problem_(request.problem), shown_(request), call_(call), pass_(pass) {}

  void add_all(int version) {
    const Problem& p = problem_;
    const bool backward = request_.gradients.d_out.given();
    HardRowsParams& tensors = pass_.tensors;
    tensors.problem = p;
    tensors.results = request_.results;
    tensors.problem.q = add_rows(kQ, p.q, p.head_dim, false);
    tensors.problem.k = add_rows(kK, p.k, p.head_dim, false);
    tensors.problem.v = add_rows(kV, p.v, p.value_dim, false);
    tensors.results.out = add_rows(kOut, request_.results.out, p.value_dim, !backward);
    if (request_.results.lse.given() || p.bias.given() || p.ragged() || has_empty_rows(p)) add_stats();
    if (p.bias.given()) add_bias();
    if (p.sinks.given() && !backward) add_sinks();
    if (backward) add_gradients();
    pass_.stored_queries = static_cast<int32_t>(shown_.queries(1).rows + overhang(p.queries));
    pass_.stored_keys = static_cast<int32_t>(shown_.keys(1).rows + overhang(p.keys));

    Graph& graph = pass_.graph;
    graph.band = band_of(p, shown_.adds_rows() && !p.bias.given()).value_or(Band{});
    // Without lengths, cuDNN refuses these bands, and up to 9.15.0 gives NaN for a partial tile of keys.
    const bool tall_band = p.queries.rows > p.keys.rows && (graph.band.left || graph.band.bottom_right);
    const bool partial_tile = backward && version <= 91500 && p.keys.rows % 128 != 0;
    add_indices(p.ragged() || shown_.adds_rows() || tall_band || partial_tile);
    graph.scale = static_cast<float>(p.scale);
    graph.dropout = static_cast<float>(p.dropout.threshold) / 65536;
    graph.deterministic = backward && p.deterministic;
    graph.packed_queries = backward && p.queries.offsets.given() ? size_class(p.queries.rows) : 0;
    graph.packed_keys = backward && p.keys.offsets.given() ? size_class(p.keys.rows) : 0;
    graph.device_index = request_.device.index;
  }

 private:
  View take(DType dtype, const Extents& e, const Axes& strides) {
    const auto stride = [&](size_t axis) { return sizes_of(e)[axis] > 1 ? strides[axis] : 0; };
    return {.data = call_.take<char>(e.inner * strides[0] * size_of(dtype)),
            .dtype = dtype,
            .inner = stride(0),
            .head = stride(1),
            .row = stride(2),
            .column = stride(3)};
  }

  // cuDNN wants a stride on axes of size 1 too, and gets it from `usual`.
  void add(int slot, const View& view, const Extents& extents, const Axes& usual) {
    Tensor& tensor = pass_.graph.tensors.at(slot);
    tensor = {view.dtype, sizes_of(extents), strides_of(view)};
    for (size_t axis = 0; axis < usual.size(); ++axis) {
      if (tensor.sizes[axis] == 1) tensor.strides[axis] = usual[axis];
    }
    pass_.pointers.at(slot) = view.data;
  }

  template <class T>
  T* add_integers(int slot, const Extents& extents) {
    const View view = take(sizeof(T) == 4 ? DType::kInt32 : DType::kInt64, extents, heads_outermost(extents));
    add(slot, view, extents, heads_outermost(extents));
    return static_cast<T*>(view.data);
  }

  // Turns the one long sequence that add() described into a batch.
  void pack(Slot slot) {
    Tensor& tensor = pass_.graph.tensors[slot];
    tensor.sizes[0] = shown_.sequences();
    tensor.sizes[2] = slot >= kK ? shown_.most_keys() : shown_.most_queries();
    tensor.strides[0] = tensor.sizes[2] * tensor.strides[2];
    pass_.indices.offsets[slot] = {
        add_integers<int64_t>(kOffsets + slot, {1, shown_.sequences() + 1, 1, 1, 1}), tensor.strides[2],
        slot >= kK};
  }

  // cuDNN multiplies padding by zero, so NaN there would spread.
  bool must_clear(Slot slot) const {
    if (problem_.page_table.given()) return false;
    const Side& side = slot >= kK ? problem_.keys : problem_.queries;
    const bool has_added_rows =
        slot >= kK ? shown_.keys(1).rows > side.rows : shown_.queries(1).rows > side.rows;
    return has_added_rows || side.lengths.given() || side.offsets.given();
  }

  // A tile may reach this far past the last packed sequence.
  static int64_t overhang(const Side& side) { return side.offsets.given() ? 256 : 0; }

  // A result that the caller does not want goes to the workspace.
  View add_rows(Slot slot, const View& given, int64_t columns, bool is_result) {
    const Side& side = slot >= kK ? problem_.keys : problem_.queries;
    const Extents own = slot >= kK ? key_extents(problem_, columns) : query_extents(problem_, columns);
    const Extents extents = slot >= kK ? shown_.keys(columns) : shown_.queries(columns);
    const bool clears = !is_result && must_clear(slot);
    const Axes usual = rows_outermost(extents);
    // cuDNN shapes its packed workspace after the results' strides, and takes d_q to be laid out like q.
    const bool needs_usual = is_result || (slot == kQ && request_.gradients.d_out.given());
    const bool fits_packing = needs_usual ? has_strides(given, extents, usual)
                                          : extents.rows == 1 || given.row >= extents.heads * given.head;
    const bool in_place = given.given() && !clears && extents.rows == own.rows &&
                          rows_are_aligned(given, extents) && !repeats(given, extents) &&
                          (!side.offsets.given() || fits_packing);
    Extents stored = extents;
    stored.rows += clears ? overhang(side) : 0;
    const View view = in_place ? given : take(problem_.dtype(), stored, rows_outermost(stored));
    if (clears) pass_.cleared[slot] = view;
    if (!in_place && is_result) pass_.after[slot] = {view, given, own};
    if (!in_place && !is_result) pass_.before[slot] = {given, view, own};
    add(slot, view, extents, usual);
    if (side.offsets.given()) pack(slot);
    return view;
  }

  void add_stats() {
    const bool packed = problem_.queries.offsets.given();
    const Extents extents = shown_.queries(1);
    const Axes strides = packed ? rows_outermost(extents) : heads_outermost(extents);
    pass_.tensors.stats = take(DType::kFloat32, extents, strides);
    pass_.stats_bytes = extents.inner * strides[0] * sizeof(float);
    add(kStats, pass_.tensors.stats, extents, strides);
    if (packed) pack(kStats);
  }

  // A bias that only repeats along an axis still has a gradient along it.
  Extents bias_extents() const {
    const View& bias = problem_.bias;
    const View& d_bias = request_.gradients.d_bias;
    const auto size = [&](int64_t View::* axis, int64_t full) {
      return bias.*axis == 0 && d_bias.*axis == 0 ? 1 : full;
    };
    return {1, size(&View::inner, problem_.inner_batch), size(&View::head, problem_.heads),
            size(&View::row, problem_.queries.rows), problem_.keys.rows};
  }

  void add_bias() {
    const Extents extents = bias_extents();
    View view = problem_.bias;
    if (!rows_are_aligned(view, extents) || repeats(view, extents)) {
      view = compact_view(call_, view.dtype, extents);
      pass_.before[kBias] = {problem_.bias, view, extents};
    }
    Extents padded = extents;
    padded.columns = round_up<int64_t>(extents.columns, 8);
    // Its backward pass misreads a bias that has one row, but not one that repeats its row.
    Extents described = extents;
    described.rows = shown_.most_queries();
    add(kBias, view, described, heads_outermost(padded));
  }

  void add_sinks() {
    const Extents extents{1, 1, problem_.heads, 1, 1};
    const View view = take(DType::kFloat32, extents, heads_outermost(extents));
    pass_.before[kSinks] = {problem_.sinks, view, extents};
    add(kSinks, view, extents, heads_outermost(extents));
  }

  void add_gradients() {
    const Gradients& given = request_.gradients;
    Gradients& gradients = pass_.tensors.gradients;
    gradients.d_out = add_rows(kDOut, given.d_out, problem_.value_dim, false);
    gradients.d_q = add_rows(kDQ, given.d_q, problem_.head_dim, true);
    gradients.d_k = add_rows(kDK, given.d_k, problem_.head_dim, true);
    gradients.d_v = add_rows(kDV, given.d_v, problem_.value_dim, true);
    gradients.d_sinks = given.d_sinks;
    pass_.tensors.found = call_.take<uint32_t>(2);
    if (!given.d_bias.given()) return;

    const Extents extents = bias_extents();
    const Axes strides = heads_outermost(extents);
    gradients.d_bias = given.d_bias;
    if (!has_strides(given.d_bias, extents, strides)) {
      gradients.d_bias = take(given.d_bias.dtype, extents, strides);
      pass_.after[kDBias] = {gradients.d_bias, given.d_bias, extents};
    }
    pass_.d_bias_bytes = extents.inner * strides[0] * size_of(given.d_bias.dtype);
    add(kDBias, gradients.d_bias, extents, strides);
  }

  void add_indices(bool with_lengths) {
    const Problem& p = problem_;
    IndicesParams& indices = pass_.indices;
    indices.problem = p;
    indices.most_queries = shown_.most_queries();
    indices.most_keys = shown_.most_keys();
    indices.sequences = shown_.sequences();
    if (with_lengths) {
      indices.q_lengths = add_integers<int32_t>(kQLengths, {1, shown_.sequences(), 1, 1, 1});
      indices.kv_lengths = add_integers<int32_t>(kKvLengths, {1, shown_.sequences(), 1, 1, 1});
      pass_.tensors.q_lengths = indices.q_lengths;
    }
    if (p.page_table.given()) {
      indices.pages = add_integers<int32_t>(kKPages, {1, p.inner_batch, 1, p.keys.rows / p.page_size, 1});
      pass_.graph.tensors[kVPages] = pass_.graph.tensors[kKPages];
      pass_.pointers[kVPages] = indices.pages;
    }
    if (p.dropout.threshold != 0) {
      indices.seed = add_integers<int64_t>(kSeed, {1, 1, 1, 1, 1});
      indices.seed_offset = add_integers<int64_t>(kSeedOffset, {1, 1, 1, 1, 1});
    }
  }

  const Request& request_;
  const Problem& problem_;
  const ShownSizes shown_;
  Call& call_;
  Pass& pass_;
};

}  // namespace

Pass lay_out(const Request& request, int version, Call& call) {
  Pass pass;
  Layout(request, call, pass).add_all(version);
  return pass;
}

}  // namespace heedful::cuda::cudnn
