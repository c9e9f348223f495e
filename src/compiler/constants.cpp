#include "compiler/constants.h"

#include <algorithm>
#include <array>
#include <unordered_map>

#include "compiler/executable.h"
#include "ir/builder.h"
#include "ir/ops.h"

namespace tremula {
namespace {

// The interpreter works through this many elements or terms in the time that a kernel compiles.
constexpr double kWorkWorthAKernel = 1e5;

Program program_for(Value value) {
  Program program;
  Builder b(program);
  std::unordered_map<Value, Value> copies;
  for (std::vector pending = {value}; !pending.empty();) {
    Value node = pending.back();
    std::vector<Value> operands;
    for (Value operand : node->operands) {
      const auto copy = copies.find(operand);
      copy == copies.end() ? pending.push_back(operand) : operands.push_back(copy->second);
    }
    if (pending.back() != node) continue;
    pending.pop_back();
    if (!copies.contains(node)) copies[node] = b.like(*node, operands, node->shape());
  }
  program.main.results = {copies.at(value)};
  return program;
}

bool is_worth_compiling(const Program& program) {
  double work = 0;
  double kernels = 1;
  for (const auto& node : program.main.nodes) {
    if (!is_pure(node.get())) continue;
    double terms = 1;
    for (int64_t extent : node->op == Op::Contract ? label_extents(*node) : node->shape())
      terms *= std::max<int64_t>(extent, 1);
    work += terms;
    kernels += !is_view(node.get()) && node->op != Op::Elementwise;
  }
  return work > kernels * kWorkWorthAKernel;
}

}  // namespace

void compute_constant(Value value, void* out) {
  const auto program = std::make_shared<const Program>(program_for(value));
  const CompileOptions options{.target = Target::host(),
                               .interpret = !is_worth_compiling(*program)};
  Executable(program, std::make_shared<State>(), options).run({}, std::array{out}, {});
}

}  // namespace tremula
