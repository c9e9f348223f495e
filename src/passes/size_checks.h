#pragma once

#include "ir/graph.h"

namespace tremula {

/// The block's checks that read nothing but the inputs which give its lengths, and what they are
/// computed from, in order. Such a check stands for a branch on a size, so it should fail early.
std::vector<Value> size_checks(const Block& block);

}  // namespace tremula
