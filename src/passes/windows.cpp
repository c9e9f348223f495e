#include "passes/windows.h"

#include <algorithm>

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

double share_inside(const Subscript& window, const Dims& extents, int64_t extent) {
  int64_t inside = 0;
  for_each_index({extents[window.label], extents[window.tap]}, [&](const Dims& index) {
    const int64_t at = index[0] * window.stride + index[1] * window.dilation - window.padding;
    inside += at >= 0 && at < extent;
  });
  return static_cast<double>(inside) /
         static_cast<double>(extents[window.label] * extents[window.tap]);
}

bool is_transform(const Node& node) {
  if (node.op != Op::Contract) return false;
  const Node& matrix = *node.operands[1];
  return matrix.op == Op::Constant && matrix.rank() == 2 && matrix.type.elements() <= 64;
}

}  // namespace tremula
