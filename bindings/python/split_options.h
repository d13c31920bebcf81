// Takes the arrays out of a call's keywords without the interpreter, whose time would be a tenth of an eager
// GPU call's. The other keywords go to a cache in front of the one parser, heedful._options.read_settings.
#pragma once

#include <nanobind/nanobind.h>

#include "convert.h"

namespace heedful::python {

inline void put(const nb::tuple& tuple, size_t place, nb::handle value) {
  if (PyTuple_SetItem(tuple.ptr(), static_cast<Py_ssize_t>(place), value.inc_ref().ptr()) != 0) {
    throw nb::python_error();
  }
}

inline nb::tuple tuple_of(std::span<PyObject* const> items) {
  auto tuple = nb::steal<nb::tuple>(PyTuple_New(std::ssize(items)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (size_t place = 0; PyObject* item : items) put(tuple, place++, item);
  return tuple;
}

inline bool has_one_of(const nb::tuple& types, nb::handle value) {
  for (const nb::handle type : types) {
    if (value.type().is(type)) return true;
  }
  return false;
}

// The cache tells 1 from True and from 1.0, but not within a tuple.
inline bool can_be_cached(nb::handle value) {
  PyObject* object = value.ptr();
  if (!PyTuple_CheckExact(object)) {
    return value.is_none() || PyBool_Check(object) || PyFloat_CheckExact(object) ||
           PyLong_CheckExact(object) || PyUnicode_CheckExact(object);
  }
  for (const nb::handle item : nb::borrow<nb::tuple>(value)) {
    if (!item.is_none() && !PyLong_CheckExact(item.ptr())) return false;
  }
  return true;
}

// _native.pyi describes the arguments.
inline nb::object split_options(nb::handle reader, nb::handle q, nb::handle k, nb::handle v,
                                const nb::dict& options) {
  Items items(reader);
  const auto array_types = nb::borrow<nb::tuple>(items.next());
  const nb::handle array_places = items.next();
  const nb::handle read_settings = items.next();

  constexpr size_t kMostArrays = 32;
  std::array<PyObject*, kMostArrays> arrays{q.ptr(), k.ptr(), v.ptr()};
  std::array<PyObject*, kMostArrays> places{};
  size_t count = 3;
  for (PyObject* array : std::span(arrays).first(count)) {
    if (!has_one_of(array_types, array)) return nb::none();
  }
  const nb::dict others;
  for (const auto [name, value] : options) {
    if (can_be_cached(value)) {
      others[name] = value;
      continue;
    }
    PyObject* place = PyDict_GetItem(array_places.ptr(), name.ptr());
    if (place == nullptr || !has_one_of(array_types, value) || count == kMostArrays) return nb::none();
    places.at(count) = place;
    arrays.at(count++) = value.ptr();
  }
  const nb::tuple given = tuple_of(std::span(arrays).first(count));
  const nb::tuple none;
  const auto settings = nb::steal(
      or_wait_for_exit([&] { return PyObject_Call(read_settings.ptr(), none.ptr(), others.ptr()); }));
  if (!settings.is_valid()) throw nb::python_error();
  return nb::make_tuple(given, tuple_of(std::span(places).subspan(3, count - 3)), settings);
}

}  // namespace heedful::python
