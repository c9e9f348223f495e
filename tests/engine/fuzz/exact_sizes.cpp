#include "exact_sizes.h"

#include <cstring>
#include <map>

#include "../support.h"
#include "ir/interpreter.h"
#include "ir/ops.h"
#include "ir/rewriter.h"
#include "ir/verifier.h"
#include "passes/passes.h"

namespace tremula {
namespace {

Tensor constant_value(Value node) {
  Tensors operands;
  for (Value operand : node->operands) operands.push_back(constant_value(operand));
  std::vector<const Tensor*> pointers;
  for (const Tensor& operand : operands) pointers.push_back(&operand);
  Tensor result(node->type);
  definition(node->op).evaluate(*node, pointers, result);
  return result;
}

/// Also takes tensors with no elements, which the verifier refuses.
class EmptyTensorBuilder : public Builder {
 public:
  using Builder::Builder;

 private:
  Value append(Node node) override {
    auto is_empty = [](Value x) { return x->type.elements() == 0; };
    if (is_empty(&node)) {
      node = {Op::Constant, node.type, {}, {.literal = std::make_shared<Tensor>(node.type)}};
    } else if (std::ranges::none_of(node.operands, is_empty)) {
      verify(node);
    } else if (node.op == Op::Reduce && node.attrs.reducer != Reducer::ArgMax) {
      return broadcast(scalar(node.dtype(), identity(node.attrs.reducer, node.dtype())),
                       node.shape(), {});
    }
    return block().nodes.emplace_back(std::make_unique<Node>(std::move(node))).get();
  }
};

class ExactSizer : public Rewriter {
 public:
  explicit ExactSizer(const Program& source) : Rewriter(source, make_builder<EmptyTensorBuilder>) {}

 private:
  Value rewrite(Value node) override {
    if (!is_pure(node)) return clone(node);
    const Values operands = mapped(node->operands);
    Value x = operands[0];
    auto length = [&](int k) { return constant_value(node->operands[k]).get(0).integer; };
    const Dims zeros(x->rank(), 0);
    const Dims ones(x->rank(), 1);
    Dims shape = x->shape();
    switch (node->op) {
      case Op::Bound: return b_.slice_axis(x, node->axis(), 0, length(1));
      case Op::Unbound:
        shape[node->axis()] = node->shape()[node->axis()];
        return b_.pad(x, zeros, ones, shape, node->attrs.scalar);
      case Op::Regroup:
        shape.clear();
        for (int a = 0; a < node->rank(); ++a) shape.push_back(length(1 + a));
        return b_.reshape(x, shape);
      default: return b_.like(*node, operands, exact_shape(*node, operands));
    }
  }

  static Dims exact_shape(const Node& node, const Values& operands) {
    const AxisMap map = axis_map(node);
    Dims shape = node.shape();
    for (size_t k = 0; k < operands.size(); ++k) {
      for (int a = 0; a < operands[k]->rank(); ++a) {
        const int64_t label = map.operands[k][a];
        const int r = label == AxisMap::kOpaque ? -1 : position_of(map.result, label);
        if (r >= 0 && operands[k]->shape()[a] != node.operands[k]->shape()[a])
          shape[r] = operands[k]->shape()[a];
      }
    }
    if (node.op == Op::Concat) {
      shape[node.axis()] = 0;
      for (Value part : operands) shape[node.axis()] += part->shape()[node.axis()];
    }
    if (node.op == Op::Scatter || node.op == Op::Scan || node.op == Op::ArgSort)
      shape[node.axis()] = std::min(shape[node.axis()], operands[0]->shape()[node.axis()]);
    return shape;
  }
};

/// What host functions got, the outputs unless a check fails, and the variables.
Tensors interpreted(const Program& program) {
  std::map<int64_t, Value> calls;
  walk(program.main, [&](Value node) {
    if (node->op == Op::HostCall) calls[node->attrs.id] = node;
  });
  std::mt19937 random(1);
  Tensors inputs;
  Tensors variables;
  Tensors seen;
  for (const Type& type : program.inputs) inputs.push_back(small_numbers(type, random));
  for (const Variable& variable : program.variables)
    variables.push_back(small_numbers(variable.type, random));
  auto host = [&](int64_t id, std::span<void* const> operands, std::span<void* const> results) {
    for (size_t i = 0; i < operands.size(); ++i)
      seen.emplace_back(calls.at(id)->operands[i]->type, operands[i]);
    for (size_t i = 0; i < results.size(); ++i) {
      const Tensor given = small_numbers(calls.at(id)->attrs.results[i], random);
      std::memcpy(results[i], given.data(), given.type().bytes());
    }
  };
  try {
    const Tensors outputs = interpret(program, inputs, variables, host);
    seen.insert(seen.end(), outputs.begin(), outputs.end());
  } catch (const UserError&) {
    seen.push_back(tensor_of(DType::Bool, {false}));
  }
  seen.insert(seen.end(), variables.begin(), variables.end());
  return seen;
}

}  // namespace

void check_against_exact_sizes(const Program& program, double tolerance) {
  const std::optional<Program> masked = mask_padding(program);
  if (masked) verify(*masked);
  const Tensors got = interpreted(masked ? *masked : program);
  const Tensors wanted = interpreted(ExactSizer(program).run());
  require(got.size() == wanted.size(), "the checks or host calls differ");
  for (size_t i = 0; i < got.size(); ++i) require_equal(got[i], wanted[i], tolerance, i);
}

}  // namespace tremula
