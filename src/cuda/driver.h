// The CUDA driver, loaded and started at first use.
#pragma once

#include <string>

#include "cuda/driver_api.h"
#include "cuda/shared_library.h"

namespace heedful::cuda {

struct Driver : api::Driver {
  std::string path;
  int cuda_version = 0;  // 12080 for 12.8
  int devices = 0;

  std::string describe(api::Result result) const;

  // Throws if `doing` failed.
  void check(api::Result result, const char* doing) const {
    if (result != 0) raise(result, doing);
  }
  [[noreturn]] void raise(api::Result result, const std::string& doing) const;
};

const Loaded<Driver>& load_driver();

// Throws if there is none.
const Driver& driver();

// While it lives, this thread may load code and create handles though a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  const Driver& driver_ = driver();
  int mode_ = api::kCaptureModeRelaxed;
};

}  // namespace heedful::cuda
