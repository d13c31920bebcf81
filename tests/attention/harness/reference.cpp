#include "harness/reference.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "harness/evaluate.h"
#include "harness/functions.h"
#include "harness/matrix.h"
#include "harness/number.h"

namespace harness {
namespace {

using Results = std::map<std::string, Expected>;

std::vector<double> squared_norms(const Matrix& a) {
  std::vector<double> norms(a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < a.columns; ++j) norms[i] += a(i, j) * a(i, j);
  }
  return norms;
}

double in_e4m3_digits(double x) {
  int power = 0;
  const double digits = std::frexp(x, &power);
  return std::ldexp(rounded(digits, HEEDFUL_FLOAT8_E4M3FN), power);
}

// The dropout mask of one head, from its description in docs/contract.md.
class KeepMask {
 public:
  KeepMask(const Inputs& inputs, const Sequence& s, int64_t head)
      : threshold_(std::llround(inputs.test.dropout * 65536)) {
    if (threshold_ == 0) return;
    const Case& test = inputs.test;
    const std::vector<int64_t> given = integers_in(test.origin.empty() ? "0,0,0,0" : test.origin);
    const Array& more = inputs["dropout_origins"];
    for (int64_t i = 0; i < 4; ++i) {
      origin_[i] = static_cast<uint64_t>(given.at(i)) + (more.given() ? more.integer({0, 0, 0, 0, i}) : 0);
    }
    const std::vector<int64_t> steps =
        test.steps.empty() ? std::vector<int64_t>{test.inner_size(), 1, 1} : integers_in(test.steps);
    const Array& seeds = inputs["seeds"];
    const auto seed =
        static_cast<uint64_t>(seeds.given() ? seeds.integer({s.outer, s.inner}) : dropout_seed(test));
    const uint64_t of_sequence =
        mix(mix(seed + kStep) + origin_[0] + steps.at(0) * s.outer + steps.at(1) * s.inner);
    of_queries_ = mix(of_sequence + origin_[1] + steps.at(2) * head);
    of_keys_ = mix(of_queries_ + kStep);
  }

  // What the weight of query i and key j is multiplied by.
  double factor(int64_t i, int64_t j) const {
    if (threshold_ == 0) return 1;
    const uint32_t draw = word(of_queries_, origin_[2] + i) * word(of_keys_, origin_[3] + j);
    return draw >> 16 >= threshold_ ? 65536.0 / static_cast<double>(65536 - threshold_) : 0;
  }

 private:
  static constexpr uint64_t kStep = 0x9e3779b97f4a7c15;

  static uint64_t mix(uint64_t x) {
    x ^= x >> 30;
    x *= 0xbf58476d1ce4e5b9;
    x ^= x >> 27;
    x *= 0x94d049bb133111eb;
    return x ^ x >> 31;
  }

  static uint32_t word(uint64_t key, uint64_t position) {
    auto x = static_cast<uint32_t>(key + position);
    x ^= x >> 16;
    x *= 0x7feb352d;
    x ^= x >> 15 ^ static_cast<uint32_t>(key >> 32);
    x *= 0x846ca68b;
    return (x ^ x >> 16) | 1;
  }

  int64_t threshold_;
  std::array<uint64_t, 4> origin_{};
  uint64_t of_queries_ = 0, of_keys_ = 0;
};

// Adds to a result, if the case asks for it.
class Sum {
 public:
  Sum(Results& results, const std::string& name) : sum_(results.contains(name) ? &results[name] : nullptr) {}

  void add(const Index& at, double value) const {
    if (sum_ == nullptr) return;
    const size_t place = sum_->array.place(at);
    sum_->array.values[place] = sum_->computed[place] ? sum_->array.values[place] + value : value;
    sum_->computed[place] = true;
  }
  void add_row(const Index& at, const Matrix& matrix, int64_t row) const {
    if (sum_ == nullptr) return;
    const auto first = static_cast<int64_t>(sum_->array.place(at));
    for (int64_t j = 0; j < matrix.columns; ++j) sum_->array.values[first + j] += matrix(row, j);
    std::fill_n(sum_->computed.begin() + first, matrix.columns, true);
  }
  void add_energy(double energy) const {
    if (sum_ != nullptr) sum_->energy += energy;
  }
  void add_term(size_t place, double value, double energy) const {
    if (sum_ == nullptr) return;
    sum_->array.values[place] += value;
    sum_->computed[place] = true;
    sum_->energies.resize(sum_->computed.size());
    sum_->energies[place] += energy;
    sum_->energy += energy;
  }

 private:
  Expected* sum_;
};

// One query head of one sequence. Column n of its matrices is key kv_start + n.
class Head {
 public:
  Head(const Inputs& inputs, const Sequence& sequence, int64_t head, heedful_dtype precision,
       Results& results)
      : inputs_(inputs),
        test_(inputs.test),
        s_(sequence),
        head_(head),
        kv_head_(head / (test_.heads / test_.kv_head_count())),
        bias_slice_(slice_of(inputs["bias"])),
        precision_(precision),
        results_(results),
        scale_(test_.scale.value_or(1 / std::sqrt(test_.head_dim))),
        q_(scaled(query_rows(inputs["q"]), "q_scale")),
        k_(scaled(key_rows(inputs["k"]), "k_scale")),
        logits_(product(q_, transposed(k_), precision)),
        cap_slopes_(test_.softcap ? q_.rows : 0, k_.rows),
        function_slopes_(inputs.score_mod.empty() ? 0 : q_.rows, k_.rows),
        weights_(q_.rows, k_.rows),
        kept_(q_.rows, k_.rows),
        sink_weights_(q_.rows),
        query_meets_(q_.rows),
        key_meets_(k_.rows),
        keep_(inputs, sequence, head) {}

  void forward() {
    modify_scores();
    softmax();
    const Sum out(results_, "out");
    if (test_.op == "scores") {
      each_visible([&](int64_t i, int64_t n) { out.add(pair(i, n), kept_(i, n)); });
      return;
    }
    add_query_rows(out, product(kept_, scaled(key_rows(inputs_["v"]), "v_scale"), precision_));
    out.add_energy(kept_energy_ * static_cast<double>(test_.value_size()));
  }

  void backward() {
    Matrix d_weights = weight_gradients();
    apply_dropout(d_weights);
    Matrix d_scores = softmax_backward(d_weights);
    if (test_.softcap) multiply(d_scores, [&](int64_t i, int64_t n) { return cap_slopes_(i, n); });
    if (!inputs_.score_mod.empty()) {
      add_captured_gradients(d_weights, d_scores);
      multiply(d_scores, [&](int64_t i, int64_t n) { return function_slopes_(i, n); });
    }
    multiply(d_scores, [&](int64_t, int64_t) { return scale_; });
    add_query_rows(Sum(results_, "d_q"), product(d_scores, k_, precision_));
    add_key_rows(Sum(results_, "d_k"), product(transposed(d_scores), q_, precision_));
  }

 private:
  // The derivative of score_mod at query i and column n by an element that it loaded.
  struct Share {
    int64_t i, n;
    Evaluation::Load load;
    double factor;
  };

  double round(double x) const { return rounded(x, precision_); }
  Index pair(int64_t i, int64_t n) const { return {s_.outer, s_.inner, head_, i, s_.kv_start + n}; }
  // This head's place on the head axis of a bias, a mask or lists, which may have one for each group.
  int64_t slice_of(const Array& array) const { return head_ / (test_.heads / array.shown[kHead]); }
  Index bias_entry(int64_t i, int64_t n) const {
    return {s_.outer, s_.inner, bias_slice_, i, s_.kv_start + n};
  }

  template <class Place>
  static Matrix gather(const Array& array, int64_t rows, Place place) {
    Matrix matrix(rows, array.shown[kColumn]);
    const int64_t step = array.sizes[kColumn] == 1 ? 0 : 1;
    for (int64_t row = 0; row < rows; ++row) {
      const size_t first = array.place(place(row));
      for (int64_t j = 0; j < matrix.columns; ++j) matrix(row, j) = array.values[first + j * step];
    }
    return matrix;
  }
  Matrix query_rows(const Array& array) const {
    return gather(array, s_.q_length, [&](int64_t i) { return s_.query(head_, i); });
  }
  Matrix key_rows(const Array& array) const {
    return gather(array, s_.kv_length - s_.kv_start,
                  [&](int64_t n) { return s_.key(kv_head_, s_.kv_start + n); });
  }
  Matrix scaled(Matrix stored, const char* name) const {
    const Array& scale = inputs_[name];
    if (!scale.given()) return stored;
    const double factor = scale[{s_.outer, s_.inner, kv_head_}];
    for (double& value : stored.values) value *= factor;
    round_all(stored.values, precision_);
    return stored;
  }
  void add_query_rows(const Sum& sum, const Matrix& matrix) const {
    for (int64_t i = 0; i < matrix.rows; ++i) {
      if (query_meets_[i] != 0) sum.add_row(s_.query(head_, i), matrix, i);
    }
  }
  void add_key_rows(const Sum& sum, const Matrix& matrix) const {
    for (int64_t n = 0; n < matrix.rows; ++n) {
      if (key_meets_[n] != 0) sum.add_row(s_.key(kv_head_, s_.kv_start + n), matrix, n);
    }
  }

  template <class Function>
  void each_visible(int64_t i, Function function) const {
    for (int64_t n = 0; n < logits_.columns; ++n) {
      if (logits_(i, n) != -kInfinity) function(n);
    }
  }
  template <class Function>
  void each_visible(Function function) const {
    for (int64_t i = 0; i < logits_.rows; ++i) each_visible(i, [&](int64_t n) { function(i, n); });
  }
  template <class Function>
  void multiply(Matrix& matrix, Function factor_at) const {
    each_visible([&](int64_t i, int64_t n) { matrix(i, n) *= factor_at(i, n); });
    round_all(matrix.values, precision_);
  }
  void apply_dropout(Matrix& matrix) const {
    if (test_.dropout != 0)
      multiply(matrix, [&](int64_t i, int64_t n) { return keep_.factor(i, s_.kv_start + n); });
  }

  // For each block of keys, whether query i's list names it.
  std::vector<bool> listed_blocks(int64_t i) const {
    const Array& lists = inputs_["kv_indices"];
    std::vector<bool> listed(s_.kv_length / test_.index_keys.value_or(1) + 1);
    const int64_t rows = test_.index_rows.value_or(1);
    Index at = {s_.outer, s_.inner, slice_of(lists), rows == 1 ? s_.query(0, i)[kRow] : i / rows};
    for (; at[kColumn] < lists.sizes[kColumn]; ++at[kColumn]) {
      const int64_t block = lists.integer(at);
      if (block >= 0 && block < std::ssize(listed)) listed[block] = true;
    }
    return listed;
  }

  double apply_score_mod(Evaluation& score_mod, int64_t i, int64_t n, double score) {
    const Evaluation::Value& result = score_mod(pair(i, n), score);
    function_slopes_(i, n) = result.tangent[0];
    for (size_t load = 0; test_.has_backward() && load < score_mod.loads().size(); ++load)
      shares_.push_back({i, n, score_mod.loads()[load], result.tangent[1 + load]});
    return round(result.real);
  }

  void add_captured_gradients(const Matrix& d_weights, const Matrix& d_results) const {
    std::vector<Sum> sums;
    sums.reserve(captured_count(inputs_));
    for (int64_t n = 0; n < captured_count(inputs_); ++n)
      sums.emplace_back(results_, "d_" + captured_name(n));
    for (const auto& [i, n, load, factor] : shares_) {
      if (logits_(i, n) == -kInfinity) continue;
      const double term = weights_(i, n) * d_weights(i, n) * factor;
      sums[load.tensor].add_term(load.place, round(d_results(i, n) * factor), term * term);
    }
  }

  void modify_scores() {
    const heedful_dtype real = precision_ == HEEDFUL_FLOAT64 ? HEEDFUL_FLOAT64 : HEEDFUL_FLOAT32;
    Evaluation score_mod(inputs_, inputs_.score_mod, real);
    Evaluation mask_mod(inputs_, inputs_.mask_mod, real);
    const Array& bias = inputs_["bias"];
    const Array& mask = inputs_["mask"];
    const Array& alibi = inputs_["alibi"];
    const Array& q_segments = inputs_["q_segments"];
    const Array& kv_segments = inputs_["kv_segments"];
    const int64_t mask_slice = slice_of(mask);
    const auto visible = [&](int64_t i, int64_t j) {
      if (!s_.in_window(i, j)) return false;
      if (q_segments.given()) {
        const double id = q_segments[s_.query(0, i)];
        if (id < 0 || id != kv_segments[s_.key_entry(j)]) return false;
      }
      return !mask.given() || mask[{s_.outer, s_.inner, mask_slice, i / test_.block_rows.value_or(1),
                                    j / test_.block_keys.value_or(1)}] != 0;
    };
    const bool has_lists = inputs_["kv_indices"].given();
    for (double& logit : logits_.values) logit *= scale_;
    round_all(logits_.values, precision_);
    for (int64_t i = 0; i < logits_.rows; ++i) {
      const std::vector<bool> listed = has_lists ? listed_blocks(i) : std::vector<bool>();
      for (int64_t n = 0; n < logits_.columns; ++n) {
        const int64_t j = s_.kv_start + n;
        if ((has_lists && !listed[j / test_.index_keys.value_or(1)]) || !visible(i, j) ||
            (!inputs_.mask_mod.empty() && mask_mod(pair(i, n)).integer == 0)) {
          logits_(i, n) = -kInfinity;
          continue;
        }
        double x = logits_(i, n);
        if (!inputs_.score_mod.empty()) x = apply_score_mod(score_mod, i, n, x);
        if (test_.softcap) {
          const double tanh = round(std::tanh(round(x / *test_.softcap)));
          cap_slopes_(i, n) = 1 - tanh * tanh;
          x = round(*test_.softcap * tanh);
        }
        if (bias.given()) x = round(x + bias[bias_entry(i, n)]);
        if (alibi.given())
          x = round(x - alibi[pair(0, 0)] * static_cast<double>(std::abs(i + s_.diagonal - j)));
        logits_(i, n) = x;
      }
    }
  }

  void softmax() {
    const Array& sinks = inputs_["sinks"];
    const double sink = sinks.given() ? sinks[pair(0, 0)] : -kInfinity;
    const Sum max_logits(results_, "max_logits");
    const Sum lse(results_, "lse");
    for (int64_t i = 0; i < q_.rows; ++i) {
      bool meets = false;
      double maximum = -kInfinity;
      each_visible(i, [&](int64_t n) {
        meets = true;
        key_meets_[n] = 1;
        maximum = std::max(logits_(i, n), maximum);
      });
      query_meets_[i] = meets ? 1 : 0;
      if (meets) max_logits.add(s_.query(head_, i), maximum);
      if (!meets && sink == -kInfinity) continue;
      maximum = std::max(maximum, sink);
      double sum = 0;
      each_visible(i, [&](int64_t n) { sum += weights_(i, n) = std::exp(logits_(i, n) - maximum); });
      sum += std::exp(sink - maximum);
      each_visible(i, [&](int64_t n) { weights_(i, n) /= sum; });
      sink_weights_[i] = round(std::exp(sink - maximum) / sum);
      lse.add(s_.query(head_, i), maximum + std::log(sum));
    }
    round_all(weights_.values, precision_);
    kept_.values = weights_.values;
    apply_dropout(kept_);
    if (precision_ != HEEDFUL_FLOAT64 && test_.may_weigh_in_fp8())
      each_visible([&](int64_t i, int64_t n) { kept_(i, n) = in_e4m3_digits(kept_(i, n)); });
    kept_energy_ = std::transform_reduce(kept_.values.begin(), kept_.values.end(), kept_.values.begin(), 0.0);
  }

  // The gradient of the weights that dropout kept.
  Matrix weight_gradients() const {
    const Array& d_out = inputs_["d_out"];
    if (test_.op == "scores") {
      Matrix d_weights(q_.rows, k_.rows);
      each_visible([&](int64_t i, int64_t n) { d_weights(i, n) = round(d_out[pair(i, n)]); });
      return d_weights;
    }
    Matrix d_rows = query_rows(d_out);
    round_all(d_rows.values, precision_);
    const Sum d_v(results_, "d_v");
    add_key_rows(d_v, product(transposed(kept_), d_rows, precision_));
    d_v.add_energy(kept_energy_ * static_cast<double>(test_.value_size()));
    return product(d_rows, transposed(key_rows(inputs_["v"])), precision_);
  }

  // The gradient of the logits. lse's own gradient adds d_lse * weight to each.
  Matrix softmax_backward(const Matrix& d_weights) const {
    const Array& d_lse = inputs_["d_lse"];
    std::vector<double> common(q_.rows);
    const std::vector<double> q_squares = squared_norms(q_);
    const std::vector<double> k_squares = squared_norms(k_);
    double energy = 0;
    double q_energy = 0;
    double k_energy = 0;
    for (int64_t i = 0; i < q_.rows; ++i) {
      double sum = 0;
      each_visible(i, [&](int64_t n) {
        const double term = weights_(i, n) * d_weights(i, n);
        sum -= term;
        energy += term * term;
        q_energy += term * term * scale_ * scale_ * k_squares[n];
        k_energy += term * term * scale_ * scale_ * q_squares[i];
      });
      common[i] = sum;
    }
    Sum(results_, "d_q").add_energy(q_energy);
    Sum(results_, "d_k").add_energy(k_energy);
    const Sum d_sinks(results_, "d_sinks");
    for (int64_t i = 0; i < q_.rows; ++i) {
      if (d_lse.given()) common[i] += d_lse[s_.query(head_, i)];
      d_sinks.add(pair(0, 0), round(sink_weights_[i] * common[i]));
      d_sinks.add_energy(std::pow(sink_weights_[i], 2) *
                         (common[i] * common[i] + energy / static_cast<double>(q_.rows)));
    }
    const Sum d_bias(results_, "d_bias");
    Matrix d_logits(q_.rows, k_.rows);
    each_visible(
        [&](int64_t i, int64_t n) { d_logits(i, n) = weights_(i, n) * (d_weights(i, n) + common[i]); });
    round_all(d_logits.values, precision_);
    if (results_.contains("d_bias"))
      each_visible([&](int64_t i, int64_t n) { d_bias.add(bias_entry(i, n), d_logits(i, n)); });
    d_bias.add_energy(energy);
    return d_logits;
  }

  const Inputs& inputs_;
  const Case& test_;
  const Sequence& s_;
  int64_t head_, kv_head_, bias_slice_;
  heedful_dtype precision_;
  Results& results_;
  double scale_;
  Matrix q_, k_, logits_, cap_slopes_, function_slopes_, weights_, kept_;
  std::vector<Share> shares_;
  std::vector<double> sink_weights_;
  std::vector<int> query_meets_, key_meets_;
  KeepMask keep_;
  double kept_energy_ = 0;
};

// One row of one head of a merge.
void merge_row(const Inputs& inputs, const Index& row, Results& results) {
  const Case& test = inputs.test;
  const auto lse_of = [&](int64_t part) { return inputs[text("lses", part)][row]; };
  double maximum = -kInfinity;
  for (int64_t part = 0; part < test.parts; ++part) maximum = std::max(maximum, lse_of(part));
  if (maximum == -kInfinity) return;
  double sum = 0;
  for (int64_t part = 0; part < test.parts; ++part) sum += std::exp(lse_of(part) - maximum);
  Sum(results, "lse").add(row, maximum + std::log(sum));

  const Sum out(results, "out");
  const Array& d_out = inputs["d_out"];
  std::vector<double> weights(test.parts);
  std::vector<double> d_weights(test.parts);
  double common = inputs["d_lse"].given() ? inputs["d_lse"][row] : 0;
  for (int64_t part = 0; part < test.parts; ++part) {
    if (lse_of(part) == -kInfinity) continue;
    weights[part] = std::exp(lse_of(part) - maximum) / sum;
    const Array& values = inputs[text("outs", part)];
    const Sum d_values(results, text("d_outs", part));
    for (Index at = row; at[kColumn] < test.value_size(); ++at[kColumn]) {
      out.add(at, weights[part] * values[at]);
      if (!d_out.given()) continue;
      d_values.add(at, weights[part] * d_out[at]);
      d_weights[part] += d_out[at] * values[at];
    }
    common -= weights[part] * d_weights[part];
  }
  out.add_energy(static_cast<double>(test.value_size()) / static_cast<double>(test.parts));
  for (int64_t part = 0; part < test.parts; ++part) {
    if (lse_of(part) == -kInfinity) continue;
    const Sum d_lse(results, text("d_lses", part));
    d_lse.add(row, weights[part] * (d_weights[part] + common));
    d_lse.add_energy(weights[part] * weights[part] * static_cast<double>(test.value_size()));
  }
}

}  // namespace

Results reference(const Inputs& inputs, heedful_dtype precision) {
  const Case& test = inputs.test;
  Results results;
  for (auto& [name, array] : blank_results(inputs)) {
    if (lists("lse,max_logits", name)) std::ranges::fill(array.values, -kInfinity);
    std::vector<bool> computed(array.values.size());
    if (name != "lse_residual") results[name] = {std::move(array), std::move(computed)};
  }
  for (const Sequence& sequence : sequences_of(inputs)) {
    for (int64_t head = 0; head < test.heads; ++head) {
      if (test.op == "merge") {
        for (int64_t i = 0; i < test.rows; ++i) merge_row(inputs, sequence.query(head, i), results);
        continue;
      }
      Head formula(inputs, sequence, head, precision, results);
      formula.forward();
      if (test.has_backward()) formula.backward();
    }
  }
  for (auto& [name, result] : results) {
    if (precision == HEEDFUL_FLOAT64) break;
    round_all(result.array.values, result.array.dtype);
  }
  return results;
}

}  // namespace harness
