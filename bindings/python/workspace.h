// A call's workspace, from the framework's allocator.
#pragma once

#include <nanobind/nanobind.h>

#include <array>

#include "convert.h"
#include "exchange.h"
#include "fingerprint.h"
#include "released_gil.h"

namespace heedful::python {

// A model repeats its calls, and one whose workspace is known is planned once, not twice. An entry that is
// wrong costs only time and memory. The GIL guards them.
class KnownSizes {
 public:
  // 0 if it is not known.
  [[nodiscard]] size_t of(Fingerprint call) const {
    const Entry& entry = entries_.at(place_of(call));
    return entry.call == call.value() ? entry.bytes : 0;
  }

  void remember(Fingerprint call, size_t bytes) {
    if (bytes > 0 || of(call) > 0) entries_.at(place_of(call)) = {call.value(), bytes};
  }

 private:
  static constexpr int kBits = 6;

  struct Entry {
    uint64_t call = 0;
    size_t bytes = 0;
  };

  static size_t place_of(Fingerprint call) { return call.value() >> (64 - kBits); }

  std::array<Entry, 1 << kBits> entries_{};
};

// Owns what it gives.
class Workspace {
 public:
  // `device` may be null. allocate(bytes, like) is Python's, and gives an address and its owner.
  Workspace(const ExchangedDevice* device, nb::handle allocate, nb::handle like)
      : device_(device), allocate_(allocate), like_(like), thread_(PyThreadState_Get()) {}

  // Null if there is no such memory, which the call may well do without.
  void* guess(size_t bytes) { return from_device(bytes, guessed_); }

  // The context's allocate, so the GIL is not held. After a null, Python's error is set.
  static void* allocate(void* workspace, size_t bytes) {
    auto& self = *static_cast<Workspace*>(workspace);
    if (void* memory = self.from_device(bytes, self.allocated_)) return memory;
    // DLPack reports a failure as text. Asked again in Python, the framework raises its own kind of error.
    take_gil(self.thread_);
    void* memory = self.from_python(bytes);
    PyEval_SaveThread();
    return memory;
  }

 private:
  void* from_device(size_t bytes, Memory& owner) const {
    if (device_ != nullptr) owner = device_->allocate(bytes);
    return owner ? address_of(owner->view) : nullptr;
  }

  void* from_python(size_t bytes) noexcept {
    try {
      owner_ = call_python(allocate_, nb::int_(bytes), like_);
      return to_address(Items(owner_).next());
    } catch (nb::python_error& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_TypeError, error.what());
    }
    return nullptr;
  }

  const ExchangedDevice* device_;
  nb::handle allocate_, like_;
  PyThreadState* thread_;
  Memory guessed_, allocated_;
  nb::object owner_;
};

}  // namespace heedful::python
