#include "compiler/executable.h"

#include "bindings/bindings.h"
#include "ir/error.h"

namespace tremula {
namespace {

using namespace nb::literals;

using Addresses = std::vector<uintptr_t>;
using HostFunction = std::function<void(int64_t id, Addresses operands, Addresses results)>;

/// Lets Ctrl-C through.
void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

Addresses as_numbers(std::span<void* const> pointers) {
  Addresses numbers;
  for (void* pointer : pointers) numbers.push_back(reinterpret_cast<uintptr_t>(pointer));
  return numbers;
}

template <class Expected>
std::vector<void*> checked_data(const std::vector<Array>& arrays, size_t count, Expected expected) {
  require(arrays.size() == count, "expected ", count, " arrays, not ", arrays.size());
  std::vector<void*> data;
  for (const Array& array : arrays) {
    const Type& type = expected(data.size());
    require(type_of(array) == type, "array ", data.size(), " is not ", type);
    data.push_back(array.data());
  }
  return data;
}

void run(Executable& executable, const std::vector<Array>& inputs,
         const std::vector<Array>& outputs, const HostFunction& host,
         const std::function<void()>& poll) {
  const Program& program = executable.program();
  const auto& results = program.main.results;
  const auto in = checked_data(inputs, program.inputs.size(),
                               [&](size_t i) -> auto& { return program.inputs[i]; });
  const auto out =
      checked_data(outputs, results.size(), [&](size_t i) -> auto& { return results[i]->type; });
  const Callbacks callbacks{[&](int64_t id, auto operands, auto given) {
                              host(id, as_numbers(operands), as_numbers(given));
                            },
                            poll ? poll : check_signals};
  const nb::gil_scoped_release released;
  executable.run(in, out, callbacks);
}

}  // namespace

void bind_executable(nb::module_& module) {
  nb::class_<State>(module, "State", "See src/runtime/state.h.")
      .def("__init__",
           [](State* self, std::string directory, std::map<std::string, int64_t> prefixes) {
             new (self) State({std::move(directory), std::move(prefixes)});
           })
      .def("write", [](State& state, const std::string& name,
                       const Array& array) { state.write(name, type_of(array), array.data()); })
      .def(
          "read_into",
          [](const State& state, const std::string& name, const Array& array) {
            state.read(name, type_of(array), array.data());
          },
          "name"_a, "out"_a.noconvert())
      .def("variables",
           [](const State& state) {
             std::vector<std::pair<std::string, Type>> all;
             for (auto& [name, type] : state.variables()) all.emplace_back(name, type);
             return all;
           })
      .def_prop_ro("bytes", &State::bytes);

  nb::class_<Executable>(module, "Executable", "See src/compiler/executable.h.")
      .def(
          "__init__",
          [](Executable* self, const std::shared_ptr<Program>& program,
             const std::shared_ptr<State>& state, bool interpret, bool winograd, bool recompute,
             const std::tuple<std::string, std::string, size_t>& cache,
             const std::function<void(std::string_view, double)>& progress) {
            const CompileOptions options{.winograd = winograd,
                                         .recompute = recompute,
                                         .cache = std::make_from_tuple<CacheOptions>(cache),
                                         .interpret = interpret,
                                         .progress = [&](std::string_view phase, double done) {
                                           check_signals();
                                           progress(phase, done);
                                         }};
            const nb::gil_scoped_release released;
            new (self) Executable(program, state, options);
          },
          "program"_a, "state"_a, "interpret"_a, "winograd"_a, "recompute"_a, "cache"_a,
          "progress"_a)
      .def(
          "run", run, "inputs"_a, "outputs"_a.noconvert(), "host"_a.none(), "poll"_a = nb::none(),
          "Runs without the GIL. `host` gets a function's number and its arrays' addresses. `poll` "
          "is called now and then, in place of the signal handlers.")
      .def_prop_ro("kernels", [](const Executable& e) { return e.plan().kernels.size(); })
      .def_prop_ro("arena_bytes", [](const Executable& e) { return e.plan().arena_bytes(); })
      .def("plan_text", [](const Executable& e) { return e.plan().text(); });
}

}  // namespace tremula
