// Compiles the benchmark's kernels with the real NVRTC, for HEEDFUL_OFFLINE_ARCH, and reads ptxas's report.
#include <gtest/gtest.h>

#include <algorithm>
#include <fstream>
#include <map>
#include <set>
#include <sstream>

#include "cuda/devices.h"
#include "cuda/variants.h"

namespace heedful::cuda {
namespace {

// A row of the benchmark's table, by column.
struct Workload : std::map<std::string, std::string> {
  int64_t number(const char* column) const { return std::stoll(at(column)); }
};

std::map<std::string, Workload> read_workloads() {
  std::ifstream file(HEEDFUL_WORKLOADS);
  std::vector<std::string> columns;
  std::map<std::string, Workload> workloads;
  for (std::string line; file >> line;) {
    std::istringstream fields(line + ",");
    std::vector<std::string> values;
    for (std::string value; std::getline(fields, value, ',');) values.push_back(value);
    for (size_t i = 0; i < columns.size(); ++i) workloads[values[0]][columns[i]] = values.at(i);
    if (columns.empty()) columns = values;
  }
  return workloads;
}

// Compact, with no data.
heedful_tensor tensor_of(heedful_dtype dtype, const std::vector<int64_t>& sizes) {
  heedful_tensor tensor{};
  tensor.dtype = dtype;
  tensor.rank = static_cast<int32_t>(sizes.size());
  tensor.device_type = HEEDFUL_DEVICE_CUDA;
  int64_t stride = 1;
  for (size_t axis = sizes.size(); axis-- > 0; stride *= sizes[axis]) {
    tensor.sizes[axis] = sizes[axis];
    tensor.strides[axis] = stride;
  }
  return tensor;
}

heedful_problem problem_of(const Workload& w) {
  const heedful_dtype dtype = w.at("dtype") == "fp32" ? HEEDFUL_FLOAT32 : HEEDFUL_BFLOAT16;
  const int64_t batch = w.number("batch");
  const int64_t queries = w.number("len_q");
  const int64_t keys = w.number("len_kv");
  const bool packed = w.at("lengths").starts_with("packed");
  const auto rows = [&](int64_t length, const char* heads, const char* columns) {
    return packed ? tensor_of(dtype, {batch * length / 4, w.number(heads), w.number(columns)})
                  : tensor_of(dtype, {batch, length, w.number(heads), w.number(columns)});
  };
  heedful_problem p{};
  p.struct_size = sizeof p;
  p.q = rows(queries, "heads_q", "dim");
  p.k = rows(keys, "heads_kv", "dim");
  p.v = rows(keys, "heads_kv", "dim_v");
  p.causal = static_cast<int32_t>(w.number("causal"));
  if (!w.at("window").empty()) p.window_left = {1, w.number("window") - 1};
  if (w.at("lengths").starts_with("padded")) p.q_lengths = p.kv_lengths = tensor_of(HEEDFUL_INT32, {batch});
  if (packed) {
    p.q_offsets = p.kv_offsets = tensor_of(HEEDFUL_INT32, {batch + 1});
    p.max_q_len = {1, queries};
    p.max_kv_len = {1, keys};
  }
  const std::string& extra = w.at("extra");
  if (extra == "bias") p.bias = tensor_of(dtype, {1, w.number("heads_q"), queries, keys});
  if (extra == "mask") p.mask = tensor_of(HEEDFUL_BOOL, {batch, 1, queries, keys});
  if (extra == "softcap") p.softcap = {1, 50};
  if (extra == "dropout") p.dropout = 0.1;
  static constexpr heedful_step kSquare[] = {{HEEDFUL_OP_SCORE, 0, 0, 0}, {HEEDFUL_OP_MULTIPLY, 0, 0, 0}};
  if (extra == "score_mod") p.score_mod = {kSquare, std::size(kSquare)};
  p.deterministic = extra == "deterministic" ? 1 : 0;
  return p;
}

void prepare(const Workload& workload) {
  heedful_problem problem = problem_of(workload);
  problem.disabled_backends = 1U << HEEDFUL_BACKEND_CUDNN;
  heedful_context context{};
  context.struct_size = sizeof context;
  context.action = HEEDFUL_PREPARE;
  heedful_results results{};
  results.struct_size = sizeof results;
  ASSERT_EQ(heedful_describe_results(&problem, &results), HEEDFUL_OK) << heedful_last_error();
  results.for_backward = workload.at("passes") == "train" ? 1 : 0;
  if (results.for_backward == 0) results.lse = {};
  results.lse_residual = results.lse;
  ASSERT_EQ(heedful_forward(&problem, &results, &context), HEEDFUL_OK) << heedful_last_error();
  if (results.for_backward == 0) return;
  const heedful_gradients gradients{sizeof gradients, results.out,  {}, problem.q, problem.k,
                                    problem.v,        problem.bias, {}, nullptr};
  ASSERT_EQ(heedful_backward(&problem, &results, &gradients, &context), HEEDFUL_OK) << heedful_last_error();
}

class CodeGeneration : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_TRUE(offline()) << "set HEEDFUL_OFFLINE_ARCH";
    if (const auto reason = unavailable(0)) GTEST_SKIP() << *reason;
  }

  std::map<std::string, Workload> workloads = read_workloads();
};

// All workloads on Hopper; elsewhere, one of each kind of tile.
TEST_F(CodeGeneration, NoKernelSpillsUsesLocalMemoryOrSerialisesItsProducts) {
  const std::set<std::string> few = {"llama3-8k", "gpt2-1k", "fp32-2k", "decode-b64-4k"};
  std::set<const Variant*> seen;
  for (const auto& [name, workload] : workloads) {
    if (device_info(0).arch != 90 && !few.contains(name)) continue;
    SCOPED_TRACE(name);
    prepare(workload);
    for (const Variant* variant : Variant::all()) {
      if (!seen.insert(variant).second || variant->built() == nullptr) continue;
      const Report report(variant->built()->binary.log);
      EXPECT_TRUE(report.clean()) << describe(variant->spec()) << ": " << report.text();
    }
  }
  EXPECT_GE(seen.size(), few.size());
}

// They are compiled here even where the build leaves cuDNN out.
TEST_F(CodeGeneration, TheKernelsAroundCudnnAreCleanToo) {
  if (device_info(0).arch != 90) GTEST_SKIP() << "one architecture is enough";
  for (const KernelSpec& spec :
       {KernelSpec("cuda/kernels/cudnn/indices.cuh", "cudnn::Indices"),
        KernelSpec("cuda/kernels/cudnn/finish.cuh", "cudnn::Finish"),
        KernelSpec("cuda/kernels/cudnn/hard_gradients.cuh", "cudnn::HideHardRows"),
        KernelSpec("cuda/kernels/cudnn/hard_gradients.cuh", "cudnn::AddHardGradients")}) {
    const Report report(Variant::find(spec, 90).build().binary.log);
    EXPECT_TRUE(report.clean()) << describe(spec) << ": " << report.text();
  }
}

// Their backward pass has no register to spare.
TEST_F(CodeGeneration, TheKernelsForListsOfSingleQueriesAreCleanToo) {
  if (device_info(0).arch != 90) GTEST_SKIP() << "they are Hopper's";
  for (const int key_tile : {64, 128}) {
    KernelSpec spec("cuda/kernels/hopper/query_lists/backward.cuh", "hopper::query_lists::Backward");
    spec.set("kType", DType::kBfloat16)
        .set("kHeadDim", 128)
        .set("kValueDim", 128)
        .set("kKeyTile", key_tile)
        .set("kBundleRows", 16)
        .set("kPageRows", 0)
        .set("kKeyMask", key_tile == 128)
        .set("kStages", key_tile == 64 ? 4 : 3)
        .set("kKeyStages", 1)
        .set("kDeterministic", false);
    const Report report(Variant::find(spec, 90).build().binary.log);
    EXPECT_TRUE(report.clean()) << describe(spec) << ": " << report.text();
  }
}

size_t count_variants(const std::set<std::string_view>& names) {
  return std::ranges::count_if(
      Variant::all(), [&](const Variant* variant) { return names.contains(variant->spec().name()); });
}

// Only Hopper's forward kernel fits its tiles to the length, and the small kernels around it follow.
size_t count_forward_kernels() { return count_variants({"hopper::Forward"}); }
size_t count_other_kernels() {
  return Variant::all().size() -
         count_variants({"hopper::Forward", "PlanBins", "ListTiles", "FindTileBits", "MergeSplits"});
}

TEST_F(CodeGeneration, AHundredNewLengthsCompileAtMostTwoForwardKernels) {
  std::vector names = {"llama3-8k", "gpt2-1k", "decode-b64-4k"};
  if (device_info(0).arch == 90) names.insert(names.end(), {"padded-bert", "doc-mask"});
  for (const char* name : names) {
    Workload workload = workloads.at(name);
    prepare(workload);
    const size_t forwards = count_forward_kernels();
    const size_t others = count_other_kernels();
    const int64_t longest = workload.number("len_kv");
    for (int64_t length = longest - 100; length < longest; ++length) {
      workload["len_kv"] = std::to_string(length);
      if (workload.at("passes") == "train") workload["len_q"] = workload["len_kv"];
      prepare(workload);
      ASSERT_LE(count_forward_kernels(), forwards + 2) << name << " at length " << length;
      ASSERT_EQ(count_other_kernels(), others) << name << " at length " << length;
    }
  }
}

TEST_F(CodeGeneration, AFunctionCompilesForNewLengthsOnlyWhereThatSavesMuch) {
  if (device_info(0).arch != 90) GTEST_SKIP() << "only Hopper's kernels are fitted to lengths";
  Workload workload = workloads.at("gpt2-1k");
  workload["extra"] = "score_mod";
  const auto kernels_after = [&](int batch, int length) {
    workload["batch"] = std::to_string(batch);
    workload["len_q"] = workload["len_kv"] = std::to_string(length);
    prepare(workload);
    return Variant::all().size();
  };
  const size_t at_first = kernels_after(2, 500);
  for (int length = 17; length <= 4096; length += 1 + length / 8)
    ASSERT_EQ(kernels_after(2, length), at_first) << "at length " << length;
  // Many short sequences take a kernel of their own in each pass.
  EXPECT_EQ(kernels_after(1000, 49), at_first + 2);
}

}  // namespace
}  // namespace heedful::cuda
