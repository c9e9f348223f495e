#include "export/export.h"

#include <nanobind/stl/filesystem.h>

#include "bindings/bindings.h"
#include "codegen/cache_entry.h"
#include "ir/error.h"

namespace tremula {
namespace {

void* data_of(const Array& array, const NamedType& wanted) {
  const Type type = type_of(array);
  if (type == wanted.type) return array.data();
  throw UserError(cat("'", wanted.name, "' is ", wanted.type, " in the export, not ", type, "."));
}

std::vector<void*> data_of(const std::vector<Array>& arrays, const std::vector<NamedType>& wanted) {
  require(arrays.size() == wanted.size(), "expected ", wanted.size(), " arrays");
  std::vector<void*> data(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) data[i] = data_of(arrays[i], wanted[i]);
  return data;
}

std::vector<Dims> run_export(Export& loaded, const std::vector<Array>& inputs,
                             const std::vector<Array>& outputs) {
  std::vector<NamedType> wanted = loaded.inputs();
  require(inputs.size() == wanted.size(), "expected ", wanted.size(), " arrays");
  std::vector<Dims> shapes;
  for (size_t i = 0; i < inputs.size(); ++i) {
    shapes.push_back(type_of(inputs[i]).shape);
    if (loaded.has_varying_sizes()) wanted[i].type.shape = shapes[i];  // `run` checks it
  }
  return loaded.run(data_of(inputs, wanted), shapes, data_of(outputs, loaded.outputs()),
                    {.poll = check_signals});
}

}  // namespace

void bind_export(nb::module_& module) {
  using namespace nb::literals;
  using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

  nb::class_<NamedType>(module, "NamedType")
      .def_ro("name", &NamedType::name)
      .def_ro("type", &NamedType::type);

  nb::class_<Export>(module, "Export", "See src/export/export.h.")
      .def(
          "__init__",
          [](Export* self, const std::filesystem::path& path) {
            new (self) Export(path, {.cache_directory = cache_directory(),
                                     .progress = [](auto, auto) { check_signals(); }});
          },
          WithoutGil())
      .def_static("check", &Export::check, WithoutGil())
      .def_prop_ro("inputs", &Export::inputs)
      .def_prop_ro("outputs", &Export::outputs)
      .def_prop_ro("variables", &Export::variables)
      .def("run", run_export, "inputs"_a, "outputs"_a.noconvert(), WithoutGil())
      .def(
          "read_into",
          [](const Export& self, const std::string& name, const Array& array) {
            self.read(name, data_of(array, self.variable(name)));
          },
          "name"_a, "out"_a.noconvert())
      .def("write",
           [](Export& self, const std::string& name, const Array& array) {
             self.write(name, data_of(array, self.variable(name)));
           })
      .def("save", &Export::save, WithoutGil());
}

}  // namespace tremula
