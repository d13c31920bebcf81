// heedful for C++17 and later: a header-only face over heedful.h, which explains each field.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>
#include <vector>

#include "heedful/expression.hpp"
#include "heedful/heedful.h"
#include "heedful/options.h"

namespace heedful {
// Its number changes with the structs, so that code built with two versions of this header can be linked.
inline namespace v2 {

// A failure that is not the arguments' fault. Those throw std::invalid_argument.
class Error : public std::runtime_error {
 public:
  Error(heedful_status status, const char* message) : std::runtime_error(message), status_(status) {}
  heedful_status status() const { return status_; }

 private:
  heedful_status status_;
};

struct Device {
  heedful_device_type type = HEEDFUL_DEVICE_CPU;
  int32_t index = 0;

  static Device cuda(int32_t index = 0) { return {HEEDFUL_DEVICE_CUDA, index}; }
};

// A view of the caller's memory; absent by default. Without strides it is compact, the last axis fastest.
class Tensor : public heedful_tensor {
 public:
  Tensor() : heedful_tensor{} {}

  Tensor(const void* address, heedful_dtype element, const std::vector<int64_t>& shape, Device device = {},
         const std::vector<int64_t>& steps = {})
      : heedful_tensor{} {
    if (shape.size() > HEEDFUL_MAX_RANK || (!steps.empty() && steps.size() != shape.size())) {
      throw std::invalid_argument("a tensor has " + std::to_string(shape.size()) + " sizes and " +
                                  std::to_string(steps.size()) +
                                  " strides, but must have at most 5 sizes, and as many strides or none");
    }
    data = const_cast<void*>(address);  // NOLINT(*-const-cast): the C ABI has one type for inputs and results
    dtype = element;
    rank = static_cast<int32_t>(shape.size());
    device_type = device.type;
    device_index = device.index;
    uint64_t compact = 1;  // may wrap; the library refuses such sizes
    for (size_t i = shape.size(); i-- > 0; compact *= static_cast<uint64_t>(shape[i])) {
      sizes[i] = shape[i];
      strides[i] = steps.empty() ? static_cast<int64_t>(compact) : steps[i];
    }
  }

  // For float, double, bool, int32_t and int64_t. The 16-bit types name their dtype.
  template <class T>
  Tensor(const T* address, const std::vector<int64_t>& shape, Device device = {},
         const std::vector<int64_t>& steps = {})
      : Tensor(address, dtype_of<T>(), shape, device, steps) {}

 private:
  template <class T>
  static constexpr heedful_dtype dtype_of() {
    if constexpr (std::is_same_v<T, float>) {
      return HEEDFUL_FLOAT32;
    } else if constexpr (std::is_same_v<T, double>) {
      return HEEDFUL_FLOAT64;
    } else if constexpr (std::is_same_v<T, bool>) {
      return HEEDFUL_BOOL;
    } else {
      static_assert(std::is_same_v<T, int32_t> || std::is_same_v<T, int64_t>, "name this type's dtype");
      return sizeof(T) == sizeof(int32_t) ? HEEDFUL_INT32 : HEEDFUL_INT64;
    }
  }
};

struct Window {
  std::optional<int64_t> left{}, right{};
};

struct Block {
  std::optional<int64_t> rows{}, keys{};
};
using MaskBlock = Block;

// The type of an option of each kind, by the kind's number.
template <heedful_kind kKind>
using Value = std::tuple_element_t<
    kKind, std::tuple<Tensor, std::optional<int64_t>, std::optional<double>, double, bool,
                      std::optional<bool>, int64_t[4], std::optional<int64_t>[3], heedful_backend, uint32_t>>;

// A member for each row of the table in options.h, in its order, and then the functions:
// {.scale = 0.125, .causal = true}.
struct Options {
#define HEEDFUL_TENSOR(name, keyword, axes, gradient) Tensor name{};
#define HEEDFUL_NUMBER(name, keyword, kind) Value<HEEDFUL_KIND_##kind> name{};
#define HEEDFUL_PAIR(name, first, second, Type) Type name{};
  HEEDFUL_OPTIONS(HEEDFUL_TENSOR, HEEDFUL_NUMBER, HEEDFUL_PAIR)
#undef HEEDFUL_TENSOR
#undef HEEDFUL_NUMBER
#undef HEEDFUL_PAIR
  Expression score_mod{}, mask_mod{};
  std::vector<heedful_tensor> captured{};  // Expression::captured(n) is the nth
};

struct Results {
  Tensor out{}, lse{}, lse_residual{};
  bool for_backward = false;
  heedful_backend backend = HEEDFUL_BACKEND_AUTO;  // set by attention()
  Tensor max_logits{};
};

struct Gradients {
  Tensor d_out{}, d_lse{}, d_q{}, d_k{}, d_v{}, d_bias{}, d_sinks{};
  std::vector<heedful_tensor> d_captured{};  // none, or one for each captured tensor, which may be absent
};

// One part of a merge. d_out and d_lse are results of merge_backward().
struct Part {
  Tensor out{}, lse{}, d_out{}, d_lse{};
};

// On the CPU, a call that is given no workspace allocates its own.
struct Context {
  heedful_action action = HEEDFUL_RUN;
  void* workspace = nullptr;
  size_t workspace_bytes = 0;
  void* stream = nullptr;
  int32_t threads = 0;
  heedful_parallel_for parallel_for = nullptr;
  void* executor = nullptr;
  int32_t (*should_stop)(void* stop_state) = nullptr;
  void* stop_state = nullptr;
};

struct Explanation {
  heedful_backend backend = HEEDFUL_BACKEND_AUTO;  // AUTO if none can serve
  std::string declined;                            // a line "name: reason" for each other one
};

namespace detail {

inline void check(heedful_status status) {
  if (status == HEEDFUL_INVALID_ARGUMENT || status == HEEDFUL_UNSUPPORTED) {
    throw std::invalid_argument(heedful_last_error());
  }
  if (status != HEEDFUL_OK) throw Error(status, heedful_last_error());
}

template <class Field, class Given>
void store(Field& field, const Given& value) {
  if constexpr (std::is_array_v<Field>) {
    for (size_t i = 0; i < std::extent_v<Field>; ++i) store(field[i], value[i]);
  } else if constexpr (std::is_assignable_v<Field&, Given>) {
    field = value;
  } else if (value) {
    field = {1, *value};
  }
}

inline heedful_function to_c(const Expression& function) {
  return {function.steps().data(), static_cast<int64_t>(function.steps().size())};
}

// The C structs point into their arguments.
inline heedful_problem to_c(const Tensor& q, const Tensor& k, const Tensor& v, const Options& options) {
  heedful_problem p{};
  p.struct_size = sizeof p;
  p.q = q;
  p.k = k;
  p.v = v;
#define HEEDFUL_STORE(name, ...) store(p.name, options.name);
#define HEEDFUL_STORE_PAIR(name, first, second, Type) \
  store(p.name##_##first, options.name.first);        \
  store(p.name##_##second, options.name.second);
  HEEDFUL_OPTIONS(HEEDFUL_STORE, HEEDFUL_STORE, HEEDFUL_STORE_PAIR)
#undef HEEDFUL_STORE
#undef HEEDFUL_STORE_PAIR
  p.score_mod = to_c(options.score_mod);
  p.mask_mod = to_c(options.mask_mod);
  p.captured = options.captured.data();
  p.captured_count = static_cast<int64_t>(options.captured.size());
  return p;
}

inline heedful_results to_c(const Results& r) {
  return {sizeof(heedful_results), r.out,       r.lse, r.lse_residual, r.backend,
          r.for_backward ? 1 : 0,  r.max_logits};
}

inline heedful_gradients to_c(const Gradients& g, size_t captured = 0) {
  if (!g.d_captured.empty() && g.d_captured.size() != captured) {
    throw std::invalid_argument("d_captured has " + std::to_string(g.d_captured.size()) + " tensors, but " +
                                std::to_string(captured) + " are captured");
  }
  return {sizeof(heedful_gradients),
          g.d_out,
          g.d_lse,
          g.d_q,
          g.d_k,
          g.d_v,
          g.d_bias,
          g.d_sinks,
          g.d_captured.empty() ? nullptr : g.d_captured.data()};
}

// Calls `function` with the arguments and then the context.
template <class Function, class... Arguments>
size_t call(const Context& given, const Tensor& any, Function function, Arguments... arguments) {
  heedful_context context = {sizeof context,
                             given.action,
                             given.threads,
                             given.workspace,
                             given.workspace_bytes,
                             given.stream,
                             given.parallel_for,
                             given.executor,
                             given.should_stop,
                             given.stop_state,
                             nullptr,
                             nullptr};
  std::unique_ptr<char[]> own;  // NOLINT(*-avoid-c-arrays): a vector would clear it
  if (given.action == HEEDFUL_RUN && given.workspace == nullptr && any.device_type == HEEDFUL_DEVICE_CPU) {
    context.action = HEEDFUL_MEASURE;
    check(function(arguments..., &context));
    own.reset(new char[context.workspace_bytes]);
    context.workspace = own.get();
    context.action = HEEDFUL_RUN;
  }
  check(function(arguments..., &context));
  return context.workspace_bytes;
}

template <class Function, class Argument>
size_t call_with_parts(const Context& context, const std::vector<Part>& parts, Function function,
                       const Argument& argument) {
  std::vector<heedful_tensor> outs, lses, d_outs, d_lses;  // NOLINT(readability-isolate-declaration)
  for (const Part& part : parts) {
    outs.push_back(part.out);
    lses.push_back(part.lse);
    d_outs.push_back(part.d_out);
    d_lses.push_back(part.d_lse);
  }
  const heedful_parts all = {
      sizeof all, static_cast<int64_t>(parts.size()), outs.data(), lses.data(), d_outs.data(), d_lses.data()};
  return call(context, parts.empty() ? Tensor() : parts[0].out, function, &all, &argument);
}

}  // namespace detail

// With HEEDFUL_MEASURE or HEEDFUL_PREPARE, each of the next six returns the bytes of workspace that it needs.

inline size_t attention(const Tensor& q, const Tensor& k, const Tensor& v, Results& results,
                        const Options& options = {}, const Context& context = {}) {
  const heedful_problem problem = detail::to_c(q, k, v, options);
  heedful_results written = detail::to_c(results);
  const size_t bytes = detail::call(context, q, heedful_forward, &problem, &written);
  results.backend = written.backend;
  return bytes;
}

inline size_t attention_backward(const Tensor& q, const Tensor& k, const Tensor& v, const Results& results,
                                 const Gradients& gradients, const Options& options = {},
                                 const Context& context = {}) {
  const heedful_problem problem = detail::to_c(q, k, v, options);
  const heedful_results saved = detail::to_c(results);
  const heedful_gradients wanted = detail::to_c(gradients, options.captured.size());
  return detail::call(context, q, heedful_backward, &problem, &saved, &wanted);
}

inline size_t scores(const Tensor& q, const Tensor& k, const Tensor& weights, const Options& options = {},
                     const Context& context = {}) {
  const heedful_problem problem = detail::to_c(q, k, {}, options);
  return detail::call(context, q, heedful_scores, &problem, &weights);
}

inline size_t scores_backward(const Tensor& q, const Tensor& k, const Gradients& gradients,
                              const Options& options = {}, const Context& context = {}) {
  const heedful_problem problem = detail::to_c(q, k, {}, options);
  const heedful_gradients wanted = detail::to_c(gradients, options.captured.size());
  return detail::call(context, q, heedful_scores_backward, &problem, &wanted);
}

inline size_t merge(const std::vector<Part>& parts, const Results& merged, const Context& context = {}) {
  return detail::call_with_parts(context, parts, heedful_merge, detail::to_c(merged));
}

inline size_t merge_backward(const std::vector<Part>& parts, const Gradients& gradients,
                             const Context& context = {}) {
  return detail::call_with_parts(context, parts, heedful_merge_backward, detail::to_c(gradients));
}

inline Explanation explain(const Tensor& q, const Tensor& k, const Tensor& v, const Options& options = {},
                           const Results& results = {}) {
  const heedful_problem problem = detail::to_c(q, k, v, options);
  const heedful_results wanted = detail::to_c(results);
  heedful_backend backend = HEEDFUL_BACKEND_AUTO;
  const char* text = nullptr;
  detail::check(heedful_explain(&problem, &wanted, nullptr, &backend, &text));
  return {backend, text};
}

inline std::string info() {
  const char* text = nullptr;
  detail::check(heedful_info(&text));
  return text;
}

}  // namespace v2

namespace v1 = v2;  // NOLINT(misc-unused-alias-decls): for sources that spell it

}  // namespace heedful
