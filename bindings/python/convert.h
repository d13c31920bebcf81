// Python values to the structs of the C ABI. python/heedful/_native.pyi says what they look like.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <array>
#include <initializer_list>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "../fields.h"
#include "exchange.h"
#include "fingerprint.h"
#include "heedful/heedful.h"
#include "released_gil.h"

namespace heedful::python {

inline void check(heedful_status status) {
  if (status == HEEDFUL_OK) return;
  if (status == HEEDFUL_STOPPED) throw nb::python_error();  // what the signal's handler raised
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

  [[nodiscard]] bool has_next() const { return position_ < PyTuple_Size(tuple_.ptr()); }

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

// The fields that Python gives, in the order of heedful._table.Arrays and Settings.
struct Places {
  std::vector<heedful_field> arrays, settings;
};

inline const Places& places() {
  static const Places sorted = [] {
    Places result;
    for (const heedful_field& field : bindings::fields()) {
      if (field.kind == HEEDFUL_KIND_BACKENDS) continue;
      (field.kind == HEEDFUL_KIND_TENSOR ? result.arrays : result.settings).push_back(field);
    }
    std::ranges::stable_partition(result.arrays, &heedful_field::has_gradient);
    return result;
  }();
  return sorted;
}

// As the caller knows it.
inline const char* name_of(const heedful_field& field) {
  return *field.keyword != '\0' ? field.keyword : field.name;
}

// Python gives a step for each batch axis that there is, and then the head's.
inline void read_dropout_steps(nb::handle value, std::span<heedful_optional_int> result) {
  std::array<int64_t, 3> steps{};
  const size_t count = to_integers("dropout_steps", value, steps);
  for (size_t i = 0; i < count; ++i) result[result.size() - count + i] = {1, steps[i]};
}

inline void read_setting(const heedful_field& field, nb::handle value, heedful_problem& problem) {
  using bindings::member;
  switch (field.kind) {
    case HEEDFUL_KIND_INTEGER:
      member<heedful_optional_int>(problem, field) = {1, to_integer(name_of(field), value)};
      break;
    case HEEDFUL_KIND_REAL:
      member<heedful_optional_real>(problem, field) = {1, nb::cast<double>(value)};
      break;
    case HEEDFUL_KIND_RATE:
      member<double>(problem, field) = nb::cast<double>(value);
      break;
    case HEEDFUL_KIND_FLAG:
      member<int32_t>(problem, field) = nb::cast<bool>(value) ? 1 : 0;
      break;
    case HEEDFUL_KIND_OPTIONAL_FLAG:
      member<heedful_optional_int>(problem, field) = {1, nb::cast<bool>(value) ? 1 : 0};
      break;
    case HEEDFUL_KIND_ORIGIN:
      to_integers(field.name, value, problem.dropout_origin);
      break;
    case HEEDFUL_KIND_STEPS:
      read_dropout_steps(value, problem.dropout_steps);
      break;
    default:
      check(heedful_backend_from_name(nb::cast<const char*>(value), &problem.backend));
  }
}

// Sees (B, H, T, D) as (B, T, H, D), for far less than a framework's view costs.
inline void transpose(std::initializer_list<heedful_tensor*> tensors) {
  for (heedful_tensor* tensor : tensors) {
    if (tensor->rank < 3) continue;
    const int rows = tensor->rank - 3;
    std::swap(tensor->sizes[rows], tensor->sizes[rows + 1]);
    std::swap(tensor->strides[rows], tensor->strides[rows + 1]);
  }
}

// Owns the steps and the list of captured tensors that it points to.
class Problem : public heedful_problem {
 public:
  Problem(const nb::tuple& arrays, nb::handle settings, nb::handle describe, nb::handle option_places,
          bool transposed)
      : heedful_problem{}, transposed_(transposed) {
    struct_size = sizeof(heedful_problem);
    const Places& all = places();
    Items next_place(option_places);
    for (size_t i = 0; const nb::handle array : arrays) {
      const bool in_order = i < 3 || option_places.is_none();
      const heedful_field& field = all.arrays.at(in_order ? i : next_place.next_as<size_t>());
      ++i;
      if (array.is_none()) continue;
      const char* name = name_of(field);
      auto& tensor = bindings::member<heedful_tensor>(*this, field);
      tensor = describe.is_none() ? to_tensor(name, array)
                                  : to_tensor(name, call_python(describe, nb::str(name), array));
      fingerprint_.add(field.offset);
      fingerprint_.add(tensor);
    }
    for (Items items(settings); const heedful_field& field : all.settings) {
      const nb::handle value = items.next();
      if (value.is_none()) continue;
      read_setting(field, value, *this);
      if (field.offset != offsetof(heedful_problem, seed)) fingerprint_.add(field, *this);
    }
    fingerprint_.add(transposed ? 1 : 0);
    if (transposed) transpose({&q, &k, &v});
  }
  Problem(const Problem&) = delete;
  Problem& operator=(const Problem&) = delete;

  // Whether Python gave q, k and v as (B, H, T, D), as it will give out and the gradients.
  [[nodiscard]] bool transposed() const { return transposed_; }

  [[nodiscard]] Fingerprint fingerprint() const { return fingerprint_; }

  void set_functions(nb::handle score_fields, nb::handle mask_fields, nb::handle arrays,
                     nb::handle describe) {
    score_mod = read_steps(score_fields, score_steps_);
    mask_mod = read_steps(mask_fields, mask_steps_);
    constexpr const char* kName = "a captured tensor";
    std::vector<heedful_tensor> tensors;
    for (const nb::handle array : arrays) {
      tensors.push_back(describe.is_none() ? to_tensor(kName, array)
                                           : to_tensor(kName, call_python(describe, nb::str(kName), array)));
    }
    for (const heedful_tensor& tensor : tensors) fingerprint_.add(tensor);
    captured_ = std::move(tensors);
    captured = captured_.data();
    captured_count = std::ssize(captured_);
  }

 private:
  heedful_function read_steps(nb::handle fields, std::vector<heedful_step>& kept) {
    const nb::tuple tuple(fields);
    std::vector<heedful_step> steps((tuple.size() + 3) / 4);
    for (Items items(tuple); heedful_step& step : steps) {
      for (int64_t* field : {&step.operation, &step.a, &step.b, &step.c}) *field = items.next_as<int64_t>();
      fingerprint_.add(step.operation ^ std::rotl<uint64_t>(step.a, 8) ^ std::rotl<uint64_t>(step.b, 32));
    }
    kept = std::move(steps);
    return {kept.data(), std::ssize(kept)};
  }

  bool transposed_;
  Fingerprint fingerprint_;
  std::vector<heedful_step> score_steps_, mask_steps_;
  std::vector<heedful_tensor> captured_;
};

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
  const size_t count = nb::len(layouts);
  if (count == 2) {
    const heedful_tensor statistics = to_tensor("statistics", items.next());
    results.lse = unstacked(statistics, 0);
    results.lse_residual = unstacked(statistics, 1);
  } else {
    results.lse = to_tensor("lse", items.next());
    results.lse_residual = to_tensor("lse_residual", items.next());
    if (count > 3) results.max_logits = to_tensor("max_logits", items.next());
  }
  return results;
}

// Any layouts after d_sinks are those of d_captured, and are kept in `d_captured`.
inline heedful_gradients to_gradients(nb::handle layouts, std::vector<heedful_tensor>* d_captured = nullptr) {
  auto gradients = sized<heedful_gradients>();
  Items items(layouts);
  gradients.d_out = to_tensor("d_out", items.next());
  gradients.d_lse = to_tensor("d_lse", items.next());
  gradients.d_q = to_tensor("d_q", items.next());
  gradients.d_k = to_tensor("d_k", items.next());
  gradients.d_v = to_tensor("d_v", items.next());
  gradients.d_bias = to_tensor("d_bias", items.next());
  gradients.d_sinks = to_tensor("d_sinks", items.next());
  if (d_captured != nullptr && items.has_next()) {
    while (items.has_next()) d_captured->push_back(to_tensor("d_captured", items.next()));
    d_captured->resize(HEEDFUL_MAX_CAPTURED);
    gradients.d_captured = d_captured->data();
  }
  return gradients;
}

}  // namespace heedful::python
