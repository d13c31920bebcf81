// Lets a short kernel run while the one before it in the stream still does.
#pragma once

#include "cuda/kernels/ptx/common.cuh"

namespace heedful::cuda {

// Runs a block's work. With `is_apart` it shares no memory with the kernel before but what both only read.
template <class Work>
HEEDFUL_DEVICE void beside_previous_kernel_if(bool is_apart, Work work) {
  if (is_apart) {
    run_beside_previous_kernel();
  } else {
    wait_for_previous_kernel();
  }
  let_next_kernel_start();
  work();
  // It must not end before that kernel: the next waits only for this one.
  if (is_apart && block_index() == block_count() - 1) wait_for_previous_kernel();
}

}  // namespace heedful::cuda
