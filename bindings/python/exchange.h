// Reads an array through DLPack's C exchange API, at a fifth of the cost of asking it in Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "heedful/heedful.h"

namespace heedful::python {

namespace nb = nanobind;

// The start of DLPackExchangeAPI, version 1.
struct ExchangeApi {
  uint32_t major_version;
  uint32_t minor_version;
  const void* earlier_version;
  const void* owning_conversions[3];  // NOLINT(modernize-avoid-c-arrays): a C struct
  int (*view)(void* array, nb::dlpack::dltensor* view);
};

inline const ExchangeApi& exchange_api(nb::handle type) {
  static const nb::handle attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const auto* api = static_cast<const ExchangeApi*>(
      PyCapsule_GetPointer(nb::getattr(type, attribute).ptr(), "dlpack_exchange_api"));
  if (api == nullptr) throw nb::python_error();
  if (api->major_version != 1 || api->view == nullptr) {
    throw std::runtime_error("this framework's version of DLPack is not supported; update heedful");
  }
  return *api;
}

inline heedful_dtype dtype_of(nb::dlpack::dtype dtype) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [&](Code code, int bits) {
    return static_cast<Code>(dtype.code) == code && dtype.bits == bits && dtype.lanes == 1;
  };
  if (is(Code::Bfloat, 16)) return HEEDFUL_BFLOAT16;
  if (is(Code::Float, 16)) return HEEDFUL_FLOAT16;
  if (is(Code::Float, 32)) return HEEDFUL_FLOAT32;
  if (is(Code::Float, 64)) return HEEDFUL_FLOAT64;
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
    throw std::invalid_argument(std::string(name) + " has " + attribute + " " +
                                text_of(nb::getattr(array, attribute)) + ", but " + rule);
  };
  nb::dlpack::dltensor view;
  if (exchange_api(array.type()).view(array.ptr(), &view) != 0) {
    const nb::python_error error;
    throw std::invalid_argument(std::string(name) + " on " + text_of(nb::getattr(array, "device")) +
                                " cannot be read: " + text_of(error.value()));
  }
  const bool on_gpu = view.device.device_type == nb::device::cuda::value;
  if (!on_gpu && view.device.device_type != nb::device::cpu::value) {
    refuse("device", "must be on the CPU or a CUDA device");
  }
  heedful_tensor tensor{};
  tensor.dtype = dtype_of(view.dtype);
  if (tensor.dtype == HEEDFUL_ABSENT)
    refuse("dtype", "must be bool, int32, int64 or a float of 16 to 64 bits");
  check_rank(name, view.ndim, HEEDFUL_MAX_RANK);
  tensor.data = view.data == nullptr ? nullptr : static_cast<char*>(view.data) + view.byte_offset;
  tensor.rank = view.ndim;
  tensor.device_type = on_gpu ? HEEDFUL_DEVICE_CUDA : HEEDFUL_DEVICE_CPU;
  tensor.device_index = on_gpu ? view.device.device_id : 0;
  std::copy_n(view.shape, view.ndim, tensor.sizes);
  std::copy_n(view.strides, view.ndim, tensor.strides);
  return tensor;
}

}  // namespace heedful::python
