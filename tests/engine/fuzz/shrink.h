#pragma once

#include "ir/graph.h"

namespace tremula {

/// Cuts out nodes, results and loops, one at a time, for as long as what is left still `fails`.
Program shrunk(Program program, const std::function<bool(const Program&)>& fails);

}  // namespace tremula
