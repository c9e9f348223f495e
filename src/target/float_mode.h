#pragma once

#include <cstdint>

namespace tremula {

/// A thread's rounding direction, and whether it flushes subnormal numbers to zero.
using FloatMode = uint64_t;

FloatMode float_mode();
void set_float_mode(FloatMode mode);

}  // namespace tremula
