// libcudnn, loaded at first use.
#pragma once

#include <string>

#include "cuda/shared_library.h"

namespace heedful::cuda::cudnn {

struct Library {
  void* handle = nullptr;
  std::string path;
  int version = 0;  // 91002 for 9.10.2
};

const Loaded<Library>& load_library();

// One line for people.
std::string library_state();

}  // namespace heedful::cuda::cudnn
