#include "ir/graph.h"

#include <algorithm>
#include <set>
#include <unordered_set>

#include "ir/ops.h"

namespace tremula {

void walk(const Block& block, const std::function<void(Value)>& visit) {
  for (const auto& node : block.nodes) {
    if (node->body) walk(*node->body, visit);
    visit(node.get());
  }
}

bool is_view(Value node) { return definition(node->op).kind == OpKind::View; }
bool is_pure(Value node) { return is_view(node) || definition(node->op).kind == OpKind::Compute; }
bool has_value(Value node) { return is_pure(node) || definition(node->op).kind == OpKind::Source; }

std::vector<Value> host_calls(const Program& program) {
  std::set<std::string> names;
  std::vector<Value> calls;
  walk(program.main, [&](Value node) {
    if (node->op == Op::HostCall && names.insert(node->attrs.message).second) calls.push_back(node);
  });
  return calls;
}

bool has_effect(Value node) {
  if (node->op != Op::Loop) return definition(node->op).kind == OpKind::Effect;
  return std::ranges::any_of(node->body->nodes,
                             [](auto& inner) { return has_effect(inner.get()); });
}

bool scatters(Value node) {
  return node->op == Op::Scatter ||
         (node->op == Op::Contract &&
          std::ranges::any_of(node->attrs.subscripts[2], &Subscript::is_lookup));
}

std::vector<Value> inputs_of(Value node) {
  std::vector<Value> inputs = node->operands;
  if (!node->body) return inputs;
  std::unordered_set<Value> known(inputs.begin(), inputs.end());
  auto note = [&](const std::vector<Value>& used) {
    for (Value value : used) {
      if (known.insert(value).second) inputs.push_back(value);
    }
  };
  for (const auto& inner : node->body->nodes) {
    note(inputs_of(inner.get()));
    known.insert(inner.get());
  }
  note(node->body->results);
  return inputs;
}

Value view_source(Value node) {
  while (is_view(node)) node = node->operands[0];
  return node;
}

Value splat_of(Value node) {
  node = view_source(node);
  return node->op == Op::Constant && !node->attrs.literal ? node : nullptr;
}

bool is_splat(Value node, double value) {
  Value constant = splat_of(node);
  return constant && constant->attrs.scalar == Scalar::of(value, node->dtype());
}

std::vector<Type> result_types(const Node& node) {
  if (node.op != Op::Loop) return node.attrs.results;
  std::vector<Type> types;
  for (size_t i = 0; i < node.attrs.yields.size(); ++i) {
    Type& type = types.emplace_back(node.body->results[i]->type);
    if (node.attrs.yields[i] == Yield::Stack) type.shape[0] *= node.attrs.limit;
    if (node.attrs.yields[i] == Yield::Sum && node.attrs.workers) {
      type.shape = prepend(node.attrs.workers, type.shape);
    }
  }
  return types;
}

std::string location_of(const Node& node) { return node.origin ? node.origin->line : ""; }

std::string located(const Node& node) { return located(location_of(node)); }

}  // namespace tremula
