#pragma once

#include "ir/graph.h"

namespace tremula {

/// A program of random ops, shapes and types, with loops and variables. On small whole numbers all
/// its arithmetic is exact.
Program random_program(unsigned seed);

}  // namespace tremula
