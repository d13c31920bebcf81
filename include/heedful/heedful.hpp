// heedful for C++17 and later: a header-only face over heedful.h, which explains each field.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>
#include <vector>

#include "heedful/heedful.h"

namespace heedful {
inline namespace v1 {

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

struct MaskBlock {
  std::optional<int64_t> rows{}, keys{};
};

struct Options {
  std::optional<double> scale{};
  bool causal = false;
  Window window{};
  std::optional<int64_t> diagonal{};
  Tensor diagonals{};
  Tensor bias{}, mask{};
  MaskBlock mask_block{};
  std::optional<double> softcap{};
  Tensor alibi{}, sinks{};
  Tensor q_lengths{}, kv_lengths{}, kv_starts{}, q_segments{}, kv_segments{}, q_offsets{}, kv_offsets{};
  std::optional<int64_t> max_q_len{}, max_kv_len{};
  Tensor page_table{};
  double dropout = 0;
  std::optional<int64_t> seed{};
  Tensor seeds{};
  int64_t dropout_origin[4] = {};
  Tensor dropout_origins{};
  std::optional<int64_t> dropout_steps[3] = {};
  bool deterministic = false;
  bool allow_tf32 = false;
  heedful_backend backend = HEEDFUL_BACKEND_AUTO;
  uint32_t disabled_backends = 0;
};

struct Results {
  Tensor out{}, lse{}, lse_residual{};
  bool for_backward = false;
  heedful_backend backend = HEEDFUL_BACKEND_AUTO;  // set by attention()
};

struct Gradients {
  Tensor d_out{}, d_lse{}, d_q{}, d_k{}, d_v{}, d_bias{}, d_sinks{};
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

inline heedful_optional_int to_c(std::optional<int64_t> x) { return {x ? 1 : 0, x.value_or(0)}; }
inline heedful_optional_real to_c(std::optional<double> x) { return {x ? 1 : 0, x.value_or(0)}; }

inline heedful_problem to_c(const Tensor& q, const Tensor& k, const Tensor& v, const Options& options) {
  heedful_problem p{};
  p.struct_size = sizeof p;
  p.q = q;
  p.k = k;
  p.v = v;
  p.scale = to_c(options.scale);
  p.softcap = to_c(options.softcap);
  p.bias = options.bias;
  p.alibi = options.alibi;
  p.sinks = options.sinks;
  p.causal = options.causal ? 1 : 0;
  p.deterministic = options.deterministic ? 1 : 0;
  p.window_left = to_c(options.window.left);
  p.window_right = to_c(options.window.right);
  p.diagonal = to_c(options.diagonal);
  p.diagonals = options.diagonals;
  p.mask = options.mask;
  p.mask_block_rows = to_c(options.mask_block.rows);
  p.mask_block_keys = to_c(options.mask_block.keys);
  p.q_lengths = options.q_lengths;
  p.kv_lengths = options.kv_lengths;
  p.kv_starts = options.kv_starts;
  p.q_segments = options.q_segments;
  p.kv_segments = options.kv_segments;
  p.q_offsets = options.q_offsets;
  p.kv_offsets = options.kv_offsets;
  p.max_q_len = to_c(options.max_q_len);
  p.max_kv_len = to_c(options.max_kv_len);
  p.page_table = options.page_table;
  p.dropout = options.dropout;
  p.seed = to_c(options.seed);
  p.seeds = options.seeds;
  for (int i = 0; i < 4; ++i) p.dropout_origin[i] = options.dropout_origin[i];
  p.dropout_origins = options.dropout_origins;
  for (int i = 0; i < 3; ++i) p.dropout_steps[i] = to_c(options.dropout_steps[i]);
  p.backend = options.backend;
  p.disabled_backends = options.disabled_backends;
  p.allow_tf32 = options.allow_tf32 ? 1 : 0;
  return p;
}

inline heedful_results to_c(const Results& r) {
  return {sizeof(heedful_results), r.out, r.lse, r.lse_residual, r.backend, r.for_backward ? 1 : 0};
}

inline heedful_gradients to_c(const Gradients& g) {
  return {sizeof(heedful_gradients), g.d_out, g.d_lse, g.d_q, g.d_k, g.d_v, g.d_bias, g.d_sinks};
}

// Calls `function` with the arguments and then the context.
template <class Function, class... Arguments>
size_t call(const Context& given, const Tensor& any, Function function, Arguments... arguments) {
  heedful_context context = {sizeof context,        given.action, given.threads,      given.workspace,
                             given.workspace_bytes, given.stream, given.parallel_for, given.executor};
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
  const heedful_gradients wanted = detail::to_c(gradients);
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
  const heedful_gradients wanted = detail::to_c(gradients);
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

}  // namespace v1
}  // namespace heedful
