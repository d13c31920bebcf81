// What compiled callers rely on. A number here must never change; a struct may only gain fields at its end.
#include <cstddef>
#include <cstring>
#include <thread>

#include "fixture.h"

namespace {

template <class... Offsets>
std::vector<size_t> list(Offsets... offsets) {
  return {static_cast<size_t>(offsets)...};
}

#define AT(field) offsetof(Struct, field)

TEST(Layout, OfTensors) {
  using Struct = heedful_tensor;
  EXPECT_EQ(list(AT(data), AT(dtype), AT(rank), AT(device_type), AT(device_index), AT(sizes), AT(strides),
                 sizeof(Struct)),
            list(0, 8, 12, 16, 20, 24, 64, 104));
  EXPECT_EQ(list(offsetof(heedful_optional_int, value), offsetof(heedful_optional_real, value)), list(8, 8));
}

TEST(Layout, OfTheProblem) {
  using Struct = heedful_problem;
  EXPECT_EQ(
      list(AT(struct_size), AT(q), AT(k), AT(v), AT(scale), AT(softcap), AT(bias), AT(alibi), AT(sinks)),
      list(0, 8, 112, 216, 320, 336, 352, 456, 560));
  EXPECT_EQ(list(AT(causal), AT(deterministic), AT(window_left), AT(window_right), AT(diagonal),
                 AT(diagonals), AT(mask), AT(mask_block_rows), AT(mask_block_keys)),
            list(664, 668, 672, 688, 704, 720, 824, 928, 944));
  EXPECT_EQ(list(AT(q_lengths), AT(kv_lengths), AT(kv_starts), AT(q_segments), AT(kv_segments), AT(q_offsets),
                 AT(kv_offsets), AT(max_q_len), AT(max_kv_len), AT(page_table)),
            list(960, 1064, 1168, 1272, 1376, 1480, 1584, 1688, 1704, 1720));
  EXPECT_EQ(list(AT(dropout), AT(seed), AT(seeds), AT(dropout_origin), AT(dropout_origins), AT(dropout_steps),
                 AT(backend), AT(disabled_backends), AT(allow_tf32), AT(reserved)),
            list(1824, 1832, 1848, 1952, 1984, 2088, 2136, 2140, 2144, 2148));
  EXPECT_EQ(list(AT(precise_gradients), AT(batch_invariant), AT(kv_indices), AT(index_block_rows),
                 AT(index_block_keys)),
            list(2152, 2168, 2184, 2288, 2304));
  EXPECT_EQ(list(AT(score_mod), AT(mask_mod), AT(captured), AT(captured_count), AT(q_scale), AT(k_scale),
                 AT(v_scale), AT(lookback)),
            list(2320, 2336, 2352, 2360, 2368, 2472, 2576, 2680));
}

TEST(Layout, OfFunctions) {
  using Struct = heedful_step;
  EXPECT_EQ(list(AT(operation), AT(a), AT(b), AT(c), sizeof(Struct)), list(0, 8, 16, 24, 32));
  EXPECT_EQ(list(offsetof(heedful_function, count), sizeof(heedful_function)), list(8, 16));
#define NAME(name, operands) #name " "
  const std::string names = HEEDFUL_OPERATIONS(NAME);
#undef NAME
  EXPECT_TRUE(names.starts_with(
      "SCORE BATCH HEAD QUERY KEY BOOL INTEGER REAL TENSOR INDEX TO_BOOL TO_INTEGER TO_REAL STOP_GRADIENT "
      "NEGATE ABS NOT FLOOR ROUND EXP EXP2 EXPM1 LOG LOG2 LOG1P SQRT TANH SIN COS ATAN ERF "
      "ADD SUBTRACT MULTIPLY DIVIDE FLOOR_DIVIDE REMAINDER POWER MINIMUM MAXIMUM "
      "AND OR XOR SHIFT_LEFT SHIFT_RIGHT EQUAL NOT_EQUAL LESS LESS_EQUAL WHERE LOG10 "));
}

TEST(Layout, OfResults) {
  using Struct = heedful_results;
  EXPECT_EQ(list(AT(struct_size), AT(out), AT(lse), AT(lse_residual), AT(backend), AT(for_backward),
                 AT(max_logits), sizeof(Struct)),
            list(0, 8, 112, 216, 320, 324, 328, 432));
}

TEST(Layout, OfGradients) {
  using Struct = heedful_gradients;
  EXPECT_EQ(list(AT(struct_size), AT(d_out), AT(d_lse), AT(d_q), AT(d_k), AT(d_v), AT(d_bias), AT(d_sinks),
                 AT(d_captured), sizeof(Struct)),
            list(0, 8, 112, 216, 320, 424, 528, 632, 736, 744));
}

TEST(Layout, OfParts) {
  using Struct = heedful_parts;
  EXPECT_EQ(list(AT(struct_size), AT(count), AT(outs), AT(lses), AT(d_outs), AT(d_lses), sizeof(Struct)),
            list(0, 8, 16, 24, 32, 40, 48));
}

TEST(Layout, OfTheContext) {
  using Struct = heedful_context;
  EXPECT_EQ(
      list(AT(struct_size), AT(action), AT(threads), AT(workspace), AT(workspace_bytes), AT(stream),
           AT(parallel_for), AT(executor), AT(should_stop), AT(stop_state), AT(allocate), AT(allocator)),
      list(0, 8, 12, 16, 24, 32, 40, 48, 56, 64, 72, 80));
}

TEST(Layout, OfConstants) {
  EXPECT_EQ(list(HEEDFUL_OK, HEEDFUL_INVALID_ARGUMENT, HEEDFUL_UNSUPPORTED, HEEDFUL_MISSING_LIBRARY,
                 HEEDFUL_OUT_OF_MEMORY, HEEDFUL_RUNTIME_ERROR, HEEDFUL_STOPPED),
            list(0, 1, 2, 3, 4, 5, 6));
  EXPECT_EQ(
      list(HEEDFUL_ABSENT, HEEDFUL_BOOL, HEEDFUL_INT32, HEEDFUL_INT64, HEEDFUL_FLOAT16, HEEDFUL_BFLOAT16,
           HEEDFUL_FLOAT32, HEEDFUL_FLOAT64, HEEDFUL_FLOAT8_E4M3FN, HEEDFUL_FLOAT8_E5M2),
      list(0, 1, 2, 3, 4, 5, 6, 7, 8, 9));
  EXPECT_EQ(list(HEEDFUL_BACKEND_AUTO, HEEDFUL_BACKEND_CPU, HEEDFUL_BACKEND_HOPPER, HEEDFUL_BACKEND_PORTABLE,
                 HEEDFUL_BACKEND_CUDNN),
            list(0, 1, 2, 3, 4));
  EXPECT_EQ(list(HEEDFUL_DEVICE_CPU, HEEDFUL_DEVICE_CUDA, HEEDFUL_RUN, HEEDFUL_MEASURE, HEEDFUL_PREPARE),
            list(0, 1, 0, 1, 2));
}

class Abi : public SmallCall {
 protected:
  heedful_problem problem = heedful::detail::to_c(q, k, v, options);
  heedful_results described = heedful::detail::to_c(heedful::Results());
};

TEST_F(Abi, ANewerCallerIsServedUnlessItUsesANewerField) {
  struct {
    heedful_problem known;
    int64_t newer;
  } grown = {problem, 0};
  grown.known.struct_size = sizeof grown;
  EXPECT_EQ(heedful_describe_results(&grown.known, &described), HEEDFUL_OK);
  grown.newer = 1;
  EXPECT_EQ(heedful_describe_results(&grown.known, &described), HEEDFUL_UNSUPPORTED);
}

TEST_F(Abi, WhatLiesPastAnEarlierStructIsNeitherReadNorWritten) {
  problem.struct_size = offsetof(heedful_problem, precise_gradients);
  std::memset(&problem.precise_gradients, -1, sizeof problem - problem.struct_size);
  heedful_results written = heedful::detail::to_c(results);
  heedful_context earlier{};
  earlier.struct_size = offsetof(heedful_context, should_stop);
  earlier.action = HEEDFUL_MEASURE;
  earlier.stop_state = &earlier;
  EXPECT_EQ(heedful_forward(&problem, &written, &earlier), HEEDFUL_OK);
  EXPECT_GT(earlier.workspace_bytes, 0U);
  EXPECT_EQ(earlier.stop_state, &earlier);
}

TEST(Table, CoversEveryByteOfTheProblemOnce) {
  std::vector<int> uses(sizeof(heedful_problem));
  const auto use = [&](size_t offset, size_t size) {
    for (size_t byte = offset; byte < offset + size; ++byte) ++uses.at(byte);
  };
  use(0, sizeof(size_t));
  use(offsetof(heedful_problem, reserved), sizeof(int32_t));
  // Functions and what they capture are no rows: each front end has its own tracer for them.
  use(offsetof(heedful_problem, score_mod),
      offsetof(heedful_problem, q_scale) - offsetof(heedful_problem, score_mod));
  for (size_t i = 0; const heedful_field* field = heedful_problem_field(i); ++i)
    use(field->offset, field->size);
  EXPECT_EQ(uses, std::vector<int>(uses.size(), 1));
}

TEST_F(Abi, OnlyForwardPassesThatRanAreCounted) {
  const uint64_t before = heedful_call_count(HEEDFUL_BACKEND_CPU);
  EXPECT_EQ(forward() + backward(), "");
  context.action = HEEDFUL_PREPARE;
  EXPECT_EQ(forward(), "");
  EXPECT_EQ(heedful_call_count(HEEDFUL_BACKEND_CPU), before + 1);
  EXPECT_EQ(list(heedful_call_count(HEEDFUL_BACKEND_AUTO), heedful_call_count(-1)), list(0, 0));
}

TEST_F(Abi, AForgottenStructSizeIsRefused) {
  problem.struct_size = 0;
  EXPECT_EQ(heedful_describe_results(&problem, &described), HEEDFUL_INVALID_ARGUMENT);
  EXPECT_PRED2(has, heedful_last_error(), "problem has struct_size 0");
}

TEST_F(Abi, NullPointersAreRefused) {
  heedful_context c_context{};
  c_context.struct_size = sizeof c_context;
  heedful_backend backend = HEEDFUL_BACKEND_AUTO;
  for (const heedful_status status :
       {heedful_forward(nullptr, &described, &c_context), heedful_forward(&problem, nullptr, &c_context),
        heedful_forward(&problem, &described, nullptr),
        heedful_backward(&problem, &described, nullptr, &c_context),
        heedful_scores(&problem, nullptr, &c_context), heedful_scores_backward(&problem, nullptr, &c_context),
        heedful_merge(nullptr, &described, &c_context), heedful_merge_backward(nullptr, nullptr, nullptr),
        heedful_describe_results(&problem, nullptr),
        heedful_explain(nullptr, nullptr, nullptr, nullptr, nullptr),
        heedful_backend_from_name(nullptr, &backend), heedful_backend_from_name("cpu", nullptr),
        heedful_info(nullptr)}) {
    EXPECT_EQ(status, HEEDFUL_INVALID_ARGUMENT);
  }
}

TEST_F(Abi, DescribingResultsNeedsNoDeviceAndNoData) {
  for (heedful_tensor* each : {&problem.q, &problem.k, &problem.v}) {
    each->data = nullptr;
    each->dtype = HEEDFUL_BFLOAT16;
    each->device_type = HEEDFUL_DEVICE_CUDA;
    each->device_index = 63;
  }
  const auto first = [](const int64_t* numbers, int count) {
    return std::vector<size_t>(numbers, numbers + count);
  };
  ASSERT_EQ(heedful_describe_results(&problem, &described), HEEDFUL_OK);
  EXPECT_EQ(first(described.out.sizes, described.out.rank), list(2, 3, 4, 6));
  EXPECT_EQ(first(described.out.strides, described.out.rank), list(72, 24, 6, 1));
  EXPECT_EQ(first(described.lse.sizes, described.lse.rank), list(2, 4, 3));
  EXPECT_EQ(list(described.out.dtype, described.lse.dtype, described.lse.device_index),
            list(HEEDFUL_BFLOAT16, HEEDFUL_FLOAT32, 63));
  problem.v = {};
  ASSERT_EQ(heedful_describe_results(&problem, &described), HEEDFUL_OK);
  EXPECT_EQ(first(described.out.sizes, described.out.rank), list(2, 4, 3, 5));
}

TEST_F(Abi, EachThreadHasItsOwnError) {
  heedful_info(nullptr);
  std::thread([&] { heedful_describe_results(nullptr, &described); }).join();
  EXPECT_PRED2(has, heedful_last_error(), "text is NULL");
}

TEST_F(Abi, NamesAndVersion) {
  for (heedful_backend backend = 0; backend <= HEEDFUL_BACKEND_CUDNN; ++backend) {
    heedful_backend named = -1;
    EXPECT_EQ(heedful_backend_from_name(heedful_backend_name(backend), &named), HEEDFUL_OK);
    EXPECT_EQ(named, backend);
  }
  EXPECT_EQ(heedful_backend_name(-1), nullptr);
  EXPECT_EQ(heedful_backend_name(5), nullptr);
  EXPECT_EQ(heedful_version() / 100, HEEDFUL_VERSION_MAJOR * 100 + HEEDFUL_VERSION_MINOR);
  EXPECT_PRED2(has, heedful::info(), "heedful " HEEDFUL_PROJECT_VERSION "\n");
}

TEST_F(Abi, TheCppFaceRefusesShapesThatTheStructCannotHold) {
  const float x = 0;
  EXPECT_THROW(heedful::Tensor(&x, {1, 1, 1, 1, 1, 1}), std::invalid_argument);
  EXPECT_THROW(heedful::Tensor(&x, {1, 1}, {}, {1}), std::invalid_argument);
}

TEST_F(Abi, TheCppFaceTellsOtherFailuresFromBadArguments) {
  heedful::Tensor x = on_gpu(tensor({4, 1, 8}));
  x.device_index = 1000;
  results = {.out = x};
  if (has(heedful::explain(x, x, x).declined, "portable: not in this build"))
    GTEST_SKIP() << "no GPU back end";
  EXPECT_THROW(heedful::attention(x, x, x, results), heedful::Error);
}

}  // namespace
