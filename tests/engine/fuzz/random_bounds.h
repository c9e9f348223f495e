#pragma once

#include "choices.h"
#include "ir/graph.h"

namespace tremula {

/// The same ops, with random axes bounded and their padding full of NaN, infinities and wild
/// indices. The lengths are constants that no pass can read. With `keeps_sums_exact`, the extreme
/// of no elements is replaced by zero.
Program with_random_bounds(const Program& program, Choices& choices, bool keeps_sums_exact);

}  // namespace tremula
