#include "harness/inputs.h"

#include <algorithm>
#include <numeric>
#include <stdexcept>

#include "harness/functions.h"
#include "harness/number.h"
#include "harness/patterns.h"
#include "harness/random.h"

namespace harness {
namespace {

using Axes = std::vector<AxisIndex>;

heedful_dtype float_dtype(const Case& test, const std::string& name) {
  return lists(test.fp32, name) ? HEEDFUL_FLOAT32 : dtype_named(test.dtype);
}

heedful_dtype lse_dtype(const Case& test) { return test.dtype == "fp64" ? HEEDFUL_FLOAT64 : HEEDFUL_FLOAT32; }

Axes batch_and(const Case& test, const Axes& others, bool packed = false) {
  Axes axes;
  if (test.outer) axes.push_back(kOuter);
  if (test.batch && !packed) axes.push_back(kInner);
  for (const AxisIndex axis : others) axes.push_back(axis);
  return axes;
}

Array blank_like(const Array& array, heedful_dtype dtype) { return {dtype, array.axes, array.shown}; }

Array blank_lse(const Case& test, const Array& rows) {
  return {lse_dtype(test), batch_and(test, {kHead, kRow}, !test.q_packed.empty()), rows.shown};
}

Array blank_out(const Case& test, const Array& q, heedful_dtype dtype) {
  if (test.op == "scores") {
    return {dtype,
            batch_and(test, {kHead, kRow, kColumn}),
            {test.outer_size(), test.inner_size(), test.heads, test.rows, test.key_count()}};
  }
  Index sizes = q.shown;
  sizes[kColumn] = test.value_size();
  return {dtype, q.axes, sizes};
}

class Maker {
 public:
  explicit Maker(const Case& test) : test_(test), inputs_{test, {}} {}

  Inputs attention() {
    const int64_t q_rows = add_offsets("q_offsets", test_.q_packed, test_.rows);
    int64_t kv_rows = add_offsets("kv_offsets", test_.kv_packed, test_.key_count());
    add_lengths("q_lengths", test_.q_lengths, "q_offsets", test_.rows);
    const bool implied = test_.page != 0 && test_.kv_lengths.empty();
    add_lengths("kv_lengths", implied ? text(kv_rows) : test_.kv_lengths, "kv_offsets", test_.key_count());
    add_lengths("kv_starts", test_.kv_starts, "kv_offsets", test_.key_count());
    if (test_.page != 0) kv_rows = add_page_table();
    add_segments("q_segments", !test_.q_packed.empty(), q_rows);
    add_segments("kv_segments", !test_.kv_packed.empty(), kv_rows);
    add_features(q_rows, kv_rows);
    add_bias();
    add_mask();
    add_lists(q_rows);
    add_small_options();
    add_functions(inputs_);
    if (test_.offset != 0) add_common_offsets();
    if (test_.has_backward()) add_output_gradients(inputs_["q"]);
    // The contract exempts cuDNN for these.
    const bool exempt = test_.backend == "cudnn" && (!test_.bias.empty() || test_.page != 0);
    if (test_.poison != 0 && !exempt) poison_padding();
    if (!test_.unseen.empty() && test_.page != 0) give_up_unseen_pages();
    if (test_.latent != 0) take_values_from_keys();
    return std::move(inputs_);
  }

  // Some rows have no key in one part, and some in any.
  Inputs merge() {
    const Array out(dtype_named(test_.dtype), batch_and(test_, {kRow, kHead, kColumn}),
                    sizes(test_.heads, test_.rows, test_.value_size()));
    for (int64_t part = 0; part < test_.parts; ++part) {
      Random random(test_.seed, text("part", part));
      Array& lse = add_normal(text("lses", part), blank_lse(test_, out), 2 * test_.gain, test_.shift);
      lse.fill(
          [&](const Index& at) { return at[kRow] % 7 == 5 || random.chance(0.2) ? -kInfinity : lse[at]; });
      Array& values = add_normal(text("outs", part), out);
      values.fill([&](const Index& at) { return lse[at] == -kInfinity ? 0 : values[at]; });
    }
    if (test_.has_backward()) add_output_gradients(out);
    return std::move(inputs_);
  }

 private:
  Index sizes(int64_t heads = 1, int64_t rows = 1, int64_t columns = 1) const {
    return {test_.outer_size(), test_.inner_size(), heads, rows, columns};
  }

  Array& add_integers(const std::string& name, const Axes& axes, const Index& all_sizes) {
    return inputs_.arrays[name] = {lists(test_.int64, name) ? HEEDFUL_INT64 : HEEDFUL_INT32, axes, all_sizes};
  }

  Array& add_normal(const std::string& name, Array array, double gain = 1, double shift = 0) {
    draw_normals(test_.seed, name, array.values);
    for (double& value : array.values) value = value * gain + shift;
    round_all(array.values, array.dtype);
    return inputs_.arrays[name] = std::move(array);
  }

  // With stride 0 on the first `axes` axes, if the case asks for it.
  Array expandable(const std::string& name, const Array& array, int axes) const {
    Index stored = array.sizes;
    for (int axis = 0; axis < axes && lists(test_.expand, name); ++axis)
      stored[axis] = std::min<int64_t>(stored[axis], 1);
    Array expanded(array.dtype, array.axes, stored);
    expanded.shown = array.sizes;
    return expanded;
  }

  // The ends are the likeliest to go wrong.
  static int64_t draw_length(Random& random, int64_t most) {
    if (random.chance(0.3)) return random.one_of<int64_t>({0, std::min<int64_t>(1, most), most, most});
    return random.between(0, most);
  }

  // Returns the size of the row axis.
  int64_t add_offsets(const std::string& name, const std::string& slots, int64_t most) {
    if (slots.empty()) return most;
    if (slots == "same") {
      inputs_.arrays[name] = inputs_.arrays.at("q_offsets");
      return static_cast<int64_t>(std::ranges::max(inputs_[name].values)) + test_.margin;
    }
    Random random(test_.seed, name);
    std::vector<int64_t> list;
    if (slots == "mixed") {
      list = serving_step(random, test_.inner_size(), most);
    } else if (slots != "random") {
      list = integers_in(slots);
    }
    Array& offsets = add_integers(name, batch_and(test_, {}), {test_.outer_size(), test_.inner_size() + 1});
    int64_t end = 0;
    int64_t total = 0;
    size_t next = 0;
    offsets.fill([&](const Index& at) {
      if (at[kInner] == 0) {
        end = test_.margin;
      } else {
        end += list.empty() ? draw_length(random, most) : list[next++ % list.size()];
      }
      total = std::max(total, end);
      return end;
    });
    return total + test_.margin;
  }

  void add_lengths(const std::string& name, const std::string& how, const char* offsets_name, int64_t rows) {
    if (how.empty()) return;
    Random random(test_.seed, name);
    const Array& offsets = inputs_[offsets_name];
    Array room(HEEDFUL_INT64, batch_and(test_, {}), sizes());
    room.fill([&](const Index& at) {
      return offsets.given() ? offsets.integer({at[kOuter], at[kInner] + 1}) - offsets.integer(at) : rows;
    });
    Array& lengths = add_integers(name, room.axes, how == "shared" ? Index{1, 1} : sizes());
    if (how == "shared") {
      const double least = room.values.empty() ? 0 : std::ranges::min(room.values);
      lengths.values[0] = static_cast<double>(draw_length(random, static_cast<int64_t>(least)));
    } else if (how == "random") {
      // Starts stay low, so that most sequences keep some keys.
      lengths.fill([&](const Index& at) {
        return name == "kv_starts" ? random.between(0, room.integer(at) / 2)
                                   : draw_length(random, room.integer(at));
      });
    } else {
      const std::vector<int64_t> list = integers_in(how);
      lengths.fill([&](const Index& at) { return list[lengths.place(at) % list.size()]; });
    }
  }

  int64_t pages() const { return blocks_in(test_.key_count(), test_.page); }
  int64_t pool_size() const { return test_.outer_size() * test_.inner_size() * pages() + 2; }

  // Returns how many keys it has room for. Page 0, which a negative entry is clamped to, is never used.
  int64_t add_page_table() {
    Random random(test_.seed, "page_table");
    std::vector<int64_t> pool(pool_size() - 1);
    std::iota(pool.begin(), pool.end(), 1);
    for (int64_t i = 1; i < std::ssize(pool); ++i) std::swap(pool[i], pool[random.between(0, i)]);
    Array& table = add_integers("page_table", batch_and(test_, {kColumn}), sizes(1, 1, pages()));
    table.fill([&](const Index& at) {
      const Sequence s(inputs_, at[kOuter], at[kInner]);
      const int64_t first = at[kColumn] * test_.page;
      const bool used = std::max(first, s.kv_start) < std::min(first + test_.page, s.kv_length);
      return used ? pool[table.place(at)] : random.one_of<int64_t>({-1, INT32_MAX, INT32_MIN, 0});
    });
    return pages() * test_.page;
  }

  void take_values_from_keys() {
    if (test_.op != "attention" || test_.value_size() > test_.head_dim)
      throw std::invalid_argument("latent needs op=attention and Dv <= D");
    const Array& k = inputs_["k"];
    Index stored = k.sizes;
    Index shown = k.shown;
    stored[kColumn] = shown[kColumn] = test_.value_size();
    Array& v = inputs_.arrays["v"] = {k.dtype, k.axes, stored};
    v.shown = shown;
    v.fill([&](const Index& at) { return k[at]; });
    if (inputs_["k_scale"].given()) inputs_.arrays["v_scale"] = inputs_["k_scale"];
  }

  // As a server does with pages that have left the window.
  void give_up_unseen_pages() {
    if (!lists("nan,-1", test_.unseen)) throw std::invalid_argument("unknown unseen: " + test_.unseen);
    for (const Sequence& s : sequences_of(inputs_)) {
      std::vector<bool> seen(pages());
      for (int64_t j = s.kv_start; j < s.kv_length; ++j) {
        for (int64_t i = 0; i < s.q_length && !seen[j / test_.page]; ++i)
          seen[j / test_.page] = s.in_window(i, j);
      }
      each_key_element(s, [&](Array& array, const Index& at, int64_t j) {
        if (!seen[j / test_.page]) array[at] = kNan;
      });
      for (int64_t page = 0; page < pages() && test_.unseen == "-1"; ++page) {
        if (!seen[page]) inputs_.arrays["page_table"][{s.outer, s.inner, 0, 0, page}] = -1;
      }
    }
  }

  // Calls visit(k or v, index, key) for what the sequence uses.
  template <class Visit>
  void each_key_element(const Sequence& s, Visit visit) {
    for (const char* name : {"k", "v"}) {
      if (!inputs_[name].given()) continue;
      Array& array = inputs_.arrays[name];
      for (int64_t head = 0; head < test_.kv_head_count(); ++head) {
        for (int64_t j = s.kv_start; j < s.kv_length; ++j) {
          for (Index at = s.key(head, j); at[kColumn] < array.sizes[kColumn]; ++at[kColumn])
            visit(array, at, j);
        }
      }
    }
  }

  void add_common_offsets() {
    if (!lists("call,sequence,segment", test_.offset_by))
      throw std::invalid_argument("unknown offset_by: " + test_.offset_by);
    const Array& segments = inputs_["kv_segments"];
    for (const Sequence& s : sequences_of(inputs_)) {
      const int64_t number = test_.offset_by == "call" ? 0 : s.outer * test_.inner_size() + s.inner;
      const bool by_segment = test_.offset_by == "segment" && segments.given();
      std::map<std::tuple<const Array*, int64_t, int64_t>, std::vector<double>> vectors;
      each_key_element(s, [&](Array& array, const Index& at, int64_t j) {
        const int64_t id = by_segment ? segments.integer(s.key_entry(j)) : 0;
        std::vector<double>& vector = vectors[{&array, at[kHead], id}];
        if (vector.empty()) {
          Random random(test_.seed,
                        text("offset ", &array == &inputs_["k"], " ", number, " ", at[kHead], " ", id));
          vector.resize(array.sizes[kColumn]);
          for (double& value : vector) value = random.chance(0.5) ? test_.offset : -test_.offset;
        }
        array[at] = rounded(array[at] + vector[at[kColumn]], array.dtype);
      });
    }
  }

  void add_segments(const std::string& name, bool packed, int64_t rows) {
    if (test_.segments != 0)
      draw_segments(test_, add_integers(name, batch_and(test_, {kRow}, packed), sizes(1, rows)));
  }

  void add_features(int64_t q_rows, int64_t kv_rows) {
    const heedful_dtype dtype = dtype_named(test_.cache.empty() ? test_.dtype : test_.cache);
    const heedful_dtype q_dtype = test_.fp8_q != 0 ? dtype : dtype_named(test_.dtype);
    const auto keys = [&](const char* name, int64_t size) {
      const int64_t heads = test_.kv_head_count();
      if (test_.page != 0) {
        return Array(dtype, {kInner, kRow, kHead, kColumn}, {1, pool_size(), heads, test_.page, size});
      }
      const Axes axes = batch_and(test_, {kRow, kHead, kColumn}, !test_.kv_packed.empty());
      return expandable(name, {dtype, axes, sizes(heads, kv_rows, size)}, 2);
    };
    const Axes q_axes = batch_and(test_, {kRow, kHead, kColumn}, !test_.q_packed.empty());
    add_normal("q", {q_dtype, q_axes, sizes(test_.heads, q_rows, test_.head_dim)}, test_.gain, test_.shift);
    add_normal("k", keys("k", test_.head_dim), test_.gain, -test_.shift);
    if (test_.op != "scores") add_normal("v", keys("v", test_.value_size()));
    for (const char* name : {"q", "k", "v"}) add_scale(name);
  }

  // No power of two, so that a kernel cannot apply it exactly by luck.
  void add_scale(const std::string& name) {
    if (test_.scales.empty() || !is_fp8(inputs_[name].dtype)) return;
    Axes axes = test_.scales == "B,Hk" ? batch_and(test_, {kHead}) : Axes{kHead};
    if (test_.scales == "1") axes.clear();
    Random random(test_.seed, name + "_scale");
    Array& scale = inputs_.arrays[name + "_scale"] = {HEEDFUL_FLOAT32, axes, sizes(test_.kv_head_count())};
    scale.fill([&](const Index&) { return static_cast<float>(std::exp2(2 * random.uniform() - 1)); });
  }

  // `shape` names the last four axes, or all five; with four, the outer axis goes with the inner.
  Array score_like(const std::string& name, heedful_dtype dtype, const std::string& shape, Index full) const {
    std::vector<std::string> words = split(shape);
    if (words.size() == 4) words.insert(words.begin(), std::string(words.front()));
    if (words.size() != 5) throw std::invalid_argument(name + " needs four or five axes");
    if (words[kHead] == "Hk") full[kHead] = test_.kv_head_count();
    Index stored = full;
    for (size_t axis = 0; axis < 5; ++axis) stored[axis] = words[axis] == "1" ? 1 : full[axis];
    Array array(dtype, batch_and(test_, {kHead, kRow, kColumn}), stored);
    for (const AxisIndex axis : array.axes)
      array.shown[axis] = lists(test_.expand, name) ? full[axis] : stored[axis];
    return array;
  }

  void add_bias() {
    if (test_.bias.empty()) return;
    Array& bias = add_normal("bias", score_like("bias", float_dtype(test_, "bias"), test_.bias,
                                                sizes(test_.heads, test_.rows, test_.key_count())));
    if (!test_.additive.empty()) draw_additive_mask(test_, bias);
    Random random(test_.seed, "holes");
    for (double& value : bias.values) value = random.chance(test_.holes) ? -kInfinity : value;
  }

  void add_mask() {
    if (test_.mask.empty()) return;
    const int64_t rows = test_.block_rows.value_or(1);
    const int64_t keys = test_.block_keys.value_or(1);
    Array mask =
        score_like("mask", HEEDFUL_BOOL, test_.mask,
                   sizes(test_.heads, blocks_in(test_.rows, rows), blocks_in(test_.key_count(), keys)));
    draw_mask(test_, "mask", rows, keys, mask);
    inputs_.arrays["mask"] = std::move(mask);
  }

  void add_lists(int64_t q_rows) {
    if (test_.indices.empty()) return;
    const int64_t rows = test_.index_rows.value_or(1);
    const bool packed = !test_.q_packed.empty() && rows == 1;
    const Index full = sizes(test_.heads, packed ? q_rows : blocks_in(test_.rows, rows), test_.index_count);
    const Array shape = score_like("kv_indices", HEEDFUL_INT32, test_.indices + ",T,K", full);
    draw_lists(test_,
               add_integers("kv_indices", batch_and(test_, {kHead, kRow, kColumn}, packed), shape.sizes));
  }

  Array each_head(heedful_dtype dtype, const std::string& shape) const {
    return {dtype, shape == "H" ? Axes{kHead} : batch_and(test_, {kHead}),
            shape == "B,H" ? sizes(test_.heads) : Index{1, 1, test_.heads}};
  }

  void add_small_options() {
    if (!test_.alibi.empty()) {
      Random random(test_.seed, "alibi");
      Array& slopes = inputs_.arrays["alibi"] = each_head(HEEDFUL_FLOAT32, test_.alibi);
      slopes.fill([&](const Index&) { return static_cast<float>(std::exp2(-2 - 6 * random.uniform())); });
    }
    if (!test_.sinks.empty()) add_normal("sinks", each_head(float_dtype(test_, "sinks"), test_.sinks), 1, 1);
    const auto each_sequence = [&](const char* name, const std::string& shape, int64_t least, int64_t most) {
      if (shape.empty()) return;
      Random random(test_.seed, name);
      add_integers(name, shape == "B" ? batch_and(test_, {}) : Axes{}, sizes()).fill([&](const Index&) {
        return random.between(least, most);
      });
    };
    each_sequence("diagonals", test_.diagonals, -test_.rows / 2 - 1, test_.key_count());
    each_sequence("lookback", test_.lookback, -test_.key_count() / 8 - 1, test_.key_count() / 2);
    const int64_t largest_seed = lists(test_.int64, "seeds") ? int64_t{1} << 52 : INT32_MAX;
    each_sequence("seeds", test_.seeds, -largest_seed, largest_seed);
    if (!test_.origins.empty()) {
      const std::vector<int64_t> list = integers_in(test_.origins);
      add_integers("dropout_origins", {kColumn}, sizes(1, 1, 4)).fill([&](const Index& at) {
        return list.at(at[kColumn]);
      });
    }
  }

  void add_output_gradients(const Array& rows) {
    add_normal("d_out", expandable("d_out", blank_out(test_, rows, float_dtype(test_, "d_out")), 5));
    if (test_.d_lse != 0) add_normal("d_lse", expandable("d_lse", blank_lse(test_, rows), 5));
  }

  // Puts NaN wherever no sequence reaches.
  void poison_padding() {
    const std::vector<Sequence> sequences = sequences_of(inputs_);
    for (const std::string name : {"q", "d_out", "d_lse", "k", "v", "bias"}) {
      if (!inputs_[name].given()) continue;
      Array& array = inputs_.arrays[name];
      const bool of_keys = name == "k" || name == "v";
      const bool of_pairs = name == "bias" || (name == "d_out" && test_.op == "scores");
      Doubles kept(array.values.size(), kNan);
      for (const Sequence& s : sequences) {
        const int64_t columns = of_pairs ? s.kv_length : array.sizes[kColumn];
        for (int64_t head = 0; head < array.sizes[kHead]; ++head) {
          for (int64_t row = of_keys ? s.kv_start : 0; row < (of_keys ? s.kv_length : s.q_length); ++row) {
            Index at = of_keys ? s.key(head, row) : s.query(head, row);
            if (of_pairs) at[kRow] = row;
            const size_t first = array.place(at);
            const int64_t step = array.sizes[kColumn] == 1 ? 0 : 1;
            for (int64_t j = of_pairs ? s.kv_start : 0; j < columns; ++j)
              kept[first + j * step] = array.values[first + j * step];
          }
        }
      }
      array.values = std::move(kept);
    }
  }

  const Case& test_;
  Inputs inputs_;
};

}  // namespace

Sequence::Sequence(const Inputs& inputs, int64_t outer_index, int64_t inner_index)
    : outer(outer_index), inner(inner_index), test_(&inputs.test), page_table_(&inputs["page_table"]) {
  const auto entry = [&](const char* name, int64_t step, int64_t otherwise) {
    const Array& array = inputs[name];
    return array.given() ? array.integer({outer, inner + step}) : otherwise;
  };
  q_first_ = entry("q_offsets", 0, 0);
  kv_first_ = entry("kv_offsets", 0, 0);
  q_length = entry("q_lengths", 0, entry("q_offsets", 1, inputs.test.rows) - q_first_);
  kv_length = entry("kv_lengths", 0, entry("kv_offsets", 1, inputs.test.key_count()) - kv_first_);
  kv_start = std::min(entry("kv_starts", 0, 0), kv_length);
  diagonal = entry("diagonals", 0, test_->diagonal.value_or(kv_length - q_length));
  lookback_ = entry("lookback", 0, -1);
}

Index Sequence::key(int64_t head, int64_t j) const {
  if (test_->page == 0) return {outer, inner, head, kv_first_ + j, 0};
  const int64_t page = page_table_->integer({outer, inner, 0, 0, j / test_->page});
  return {0, std::max<int64_t>(page, 0), head, j % test_->page, 0};
}

std::vector<Sequence> sequences_of(const Inputs& inputs) {
  std::vector<Sequence> sequences;
  for (int64_t outer = 0; outer < inputs.test.outer_size(); ++outer) {
    for (int64_t inner = 0; inner < inputs.test.inner_size(); ++inner)
      sequences.emplace_back(inputs, outer, inner);
  }
  return sequences;
}

Inputs make_inputs(const Case& test) {
  if (!lists("attention,scores,merge", test.op)) throw std::invalid_argument("unknown op: " + test.op);
  return test.op == "merge" ? Maker(test).merge() : Maker(test).attention();
}

Arrays blank_results(const Inputs& inputs) {
  const Case& test = inputs.test;
  const Array& rows = inputs[test.op == "merge" ? "outs0" : "q"];
  Arrays results;
  results["out"] = blank_out(test, rows, float_dtype(test, "out"));
  if (test.op != "scores") results["lse"] = blank_lse(test, rows);
  if (test.op == "attention") results["lse_residual"] = results["lse"];
  if (test.op == "attention" && test.max_logits != 0) results["max_logits"] = results["lse"];
  for (const auto& [name, array] : inputs.arrays) {
    if (test.has_backward() && name.starts_with("captured") && array.dtype >= HEEDFUL_FLOAT16)
      results["d_" + name] = blank_like(array, lse_dtype(test));
    const bool of_part = name.starts_with("outs") || name.starts_with("lses");
    if (!test.has_backward() || !(of_part || lists("q,k,v,bias,sinks", name))) continue;
    const bool widened = !of_part && lists(test.fp32, "d_" + name);
    results["d_" + name] = blank_like(array, widened ? HEEDFUL_FLOAT32 : array.dtype);
  }
  for (const std::string& name : split(test.omit)) results.erase(name);
  return results;
}

}  // namespace harness
