// Python values to the structs of the C ABI. python/heedful/_native.pyi says what they look like.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "exchange.h"
#include "heedful/heedful.h"

namespace heedful::python {

inline void check(heedful_status status) {
  if (status == HEEDFUL_OK) return;
  PyObject* type = PyExc_RuntimeError;
  if (status == HEEDFUL_INVALID_ARGUMENT || status == HEEDFUL_UNSUPPORTED) type = PyExc_ValueError;
  if (status == HEEDFUL_OUT_OF_MEMORY) type = PyExc_MemoryError;
  PyErr_SetString(type, heedful_last_error());
  throw nb::python_error();
}

template <class Struct>
Struct sized() {
  Struct result{};
  result.struct_size = sizeof(Struct);
  return result;
}

// Reads the items of a tuple in order.
class Items {
 public:
  explicit Items(nb::handle tuple) : tuple_(tuple) {}

  nb::handle next() {
    PyObject* item = PyTuple_GetItem(tuple_.ptr(), position_++);
    if (item == nullptr) throw nb::python_error();
    return item;
  }

  template <class T>
  T next_as() {
    return nb::cast<T>(next());
  }

 private:
  nb::handle tuple_;
  Py_ssize_t position_ = 0;
};

inline int64_t to_integer(const char* name, nb::handle value) {
  int64_t result = 0;
  if (nb::try_cast(value, result)) return result;
  throw std::invalid_argument(std::string(name) + " is " + nb::repr(value).c_str() +
                              ", but must be an integer of at most 64 bits");
}

// Returns how many there were.
inline size_t to_integers(const char* name, nb::handle values, std::span<int64_t> result) {
  const nb::tuple tuple(values);
  check_rank(name, tuple.size(), result.size());
  for (size_t i = 0; i < tuple.size(); ++i) result[i] = to_integer(name, tuple[i]);
  return tuple.size();
}

inline heedful_optional_int to_optional_int(const char* name, nb::handle value) {
  return value.is_none() ? heedful_optional_int{} : heedful_optional_int{1, to_integer(name, value)};
}

inline heedful_optional_real to_optional_real(nb::handle value) {
  return value.is_none() ? heedful_optional_real{} : heedful_optional_real{1, nb::cast<double>(value)};
}

inline void* to_address(nb::handle value) {
  return reinterpret_cast<void*>(nb::cast<uintptr_t>(value));  // NOLINT(performance-no-int-to-ptr)
}

inline heedful_tensor to_tensor(const char* name, nb::handle layout) {
  heedful_tensor tensor{};
  if (layout.is_none()) return tensor;
  if (!nb::isinstance<nb::tuple>(layout)) return exchanged_tensor(name, layout);
  Items items(layout);
  tensor.data = to_address(items.next());
  tensor.dtype = items.next_as<heedful_dtype>();
  tensor.rank = static_cast<int32_t>(to_integers(name, items.next(), tensor.sizes));
  to_integers(name, items.next(), tensor.strides);
  const auto device = items.next_as<int32_t>();
  tensor.device_type = device < 0 ? HEEDFUL_DEVICE_CPU : HEEDFUL_DEVICE_CUDA;
  tensor.device_index = std::max(device, 0);
  return tensor;
}

inline std::vector<heedful_tensor> to_tensors(const char* name, nb::handle layouts) {
  std::vector<heedful_tensor> tensors;
  for (const nb::handle layout : layouts) tensors.push_back(to_tensor(name, layout));
  return tensors;
}

struct ArrayField {
  const char* name;
  heedful_tensor heedful_problem::* member;
};

// In the order of heedful._options.Arrays.
constexpr std::array<ArrayField, 18> kArrayFields{{
    {"q", &heedful_problem::q},
    {"k", &heedful_problem::k},
    {"v", &heedful_problem::v},
    {"bias", &heedful_problem::bias},
    {"sinks", &heedful_problem::sinks},
    {"mask", &heedful_problem::mask},
    {"alibi", &heedful_problem::alibi},
    {"diagonal", &heedful_problem::diagonals},
    {"q_lengths", &heedful_problem::q_lengths},
    {"kv_lengths", &heedful_problem::kv_lengths},
    {"kv_starts", &heedful_problem::kv_starts},
    {"q_segments", &heedful_problem::q_segments},
    {"kv_segments", &heedful_problem::kv_segments},
    {"q_offsets", &heedful_problem::q_offsets},
    {"kv_offsets", &heedful_problem::kv_offsets},
    {"page_table", &heedful_problem::page_table},
    {"seed", &heedful_problem::seeds},
    {"dropout_origins", &heedful_problem::dropout_origins},
}};

// Python gives a step for each batch axis that there is, and then the head's.
inline void read_dropout_steps(nb::handle value, std::span<heedful_optional_int> result) {
  if (value.is_none()) return;
  std::array<int64_t, 3> steps{};
  const size_t count = to_integers("dropout_steps", value, steps);
  for (size_t i = 0; i < count; ++i) result[result.size() - count + i] = {1, steps[i]};
}

// In the order of heedful._options.Settings.
inline void read_settings(Items settings, heedful_problem& problem) {
  problem.scale = to_optional_real(settings.next());
  problem.softcap = to_optional_real(settings.next());
  problem.causal = static_cast<int32_t>(settings.next_as<bool>());
  problem.window_left = to_optional_int("window", settings.next());
  problem.window_right = to_optional_int("window", settings.next());
  problem.diagonal = to_optional_int("diagonal", settings.next());
  problem.mask_block_rows = to_optional_int("mask_block", settings.next());
  problem.mask_block_keys = to_optional_int("mask_block", settings.next());
  problem.max_q_len = to_optional_int("max_q_len", settings.next());
  problem.max_kv_len = to_optional_int("max_kv_len", settings.next());
  problem.dropout = settings.next_as<double>();
  problem.seed = to_optional_int("seed", settings.next());
  if (const nb::handle origin = settings.next(); !origin.is_none()) {
    to_integers("dropout_origin", origin, problem.dropout_origin);
  }
  read_dropout_steps(settings.next(), problem.dropout_steps);
  problem.deterministic = static_cast<int32_t>(settings.next().is(Py_True));
  problem.allow_tf32 = static_cast<int32_t>(settings.next().is(Py_True));
  if (const nb::handle backend = settings.next(); !backend.is_none()) {
    check(heedful_backend_from_name(nb::cast<const char*>(backend), &problem.backend));
  }
}

inline heedful_problem to_problem(nb::handle arrays, nb::handle settings, nb::handle describe) {
  auto problem = sized<heedful_problem>();
  Items items(arrays);
  for (const ArrayField& field : kArrayFields) {
    const nb::handle array = items.next();
    if (array.is_none()) continue;
    problem.*field.member = describe.is_none() ? to_tensor(field.name, array)
                                               : to_tensor(field.name, describe(field.name, array));
  }
  read_settings(Items(settings), problem);
  return problem;
}

// One of the two tensors that are stacked on the first axis.
inline heedful_tensor unstacked(const heedful_tensor& stack, int64_t index) {
  const bool is_pair = stack.rank > 0 && stack.sizes[0] == 2;
  if (!is_pair || (stack.dtype != HEEDFUL_FLOAT32 && stack.dtype != HEEDFUL_FLOAT64)) {
    throw std::invalid_argument("the statistics must be two stacked arrays of float32 or float64");
  }
  const int64_t offset = index * stack.strides[0] * (stack.dtype == HEEDFUL_FLOAT64 ? 8 : 4);
  heedful_tensor part = stack;
  part.data = stack.data == nullptr ? nullptr : static_cast<char*>(stack.data) + offset;
  part.rank = stack.rank - 1;
  std::copy_n(stack.sizes + 1, part.rank, part.sizes);
  std::copy_n(stack.strides + 1, part.rank, part.strides);
  return part;
}

inline heedful_results to_results(nb::handle layouts) {
  auto results = sized<heedful_results>();
  Items items(layouts);
  results.out = to_tensor("out", items.next());
  if (nb::len(layouts) == 2) {
    const heedful_tensor statistics = to_tensor("statistics", items.next());
    results.lse = unstacked(statistics, 0);
    results.lse_residual = unstacked(statistics, 1);
  } else {
    results.lse = to_tensor("lse", items.next());
    results.lse_residual = to_tensor("lse_residual", items.next());
  }
  return results;
}

inline heedful_gradients to_gradients(nb::handle layouts) {
  auto gradients = sized<heedful_gradients>();
  Items items(layouts);
  gradients.d_out = to_tensor("d_out", items.next());
  gradients.d_lse = to_tensor("d_lse", items.next());
  gradients.d_q = to_tensor("d_q", items.next());
  gradients.d_k = to_tensor("d_k", items.next());
  gradients.d_v = to_tensor("d_v", items.next());
  gradients.d_bias = to_tensor("d_bias", items.next());
  gradients.d_sinks = to_tensor("d_sinks", items.next());
  return gradients;
}

}  // namespace heedful::python
