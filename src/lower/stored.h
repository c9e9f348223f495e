#pragma once

#include <unordered_set>

#include "ir/graph.h"

namespace tremula {

/// The scatters that only update a variable. They are its commit, and touch no other element.
std::unordered_set<Value> scatters_in_place(const Program& program);

/// The values that get a buffer. All others are recomputed inside each kernel that uses them.
std::unordered_set<Value> choose_stored(const Program& program,
                                        const std::unordered_set<Value>& in_place);

}  // namespace tremula
