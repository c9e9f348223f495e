// Lays programs side by side that differ only in their sizes, so that Python can fit those to
// formulas, and then build the same nodes with other sizes.

#include <algorithm>

#include "bindings/bindings.h"
#include "ir/builder.h"
#include "ir/ops.h"
#include "ir/rewriter.h"
#include "ir/value_map.h"

namespace tremula {
namespace {

using Programs = std::vector<std::shared_ptr<Program>>;

bool is_scalar_constant(const Node& node) { return node.op == Op::Constant && !node.attrs.literal; }

/// The attributes that must be equal at all sizes.
Attrs fixed_attrs(const Node& node) {
  Attrs attrs = node.attrs;
  attrs.offsets = attrs.steps = {};
  attrs.limit = 0;
  attrs.literal = nullptr;
  if (is_scalar_constant(node)) attrs.scalar = {};
  if (node.op == Op::Check) attrs.message = {};  // which may name a size
  for (Type& result : attrs.results) std::ranges::fill(result.shape, 0);
  return attrs;
}

/// Finds the first node at which two programs differ in more than sizes.
class Comparison {
 public:
  Value first_difference(const Block& a, const Block& b) {
    for (size_t n = 0; n < std::min(a.nodes.size(), b.nodes.size()); ++n) {
      const Node& node = *a.nodes[n];
      if (!are_alike(node, *b.nodes[n])) return &node;
      if (Value inner = node.body ? first_difference(*node.body, *b.nodes[n]->body) : nullptr)
        return inner;
      partners_[&node] = b.nodes[n].get();
    }
    if (a.nodes.size() == b.nodes.size() && correspond(a.results, b.results)) return nullptr;
    return a.nodes.size() > b.nodes.size() ? a.nodes.back().get() : b.nodes.back().get();
  }

 private:
  bool correspond(const std::vector<Value>& a, const std::vector<Value>& b) const {
    return std::ranges::equal(a, b, {}, [&](Value value) { return partners_.at(value); });
  }

  bool are_alike(const Node& a, const Node& b) const {
    const auto& first = a.attrs.literal;
    const auto& second = b.attrs.literal;
    return a.op == b.op && a.dtype() == b.dtype() && a.rank() == b.rank() &&
           correspond(a.operands, b.operands) && fixed_attrs(a) == fixed_attrs(b) &&
           (first && second ? *first == *second : first == second);
  }

  ValueMap<Value> partners_;
};

/// The same node of each program. Nodes are numbered through all blocks.
struct AlignedNode {
  std::vector<Value> nodes;
  int64_t number = 0;
  Dims operands;
  std::vector<AlignedNode> body;
  Dims body_results;

  const Node& model() const { return *nodes.back(); }

  /// For each entry of a node's list, its value in each program.
  std::vector<Dims> by_entry(const auto& list_of) const {
    std::vector<Dims> entries(list_of(model()).size());
    for (Value node : nodes) {
      for (size_t k = 0; k < entries.size(); ++k) entries[k].push_back(list_of(*node)[k]);
    }
    return entries;
  }

  bool varies() const {
    return !std::ranges::all_of(nodes, [&](Value node) {
      const Attrs& attrs = model().attrs;
      return node->type == model().type && node->attrs.offsets == attrs.offsets &&
             node->attrs.steps == attrs.steps && node->attrs.limit == attrs.limit &&
             node->attrs.scalar == attrs.scalar && node->attrs.results == attrs.results;
    });
  }
};

class Aligner {
 public:
  /// Fills in the body of `parent`.
  void align(const std::vector<const Block*>& blocks, AlignedNode& parent) {
    for (size_t n = 0; n < blocks.back()->nodes.size(); ++n) {
      AlignedNode& aligned = parent.body.emplace_back();
      std::vector<const Block*> bodies;
      for (const Block* block : blocks) {
        aligned.nodes.push_back(block->nodes.at(n).get());
        bodies.push_back(aligned.nodes.back()->body.get());
      }
      aligned.operands = numbers_of(aligned.model().operands);
      if (bodies.back()) align(bodies, aligned);
      numbers_[&aligned.model()] = aligned.number = count_++;
    }
    parent.body_results = numbers_of(blocks.back()->results);
  }

 private:
  Dims numbers_of(const std::vector<Value>& values) const {
    Dims numbers;
    for (Value value : values) numbers.push_back(numbers_.at(value));
    return numbers;
  }

  ValueMap<int64_t> numbers_;
  int64_t count_ = 0;
};

std::pair<std::vector<AlignedNode>, Dims> align(const Programs& programs) {
  std::vector<const Block*> blocks;
  for (const auto& program : programs) blocks.push_back(&program->main);
  AlignedNode main;
  Aligner().align(blocks, main);
  return {std::move(main.body), std::move(main.body_results)};
}

void bind_aligned_node(nb::module_& module) {
  using A = const AlignedNode&;
  nb::class_<AlignedNode>(module, "AlignedNode", "It is valid for as long as its programs live.")
      .def_ro("number", &AlignedNode::number)
      .def_ro("operands", &AlignedNode::operands)
      .def_prop_ro("body", [](A a) { return a.body; })
      .def_ro("body_results", &AlignedNode::body_results)
      .def_prop_ro("varies", &AlignedNode::varies)
      .def_prop_ro("op", [](A a) { return definition(a.model().op).name; })
      .def_prop_ro("function", [](A a) { return definition(a.model().attrs.fn).name; })
      .def_prop_ro("dtype", [](A a) { return a.model().dtype(); })
      .def_prop_ro("shape", [](A a) { return a.model().shape(); })
      .def_prop_ro("line", [](A a) { return location_of(a.model()); })
      .def_prop_ro("id", [](A a) { return a.model().attrs.id; })
      .def_prop_ro("axes", [](A a) { return a.model().attrs.axes; })
      .def_prop_ro("stride", [](A a) { return a.model().attrs.stride; })
      .def_prop_ro("dilation", [](A a) { return a.model().attrs.dilation; })
      .def_prop_ro("message", [](A a) { return a.model().attrs.message; })
      .def_prop_ro("reducer", [](A a) { return name_of(a.model().attrs.reducer); })
      .def_prop_ro("subscripts", [](A a) { return a.model().attrs.subscripts; })
      .def_prop_ro("yields", [](A a) { return a.model().attrs.yields; })
      .def_prop_ro("result_types", [](A a) { return a.model().attrs.results; })
      .def_prop_ro("extents", [](A a) { return a.by_entry([](auto& n) { return n.shape(); }); })
      .def_prop_ro("offsets",
                   [](A a) { return a.by_entry([](auto& n) { return n.attrs.offsets; }); })
      .def_prop_ro("steps", [](A a) { return a.by_entry([](auto& n) { return n.attrs.steps; }); })
      .def_prop_ro("limits",
                   [](A a) { return a.by_entry([](auto& n) { return Dims{n.attrs.limit}; })[0]; })
      .def(
          "result_extents",
          [](A a, size_t k) {
            return a.by_entry([&](auto& n) { return n.attrs.results.at(k).shape; });
          },
          "Of a host call.")
      .def_prop_ro("scalars", [](A a) {
        nb::list scalars;
        for (Value node : a.nodes) {
          const Scalar scalar = node->attrs.scalar;
          scalars.append(is_float(node->dtype()) ? nb::cast(scalar.real)
                                                 : nb::cast(scalar.integer));
        }
        return scalars;
      });
}

}  // namespace

void bind_alignment(nb::module_& module) {
  using namespace nb::literals;
  bind_aligned_node(module);
  module.def("remove_dead_nodes", remove_dead_nodes);
  module.def(
      "first_difference",
      [](const Program& a, const Program& b) -> std::optional<std::string> {
        Value node = Comparison().first_difference(a.main, b.main);
        return node ? std::optional(location_of(*node)) : std::nullopt;
      },
      "The source line at which two programs first differ in more than sizes, or None.");
  module.def("align", align, "Gives the main block's nodes, and the numbers of its results.");

  constexpr auto kBorrowed = nb::rv_policy::reference;
  nb::class_<Builder>(module, "Builder", "The part of a Graph that copies aligned nodes.")
      .def("take_origin", [](Builder& b, const AlignedNode& a) { b.origin = a.model().origin; })
      .def(
          "like",
          [](Builder& b, const AlignedNode& a, std::vector<Value> operands, Dims shape,
             std::optional<int64_t> limit) {
            Attrs attrs = a.model().attrs;
            attrs.limit = limit.value_or(attrs.limit);
            b.origin = a.model().origin;
            return b.add(a.model().op, {a.model().dtype(), std::move(shape)}, std::move(operands),
                         std::move(attrs));
          },
          "model"_a, "operands"_a, "shape"_a, "limit"_a = nb::none(), kBorrowed)
      .def(
          "loop_like",
          [](Builder& b, const AlignedNode& a, std::vector<Value> carries, int64_t limit,
             const nb::callable& fill) {
            auto body = b.nested([&] { return nb::cast<std::vector<Value>>(fill()); });
            Attrs attrs = a.model().attrs;
            attrs.limit = limit;
            b.origin = a.model().origin;
            return b.add_with_results(Op::Loop, std::move(carries), attrs, std::move(body));
          },
          kBorrowed);
}

}  // namespace tremula
