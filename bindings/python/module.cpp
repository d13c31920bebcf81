// heedful._native: the C ABI for Python. It knows no framework, and sees arrays as addresses and strides.
#include <initializer_list>
#include <optional>
#include <utility>

#include "convert.h"
#include "core_limits.h"
#include "philox.h"
#include "usual_options.h"

namespace heedful::python {
namespace {

template <class Call>
heedful_status without_gil(const Call& call, heedful_context& context) {
  const nb::gil_scoped_release release;
  return call(&context);
}

// allocate(bytes) gives the workspace, which the caller keeps until this returns. Returns its size.
// A `guess` at that size spares measuring. If it is too small the call is refused, and starts again.
template <class Call, class Allocate>
size_t perform(heedful_context context, const Call& call, const Allocate& allocate,
               std::optional<size_t> guess) {
  if (context.action == HEEDFUL_RUN) {
    if (guess) {
      context.workspace_bytes = *guess;
      context.workspace = *guess > 0 ? allocate(*guess) : nullptr;
      if (const heedful_status status = without_gil(call, context); status != HEEDFUL_INVALID_ARGUMENT) {
        check(status);
        return *guess;
      }
    }
    context.action = HEEDFUL_MEASURE;
    check(call(&context));
    if (context.workspace_bytes > 0) context.workspace = allocate(context.workspace_bytes);
    context.action = HEEDFUL_RUN;
  }
  check(without_gil(call, context));
  return context.workspace_bytes;
}

// Runs call(context) as a Python Context asks, and returns the size of the workspace.
template <class Call>
size_t perform(nb::handle where, const Call& call, std::optional<size_t> guess = {}) {
  Items items(where);
  auto context = sized<heedful_context>();
  context.action = items.next_as<heedful_action>();
  const nb::handle allocate = items.next();
  const nb::handle like = items.next();
  context.threads = items.next_as<int32_t>();

  std::optional<ExchangedDevice> device;
  if (!like.is_none()) context.stream = device.emplace(like).stream();
  nb::object workspace;
  return perform(
      context, call,
      [&](size_t bytes) {
        if (void* memory = device ? device->allocate(bytes) : nullptr) return memory;
        // DLPack reports a failure as text. Asked again in Python, the framework raises its own kind of
        // error.
        workspace = allocate(bytes, like);
        return to_address(Items(workspace).next());
      },
      guess);
}

// A model repeats its shapes layer after layer, so one call's workspace is a good guess at the next one's.
class LastWorkspace {
 public:
  [[nodiscard]] std::optional<size_t> guess(const heedful_problem& problem) const {
    const bool alike =
        std::ranges::equal(problem.q.sizes, q_sizes_) && std::ranges::equal(problem.k.sizes, k_sizes_);
    return alike && bytes_ <= kMostBytes ? std::optional(bytes_) : std::nullopt;
  }

  void remember(const heedful_problem& problem, size_t bytes) {
    q_sizes_ = std::to_array(problem.q.sizes);
    k_sizes_ = std::to_array(problem.k.sizes);
    bytes_ = bytes;
  }

 private:
  // A guess may be far too large, and then wastes no more than this.
  static constexpr size_t kMostBytes = size_t{1} << 20;

  std::array<int64_t, HEEDFUL_MAX_RANK> q_sizes_{}, k_sizes_{};
  size_t bytes_ = 0;
};

// Sees (B, H, T, D) as (B, T, H, D), for far less than a framework's view costs.
void transpose(std::initializer_list<heedful_tensor*> tensors) {
  for (heedful_tensor* tensor : tensors) {
    if (tensor->rank < 3) continue;
    const int rows = tensor->rank - 3;
    std::swap(tensor->sizes[rows], tensor->sizes[rows + 1]);
    std::swap(tensor->strides[rows], tensor->strides[rows + 1]);
  }
}

nb::tuple forward(heedful_problem problem, nb::handle layouts, bool for_backward, nb::handle where,
                  bool transposed) {
  heedful_results results = to_results(layouts);
  if (transposed) transpose({&problem.q, &problem.k, &problem.v, &results.out});
  results.for_backward = static_cast<int32_t>(for_backward);
  const auto call = [&](heedful_context* context) {
    results.backend = HEEDFUL_BACKEND_AUTO;
    return heedful_forward(&problem, &results, context);
  };
  thread_local LastWorkspace last;
  const size_t bytes = perform(where, call, last.guess(problem));
  last.remember(problem, bytes);
  return nb::make_tuple(results.backend, bytes);
}

size_t backward(heedful_problem problem, nb::handle result_layouts, nb::handle gradient_layouts,
                heedful_backend backend, nb::handle where, bool transposed) {
  heedful_results results = to_results(result_layouts);
  results.backend = backend;
  heedful_gradients gradients = to_gradients(gradient_layouts);
  if (transposed) {
    transpose({&problem.q, &problem.k, &problem.v, &results.out});
    transpose({&gradients.d_q, &gradients.d_k, &gradients.d_v, &gradients.d_out});
  }
  return perform(where, [&](heedful_context* context) {
    return heedful_backward(&problem, &results, &gradients, context);
  });
}

size_t scores(const heedful_problem& problem, nb::handle layout, nb::handle where) {
  const heedful_tensor weights = to_tensor("weights", layout);
  return perform(where,
                 [&](heedful_context* context) { return heedful_scores(&problem, &weights, context); });
}

size_t scores_backward(const heedful_problem& problem, nb::handle layouts, nb::handle where) {
  const heedful_gradients gradients = to_gradients(layouts);
  return perform(where, [&](heedful_context* context) {
    return heedful_scores_backward(&problem, &gradients, context);
  });
}

void validate(const heedful_problem& problem) {
  auto results = sized<heedful_results>();
  check(heedful_describe_results(&problem, &results));
}

nb::tuple explain(const heedful_problem& problem, nb::handle result_layouts, nb::handle gradient_layouts) {
  const bool training = !gradient_layouts.is_none();
  heedful_results results = to_results(result_layouts);
  results.for_backward = static_cast<int32_t>(training);
  const heedful_gradients gradients = training ? to_gradients(gradient_layouts) : heedful_gradients{};
  heedful_backend chosen = HEEDFUL_BACKEND_AUTO;
  const char* text = nullptr;
  check(heedful_explain(&problem, &results, training ? &gradients : nullptr, &chosen, &text));
  if (chosen == HEEDFUL_BACKEND_AUTO) return nb::make_tuple(nb::none(), text);
  return nb::make_tuple(heedful_backend_name(chosen), text);
}

// Owns the arrays that a heedful_parts points to.
struct Parts {
  std::vector<heedful_tensor> outs, lses, d_outs, d_lses;

  [[nodiscard]] heedful_parts view() const {
    const bool with_gradients = !d_outs.empty();
    if (lses.size() != outs.size() ||
        (with_gradients && (d_outs.size() != outs.size() || d_lses.size() != outs.size()))) {
      throw std::invalid_argument("outs has " + std::to_string(outs.size()) +
                                  " parts, so lses must too, not " + std::to_string(lses.size()));
    }
    auto parts = sized<heedful_parts>();
    parts.count = static_cast<int64_t>(outs.size());
    parts.outs = outs.data();
    parts.lses = lses.data();
    parts.d_outs = d_outs.data();
    parts.d_lses = d_lses.data();
    return parts;
  }
};

size_t merge(nb::handle outs, nb::handle lses, nb::handle merged_layouts, nb::handle where) {
  const Parts owner{to_tensors("outs", outs), to_tensors("lses", lses), {}, {}};
  const heedful_parts parts = owner.view();
  const heedful_results merged = to_results(merged_layouts);
  return perform(where, [&](heedful_context* context) { return heedful_merge(&parts, &merged, context); });
}

size_t merge_backward(nb::handle outs, nb::handle lses, nb::handle d_out, nb::handle d_lse, nb::handle d_outs,
                      nb::handle d_lses, nb::handle where) {
  const Parts owner{to_tensors("outs", outs), to_tensors("lses", lses), to_tensors("d_outs", d_outs),
                    to_tensors("d_lses", d_lses)};
  const heedful_parts parts = owner.view();
  auto gradients = sized<heedful_gradients>();
  gradients.d_out = to_tensor("d_out", d_out);
  gradients.d_lse = to_tensor("d_lse", d_lse);
  return perform(
      where, [&](heedful_context* context) { return heedful_merge_backward(&parts, &gradients, context); });
}

const char* info() {
  const char* text = nullptr;
  check(heedful_info(&text));
  return text;
}

void define(nb::module_& module) {
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  const nb::exception<Unreadable> unreadable(module, "Unreadable", PyExc_ValueError);
  nb::class_<heedful_problem>(module, "Problem")
      .def(
          "__init__",
          [](heedful_problem* self, nb::handle arrays, nb::handle settings, nb::handle describe) {
            new (self) heedful_problem(to_problem(arrays, settings, describe));
          },
          given, given, optional)
      .def("validate", validate)
      .def("forward", forward, given, given, given, nb::arg() = false)
      .def("backward", backward, given, given, given, given, nb::arg() = false)
      .def("scores", scores)
      .def("scores_backward", scores_backward)
      .def("explain", explain, given, optional);
  nb::class_<UsualOptions>(module, "UsualOptions")
      .def(nb::init<nb::tuple, nb::tuple, nb::tuple, nb::dict>())
      .def("read", &UsualOptions::read, optional, optional, optional, given);
  module.def("merge", merge);
  module.def("merge_backward", merge_backward, given, given, given, optional, given, given, given);
  module.def("philox", philox);
  module.def("info", info);
  module.def("version", heedful_version);
  module.def("multiply_in_registers", multiply_in_registers, nb::call_guard<nb::gil_scoped_release>());
  module.def("read_in_order", [](nb::handle address, size_t bytes) {
    const void* data = to_address(address);
    const nb::gil_scoped_release release;
    return read_in_order(data, bytes);
  });
}

}  // namespace
}  // namespace heedful::python

NB_MODULE(_native, module) { heedful::python::define(module); }  // NOLINT: the macro's own code
