#pragma once

#include "ir/graph.h"

namespace tremula {

/// Writes a value that needs no input or variable, dense and row-major.
void compute_constant(Value value, void* out);

}  // namespace tremula
