// heedful._native: the C ABI for Python. It knows no framework, and sees arrays as addresses and strides.
#include <initializer_list>
#include <optional>
#include <utility>

#include "append.h"
#include "convert.h"
#include "heedful/derivatives.h"
#include "released_gil.h"
#include "snapshot.h"
#include "split_options.h"
#include "workspace.h"

namespace heedful::python {
namespace {

// Runs call(context) as a Python Context asks, and returns the size of the workspace.
template <class Call>
size_t perform(nb::handle where, const Call& call, std::optional<Fingerprint> fingerprint = {}) {
  Items items(where);
  auto context = sized<heedful_context>();
  context.action = items.next_as<heedful_action>();
  const nb::handle allocate = items.next();
  const nb::handle like = items.next();
  context.threads = items.next_as<int32_t>();

  std::optional<ExchangedDevice> device;
  if (!like.is_none()) context.stream = device.emplace(like).stream();
  Workspace workspace(device ? &*device : nullptr, allocate, like);
  context.allocate = Workspace::allocate;
  context.allocator = &workspace;
  static KnownSizes known;
  const bool recalls = fingerprint && device && context.action == HEEDFUL_RUN;
  if (recalls) {
    fingerprint->add(context.threads);
    context.workspace_bytes = known.of(*fingerprint);
    if (context.workspace_bytes > 0) context.workspace = workspace.guess(context.workspace_bytes);
  }
  check(without_gil(call, context));
  if (recalls) known.remember(*fingerprint, context.workspace_bytes);
  return context.workspace_bytes;
}

Fingerprint fingerprint_of(const Problem& problem, std::initializer_list<const heedful_tensor*> others) {
  Fingerprint fingerprint = problem.fingerprint();
  for (const heedful_tensor* tensor : others) fingerprint.add(*tensor);
  return fingerprint;
}

nb::tuple forward(const Problem& problem, nb::handle layouts, bool for_backward, nb::handle where) {
  heedful_results results = to_results(layouts);
  if (problem.transposed()) transpose({&results.out});
  results.for_backward = static_cast<int32_t>(for_backward);
  const auto call = [&](heedful_context* context) { return heedful_forward(&problem, &results, context); };
  const size_t bytes =
      perform(where, call, fingerprint_of(problem, {&results.out, &results.lse, &results.max_logits}));
  return nb::make_tuple(results.backend, bytes);
}

size_t backward(const Problem& problem, nb::handle result_layouts, nb::handle gradient_layouts,
                heedful_backend backend, nb::handle where) {
  heedful_results results = to_results(result_layouts);
  results.backend = backend;
  std::vector<heedful_tensor> d_captured;
  heedful_gradients gradients = to_gradients(gradient_layouts, &d_captured);
  if (problem.transposed())
    transpose({&results.out, &gradients.d_q, &gradients.d_k, &gradients.d_v, &gradients.d_out});
  const heedful_gradients& g = gradients;
  Fingerprint fingerprint = fingerprint_of(
      problem, {&results.out, &g.d_out, &g.d_lse, &g.d_q, &g.d_k, &g.d_v, &g.d_bias, &g.d_sinks});
  for (const heedful_tensor& tensor : d_captured) fingerprint.add(tensor);
  const auto call = [&](heedful_context* context) {
    return heedful_backward(&problem, &results, &g, context);
  };
  return perform(where, call, fingerprint);
}

heedful_tangents to_tangents(nb::handle layouts) {
  auto t = sized<heedful_tangents>();
  Items items(layouts);
  for (heedful_tensor* tensor : {&t.q, &t.k, &t.v, &t.bias, &t.sinks, &t.out, &t.lse})
    *tensor = to_tensor("a tangent", items.next());
  return t;
}

size_t jvp(const Problem& problem, nb::handle saved, nb::handle direction, nb::handle where) {
  const heedful_results results = to_results(saved);
  const heedful_tangents tangents = to_tangents(direction);
  return perform(
      where, [&](heedful_context* context) { return heedful_jvp(&problem, &results, &tangents, context); });
}

size_t second_jvp(const Problem& problem, nb::handle saved, nb::handle first, nb::handle second,
                  nb::handle written, nb::handle where) {
  const heedful_results results = to_results(saved);
  const heedful_results derivative = to_results(written);
  const heedful_tangents t = to_tangents(first);
  const heedful_tangents u = to_tangents(second);
  return perform(where, [&](heedful_context* context) {
    return heedful_second_jvp(&problem, &results, &t, &u, &derivative, context);
  });
}

size_t hvp(const Problem& problem, nb::handle saved, nb::handle direction, nb::handle gradient_layouts,
           nb::handle where) {
  const heedful_results results = to_results(saved);
  const heedful_tangents tangents = to_tangents(direction);
  const heedful_gradients gradients = to_gradients(gradient_layouts);
  return perform(where, [&](heedful_context* context) {
    return heedful_hvp(&problem, &results, &tangents, &gradients, context);
  });
}

size_t scores(const Problem& problem, nb::handle layout, nb::handle where) {
  const heedful_tensor weights = to_tensor("weights", layout);
  return perform(where,
                 [&](heedful_context* context) { return heedful_scores(&problem, &weights, context); });
}

size_t scores_backward(const Problem& problem, nb::handle layouts, nb::handle where) {
  std::vector<heedful_tensor> d_captured;
  const heedful_gradients gradients = to_gradients(layouts, &d_captured);
  return perform(where, [&](heedful_context* context) {
    return heedful_scores_backward(&problem, &gradients, context);
  });
}

nb::tuple shape_of(const heedful_tensor& tensor) {
  auto sizes = nb::steal<nb::tuple>(PyTuple_New(tensor.rank));
  if (!sizes.is_valid()) throw nb::python_error();
  for (int i = 0; i < tensor.rank; ++i) put(sizes, i, nb::int_(tensor.sizes[i]));
  return sizes;
}

// The next two spare asking the framework for sizes that the problem has already read.

bool out_can_lie_as_q(const Problem& problem) {
  const heedful_tensor& q = problem.q;
  const heedful_tensor& v = problem.v;
  if (q.dtype == HEEDFUL_FLOAT8_E4M3FN) return false;
  if (q.rank == 0 || v.rank == 0 || q.sizes[q.rank - 1] != v.sizes[v.rank - 1]) return false;
  if (problem.transposed()) return q.strides[q.rank - 1] == 1;
  int64_t compact = 1;
  for (int i = q.rank - 1; i >= 0; compact *= q.sizes[i--]) {
    if (q.sizes[i] > 1 && q.strides[i] != compact) return false;
  }
  return true;
}

nb::tuple statistics_shape(const Problem& problem) {
  heedful_tensor heads_first = problem.q;
  transpose({&heads_first});
  std::shift_right(heads_first.sizes, heads_first.sizes + heads_first.rank, 1);
  heads_first.sizes[0] = 2;
  return shape_of(heads_first);
}

nb::tuple validate(const Problem& problem) {
  auto results = sized<heedful_results>();
  check(heedful_describe_results(&problem, &results));
  return nb::make_tuple(shape_of(results.out), shape_of(results.lse));
}

nb::tuple explain(const Problem& problem, nb::handle result_layouts, nb::handle gradient_layouts) {
  const bool training = !gradient_layouts.is_none();
  heedful_results results = to_results(result_layouts);
  results.for_backward = static_cast<int32_t>(training);
  std::vector<heedful_tensor> d_captured;
  const heedful_gradients gradients =
      training ? to_gradients(gradient_layouts, &d_captured) : heedful_gradients{};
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

void append(nb::handle arrays, bool interleaved, bool holds_queries, nb::handle where) {
  const heedful_append_problem problem = to_append_problem(arrays, interleaved, holds_queries);
  perform(where, [&](heedful_context* context) { return heedful_append(&problem, context); });
}

const char* info() {
  const char* text = nullptr;
  check(heedful_info(&text));
  return text;
}

nb::list fields() {
  static constexpr std::array kKinds = {"tensor", "integer",  "real",     "real",   "flag",
                                        "flag",   "integers", "integers", "backend"};
  nb::list rows;
  for (const heedful_field& field : bindings::fields()) {
    const auto& sorted = field.kind == HEEDFUL_KIND_TENSOR ? places().arrays : places().settings;
    const auto place = std::ranges::find(sorted, field.offset, &heedful_field::offset);
    if (place == sorted.end()) continue;
    rows.append(nb::make_tuple(field.name, field.keyword, kKinds.at(field.kind), field.axes,
                               field.has_gradient != 0, place - sorted.begin()));
  }
  return rows;
}

nb::dict call_counts() {
  nb::dict counts;
  for (heedful_backend backend = HEEDFUL_BACKEND_CPU; const char* name = heedful_backend_name(backend);
       ++backend) {
    counts[name] = heedful_call_count(backend);
  }
  return counts;
}

void define(nb::module_& module) {
  nb::set_leak_warnings(false);  // a daemon thread may hold a Problem at exit
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  const nb::exception<Unreadable> unreadable(module, "Unreadable", PyExc_ValueError);
  nb::class_<Problem>(module, "Problem")
      .def(nb::init<const nb::tuple&, nb::handle, nb::handle, nb::handle, bool>(), given, given, optional,
           nb::arg().none() = nb::none(), nb::arg() = false)
      .def("set_functions", &Problem::set_functions, given, given, given, optional)
      .def("validate", validate)
      .def("out_can_lie_as_q", out_can_lie_as_q)
      .def("statistics_shape", statistics_shape)
      .def("forward", forward)
      .def("backward", backward)
      .def("jvp", jvp)
      .def("second_jvp", second_jvp)
      .def("hvp", hvp)
      .def("scores", scores)
      .def("scores_backward", scores_backward)
      .def("explain", explain, given, optional);
  module.def("split_options", split_options, given, optional, optional, optional, given);
  module.def("snapshot", snapshot, given, optional, optional);
  module.def("merge", merge);
  module.def("merge_backward", merge_backward, given, given, given, optional, given, given, given);
  module.def("append", append);
  module.def("info", info);
  module.def("fields", fields);
  module.def("call_counts", call_counts);
  module.def("version", heedful_version);
}

}  // namespace
}  // namespace heedful::python

NB_MODULE(_native, module) { heedful::python::define(module); }  // NOLINT: the macro's own code
