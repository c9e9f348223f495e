#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ir/interpreter.h"

namespace tremula {

namespace nb = nanobind;

/// Any dense host array that speaks DLPack.
using Array = nb::ndarray<nb::c_contig, nb::device::cpu>;

Type type_of(const Array& array);

/// Lets Ctrl-C through. It takes the GIL.
void check_signals();

using Addresses = std::vector<uintptr_t>;
/// It gives the addresses of results that it lends, or None.
using HostFunction =
    std::function<std::optional<Addresses>(int64_t id, Addresses operands, Addresses results)>;
/// Valid for as long as `host` is.
HostFunctions with_addresses(const HostFunction& host);

void bind_errors(nb::module_& module);
void bind_alignment(nb::module_& module);
void bind_graph(nb::module_& module);
void bind_step(nb::module_& module);
void bind_executable(nb::module_& module);
void bind_cache(nb::module_& module);
void bind_export(nb::module_& module);
void bind_stablehlo(nb::module_& module);
void bind_twister(nb::module_& module);
void bind_profile(nb::module_& module);
void bind_ctrl_c(nb::module_& module);
void bind_guards(nb::module_& module);
void bind_disguises(nb::module_& module);
void bind_hooks(nb::module_& module);
void bind_launcher(nb::module_& module);

}  // namespace tremula
