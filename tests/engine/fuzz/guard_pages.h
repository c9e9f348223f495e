#pragma once

#include "compiler/executable.h"

namespace tremula {

/// Sanitizers do not see generated code. This runs each kernel alone on junk, twice: with every
/// buffer just after a forbidden page, and just before one. Buffers that it only reads are
/// write-protected, so a stray access crashes. The second run takes the tasks in reverse, and
/// throws InternalError if that matters, as it would if threads raced.
void run_kernels_between_guard_pages(const Executable& executable);

}  // namespace tremula
