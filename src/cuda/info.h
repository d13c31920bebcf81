#pragma once

#include <string>

namespace heedful::cuda {

// Lines for heedful_info: the driver, the GPUs, the libraries and the kernel cache.
std::string info();

}  // namespace heedful::cuda
