// A framework's arrays, streams and memory through DLPack's C exchange API, which costs far less than Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "heedful/heedful.h"

namespace heedful::python {

namespace nb = nanobind;

// An array whose memory, device or dtype the library cannot use, such as one of PyTorch's meta tensors.
struct Unreadable : std::invalid_argument {
  using std::invalid_argument::invalid_argument;
};

// DLManagedTensorVersioned.
struct ManagedTensor {
  uint32_t major_version;
  uint32_t minor_version;
  void* manager;
  void (*release)(ManagedTensor* self);
  uint64_t flags;
  nb::dlpack::dltensor view;
};

// DLPackExchangeAPI, version 1.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* earlier_version;
  int (*allocate)(nb::dlpack::dltensor* prototype, ManagedTensor** result, void* error_state,
                  void (*set_error)(void* error_state, const char* kind, const char* message));
  const void* owning_conversions[2];  // NOLINT(modernize-avoid-c-arrays): a C struct
  int (*view)(void* array, nb::dlpack::dltensor* view);
  int (*current_stream)(int32_t device_type, int32_t device_index, void** stream);
};

inline const ExchangeApi& exchange_api(nb::handle type) {
  // The GIL guards these. The reference keeps the type, and with it the API, alive.
  static nb::handle last_type;
  static const ExchangeApi* last_api = nullptr;
  if (type.is(last_type)) return *last_api;

  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const auto* api = static_cast<const ExchangeApi*>(
      PyCapsule_GetPointer(nb::getattr(type, attribute).ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  if (api->major_version != 1 || api->view == nullptr) {
    throw std::runtime_error("this framework's version of DLPack is not supported; update heedful");
  }
  last_api = api;
  std::exchange(last_type, type.inc_ref()).dec_ref();
  return *api;
}

inline void* address_of(const nb::dlpack::dltensor& view) {
  return view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset;
}

struct Release {
  void operator()(ManagedTensor* tensor) const {
    if (tensor->release != nullptr) tensor->release(tensor);
  }
};
using Memory = std::unique_ptr<ManagedTensor, Release>;

// The framework's stream and allocator on an array's device.
class ExchangedDevice {
 public:
  explicit ExchangedDevice(nb::handle array) : api_(exchange_api(array.type())) {
    nb::dlpack::dltensor view;
    if (api_.view(array.ptr(), &view) != 0) throw nb::python_error();
    device_ = view.device;
  }

  [[nodiscard]] void* stream() const {
    void* stream = nullptr;
    if (device_.device_type == nb::device::cuda::value &&
        api_.current_stream(device_.device_type, device_.device_id, &stream) != 0) {
      throw nb::python_error();
    }
    return stream;
  }

  // Null if the framework fails. It needs no GIL.
  [[nodiscard]] Memory allocate(size_t bytes) const {
    auto size = static_cast<int64_t>(bytes);
    nb::dlpack::dltensor prototype{
        .device = device_, .ndim = 1, .dtype = nb::dtype<uint8_t>(), .shape = &size};
    ManagedTensor* tensor = nullptr;
    const auto ignore = [](void* /*state*/, const char* /*kind*/, const char* /*message*/) {};
    return Memory(api_.allocate(&prototype, &tensor, nullptr, ignore) == 0 ? tensor : nullptr);
  }

 private:
  const ExchangeApi& api_;
  nb::dlpack::device device_;
};

inline heedful_dtype dtype_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return static_cast<Code>(dtype.code) == code && dtype.bits == bits && dtype.lanes == 1;
  };
  if (is(Code::Bfloat, 16)) return HEEDFUL_BFLOAT16;
  if (is(Code::Float, 16)) return HEEDFUL_FLOAT16;
  if (is(Code::Float, 32)) return HEEDFUL_FLOAT32;
  if (is(Code::Float, 64)) return HEEDFUL_FLOAT64;
  // Older releases of nanobind have no names for these two codes.
  if (is(Code{10}, 8)) return HEEDFUL_FLOAT8_E4M3FN;
  if (is(Code{12}, 8)) return HEEDFUL_FLOAT8_E5M2;
  if (is(Code::Int, 32)) return HEEDFUL_INT32;
  if (is(Code::Int, 64)) return HEEDFUL_INT64;
  return is(Code::Bool, 8) ? HEEDFUL_BOOL : HEEDFUL_ABSENT;
}

inline void check_rank(const char* name, size_t rank, size_t most) {
  if (rank <= most) return;
  throw std::invalid_argument(std::string(name) + " has " + std::to_string(rank) +
                              " axes, but must have at most " + std::to_string(most));
}

inline std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

inline heedful_tensor exchanged_tensor(const char* name, nb::handle array) {
  const auto refuse = [&](const char* attribute, const char* rule) {
    throw Unreadable(std::string(name) + " has " + attribute + " " + text_of(nb::getattr(array, attribute)) +
                     ", but " + rule);
  };
  nb::dlpack::dltensor view;
  if (exchange_api(array.type()).view(array.ptr(), &view) != 0) {
    const nb::python_error error;
    const std::string reason = text_of(error.value());  // a stack trace may follow its first line
    throw Unreadable(std::string(name) + " on " + text_of(nb::getattr(array, "device")) +
                     " cannot be read: " + reason.substr(0, reason.find('\n')));
  }
  const bool on_gpu = view.device.device_type == nb::device::cuda::value;
  if (!on_gpu && view.device.device_type != nb::device::cpu::value) {
    refuse("device", "must be on the CPU or a CUDA device");
  }
  heedful_tensor tensor{};
  tensor.dtype = dtype_of(view.dtype);
  if (tensor.dtype == HEEDFUL_ABSENT)
    refuse("dtype", "must be bool, int32, int64, float8_e4m3fn, float8_e5m2 or a float of 16 to 64 bits");
  check_rank(name, view.ndim, HEEDFUL_MAX_RANK);
  tensor.data = address_of(view);
  tensor.rank = view.ndim;
  tensor.device_type = on_gpu ? HEEDFUL_DEVICE_CUDA : HEEDFUL_DEVICE_CPU;
  tensor.device_index = on_gpu ? view.device.device_id : 0;
  std::copy_n(view.shape, view.ndim, tensor.sizes);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return tensor;
}

}  // namespace heedful::python
