// The parts of the tracker of reads that run at every step of a recorded call.

#include "bindings/hooks.h"

#include <dlfcn.h>

namespace tremula {
namespace {

using Switch = void (*)(PyThreadState*);

/// These are outside the stable ABI, and Python 3.10 lacks them. It then only runs slower.
Switch find_switch(const char* name) { return reinterpret_cast<Switch>(dlsym(RTLD_DEFAULT, name)); }

/// A class's `__getattribute__`, which calls Python only for a read that it has not been told of.
struct ReadHook {
  nb::object operator()(nb::handle owner, nb::handle name) const {
    if (nb::inst_ptr<Pause>(pause)->depth == 0 && is_new(owner, name)) note(owner, name);
    const nb::handle get = owner.type().is(kind) ? get_of_kind : get_of_subclass;
    // A failed lookup is common, and too slow as a C++ exception.
    return nb::steal(PyObject_CallFunctionObjArgs(get.ptr(), owner.ptr(), name.ptr(), nullptr));
  }

  bool is_new(nb::handle owner, nb::handle name) const {
    if (noted_of_none.contains(name)) return false;
    PyObject* names = PyDict_GetItem(seen.ptr(), id_of(owner).ptr());
    return names ? PySet_Contains(names, name.ptr()) == 0 : noted_of_any.contains(name);
  }

  nb::object pause;
  nb::dict seen;  // by the id of each object that is followed: a set of names
  nb::set noted_of_any;
  nb::set noted_of_none;
  nb::callable note;
  nb::object kind;
  nb::callable get_of_kind;
  nb::callable get_of_subclass;
};

}  // namespace

void Pause::enter() {
  static const Switch kSuppressEvents = find_switch("PyThreadState_EnterTracing");
  ++depth;
  if (kSuppressEvents) kSuppressEvents(PyThreadState_Get());
}

void Pause::exit() {
  static const Switch kAllowEvents = find_switch("PyThreadState_LeaveTracing");
  --depth;
  if (kAllowEvents) kAllowEvents(PyThreadState_Get());
}

void bind_hooks(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<Pause>(module, "Pause", "See src/bindings/hooks.cpp.")
      .def(nb::init<>())
      .def("__enter__", &Pause::enter)
      .def(
          "__exit__", [](Pause& pause, const nb::args&) { pause.exit(); },
          nb::sig("def __exit__(self, *args: object) -> None"))
      .def_rw("depth", &Pause::depth);
  module.def(
      "read_hook",
      [](Pause& pause, nb::dict seen, nb::set noted_of_any, nb::callable note, nb::object kind,
         nb::callable get_of_kind, nb::callable get_of_subclass, nb::set noted_of_none) {
        ReadHook hook{nb::find(pause),          std::move(seen),           std::move(noted_of_any),
                      std::move(noted_of_none), std::move(note),           std::move(kind),
                      std::move(get_of_kind),   std::move(get_of_subclass)};
        return nb::cpp_function(std::move(hook), nb::is_method());
      },
      "pause"_a, "seen"_a, "noted_of_any"_a, "note"_a, "kind"_a, "get_of_kind"_a,
      "get_of_subclass"_a, "noted_of_none"_a = nb::set());
  bind_frames(module);
  bind_known_views(module);
}

}  // namespace tremula
