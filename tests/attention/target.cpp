#include "target.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>

#include "harness/memory.h"
#include "harness/run.h"
#include "heedful/heedful.hpp"

namespace harness {
namespace {

// Of the test that is running.
int served = 0;
std::string last_decline;

std::string setting(const char* variable, const char* otherwise) {
  const char* value = std::getenv(variable);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : otherwise;
}

struct Support {
  Feature feature;
  const char* backends;
  bool (*is_used_by)(const Case& test);
};

constexpr Support kSupport[] = {
    {Feature::kFp8, "cpu,hopper,portable", [](const Case& test) { return !test.cache.empty(); }},
    {Feature::kPreciseGradients, "cpu,hopper,portable", [](const Case& test) { return test.precise != 0; }},
    {Feature::kBatchInvariant, "cpu,hopper,portable", [](const Case& test) { return test.invariant != 0; }},
    {Feature::kLists, "cpu,hopper,portable", [](const Case& test) { return !test.indices.empty(); }},
    {Feature::kKeyHeadSlices, "cpu,hopper,portable",
     [](const Case& test) { return lists(test.bias, "Hk") || lists(test.mask, "Hk"); }},
    {Feature::kUnseenPages, "cpu,hopper,portable", [](const Case& test) { return !test.unseen.empty(); }},
    {Feature::kFunctions, "cpu,hopper,portable",
     [](const Case& test) {
       return !test.score_mod.empty() || !test.mask_mod.empty() || test.max_logits != 0;
     }},
};

bool has_tensor_core_sizes(const Case& test) {
  const auto fits = [](int64_t size) { return size % 8 == 0 && size <= 256; };
  return lists("bf16,fp16", test.dtype) && fits(test.head_dim) && fits(test.value_size());
}

// Or none. With pages, whole tiles must also lie within the blocks.
bool has_coarse_lists(const Case& test) {
  return test.indices.empty() || (test.index_rows >= 64 && test.index_keys >= 64 && test.page == 0);
}

// Lists of whole key tiles for a few queries each, unless the call may be decoding, or is empty.
bool has_query_lists(const Case& test) {
  const bool plain_scores = test.mask.empty() && test.bias.empty() && test.alibi.empty() &&
                            test.score_mod.empty() && test.mask_mod.empty() && test.segments == 0 &&
                            !test.softcap && !test.scale && test.dropout == 0 && test.invariant == 0 &&
                            test.cache.empty();
  const bool has_pairs = test.rows > 0 && test.key_count() > 0 && test.inner_size() > 0 &&
                         test.index_count > 0 && !lists("random,mixed", test.q_packed) &&
                         !lists("random", test.kv_packed);
  const bool shares_tiles = test.has_backward() || (test.rows > 16 && test.q_packed.empty() &&
                                                    32 * test.rows >= test.key_count() + test.page);
  return test.index_rows < 64 && test.index_keys.value_or(1) % 64 == 0 && test.head_dim <= 192 &&
         test.value_size() <= 128 && (test.page == 0 || test.kv_starts.empty()) && plain_scores &&
         has_pairs && shares_tiles;
}

bool has_wide_backward(const Case& test) {
  return test.inner_size() > 0 && test.outer_size() > 0 && test.rows > 32 && test.key_count() > 0 &&
         test.q_packed.empty() && test.kv_packed.empty() && !test.max_q_len && test.score_mod.empty() &&
         test.precise == 0;
}

bool is_wide(const Case& test) {
  return lists("bf16,fp16", test.dtype) && (!test.has_backward() || has_wide_backward(test)) &&
         test.head_dim % 32 == 0 && test.value_size() % 128 == 0 && test.value_size() <= 512 &&
         test.bias.empty() && test.indices.empty() && test.invariant == 0;
}

bool is_served_in_fp32(const Case& test) {
  const auto fits = [](int64_t size) { return size % 8 == 0 && size <= 128; };
  const bool is_empty = test.inner_size() == 0 || test.outer_size() == 0 || test.rows == 0 ||
                        test.key_count() == 0 || !test.q_packed.empty() || !test.kv_packed.empty();
  const bool has_plain_bias = test.bias.empty() || (test.bias.ends_with('S') && test.key_count() > 1 &&
                                                    test.kv_starts.empty() && !lists(test.expand, "bias"));
  return test.dtype == "fp32" && fits(test.head_dim) && fits(test.value_size()) && !is_empty &&
         has_plain_bias && test.page == 0 && test.indices.empty() && test.invariant == 0 &&
         test.precise == 0 && test.score_mod.empty();
}

// Dense and causal attention. The tests of the cuDNN back end itself cover what else it serves.
bool is_plain(const Case& test) {
  Case plain = case_of("");
  plain.dtype = test.dtype;
  plain.batch = test.batch;
  plain.rows = test.rows;
  plain.heads = test.heads;
  plain.kv_heads = test.kv_heads;
  plain.head_dim = test.head_dim;
  plain.causal = test.causal;
  plain.backward = test.backward;
  plain.seed = test.seed;
  plain.repeats = test.repeats;
  return to_words(plain) == to_words(test) && test.rows > 1 && test.inner_size() > 0 && test.head_dim <= 128;
}

void note_decline(const Case& test, const std::string& reason) {
  last_decline = reason;
  EXPECT_FALSE(promised(test)) << "attention_case " << to_words(test) << "\n" << reason;
}

}  // namespace

const std::string& backend() {
  static const std::string name = setting("HEEDFUL_TEST_BACKEND", "cpu");
  return name;
}

bool on_emulator() { return on_gpu() && setting("HEEDFUL_EMULATOR", "0") == "1"; }

int64_t integer_setting(const char* variable, int64_t otherwise) {
  const std::string value = setting(variable, "");
  return value.empty() ? otherwise : integers_in(value).at(0);
}

Case case_of(const std::string& words) { return parse_case(text("backend=", backend(), " ", words)); }

bool serves(Feature feature) {
  return lists(std::ranges::find(kSupport, feature, &Support::feature)->backends, backend());
}

bool promised(const Case& test) {
  for (const Support& support : kSupport) {
    if (support.is_used_by(test) && !serves(support.feature)) return false;
  }
  if (!test.on_gpu()) return true;
  if (test.dtype == "fp64") return false;
  if (test.backend == "cudnn") return has_tensor_core_sizes(test) && is_plain(test);
  return test.backend != "hopper" || test.op != "attention" ||
         (has_tensor_core_sizes(test) && (has_coarse_lists(test) || has_query_lists(test))) ||
         is_wide(test) || is_served_in_fp32(test);
}

Arrays expect_right(const Inputs& inputs) {
  if (inputs.test.backend == "cudnn" && inputs.test.dropout > 0) {
    last_decline = "cuDNN draws its own dropout mask";
    return {};
  }
  Verdict verdict = check(inputs);
  if (verdict.outcome == Outcome::kDeclined) {
    note_decline(inputs.test, verdict.report);
    return {};
  }
  ++served;
  if (verdict.outcome == Outcome::kFailed) {
    ADD_FAILURE() << "attention_case " << to_words(inputs.test) << "\n" << verdict.report;
  }
  return std::move(verdict.results);
}

Arrays run_only(const Inputs& inputs) {
  try {
    Arrays results = results_of(inputs);
    ++served;
    return results;
  } catch (const CallFailed& error) {
    if (error.status != HEEDFUL_UNSUPPORTED) throw;
    note_decline(inputs.test, error.what());
    return {};
  }
}

void Served::SetUp() {
  served = 0;
  last_decline.clear();
}

void Served::TearDown() {
  if (served == 0 && !last_decline.empty() && !HasFailure()) GTEST_SKIP() << last_decline;
}

}  // namespace harness

namespace {

// Caps the instruction set, if the run is for one below the processor's first choice.
std::optional<std::string> choose_lesser_isa() {
  const std::string name = harness::setting("HEEDFUL_TEST_LESSER_ISA", "");
  if (name.empty()) return std::nullopt;
  const auto is_chosen = [&] { return heedful::info().find("cpu: " + name + " (") != std::string::npos; };
  if (is_chosen()) return name + " is this processor's first choice, which attention.cpu runs";
  setenv("HEEDFUL_CPU_ISA", name.c_str(), 1);  // NOLINT(concurrency-mt-unsafe)
  return is_chosen() ? std::nullopt : std::optional("this processor lacks " + name);
}

std::optional<std::string> reason_to_skip() {
  if (!harness::on_gpu()) return choose_lesser_isa();
  if (auto reason = harness::missing_gpu()) return reason;
  if (harness::backend() == "hopper" && harness::gpu_arch() != 90) return "the GPU is not sm_90";
  if (harness::backend() != "cudnn") return std::nullopt;
  const harness::Verdict probe = harness::check(harness::inputs_of(""));
  const bool missing = probe.report.find("not in this build") != std::string::npos ||
                       probe.report.find("install") != std::string::npos;
  return missing ? std::optional(probe.report) : std::nullopt;
}

}  // namespace

int main(int argc, char** argv) {
  constexpr int kSkipped = 77;
  testing::InitGoogleTest(&argc, argv);
  if (const auto reason = reason_to_skip(); reason && !harness::on_emulator()) {
    std::cout << "skipped: " << *reason << "\n";
    return kSkipped;
  }
  return RUN_ALL_TESTS();
}
