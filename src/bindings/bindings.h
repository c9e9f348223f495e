#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ir/type.h"

namespace tremula {

namespace nb = nanobind;

/// Any dense host array that speaks DLPack.
using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;

Type type_of(const Array& array);

void bind_graph(nb::module_& module);
void bind_step(nb::module_& module);
void bind_executable(nb::module_& module);
void bind_stablehlo(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_ctrl_c(nb::module_& module);

}  // namespace tremula
