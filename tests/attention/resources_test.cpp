// Repeatability, threads and the size of the workspace.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <future>
#include <thread>

#include "harness/run.h"
#include "heedful/heedful.hpp"
#include "target.h"

namespace harness {
namespace {

bool all_same(const Arrays& a, const Arrays& b) {
  return std::ranges::all_of(a,
                             [&](const auto& entry) { return same_values(entry.second, b.at(entry.first)); });
}

class Repeats : public Served, public testing::WithParamInterface<const char*> {};

TEST_P(Repeats, BitForBit) {
  const bool real_gpu = on_gpu() && !on_emulator();
  // On the CPU this holds without asking, and at any thread count.
  const Inputs inputs =
      inputs_of(text(real_gpu ? "T=2048" : "T=300", " deterministic=", on_gpu(), " threads=1 ", GetParam()));
  const Arrays first = run_only(inputs);
  if (first.empty()) return;
  harness::Run run(inputs);
  for (int repeat = 0; repeat < (real_gpu ? 30 : 3); ++repeat) {
    run.context.threads = 2 + repeat * repeat;
    run.perform();
    ASSERT_TRUE(all_same(first, run.read_results())) << "repeat " << repeat;
  }
}

INSTANTIATE_TEST_SUITE_P(Options, Repeats,
                         testing::Values("B=2 H=8 Hk=2 D=16", "B=2 H=8 Hk=2 D=16 bias=1,1,T,S fp32=d_bias",
                                         "causal=1 dtype=fp32",
                                         "B=3 H=2 sinks=H bias=1,1,1,S dropout=0.1 fp32=all",
                                         "T=1 S=5000 H=4 Hk=1 fp32=all"));

using Threads = Served;

TEST_F(Threads, ManyMayCallAtOnce) {
  std::vector<std::future<Verdict>> verdicts(8);
  for (int i = 0; i < std::ssize(verdicts); ++i) {
    verdicts[i] = std::async(std::launch::async, [i] {
      return check(
          inputs_of(text("B=2 H=2 threads=2 repeats=5 T=", 100 + i, " causal=", i % 2, " seed=", i)));
    });
  }
  for (auto& future : verdicts) {
    const Verdict verdict = future.get();
    EXPECT_EQ(verdict.outcome, Outcome::kPassed) << verdict.report;
  }
}

TEST_F(Threads, TheCallersExecutorRunsTheWork) {
  if (on_gpu()) GTEST_SKIP() << "only the CPU has an executor";
  const Inputs inputs = inputs_of("B=2 H=4 Hk=2 T=400 causal=1 threads=3");
  const Arrays expected = run_only(inputs);
  // Backwards and one at a time, so that a task that waits for another would hang.
  int tasks = 0;
  harness::Run run(inputs);
  run.context.executor = &tasks;
  run.context.parallel_for = [](void* executor, int32_t count, void (*task)(void*, int32_t), void* state) {
    *static_cast<int*>(executor) += count;
    for (int32_t i = count; i-- > 0;) std::thread(task, state, i).join();
  };
  run.perform();
  EXPECT_GT(tasks, 1);
  EXPECT_TRUE(all_same(expected, run.read_results()));
}

TEST_F(Threads, AForkedChildDoesNotHang) {
  if (on_gpu()) GTEST_SKIP() << "CUDA does not survive a fork";
  const Inputs inputs = inputs_of("B=2 H=4 T=400 threads=2");
  const Arrays expected = run_only(inputs);
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) {
    alarm(30);
    _exit(all_same(expected, results_of(inputs)) ? 0 : 1);
  }
  int status = -1;
  ASSERT_EQ(waitpid(child, &status, 0), child);
  EXPECT_EQ(status, 0);
}

// A call that is only measured, so that it needs no memory.
struct Sketch {
  static constexpr int64_t kBatch = 2;
  static constexpr int64_t kHeads = 4;

  explicit Sketch(int64_t size) : length(size) {}

  static heedful::Tensor tensor(heedful_dtype dtype, const std::vector<int64_t>& shape) {
    return {nullptr, dtype, shape, on_gpu() ? heedful::Device::cuda() : heedful::Device()};
  }

  // The larger of the two passes' workspaces.
  size_t measure() {
    const auto features = [&](int64_t heads) {
      return options.q_offsets.dtype != HEEDFUL_ABSENT ? tensor(dtype, {kBatch * length, heads, head_dim})
                                                       : tensor(dtype, {kBatch, length, heads, head_dim});
    };
    const heedful::Tensor q = features(kHeads);
    const heedful::Tensor k = features(kHeads / 2);
    const heedful::Tensor lse = q.rank == 3 ? tensor(HEEDFUL_FLOAT32, {kHeads, kBatch * length})
                                            : tensor(HEEDFUL_FLOAT32, {kBatch, kHeads, length});
    heedful_backend_from_name(backend().c_str(), &options.backend);
    heedful::Results results = {.out = q, .lse = lse, .lse_residual = lse, .for_backward = true};
    const heedful::Gradients gradients = {
        q, {}, q, k, k, trains_bias ? options.bias : heedful::Tensor(), options.sinks};
    const heedful::Context context = {.action = HEEDFUL_MEASURE, .threads = 2};
    const size_t forward = heedful::attention(q, k, k, results, options, context);
    return std::max(forward, heedful::attention_backward(q, k, k, results, gradients, options, context));
  }

  int64_t length;
  heedful_dtype dtype = HEEDFUL_BFLOAT16;
  int64_t head_dim = 64;
  bool trains_bias = true;
  heedful::Options options;
  int64_t exempt_bytes = 0;  // for a bias's own gradient, and a mask's tile flags
};

const std::map<std::string, std::function<void(Sketch&)>>& sketches() {
  constexpr int64_t kBatch = Sketch::kBatch;
  constexpr int64_t kHeads = Sketch::kHeads;
  static const std::map<std::string, std::function<void(Sketch&)>> all = {
      {"plain", [](Sketch&) {}},
      {"causal", [](Sketch& s) { s.options.causal = true; }},
      {"window", [](Sketch& s) { s.options.window = {100, 100}; }},
      {"softcap", [](Sketch& s) { s.options.softcap = 30; }},
      {"alibi", [](Sketch& s) { s.options.alibi = Sketch::tensor(HEEDFUL_FLOAT32, {kHeads}); }},
      {"sinks", [](Sketch& s) { s.options.sinks = Sketch::tensor(HEEDFUL_FLOAT32, {kHeads}); }},
      {"dropout", [](Sketch& s) { s.options.dropout = 0.1; }},
      {"deterministic", [](Sketch& s) { s.options.deterministic = true; }},
      {"fp32", [](Sketch& s) { s.dtype = HEEDFUL_FLOAT32; }},
      {"head size 512", [](Sketch& s) { s.head_dim = 512; }},
      {"lengths",
       [](Sketch& s) {
         s.options.q_lengths = s.options.kv_lengths = Sketch::tensor(HEEDFUL_INT32, {kBatch});
       }},
      {"packed",
       [](Sketch& s) {
         s.options.q_offsets = s.options.kv_offsets = Sketch::tensor(HEEDFUL_INT32, {kBatch + 1});
       }},
      {"segments",
       [](Sketch& s) {
         s.options.q_segments = s.options.kv_segments = Sketch::tensor(HEEDFUL_INT32, {kBatch, s.length});
       }},
      {"lists",
       [](Sketch& s) {
         if (!serves(Feature::kLists)) return;
         s.options.kv_indices = Sketch::tensor(HEEDFUL_INT32, {kBatch, kHeads / 2, s.length / 64, 16});
         s.options.index_block = {64, 64};
       }},
      {"a list for each query",
       [](Sketch& s) {
         if (!serves(Feature::kLists)) return;
         s.options.kv_indices = Sketch::tensor(HEEDFUL_INT32, {kBatch, kHeads / 2, s.length, 16});
         s.options.index_block = {1, 64};
       }},
      {"key mask",
       [](Sketch& s) { s.options.mask = Sketch::tensor(HEEDFUL_BOOL, {kBatch, 1, 1, s.length}); }},
      {"mask",
       [](Sketch& s) {
         s.options.mask = Sketch::tensor(HEEDFUL_BOOL, {kBatch, 1, s.length, s.length});
         s.exempt_bytes = kBatch * s.length * s.length / 512;
       }},
      {"key bias", [](Sketch& s) { s.options.bias = Sketch::tensor(s.dtype, {1, kHeads, 1, s.length}); }},
      {"deterministic key bias",
       [](Sketch& s) {
         s.options.bias = Sketch::tensor(s.dtype, {1, 1, 1, s.length});
         s.options.deterministic = true;
       }},
      {"fixed unaligned bias",
       [](Sketch& s) {
         ++s.length;
         s.options.bias = Sketch::tensor(s.dtype, {1, 1, s.length, s.length});
         s.trains_bias = false;
       }},
      {"shared bias", [](Sketch& s) {
         s.options.bias = Sketch::tensor(s.dtype, {1, 1, s.length, s.length});
         s.exempt_bytes = 4 * s.length * s.length;
       }}};
  return all;
}

// At the larger length, one bit for each score would be far beyond the bound.
TEST(Workspace, GrowsLinearlyWithEachOption) {
  if (backend() == "cudnn") GTEST_SKIP() << "cuDNN sizes its own workspace";
  for (const auto& [name, change] : sketches()) {
    for (const int64_t length : {int64_t{1} << 17, int64_t{10} << 17}) {
      Sketch sketch(length);
      change(sketch);
      if (backend() == "hopper" && sketch.dtype == HEEDFUL_FLOAT32) continue;
      const int64_t q_in_fp32 = 4 * Sketch::kBatch * Sketch::kHeads * length * sketch.head_dim;
      EXPECT_LE(sketch.measure(), 6 * q_in_fp32 + sketch.exempt_bytes) << name << " at length " << length;
    }
  }
}

// With lengths and a mask, a GPU back end reaches a launch before it has taken all its workspace.
TEST(Workspace, OneByteShortIsRefusedBeforeAnythingIsWritten) {
  if (backend() == "cudnn") GTEST_SKIP() << "cuDNN takes no mask";
  harness::Run run(inputs_of("B=2 T=200 q_lengths=90,200 kv_lengths=90,200 mask=1,1,T,S layout=odd"));
  const Arrays blank = run.read_results();
  for (const bool backward : {false, true}) {
    SCOPED_TRACE(backward ? "backward" : "forward");
    const auto call = [&](heedful_action action) {
      run.context.action = action;
      return backward ? heedful_backward(&run.problem, &run.results, &run.gradients, &run.context)
                      : heedful_forward(&run.problem, &run.results, &run.context);
    };
    ASSERT_EQ(call(HEEDFUL_MEASURE), HEEDFUL_OK) << heedful_last_error();
    std::vector<unsigned char> image(--run.context.workspace_bytes, kPoison);
    const Memory workspace(on_gpu(), image.size());
    workspace.write(0, image.data(), image.size());
    run.context.workspace = workspace.data();

    EXPECT_EQ(call(HEEDFUL_RUN), HEEDFUL_INVALID_ARGUMENT);
    EXPECT_TRUE(std::string_view(heedful_last_error()).starts_with("workspace has")) << heedful_last_error();
    if (on_gpu()) finish_gpu_work();
    workspace.read(0, image.data(), image.size());
    EXPECT_EQ(std::ranges::count(image, kPoison), std::ssize(image));
    EXPECT_TRUE(all_same(blank, run.read_results()));
  }
}

}  // namespace
}  // namespace harness
