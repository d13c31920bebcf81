// Walks all that a user's function can read, for heedful._guards, which says what a snapshot is. In the
// interpreter this would be most of what a function adds to an eager call.
#pragma once

#include <nanobind/nanobind.h>

#include <bit>

#include "split_options.h"

namespace heedful::python {

// heedful._guards.Rules describes the fields.
struct SnapshotRules {
  nb::handle array_types, outline, function_type, constants, reads, learn, parts_of;
};

class Snapshot {
 public:
  explicit Snapshot(const SnapshotRules& rules) : rules_(rules) {}

  // A function that has a default or an attribute, and all rarer kinds, are taken apart in Python.
  void add(nb::object value, nb::handle attributes = {}) {
    if (attributes.is_valid()) value = followed(std::move(value), attributes);
    PyObject* const object = value.ptr();
    if (value.is_none() || PyBool_Check(object) || PyLong_CheckExact(object) || PyUnicode_CheckExact(object))
      return note(value.type(), value);
    // NaN is unequal to itself, and 0.0 equals -0.0.
    if (PyFloat_CheckExact(object))
      return note(value.type(), nb::int_(std::bit_cast<int64_t>(PyFloat_AsDouble(object))));
    if (key_.size() > kLongestKey) throw nb::value_error("the function reads too much");
    if (is_array(value)) return add_array(value);
    if (PyTuple_CheckExact(object) || PyList_CheckExact(object)) {
      if (nb::len(value) >= kLongestKey) throw nb::value_error("the function reads too much");
      note(value.type(), nb::int_(nb::len(value)));
      for (const nb::handle part : value) add(nb::borrow(part));
      return;
    }
    const bool is_function = value.type().is(rules_.function_type);
    nb::object known = by_identity(rules_.constants, value);
    if (!known.is_valid() && is_function) known = by_identity(rules_.reads, attribute(value, names().code));
    if (!known.is_valid()) known = call_python(rules_.learn, value);
    if (known.is(value)) return note(value.type(), value);
    if (is_function) return add_function(value, known);
    add_parts(value);
  }

  [[nodiscard]] nb::tuple result() const { return nb::make_tuple(nb::tuple(key_), arrays_); }

 private:
  static constexpr size_t kLongestKey = 500;  // which also bounds the recursion

  struct Names {
    nb::handle code = of("__code__"), closure = of("__closure__"), contents = of("cell_contents"),
               globals = of("__globals__"), builtins = of("__builtins__"), dict = of("__dict__"),
               defaults = of("__defaults__"), keyword_defaults = of("__kwdefaults__"), outer = of("outer");

    static nb::handle of(const char* name) { return PyUnicode_InternFromString(name); }
  };
  static const Names& names() {
    static const Names all;
    return all;
  }

  static nb::object attribute(nb::handle owner, nb::handle name) {
    PyObject* const value = or_wait_for_exit([&] { return PyObject_GetAttr(owner.ptr(), name.ptr()); });
    if (value == nullptr) throw nb::python_error();
    return nb::steal(value);
  }
  static bool has_some(nb::handle container) { return !container.is_none() && nb::len(container) > 0; }
  // Null if the dict has no entry.
  static nb::object by_identity(nb::handle entries, nb::handle value) {
    return nb::borrow(PyDict_GetItem(entries.ptr(), nb::int_(reinterpret_cast<intptr_t>(value.ptr())).ptr()));
  }

  [[nodiscard]] bool is_array(nb::handle value) const {
    return has_one_of(nb::borrow<nb::tuple>(rules_.array_types), value);
  }

  // An array, or a value of a built-in type, counts whole, whichever method is called.
  [[nodiscard]] nb::object followed(nb::object value, nb::handle attributes) const {
    for (const nb::handle name : nb::borrow<nb::tuple>(attributes)) {
      const bool is_built_in = can_be_cached(value) || PyTuple_CheckExact(value.ptr()) ||
                               PyList_CheckExact(value.ptr()) || PyDict_CheckExact(value.ptr());
      if (is_built_in || (is_array(value) && nb::hasattr(value.type(), name))) break;
      value = attribute(value, name);
    }
    return value;
  }

  void note(nb::handle kind, nb::handle value) {
    key_.append(kind);
    key_.append(value);
  }

  void add_array(nb::handle array) {
    for (size_t place = 0; const nb::handle earlier : arrays_) {
      if (earlier.is(array)) return note(nb::none(), nb::int_(place));
      ++place;
    }
    arrays_.append(array);
    key_.append(call_python(rules_.outline, array));
    if (has_some(nb::getattr(array, names().dict, nb::none()))) add_parts(array);
  }

  void add_function(nb::handle function, nb::handle reads) {
    key_.append(reads);
    const auto has = [&](nb::handle name) { return has_some(attribute(function, name)); };
    if (has(names().dict) || has(names().defaults) || has(names().keyword_defaults)) add_parts(function);
    for (const nb::handle read : nb::borrow<nb::list>(attribute(reads, names().outer))) {
      Items items(read);
      const nb::handle place = items.next();
      add(variable(function, place), items.next());
    }
  }

  void add_parts(nb::handle value) {
    const nb::object parts = call_python(rules_.parts_of, value);
    note(value.type(), nb::int_(nb::len(parts)));
    for (const nb::handle part : parts) {
      Items items(part);
      nb::object whole = nb::borrow(items.next());
      add(std::move(whole), items.next());
    }
  }

  // `place` is the number of a cell, or the name of a global.
  static nb::object variable(nb::handle function, nb::handle place) {
    if (PyLong_CheckExact(place.ptr()))
      return attribute(attribute(function, names().closure)[place], names().contents);
    const nb::object globals = attribute(function, names().globals);
    PyObject* const value = PyDict_GetItem(globals.ptr(), place.ptr());
    return value != nullptr ? nb::borrow(value) : nb::object(attribute(function, names().builtins)[place]);
  }

  SnapshotRules rules_;
  nb::list key_, arrays_;
};

inline nb::tuple snapshot(nb::handle rules, nb::object score_mod, nb::object mask_mod) {
  Items rule(rules);
  Snapshot found({rule.next(), rule.next(), rule.next(), rule.next(), rule.next(), rule.next(), rule.next()});
  found.add(std::move(score_mod));
  found.add(std::move(mask_mod));
  return found.result();
}

}  // namespace heedful::python
