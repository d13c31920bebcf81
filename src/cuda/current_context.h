#pragma once

namespace heedful::cuda {

// While it lives, the device's primary context is this thread's current one.
class CurrentContext {
 public:
  explicit CurrentContext(int device_index);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  bool pushed_ = false;
};

}  // namespace heedful::cuda
