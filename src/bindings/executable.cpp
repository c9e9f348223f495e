#include "compiler/executable.h"

#include <algorithm>

#include "bindings/bindings.h"
#include "codegen/cache_entry.h"
#include "ir/error.h"

namespace tremula {
namespace {

using namespace nb::literals;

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
  require(std::ranges::none_of(program.variables, &Variable::is_bound), "use a Launcher");
  const auto& results = program.main.results;
  const auto in = checked_data(inputs, program.inputs.size(),
                               [&](size_t i) -> auto& { return program.inputs[i]; });
  const auto out =
      checked_data(outputs, results.size(), [&](size_t i) -> auto& { return results[i]->type; });
  const Callbacks callbacks{.host = with_addresses(host), .poll = poll ? poll : check_signals};
  const nb::gil_scoped_release released;
  executable.run(in, out, callbacks);
}

}  // namespace

void check_signals() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

HostFunctions with_addresses(const HostFunction& host) {
  return [&host](int64_t id, auto operands, auto results) {
    const std::optional<Addresses> lent = host(id, as_numbers(operands), as_numbers(results));
    for (size_t i = 0; lent && i < results.size(); ++i)
      results[i] = std::bit_cast<void*>(lent->at(i));
  };
}

void bind_executable(nb::module_& module) {
  nb::class_<State>(module, "State", "See src/runtime/state.h.")
      .def(
          "__init__",
          [](State* self, std::string directory, std::map<VariableRole, int64_t> variables,
             std::optional<int64_t> activations, std::optional<int64_t> accumulators) {
            new (self)
                State({std::move(directory), std::move(variables), activations, accumulators});
          },
          "directory"_a, "variables"_a, "activations"_a.none(), "accumulators"_a.none())
      .def(
          "write",
          [](State& state, const std::string& name, const Array& array, VariableRole role) {
            state.write({name, type_of(array), role}, array.data());
          },
          "name"_a, "array"_a, "role"_a)
      .def(
          "read_into",
          [](const State& state, const std::string& name, const Array& array) {
            state.read(name, type_of(array), array.data());
          },
          "name"_a, "out"_a.noconvert())
      .def("variables", &State::variables)
      .def_prop_ro("bytes", &State::bytes)
      .def_prop_ro("derived_bytes", &State::derived_bytes)
      .def_prop_ro("arena_bytes", &State::arena_bytes);

  nb::class_<KernelLibrary>(module, "KernelLibrary", "See src/codegen/machine_code.h.")
      .def(nb::init<>());

  nb::class_<Executable>(module, "Executable", "See src/compiler/executable.h.")
      .def(
          "__init__",
          [](Executable* self, const std::shared_ptr<Program>& program,
             const std::shared_ptr<State>& state, const std::shared_ptr<KernelLibrary>& library,
             bool interpret, bool winograd, bool recompute, int most_threads,
             const std::string& cache,
             const std::function<void(std::string_view, double)>& progress,
             const std::string& schedules, const decltype(CompileOptions::dump)& dump) {
            CompileOptions options{.winograd = winograd,
                                   .recompute = recompute,
                                   .cache_directory = cache_directory(cache),
                                   .library = library,
                                   .schedules = parse_schedules(schedules),
                                   .dump = dump,
                                   .interpret = interpret,
                                   .progress = [&](std::string_view phase, double done) {
                                     check_signals();
                                     progress(phase, done);
                                   }};
            if (most_threads > 0)
              options.target.threads = std::min(options.target.threads, most_threads);
            const nb::gil_scoped_release released;
            new (self) Executable(program, state, options);
          },
          "program"_a, "state"_a, "library"_a, "interpret"_a, "winograd"_a, "recompute"_a,
          "most_threads"_a, "cache"_a, "progress"_a, "schedules"_a = "",
          "dump"_a.none() = nb::none())
      .def(
          "run", run, "inputs"_a, "outputs"_a.noconvert(), "host"_a.none(),
          "poll"_a.none() = nb::none(),
          "Runs without the GIL. `host` gets a function's number and its arrays' addresses. `poll` "
          "is called now and then, in place of the signal handlers.")
      .def_prop_ro("kernels", [](const Executable& e) { return e.plan().kernels.size(); })
      .def_prop_ro("arena_bytes", [](const Executable& e) { return e.plan().arena_bytes(); })
      .def("plan_text", [](const Executable& e) { return e.plan().text(); });
}

}  // namespace tremula
