#include "passes/windows.h"

#include <algorithm>

#include "ir/ops.h"

namespace tremula {

void move_windows_to_operands(std::vector<Subscripts>& subscripts) {
  for (Subscript& window : subscripts[2]) {
    if (!window.is_window() || window.stride != 1) continue;
    const Subscript position{window.label};
    const Subscript tap{window.tap};
    for (int t = 0; t < 2; ++t) {
      auto found = std::ranges::find(subscripts[t], position);
      auto has = [&](int tensor, const Subscript& s) {
        return std::ranges::count(subscripts[tensor], s) > 0;
      };
      if (found == subscripts[t].end() || has(t, tap) || has(1 - t, position)) continue;
      *found = {window.label, window.tap, 1, -window.dilation, -window.padding};
      window = position;
      break;
    }
  }
}

std::vector<Subscripts> without_lone_windows(const Node& contraction) {
  const Dims extents = label_extents(contraction);
  std::vector<Subscripts> subscripts = contraction.attrs.subscripts;
  for (int a = 0; a < contraction.rank(); ++a) {
    Subscript& s = subscripts[2][a];
    if (s.is_window() && extents[s.label] == 1 && extents[s.tap] == contraction.shape()[a] &&
        s.dilation == 1 && s.padding == 0)
      s = {s.tap};
  }
  return subscripts;
}

std::vector<bool> fixed_variables(const Program& program) {
  std::vector<bool> fixed;
  for (const Variable& variable : program.variables)
    fixed.push_back(variable.role == VariableRole::Model && !variable.is_bound);
  walk(program.main, [&](Value node) {
    if (node->op == Op::Write) fixed[node->attrs.id] = false;
  });
  return fixed;
}

bool is_transform(const Node& node) {
  if (node.op != Op::Contract) return false;
  const Node& matrix = *node.operands[1];
  return matrix.op == Op::Constant && matrix.rank() == 2 && matrix.type.elements() <= 64;
}

}  // namespace tremula
