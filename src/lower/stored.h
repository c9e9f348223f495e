#pragma once

#include <unordered_set>

#include "ir/value_map.h"

namespace tremula {

/// The values that get a buffer. All others are recomputed inside each kernel that uses them,
/// unless they are `required`.
ValueSet choose_stored(const Program& program, const std::unordered_set<Value>& required);

}  // namespace tremula
