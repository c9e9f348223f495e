#include <unordered_map>
#include <unordered_set>

#include "bindings/bindings.h"
#include "compiler/constants.h"
#include "ir/builder.h"
#include "ir/fragment.h"
#include "ir/interpreter.h"
#include "ir/limits.h"
#include "ir/ops.h"
#include "ir/text.h"

namespace tremula {
namespace {

using namespace nb::literals;

/// A builder that keeps its program alive, and within the limits.
struct Graph : Builder {
  explicit Graph(int64_t most_nodes, std::shared_ptr<Program> owned = std::make_shared<Program>())
      : Builder(*owned), program(std::move(owned)), most_nodes_(most_nodes) {}

  /// As `declare`, whose search takes too long for a model's thousands of variables.
  int64_t number_of(Variable variable) {
    const auto [entry, is_new] = numbers_.emplace(variable.name, program->variables.size());
    if (is_new) program->variables.push_back(std::move(variable));
    return entry->second;
  }

  std::shared_ptr<Program> program;

 private:
  Value append(Node node) override {
    check_limits(node, ++count_, depth(), most_nodes_);
    return Builder::append(std::move(node));
  }

  int64_t most_nodes_;
  int64_t count_ = 0;
  std::unordered_map<std::string, int64_t> numbers_;  // of the variables, by name
};

Scalar to_scalar(nb::handle number, DType dtype) {
  if (int64_t whole = 0;
      !nb::isinstance<nb::float_>(number) && nb::try_cast(nb::int_(number), whole)) {
    return convert({.integer = whole}, DType::I64, dtype);
  }
  return Scalar::of(nb::cast<double>(number), dtype);
}

/// The variables that a value is computed from, or none if it needs more, such as an input.
std::optional<std::vector<std::string>> variables_behind(const Graph& g, Value value) {
  std::vector<std::string> names;
  std::unordered_set<Value> seen = {value};
  for (std::vector pending = {value}; !pending.empty();) {
    Value node = pending.back();
    pending.pop_back();
    if (node->op == Op::Read) {
      names.push_back(g.program->variables[node->attrs.id].name);
    } else if (!definition(node->op).evaluate) {
      return std::nullopt;
    }
    for (Value operand : node->operands) {
      if (seen.insert(operand).second) pending.push_back(operand);
    }
  }
  return names;
}

void bind_types(nb::module_& module) {
  nb::enum_<DType> dtype(module, "DType");
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i)
    dtype.value(std::string(name_of(static_cast<DType>(i))).c_str(), static_cast<DType>(i));

  nb::class_<Type>(module, "Type")
      .def(nb::init<DType, Dims>())
      .def_ro("dtype", &Type::dtype)
      .def_ro("shape", &Type::shape);

  nb::enum_<VariableRole> role(module, "Role");
  for (size_t i = 0; i < kRoleNames.size(); ++i)
    role.value(std::string(kRoleNames[i]).c_str(), static_cast<VariableRole>(i));

  nb::class_<Variable>(module, "Variable", "See src/ir/graph.h.")
      .def(nb::init<std::string, Type, VariableRole, bool>(), "name"_a, "type"_a, "role"_a,
           "is_bound"_a)
      .def_ro("name", &Variable::name)
      .def_ro("type", &Variable::type)
      .def_ro("role", &Variable::role)
      .def_ro("is_bound", &Variable::is_bound);

  nb::class_<Subscript>(module, "Subscript")
      .def(nb::init<int64_t, int64_t, int64_t, int64_t, int64_t, int64_t>(), "label"_a,
           "tap"_a = -1, "stride"_a = 1, "dilation"_a = 1, "padding"_a = 0, "indices"_a = 0)
      .def_ro("label", &Subscript::label)
      .def_ro("tap", &Subscript::tap)
      .def_ro("indices", &Subscript::indices);

  nb::enum_<Yield>(module, "Yield")
      .value("Carry", Yield::Carry)
      .value("Stack", Yield::Stack)
      .value("Sum", Yield::Sum)
      .value("Last", Yield::Last);

  nb::class_<Node>(module, "Node", "A value. It is valid for as long as its graph lives.")
      .def_prop_ro("dtype", &Node::dtype)
      .def_prop_ro("shape", &Node::shape)
      .def_prop_ro("is_constant", is_constant)
      .def(
          "evaluate_into",
          [](Value node, const Array& out) {
            require(is_constant(node) && type_of(out) == node->type, "expected a constant ",
                    type_of(out));
            compute_constant(node, out.data());
          },
          "out"_a.noconvert());

  nb::class_<Fragment>(module, "Fragment", "See src/ir/fragment.h.")
      .def_static("signature",
                  [](const std::vector<Value>& operands) -> std::optional<nb::bytes> {
                    const std::optional<Dims> words = Fragment::signature(operands);
                    if (!words) return std::nullopt;
                    return nb::bytes(words->data(), words->size() * sizeof(int64_t));
                  })
      .def_prop_ro("has_checks", &Fragment::has_checks);

  nb::class_<Program>(module, "Program")
      .def_ro("inputs", &Program::inputs)
      .def_ro("variables", &Program::variables)
      .def_prop_ro("outputs",
                   [](const Program& program) {
                     std::vector<Type> types;
                     types.reserve(program.main.results.size());
                     for (Value result : program.main.results) types.push_back(result->type);
                     return types;
                   })
      .def_prop_ro("host_calls",
                   [](const Program& program) {
                     std::vector<std::string> names;
                     for (Value call : host_calls(program)) names.push_back(call->attrs.message);
                     return names;
                   })
      .def("text", &to_text, "with_literals"_a = true, "with_folders"_a = true)
      .def_static("parse",
                  [](std::string_view text) { return std::make_shared<Program>(parse(text)); });
}

}  // namespace

void bind_graph(nb::module_& module) {
  bind_types(module);
  constexpr auto kBorrowed = nb::rv_policy::reference;
  module.attr("MAX_NODES") = kMaxNodes;
  nb::class_<Graph, Builder>(module, "Graph", "Builds a program. See src/ir/builder.h.")
      .def(nb::init<int64_t>())
      .def("set_origin",
           [](Graph& g, std::string line, std::string layer, int stage, int ipu, int region,
              bool backward) {
             Origin origin{std::move(line), std::move(layer), stage, ipu, region, backward};
             if (!g.origin || *g.origin != origin)
               g.origin = std::make_shared<Origin>(std::move(origin));
           })
      .def("finish",
           [](Graph& g, std::vector<Value> results) {
             g.program->main.results = std::move(results);
             return g.program;
           })
      .def("variables_behind", variables_behind)
      .def_prop_ro("position", [](Graph& g) { return g.block().nodes.size(); })
      .def("fragment",
           [](Graph& g, size_t start, const std::vector<Value>& operands,
              const std::vector<Value>& results) {
             return Fragment::of(g.block(), start, operands, results);
           })
      .def(
          "copy",
          [](Graph& g, const Fragment& fragment, const std::vector<Value>& operands) {
            return fragment.copy(g, operands);
          },
          kBorrowed)
      .def(
          "input",
          [](Graph& g, const Type& type) { return g.outermost([&] { return g.input(type); }); },
          kBorrowed)
      .def("declare", &Graph::number_of)
      .def("read", &Graph::read, kBorrowed)
      .def("write", &Graph::write)
      .def(
          "scalar",
          [](Graph& g, DType dtype, nb::handle number) {
            return g.scalar(dtype, to_scalar(number, dtype));
          },
          kBorrowed)
      .def(
          "literal",
          [](Graph& g, const Array& array) {
            return g.outermost([&] { return g.literal(Tensor(type_of(array), array.data())); });
          },
          kBorrowed)
      .def("iota", &Graph::iota, kBorrowed)
      .def(
          "apply",
          [](Graph& g, std::string_view name, std::vector<Value> operands,
             std::optional<DType> to) {
            const std::optional<Fn> fn = fn_named(name);
            if (!fn) throw InternalError(cat("unknown function ", name));
            return g.apply(*fn, std::move(operands), to);
          },
          "name"_a, "operands"_a, "to"_a = nb::none(), kBorrowed)
      .def("reshape", &Graph::reshape, kBorrowed)
      .def("transpose", &Graph::transpose, kBorrowed)
      .def("broadcast", &Graph::broadcast, kBorrowed)
      .def("slice", &Graph::slice, kBorrowed)
      .def(
          "pad",
          [](Graph& g, Value x, Dims offsets, Dims steps, Dims shape, nb::handle fill) {
            // Even one that adds nothing is kept for `simplify`, since at other sizes it may add.
            return g.add(Op::Pad, {x->dtype(), std::move(shape)}, {x},
                         {.offsets = std::move(offsets),
                          .steps = std::move(steps),
                          .scalar = to_scalar(fill, x->dtype())});
          },
          kBorrowed)
      .def("window", &Graph::window, kBorrowed)
      .def("piece", &Graph::piece, kBorrowed)
      .def(
          "loop",
          [](Graph& g, int64_t iterations, std::vector<Value> carries, std::vector<Yield> yields,
             const nb::callable& body) {
            return g.loop(iterations, std::move(carries), std::move(yields),
                          [&](Value counter, const std::vector<Value>& carried) {
                            return nb::cast<std::vector<Value>>(
                                body(nb::cast(counter, nb::rv_policy::reference),
                                     nb::cast(carried, nb::rv_policy::reference)));
                          });
          },
          kBorrowed)
      .def("exit", [](Graph& g, Value condition) { g.add(Op::Exit, {}, {condition}); })
      .def(
          "when",
          [](Graph& g, Value condition, std::vector<Value> otherwise, const nb::callable& body) {
            return g.when(condition, std::move(otherwise),
                          [&] { return nb::cast<std::vector<Value>>(body()); });
          },
          kBorrowed)
      .def(
          "all_gather",
          [](Graph& g, Value x, int64_t replicas) {
            return g.add(Op::AllGather, {x->dtype(), prepend(replicas, x->shape())}, {x});
          },
          kBorrowed)
      .def("concat", &Graph::concat, kBorrowed)
      .def("update", &Graph::update, kBorrowed)
      .def("gather", &Graph::gather, kBorrowed)
      .def(
          "scatter",
          [](Graph& g, Value x, Value indices, Value updates, int axis, std::string_view reducer) {
            return g.scatter(x, indices, updates, axis, reducer_named(reducer));
          },
          kBorrowed)
      .def(
          "reduce",
          [](Graph& g, Value x, Dims axes, std::string_view reducer) {
            return g.reduce(x, std::move(axes), reducer_named(reducer));
          },
          kBorrowed)
      .def(
          "scan",
          [](Graph& g, Value x, int axis, std::string_view reducer) {
            return g.scan(x, axis, reducer_named(reducer));
          },
          kBorrowed)
      .def("argsort", &Graph::argsort, kBorrowed)
      .def("cholesky", &Graph::cholesky, kBorrowed)
      .def("solve_triangular", &Graph::solve_triangular, kBorrowed)
      .def("contract", &Graph::contract, kBorrowed)
      .def("bound", &Graph::bound, kBorrowed)
      .def(
          "unbound",
          [](Graph& g, Value x, int axis, nb::handle fill) {
            return g.unbound(x, axis, to_scalar(fill, x->dtype()));
          },
          kBorrowed)
      .def("regroup", &Graph::regroup, kBorrowed)
      .def("derive_key", &Graph::derive_key, kBorrowed)
      .def("random_bits", &Graph::random_bits, kBorrowed)
      .def("check",
           [](Graph& g, Value x, int64_t limit, std::string message) {
             g.add(Op::Check, {}, {x}, {.limit = limit, .message = std::move(message)});
           })
      .def(
          "host_call",
          [](Graph& g, int64_t id, std::string name, std::vector<Value> operands,
             std::vector<Type> results) {
            return g.add_with_results(
                Op::HostCall, std::move(operands),
                {.id = id, .results = std::move(results), .message = std::move(name)});
          },
          kBorrowed);
}

}  // namespace tremula
