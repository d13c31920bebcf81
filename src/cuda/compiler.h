// NVRTC.
#pragma once

#include <string>
#include <vector>

#include "cuda/binary.h"
#include "cuda/driver_api.h"
#include "cuda/program.h"
#include "cuda/shared_library.h"

namespace heedful::cuda {

class Compiler {
 public:
  // No newer in its major version than the driver, whose version is 12080 for 12.8, or 0 if there is none.
  static Loaded<Compiler> load(int driver_version);

  std::string name() const;
  const std::string& path() const { return path_; }

  // The newest architecture that it knows and whose code runs on `arch`, or 0.
  int target_for(int arch) const;

  // Changes with everything that the binary depends on.
  std::string key(const Program& program, int arch) const;

  // Any number of threads may compile at once.
  Binary compile(const Program& program, int arch) const;

 private:
  void open(int driver_version);
  std::vector<std::string> options(int arch) const;
  void check(api::Result result, const std::string& doing) const;

  api::Nvrtc nvrtc_;
  std::string path_;
  int major_ = 0;
  int minor_ = 0;
  int64_t file_bytes_ = 0;  // tells patch releases apart, which the version does not
  std::vector<int> archs_;
  std::vector<std::string> extra_options_;
};

}  // namespace heedful::cuda
