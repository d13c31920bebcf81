// Compiles the kernels of each case in a file, for HEEDFUL_OFFLINE_ARCH: the portable ones, unless it says
// backend=hopper. HEEDFUL_LOG shows the result.
#include <fstream>
#include <iostream>
#include <utility>

#include "harness/run.h"

namespace {

void require(heedful_status status) {
  if (status != HEEDFUL_OK) throw harness::CallFailed(status);
}

// The tensors are built on the CPU, since preparing reads none of them.
void prepare(harness::Case test) {
  const bool hopper = std::exchange(test.backend, "cpu") == "hopper";
  harness::Run run(harness::make_inputs(test));
  heedful_problem& p = run.problem;
  heedful_results& r = run.results;
  heedful_gradients& g = run.gradients;
  for (heedful_tensor* tensor :
       {&p.q,           &p.k,         &p.v,          &p.bias,         &p.alibi,     &p.sinks,
        &p.diagonals,   &p.mask,      &p.q_lengths,  &p.kv_lengths,   &p.kv_starts, &p.q_segments,
        &p.kv_segments, &p.q_offsets, &p.kv_offsets, &p.page_table,   &p.seeds,     &p.dropout_origins,
        &p.lookback,    &r.out,       &r.lse,        &r.lse_residual, &g.d_out,     &g.d_lse,
        &g.d_q,         &g.d_k,       &g.d_v,        &g.d_bias,       &g.d_sinks,   &p.kv_indices,
        &p.q_scale,     &p.k_scale,   &p.v_scale,    &r.max_logits}) {
    tensor->device_type = HEEDFUL_DEVICE_CUDA;
  }
  for (std::vector<heedful_tensor>* tensors : {&run.captured, &run.d_captured}) {
    for (heedful_tensor& tensor : *tensors) tensor.device_type = HEEDFUL_DEVICE_CUDA;
  }
  p.backend = hopper ? HEEDFUL_BACKEND_HOPPER : HEEDFUL_BACKEND_PORTABLE;
  run.context.action = HEEDFUL_PREPARE;
  require(heedful_forward(&p, &r, &run.context));
  if (test.has_backward()) require(heedful_backward(&p, &r, &g, &run.context));
}

}  // namespace

int main(int count, char** arguments) try {
  std::ifstream cases(count == 3 ? arguments[1] : "");
  if (!cases) throw std::invalid_argument("usage: prepare_cases FILE ARCH");
  for (std::string words; std::getline(cases, words);) {
    const std::string this_arch = harness::text("sm_", arguments[2], ": ");
    if (words.starts_with(this_arch)) words.erase(0, this_arch.size());
    if (words.empty() || words[0] == '#' || words.starts_with("sm_")) continue;
    std::cerr << "case " << words << '\n';
    prepare(harness::parse_case(words));
  }
  return 0;
} catch (const harness::CallFailed& error) {
  constexpr int kSkipped = 77;
  std::cerr << error.what() << '\n';
  return error.status == HEEDFUL_MISSING_LIBRARY ? kSkipped : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
