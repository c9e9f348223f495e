#pragma once

#include "bindings/bindings.h"

namespace tremula {

/// While it is entered, Python sends the profile function no events.
struct Pause {
  void enter();
  void exit();

  int depth = 0;
};

/// What Python's `id` gives.
inline nb::int_ id_of(nb::handle object) {
  return nb::int_(reinterpret_cast<uintptr_t>(object.ptr()));
}

/// Attributes are found faster by such a name.
inline nb::str interned(const char* name) {
  return nb::steal<nb::str>(PyUnicode_InternFromString(name));
}

void bind_frames(nb::module_& module);
void bind_known_views(nb::module_& module);

}  // namespace tremula
