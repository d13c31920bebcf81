// Grouped-query attention and its gradients on the CPU, from C++.
#include <heedful/heedful.hpp>

#include <iostream>
#include <vector>

int main() try {
  constexpr int64_t kBatch = 2;
  constexpr int64_t kTokens = 128;
  constexpr int64_t kHeads = 8;
  constexpr int64_t kKeyHeads = 2;
  constexpr int64_t kHeadSize = 64;

  // A tensor is a view, so the memory lives here.
  std::vector<std::vector<float>> memory;
  const auto tensor = [&](const std::vector<int64_t>& shape, float value = 0) {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    return heedful::Tensor(memory.emplace_back(count, value).data(), shape);
  };
  const std::vector<int64_t> q_shape = {kBatch, kTokens, kHeads, kHeadSize};
  const std::vector<int64_t> kv_shape = {kBatch, kTokens, kKeyHeads, kHeadSize};
  const heedful::Tensor q = tensor(q_shape, 0.1F);
  const heedful::Tensor k = tensor(kv_shape, 0.2F);
  const heedful::Tensor v = tensor(kv_shape, 3);

  heedful::Options options;
  options.softcap = 30;
  heedful::Results results = {tensor(q_shape), tensor({kBatch, kHeads, kTokens})};
  results.for_backward = true;
  heedful::attention(q, k, v, results, options);

  heedful::Gradients gradients;
  gradients.d_out = tensor(q_shape, 1);
  gradients.d_q = tensor(q_shape);
  gradients.d_k = tensor(kv_shape);
  gradients.d_v = tensor(kv_shape);
  heedful::attention_backward(q, k, v, results, gradients, options);

  // All weights are equal, so out is v, and each key head collects d_out from its four query heads.
  std::cout.precision(3);
  std::cout << "out " << *static_cast<float*>(results.out.data) << ", d_v "
            << *static_cast<float*>(gradients.d_v.data) << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
