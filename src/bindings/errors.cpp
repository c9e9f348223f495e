// The engine's exceptions, as Python classes.

#include "bindings/bindings.h"
#include "ir/error.h"

namespace tremula {
namespace {

/// Python makes a UserError from a message and, optionally, a location.
std::string argument(nb::handle error, size_t place) {
  const auto arguments = nb::cast<nb::tuple>(error.attr("args"));
  return place < arguments.size() ? nb::str(arguments[place]).c_str() : "";
}

void translate(const std::exception_ptr& failure, void* python_class) {
  try {
    std::rethrow_exception(failure);
  } catch (const UserError& error) {
    // A message may quote a damaged file, whose bytes need not be text.
    auto text = [](const char* bytes) {
      return nb::bytes(bytes).attr("decode")("utf-8", "replace");
    };
    const nb::tuple arguments = nb::make_tuple(text(error.message()), text(error.location()));
    PyErr_SetObject(static_cast<PyObject*>(python_class), arguments.ptr());
  }
}

}  // namespace

void bind_errors(nb::module_& module) {
  const nb::exception<InternalError> internal_error(module, "InternalError", PyExc_RuntimeError);
  const nb::exception<UserError> user_error(module, "UserError", PyExc_RuntimeError);
  nb::register_exception_translator(translate, user_error.ptr());  // the latest is asked first

  const nb::handle property(reinterpret_cast<PyObject*>(&PyProperty_Type));
  auto add_property = [&](const char* name, size_t place, const char* doc) {
    user_error.attr(name) = property(nb::cpp_function(
        [place](nb::handle self) { return argument(self, place); }, nb::is_method(), doc));
  };
  add_property("message", 0, "The cause, without the location.");
  add_property("location", 1, "The user's file:line, or an empty string.");
  user_error.attr("__str__") = nb::cpp_function(
      [](nb::handle self) { return argument(self, 0) + located(argument(self, 1)); },
      nb::is_method());
}

}  // namespace tremula
