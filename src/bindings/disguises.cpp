// Changes an object's type in place, which Python allows only among classes written in Python.
//
// A recorded call gets numbers, arrays and lists of a type that reports their use. They get their
// real type back afterwards, so that whatever has kept one holds an ordinary object.

#include <array>
#include <cstring>

#include "bindings/bindings.h"

namespace tremula {
namespace {

PyTypeObject* as_type(nb::handle type) { return reinterpret_cast<PyTypeObject*>(type.ptr()); }

/// Its instances have no dict and no header for the collector, so any number can pose as one.
nb::object new_opaque_type() {
  std::array<PyType_Slot, 1> slots = {{{0, nullptr}}};
  PyType_Spec spec = {"tremula.StandIn", sizeof(PyObject), 0,
                      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots.data()};
  PyObject* type = PyType_FromSpec(&spec);
  if (!type) throw nb::python_error();
  return nb::steal(type);
}

/// Python shares small integers and constants, and those must keep their type.
nb::object clone_number(nb::handle number) {
  const auto bytes = nb::cast<size_t>(number.attr("__sizeof__")());
  const auto fixed_bytes = nb::cast<size_t>(number.type().attr("__basicsize__"));
  const auto digit_bytes = nb::cast<size_t>(number.type().attr("__itemsize__"));
  const size_t digits = digit_bytes ? (bytes - fixed_bytes) / digit_bytes + 1 : 0;
  PyObject* clone = PyType_GenericAlloc(as_type(number.type()), static_cast<Py_ssize_t>(digits));
  if (!clone) throw nb::python_error();
  std::memcpy(clone + 1, number.ptr() + 1, bytes - sizeof(PyObject));
  return nb::steal(clone);
}

}  // namespace

void bind_disguises(nb::module_& module) {
  module.def("new_opaque_type", new_opaque_type);
  module.def("clone_number", clone_number, "Of an int or a float, Python's or NumPy's.");
  module.def(
      "set_type",
      [](nb::handle object, const nb::type_object& type) {
        Py_SET_TYPE(object.ptr(), as_type(type));
      },
      "The caller keeps the object and both types alive until it has set the real one again.");
}

}  // namespace tremula
