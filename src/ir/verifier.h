#pragma once

#include "ir/graph.h"

namespace tremula {

/// Throws InternalError at the first thing that is wrong with the program.
void verify(const Program& program);

}  // namespace tremula
