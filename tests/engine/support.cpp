#include "support.h"

#include <cmath>
#include <cstring>

#include "fuzz/guard_pages.h"

namespace tremula {
namespace {

std::vector<void*> addresses(Tensors& tensors) {
  std::vector<void*> pointers;
  pointers.reserve(tensors.size());
  for (Tensor& tensor : tensors) pointers.push_back(tensor.data());
  return pointers;
}

/// The variables after a call and, unless a check fails, its outputs and host functions' operands.
Tensors observe(Executable& executable, State& state, const Tensors& inputs) {
  std::map<int64_t, Value> calls;
  walk(executable.program().main, [&](Value node) {
    if (node->op == Op::HostCall) calls[node->attrs.id] = node;
  });
  Tensors seen;
  std::mt19937 random(2);
  auto host = [&](int64_t id, std::span<void* const> operands, std::span<void* const> results) {
    for (size_t i = 0; i < operands.size(); ++i)
      seen.emplace_back(calls.at(id)->operands[i]->type, operands[i]);
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor given = small_numbers(calls.at(id)->attrs.results[i], random);
      std::memcpy(results[i], given.data(), given.type().bytes());
    }
  };
  // Between calls, the state keeps the bound variables too.
  const std::vector<Variable>& variables = executable.program().variables;
  Tensors given = inputs;
  for (const Variable& variable : variables) {
    if (variable.is_bound)
      state.read(variable.name, variable.type, given.emplace_back(variable.type).data());
  }
  Tensors outputs;
  for (Value result : executable.program().main.results) outputs.emplace_back(result->type);
  try {
    executable.run(addresses(given), addresses(outputs), {host});
    seen.insert(seen.begin(), outputs.begin(), outputs.end());
    seen.push_back(tensor_of(DType::Bool, {true}));
  } catch (const UserError&) {
    seen.clear();
  }
  auto bound = given.begin() + std::ssize(inputs);
  for (const Variable& variable : variables) {
    if (variable.is_bound) state.write(variable, (bound++)->data());
    state.read(variable.name, variable.type, seen.emplace_back(variable.type).data());
  }
  return seen;
}

}  // namespace

Tensor small_numbers(const Type& type, std::mt19937& random) {
  Tensor tensor(type);
  for (int64_t i = 0; i < type.elements(); ++i) {
    const int number = static_cast<int>(random() % 8) - (is_signed(type.dtype) ? 3 : 0);
    tensor.set(i, Scalar::of(type.dtype == DType::Bool ? number % 2 : number, type.dtype));
  }
  return tensor;
}

Tensor tensor_of(DType dtype, const std::vector<double>& elements) {
  Tensor tensor({dtype, {std::ssize(elements)}});
  for (int64_t i = 0; i < std::ssize(elements); ++i) tensor.set(i, Scalar::of(elements[i], dtype));
  return tensor;
}

std::vector<double> elements_of(const Tensor& tensor) {
  std::vector<double> elements(tensor.type().elements());
  for (int64_t i = 0; i < std::ssize(elements); ++i) {
    elements[i] = convert(tensor.get(i), tensor.type().dtype, DType::F64).real;
  }
  return elements;
}

void require_equal(const Tensor& got, const Tensor& wanted, double tolerance, size_t number) {
  if (got == wanted) return;
  const std::vector<double> a = elements_of(got);
  const std::vector<double> b = elements_of(wanted);
  require(a.size() == b.size(), "result ", number, " is ", got.type(), ", not ", wanted.type());
  for (int64_t i = 0; i < std::ssize(a); ++i) {
    const bool close =
        a[i] == b[i] || (std::isnan(a[i]) && std::isnan(b[i])) ||
        (std::isfinite(b[i]) && std::abs(a[i] - b[i]) <= tolerance * (1 + std::abs(b[i])));
    require(close && got.get(i).integer == wanted.get(i).integer, "element ", i, " of result ",
            number, ", ", got.type(), ", is ", a[i], ", not ", b[i]);
  }
}

std::shared_ptr<const Program> borrowed(const Program& program) {
  return {&program, [](const Program*) {}};
}

Tensors call(Executable& executable, Tensors inputs, const Callbacks& callbacks) {
  Tensors outputs;
  for (Value result : executable.program().main.results) outputs.emplace_back(result->type);
  executable.run(addresses(inputs), addresses(outputs), callbacks);
  return outputs;
}

std::vector<Target> test_targets() {
  const Target host = Target::host();
  std::vector targets(3, host);
  targets[1].threads = 3;
  targets[1].l1_bytes = 1 << 10;
  targets[1].l2_bytes = 8 << 10;
  targets[2].threads = 1;
  targets[2].dot = -1;
  targets[2].vectors =
      host.vectors == Target::Vectors::Avx512 ? Target::Vectors::Avx2 : Target::Vectors::Portable;
  return targets;
}

void check_against_interpreter(const Program& program, const CompileOptions& options,
                               double tolerance) {
  std::mt19937 random(1);
  const auto state = std::make_shared<State>();
  const auto reference_state = std::make_shared<State>();
  for (const Variable& variable : program.variables) {
    const Type& type = variable.type;
    if (variable.role == VariableRole::Optimizer) continue;
    Tensor initial = small_numbers(type, random);
    if (variable.role == VariableRole::Setting)
      initial = tensor_of(DType::F64, std::vector(type.elements(), 0.25));
    if (variable.name == "loss_scale") initial.set(0, {.real = 2});
    state->write(variable, initial.data());
    reference_state->write(variable, initial.data());
  }
  if (!options.cache_directory.empty()) {
    const Executable filling_the_cache(borrowed(program), std::make_shared<State>(), options);
  }
  Executable compiled(borrowed(program), state, options);
  Executable reference(borrowed(program), reference_state, {.interpret = true});
  for (int call = 0; call < 2; ++call) {
    Tensors inputs;
    for (const Type& type : program.inputs) inputs.push_back(small_numbers(type, random));
    for (const Variable& variable : program.variables) {
      if (call == 0 || variable.role != VariableRole::Model || random() % 4) continue;
      const Tensor changed = small_numbers(variable.type, random);
      state->write(variable, changed.data());
      reference_state->write(variable, changed.data());
    }
    const Tensors got = observe(compiled, *state, inputs);
    const Tensors wanted = observe(reference, *reference_state, inputs);
    if (tolerance == kAnyValues) break;
    require(got.size() == wanted.size(), "the checks or host calls differ");
    for (size_t i = 0; i < got.size(); ++i) require_equal(got[i], wanted[i], tolerance, i);
  }
  run_kernels_between_guard_pages(compiled);
}

int count_nodes(const Program& program, Op op) {
  int count = 0;
  walk(program.main, [&](Value node) { count += node->op == op; });
  return count;
}

}  // namespace tremula
