#include "core/validate.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace heedful {
namespace {

constexpr DTypes kQueryDTypes = kFloats | DTypes{DType::kFloat8E4m3};

int32_t row_count(const char* name, const char* axis, int64_t size) {
  if (size < 0 || size > kMostRows) {
    refuse(name, " has ", axis, " = ", size, ", but lengths must be from 0 to 2^31 - 1");
  }
  return static_cast<int32_t>(size);
}

int32_t head_size(const char* name, const heedful_tensor& tensor) {
  const int64_t size = size_from_end(tensor, 1);
  if (size < 1 || size > kLargestHead) {
    refuse(name, " has head size ", size, ", but it must be from 1 to ", kLargestHead);
  }
  return static_cast<int32_t>(size);
}

int64_t window_side(const char* name, const heedful_optional_int& side) {
  if (side.given == 0) return kUnbounded;
  if (side.value < 0) {
    refuse(name, " is ", side.value, ", but must not be negative; leave a side out to make it unbounded");
  }
  return side.value > 2 * kFarthest ? kUnbounded : side.value;
}

int32_t block_size(const char* name, const heedful_optional_int& size, const heedful_tensor& blocks,
                   const char* needed) {
  if (size.given == 0) return 1;
  if (!given(blocks)) refuse(name, " is given, but needs ", needed);
  if (size.value < 1) refuse(name, " is ", size.value, ", but must be at least 1");
  return static_cast<int32_t>(std::min(size.value, kMostRows));
}

int32_t typical_length(const heedful_optional_int& hint, int32_t longest) {
  return hint.given == 0 ? longest : static_cast<int32_t>(clamped<int64_t>(hint.value, 1, longest));
}

// The kernels compute in the dtype of lse.
double largest_number(DType dtype) {
  return dtype == DType::kFloat64 ? std::numeric_limits<double>::max() : std::numeric_limits<float>::max();
}

}  // namespace

CheckedProblem::CheckedProblem(const heedful_problem& source, Operation operation, bool runs,
                               const heedful_tensor* weights)
    : source_(source), operation_(operation), tensors_("q", source.q, runs) {
  if (source.reserved != 0) refuse("reserved is ", source.reserved, ", but must be 0");
  read_batch();
  read_queries();
  read_keys();
  read_score_sizes(weights);
  read_lengths();
  read_scale();
  read_fp8_scales();
  read_modifiers();
  read_bias_and_sinks();
  read_mask();
  read_lists();
  read_window();
  read_dropout();
  read_functions();
  problem_.deterministic = source.deterministic != 0;
  problem_.allow_tf32 = source.allow_tf32 != 0;
  const auto flag = [](const heedful_optional_int& own, const char* variable, std::string_view value) {
    return own.given != 0 ? own.value != 0 : is_switched_on(variable, value);
  };
  problem_.precise_gradients =
      flag(source.precise_gradients, "HEEDFUL_PRECISE_GRADIENTS", settings_.precise_gradients);
  problem_.batch_invariant =
      flag(source.batch_invariant, "HEEDFUL_BATCH_INVARIANT", settings_.batch_invariant);
}

Shape CheckedProblem::batch() const {
  return batch_axes(batch_rank_, problem_.outer_batch, problem_.inner_batch);
}

// For an option that may leave out all its batch axes.
Shape CheckedProblem::batch_or_none(const heedful_tensor& tensor, int other_axes) const {
  return tensor.rank == other_axes ? Shape() : batch().or_ones();
}

Shape CheckedProblem::batch_of(bool packed) const {
  if (!packed) return batch();
  return batch_rank_ == 2 ? Shape() + batch()[0] : Shape();
}

// For an option whose last axes are heads, rows and columns. It may have one slice for each key head.
Axis CheckedProblem::heads_of(const heedful_tensor& option) const {
  const int64_t groups = problem_.kv_heads;
  if (groups == 1 || groups == problem_.heads) return {"H", &View::head, problem_.heads, true};
  if (size_from_end(option, 3) == groups) return {"Hk", &View::head, groups};
  return {"Hk or H", &View::head, problem_.heads, true};
}

View CheckedProblem::sliced(View view, const heedful_tensor& option) const {
  if (view.given() && problem_.kv_heads > 1 && size_from_end(option, 3) == problem_.kv_heads) {
    view.heads_per_slice = row_count("q", "H / Hk", problem_.group());
  }
  return view;
}

Axis CheckedProblem::query_rows() const {
  return {given(source_.q_offsets) ? "total" : "T", &View::row, problem_.queries.rows};
}

Axis CheckedProblem::key_rows() const {
  return {given(source_.kv_offsets) ? "total" : "S", &View::row, problem_.keys.rows};
}

Shape CheckedProblem::query_shape(const char* features, int64_t size) const {
  Shape shape = batch_of(given(source_.q_offsets));
  shape.append(query_rows(), heads(), Axis{features, &View::column, size});
  return shape;
}

Shape CheckedProblem::key_shape(const char* features, int64_t size) const {
  const bool paged = given(source_.page_table);
  Shape shape =
      paged ? Shape() + Axis{"pool", &View::inner, problem_.pool_pages} : batch_of(given(source_.kv_offsets));
  shape.append(paged ? Axis{"page size", &View::row, problem_.page_size} : key_rows(),
               Axis{"Hk", &View::head, problem_.kv_heads}, Axis{features, &View::column, size});
  return shape;
}

Shape CheckedProblem::out_shape() const {
  return operation_ == Operation::kScores ? score_shape(heads()) : query_shape("Dv", problem_.value_dim);
}

Shape CheckedProblem::lse_shape() const {
  Shape shape = batch_of(given(source_.q_offsets));
  shape.append(heads(), query_rows());
  return shape;
}

Shape CheckedProblem::score_shape(const Axis& head_axis) const {
  Shape shape = batch();
  shape.append(head_axis, Axis{"T", &View::row, problem_.queries.longest},
               Axis{"S", &View::column, problem_.keys.longest});
  return shape;
}

Shape CheckedProblem::sinks_shape() const { return batch_or_none(source_.sinks, 1) + heads(); }

DTypes CheckedProblem::key_dtypes() const {
  const DTypes own = {problem_.dtype()};
  return size_of(problem_.dtype()) == 2 ? own | kFp8 : own;
}

DTypes CheckedProblem::out_dtypes() const {
  return is_fp8(problem_.dtype()) ? own_or_fp32() | DTypes{DType::kFloat16} : own_or_fp32();
}

void CheckedProblem::check_differentiable() const {
  if (!is_fp8(problem_.k.dtype)) return;
  refuse("k has dtype ", name_of(problem_.k.dtype),
         ", but fp8 inputs serve the forward pass only: they have no gradient or other derivative");
}

void CheckedProblem::read_batch() {
  const heedful_tensor& q = source_.q;
  if (!given(source_.q_offsets)) {
    check_outline("q", q, kQueryDTypes, 3, 5, "(B, T, H, D), where B is at most two axes");
    batch_rank_ = q.rank - 3;
    problem_.outer_batch = size_from_end(q, 5);
    problem_.inner_batch = size_from_end(q, 4);
    return;
  }
  const heedful_tensor& offsets = source_.q_offsets;
  check_outline("q_offsets", offsets, kIntegers, 1, 2, "(B + 1)");
  if (size_from_end(offsets, 1) == 0) refuse("q_offsets has no entry, but must have B + 1");
  batch_rank_ = offsets.rank;
  check_outline(
      "q", q, kQueryDTypes, batch_rank_ + 2, batch_rank_ + 2,
      batch_rank_ == 1 ? "(total, H, D) with q_offsets" : "(B1, total, H, D) with 2-axis q_offsets");
  problem_.outer_batch = size_from_end(q, 4);
  problem_.inner_batch = size_from_end(offsets, 1) - 1;
}

void CheckedProblem::read_queries() {
  const heedful_tensor& q = source_.q;
  problem_.queries.rows = row_count("q", "T", size_from_end(q, 3));
  problem_.heads = size_from_end(q, 2);
  if (problem_.heads == 0) refuse("q has 0 heads, but must have at least 1");
  problem_.head_dim = head_size("q", q);
  problem_.q = tensors_.required("q", q, query_shape("D", problem_.head_dim), kQueryDTypes);
}

void CheckedProblem::read_keys() {
  const heedful_tensor& k = source_.k;
  const DTypes dtypes = key_dtypes();
  if (given(source_.page_table)) {
    read_pages();
  } else {
    const bool packed = given(source_.kv_offsets);
    if (packed && batch_rank_ == 0) refuse("kv_offsets is given, so q must have a batch axis or q_offsets");
    const char* axes = "(B, S, Hk, D), with the batch axes of q";
    if (given(source_.q_offsets)) axes = "(B, S, Hk, D), or come with kv_offsets or a page_table";
    if (packed)
      axes = batch_rank_ == 1 ? "(total, Hk, D) with kv_offsets" : "(B1, total, Hk, D) with kv_offsets";
    const int rank = batch_rank_ + (packed ? 2 : 3);
    check_outline("k", k, dtypes, rank, rank, axes);
    problem_.keys.rows = row_count("k", "S", size_from_end(k, 3));
  }
  problem_.kv_heads = size_from_end(k, 2);
  if (problem_.kv_heads == 0 || problem_.heads % problem_.kv_heads != 0) {
    refuse("k has ", problem_.kv_heads, " heads, but their number must divide q's ", problem_.heads,
           " heads");
  }
  problem_.k = tensors_.required("k", k, key_shape("D", problem_.head_dim), dtypes);

  if (operation_ == Operation::kScores) {
    check_absent("v", source_.v, "for scores");
    return;
  }
  problem_.v = tensors_.required("v", source_.v, key_shape("Dv", Axis::kAny), {problem_.k.dtype});
  problem_.value_dim = head_size("v", source_.v);
}

void CheckedProblem::read_pages() {
  check_absent("kv_offsets", source_.kv_offsets, "with a page_table");
  if (!given(source_.kv_lengths)) refuse("page_table is given, but needs kv_lengths");
  check_outline("k", source_.k, key_dtypes(), 4, 4, "(pool, page size, Hk, D) with a page_table");
  problem_.pool_pages = source_.k.sizes[0];
  problem_.page_size = row_count("k", "page size", source_.k.sizes[1]);
  if (problem_.page_size == 0) refuse("k has page size 0, but it must be at least 1");
  problem_.page_table = tensors_.required("page_table", source_.page_table,
                                          batch().or_ones() + Axis{"pages", &View::column}, kIntegers);
  const int64_t pages = size_from_end(source_.page_table, 1);
  if (pages > kMostRows / problem_.page_size) {
    refuse("page_table has ", pages, " pages of ", problem_.page_size,
           " keys, but lengths must be below 2^31");
  }
  problem_.keys.rows = static_cast<int32_t>(pages * problem_.page_size);
}

// T and S of the weights, the bias, the mask and the lists. Where packing or paging leaves one open, the
// weights or the bias decide, or else the least that the others' blocks hold. All must agree with it.
void CheckedProblem::read_score_sizes(const heedful_tensor* weights) {
  const heedful_tensor& mask = source_.mask;
  const heedful_tensor& lists = source_.kv_indices;
  problem_.mask_block_rows = block_size("mask_block_rows", source_.mask_block_rows, mask, "a mask");
  problem_.mask_block_keys = block_size("mask_block_keys", source_.mask_block_keys, mask, "a mask");
  problem_.index_rows = block_size("index_block_rows", source_.index_block_rows, lists, "kv_indices");
  problem_.index_keys = block_size("index_block_keys", source_.index_block_keys, lists, "kv_indices");
  const auto open_size = [&](const char* axis, int place, int32_t rows, int32_t block) {
    if (weights != nullptr) return row_count("weights", axis, size_from_end(*weights, place));
    const int64_t bias_size = given(source_.bias) ? size_from_end(source_.bias, place) : 1;
    if (bias_size != 1) return row_count("bias", axis, bias_size);
    const int64_t mask_size = given(mask) ? row_count("mask", axis, size_from_end(mask, place)) : 1;
    int64_t room = mask_size == 1 ? kUnbounded : mask_size * block;
    if (place == 2 && given(lists) && !has_packed_lists()) {
      room = std::min(room,
                      int64_t{row_count("kv_indices", axis, size_from_end(lists, 2))} * problem_.index_rows);
    }
    return room == kUnbounded ? rows : static_cast<int32_t>(std::min(room, kMostRows));
  };
  Side& queries = problem_.queries;
  Side& keys = problem_.keys;
  const bool keys_open = given(source_.kv_offsets) || given(source_.page_table);
  queries.longest =
      given(source_.q_offsets) ? open_size("T", 2, queries.rows, problem_.mask_block_rows) : queries.rows;
  keys.longest = keys_open ? open_size("S", 1, keys.rows, problem_.mask_block_keys) : keys.rows;
  queries.typical = typical_length(source_.max_q_len, std::min(queries.longest, queries.rows));
  keys.typical = typical_length(source_.max_kv_len, std::min(keys.longest, keys.rows));

  check_count("the batch sizes, H, the longer of T and S, and the head size",
              {problem_.outer_batch, problem_.inner_batch, problem_.heads,
               std::max({queries.rows, queries.longest, keys.rows, keys.longest}),
               std::max(problem_.head_dim, problem_.value_dim)});
  if (operation_ == Operation::kScores || given(source_.bias)) {
    check_count("the batch sizes, H, T and S",
                {problem_.outer_batch, problem_.inner_batch, problem_.heads, queries.longest, keys.longest});
  }
}

void CheckedProblem::read_lengths() {
  const auto each_sequence = [&] { return batch().or_ones(); };
  const auto offsets = [&] {
    return batch_of(true).or_ones() + Axis{"B + 1", &View::inner, problem_.inner_batch + 1};
  };
  Side& queries = problem_.queries;
  Side& keys = problem_.keys;
  queries.lengths = tensors_.optional("q_lengths", source_.q_lengths, each_sequence, kIntegers);
  keys.lengths = tensors_.optional("kv_lengths", source_.kv_lengths, each_sequence, kIntegers);
  problem_.kv_starts = tensors_.optional("kv_starts", source_.kv_starts, each_sequence, kIntegers);
  queries.offsets = tensors_.optional("q_offsets", source_.q_offsets, offsets, kIntegers);
  keys.offsets = tensors_.optional("kv_offsets", source_.kv_offsets, offsets, kIntegers);

  if (given(source_.q_segments) != given(source_.kv_segments)) {
    refuse(given(source_.q_segments) ? "q_segments is given, but needs kv_segments"
                                     : "kv_segments is given, but needs q_segments");
  }
  const auto each_query = [&] { return batch_of(queries.offsets.given()).or_ones() + query_rows(); };
  const auto each_key = [&] { return batch_of(keys.offsets.given()).or_ones() + key_rows(); };
  queries.segments = tensors_.optional("q_segments", source_.q_segments, each_query, kIntegers);
  keys.segments = tensors_.optional("kv_segments", source_.kv_segments, each_key, kIntegers);

  // An empty pool has no page to which the GPU could clamp a page number.
  if (problem_.page_table.given() && problem_.pool_pages == 0) keys.rows = 0;
}

void CheckedProblem::read_scale() {
  problem_.scale = source_.scale.given != 0 ? source_.scale.value : 1 / std::sqrt(problem_.head_dim);
  if (!(std::abs(problem_.scale) <= largest_number(problem_.dtype()))) {
    refuse("scale is ", problem_.scale, ", but must be finite in ", name_of(lse_dtype(problem_.dtype())));
  }
}

void CheckedProblem::read_fp8_scales() {
  const auto read = [&](const char* name, const heedful_tensor& scale, const View& scaled, const char* when) {
    if (!given(scale) && scale.data == nullptr) return Fp8Scale{};
    if (!is_fp8(scaled.dtype)) check_absent(name, scale, when);
    return tensors_.scale(name, scale, batch(), problem_.kv_heads);
  };
  problem_.q_scale = read("q_scale", source_.q_scale, problem_.q, "unless q is fp8");
  problem_.k_scale = read("k_scale", source_.k_scale, problem_.k, "unless k is fp8");
  problem_.v_scale = read("v_scale", source_.v_scale, problem_.v, "unless v is fp8");
}

void CheckedProblem::read_modifiers() {
  Modifiers& modifiers = problem_.modifiers;
  if (source_.softcap.given != 0) {
    modifiers.softcap = source_.softcap.value;
    const double largest = largest_number(problem_.dtype());
    if (!(modifiers.softcap > 1 / largest && modifiers.softcap <= largest)) {
      refuse("softcap is ", modifiers.softcap, ", but must be positive and finite in ",
             name_of(lse_dtype(problem_.dtype())));
    }
  }
  const auto alibi = [&] { return batch_or_none(source_.alibi, 1) + heads(); };
  modifiers.alibi = tensors_.optional("alibi", source_.alibi, alibi, {DType::kFloat32});
}

void CheckedProblem::read_bias_and_sinks() {
  const auto bias = [&] { return score_shape(heads_of(source_.bias)).or_ones(); };
  problem_.bias = sliced(tensors_.optional("bias", source_.bias, bias, own_or_fp32()), source_.bias);
  problem_.sinks = tensors_.optional("sinks", source_.sinks, [&] { return sinks_shape(); }, own_or_fp32());
}

void CheckedProblem::read_mask() {
  const auto shape = [&] {
    const int32_t rows = problem_.mask_block_rows;
    const int32_t keys = problem_.mask_block_keys;
    return (batch() + heads_of(source_.mask) +
            Axis{rows == 1 ? "T" : "T / mask_block", &View::row, ceil_div(problem_.queries.longest, rows)} +
            Axis{keys == 1 ? "S" : "S / mask_block", &View::column, ceil_div(problem_.keys.longest, keys)})
        .or_ones();
  };
  problem_.mask = sliced(tensors_.optional("mask", source_.mask, shape, {DType::kBool}), source_.mask);
}

void CheckedProblem::read_lists() {
  const heedful_tensor& lists = source_.kv_indices;
  const auto shape = [&] {
    const int32_t rows = problem_.index_rows;
    const Axis blocks = {rows == 1 ? "T" : "T / index_block", &View::row,
                         ceil_div(problem_.queries.longest, rows)};
    const bool packed = has_packed_lists();
    return batch_of(packed).or_ones() + heads_of(lists) + (packed ? query_rows() : blocks) +
           Axis{"K", &View::column};
  };
  problem_.kv_indices = sliced(tensors_.optional("kv_indices", lists, shape, kIntegers), lists);
  if (given(lists)) problem_.index_count = row_count("kv_indices", "K", size_from_end(lists, 1));
}

void CheckedProblem::read_window() {
  problem_.window_left = window_side("window_left", source_.window_left);
  problem_.window_right = window_side("window_right", source_.window_right);
  if (source_.causal != 0) problem_.window_right = 0;
  const auto lookback = [&] { return batch_or_none(source_.lookback, 0); };
  problem_.lookback =
      SequenceIntegers::of(tensors_.optional("lookback", source_.lookback, lookback, kIntegers));

  const auto shape = [&] { return batch_or_none(source_.diagonals, 0); };
  problem_.diagonals =
      SequenceIntegers::of(tensors_.optional("diagonals", source_.diagonals, shape, kIntegers));
  if (source_.diagonal.given != 0) {
    check_absent("diagonals", source_.diagonals, "when diagonal is given");
    problem_.diagonal = source_.diagonal.value;
    if (problem_.diagonal < -kFarthest || problem_.diagonal > kFarthest) {
      refuse("diagonal is ", problem_.diagonal, ", but must be from -2^60 to 2^60");
    }
  }
  problem_.bottom_right = source_.diagonal.given == 0 && !problem_.diagonals.given();

  const Side& queries = problem_.queries;
  const Side& keys = problem_.keys;
  const bool matters = problem_.window_left != kUnbounded || problem_.window_right != kUnbounded ||
                       problem_.lookback.given() || problem_.modifiers.use_distance();
  const bool square = !queries.offsets.given() && !keys.offsets.given() && queries.rows == keys.rows;
  if (problem_.bottom_right && matters && square && queries.rows > 1 && keys.lengths.given() &&
      !queries.lengths.given()) {
    refuse("kv_lengths is given without q_lengths, and T = S = ", queries.rows,
           ", so the default diagonal would align the last padded query with the last used key: give "
           "q_lengths too, or a diagonal (0 is top-left)");
  }
}

void CheckedProblem::read_dropout() {
  constexpr double kUnits = 65536;
  const double rate = source_.dropout;
  if (!(rate >= 0 && rate <= 1)) refuse("dropout is ", rate, ", but must be from 0 to 1");

  Dropout& dropout = problem_.dropout;
  const auto seeds = [&] { return batch_or_none(source_.seeds, 0); };
  const auto origins = [] { return Shape() + Axis{"indices", &View::column, 4}; };
  dropout.seeds = SequenceIntegers::of(tensors_.optional("seeds", source_.seeds, seeds, kIntegers));
  dropout.origins = tensors_.optional("dropout_origins", source_.dropout_origins, origins, kIntegers);
  if (source_.seed.given != 0) {
    check_absent("seeds", source_.seeds, "when seed is given");
    dropout.seed = source_.seed.value;
  }
  if (rate == 0) return;
  if (tensors_.runs() && source_.seed.given == 0 && !dropout.seeds.given()) {
    refuse("dropout is ", rate, ", so a seed must be given");
  }

  dropout.threshold = static_cast<uint32_t>(std::lround(rate * kUnits));
  dropout.keep_scale = dropout.threshold == kUnits ? 0 : kUnits / (kUnits - dropout.threshold);
  std::ranges::copy(source_.dropout_origin, dropout.origin);
  const std::array<int64_t, 3> default_steps = {problem_.inner_batch, 1, 1};
  for (int i = 0; i < 3; ++i) {
    const heedful_optional_int& step = source_.dropout_steps[i];
    dropout.steps[i] = step.given != 0 ? step.value : default_steps[i];
  }
}

Results CheckedProblem::results(const heedful_results& results, Role role) const {
  const auto shape = [&] { return lse_shape(); };
  const DTypes lse = {lse_dtype(problem_.dtype())};
  if (role == Role::kInput || results.for_backward != 0) check_differentiable();
  Results checked;
  checked.out = tensors_.required("out", results.out, out_shape(), out_dtypes(), role);
  checked.lse = role == Role::kInput ? tensors_.required("lse", results.lse, shape(), lse)
                                     : tensors_.optional("lse", results.lse, shape, lse, role);
  checked.lse_residual = tensors_.optional("lse_residual", results.lse_residual, shape, lse, role);
  if (role == Role::kResult)
    checked.max_logits = tensors_.optional("max_logits", results.max_logits, shape, lse, role);
  if (!checked.lse.given()) check_absent("lse_residual", results.lse_residual, "without lse");
  return checked;
}

View CheckedProblem::weights(const heedful_tensor& weights) const {
  return tensors_.required("weights", weights, score_shape(heads()), out_dtypes(), Role::kResult);
}

Gradients CheckedProblem::gradients(const heedful_gradients& gradients) const {
  check_differentiable();
  if (problem_.page_table.given()) refuse("page_table is given, but pages serve the forward pass only");
  if (operation_ == Operation::kScores) {
    check_absent("d_lse", gradients.d_lse, "for scores");
    check_absent("d_v", gradients.d_v, "for scores");
  }
  if (!problem_.bias.given()) check_absent("d_bias", gradients.d_bias, "without a bias");
  if (!problem_.sinks.given()) check_absent("d_sinks", gradients.d_sinks, "without sinks");

  const auto result = [&](const char* name, const heedful_tensor& tensor, const View& input, auto shape) {
    return tensors_.optional(name, tensor, shape, {input.dtype, DType::kFloat32}, Role::kResult);
  };
  const Problem& p = problem_;
  Gradients g;
  g.d_out = tensors_.required("d_out", gradients.d_out, out_shape(), own_or_fp32());
  g.d_lse = tensors_.optional("d_lse", gradients.d_lse, [&] { return lse_shape(); }, {lse_dtype(p.dtype())});
  g.d_q = result("d_q", gradients.d_q, p.q, [&] { return query_shape("D", p.head_dim); });
  g.d_k = result("d_k", gradients.d_k, p.k, [&] { return key_shape("D", p.head_dim); });
  g.d_v = result("d_v", gradients.d_v, p.v, [&] { return key_shape("Dv", p.value_dim); });
  g.d_bias = result("d_bias", gradients.d_bias, p.bias,
                    [&] { return score_shape(heads()).sized_like(source_.bias); });
  g.d_sinks =
      result("d_sinks", gradients.d_sinks, p.sinks, [&] { return sinks_shape().sized_like(source_.sinks); });
  g.d_captured = captured_gradients(gradients.d_captured);
  g.d_bias.heads_per_slice = p.bias.heads_per_slice;
  // A stride of 0 on an empty axis must not pass for a sum into one element.
  if (g.d_bias.given() && !has_elements(gradients.d_bias)) g.d_bias = {};
  if (g.d_sinks.given() && !has_elements(gradients.d_sinks)) g.d_sinks = {};
  return g;
}

heedful_tensor CheckedProblem::compact_out() const {
  return compact_tensor(out_shape(), widened(problem_.dtype()), device());
}

heedful_tensor CheckedProblem::compact_lse() const {
  return compact_tensor(lse_shape(), lse_dtype(problem_.dtype()), device());
}

}  // namespace heedful
