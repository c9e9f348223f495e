#pragma once

#include "ir/graph.h"

// What the passes know of a contraction's sliding windows.

namespace tremula {

/// Turns each unstrided window of the result into one of an operand: `dx[p + t] += dy[p] * w[t]`
/// is `dx[i] += dy[i - t] * w[t]`.
void move_windows_to_operands(std::vector<Subscripts>& subscripts);

/// A window of the result that has one position and fills its axis is just its taps. Otherwise each
/// result would go through all taps to find the one that reaches it.
std::vector<Subscripts> without_lone_windows(const Node& contraction);

/// For each variable, whether it is a weight that the program only reads, and so prepares just
/// once.
std::vector<bool> fixed_variables(const Program& program);

/// True for a product with a small constant matrix along one axis, as in Winograd's transforms. Its
/// time goes on memory, so it should follow the layout around it as elementwise ops do.
bool is_transform(const Node& node);

}  // namespace tremula
