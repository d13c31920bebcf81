// Each rule of the contract refuses, with a message that names the argument, what it was and what it must be.
#include <cmath>

#include "fixture.h"

namespace {

class Validation : public SmallCall {
 protected:
  void pack() {
    q = tensor({6, 4, 8});
    k = tensor({10, 2, 8});
    v = tensor({10, 2, 6});
    options.q_offsets = integers({0, 2, 6});
    options.kv_offsets = integers({0, 7, 10});
    results = {.out = tensor({6, 4, 6}), .lse = tensor({4, 6})};
  }

  void page() {
    k = tensor({3, 4, 2, 8});
    v = tensor({3, 4, 2, 6});
    options.page_table = integers({2, 0, 1, -7}, {2, 2});
    options.kv_lengths = integers({5, 4});
  }
};

TEST_F(Validation, TheUnchangedCallIsValid) {
  EXPECT_EQ(forward(), "");
  EXPECT_EQ(backward(), "");
}

TEST_F(Validation, Shapes) {
  EXPECT_REFUSED(forward, q = {}, "q is absent");
  EXPECT_REFUSED(forward, v = {}, "v is absent");
  EXPECT_REFUSED(forward, q = tensor({3, 8}), "q has shape (3, 8), but must be (B, T, H, D)");
  EXPECT_REFUSED(forward, q.rank = 9, "q has 9 axes");
  EXPECT_REFUSED(forward, v.rank = -1, "v has -1 axes");
  EXPECT_REFUSED(forward, q.sizes[0] = -2, "no negative size");
  EXPECT_REFUSED(forward, k = tensor({2, 5, 2, 7}),
                 "k has shape (2, 5, 2, 7), but must be (B = 2, S = 5, Hk = 2, D = 8)");
  EXPECT_REFUSED(forward, k = tensor({1, 5, 2, 8}), "k has shape (1, 5, 2, 8)");
  EXPECT_REFUSED(forward, v = tensor({2, 4, 2, 6}), "v has shape (2, 4, 2, 6), but must be (B = 2, S = 5,");
  EXPECT_REFUSED(forward, k = tensor({2, 5, 3, 8}), "k has 3 heads, but their number must divide q's 4");
  EXPECT_REFUSED(forward, k = tensor({2, 5, 0, 8}), "k has 0 heads");
  EXPECT_REFUSED(forward, q = tensor({2, 3, 0, 8}), "q has 0 heads");
  EXPECT_REFUSED(forward, q = tensor({2, 3, 4, 577}), "q has head size 577, but it must be from 1 to 576");
  EXPECT_REFUSED(forward, v = tensor({2, 5, 2, 0}), "v has head size 0");
  EXPECT_REFUSED(forward, results.out = tensor({2, 3, 4, 8}), "out has shape (2, 3, 4, 8)");
  EXPECT_REFUSED(forward, results.lse = tensor({2, 3, 4}), "must be (B = 2, H = 4, T = 3)");
}

TEST_F(Validation, SizesThatWouldOverflow) {
  context.action = HEEDFUL_MEASURE;
  EXPECT_REFUSED(forward, k.sizes[1] = int64_t{1} << 31, "k has S = 2147483648, but lengths must be");
  EXPECT_REFUSED(forward, q.strides[0] = INT64_MIN, "must span fewer than 2^58 elements");
  EXPECT_REFUSED(forward, q.strides[1] = INT64_MAX, "must span fewer than 2^58 elements");
  for (heedful::Tensor* each : {&q, &k, &v}) {
    each->sizes[0] = INT64_MAX;
    each->strides[0] = 0;
  }
  EXPECT_PRED2(has, forward(), "their product must be below 2^58");
}

TEST_F(Validation, DtypesDevicesAndMemory) {
  EXPECT_REFUSED(forward, q.dtype = HEEDFUL_INT32, "q has dtype int32, but must be float16 or bfloat16 or");
  EXPECT_REFUSED(forward, k.dtype = HEEDFUL_FLOAT16, "k has dtype float16, but must be float32");
  EXPECT_REFUSED(forward, v.dtype = 99, "v has the unknown dtype 99");
  EXPECT_REFUSED(forward, results.lse.dtype = HEEDFUL_FLOAT64, "lse has dtype float64, but must be float32");
  EXPECT_REFUSED(forward, options.bias.data = q.data, "bias has data but no dtype");
  EXPECT_REFUSED(forward, v = on_gpu(v), "v is on device cuda:0, but must be on cpu, like q");
  EXPECT_REFUSED(forward, q.device_type = 7, "q has device type 7");
  EXPECT_REFUSED(forward, k.data = nullptr, "k has elements, so its data must not be NULL");
  EXPECT_REFUSED(forward, k.data = static_cast<char*>(k.data) + 2, "must be aligned to its 4-byte elements");
  EXPECT_REFUSED(forward, results.out.strides[1] = 0,
                 "out has strides (72, 0, 6, 1), but a result's must be");
  EXPECT_REFUSED(forward, std::swap(results.lse, results.lse_residual), "must be absent without lse");
}

TEST_F(Validation, Numbers) {
  EXPECT_REFUSED(forward, options.scale = NAN, "scale is nan, but must be finite");
  EXPECT_REFUSED(forward, options.scale = 1e60, "must be finite in float32");
  EXPECT_REFUSED(forward, options.softcap = 0, "softcap is 0, but must be positive");
  EXPECT_REFUSED(forward, options.softcap = INFINITY, "softcap is inf");
  EXPECT_REFUSED(forward, options.window.left = -1, "window_left is -1, but must not be negative");
  EXPECT_REFUSED(forward, options.window.right = -5, "window_right is -5");
  EXPECT_REFUSED(forward, options.diagonal = INT64_MIN, "diagonal is -9223372036854775808");
  EXPECT_REFUSED(forward, options.dropout = 1.5, "dropout is 1.5, but must be from 0 to 1");
  EXPECT_REFUSED(forward, options.dropout = NAN, "dropout is nan");
  EXPECT_REFUSED(forward, options.dropout = 0.5, "a seed must be given");
  EXPECT_REFUSED(forward, context.threads = -1, "threads is -1");
  EXPECT_REFUSED(forward, context.action = 3, "action is 3");
}

TEST_F(Validation, OptionalTensors) {
  EXPECT_REFUSED(forward, options.bias = tensor({3, 5}),
                 "bias has shape (3, 5), but must be (B = 2 or 1, Hk or H = 4 or 1, T = 3 or 1, S = 5 or 1)");
  EXPECT_REFUSED(forward, options.bias = tensor({2, 3, 3, 5}), "bias has shape (2, 3, 3, 5)");
  EXPECT_REFUSED(forward, options.mask = tensor({1, 1, 3, 5}), "mask has dtype float32, but must be bool");
  EXPECT_REFUSED(forward, options.alibi = tensor({2}), "alibi has shape (2), but must be (H = 4)");
  EXPECT_REFUSED(forward, options.sinks = tensor({3, 4}), "sinks has shape (3, 4)");
  EXPECT_REFUSED(forward, options.q_lengths = tensor({2}), "must be int32 or int64");
  EXPECT_REFUSED(forward, options.kv_lengths = integers({1, 1, 1}), "kv_lengths has shape (3)");
  EXPECT_REFUSED(forward, options.dropout_origins = integers({1, 2}), "dropout_origins has shape (2)");
  options.mask = tensor({1, 1, 3, 5}, HEEDFUL_BOOL);
  EXPECT_REFUSED(forward, options.mask_block.keys = 2, "S / mask_block = 3 or 1");
  EXPECT_REFUSED(forward, options.mask_block.rows = 0, "mask_block_rows is 0, but must be at least 1");
}

TEST_F(Validation, OptionsThatNeedOrExcludeOthers) {
  EXPECT_REFUSED(forward, options.mask_block.rows = 4, "mask_block_rows is given, but needs a mask");
  EXPECT_REFUSED(forward, options.q_segments = tensor({2, 3}, HEEDFUL_INT32), "needs kv_segments");
  EXPECT_REFUSED(forward, options.kv_segments = tensor({2, 5}, HEEDFUL_INT32), "needs q_segments");
  options.diagonal = options.seed = 0;
  EXPECT_REFUSED(forward, options.diagonals = integers({0, 1}), "must be absent when diagonal is given");
  EXPECT_REFUSED(forward, options.seeds = integers({0, 1}), "must be absent when seed is given");
}

TEST_F(Validation, TheSurprisingDefaultDiagonal) {
  k = tensor({2, 3, 2, 8});
  v = tensor({2, 3, 2, 6});
  options.kv_lengths = integers({3, 1});
  EXPECT_EQ(forward(), "");
  const char* message = "give q_lengths too, or a diagonal";
  EXPECT_REFUSED(forward, options.window.left = 1, message);
  EXPECT_REFUSED(forward, options.alibi = tensor({4}), message);
  options.causal = true;
  EXPECT_PRED2(has, forward(), message);
  options.diagonal = 0;
  EXPECT_EQ(forward(), "");
  options.diagonal.reset();
  options.q_lengths = options.kv_lengths;
  EXPECT_EQ(forward(), "");
}

TEST_F(Validation, LengthsAreCheckedOnTheCpu) {
  EXPECT_REFUSED(forward, options.q_lengths = integers({3, 4}), "q_lengths[1] is 4, but must be from 0 to 3");
  EXPECT_REFUSED(backward, options.kv_lengths = integers({-1, 4}), "kv_lengths[0] is -1");
  EXPECT_REFUSED(forward, options.kv_lengths = integers({1, (int64_t{1} << 32) + 1}), "is 4294967297");
  EXPECT_REFUSED(forward, options.kv_starts = integers({0, 6}), "kv_starts[1] is 6, but must be from 0 to 5");
}

TEST_F(Validation, Packing) {
  EXPECT_REFUSED(forward, options.q_offsets = integers({0, 1, 2}), "must be (total, H, D) with q_offsets");
  EXPECT_REFUSED(forward, options.kv_offsets = integers({0, 1, 2}), "must be (total, Hk, D) with kv_offsets");
  pack();
  EXPECT_EQ(forward(), "");
  EXPECT_REFUSED(forward, options.kv_offsets = {}, "or come with kv_offsets or a page_table");
  EXPECT_REFUSED(forward, options.q_offsets = integers({}), "q_offsets has no entry");
  EXPECT_REFUSED(forward, options.kv_offsets = integers({0, 10}), "must be (B + 1 = 3)");
  EXPECT_REFUSED(forward, options.q_offsets = integers({0, 4, 3}),
                 "q_offsets[2] is 3, but must be from 4 to 6");
  EXPECT_REFUSED(forward, options.kv_offsets = integers({-1, 4, 9}), "kv_offsets[0] is -1");
  EXPECT_REFUSED(forward, options.kv_offsets = integers({0, 4, 11}), "kv_offsets[2] is 11");
  EXPECT_REFUSED(forward, options.q_lengths = integers({3, 3}), "q_lengths[0] is 3, but must be from 0 to 2");
  EXPECT_REFUSED(forward, options.bias = tensor({1, 1, 4, 6}), "a sequence of 7 keys, but the bias");
  options.bias = tensor({1, 1, 4, 7});
  EXPECT_REFUSED(forward, options.mask = tensor({1, 1, 5, 7}, HEEDFUL_BOOL), "mask has shape (1, 1, 5, 7)");
}

TEST_F(Validation, Pages) {
  page();
  EXPECT_EQ(forward(), "");
  EXPECT_PRED2(has, backward(), "pages serve the forward pass only");
  EXPECT_REFUSED(forward, options.kv_lengths = {}, "page_table is given, but needs kv_lengths");
  EXPECT_REFUSED(forward, options.kv_offsets = integers({0, 1, 2}), "must be absent with a page_table");
  EXPECT_REFUSED(forward, options.kv_lengths = integers({9, 4}),
                 "kv_lengths[0] is 9, but must be from 0 to 8");
  EXPECT_REFUSED(forward, options.kv_lengths = integers({5, 5}),
                 "page_table[1][1] is -7, but a page in use must be from 0 to 2");
  EXPECT_REFUSED(forward, k.sizes[1] = 0, "k has page size 0");
  EXPECT_REFUSED(forward, k.sizes[1] = 1 << 30, "but lengths must be below 2^31");
  EXPECT_REFUSED(forward, k.sizes[0] = v.sizes[0] = 0, "kv_lengths[0] is 5, but must be from 0 to 0");
}

TEST_F(Validation, Gradients) {
  EXPECT_REFUSED(backward, gradients.d_out = {}, "d_out is absent");
  EXPECT_REFUSED(backward, results.lse = {}, "lse is absent");
  EXPECT_REFUSED(backward, gradients.d_k = tensor({2, 5, 4, 8}), "d_k has shape (2, 5, 4, 8)");
  EXPECT_REFUSED(backward, gradients.d_bias = tensor({1, 1, 3, 5}), "must be absent without a bias");
  EXPECT_REFUSED(backward, gradients.d_sinks = tensor({4}), "must be absent without sinks");
  EXPECT_REFUSED(backward, results.backend = 17, "the results' backend is 17");
  options.bias = tensor({1, 4, 3, 5});
  EXPECT_REFUSED(backward, gradients.d_bias = tensor({2, 4, 3, 5}), "must be (B = 1, H = 4, T = 3, S = 5)");
}

TEST_F(Validation, ScoresAndMerge) {
  EXPECT_PRED2(has, refusal([&] { heedful::scores(q, k, tensor({2, 4, 3, 1})); }), "weights has shape");
  gradients = {.d_out = tensor({2, 4, 3, 5}), .d_v = v};
  EXPECT_PRED2(has, refusal([&] { heedful::scores_backward(q, k, gradients); }), "d_v is given");

  const heedful::Part part = {.out = tensor({2, 3, 4, 6}), .lse = tensor({2, 4, 3})};
  const auto merge = [&](const std::vector<heedful::Part>& parts) {
    return refusal([&] { heedful::merge(parts, results); });
  };
  EXPECT_EQ(merge({part, part}), "");
  EXPECT_PRED2(has, merge({}), "a merge has 0 parts");
  EXPECT_PRED2(has, merge({part, {.out = q, .lse = part.lse}}), "outs[1] has shape (2, 3, 4, 8)");
  EXPECT_PRED2(has, merge({part, {.out = part.out}}), "lses[1] is absent");
  EXPECT_PRED2(has, refusal([&] { heedful::merge_backward({part}, {.d_out = part.out}); }),
               "d_outs[0] is absent");
}

TEST_F(Validation, ListsHaveARowForEachBlockOfQueries) {
  const auto lists = [&](const std::vector<int64_t>& shape, heedful::Block block = {}) {
    options.kv_indices = tensor(shape, HEEDFUL_INT32);
    options.index_block = block;
    return refusal([&] { heedful::explain(q, k, v, options); });
  };
  EXPECT_EQ(lists({2, 4, 3, 7}) + lists({1, 2, 2, 1}, {2, 4}) + lists({2, 1, 3, 0}), "");
  EXPECT_EQ(lists({2, 3, 3, 7}),
            "kv_indices has shape (2, 3, 3, 7), but must be (B = 2 or 1, Hk or H = 4 or 1, T = 3, K)");
  EXPECT_PRED2(has, lists({2, 4, 3, 7}, {2, 1}), "T / index_block = 2, K)");
  EXPECT_PRED2(has, lists({2, 4, 3, 7}, {1, 0}), "index_block_keys is 0, but must be at least 1");

  q = tensor({6, 4, 8});
  options.q_offsets = integers({0, 1, 6});
  EXPECT_EQ(lists({2, 6, 7}) + lists({2, 2, 3, 7}, {2, 1}), "");
  EXPECT_PRED2(has, lists({2, 4, 6, 7}), "but must be (Hk or H = 4 or 1, total = 6, K)");
  options.mask = tensor({1, 1, 2, 5}, HEEDFUL_BOOL);
  options.mask_block = {4, 1};
  EXPECT_EQ(lists({2, 2, 3, 7}, {2, 1}), "");
  EXPECT_PRED2(has, lists({2, 2, 5, 7}, {2, 1}), "T / index_block = 4, K)");

  options.kv_indices = {};
  EXPECT_PRED2(has, forward(), "index_block_rows is given, but needs kv_indices");
}

TEST_F(Validation, Fp8ServesTheForwardPassOfSomeDTypes) {
  const auto asked = [&] { return refusal([&] { heedful::explain(q, k, v, options, results); }); };
  options.k_scale = tensor({2});
  EXPECT_EQ(asked(), "k_scale is given, but must be absent unless k is fp8");
  k.dtype = v.dtype = HEEDFUL_FLOAT8_E5M2;
  EXPECT_EQ(asked(), "k has dtype float8_e5m2, but must be float32");
  q.dtype = HEEDFUL_FLOAT16;
  options.v_scale = tensor({});
  EXPECT_EQ(asked(), "");
  options.v_scale = tensor({2, 4});
  EXPECT_EQ(asked(), "v_scale has shape (2, 4), but must be (B = 2 or 1, Hk = 2 or 1)");
  options.v_scale = options.q_scale = tensor({2, 2});
  EXPECT_EQ(asked(), "q_scale is given, but must be absent unless q is fp8");
  q.dtype = k.dtype = HEEDFUL_FLOAT8_E4M3FN;
  EXPECT_EQ(asked(), "v has dtype float8_e5m2, but must be float8_e4m3fn");
  v.dtype = HEEDFUL_FLOAT8_E4M3FN;
  EXPECT_EQ(asked(), "");
  results.out.dtype = HEEDFUL_FLOAT8_E4M3FN;
  EXPECT_EQ(asked(), "out has dtype float8_e4m3fn, but must be float16 or bfloat16 or float32");
  results.for_backward = true;
  EXPECT_PRED2(has, asked(), "fp8 inputs serve the forward pass only");
  EXPECT_PRED2(has, backward(), "fp8 inputs serve the forward pass only");
}

TEST_F(Validation, ResultsThatPlainlyOverlap) {
  const auto after = [](const heedful::Tensor& x, int elements) {
    return static_cast<float*>(x.data) + elements;
  };
  EXPECT_REFUSED(forward, results.out.data = v.data,
                 "out overlaps v, but a result must have memory of its own");
  EXPECT_REFUSED(forward, results.lse.data = after(q, 5), "lse overlaps q");
  EXPECT_REFUSED(forward, results.lse_residual = results.lse, "lse overlaps lse_residual");
  EXPECT_REFUSED(forward,
                 options.sinks = heedful::Tensor(after(results.out, 9), HEEDFUL_FLOAT32, {4}, {}, {-3}),
                 "out overlaps sinks");
  EXPECT_REFUSED(forward, results.out.strides[1] = 12, "out has strides that make it overlap itself");
  EXPECT_REFUSED(forward, results.out.strides[0] = 71, "out has strides that make it overlap itself");
  EXPECT_REFUSED(backward, gradients.d_q = q, "d_q overlaps q");
  EXPECT_REFUSED(backward, gradients.d_v = heedful::Tensor(after(gradients.d_out, 1), {2, 5, 2, 6}),
                 "d_v overlaps d_out");
  EXPECT_PRED2(has, refusal([&] { heedful::scores(q, k, heedful::Tensor(after(k, 0), {2, 4, 3, 5})); }),
               "weights overlaps k");
  EXPECT_PRED2(has, refusal([&] { heedful::merge({{.out = results.out, .lse = results.lse}}, results); }),
               "out overlaps one of outs");
}

TEST_F(Validation, ResultsMayInterleaveOrAdjoin) {
  auto* packed = static_cast<float*>(tensor({2, 5, 2, 14}).data);
  gradients.d_k = heedful::Tensor(packed, {2, 5, 2, 8}, {}, {140, 28, 14, 1});
  gradients.d_v = heedful::Tensor(packed + 8, {2, 5, 2, 6}, {}, {140, 28, 14, 1});
  auto* joined = static_cast<float*>(tensor({144 + 40}).data);
  results.out.data = joined;
  results.lse = heedful::Tensor(joined + 144, {2, 4, 3}, {}, {18, 3, 4});
  EXPECT_EQ(forward() + backward(), "");
}

TEST_F(Validation, ANullWorkspaceIsNamed) {
  const heedful_problem problem = heedful::detail::to_c(q, k, v, options);
  heedful_results written = heedful::detail::to_c(results);
  heedful_context without{};
  without.struct_size = sizeof without;
  without.workspace_bytes = size_t{1} << 30;
  EXPECT_EQ(heedful_forward(&problem, &written, &without), HEEDFUL_INVALID_ARGUMENT);
  EXPECT_PRED2(has, heedful_last_error(), "workspace is NULL");
}

TEST_F(Validation, ARunAllocatesOnceIfItsWorkspaceIsTooSmall) {
  using Blocks = std::vector<std::vector<char>>;
  context.action = HEEDFUL_MEASURE;
  const size_t bytes = heedful::attention(q, k, v, results, options, context);
  const heedful_problem problem = heedful::detail::to_c(q, k, v, options);
  heedful_results written = heedful::detail::to_c(results);
  for (const size_t given : {size_t{0}, bytes / 2, bytes - 1, bytes, 2 * bytes}) {
    std::vector<char> workspace(given);
    Blocks blocks;
    heedful_context lending{};
    lending.struct_size = sizeof lending;
    lending.workspace = workspace.data();
    lending.workspace_bytes = given;
    lending.allocator = &blocks;
    lending.allocate = [](void* allocator, size_t size) -> void* {
      return static_cast<Blocks*>(allocator)->emplace_back(size).data();
    };
    EXPECT_EQ(heedful_forward(&problem, &written, &lending), HEEDFUL_OK);
    EXPECT_EQ(blocks.size(), given < bytes ? 1 : 0);
    for (const auto& block : blocks) EXPECT_EQ(block.size(), bytes);
    EXPECT_EQ(lending.workspace_bytes, bytes);

    lending.workspace = nullptr;
    lending.allocate = [](void* /*allocator*/, size_t /*size*/) -> void* { return nullptr; };
    EXPECT_EQ(heedful_forward(&problem, &written, &lending), HEEDFUL_OUT_OF_MEMORY);
  }
}

TEST_F(Validation, ATooSmallWorkspaceIsRefusedBeforeAnyWork) {
  context.action = HEEDFUL_MEASURE;
  const size_t bytes = heedful::attention(q, k, v, results, options, context);
  ASSERT_GT(bytes, 0);
  std::vector<char> workspace(bytes - 1);
  context = {.workspace = workspace.data(), .workspace_bytes = workspace.size()};
  EXPECT_PRED2(has, forward(), "ask for its size with HEEDFUL_MEASURE");
  EXPECT_EQ(*static_cast<float*>(results.lse.data), 0);
}

}  // namespace
