#include "harness/reference.h"

#include <algorithm>
#include <cmath>

#include "harness/evaluate.h"
#include "harness/functions.h"
#include "harness/number.h"

namespace harness {
namespace {

using Results = std::map<std::string, Expected>;

struct Matrix {
  Matrix(int64_t row_count, int64_t column_count, double value = 0)
      : rows(row_count), columns(column_count), values(rows * columns, value) {}
  double& operator()(int64_t row, int64_t column) { return values[row * columns + column]; }
  double operator()(int64_t row, int64_t column) const { return values[row * columns + column]; }

  int64_t rows, columns;
  std::vector<double> values;
};

Matrix transposed(const Matrix& a) {
  Matrix t(a.columns, a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < a.columns; ++j) t(j, i) = a(i, j);
  }
  return t;
}

std::vector<double> squared_norms(const Matrix& a) {
  std::vector<double> norms(a.rows);
  for (int64_t i = 0; i < a.rows; ++i) {
    for (int64_t j = 0; j < a.columns; ++j) norms[i] += a(i, j) * a(i, j);
  }
  return norms;
}

// Zeros of `a` are skipped, so that a hidden key's NaN stays hidden.
template <class Real>
Matrix product_in(const Matrix& a, const Matrix& b, heedful_dtype precision) {
  Matrix c(a.rows, b.columns);
  const std::vector<Real> b_values(b.values.begin(), b.values.end());
  std::vector<Real> sums;
  for (int64_t i = 0; i < a.rows; ++i) {
    sums.assign(b.columns, 0);
    for (int64_t k = 0; k < a.columns; ++k) {
      const auto factor = static_cast<Real>(a(i, k));
      const Real* terms = b_values.data() + k * b.columns;
      for (int64_t j = 0, end = factor == 0 ? 0 : b.columns; j < end; ++j) sums[j] += factor * terms[j];
    }
    for (int64_t j = 0; j < b.columns; ++j) c(i, j) = rounded(sums[j], precision);
  }
  return c;
}

// As in any BLAS, the shorter dtypes are summed in fp32.
double in_e4m3_digits(double x) {
  int power = 0;
  const double digits = std::frexp(x, &power);
  return std::ldexp(rounded(digits, HEEDFUL_FLOAT8_E4M3FN), power);
}

Matrix product(const Matrix& a, const Matrix& b, heedful_dtype precision) {
  return precision == HEEDFUL_FLOAT64 ? product_in<double>(a, b, precision)
                                      : product_in<float>(a, b, precision);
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
  void add_row(Index at, const Matrix& matrix, int64_t row) const {
    for (at[kColumn] = 0; at[kColumn] < matrix.columns; ++at[kColumn]) add(at, matrix(row, at[kColumn]));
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
        cap_slopes_(q_.rows, k_.rows, 1),
        function_slopes_(q_.rows, k_.rows, 1),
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
    const Matrix d_weights = weight_gradients();
    Matrix d_scores = softmax_backward(d_weights);
    each_visible([&](int64_t i, int64_t n) { d_scores(i, n) = round(d_scores(i, n) * cap_slopes_(i, n)); });
    add_captured_gradients(d_weights, d_scores);
    each_visible([&](int64_t i, int64_t n) {
      d_scores(i, n) = round(round(d_scores(i, n) * function_slopes_(i, n)) * scale_);
    });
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
    for (int64_t row = 0; row < rows; ++row) {
      for (Index at = place(row); at[kColumn] < matrix.columns; ++at[kColumn])
        matrix(row, at[kColumn]) = array[at];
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
    for (double& value : stored.values) value = round(value * scale[{s_.outer, s_.inner, kv_head_}]);
    return stored;
  }
  void add_query_rows(const Sum& sum, const Matrix& matrix) const {
    for (int64_t i = 0; i < matrix.rows; ++i) {
      if (query_meets_[i]) sum.add_row(s_.query(head_, i), matrix, i);
    }
  }
  void add_key_rows(const Sum& sum, const Matrix& matrix) const {
    for (int64_t n = 0; n < matrix.rows; ++n) {
      if (key_meets_[n]) sum.add_row(s_.key(kv_head_, s_.kv_start + n), matrix, n);
    }
  }

  template <class Function>
  void each_visible(Function function) const {
    for (int64_t i = 0; i < logits_.rows; ++i) {
      for (int64_t n = 0; n < logits_.columns; ++n) {
        if (logits_(i, n) != -kInfinity) function(i, n);
      }
    }
  }

  // For each block of keys, whether query i's list names it.
  std::vector<bool> listed_blocks(int64_t i) const {
    const Array& lists = inputs_["kv_indices"];
    std::vector<bool> listed(s_.kv_length / test_.index_keys.value_or(1) + 1, !lists.given());
    const int64_t rows = test_.index_rows.value_or(1);
    Index at = {s_.outer, s_.inner, slice_of(lists), rows == 1 ? s_.query(0, i)[kRow] : i / rows};
    for (; lists.given() && at[kColumn] < lists.sizes[kColumn]; ++at[kColumn]) {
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
    for (int64_t i = 0; i < logits_.rows; ++i) {
      const std::vector<bool> listed = listed_blocks(i);
      for (int64_t n = 0; n < logits_.columns; ++n) {
        const int64_t j = s_.kv_start + n;
        if (!listed[j / test_.index_keys.value_or(1)] || !visible(i, j) ||
            (!inputs_.mask_mod.empty() && mask_mod(pair(i, n)).integer == 0)) {
          logits_(i, n) = -kInfinity;
          continue;
        }
        double x = round(logits_(i, n) * scale_);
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
    std::vector<double> maxima(q_.rows, -kInfinity);
    std::vector<double> sums(q_.rows);
    each_visible([&](int64_t i, int64_t n) {
      query_meets_[i] = key_meets_[n] = true;
      maxima[i] = std::max(logits_(i, n), maxima[i]);
    });
    const Sum max_logits(results_, "max_logits");
    for (int64_t i = 0; i < q_.rows; ++i) {
      if (query_meets_[i]) max_logits.add(s_.query(head_, i), maxima[i]);
      maxima[i] = std::max(maxima[i], sink);
    }
    each_visible(
        [&](int64_t i, int64_t n) { sums[i] += weights_(i, n) = std::exp(logits_(i, n) - maxima[i]); });
    const Sum lse(results_, "lse");
    for (int64_t i = 0; i < q_.rows; ++i) {
      if (!query_meets_[i] && sink == -kInfinity) continue;
      sums[i] += std::exp(sink - maxima[i]);
      sink_weights_[i] = round(std::exp(sink - maxima[i]) / sums[i]);
      lse.add(s_.query(head_, i), maxima[i] + std::log(sums[i]));
    }
    each_visible([&](int64_t i, int64_t n) {
      weights_(i, n) = round(weights_(i, n) / sums[i]);
      kept_(i, n) = round(weights_(i, n) * keep_.factor(i, s_.kv_start + n));
      if (precision_ != HEEDFUL_FLOAT64 && test_.may_weigh_in_fp8())
        kept_(i, n) = in_e4m3_digits(kept_(i, n));
      kept_energy_ += kept_(i, n) * kept_(i, n);
    });
  }

  // The gradient of the weights before dropout.
  Matrix weight_gradients() const {
    const Array& d_out = inputs_["d_out"];
    Matrix d_weights(q_.rows, k_.rows);
    if (test_.op == "scores") {
      each_visible([&](int64_t i, int64_t n) { d_weights(i, n) = round(d_out[pair(i, n)]); });
    } else {
      Matrix d_rows = query_rows(d_out);
      for (double& value : d_rows.values) value = round(value);
      d_weights = product(d_rows, transposed(key_rows(inputs_["v"])), precision_);
      const Sum d_v(results_, "d_v");
      add_key_rows(d_v, product(transposed(kept_), d_rows, precision_));
      d_v.add_energy(kept_energy_ * static_cast<double>(test_.value_size()));
    }
    each_visible([&](int64_t i, int64_t n) {
      d_weights(i, n) = round(d_weights(i, n) * keep_.factor(i, s_.kv_start + n));
    });
    return d_weights;
  }

  // The gradient of the logits. lse's own gradient adds d_lse * weight to each.
  Matrix softmax_backward(const Matrix& d_weights) const {
    const Array& d_lse = inputs_["d_lse"];
    std::vector<double> common(q_.rows);
    const std::vector<double> q_squares = squared_norms(q_);
    const std::vector<double> k_squares = squared_norms(k_);
    const Sum d_q(results_, "d_q");
    const Sum d_k(results_, "d_k");
    double energy = 0;
    each_visible([&](int64_t i, int64_t n) {
      const double term = weights_(i, n) * d_weights(i, n);
      common[i] -= term;
      energy += term * term;
      d_q.add_energy(term * term * scale_ * scale_ * k_squares[n]);
      d_k.add_energy(term * term * scale_ * scale_ * q_squares[i]);
    });
    const Sum d_sinks(results_, "d_sinks");
    for (int64_t i = 0; i < q_.rows; ++i) {
      if (d_lse.given()) common[i] += d_lse[s_.query(head_, i)];
      d_sinks.add(pair(0, 0), round(sink_weights_[i] * common[i]));
      d_sinks.add_energy(std::pow(sink_weights_[i], 2) *
                         (common[i] * common[i] + energy / static_cast<double>(q_.rows)));
    }
    const Sum d_bias(results_, "d_bias");
    Matrix d_logits(q_.rows, k_.rows);
    each_visible([&](int64_t i, int64_t n) {
      d_logits(i, n) = round(weights_(i, n) * (d_weights(i, n) + common[i]));
      d_bias.add(bias_entry(i, n), d_logits(i, n));
    });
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
  std::vector<bool> query_meets_, key_meets_;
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
    if (name != "lse_residual") results[name] = {array, std::vector<bool>(array.values.size())};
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
    for (double& value : result.array.values) value = rounded(value, result.array.dtype);
  }
  return results;
}

}  // namespace harness
