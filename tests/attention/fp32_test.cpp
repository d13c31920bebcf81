// fp32 inputs keep their accuracy whatever their scales, though a back end may multiply in narrower types.
#include <cmath>
#include <functional>

#include "harness/reference.h"
#include "target.h"

namespace harness {
namespace {

using Fp32 = Served;
using Power = std::function<int64_t(const Index&)>;

// Most cases have these sizes, so that they share their kernels.
Inputs fp32_inputs(const std::string& words) { return inputs_of("dtype=fp32 H=2 Hk=1 T=150 S=200 " + words); }

void scale(Inputs& inputs, const std::string& name, const Power& power) {
  Array& array = inputs.arrays.at(name);
  array.fill([&](const Index& at) {
    return static_cast<float>(std::ldexp(array[at], static_cast<int>(power(at))));
  });
}

// From -reach to reach, in a well-mixed order.
Power spread_along(AxisIndex axis, int64_t reach, int64_t sign = 1) {
  return [=](const Index& at) { return sign * ((at[axis] * 37 + 11) % (2 * reach + 1) - reach); };
}

// The bound holds for each row or column by itself.
void expect_each_right(const Inputs& inputs, AxisIndex axis, const std::string& names) {
  const Arrays results = expect_right(inputs);
  if (results.empty()) return;
  const auto exact = reference(inputs);
  for (const std::string& name : split(names)) {
    const Array& expected = exact.at(name).array;
    std::vector<double> errors(expected.sizes[axis]);
    std::vector<double> sizes(expected.sizes[axis]);
    for (size_t i = 0; i < expected.values.size(); ++i) {
      const int64_t at = expected.index_of(i)[axis];
      errors[at] += std::pow(results.at(name).values[i] - expected.values[i], 2);
      sizes[at] += std::pow(expected.values[i], 2);
    }
    for (size_t at = 0; at < errors.size(); ++at)
      ASSERT_LE(std::sqrt(errors[at]), 1e-5 * std::sqrt(sizes[at])) << name << " at " << at;
  }
}

TEST_F(Fp32, TensorsMayHaveAnySize) {
  for (const auto& [q, v, d_out] : {std::array{60, 0, 0}, {-100, 0, 0}, {0, 100, -100}, {20, -50, -30}}) {
    Inputs inputs = fp32_inputs("causal=1");
    scale(inputs, "q", [q](const Index&) { return q; });
    scale(inputs, "k", [q](const Index&) { return -q; });
    scale(inputs, "v", [v](const Index&) { return v; });
    scale(inputs, "d_out", [d_out](const Index&) { return d_out; });
    expect_each_right(inputs, kHead, "out,d_q,d_k,d_v");
  }
}

TEST_F(Fp32, ColumnsMayDifferWidely) {
  for (const int64_t of_d_out : {-1, 0, 1}) {
    Inputs inputs = fp32_inputs("B=2 causal=1 q_lengths=150,70 kv_lengths=200,99");
    scale(inputs, "q", spread_along(kColumn, 30));
    scale(inputs, "k", spread_along(kColumn, 30, -1));
    scale(inputs, "v", spread_along(kColumn, 25, of_d_out == 0 ? 0 : 1));
    scale(inputs, "d_out", spread_along(kColumn, 25, of_d_out == 0 ? 1 : of_d_out));
    expect_each_right(inputs, kColumn, "out,d_q,d_k,d_v");
  }
}

TEST_F(Fp32, RowsMayDifferWidely) {
  Inputs inputs = fp32_inputs("causal=1");
  scale(inputs, "d_out", spread_along(kRow, 40));
  scale(inputs, "q", [](const Index& at) { return -(at[kRow] % 50); });
  scale(inputs, "v", spread_along(kColumn, 15));
  expect_each_right(inputs, kRow, "out,d_q");
}

// Each row of v, and of d_out, dwarfs the hidden side of it.
TEST_F(Fp32, HiddenRowsMayBeFarLargerThanTheOthers) {
  Inputs inputs = fp32_inputs("causal=1 T=100 S=100");
  scale(inputs, "v", [](const Index& at) { return at[kRow] - 50; });
  scale(inputs, "d_out", [](const Index& at) { return 50 - at[kRow]; });
  expect_each_right(inputs, kRow, "out,d_v");
}

TEST_F(Fp32, ColumnsMayBeEmptyOrMostlyFaint) {
  Inputs inputs = fp32_inputs("causal=1");
  for (const char* name : {"q", "k", "v", "d_out"}) {
    scale(inputs, name, [](const Index& at) {
      return at[kColumn] >= 60 ? -1000 : (at[kColumn] < 4 && at[kRow] != 140 ? -12 : 0);
    });
  }
  expect_right(inputs);
}

TEST_F(Fp32, LogitsMayBeHuge) {
  for (const char* words : {"shift=1024", "gain=30", "gain=1000"}) expect_right(fp32_inputs(words));
}

TEST_F(Fp32, SequencesMayBePackedOrEmpty) {
  expect_right(fp32_inputs("B=4 q_packed=150,0,3,70 kv_packed=64,9,0,200 margin=5 causal=1"));
  expect_right(fp32_inputs("B=3 kv_starts=0,77,200 causal=1 sinks=H d_lse=1"));
}

TEST_F(Fp32, FewKeysShareTheirQueriesAmongBlocks) {
  expect_right(fp32_inputs("H=1 T=3000 S=40"));
  expect_right(fp32_inputs("T=2500 S=50 q_lengths=700 kv_lengths=33 causal=1 diagonal=-300 deterministic=1"));
}

TEST_F(Fp32, OptionsCombine) {
  expect_right(
      fp32_inputs("D=104 Dv=24 B=2 bias=B,1,1,S mask=1,1,T,S dropout=0.1 deterministic=1 repeats=1"));
}

}  // namespace
}  // namespace harness
