// Sorts the keywords of a call into Arrays and Settings without the interpreter, whose time would be a tenth
// of an eager GPU call's. It takes only values that need no conversion; read_options serves the rest.
#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <utility>

#include "convert.h"

namespace heedful::python {

class UsualOptions {
 public:
  // _native.pyi describes the arguments.
  UsualOptions(nb::tuple array_types, nb::tuple no_arrays, nb::tuple no_settings, nb::dict places)
      : array_types_(std::move(array_types)),
        no_arrays_(std::move(no_arrays)),
        no_settings_(std::move(no_settings)),
        places_(std::move(places)) {}

  [[nodiscard]] nb::object read(nb::handle q, nb::handle k, nb::handle v, const nb::dict& options) const {
    const nb::tuple arrays = copy_of(no_arrays_);
    const nb::tuple settings = copy_of(no_settings_);
    for (size_t place = 0; const nb::handle array : {q, k, v}) {
      if (!is_array(array)) return nb::none();
      put(arrays, place++, array);
    }
    for (const auto [name, value] : options) {
      const nb::handle entry = PyDict_GetItem(places_.ptr(), name.ptr());
      if (!entry.is_valid() || !sort(Items(entry), value, arrays, settings)) return nb::none();
    }
    nb::list given;
    for (const nb::handle array : arrays) {
      if (!array.is_none()) given.append(array);
    }
    return nb::make_tuple(arrays, settings, nb::tuple(given));
  }

 private:
  // Of the same named type.
  static nb::tuple copy_of(const nb::tuple& source) {
    PyTypeObject* type = Py_TYPE(source.ptr());
    auto copy = nb::steal<nb::tuple>(PyType_GenericAlloc(type, static_cast<Py_ssize_t>(source.size())));
    if (!copy.is_valid()) throw nb::python_error();
    for (size_t place = 0; const nb::handle item : source) put(copy, place++, item);
    return copy;
  }

  static void put(const nb::tuple& tuple, size_t place, nb::handle value) {
    if (PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(place), value.inc_ref().ptr()) != 0) {
      throw nb::python_error();
    }
  }

  [[nodiscard]] bool is_array(nb::handle value) const {
    for (const nb::handle type : array_types_) {
      if (value.type().is(type)) return true;
    }
    return false;
  }

  bool sort(Items entry, nb::handle value, const nb::tuple& arrays, const nb::tuple& settings) const {
    const nb::handle by_default = entry.next();
    const nb::handle array_place = entry.next();
    const nb::handle setting_place = entry.next();
    const nb::handle type = entry.next();
    if (value.is(by_default)) return true;
    if (!array_place.is_none() && is_array(value)) {
      put(arrays, nb::cast<size_t>(array_place), value);
      return true;
    }
    if (!value.type().is(type)) return false;
    if (int64_t fits = 0; PyLong_CheckExact(value.ptr()) && !nb::try_cast(value, fits)) return false;
    auto place = nb::cast<size_t>(setting_place);
    if (!nb::isinstance<nb::tuple>(value)) {
      put(settings, place, value);
      return true;
    }
    if (nb::len(value) != 2) return false;
    for (const nb::handle side : nb::borrow<nb::tuple>(value)) {
      if (!side.is_none() && !PyLong_CheckExact(side.ptr())) return false;
      put(settings, place++, side);
    }
    return true;
  }

  nb::tuple array_types_, no_arrays_, no_settings_;
  nb::dict places_;
};

}  // namespace heedful::python
