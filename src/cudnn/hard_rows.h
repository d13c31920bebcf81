// Launches the kernels of cuda/kernels/cudnn/, which hold cuDNN to the contract's edges.
#pragma once

#include <algorithm>

#include "cuda/kernels/cudnn/params.h"
#include "cuda/launcher.h"

namespace heedful::cuda::cudnn {

inline void write_indices(Launcher& launcher, const IndicesParams& params) {
  const Problem& p = params.problem;
  const int64_t entries = params.sequences * (p.page_table.given() ? p.keys.rows / p.page_size : 1);
  launcher.launch(KernelSpec("cuda/kernels/cudnn/indices.cuh", "cudnn::Indices"),
                  {.blocks = ceil_div<int64_t>(entries, kBlockThreads), .threads = kBlockThreads}, params);
}

// Gives each head enough warps to fill the GPU, but no more: with no hard row, they have little to do.
inline void launch_on_heads(Launcher& launcher, const KernelSpec& spec, HardRowsParams params,
                            bool dependent_launch) {
  const Problem& p = params.problem;
  const int64_t heads = p.inner_batch * p.heads;
  constexpr int64_t kWarps = kBlockThreads / 32;
  const int64_t enough = std::max<int64_t>(3 * kWarps * launcher.device().multiprocessors / heads, 1);
  params.slices = static_cast<int32_t>(std::min<int64_t>(enough, ceil_div(p.queries.rows, kWarpRows)));
  const int64_t blocks = ceil_div(heads * params.slices, kWarps);
  launcher.launch(spec, {.blocks = blocks, .threads = kBlockThreads, .dependent_launch = dependent_launch},
                  params);
}

inline void finish_forward(Launcher& launcher, const HardRowsParams& params) {
  launch_on_heads(launcher, KernelSpec("cuda/kernels/cudnn/finish.cuh", "cudnn::Finish"), params, true);
}

inline void hide_hard_rows(Launcher& launcher, const HardRowsParams& params) {
  launcher.zero(params.found, 2 * sizeof(*params.found));
  launch_on_heads(launcher, KernelSpec("cuda/kernels/cudnn/hard_gradients.cuh", "cudnn::HideHardRows"),
                  params, false);
}

inline void add_hard_gradients(Launcher& launcher, const HardRowsParams& params) {
  launch_on_heads(launcher, KernelSpec("cuda/kernels/cudnn/hard_gradients.cuh", "cudnn::AddHardGradients"),
                  params, true);
}

}  // namespace heedful::cuda::cudnn
