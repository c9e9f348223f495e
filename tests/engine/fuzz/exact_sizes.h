#pragma once

#include "ir/graph.h"

namespace tremula {

/// Interprets a program with bounded axes twice: with its padding masked, and with no padding, at
/// the exact sizes. Its lengths must be constant. Throws InternalError if the two differ.
void check_against_exact_sizes(const Program& program, double tolerance = 0);

}  // namespace tremula
