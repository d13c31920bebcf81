#include "harness/run.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "harness/functions.h"

namespace harness {
namespace {

void require(heedful_status status) {
  if (status != HEEDFUL_OK) throw CallFailed(status);
}

heedful_optional_int optional(const std::optional<int64_t>& value) {
  return {value ? 1 : 0, value.value_or(0)};
}
heedful_optional_real optional(const std::optional<double>& value) {
  return {value ? 1 : 0, value.value_or(0)};
}

}  // namespace

Run::Run(const Inputs& inputs)
    : test_(inputs.test), score_mod_(inputs.score_mod), mask_mod_(inputs.mask_mod) {
  for (const auto& [name, array] : inputs.arrays) input_buffers_.try_emplace(name, test_, name, array, false);
  for (const auto& [name, array] : blank_results(inputs))
    result_buffers_.try_emplace(name, test_, name, array, true);
  problem.struct_size = sizeof problem;
  results.struct_size = sizeof results;
  gradients.struct_size = sizeof gradients;
  context.struct_size = sizeof context;
  bind_tensors();
  bind_options();
  bind_functions(captured_count(inputs));
}

heedful_tensor Run::tensor(const std::string& name) const {
  if (input_buffers_.contains(name)) return input_buffers_.at(name).tensor();
  return result_buffers_.contains(name) ? result_buffers_.at(name).tensor() : heedful_tensor{};
}

void Run::bind_tensors() {
#define BIND(owner, name) owner.name = tensor(#name)
  BIND(problem, q);
  BIND(problem, k);
  BIND(problem, v);
  BIND(problem, q_scale);
  BIND(problem, k_scale);
  BIND(problem, v_scale);
  BIND(problem, bias);
  BIND(problem, alibi);
  BIND(problem, sinks);
  BIND(problem, diagonals);
  BIND(problem, lookback);
  BIND(problem, mask);
  BIND(problem, kv_indices);
  BIND(problem, q_lengths);
  BIND(problem, kv_lengths);
  BIND(problem, kv_starts);
  BIND(problem, q_segments);
  BIND(problem, kv_segments);
  BIND(problem, q_offsets);
  BIND(problem, kv_offsets);
  BIND(problem, page_table);
  BIND(problem, seeds);
  BIND(problem, dropout_origins);
  BIND(results, out);
  BIND(results, lse);
  BIND(results, lse_residual);
  BIND(results, max_logits);
  BIND(gradients, d_out);
  BIND(gradients, d_lse);
  BIND(gradients, d_q);
  BIND(gradients, d_k);
  BIND(gradients, d_v);
  BIND(gradients, d_bias);
  BIND(gradients, d_sinks);
#undef BIND
  if (test_.latent == 0) return;
  problem.v = problem.k;
  problem.v_scale = problem.k_scale;
  problem.v.sizes[problem.v.rank - 1] = test_.value_size();
}

void Run::bind_options() {
  problem.scale = optional(test_.scale);
  problem.softcap = optional(test_.softcap);
  problem.causal = static_cast<int32_t>(test_.causal);
  problem.deterministic = static_cast<int32_t>(test_.deterministic);
  problem.precise_gradients = {1, test_.precise};
  problem.batch_invariant = {1, test_.invariant};
  problem.allow_tf32 = static_cast<int32_t>(test_.tf32);
  problem.window_left = optional(test_.left);
  problem.window_right = optional(test_.right);
  problem.diagonal = optional(test_.diagonal);
  problem.mask_block_rows = optional(test_.block_rows);
  problem.mask_block_keys = optional(test_.block_keys);
  problem.index_block_rows = optional(test_.index_rows);
  problem.index_block_keys = optional(test_.index_keys);
  problem.max_q_len = optional(test_.max_q_len);
  problem.max_kv_len = optional(test_.max_kv_len);
  problem.dropout = test_.dropout;
  if (test_.seeds.empty()) problem.seed = {1, dropout_seed(test_)};
  for (size_t i = 0; i < 4 && !test_.origin.empty(); ++i)
    problem.dropout_origin[i] = integers_in(test_.origin).at(i);
  for (size_t i = 0; i < 3 && !test_.steps.empty(); ++i)
    problem.dropout_steps[i] = {1, integers_in(test_.steps).at(i)};
  if (test_.backend != "gpu") require(heedful_backend_from_name(test_.backend.c_str(), &problem.backend));
  results.for_backward = test_.has_backward() ? 1 : 0;
  context.threads = static_cast<int32_t>(test_.threads);
}

void Run::bind_functions(int64_t count) {
  for (int64_t n = 0; n < count; ++n) {
    captured.push_back(tensor(captured_name(n)));
    d_captured.push_back(tensor("d_" + captured_name(n)));
  }
  problem.score_mod = {score_mod_.data(), std::ssize(score_mod_)};
  problem.mask_mod = {mask_mod_.data(), std::ssize(mask_mod_)};
  problem.captured = captured.data();
  problem.captured_count = count;
  gradients.d_captured = d_captured.data();
}

void Run::pass(const std::function<heedful_status()>& call) {
  context.action = HEEDFUL_MEASURE;
  require(call());
  const size_t bytes = context.workspace_bytes;
  const size_t before = kGuardBytes + static_cast<size_t>(test_.seed) % 5;  // any alignment must do
  std::vector<unsigned char> image(before + bytes + kGuardBytes, kPoison);
  const Memory workspace(test_.on_gpu(), image.size());
  workspace.write(0, image.data(), image.size());

  context.action = HEEDFUL_RUN;
  context.workspace = bytes == 0 ? nullptr : workspace.data() + before;
  // Some cases start with half of the workspace or none, and get the whole from `allocate`.
  std::optional<Memory> first;
  std::span<char> lent(workspace.data() + before, bytes);
  if (test_.seed % 3 != 0) {
    context.workspace_bytes = test_.seed % 3 == 1 ? 0 : bytes / 2;
    context.workspace = first.emplace(test_.on_gpu(), context.workspace_bytes + 1).data();
    first->write(0, image.data(), context.workspace_bytes);
    context.allocator = &lent;
    context.allocate = [](void* allocator, size_t size) -> void* {
      const auto block = std::exchange(*static_cast<std::span<char>*>(allocator), {});
      return size <= block.size() ? block.data() : nullptr;
    };
  }
  const heedful_status status = call();
  context.allocate = nullptr;
  context.allocator = nullptr;
  require(status);
  if (test_.on_gpu()) finish_gpu_work();

  image.resize(before + kGuardBytes);
  workspace.read(0, image.data(), before);
  workspace.read(before + bytes, &image[before], kGuardBytes);
  if (std::ranges::count(image, kPoison) != std::ssize(image)) {
    throw std::runtime_error("memory beside the workspace was written");
  }
}

void Run::merge() {
  const auto each_part = [&](const char* name) {
    std::vector<heedful_tensor> tensors(test_.parts);
    for (int64_t part = 0; part < test_.parts; ++part) tensors[part] = tensor(text(name, part));
    return tensors;
  };
  const auto outs = each_part("outs");
  const auto lses = each_part("lses");
  const auto d_outs = each_part("d_outs");
  const auto d_lses = each_part("d_lses");
  const heedful_parts parts = {sizeof parts, test_.parts,   outs.data(),
                               lses.data(),  d_outs.data(), d_lses.data()};
  pass([&] { return heedful_merge(&parts, &results, &context); });
  if (test_.has_backward()) pass([&] { return heedful_merge_backward(&parts, &gradients, &context); });
}

void Run::perform() {
  if (test_.op == "merge") {
    merge();
  } else if (test_.op == "scores") {
    pass([&] { return heedful_scores(&problem, &results.out, &context); });
    if (test_.has_backward()) pass([&] { return heedful_scores_backward(&problem, &gradients, &context); });
  } else {
    pass([&] { return heedful_forward(&problem, &results, &context); });
    if (test_.has_backward())
      pass([&] { return heedful_backward(&problem, &results, &gradients, &context); });
  }
}

Arrays Run::read_results() const {
  for (const auto& [name, buffer] : input_buffers_) buffer.check_unchanged();
  Arrays arrays;
  for (const auto& [name, buffer] : result_buffers_) arrays[name] = buffer.read_result();
  return arrays;
}

}  // namespace harness
