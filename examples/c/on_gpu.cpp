// Causal bf16 attention on a GPU, with the caller's stream and workspace.
#include <cuda_runtime_api.h>
#include <heedful/heedful.hpp>

#include <cstring>
#include <iostream>
#include <memory>
#include <vector>

namespace {

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

std::shared_ptr<void> gpu_memory(size_t bytes) {
  void* data = nullptr;
  check(cudaMalloc(&data, bytes));
  return {data, cudaFree};
}

}  // namespace

int main() try {
  int devices = 0;
  if (cudaGetDeviceCount(&devices) != cudaSuccess || devices == 0) {
    std::cout << "no GPU\n";
    return 0;
  }
  constexpr int64_t kTokens = 1024;
  constexpr int64_t kHeads = 8;
  constexpr int64_t kHeadSize = 128;
  constexpr uint16_t kTwo = 0x4000;  // a bf16 number is the upper half of a float
  std::vector<uint16_t> host(kTokens * kHeads * kHeadSize, kTwo);
  const size_t bytes = host.size() * sizeof host[0];

  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  const auto input = gpu_memory(bytes);
  const auto output = gpu_memory(bytes);
  check(cudaMemcpyAsync(input.get(), host.data(), bytes, cudaMemcpyHostToDevice, stream));
  const auto view = [&](const std::shared_ptr<void>& memory) {
    return heedful::Tensor(memory.get(), HEEDFUL_BFLOAT16, {1, kTokens, kHeads, kHeadSize},
                           heedful::Device::cuda(0));
  };
  const heedful::Tensor x = view(input);
  heedful::Results results = {view(output)};
  heedful::Options options;
  options.causal = true;

  // Preparing compiles the kernel, so that the run only queues work.
  heedful::Context context;
  context.stream = stream;
  context.action = HEEDFUL_PREPARE;
  context.workspace_bytes = heedful::attention(x, x, x, results, options, context);
  const auto workspace = gpu_memory(context.workspace_bytes);
  context.workspace = workspace.get();
  context.action = HEEDFUL_RUN;
  heedful::attention(x, x, x, results, options, context);

  check(cudaMemcpyAsync(host.data(), output.get(), bytes, cudaMemcpyDeviceToHost, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaStreamDestroy(stream));
  const uint32_t bits = uint32_t{host.back()} << 16;
  float last = 0;
  std::memcpy(&last, &bits, sizeof last);
  std::cout << heedful_backend_name(results.backend) << ": " << last << "\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
