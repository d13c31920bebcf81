#include "harness/functions.h"

#include <algorithm>
#include <stdexcept>

#include "harness/number.h"
#include "harness/random.h"

namespace harness {
namespace {

class Writer {
 public:
  Writer(Inputs& inputs, Steps& steps, const std::string& purpose)
      : inputs_(inputs),
        test_(inputs.test),
        steps_(steps),
        at_(steps),
        values_(test_.seed, "values of " + purpose),
        random_(test_.program.value_or(test_.seed), purpose),
        batch_(std::max<int64_t>(test_.inner_size(), 1)),
        length_(std::max<int64_t>({test_.rows, test_.key_count(), 1})) {}

  Term mask_mod(const std::string& name) {
    const auto& [b, h, q, k] = at_;
    if (name == "causal") return k <= q;
    if (name == "window") return absolute(q - k) <= 70;
    if (name == "prefix") {
      const Term prefix = integers({batch_}, 0, length_);
      return (k < prefix[b]) | (k <= q);
    }
    if (name == "documents") {
      int64_t id = 0;
      const Term ids =
          tensor(integer_dtype(), {batch_, length_}, [&] { return id += values_.chance(1.0 / 150) ? 1 : 0; });
      const Term of_query = ids[b][q];
      return equal(of_query, ids[b][k]);
    }
    if (name == "neighbours") {
      const auto near = [&](int64_t operation, int radius) {
        const Term of_query = apply(operation, at_.q, 24);
        return absolute(of_query - apply(operation, at_.k, 24)) <= radius;
      };
      const Term by_row = near(HEEDFUL_OP_FLOOR_DIVIDE, 2);
      return by_row & near(HEEDFUL_OP_REMAINDER, 3);
    }
    // No score lies on the edge of these two, where rounding would decide.
    if (name == "disc") {
      const auto square = [&](int64_t operation) {
        const Term of_query = apply(operation, at_.q, 24);
        const Term offset = of_query - apply(operation, at_.k, 24);
        return offset * offset;
      };
      const Term down = square(HEEDFUL_OP_FLOOR_DIVIDE);
      return apply(HEEDFUL_OP_SQRT, down + square(HEEDFUL_OP_REMAINDER)) < 4.5;
    }
    if (name == "octaves") {
      const Term distance = absolute(q - k);
      const Term octave = apply(HEEDFUL_OP_FLOOR, apply(HEEDFUL_OP_LOG2, distance + 0.5));
      const Term even = equal(apply(HEEDFUL_OP_TO_INTEGER, octave) % 2, 0);
      const Term far = apply(HEEDFUL_OP_EXP, apply(HEEDFUL_OP_POWER, distance, 0.7) * -0.1) < 0.001;
      return even | far;
    }
    if (name == "box") {
      int64_t count = 0;
      const Term places = tensor(integer_dtype(), {length_}, [&] { return count++ % 50; });
      const Term of_query = places[q];
      const Term near = absolute(of_query - places[k]) <= 9;
      return near & (k - 100 < q);
    }
    if (name == "dilated") return equal((q - k + h) % 3, 0);
    if (name == "blocks") {
      const Term row = bools({test_.heads, length_ / 48 + 1, length_ / 100 + 1})[h][quotient(q, 48)];
      return row[quotient(k, 100)];
    }
    // Empty, full and partial tiles that only the elements themselves tell apart.
    if (name == "table") {
      int64_t count = 0;
      const Term table = tensor(HEEDFUL_BOOL, {batch_, length_, length_}, [&] {
        const int64_t line = count / length_;
        const int64_t key = count++ % length_;
        const int64_t patch = (line % length_ / 150 + key / 170 + line / length_) % 3;
        return patch == 0 || (patch == 1 && values_.chance(1e-4));
      });
      return table[b][q][k];
    }
    if (name == "guarded") {
      const Term shown = bools({100})[k];
      return (k < 100) & shown;
    }
    if (name == "any") {
      const Term chosen = integers({test_.heads, length_ / 64 + 1, 32}, 0, length_ / 2)[h][quotient(q, 64)];
      const Term block = quotient(k, 8);
      Term any = equal(q, k);
      for (int n = 0; n < 32; ++n) any = any | equal(chosen[n], block);
      return any;
    }
    if (name != "random") throw std::invalid_argument("unknown mask_mod: " + name);
    // Half are sparse, so that tiles are skipped.
    const Term drawn = boolean(3);
    return random_.chance(0.5) ? drawn : drawn & (absolute(q - k) < random_.between(1, 150));
  }

  Term score_mod(const std::string& name) {
    const auto& [b, h, q, k] = at_;
    const Term score = score_.emplace(steps_, heedful_step{HEEDFUL_OP_SCORE, 0, 0, 0});
    if (name == "alibi") {
      const Term slope = reals({test_.heads}, 0.02, 0.1)[h];
      return score - slope * absolute(q - k);
    }
    if (name == "softcap") return tanh_of(score / 2.0) * 2.0;
    if (name == "squash") return tanh_of(score / 2.0) * 3.0;
    if (name == "relative") {
      const Term row = reals({test_.heads, 65})[h];
      return score + row[clamp(k - q, -32, 32) + 32];
    }
    if (name == "distances") {
      const Term fine = reals({batch_, test_.heads, 2 * length_})[b][h][q - k + length_];
      const Term coarse = reals({length_ / 16 + 1})[quotient(absolute(k - q), 16)];
      return where(k - q <= 150, score + (fine * 0.5 - tanh_of(coarse)), -kInfinity);
    }
    if (name == "negative") return score * (h % 3 - 1) * 0.75;
    if (name == "hiding") return where(equal((q + 1) * (q + k) % 3, 0), -kInfinity, score * 1.25);
    if (name == "logarithm") return score * apply(HEEDFUL_OP_LOG, q - k + 2) * 0.25;
    if (name == "guarded") {
      const Term near = reals({15})[q - k + 7];
      return score + where(absolute(q - k) < 8, near, 0.0);
    }
    if (name == "gates") {
      const Term gates = reals({batch_, test_.heads, length_})[b][h];
      const Term lifted = score * tanh_of(gates[q]);
      return lifted - gates[k];
    }
    if (name == "dot") {
      constexpr int kSize = 4;
      const Term of_query = reals({test_.heads, length_, kSize})[h][q];
      const Term of_key = reals({length_, kSize})[k];
      Term sum = score;
      for (int n = 0; n < kSize; ++n) {
        const Term left = of_query[n];
        sum = sum + left * of_key[n];
      }
      return sum;
    }
    if (name == "long_parts") {
      const auto wave = [](const Term& x) { return apply(HEEDFUL_OP_SIN, apply(HEEDFUL_OP_COS, x) * 2.0); };
      const Term gated = score * wave(reals({test_.heads, length_})[h][q]);
      const Term shifted = gated + wave(reals({batch_, length_})[b][k]);
      return shifted + wave((q - k) * 0.125);
    }
    if (name == "sines") {
      const Term weights = reals({test_.heads, 8}, 0.1)[h];
      Term sum = score;
      for (int n = 0; n < 8; ++n) {
        const Term weight = weights[n];
        sum = sum + weight * apply(HEEDFUL_OP_SIN, sum);
      }
      return sum;
    }
    // Small tables that captured integers index, with the head first, last, and left out.
    if (name == "kinds") {
      const Term kinds = integers({batch_, length_}, 0, 4)[b];
      const Term of_query = kinds[q];
      const Term of_key = kinds[k];
      const Term pair = reals({test_.heads, 5, 5})[h][of_query][of_key];
      const Term apart = reals({9, test_.heads})[of_query - of_key + 4][h];
      const Term shared = reals({2, 5});
      const Term first = shared[0][of_key];
      const Term second = shared[1][of_query];
      return score + (pair + apart + first * second) * 0.5;
    }
    // Its first index names the query, but is the same for all, so the gradient follows the diagonals.
    if (name == "cancelled") {
      const Term row = reals({2, 41})[q + 1 - q];
      return score + row[clamp(k - q, -20, 20) + 20];
    }
    if (name == "own_tables") {
      const Term near = reals({test_.heads, length_, 41})[h][q][clamp(k - q, -20, 20) + 20];
      const Term coarse = reals({length_, length_ / 12 + 1})[q][quotient(k, 12)];
      return score + (near + coarse);
    }
    // Each term is of order 1, and shows the digits of a tiny result, or of the sine of a huge angle.
    if (name == "delicate") {
      const Term tiny = score * 1e-5;
      const Term angle = apply(HEEDFUL_OP_TO_REAL, q * 5003 + k * 11);
      Term sum = apply(HEEDFUL_OP_COS, angle);
      for (const int64_t operation : {HEEDFUL_OP_EXPM1, HEEDFUL_OP_LOG1P, HEEDFUL_OP_SIN})
        sum = sum + apply(operation, tiny) * 3e4;
      const Term stored = tensor(HEEDFUL_FLOAT32, {3},
                                 [&] { return 0x1p-140 * static_cast<double>(values_.between(1, 16)); });
      const Term subnormal = apply(HEEDFUL_OP_STOP_GRADIENT, stored[(q + 2 * k) % 3]);
      sum = sum + apply(HEEDFUL_OP_LOG10, subnormal);
      sum = sum + apply(HEEDFUL_OP_SQRT, subnormal) * 0x1p68;
      return sum + apply(HEEDFUL_OP_POWER, subnormal, 0.25) * 0x1p34;
    }
    if (name == "buckets") {
      const Term sum = apply(HEEDFUL_OP_TO_REAL, q * 9 + k + 1);
      const Term digits = apply(HEEDFUL_OP_FLOOR, apply(HEEDFUL_OP_LOG10, sum));
      const Term root = apply(HEEDFUL_OP_TO_INTEGER, apply(HEEDFUL_OP_SQRT, sum));
      return score + digits * 2.0 + reals({30})[clamp(root, 0, 29)];
    }
    if (name == "dense") {
      const Term scaled = score * reals({}, 0.1, 1);
      return scaled + reals({test_.heads, length_, length_})[h][q][k];
    }
    if (name != "random") throw std::invalid_argument("unknown score_mod: " + name);
    const Term drawn = real(3);
    const Term sum = drawn + score * random_.one_of({1.0, 1.0, 0.5, -1.0, 0.0});
    return random_.chance(0.2) ? where(boolean(1), sum, -kInfinity) : sum;
  }

 private:
  static constexpr int64_t kMostTensors = 10;

  template <class Draw>
  Term tensor(heedful_dtype dtype, const std::vector<int64_t>& sizes, Draw draw) {
    const int64_t number = capture(inputs_, dtype, sizes);
    for (double& value : inputs_.arrays[captured_name(number)].values) value = static_cast<double>(draw());
    return {steps_, {HEEDFUL_OP_TENSOR, number, 0, 0}};
  }
  heedful_dtype integer_dtype() const {
    return lists(test_.int64, "captured") ? HEEDFUL_INT64 : HEEDFUL_INT32;
  }
  Term integers(const std::vector<int64_t>& sizes, int64_t least, int64_t most) {
    return tensor(integer_dtype(), sizes, [&] { return values_.between(least, most); });
  }
  Term bools(const std::vector<int64_t>& sizes) {
    return tensor(HEEDFUL_BOOL, sizes, [&] { return values_.chance(0.5); });
  }
  Term reals(const std::vector<int64_t>& sizes, double gain = 1, double shift = 0) {
    const heedful_dtype dtype = lists(test_.fp32, "captured") ? HEEDFUL_FLOAT32 : dtype_named(test_.dtype);
    return tensor(dtype, sizes, [&] { return rounded(values_.normal() * gain + shift, dtype); });
  }

  // What follows draws programs.

  bool may_capture() const { return captured_count(inputs_) < kMostTensors; }

  // An element of make(sizes), with each index in range.
  template <class Make>
  Term element(int depth, Make make) {
    std::vector<int64_t> sizes;
    std::vector<Term> indices;
    const std::pair<Term, int64_t> own[] = {
        {at_.b, batch_}, {at_.h, test_.heads}, {at_.q, length_}, {at_.k, length_}};
    int64_t elements = 1;
    for (int64_t axes = random_.one_of({0, 1, 1, 1, 2, 2, 3}); axes > 0; --axes, elements *= sizes.back()) {
      if (const auto& [index, count] = own[random_.between(0, 3)];
          random_.chance(0.5) && elements * count < 50000) {
        indices.push_back(index);
        sizes.push_back(count);
      } else {
        const int64_t size = random_.between(1, 12);
        const Term wrapped = integer(depth - 1) % size;
        indices.push_back(random_.chance(0.2) ? wrapped - size : wrapped);
        sizes.push_back(size);
      }
    }
    Term value = make(sizes);
    for (const Term& index : indices) value = value[index];
    return value;
  }

  Term constant(const Term& value) { return {steps_, value.constant}; }

  // Small enough for fp32 to hold exactly.
  Term integer(int depth) {
    if (depth <= 0) {
      if (random_.chance(0.25)) return random_.chance(0.5) ? at_.q - at_.k : at_.k + 5 - at_.q;
      if (random_.chance(0.15)) return constant(random_.between(-9, 9));
      return random_.one_of({at_.b, at_.h, at_.h, at_.q, at_.q, at_.q, at_.k, at_.k, at_.k});
    }
    const int64_t form = random_.between(0, 9);
    if (form == 0 && may_capture())
      return element(depth, [&](const auto& sizes) { return integers(sizes, -20, 60); });
    if (form == 1)
      return apply(HEEDFUL_OP_TO_INTEGER, random_.chance(0.5) ? boolean(depth - 1) : exact(depth));
    const Term x = integer(depth - 1);
    if (form == 2) return apply(random_.one_of({HEEDFUL_OP_NEGATE, HEEDFUL_OP_ABS, HEEDFUL_OP_NOT}), x);
    if (form <= 4) {
      const int64_t factor = random_.one_of({-7, -1, 1, 2, 3, 8});
      return apply(random_.one_of({HEEDFUL_OP_MULTIPLY, HEEDFUL_OP_FLOOR_DIVIDE, HEEDFUL_OP_REMAINDER}), x,
                   factor);
    }
    const Term y = integer(depth - 1);
    if (form == 5) return apply(random_.one_of({HEEDFUL_OP_SHIFT_LEFT, HEEDFUL_OP_SHIFT_RIGHT}), x, y % 4);
    if (form == 6) return random_.chance(0.5) ? where(boolean(depth - 1), x, y) : (x * 8589934609 + y) % 1009;
    return apply(random_.one_of({HEEDFUL_OP_ADD, HEEDFUL_OP_SUBTRACT, HEEDFUL_OP_SUBTRACT,
                                 HEEDFUL_OP_FLOOR_DIVIDE, HEEDFUL_OP_REMAINDER, HEEDFUL_OP_MINIMUM,
                                 HEEDFUL_OP_MAXIMUM, HEEDFUL_OP_AND, HEEDFUL_OP_OR, HEEDFUL_OP_XOR}),
                 x, y);
  }

  // A real that no precision rounds, so it may meet a step function.
  Term exact(int depth) {
    const Term x = apply(HEEDFUL_OP_TO_REAL, integer(depth - 1) % 19 - 9) * 0.25;
    if (random_.chance(0.4)) return x;
    if (random_.chance(0.5)) return apply(random_.one_of({HEEDFUL_OP_FLOOR, HEEDFUL_OP_ROUND}), x);
    const double divisor = random_.one_of({-2.0, 2.0});
    return apply(random_.one_of({HEEDFUL_OP_FLOOR_DIVIDE, HEEDFUL_OP_REMAINDER}), x, divisor);
  }

  Term boolean(int depth) {
    const int64_t form = depth <= 0 ? 9 : random_.between(0, 9);
    if (form == 0 && may_capture()) return element(depth, [&](const auto& sizes) { return bools(sizes); });
    if (form == 1) return apply(HEEDFUL_OP_TO_BOOL, random_.chance(0.5) ? integer(depth - 1) : exact(depth));
    if (form == 2) return apply(HEEDFUL_OP_NOT, boolean(depth - 1));
    if (form <= 5) {
      const Term x = boolean(depth - 1);
      const Term y = boolean(depth - 1);
      if (random_.chance(0.15)) return where(boolean(0), x, y);
      return apply(random_.one_of({HEEDFUL_OP_AND, HEEDFUL_OP_OR, HEEDFUL_OP_OR, HEEDFUL_OP_XOR}), x, y);
    }
    const Term x = form == 6 ? exact(depth) : integer(depth - 1);
    const Term y = form == 6 ? exact(depth) : integer(depth - 1);
    return apply(random_.one_of({HEEDFUL_OP_EQUAL, HEEDFUL_OP_NOT_EQUAL, HEEDFUL_OP_LESS, HEEDFUL_OP_LESS,
                                 HEEDFUL_OP_LESS_EQUAL, HEEDFUL_OP_LESS_EQUAL}),
                 x, y);
  }

  // Of moderate size and slope, and far from any kink, where rounding could change a derivative.
  Term real(int depth) {
    if (depth <= 0) {
      if (random_.chance(0.35) && may_capture() && ++real_loads_ <= kMostRealLoads)
        return element(2, [&](const auto& sizes) { return reals(sizes); });
      return random_.chance(0.7) ? *score_ : exact(2);
    }
    const int64_t form = random_.between(0, 11);
    const Term x = real(depth - random_.between(1, 2));
    switch (form) {
      case 0:
        return apply(random_.one_of({HEEDFUL_OP_EXP, HEEDFUL_OP_EXP2, HEEDFUL_OP_EXPM1}), tanh_of(x));
      case 1:
        return apply(random_.one_of({HEEDFUL_OP_LOG, HEEDFUL_OP_LOG2, HEEDFUL_OP_LOG10, HEEDFUL_OP_LOG1P,
                                     HEEDFUL_OP_SQRT}),
                     tanh_of(x) + 2);
      case 2:
      case 3:
        return apply(random_.one_of({HEEDFUL_OP_NEGATE, HEEDFUL_OP_TANH, HEEDFUL_OP_SIN, HEEDFUL_OP_COS,
                                     HEEDFUL_OP_ATAN, HEEDFUL_OP_ERF, HEEDFUL_OP_STOP_GRADIENT}),
                     x);
      case 4: {
        const Term far = where(boolean(1), 1.5, -1.5);
        if (random_.chance(0.3)) return absolute(tanh_of(x) + far);
        return apply(random_.one_of({HEEDFUL_OP_MINIMUM, HEEDFUL_OP_MAXIMUM}), tanh_of(x), far);
      }
      default:
        break;
    }
    const Term y = real(depth - 1);
    if (form == 5) return where(boolean(1), x, y);
    if (form >= 9) return apply(random_.one_of({HEEDFUL_OP_ADD, HEEDFUL_OP_SUBTRACT}), x, y) * 0.75;
    const Term bounded = tanh_of(y);
    if (form == 6) return x / (bounded + 2);
    return form == 7 ? x * bounded : apply(HEEDFUL_OP_POWER, tanh_of(x) + 2, bounded);
  }

  Inputs& inputs_;
  const Case& test_;
  Steps& steps_;
  Indices at_;
  std::optional<Term> score_;
  Random values_, random_;
  int64_t batch_, length_;
  int real_loads_ = 0;
};

}  // namespace

int64_t captured_count(const Inputs& inputs) {
  int64_t count = 0;
  while (inputs[captured_name(count)].given()) ++count;
  return count;
}

int64_t capture(Inputs& inputs, heedful_dtype dtype, const std::vector<int64_t>& sizes) {
  std::vector<AxisIndex> axes;
  Index all_sizes{};
  for (const int64_t size : sizes) {
    all_sizes[axes.size()] = size;
    axes.push_back(static_cast<AxisIndex>(axes.size()));
  }
  const int64_t number = captured_count(inputs);
  inputs.arrays[captured_name(number)] = {dtype, axes, all_sizes};
  return number;
}

void add_functions(Inputs& inputs) {
  const Case& test = inputs.test;
  // A function's result is its last step.
  if (!test.score_mod.empty()) {
    const Term result = Writer(inputs, inputs.score_mod, "score_mod").score_mod(test.score_mod);
    inputs.score_mod.resize(result.number + 1);
  }
  if (!test.mask_mod.empty()) {
    const Term result = Writer(inputs, inputs.mask_mod, "mask_mod").mask_mod(test.mask_mod);
    inputs.mask_mod.resize(result.number + 1);
  }
}

}  // namespace harness
