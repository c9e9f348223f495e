#pragma once

#include "plan/plan.h"

namespace tremula {

/// Gives values their buffers, fuses them into kernels, schedules each and orders them all.
/// The buffers have no offsets yet.
Plan lower(const Program& program, const Target& target);

}  // namespace tremula
