// The GPUs of this process: the driver's, or in offline mode one that is only described.
#pragma once

#include <optional>
#include <string>

#include "cuda/compiler.h"
#include "cuda/launcher.h"

namespace heedful::cuda {

// HEEDFUL_OFFLINE_ARCH is set: kernels are compiled into the disk cache, and nothing can run.
bool offline();

// 0 without a driver.
int device_count();

// Why the device cannot be used, even by a back end that compiles nothing.
std::optional<std::string> missing_device(int device_index);

const std::string& device_name(int device_index);

// An NVRTC whose code the driver can run.
const Loaded<Compiler>& load_compiler();

}  // namespace heedful::cuda
