#include "bindings/bindings.h"
#include "ir/error.h"
#include "target/platform.h"

namespace tremula {

Type type_of(const Array& array) {
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i) {
    const auto dtype = static_cast<DType>(i);
    if (array.dtype().code == dlpack_code(dtype) && array.dtype().bits == 8 * size_of(dtype)) {
      return {dtype, Dims(array.shape_ptr(), array.shape_ptr() + array.ndim())};
    }
  }
  throw UserError("An array has an element type that the engine lacks.");
}

}  // namespace tremula

NB_MODULE(_engine, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  module.doc() = "Tremula's compiler and runtime. Private: the front ends are the public API.";
  nb::set_leak_warnings(false);  // executors commonly live until the interpreter exits
  tremula::bind_errors(module);
  module.def("is_forked", tremula::is_forked, "Whether this process is a forked child.");
  tremula::bind_alignment(module);
  tremula::bind_graph(module);
  tremula::bind_step(module);
  tremula::bind_executable(module);
  tremula::bind_cache(module);
  tremula::bind_export(module);
  tremula::bind_stablehlo(module);
  tremula::bind_twister(module);
  tremula::bind_profile(module);
  tremula::bind_ctrl_c(module);
  tremula::bind_guards(module);
  tremula::bind_disguises(module);
  tremula::bind_hooks(module);
  tremula::bind_launcher(module);
}
