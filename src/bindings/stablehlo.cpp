#include "stablehlo/stablehlo.h"

#include "bindings/bindings.h"
#include "compiler/executable.h"
#include "ir/ops.h"
#include "ir/verifier.h"
#include "passes/attention.h"

namespace tremula {

void bind_stablehlo(nb::module_& module) {
  using namespace nb::literals;

  nb::class_<StableHlo>(module, "StableHlo", "See src/stablehlo/stablehlo.h.")
      .def_ro("text", &StableHlo::text)
      .def_ro("written", &StableHlo::written)
      .def_prop_ro("host_calls",
                   [](const StableHlo& printed) {
                     std::vector<std::pair<int64_t, std::vector<Type>>> calls;
                     calls.reserve(printed.host_calls.size());
                     for (const auto& [function, results] : printed.host_calls)
                       calls.emplace_back(function, results);
                     return calls;
                   })
      .def("raise_failure", [](const StableHlo& printed, int64_t code, int64_t culprit) {
        const auto& [message, where] = printed.checks.at(code - 1);
        throw check_failure(message, where, culprit);
      });

  module.def(
      "to_stablehlo",
      [](const Program& program, int64_t fold_budget_bytes, std::string host_call_target,
         int64_t devices, bool are_batches, bool tf32_products, bool tf32_convolutions,
         bool cudnn_attention) {
        const nb::gil_scoped_release released;
        verify(program);
        Program folded = fold(program, {.fold_budget_bytes = fold_budget_bytes});
        if (cudnn_attention) folded = fuse_attention(folded);
        return to_stablehlo(folded, {std::move(host_call_target),
                                     devices,
                                     are_batches,
                                     {tf32_products, tf32_convolutions}});
      },
      "program"_a, "fold_budget_bytes"_a, "host_call_target"_a, "devices"_a, "are_batches"_a,
      "tf32_products"_a = false, "tf32_convolutions"_a = false, "cudnn_attention"_a = false);
  module.def(
      "describe",
      [](const Array& array) {
        return std::pair{type_of(array), reinterpret_cast<uintptr_t>(array.data())};
      },
      nb::arg().noconvert(), "A dense array's type and address.");
}

}  // namespace tremula
